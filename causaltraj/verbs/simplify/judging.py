"""Choosing among the finalists on fresh episodes, and measuring every size on further ones."""

from collections.abc import Sequence
from typing import Any

from causaltraj.models.tree_numbers import weight_count
from causaltraj.models.trees import Tree
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.states.program_lines import tree_text
from causaltraj.stats.intervals import NO_INTERVAL
from causaltraj.stats.recovery import Recovery
from causaltraj.verbs.simplify.playing import ProgramTrial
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
