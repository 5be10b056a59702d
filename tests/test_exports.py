"""An export acts as what was tested, serves as a policy, or is not written."""

import copy
import functools
import runpy
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import causaltraj as ct
from causaltraj.deploy.exports import patch_source, program_files, program_onnx
from causaltraj.deploy.exports.kept_steps import KeptStep, KeptSteps
from tests.helpers import linear_onnx

QUIET = {"progress": False}
PAIR = spaces.Box(-1, 1, (2,))
POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
SUFFIXES = ".py", ".c", ".onnx"


class Guess(gym.Env):
    """Pays for the action `wanted(observation)`. Action 2 is worth most, and is often illegal."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=PAIR, wanted=lambda seen: int(seen[0] > 0), is_masked=False):
        self.observation_space = copy.deepcopy(space)
        self.wanted = wanted
        self.is_masked = is_masked

    def look(self):
        self.seen = self.observation_space.sample()
        self.mask = np.int8([1, 1, self.is_masked and self.np_random.random() < 0.5])
        if isinstance(self.seen, dict) and "action_mask" in self.seen:
            self.seen["action_mask"] = self.mask
            return self.seen, {}
        return self.seen, {"action_mask": self.mask} if self.is_masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.time = 0
        return self.look()

    def step(self, action):
        reward = (
            2.0 * self.mask[2] - 0.5 if action == 2 else float(action == self.wanted(self.seen))
        )
        self.time += 1
        seen, info = self.look()
        return seen, reward, self.time == 4, False, info


def right(seen):
    return int(seen[0] > 0)


def never(seen):
    return 0


def returned(env, policy, **options):
    return ct.evaluate(env, policy, episodes=30, **QUIET, **options).to_frame()["value"][0]


def simplified(env=Guess, policy=right, **options):
    return ct.simplify(env, policy, budget=4000, leaves=2, **QUIET, **options)


@pytest.fixture(scope="module")
def program():
    return simplified()


@pytest.fixture(scope="module")
def faults():
    return ct.debug(Guess, never, budget=12_000, **QUIET)


@pytest.mark.parametrize(
    ("space", "wanted"),
    [
        (spaces.Dict(x=PAIR, action_mask=spaces.MultiBinary(3)), lambda seen: right(seen["x"])),
        (spaces.Dict(a=spaces.Dict(x=PAIR), noise=PAIR), lambda seen: right(seen["a"]["x"])),
        (spaces.Tuple([spaces.Discrete(2), PAIR]), lambda seen: right(seen[1])),
    ],
)
@pytest.mark.slow
def test_each_export_of_a_program_is_a_policy_for_any_observation(space, wanted, tmp_path):
    env = functools.partial(Guess, space, wanted)
    options = {"action_mask": "action_mask" in getattr(space, "keys", list)()}
    program = simplified(env, wanted, **options)
    for suffix in SUFFIXES:
        program.export(path := tmp_path / f"program{suffix}")
        assert returned(env, path, **options) == returned(env, program, **options) > 3.5


LIMITS = {"top": float("inf"), "scale": np.float32([100, 1])}


def scaled(function):
    @functools.wraps(function)
    def wrapper(seen):
        return function(seen) * LIMITS["scale"] + 30

    return wrapper


@scaled
def held_features(seen):
    return np.minimum(seen, LIMITS["top"])


def test_wrapped_features_are_exported_with_their_wrapper_and_constants(tmp_path):
    program = simplified(features=held_features)
    with warnings.catch_warnings(action="error", category=ct.CausalTrajWarning):
        program.export(tmp_path / "program.py")
    act = runpy.run_path(str(tmp_path / "program.py"))["act"]
    assert list(map(act, POINTS)) == list(map(program, POINTS))


def test_an_export_that_takes_the_features_plays_only_with_them(tmp_path):
    features = functools.partial(np.multiply, -3)
    program = simplified(features=features)
    for suffix in SUFFIXES:
        with pytest.warns(ct.CausalTrajWarning, match="takes their values"):
            program.export(path := tmp_path / f"program{suffix}")
        with pytest.raises(ct.InputError, match="--features"):
            returned(Guess, path)
        assert returned(Guess, path, features=features) == returned(Guess, program)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_program_that_would_act_otherwise_is_not_written(
    program, suffix, is_stored, tmp_path, monkeypatch
):
    if is_stored:
        program.save(tmp_path / "program.csv")
        program = ct.Program.load(tmp_path / "program.csv")
    monkeypatch.setattr(program_files, "_condition", lambda *_: "1")
    monkeypatch.setattr(program_onnx._Graph, "_sum", lambda graph, terms: graph._zero)
    with pytest.raises(ct.InputError, match=r"acts otherwise in \d+ of \d+ steps"):
        program.export(tmp_path / f"program{suffix}")
    assert not (tmp_path / f"program{suffix}").exists()


@pytest.mark.parametrize(("test", "why"), [("False", "acts otherwise"), ("inf", "NameError")])
def test_a_patch_that_would_act_otherwise_is_not_written(faults, test, why, tmp_path, monkeypatch):
    faults.save(tmp_path / "faults.json")
    monkeypatch.setattr(patch_source.PatchScript, "_tests", lambda *_: [test])
    for result in (faults, ct.Faults.load(tmp_path / "faults.json")):
        with pytest.raises(ct.InputError, match=why):
            result.export(tmp_path / "patch.py")
    assert not (tmp_path / "patch.py").exists()


def test_a_result_without_kept_steps_says_that_its_export_is_unchecked(program, tmp_path):
    program.save(tmp_path / "program.csv")

    table = pd.read_csv(tmp_path / "program.csv").filter(regex="^(?!kept_steps)")
    with pytest.warns(ct.CausalTrajWarning, match="without a check"):
        ct.Program.load(table).export(tmp_path / "program.py")


def test_kept_steps_come_back_with_every_type_and_bit():
    observation = {"a": (3, np.int8(4), POINTS[:2]), 5: "text", "b": [0.1, float("inf")]}
    steps = KeptSteps([KeptStep(observation, np.int8([1, 0]), 1)])
    assert repr(KeptSteps.from_data(steps.to_data())) == repr(steps)


def test_an_exported_patch_is_a_policy_wherever_its_folder_goes(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    policy = linear_onnx(project / "agent.onnx", [[0, 0, 0], [1, 0, -9]])
    faults = ct.debug(Guess, policy, budget=12_000, **QUIET)
    faults.export(project / "patches" / "patch.py")
    wanted = returned(Guess, ct.PatchedPolicy(policy, faults))
    assert wanted > returned(Guess, policy)
    assert returned(Guess, project.rename(tmp_path / "moved") / "patches" / "patch.py") == wanted


def test_the_patch_of_a_nameless_policy_says_how_to_play_it(tmp_path):
    ct.debug(Guess, lambda _: 0, budget=1000, **QUIET).export(tmp_path / "nameless.py")
    with pytest.raises(ct.InputError, match=r"act = patch\("):
        returned(Guess, tmp_path / "nameless.py")


def greedy(seen, mask):
    return 2 if mask[2] else 0


greedy.takes_mask = True


def test_an_exported_patch_hands_the_mask_on(tmp_path):
    env = functools.partial(Guess, is_masked=True)
    faults = ct.debug(env, greedy, budget=12_000, action_mask=True, **QUIET)
    faults.export(tmp_path / "masked.py")
    wanted = returned(env, ct.PatchedPolicy(greedy, faults), action_mask=True)
    assert returned(env, tmp_path / "masked.py") == wanted > returned(env, greedy)


class Counting:
    """Right in an episode's first two steps, where the sign allows."""

    def reset(self):
        self.time = 0

    def act(self, seen):
        self.time += 1
        return right(seen) * (self.time < 3)

    def act_on_each(self, observations, *, rngs, memories):
        for memory in memories:
            memory["time"] = memory.get("time", 0) + 1
        return [right(o) * (m["time"] < 3) for o, m in zip(observations, memories, strict=True)]


def on_rows(batch):
    return 1 * (batch[:, 0] > 0.5)


on_rows.batched = True


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [Counting().act, type("Batches", (), {"act_batch": Counting.act_on_each})(), on_rows]
)
def test_an_exported_patch_asks_each_kind_of_policy_as_a_verb_does(policy, tmp_path):
    faults = ct.debug(Guess, policy, budget=12_000, **QUIET)
    faults.export(tmp_path / "patch.py")
    exported = runpy.run_path(str(tmp_path / "patch.py"))["patch"](policy)
    wanted = returned(Guess, ct.PatchedPolicy(policy, faults))
    assert returned(Guess, exported) == wanted > returned(Guess, policy)
    idle = tmp_path / "idle.py"
    faults.save(tmp_path / "faults.csv")

    ct.Faults.load(pd.read_csv(tmp_path / "faults.csv").assign(confirmed=False)).export(idle)
    assert returned(Guess, runpy.run_path(str(idle))["patch"](policy)) == returned(Guess, policy)
