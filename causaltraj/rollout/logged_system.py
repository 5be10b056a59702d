"""Rebuilding the system that made a log, and refusing another."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from causaltraj.core.errors import InputError, warn
from causaltraj.logs.log import Log
from causaltraj.logs.settings import (
    PLAIN_OPTIONS,
    Reproducible,
    SystemOptions,
    SystemSettings,
    names_a_policy,
)
from causaltraj.rollout.checks import replay_difference
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import build_system
from causaltraj.simulators.environments import NOT_PLAIN
from causaltraj.simulators.making import registered_id, takes_logged_kwargs
from causaltraj.states.catalogue import built_in, logged_abstraction


@contextmanager
def logged_rollouts(
    log: Log,
    env: Any,
    policy: Any,
    given: Mapping[str, Any],
    allow_mismatch: bool,
    executor: Executor | None,
) -> Iterator[Rollouts]:
    """`given` holds the system's options that the user named. The log supplies the plain rest."""
    logged = log.setup.system
    if logged is not None:
        if "reset_options" in log.episodes and "reset_options" not in given:
            given = {**given, "reset_options": _recorded_reset_options(log)}
        given = _completed(logged, env, policy, given, allow_mismatch)
    elif log.setup.provenance.rules and given.get("abstraction", "auto") in ("auto", "rules"):
        given = {**given, "abstraction": logged_abstraction(log)}
    system = build_system(
        env, policy, SystemOptions(**given), log.setup.episode_seed(0).reset_seed()
    )
    if logged is not None and logged.abstraction == system.abstraction.name:
        system = system.fitted_as(logged)
    if not system.abstraction.is_fitted:
        raise InputError(
            f"The log has no edges or rules for {system.abstraction.name}. Name the abstraction "
            "that gave the log's state keys (--abstraction)."
        )
    difference = None
    if logged is not None:
        difference = _setting_difference(logged, system.settings, log.setup.reproducible)
    _object_to(difference, allow_mismatch)
    with open_rollouts(system, log.setup.episode_seed(0), executor) as rollouts:
        if logged and not difference and (difference := replay_difference(rollouts, log)):
            # A recorder logs the rewards that its loop gets, and reads no monitor.
            as_given = rollouts.of(system.with_rewards_as_given())
            if replay_difference(as_given, log):
                _object_to(difference, allow_mismatch)
            else:
                rollouts = as_given
        yield rollouts


def _recorded_reset_options(log: Log) -> Any:
    first, *others = log.episodes["reset_options"].fillna("null").unique()
    if others or NOT_PLAIN in first:
        raise InputError(
            "The recorded loop passed options to reset that changed between episodes or were not "
            "plain data, so they cannot be repeated. Let a wrapper choose them, or name the ones "
            "to use with --reset-options, and pass --allow-mismatch."
        )
    return json.loads(first)


def _object_to(difference: str | None, allow_mismatch: bool) -> None:
    if difference and not allow_mismatch:
        raise InputError(
            f"This is not the system that made the log: {difference}. Name the same environment, "
            "policy and abstraction, or pass --allow-mismatch (allow_mismatch=True)."
        )
    if difference:
        warn(f"This is not the system that made the log: {difference}.")


def _completed(
    logged: SystemSettings, env: Any, policy: Any, given: Mapping[str, Any], allow_mismatch: bool
) -> dict[str, Any]:
    options = {name: getattr(logged, name) for name in PLAIN_OPTIONS}
    if not takes_logged_kwargs(env, logged.env):
        del options["env_kwargs"]
    if names_a_policy(logged.default_action) and "default_action" not in given:
        raise InputError(
            f"The log's default action is {logged.default_action}, which is code. Name it again "
            "(--default-action)."
        )
    options |= given
    if options.get("abstraction", "auto") == "auto":
        if not built_in(logged.abstraction):
            raise InputError(
                f"The log was made with the abstraction {logged.abstraction}, which is code. "
                "Name it again (--abstraction)."
            )
        options["abstraction"] = logged.abstraction
    for option, flag in (("wrappers", "--wrapper"), ("vec_normalize", "--vec-normalize")):
        lacking = getattr(logged, option) and not given.get(option) and not allow_mismatch
        if lacking and not (option == "vec_normalize" and getattr(policy, "normalizes", False)):
            raise InputError(
                f"The log was made with {getattr(logged, option)}. Name that again ({flag})."
            )
    return options


def _setting_difference(
    logged: SystemSettings, given: SystemSettings, repeats: Reproducible
) -> str | None:
    names = ["action_space", *PLAIN_OPTIONS]
    before = registered_id(logged.env)
    now = registered_id(given.env)
    if before is None or now is None:
        names.remove("env_kwargs")  # Code can build it from other options; the replay decides.
    elif before != now:
        names.append("env")
    if built_in(logged.abstraction) and built_in(given.abstraction):
        names.append("abstraction")
    # Where a replay cannot tell, names must.
    if not repeats.env and _is_renamed(logged.abstraction, given.abstraction):
        names.append("abstraction")
    unchecked = not repeats.policy and "policy" not in logged.sha256
    if unchecked and _is_renamed(logged.policy or "", given.policy or ""):
        names.append("policy")
    weights = {r: digest for r, digest in logged.sha256.items() if r in ("policy", "vec_normalize")}
    return replace(logged, sha256=weights).difference(given, names)


def _is_renamed(before: str, now: str) -> bool:
    return before.rpartition(":")[2] != now.rpartition(":")[2]
