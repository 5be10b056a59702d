"""Facts that can be read off an environment and its wrappers."""

import json
from typing import Any

import gymnasium as gym

from causaltraj.core.errors import InputError
from causaltraj.simulators.lanes import LanesAsEnv
from causaltraj.tasks.quirks import frame_limit
from causaltraj.tasks.recognition import layers, step_owner

FALLBACK_STEP_LIMIT = 1000
NOT_PLAIN = "<not plain data>"
LIBRARIES = (
    "gymnasium.",
    "minigrid.",
    "ale_py.",
    "stable_baselines3.",
    "sb3_contrib.",
    "causaltraj.",
)
# Their steps hand on the rewards as they are, and end an episode only at its time limit.
TRANSPARENT = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
    *(gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker),
)


def action_space_of(env: Any) -> Any:
    """`ClipAction` takes any numbers, but only those within the inner bounds differ."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.ClipAction) and layer.action_space == env.action_space:
            return action_space_of(layer.env)
    return env.action_space


def plain_kwargs(kwargs: Any, name: str = "env_kwargs") -> dict[str, Any]:
    """The keyword arguments as a log stores them."""
    try:
        return dict(json.loads(json.dumps({**(kwargs or {})})))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a JSON object of plain data ({error}). "
            "For other arguments, pass a function that makes the environment."
        ) from error


def own_kwargs(env: Any) -> dict[str, Any]:
    """The plain arguments with which an environment departs from its registration."""
    registered = gym.registry.get(env.spec.id) if env.spec else None
    if registered is None:
        return {}
    stored, stock = (
        json.loads(json.dumps(kwargs, default=lambda _: NOT_PLAIN))
        for kwargs in (env.spec.kwargs, registered.kwargs)
    )
    changed = {name: value for name, value in stored.items() if (name, value) not in stock.items()}
    return {n: v for n, v in changed.items() if n != "render_mode" and NOT_PLAIN not in str(v)}


def own_max_steps(env: Any) -> int | None:
    """The time limit, if it is not the registered one."""
    registered = gym.registry.get(env.spec.id) if env.spec else None
    if registered is None or registered.max_episode_steps == env.spec.max_episode_steps:
        return None
    return env.spec.max_episode_steps


def step_cap(env: Any) -> int:
    """A number of steps by which the environment should have ended the episode itself."""
    core = env.unwrapped
    own_limit = core.simulator_lanes.time_limit if isinstance(core, LanesAsEnv) else None
    timed = (layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit))
    # An attribute named max_steps is only a hint: what it counts is the environment's business.
    hint = getattr(env.unwrapped, "max_steps", 0)
    fallback = max(FALLBACK_STEP_LIMIT, 2 * hint if isinstance(hint, int) else 0)
    fallback = frame_limit(env) or fallback
    return int(next((layer._max_episode_steps for layer in timed), own_limit or fallback))


def is_transparent(wrapper: Any) -> bool:
    return step_owner(wrapper) in TRANSPARENT


def is_library_code(layer: Any) -> bool:
    return type(layer).__module__.startswith(LIBRARIES)
