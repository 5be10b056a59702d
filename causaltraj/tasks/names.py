"""The names of known environments' actions and observations, from Gymnasium's documentation."""

from collections.abc import Mapping
from enum import EnumType
from typing import Any

import gymnasium as gym

from causaltraj.tasks.recognition import is_minigrid, layers, stock_task

ACTION_NAMES = {
    "FrozenLakeEnv": ["left", "down", "right", "up"],
    "CliffWalkingEnv": ["up", "right", "down", "left"],
    "TaxiEnv": ["south", "north", "east", "west", "pickup", "dropoff"],
    "BlackjackEnv": ["stick", "hit"],
    "CartPoleEnv": ["push left", "push right"],
    "MountainCarEnv": ["accelerate left", "coast", "accelerate right"],
    "LunarLander": ["nothing", "left engine", "main engine", "right engine"],
}
LEG = ("hip_angle", "hip_speed", "knee_angle", "knee_speed", "contact")
OBSERVATION_NAMES = {
    "CartPoleEnv": ["cart_position", "cart_velocity", "pole_angle", "pole_velocity"],
    "PendulumEnv": ["cos_angle", "sin_angle", "angular_velocity"],
    "MountainCarEnv": ["position", "velocity"],
    "Continuous_MountainCarEnv": ["position", "velocity"],
    "AcrobotEnv": [
        *("cos_upper_angle", "sin_upper_angle", "cos_lower_angle", "sin_lower_angle"),
        *("upper_velocity", "lower_velocity"),
    ],
    "LunarLander": [
        *("x", "altitude", "x_velocity", "y_velocity", "angle", "angular_velocity"),
        *("right_leg_contact", "left_leg_contact"),  # as the legs are seen on the screen
    ],
    "BipedalWalker": [
        *("hull_angle", "hull_angular_velocity", "x_velocity", "y_velocity"),
        *(f"leg{leg}_{part}" for leg in (1, 2) for part in LEG),
        *(f"lidar{number}" for number in range(10)),
    ],
    "InvertedPendulumEnv": ["cart_position", "pole_angle", "cart_velocity", "pole_velocity"],
    "InvertedDoublePendulumEnv": [
        *("cart_position", "sin_lower_angle", "sin_upper_angle", "cos_lower_angle"),
        *("cos_upper_angle", "cart_velocity", "lower_velocity", "upper_velocity"),
        "constraint_force",
    ],
    "ReacherEnv": [
        *("cos_shoulder_angle", "cos_elbow_angle", "sin_shoulder_angle", "sin_elbow_angle"),
        *("target_x", "target_y", "shoulder_velocity", "elbow_velocity", "tip_dx", "tip_dy"),
    ],
    "PusherEnv": [
        *(f"joint{number}_{kind}" for kind in ("angle", "velocity") for number in range(7)),
        *(f"{thing}_{axis}" for thing in ("tip", "object", "goal") for axis in "xyz"),
    ],
}
# MuJoCo's joints, by kind: the names of their positions and of their velocities.
FREE_JOINT, SLIDING_JOINT = 0, 2
FREE_POSITIONS = ("x", "y", "height", "torso_qw", "torso_qx", "torso_qy", "torso_qz")
FREE_VELOCITIES = (*(f"{axis}_velocity" for axis in "xyz"), *(f"{axis}_spin" for axis in "xyz"))
ROOT_JOINTS = {"rootx": "x", "rootz": "height", "rooty": "torso"}


def action_names(env: Any) -> list[str]:
    core = env.unwrapped
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete) or space != core.action_space:
        return []
    if any(isinstance(layer, gym.ActionWrapper) for layer in layers(env)):
        return []
    if isinstance(getattr(core, "actions", None), EnumType):
        names = [action.name for action in core.actions]
    elif hasattr(core, "get_action_meanings"):
        names = list(map(str, core.get_action_meanings()))
    else:
        names = ACTION_NAMES.get(type(core).__name__, [])
    return names[: space.n] if len(names) >= space.n else []


def observation_names(env: Any) -> list[str]:
    """A name for each number of the observation; empty if they are not known."""
    core = env.unwrapped
    space = env.observation_space
    if not isinstance(space, gym.spaces.Box) or space.shape != core.observation_space.shape:
        return []
    if _changes_observations(env):
        return []
    kinds = [
        kind.__name__ for kind in type(core).__mro__ if kind.__module__.startswith("gymnasium.")
    ]
    names = next((OBSERVATION_NAMES[kind] for kind in kinds if kind in OBSERVATION_NAMES), [])
    if not names and "MujocoEnv" in kinds and (structure := joint_structure(env)):
        names = _joint_names(core.model, structure)
    return names if (len(names),) == space.shape else []


def joint_structure(env: Any) -> Mapping[str, int]:
    """How many numbers of a MuJoCo task's observation are of each kind. Before v5, none says."""
    core = env.unwrapped
    skips = getattr(core, "_exclude_current_positions_from_observation", None)
    if hasattr(core, "observation_structure") or skips is None or not stock_task(env):
        return getattr(core, "observation_structure", {})
    model = core.model
    skipped = skips * (2 if model.joint(0).name in ("root", "slider1") else 1)
    others = core.observation_space.shape[0] - model.nq - model.nv + skipped
    name = "cfrc_ext" if stock_task(env) == "AntEnv" else "body_data"
    return {"skipped_qpos": skipped, "qpos": model.nq - skipped, "qvel": model.nv, name: others}


def _changes_observations(env: Any) -> bool:
    """A wrapper that may rescale or reorder them would make the stock names false."""
    keeps_values = gym.wrappers.DtypeObservation, gym.wrappers.FlattenObservation
    return any(
        isinstance(layer, gym.ObservationWrapper) and not isinstance(layer, keeps_values)
        for layer in layers(env)
    )


def observed_task(env: Any) -> str:
    """The name of Gymnasium's class, if the observations are still that one's own."""
    is_own = env.observation_space == env.unwrapped.observation_space
    return stock_task(env) if is_own and not _changes_observations(env) else ""


def task_features(env: Any) -> str | None:
    """The source of named features, for a known task whose observations are codes."""
    core = env.unwrapped
    task = observed_task(env)
    if task in ("TaxiEnv", "BlackjackEnv"):
        return task.removesuffix("Env").lower()
    if task in ("FrozenLakeEnv", "CliffWalkingEnv"):
        return f"grid:{core.ncol if task == 'FrozenLakeEnv' else core.shape[1]}"
    has_own_view = env.observation_space is core.observation_space
    if is_minigrid(env) and has_own_view and not _changes_observations(env):
        return f"view:{core.agent_view_size}"
    return None


def _joint_names(model: Any, structure: Mapping[str, int]) -> list[str]:
    positions: list[str] = []
    velocities: list[str] = []
    for joint in map(model.joint, range(model.njnt)):
        name = ROOT_JOINTS.get(joint.name, joint.name.removesuffix("_joint"))
        if joint.type[0] == FREE_JOINT:
            positions += FREE_POSITIONS
            velocities += FREE_VELOCITIES
        else:
            positions.append(name if joint.type[0] == SLIDING_JOINT else f"{name}_angle")
            velocities.append(f"{name}_velocity")
    skipped = structure.get("skipped_qpos", 0)
    others = {k: n for k, n in structure.items() if k not in ("skipped_qpos", "qpos", "qvel")}
    return [
        *positions[skipped:],
        *velocities,
        *(f"{k}[{i}]" for k, n in others.items() for i in range(n)),
    ]
