"""The rewards under a normalizer, whose scale drifts with the run and so with its coins."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from causaltraj.core.errors import warn
from causaltraj.recording.twins import WATCHERS, inner, kinds, stack_of
from causaltraj.simulators.environments import is_transparent
from causaltraj.simulators.monitors import Witness

NORMALIZERS = {"NormalizeReward", "VecNormalize"}
HIDDEN = (
    "The copies normalize their rewards in other processes, under a wrapper that may change them "
    "again, so the log holds the rewards that your loop gets. For the true ones, normalize around "
    "the vector environment."
)
TrueRewards = Callable[[Any], Any]  # of the rewards that the last step returned


def normalizer(env: Any) -> Any:
    """The innermost, if there is one."""
    return next((own for own in reversed(stack_of(env)) if kinds(own) & NORMALIZERS), None)


def witness_of(env: Any) -> Witness | None:
    return None if (layer := normalizer(env)) is None else Witness.of(inner(layer))


def true_rewards(
    envs: Any, copies: Sequence[Any], single: Any, call: Callable[..., Any] | None
) -> TrueRewards:
    """`copies` are those in this process. `call` asks those in others, which are like `single`."""
    if any(witnesses := list(map(witness_of, copies))):
        return lambda given: [
            own.take_reward() if own else reward
            for own, reward in zip(witnesses, given, strict=True)
        ]
    outer = _before(normalizer(envs))
    if call is None or (layer := normalizer(single)) is None:
        return outer
    stack = stack_of(single)
    if not all(is_transparent(own) or kinds(own) & WATCHERS for own in stack[: stack.index(layer)]):
        warn(HIDDEN)
        return outer

    def undone(given: Any) -> Any:
        variances = [own.var for own in call("get_wrapper_attr", "return_rms")]
        return outer(given) * np.sqrt(np.ravel(variances) + layer.epsilon)

    return undone


def _before(layer: Any) -> TrueRewards:
    if layer is None:
        return lambda given: given
    if "VecNormalize" in kinds(layer):
        return lambda given: layer.get_original_reward()
    tap = layer.env.step = _Tap(layer.env.step)
    return lambda given: tap.rewards


class _Tap:
    """As a `Witness`, for a vector's step."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step

    def __call__(self, actions: Any) -> Any:
        result = self._step(actions)
        self.rewards = np.array(result[1])
        return result
