"""The choice of one step's actions, for the engine, the recorders and deployed policies alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import where_rows
from causaltraj.core.moments import Control, Controller, Decision, LazyList, Moment, lazy
from causaltraj.core.types import Array
from causaltraj.logs.streams import COIN, DEFAULT_DRAW, POLICY_DRAW
from causaltraj.policies.actors import Context
from causaltraj.policies.asking import Asker
from causaltraj.policies.masks import stacked_masks, with_mask
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.abstractions import StateReader

FIRST = np.zeros(1, int)
ABSENT = -1  # the place of a lane whose controller is of another kind


class Role(NamedTuple):
    """One kind of controller among the playing lanes."""

    control: Control
    players: Array = FIRST
    rows: Any = True  # that are its own

    @classmethod
    def of(cls, controller: Controller) -> "Role":
        """Where all lanes have this one."""
        return cls(controller.control([controller]))


class Controls:
    """Controllers of any kinds, which play side by side."""

    def __init__(self, controllers: Sequence[Controller]) -> None:
        by_kind: dict[Any, list[int]] = {}
        for number, controller in enumerate(controllers):
            by_kind.setdefault(controller.control, []).append(number)
        self._kinds = []
        for make, numbers in by_kind.items():
            places = np.full(len(controllers), ABSENT)
            places[numbers] = range(len(numbers))
            self._kinds.append((make([controllers[number] for number in numbers]), places))

    def roles(self, numbers: Array) -> list[Role]:
        """For lanes that have the controllers of these numbers."""
        numbers = numbers[:1] if (numbers == numbers[0]).all() else numbers
        cast = ((control, places[numbers]) for control, places in self._kinds)
        return [Role(control, own, own != ABSENT) for control, own in cast if own.max() != ABSENT]


class Choice(NamedTuple):
    followed: Any
    propensity: Any
    policy_action: Array  # as amended; arbitrary where a lazy choice did not ask for it
    action: Array


@dataclass(frozen=True, eq=False)
class Chooser:
    default: DefaultAction
    read_states: StateReader
    policy: Asker | None = None  # None where the policy's actions are handed in
    default_policy: Asker | None = None


class Turn(Moment):
    """A moment at which actions are to be chosen. Its maker sets or works out what is left open."""

    given_infos: Sequence[Mapping[str, Any]]
    given_masks: Any = None  # of a vector simulator, which spares reading them lane by lane

    def __init__(self, chooser: Chooser, seen: Any, roles: Sequence[Role] = ()) -> None:
        self.seen = seen
        self._chooser = chooser
        self._roles = roles

    def contexts(self, name: str) -> Sequence[Context]:
        """Each episode's, for the policy of that name."""
        raise NotImplementedError

    def draws_of(self, rows: Array) -> Array:
        return self.draws[rows]

    def drawn(self, place: int) -> Array:
        return self.draws[:, place]

    @lazy
    def coins(self) -> Array:
        return self.drawn(COIN)

    @lazy
    def infos(self) -> Sequence[Mapping[str, Any]]:
        if not self._chooser.default.masked:
            return self.given_infos
        return list(map(with_mask, self.given_infos, self.envs, self.seen))

    @lazy
    def masks(self) -> Any:
        if self.given_masks is not None:
            return np.asarray(self.given_masks, bool).reshape(len(self.seen), -1)
        return stacked_masks([info.get("action_mask") for info in self.infos])

    @lazy
    def states(self) -> Array:
        return self._chooser.read_states(self)

    @lazy
    def own(self) -> Array:
        actions, self.scores = self.ask(self._chooser.policy, self._shown(), "policy")
        return actions

    @lazy
    def scores(self) -> Any:
        self.own  # noqa: B018
        return vars(self).get("scores")

    def _shown(self) -> Any:
        shown = self.seen
        for control, players, _ in self._roles:
            if perceive := getattr(control, "perceive", None):
                shown = perceive(shown, self, players)
        return shown

    def ask(self, asker: Any, shown: Any, name: str, wanted: Any = True) -> tuple[Array, Any]:
        """A policy's actions and scores. Where the actions are not `wanted`, they are arbitrary."""
        contexts = LazyList(len(shown), lambda: self.contexts(name))
        draws = self.drawn(POLICY_DRAW) if asker.actor.sampled else None
        if _holds_for_all(wanted):
            return asker(shown, contexts, draws)
        actions = self._chooser.default.space.lowest(len(shown))
        if wanted is not False and len(rows := wanted.nonzero()[0]):
            own = LazyList(len(rows), lambda: [contexts[row] for row in rows])
            actions[rows], _ = asker(shown.take(rows), own, None if draws is None else draws[rows])
        return actions, None

    def choose(self, is_lazy: bool = False, is_free: Any = True) -> Choice:
        """If `is_lazy`, a pure policy is asked only where its action is taken.

        That is never so outside `is_free`, where the caller has other actions.
        """
        followed, propensity, amend, needs_policy = self._decision()
        policy = self._chooser.policy
        if is_lazy and policy and policy.actor.is_stateless and "own" not in vars(self):
            wanted = needs_policy & followed & is_free if policy.actor.pure else needs_policy
            own, _ = self.ask(policy, self._shown(), "policy", wanted)
        else:
            own = self.own
        own = own if amend is None else amend(own)
        propensity = 1.0 * followed if propensity is None else propensity
        return Choice(followed, propensity, own, self._with_defaults(own, followed))

    def _decision(self) -> Decision:
        """Each kind decides for all lanes, and then counts in its own."""
        first, *others = self._roles
        decision = first.control(self, first.players)
        for control, players, rows in others:
            decision = _merged(rows, control(self, players), decision)
        return decision

    def _with_defaults(self, own: Array, followed: Any) -> Array:
        if (other := self._chooser.default_policy) is not None:
            # A default policy with a memory must see every observation.
            wanted = not other.actor.pure or (followed is not True and ~followed)
            return where_rows(followed, own, self.ask(other, self.seen, "default", wanted)[0])
        if _holds_for_all(followed):
            return own
        rows = (~followed).nonzero()[0]
        default = self._chooser.default
        last = (self.last[rows], self.steps[rows] > 0) if default.rule == "repeat" else None
        masks = self.masks[rows] if default.masked and self.masks is not None else None
        actions = own.copy()
        actions[rows] = default.draw(self.draws_of(rows), last, masks)
        return actions


