"""How an episode ended, in a word or two, and whether that is a failure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from causaltraj.core.checks import names
from causaltraj.core.errors import InputError
from causaltraj.core.specs import load_spec
from causaltraj.rollout.envs.environments import is_minigrid, stock_task
from causaltraj.rollout.envs.signals import as_flag

TERMINATED, TIMED_OUT = "terminated", "timed out"
SUCCEEDED, UNSUCCESSFUL = "succeeded", "did not succeed"
GOAL, SURVIVED = "reached the goal", "survived"


class Task(NamedTuple):
    terminal: Callable[[Any, float], str]  # of the unwrapped environment and the last reward
    labels: tuple[str, ...]  # that `terminal` gives
    failures: tuple[str, ...] = ()
    time_out: str = TIMED_OUT


def _always(label: str, failure: str, time_out: str = TIMED_OUT) -> Task:
    return Task(lambda core, reward: label, (label,), (failure,), time_out)


def _lander(core: Any, reward: float) -> str:
    """Leaving the screen costs as much as a crash, and counts as one."""
    return "crashed" if core.lander.awake else "landed"


def _walker(core: Any, reward: float) -> str:
    return "fell" if core.game_over or core.hull.position[0] < 0 else "finished"


def _pole(core: Any, reward: float) -> str:
    return "left the track" if abs(core.state[0]) > core.x_threshold else "fell"


def _lake(core: Any, reward: float) -> str:
    return GOAL if core.desc.flat[core.s] == b"G" else "fell in a hole"


def _blackjack(core: Any, reward: float) -> str:
    return "won" if reward > 0 else "lost" if reward < 0 else "drew"


def _minigrid(core: Any, reward: float) -> str:
    cell = getattr(core.grid.get(*core.agent_pos), "type", None)
    if cell in ("lava", "goal"):
        return GOAL if cell == "goal" else "fell in lava"
    return SUCCEEDED if reward > 0 else UNSUCCESSFUL


UPRIGHT = ("InvertedPendulum", "InvertedDoublePendulum", "Hopper", "Walker2d", "Humanoid", "Ant")
SEEKING = ("MountainCar", "Continuous_MountainCar", "Acrobot", "CliffWalking")
TASKS = {
    "LunarLander": Task(_lander, ("landed", "crashed"), ("crashed",)),
    "BipedalWalker": Task(_walker, ("finished", "fell"), ("fell",)),
    "CartPoleEnv": Task(_pole, ("fell", "left the track"), ("fell", "left the track"), SURVIVED),
    "FrozenLakeEnv": Task(_lake, (GOAL, "fell in a hole"), ("fell in a hole", TIMED_OUT)),
    "BlackjackEnv": Task(_blackjack, ("won", "drew", "lost"), ("lost",)),
    "TaxiEnv": _always("delivered", TIMED_OUT),
    **{f"{name}Env": _always(GOAL, TIMED_OUT) for name in SEEKING},
    **{f"{name}Env": _always("fell", "fell", SURVIVED) for name in UPRIGHT},
    "MiniGrid": Task(
        _minigrid,
        (GOAL, "fell in lava", SUCCEEDED, UNSUCCESSFUL),
        ("fell in lava", UNSUCCESSFUL, TIMED_OUT),
    ),
}
UNKNOWN_TASK = Task(lambda core, reward: TERMINATED, (TERMINATED,))


class Ending(NamedTuple):
    label: str = ""
    failed: bool | None = None  # None if nothing says which endings are failures

    @property
    def failure(self) -> str:
        return self.label if self.failed else ""


@dataclass(frozen=True)
class Endings:
    """The user's function comes first, then `info["is_success"]`, then what is known of a task."""

    task_name: str = ""
    function: Callable[..., Any] | None = None
    failures: Sequence[str] | None = None  # the user's

    @property
    def task(self) -> Task:
        return TASKS.get(self.task_name, UNKNOWN_TASK)

    def of(
        self,
        env: Any,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None,
    ) -> Ending:
        """From an episode's last step."""
        if self.function is not None:
            label = _checked_label(self.function(observation, reward, terminated, truncated, info))
            failed = None
        elif info and info.get("is_success") is not None:
            failed = not as_flag(info["is_success"])
            label = SUCCEEDED if not failed else UNSUCCESSFUL if terminated else TIMED_OUT
        else:
            task = self.task
            label = task.terminal(env.unwrapped, reward) if terminated else task.time_out
            failed = label in task.failures if task.failures else None
        return Ending(label, failed if self.failures is None else label in self.failures)


def _checked_label(label: Any) -> str:
    if not isinstance(label, str) or not label.strip():
        raise InputError(f"The ending function must return a name as text, not {label!r}.")
    return str(label)


def load_endings(env: Any, ending: Any, failures: Any) -> Endings:
    function = load_spec(ending) if isinstance(ending, str) else ending
    if function is not None and not callable(function):
        raise InputError(
            "ending must be a function of (observation, reward, terminated, truncated, info)."
        )
    labels = None if failures is None else names(failures)
    endings = Endings("MiniGrid" if is_minigrid(env) else stock_task(env), function, labels)
    task = endings.task
    known = dict.fromkeys([*task.labels, task.time_out, SUCCEEDED, UNSUCCESSFUL, TIMED_OUT])
    for label in names(failures or ()) if function is None else ():
        if label not in known:
            raise InputError(
                f"No episode can end as {label!r}. Choose among: {', '.join(known)}. Or name the "
                "endings with a function of your own (--ending)."
            )
    return endings
