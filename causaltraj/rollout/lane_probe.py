"""How many of a vector simulator's lanes can play at once, as independent episodes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.pool import Copies
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import System
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.sharing import groups_differ, random_round, repeats_its_luck

PROBE_ROUNDS, AUDIT_ROUNDS = 12, 3
# A false alarm of the probe costs only time. One of the audit costs the work.
PROBE_ERROR_RATE, AUDIT_ERROR_RATE = 1e-3, 1e-6
MIN_BUDGET_PER_WIDTH = 250_000  # so that a small budget still buys many seeds
IN_LANES = (
    "Episodes were played in the lanes of a vector simulator, in one process. A lane cannot be "
    "replayed alone, so no seed is offered."
)
ONE_LANE = "One lane played at a time, which is slow, and no seed is offered. "
SHARED_DRAWS = (
    f"{ONE_LANE}The lanes of one reset are more alike than those of different resets, so they "
    "would not be independent episodes. To use all, draw every random number for each lane."
)
UNTRIED = (
    f"{ONE_LANE}The simulator raised on random actions, so it is not known whether its lanes are "
    'independent. To use all, accept every action, or put the legal ones in info["action_mask"].'
)
ONE_MEMORY = (
    f"{ONE_LANE}The policy has one memory, which reset() clears. To use all lanes, give it a row "
    "for each and set batched = True."
)
DRIFTED = (
    "Random play goes otherwise after the work than before it. The simulator changes as it is "
    "used, as under a curriculum, so early and late episodes are of different tasks. Fix the task, "
    "or pass --plain-loop (plain_loop=True) to let policies take turns in one lane."
)
SAME_LUCK = (
    "Every reset gives each lane the same episode again, whatever the seed, so more rounds would "
    "show nothing new. Seed the simulator from reset's seed, and not from a constant. If its lanes "
    "are a fixed list of cases to draw from, pass --plain-loop (plain_loop=True)."
)
NO_FORKS = (
    "A lane of a vector simulator cannot be replayed or forked by itself, as this needs. Give a "
    "function that makes the environment with one lane, or a Gymnasium environment."
)


@contextmanager
def probed_lanes(
    system: System, lanes: VectorLanes, first: EpisodeSeed, steps: int
) -> Iterator[Copies]:
    """With an audit after the work. Neither counts toward a budget, as idle lanes do not."""

    def rounds(start: int, count: int) -> list[Array]:
        seeds = first.stream(Purpose.PILOT).numbered(start).episodes(count)
        options = system.settings.reset_options
        return [random_round(lanes, s.reset_seed(), options, system.step_limit) for s in seeds]

    before: list[Array] = []
    reason = ""
    if system.settings.plain_loop:
        reason = ONE_LANE.strip()
    elif not Simulator(system).can_interleave:
        reason = ONE_MEMORY
    elif not lanes.are_independent:
        try:
            before = rounds(0, PROBE_ROUNDS)
            if repeats_its_luck(before):
                raise InputError(SAME_LUCK)
            reason = SHARED_DRAWS * groups_differ(before, PROBE_ERROR_RATE)
        except InputError:
            raise
        except Exception:  # If the policy's actions raise too, its episode will say where.
            reason = UNTRIED
    if reason:
        yield Copies(is_plain_loop=True, reason=reason)
        return
    width = int(np.clip(steps // MIN_BUDGET_PER_WIDTH, 1, system.budget_scale))
    yield Copies(system.n_lanes, reason=IN_LANES, width=width)
    with suppress(KeyboardInterrupt):  # The work is done, and must not be lost.
        both = [before, rounds(PROBE_ROUNDS, AUDIT_ROUNDS)] if before else []
        if both and groups_differ([np.concatenate(own) for own in both], AUDIT_ERROR_RATE):
            raise InputError(DRIFTED)
