"""A MiniGrid observation in words, and as a sketch. The agent is at the bottom, and faces up."""

from collections.abc import Sequence

import numpy as np

from causaltraj.core.types import Array
from causaltraj.reporting.drawing.maps import Sketch
from causaltraj.states.abstractions import COMPASS

# By MiniGrid's own numbers.
OBJECTS = (
    "unseen",
    "empty",
    "wall",
    "floor",
    "door",
    "key",
    "ball",
    "box",
    "goal",
    "lava",
    "agent",
)
SYMBOLS = np.array(list("?.#.DKOOGLA"))
COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
DOOR_STATES = ("open", "closed", "locked")
WALL, DOOR, GOAL, LAVA, AGENT = map(OBJECTS.index, ("wall", "door", "goal", "lava", "agent"))
NEIGHBOURS = {(1, 0): "ahead", (0, -1): "on its left", (0, 1): "on its right"}
MAX_THINGS = 3
UP = 3


def is_view(image: Array) -> bool:
    square = image.ndim == 3 and image.shape[0] == image.shape[1] <= 15 and image.shape[2] == 3
    limits = len(OBJECTS), len(COLOURS), len(DOOR_STATES) + 1
    return bool(square and image.min() >= 0 and (image.max(axis=(0, 1)) < limits).all())


def view_sketch(image: Array) -> Sketch:
    kinds = image[..., 0].T.astype(int)
    side = len(image)
    if (kinds == AGENT).any():  # A full view of the grid marks the agent itself.
        y, x = np.argwhere(kinds == AGENT)[0].tolist()
        pose = x, y, int(image[x, y, 2])
    else:
        pose = side // 2, side - 1, UP
    kinds[pose[1], pose[0]] = OBJECTS.index("empty")
    return Sketch("/".join(map("".join, SYMBOLS[kinds].tolist())), *pose)


def view_words(image: Array, direction: int | None) -> str:
    """What it carries, the nearest things, and what blocks it. Empty for a whole grid."""
    cells = image.astype(int)
    side = len(image)
    if (cells[..., 0] == AGENT).any():
        return ""
    seen = {
        (side - 1 - y, x - side // 2): cells[x, y].tolist()
        for x, y in np.argwhere(cells[..., 0] >= WALL).tolist()
    }
    held = seen.pop((0, 0), None)  # The agent's own cell shows what it carries.
    nearest = sorted(seen, key=lambda place: (place[0] + abs(place[1]), abs(place[1])))
    things = [place for place in nearest if DOOR <= seen[place][0] <= GOAL]
    lava = [place for place in nearest if seen[place][0] == LAVA]
    walls = [place for place in NEIGHBOURS if place in seen and seen[place][0] == WALL]
    blocked = [place for place in nearest if place[1] == 0][:1]
    if not things and blocked and seen[blocked[0]][0] == WALL:
        walls = list(dict.fromkeys([*blocked, *walls]))
    parts = [f"carrying a {_name(held)}"] if held else []
    parts += [f"{_name(seen[place])} {_where(place)}" for place in things[:MAX_THINGS]]
    for name, places in (
        ("lava", [p for p in lava if p in NEIGHBOURS] or lava[:1]),
        ("wall", walls),
    ):
        parts += [f"{name} {' and '.join(map(_where, places))}"] * bool(places)
    facing = [] if direction is None else [f"facing {COMPASS[direction % 4]}"]
    return ", ".join([*(parts or ["nothing near"]), *facing]).capitalize()


def _name(cell: Sequence[int]) -> str:
    kind, colour, state = cell
    if kind == GOAL:
        return OBJECTS[kind]
    return f"{DOOR_STATES[state % 3]} " * (kind == DOOR) + f"{COLOURS[colour]} {OBJECTS[kind]}"


def _where(place: tuple[int, int]) -> str:
    ahead, right = place
    if place in NEIGHBOURS:
        return NEIGHBOURS[place]
    side = f"{abs(right)} to the {'right' if right > 0 else 'left'}"
    return f"{ahead} cells ahead" if not right else f"{ahead} ahead and {side}" if ahead else side
