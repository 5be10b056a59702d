"""The branch design: replay an on-policy episode up to a step, and deviate there.

A fork has its parent's seeds, so both meet the same random numbers before and after that step.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError, warn
from causaltraj.logs.streams import COIN, EpisodeSeed, Purpose
from causaltraj.rollout.controllers import Mutating
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.parts import PartBuilder, PartReader
from causaltraj.rollout.requests import Fork, Request
from causaltraj.rollout.service import Rollouts

PILOT_EPISODES = 200
PILOT_STEPS = 8000
MANY_ROWS_PER_EPISODE = 10_000
MANY_ROWS = 5_000_000
FORKED_EPISODES_PER_PART = 25
# Later visits within one episode are forked less and less, so that a loop cannot eat the budget.
VISITS_AT_FULL_RATE = 4


def plan_forks(rollouts: Rollouts, seed: int, share: float, episodes: int) -> dict[str, Any]:
    """Fork chances that fall with a state's visits in a pilot run, and average `share`."""
    played = _pilot(rollouts.here(), seed, share, episodes)
    visits = Counter(step.state for episode in played for step in episode.steps)
    # Each state gets min(its visits, quota) forks. Find the quota that spends the budget.
    counts = np.sort(list(visits.values()))
    spent = np.cumsum(counts) + counts * np.arange(len(counts))[::-1]
    quota = float(np.interp(share * counts.sum(), np.r_[0, spent], np.r_[0, counts]))
    chances = {state: quota / n for state, n in sorted(visits.items()) if n > max(quota, 1)}
    plan = {"chances": chances, "otherwise": min(quota, 1.0)}
    rows, steps = np.mean(
        [_expected_cost(plan, e, rollouts.system.default) for e in played], axis=0
    )
    return plan | {"rows_per_episode": round(rows), "steps_per_episode": round(steps)}


def _pilot(rollouts: Rollouts, seed: int, share: float, episodes: int) -> list[Episode]:
    """On-policy episodes, in doubling batches while they cost little beside the job itself."""
    played: list[Episode] = []
    while len(played) < PILOT_EPISODES:
        numbers = range(len(played), min(max(1, 2 * len(played)), PILOT_EPISODES))
        seeds = (EpisodeSeed(seed, Purpose.PILOT, number) for number in numbers)
        played += rollouts.play(list(map(Request, seeds)))
        lengths = np.array([len(episode.steps) for episode in played])
        job = episodes * np.mean(lengths + share * rollouts.system.default.n_forks * lengths**2)
        if lengths.sum() >= min(PILOT_STEPS, job / 2):
            break
    return played


def _fork_chance(plan: Mapping[str, Any], state: str, visit: int) -> float:
    return float(
        plan["chances"].get(state, plan["otherwise"]) * min(1, VISITS_AT_FULL_RATE / visit)
    )


def _expected_cost(
    plan: Mapping[str, Any], episode: Episode, default: DefaultAction
) -> tuple[float, float]:
    """The rows logged and the steps played, if forks last as long as their parent."""
    visits = Counter[str]()
    length = len(episode.steps)
    forks = []
    for step in episode.steps:
        visits[step.state] += 1
        forks.append(default.n_forks * _fork_chance(plan, step.state, visits[step.state]))
    return length + np.dot(forks, np.arange(length, 0, -1)), length * (1 + sum(forks))


def announce_cost(plan: Mapping[str, Any], episodes: int, progress: bool) -> None:
    if not episodes:
        return
    rows, steps = (episodes * plan[f"{unit}_per_episode"] for unit in ("rows", "steps"))
    cost = (
        f"With their forks, {episodes:,} episodes will play about {float(f'{steps:.2g}'):,.0f} "
        f"steps and log about {float(f'{rows:.2g}'):,.0f} rows."
    )
    if plan["rows_per_episode"] > MANY_ROWS_PER_EPISODE or rows > MANY_ROWS:
        warn(f"{cost} For less, lower --mutation-rate or --max-steps, or use the design step.")
    elif progress:
        print(cost, file=sys.stderr)


