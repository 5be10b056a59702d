"""The simulator in which a policy was trained, as a system beside the one that is debugged."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.logs.settings import SystemOptions
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.numbers import Numbers
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.verbs.debug.mismatch.traces import is_trace, read_trace

AS_IT_COMES = (
    "--env-kwargs and --wrapper are for --env alone. If both need them, give --trained-in a "
    "function that makes its simulator."
)


def both_sides(system: System, source: Any, options: SystemOptions) -> tuple[System, Any]:
    """The system with any names that only the other knows, and that one or a trace's episodes."""
    inputs = Numbers.of_inputs(system)
    if not len(inputs) or system.default.masked:
        raise InputError(
            "--trained-in compares inputs that are floats, under random actions. It takes no "
            "pixels, codes or action masks."
        )
    if is_trace(source):
        return system, read_trace(source, inputs)
    plain = replace(
        options,
        env_kwargs={},
        wrappers=[],
        reset_options=None,
        disturbances=[],
        env_seed=None,
        vec_normalize=None,
    )
    try:
        other = build_system(source, system.policy, plain, has_targets=True)
    except InputError as error:
        raise InputError(f"In the simulator of --trained-in: {error} {AS_IT_COMES}") from error
    spaces = (own.default.space for own in (system, other))
    if (
        not set(inputs.signals) <= set(other.targets.signals)
        or len({(s.kind, *s.shape) for s in spaces}) > 1
    ):
        sizes = [
            ", ".join(f"{s.name} ({s.size:,})" for s in own.targets.signals)
            + f" as {own.default.space}"
            for own in (system, other)
        ]
        raise InputError(
            f"The two simulators must have observations and actions of the same shapes, but "
            f"--env has {sizes[0]}, and --trained-in {sizes[1]}. {AS_IT_COMES}"
        )
    ours, theirs = system.targets, other.targets
    names: Any = {"groups": ours.groups or theirs.groups, "numbers": ours.numbers or theirs.numbers}
    return replace(system, targets=replace(ours, **names)), other


@contextmanager
def opened_beside(
    rollouts: Rollouts, other: System, first: EpisodeSeed, executor: Executor | None
) -> Iterator[Rollouts]:
    """Its steps count toward the same budget."""
    with open_rollouts(other.without_states(), first, executor, rollouts.budget.left) as opened:
        rollouts.budget.spend(opened.budget.spent)
        opened.budget = rollouts.budget
        yield opened
