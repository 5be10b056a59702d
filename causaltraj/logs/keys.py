"""State keys. How a value becomes a key is part of the log format and never changes."""

import json
from collections.abc import Mapping, Set
from enum import Enum
from hashlib import blake2b
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError

LONGEST_READABLE_KEY = 64
LARGEST_READABLE_ARRAY = 16


def key_of(value: Any) -> str:
    """A string as it is; anything else readable if it is small, and a digest if not."""
    if isinstance(value, str):
        if not value:
            raise InputError("The abstraction returned an empty string, which cannot be a key.")
        return str(value)
    text = _text(value)
    is_readable = len(text) <= LONGEST_READABLE_KEY and "\0" not in text
    return text if is_readable else _digest(text.encode())


def _digest(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()


def _text(value: Any) -> str:
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return str(abs(value) if value == 0 else value)  # -0.0 is 0.0
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, np.ndarray):
        if value.size > LARGEST_READABLE_ARRAY and value.dtype.kind in "biuf":
            wide = (value + 0).astype("<f8" if value.dtype.kind == "f" else "<i8")
            return f"\0{value.shape}{_digest(wide.tobytes())}"
        return _text(list(value) if value.ndim else value[()])
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key}={_text(value[key])}' for key in sorted(value, key=str))})"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if value is None or isinstance(value, Enum):
        return str(value)
    raise InputError(
        f"A {type(value).__name__} cannot be a state key, as its text may differ between "
        "processes. Use an abstraction that returns a string, numbers, arrays or tuples of them."
    )
