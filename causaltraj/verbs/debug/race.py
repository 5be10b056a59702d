"""Racing changes to the patches that were accepted so far."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patches, PatchTable
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.choosing import FIRST
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.stats.paired import Gain
from causaltraj.stats.sequential import looks
from causaltraj.trials.guard import Guard
from causaltraj.trials.paired import PairedTrial, race
from causaltraj.trials.result import TrialResult

FIRST_EPISODES = 16
MIN_FIRST_EPISODES = 3
MAX_EPISODES = 50_000
# A candidate wins early at the first p-value, and at the second when the steps run out.
EARLY_LEVEL, LATE_LEVEL = 0.002, 0.15
RISKY_LEVEL = 0.1  # of the one-sided test for more failures
VISITS_TO_DROP = 8
RUNG_SHARE = 0.35  # of the steps that are left, what one doubling may take
RUNNERS_UP = 4
MIN_WIDE_GAIN = 0.03  # in standard deviations of the return


class Fixes:
    """The candidates of one trial, each of which is a switch."""

    def __init__(self, fixes: Sequence[Fix], system: System) -> None:
        self.bits = {fix: 1 << index for index, fix in enumerate(dict.fromkeys(fixes))}
        self._system = system

    @cached_property
    def _table(self) -> PatchTable:
        return PatchTable([patches_for(self._system, list(self.bits))])

    def consulted(self, steps: Mapping[str, Array]) -> int:
        """The fixes that may bear on an episode with these steps. Some always do."""
        found = self._table.matches(steps["state"], steps["own"], steps.get("mask"), FIRST)
        is_met = iter(np.count_nonzero(found, axis=1))
        met = {
            bit for fix, bit in self.bits.items() for p in fix if p.is_everywhere or next(is_met)
        }
        return sum(met)

    def switches(self, fixes: Sequence[Fix]) -> int:
        return sum(self.bits[fix] for fix in set(fixes))

    def controller(self, fixes: Sequence[Fix]) -> "SwitchedPatches":
        own = patches_for(self._system, fixes)
        return SwitchedPatches(own.patches, own.space, own.is_masked, self, self.switches(fixes))

    def met(self, result: TrialResult, before: Sequence[Fix], after: Sequence[Fix]) -> Array:
        """Per episode, whether a patch came up that only one side has."""
        changed = self.switches(before) ^ self.switches(after)
        return (result.after.consulted & changed).astype(bool)

    def trial(self, rollouts: Rollouts, fresh: Iterator[EpisodeSeed], guard: Guard) -> PairedTrial:
        """Its players are tuples of these fixes."""
        return PairedTrial(rollouts, fresh, guard, self.controller)


@dataclass(frozen=True, eq=False)
class SwitchedPatches(Patches, Switched):
    family: Fixes
    switches: int

    def evidence(self, moment: Moment) -> dict[str, Any]:
        columns = {"state": moment.states, "own": moment.own}
        return columns | ({"mask": moment.masks} if self.is_masked else {})

    def consulted(self, steps: Mapping[str, Array]) -> int:
        return self.family.consulted(steps)


def patches_for(system: System, fixes: Sequence[Fix]) -> Patches:
    patches = [patch for fix in fixes for patch in fix]
    return Patches(patches, system.default.space, system.default.masked)


class Move(NamedTuple):
    """A change to the accepted fixes."""

    added: tuple[Fix, ...]
    removed: tuple[Fix, ...] = ()

    def applied_to(self, accepted: Sequence[Fix]) -> tuple[Fix, ...]:
        """A new patch replaces one in its slot, or removes that if it changes nothing."""
        kept = [fix for fix in accepted if fix not in self.removed]
        for new in self.added:
            slots = {patch.slot for patch in new}
            kept = [fix for fix in kept if not slots.issuperset(patch.slot for patch in fix)]
            is_idle = all(p.policy_action == p.better_action is not None for p in new)
            kept += [new] * (not is_idle)
        return tuple(kept)


class Heat(NamedTuple):
    in_doubt: Sequence[Move] = ()  # the best first
    winner: Move | None = None
    last_count: int = 0  # of episodes, where the steps ran out before that many


class Races:
    """Holds what all races of one search have shown."""

    def __init__(self, rollouts: Rollouts, fresh: Iterator[EpisodeSeed], guard: Guard) -> None:
        self.accepted: tuple[Fix, ...] = ()
        self.leads: dict[Fix, TrialResult] = {}  # no tests, since a race chooses when to stop
        self.gains_alone: dict[Fix, float] = {}
        self.risky: list[Fix] = []  # these gained, but failed more often
        self.tried: set[Move] = set()
        self.rollouts = rollouts
        self.guard = guard
        self._fresh = fresh

    def trial(self, moves: Sequence[Move] = ()) -> tuple[PairedTrial, Fixes]:
        """On new episodes."""
        added = (fix for move in moves for fix in move.added)
        fixes = Fixes([*self.accepted, *added], self.rollouts.system)
        return fixes.trial(self.rollouts, self._fresh, self.guard), fixes

    def run(
        self,
        moves: Sequence[Move],
        allowance: float,
        length: float | None = None,
        variants: Callable[[Fix], list[Move]] | None = None,
    ) -> None:
        """A winner is accepted at once, and the others go on against it.

        Given an episode's `length`, this is successive halving: only as many of the best go on as
        the steps allow. A winner's `variants` then join the race.
        """
        budget = self.rollouts.budget
        stop = budget.spent + allowance
        trial = None
        count = 0
        # Each candidate needs room for an episode of the longest kind.
        while moves := self._distinct(moves)[: max(1, budget.left // (2 * budget.horizon))]:
            if (least := self.rollouts.round_size) > 1:  # Each takes a whole round.
                longest = self.rollouts.simulator.pool.longest
                affordable = (stop - budget.spent) / (least * (length or longest))
                moves = moves[: max(1, int(affordable) // 2)]
            trial = trial or self.trial(moves)
            count = count or _first_count(len(moves), stop - budget.spent, length)
            heat = self._until_one_wins(*trial, moves, count, stop, length)
            if heat.winner is None:
                return
            self.accepted = heat.winner.applied_to(self.accepted)
            moves = heat.in_doubt
            count = heat.last_count
            if variants is not None and not count:
                trial = None
                moves = _after(heat.winner, moves[:RUNNERS_UP], variants)

    def _until_one_wins(
        self,
        trial: PairedTrial,
        fixes: Fixes,
        moves: Sequence[Move],
        first: int,
        stop: float,
        length: float | None,
    ) -> Heat:
        budget = self.rollouts.budget
        players = {move.applied_to(self.accepted): move for move in reversed(moves)}
        heat = Heat()

        def judge(results: Mapping[tuple[Fix, ...], TrialResult], is_last: bool) -> list[Any]:
            nonlocal heat
            count = min(map(len, results.values()))
            if count < 2:
                return []
            found = {players[player]: result for player, result in results.items()}
            heat = self._judged(found, fixes, LATE_LEVEL if is_last else EARLY_LEVEL)
            heat = heat._replace(last_count=(count + 1) * is_last)
            going_on = heat.in_doubt if heat.winner is None else []
            if length is not None:
                affordable = RUNG_SHARE * (stop - budget.spent) / (count * length)
                going_on = going_on[: max(2, int(affordable) - 1)]
            return [move.applied_to(self.accepted) for move in going_on]

        sizes = looks(MAX_EPISODES, first)
        race(trial, self.accepted, list(reversed(players)), sizes, judge, stop - budget.spent)
        return heat

    def _distinct(self, moves: Sequence[Move]) -> list[Move]:
        """Without those that change nothing, or that replace a fix which is gone."""
        accepted = set(self.accepted)
        return [
            move
            for move in dict.fromkeys(moves)
            if accepted.issuperset(move.removed) and set(move.applied_to(self.accepted)) != accepted
        ]

    def _judged(self, found: Mapping[Move, TrialResult], fixes: Fixes, level: float) -> Heat:
        scores = {}
        winners = []
        for move, paired in found.items():
            self._note(move, paired)
            score = Gain.by_student(paired.scores)
            gain = Gain.by_student(paired.gains)
            # Whole rounds of a wide simulator would show gains that are not worth an edit.
            least = (self.rollouts.width > 1) * MIN_WIDE_GAIN * float(paired.before.returns.std())
            is_better = _is_ahead(paired.scores, level) and gain.mean > 0 and score.mean >= least
            if paired.fails_more(RISKY_LEVEL):
                is_better = False
                if not move.removed and _is_ahead(paired.gains, level):
                    self.risky.append(joined(move.added))
                    continue
            winners += [move] * is_better
            is_hopeful = any(one.mean + 0.5 * one.std_error > 0 for one in (score, gain))
            after = move.applied_to(self.accepted)
            if is_hopeful or fixes.met(paired, self.accepted, after).sum() < VISITS_TO_DROP:
                scores[move] = score.mean
        ordered = sorted(scores, key=scores.__getitem__, reverse=True)
        winner = max(winners, key=scores.__getitem__, default=None)
        return Heat([move for move in ordered if move != winner], winner)

    def _note(self, move: Move, paired: TrialResult) -> None:
        self.tried.add(move)
        if not move.removed:
            self.leads[joined(move.added)] = paired
            if not self.accepted:
                self.gains_alone[joined(move.added)] = float(paired.gains.mean())


def joined(fixes: Sequence[Fix]) -> Fix:
    return tuple(patch for fix in fixes for patch in fix)


def _is_ahead(differences: Array, level: float) -> bool:
    quick = Gain.by_student(differences)
    return quick.mean > 0 and quick.p_value < level and Gain.of(differences).p_value < level


def _first_count(n_moves: int, steps: float, length: float | None) -> int:
    if length is None:
        return FIRST_EPISODES
    affordable = RUNG_SHARE * steps / ((n_moves + 1) * length)
    return int(np.clip(affordable, MIN_FIRST_EPISODES, FIRST_EPISODES))


def _after(
    winner: Move, runners_up: Sequence[Move], variants: Callable[[Fix], list[Move]]
) -> list[Move]:
    """A runner-up may add to the winner, or be the better version of it."""
    swaps = [Move(move.added, winner.added) for move in runners_up]
    return [*runners_up, *swaps, *(move for fix in winner.added for move in variants(fix))]
