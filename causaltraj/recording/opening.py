"""Opening a recorder's log, new or resumed, for one environment or for many."""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from causaltraj.core.checks import check_feature_names
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.logs.designs import MUTATING
from causaltraj.logs.observations import feature_layout, feature_names
from causaltraj.logs.schema import POSE_COLUMNS
from causaltraj.logs.settings import Layout, Setup, SystemOptions, checked_experiment, given_options
from causaltraj.logs.store import LogWriter
from causaltraj.recording.bins import example_of, fitted_bins
from causaltraj.rollout.checks import other_settings, refuse_other_setup
from causaltraj.rollout.choosing import Chooser, Role, Turn
from causaltraj.rollout.parts import observation_layouts
from causaltraj.rollout.system import Interface, inspect_env, with_listed_names
from causaltraj.simulators.environments import NOT_PLAIN
from causaltraj.states.abstractions import Bins
from causaltraj.states.choice import has_floats, has_images

# A process that is killed loses at most the episodes that ended in this time.
SECONDS_BETWEEN_PARTS = 30


class Recording(NamedTuple):
    writer: LogWriter
    setup: Setup
    interface: Interface
    turn_at: Callable[[Observations], Turn]


def open_recording(
    env: Any, name: str, given: Mapping[str, Any], played: Any, shows_envs: bool = True
) -> Recording:
    """`given` has a recorder's arguments by name, and the options that made `env`.

    `env` may only stand for one lane. A pilot plays a twin of `played`.
    """
    design, seed = given["design"], given["seed"]
    if design not in MUTATING:
        raise InputError(
            f"A recorder takes the design state or step, not {design!r}. Forks need the policy "
            "itself, so use collect for those."
        )
    experiment = checked_experiment(
        design, given["mutation_rate"], secrets.randbits(48) if seed is None else seed
    )
    options = with_listed_names(SystemOptions(**given_options(given)))
    with ExitStack() as stack:
        writer = stack.enter_context(LogWriter(Path(given["out"])))
        logged = writer.setup
        interface, settings = inspect_env(env, name, _with_float_features(options, env, logged))
        if interface.default.policy is not None:
            raise InputError("A recorder cannot ask a policy for the default action. Use collect.")
        is_observed = settings.features in (None, "observation")
        if settings.feature_names and is_observed:
            _check_feature_names(settings, feature_layout(example_of(env.observation_space)))
        abstraction = interface.abstraction
        is_grid = interface.is_grid and shows_envs
        if logged is not None:
            if seed is None:
                experiment = replace(experiment, seed=logged.experiment.seed)
            refuse_other_setup(writer, settings, experiment)
            abstraction = abstraction.with_data(logged.origin()["fitted_abstraction"])
            if (has_poses := POSE_COLUMNS[0] in writer.columns) and not is_grid:
                raise other_settings(writer, "it has positions, which cannot be read here")
            is_grid = has_poses
        elif isinstance(abstraction, Bins):
            abstraction = fitted_bins(played, env, interface, settings)
            if is_observed and len(own := settings.feature_names or ()) == len(abstraction.names):
                abstraction = replace(abstraction, names=own)
        stack.pop_all()
    setup = logged or Setup(replace(settings, fitted_abstraction=abstraction.to_data()), experiment)
    chooser = Chooser(interface.default, abstraction.reader())
    roles = [Role.of(setup.experiment.design)]
    interface = replace(interface, is_grid=is_grid)
    return Recording(writer, setup, interface, lambda seen: Turn(chooser, seen, roles))


def start_log(
    writer: LogWriter, setup: Setup, interface: Interface, observation: Any, env: Any
) -> None:
    """At the first observation, which shows how many features there are."""
    if writer.setup is None:
        layouts = observation_layouts(interface, observation, env)
        if layouts.step_feature_layout:
            _check_feature_names(setup.system, layouts.step_feature_layout)
        writer.start(replace(setup, provenance=layouts))


def options_text(options: Mapping[str, Any] | None) -> str | None:
    """A reset's options, as a log keeps them."""
    return json.dumps(options, skipkeys=True, default=lambda _: NOT_PLAIN) if options else None


def _check_feature_names(settings: Any, layout: Layout) -> None:
    if settings.feature_names:
        check_feature_names(settings.feature_names, feature_names(layout))


def _with_float_features(options: SystemOptions, env: Any, logged: Setup | None) -> SystemOptions:
    """Floats are kept for every step, to learn rules from. A log goes on as it began."""
    space = env.observation_space
    is_wanted = has_floats(space) and not has_images(space)
    if logged is not None:
        is_wanted = logged.system is not None and logged.system.features == "observation"
    if is_wanted and options.features is None:
        return replace(options, features="observation")
    return options
