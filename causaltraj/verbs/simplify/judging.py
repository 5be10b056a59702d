"""Choosing among the finalists on fresh episodes, and measuring every size on further ones."""

import math
from collections.abc import Sequence
from typing import Any

from causaltraj.core.text import counted, number, percent
from causaltraj.models.tree_numbers import weight_count
from causaltraj.models.trees import Tree
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.states.stored_program import tree_text
from causaltraj.stats.intervals import MIN_EPISODES, NO_INTERVAL
from causaltraj.stats.performance import change_text, rate_text
from causaltraj.stats.recovery import Recovery
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.simplify.playing import ProgramTrial
from causaltraj.verbs.simplify.program import ENOUGH, IN_PLACE
from causaltraj.verbs.simplify.search import size_of

MAX_EPISODES = 1000
SPARE_ERRORS = 0.5
SHARE_PER_FINALIST = 0.45  # of the steps that are left for choosing


def confirmed(finalists: Sequence[Tree], trial: ProgramTrial, target: float, steps: float) -> Tree:
    """The first that keeps the target. If none does, the one that came nearest."""
    budget = trial.rollouts.budget
    stop = budget.spent + steps
    count = MAX_EPISODES
    for tree in finalists if len(finalists) > 1 else ():
        trial.play_trees(
            [tree],
            count,
            SHARE_PER_FINALIST * steps if count == MAX_EPISODES else stop - budget.spent,
        )
        kept = trial.recovered(tree)
        if kept.episodes < count < MAX_EPISODES or kept.episodes < 2:
            break
        if trial.lead > 0 and kept.keeps(target, SPARE_ERRORS):
            return tree
        count = kept.episodes
    judged = [
        tree for tree in finalists if trial.recovered(tree).episodes >= count and trial.lead > 0
    ]
    return max(judged, key=lambda tree: trial.recovered(tree).score, default=finalists[0])


def size_row(
    tree: Tree, is_chosen: bool, trial: ProgramTrial, level: float, seed: int
) -> dict[str, Any]:
    result = trial.without_copies(trial.result(POLICY_ALONE, tree))
    outcomes = trial.outcomes(tree)
    ends = (trial.outcomes(end, len(outcomes)).returns for end in (POLICY_ALONE, DEFAULT_ALONE))
    recovery = Recovery(next(ends), next(ends), level, seed)
    performance = result.after.performance(level)
    low, high = NO_INTERVAL if result.is_one_episode else recovery.interval(outcomes.returns)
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
    result: TrialResult, row: dict[str, Any], trial: ProgramTrial, target: float, level: float
) -> list[str]:
    has_seeds = trial.rollouts.reproducible.policy
    size = f"{counted(row['leaves'], 'leaf', 'leaves')} and {counted(row['weights'], 'weight')}"
    if math.isnan(row["recovered"]):
        return [
            f"The program has {size}. The budget left too few episodes to judge it on, so it may "
            "not work at all. Give the search a larger budget.",
            *result.blocking_sentences(has_seeds),
        ]
    share = rate_text(row["recovered"], row["ci_low"], row["ci_high"])
    kept = f"keeps {share} of the policy's lead over random play"
    asked = f"the {percent(target)} asked for"
    best = f"The best has {size}, and {kept}"
    if result.fails_more():
        verdict = f"No program was found that keeps {asked} without more failures. {best}."
    elif row["ci_high"] < target:
        verdict = f"No program was found that keeps {asked}. {best}."
    elif row["recovered"] < target:
        verdict = f"No program was shown to keep {asked}. {best}."
    elif not result.clears_guard:
        verdict = f"No program was shown to keep {asked} without more failures. {best}."
    else:
        verdict = f"{ENOUGH} {size} {kept}."
        verdict += f" The interval still allows less than {asked}." * bool(row["ci_low"] < target)
    return [
        f"{verdict} {result.guard_sentence('It', has_seeds)}",
        f"{IN_PLACE} {change_text(*result.performances(level))}. That is on "
        f"{counted(len(result), 'new episode')} that had no part in the search. Random play "
        f"returns {number(trial.outcomes(DEFAULT_ALONE).returns.mean())}.",
        *result.watch.sentences(),
    ]


def budget_sentences(rows: Sequence[dict[str, Any]]) -> list[str]:
    """A few lucky episodes can make a size that the search rejected look perfect."""
    if all(row["episodes"] >= MIN_EPISODES for row in rows):
        return []
    return [
        f"Sizes with fewer than {MIN_EPISODES} episodes have too few for a range, and can look "
        "better than they are. The search judged them on other episodes. A larger budget "
        "measures them better, and may find a better program."
    ]
