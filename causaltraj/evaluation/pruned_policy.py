"""A policy that acts only in a ranking's top states."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Self

import numpy as np

from causaltraj.core.checks import check_seed, check_share
from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import existing_file, output_path, write_atomically
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import SystemOptions, given_options
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.logs.tables.convert import LogSource, read_log
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.envs.environments import env_maker
from causaltraj.rollout.system import inspect_env
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.catalogue import built_in, load_abstraction

FORMAT_VERSION = 2
SAVED = ("abstraction", "action_space", "default_action", "action_mask", "stochastic", "sha256")


class PrunedPolicy:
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
        default_action: In place of the recorded one: `random`, `repeat`, or a fixed action.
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
        seed: int = 0,
    ) -> None:
        check_share("states_fraction", states_fraction, zero=True, one=True)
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
        elif default_action is not None:
            rule = DefaultAction.parse(
                ActionSpace(**origin.action_space), default_action, False, []
            )
            origin = replace(origin, default_action=rule.rule)
        policy = load_policy(policy)
        if stands_alone and env is not None and abstraction is not None:
            # The caller has described a system in full, which may differ from the log's.
            if difference := _file_difference(policy, origin.sha256):
                warn(difference)
                origin = replace(origin, sha256={})
            if not origin.fitted_abstraction and not _is_auto(abstraction):
                origin = replace(origin, abstraction=load_abstraction(abstraction).name)
        kept = ranking.states[: round(states_fraction * len(ranking.states))]
        self._set_up(policy, kept, origin, abstraction, env, seed)

    def _set_up(
        self,
        policy: Any,
        kept: Sequence[str],
        origin: Provenance,
        abstraction: Any,
        env: Any,
        seed: int,
    ) -> None:
        check_seed(seed)
        self._origin, self._abstraction = origin, _abstraction_of(origin, abstraction)
        self._policy, self.states = load_policy(policy), frozenset(kept)
        if difference := _file_difference(self._policy, origin.sha256):
            raise InputError(difference)
        space = ActionSpace(**(origin.action_space or {}))
        self._default = DefaultAction(space, origin.default_action, origin.action_mask)
        self._env, self._rng = env, np.random.default_rng(seed)
        self._bind()

    def _bind(self) -> None:
        samples = self._origin.stochastic or getattr(self._policy, "stochastic", False)
        self._inner = actor_for(self._policy, self._default.space, bool(samples))
        self._key = self._abstraction.key_function()
        self._context = Context(lambda: self._rng, self._env)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_inner", "_key", "_context")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def reset(self) -> None:
        """Start an episode: forget the last action, and reset a stateful policy."""
        self._context.memory = {}
        self._inner.reset()

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        """`info` is needed for an action mask, or by an abstraction that reads it."""
        self._context.info = info or {}
        return self._act(observation, self._context)

    def _act(self, observation: Any, context: Context) -> Any:
        space = self._default.space
        kept = self._key(observation, context.env, context.info) in self.states
        if kept or not self._inner.pure:
            action = space.coerce(self._inner.act(observation, context))
        if not kept:
            draws = context.rng.random(DEFAULT_DRAW + len(space.low)).tolist()
            action = self._default.draw(draws, context.memory.get(__name__), context.info)
        context.memory[__name__] = action
        return action

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        return Actor(lambda seen, contexts: list(map(self._act, seen, contexts)), reset=self.reset)

    def save(self, out: AnyPath) -> None:
        """Write to `out`, a .json file, all that this holds but the policy itself."""
        origin = {name: getattr(self._origin, name) for name in (*SAVED, "fitted_abstraction")}
        saved = {"format_version": FORMAT_VERSION, **origin, "states": sorted(self.states)}
        write_atomically(output_path(out, [".json"]), json.dumps(saved, indent=1).encode())

    @classmethod
    def load(
        cls,
        path: AnyPath,
        policy: Any,
        *,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        seed: int = 0,
    ) -> Self:
        """Read what `save` wrote. Nothing that the file names is imported or run.

        Args:
            path: The .json file.
            policy: The policy that was ranked, as `load_policy` takes it.
            abstraction: The abstraction, if that was your own code.
            env: The environment, if the abstraction reads it.
            seed: The seed of random default actions and of the policy's sampling.
        """
        content = existing_file(path).read_bytes()
        try:
            saved = json.loads(content)
            is_newer = saved["format_version"] > FORMAT_VERSION
            if not is_newer:
                origin, states = _saved_origin(saved), list(saved["states"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a saved PrunedPolicy ({error!r}).") from error
        if is_newer:
            raise InputError(f"{path} was saved by a newer causaltraj. Upgrade causaltraj.")
        pruned = cls.__new__(cls)
        pruned._set_up(policy, states, origin, abstraction, env, seed)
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


def _is_auto(abstraction: Any) -> bool:
    return isinstance(abstraction, str) and abstraction == "auto"


def _abstraction_of(origin: Provenance, given: Any) -> StateAbstraction:
    name = origin.abstraction
    if (found := built_in(name, origin.fitted_abstraction)) is None:
        if given is None:
            raise InputError(
                f"The abstraction {name} is code, which neither a file nor log= can hold. "
                "Name it again with abstraction=."
            )
        return load_abstraction(given)
    if given not in (None, "auto", name) or not found.is_fitted:
        raise InputError(f"The states are keys of {name}, which needs the log's settings.")
    return found


def _file_difference(policy: Any, logged: Mapping[str, str]) -> str | None:
    if not isinstance(policy, Network):
        return None
    if "vec_normalize" in logged and not getattr(policy, "normalizes", False):
        return (
            "The log's policy used VecNormalize statistics. Pass the policy as "
            "load_policy(model, vec_normalize=FILE)."
        )
    for role, digest in (("policy", policy.sha256), ("vec_normalize", policy.normalizer_sha256)):
        if digest and logged.get(role, digest) != digest:
            return f"The {role} file is not the one that the ranking's log was made with."
    return None
