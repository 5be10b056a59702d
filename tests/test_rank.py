import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import toy_case
from causaltraj.effects.markov_model import DEFAULT, fit_model, transitions_of
from causaltraj.logs.schema import REQUIRED
from causaltraj.ranking import elimination
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.ranking.pooling import pooled_model
from tests.helpers import by_state, one_step_table

# Kept and passed 4, kept and failed 1, mutated and passed 2, mutated and failed 3.
SPECTRUM = one_step_table("s", [True] * 5 + [False] * 5, [1, 1, 1, 1, 0, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("method", "score"),
    [
        ("ochiai", 3 / (4 * 5) ** 0.5),
        ("ochiai:kept", 4 / (6 * 5) ** 0.5),
        ("tarantula:mutated", (3 / 4) / (3 / 4 + 2 / 6)),
        ("tarantula:kept", (4 / 6) / (4 / 6 + 1 / 4)),
        ("zoltar:mutated", 3 / (3 + 1 + 2 + 10000 * 1 * 2 / 3)),
        ("zoltar:kept", 4 / (4 + 2 + 1 + 10000 * 2 * 1 / 4)),
        ("wong2:mutated", 3 - 2),
        ("wong2:kept", 4 - 1),
        ("frequency", 10),
        ("effect", 4 / 5 - 2 / 5),
    ],
)
def test_scores_worked_out_by_hand(method, score):
    assert ct.rank(SPECTRUM, method=method).to_frame()["score"][0] == pytest.approx(score)


def test_spectra_count_episodes_not_visits(lake_log):
    visiting = lake_log.steps.groupby("state")["episode"].nunique()
    assert (by_state(ct.rank(lake_log, method="frequency"))["score"] == visiting).all()


def test_the_default_threshold_splits_evenly_and_is_told():
    table = SPECTRUM.assign(reward=[0, 0, 0, 0, 1, 1, 1, 1, 1, 7])
    assert ct.rank(table, method="ochiai").notes == ("Pass threshold 1: 6 of 10 episodes pass.",)
    assert "1 of 10" in ct.rank(table, method="ochiai", pass_threshold=2).notes[0]


@pytest.mark.parametrize("method", ["frequency", "wong2", "effect", "elimination", "random"])
def test_ties_break_by_seed(method):
    table = one_step_table(np.arange(24) // 2, [True, False] * 12, [1, 0] * 12)
    orders = [tuple(ct.rank(table, method=method, seed=seed).states) for seed in (0, 0, 1, 2)]
    assert orders[0] == orders[1] and len(set(orders)) == 3


@pytest.mark.parametrize("env_id", ["Taxi-v4", "FrozenLake8x8-v1"])
def test_auto_beats_every_baseline_by_exact_value(env_id):
    case, shares = toy_case(env_id), np.linspace(0, 1, 11)
    log = case.collect(800, 0)

    def area(log, method):
        return np.trapezoid(case.curve(ct.rank(log, method=method).states, shares)[0], shares)

    best_baseline = max(area(log, method) for method in (*SBFL_METHODS, "frequency"))
    assert area(log, "auto") > best_baseline
    assert area(log.steps[list(REQUIRED)], "auto") > best_baseline


def test_elimination_sees_that_a_decision_needs_its_partner():
    # The policy earns 1 by acting in both "x1" and "x2", and 0.8 by acting in "y" alone. While
    # both are kept each is worth 1, but one without the other is worth far less than "y".
    rng, rows = np.random.default_rng(0), []
    for episode in range(1500):
        x1, x2, y = rng.random(3) < 0.5
        steps = [("y", y, 0.8 * y), ("x1", x1, 0), *[("x2", x2, 1.0 * x2)] * int(x1)]
        rows += [
            (episode, t, s, f, 0.5, r, t == len(steps) - 1) for t, (s, f, r) in enumerate(steps)
        ]
    table = pd.DataFrame(rows, columns=[*REQUIRED, "terminated"])
    model = fit_model(log := ct.read_log(table), transitions_of(log, 1))
    keys, everything = log.rows.keys, np.ones(3, bool)
    together, alone = (
        elimination.impacts(model, elimination.solve(model, kept), kept, everything)[keys == "x1"]
        for kept in (everything, keys != "x2")
    )
    assert together == pytest.approx(1, abs=0.02) and alone == pytest.approx(0, abs=0.02)
    assert ct.rank(table, discount=1).states[-1] == "y"


def test_pooling_is_exact_for_uniform_defaults_and_off_for_others():
    case = toy_case("Taxi-v4")
    log = case.collect(600, 0, design="step", mutation_rate=0.5)
    transitions, states = transitions_of(log, None), log.rows.keys.astype(int)
    exact = case.task.rewards.mean(axis=1)[states]
    errors = [
        np.median(np.abs(fit(log, transitions).rewards[DEFAULT] - exact))
        for fit in (pooled_model, fit_model)
    ]
    assert errors[0] < 1e-9 < errors[1]
    for options in ({"default_action": "repeat"}, {"action_mask": True}, {"default_action": 1}):
        log = case.collect(100, 0, **options)
        models = [fit(log, transitions_of(log, None)) for fit in (pooled_model, fit_model)]
        assert np.array_equal(models[0].rewards, models[1].rewards)


def test_the_iterative_solver_gives_the_factorized_impacts(lake_log, monkeypatch):
    direct = by_state(ct.rank(lake_log, method="impact"))["score"]
    order = ct.rank(lake_log).states
    monkeypatch.setattr(elimination, "MOST_STATES_TO_FACTORIZE", 0)
    monkeypatch.setattr(elimination, "factorize", None)
    assert np.allclose(by_state(ct.rank(lake_log, method="impact"))["score"], direct, rtol=1e-5)
    assert ct.rank(lake_log).states == order


def test_auto_records_its_choice_and_branch_logs_refuse_what_makes_no_sense(lake_log, branch_log):
    assert (ct.rank(lake_log).method, ct.rank(branch_log).method) == (
        "elimination",
        "impact:paired",
    )
    for method in ("ochiai", "elimination", "effect:markov"):
        with pytest.raises(ct.InputError, match="branch log"):
            ct.rank(branch_log, method=method)
    for method in ("best", "ochiai:both", "frequency:kept", "effect:ols"):
        with pytest.raises(ct.InputError, match="Unknown"):
            ct.rank(lake_log, method=method)
