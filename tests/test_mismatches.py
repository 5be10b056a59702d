"""Differences between two simulators, planted in a small arm and judged by a plain loop."""

import runpy

import gymnasium as gym
import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper, numpy_helper

import causaltraj as ct
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.trials.gain_sources import remaining_sentences, source_sentences
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.debug.mismatch.responses import Runs
from tests.helpers import cli, linear_onnx

QUIET = {"progress": False}
GROUPS = {"groups": {"angles": "0:3", "speeds": "3:6"}}
POSE = np.array([0.5, 1.0, -0.8])
PUSHES = np.array([[1.0, 0.2, 0], [-0.3, 0.8, 0.1], [0, 0.25, 1.3]])
# The policy pulls each joint to its goal. A load of 0 in training would throw it off.
WEIGHTS = np.zeros((9, 3))
WEIGHTS[:3], WEIGHTS[3:6], WEIGHTS[6, 0], WEIGHTS[7] = -1.2 * np.eye(3), -0.9 * np.eye(3), 1.2, 1
OFFSET = 1.2 * POSE


class Arm(gym.Env):
    """Three joints, their speeds, a goal for the first, a load that reads 0, and a constant."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (9,), np.float64)
    action_space = gym.spaces.Box(-4, 4, (3,), np.float64)

    def __init__(self, see=lambda seen: seen, do=lambda action: action, friction=0.05, spring=0):
        self.see, self.do, self.friction, self.spring = see, do, friction, spring

    def seen(self):
        return self.see(np.r_[POSE + self.angles, self.speeds, self.goal, 0, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.goal = 0, self.np_random.uniform(-1, 1)
        self.angles, self.speeds = self.np_random.normal(0, [[0.3], [0.2]], (2, 3))
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        self.speeds = (1 - self.friction) * self.speeds + 0.5 * PUSHES @ self.do(action)
        self.speeds += self.spring * self.angles
        self.angles = self.angles + 0.5 * self.speeds
        error = np.abs(self.angles - [self.goal, 0, 0]).max()
        return self.seen(), float(np.exp(-3 * error)), bool(error > 60), self.time == 30, {}


def act(seen):
    return (seen @ WEIGHTS + OFFSET).clip(-4, 4)


def plain_return(env, policy, delay=0):
    total = 0
    for seed in range(10**6, 10**6 + 40):
        seen, is_over, pending = env.reset(seed=seed)[0], False, [np.zeros(3)] * delay
        (getattr(policy, "reset", None) or int)()
        while not is_over:
            pending.append(policy(seen))
            seen, reward, *ends, _ = env.step(pending.pop(0))
            total, is_over = total + reward, any(ends)
    return total / 40


CLEAN = plain_return(Arm(), act)


def changed(columns, scale=1.0, offset=0.0):
    def see(seen):
        seen[columns] = seen[columns] * scale + offset
        return seen

    return see


def loaded(seen):
    return changed(7, offset=seen[0] ** 2)(seen)


def three(seen):
    return changed(slice(3, 6), 180 / np.pi)(seen[[1, 0, 2, 4, 3, 5, 6, 7, 8]])


CASES = {
    "groups": (
        {"see": lambda s: s[[3, 4, 5, 0, 1, 2, 6, 7, 8]]},
        ["angles and speeds are swapped"],
    ),
    "motors": ({"do": lambda a: a[[1, 2, 0]]}, ["Actions 0 to 1 and action 2 are swapped"]),
    "motor": ({"do": lambda a: a * [1, -1, 1]}, ["Action 1 is reversed"]),
    "sign": ({"see": changed(slice(3, 6), -1)}, ["speeds is reversed"]),
    "goal": ({"see": changed(6, -1)}, ["Input 6 is reversed"]),
    "degrees": (
        {"see": changed(slice(3), 180 / np.pi)},
        ["57.3 times", "degrees in place of radians"],
    ),
    "scale": ({"see": changed(slice(3, 6), 0.05)}, ["0.05 times", "by 20 "]),
    "offset": ({"see": changed(slice(3), offset=-POSE)}, ["off by -0.5, -1 and 0.8"]),
    "load": ({"see": loaded}, ["Inputs 7 to 8 are constant where"]),
    "weak": ({"do": lambda a: 0.2 * a}, ["All actions are about 0.2 times as strong"]),
    "biased": ({"do": lambda a: a + np.eye(3)[1]}, ["Action 1 is off by about 1"]),
    "three": (
        {"see": three, "do": lambda a: a[[1, 0, 2]] * [1, 1, -1]},
        ["degrees", "Action 0 and action 1 are swapped", "Action 2 is reversed"],
    ),
}


def debugged(case, **options):
    options = {"trained_in": Arm, "budget": 90_000, **GROUPS, **QUIET, **options}
    return ct.debug(lambda: Arm(**CASES[case][0]), act, **options)


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "three")) for c in CASES]
)
def test_a_mismatch_is_named_mended_and_exported(case, tmp_path):
    faults = debugged(case)
    changes = " ".join(faults.confirmed_rows["change"])
    assert all(words in changes for words in CASES[case][1]), str(faults)
    assert len(faults.confirmed_rows) == (4 if case == "three" else 1)
    faults.save(tmp_path / "faults.csv")
    faults.export(tmp_path / "patch.py")
    exported = runpy.run_path(str(tmp_path / "patch.py"))["patch"](act)
    for mended in (ct.PatchedPolicy(act, tmp_path / "faults.csv"), exported):
        assert plain_return(Arm(**CASES[case][0]), mended) > 0.9 * CLEAN
    assert case != "three" or (faults.confirmed_rows["worth"] > 0.3 * CLEAN).all()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_simulator_does_not_differ_from_itself(seed):
    faults = ct.debug(Arm, act, trained_in=Arm, budget=60_000, seed=seed, **QUIET)
    assert not len(faults.to_frame())
    assert "No other physics showed" in str(faults)


@pytest.mark.slow
def test_other_physics_and_harmless_or_dead_inputs_are_told_and_not_mended():
    def see(seen):
        return seen * [1, 1, 1, 1, 1, 0, 1, 1, 3]

    faults = ct.debug(lambda: Arm(see, friction=0.4), act, trained_in=Arm, budget=90_000, **QUIET)
    assert not len(faults.confirmed_rows)
    assert "at the physics" in str(faults)
    assert "input 5 is dead here" in str(faults)
    assert "gained little: inputs 7 to 8 are constant" in str(faults)


@pytest.mark.slow
def test_an_edited_amount_takes_effect(tmp_path):
    debugged("scale").save(tmp_path / "faults.csv")
    pd.read_csv(tmp_path / "faults.csv").assign(amount=2).to_csv(
        tmp_path / "edited.csv", index=False
    )
    shown = []
    ct.PatchedPolicy(lambda seen: shown.append(seen) or np.zeros(3), tmp_path / "edited.csv")(
        np.ones(9)
    )
    assert shown[0].tolist() == [1, 1, 1, 2, 2, 2, 1, 1, 1]


@pytest.mark.slow
def test_two_buttons_that_are_swapped_are_found(tmp_path):
    def swapped():
        return gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda a: 1 - a, None)

    policy = ct.load_policy("causaltraj.agents:cartpole")
    faults = ct.debug(
        swapped, policy, trained_in="CartPole-v1", max_steps=60, budget=60_000, **QUIET
    )
    faults.export(tmp_path / "patch.py")
    assert faults.return_after == 60
    assert "swapped" in faults.confirmed_rows["change"].item()


def trace(form, tmp_path):
    if form == "log":
        options = {
            "features": "observation",
            "abstraction": "round:-2",
            "design": "step",
            "mutation_rate": 0.01,
        }
        return ct.collect(Arm, act, episodes=100, out=tmp_path / "log", **options, **QUIET).path
    rows, env = [], Arm()
    for episode in range(3 if form == "short" else 100):
        seen = env.reset(seed=episode)[0]
        for step in range(30):
            rows.append((seen, act(seen), step == 29))
            seen = env.step(act(seen))[0]
    seen, actions, dones = map(np.array, zip(*rows, strict=True))
    if form == "csv":
        wide = [
            pd.DataFrame(own).add_prefix(name)
            for name, own in (("obs_", seen), ("action_", actions))
        ]
        pd.concat(wide, axis=1).assign(done=dones).to_csv(tmp_path / "trace.csv", index=False)
        return tmp_path / "trace.csv"
    np.savez(tmp_path / "trace.npz", observations=seen, actions=actions, dones=dones)
    return str(tmp_path / "trace.npz")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "case"),
    [
        ("log", "degrees"),
        ("npz", "groups"),
        ("csv", "offset"),
        ("npz", "motor"),
        ("short", "degrees"),
    ],
)
def test_a_trace_shows_a_mismatch_and_says_what_it_cannot(form, case, tmp_path):
    faults = debugged(case, trained_in=trace(form, tmp_path))
    assert plain_return(Arm(**CASES[case][0]), ct.PatchedPolicy(act, faults)) > 0.85 * CLEAN, str(
        faults
    )
    assert "cannot tell an order" in str(faults)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["given", "found"])
def test_a_delay_is_predicted_away_with_a_memory_that_resets(source, tmp_path):
    options = {"trained_in": Arm} if source == "found" else {}
    faults = ct.debug(Arm, act, disturbances=["delay:action=2"], budget=100_000, **options, **QUIET)
    assert "2 steps late" in " ".join(faults.confirmed_rows["change"]), str(faults)
    faults.save(tmp_path / "faults.csv")
    faults.export(tmp_path / "patch.py")
    patched = ct.PatchedPolicy(act, tmp_path / "faults.csv")
    exported = runpy.run_path(str(tmp_path / "patch.py"))["patch"](act)
    returns = [plain_return(Arm(), own, delay=2) for own in (act, patched, exported)]
    assert returns[0] < 0.3 * CLEAN and returns[1] > 0.8 * CLEAN
    assert returns[2] == pytest.approx(returns[1], rel=1e-4)
    assert patched.has_memory
    side_by_side = ct.evaluate(Arm, patched, disturbances=["delay:action=2"], episodes=100, **QUIET)
    assert side_by_side.performance().mean_return == pytest.approx(returns[1], rel=0.08)


def normalizing_network(path):
    means, spreads = np.r_[POSE, np.zeros(5), 1], np.r_[np.full(7, 0.5), 1e-4, 1e-4]
    weights = WEIGHTS * spreads[:, None]
    model = onnx.load(linear_onnx(path, weights, "action"))
    model.graph.node[0].input[0] = "scaled"
    model.graph.node.insert(0, helper.make_node("Div", ["centred", "spreads"], ["scaled"]))
    model.graph.node.insert(0, helper.make_node("Sub", ["obs", "means"], ["centred"]))
    for name, values in (("means", means), ("spreads", spreads)):
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("case", "named"), [("load", "inputs 7 to 8"), ("degrees", "angles")])
@pytest.mark.slow
def test_inputs_far_from_those_of_training_are_the_first_suspects(case, named, tmp_path):
    policy = normalizing_network(tmp_path / "policy.onnx")
    options = {**GROUPS, **QUIET}
    assert "far outside" not in str(ct.evaluate(Arm, policy, episodes=40, **options))
    broken = lambda: Arm(**CASES[case][0])  # noqa: E731
    assert f"statistics: {named}, by up to" in str(
        ct.evaluate(broken, policy, episodes=40, **options)
    )
    faults = ct.debug(broken, policy, budget=30_000, **options)
    assert faults.return_after > 0.9 * CLEAN, str(faults)


@pytest.mark.parametrize(
    ("trained_in", "message"),
    [
        ("Pendulum-v1", "same shapes"),
        ("gone.npz", "no file"),
        (pd.DataFrame({"obs": [[1.0, 2.0]], "action": [[0.0] * 3]}), "have 2 numbers"),
        (pd.DataFrame({"obs": [[1.0] * 9]}), "no actions"),
    ],
)
def test_what_cannot_be_compared_is_refused(trained_in, message):
    with pytest.raises(ct.InputError, match=message):
        ct.debug(Arm, act, trained_in=trained_in)


@pytest.mark.slow
def test_the_command_line_takes_the_other_simulator():
    system = "--env", f"{__name__}:Arm", "--policy", f"{__name__}:act", "--budget", 40_000
    done = cli(
        "debug", *system, "--trained-in", f"{__name__}:Arm", "--disturb", "gain:action[0]=-1"
    )
    assert "Action 0 is reversed here" in done.stdout


def test_runs_that_end_early_make_no_constant_change():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 1, 2)).repeat(11, axis=1)
    inputs[:20, 5:] = np.nan
    assert not Runs(inputs, rng.choice([-1.0, 1], (200, 10, 1))).responses.any()


def paired(before, after):
    """From each episode's return and ending. Only a crash is a failure."""

    def outcomes(episodes):
        returns, labels = zip(*episodes, strict=True)
        numbers = np.zeros((len(labels), 12))
        numbers[:, 0], numbers[:, 9] = returns, np.equal(labels, "crash")
        return Outcomes(numbers, np.array(labels, object), np.zeros(len(labels), object))

    return TrialResult(outcomes(before), outcomes(after))


def test_a_gain_is_traced_to_the_endings_that_moved_and_failures_that_remain_come_first():
    crash, stall, goal = (-100, "crash"), (0, "stall"), (200, "goal")
    before = [crash] * 10 + [stall] * 40 + [goal] * 50
    unstalled = paired(before, [crash] * 10 + [goal] * 90)
    assert "fails in 10% of episodes, against 10%" in remaining_sentences(unstalled)[0]
    assert source_sentences(unstalled) == [
        "Endings that moved: “goal” from 50% to 90% and “stall” from 40% to 0%. Not clearly moved: "
        "“crash” from 10% to 10%. The endings account for about all of the gain in return."
    ]
    assert remaining_sentences(paired(before, [crash] + [goal] * 99)) == []
    richer = paired(before, [(own + 5, label) for own, label in before])
    assert source_sentences(richer)[0].startswith("No ending clearly moved")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_spring_is_physics_and_no_weak_motor(seed):
    faults = ct.debug(
        lambda: Arm(spring=1.5), act, trained_in=Arm, budget=40_000, seed=seed, **QUIET
    )
    assert "as strong here" not in str(faults) and "points at the physics" in str(faults)
