"""Playing several controllers on the same fresh episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actors import BATCH_SIZE
from causaltraj.rollout.engine import Playing, Simulator, Step
from causaltraj.rollout.workers import Runner

EPISODES_PER_TASK = 10


class Outcome(NamedTuple):
    total_reward: float
    steps: int
    policy_steps: int


class Outcomes(NamedTuple):
    """Of one controller. Each has one entry per episode."""

    returns: Array
    steps: Array
    policy_steps: Array


class Memo:
    """What the controllers before showed of one episode. This one assumes nothing."""

    def recall(self, controller: Any) -> Outcome | None:
        return None

    def note(self, controller: Any, steps: Sequence[Step], outcome: Outcome) -> None:
        pass


class Trials:
    """Episodes with the same number share their reset, and each step's random numbers."""

    def __init__(self, runner: Runner, first: EpisodeSeed, memo: Callable[[], Memo] = Memo) -> None:
        self.runner, self.first, self._memo = runner, first, memo
        self.simulated_steps = 0

    def play(
        self,
        controllers: Sequence[Controller],
        episodes: range,
        advance: Callable[[int], None] = lambda amount: None,
    ) -> list[Outcomes]:
        # Few episodes are still split, so that every worker has some.
        size = (
            min(EPISODES_PER_TASK, -(-len(episodes) // 4)) if self.runner.executor else BATCH_SIZE
        )
        starts = range(0, len(episodes), size)
        task = partial(_play_all, controllers, self.first, self._memo)
        blocks = []
        for block, steps in self.runner.map(partial(task, episodes[s : s + size]) for s in starts):
            blocks.append(block)
            self.simulated_steps += steps
            advance(len(block))
        found = np.concatenate(blocks)
        if not np.isfinite(found).all():
            raise InputError("The environment gave a reward that is not finite during evaluation.")
        return [Outcomes(*found[:, index].T) for index in range(len(controllers))]


def _play_all(
    controllers: Sequence[Controller],
    first: EpisodeSeed,
    new_memo: Callable[[], Memo],
    numbers: range,
    simulator: Simulator,
) -> tuple[Array, int]:
    """[episodes, controllers, 3] outcomes, and the steps that were simulated for them."""
    simulated = 0

    def play(seed: EpisodeSeed, env: Any) -> Playing:
        nonlocal simulated
        outcomes, memo = [], new_memo()
        for controller in controllers:
            if (outcome := memo.recall(controller)) is None:
                toss = controller.start_episode()
                steps = (yield from simulator.play(env, seed, toss, lazy=True)).steps
                _, followed, _, rewards, *_ = zip(*steps, strict=True)
                outcome = Outcome(sum(rewards), len(steps), sum(followed))
                simulated += len(steps)
                memo.note(controller, steps, outcome)
            outcomes.append(outcome)
        return outcomes

    found = simulator.run(partial(play, first.numbered(number)) for number in numbers)
    return np.array(found, float).reshape(len(numbers), len(controllers), 3), simulated
