import json
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats

import causaltraj as ct
from benchmarks.cases import balance_pole, toy_case
from causaltraj.core.moments import Decision
from causaltraj.logs.designs import DESIGNS, StepDesign
from causaltraj.logs.keys import key_of
from causaltraj.logs.streams import GOLDEN_RATIO, EpisodeSeed, Purpose
from causaltraj.states.abstractions import Bins
from causaltraj.states.catalogue import built_in
from tests.helpers import Counter, Unseeded, linear_onnx

collect = partial(ct.collect, progress=False)


def test_an_episode_depends_only_on_the_seed_and_its_number(lake, lake_log):
    pd.testing.assert_frame_equal(lake.collect(130, 0).steps, lake_log.steps.query("episode < 130"))
    assert not lake.collect(130, 1).steps.equals(lake.collect(130, 0).steps)


def test_logged_seeds_and_actions_replay_in_plain_gymnasium(lake, lake_log):
    env = gym.make("FrozenLake-v1")
    for number, rows in lake_log.steps.query("episode < 20").groupby("episode"):
        state, _ = env.reset(seed=int(lake_log.episodes["seed"][number]))
        for row in rows.itertuples():
            assert (row.state, row.policy_action) == (str(state), lake.policy(state))
            state, *outcome, _ = env.step(row.action)
            assert outcome == [row.reward, row.terminated, row.truncated]


def test_state_design_throws_one_coin_per_state(lake_log):
    steps = lake_log.steps
    repeat = steps.duplicated(["episode", "state"])
    assert steps.groupby(["episode", "state"])["followed_policy"].nunique().max() == 1
    assert (steps["propensity"][~repeat] == 0.8).all()
    assert (steps["propensity"] == steps["followed_policy"])[repeat].all()
    first = steps["followed_policy"][~repeat]
    assert stats.binomtest(first.sum(), len(first), 0.8).pvalue > 1e-4


def test_step_design_throws_one_coin_per_step(lake):
    steps = lake.collect(200, 0, design="step", mutation_rate=0.4).steps
    assert (steps["propensity"] == 0.6).all()
    assert stats.binomtest(steps["followed_policy"].sum(), len(steps), 0.6).pvalue > 1e-4
    assert stats.chisquare(steps.query("~followed_policy")["action"].value_counts()).pvalue > 1e-4


def test_fixed_and_repeated_defaults(lake):
    fixed = lake.collect(50, 0, default_action="right").steps
    assert set(fixed.query("~followed_policy")["action"]) == {2}
    steps = lake.collect(50, 0, default_action="repeat").steps
    repeated = ~steps["followed_policy"] & (steps["step"] > 0)
    assert repeated.any() and (steps["action"] == steps["action"].shift())[repeated].all()


def test_action_mask_keeps_random_actions_legal():
    taxi = gym.make("Taxi-v4").unwrapped
    for masked in (True, False):
        steps = toy_case("Taxi-v4").collect(20, 0, action_mask=masked).steps
        legal = [taxi.action_mask(int(row.state))[row.action] for row in steps.itertuples()]
        assert all(legal) == masked


@pytest.mark.parametrize(
    ("space", "action", "mean"),
    [
        (spaces.Discrete(3, start=-5), -4, -4),
        (spaces.MultiDiscrete([2, 5], start=[1, 0]), [1, 0], [1.5, 2]),
        (spaces.MultiBinary(2), [0, 1], [0.5, 0.5]),
        (spaces.Box(np.float32([-1, 2]), np.float32([1, 4])), [0.0, 3.0], [0, 3]),
    ],
)
def test_the_default_is_uniform_over_each_kind_of_space(space, action, mean):
    steps = collect(lambda: Counter(space), lambda _: action, episodes=400, mutation_rate=0.5).steps
    drawn = np.array(steps.query("~followed_policy")["action"].to_list())
    assert (np.abs(drawn.mean(axis=0) - mean) < 4 * stats.sem(drawn)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": lambda: Counter(spaces.Box(-np.inf, np.inf, (1,)))}, "unbounded"),
        ({"env": "Nothing-v0"}, "Nothing"),
        ({"env": Counter()}, "function that makes"),
        ({"policy": lambda _: 3}, "does not fit the action space"),
        ({"policy": lambda _: 0.5}, "does not fit the action space"),
        ({"policy": lambda _: None}, "does not fit the action space"),
        ({"policy": "missing.onnx"}, "no file"),
        ({"stochastic": True}, "stochastic applies"),
        ({"mutation_rate": 0}, "mutation_rate"),
        ({"mutation_rate": float("nan")}, "mutation_rate"),
        ({"episodes": 0}, "episodes"),
        ({"seed": -1}, "seed"),
        ({"design": "sate"}, "Unknown design"),
        ({"default_action": 9}, "default action"),
        ({"abstraction": "round:x"}, "Unknown abstraction"),
        ({"abstraction": "minigrid-pose"}, "MiniGrid"),
        ({"abstraction": lambda _: object()}, "cannot be a state key"),
        ({"action_mask": True, "mutation_rate": 0.9}, "action_mask"),
        ({"env": Unseeded, "design": "branch"}, "cannot be reproduced"),
    ],
)
def test_wrong_input_is_named(options, message):
    with pytest.raises(ct.InputError, match=message):
        collect(**{"env": Counter, "policy": lambda _: 0, "episodes": 5} | options)


