"""Runs of other actions, which may rescue an episode from a step on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng

from causaltraj.core.batches import where_rows
from causaltraj.core.moments import Decision, Moment
from causaltraj.core.types import Array
from causaltraj.edits.edits import (
    SCALE_ACTION,
    SHIFT_ACTION,
    WHOLE_ACTION,
    Edit,
    action_targets,
    are_legal,
    bounded_actions,
    scale_and_shift,
)
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context
from causaltraj.policies.asking import Asker
from causaltraj.rollout.choosing import ABSENT
from causaltraj.rollout.defaults import DefaultAction

HOLD, FREEZE, EDIT, REFERENCE = "hold", "freeze", "edit", "reference"
TO_THE_END = 2**40
# The first are the last to go when the budget is small.
LENGTHS = (TO_THE_END, 1, 16, 4, 64, 8, 2)
DRAWN_LENGTHS, GRID = (4, 8, 12, 16, 24, 32), 4
MAX_HELD_ACTIONS = 8
SHIFT = 0.4  # of half the action's range
SCALE = 0.8
NUDGE = 1e-4  # of half the action's range


class Run(NamedTuple):
    """Hold an action, repeat the last one, edit the policy's, or hand over to the reference."""

    kind: str
    length: int
    action: Any = None  # to hold, as an int or a tuple; or an `Edit`


def moves_at(default: DefaultAction, mask: Any, rng: np.random.Generator) -> list[Run]:
    """What can be done from a step on, with no length yet."""
    space = default.space
    if space.is_discrete:
        legal = default.legal(mask)
        chosen = rng.choice(len(legal), min(len(legal), MAX_HELD_ACTIONS), replace=False)
        return [Run(HOLD, 0, legal[index]) for index in sorted(chosen.tolist())]
    idle = np.clip(0, space.low, space.high).astype(space.dtype)
    edits = [Run(EDIT, 0, edit) for edit in _edits(space)]
    return [Run(HOLD, 0, tuple(idle.tolist())), Run(FREEZE, 0), *edits]


def drawn_run(default: DefaultAction, rng: np.random.Generator) -> Run:
    """A short one for Box actions. Most hold a round action from anywhere in the range."""
    space = default.space
    shares = rng.integers(0, GRID + 1, len(space.low)) / GRID
    action = np.array(space.low + shares * np.subtract(space.high, space.low), space.dtype)
    moves = moves_at(default, None, rng)
    move = (
        Run(HOLD, 0, tuple(action.tolist()))
        if rng.random() < 0.6
        else moves[rng.integers(len(moves))]
    )
    return move._replace(length=int(rng.choice(DRAWN_LENGTHS)))


def _edits(space: ActionSpace) -> Iterator[Edit]:
    if space.is_continuous:
        yield Edit(SCALE_ACTION, WHOLE_ACTION, SCALE)
    for target, low, high in zip(action_targets(space), space.low, space.high, strict=True):
        size = float(f"{SHIFT * (high - low) / 2:.2g}") if space.is_continuous else 1.0
        yield from (Edit(SHIFT_ACTION, target, sign * size) for sign in (-1, 1))


def nudged(action: Any, space: ActionSpace, seed: int) -> Any:
    """A placebo: in a chaotic task even this changes how the episode ends."""
    sizes = NUDGE * np.subtract(space.high, space.low) / 2
    noise = np.random.default_rng(seed).normal(0, 1, len(sizes)) * sizes
    # Toward the middle, since a nudge beyond the bound would be clipped away.
    values = np.ravel(action).clip(space.low, space.high)
    is_outward = (values + noise < space.low) | (values + noise > space.high)
    return (values + np.where(is_outward, -noise, noise)).astype(space.dtype).reshape(space.shape)


@dataclass(frozen=True, eq=False)
class RunController:
    """The policy acts, but for a run from the step `start` on."""

    start: int
    run: Run | None
    last_action: Any
    default: DefaultAction  # its policy is the reference
    is_sampled: bool
    seed: int
    has_nudge: bool

    @staticmethod
    def control(controllers: Sequence["RunController"]) -> "_Runs":
        return _Runs(controllers)


