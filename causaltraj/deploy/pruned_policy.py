"""A policy that acts only in a ranking's top states."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from causaltraj.core.checks import check_share
from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import existing_file, output_path, write_atomically
from causaltraj.core.inputs import files_behind, refuse_inputs
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import AnyPath
from causaltraj.deploy.mixed_policy import MixedPolicy, file_difference, recorded_abstraction
from causaltraj.logs.settings import SystemOptions, given_options, names_a_policy
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.controllers import EVERYWHERE, UNSEEN, KeptStates, StateBits
from causaltraj.rollout.system import inspect_env
from causaltraj.simulators.making import env_maker
from causaltraj.states.catalogue import is_auto, load_abstraction

FORMAT_VERSION = 2
SAVED = ("abstraction", "action_space", "default_action", "action_mask", "stochastic", "sha256")


class PrunedPolicy(MixedPolicy):
    """Follows a policy in the top-ranked states, and takes the default action elsewhere.

    The abstraction and the default action are those of the ranking's log. Call `reset()` between
    episodes.

    Args:
        policy: The policy that was ranked, as `load_policy` takes it.
        ranking: A `Ranking`, or its file.
        states_fraction: The share of the ranked states to keep.
        log: The ranking's log, for a ranking that does not record its settings.
        abstraction: The log's abstraction, if that was your own code or is not recorded.
        env: The environment, if the abstraction reads it or the actions are not recorded.
        default_action: In place of the recorded one: `random`, `repeat`, an action or a policy.
        features: Your own function of the observation, if the log's rules are over that.
        seed: The seed of random default actions and of the policy's sampling.
    """

    def __init__(
        self,
        policy: Any,
        ranking: Ranking | AnyPath,
        *,
        states_fraction: float,
        log: LogSource | None = None,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        default_action: Any = None,
        features: Any = None,
        seed: int = 0,
    ) -> None:
        check_share("states_fraction", states_fraction, zero=True, one=True)
        self._inputs = list(files_behind([policy, ranking, log, abstraction]))
        stands_alone = log is None and not isinstance(ranking, Ranking)
        ranking = Ranking.load(ranking)
        origin = ranking.provenance
        if log is not None and (logged := read_log(log).provenance).action_space is not None:
            ranking._refuse_clashing_keys(logged)
            if origin.log_id is not None and origin.default_action != logged.default_action:
                warn(
                    f"The ranking was made with the default action {origin.default_action!r}, but "
                    f"log= has {logged.default_action!r}, which is used."
                )
            origin = logged
        if origin.action_space is None:
            origin = _assumed_origin(env, abstraction, default_action)
            if not names_a_policy(origin.default_action):
                default_action = None  # It is settled, also where it was given by name.
        policy = load_policy(policy)
        if stands_alone and env is not None and abstraction is not None:
            # The caller has described a system in full, which may differ from the log's.
            if difference := file_difference(policy, origin.sha256):
                warn(difference)
                origin = replace(origin, sha256={})
            if not origin.fitted_abstraction and not is_auto(abstraction):
                origin = replace(origin, abstraction=load_abstraction(abstraction).name)
        kept = ranking.states[: round(states_fraction * len(ranking.states))]
        self.states = frozenset(kept)
        states = recorded_abstraction(origin, abstraction, features)
        self._set_up(policy, origin, states, env, seed, default_action)

    def _controller(self) -> KeptStates:
        return KeptStates(StateBits.of(self.states), EVERYWHERE - (1 << UNSEEN))

    def save(self, out: AnyPath) -> None:
        """Write to `out`, a .json file, all that this holds but the policy itself."""
        origin = {name: getattr(self._origin, name) for name in (*SAVED, "fitted_abstraction")}
        saved = {"format_version": FORMAT_VERSION, **origin, "states": sorted(self.states)}
        refuse_inputs(Path(out), getattr(self, "_inputs", ()))
        write_atomically(output_path(out, [".json"]), json.dumps(saved, indent=1).encode())

    @classmethod
    def load(
        cls,
        path: AnyPath,
        policy: Any,
        *,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        default_action: Any = None,
        features: Any = None,
        seed: int = 0,
    ) -> Self:
        """Read what `save` wrote. Nothing that the file names is imported or run.

        Args:
            path: The .json file.
            policy: The policy that was ranked, as `load_policy` takes it.
            abstraction: The abstraction, if that was your own code.
            env: The environment, if the abstraction reads it.
            default_action: The default action, if that was a policy.
            features: Your own function of the observation, if the rules are over that.
            seed: The seed of random default actions and of the policy's sampling.
        """
        content = existing_file(path).read_bytes()
        try:
            saved = json.loads(content)
            is_newer = saved["format_version"] > FORMAT_VERSION
            if not is_newer:
                origin = _saved_origin(saved)
                states = list(saved["states"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a saved PrunedPolicy ({error!r}).") from error
        if is_newer:
            raise InputError(f"{path} was saved by a newer causaltraj. Upgrade causaltraj.")
        pruned = cls.__new__(cls)
        pruned.states = frozenset(states)
        pruned._set_up(
            policy,
            origin,
            recorded_abstraction(origin, abstraction, features),
            env,
            seed,
            default_action,
        )
        return pruned

    def __repr__(self) -> str:
        return f"PrunedPolicy({len(self.states):,} states, elsewhere {self._default.rule!r})"


def _saved_origin(saved: Mapping[str, Any]) -> Provenance:
    if saved["format_version"] == 1:
        fitted = {"bin_edges": saved["bin_edges"]} if saved["bin_edges"] else {}
    else:
        fitted = saved["fitted_abstraction"]
    return Provenance.from_origin({n: saved[n] for n in SAVED} | {"fitted_abstraction": fitted})


def _assumed_origin(env: Any, abstraction: Any, default_action: Any) -> Provenance:
    """For a ranking that was made by hand, or from a user's table."""
    if env is None or abstraction is None:
        raise InputError(
            "This ranking does not know its abstraction and actions. Pass log= (the log "
            "folder that it came from), or env= and abstraction=."
        )
    if default_action is None:
        warn(
            "The ranking does not record its default action, so random actions are taken. "
            "Pass log= or default_action= to settle it."
        )
    options = SystemOptions(**given_options(locals()))
    with ExitStack() as stack:
        if not hasattr(env, "action_space") or isinstance(env, type):
            env = stack.enter_context(closing(env_maker(env, {}, (), None)()))
        return Provenance.from_origin(vars(inspect_env(env, "", options)[1]))
