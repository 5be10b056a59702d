"""Safety margins: how many default actions in a row, from a step on, lose less than a tolerance."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.rollout.defaults import DefaultAction
from causaltraj.verbs.explain.forks import Forker, ForkPlan, ForkResult
from causaltraj.verbs.explain.step_effects import StepEffect, StepEffects, coarse_to_fine

MAX_MARGIN = 16
HALVINGS = 4
MIN_RUNS, MAX_RUNS = 6, 200
STEPS_PER_BATCH = 8


class Branch(NamedTuple):
    """All runs of random actions that lead to one situation."""

    prefix: tuple[int, ...]  # one of them
    prefix_value: float
    chance: float
    mask: Any
    situation: Hashable = None


def margins(
    forker: Forker,
    measurer: StepEffects,
    default: DefaultAction,
    effects: Mapping[int, StepEffect],
    tolerance: float,
    is_enumerable: bool,
) -> tuple[dict[int, int], int]:
    """By step, from coarse to fine while the budget lasts; and the runs behind each, 0 if exact."""
    found = {step: 0 for step, own in effects.items() if own.effect >= tolerance}
    order = dict.fromkeys(
        [measurer.lost_step(dict(effects), tolerance), *coarse_to_fine(len(forker.trajectory))]
    )
    steps = [t for t in order if t is not None and t in effects and t not in found]
    if is_enumerable:
        known: dict[Hashable, ForkResult] = {}
        for step in steps:
            floor = effects[step].value - tolerance * (1 - 1e-9)  # A tie must not hang on rounding.
            if (margin := _enumerated(forker, default, step, floor, known)) is None:
                break
            found[step] = margin
        return found, 0
    cost = HALVINGS * max(len(steps), 1) * forker.spent / max(forker.n_played, 1)
    runs = int(np.clip(0.6 * (forker.budget - forker.spent) // cost, MIN_RUNS, MAX_RUNS))
    size = max(1, STEPS_PER_BATCH * MIN_RUNS // runs)
    for start in range(0, len(steps), size):
        floors = {step: effects[step].value - tolerance for step in steps[start : start + size]}
        found |= (batch := _bisected(forker, measurer, floors, runs))
        if len(batch) < len(floors):
            break
    return found, runs


def _bisected(
    forker: Forker, measurer: StepEffects, floors: Mapping[int, float], runs: int
) -> dict[int, int]:
    """This takes it that more default actions never lose less."""
    spans = dict.fromkeys(floors, (1, MAX_MARGIN + 1))  # the most known to pass, the least to fail

    def forks(step: int, count: int) -> Sequence[ForkPlan]:
        firsts = (measurer.options(step, run, most=0)[0] for run in range(runs))
        return [
            ForkPlan(step, () if a is None else (a,), count, run) for run, a in enumerate(firsts)
        ]

    for _ in range(HALVINGS):
        middles = {step: sum(span) // 2 for step, span in spans.items()}
        found = forker.play([forks(*item) for item in middles.items()], forker.budget)
        spans = {
            step: (middle, spans[step][1])
            if np.mean([e.value for e in results]) > floors[step]
            else (spans[step][0], middle)
            for (step, middle), results in zip(middles.items(), found, strict=False)
        }
    return {step: passed for step, (passed, _) in spans.items()}


def _enumerated(
    forker: Forker,
    default: DefaultAction,
    step: int,
    floor: float,
    known: dict[Hashable, ForkResult],
) -> int | None:
    """Over every run of random actions, merging those that meet. None if the budget ends first."""
    frontier = [Branch((), 0.0, 1.0, forker.trajectory.masks[step])]
    gathered = 0.0
    for count in range(1, MAX_MARGIN + 1):
        moves = [
            (branch._replace(chance=branch.chance / len(legal)), action)
            for branch in frontier
            for legal in [default.legal({"action_mask": branch.mask})]
            for action in legal
        ]
        if (peeked := _onward(forker, step, moves, known)) is None:
            return None
        reached: dict[Hashable, Branch] = {}
        for (branch, action), (value, place, mask) in zip(moves, peeked, strict=True):
            gathered += branch.chance * value
            if place is not None:
                new = Branch((*branch.prefix, action), branch.prefix_value + value, 0, mask, place)
                old = reached.get(place, new)
                reached[place] = old._replace(chance=old.chance + branch.chance)
        frontier = list(reached.values())
        if (ends := _onward(forker, step, [(b, None) for b in frontier], known)) is None:
            return None
        rest = sum(b.chance * result.value for b, result in zip(frontier, ends, strict=True))
        if gathered + rest <= floor:
            return count - 1
    return MAX_MARGIN


def _onward(
    forker: Forker,
    step: int,
    moves: Sequence[tuple[Branch, Any]],
    known: dict[Hashable, ForkResult],
) -> list[ForkResult] | None:
    """What each action adds to its branch. With None for an action, the policy plays to the end.

    Neighbouring steps reach the same situations at the same times, and share them in `known`.
    """
    origin = None if forker.trajectory.discount == 1 else step
    keys = [(origin, step + len(b.prefix), b.situation, action) for b, action in moves]
    new = {key: move for key, move in zip(keys, moves, strict=True) if key not in known}
    forks = [
        ForkPlan(step, b.prefix)
        if action is None
        else ForkPlan(step, (*b.prefix, action), peeks=True)
        for b, action in new.values()
    ]
    if forks and not (found := forker.play([forks], forker.budget)):
        return None
    for place, (key, (branch, _)) in enumerate(new.items()):
        known[key] = found[0][place]._replace(value=found[0][place].value - branch.prefix_value)
    return [known[key] for key in keys]
