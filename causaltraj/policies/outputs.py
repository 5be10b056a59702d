"""From a network's raw output to actions, whichever library ran it."""

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace

# A Gaussian's means, followed by as many log deviations. These say how a mean becomes an action.
MEAN_KINDS = ("mean", "unit_mean", "tanh_mean")
AMOUNT_KINDS = ("action", "squashed", *MEAN_KINDS)


def n_scores(space: ActionSpace) -> int:
    sizes = np.subtract(space.high, space.low) + 1
    return len(sizes) if space.kind in ("MultiBinary", "Box") else int(sizes.sum())


def check_scores(name: str, scores: Array, space: ActionSpace | None, remedy: str = "") -> None:
    if np.isnan(scores).any():
        raise InputError(f"{name} gave NaN for an observation. Check the export.")
    if space is not None and scores.shape[1] != (needed := n_scores(space)):
        raise InputError(
            f"{name} scores {scores.shape[1]} actions, but the action space {space} needs "
            f"{needed}. Check that the policy was trained on this environment.{remedy}"
        )


def top_actions(scores: Array, space: ActionSpace | None, kind: str) -> Array:
    if space is None or space.is_discrete:
        return scores.argmax(axis=1) + (space.low[0] if space else 0)
    if space.kind == "MultiBinary":
        return scores > (0.5 if kind == "probs" else 0)
    ends = np.cumsum(np.subtract(space.high, space.low) + 1)
    tops = [group.argmax(axis=1) for group in np.split(scores, ends[:-1], axis=1)]
    return np.transpose(tops) + space.low


def odds(scores: Array, kind: str) -> Array:
    """Scores of unknown kind are probabilities where they look like them."""
    if kind == "probs":
        return scores
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=float)
    are_probabilities = (scores >= 0).all(axis=1) & (np.abs(scores.sum(axis=1) - 1) < 1e-5)
    return np.where(are_probabilities[:, None] & (kind == "scores"), scores, exponentials)


def within_bounds(actions: Array, space: ActionSpace | None, kind: str) -> Array:
    """Training libraries clip a network's actions outside of it, so an export lacks that step."""
    if kind in MEAN_KINDS:
        actions = actions.reshape(len(actions), 2, -1)[:, 0]
        actions = np.tanh(actions) if kind == "tanh_mean" else actions
    if space is None or not space.is_continuous or actions[0].size != len(space.low):
        return actions
    flat = actions.reshape(len(actions), -1)
    low = np.array(space.low)
    high = np.array(space.high)
    if kind in ("squashed", "unit_mean", "tanh_mean"):
        flat = low + (flat + 1) / 2 * (high - low)
    return flat.clip(low, high)
