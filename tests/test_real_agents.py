"""Agents and environments as people have them. The policy that is studied must be the user's."""

import os
import subprocess
import sys
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import causaltraj as ct
from benchmarks.cases import LAVA, balance_pole
from tests.helpers import Counter, Turns

BRIEF = {
    "episodes": 4,
    "max_steps": 12,
    "abstraction": "round:0",
    "mutation_rate": 0.2,
    "progress": False,
}


def graph_file(path, width, heads, **saving):
    """Each head is (name, weights, further operations), on an input of `width` numbers."""
    nodes, outputs, weights = [], [], []
    for name, matrix, *operations in heads:
        names = [*(f"{name}.{n}" for n in range(len(operations))), name]
        weights.append(numpy_helper.from_array(np.asarray(matrix, np.float32), f"{name}.w"))
        nodes.append(helper.make_node("MatMul", ["obs", f"{name}.w"], names[:1]))
        for n, operation in enumerate(operations):
            options = (
                {"axis": 1}
                if operation == "ArgMax"
                else {"dtype": 7}
                if operation == "Multinomial"
                else {}
            )
            nodes.append(helper.make_node(operation, [names[n]], [names[n + 1]], **options))
        is_whole = bool({"ArgMax", "Multinomial"} & set(operations))
        kind, size = (
            (TensorProto.INT64, 1) if is_whole else (TensorProto.FLOAT, np.shape(matrix)[1])
        )
        outputs.append(helper.make_tensor_value_info(name, kind, ["batch", size]))
    inputs = [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", width])]
    graph = helper.make_graph(nodes, "agent", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


class Constant(Counter):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), *super().step(action)[1:]


BOX = partial(Constant, gym.spaces.Box(0, 4, (1,)))


def chosen(env, policy, **options):
    return np.ravel(ct.collect(env, policy, **BRIEF | options).steps["policy_action"].to_list())


def test_box_actions_are_clipped_and_a_tanh_is_stretched(tmp_path):
    assert set(chosen(BOX, graph_file(tmp_path / "a.onnx", 1, [("y", [[9]])]))) == {4}
    squashed = graph_file(tmp_path / "b.onnx", 1, [("y", [[np.arctanh(0.5)]], "Tanh", "Identity")])
    with pytest.warns(ct.CausalTrajWarning, match="b.onnx:y=squashed"):
        assert chosen(BOX, squashed) == pytest.approx(3)
    assert chosen(BOX, f"{squashed}:y=action") == pytest.approx(0.5)


def test_the_action_is_told_from_the_value_or_must_be_named(tmp_path):
    logits, value = [[0, 0, 1]], ("12", [[1]])
    for head in (("13", logits), ("13", logits, "ArgMax")):
        assert set(chosen(Constant, graph_file(tmp_path / "a.onnx", 1, [value, head]))) == {2}
    assert set(
        chosen(BOX, graph_file(tmp_path / "b.onnx", 1, [("values", [[1]]), ("mu", [[3]])]))
    ) == {3}
    unclear = graph_file(tmp_path / "c.onnx", 1, [value, ("13", [[3]])])
    with pytest.raises(ct.InputError, match="Cannot tell which output"):
        chosen(BOX, unclear)
    assert set(chosen(BOX, f"{unclear}:13")) == {3}
    assert ct.load_policy(f"{unclear}:13").sha256 != ct.load_policy(f"{unclear}:12").sha256


@pytest.mark.parametrize(
    "head", [("y", np.log([[0.9, 0.1, 1e-9]]), "Softmax"), ("y", [[0.9, 0.1, 0]])]
)
def test_probabilities_get_no_second_softmax(tmp_path, head):
    actions = chosen(
        Constant, graph_file(tmp_path / "a.onnx", 1, [head]), stochastic=True, episodes=200
    )
    assert np.mean(actions == 0) == pytest.approx(0.9, abs=0.04)


def test_a_graph_that_samples_is_asked_every_time(tmp_path):
    with pytest.warns(ct.CausalTrajWarning, match="randomness"):
        actions = chosen(
            Constant,
            graph_file(tmp_path / "a.onnx", 1, [("y", [[0, 0, 0]], "Multinomial")]),
            episodes=40,
        )
    assert set(actions) == {0, 1, 2}


@pytest.mark.slow
def test_external_weights_are_found_hashed_and_sent_to_workers(tmp_path):
    saving, hashes = (
        {"save_as_external_data": True, "location": "w.data", "size_threshold": 0},
        set(),
    )
    for action in (1, 2):
        (folder := tmp_path / str(action)).mkdir()
        path = graph_file(folder / "a.onnx", 1, [("logits", np.eye(3)[[action]])], **saving)
        log = ct.collect(Constant, path, workers=action, **BRIEF)
        assert set(log.steps["policy_action"]) == {action}
        hashes.add(log.settings["sha256"]["policy"])
    assert len(hashes) == 2


def test_a_channels_first_model_gets_a_hint(tmp_path):
    ends = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
        for n, s in (("obs", ["b", 3, 8, 9]), ("logits", ["b", 216]))
    ]
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["obs"], ["logits"])], "g", ends[:1], ends[1:]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        tmp_path / "a.onnx",
    )
    with pytest.raises(ct.InputError, match="channels-first"):
        ct.load_policy(tmp_path / "a.onnx")(np.zeros((8, 9, 3)))


