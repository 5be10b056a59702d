"""The endings of Gymnasium's and MiniGrid's own tasks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from causaltraj.tasks.recognition import is_minigrid, step_owner, stock_task

TIMED_OUT, SURVIVED = "timed out", "survived"
GOAL, SUCCEEDED, UNSUCCESSFUL = "reached the goal", "succeeded", "did not succeed"
FELL, JUMPED = "fell", "jumped too high"


class Task(NamedTuple):
    # Of the unwrapped environment and its own last reward. None for an ending that has no name.
    terminal: Callable[[Any, float], str | None]
    labels: tuple[str, ...]  # that `terminal` gives
    failures: tuple[str, ...]
    time_out: str = TIMED_OUT


def _always(label: str, failure: str, time_out: str = TIMED_OUT) -> Task:
    return Task(lambda core, reward: label, (label,), (failure,), time_out)


def _lander(core: Any, reward: float) -> str:
    """Leaving the screen costs as much as a crash, and counts as one."""
    return "crashed" if core.lander.awake else "landed"


def _walker(core: Any, reward: float) -> str:
    return FELL if core.game_over or core.hull.position[0] < 0 else "finished"


def _pole(core: Any, reward: float) -> str:
    return "left the track" if abs(core.state[0]) > core.x_threshold else FELL


def _lake(core: Any, reward: float) -> str:
    return GOAL if core.desc.flat[core.s] == b"G" else "fell in a hole"


def _blackjack(core: Any, reward: float) -> str:
    return "won" if reward > 0 else "lost" if reward < 0 else "drew"


def _minigrid(core: Any, reward: float) -> str | None:
    cell = getattr(core.grid.get(*core.agent_pos), "type", None)
    if cell == "goal":
        return GOAL if reward > 0 else None
    return "fell in lava" if cell == "lava" else SUCCEEDED if reward > 0 else UNSUCCESSFUL


def _unhealthy(core: Any, reward: float) -> str | None:
    """By the ranges that the task was made with. A robot in a plane has a height and an angle."""
    angles = getattr(core, "_healthy_angle_range", None)
    height, angle = core.data.qpos[1:3] if angles else (core.data.qpos[2], 0)
    lowest, highest = core._healthy_z_range
    left, right = angles or (-math.inf, math.inf)
    if height >= highest:
        return JUMPED
    return FELL if height <= lowest or angle <= left or angle >= right else None


ROBOTS = ("Hopper", "Walker2d", "Humanoid", "Ant")
POLES = ("InvertedPendulum", "InvertedDoublePendulum")
SEEKING = ("MountainCar", "Continuous_MountainCar", "Acrobot", "CliffWalking")
TASKS = {
    "LunarLander": Task(_lander, ("landed", "crashed"), ("crashed",)),
    "BipedalWalker": Task(_walker, ("finished", FELL), (FELL,)),
    "CartPoleEnv": Task(_pole, (FELL, "left the track"), (FELL, "left the track"), SURVIVED),
    "FrozenLakeEnv": Task(_lake, (GOAL, "fell in a hole"), ("fell in a hole", TIMED_OUT)),
    "BlackjackEnv": Task(_blackjack, ("won", "drew", "lost"), ("lost", TIMED_OUT)),
    "TaxiEnv": _always("delivered", TIMED_OUT),
    **{f"{name}Env": _always(GOAL, TIMED_OUT) for name in SEEKING},
    **{f"{name}Env": _always(FELL, FELL, SURVIVED) for name in POLES},
    **{f"{name}Env": Task(_unhealthy, (FELL, JUMPED), (FELL, JUMPED), SURVIVED) for name in ROBOTS},
    "MiniGrid": Task(
        _minigrid,
        (GOAL, "fell in lava", SUCCEEDED, UNSUCCESSFUL),
        ("fell in lava", UNSUCCESSFUL, TIMED_OUT),
    ),
}


def task_name(env: Any) -> str:
    """A key of `TASKS`, or empty. A robot that may lie down does not survive by lasting."""
    if is_minigrid(env):
        return "MiniGrid" * step_owner(env.unwrapped).__module__.startswith("minigrid.")
    can_end = getattr(env.unwrapped, "_terminate_when_unhealthy", True)
    return stock_task(env) if can_end and stock_task(env) in TASKS else ""
