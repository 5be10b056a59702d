"""Runs of other actions, which may rescue an episode from a step on."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causaltraj.edits.edits import (
    SCALE_ACTION,
    SHIFT_ACTION,
    WHOLE_ACTION,
    Edit,
    action_targets,
    edited_action,
    mask_offsets,
)
from causaltraj.logs.designs import FOLLOW, Amend, Override, Toss
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context
from causaltraj.rollout.defaults import DefaultAction

HOLD, FREEZE, EDIT, REFERENCE = "hold", "freeze", "edit", "reference"
TO_THE_END = 2**40
# The first are the last to go when the budget is small.
LENGTHS = (TO_THE_END, 1, 16, 4, 64, 8, 2)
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
        legal = default.legal({"action_mask": mask})
        chosen = rng.choice(len(legal), min(len(legal), MAX_HELD_ACTIONS), replace=False)
        return [Run(HOLD, 0, legal[index]) for index in sorted(chosen.tolist())]
    idle = np.clip(0, space.low, space.high).astype(space.dtype)
    edits = [Run(EDIT, 0, edit) for edit in _edits(space)]
    return [Run(HOLD, 0, tuple(idle.tolist())), Run(FREEZE, 0), *edits]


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

    def start_episode(self) -> Toss:
        run = self.run or Run(HOLD, 0)
        steps = range(self.start, self.start + run.length)
        change = self._change(run)
        first = Amend(lambda *seen: self._nudged(change(*seen) if steps else seen[0]))
        during: Any = Amend(change)
        if run.kind in (HOLD, FREEZE) and steps and not self.default.masked:
            during = Override(FOLLOW, change(None, None, None))  # The policy need not be asked.
        before: Any = FOLLOW
        if run.kind == REFERENCE and not self._is_reference_stateless():
            before = Amend(lambda own, *seen: (change(own, *seen), own)[1])

        def toss(step: int, state: Any, observation: Any, draw: float) -> Any:
            if step == self.start:
                return first
            return during if step in steps else before if step < self.start else FOLLOW

        return toss

    def _nudged(self, action: Any) -> Any:
        return nudged(action, self.default.space, self.seed) if self.has_nudge else action

    def _is_reference_stateless(self) -> bool:
        actor = self.default.actor(self.is_sampled)
        return actor is None or actor.is_stateless

    def _change(self, run: Run) -> Any:
        space = self.default.space
        is_masked = self.default.masked
        if run.kind == EDIT:
            return lambda own, observation, info: edited_action(
                own, [run.action], space, info["action_mask"] if is_masked else None
            )
        if run.kind == REFERENCE and (actor := self.default.actor(self.is_sampled)):
            context = Context(lambda: np.random.default_rng(self.seed))
            actor.reset()

            def ask(own: Any, observation: Any, info: Any) -> Any:
                context.info = info
                return space.coerce(actor.act(observation, context), "The reference's action")

            return ask
        if not run.length:
            return None
        held = space.coerce(self.last_action if run.kind == FREEZE else run.action)
        if not is_masked:
            return lambda own, observation, info: held
        flags = np.add(mask_offsets(space), np.ravel(held))
        return lambda own, observation, info: (
            held if np.hstack(info["action_mask"])[flags].all() else own
        )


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
