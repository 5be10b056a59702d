import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct

sb3 = pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")
contrib = pytest.importorskip("sb3_contrib", reason="needs the sb3 extra")
evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

pytestmark = pytest.mark.sb3

ON_POLICY, OFF_POLICY = {"n_steps": 64, "batch_size": 32, "n_epochs": 2}, {"learning_starts": 100}
SMALL_LSTM = {"policy_kwargs": {"lstm_hidden_size": 16}}
ALGORITHMS = {
    "PPO": (sb3.PPO, "MlpPolicy", "CartPole-v1", ON_POLICY),
    "PPO-Box": (sb3.PPO, "MlpPolicy", "Pendulum-v1", ON_POLICY),
    "A2C": (sb3.A2C, "MlpPolicy", "CartPole-v1", {}),
    "DQN": (sb3.DQN, "MlpPolicy", "CartPole-v1", OFF_POLICY),
    "SAC": (sb3.SAC, "MlpPolicy", "Pendulum-v1", OFF_POLICY | {"batch_size": 16}),
    "RecurrentPPO": (contrib.RecurrentPPO, "MlpLstmPolicy", "CartPole-v1", ON_POLICY | SMALL_LSTM),
}
LIMIT = {"max_steps": 30, "abstraction": "round:1", "progress": False}


def trained(name, normalized):
    algorithm, policy, env_id, options = ALGORITHMS[name]
    env = vec_env.DummyVecEnv([lambda: gym.make(env_id, max_episode_steps=30)])
    env = vec_env.VecNormalize(env) if normalized else env
    return algorithm(policy, env, seed=0, device="cpu", **options).learn(128), env, env_id


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_actions_equal_those_of_sb3s_own_evaluation(tmp_path, name, normalized):
    model, env, env_id = trained(name, normalized)
    model.save(tmp_path / "model.zip")
    statistics = tmp_path / "statistics.pkl" if normalized else None
    if normalized:
        env.save(statistics)
    options = {"episodes": 4, "mutation_rate": 1e-12, **LIMIT}
    log = ct.collect(env_id, tmp_path / "model.zip", vec_normalize=statistics, **options)
    pd.testing.assert_frame_equal(ct.collect(env_id, model, **options).steps, log.steps)

    if normalized:
        with pytest.raises(ct.InputError, match="VecNormalize"):
            ct.PrunedPolicy(
                tmp_path / "model.zip", ct.rank(log, method="random"), states_fraction=1
            )

    env.training = env.norm_reward = False
    actions, rewards = [], []

    def note(variables, _):
        actions.append(variables["actions"][0])
        rewards.append(variables["rewards"][0])

    for seed in log.episodes["seed"]:
        env.seed(int(seed))
        evaluation.evaluate_policy(model, env, n_eval_episodes=1, callback=note)
    assert np.allclose(log.steps["action"].to_list(), actions, atol=1e-5)
    assert np.allclose(log.steps["reward"], rewards, atol=1e-4)


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC", "RecurrentPPO"])
def test_sampling_is_seeded_per_episode(name):
    model, _, env_id = trained(name, False)
    few, many = (ct.collect(env_id, model, stochastic=True, episodes=n, **LIMIT) for n in (2, 6))
    pd.testing.assert_frame_equal(few.steps, many.steps.query("episode < 2"))
    assert not many.steps.equals(ct.collect(env_id, model, episodes=6, **LIMIT).steps)


def test_workers_and_mismatches():
    model, _, env_id = trained("RecurrentPPO", True)
    one, two = (ct.collect(env_id, model, episodes=110, workers=n, **LIMIT) for n in (1, 2))
    pd.testing.assert_frame_equal(one.steps, two.steps)
    with pytest.raises(ct.InputError, match="acts in"):
        ct.collect("Pendulum-v1", model)
