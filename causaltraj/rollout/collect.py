"""The verb `collect`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from causaltraj.core.checks import check_count
from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import mark_study_stale
from causaltraj.core.limits import MAX_EPISODES
from causaltraj.core.progress import progress_bar
from causaltraj.core.types import AnyPath
from causaltraj.logs.log import Log
from causaltraj.logs.parts import Part
from causaltraj.logs.settings import (
    Experiment,
    Setup,
    SystemOptions,
    checked_experiment,
    given_options,
)
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.protocols import AbstractionLike, PolicyLike
from causaltraj.rollout import forks
from causaltraj.rollout.checks import (
    other_settings,
    refuse_other_setup,
    replay_difference,
    trial_run,
)
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.envs.environments import FALLBACK_STEP_LIMIT
from causaltraj.rollout.parts import EPISODES_PER_PART, PartBuilder, Trajectory
from causaltraj.rollout.pilot import fitted_on_pilot
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import Runner, open_executor


def collect(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    out: AnyPath | None = None,
    episodes: int = 1000,
    design: str = "state",
    mutation_rate: float = 0.2,
    default_action: Any = "random",
    action_mask: bool = False,
    abstraction: AbstractionLike = "auto",
    stochastic: bool = False,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_seed: int | None = None,
    wrappers: Sequence[Any] = (),
    vec_normalize: Any = None,
    features: Any = None,
    fast_path: bool = True,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Log:
    """Log episodes in which coins replace some of the policy's actions by the default action.

    Args:
        env: A Gymnasium id, `module:id`, a function that makes the environment, or its spec.
        policy: A function, an object with `act_batch`, or anything that `load_policy` takes.
        out: The folder to write the log to, in parts. The same call resumes or extends it.
        episodes: How many episodes the log should hold.
        design: `state` (a coin per state and episode), `step` (a coin per step) or `branch`.
        mutation_rate: The probability of the default action; for `branch`, of a fork.
        default_action: `random`, `repeat`, or a fixed action.
        action_mask: Keep random actions to those that `info["action_mask"]` allows.
        abstraction: What makes two observations the same state: a built-in's name, or your code.
        stochastic: Sample the actions of an ONNX or SB3 policy, instead of taking the top one.
        max_steps: End episodes after this many steps.
        env_kwargs: Arguments for the environment, as plain data.
        env_seed: Start every episode from this one reset.
        wrappers: Functions, classes or specs that wrap the environment, innermost first.
        vec_normalize: An SB3 policy's `VecNormalize` statistics, or their file.
        features: Numbers to keep for every step: `observation`, or your function of it.
        fast_path: Remember MiniGrid's views. No result depends on it.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
    """
    options = SystemOptions(**given_options(locals()))
    check_count("episodes", episodes, 1, MAX_EPISODES)
    experiment = checked_experiment(design, mutation_rate, seed)
    system = build_system(env, policy, options)
    with open_executor(workers, scheduler, executor) as pool:
        return collect_log(system, experiment, episodes, out, pool, progress)


def collect_log(
    system: System,
    experiment: Experiment,
    episodes: int,
    out: AnyPath | None,
    pool: Executor | None,
    progress: bool,
) -> Log:
    with LogWriter(None if out is None else Path(out)) as writer:
        if writer.n_episodes > episodes:
            raise InputError(
                f"{out} already holds {writer.n_episodes:,} episodes, more than the {episodes:,} "
                "asked for. Ask for at least as many, or name a new folder."
            )
        refuse_other_setup(writer, system.settings, experiment)
        if (setup := writer.setup) is None:
            system = fitted_on_pilot(system, experiment.seed or 0, experiment.design.rate)
        else:
            system = system.fitted_as(setup.system)
        with closing(Simulator(system)) as simulator:
            if setup is None:
                setup = _new_setup(simulator, experiment, episodes)
            elif difference := replay_difference(simulator, writer.log(most_parts=1)):
                raise other_settings(writer, difference)
            runner = Runner(simulator, pool)
            if plan := setup.experiment.fork_plan:
                forks.announce_cost(plan, episodes - writer.n_episodes, progress)
            if out is not None and writer.n_episodes < episodes:
                mark_study_stale(Path(out))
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
            "effect. Use a coarser abstraction (bins:N, round:DIGITS), more episodes, or the "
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
