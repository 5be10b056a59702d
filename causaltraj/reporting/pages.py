"""Filling the HTML and Markdown templates."""

from base64 import b64encode
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from causaltraj import __version__
from causaltraj.core.files import write_atomically
from causaltraj.reporting import text
from causaltraj.reporting.explanation_page import explanation_page
from causaltraj.reporting.findings import Findings

PAGE_SUFFIXES = (".html", ".md")
TABLE_COLUMNS = ["rank", "state", "action", "effect", "ci_low", "ci_high", "q_value"]
TABLE_COLUMNS += ["n_policy", "n_default", "status"]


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
    templates.globals |= {"interval": text.interval, "version": __version__}
    return templates


def _markdown(value: Any) -> str:
    return value if isinstance(value, Verbatim) else text.markdown(value)


def write_page(findings: Findings, path: Path) -> None:
    page, is_html = findings.page, path.suffix.lower() == ".html"
    sources = {}
    for name, content in page["images"].items():
        if is_html:
            sources[name] = "data:image/png;base64," + b64encode(content).decode()
        else:
            image = path.with_name(f"{path.stem}_figures") / f"{name}.png"
            write_atomically(image, content)
            sources[name] = Verbatim(quote(image.relative_to(path.parent).as_posix()))
    template = environment(is_html).get_template("report.html" if is_html else "report.md")
    rows = _json_rows(findings.states) if is_html else None
    filled = template.render(page, sources=sources, all_states=rows)
    write_atomically(path, filled.encode(errors="backslashreplace"))


def _json_rows(states: pd.DataFrame) -> list[list[Any]]:
    table = states[TABLE_COLUMNS].copy()
    for name in table.select_dtypes(float):
        table[name] = table[name].map(lambda value: float(f"{value:.8g}"))
    return list(table.astype(object).where(table.notna(), None).to_numpy().tolist())


def write_result_page(result: Any, path: Path) -> None:
    """The page of an `Explanation`."""
    filled = environment(True).get_template("explanation.html").render(explanation_page(result))
    write_atomically(path, filled.encode(errors="backslashreplace"))