class TurnInContexts(Turn):
    """Outside the engine, an episode keeps its last action and its generator in its context."""

    def __init__(
        self,
        chooser: Chooser,
        seen: Any,
        roles: Sequence[Role],
        contexts: Sequence[Context],
        name: str,
    ) -> None:
        """Nested policies share a context, and each has another `name` in it."""
        super().__init__(chooser, seen, roles)
        self._contexts = contexts
        self._name = name
        self.given_infos = LazyList(len(seen), lambda: [context.info for context in contexts])
        self.envs = LazyList(len(seen), lambda: [context.env for context in contexts])

    def contexts(self, name: str) -> Sequence[Context]:
        if name == "policy":
            return self._contexts
        return [context.nested(f"{self._name} {name}") for context in self._contexts]

    def draws_of(self, rows: Array) -> Array:
        size = DEFAULT_DRAW + len(self._chooser.default.space.low)
        return np.array([self._contexts[row].rng.random(size) for row in rows])

    def drawn(self, place: int) -> Array:
        return np.array([context.rng.random() for context in self._contexts])

    @lazy
    def steps(self) -> Array:
        """Only the first is told from the others."""
        return np.array([self._name in context.memory for context in self._contexts], int)

    @lazy
    def last(self) -> Array:
        (blank,) = self._chooser.default.space.lowest(1)
        return np.array([context.memory.get(self._name, blank) for context in self._contexts])

    @lazy
    def memories(self) -> Any:
        return [context.memory.setdefault(f"{self._name} edits", {}) for context in self._contexts]

    def remember(self, actions: Array) -> None:
        for context, action in zip(self._contexts, actions, strict=True):
            context.memory[self._name] = action


def _holds_for_all(flags: Any) -> bool:
    return flags is True or (flags is not False and np.count_nonzero(flags) == flags.size)


def _merged(rows: Array, these: Decision, others: Decision) -> Decision:
    def amend(own: Array) -> Array:
        return where_rows(rows, *(one.amend(own) if one.amend else own for one in (these, others)))

    chances = (1.0 * d.followed if d.propensity is None else d.propensity for d in (these, others))
    return Decision(
        np.where(rows, these.followed, others.followed),
        np.where(rows, *chances),
        amend,
        np.where(rows, these.needs_policy, others.needs_policy),
    )
