"""Known tasks' observations in words. In MiniGrid's view the agent is at the bottom, facing up."""

import re
from collections.abc import Sequence

import numpy as np

from causaltraj.core.types import Array
from causaltraj.pages.maps import Sketch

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
MINIGRID_VERBS = {
    "left": "turns left",
    "right": "turns right",
    "forward": "moves forward",
    "pickup": "picks up",
    "drop": "drops",
    "toggle": "opens or toggles",
    "done": "says done",
}
SYMBOLS = np.array(list("?.#.DKOOGLA"))  # of `OBJECTS`
UP = 3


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


def view_sketch(image: Array, direction: int | None) -> Sketch:
    """Of a MiniGrid observation, with north at the top if the agent knows its direction."""
    kinds = image[..., 0].T.astype(int)
    side = len(image)
    if (kinds == AGENT).any():  # A full view of the grid marks the agent itself.
        y, x = np.argwhere(kinds == AGENT)[0].tolist()
        pose = x, y, int(image[x, y, 2])
    else:
        facing = UP if direction is None else direction % 4
        kinds[-1, side // 2] = AGENT  # In its own view it is at the bottom, and faces up.
        kinds = np.rot90(kinds, UP - facing)
        y, x = np.argwhere(kinds == AGENT)[0].tolist()
        pose = x, y, facing
    kinds[pose[1], pose[0]] = OBJECTS.index("empty")
    return Sketch("/".join(map("".join, SYMBOLS[kinds].tolist())), *pose)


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


def action_verb(action: str, action_names: Sequence[str]) -> str | None:
    is_minigrid = list(action_names[:3]) == list(MINIGRID_VERBS)[:3]
    return MINIGRID_VERBS.get(action) if is_minigrid else None


def key_words(task: str, key: str) -> str:
    """What the key of a toy-text task's observation stands for. Empty if that is not known."""
    task = re.sub(r".*:|(-v\d+|Env)$", "", task)  # It is an id, or a class's name.
    if task == "Taxi" and key.isdigit() and int(key) < 500:
        row, column, passenger, goal = np.unravel_index(int(key), (5, 5, 5, 4))
        place = "aboard" if passenger == len(TAXI_STOPS) else f"at {TAXI_STOPS[passenger]}"
        return (
            f"Taxi in row {row}, column {column}, passenger {place}, bound for {TAXI_STOPS[goal]}"
        )
    if task == "Blackjack" and (hand := re.fullmatch(r"\((\d+), (\d+), (\d)\)", key)):
        return f"Holding {hand[1]}{' with a usable ace' * int(hand[3])}, dealer shows {hand[2]}"
    return ""
