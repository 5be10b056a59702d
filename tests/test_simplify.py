import ctypes
import pickle
import runpy
import shutil
import subprocess
from itertools import count

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import toy_case
from causaltraj.logs.observations import flatten
from causaltraj.trials.evolution import EvolutionStrategy
from tests.helpers import cli, linear_onnx, quarter_of

QUIET = {"progress": False}
ACTIONS = {
    "discrete": gym.spaces.Discrete(3, start=1),
    "multi": gym.spaces.MultiDiscrete([2, 3]),
    "box": gym.spaces.Box(-1, 1, (2,)),
}
HOSTILE_NAMES = ["x */ ); import os  # \\", "int", "class"]
HOSTILE_ACTIONS = ["up */ ;\nraise SystemExit", "stay", "down ??/ \\"]


def best_action(kind, seen):
    x, y, _ = seen["place"]
    if kind == "box":
        return np.clip([x if y > 0 else -x, 0.5 * y], -1, 1)
    return 1 + 2 * (x + y > 0.2) if kind == "discrete" else np.array([x > 0, 2 * (x > 0)], int)


class Plane(gym.Env):
    """Pays for the best action at a random place. The third number is noise."""

    observation_space = gym.spaces.Dict(place=gym.spaces.Box(-1, 1, (3,)))
    steps = 0

    def __init__(self, kind="discrete", is_masked=False):
        self.kind = kind
        self.is_masked = is_masked
        self.action_space = ACTIONS[kind]

    def get_action_meanings(self):
        return HOSTILE_ACTIONS

    def look(self):
        self.seen = {"place": self.np_random.uniform(-1, 1, 3).astype(np.float32)}
        return self.seen, {"action_mask": mask_at(self.seen)} if self.is_masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        Plane.steps += 1
        self.time += 1
        assert not self.is_masked or mask_at(self.seen)[action - 1]
        miss = np.abs(np.subtract(action, best_action(self.kind, self.seen))).sum()
        seen, info = self.look()
        return seen, -float(miss), self.time == 5, False, info


def mask_at(seen):
    return np.array([True, True, seen["place"][2] < 0.5])


def simplified(kind, is_masked=False, **options):
    def policy(seen):
        action = best_action(kind, seen)
        return 2 if is_masked and not mask_at(seen)[action - 1] else action

    env = {"env_kwargs": {"kind": kind, "is_masked": is_masked}, "action_mask": is_masked}
    return ct.simplify(Plane, policy, **{"budget": 30_000, "leaves": 4, **env, **QUIET, **options})


@pytest.fixture(scope="module")
def programs():
    found = {kind: simplified(kind, feature_names=HOSTILE_NAMES) for kind in ACTIONS}
    return found | {"masked": simplified("discrete", True)}


PLACES = [{"place": p} for p in np.random.default_rng(0).uniform(-1, 1, (500, 3)).astype("f4")]


@pytest.mark.parametrize("kind", ACTIONS)
def test_the_smallest_program_is_found_without_its_idle_terms(programs, kind):
    program = programs[kind]
    table = program.to_frame()
    misses = [np.abs(program(seen) - best_action(kind, seen)).sum() for seen in PLACES]
    assert program.leaves == 2 and np.mean(misses) < 0.06
    assert table["leaves"].is_unique and table["recovered"][0] < 0.7
    assert table.query("chosen")["weights"].item() == {"discrete": 3, "multi": 2, "box": 6}[kind]
    assert "class" not in str(program)


def test_each_line_has_its_true_share_and_worth(programs):
    """A random action misses by 1 on average, and a line has 0.405 or 0.595 of five steps."""
    for line, share in zip(programs["discrete"].details.lines, (0.405, 0.595), strict=True):
        worth = 5 * share / (1 - (1 - share) ** 5)
        assert line.share == pytest.approx(share, abs=0.1)
        assert (
            line.worth == pytest.approx(worth, abs=line.ci_high - line.ci_low) and line.ci_low > 1
        )
    assert str(programs["discrete"]).count("of steps, worth") == 2


