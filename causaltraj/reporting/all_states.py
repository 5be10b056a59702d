"""The data behind the page's table of all states."""

import math
from typing import Any

from causaltraj.reporting.drawing.maps import CELLS
from causaltraj.reporting.drawing.pictures import data_url, frame_file
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.decisions import VERDICTS, evidence_of, tone_of

THUMBNAIL_SIDE = 240
MAX_PICTURE_BYTES = 1_500_000


def all_states(findings: Findings) -> dict[str, Any]:
    """A row has the table's cells, and then what opening it shows."""
    situations = findings.situations
    rows = []
    room = MAX_PICTURE_BYTES
    for row in findings.states.itertuples():
        key = row.state
        picture: Any = situations.sketch(key)
        if picture is None and room > 0 and (image := situations.image(key)) is not None:
            picture = data_url(frame_file(image, THUMBNAIL_SIDE * (3 if findings.has_rules else 1)))
            room -= len(picture)
        figures = (row.effect, row.ci_low, row.ci_high, row.q_value)
        rows.append(
            [
                row.rank,
                key,
                situations.actions.get(key, ""),
                VERDICTS[tone_of(row)] if row.status == "ok" else "no estimate",
                *(float(f"{value:.8g}") if math.isfinite(value) else None for value in figures),
                row.n_policy,
                row.n_default,
                situations.words(key),
                f"{evidence_of(row, situations.default)} {situations.numbers(key)}".strip(),
                picture,
            ]
        )
    return {"rows": rows, "cells": CELLS}
