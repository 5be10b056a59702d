"""Opening the service, with a probe before its work and an audit after."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import replace

from causaltraj.core.errors import InputError, exits_as_errors
from causaltraj.core.stops import after_the_work
from causaltraj.logs.settings import Reproducible
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.memory import refuse_lasting_memory
from causaltraj.rollout.budgets import Budget
from causaltraj.rollout.lane_probe import probed_lanes
from causaltraj.rollout.repeatability import Trace, TraceReader, has_hidden_memory, probe
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.spreads import measure_spreads
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import may_use_threads

DRIFTED = (
    "An episode that repeated from its seed before the work no longer does after it. The "
    "environment keeps something across resets, or has noise that the seed does not set, so copies "
    "of it do not play what your own loop would. Pass --plain-loop (plain_loop=True)."
)


@contextmanager
def open_rollouts(
    system: System, first: EpisodeSeed, executor: Executor | None, steps: int = sys.maxsize
) -> Iterator[Rollouts]:
    """The probe plays the stream that starts at `first`, and counts toward the `steps`."""
    budget = Budget(steps)
    plain = system.undisturbed()
    if system.lanes is not None:
        with exits_as_errors(), probed_lanes(plain, system.lanes, first) as copies:
            simulator = Simulator(replace(system, copies=copies))
            with closing(Rollouts(simulator, budget=budget)) as rollouts:
                measure_spreads(rollouts)
                yield rollouts
        return
    with exits_as_errors():
        found = probe(plain.without_states(), first, budget, may_use_threads(executor))
        if found.reproducible == Reproducible(env=True, policy=False):
            refuse_lasting_memory(system.policy)
        remembers = has_hidden_memory(replace(plain, copies=found.copies), first, budget)
        simulator = Simulator(replace(system, copies=found.copies, plays_one_lane=remembers))
        budget.spend(len(found.to_audit.views) if found.to_audit else 0)
        with closing(Rollouts(simulator, executor, budget, found.reproducible)) as rollouts:
            measure_spreads(rollouts)
            yield rollouts
            if found.to_audit is not None:
                with after_the_work():
                    _audit(rollouts, found.to_audit)


def _audit(rollouts: Rollouts, trace: Trace) -> None:
    """In a copy that the work has used. Its steps were counted beforehand."""
    auditing = rollouts.of(rollouts.system.undisturbed().without_states().with_rewards_as_given())
    auditing.budget = Budget()
    (again,) = auditing.play([trace.repeat], TraceReader())
    if again.seen != trace.seen:
        raise InputError(DRIFTED)