def c_function(path, program, is_masked):
    if shutil.which("cc") is None:
        pytest.skip("no C compiler")
    library = path.with_suffix(".so")
    flags = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-o", library, path], check=True)
    act = ctypes.CDLL(str(library)).act
    space = program.provenance.action_space

    def call(seen, mask):
        action = np.zeros(space["shape"], "f4" if space["kind"] == "Box" else "i4")
        arrays = [flatten(seen), *[np.uint8(mask)] * is_masked, action]
        returned = act(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))
        return action if space["shape"] else returned

    return call


def assert_exports_act_alike(program, observations, folder, mask_of=None):
    for suffix in ("py", "c", "onnx"):
        program.export(folder / f"program.{suffix}")
    source = (folder / "program.py").read_text()
    assert "import causaltraj" not in source
    python = runpy.run_path(str(folder / "program.py"))["act"]
    compiled = c_function(folder / "program.c", program, bool(mask_of))
    session = onnxruntime.InferenceSession(folder / "program.onnx")
    for seen in observations:
        mask = mask_of(seen) if mask_of else np.ones(1)
        own = program(seen, info={"action_mask": mask})
        parts = seen if isinstance(seen, dict) else {"observation": seen}
        feed = {
            given.name: mask[None]
            if given.name == "action_mask"
            else np.float32([parts[given.name]])
            for given in session.get_inputs()
        }
        others = (
            python(seen, *[mask] * bool(mask_of)),
            compiled(seen, mask),
            session.run(None, feed)[0][0],
        )
        for other in others:
            assert np.shape(other) == np.shape(own) and np.allclose(other, own, atol=1e-6)


@pytest.mark.parametrize("kind", [*ACTIONS, "masked"])
def test_python_c_and_onnx_act_alike(programs, kind, tmp_path):
    edges = [{"place": np.float32([x / 10, y / 10, 0])} for x in range(-5, 6) for y in range(-5, 6)]
    mask_of = mask_at if kind == "masked" else None
    assert_exports_act_alike(programs[kind], PLACES + edges, tmp_path, mask_of)
    env = {"kind": kind.replace("masked", "discrete"), "is_masked": bool(mask_of)}
    options = {"env_kwargs": env, "action_mask": bool(mask_of), "episodes": 20, **QUIET}
    files = ["program.py", *["program.onnx"] * (not mask_of)]
    policies = [programs[kind], *(tmp_path / name for name in files)]
    returns = [ct.evaluate(Plane, p, **options).to_frame()["value"][0] for p in policies]
    assert np.ptp(returns) < 1e-4 and returns[0] > -1


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_a_saved_program_acts_the_same(programs, suffix, tmp_path):
    program = programs["box"]
    program.save(tmp_path / f"program.{suffix}")
    for other in (
        ct.Program.load(tmp_path / f"program.{suffix}"),
        pickle.loads(pickle.dumps(program)),
    ):
        pd.testing.assert_frame_equal(other.to_frame(), program.to_frame())
        assert str(other) == str(program) and other.notes == program.notes
        assert all((other(seen) == program(seen)).all() for seen in PLACES[:20])
    assert program.plot()._repr_png_().startswith(b"\x89PNG")


def test_the_table_decides_which_program_acts(programs, tmp_path):
    programs["discrete"].save(tmp_path / "program.csv")
    table = pd.read_csv(tmp_path / "program.csv")
    smallest = ct.Program.load(table.assign(chosen=table["leaves"] == 1))
    assert len(set(map(smallest, PLACES))) == 1 and "Another program" in smallest.notes[0]
    for column, value in (("chosen", True), ("tree", '{"preferences":[[9]]}'), ("tree", "[1,")):
        with pytest.raises(ct.InputError, match=f"'{column}'"):
            ct.Program.load(table.assign(**{column: value}))


