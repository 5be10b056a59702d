"""Limits against their closed forms, and rare failures against their known rates."""

import math
import pickle
import re

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import causaltraj as ct
from benchmarks.limits import ALLOWED, LOSS, UNIT, Tracker, copy, stressed
from causaltraj.core.text import percent
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.stats.dose_response import shown_below
from causaltraj.stats.intervals import rate_interval
from causaltraj.stats.performance import rate_text
from causaltraj.verbs.evaluate.rare import InverseSampling
from causaltraj.verbs.stress.search import Search
from causaltraj.verbs.stress.staircase import Limit, next_doses, rungs_between
from tests.helpers import cli

QUIET = {"progress": False}
ONE = {"kinds": ["noise"], "targets": ["observation[1]"], "loss": LOSS, **QUIET}


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [None, 0.5])
def test_limits_match_their_closed_forms(fuse):
    table = stressed(fuse, 0, budget=700_000)
    known = table.dropna(subset="truth")
    assert len(known) == (3 if fuse else 7)
    assert (known["error"].abs() < 0.2).all()
    assert known["covers"].sum() >= len(known) - 1
    assert known["checked"].all()
    ignored = table[table["target"].isin(["observation[0]", "observation[2]"])]
    assert len(ignored) == 14
    assert (ignored["status"] == "held").all()


