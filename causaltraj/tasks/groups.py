"""The groups of inputs that stock tasks bring, as ranges."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from causaltraj.tasks.names import joint_structure, observation_names, observed_task

BASE = {"linear_velocity": 3, "gyro": 3, "gravity": 3}
# The key `state` of EnvPool's robots, from MuJoCo Playground's source.
ROBOTS = {
    "envpool:Go1Joystick": BASE
    | {"joint_positions": 12, "joint_velocities": 12, "last_action": 12, "command": 3},
    "envpool:G1Joystick": BASE
    | {"command": 3, "joint_positions": 29, "joint_velocities": 29, "last_action": 29, "phase": 4},
}
SIZES = {
    "LunarLander": {"position": 2, "velocity": 2, "attitude": 2, "leg_contacts": 2},
    "BipedalWalker": {"hull": 4, "leg1": 5, "leg2": 5, "lidar": 10},
}
MUJOCO_NAMES = {"qpos": "positions", "qvel": "velocities"}


def stock_groups(env: Any, name: str, sizes: Mapping[str, int]) -> tuple[dict[str, str], bool]:
    """By name, each one's target. And do the numbers of each share a unit?

    `sizes` are those of the observation's arrays.
    """
    for prefix, groups in ROBOTS.items():
        if name.startswith(prefix) and sizes.get("state") == sum(groups.values()):
            return _ranges("state", groups), True
    if not observation_names(env):
        return {}, False
    structure = joint_structure(env)
    joints = {MUJOCO_NAMES.get(k, k): n for k, n in structure.items() if k != "skipped_qpos"}
    groups = SIZES.get(observed_task(env), joints)
    return _ranges("observation", groups) if sum(groups.values()) == sum(
        sizes.values()
    ) else {}, False


def _ranges(array: str, sizes: Mapping[str, int]) -> dict[str, str]:
    ends = zip(sizes.items(), accumulate(sizes.values()), strict=True)
    return {name: f"{array}[{end - size}:{end}]" for (name, size), end in ends if size > 1}
