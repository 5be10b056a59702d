"""Playing a system into a log, new or resumed."""

from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from causaltraj.core.errors import warn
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
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout import forks
from causaltraj.rollout.checks import (
    other_settings,
    replay_difference,
    trial_run,
)
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.envs.environments import FALLBACK_STEP_LIMIT
from causaltraj.rollout.parts import EPISODES_PER_PART, PartBuilder, Trajectory
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import Runner


def collect_log(
    writer: LogWriter,
    system: System,
    experiment: Experiment,
    pilot: Pilot | None,
    episodes: int,
    pool: Executor | None,
    progress: bool,
) -> Log:
    """Fill the writer's log up to `episodes`. The system's abstraction is fitted."""
    with closing(Simulator(system)) as simulator:
        if (setup := writer.setup) is None:
            setup = _new_setup(simulator, experiment, episodes)
            setup = replace(setup, provenance=replace(setup.provenance, pilot=pilot))
        elif difference := replay_difference(simulator, writer.log(most_parts=1)):
            raise other_settings(writer, difference)
        runner = Runner(simulator, pool)
        if plan := setup.experiment.fork_plan:
            forks.announce_cost(plan, episodes - writer.n_episodes, progress)
        if writer.folder is not None and writer.n_episodes < episodes:
            mark_study_stale(writer.folder)
        writer.start(setup)
        _fill(writer, runner, setup, episodes, progress)
    return writer.log()


def _new_setup(simulator: Simulator, experiment: Experiment, episodes: int) -> Setup:
    """Try the system out, and plan what the design needs planned."""
    seed, rate = experiment.seed or 0, experiment.design.rate
    setup = Setup(simulator.system.settings, experiment, trial_run(simulator, seed, rate))
    if experiment.design.has_forks:
        if not setup.reproducible.env:
            raise forks.irreproducible("a trial episode went another way the second time")
        plan = forks.plan_forks(simulator, seed, rate, episodes)
        setup = replace(setup, experiment=replace(experiment, fork_plan=plan))
    if not setup.reproducible.policy:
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


def _fill(writer: LogWriter, runner: Runner, setup: Setup, episodes: int, progress: bool) -> None:
    size = forks.FORKED_EPISODES_PER_PART if setup.experiment.fork_plan else EPISODES_PER_PART
    done = writer.n_episodes
    starts = range(done - done % size, episodes, size) if done < episodes else ()
    spans = (range(max(start, done), min(start + size, episodes)) for start in starts)
    n_steps = n_cut = n_unique = 0
    with progress_bar("Collecting episodes", episodes, done=done, show=progress) as advance:
        for part in runner.map(partial(_play_part, setup, span) for span in spans):
            n_unique += writer.append(part)
            n_steps += len(part.steps)
            n_cut += sum(part.episodes["cut_short"].to_pylist())
            advance(len(part.episodes))
    if n_cut:
        warn(
            f"The environment has no time limit, so {n_cut:,} episodes were cut short, after "
            f"at least {FALLBACK_STEP_LIMIT:,} steps. Choose the limit with --max-steps."
        )
    if n_steps >= 100 and n_unique > n_steps / 2:
        warn(
            f"States hardly recur: {n_steps:,} steps gave {n_unique:,} states, so few will get an "
            "effect. Use a coarser abstraction (rules, bins:N), more episodes, or the "
            "estimator 'forest'."
        )


def _play_part(setup: Setup, numbers: range, simulator: Simulator) -> Part:
    builder, experiment = PartBuilder(simulator.system), setup.experiment

    def play(seed: EpisodeSeed, env: Any) -> Playing:
        trajectory, toss = Trajectory(seed.episode), experiment.design.start_episode()
        played = yield from simulator.play(env, seed, toss, observe=builder.watch(env, trajectory))
        builder.add(trajectory, played)

    job: Any = play
    if experiment.fork_plan:
        job = partial(forks.play_with_forks, simulator, builder, experiment.fork_plan)
    first = setup.episode_seed(0)
    simulator.run(partial(job, first.numbered(number)) for number in numbers)
    return builder.build()
