"""Known tasks' observations in words. In MiniGrid's view the agent is at the bottom, facing up."""

import re
from collections.abc import Sequence

import numpy as np

from causaltraj.core.types import Array

COMPASS = ("east", "south", "west", "north")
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
COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
DOOR_STATES = ("open", "closed", "locked")
WALL, DOOR, GOAL, LAVA, AGENT = map(OBJECTS.index, ("wall", "door", "goal", "lava", "agent"))
NEIGHBOURS = {(1, 0): "ahead", (0, -1): "on its left", (0, 1): "on its right"}
MAX_THINGS = 3
TAXI_STOPS = ("red", "green", "yellow", "blue")


def is_view(image: Array) -> bool:
    square = image.ndim == 3 and image.shape[0] == image.shape[1] <= 15 and image.shape[2] == 3
    limits = len(OBJECTS), len(COLOURS), len(DOOR_STATES) + 1
    return bool(square and image.min() >= 0 and (image.max(axis=(0, 1)) < limits).all())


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
    parts += [f"{_name(seen[place])} {place_words(place)}" for place in things[:MAX_THINGS]]
    for name, places in (
        ("lava", [p for p in lava if p in NEIGHBOURS] or lava[:1]),
        ("wall", walls),
    ):
        parts += [f"{name} {' and '.join(map(place_words, places))}"] * bool(places)
    facing = [] if direction is None else [f"facing {COMPASS[direction % 4]}"]
    return ", ".join([*(parts or ["nothing near"]), *facing]).capitalize()


def _name(cell: Sequence[int]) -> str:
    kind, colour, state = cell
    if kind == GOAL:
        return OBJECTS[kind]
    return f"{DOOR_STATES[state % 3]} " * (kind == DOOR) + f"{COLOURS[colour]} {OBJECTS[kind]}"


def place_words(place: tuple[int, int]) -> str:
    ahead, right = place
    if place in NEIGHBOURS:
        return NEIGHBOURS[place]
    side = f"{abs(right)} to the {'right' if right > 0 else 'left'}"
    return f"{ahead} cells ahead" if not right else f"{ahead} ahead and {side}" if ahead else side


def key_words(task: str, key: str) -> str:
    """What the key of a toy-text task's observation stands for. Empty if that is not known."""
    if task.startswith("Taxi") and key.isdigit() and int(key) < 500:
        row, column, passenger, goal = np.unravel_index(int(key), (5, 5, 5, 4))
        place = "aboard" if passenger == len(TAXI_STOPS) else f"at {TAXI_STOPS[passenger]}"
        return (
            f"Taxi in row {row}, column {column}, passenger {place}, bound for {TAXI_STOPS[goal]}"
        )
    if task.startswith("Blackjack") and (hand := re.fullmatch(r"\((\d+), (\d+), (\d)\)", key)):
        return f"Holding {hand[1]}{' with a usable ace' * int(hand[3])}, dealer shows {hand[2]}"
    return ""
