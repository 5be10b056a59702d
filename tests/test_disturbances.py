"""Disturbances, against what a plain loop with a hand-written wrapper would see."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import causaltraj as ct
from benchmarks.limits import UNIT, Tracker, copy
from causaltraj.edits.disturbances import Disturbance, Written
from causaltraj.edits.disturber import Disturber
from causaltraj.edits.targets import Signal, Targets
from causaltraj.logs.streams import keyed_uniforms
from causaltraj.policies.actions import ActionSpace
from tests.helpers import Counter, Turns, cli, linear_onnx

QUIET = {"progress": False}


class Ramp(gym.Env):
    """Shows 1, 2, 3 and so on, ten times that, and a constant. It notes the actions that arrive."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(-100, 100, (2,), np.float64)

    def __init__(self, arrived=None, length=6, start=1.0):
        self.arrived, self.length, self.start = [] if arrived is None else arrived, length, start

    def shown(self):
        return np.array([self.start + self.time, 10 * (self.start + self.time), 7])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.arrived.clear()
        return self.shown(), {}

    def step(self, action):
        self.arrived.append(action.tolist())
        self.time += 1
        return self.shown(), float(action.sum()), False, self.time == self.length, {}


def arrivals(*disturbances, length=6, **options):
    """In the last episode, of a policy that hands on the first two inputs."""
    arrived = []
    ct.evaluate(
        lambda: Ramp(arrived, length),
        lambda seen: seen[:2],
        episodes=2,
        plain_loop=True,
        disturbances=disturbances,
        **options | QUIET,
    )
    return np.array(arrived)


RAMP = np.arange(1.0, 7)


@pytest.mark.parametrize(
    ("disturbances", "first", "second"),
    [
        (["bias:observation[0]=-0.5"], RAMP - 0.5, 10 * RAMP),
        (["gain:action=0.5"], RAMP / 2, 5 * RAMP),
        (["delay:observation[1:]=2"], RAMP, [10, 10, 10, 20, 30, 40]),
        (["delay:action[0]=2"], [0, 0, 1, 2, 3, 4], 10 * RAMP),
        (["delay:action=1", "delay:observation=1"], [0, 1, 1, 2, 3, 4], [0, 10, 10, 20, 30, 40]),
        (["dropout:observation=1"], [1] * 6, [10] * 6),
        (["dropout:action[1]=1"], RAMP, [0] * 6),
        (["bias:fast=1", "gain:both=2", "bias:both=3"], 2 * RAMP + 3, 20 * RAMP + 4),
        (["gain:action=5"], 5 * RAMP, [50, 100, 100, 100, 100, 100]),
        (["bias:both=2sd"], RAMP + 2 * RAMP.std(), 10 * RAMP + 20 * RAMP.std()),
        (["vary:start=3"], RAMP + 2, 10 * RAMP + 20),
    ],
)
def test_each_kind_does_what_it_says(disturbances, first, second):
    names = {"groups": {"both": "0:2"}, "feature_names": ["slow", "fast", "still"]}
    if disturbances == ["vary:start=3"]:
        arrived = []
        make = lambda start=1.0: Ramp(arrived, start=start)  # noqa: E731
        ct.evaluate(make, lambda o: o[:2], episodes=2, plain_loop=True, disturbances=disturbances)
    else:
        arrived = arrivals(*disturbances, **names)
    np.testing.assert_allclose(arrived, np.transpose([first, second]))


def test_noise_is_normal_and_fresh_for_each_number_and_step():
    space = {"length": 1000, "max_steps": 1000}
    noise = arrivals("gain:observation=0", "noise:observation=3", **space)
    assert stats.kstest(noise.ravel() / 3, "norm").pvalue > 0.001
    assert abs(np.corrcoef(*noise.T)[0, 1]) < 0.1
    assert abs(np.corrcoef(noise[1:, 0], noise[:-1, 0])[0, 1]) < 0.1


def test_a_dropout_loses_its_whole_target_at_its_chance():
    arrived = arrivals(
        "gain:observation=0.01", "dropout:observation=0.3", length=1000, max_steps=1000
    )
    is_kept = np.diff(arrived, axis=0) == 0
    assert (is_kept[:, 0] == is_kept[:, 1]).all()
    assert is_kept.mean() == pytest.approx(0.3, abs=0.05)


