"""Running programs' trees: from the lanes' features to their actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.edits import mask_offsets
from causaltraj.models.tree_leaves import Choice
from causaltraj.models.trees import Forest, Tree
from causaltraj.policies.actions import ActionSpace


class Programs:
    def __init__(self, trees: Sequence[Tree], space: ActionSpace) -> None:
        self._forest = Forest(trees)
        self.space = space
        choices = {n: node for n, node in enumerate(self._forest.nodes) if isinstance(node, Choice)}
        longest = max((len(order) for c in choices.values() for order in c.preferences), default=0)
        # [nodes, parts, ranks], with the first choice again in the spare ranks
        self._preferences = np.zeros((len(self._forest.nodes), len(space.low), longest), int)
        for number, choice in choices.items():
            orders = [order + order[:1] * (longest - len(order)) for order in choice.preferences]
            self._preferences[number] = orders

    def __call__(self, values: Array, masks: Any, trees: Array) -> Array:
        """For float32 [lanes, features], their masks or None, and each lane's tree."""
        space = self.space
        leaves = self._forest.leaves_at(values, trees)
        if space.is_continuous:
            return space.shaped(self._by_formulas(values, leaves))
        if masks is None:
            return space.shaped(self._preferences[..., 0].take(leaves, 0))
        orders = self._preferences[leaves]
        flags = orders + np.array(mask_offsets(space))[:, None]
        first_legal = masks[np.arange(len(masks))[:, None, None], flags].argmax(2, keepdims=True)
        return space.shaped(np.take_along_axis(orders, first_legal, 2)[..., 0])

    def _by_formulas(self, values: Array, leaves: Array) -> Array:
        space = self.space
        actions = np.empty((len(values), len(space.low)), np.float32)
        for leaf in set(leaves.tolist()):
            rows = leaves == leaf
            # Row by row, or the last bits would depend on how many lanes play.
            actions[rows] = self._forest.nodes[leaf](values[rows, None])[:, 0]
        low, high = np.array([space.low, space.high], space.dtype)
        return np.minimum(np.maximum(actions, low), high)
