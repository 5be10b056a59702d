"""The base of policies that hand some of their steps to the default action."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.batches import as_array, first_leaf, infos_of, map_leaves, rows_of, stacked
from causaltraj.core.checks import check_seed
from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.core.tensors import Tensors
from causaltraj.logs.designs import FOLLOW, Coin, Override
from causaltraj.logs.settings import names_a_policy
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.masks import with_mask
from causaltraj.rollout.choosing import action_chooser
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.catalogue import built_in, load_abstraction
from causaltraj.states.features import POLICY_OUTPUT, PolicyOutput, features_named, load_features
from causaltraj.states.gate_models import ActionCode, FeatureReader, KeyReader


class MixedPolicy(ABC):
    _is_batched = False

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
        self._followed: bool | None = None
        # Nested policies share an episode's memory.
        self._memory_key: str = getattr(self._policy, "_memory_key", "") + __name__
        self._bind()

    @abstractmethod
    def _decide(self, state: Any, rng: np.random.Generator) -> Coin | Override: ...

    def _perceive(self, observation: Any) -> Any:
        """What the policy is shown."""
        return observation

    @property
    def followed(self) -> bool | None:
        """Did the policy choose the last action? None before an episode's first."""
        return self._followed

    @property
    def batched(self) -> bool:
        """Does a call take a row for each lane? By default, if the policy is a batched function."""
        return self._inner.takes_arrays or self._is_batched

    @batched.setter
    def batched(self, value: bool) -> None:
        if value and (self._default_remembers or not self._inner.can_play_lanes):
            raise InputError("A policy with one memory, which reset() clears, cannot play lanes.")
        self._is_batched = value

    @property
    def _default_remembers(self) -> bool:
        return self._other is not None and self._other.has_own_memory

    def _bind(self) -> None:
        samples = self._origin.stochastic or getattr(self._policy, "stochastic", False)
        self._inner = actor_for(self._policy, self._default.space, bool(samples))
        self._other = self._default.actor(bool(samples))
        self._key = self._abstraction.key_function()
        self._contexts: list[Context] = []
        self._tensors = Tensors()

    def __getstate__(self) -> dict[str, Any]:
        bound = ("_inner", "_other", "_key", "_contexts", "_tensors")
        return {name: value for name, value in vars(self).items() if name not in bound}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def reset(self) -> None:
        """Start an episode: forget the last action, and reset a stateful policy."""
        self._contexts = []
        self._followed = None
        for actor in filter(None, (self._inner, self._other)):
            actor.reset()

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        """`info` is needed for an action mask, or by an abstraction that reads it."""
        if self._tensors.note(observation):
            observation = map_leaves(as_array, observation)
        observations, infos = [observation], [info or {}]
        if self.batched:
            lanes = np.arange(len(first_leaf(observation)))
            observations = rows_of(observation, lanes)
            infos = infos_of(info or {}, lanes, len(lanes))
        if len(self._contexts) != len(observations):
            self._contexts = [Context(lambda: self._rng, self._env) for _ in observations]
        for context, own in zip(self._contexts, infos, strict=True):
            context.info = own
            context.tensors = self._tensors
        actions = self._act_all(observations, self._contexts)
        return self._tensors.restored(stacked(actions)) if self.batched else actions[0]

    def _act_all(self, observations: Sequence[Any], contexts: Sequence[Context]) -> list[Any]:
        if not self._inner.takes_arrays:
            return list(map(self._act, observations, contexts))
        is_shown = self._abstraction.needs_policy
        shown = list(map(self._perceive, observations)) if is_shown else observations
        return list(map(self._act, observations, contexts, self._inner.outputs(shown, contexts)))

    def _act(self, observation: Any, context: Context, own: Any = None) -> Any:
        """`own` is the policy's action, if it was asked already."""
        if self._default.masked:
            context.info = with_mask(context.info, context.env, observation)
        space = self._default.space
        info = context.info
        last = context.memory.get(self._memory_key)
        if self._abstraction.needs_policy:
            scores = None
            if own is None:
                own, scores = self._inner.act_with_scores(self._perceive(observation), context)
            info = {**info, POLICY_OUTPUT: PolicyOutput(space.coerce(own), scores, last)}
        decision = self._decide(self._key(observation, context.env, info), context.rng)
        self._followed = decision is FOLLOW
        if own is None and (self._followed or not self._inner.pure):
            own = self._inner.act(observation, context)
        defaults = context.nested(self._memory_key + " default")
        choose = action_chooser(self._default, self._other, defaults)
        own = space.coerce(own) if self._followed else own
        action = choose(decision, own, observation, context.info, None, last)[-1]
        context.memory[self._memory_key] = action
        return copy.copy(action)

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        takes_arrays = self._inner.takes_arrays and not self._default_remembers
        actor = Actor(self._act_all, takes_arrays=takes_arrays)
        remembers = self._inner.has_own_memory or self._default_remembers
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
