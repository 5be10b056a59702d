"""The randomized designs: how their coins fall, and what each contrast means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from causaltraj.core.caches import LaneTables
from causaltraj.core.checks import check_choice, check_share
from causaltraj.core.errors import InputError
from causaltraj.core.moments import FOLLOW, Control, Decision, Moment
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
    "certain_action": (
        "the return gained by taking that action for certain once in a state, against the policy's "
        "own draw, which may be the same action"
    ),
    "other_action": (
        "the return gained by taking that action once in a state, where the policy would take "
        "another, while later steps go on as in the log"
    ),
    "other_action_stuck": (
        "the return gained by taking that action once in a state, where the policy would take "
        "another, while later visits to that state are random and other steps go on as in the log"
    ),
    "one_step_on_policy": (
        "the return gained by following the policy once in a state, against one default action, "
        "when the policy acts ever after"
    ),
}


@dataclass(frozen=True)
class Design:
    """A controller whose episodes make a log. A user's table need not have one mutation rate."""

    mutation_rate: float | None = None

    name: ClassVar[str]
    estimand: ClassVar[str]
    has_forks: ClassVar[bool] = False
    # The log's columns that say how each coin fell, and with what probability.
    coin_columns: ClassVar[tuple[str, str]] = ("followed_policy", "propensity")

    @staticmethod
    def control(controllers: Sequence["Design"]) -> Control:
        """Unless the design throws coins of its own, the policy is followed."""
        return lambda moment, players: FOLLOW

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

    @staticmethod
    def control(controllers: Sequence[Design]) -> Control:
        rates = np.array([design.rate for design in controllers])

        def toss(moment: Moment, players: Array) -> Decision:
            rate = rates[players]
            return Decision(moment.coins >= rate, 1 - rate)

        return toss


class StateDesign(Design):
    """A coin at an episode's first visit to a state, which holds for its later visits."""

    name = "state"
    estimand = "rest_of_episode"

    @staticmethod
    def control(controllers: Sequence[Design]) -> Control:
        rates = np.array([design.rate for design in controllers])
        settled = LaneTables()

        def toss(moment: Moment, players: Array) -> Decision:
            rate = rates[players]
            draws = moment.coins
            first_draws = settled.setdefault(moment.seen.lanes, moment.steps, moment.states, draws)
            followed = first_draws >= rate
            return Decision(followed, np.where(first_draws == draws, 1 - rate, followed))

        return toss

    def is_tossed(self, episode: Array, state: Array) -> Array:
        return first_visits(episode, state) == np.arange(len(state))


class BranchDesign(Design):
    """On-policy episodes, of whose steps the share `mutation_rate` is forked."""

    name = "branch"
    estimand = "one_step_on_policy"
    has_forks = True
    coin_columns = ("forked", "fork_probability")


class SampledDesign(Design):
    """The logger's own draws are the experiment, and each row has its action's probability."""

    name = "sampled"
    estimand = "one_step_logged"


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
