"""Filling the HTML and Markdown templates."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from causaltraj.core import text
from causaltraj.core.files import write_atomically
from causaltraj.reporting.all_states import all_states
from causaltraj.reporting.drawing.pictures import data_url
from causaltraj.reporting.drawing.style import least_width
from causaltraj.reporting.explanation_page import explanation_page
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import Picture
from causaltraj.reporting.story.evaluation import evaluation_sections
from causaltraj.reporting.story.story import Story, story_of
from causaltraj.verbs.evaluate.evaluation import Evaluation

PAGE_SUFFIXES = (".html", ".md")


class Verbatim(str):
    """Markdown that is finished, and needs no escaping."""


def environment(is_html: bool) -> jinja2.Environment:
    """Every value is escaped for the format unless a template says otherwise."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("causaltraj.reporting"),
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


def write_pages(findings: Findings, *paths: Path) -> Story:
    """Each picture is drawn once, for all the pages."""
    story = story_of(findings)
    drawn = dict[str, bytes]()

    def content_of(picture: Picture) -> bytes:
        return drawn.get(picture.name) or drawn.setdefault(picture.name, picture.draw())

    def source(path: Path, picture: Picture) -> str:
        content = content_of(picture)
        if path.suffix.lower() == ".html":
            return data_url(content)
        image = path.with_name(f"{path.stem}_figures") / f"{picture.name}.png"
        write_atomically(image, content)
        return Verbatim(quote(image.relative_to(path.parent).as_posix()))

    for path in paths:
        is_html = path.suffix.lower() == ".html"
        template = environment(is_html).get_template("report.html" if is_html else "report.md")
        states = all_states(findings) if is_html else None
        filled = template.render(
            story=story,
            source=partial(source, path),
            least_width=lambda picture: least_width(content_of(picture)),
            all_states=states,
        )
        write_atomically(path, filled.encode(errors="backslashreplace"))
    return story


def write_result_page(result: Any, path: Path) -> None:
    """The page of an `Evaluation` or an `Explanation`."""
    suffix = path.suffix.lower()
    values: dict[str, Any]
    if isinstance(result, Evaluation):
        name = f"evaluation{suffix}"
        values = {"headline": "".join(result.notes[:1]), "sections": evaluation_sections(result)}
    else:
        name = "explanation.html"
        values = explanation_page(result)
    filled = environment(suffix == ".html").get_template(name).render(values)
    write_atomically(path, filled.encode(errors="backslashreplace"))


def blocks_html(blocks: Sequence[Any]) -> str:
    """For a notebook, which brings its own style."""
    return environment(is_html=True).get_template("notebook.html").render(blocks=blocks)
