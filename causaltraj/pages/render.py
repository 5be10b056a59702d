"""Filling the HTML and Markdown templates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from causaltraj.core import text
from causaltraj.core.files import write_atomically
from causaltraj.pages.blocks import Block, Section

if TYPE_CHECKING:
    from jinja2 import Environment

PAGE_SUFFIXES = (".html", ".md")
TEMPLATES = Path(__file__).with_name("templates")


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


def write_page(path: Path, template: Path, **values: Any) -> None:
    """The template can include those beside it, and the shared ones."""
    templates = environment(template.suffix == ".html", template.parent)
    filled = templates.get_template(template.name).render(values)
    write_atomically(path, filled.encode(errors="backslashreplace"))


def write_sections(path: Path, headline: str, sections: Sequence[Section]) -> None:
    template = TEMPLATES / f"sections{path.suffix.lower()}"
    write_page(path, template, headline=headline, sections=sections)


def blocks_html(blocks: Sequence[Block]) -> str:
    """For a notebook, which brings its own style."""
    return environment(is_html=True).get_template("notebook.html").render(blocks=blocks)
