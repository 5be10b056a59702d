"""Tabular agents: an array of action values, or of actions."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network
from causaltraj.policies.outputs import check_scores, top_actions


class QTable(Network):
    """An axis for each part of the observation, and then perhaps one for the actions."""

    def __init__(self, table: Array | Path, stochastic: bool, seed: int) -> None:
        name = str(table) if isinstance(table, Path) else "the Q-table"
        try:
            self._table = np.array(
                np.load(table, allow_pickle=False) if isinstance(table, Path) else table, float
            )
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(
                f"{name} is not an array of numbers ({error}). For a dict of values, pass a "
                "function that looks the observation up."
            ) from error
        super().__init__(name, sha256(self._table.tobytes()).hexdigest(), stochastic, seed)

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        if stochastic:
            raise InputError("A Q-table does not say how to sample. Leave out stochastic.")

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Array, Any]:
            rows = np.array(list(map(self._row, observations)))
            if rows.ndim == 1:  # It holds the actions themselves.
                return rows if (rows % 1).any() else rows.astype(int), None
            check_scores(self.name, rows, space)
            return top_actions(rows, space, "logits"), rows

        return Actor(lambda *batch: scored(*batch)[0], pure=True, batched=True, scored=scored)

    def _row(self, observation: Any) -> Array:
        index = np.ravel(observation)
        shape = self._table.shape
        fits = index.dtype.kind in "biu" and len(shape) - len(index) in (0, 1)
        if not (fits and all(0 <= own < size for own, size in zip(index, shape, strict=False))):
            raise InputError(
                f"{self.name} has the shape {shape}, and no entry for the observation "
                f"{str(observation)[:60]}. Observations must be its indices: discretize them in a "
                "wrapper, as for training."
            )
        return self._table[tuple(index.astype(int))]
