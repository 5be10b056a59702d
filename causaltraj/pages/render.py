"""Blocks as HTML, Markdown or plain text."""

from __future__ import annotations

import io
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from causaltraj.core import text
from causaltraj.core.calls import Call
from causaltraj.core.files import write_atomically
from causaltraj.core.provenance import Provenance
from causaltraj.core.text import visible
from causaltraj.pages.blocks import (
    Block,
    Bullets,
    Code,
    Commands,
    Heading,
    Page,
    Picture,
    Section,
    Table,
    Text,
)
from causaltraj.pages.figures import data_url
from causaltraj.pages.glossary import glossary

if TYPE_CHECKING:
    from jinja2 import Environment

PAGE_SUFFIXES = (".html", ".md")
TEMPLATES = Path(__file__).with_name("templates")
UNFOLDED_WIDTH = 200
MAX_LINE = 110
# In ASCII, since not every console that calls `print` can show more.
RULED_HEAD = "\n".join(["    ", "    ", " -- ", *["    "] * 5])
TITLES = {
    "policy": "Policy",
    "baseline": "Baseline",
    "reference": "Reference",
    "env": "Environment",
    "trained_in": "Trained in",
}
BLANKS = "A word in capitals stands for an object that was passed in Python. Fill in file.py:name."


class Verbatim(str):
    """Markdown that is finished, and needs no escaping."""


def environment(is_html: bool, folder: Path = TEMPLATES) -> Environment:
    """Every value is escaped for the format unless a template says otherwise."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, TEMPLATES]),
        autoescape=is_html,
        finalize=None if is_html else _markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "number": text.number,
        "percent": text.percent,
        "visible": text.visible,
        "thousands": "{:,}".format,
        "verbatim": Verbatim,
        "code": lambda line: Verbatim("    " + text.visible(line)),
    }
    templates.filters["kind"] = lambda block: type(block).__name__
    return templates


def _markdown(value: Any) -> str:
    return value if isinstance(value, Verbatim) else text.markdown(value)


def write_page(
    path: Path, template: Path, drawn: dict[str, bytes] | None = None, **values: Any
) -> None:
    """The template can include those beside it, and the shared ones.

    Pages that share `drawn` draw each picture once. Markdown's go into a folder beside it.
    """
    pictures = {} if drawn is None else drawn

    def content_of(picture: Picture) -> bytes:
        return pictures.get(picture.name) or pictures.setdefault(picture.name, picture.draw())

    def source(picture: Picture) -> str:
        if path.suffix.lower() == ".html":
            return data_url(content_of(picture))
        image = path.with_name(f"{path.stem}_figures") / f"{picture.name}.png"
        write_atomically(image, content_of(picture))
        return Verbatim(quote(image.relative_to(path.parent).as_posix()))

    templates = environment(template.suffix == ".html", template.parent)
    filled = templates.get_template(template.name).render(values, source=source)
    write_atomically(path, filled.encode(errors="backslashreplace"))


def write_result_page(path: Path, page: Page, origin: Provenance) -> None:
    call = origin.call or Call()
    sections = [section for section in page.sections if any(map(_has_content, section.blocks))]
    template = TEMPLATES / f"sections{path.suffix.lower()}"
    values: Mapping[str, Any] = {}
    if page.player and template.suffix == ".html":
        template, values = page.player.template, page.player.values()
    elif page.player:
        sections.insert(0, page.player.stills)
    sections += glossary(page.answer, sections)
    if line := call.line(path.name) if call.verb else origin.options.get("run"):
        blocks: list[Block] = [*[Text(BLANKS, True)] * call.has_blanks, Commands([line])]
        sections.append(Section("command", "The command that made this", blocks))
    titles = TITLES | ({} if "policy" in call.names else {"env": "Log"})
    names = {titles[role]: name for role, name in call.names.items()}
    if disturbances := call.options.get("disturbances"):
        names["Disturbed by"] = ", ".join(disturbances)
    write_page(path, template, headline=page.answer, names=names, sections=sections, **values)


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Table) else block[0])


def blocks_html(blocks: Sequence[Block]) -> str:
    """For a notebook, which brings its own style."""
    return environment(is_html=True).get_template("notebook.html").render(blocks=blocks)


def blocks_text(blocks: Iterable[Any]) -> str:
    lines = []
    for block in blocks:
        if isinstance(block, Table):
            lines += _table_lines(block)
        elif isinstance(block, Bullets):
            lines += [_wrapped(line, "- ") for line in block.lines]
        elif isinstance(block, Code | Commands):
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
