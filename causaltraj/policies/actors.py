"""The one interface through which the engine asks every kind of policy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from causaltraj.core.batches import as_array, first_leaf, map_leaves, rows_of
from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError, warn
from causaltraj.core.moments import LazyList, Observations
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.masks import stacked_masks, with_mask
from causaltraj.policies.memory import may_remember, own_reset

BATCH_SIZE = 32
# By a file's hash, the spaces that verbs have played it in. No file holds its actions' bounds.
_played_in: dict[str, list[ActionSpace]] = {}


class Context:
    """One episode's generator, memory, environment and latest info."""

    def __init__(self, make_rng: Callable[[], np.random.Generator], env: Any = None) -> None:
        self._make_rng = make_rng
        self.memory: dict[Any, Any] = {}
        self.env = env
        self.info: Mapping[str, Any] = {}

    @cached_property
    def rng(self) -> np.random.Generator:
        return self._make_rng()

    def nested(self, name: str) -> "Context":
        """For a second policy in the same episode, which needs a memory of its own."""
        inner = Context(lambda: self.rng, self.env)
        inner.memory = self.memory.setdefault(name, {})
        inner.info = self.info
        return inner


def _no_reset() -> None:
    """Of a policy that keeps no memory but in its episodes' contexts."""


@dataclass(frozen=True)
class Actor:
    """`outputs` gives an action per observation, or if `sampled` cumulative probabilities."""

    outputs: Callable[[Any, Sequence[Context]], Any]
    pure: bool = False
    batched: bool = False
    sampled: bool = False
    first_action: int = 0
    is_function: bool = False  # a plain one, which has no means to tell episodes apart
    may_remember: bool = False  # though nothing can reset it
    reset: Callable[[], Any] = _no_reset
    identify: Callable[[Any], Hashable] = fingerprint
    # The outputs, with [batch, actions] logits or Q-values. Those are None if it shows none.
    scored: Callable[[Any, Sequence[Context]], tuple[Any, Any]] | None = None
    takes_arrays: bool = False  # with a row for each lane

    @property
    def has_own_memory(self) -> bool:
        """Outside its episodes' contexts, so that `reset` must clear it."""
        return self.reset is not _no_reset

    @property
    def can_play_lanes(self) -> bool:
        """Lanes are reset together, so a memory with a row for each can be cleared too."""
        return self.takes_arrays or self.can_take_turns

    @property
    def can_take_turns(self) -> bool:
        """May episodes begin and end while it plays others?"""
        return not (self.has_own_memory or self.may_remember)

    @property
    def is_stateless(self) -> bool:
        """A plain function is taken to remember nothing, since nothing could reset it."""
        return self.pure or (self.is_function and not self.has_own_memory)

    def pick(self, cumulative: Array, draws: Array) -> Array:
        return self.first_action + (cumulative <= draws[:, None]).sum(axis=1)


class Network(ABC):
    """A loaded policy, which can be told to sample or not and learns the action space late."""

    is_users_code = False  # so an error in it is theirs to look for
    has_memory = False
    pure = False  # as far as a caller by hand may rely on it
    takes_info = True
    takes_features = False  # their values, in place of the observation

    def __init__(self, name: str, sha256: str | None, stochastic: bool, seed: int) -> None:
        self.name = name
        self.read_from = [name] * bool(sha256)  # its file as a spec, and then that of statistics
        self.sha256 = sha256
        self.stochastic = stochastic
        self.normalizer_sha256: str | None = None
        self._rng = np.random.default_rng(seed)
        self._memory: dict[str, Any] = {}
        self._given_space: ActionSpace | None = None
        self._spaces: list[ActionSpace] = []  # that verbs have played it in
        self._has_warned = False

    @abstractmethod
    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor: ...

    def doubts(self, space: ActionSpace | None) -> list[str]:
        """Why this may not act as the agent that was trained."""
        return []

    def reset(self) -> None:
        """Forget the episode so far. Only recurrent policies remember anything."""
        self._memory = {}

    def as_played(self, actions: Mapping[str, Any], stochastic: bool = False) -> Self:
        """A copy for calling by hand, in the action space that has these settings."""
        own = copy.copy(self)
        own._given_space = ActionSpace(**actions)
        own.stochastic |= stochastic
        own.pure = self._actor(own._given_space, own.stochastic).pure and not own.stochastic
        own.reset()
        return own

    def played_in(self, space: ActionSpace) -> None:
        for spaces in (self._spaces, _played_in.setdefault(self.sha256, []) if self.sha256 else []):
            spaces += [space] * (space not in spaces)

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        spaces = self._spaces or _played_in.get(self.sha256 or "", [])
        space = self._given_space or (spaces[0] if len(spaces) == 1 else None)
        if space is None and not self._has_warned:
            self._has_warned = True
            for doubt in self.doubts(None):
                warn(doubt)
        context = Context(lambda: self._rng)
        context.memory = self._memory
        context.info = info or {}
        actor = self._actor(space, self.stochastic)
        outputs = actor.outputs(Observations.of([observation]), [context])
        if actor.sampled:
            outputs = actor.pick(outputs, self._rng.random(1))
        if space is not None:
            return space.coerce(outputs[0])
        return outputs.tolist()[0] if np.ndim(outputs) == 1 else outputs[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, stochastic={self.stochastic})"


def padded(observations: Sequence[Any]) -> Sequence[Any]:
    """torch's last bits depend on the batch size, and a log must not depend on its batching."""
    if len(observations) >= BATCH_SIZE:
        return observations
    return [*observations, *[observations[0]] * (BATCH_SIZE - len(observations))]


