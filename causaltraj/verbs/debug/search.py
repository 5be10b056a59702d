"""The search for finalists. It may try anything and stop when it likes, since it only chooses."""

from collections.abc import Iterator, Sequence

import numpy as np

from causaltraj.edits.patches import Fix
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.budgets import Budget
from causaltraj.stats.paired import Gain
from causaltraj.verbs.debug.exploration import Proposer
from causaltraj.verbs.debug.race import VISITS_TO_DROP, Move, Races, patches_for

AFTER_SEARCH = 0.32  # of the budget, what is left for testing
STEPS_PER_ROUND = 100_000
MIN_ROUNDS = 2
MAX_ROUNDS = 4
EXPLORING_SHARE = 0.4
THINNING_SHARE = 0.04  # of the budget


def round_allowances(races: Races, reserved: float) -> Iterator[float]:
    """The steps of each round, which share what is left but for the `reserved` share."""
    budget = races.rollouts.budget
    n_rounds = int(np.clip(budget.limit // STEPS_PER_ROUND, MIN_ROUNDS, MAX_ROUNDS))
    for rounds_left in range(n_rounds, 0, -1):
        steps = (budget.left - reserve(budget) - reserved * budget.limit) / rounds_left
        if steps >= 20:
            yield steps


def reserve(budget: Budget) -> int:
    """An episode starts only if its longest course fits, so the last ones need that room."""
    return 2 * budget.horizon


def stepwise_moves(
    races: Races, proposer: Proposer, first: EpisodeSeed, steps: float
) -> list[Move]:
    patches = patches_for(races.rollouts.system, races.accepted)
    # Every step is kept and fitted, so a wide simulator explores no more than any other.
    steps = int(steps / races.rollouts.width)
    proposer.explore(races.rollouts, first.stream(Purpose.LEARNING), patches, steps)
    return [Move((fix,)) for fix in proposer.propose(patches)]


def search_states(races: Races, proposer: Proposer, first: EpisodeSeed) -> list[Fix]:
    """Where states recur: explore, propose and race, on top of the winners so far."""
    for steps in round_allowances(races, AFTER_SEARCH):
        moves = stepwise_moves(races, proposer, first, EXPLORING_SHARE * steps)
        races.run(moves, (1 - EXPLORING_SHARE) * steps)
    return _without_redundant(races)


def _without_redundant(races: Races) -> list[Fix]:
    """A way around a fault gains nothing once a later patch has mended the fault itself."""
    trial, fixes = races.trial()
    budget = races.rollouts.budget
    stop = budget.spent + THINNING_SHARE * budget.limit
    accepted = races.accepted
    for fix in accepted[:-1]:
        others = tuple(other for other in accepted if other != fix)
        if _overlaps(fix, others):
            continue  # The order matters then, and the confirmation keeps it.
        (paired,) = trial.compare(others, [accepted], len(races.leads[fix]), stop - budget.spent)
        is_met = fixes.met(paired, others, accepted).sum() >= VISITS_TO_DROP
        if is_met and Gain.of(paired.gains).interval(0.95)[1] <= 0:
            accepted = others
            races.leads[fix] = paired
    return list(accepted)


def _overlaps(fix: Fix, others: Sequence[Fix]) -> bool:
    """Could another patch apply at the same step, with another action?"""
    return any(
        a.slot == b.slot and a.better_action != b.better_action
        for a in fix
        for other in others
        for b in other
    )
