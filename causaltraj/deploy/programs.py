"""Running a program's tree: from a step's features to its action."""

from collections.abc import Callable
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.edits import mask_offsets
from causaltraj.models.trees import Tree, leaf_at
from causaltraj.policies.actions import ActionSpace


def program_function(tree: Tree, space: ActionSpace) -> Callable[[Array, Any], Any]:
    """It takes float32 features, and the mask of legal actions or None."""
    low = np.array(space.low, space.dtype)
    high = np.array(space.high, space.dtype)
    offsets = [] if space.is_continuous else mask_offsets(space)

    def by_formulas(values: Array, mask: Any) -> Array:
        action = np.minimum(np.maximum(leaf_at(tree, values)(values), low), high)
        return action.astype(space.dtype).reshape(space.shape)

    def by_choice(values: Array, mask: Any) -> Any:
        preferences = leaf_at(tree, values).preferences
        if mask is None:
            parts = [order[0] for order in preferences]
        else:
            legal = np.hstack(mask)
            parts = [
                next((value for value in order if legal[offset + value]), order[0])
                for order, offset in zip(preferences, offsets, strict=True)
            ]
        return parts[0] if space.is_discrete else np.array(parts, space.dtype).reshape(space.shape)

    return by_formulas if space.is_continuous else by_choice
