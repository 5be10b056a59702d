"""The base of policies that hand some of their steps to the default action."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.batches import Tensors, as_array, as_arrays, first_leaf, infos_of, map_leaves
from causaltraj.core.checks import check_seed
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Controller, LazyList, Observations
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import Array
from causaltraj.logs.settings import names_a_policy
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network
from causaltraj.policies.asking import Asker
from causaltraj.policies.load import load_policy
from causaltraj.rollout.choosing import Chooser, Role, Turn, TurnInContexts
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.catalogue import built_in, load_abstraction
from causaltraj.states.features import features_named, load_features
from causaltraj.states.gate_models import ActionCode, FeatureReader, KeyReader


class MixedPolicy(ABC):
    _is_batched = False
    takes_info = True

    def _set_up(
        self,
        policy: Any,
        origin: Provenance,
        abstraction: StateAbstraction,
        env: Any,
        seed: int,
        default_action: Any = None,
    ) -> None:
        check_seed(seed)
        self._abstraction = abstraction
        self._policy = load_policy(policy)
        if difference := file_difference(self._policy, origin.sha256):
            raise InputError(difference)
        space = ActionSpace(**(origin.action_space or {}))
        if default_action is None and names_a_policy(origin.default_action):
            raise InputError(
                f"The default action is {origin.default_action}, which is code. Name it again with "
                "default_action=."
            )
        rule = origin.default_action if default_action is None else default_action
        self._default = DefaultAction.parse(space, rule, origin.action_mask, [])
        self._origin = replace(origin, default_action=self._default.rule)
        self._env = env
        self._rng = np.random.default_rng(seed)
        self._followed: Any = None
        # Nested policies share an episode's memory.
        self._memory_key: str = getattr(self._policy, "_memory_key", "") + __name__
        self._bind()

    @abstractmethod
    def _controller(self) -> Controller: ...

    def _check(self, turn: Turn) -> None:  # noqa: B027
        """Of the step that was just chosen."""

    @property
    def followed(self) -> Any:
        """Did the policy choose the last action? None before an episode's first.

        After a batched call, it has a flag for each lane.
        """
        if self._followed is None or self.batched:
            return self._followed
        return bool(self._followed[0])

    @property
    def batched(self) -> bool:
        """Does a call take a row for each lane? By default, if the policy is a batched function."""
        return self._actors[0].takes_arrays or self._is_batched

    @batched.setter
    def batched(self, value: bool) -> None:
        if value and any(a.has_own_memory and not a.takes_arrays for a in self._actors):
            raise InputError("A policy with one memory, which reset() clears, cannot play lanes.")
        self._is_batched = value

    @property
    def has_memory(self) -> bool:
        remembers = getattr(self._policy, "has_memory", self._actors[0].has_own_memory)
        return remembers or self._default.rule == "repeat"

    def _bind(self) -> None:
        samples = bool(self._origin.stochastic or getattr(self._policy, "stochastic", False))
        wants_scores = self._abstraction.needs_policy
        policy = Asker(self._policy, self._default.space, samples, wants_scores=wants_scores)
        other = self._default.asker(samples)
        self._chooser = Chooser(self._default, self._abstraction.reader(), policy, other)
        self._roles = [Role.of(self._controller())]
        self._actors = [asker.actor for asker in (policy, other) if asker]
        self._contexts: list[Context] = []
        self._tensors = Tensors()

    def __getstate__(self) -> dict[str, Any]:
        bound = ("_chooser", "_roles", "_actors", "_contexts", "_tensors")
        return {name: value for name, value in vars(self).items() if name not in bound}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def reset(self) -> None:
        """Start an episode: forget the last action, and reset a stateful policy."""
        self._contexts = []
        self._followed = None
        for actor in self._actors:
            actor.reset()

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        """`info` is needed for an action mask, or by an abstraction that reads it."""
        if self._tensors.note(observation):
            observation = map_leaves(as_array, observation)
        if self.batched:
            whole = as_arrays(observation)
            seen = Observations(np.arange(len(first_leaf(whole))), None, whole, self._tensors)
        else:
            seen = Observations(np.arange(1), [observation], None, self._tensors)
        actions = self._act(seen, LazyList(len(seen), lambda: self._own_contexts(seen, info or {})))
        if self.batched:
            return self._tensors.restored(actions.copy())
        return self._default.space.rows(actions)[0]

    def _own_contexts(self, seen: Observations, info: dict[str, Any]) -> list[Context]:
        if len(self._contexts) != len(seen):
            self._contexts = [Context(lambda: self._rng, self._env) for _ in seen.lanes]
        infos = infos_of(info, seen.lanes, len(seen)) if self.batched else [info]
        for context, own in zip(self._contexts, infos, strict=True):
            context.info = own
        return self._contexts

    def _act(self, seen: Observations, contexts: Sequence[Context]) -> Array:
        turn = TurnInContexts(self._chooser, seen, self._roles, contexts, self._memory_key)
        choice = turn.choose(is_lazy=True)
        is_kept = choice.policy_action == vars(turn).get("own", choice.policy_action)
        self._followed = choice.followed & is_kept.reshape(len(seen), -1).all(axis=1)
        self._check(turn)
        if self._default.rule == "repeat":
            turn.remember(choice.action)
        return choice.action

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        actors = self._actors
        actor = Actor(
            self._act,
            takes_arrays=actors[0].takes_arrays and all(one.can_play_lanes for one in actors),
            may_remember=any(one.may_remember for one in actors),
        )
        remembers = any(one.has_own_memory for one in actors)
        return replace(actor, reset=self.reset) if remembers else actor


def recorded_abstraction(origin: Provenance, given: Any, features: Any) -> StateAbstraction:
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
    return found.with_features(load_features(features))


def recorded_reader(
    origin: Provenance, source: str | None, features: Any, abstraction: Any
) -> FeatureReader | KeyReader:
    """What a gate or patch reads: the features named `source`, or else the state's key."""
    if source is None:
        return KeyReader("", recorded_abstraction(origin, abstraction, features))
    own = features_named(source, load_features(features))
    code = ActionCode(origin.action_space or {})
    return FeatureReader("", own, code, origin.default_action == "repeat")


def file_difference(policy: Any, logged: Mapping[str, str]) -> str | None:
    if not isinstance(policy, Network):
        return None
    if "vec_normalize" in logged and not getattr(policy, "normalizes", False):
        return (
            "The studied policy used VecNormalize statistics. Pass the policy as "
            "load_policy(model, vec_normalize=FILE)."
        )
    for role, digest in (("policy", policy.sha256), ("vec_normalize", policy.normalizer_sha256)):
        if digest and logged.get(role, digest) != digest:
            return f"The {role} file is not the one that was studied."
    return None
