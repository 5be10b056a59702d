"""Rebuilding the system that made a log, and refusing another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from causaltraj.errors import InputError, warn
from causaltraj.logs.log import Log
from causaltraj.rollout.abstractions import BUILT_IN, needs_edges
from causaltraj.rollout.checks import replay_difference, setting_difference
from causaltraj.rollout.engine import Simulator
from causaltraj.rollout.specs import name_of
from causaltraj.rollout.system import build_system

PLAIN_DATA = ("stochastic", "default_action", "action_mask", "max_steps", "env_kwargs", "env_seed")


def logged_simulator(
    log: Log, env: Any, policy: Any, given: Mapping[str, Any], allow_mismatch: bool
) -> Simulator:
    """`given` holds the system's options that the user named. The log supplies the plain rest."""
    logged = log.settings
    options = {name: logged[name] for name in PLAIN_DATA if name in logged} | dict(given)
    if "env_kwargs" not in given and ":" in name_of(env) and ":" not in logged.get("env", ":"):
        options.pop("env_kwargs", None)  # They were for the id; a function has its own.
    abstraction = logged.get("abstraction")
    if abstraction and options.get("abstraction", "auto") == "auto":
        if not BUILT_IN.fullmatch(abstraction):
            raise InputError(
                f"The log was made with the abstraction {abstraction}, which is code. "
                "Name it again (--abstraction)."
            )
        options["abstraction"] = abstraction
    for option, flag in (("wrappers", "--wrapper"), ("vec_normalize", "--vec-normalize")):
        lacking = logged.get(option) and option not in given and not allow_mismatch
        if lacking and not (option == "vec_normalize" and getattr(policy, "normalizes", False)):
            raise InputError(f"The log was made with {logged[option]}. Name that again ({flag}).")

    system, settings = build_system(env, policy, **options)
    if needs_edges(system.abstraction) and system.abstraction != abstraction:
        raise InputError(
            f"The log has no edges for {system.abstraction}. Name the abstraction that gave the "
            "log's state keys (--abstraction)."
        )
    simulator = Simulator(replace(system, bin_edges=logged.get("bin_edges")))
    difference = _difference(log, settings, simulator)
    if difference and not allow_mismatch:
        simulator.close()
        raise InputError(
            f"This is not the system that made the log: {difference}. Name the same environment, "
            "policy and abstraction, or pass --allow-mismatch (allow_mismatch=True)."
        )
    if difference:
        warn(f"This is not the system that made the log: {difference}.")
    return simulator


def _difference(log: Log, settings: Mapping[str, Any], simulator: Simulator) -> str | None:
    logged = dict(log.settings)
    repeats, names = logged.get("reproducible", {}), ["action_space", *PLAIN_DATA]
    if ":" in logged.get("env", ":") or ":" in settings["env"]:
        # Code can build the same environment from other options; the replay decides.
        names = [name for name in names if name != "env_kwargs"]
    if all(":" not in name for name in (logged.get("env", ":"), settings["env"])):
        names.append("env")
    if all(BUILT_IN.fullmatch(s.get("abstraction", "")) for s in (logged, settings)):
        names.append("abstraction")
    # Where a replay cannot tell, names must.
    if "abstraction" in logged and not repeats.get("env"):
        names += _if_renamed(logged, settings, "abstraction")
    if "policy" in logged and not repeats.get("policy") and "policy" not in logged["sha256"]:
        names += _if_renamed(logged, settings, "policy")
    logged["sha256"] = {
        role: digest
        for role, digest in logged.get("sha256", {}).items()
        if role in ("policy", "vec_normalize")
    }
    return setting_difference(logged, settings, names) or replay_difference(simulator, log)


def _if_renamed(logged: Mapping[str, Any], settings: Mapping[str, Any], role: str) -> list[str]:
    before, now = (source[role].rpartition(":")[2] for source in (logged, settings))
    return [role] if before != now else []
