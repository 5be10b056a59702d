"""A policy that acts only in a ranking's top states."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from causaltraj.errors import InputError, check_seed, check_share
from causaltraj.logs.convert import LogSource, read_log
from causaltraj.logs.files import existing_file, output_path, write_atomically
from causaltraj.logs.schema import AnyPath
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.abstractions import BUILT_IN, key_function, load_abstraction
from causaltraj.rollout.actions import ActionSpace, DefaultAction
from causaltraj.rollout.actors import Actor, Context, Network, actor_for
from causaltraj.rollout.environments import env_maker
from causaltraj.rollout.policies import load_policy
from causaltraj.rollout.protocols import AbstractionLike
from causaltraj.rollout.streams import DEFAULT_DRAW
from causaltraj.rollout.system import study_env

FORMAT_VERSION = 1
SAVED = (
    *("abstraction", "bin_edges", "action_space", "default_action", "action_mask"),
    *("stochastic", "sha256"),
)


class PrunedPolicy:
    """Follows `policy` in the top `states_fraction` of ranked states, and the default elsewhere.

    The abstraction and the default action are those of the ranking's log. A ranking that was read
    from a file needs `log`. An abstraction that is your own code must be named again, and one
    that reads the environment needs `env`. Call `reset()` between episodes.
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
        seed: int = 0,
    ) -> None:
        check_share("states_fraction", states_fraction, zero=True, one=True)
        ranking = Ranking.load(ranking)
        settings = ranking._settings if log is None else read_log(log).settings
        if "action_space" not in settings:
            if env is None or abstraction is None:
                raise InputError(
                    "This ranking does not know its abstraction and actions. Pass log= (the log "
                    "folder that it came from), or env= and abstraction=."
                )
            settings = study_env(_instance(env), abstraction, "random", False)[2]
        kept = ranking.states[: round(states_fraction * len(ranking.states))]
        self._set_up(policy, kept, settings, abstraction, env, seed)

    def _set_up(
        self,
        policy: Any,
        kept: Sequence[str],
        settings: Mapping[str, Any],
        abstraction: Any,
        env: Any,
        seed: int,
    ) -> None:
        check_seed(seed)
        self._settings = {name: settings.get(name) for name in SAVED}
        name = settings["abstraction"]
        if BUILT_IN.fullmatch(name):
            if abstraction not in (None, name) or (
                "bins" in name and not settings.get("bin_edges")
            ):
                raise InputError(f"The states are keys of {name}, which needs the log's settings.")
        elif abstraction is None:
            raise InputError(f"The abstraction {name} is code. Name it again with abstraction=.")
        self._abstraction = name if BUILT_IN.fullmatch(name) else load_abstraction(abstraction)
        self._policy, self.states = load_policy(policy), frozenset(kept)
        _check_files(self._policy, settings.get("sha256") or {})
        space = ActionSpace(**settings["action_space"])
        self._default = DefaultAction(space, settings["default_action"], settings["action_mask"])
        self._env, self._rng = env, np.random.default_rng(seed)
        self._bind()

    def _bind(self) -> None:
        samples = self._settings["stochastic"] or getattr(self._policy, "stochastic", False)
        self._inner = actor_for(self._policy, self._default.space, bool(samples))
        self._key = key_function(self._abstraction, self._settings["bin_edges"])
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
        """Write the kept states, the abstraction and the default action, but not the policy."""
        saved = {"format_version": FORMAT_VERSION, **self._settings, "states": sorted(self.states)}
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
        """Read what `save` wrote. Nothing that the file names is imported or run."""
        content = existing_file(path).read_bytes()
        try:
            saved = json.loads(content)
            is_newer = saved["format_version"] > FORMAT_VERSION
            settings = {} if is_newer else {name: saved[name] for name in (*SAVED, "states")}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a saved PrunedPolicy ({error!r}).") from error
        if is_newer:
            raise InputError(f"{path} was saved by a newer causaltraj. Upgrade causaltraj.")
        pruned = cls.__new__(cls)
        pruned._set_up(policy, settings["states"], settings, abstraction, env, seed)
        return pruned

    def __repr__(self) -> str:
        return f"PrunedPolicy({len(self.states):,} states, elsewhere {self._default.rule!r})"


def _instance(env: Any) -> Any:
    return env if hasattr(env, "action_space") else env_maker(env, {}, (), None)()


def _check_files(policy: Any, logged: Mapping[str, str]) -> None:
    if not isinstance(policy, Network):
        return
    if "vec_normalize" in logged and not getattr(policy, "normalizes", False):
        raise InputError(
            "The log's policy used VecNormalize statistics. Pass the policy as "
            "load_policy(model, vec_normalize=FILE)."
        )
    for role, digest in (("policy", policy.sha256), ("vec_normalize", policy.normalizer_sha256)):
        if digest and logged.get(role, digest) != digest:
            raise InputError(
                f"The {role} file is not the one that the ranking's log was made with."
            )
