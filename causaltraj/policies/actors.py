"""The one interface through which the engine asks every kind of policy."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import as_array, map_leaves, rows_of, stacked
from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError
from causaltraj.core.tensors import Tensors
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.masks import with_mask

BATCH_SIZE = 32


class Lane(NamedTuple):
    lanes: Any  # of a vector simulator
    number: int


class Context:
    """One episode's generator, memory, environment and latest info."""

    lane: Lane | None = None

    def __init__(self, make_rng: Callable[[], np.random.Generator], env: Any = None) -> None:
        self._make_rng = make_rng
        self.memory: dict[str, Any] = {}
        self.env = env
        self.info: dict[str, Any] = {}
        core = getattr(env, "unwrapped", None)
        self.tensors: Tensors | None = getattr(core, "__dict__", {}).get("simulator_tensors")

    @cached_property
    def rng(self) -> np.random.Generator:
        return self._make_rng()

    def call(self, function: Callable[[Any], Any], observation: Any) -> Any:
        """A user's function, on the observation in the form that the simulator gives."""
        return self.tensors.call(function, observation) if self.tensors else function(observation)

    def nested(self, name: str) -> "Context":
        """For a second policy in the same episode, which needs a memory of its own."""
        inner = Context(lambda: self.rng, self.env)
        inner.memory = self.memory.setdefault(name, {})
        inner.info = self.info
        inner.tensors = self.tensors
        return inner


def _no_reset() -> None:
    """Of a policy that keeps no memory but in its episodes' contexts."""


@dataclass(frozen=True)
class Actor:
    """`outputs` gives an action per observation, or if `sampled` cumulative probabilities."""

    outputs: Callable[[Sequence[Any], Sequence[Context]], Sequence[Any]]
    pure: bool = False
    batched: bool = False
    sampled: bool = False
    first_action: int = 0
    function: Callable[[Any], Any] | None = None  # the same as `outputs`, without the wrapping
    reset: Callable[[], Any] = _no_reset
    identify: Callable[[Any], Hashable] = fingerprint
    # The outputs together with [batch, actions] logits or Q-values, if the policy shows those.
    scored: Callable[[Sequence[Any], Sequence[Context]], tuple[Sequence[Any], Array]] | None = None
    takes_arrays: bool = False  # with a row for each lane

    @property
    def has_own_memory(self) -> bool:
        """Outside its episodes' contexts, so that `reset` must clear it."""
        return self.reset is not _no_reset

    @property
    def can_play_lanes(self) -> bool:
        """Lanes are reset together, so a memory with a row for each can be cleared too."""
        return self.takes_arrays or not self.has_own_memory

    @property
    def is_stateless(self) -> bool:
        """A plain function is taken to remember nothing, since nothing could reset it."""
        return self.pure or (self.function is not None and not hasattr(self.function, "reset"))

    def scored_outputs(
        self, observations: Sequence[Any], contexts: Sequence[Context]
    ) -> list[tuple[Any, Array | None]]:
        if self.scored is None:
            return [(output, None) for output in self.outputs(observations, contexts)]
        return list(zip(*self.scored(observations, contexts), strict=True))

    def pick(self, cumulative: Sequence[float], draw: float) -> int:
        return self.first_action + bisect(cumulative, draw)

    def act(self, observation: Any, context: Context) -> Any:
        output = self.outputs([observation], [context])[0]
        return self.pick(output, context.rng.random()) if self.sampled else output

    def act_with_scores(self, observation: Any, context: Context) -> tuple[Any, Array | None]:
        output, scores = self.scored_outputs([observation], [context])[0]
        return self.pick(output, context.rng.random()) if self.sampled else output, scores


