"""Causal discovery on the episodes' coins, visits and outcome, with causal-learn."""

import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.interactions.factorial import Factorial, evidence

METHODS = ("pc", "fci", "ges")
# With these bounds a search takes about a second, however the variables are joined.
MAX_STATES, MAX_CONDITIONS, RESAMPLES = 6, 3, 20
ALPHA = 0.01
OUTCOME = "outcome"
COIN_OF = "coin:"
VISIT_OF = "visit:"
# causal-learn's codes for the end of an edge.
TAIL, ARROW, CIRCLE = -1, 1, 2
LEFT_MARKS = {TAIL: "-", ARROW: "<", CIRCLE: "o"}
RIGHT_MARKS = {TAIL: "-", ARROW: ">", CIRCLE: "o"}
GRAPH_COLUMNS = ["source", "edge", "target", "stability", "same_direction"]


def graph_rows(design: Factorial, method: str, seed: int, progress: bool) -> list[dict[str, Any]]:
    """Each edge, with the shares of resampled logs that have it, and have it with the same ends."""
    rng = np.random.default_rng(seed)
    design = design.select(states=_most_telling(design))
    n_episodes = len(design.returns)
    edges = _edges(_variables(design, rng), method)
    again = []
    with late_progress_bar("Resampling the graph", RESAMPLES, show=progress) as advance:
        for _ in range(RESAMPLES):
            drawn = design.select(rng.integers(n_episodes, size=n_episodes))
            again.append(_edges(_variables(drawn, rng), method))
            advance(1)
    rows = [
        (*edge, np.mean([ends in e for e in again]), np.mean([e.get(ends) == edge for e in again]))
        for ends, edge in edges.items()
    ]
    rows.sort(key=lambda row: (-row[3], row[:3]))
    return [dict(zip(GRAPH_COLUMNS, row, strict=True)) for row in rows]


def _most_telling(design: Factorial) -> Array:
    """States whose coin matters alone or in a pair, or whose visit goes with the outcome."""
    alone, together = evidence(design)
    visits, returns = (values - values.mean(axis=0) for values in (design.met, design.returns))
    spread = np.sqrt((visits**2).sum(axis=0) * returns.var())
    passing = np.abs(visits.T @ returns) / np.where(spread > 0, spread, np.inf)
    # The two kinds take turns, or the visits' far larger scores would crowd the coins out.
    orders = [np.argsort(-z, kind="stable") for z in (np.maximum(alone, together.max(1)), passing)]
    orders[1] = np.where(passing[orders[1]] > -special.ndtri(ALPHA), orders[1], orders[0])
    return pd.unique(np.column_stack(orders).ravel())[:MAX_STATES]


def _variables(design: Factorial, rng: np.random.Generator) -> pd.DataFrame:
    """The coin of a state that was not met touched nothing, so it is thrown afresh."""
    coins = np.where(design.met, design.followed, rng.random(design.met.shape) < design.propensity)
    names = [prefix + key for prefix in (COIN_OF, VISIT_OF) for key in design.keys]
    table = pd.DataFrame(np.column_stack([coins, design.met]) * 1.0, columns=names)
    table = table.assign(**{OUTCOME: design.returns})
    table = table.loc[:, table.max() > table.min()]
    # A trace of noise keeps variables that determine each other from making the tests singular.
    return (table - table.mean()) / table.std() + rng.normal(0, 0.01, table.shape)


def _edges(table: pd.DataFrame, method: str) -> dict[frozenset[str], tuple[str, str, str]]:
    names = list(table)
    found = {}
    if not 1 < len(names) < len(table) - MAX_CONDITIONS:
        return {}
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        ends = search(table.to_numpy(), names, method)
    for first, second in combinations(range(len(names)), 2):
        if ends[first, second]:
            a, b = sorted((first, second), key=lambda n: ends[n, first + second - n] == ARROW)
            marks = f"{LEFT_MARKS[ends[a, b]]}-{RIGHT_MARKS[ends[b, a]]}"
            found[frozenset((names[a], names[b]))] = names[a], marks, names[b]
    return found


def search(data: Array, names: Sequence[str], method: str) -> Array:
    """[variables, variables] At [a, b], the end that the edge between them has at a."""
    from causallearn.graph.GraphNode import GraphNode
    from causallearn.search.ConstraintBased.FCI import fci
    from causallearn.search.ConstraintBased.PC import pc
    from causallearn.search.ScoreBased.GES import ges
    from causallearn.utils.PCUtils.BackgroundKnowledge import BackgroundKnowledge

    if method == "ges":
        return ges(data, "local_score_BIC")["G"].graph
    labels = [f"X{n}" for n in range(1, len(names) + 1)]
    known = BackgroundKnowledge()
    is_forbidden = np.array([[_cannot_cause(cause, effect) for effect in names] for cause in names])
    # FCI would turn an edge that is forbidden one way into a direct cause the other way, which
    # rules out a hidden common cause. It is told only of pairs that can have no edge at all.
    told = is_forbidden if method == "pc" else is_forbidden & is_forbidden.T
    for cause, effect in np.argwhere(told):
        known.add_forbidden_by_node(GraphNode(labels[cause]), GraphNode(labels[effect]))
    options = {"background_knowledge": known, "show_progress": False}
    if method == "pc":
        return pc(data, ALPHA, "fisherz", max_k=MAX_CONDITIONS, **options).G.graph
    ends = fci(data, "fisherz", ALPHA, MAX_CONDITIONS, MAX_CONDITIONS, **options)[0].graph
    ends = np.where(is_forbidden & (ends != 0), ARROW, ends)
    is_coin = np.array([name.startswith(COIN_OF) for name in names])
    return np.where(is_coin[:, None] & (ends != 0), TAIL, ends)  # A coin has no causes.


def _cannot_cause(cause: str, effect: str) -> bool:
    is_own_visit = effect == VISIT_OF + cause.removeprefix(COIN_OF)
    return cause == OUTCOME or effect.startswith(COIN_OF) or is_own_visit
