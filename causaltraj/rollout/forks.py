"""The branch design: replay an on-policy episode up to a step, and deviate there.

A fork has its parent's seeds, so both meet the same random numbers before and after that step.
"""

import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError, warn
from causaltraj.logs.designs import mutating
from causaltraj.logs.streams import COIN, EpisodeSeed, Purpose
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.engine import Episode, Playing, Simulator
from causaltraj.rollout.parts import PartBuilder, Trajectory

PILOT_EPISODES, PILOT_STEPS = 200, 8000
MANY_ROWS_PER_EPISODE, MANY_ROWS = 10_000, 5_000_000
FORKED_EPISODES_PER_PART = 25
# Later visits within one episode are forked less and less, so that a loop cannot eat the budget.
VISITS_AT_FULL_RATE = 4


def plan_forks(simulator: Simulator, seed: int, share: float, episodes: int) -> dict[str, Any]:
    """Fork chances that fall with a state's visits in a pilot run, and average `share`."""
    played = _pilot(simulator, seed, share, episodes)
    visits = Counter(step.state for episode in played for step in episode.steps)
    # Each state gets min(its visits, quota) forks. Find the quota that spends the budget.
    counts = np.sort(list(visits.values()))
    spent = np.cumsum(counts) + counts * np.arange(len(counts))[::-1]
    quota = float(np.interp(share * counts.sum(), np.r_[0, spent], np.r_[0, counts]))
    chances = {state: quota / n for state, n in sorted(visits.items()) if n > max(quota, 1)}
    plan = {"chances": chances, "otherwise": min(quota, 1.0)}
    rows, steps = np.mean(
        [_expected_cost(plan, e, simulator.system.default) for e in played], axis=0
    )
    return plan | {"rows_per_episode": round(rows), "steps_per_episode": round(steps)}


def _pilot(simulator: Simulator, seed: int, share: float, episodes: int) -> list[Episode]:
    """On-policy episodes, in doubling batches while they cost little beside the job itself."""
    played: list[Episode] = []
    while len(played) < PILOT_EPISODES:
        numbers = range(len(played), min(max(1, 2 * len(played)), PILOT_EPISODES))
        seeds = (EpisodeSeed(seed, Purpose.PILOT, number) for number in numbers)
        played += simulator.run(partial(simulator.play, seed=start) for start in seeds)
        lengths = np.array([len(episode.steps) for episode in played])
        job = episodes * np.mean(lengths + share * simulator.system.default.n_forks * lengths**2)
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
    visits, length, forks = Counter[str](), len(episode.steps), []
    for step in episode.steps:
        visits[step.state] += 1
        forks.append(default.n_forks * _fork_chance(plan, step.state, visits[step.state]))
    return length + np.dot(forks, np.arange(length, 0, -1)), length * (1 + sum(forks))


def announce_cost(plan: Mapping[str, Any], episodes: int, progress: bool) -> None:
    if "rows_per_episode" not in plan or not episodes:  # Plans of log format 1 have no cost.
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


def play_with_forks(
    simulator: Simulator, builder: PartBuilder, plan: Mapping[str, Any], seed: EpisodeSeed, env: Any
) -> Playing:
    parent = Trajectory(seed.episode)
    watch = builder.watch(env, parent)
    visits: Counter[str] = Counter()
    chances: list[float] = []
    selected: dict[int, tuple[list[float], dict[str, Any]]] = {}

    def observe(state: str, observation: Any, info: dict[str, Any], draws: list[float]) -> None:
        watch(state, observation, info, draws)
        visits[state] += 1
        chances.append(_fork_chance(plan, state, visits[state]))
        if draws[COIN] < chances[-1]:
            mask = info.get("action_mask")
            selected[len(chances) - 1] = (
                draws,
                {"action_mask": None if mask is None else list(mask)},
            )

    played = yield from simulator.play(env, seed, observe=observe)
    parent.extra = _fork_columns(0, len(chances)) | {
        "forked": np.isin(np.arange(len(chances)), list(selected)),
        "fork_probability": np.array(chances, float),
    }
    builder.add(parent, played)

    actions, n_forks = [step.action for step in played.steps], 0
    for start, (draws, info) in selected.items():
        options = simulator.system.default.options(
            draws, actions[start - 1] if start else None, info
        )
        # The parent already shows what its own action leads to.
        for option in (o for o in options if not np.array_equal(o, actions[start])):
            n_forks += 1
            fork = Trajectory(seed.episode, n_forks, start)
            script = actions[:start] + [option] * (option is not None)
            toss, watch_fork = mutating(range(start, start + 1)), builder.watch(env, fork)
            forked = yield from simulator.play(env, seed, toss, observe=watch_fork, script=script)
            _check_replay(played, forked, start, seed.episode)
            fork.extra = _fork_columns(n_forks, len(forked.steps) - start)
            fork.extra["fork_weight"][0] = 1 / len(options)
            builder.add(fork, forked)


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
