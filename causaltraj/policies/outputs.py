"""From a network's raw output to actions, whichever library ran it."""

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace

# A Gaussian's means, perhaps followed by as many log deviations, and how a mean becomes an action
MEAN_KINDS = ("mean", "unit_mean", "tanh_mean")
AMOUNT_KINDS = ("action", "squashed", *MEAN_KINDS)
STRETCHED_KINDS = ("squashed", "unit_mean", "tanh_mean")
KINDS = ("logits", "probs", *AMOUNT_KINDS)
# A network's last operation, as ONNX names them. A scaled tanh has been fitted to the bounds.
TANH, SCALED_TANH, SIGMOID, SOFTMAX, LINEAR = "Tanh", "ScaledTanh", "Sigmoid", "Softmax", "Gemm"
GAUSSIAN = (
    "{} seems to give means and log standard deviations, and does not show whether a tanh squashes "
    "the mean. The kind tanh_mean does that (SAC), mean takes it as it is (most PPO), and "
    "unit_mean stretches -1 to 1 over the bounds (RLlib's PPO). {}"
)
NEEDS_BOUNDS = (
    "The kind {} is stretched over the actions' bounds, which are not known outside of a verb. "
    "Load the policy with action_space=env.action_space."
)


def has_bounds(space: ActionSpace, low: float, high: float) -> bool:
    return {*space.low} == {low} and {*space.high} == {high}


def amount_kind(name: str, last: str, is_mean: bool, space: ActionSpace, remedy: str) -> str:
    """Of an output for Box actions. Where its readings differ, the user must choose."""
    if is_mean:
        raise InputError(GAUSSIAN.format(name, remedy))
    if last == TANH and not has_bounds(space, -1, 1):
        raise InputError(
            f"{name} ends in a tanh, and the actions are {space}. The kind squashed stretches -1 "
            f"to 1 over those bounds, as SAC and TD3 do, and action takes it as it is. {remedy}"
        )
    if last == SIGMOID and not has_bounds(space, 0, 1):
        raise InputError(
            f"{name} gives numbers from 0 to 1, and the actions are {space}. If training stretched "
            "them over those bounds, do that in the network too. The kind action takes them as "
            f"they are. {remedy}"
        )
    return "action"


def score_kind(name: str, last: str, space: ActionSpace | None, samples: bool, remedy: str) -> str:
    """It is "scores" where only the numbers can tell logits from probabilities."""
    if space is not None and space.kind == "MultiBinary":
        return {SIGMOID: "probs", LINEAR: "logits", TANH: "logits"}.get(last, "scores")
    if last == SIGMOID and samples:
        raise InputError(_either_score(name, remedy))
    return "probs" if last == SOFTMAX else "scores"


def _either_score(name: str, remedy: str) -> str:
    return (
        f"{name} gives numbers from 0 to 1, which act otherwise as logits than as probabilities "
        f"(the kinds logits and probs). {remedy}"
    )


def are_alike(ours: Array, theirs: Array, by_shape: bool = False) -> bool:
    """But for the last bits, which depend on the size of a batch."""
    return ours.size == theirs.size and (
        by_shape or np.allclose(ours.ravel(), theirs.ravel(), 1e-3, 1e-4, equal_nan=True)
    )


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


def top_actions(
    scores: Array, space: ActionSpace | None, kind: str, name: str = "", remedy: str = ""
) -> Array:
    if space is None or space.is_discrete:
        return scores.argmax(axis=1) + (space.low[0] if space else 0)
    if space.kind == "MultiBinary":
        are_chances = ((scores >= 0) & (scores <= 1)).all()
        if kind == "scores" and are_chances and ((scores > 0) != (scores > 0.5)).any():
            raise InputError(_either_score(name, remedy))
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
    if space is None and kind in STRETCHED_KINDS:
        raise InputError(NEEDS_BOUNDS.format(kind))
    if kind in MEAN_KINDS:
        if space is None or actions[0].size != len(space.low):
            actions = actions.reshape(len(actions), 2, -1)[:, 0]
        actions = np.tanh(actions) if kind == "tanh_mean" else actions
    if space is None or not space.is_continuous or actions[0].size != len(space.low):
        return actions
    flat = actions.reshape(len(actions), -1)
    low = np.array(space.low)
    high = np.array(space.high)
    if kind in STRETCHED_KINDS:
        flat = low + (flat + 1) / 2 * (high - low)
    return flat.clip(low, high)
