"""Opening a recorder's log, new or resumed, for one environment or for many."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import AnyPath
from causaltraj.logs.designs import MUTATING
from causaltraj.logs.settings import Setup, SystemOptions, checked_experiment
from causaltraj.logs.store import LogWriter
from causaltraj.rollout.checks import refuse_other_setup
from causaltraj.rollout.choosing import Chooser, Role, Turn
from causaltraj.rollout.system import Interface, inspect_env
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
    env: Any,
    name: str,
    out: AnyPath,
    options: SystemOptions,
    asked: tuple[str, float, int | None],
    fit_bins: Callable[[Interface, Setup], Any],
) -> Recording:
    """`asked` is the design, the mutation rate and the seed.

    The pilot behind `fit_bins` is the same for every recorder, so that their logs can be joined.
    """
    design, mutation_rate, seed = asked
    if design not in MUTATING:
        raise InputError(
            f"A recorder takes the design state or step, not {design!r}. Forks need the policy "
            "itself, so use collect for those."
        )
    experiment = checked_experiment(
        design, mutation_rate, secrets.randbits(48) if seed is None else seed
    )
    with ExitStack() as stack:
        writer = stack.enter_context(LogWriter(Path(out)))
        logged = writer.setup
        interface, settings = inspect_env(env, name, _with_float_features(options, env, logged))
        if interface.default.policy is not None:
            raise InputError("A recorder cannot ask a policy for the default action. Use collect.")
        abstraction = interface.abstraction
        if logged is not None:
            if seed is None:
                experiment = replace(experiment, seed=logged.experiment.seed)
            refuse_other_setup(writer, settings, experiment)
            abstraction = abstraction.with_data(logged.origin()["fitted_abstraction"])
        elif isinstance(abstraction, Bins):
            abstraction = fit_bins(interface, Setup(settings, experiment))
        stack.pop_all()
    setup = logged or Setup(replace(settings, fitted_abstraction=abstraction.to_data()), experiment)
    chooser = Chooser(interface.default, abstraction.reader())
    roles = [Role.of(setup.experiment.design)]
    return Recording(writer, setup, interface, lambda seen: Turn(chooser, seen, roles))


def _with_float_features(options: SystemOptions, env: Any, logged: Setup | None) -> SystemOptions:
    """Floats are kept for every step, to learn rules from. A log goes on as it began."""
    space = env.observation_space
    is_wanted = has_floats(space) and not has_images(space)
    if logged is not None:
        is_wanted = logged.system is not None and logged.system.features == "observation"
    if is_wanted and options.features is None:
        return replace(options, features="observation")
    return options
