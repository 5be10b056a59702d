"""Choosing among the finalists on fresh episodes, and measuring every size on further ones."""

import math
from collections.abc import Sequence
from typing import Any

from causaltraj.core.text import counted, number, percent
from causaltraj.models.tree_numbers import weight_count
from causaltraj.models.trees import Tree
from causaltraj.states.stored_program import tree_text
from causaltraj.stats.performance import FEW_EPISODES, change_text, rate_text
from causaltraj.stats.recovery import Recovery
from causaltraj.verbs.simplify.playing import Bench
from causaltraj.verbs.simplify.program import ENOUGH, IN_PLACE
from causaltraj.verbs.simplify.search import size_of

MAX_EPISODES = 1000
SPARE_ERRORS = 0.5
SHARE_PER_FINALIST = 0.45  # of the steps that are left for choosing


def confirmed(finalists: Sequence[Tree], bench: Bench, target: float, steps: float) -> Tree:
    """The first that keeps the target. If none does, the one that came nearest."""
    budget = bench.rollouts.budget
    stop = budget.spent + steps
    count = MAX_EPISODES
    for tree in finalists if len(finalists) > 1 else ():
        bench.play(
            [tree],
            count,
            SHARE_PER_FINALIST * steps if count == MAX_EPISODES else stop - budget.spent,
        )
        showing = bench.showing(tree)
        if showing.episodes < count < MAX_EPISODES or showing.episodes < 2:
            break
        if bench.lead > 0 and showing.keeps(target, SPARE_ERRORS):
            return tree
        count = showing.episodes
    judged = [
        tree for tree in finalists if bench.showing(tree).episodes >= count and bench.lead > 0
    ]
    return max(judged, key=lambda tree: bench.showing(tree).score, default=finalists[0])


def size_row(tree: Tree, is_chosen: bool, bench: Bench, level: float, seed: int) -> dict[str, Any]:
    outcomes = bench.showing(tree).program
    count = len(outcomes.returns)
    recovery = Recovery(bench.policy.returns, bench.random.returns, level, seed).of_first(count)
    is_one_episode = bench.rollouts.repeats_one(outcomes)
    performance = (outcomes.first(1) if is_one_episode else outcomes).performance(level)
    low, high = (math.nan, math.nan) if is_one_episode else recovery.interval(outcomes.returns)
    return {
        "leaves": size_of(tree),
        "weights": weight_count(tree),
        "mean_return": performance.mean_return,
        "recovered": recovery.share(outcomes.returns),
        "ci_low": low,
        "ci_high": high,
        "chosen": is_chosen,
        **performance.bounds_and_failures(),
        "episodes": performance.episodes,
        "tree": tree_text(tree),
    }


def verdict_sentences(
    tree: Tree, row: dict[str, Any], bench: Bench, target: float, level: float
) -> list[str]:
    showing = bench.showing(tree)
    size = f"{counted(row['leaves'], 'leaf', 'leaves')} and {counted(row['weights'], 'weight')}"
    if math.isnan(row["recovered"]):
        return [
            f"The program has {size}. The budget left too few episodes to judge it on, so it may "
            "not work at all. Give the search a larger budget."
        ]
    share = rate_text(row["recovered"], row["ci_low"], row["ci_high"])
    kept = f"keeps {share} of the policy's lead over random play"
    asked = f"the {percent(target)} asked for"
    if showing.fails_more():
        verdict = f"No program was found that keeps {asked} without more failures. The best has "
        verdict += f"{size}, and {kept}, but it clearly fails more often."
    elif row["recovered"] >= target:
        verdict = f"{ENOUGH} {size} {kept}."
        verdict += f" The interval still allows less than {asked}." * bool(row["ci_low"] < target)
    elif row["ci_high"] >= target:
        verdict = f"No program was shown to keep {asked}. The best has {size}, and {kept}."
    else:
        verdict = f"No program was found that keeps {asked}. The best has {size}, and {kept}."
    count = row["episodes"]
    before, after = (
        side.first(count).performance(level) for side in (showing.policy, showing.program)
    )
    return [
        verdict,
        f"{IN_PLACE} {change_text(before, after)}. That is on "
        f"{counted(count, 'new episode')} that had no part in the search. Random play returns "
        f"{number(bench.random.returns.mean())}.",
    ]


def budget_sentences(rows: Sequence[dict[str, Any]]) -> list[str]:
    """A few lucky episodes can make a size that the search rejected look perfect."""
    if all(row["episodes"] >= FEW_EPISODES for row in rows):
        return []
    return [
        f"Sizes with fewer than {FEW_EPISODES} episodes are measured only roughly, and can look "
        "better than they are. The search judged them on other episodes. A larger budget "
        "measures them better, and may find a better program."
    ]
