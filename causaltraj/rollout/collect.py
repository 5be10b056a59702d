"""The verb `collect`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from causaltraj.errors import InputError, check_choice, check_count, check_seed, check_share, warn
from causaltraj.logs.designs import DESIGNS, episode_coins
from causaltraj.logs.log import Log
from causaltraj.logs.schema import MAX_EPISODES, AnyPath
from causaltraj.logs.store import LogWriter, Part
from causaltraj.progress import progress_bar
from causaltraj.rollout import forks
from causaltraj.rollout.abstractions import needs_edges
from causaltraj.rollout.checks import replay_difference, setting_difference, trial_run
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.environments import FALLBACK_STEP_LIMIT
from causaltraj.rollout.parts import EPISODES_PER_PART, PartBuilder, Trajectory
from causaltraj.rollout.pilot import pilot_edges
from causaltraj.rollout.protocols import AbstractionLike, PolicyLike
from causaltraj.rollout.streams import EpisodeSeed, Purpose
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
    fast_path: bool = True,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Log:
    """Log episodes in which coins replace some of the policy's actions by the default action.

    `env` is a Gymnasium id or a function that makes the environment. With `out`, the log is
    written to that folder in parts, and the same call resumes or extends it. Under the `branch`
    design, `mutation_rate` is the share of steps that are forked.
    """
    check_count("episodes", episodes, 1, MAX_EPISODES)
    plan = experiment_settings(design, mutation_rate, seed)
    system, described = build_system(
        env,
        policy,
        stochastic=stochastic,
        abstraction=abstraction,
        default_action=default_action,
        action_mask=action_mask,
        max_steps=max_steps,
        env_kwargs=env_kwargs,
        env_seed=env_seed,
        wrappers=wrappers,
        vec_normalize=vec_normalize,
        fast_path=fast_path,
    )
    with (
        open_executor(workers, scheduler, executor) as pool,
        LogWriter(None if out is None else Path(out)) as writer,
    ):
        if writer.n_episodes > episodes:
            raise InputError(
                f"{out} already holds {writer.n_episodes:,} episodes, more than the {episodes:,} "
                "asked for. Ask for at least as many, or name a new folder."
            )
        simulator, settings = _prepare(system, plan | described, writer)
        with closing(simulator):
            runner = Runner(simulator, pool)
            writer.start(settings)
            _fill(writer, runner, settings, episodes, progress)
        return writer.log()


def experiment_settings(design: str, mutation_rate: float, seed: int) -> dict[str, Any]:
    check_choice("design", design, DESIGNS)
    check_share("mutation_rate", mutation_rate, one=design == "branch")
    check_seed(seed)
    return {"design": design, "mutation_rate": float(mutation_rate), "seed": int(seed)}


def refuse_other_settings(writer: LogWriter, settings: Mapping[str, Any]) -> None:
    logged = writer.settings or {}
    hashed = logged.get("sha256", {}).keys() & settings["sha256"].keys()
    names = [name for name in settings if name != "sha256" and name not in hashed]
    if not set(names) <= set(logged):
        _refuse(writer, "it was made in another way")
    _refuse(writer, setting_difference(logged, settings, names))


def _refuse(writer: LogWriter, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"{writer.folder} holds a log with other settings: {difference}. Nothing was changed. "
            "Use the same settings to resume it, or name a new folder."
        )


def _prepare(
    system: System, settings: dict[str, Any], writer: LogWriter
) -> tuple[Simulator, Mapping[str, Any]]:
    """Run the pilots and checks of a new log, or check that this is the old log's system."""
    if writer.settings is not None:
        refuse_other_settings(writer, settings)
        simulator = Simulator(replace(system, bin_edges=writer.settings.get("bin_edges")))
        _refuse(writer, replay_difference(simulator, writer.log(most_parts=1)))
        return simulator, writer.settings

    seed, rate = settings["seed"], settings["mutation_rate"]
    if needs_edges(system.abstraction):
        settings["bin_edges"] = pilot_edges(system, seed, rate)
    simulator = Simulator(replace(system, bin_edges=settings.get("bin_edges")))
    settings |= trial_run(simulator, seed, rate)
    repeats = settings["reproducible"]
    if settings["design"] == "branch":
        if not repeats["env"]:
            raise forks.irreproducible("a trial episode went another way the second time")
        settings["fork_plan"] = forks.plan_forks(simulator, seed, rate)
    if not repeats["policy"]:
        culprit, remedy = (
            ("policy", "draw from the generators that act_batch receives, and forget at reset()")
            if repeats["env"]
            else ("environment", "draw only from self.np_random, and keep nothing across resets")
        )
        warn(
            f"The same seed does not reproduce an episode: the {culprit} has randomness or memory "
            f"of its own. A second run will give another log. To mend it, {remedy}."
        )
    return simulator, settings


def _fill(
    writer: LogWriter, runner: Runner, settings: Mapping[str, Any], episodes: int, progress: bool
) -> None:
    size = forks.FORKED_EPISODES_PER_PART if settings["design"] == "branch" else EPISODES_PER_PART
    done = writer.n_episodes
    starts = range(done - done % size, episodes, size) if done < episodes else ()
    spans = (range(max(start, done), min(start + size, episodes)) for start in starts)
    n_steps = n_cut = n_unique = 0
    with progress_bar("Collecting episodes", episodes, done=done, show=progress) as advance:
        for part in runner.map(partial(_play_part, settings, span) for span in spans):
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


def _play_part(settings: Mapping[str, Any], numbers: range, simulator: Simulator) -> Part:
    design, rate = settings["design"], settings["mutation_rate"]
    builder = PartBuilder(simulator.system.default.space)

    def play(seed: EpisodeSeed, env: Any) -> Playing:
        trajectory, coins = Trajectory(seed.episode), episode_coins(design, rate)
        played = yield from simulator.play(env, seed, coins, observe=builder.watch(env, trajectory))
        builder.add(trajectory, played)

    job: Any = play
    if design == "branch":
        job = partial(forks.play_with_forks, simulator, builder, settings["fork_plan"])
    simulator.run(partial(job, EpisodeSeed(settings["seed"], Purpose.LOG, n)) for n in numbers)
    return builder.build(design, rate)
