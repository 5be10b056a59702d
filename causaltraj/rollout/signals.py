"""What the signals between a simulator and its policy are called."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.targets import ACTION, Signal, Span, Targets
from causaltraj.logs.observations import Keys, leaves, located_leaves
from causaltraj.logs.settings import SystemSettings
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.masks import MASK_KEYS
from causaltraj.states.features import is_image
from causaltraj.tasks.groups import stock_groups
from causaltraj.tasks.names import observation_names


def targets_of(env: Any, space: ActionSpace, policy: Any, settings: SystemSettings) -> Targets:
    sample = copy.deepcopy(env.observation_space).sample()
    inputs = list(_signals(env.observation_space, sample))
    wanted = policy.keys_read(sample) if hasattr(policy, "keys_read") else None
    read = [
        own
        for own in inputs
        if (own.keys in wanted if wanted else own.name not in MASK_KEYS)  # Those are the rules.
    ]
    is_amount = space.is_continuous and _are_floats(getattr(space, "unflattened", None))
    action = Signal(ACTION, None, len(space.low), is_amount)
    given = settings.feature_names if settings.features in (None, "observation") else None
    numbers = _named(inputs, given or observation_names(env))
    has_idle_names = bool(settings.feature_names) and not (given and numbers)
    if not space.is_discrete:
        numbers = _named([action], settings.action_names) | numbers
    numbers = {name: span for name, span in numbers.items() if name != ACTION}
    targets = Targets([*inputs, action], read, numbers, has_idle_names=has_idle_names)
    stock, share_units = stock_groups(env, settings.env, {own.name: own.size for own in inputs})
    stock = {name: text for name, text in stock.items() if name not in numbers}
    return targets.with_groups(stock, share_units).with_groups(settings.groups)


def training_statistics(env: Any, policy: Any) -> dict[Keys, Array]:
    """By an array's keys, the means and standard deviations that the policy normalizes it by."""
    if not getattr(policy, "scales_observations", False):
        return {}
    sample = copy.deepcopy(env.observation_space).sample()
    sizes = {own.keys: own.size for own in _signals(env.observation_space, sample)}
    found = {keys: np.reshape(own, (2, -1)) for keys, own in policy.statistics(sample).items()}
    # Stacked frames share one frame's statistics.
    fitting = (keys for keys, own in found.items() if not sizes.get(keys, 0.5) % own.shape[1])
    return {keys: np.tile(found[keys], sizes[keys] // found[keys].shape[1]) for keys in fitting}


def _signals(space: Any, sample: Any) -> Iterator[Signal]:
    for name, keys, leaf in located_leaves(sample):
        if isinstance(own := _subspace(space, keys), FIXED_SPACES):
            shape = np.shape(leaf)
            is_amount = isinstance(own, gym.spaces.Box) and (
                own.dtype.kind == "f" or (own.dtype.kind in "iu" and is_image(shape))
            )
            name = f"observation.{name}" if name == ACTION else name
            yield Signal(name, keys, int(np.prod(shape)), is_amount, is_image(shape))


FIXED_SPACES = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


def _subspace(space: Any, keys: Keys) -> Any:
    for key in keys:
        space = space.spaces[key] if hasattr(space, "spaces") else None
    return space


def _are_floats(space: Any) -> bool:
    parts = leaves(copy.deepcopy(space).sample()) if space is not None else ()
    return all(np.asarray(part).dtype.kind == "f" for _, part in parts)


def _named(signals: Sequence[Signal], names: Sequence[str]) -> dict[str, Span]:
    if sum(own.size for own in signals) != len(names):
        return {}
    spans = (Span(own, index, index + 1) for own in signals for index in range(own.size))
    return dict(zip(names, spans, strict=True))


def flat_signals(signals: Sequence[Signal], observations: Any) -> Mapping[Signal, Any]:
    """[lanes, numbers] of each of these parts of a batch."""
    parts = ((own, reduce(getitem, own.keys or (), observations)) for own in signals)
    return {own: np.array(part).reshape(-1, own.size) for own, part in parts}
