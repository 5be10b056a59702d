"""The branch design: replay an on-policy episode up to a step, and deviate there.

A fork has its parent's seeds, so both meet the same random numbers before and after that step.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.errors import InputError, warn
from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import COIN, EpisodeSeed, Purpose
from causaltraj.rollout.controllers import Mutating
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.parts import PartBuilder
from causaltraj.rollout.requests import Episodes, Fork, Reader, Request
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
    visits = Counter(Episodes.joined(played).steps["state"])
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


def _pilot(rollouts: Rollouts, seed: int, share: float, episodes: int) -> list[Episodes]:
    """On-policy episodes, in doubling batches while they cost little beside the job itself."""
    played: list[Episodes] = []
    while len(played) < PILOT_EPISODES:
        numbers = range(len(played), min(max(1, 2 * len(played)), PILOT_EPISODES))
        seeds = (EpisodeSeed(seed, Purpose.PILOT, number) for number in numbers)
        played += rollouts.play(list(map(Request, seeds)))
        lengths = Outcomes.joined(episode.outcomes for episode in played).steps
        job = episodes * np.mean(lengths + share * rollouts.system.default.n_forks * lengths**2)
        if lengths.sum() >= min(PILOT_STEPS, job / 2):
            break
    return played


def _fork_chances(plan: Mapping[str, Any], states: Array) -> Array:
    """For each step of an episode."""
    visits = Counter[str]()
    chances = []
    for state in states:
        visits[state] += 1
        full = plan["chances"].get(state, plan["otherwise"])
        chances.append(full * min(1, VISITS_AT_FULL_RATE / visits[state]))
    return np.array(chances, float)


def _expected_cost(
    plan: Mapping[str, Any], episode: Episodes, default: DefaultAction
) -> tuple[float, float]:
    """The rows logged and the steps played, if forks last as long as their parent."""
    forks = default.n_forks * _fork_chances(plan, episode.steps["state"])
    length = len(forks)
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


@dataclass(frozen=True)
class _ParentReader(Reader):
    """Also keeps the draws that select steps for forking, and the masks there."""

    builder: PartBuilder

    def columns(self, moment: Moment) -> dict[str, Any]:
        masks = objects([copy(info.get("action_mask")) for info in moment.infos])
        return self.builder.columns(moment) | {"draws": moment.draws, "mask": masks}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        steps = dict(episodes.steps)
        draws, masks = steps.pop("draws"), steps.pop("mask")
        return self.builder.result(request, episodes._replace(steps=steps), env), draws, masks


def play_with_forks(
    rollouts: Rollouts, builder: PartBuilder, plan: Mapping[str, Any], seeds: Sequence[EpisodeSeed]
) -> None:
    parents = rollouts.play(list(map(Request, seeds)), _ParentReader(builder))
    planned = []
    for seed, (parent, draws, masks) in zip(seeds, parents, strict=True):
        chances = _fork_chances(plan, parent.played.steps["state"])
        is_forked = draws[:, COIN] < chances
        parent.extra = _fork_columns(0, len(chances))
        parent.extra |= {"forked": is_forked, "fork_probability": chances}
        selected = {step: (draws[step], masks[step]) for step in np.flatnonzero(is_forked).tolist()}
        found = _forks_of(seed, parent.played, selected, rollouts.system.default)
        planned += [(parent, request, weight) for request, weight in found]
    forks = rollouts.play([request for _, request, _ in planned], builder)
    for (parent, _, weight), fork in zip(planned, forks, strict=True):
        episode, number = fork.order
        _check_replay(parent.played, fork.played, fork.start, episode)
        fork.extra = _fork_columns(number, len(fork.played.steps["state"]) - fork.start)
        fork.extra["fork_weight"][0] = weight


def _forks_of(
    seed: EpisodeSeed, parent: Episodes, selected: Mapping[int, Any], default: DefaultAction
) -> Iterator[tuple[Request, float]]:
    """Each fork, and its action's chance under the default."""
    actions = default.space.rows(parent.steps["action"])
    numbers = count(1)
    for start, (draws, mask) in selected.items():
        options = default.options(draws, actions[start - 1] if start else None, mask)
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


def _check_replay(parent: Episodes, fork: Episodes, start: int, number: int) -> None:
    def history(episode: Episodes) -> tuple[list[str], list[float]]:
        steps = episode.steps
        return steps["state"][: start + 1].tolist(), steps["reward"][:start].tolist()

    if history(parent) != history(fork):
        raise irreproducible(f"episode {number} went another way when it was replayed")


def irreproducible(evidence: str) -> InputError:
    return InputError(
        f"The environment cannot be reproduced from its seed and actions ({evidence}), and the "
        "branch design needs that. Make it draw only from self.np_random and keep nothing across "
        "resets, or use design 'state' or 'step'."
    )
