"""Grid worlds' layouts and poses, logged so that a report can draw maps with no simulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

from causaltraj.tasks.recognition import is_minigrid

# "#" wall, "L" deadly, "G" goal, "D" door, "K" key, "O" other object, "." floor
MINIGRID_SYMBOLS = {"wall": "#", "lava": "L", "goal": "G", "door": "D", "key": "K", "floor": "."}
LAKE_SYMBOLS = str.maketrans("SFH", "..L")
NO_DIRECTION = -1


class GridWorld(NamedTuple):
    """Both read the unwrapped environment."""

    layout: Callable[[Any], str]  # rows joined by "/"
    pose: Callable[[Any], tuple[int, int, int]]  # x, y, direction (0 is east, then clockwise)


def grid_world(env: Any) -> GridWorld | None:
    if is_minigrid(env):
        return GridWorld(_minigrid_layout, _minigrid_pose)
    name = type(env.unwrapped).__name__
    if name == "FrozenLakeEnv":
        return GridWorld(_lake_layout, lambda core: _cell(core.s, core.ncol))
    if name == "CliffWalkingEnv":
        return GridWorld(_cliff_layout, lambda core: _cell(core.s, core.shape[1]))
    return None


def _cell(index: int, width: int) -> tuple[int, int, int]:
    return index % width, index // width, NO_DIRECTION


def _minigrid_pose(core: Any) -> tuple[int, int, int]:
    position = core.agent_pos
    return position[0], position[1], core.agent_dir


def _minigrid_layout(core: Any) -> str:
    cells = "".join([MINIGRID_SYMBOLS.get(c.type, "O") if c else "." for c in core.grid.grid])
    width = core.grid.width
    return "/".join(cells[start : start + width] for start in range(0, len(cells), width))


def _lake_layout(core: Any) -> str:
    return b"/".join(map(bytes, core.desc)).decode().translate(LAKE_SYMBOLS)


def _cliff_layout(core: Any) -> str:
    height, width = core.shape
    return "/".join(["." * width] * (height - 1) + ["." + "L" * (width - 2) + "G"])
