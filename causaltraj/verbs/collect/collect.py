"""The verb `collect`: pilots for what was left open, then the log itself."""

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count
from causaltraj.core.errors import InputError, warn
from causaltraj.core.executors import open_executor
from causaltraj.core.files import check_folder
from causaltraj.core.limits import MAX_EPISODES
from causaltraj.core.types import AnyPath
from causaltraj.logs.log import Log
from causaltraj.logs.settings import (
    Experiment,
    Pilot,
    Setup,
    SystemOptions,
    SystemSettings,
    checked_experiment,
    given_options,
)
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.policies.protocols import AbstractionLike, PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.checks import other_settings, refuse_other_setup
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.states.catalogue import built_in, is_auto
from causaltraj.states.rules import Rules
from causaltraj.verbs.collect.fill import collect_log
from causaltraj.verbs.collect.rate_pilot import RatePilot
from causaltraj.verbs.collect.rule_pilot import learn_rules

DEFAULT_EPISODES = 1000
DEFAULT_RATE = 0.2
IMAGE_LOG_STEPS = 120_000
MIN_IMAGE_EPISODES = 40


def collect(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    out: AnyPath | None = None,
    episodes: int = 1000,
    design: str = "state",
    mutation_rate: float | None = None,
    default_action: Any = "random",
    action_mask: bool = False,
    abstraction: AbstractionLike = "auto",
    stochastic: bool = False,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_seed: int | None = None,
    reset_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vec_normalize: Any = None,
    features: Any = None,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    disturbances: Sequence[str] | None = None,
    groups: Mapping[str, str] | None = None,
    abstraction_from: LogSource | None = None,
    fast_path: bool = True,
    max_copies: int | None = None,
    plain_loop: bool = False,
    ending: Any = None,
    failures: Sequence[str] | None = None,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Log:
    """Log episodes in which coins replace some of the policy's actions by the default action.

    Args:
        env: A Gymnasium id, `module:id`, a function that makes the environment, or its spec.
            Also a vector simulator, a function that makes one, or `envpool:TASK`.
        policy: A function, an object with `act_batch`, or anything that `load_policy` takes.
        out: The folder to write the log to, in parts. The same call resumes or extends it.
        episodes: How many episodes the log should hold.
        design: `state` (a coin per state and episode), `step` (a coin per step) or `branch`.
        mutation_rate: The probability of the default action; for `branch`, of a fork. By default
            0.2, or what a pilot finds better if that keeps under 40% or over 95% of the reward.
        default_action: `random`, `repeat`, a fixed action, or a policy (also as `policy:SPEC`).
        action_mask: Keep default actions to those that `info["action_mask"]` or the
            environment's `action_masks()` allows. With MaskablePPO it is always on.
        abstraction: What makes two observations the same state: a built-in's name, or your code.
        stochastic: Sample the actions of an ONNX or SB3 policy, instead of taking the top one.
        max_steps: End episodes after this many steps.
        env_kwargs: Arguments for the environment, as plain data.
        env_seed: Start every episode from this one reset.
        reset_options: Options to pass to every reset, as plain data.
        wrappers: Functions, classes or specs that wrap the environment, innermost first.
        vec_normalize: An SB3 policy's `VecNormalize` statistics, or their file.
        features: Numbers to keep for every step and to learn rules from: `observation`, `outputs`
            (the policy's), `ram` (an Atari game's), `thumbnail`, or a function of the observation.
        feature_names: What rules and bins call those numbers, or the observation's.
        action_names: What results call the actions, in the order of their numbers.
        disturbances: What stands between the simulator and the policy, each as `KIND:TARGET=SIZE`:
            `noise`, `bias`, `gain`, `delay` or `dropout`. `vary` sets a keyword of the simulator.
        groups: Names for targets, such as `{"gyro": "3:6"}` or `{"hips": "action[0:4]"}`.
        abstraction_from: A log whose fitted abstraction is used, so that keys mean the same. Its
            mutation rate is used too, unless you give one.
        fast_path: Remember MiniGrid's views. No result depends on it.
        max_copies: The most copies that a worker may have open, or lanes that play at once.
        plain_loop: Make the environment once, and reset it again and again in one process.
        ending: As in `evaluate`. A log does not record endings, so it has no effect here.
        failures: The same.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
    """
    options = SystemOptions(**given_options(locals()))
    request = checked_request(episodes, design, mutation_rate, seed, options, abstraction_from)
    if out is not None:
        check_folder(Path(out))
    system = build_system(env, policy, options)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(system, EpisodeSeed(seed, Purpose.LOG, 0), pool) as rollouts,
    ):
        return collect_requested(rollouts, request, out, progress)


@dataclass(frozen=True)
class LogRequest:
    """A log as it was asked for, before pilots or an existing log settle the rest."""

    experiment: Experiment
    episodes: int | None
    has_rate: bool
    abstraction_from: SystemSettings | None