class _ParentReader(PartReader):
    """Throws the coins that select steps for forking."""

    def __init__(
        self, plan: Mapping[str, Any], builder: PartBuilder, request: Request, env: Any
    ) -> None:
        super().__init__(builder, request, env)
        self._plan = plan
        self._visits: Counter[str] = Counter()
        self._chances: list[float] = []
        self._selected: dict[int, tuple[list[float], dict[str, Any]]] = {}
        self._watch = self.observe
        self.observe = self._select

    def _select(self, state: str, observation: Any, info: Any, draws: list[float]) -> None:
        self._watch(state, observation, info, draws)
        self._visits[state] += 1
        chance = _fork_chance(self._plan, state, self._visits[state])
        if draws[COIN] < chance:
            mask = info.get("action_mask")
            kept = {"action_mask": None if mask is None else list(mask)}
            self._selected[len(self._chances)] = draws, kept
        self._chances.append(chance)

    def result(self, episode: Episode) -> Any:
        length = len(self._chances)
        self.logged.extra = _fork_columns(0, length) | {
            "forked": np.isin(np.arange(length), list(self._selected)),
            "fork_probability": np.array(self._chances, float),
        }
        return super().result(episode), self._selected


def play_with_forks(
    rollouts: Rollouts, builder: PartBuilder, plan: Mapping[str, Any], seeds: Sequence[EpisodeSeed]
) -> None:
    parents = rollouts.play(list(map(Request, seeds)), partial(_ParentReader, plan, builder))
    planned = [
        (parent, request, weight)
        for seed, (parent, selected) in zip(seeds, parents, strict=True)
        for request, weight in _forks_of(seed, parent.played, selected, rollouts.system.default)
    ]
    forks = rollouts.play([request for _, request, _ in planned], partial(PartReader, builder))
    for (parent, _, weight), fork in zip(planned, forks, strict=True):
        _check_replay(parent.played, fork.played, fork.start, fork.episode)
        fork.extra = _fork_columns(fork.fork, len(fork.played.steps) - fork.start)
        fork.extra["fork_weight"][0] = weight


def _forks_of(
    seed: EpisodeSeed, parent: Episode, selected: Mapping[int, Any], default: DefaultAction
) -> Iterator[tuple[Request, float]]:
    """Each fork, and its action's chance under the default."""
    actions = [step.action for step in parent.steps]
    numbers = count(1)
    for start, (draws, info) in selected.items():
        options = default.options(draws, actions[start - 1] if start else None, info)
        for option in options:
            if np.array_equal(option, actions[start]):
                continue  # The parent already shows what its own action leads to.
            prefix = actions[:start] if option is None else [*actions[:start], option]
            controller = Mutating(range(start, start + 1))
            request = Request(seed, controller, prefix, fork=Fork(start, next(numbers)))
            yield request, 1 / len(options)


def _fork_columns(number: int, length: int) -> dict[str, Any]:
    return {
        "fork": np.full(length, number),
        "forked": np.zeros(length, bool),
        "fork_probability": np.zeros(length),
        "fork_weight": np.zeros(length),
    }


def _check_replay(parent: Episode, fork: Episode, start: int, number: int) -> None:
    def history(episode: Episode) -> tuple[list[str], list[float]]:
        steps = episode.steps
        return [s.state for s in steps[: start + 1]], [s.reward for s in steps[:start]]

    if history(parent) != history(fork):
        raise irreproducible(f"episode {number} went another way when it was replayed")


def irreproducible(evidence: str) -> InputError:
    return InputError(
        f"The environment cannot be reproduced from its seed and actions ({evidence}), and the "
        "branch design needs that. Make it draw only from self.np_random and keep nothing across "
        "resets, or use design 'state' or 'step'."
    )
