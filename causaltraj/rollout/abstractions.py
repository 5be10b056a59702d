"""Abstractions: what makes two observations the same state."""

import re
from bisect import bisect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from causaltraj.errors import InputError
from causaltraj.logs.features import leaves
from causaltraj.logs.keys import key_of
from causaltraj.rollout.caches import BoundedCache, fingerprint
from causaltraj.rollout.environments import is_minigrid
from causaltraj.rollout.specs import load_spec

KeyFunction = Callable[[Any, Any, Any], str]
BUILT_IN = re.compile(r"exact|minigrid-view|minigrid-pose|round:-?\d{1,2}|bins:[1-9]\d{0,3}")
COMPASS = ("east", "south", "west", "north")
# `auto` cuts continuous observations into about this many cells, which a few thousand
# episodes can fill.
TARGET_CELLS = 1500
MOST_AUTO_BINS = 16


def resolve_abstraction(abstraction: Any, env: Any) -> Any:
    """A built-in name that suits the environment, or the user's function or object."""
    if isinstance(abstraction, str):
        if abstraction == "auto":
            return _auto(env)
        if BUILT_IN.fullmatch(abstraction):
            _check_fit(abstraction, env)
            return abstraction
    return load_abstraction(abstraction)


def load_abstraction(abstraction: Any) -> Any:
    if isinstance(abstraction, str):
        if ":" not in abstraction or abstraction.startswith(("round:", "bins:")):
            raise InputError(
                f"Unknown abstraction {abstraction!r}. Choose auto, exact, round:DIGITS, bins:N, "
                "minigrid-view or minigrid-pose, or name a function as file.py:name."
            )
        abstraction = load_spec(abstraction)
    if isinstance(abstraction, type) and hasattr(abstraction, "key"):
        abstraction = abstraction()
    if not callable(abstraction) and not hasattr(abstraction, "key"):
        raise InputError("An abstraction is a function of the observation, or has a key method.")
    return abstraction


def needs_edges(abstraction: Any) -> bool:
    return isinstance(abstraction, str) and abstraction.startswith("bins:")


def key_function(abstraction: Any, edges: Sequence[Sequence[float]] | None = None) -> KeyFunction:
    """The key of (observation, env, info) under a resolved abstraction."""
    if hasattr(abstraction, "key"):
        return lambda observation, env, info: key_of(abstraction.key(observation, env, info))
    if callable(abstraction):
        return lambda observation, env, info: key_of(abstraction(observation))
    name, _, argument = abstraction.partition(":")
    if name == "minigrid-pose":
        return _pose_key
    if name == "minigrid-view":
        return _remembering(
            lambda observation: (observation["image"].tobytes(), observation["direction"]),
            lambda observation: (observation["image"], observation["direction"]),
        )
    if name == "round":
        return _rounding(10.0 ** int(argument))
    if name == "bins":
        cell = _binning(edges or [])
        return _remembering(cell, cell)
    return _remembering(fingerprint, lambda observation: observation)


def fit_edges(samples: Sequence[Sequence[float]], abstraction: str) -> list[list[float]]:
    """Per continuous number of the observation, the cuts into equally filled bins."""
    n_bins, edges = int(abstraction.partition(":")[2]), []
    for values in np.array(samples).T:
        distinct = np.unique(values := values[np.isfinite(values)])
        if len(distinct) <= n_bins:
            edges.append(((distinct[1:] + distinct[:-1]) / 2).tolist())
        else:
            edges.append(np.unique(np.quantile(values, np.arange(1, n_bins) / n_bins)).tolist())
    return edges


def split_continuous(observation: Any) -> tuple[list[float], tuple[Any, ...]]:
    """The observation's floats, and everything else in it."""
    if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
        return observation.ravel().tolist(), ()
    floats: list[float] = []
    others: list[Any] = []
    for _, leaf in leaves(observation):
        array = np.asarray(leaf)
        (floats if array.dtype.kind == "f" else others).extend(array.ravel().tolist())
    return floats, tuple(others)


def _remembering(identify: Callable[[Any], Hashable], value: Callable[[Any], Any]) -> KeyFunction:
    known = BoundedCache()

    def key(observation: Any, env: Any, info: Any) -> str:
        identity = identify(observation)
        return known.get(identity) or known.remember(identity, key_of(value(observation)))

    return key


def _pose_key(observation: Any, env: Any, info: Any) -> str:
    if env is None:
        raise InputError("The abstraction minigrid-pose reads the environment. Pass env=.")
    core = env.unwrapped
    return f"({core.agent_pos[0]}, {core.agent_pos[1]}, {COMPASS[core.agent_dir]})"


def _rounding(scale: float) -> KeyFunction:
    def rounded(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: rounded(part) for name, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(rounded, value))
        array = np.asarray(value)
        return np.rint(array.astype(float) * scale) / scale if array.dtype.kind == "f" else value

    def identify(observation: Any) -> Hashable:
        if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
            return fingerprint(np.rint(observation.astype(float) * scale))
        return fingerprint(rounded(observation))

    return _remembering(identify, rounded)


def _binning(edges: Sequence[Sequence[float]]) -> Callable[[Any], tuple[Any, ...]]:
    def cell(observation: Any) -> tuple[Any, ...]:
        floats, others = split_continuous(observation)
        return (*map(bisect, edges, floats), *others)

    return cell


def _has_view(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and {"image", "direction"} <= set(space.spaces)


def _continuous_size(space: Any) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_continuous_size, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return sum(map(_continuous_size, space.spaces))
    return space.low.size if isinstance(space, spaces.Box) and space.low.dtype.kind == "f" else 0


def _auto(env: Any) -> str:
    if _has_view(env.observation_space):
        return "minigrid-view"
    size = _continuous_size(env.observation_space)
    if not size:
        return "exact"
    return f"bins:{np.clip(round(TARGET_CELLS ** (1 / size)), 2, MOST_AUTO_BINS)}"


def _check_fit(name: str, env: Any) -> None:
    if name == "minigrid-view" and not _has_view(env.observation_space):
        raise InputError(
            "minigrid-view needs observations with an image and a direction. Try auto."
        )
    if name == "minigrid-pose" and not is_minigrid(env):
        raise InputError("minigrid-pose needs a MiniGrid environment. Try auto.")
    if needs_edges(name) and not _continuous_size(env.observation_space):
        raise InputError(f"{name} needs observations with continuous numbers. Try exact.")
