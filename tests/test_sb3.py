import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from tests.helpers import Counter, Turns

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


@pytest.mark.parametrize("stochastic", [False, True])
def test_maskable_ppo_acts_under_its_mask(stochastic):
    model = contrib.MaskablePPO("MlpPolicy", Turns(), seed=0, **ON_POLICY).learn(64)
    steps = ct.collect(Turns, model, episodes=20, stochastic=stochastic).steps  # Turns asserts it.
    masks = np.arange(3) != (steps["step"].to_numpy()[:, None] + 2) % 3
    own = model.predict(steps["step"].to_numpy(), action_masks=masks, deterministic=True)[0]
    assert (steps["policy_action"] == own).all() != stochastic
    with pytest.raises(ct.InputError, match="action_masks"):
        ct.collect(Counter, model, episodes=2)


def test_a_mask_in_the_info_serves_too():
    masked = pytest.importorskip("sb3_contrib.common.wrappers").ActionMasker(
        gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s)
    )
    model = contrib.MaskablePPO("MlpPolicy", masked, seed=0, **ON_POLICY)
    assert ct.collect("Taxi-v4", model, episodes=5, max_steps=30).steps["reward"].min() == -1


def test_missing_and_doubled_normalizing_are_reported(tmp_path, recwarn):
    for normalized in (False, True):
        model, _, env_id = trained("PPO-Box", normalized)
        model.save(tmp_path / "model.zip")
        ct.collect(env_id, tmp_path / "model.zip", episodes=2, **LIMIT)
        assert any("VecNormalize" in str(w.message) for w in recwarn) == normalized
    with pytest.warns(ct.CausalTrajWarning, match="normalized twice"):
        ct.collect(env_id, model, wrappers=[gym.wrappers.NormalizeObservation], episodes=2, **LIMIT)


def test_returns_far_below_those_of_training_are_reported(recwarn):
    model = trained("PPO", False)[0]
    for reached, is_told in ((9, False), (200, True)):
        model.ep_info_buffer.extend({"r": reached + n % 3, "l": 20} for n in range(50))
        ct.collect("CartPole-v1", model, episodes=30, **LIMIT)
        assert any("last 30 training episodes" in str(w.message) for w in recwarn) == is_told


class Pixels(Counter):
    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def look(self):
        return self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("policy", "make"), [("CnnPolicy", Pixels), ("MlpPolicy", lambda: gym.make("CartPole-v1"))]
)
def test_frames_are_stacked_as_vec_frame_stack_does(policy, make):
    def stacked():
        return vec_env.VecFrameStack(vec_env.DummyVecEnv([make]), 4)

    model, options = (
        sb3.PPO(policy, stacked(), seed=0, **ON_POLICY),
        {"episodes": 8, "mutation_rate": 1e-12, **LIMIT},
    )
    for env in (make, stacked):
        log, own, actions = ct.collect(env, model, **options), stacked(), []
        for seed, length in zip(
            log.episodes["seed"], log.steps.groupby("episode").size(), strict=True
        ):
            own.seed(int(seed))
            seen = own.reset()
            for _ in range(length):
                actions.append(model.predict(seen, deterministic=True)[0][0])
                seen = own.step(actions[-1:])[0]
        assert list(log.steps["action"]) == actions and len(set(actions)) > 1


def test_ars_and_cnn_archives_from_before_sb3_1_7(tmp_path):
    assert ct.collect(
        "Pendulum-v1", contrib.ARS("LinearPolicy", "Pendulum-v1"), episodes=2, **LIMIT
    )
    model = sb3.PPO("CnnPolicy", Pixels(), seed=0, **ON_POLICY)
    parameters = model.get_parameters()
    parameters["policy"] = {
        k: v for k, v in parameters["policy"].items() if "_features_extractor" not in k
    }
    model.get_parameters = lambda: parameters
    model.save(tmp_path / "old.zip", exclude=["get_parameters"])
    seen = Pixels().reset(seed=0)[0]
    assert ct.load_policy(tmp_path / "old.zip")(seen) == model.predict(seen, deterministic=True)[0]


def test_the_standard_atari_setup():
    pytest.importorskip("ale_py", reason="needs the simulators extra")
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    make_atari_env = pytest.importorskip("stable_baselines3.common.env_util").make_atari_env
    name = "BreakoutNoFrameskip-v4"

    def stacked():
        return vec_env.VecFrameStack(make_atari_env(name), 4)

    model = sb3.PPO("CnnPolicy", stacked(), seed=0, **ON_POLICY)
    options = {
        "episodes": 2,
        "max_steps": 8,
        "abstraction": lambda seen: int(seen.sum()),
        "mutation_rate": 0.5,
    }
    first, second = (
        ct.collect(stacked, model, **options),
        ct.collect(name, model, wrappers=[atari.AtariWrapper], **options),
    )
    assert first.steps.equals(second.steps) and first.settings["reproducible"]["policy"]


def test_frames_that_were_normalized_before_stacking():
    inner = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    own = vec_env.VecFrameStack(inner, 3)
    model = sb3.PPO("MlpPolicy", own, seed=0, **ON_POLICY).learn(128)
    log, inner.training = (
        ct.collect("Pendulum-v1", model, episodes=1, mutation_rate=1e-12, **LIMIT),
        False,
    )
    own.seed(int(log.episodes["seed"][0]))
    seen = own.reset()
    for logged in log.steps["action"]:
        action = model.predict(seen, deterministic=True)[0]
        assert logged == pytest.approx(action[0], abs=1e-6)
        seen = own.step(action)[0]


def checkpoint(path, gain, mean):
    """It pushes by `gain` times the pole's angle, given its own statistics."""
    envs = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    model = sb3.PPO("MlpPolicy", envs, policy_kwargs={"net_arch": []}, n_steps=2, batch_size=2)
    model.learn(2)
    envs.obs_rms.mean[:], envs.obs_rms.var[:] = mean, 1
    model.policy.action_net.weight.data[:] = 0
    model.policy.action_net.weight.data[1, 2:] = gain
    model.policy.action_net.bias.data[:] = 0
    model.policy.action_net.bias.data[1] = 2 * gain * mean
    model.save(path)
    return envs


def test_a_baseline_plays_with_its_own_statistics_or_is_refused(tmp_path):
    old, new = tmp_path / "old.zip", tmp_path / "new.zip"
    checkpoint(old, 1.0, 3.0).save(tmp_path / "old.pkl")
    checkpoint(new, -1.0, 0.0).save(tmp_path / "new.pkl")
    options = {"baseline": old, "max_steps": 30, "budget": 4000, "progress": False}
    with pytest.raises(ct.InputError, match="no statistics lie beside it"):
        ct.evaluate("CartPole-v1", new, vec_normalize=tmp_path / "new.pkl", **options)
    (tmp_path / "new.pkl").rename(tmp_path / "vecnormalize.pkl")
    with pytest.raises(ct.InputError, match="are the policy's"):
        ct.evaluate("CartPole-v1", new, **options)
    found = ct.evaluate("CartPole-v1", new, baseline_vec_normalize=tmp_path / "old.pkl", **options)
    assert (found.verdict, found.performance("baseline").mean_return) == ("worse", 30)
