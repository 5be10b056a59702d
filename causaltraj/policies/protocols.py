"""What users' policies and abstractions look like."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np


class Policy(Protocol):
    """A policy that acts on batches. Any function of one observation is a policy too.

    Either kind may set the attribute `pure = True`, a promise that the action depends on the
    observation alone. It is then asked once per observation. Otherwise it sees every
    observation, also where its action is not used. A callable with a `reset()` method has that
    called before each episode, and plays one episode at a time. Any other may play several in turn.

    An object with `select_action` counts as that method, and a method has its object's `reset()`.
    A function with `takes_info = True` is also given `info=`, with the `action_mask` if any.

    A function with `batched = True` takes an array with a row for each lane, or a dict of such
    arrays, and returns a row for each.
    """

    def act_batch(
        self,
        observations: Sequence[Any],
        *,
        rngs: Sequence[np.random.Generator],
        memories: Sequence[dict[str, Any]],
    ) -> Sequence[Any]:
        """One action per observation, each from a different episode.

        Each episode has its own generator to draw from and its own dict, at first empty, to
        remember things in.
        """
        ...


class Abstraction(Protocol):
    """An abstraction that sees more than the observation. A function of that is one too."""

    def key(self, observation: Any, env: Any, info: dict[str, Any]) -> Any:
        """The state's key: a string, or numbers, arrays and tuples of them."""
        ...


PolicyLike = Policy | Callable[[Any], Any]
AbstractionLike = str | Abstraction | Callable[[Any], Any]
