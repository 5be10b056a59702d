from functools import partial

import gymnasium as gym
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import causaltraj as ct
from benchmarks.cases import toy_case
from causaltraj.effects.markov_model import DEFAULT, fit_model, transitions_of
from causaltraj.logs.schema import REQUIRED
from causaltraj.models import markov
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.ranking.elimination import pooled_model
from tests.helpers import Counter, by_state, one_step_table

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


@pytest.mark.slow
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
    # Acting in "x1" leads to "x2", where the policy earns 1 and the default 0.5. Acting in "y"
    # earns 0.8. So "x1" is worth more than "y" only while "x2" is kept, and "x2" goes first.
    rng, rows = np.random.default_rng(0), []
    for episode in range(1500):
        x1, x2, y = rng.random(3) < 0.5
        steps = [("y", y, 0.8 * y), ("x1", x1, 0), *[("x2", x2, 0.5 + 0.5 * x2)] * int(x1)]
        rows += [
            (episode, t, s, f, 0.5, r, t == len(steps) - 1) for t, (s, f, r) in enumerate(steps)
        ]
    log = ct.read_log(pd.DataFrame(rows, columns=[*REQUIRED, "terminated"]))
    assert ct.rank(log, method="impact", discount=1).states == ["x1", "y", "x2"]
    assert ct.rank(log, discount=1).states == ["y", "x1", "x2"]


@pytest.mark.parametrize("design", ["state", "step"])
def test_decisions_that_back_each_other_up_are_found_though_the_model_misses_them(design):
    class EitherOr(Counter):
        """Pays at the end if action 0 was taken at step 1 or step 3."""

        def step(self, action):
            self.armed = (self.time > 0 and self.armed) or (self.time in (1, 3) and action == 0)
            observation, _, ended, *rest = super().step(action)
            return observation, float(ended and self.armed), ended, *rest

    env = partial(EitherOr, gym.spaces.Discrete(10), 6)
    for seed in range(4):
        ranking = ct.rank(ct.collect(env, lambda _: 0, episodes=800, design=design, seed=seed))
        assert set(ranking.states[:2]) == {"1", "3"}
        assert any("not Markov" in note for note in ranking.notes)


def test_a_reward_is_traced_back_through_thousands_of_states():
    rng, episodes = np.random.default_rng(0), []
    for episode in range(30):
        followed = rng.random(3000) < 0.7
        step = np.arange(3000 if followed[7] else 8)
        last, state = step == step[-1], 3000 * (episode % 2) + step
        table = one_step_table(state, followed[step], 1.0 * last * followed[7], 0.7)
        episodes.append(table.assign(episode=episode, step=step, terminated=last))
    log = ct.convert(pd.concat(episodes))
    for method in ("impact", "auto"):
        assert set(ct.rank(log, method=method).states[:2]) == {"7", "3007"}


@pytest.mark.parametrize("discount", [0, 0.99, 1 - 1e-6])
@pytest.mark.parametrize("shape", [(3000,), (40, 40), (6, 6, 6, 6)])
def test_the_solver_agrees_with_a_direct_one(shape, discount):
    moves = nx.to_scipy_sparse_array(nx.grid_graph(shape), dtype=float)
    moves = sparse.diags_array(1 / moves.sum(axis=1)) @ moves
    system = sparse.eye_array(moves.shape[0], format="csr") - discount * moves
    side = 1e-12 * np.eye(1, moves.shape[0], 5)[0]
    for transposed in (False, True):
        exact = spsolve((system.T if transposed else system).tocsc(), side)
        found = markov.Solver(system).solve(side, transposed=transposed)
        assert np.abs(found - exact).max() < 1e-6 * exact.max()


@pytest.mark.slow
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
    monkeypatch.setattr(markov, "MAX_STATES_TO_FACTORIZE", 0)
    monkeypatch.setattr(markov, "splu", None)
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
