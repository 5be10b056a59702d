"""Frames as small image files."""

import io
from base64 import b64encode

import numpy as np

from causaltraj.core.types import Array

LONGEST_SIDE = 720
COLOURS = 64


def frame_file(pixels: Array, longest_side: int = LONGEST_SIDE) -> bytes:
    """A PNG with few colours, which is a tenth of the size and suits drawn scenes."""
    from PIL import Image

    if pixels.ndim == 3 and pixels.shape[2] != 3:
        pixels = pixels.mean(axis=int(np.argmin(pixels.shape)))
    if pixels.dtype != np.uint8 or pixels.max() < COLOURS:
        pixels = np.nan_to_num(pixels.astype(float))
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    image = Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.quantize(COLOURS, Image.Quantize.FASTOCTREE if pixels.ndim == 3 else None).save(
        buffer, "png"
    )
    return buffer.getvalue()


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()
