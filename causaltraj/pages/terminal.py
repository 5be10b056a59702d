"""Blocks as plain text, for standard output."""

import io
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from causaltraj.core.text import visible
from causaltraj.pages.blocks import Bullets, Code, Heading, Table

UNFOLDED_WIDTH = 200
MAX_LINE = 110
# In ASCII, since not every console that calls `print` can show more.
RULED_HEAD = "\n".join(["    ", "    ", " -- ", *["    "] * 5])


def blocks_text(blocks: Iterable[Any]) -> str:
    lines = []
    for block in blocks:
        if isinstance(block, Table):
            lines += _table_lines(block)
        elif isinstance(block, Bullets):
            lines += [_wrapped(line, "- ") for line in block.lines]
        elif isinstance(block, Code):
            lines += ["", *block.lines]
        else:
            lines += [""] * isinstance(block, Heading) + [_wrapped(block.text)]
    return "\n".join(lines).rstrip()


def _table_lines(table: Table) -> list[str]:
    from rich.box import Box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text as RichText

    shown = RichTable(box=Box(RULED_HEAD, ascii=True), pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.header):
        side = "left" if index < table.text_columns else "right"
        shown.add_column(RichText(visible(title)), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        shown.add_row(*(RichText(visible(cell)) for cell in row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else UNFOLDED_WIDTH
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(shown)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _wrapped(text: str, first: str = "") -> str:
    width = (
        min(shutil.get_terminal_size().columns, MAX_LINE) if sys.stdout.isatty() else sys.maxsize
    )
    indent = " " * len(first)
    return textwrap.fill(visible(text), width, initial_indent=first, subsequent_indent=indent)
