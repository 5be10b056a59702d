"""How an episode ended, in a word or two, and whether that is known to be a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from causaltraj.core.checks import names
from causaltraj.core.errors import InputError
from causaltraj.core.specs import load_spec
from causaltraj.simulators.environments import is_transparent
from causaltraj.simulators.monitors import Witness
from causaltraj.simulators.signals import IS_NEXT_START, as_flag, as_number, last_info
from causaltraj.tasks.endings import (
    SUCCEEDED,
    TASKS,
    TIMED_OUT,
    UNSUCCESSFUL,
    task_name,
)
from causaltraj.tasks.recognition import layers

TERMINATED, TRUNCATED = "terminated", "truncated"
CUT_SHORT = "cut short"  # by the limit that we impose on environments without one
SUCCESS_KEYS = ("is_success", "success")


class Ending(NamedTuple):
    label: str = ""
    failed: bool | None = None  # None if nobody said
    terminated: bool = False
    has_flag: bool = False  # of success
    lacks_flag: bool = False  # so it is a failure if other episodes have one


@dataclass(frozen=True)
class Endings:
    """The user's function comes first, then a flag of success, then what is known of a task."""

    task_name: str = ""
    is_wrapped: bool = False  # so a stock task's signals may not be the outer ones
    function: Callable[..., Any] | None = None
    failures: Sequence[str] | None = None  # the user's

    @property
    def unchecked_failures(self) -> Sequence[str]:
        """Nothing lists the names that the user's function can give, so these may be misspelled."""
        return (self.failures or ()) if self.function is not None else ()

    @property
    def may_be_unnamed(self) -> bool:
        if self.failures is not None:
            return bool(self.unchecked_failures)
        return self.function is not None or self.is_wrapped or not self.task_name

    def witness(self, env: Any) -> Witness | None:
        return Witness.of(env.unwrapped) if self.task_name and self.is_wrapped else None

    def of(self, env: Any, last_step: Sequence[Any], is_at_limit: bool) -> Ending:
        """`last_step` is what the episode's last `step` returned."""
        _, reward, terminated, _, info = last_step
        if self.function is not None:
            is_lost = IS_NEXT_START in (info or ())
            seen = _LostObservation() if is_lost else last_step[0]
            label = _checked_label(self.function(seen, *last_step[1:]))
            failed = None if self.failures is None else label in self.failures
            return Ending(label, failed, terminated)
        stock = self._stock_label(env, reward, terminated, is_at_limit)
        succeeded = _success_flag(info)
        plain = TERMINATED if terminated else TIMED_OUT
        if succeeded is not None:
            label = SUCCEEDED if succeeded else UNSUCCESSFUL if terminated else TIMED_OUT
            failed = not succeeded
        elif stock is not None:
            label = stock
            failed = stock in TASKS[self.task_name].failures
        else:
            label = TRUNCATED if self.task_name and not (terminated or is_at_limit) else plain
            failed = None
        if self.failures is None:
            return Ending(label, failed, terminated, succeeded is not None, succeeded is None)
        is_unsuccessful = not succeeded and failed is not False
        known_as = {label, stock, *[plain, UNSUCCESSFUL] * is_unsuccessful}
        return Ending(label, not known_as.isdisjoint(self.failures), terminated)

    def _stock_label(
        self, env: Any, reward: float, terminated: bool, is_at_limit: bool
    ) -> str | None:
        """None unless the stock task itself, or its time limit, ended the episode."""
        if not self.task_name:
            return None
        task = TASKS[self.task_name]
        if (witness := self.witness(env)) is not None:
            own_reward, own_terminated, own_truncated = witness.last
            reward = as_number(own_reward)
            if terminated and not as_flag(own_terminated):
                return None
            is_time_out = is_at_limit or as_flag(own_truncated) or _is_out_of_time(env)
            if not terminated and (witness.has_terminated or not is_time_out):
                return None
        return task.terminal(env.unwrapped, reward) if terminated else task.time_out


class _LostObservation:
    """Stands for a last observation that the simulator may have replaced, and cannot be read."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "The ending function reads the last observation, which the simulator may have replaced "
            "by the next episode's first. If it resets a lane in the same step, put the last one "
            'in info["final_obs"]. If not, set its metadata["autoreset_mode"] to '
            "AutoresetMode.NEXT_STEP."
        )

    __getitem__ = __getattr__ = __array__ = __eq__ = __float__ = __iter__ = _refuse


def _is_out_of_time(env: Any) -> bool:
    """A time limit under a frame skip counts other steps than ours."""
    timed = (layer for layer in layers(env) if hasattr(layer, "_elapsed_steps"))
    return any(t._elapsed_steps >= getattr(t, "ends_at", t._max_episode_steps) for t in timed)


def _success_flag(info: Any) -> bool | None:
    """Anything but 0 or 1 under these keys is no flag."""
    for value in map(last_info(info).get, SUCCESS_KEYS):
        cells = np.asarray(value, object).ravel().tolist()
        if len(cells) == 1 and cells[0] in (0, 1):
            return bool(cells[0])
    return None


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
    *wrappers, _ = layers(env)
    is_wrapped = not all(map(is_transparent, wrappers))
    labels = None if failures is None else names(failures)
    endings = Endings(task_name(env), is_wrapped, function, labels)
    known = [TERMINATED, TIMED_OUT]
    if task := TASKS.get(endings.task_name):
        known = [*task.labels, task.time_out, *[TERMINATED, TRUNCATED] * is_wrapped]
    known = list(dict.fromkeys([*known, SUCCEEDED, UNSUCCESSFUL, TIMED_OUT]))
    for label in names(failures or ()) if function is None else ():
        if label not in known:
            raise InputError(
                f"No episode can end as {label!r}. Choose among: {', '.join(known)}. Or name the "
                "endings with a function of your own (--ending)."
            )
    return endings
