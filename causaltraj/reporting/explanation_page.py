"""What the page of an explanation shows."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import pandas as pd

from causaltraj.core.errors import warn
from causaltraj.core.text import listed, number, visible
from causaltraj.core.types import Array
from causaltraj.reporting.drawing.pictures import data_url, frame_file
from causaltraj.verbs.explain.explanation import Explanation, Films
from causaltraj.verbs.explain.margins import MAX_MARGIN

MAX_FRAMES = 600  # of each film, besides those of measured steps
TIGHT_MARGIN = 1
MAX_STRETCHES = 4


def explanation_page(explanation: Explanation) -> dict[str, Any]:
    table = explanation.to_frame()
    for name in ("action", "best_action"):
        table[name] = table[name].astype(str).fillna("").map(explanation.action_name).map(visible)
    words = table.pop("situation")
    table["observation"] = words.where(words != "", table["observation"]).map(visible)
    try:
        films = explanation.film()
    except Exception as error:  # The numbers are worth having without pictures.
        warn(f"The page has no frames, since rendering failed: {error!r}")
        films = Films()
    rescue = explanation.rescue
    measured = table["step"][table[["outlook", "effect"]].notna().any(axis=1)]
    shared = rescue.step if rescue else 0
    return {
        "title": explanation.episode["env"],
        "notes": explanation.notes,
        "level": explanation.provenance.options.get("level", 0.95),
        "margins": margin_sentence(table),
        "rescue": rescue and f"{rescue.words}. This once it returns {number(films.rescued_return)}",
        "data": {
            "steps": json.loads(table.to_json(orient="records")),
            "final": explanation.final_return,
            "lost": explanation.lost,
            "rescue": rescue and [rescue.step, rescue.length],
            "mostMargin": MAX_MARGIN,
            "frames": _pictures(films.original, set(measured[:MAX_FRAMES])),
            "rescuedFrames": _pictures(films.rescued[shared:], set()),
        },
    }


def _pictures(frames: Sequence[Array], wanted: set[int]) -> list[str | None]:
    """A long film keeps only some of its frames, and always the last."""
    kept = {*range(0, len(frames), len(frames) // MAX_FRAMES + 1), len(frames) - 1, *wanted}
    return [data_url(frame_file(frame)) if n in kept else None for n, frame in enumerate(frames)]


def margin_sentence(table: pd.DataFrame) -> str:
    margins = table.dropna(subset="margin").set_index("step")["margin"]
    kinds = {
        f"Tight, with no margin above {TIGHT_MARGIN} shown": margins <= TIGHT_MARGIN,
        f"Safe, with a margin of {MAX_MARGIN} or more": margins >= MAX_MARGIN,
    }
    parts = [f"{name}: {_stretches(flags)}." for name, flags in kinds.items() if flags.any()]
    return " ".join(parts)


def _stretches(flags: pd.Series) -> str:
    runs = (list(own) for is_in, own in groupby(flags.index, flags.__getitem__) if is_in)
    longest = sorted(runs, key=lambda run: run[0] - run[-1])
    names = [_stretch(run) for run in sorted(longest[:MAX_STRETCHES])]
    others = len(longest) - MAX_STRETCHES
    return listed(names + [f"{others} more"] * (others > 0))


def _stretch(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    if len(steps) > steps[-1] - steps[0]:
        return f"steps {steps[0]} to {steps[-1]}"
    return f"the {len(steps)} steps that were measured from {steps[0]} to {steps[-1]}"