@pytest.mark.parametrize("default", ["random", "repeat", 0])
def test_every_default_keeps_to_a_mask_from_the_method(tmp_path, default):
    options = {"action_mask": True, "default_action": default, "mutation_rate": 0.7}
    log = ct.collect(Turns, lambda o: o % 3, episodes=30, **options)
    assert (log.steps["action"] != log.steps["policy_action"]).any()
    with ct.Recorder(Turns(), tmp_path, **options) as env:
        env.reset()
        assert [env.step(step % 3)[2] for step in range(5)][-1]


def test_auto_keeps_missions_apart_where_they_differ():
    class Colours(gym.ObservationWrapper):
        def reset(self, *, seed=None, options=None):
            self.colour = ["red", "blue"][seed % 2]
            return super().reset(seed=0)

        def observation(self, observation):
            return observation | {"mission": f"go to the {self.colour} door"}

    options = {"episodes": 20, "max_steps": 1}
    log = ct.collect("MiniGrid-Empty-5x5-v0", lambda _: 0, wrappers=[Colours], **options)
    assert sorted(key[17:] for key in log.states["state"]) == [
        "go to the blue door",
        "go to the red door",
    ]
    for env, name in ((LAVA, "minigrid-view"), ("BabyAI-GoToObj-v0", "minigrid-mission")):
        assert ct.collect(env, lambda _: 0, **options).settings["abstraction"] == name


class GloballySeeded(Counter):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def step(self, action):
        return int(np.random.randint(3)), *super().step(action)[1:]  # noqa: NPY002


def test_episodes_that_share_the_global_generator_are_played_one_at_a_time():
    class Batched:
        def act_batch(self, observations, *, rngs, memories):
            return list(observations)

    logs = [ct.collect(GloballySeeded, policy, episodes=40) for policy in (Batched(), lambda o: o)]
    assert logs[0].steps.equals(logs[1].steps)
    assert ct.prune(logs[0], GloballySeeded, Batched(), methods=["frequency"], eval_episodes=5)


@pytest.mark.parametrize("limit", [10, 70])
def test_max_steps_counts_the_policys_steps_under_a_frame_skip(limit):
    skip = partial(gym.wrappers.MaxAndSkipObservation, skip=4)
    log = ct.collect(
        "Pendulum-v1", lambda _: [0.0], wrappers=[skip], **BRIEF | {"max_steps": limit}
    )
    assert len(log.steps) == 4 * limit and log.steps["truncated"].sum() == 4


class Blind(Constant):
    def step(self, action):
        return np.full(1, np.nan, np.float32), *super().step(action)[1:]


def test_nan_observations_are_reported_once(tmp_path):
    with pytest.warns(ct.CausalTrajWarning, match="NaN") as heard:
        ct.collect(Blind, lambda _: 0, **BRIEF)
    assert sum("NaN" in str(warning.message) for warning in heard) == 1
    with (
        pytest.warns(ct.CausalTrajWarning, match="NaN"),
        ct.Recorder(Blind(), tmp_path, abstraction="exact") as env,
    ):
        env.reset(), env.step(0)


W = gym.wrappers
WRAPPERS = [
    W.ClipAction,
    partial(W.RescaleAction, min_action=np.float32(0), max_action=np.float32(1)),
    lambda env: W.RecordEpisodeStatistics(W.ClipAction(env)),
    W.TimeAwareObservation,
    partial(W.TimeAwareObservation, flatten=False),
    partial(W.FrameStackObservation, stack_size=2),
    partial(W.DelayObservation, delay=1),
    partial(W.DtypeObservation, dtype=np.float16),
    partial(W.StickyAction, repeat_action_probability=0.5),
    partial(W.TransformReward, func=lambda reward: np.array([reward])),
    partial(W.ClipReward, min_reward=-1, max_reward=1),
    W.Autoreset,
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gymnasiums_wrappers_work(wrapper):
    system = "Pendulum-v1", lambda _: [0.5]
    log = ct.collect(*system, wrappers=[wrapper], **BRIEF | {"abstraction": "bins:2"})
    assert len(log.steps) == 48 and np.abs(log.steps["action"].to_list()).max() <= 2
    assert ct.prune(log, *system, wrappers=[wrapper], methods=["random"], eval_episodes=2)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("CartPole", {}),
        (gym.spec("CartPole-v1"), {}),
        ("CartPole-v1", {"disable_env_checker": False, "max_episode_steps": 5}),
    ],
)
def test_whatever_gym_make_takes(env, kwargs):
    assert ct.collect(env, balance_pole, env_kwargs=kwargs, **BRIEF).n_episodes == 4


