"""An episode on a page: a film, and a strip of its frames that can be printed."""

import io
from collections.abc import Sequence
from functools import partial

import numpy as np

from causaltraj.core.text import listed
from causaltraj.core.types import Array
from causaltraj.pages.blocks import Block, Picture, Pictures
from causaltraj.pages.figures import frame_file

MAX_FRAMES, MILLISECONDS, LAST_MILLISECONDS = 60, 80, 1500
STRIP_SHARES = (0, 0.5, 0.85, 1)  # of the episode. It ends in what matters.
FILM_SIDE, STRIP_SIDE = 340, 170
PLAYS = 5


def film_blocks(name: str, frames: Sequence[Array], caption: str) -> list[Block]:
    """None where the simulator shows no frames."""
    if not len(frames):
        return []
    steps = list(dict.fromkeys(round(share * (len(frames) - 1)) for share in STRIP_SHARES))
    strip = [
        Picture(
            f"{name}-{step}", f"After {step} steps", partial(frame_file, frames[step], STRIP_SIDE)
        )
        for step in steps
    ]
    return [
        Pictures([Picture(name, "A film of the episode", partial(_animated, frames))], caption),
        Pictures(strip, f"The same episode after {listed(list(map(str, steps)))} steps."),
    ]


def _animated(frames: Sequence[Array]) -> bytes:
    from PIL import Image

    steps = np.unique(np.linspace(0, len(frames) - 1, MAX_FRAMES).round().astype(int))
    first, *others = (
        Image.open(io.BytesIO(frame_file(frames[step], FILM_SIDE))).convert("RGB") for step in steps
    )
    buffer = io.BytesIO()
    durations = [MILLISECONDS] * len(others) + [LAST_MILLISECONDS]
    first.save(buffer, "png", save_all=True, append_images=others, duration=durations, loop=PLAYS)
    return buffer.getvalue()