def cumulative_probabilities(probabilities: Array) -> Array:
    """[batch, actions] to the cuts that `Actor.pick` takes."""
    totals = np.cumsum(probabilities, axis=1, dtype=float)
    if not (np.isfinite(totals).all() and (probabilities >= 0).all() and totals[:, -1].all()):
        raise InputError("The policy gave action probabilities that are NaN, negative or all zero.")
    return totals[:, :-1] / totals[:, -1:]


def actor_for(policy: Any, space: ActionSpace | None, stochastic: bool) -> Actor:
    if getattr(policy, "takes_features", None):
        raise InputError(
            "This exported program takes the values of its features, and not the observation. Name "
            "their function again with --features, or write --features observation if the "
            "environment gives those values."
        )
    return bare_actor(policy, space, stochastic)


def bare_actor(policy: Any, space: ActionSpace | None, stochastic: bool) -> Actor:
    if hasattr(policy, "_actor"):
        actor = policy._actor(space, stochastic)
        if isinstance(policy, Network) and space is not None:
            policy.played_in(space)
        return actor
    pure = _says(policy, "pure")
    if hasattr(policy, "act_batch"):
        return Actor(partial(_ask_batch, policy), pure, batched=True)
    reset = own_reset(policy) or _no_reset
    if _says(policy, "batched"):
        ask = partial(_ask_arrays, policy)
        return Actor(ask, pure, batched=reset is _no_reset, reset=reset, takes_arrays=True)
    remembers = not pure and may_remember(policy)
    if _says(policy, "takes_info"):
        return Actor(partial(_ask_with_infos, policy), pure, may_remember=remembers, reset=reset)
    if _says(policy, "takes_mask"):
        return Actor(partial(_ask_with_masks, policy), may_remember=remembers, reset=reset)
    ask = partial(_ask_each, policy)
    return Actor(ask, pure, is_function=True, may_remember=remembers, reset=reset)


def _says(policy: Any, flag: str) -> bool:
    """An object that was handed over whole speaks for its `select_action`."""
    is_whole = getattr(policy, "__name__", "") == "select_action" and not hasattr(policy, flag)
    return getattr(getattr(policy, "__self__", None) if is_whole else policy, flag, False) is True


def infos_with_masks(seen: Observations, contexts: Sequence[Context]) -> list[Any]:
    return [with_mask(c.info, c.env, row) for c, row in zip(contexts, seen, strict=True)]


def masks_in(seen: Observations, contexts: Sequence[Context]) -> Array | None:
    return stacked_masks([info.get("action_mask") for info in infos_with_masks(seen, contexts)])


def _ask_each(policy: Any, seen: Observations, contexts: Sequence[Context]) -> list[Any]:
    return seen.each(partial(seen.tensors.call, policy) if seen.tensors else policy)


def _ask_arrays(policy: Any, seen: Observations, contexts: Sequence[Context]) -> Any:
    """A vector simulator's lanes keep their rows, also the idle ones."""
    batch = map_leaves(np.copy, seen.arrays if seen.whole is None else seen.whole)
    count = len(first_leaf(batch))
    if _says(policy, "takes_info") and (masks := masks_in(seen, contexts)) is not None:
        every = np.ones((count, masks.shape[1]), bool)
        every[slice(None) if count == len(seen) else seen.lanes] = masks
        policy = partial(policy, info={"action_mask": every})

    def checked(part: Any) -> Array:
        if (actions := as_array(part)).shape[:1] != (count,):
            raise InputError(
                f"A batched policy must return a row for each of its {count:,} observations, but "
                f"returned the shape {actions.shape}."
            )
        return actions if count == len(seen) else actions[seen.lanes]

    found = map_leaves(checked, seen.tensors.call(policy, batch) if seen.tensors else policy(batch))
    return found if isinstance(found, np.ndarray) else rows_of(found, np.arange(len(seen)))


def _ask_batch(policy: Any, seen: Observations, contexts: Sequence[Context]) -> Any:
    """A vector simulator's array is handed over as it is, and the lists are made only if read."""
    rngs: Any = LazyList(len(seen), lambda: [c.rng for c in contexts])
    memories: Any = LazyList(len(seen), lambda: [c.memory for c in contexts])
    if isinstance(seen.whole, np.ndarray):
        actions = policy.act_batch(np.array(seen), rngs=rngs, memories=memories)
    else:
        actions = policy.act_batch(list(seen), rngs=list(rngs), memories=list(memories))
    actions = as_array(actions) if hasattr(actions, "shape") else list(actions)
    if len(actions) != len(seen):
        raise InputError(f"act_batch returned {len(actions)} actions for {len(seen)} observations.")
    return actions


def _ask_with_infos(policy: Any, seen: Observations, contexts: Sequence[Context]) -> list[Any]:
    def ask(observation: Any, info: Any) -> Any:
        return policy(
            seen.tensors.restored(observation) if seen.tensors else observation, info=info
        )

    return seen.each(ask, infos_with_masks(seen, contexts))


def _ask_with_masks(policy: Any, seen: Observations, contexts: Sequence[Context]) -> list[Any]:
    masks = [info.get("action_mask") for info in infos_with_masks(seen, contexts)]
    if any(mask is None for mask in masks):
        raise InputError("The policy takes an action mask, but the environment gives none.")
    return seen.each(policy, masks)