def checked_request(
    episodes: int | None,
    design: str,
    mutation_rate: float | None,
    seed: int,
    options: SystemOptions,
    abstraction_from: LogSource | None,
) -> LogRequest:
    if episodes is not None:
        check_count("episodes", episodes, 1, MAX_EPISODES)
    source = None
    if abstraction_from is not None:
        setup = read_log(abstraction_from).setup
        source = setup.system
        theirs = setup.experiment.design
        if mutation_rate is None and theirs.name == design:  # Or the logs could not be compared.
            mutation_rate = theirs.mutation_rate
        if source is None or not built_in(source.abstraction):
            raise InputError(
                "abstraction_from needs a log that was collected with a built-in abstraction. "
                "For your own code, name it again with --abstraction."
            )
        if not is_auto(options.abstraction) and options.abstraction != source.abstraction:
            raise InputError("Give either abstraction or abstraction_from, not both.")
    experiment = checked_experiment(
        design, DEFAULT_RATE if mutation_rate is None else mutation_rate, seed
    )
    return LogRequest(experiment, episodes, mutation_rate is not None, source)


def collect_requested(
    rollouts: Rollouts, request: LogRequest, out: AnyPath | None, progress: bool
) -> Log:
    system = rollouts.system
    if request.abstraction_from is not None:
        system = system.with_logged_abstraction(request.abstraction_from)
    with LogWriter(None if out is None else Path(out)) as writer:
        pilot: Pilot | None
        if (setup := writer.setup) is None:
            system, experiment, pilot = _piloted(rollouts.of(system), request, progress)
        else:
            system, experiment = _as_logged(system, request, writer, setup)
            pilot = setup.provenance.pilot
        length = pilot.episode_length if pilot else 0
        episodes = request.episodes or max(default_episodes(system, length), writer.n_episodes)
        if writer.n_episodes > episodes:
            raise InputError(
                f"{out} already holds {writer.n_episodes:,} episodes, more than the {episodes:,} "
                "asked for. Ask for at least as many, or name a new folder."
            )
        if progress and setup is None:
            _tell_choices(system, request, experiment)
        return collect_log(writer, rollouts.of(system), experiment, pilot, episodes, progress)


def _tell_choices(system: System, request: LogRequest, experiment: Experiment) -> None:
    if isinstance(system.abstraction, Rules):
        print(system.abstraction.summary(), file=sys.stderr)
    if experiment != request.experiment:
        print(f"The pilot chose the mutation rate {experiment.design.rate:g}.", file=sys.stderr)


def default_episodes(system: System, episode_length: float) -> int:
    """Pixels are slow to play, so their logs are sized in steps."""
    if system.default_features.is_readable or not isinstance(system.abstraction, Rules):
        return DEFAULT_EPISODES
    return int(
        np.clip(IMAGE_LOG_STEPS // max(episode_length, 1), MIN_IMAGE_EPISODES, DEFAULT_EPISODES)
    )


def _as_logged(
    system: System, request: LogRequest, writer: LogWriter, setup: Setup
) -> tuple[System, Experiment]:
    """What was left open is as the log has it."""
    experiment = request.experiment
    logged = setup.system
    if not request.has_rate:
        rate = setup.experiment.design.mutation_rate
        experiment = replace(experiment, design=replace(experiment.design, mutation_rate=rate))
    source = request.abstraction_from
    if logged and source and logged.fitted_abstraction != source.fitted_abstraction:
        raise other_settings(writer, "its abstraction was fitted on another pilot")
    refuse_other_setup(writer, system.settings, experiment)
    return system.fitted_as(logged), experiment


def _piloted(
    rollouts: Rollouts, request: LogRequest, progress: bool
) -> tuple[System, Experiment, Pilot]:
    system = rollouts.system
    experiment = request.experiment
    seed = experiment.seed or 0
    trial = RatePilot(rollouts, seed, request.episodes or DEFAULT_EPISODES)
    references = trial.references()
    measured = trial.record()
    gate = None
    own = measured.policy_return, measured.episodes
    warn_if_below_training(system.policy, system.settings.max_steps, *own)
    if isinstance(rules := system.abstraction, Rules) and not rules.is_fitted:
        episodes = request.episodes or default_episodes(system, references.policy_length)
        rules, learned_gate = learn_rules(rollouts, rules, references, episodes, seed, progress)
        system = system.with_abstraction(rules)
        gate = learned_gate.to_data()
        if learned_gate.is_flat:
            warn(rules.summary())
    system = with_fitted_bins(rollouts.of(system), seed, experiment.design.rate)
    if not request.has_rate and not experiment.design.has_forks:
        experiment = replace(experiment, design=trial.tuned(system, experiment.design))
    return system, experiment, replace(measured, gate=gate)
