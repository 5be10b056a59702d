"""A MiniGrid observation as a sketch. The agent is at the bottom, and faces up."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.reporting.drawing.maps import Sketch
from causaltraj.states.words import AGENT, OBJECTS

SYMBOLS = np.array(list("?.#.DKOOGLA"))  # of `OBJECTS`
UP = 3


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
