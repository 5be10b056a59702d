"""Unbounded and composite actions as flat arrays, so that the engine can play them."""

from contextlib import suppress
from typing import Any

import gymnasium as gym

from causaltraj.core.errors import InputError
from causaltraj.policies.actions import ActionSpace
from causaltraj.simulators.environments import action_space_of


def with_flat_actions(env: Any) -> Any:
    """The environment itself, if its actions are of a kind that every verb takes."""
    with suppress(InputError):
        ActionSpace.of(action_space_of(env))
        return env
    own = env.action_space
    if not own.is_np_flattenable:
        raise InputError(f"The actions of {own} have no fixed size. Wrap them to give them one.")
    flat: Any = gym.spaces.flatten_space(own)
    flat.unflattened = own
    return gym.wrappers.TransformAction(env, lambda action: gym.spaces.unflatten(own, action), flat)
