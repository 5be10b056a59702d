"""Counting a text's rows block by block, so that too many are refused before any is held."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from causaltraj.core.limits import check_rows

BLOCK_CHARACTERS = 2**22


def refuse_many_lines(file: Any, n_above: int) -> None:
    """Of delimited text, whose rows follow so many lines."""
    feeds = returns = 0
    for marks in _unquoted(file, b"\r\n", has_escapes=False):
        feeds += marks.count(b"\n")
        returns += marks.count(b"\r")
        check_rows(max(feeds, returns) - n_above, is_all=False)


def refuse_many_objects(file: Any) -> None:
    """Of JSON, be they in lines or in an array."""
    count = depth = 0
    for marks in filter(None, _unquoted(file, b"{}", has_escapes=True)):
        depths = depth + np.where(np.frombuffer(marks, np.uint8) == ord("{"), 1, -1).cumsum()
        depth = depths[-1]
        count += int(np.count_nonzero(depths == 0))
        check_rows(count, is_all=False)


def _unquoted(file: Any, marks: bytes, has_escapes: bool) -> Iterator[bytes]:
    """These marks, where they stand outside quotes."""
    others = bytes(set(range(256)) - {*marks, *b'"'})
    is_inside = 0
    while text := file.read(BLOCK_CHARACTERS):
        while text.endswith("\\") and (more := file.read(1)):
            text += more
        if has_escapes and "\\" in text:
            text = text.replace("\\\\", "").replace('\\"', "")
        pieces = text.encode().translate(None, others).replace(b'""', b"").split(b'"')
        yield b"".join(pieces[is_inside::2])
        is_inside ^= (len(pieces) - 1) % 2