@pytest.mark.slow
def test_a_programs_lines_are_the_states_of_a_study(programs, tmp_path):
    program = programs["masked"]
    program.save(tmp_path / "program.json")
    system = Plane, lambda seen: best_action("discrete", seen)
    logs = [
        ct.collect(*system, abstraction=a, episodes=200, **QUIET)
        for a in (program, tmp_path / "program.json")
    ]
    pd.testing.assert_frame_equal(logs[0].steps, logs[1].steps)
    assert logs[0].n_states == program.leaves and ct.estimate(logs[0]).to_frame()["clear"].all()
    assert len(ct.prune(logs[0], *system, methods=["auto"], eval_episodes=10).to_frame()) > 2
    assert "lines of a program" in ct.report(logs[0], out=tmp_path / "report.md").read_text()


def diagonal(seen):
    return {"sum": float(np.sum(seen["place"][:2]))}


@pytest.mark.slow
def test_own_features_travel_in_the_python_file(tmp_path):
    program = simplified("discrete", features=diagonal, budget=10_000)
    assert "\nif sum > 0.2:\n" in str(program)
    program.export(tmp_path / "program.py")
    assert list(map(ct.load_policy(tmp_path / "program.py"), PLACES)) == list(map(program, PLACES))
    program.save(tmp_path / "program.csv")
    with pytest.raises(ct.InputError, match="Name them again"):
        ct.Program.load(tmp_path / "program.csv")(PLACES[0])
    assert ct.Program.load(tmp_path / "program.csv", features=diagonal)(PLACES[0]) == program(
        PLACES[0]
    )
    with pytest.warns(ct.CausalTrajWarning, match="takes their values"):
        program.export(tmp_path / "program.c")


def test_the_budget_holds_and_too_few_leaves_are_admitted():
    Plane.steps = 0
    program = simplified("box", leaves=1, budget=8000)
    assert 4000 < Plane.steps <= 8000
    assert program.leaves == 1 and program.notes[0].startswith("No program was found")


@pytest.mark.slow
def test_tuning_ends_where_the_budget_allows_no_generation(monkeypatch):
    calls = count()

    def stuck(strategy, point, *arguments):
        assert next(calls) < 100
        return [point]

    monkeypatch.setattr(EvolutionStrategy, "path", stuck)
    assert simplified("box", leaves=1, budget=8000).leaves == 1 and next(calls) > 0


def test_a_budget_too_small_for_one_lesson_is_refused():
    with pytest.raises(ct.InputError, match="Raise --budget"):
        ct.simplify("CartPole-v1", "causaltraj.agents:cartpole", budget=2000, **QUIET)


def test_the_verdict_comes_from_episodes_that_chose_nothing():
    class Fickle(Plane):
        def step(self, action):
            is_measured = quarter_of(self.np_random_seed) == 3
            seen, reward, *rest = super().step(action)
            return seen, reward + 100 * is_measured, *rest

    program = ct.simplify(
        Fickle, lambda s: best_action("discrete", s), budget=8000, leaves=2, **QUIET
    )
    assert program.to_frame()["mean_return"].min() > 490


@pytest.mark.slow
def test_a_program_that_fails_more_often_does_not_pass():
    """One leaf loses almost nothing, but misses the rare second action, which counts as failure."""

    class Rare(Plane):
        def step(self, action):
            self.has_missed = (self.time and self.has_missed) or action != wary(self.seen)
            seen, _, *rest, _ = super().step(action)
            return seen, float(action < 3), *rest, {"is_success": not self.has_missed}

    def wary(seen):
        return 2 if seen["place"][0] > 0.9 else 1

    assert ct.simplify(Rare, wary, budget=20_000, leaves=2, **QUIET).leaves == 2
    assert "fails more often" in ct.simplify(Rare, wary, budget=20_000, leaves=1, **QUIET).notes[0]


@pytest.mark.slow
def test_where_all_programs_fail_more_the_smallest_that_keeps_the_return_is_given():
    """No tree can see the traps. A third leaf would gain a little return."""

    def is_trap(seen):
        return seen["place"][2] * 500 % 1 < 0.05

    def fussy(seen):
        return 2 if is_trap(seen) or seen["place"][1] < -0.96 else 1 + 2 * (seen["place"][0] > 0)

    class Fussy(Plane):
        def step(self, action):
            miss = abs(action - fussy(self.seen))
            self.is_trapped = (self.time and self.is_trapped) or (is_trap(self.seen) and miss)
            seen, _, *rest, _ = super().step(action)
            return seen, -float(miss), *rest, {"is_success": not self.is_trapped}

    program = ct.simplify(Fussy, fussy, recovered=0.85, budget=150_000, leaves=4, **QUIET)
    assert program.leaves == 2 and "clearly fails more often" in program.notes[0]