def test_an_environment_without_a_time_limit_is_cut():
    with pytest.warns(ct.CausalTrajWarning, match="no time limit"):
        steps = collect("CliffWalking-v1", lambda _: 0, episodes=2, default_action=0).steps
    assert len(steps) == 2000 and steps["truncated"].sum() == 2


def test_warnings_about_fine_states_and_unseeded_randomness():
    with pytest.warns(ct.CausalTrajWarning, match="hardly recur"):
        collect("CartPole-v1", balance_pole, episodes=3, abstraction="exact")
    with pytest.warns(ct.CausalTrajWarning, match="environment has randomness"):
        collect(Unseeded, lambda _: 0, episodes=3)


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (np.int64(14), "14"),
        ((14, 10, True), "(14, 10, 1)"),
        (np.array([0.1, -0.0], np.float32), "(0.1, 0.0)"),
        ({"b": "x, y", "a": np.array([1, 2])}, '(a=(1, 2), b="x, y")'),
        ("007", "007"),
        (np.arange(100, dtype=np.uint8), "052a73914939be44"),
        (np.arange(100, dtype=np.int64), "052a73914939be44"),
    ],
)
def test_keys_are_part_of_the_format(value, key):
    assert key_of(value) == key


def test_built_in_and_own_abstractions():
    class Pole:
        def key(self, observation, env, info):
            return "right" if env.unwrapped.state[2] > 0 else "left"

    def first_key(abstraction):
        log = collect("CartPole-v1", balance_pole, episodes=1, abstraction=abstraction, env_seed=0)
        return log.steps["state"][0]

    assert first_key("round:2") == "(0.01, -0.02, -0.05, -0.05)"
    assert first_key(Pole()) == "left"
    assert first_key(lambda observation: (observation[0] > 0, 3)) == "(1, 3)"


def test_bins_are_filled_evenly_and_stored():
    log = collect("Pendulum-v1", lambda _: [0.0], episodes=40, abstraction="bins:3", design="step")
    assert [len(edges) for edges in log.settings["bin_edges"]] == [2, 2, 2]
    shares = log.steps["state"].str[-2].value_counts(normalize=True)
    assert len(shares) == 3 and shares.min() > 0.25


@pytest.mark.parametrize("batch", ["batch", 1])
def test_onnx_policy_takes_the_top_action(tmp_path, batch):
    weights = [[0, 0], [0, 0.05], [0, 1], [0, 0.5]]
    path = linear_onnx(tmp_path / "pole.onnx", weights, batch=batch)
    ours, plain = (
        collect("CartPole-v1", p, episodes=6, max_steps=50) for p in (path, balance_pole)
    )
    pd.testing.assert_frame_equal(ours.steps, plain.steps)
    with pytest.raises(ct.InputError, match="shape"):
        collect("MountainCar-v0", path, episodes=1)


@pytest.mark.parametrize(("output", "row"), [("probs", [0.1, 0.2, 0.7]), ("x", np.log([1, 2, 7]))])
def test_onnx_policy_samples_logits_or_probabilities(tmp_path, output, row):
    def env():
        box = spaces.Box(0, 1, (1,))
        return gym.wrappers.TransformObservation(Counter(), lambda _: np.ones(1, np.float32), box)

    path = linear_onnx(tmp_path / "odds.onnx", [row], output)
    chosen = collect(env, path, episodes=300, stochastic=True).steps["policy_action"]
    assert stats.chisquare(np.bincount(chosen), np.array([0.1, 0.2, 0.7]) * 1500).pvalue > 1e-4


class Asked:
    def __init__(self, pure):
        self.pure, self.observations, self.largest_batch = pure, [], 0

    def act_batch(self, observations, *, rngs, memories):
        self.observations += observations
        self.largest_batch = max(self.largest_batch, len(observations))
        return [0] * len(observations)


def test_pure_policies_are_asked_once_and_others_always_in_batches():
    pure, impure, calls = Asked(True), Asked(False), []
    for policy in (pure, impure, lambda observation: calls.append(observation) or 0):
        collect(Counter, policy, episodes=40)
    assert sorted(pure.observations) == [0, 1, 2, 3, 4]
    assert min(len(impure.observations), len(calls)) >= 200 and impure.largest_batch > 8


class Remembering:
    """Acts on how many observations it has seen in the episode, which must equal the step."""

    def act_batch(self, observations, *, rngs, memories):
        for memory in memories:
            memory["seen"] = memory.get("seen", -1) + 1
        assert [memory["seen"] for memory in memories] == list(observations)
        return [rng.integers(1, 3) for rng in rngs]


class Resettable:
    def reset(self):
        self.seen = 0

    def __call__(self, observation):
        assert self.seen == observation
        self.seen += 1
        return 2


