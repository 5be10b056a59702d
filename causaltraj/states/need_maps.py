"""The need for the policy over the two features that matter most, as plain data for a map."""

from itertools import combinations
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.trees import Split, Tree, leaf_rows, leaves, nodes

CELLS = 24  # along each axis
COARSE_CELLS = 8
MAX_CANDIDATES = 8
MIN_STEPS_IN_CELL = 3
MAX_PATH_STEPS = 150


def need_map(tree: Tree, values: Array, need: Array, is_last: Array) -> dict[str, Any] | None:
    """Each cell has its steps' mean need, and the number of the rule that most of them fall in."""
    splits = (node for _, node in nodes(tree) if type(node) is Split)
    used = [feature for split in splits for feature, _ in split.terms]
    varying = [f for f in dict.fromkeys([*used, *range(values.shape[1])]) if np.ptp(values[:, f])]
    if len(varying) < 2:
        return None
    pair = max(
        combinations(varying[:MAX_CANDIDATES], 2),
        key=lambda features: _explained(values[:, features], need),
    )
    points = values[:, sorted(pair)]
    low, high = _bounds(points)
    inside: Any = ((points >= low) & (points <= high)).all(axis=1)
    cells = _cells(points, CELLS)
    counts = np.bincount(cells[inside], minlength=CELLS**2)
    means = np.bincount(cells[inside], need[inside], CELLS**2) / counts.clip(1)
    by_rule = [
        np.bincount(cells[rows[inside[rows]]], minlength=CELLS**2)
        for _, rows in leaf_rows(tree, values)
    ]
    is_known = counts >= MIN_STEPS_IN_CELL
    return {
        "features": sorted(pair),
        "low": low.tolist(),
        "high": high.tolist(),
        "percent": np.where(is_known, (100 * means).round(), -1).astype(int).tolist(),
        "rule": np.where(is_known, np.argmax(by_rule, axis=0), -1).tolist(),
        "keys": [key for _, key in leaves(tree)],
        "path": [[float(f"{x:.4g}") for x in point] for point in _path(points, is_last).tolist()],
    }


def _bounds(points: Array) -> tuple[Array, Array]:
    low, high = np.quantile(points.astype(float), [0.01, 0.99], axis=0)
    is_narrow = low == high
    return np.where(is_narrow, points.min(axis=0), low), np.where(
        is_narrow, points.max(axis=0), high
    )


def _cells(points: Array, count: int) -> Array:
    low, high = _bounds(points)
    column, row = ((points - low) / (high - low) * count).astype(int).clip(0, count - 1).T
    return row * count + column


def _explained(points: Array, need: Array) -> float:
    cells = _cells(points, COARSE_CELLS)
    return float((np.bincount(cells, need) ** 2 / np.bincount(cells).clip(1)).sum())


def _path(points: Array, is_last: Array) -> Array:
    """The beginning of the longest of the last episodes."""
    episodes = np.split(points, np.flatnonzero(is_last)[:-1] + 1)
    return max(episodes[-8:], key=len)[:MAX_PATH_STEPS]