def test_a_program_does_not_copy_the_idling_of_a_policy_that_samples(tmp_path):
    class Corridor(gym.Env):
        """Action 0 waits, 1 goes on and 2 gives up."""

        observation_space = gym.spaces.Box(0, 3, (2,))
        action_space = gym.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            self.place = 0
            return np.float32([1, 0]), {}

        def step(self, action):
            self.place += action == 1
            is_there = self.place == 3
            return np.float32([1, self.place]), 1.0 * is_there, is_there or action == 2, False, {}

    dawdler = linear_onnx(tmp_path / "dawdler.onnx", [np.log([0.6, 0.39, 0.01]), [0, 0, 0]])
    program = ct.simplify(Corridor, dawdler, stochastic=True, max_steps=40, budget=20_000, **QUIET)
    assert program.leaves == 1 and program(np.float32([1, 0])) == 1


def test_returns_tune_what_imitation_gets_wrong():
    """The policy's errors are lopsided, so its best imitation is not the best formula."""

    class Lopsided(Plane):
        def step(self, action):
            gap = action[0] - 0.43
            seen, _, *rest = super().step(action)
            return seen, -abs(gap) * (10 if gap > 0 else 1), *rest

    def policy(seen):
        return [1 if seen["place"][2] * 50 % 1 < 0.1 else 0.43, 0]

    options = {"env_kwargs": {"kind": "box"}, "leaves": 1, "recovered": 1, "budget": 20_000}
    program = ct.simplify(Lopsided, policy, **options, **QUIET)
    # The policy's mean action keeps 100% of its lead, and the best constant about 180%.
    assert program.to_frame()["recovered"].item() > 1.3


def test_pixels_memory_and_no_lead_are_refused_with_a_way_on():
    class Remembering:
        def reset(self):
            self.count = 0

        def __call__(self, seen):
            self.count += 1
            return 1 + self.count % 2

    class Screen(Plane):
        observation_space = gym.spaces.Box(0, 255, (32, 32), np.uint8)

        def look(self):
            return np.zeros((32, 32), np.uint8), {}

    for env, policy, words in (
        (Screen, lambda seen: 1, "--features"),
        (Plane, Remembering(), "has a memory"),
        (Plane, lambda seen: 4 - best_action("discrete", seen), "not clearly better"),
    ):
        with pytest.raises(ct.InputError, match=words):
            ct.simplify(env, policy, budget=20_000, **QUIET)


@pytest.mark.slow
def test_taxi_is_read_by_its_parts(tmp_path):
    case = toy_case("Taxi-v4")
    program = ct.simplify(case.env, case.policy, budget=150_000, max_steps=30, **QUIET)
    assert "passenger aboard" in str(program) and "column" in str(program)
    assert program.to_frame().query("chosen")["recovered"].item() > 0.9
    assert_exports_act_alike(program, range(500), tmp_path)


@pytest.mark.slow
def test_minigrid_from_the_shell(tmp_path):
    system = "--env", "MiniGrid-LavaCrossingS9N1-v0", "--policy", "causaltraj.agents:lava"
    files = "--out", tmp_path / "program.csv", "--export", tmp_path / "lava.py"
    done = cli("simplify", *system, "--budget", 100_000, "--max-steps", 40, *files)
    assert done.returncode == 0 and "lava ahead" in done.stdout and "Lead kept" in done.stdout
    env = gym.make("minigrid:" + system[1])
    views = [env.reset(seed=seed)[0] for seed in range(20)]
    views += [env.step(action)[0] for action in np.random.default_rng(0).integers(3, size=60)]
    assert_exports_act_alike(ct.Program.load(tmp_path / "program.csv"), views, tmp_path)