@pytest.mark.parametrize("policy", [Remembering, Resettable])
@pytest.mark.parametrize("design", ["state", "branch"])
def test_stateful_policies_see_every_observation(policy, design):
    log = collect(Counter, policy(), episodes=60, design=design)
    assert log.settings["reproducible"]["policy"]
    curves = ct.prune(log, Counter, policy(), methods=["random"], progress=False).to_frame()
    assert curves["recovered"].iloc[-1] == 1


def test_recorder_writes_the_log_that_collect_does(tmp_path, lake, lake_log):
    for _ in range(2):  # The second recorder extends the folder.
        with ct.Recorder(gym.make("FrozenLake-v1"), tmp_path / "log", seed=0) as env:
            for _ in range(65):
                (state, _), done = env.reset(), False
                while not done:
                    state, _, terminated, truncated, info = env.step(lake.policy(state))
                    done = terminated or truncated
    steps = ct.read_log(tmp_path / "log").steps
    pd.testing.assert_frame_equal(steps, lake_log.steps.query("episode < 130"))
    assert all(info[name] == steps[name].iloc[-1] for name in ("state", "propensity", "action"))
    with pytest.raises(ct.InputError, match="other settings"):
        ct.Recorder(gym.make("FrozenLake-v1"), tmp_path / "log", mutation_rate=0.3)


def test_recorder_bins_continuous_observations_and_keeps_an_unfinished_episode(tmp_path):
    with ct.Recorder(gym.make("Pendulum-v1"), tmp_path) as env:
        env.reset(seed=3)
        for _ in range(4):
            env.step(np.zeros(1))
    log = ct.read_log(tmp_path)
    assert log.steps["truncated"].to_list() == [False, False, False, True]
    assert log.episodes["seed"][0] == 3 and len(log.settings["bin_edges"]) == 3


def test_an_attribute_named_max_steps_cuts_nothing():
    class Counted(Counter):
        max_steps = 3

    assert collect(Counted, lambda _: 0, episodes=4).steps["terminated"].sum() == 4


def test_a_recorded_log_knows_its_system(tmp_path):
    with ct.Recorder(gym.make("FrozenLake-v1", is_slippery=False), tmp_path) as env:
        for seed in range(10):
            env.reset(seed=seed)
            env.step(1)
    options = {"methods": ["random"], "eval_episodes": 2, "progress": False}
    assert len(ct.prune(tmp_path, "FrozenLake-v1", lambda _: 1, **options).to_frame()) == 2
    with pytest.raises(ct.InputError, match="policy differs"):
        ct.prune(tmp_path, "FrozenLake-v1", lambda _: 2, **options)
    with pytest.raises(ct.InputError, match="env_kwargs"):
        ct.Recorder(gym.make("FrozenLake-v1", map_name="8x8"), tmp_path)


@pytest.mark.parametrize("levels", [2, 3, 4, 10, 64])
def test_logs_and_evaluations_share_no_seed_and_each_reaches_every_level(levels):
    logged, fresh = (
        np.array([EpisodeSeed(0, purpose, n).reset_seed() for n in range(1500)])
        for purpose in (Purpose.LOG, Purpose.EVALUATION)
    )
    for seeds, half in ((logged, 0), (fresh, 1)):
        assert stats.chisquare(np.bincount(seeds % levels, minlength=levels)).pvalue > 1e-4
        assert {(int(seed) * GOLDEN_RATIO >> 63) & 1 for seed in seeds} == {half}


def test_a_design_sees_the_step_and_the_observation_and_gives_the_propensity(monkeypatch):
    class Fading(StepDesign):
        name = "fading"

        @staticmethod
        def control(designs):
            def toss(moment, players):
                propensity = 1 - designs[0].rate / (1 + moment.steps + np.array(moment.seen))
                return Decision(moment.draws[:, 0] < propensity, propensity)

            return toss

    monkeypatch.setitem(DESIGNS, "fading", Fading)
    steps = collect(Counter, lambda _: 0, design="fading", episodes=5).steps
    assert np.allclose(steps["propensity"], 1 - 0.2 / (1 + 2 * steps["step"]))


def test_features_are_kept_for_every_step():
    def lean(observation):
        return {"angle": observation[2], "speeds": observation[[1, 3]]}

    options = {"episodes": 3, "abstraction": "exact", "max_steps": 20}
    whole, own = (
        collect("CartPole-v1", balance_pole, features=f, **options) for f in ("observation", lean)
    )
    seen = np.stack(whole.steps["features"])
    assert np.array_equal(seen, np.stack(whole.states["features"]))
    assert np.array_equal(np.stack(own.steps["features"]), seen[:, [2, 1, 3]])
    assert "features" not in collect("CartPole-v1", balance_pole, **options).steps


def test_bins_describe_their_keys_and_save_as_plain_data():
    fitted = Bins("bins:3").fit([[n, n % 2] for n in range(7)], ["speed", "gear"])
    restored = built_in("bins:3", json.loads(json.dumps(fitted.to_data())))
    key = restored.key_function()(np.array([3.0, 1.0]), None, {})
    assert restored.describe(key) == "speed from 2 to 4, gear >= 0.5"