class Network(ABC):
    """A loaded policy, which can be told to sample or not and learns the action space late."""

    is_users_code = False  # so an error in it is theirs to look for

    def __init__(self, name: str, sha256: str | None, stochastic: bool, seed: int) -> None:
        self.name = name
        self.sha256 = sha256
        self.stochastic = stochastic
        self.normalizer_sha256: str | None = None
        self._rng = np.random.default_rng(seed)
        self._memory: dict[str, Any] = {}

    @abstractmethod
    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor: ...

    def doubts(self, space: ActionSpace) -> list[str]:
        """Why this may not act as the agent that was trained."""
        return []

    def reset(self) -> None:
        """Forget the episode so far. Only recurrent policies remember anything."""
        self._memory = {}

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        context = Context(lambda: self._rng)
        context.memory = self._memory
        context.info = info or {}
        return self._actor(None, self.stochastic).act(observation, context)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, stochastic={self.stochastic})"


def padded(observations: Sequence[Any]) -> list[Any]:
    """torch's last bits depend on the batch size, and a log must not depend on its batching."""
    return [*observations, *[observations[0]] * (BATCH_SIZE - len(observations))]


def cumulative_probabilities(probabilities: Array) -> list[list[float]]:
    """[batch, actions] to the cuts that `Actor.pick` takes."""
    totals = np.cumsum(probabilities, axis=1, dtype=float)
    if not (np.isfinite(totals).all() and (probabilities >= 0).all() and totals[:, -1].all()):
        raise InputError("The policy gave action probabilities that are NaN, negative or all zero.")
    return list((totals[:, :-1] / totals[:, -1:]).tolist())


def actor_for(policy: Any, space: ActionSpace | None, stochastic: bool) -> Actor:
    if hasattr(policy, "_actor"):
        return policy._actor(space, stochastic)
    pure = getattr(policy, "pure", False) is True
    if hasattr(policy, "act_batch"):
        return Actor(lambda *batch: _ask_batch(policy, *batch), pure, batched=True)
    if getattr(policy, "takes_mask", False) is True:
        return Actor(lambda *batch: _ask_with_masks(policy, *batch))
    reset = getattr(policy, "reset", _no_reset)
    if getattr(policy, "batched", False) is True:
        ask = partial(_ask_arrays, policy)
        return Actor(ask, pure, batched=reset is _no_reset, reset=reset, takes_arrays=True)
    return Actor(partial(_ask_each, policy), pure, function=None if pure else policy, reset=reset)


def _ask_each(policy: Any, observations: Sequence[Any], contexts: Sequence[Context]) -> list[Any]:
    return [c.call(policy, seen) for c, seen in zip(contexts, observations, strict=True)]


def _ask_arrays(policy: Any, observations: Sequence[Any], contexts: Sequence[Context]) -> list[Any]:
    """A vector simulator's lanes keep their rows, also the idle ones."""
    seated = [context.lane for context in contexts if context.lane]
    if seated:
        rows = np.array([lane.number for lane in seated])
        count = seated[0].lanes.count
        batch = seated[0].lanes.whole_batch(rows, observations)
    else:
        count = len(observations)
        rows = np.arange(count)
        batch = stacked(observations)

    def checked(part: Any) -> Array:
        if (actions := as_array(part)).shape[:1] != (count,):
            raise InputError(
                f"A batched policy must return a row for each of its {count:,} observations, but "
                f"returned the shape {actions.shape}."
            )
        return actions

    return rows_of(map_leaves(checked, contexts[0].call(policy, batch)), rows)


def _ask_batch(policy: Any, observations: Sequence[Any], contexts: Sequence[Context]) -> list[Any]:
    rngs = [c.rng for c in contexts]
    memories = [c.memory for c in contexts]
    actions = list(policy.act_batch(observations, rngs=rngs, memories=memories))
    if len(actions) != len(observations):
        raise InputError(
            f"act_batch returned {len(actions)} actions for {len(observations)} observations."
        )
    return actions


def _ask_with_masks(
    policy: Any, observations: Sequence[Any], contexts: Sequence[Context]
) -> list[Any]:
    masks = [
        with_mask(c.info, c.env, seen).get("action_mask")
        for c, seen in zip(contexts, observations, strict=True)
    ]
    if any(mask is None for mask in masks):
        raise InputError("The policy takes an action mask, but the environment gives none.")
    return list(map(policy, observations, masks))
