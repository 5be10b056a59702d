"""A MiniGrid observation as a sketch, with north at the top if the agent knows its direction."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.reporting.drawing.maps import Sketch
from causaltraj.tasks.words import AGENT, OBJECTS

SYMBOLS = np.array(list("?.#.DKOOGLA"))  # of `OBJECTS`
UP = 3


def view_sketch(image: Array, direction: int | None) -> Sketch:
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
