"""What a verb asks the service to play, and what it reads off each episode."""

from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.moments import Controller, Moment
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import Disturbance
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.simulators.snapshots import Snapshot

APPLIED = "applied"
NOT_REPRODUCIBLE = (
    "The environment cannot be reproduced from its seed and actions, as forks need. Make it draw "
    "only from self.np_random, and keep nothing across resets."
)


class Fork(NamedTuple):
    """The step at which an episode leaves an earlier one, whose actions are its prefix."""

    step: int
    number: int = 0  # among that episode's forks
    view: Hashable = None  # the fingerprint of the observation that must be met there
    noise_seed: int | None = None  # of the environment's noise from there on; None keeps the old
    snapshot: Snapshot | None = None  # to start from, in place of a replay


class Request(NamedTuple):
    """One episode as plain data, or several in the lanes of a vector simulator."""

    seed: EpisodeSeed
    controller: Controller = POLICY_ALONE
    prefix: Any = ()  # its first actions
    horizon: int | None = None  # the step at which it is stopped
    fork: Fork | None = None
    episodes: int = 1
    disturbances: Sequence[Disturbance] = ()  # on top of the system's

    @property
    def start(self) -> int:
        """The first step that is simulated."""
        return self.fork.step if self.fork and self.fork.snapshot else 0


# It yields requests one after another, is sent the result of each, and returns its own.
Job = Generator[Request, Any, Any]


class Episodes(NamedTuple):
    """The columns of `steps` have a row for each step, and each episode's are adjacent."""

    outcomes: Outcomes
    steps: Mapping[str, Array]
    reset_seed: int | None = None  # of a single episode that it repeats

    @classmethod
    def joined(cls, parts: Sequence["Episodes"]) -> "Episodes":
        names = parts[0].steps if parts else ()
        steps = {name: np.concatenate([part.steps[name] for part in parts]) for name in names}
        return cls(Outcomes.joined(part.outcomes for part in parts), steps)

    @property
    def episode(self) -> Array:
        """Per step, the place of its episode."""
        return np.repeat(np.arange(len(self.outcomes)), self.outcomes.steps.astype(int))

    @property
    def is_last(self) -> Array:
        return np.diff(self.episode, append=-1) != 0


class Reader:
    """Reads episodes where they are played, so that only its results have to travel.

    Their steps have the `reward`, the parts of the choice that are `kept`, and its own `columns`.
    """

    kept: Sequence[str] = ("followed", "propensity", "action", "policy_action")
    is_lazy = False  # it does not read the policy's action at steps where that goes unused
    reads_steps = True

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"state": moment.states}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        """`env` is as the episode left it."""
        return episodes


class LazyReader(Reader):
    kept = ("followed",)
    is_lazy = True


class OutcomeReader(LazyReader):
    reads_steps = False

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        return episodes.outcomes


EPISODES = Reader()
OUTCOMES = OutcomeReader()