class _Runs:
    """Its arrays have a row for each controller."""

    def __init__(self, controllers: Sequence[RunController]) -> None:
        self._controllers = controllers
        first = controllers[0]
        self._space = space = first.default.space
        self._is_masked = first.default.masked
        runs = [own.run or Run(HOLD, 0) for own in controllers]
        self._starts = np.array([own.start for own in controllers])
        self._stops = self._starts + [run.length for run in runs]
        self._holds = np.array([run.kind in (HOLD, FREEZE) and run.length > 0 for run in runs])
        self._edits = np.array([run.kind == EDIT for run in runs])
        self._hands_over = np.array([run.kind == REFERENCE for run in runs])
        self._nudges = np.array([own.has_nudge for own in controllers])
        self._held = space.lowest(len(runs))
        for number in np.flatnonzero(self._holds).tolist():
            run = runs[number]
            held = controllers[number].last_action if run.kind == FREEZE else run.action
            self._held[number] = space.coerce(held)
        edits = (run.action if run.kind == EDIT else None for run in runs)
        self._scales, self._shifts = np.stack([scale_and_shift(e, space) for e in edits], axis=1)
        askers = (c.default.asker(c.is_sampled, "The reference's action") for c in controllers)
        self._reference = next(filter(None, askers), None)

    def __call__(self, moment: Moment, players: Array) -> Decision:
        players = np.broadcast_to(players, len(moment.seen))
        is_running = (moment.steps >= self._starts[players]) & (moment.steps < self._stops[players])
        is_running &= players != ABSENT
        is_held = is_running & self._holds[players]
        amend = partial(self._amended, moment, players, is_running)
        return Decision(amend=amend, needs_policy=self._is_masked | ~is_held)

    def _amended(self, moment: Moment, players: Array, is_running: Array, own: Array) -> Array:
        space = self._space
        masks = moment.masks if self._is_masked else None
        is_held = is_running & self._holds[players]
        if masks is not None:
            is_held &= are_legal(self._held[players], space, masks).all(axis=1)
        actions = where_rows(is_held, self._held[players], own)
        if (is_edited := is_running & self._edits[players]).any():
            values = own.reshape(len(own), -1) * self._scales[players] + self._shifts[players]
            actions = where_rows(is_edited, bounded_actions(values, own, space, masks), actions)
        if (reference := self._reference) is not None:
            # One with a memory must see the steps before its run too.
            is_early = (moment.steps < self._starts[players]) & (not reference.actor.is_stateless)
            for row in np.flatnonzero(
                self._hands_over[players] & (is_running | is_early & (players != ABSENT))
            ):
                action = self._ask(reference, moment, row, self._controllers[players[row]].seed)
                actions[row] = action if is_running[row] else actions[row]
        for row in np.flatnonzero(self._nudges[players] & (moment.steps == self._starts[players])):
            actions[row] = nudged(actions[row], space, self._controllers[players[row]].seed)
        return actions

    @staticmethod
    def _ask(reference: Asker, moment: Moment, row: Any, seed: int) -> Any:
        if (context := moment.memories[row].get(REFERENCE)) is None:
            context = moment.memories[row][REFERENCE] = Context(partial(default_rng, seed))
            reference.actor.reset()
        context.info = moment.infos[row]
        draws = context.rng.random(1) if reference.actor.sampled else None
        return reference(moment.seen.take([row]), [context], draws)[0][0]


def action_text(action: Any) -> str:
    if not np.ndim(action):
        return str(action)
    values = np.asarray(action)
    return json.dumps(
        (values.astype(float).round(6) if values.dtype.kind == "f" else values.astype(int)).tolist()
    )


def run_words(run: Run, step: int, names: Mapping[str, str]) -> str:
    """To follow "The rescue is to"."""
    when = f"for {run.length} steps from step {step}"
    if run.length in (1, TO_THE_END):
        when = f"at step {step}" if run.length == 1 else f"from step {step} to the end"
    if run.kind == HOLD:
        name = names.get(str(run.action))
        what = f"“{name}”" if name else f"action {action_text(run.action)}"
        return f"{'take' if run.length == 1 else 'hold'} {what} {when}"
    if run.kind == EDIT:
        return f"{run.action.words()} {when}"
    return f"{'repeat the last action' if run.kind == FREEZE else 'let the reference act'} {when}"