@pytest.mark.parametrize("slope", [1.5, 3])
@pytest.mark.parametrize("episodes", [48, 400])
def test_the_staircases_intervals_cover(slope, episodes):
    rng = np.random.default_rng(0)
    rungs = rungs_between(1e-4, 100)
    covered = 0
    for truth in 10 ** rng.uniform(-2, 0.5, 60):
        limit, doses, excess = Limit(), np.zeros(0), np.zeros(0)
        while len(doses) < episodes:
            new = np.tile(next_doses(limit, rungs, doses, 0.25), 1 + len(doses) // 24)
            failed = rng.random(len(new)) < 1 / (1 + 4 * (new / truth) ** -slope)
            doses, excess = np.r_[doses, new], np.r_[excess, failed - 0.2]
            limit = limit.updated(rungs, doses, excess[None], 0.2, 0.95)
        covered += limit.held <= truth <= limit.broke
    assert covered >= 54


def test_a_bound_that_the_fit_has_moved_past_no_longer_stands():
    doses = np.repeat([0.1, 1.0], 8)
    lucky = Limit(0.1, 0.1, 0.05, 0.1)
    found = lucky.updated(rungs_between(0.01, 1), doses, (doses[None] > 0.5) - 0.2, 0.2, 0.95)
    assert (found.held, found.broke) == (0.05, 1)


@pytest.mark.parametrize("failures", [0, 1, 4])
def test_holding_at_one_dose_is_clopper_and_pearsons_test(failures):
    for count in range(failures + 1, 70):
        shown = shown_below(np.ones(count), (np.arange(count) < failures) - 0.2, 0.8, 0.025)
        assert len(shown) == (stats.binom.cdf(failures, count, 0.2) < 0.025)


@pytest.fixture(scope="module")
def limits():
    names = {"feature_names": ["idle", "<b>wanted</b>", "spare"]}
    return ct.stress(
        Tracker, copy, kinds=["noise", "delay"], loss=LOSS, budget=120_000, **names, **QUIET
    )


def test_a_row_goes_on_in_evaluate(limits):
    table = limits.to_frame().query("status == 'breaks' and kind == 'noise'")
    assert set(table["target"]) == {"action", "observation", "<b>wanted</b>"}
    assert table["distortion"].is_monotonic_increasing
    for row in table.itertuples():
        names = ["idle", "<b>wanted</b>", "spare"]
        found = ct.evaluate(
            Tracker,
            copy,
            disturbances=[row.disturbance],
            feature_names=names,
            episodes=300,
            **QUIET,
        )
        assert -found.performance().mean_return / 20 == pytest.approx(ALLOWED, rel=0.3)
        assert row.distortion == pytest.approx(
            (ALLOWED * (3 if row.unit == "sd" else 1)) ** 0.5, rel=0.2
        )


def test_disturbances_together_break_it_sooner(limits):
    together = limits.details.together
    assert len(together.disturbances) == 4
    found = ct.evaluate(Tracker, copy, disturbances=together.disturbances, episodes=300, **QUIET)
    assert 0.2 < limits.together < 0.6
    assert -found.performance().mean_return / 20 == pytest.approx(ALLOWED, rel=0.4)


def test_a_joint_limit_that_luck_suggested_does_not_stand(monkeypatch):
    combine = Search._combine

    def mislead(search):
        combine(search)
        search.together.limit = Limit(0.02, 0.02, 0.019, 0.02)

    monkeypatch.setattr(Search, "_combine", mislead)
    found = ct.stress(
        Tracker, copy, **ONE | {"targets": ["observation[1]", "action"]}, budget=40_000
    )
    assert not found.together < 0.2


def test_the_chart_and_the_table_of_weak_points_begin_with_the_headlines(limits):
    weakest = limits.to_frame().set_index("disturbance").loc[limits.details.curves[0].disturbance]
    assert (
        limits.plot()
        .axes[0]
        .get_yticklabels()[0]
        .get_text()
        .startswith(f"{weakest.target}\n{weakest.kind}")
    )
    phrase = re.match(r"The weakest point is (.*?)( \(|\. )", limits.notes[0])[1]
    assert re.search(rf"no disturbance .*\n {re.escape(phrase)} ", str(limits))


def test_episodes_that_all_time_out_are_not_said_to_end_badly(limits):
    assert "only the returns are compared" in str(limits) and "for a failure" not in str(limits)
    assert not any(any(curve.added_failures) for curve in limits.details.curves)


class Beat(gym.Env):
    """It pays for repeating the signal, which is random but for a cycle of 2 steps."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.level = 0, 0.0
        return self.signal(), {}

    def signal(self):
        return np.float32([self.level + 0.5 * (-1) ** self.time])

    def step(self, action):
        reward = -float((action[0] - self.signal()[0]) ** 2)
        self.time += 1
        self.level += self.np_random.normal(0, 0.25)
        return self.signal(), reward, False, self.time == 60, {}


@pytest.mark.parametrize("seed", range(3))
def test_a_short_delay_that_harms_is_not_hidden_by_longer_ones_in_phase(seed):
    asked = {"kinds": ["delay"], "targets": ["observation"], "loss": 0.15, "budget": 30_000}
    found = ct.stress(Beat, lambda seen: seen, seed=seed, **asked, **QUIET)
    assert found.to_frame()["ci_low"].tolist() == [1]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_limits_come_back_from_their_file(limits, suffix, tmp_path):
    limits.save(tmp_path / f"limits{suffix}")
    loaded = ct.Limits.load(tmp_path / f"limits{suffix}")
    assert loaded.to_frame().equals(limits.to_frame())
    assert str(loaded) == str(limits) == str(pickle.loads(pickle.dumps(limits)))
    assert loaded.together == limits.together


def test_the_page_has_its_charts_and_keeps_names_as_text(limits, tmp_path):
    limits.save(tmp_path / "limits.html")
    page = (tmp_path / "limits.html").read_text()
    assert page.count("<img") == 3
    assert "<b>wanted" not in page and "&lt;b&gt;wanted" in page


def test_what_the_budget_did_not_reach_never_looks_robust():
    Tracker.steps = 0
    limits = ct.stress(Tracker, copy, budget=25_000, **QUIET)
    table = limits.to_frame()
    unreached = table[table["status"] == "not reached"]
    assert Tracker.steps <= 25_000
    assert len(unreached) > 5
    assert unreached[["breaks_at", "tried_to"]].isna().all(axis=None)
    assert f"did not reach {len(unreached)} disturbances" in str(limits)


@pytest.mark.slow
def test_only_groups_that_break_are_split():
    limits = ct.stress(
        lambda: Tracker(100), copy, kinds=["noise"], loss=LOSS, budget=120_000, **QUIET
    )
    table = limits.to_frame()
    assert len(table) < 20
    assert set(table["status"]) == {"breaks", "held"}
    assert "observation[1] bears noise worst" in str(limits)


@pytest.mark.slow
def test_changes_that_cancel_in_a_group_are_found_in_its_parts():
    def ratio(seen):  # One gain on all inputs leaves it as it is.
        return seen[1:2] / (seen[3] or 1)

    def with_unit():
        space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        return gym.wrappers.TransformObservation(Tracker(), lambda o: np.r_[o, UNIT], space)

    found = ct.stress(with_unit, ratio, kinds=["gain", "noise"], loss=LOSS, budget=100_000, **QUIET)
    status = found.to_frame().set_index(["kind", "target", "direction"])["status"]
    assert status["gain", "observation", "up"] == "held"
    assert status["gain", "observation[1]", "up"] == "breaks"
    assert status["noise", "observation[3]", ""] == "breaks"  # It is constant, and so has no sd.


@pytest.mark.slow
def test_a_keyword_has_a_limit_in_each_direction():
    table = ct.stress(
        Tracker, copy, vary={"offset": (-3, 0.5)}, loss=LOSS, budget=60_000, **QUIET
    ).to_frame()
    down, up = table.itertuples()
    assert down.breaks_at == pytest.approx(-(ALLOWED**0.5), rel=0.1)
    assert down.disturbance == f"vary:offset={down.breaks_at}"
    assert (up.status, up.tried_to) == ("held", 0.5)


@pytest.mark.slow
def test_an_error_under_a_large_size_keeps_the_other_limits():
    def fussy(seen):
        assert abs(seen[0]) < 40 * UNIT, "out of range"
        return copy(seen)

    targets = {"targets": ["observation[0]", "observation[1]"], "budget": 60_000}
    limits = ct.stress(Tracker, fussy, **ONE | targets)
    assert limits.to_frame()["status"].to_list() == ["breaks", "unsettled"]
    assert "raised an error" in str(limits) and "out of range" in str(limits)


def test_a_limit_that_fresh_episodes_do_not_bear_out_is_not_checked():
    class Fickle(Tracker):
        """A moderate error costs nothing on the seeds that judge."""

        def reset(self, *, seed=None, options=None):
            self.is_judging = (seed * 0x9E3779B97F4A7C15 >> 62) & 3 >= 2
            return super().reset(seed=seed)

        def step(self, action):
            return super().step(
                self.state[1:2] if self.is_judging and abs(action - self.state[1]) < 3 else action
            )

    table = ct.stress(Fickle, copy, budget=60_000, **ONE).to_frame()
    assert not table["checked"].any()


def twitchy(seen):
    """As good undisturbed, where inputs 1 and 2 are equal."""
    return (3 * seen[1:2] - 2 * seen[2:3]) / UNIT


def twin_inputs():
    return gym.wrappers.TransformObservation(Tracker(), lambda o: o[[0, 1, 1]], None)


@pytest.mark.parametrize(
    ("policy", "baseline", "code"),
    [("twitchy", "copy", 3), ("copy", "twitchy", 0), ("copy", "copy", 0)],
)
@pytest.mark.slow
def test_a_more_brittle_policy_exits_with_3(policy, baseline, code, tmp_path):
    done = cli(
        *("stress", "--env", f"{__name__}:twin_inputs", "--policy", f"{__name__}:{policy}"),
        *("--baseline", f"{__name__}:{baseline}", "--kind", "noise", "--target", "observation[1]"),
        *("--loss", LOSS, "--budget", 60_000, "--out", tmp_path / "limits.csv"),
    )
    (row,) = ct.Limits.load(tmp_path / "limits.csv").to_frame().itertuples()
    assert (done.returncode, row.more_brittle) == (code, code == 3)
    ratio = 3.0 ** ((baseline == "twitchy") - (policy == "twitchy"))
    assert row.breaks_at / row.baseline_breaks_at == pytest.approx(ratio, rel=0.2)


@pytest.mark.slow
def test_a_comparison_that_the_budget_cuts_short_does_not_pass():
    assert (
        ct.stress(twin_inputs, copy, baseline=copy, budget=25_000, **QUIET).verdict == "undecided"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["lag"]}, "noise, bias"),
        ({"targets": ["gyro"]}, "no target"),
        ({"vary": {"wind": (0, 1)}}, "It has inputs, offset"),
        ({"vary": ["offset=2:1"]}, "the lower first"),
        ({"loss": 20}, "below 1"),
        ({"policy": lambda seen: -3 * copy(seen).clip(-2, 2) + 0}, "nothing for a disturbance"),
    ],
)
def test_wrong_input_is_refused(options, message):
    with pytest.raises(ct.InputError, match=message):
        ct.stress(**{"env": Tracker, "policy": copy, **QUIET, **options})


@pytest.mark.slow
@pytest.mark.simulators
def test_mass_is_varied_by_name_and_joints_come_in_groups():
    pytest.importorskip("mujoco")

    def balance(seen):
        return np.clip([np.dot(seen, [0.3, 6, 0.5, 0.8])], -3, 3)

    options = {"max_steps": 100, "budget": 40_000, **QUIET}
    (row,) = (
        ct.stress("InvertedPendulum-v5", balance, vary={"mass": (1, 40)}, **options)
        .to_frame()
        .itertuples()
    )
    for factor, survives in ((row.ci_low, True), (1.2 * row.ci_high, False)):
        env = gym.make("InvertedPendulum-v5", max_episode_steps=100)
        env.unwrapped.model.body_mass[:] *= factor
        env.unwrapped.model.body_inertia[:] *= factor
        fell = []
        for seed in range(40):
            seen, terminated, truncated = env.reset(seed=seed)[0], False, False
            while not (terminated or truncated):
                seen, _, terminated, truncated, _ = env.step(balance(seen))
            fell.append(terminated)
        assert (np.mean(fell) < 0.2) == survives
    for version in (4, 5):
        with pytest.raises(ct.InputError, match="positions, velocities, height"):
            ct.stress(f"Hopper-v{version}", balance, targets=["gyro"])


class Gust(gym.Env):
    """Half of the episodes fail that start with a push beyond `edge`."""

    observation_space = gym.spaces.Box(-1, 1, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, edge=0.992, length=8):
        self.edge, self.length = edge, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start = self.np_random.uniform(-1, 1, 3)
        return self.start, {}

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        has_failed = is_over and self.start[1] > self.edge and self.np_random.random() < 0.5
        return self.start, 1.0, bool(has_failed), is_over, {}


GUST = {"failures": ["terminated"], "feature_names": ["x", "push", "z"]}


@pytest.mark.slow
def test_a_rare_failure_gets_its_rate_and_its_starts(capsys):
    found = ct.evaluate(Gust, lambda _: 0, precision=2, budget=300_000, **GUST)
    own, risky = found.performance(), found.details.risky_starts
    assert "takes 12 failures" in capsys.readouterr().err
    assert round(own.failed * own.episodes) == len(found.failed_seeds) == 12
    assert own.failed / 2 <= own.failed_low < own.failed_high <= 2 * own.failed
    plain = ct.evaluate(Gust, lambda _: 0, episodes=own.episodes, **GUST, **QUIET)
    assert plain.performance().failed == own.failed
    assert "1 in " in found.notes[0] and "1 in " in repr(found) and "was reached" in found.notes[1]
    assert risky.rule.startswith("push > 0.99")
    assert risky.share == pytest.approx(0.004, abs=0.003)
    assert (
        risky.inside_failures / risky.inside > 0.25 > 0.002 > risky.outside_failures / risky.outside
    )
    assert len(found.risky_seeds) > 10
    for seed in found.risky_seeds:
        env = Gust()
        env.reset(seed=seed)
        assert [env.step(0)[2] for _ in range(8)][-1]


def test_a_precision_that_the_budget_does_not_buy_says_so():
    found = ct.evaluate(lambda: Gust(1), lambda _: 0, precision=2, budget=5000, **GUST, **QUIET)
    assert "was not reached" in found.notes[1]
    with pytest.raises(ct.InputError, match="--failure"):
        ct.evaluate(Gust, lambda _: 0, precision=2, **QUIET)


@pytest.mark.slow
def test_no_rule_is_given_where_starts_do_not_matter():
    class Blind(Gust):
        def step(self, action):
            return np.zeros(3), 1.0, bool(self.np_random.random() < 0.012), True, {}

    found = ct.evaluate(Blind, lambda _: 0, episodes=1000, budget=9000, **GUST, **QUIET)
    assert found.details.risky_starts.picked > 500
    assert not found.details.risky_starts.rule


@pytest.mark.parametrize("rate", [0.002, 0.05, 0.2])
def test_the_interval_holds_under_its_stopping_rule(rate):
    rng = np.random.default_rng(0)
    sampling = InverseSampling(2, 0.95, False)
    numbers = np.zeros((int(30 / rate) + 200, Outcomes().numbers.shape[1]))
    misses = 0
    for _ in range(600):
        numbers[:, 9] = rng.random(len(numbers)) < rate
        blank = np.zeros(len(numbers), object)
        failed = sampling.stopped(Outcomes(numbers, blank, blank)).failed
        low, high = rate_interval(int(failed.sum()), len(failed), 0.95)
        assert failed.mean() / 2 <= low and high <= 2 * failed.mean()
        misses += not low <= rate <= high
    assert misses <= 600 * 0.05 + 2 * math.sqrt(600 * 0.05)


def test_no_rate_is_rounded_to_zero():
    assert rate_text(1 / 1100, 1 / 2100, 1 / 620) == "1 in 1,100 (1 in 2,100 to 1 in 620)"
    assert percent(3e-7) == "0.00003%"


class Resonant(gym.Env):
    """The action should copy the step number. Only a lag of 5 to 11 steps costs anything."""

    observation_space = gym.spaces.Box(0, 99, (1,))
    action_space = gym.spaces.Box(-99, 99, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        lag = self.time - action[0]
        self.time += 1
        is_hit = 5 <= lag <= 11 and self.np_random.random() < 0.5
        reward = (self.time == 70) * (0 <= lag < 70 and not is_hit)
        return np.float32([self.time]), 1.0 * reward, False, self.time == 70, {}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
def test_holding_at_a_large_size_hides_no_break_below_it(seed):
    options = {"kinds": ["delay"], "targets": ["observation"], "budget": 60_000, "progress": False}
    row = ct.stress(Resonant, lambda seen: seen, seed=seed, **options).to_frame().iloc[0]
    assert row["status"] == "breaks" and row["ci_low"] <= 5 <= row["breaks_at"] <= 8