@pytest.mark.parametrize(
    "form", [np.atleast_1d, np.atleast_2d, np.array, lambda v: [v], Fraction, int, np.float16]
)
def test_rewards_and_flags_in_any_numeric_form(tmp_path, form):
    class Odd(Counter):
        def step(self, action):
            observation, *signals, info = super().step(action)
            return observation, *map(form, signals), info

    steps = ct.collect(Odd, lambda _: 2, episodes=3).steps
    assert len(steps) == 15 and steps["reward"].equals(steps["action"] * 1.0)
    with ct.Recorder(Odd(), tmp_path) as env:
        env.reset()
        for _ in range(5):
            env.step(2)
    assert list(ct.read_log(tmp_path).steps["terminated"]) == [False] * 4 + [True]


@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda self: 0},
        {"reset": lambda self, seed=None, options=None: np.zeros(2)},
        {"step": lambda self, action: (0, 1.0, True, {})},
    ],
)
def test_the_old_gym_api_is_named(methods):
    old = type("Old", (Counter,), methods)
    for env in (old, lambda: gym.wrappers.TimeLimit(old(), 5)):
        with pytest.raises(ct.InputError, match=r"old Gym API.*Shimmy"):
            ct.collect(env, lambda _: 0, episodes=2)


REGISTERING = """
import gymnasium as gym, minigrid, causaltraj as ct

class Mine(gym.envs.toy_text.FrozenLakeEnv):
    pass

if __name__ == "__main__":
    gym.register("Mine-v0", Mine, max_episode_steps=9)
    gym.register("Named-v0", "__main__:Mine", max_episode_steps=9)
    make = lambda: [gym.make(name) for name in ("Mine-v0", "MiniGrid-Empty-5x5-v0", "Named-v0")][-1]
    print(ct.collect(make, lambda _: 1, episodes=120, workers=2).n_episodes)
"""


@pytest.mark.slow
def test_workers_know_the_registered_environments(tmp_path):
    (tmp_path / "study.py").write_text("import gymnasium.envs.toy_text\n" + REGISTERING)
    done = subprocess.run(
        [sys.executable, "study.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip().endswith("120") and "Overriding" not in done.stderr, done.stderr


@pytest.mark.slow
def test_a_killed_worker_gets_a_plain_message():
    parent = os.getpid()
    with pytest.raises(ct.EpisodeError, match=r"^A worker process died.*fewer workers"):
        ct.collect(
            Counter, lambda _: 0 if os.getpid() == parent else os._exit(9), episodes=20, workers=2
        )


def test_a_graphs_own_action_counts_before_its_top_score(tmp_path):
    path = graph_file(
        tmp_path / "a.onnx", 1, [("logits", [[0, 0, 1]]), ("action", [[0, 1, 0]], "ArgMax")]
    )
    assert set(chosen(Constant, path)) == {1}


@pytest.mark.parametrize("default", ["random", "repeat"])
def test_multidiscrete_defaults_keep_to_the_mask(default):
    class Pairs(Counter):
        def action_masks(self):
            return [self.time % 2, 1 - self.time % 2, 1, 0, 1]

    env = partial(Pairs, gym.spaces.MultiDiscrete([2, 3]))
    options = {"action_mask": True, "default_action": default, "mutation_rate": 0.9, "episodes": 20}
    steps = ct.collect(env, lambda o: [1 - o % 2, 0], **options).steps
    actions = np.stack(steps["action"])
    assert (actions[:, 0] == 1 - steps["step"] % 2).all() and set(actions[:, 1]) == {0, 2}


def test_running_statistics_are_reported():
    with pytest.warns(ct.CausalTrajWarning, match="NormalizeReward goes on updating"):
        ct.collect(Counter, lambda _: 1, wrappers=[gym.wrappers.NormalizeReward], episodes=2)


@pytest.mark.parametrize("head", [("action", [[0.5, 0.25]]), ("12", [[0.5]])])
def test_a_box_policy_called_by_hand_gives_its_action(tmp_path, head):
    policy = ct.load_policy(graph_file(tmp_path / "a.onnx", 1, [head]))
    assert list(policy(np.ones(1))) == head[1][0]
