"""The randomized designs: how their coins fall, and what each contrast means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from causaltraj.core.checks import check_choice, check_share
from causaltraj.core.errors import InputError
from causaltraj.core.types import Array

ESTIMAND_MEANINGS = {
    "rest_of_episode": (
        "the return gained by following the policy in a state for the rest of the episode, "
        "against the default action there, while other states are mutated at the logged rate"
    ),
    "one_step_mutated": (
        "the return gained by following the policy once in a state, against one default action, "
        "while later steps are mutated at the logged rate"
    ),
    "one_step_logged": (
        "the return gained by following the policy once in a state, against one uniformly random "
        "action, while later steps follow the policy that made the log"
    ),
    "one_step_on_policy": (
        "the return gained by following the policy once in a state, against one default action, "
        "when the policy acts ever after"
    ),
}


class Coin(NamedTuple):
    followed: bool
    propensity: float  # of following the policy, given the episode so far


FOLLOW = Coin(True, 1.0)
MUTATE = Coin(False, 0.0)


class Override(NamedTuple):
    """A patch's action, which stands in for the policy's if the coin falls that way."""

    coin: Coin
    action: Any


class Amend(NamedTuple):
    """The policy is asked, and `change` takes its action, the observation and the info."""

    change: Callable[[Any, Any, Any], Any]
    followed: bool = True


# Takes the step's number, the state, the observation and a uniform draw. It gives a `Coin`, an
# `Override` or an `Amend`.
Toss = Callable[[int, Any, Any, float], Any]


class Controller(Protocol):
    """Decides at each step whether the policy acts.

    One that edits the policy's input also has `perceive`, a function of the observation.
    """

    def start_episode(self) -> Toss: ...


def always_follow(step: int, state: str, observation: Any, draw: float) -> Coin:
    return FOLLOW


@dataclass(frozen=True)
class Design(ABC):
    """A controller whose episodes make a log. A user's table need not have one mutation rate."""

    mutation_rate: float | None = None

    name: ClassVar[str]
    estimand: ClassVar[str]
    has_forks: ClassVar[bool] = False
    # The log's columns that say how each coin fell, and with what probability.
    coin_columns: ClassVar[tuple[str, str]] = ("followed_policy", "propensity")

    @abstractmethod
    def start_episode(self) -> Toss: ...

    def is_tossed(self, episode: Array, state: Array) -> Array:
        """Per row of a user's table, whether this design throws a coin there."""
        return np.ones(len(state), bool)

    @property
    def rate(self) -> float:
        if self.mutation_rate is None:
            raise InputError("The log has no single mutation rate.")
        return self.mutation_rate


class StepDesign(Design):
    """A coin at every step."""

    name = "step"
    estimand = "one_step_mutated"

    def start_episode(self) -> Toss:
        rate = self.rate
        heads = Coin(True, 1 - rate)
        tails = Coin(False, 1 - rate)
        return lambda step, state, observation, draw: heads if draw >= rate else tails


class StateDesign(Design):
    """A coin at an episode's first visit to a state, which holds for its later visits."""

    name = "state"
    estimand = "rest_of_episode"

    def start_episode(self) -> Toss:
        rate = self.rate
        heads = Coin(True, 1 - rate)
        tails = Coin(False, 1 - rate)
        settled: dict[str, Coin] = {}

        def toss(step: int, state: str, observation: Any, draw: float) -> Coin:
            if (coin := settled.get(state)) is not None:
                return coin
            coin, settled[state] = (heads, FOLLOW) if draw >= rate else (tails, MUTATE)
            return coin

        return toss

    def is_tossed(self, episode: Array, state: Array) -> Array:
        return first_visits(episode, state) == np.arange(len(state))


class BranchDesign(Design):
    """On-policy episodes, of whose steps the share `mutation_rate` is forked."""

    name = "branch"
    estimand = "one_step_on_policy"
    has_forks = True
    coin_columns = ("forked", "fork_probability")

    def start_episode(self) -> Toss:
        return always_follow


class SampledDesign(Design):
    """The logger's own draws are the experiment, and each row has its action's probability."""

    name = "sampled"
    estimand = "one_step_logged"

    def start_episode(self) -> Toss:
        return always_follow


SAMPLED = SampledDesign.name
DESIGNS: dict[str, type[Design]] = {
    kind.name: kind for kind in (StateDesign, StepDesign, BranchDesign, SampledDesign)
}
FORKING = tuple(name for name, kind in DESIGNS.items() if kind.has_forks)
MUTATING = tuple(name for name in DESIGNS if name not in (*FORKING, SAMPLED))


def design_named(name: str, mutation_rate: float) -> Design:
    check_choice("design", name, [own for own in DESIGNS if own != SAMPLED])
    check_share("mutation_rate", mutation_rate, one=DESIGNS[name].has_forks)
    return DESIGNS[name](float(mutation_rate))


def require_design(what: str, design: str, suitable: Sequence[str], others: Iterable[str]) -> None:
    """Refuse an estimator or a method that does not suit the design, and name `others` that do."""
    if design not in suitable:
        needed = "forks" if set(suitable) <= set(FORKING) else "episodes with mutated steps"
        raise InputError(
            f"{what} needs {needed}, which a {design} log lacks: it needs the design "
            f"{' or '.join(suitable)}. Collect with that, or use one of: {', '.join(others)}."
        )


def first_visits(episode: Array, state: Array) -> Array:
    """Per row, the row of that episode's first visit to that state. Both are integer codes."""
    pair = episode.astype(np.int64) * (int(state.max()) + 1) + state
    _, first, inverse = np.unique(pair, return_index=True, return_inverse=True)
    return first[inverse]
