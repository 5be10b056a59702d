"""The data behind the page's table of all states."""

import math
from typing import Any

from causaltraj.pages.figures import data_url, frame_file
from causaltraj.pages.maps import CELLS
from causaltraj.study.decisions import VERDICTS, evidence_of, tone_of
from causaltraj.study.findings import Findings
from causaltraj.verbs.debug.view import gain_words

THUMBNAIL_SIDE = 240
MAX_PICTURE_BYTES = 1_500_000
FAULT = "confirmed fault"


def all_states(findings: Findings) -> dict[str, Any]:
    """A row has the table's cells, and then what opening it shows."""
    situations = findings.situations
    faults = findings.results.faults
    confirmed = [] if faults is None else list(faults.confirmed_rows.itertuples())
    is_by_state = faults is not None and faults.search.source is None
    mends = {
        fault.state: fault for fault in confirmed if is_by_state and fault.state in findings.ranks
    }
    rows = []
    room = MAX_PICTURE_BYTES
    for row in findings.states.itertuples():
        key = row.state
        picture: Any = situations.sketch(key)
        if picture is None and room > 0 and (image := situations.image(key)) is not None:
            picture = data_url(frame_file(image, THUMBNAIL_SIDE * (3 if findings.has_rules else 1)))
            room -= len(picture)
        verdict = VERDICTS[tone_of(row)] if row.status == "ok" else "no estimate"
        figures = (row.effect, row.ci_low, row.ci_high, row.q_value)
        rows.append(
            [
                row.rank,
                key,
                situations.actions.get(key, ""),
                FAULT if key in mends else verdict,
                *(float(f"{value:.8g}") if math.isfinite(value) else None for value in figures),
                row.n_policy,
                row.n_default,
                situations.words(key),
                f"{evidence_of(row, situations.default)} {situations.numbers(key)}".strip(),
                picture,
                situations.doing(key),
                _mend(mends[key]) if key in mends else "",
            ]
        )
    for fault in confirmed:
        if mends.get(fault.state) is not fault:  # It is in no state of the log.
            blanks = [None] * 6
            rows.append([None, fault.state, "", FAULT, *blanks, "", "", None, "", _mend(fault)])
    return {"rows": rows, "cells": CELLS}


def _mend(fault: Any) -> str:
    return f"{str(fault.change).removesuffix('.')}: {gain_words(fault)}."