def test_neighbouring_keys_steps_and_streams_draw_independently():
    keys, streams = np.arange(300, dtype=np.uint64), np.arange(20, dtype=np.uint64)
    draws = np.array([keyed_uniforms(keys, np.full(300, step), streams) for step in range(20)])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    for axis in range(3):
        ahead = np.roll(draws, 1, axis)
        assert abs(np.corrcoef(draws.ravel(), ahead.ravel())[0, 1]) < 0.012


def test_lanes_that_start_at_any_time_keep_their_own_delays():
    action = Signal("action", None, 1, True)
    space = ActionSpace("Box", [-1e6], [1e6], [1], "float64")
    disturber = Disturber(4, space, {})
    rng = np.random.default_rng(0)
    pasts, delays = [[] for _ in range(4)], np.zeros(4, int)
    for tick in range(300):
        for lane in np.flatnonzero((rng.random(4) < 0.05) | (tick == 0)):
            pasts[lane], delays[lane] = [], rng.integers(1 + tick // 20)
            delay = Disturbance.of(Written("delay", "action", delays[lane]), Targets([action]))
            disturber.start(np.array([lane]), [delay], 0)
        steps, sent = np.array(list(map(len, pasts))), rng.normal(size=(4, 1))
        found = disturber.applied(sent, np.arange(4), steps, None)
        for past, delay, own, arrived in zip(pasts, delays, sent, found, strict=True):
            past.append(own[0])
            assert arrived[0] == (past[-1 - delay] if delay < len(past) else 0)


def test_endings_and_rewards_see_the_true_state():
    found = ct.evaluate(
        Ramp,
        lambda seen: np.zeros(2),
        disturbances=["bias:observation=50"],
        ending=lambda seen, *_: str(seen[0]),
        episodes=2,
        **QUIET,
    )
    assert "7.0" in found.to_frame()["measure"].to_list()


@pytest.mark.slow
def test_pairs_share_their_noise_on_any_number_of_workers():
    noisy = {"disturbances": ["noise:observation=0.5sd", "dropout:action=0.2"], **QUIET}
    duel = ct.evaluate(Tracker, copy, baseline=lambda seen: copy(seen), episodes=64, **noisy)
    assert (
        duel.to_frame().query("policy == 'difference' and measure == 'return'")["value"].item() == 0
    )
    alone, shared = (ct.evaluate(Tracker, copy, episodes=64, workers=n, **noisy) for n in (1, 2))
    assert alone.to_frame().equals(shared.to_frame())


def test_every_lane_of_a_wide_simulator_has_its_own_noise():
    class Ramps(gym.vector.SyncVectorEnv):
        pass

    def act(seen):
        return seen[:, :2] * [1, 0]

    act.batched = True
    found = ct.evaluate(
        Ramps([Ramp] * 128), act, episodes=512, disturbances=["noise:action[1]=2"], **QUIET
    )
    row = found.to_frame().iloc[0]
    assert row["std"] == pytest.approx(2 * 6**0.5, rel=0.1)
    assert row["value"] == pytest.approx(RAMP.sum(), abs=0.8)


def test_discrete_actions_are_random_at_that_chance_and_stay_legal():
    options = {"episodes": 600, **QUIET}
    found = ct.evaluate(Counter, lambda _: 0, disturbances=["noise:action=0.3"], **options)
    assert found.performance().mean_return == pytest.approx(5 * 0.3, abs=0.25)
    late = ["noise:action=1", "dropout:action=0.2"]
    found = ct.evaluate(
        Turns, lambda step: step % 3, disturbances=late, action_mask=True, **options
    )
    assert found.to_frame()["std"][0] > 0


@pytest.mark.parametrize("env_seed", [None, 5])
@pytest.mark.slow
def test_a_log_keeps_its_disturbances_and_replays_with_them(tmp_path, env_seed):
    system = {"disturbances": ["noise:wanted=0.5sd", "delay:action=1"], "groups": {"wanted": "1:2"}}
    options = {"out": tmp_path, "abstraction": "round:-2", "env_seed": env_seed, **QUIET}
    log = ct.collect(Tracker, copy, episodes=40, **options, **system)
    assert {name: ct.read_log(tmp_path).settings[name] for name in system} == system
    curves = ct.prune(log, Tracker, copy, methods=["frequency"], eval_episodes=8, **QUIET)
    assert curves.to_frame()["mean_return"].max() < -3
    with pytest.raises(ct.InputError, match="disturbances"):
        ct.collect(Tracker, copy, episodes=50, **options)
    with pytest.raises(ct.InputError, match="disturbances"):
        ct.prune(log, Tracker, copy, disturbances=["delay:action=2"], **QUIET)


@pytest.mark.parametrize(
    "disturbance", ["delay:action=6", "noise:action=0.6", "dropout:observation=0.6"]
)
@pytest.mark.slow
def test_explain_plays_the_episode_that_evaluate_names(disturbance):
    system = "CartPole-v1", "causaltraj.agents:cartpole"
    options = {"disturbances": [disturbance], "max_steps": 100, **QUIET}
    evaluation = ct.evaluate(*system, episodes=40, **options)
    (note,) = [note for note in evaluation.notes if "the lowest is" in note]
    lowest, seed = note.rstrip(").").split("the lowest is ")[1].split(" (seed ")
    explanation = ct.explain(*system, episode_seed=int(seed), budget=6000, **options)
    assert explanation.final_return == float(lowest) < 100
    assert "a replay" in " ".join(explanation.notes)
    assert len(explanation.film().original.frames) == float(lowest) + 1


@pytest.mark.slow
def test_a_bias_is_mended_by_what_the_policy_sees():
    biased = {"disturbances": [f"bias:observation[1]={UNIT}"], **QUIET}
    faults = ct.debug(Tracker, copy, budget=150_000, **biased)
    mended = ct.evaluate(Tracker, ct.PatchedPolicy(copy, faults), episodes=200, **biased)
    assert mended.performance().mean_return > -5 > -19 > faults.return_before


def two_keys():
    box = Ramp.observation_space
    space = gym.spaces.Dict(a=gym.spaces.Box(-9, 9, (5,)), state=box)
    return gym.wrappers.TransformObservation(
        Ramp(), lambda o: {"a": np.zeros(5, np.float32), "state": o}, space
    )


def test_a_range_lies_in_the_key_that_the_network_reads(tmp_path):
    policy = linear_onnx(tmp_path / "p.onnx", [[1, 0], [0, 0], [0, 0]], "action")
    options = {"groups": {"slow": "0:1"}, "disturbances": ["gain:slow=2"], "episodes": 2, **QUIET}
    assert ct.evaluate(two_keys, policy, **options).performance().mean_return == 2 * RAMP.sum()
    with pytest.raises(ct.InputError, match=r"a or state.*state\[0:1\]"):
        ct.evaluate(two_keys, lambda seen: seen["state"][:2], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disturbances": ["noise:gyro=1"]}, "no target 'gyro'.*pole_angle"),
        ({"disturbances": ["lag:action=1"]}, "noise, bias, gain, delay, dropout"),
        ({"disturbances": ["delay=2"]}, "KIND:TARGET=SIZE"),
        ({"disturbances": ["delay:action=1.5"]}, "whole number"),
        ({"disturbances": ["delay:action=1sd"]}, "Only noise and bias"),
        ({"disturbances": ["noise:observation=-1"]}, "at least 0"),
        ({"disturbances": ["noise:observation=nan"]}, "no number"),
        ({"disturbances": ["noise:action=2"]}, "chance from 0 to 1"),
        ({"disturbances": ["gain:action=0.9"]}, "no amount"),
        ({"disturbances": ["bias:observation[2:9]=1"]}, "from 0 to 3"),
        ({"disturbances": ["vary:wind=1"]}, "no keyword 'wind'"),
        ({"disturbances": ["vary:mass=2"]}, "no MuJoCo task"),
        ({"groups": {"pole_angle": "0:2"}}, "is taken"),
        ({"groups": {"pole": "3:2"}}, "no part"),
        ({"groups": ["pole"]}, "NAME=3:6"),
    ],
)
def test_a_wrong_name_or_size_is_refused_before_any_step(options, message):
    with pytest.raises(ct.InputError, match=message):
        ct.evaluate("CartPole-v1", lambda _: 1 / 0, **options)


def test_a_size_in_sd_of_a_constant_is_refused():
    with pytest.raises(ct.InputError, match="does not vary"):
        arrivals("noise:observation[2]=1sd")


@pytest.mark.slow
def test_the_command_line_takes_groups_and_disturbances():
    system = "--env", "CartPole-v1", "--policy", "causaltraj.agents:cartpole", "--episodes", 30
    done = cli("evaluate", *system, "--group", "pole=2:4", "--disturb", "gain:pole=-1")
    assert "fails in 100%" in done.stdout
    assert "played with gain:pole=-1" in done.stdout
