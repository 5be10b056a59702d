"""Playing a system into a log, new or resumed."""

from dataclasses import replace
from functools import partial

from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import mark_study_stale
from causaltraj.core.progress import progress_bar
from causaltraj.logs.log import Log
from causaltraj.logs.parts import Part
from causaltraj.logs.settings import (
    Experiment,
    Pilot,
    Setup,
)
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.checks import other_settings, replay_difference
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.lane_probe import NO_FORKS
from causaltraj.rollout.parts import (
    EPISODES_PER_PART,
    PartBuilder,
    joined_parts,
    observation_layouts,
)
from causaltraj.rollout.service import Rollouts
from causaltraj.verbs.collect import branches


def collect_log(
    writer: LogWriter,
    rollouts: Rollouts,
    experiment: Experiment,
    pilot: Pilot | None,
    episodes: int,
    progress: bool,
) -> Log:
    """Fill the writer's log up to `episodes`. The system's abstraction is fitted."""
    if (setup := writer.setup) is None:
        setup = _new_setup(rollouts, experiment, pilot, episodes)
    elif difference := replay_difference(rollouts, writer.log(max_parts=1)):
        raise other_settings(writer, difference)
    if plan := setup.experiment.fork_plan:
        branches.announce_cost(plan, episodes - writer.n_episodes, progress)
    if writer.folder is not None and writer.n_episodes < episodes:
        mark_study_stale(writer.folder)
    writer.start(setup)
    _fill(writer, rollouts, setup, episodes, progress)
    rollouts.caveats()
    return writer.log()


def _new_setup(
    rollouts: Rollouts, experiment: Experiment, pilot: Pilot | None, episodes: int
) -> Setup:
    """Describe the system, and plan what the design needs planned."""
    seed = experiment.seed or 0
    first = EpisodeSeed(seed, Purpose.LOG, 0)
    layouts = at_first_step(
        rollouts, first, lambda *seen: observation_layouts(rollouts.system, *seen)
    )
    provenance = replace(layouts, reproducible=rollouts.reproducible, pilot=pilot)
    setup = Setup(rollouts.system.settings, experiment, provenance)
    if experiment.design.has_forks:
        if rollouts.system.lanes is not None:
            raise InputError(NO_FORKS)
        if not setup.reproducible.env:
            raise branches.irreproducible("a trial episode went another way the second time")
        plan = branches.plan_forks(rollouts, seed, experiment.design.rate, episodes)
        setup = replace(setup, experiment=replace(experiment, fork_plan=plan))
    if not setup.reproducible.policy and rollouts.system.lanes is None:
        source, remedy = (
            ("policy", "draw from the generators that act_batch receives, and forget at reset()")
            if setup.reproducible.env
            else ("environment", "draw only from self.np_random, and keep nothing across resets")
        )
        warn(
            f"The same seed does not reproduce an episode: the {source} has randomness or memory "
            f"of its own. A second run will give another log. To mend it, {remedy}."
        )
    return setup


def _fill(
    writer: LogWriter, rollouts: Rollouts, setup: Setup, episodes: int, progress: bool
) -> None:
    size = branches.FORKED_EPISODES_PER_PART if setup.experiment.fork_plan else EPISODES_PER_PART
    if rollouts.system.lanes is not None:
        size = max(size, rollouts.simulator.max_playing // rollouts.width * rollouts.width)
    done = writer.n_episodes
    starts = range(done - done % size, episodes, size) if done < episodes else ()
    spans = [range(max(start, done), min(start + size, episodes)) for start in starts]
    n_steps = n_unique = 0
    with progress_bar("Collecting episodes", episodes, done=done, show=progress) as advance:
        for part in rollouts.map_spans(partial(_play_part, setup), spans, joined_parts):
            n_unique += writer.append(part)
            n_steps += len(part.steps)
            advance(len(part.episodes))
    if n_steps >= 100 and n_unique > n_steps / 2:
        warn(
            f"States hardly recur: {n_steps:,} steps gave {n_unique:,} states, so few will get an "
            "effect. Use a coarser abstraction (rules, bins:N), more episodes, or the "
            "estimator 'forest'."
        )


def _play_part(setup: Setup, rollouts: Rollouts, numbers: range) -> Part:
    builder = PartBuilder(rollouts.system)
    seeds = list(map(setup.episode_seed, numbers[:: rollouts.width]))
    if plan := setup.experiment.fork_plan:
        branches.play_with_forks(rollouts, builder, plan, seeds)
    else:
        requests = rollouts.requests(seeds, len(numbers))
        rollouts.play([r._replace(controller=setup.experiment.design) for r in requests], builder)
    return builder.build()
