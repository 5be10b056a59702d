"""An `Explanation` as a table, a plot and a page. All point at the account's step."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from causaltraj.core.provenance import FINDINGS, METHOD
from causaltraj.core.text import number, percent, signed, visible
from causaltraj.core.types import Array
from causaltraj.pages.blocks import (
    TOP_ROWS,
    Block,
    Bullets,
    Page,
    Pictures,
    Player,
    Section,
    Table,
    Text,
)
from causaltraj.pages.figures import (
    BLUE,
    GREY,
    INK,
    PAGE_WIDTH,
    VERMILION,
    chart,
    data_url,
    frame_file,
    new_figure,
    tidy,
)
from causaltraj.pages.films import film_blocks
from causaltraj.stats.performance import estimate_text
from causaltraj.verbs.explain.margins import MAX_MARGIN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.explain.explanation import Explanation, Films

PLAYER = Path(__file__).with_name("templates") / "explanation.html"
MAX_FRAMES = 600  # of each film, besides those of measured steps
KEY = (
    "The blue line is the return that is still within reach from a step, by the policy or by a "
    "run of other actions. Dots are the measured steps, and the band is their range. The dotted "
    "line is what the policy alone can expect, and the dashed one is what this episode returned. "
    "Any bars below show the room for error. A step's effect is the return with the policy's "
    "action there, less that with the default action."
)


def printed(explanation: Explanation) -> list[Block]:
    answer, findings = _account(explanation)
    method = Bullets(explanation._notes_on(METHOD))
    return [Text(answer), Bullets(findings), _steps_table(explanation), method]


def page(explanation: Explanation) -> Page:
    answer, findings = _account(explanation)
    films = explanation.film()
    stills: list[Block] = [
        Pictures([chart("outlook", "The return within reach", plot, explanation)]),
        _steps_table(explanation),
    ]
    for name, film, caption in zip(
        films._fields, films, _captions(explanation, films), strict=True
    ):
        stills += film_blocks(name, film.frames, caption)
    method = Bullets([KEY, *explanation._notes_on(METHOD)], True)
    sections = [
        Section("findings", "The evidence", [Bullets(findings)]),
        Section("notes", "How this was measured", [method]),
    ]
    values = partial(_player, explanation, films)
    return Page(answer, sections, Player(PLAYER, values, Section("steps", "Step by step", stills)))


def _account(explanation: Explanation) -> tuple[str, list[str]]:
    """It is the second note, since the first only names the episode."""
    account, *others = explanation._notes_on(FINDINGS) or [""]
    return account, [explanation._answer, *others]


def _cells(explanation: Explanation, row: Any) -> dict[str, str]:
    """What the table and the player say of a step. An empty cell was not measured."""
    rescue = explanation.rescue
    name = explanation.action_name
    better = "none found" * bool(np.isfinite(row.effect))
    if rescue and rescue.step == row.step:
        better = f"{rescue.words} (the rescue)"
    elif (
        rescue
        and rescue.step < row.step < rescue.step + rescue.length
        and row.step <= (explanation.lost or [0, 0])[1]
    ):
        better = f"the rescue goes on from step {rescue.step}"
    elif row.best_gain > 0:
        better = f"{name(row.best_action)}, this once ({signed(row.best_gain)})"
    elif row.outlook > row.policy_outlook + explanation.provenance.options.get("tolerance", 0):
        better = "a run of others did better in the tries"
    margin = f"{row.margin:.0f}{' or more' * (row.margin >= MAX_MARGIN)}" * bool(
        np.isfinite(row.margin)
    )
    end = explanation.episode.get("margins_end", (explanation.lost or [np.inf])[0])
    return {
        "action": name(row.action),
        "better": better,
        "outlook": _estimate(row.outlook, row.outlook_low, row.outlook_high),
        "alone": _estimate(row.policy_outlook, row.outlook_low, row.outlook_high).partition(" ")[0],
        "margin": margin if row.step < end else f"not sought from step {end} on",
        "effect": _estimate(row.effect, row.ci_low, row.ci_high),
        "reward": number(row.reward),
        "observation": row.situation or row.observation,
    }


def _estimate(value: float, low: float, high: float) -> str:
    return estimate_text(value, low, high) if np.isfinite(value) else ""


def _steps_table(explanation: Explanation) -> Table:
    """Around the account's steps, and at others spread over the episode."""
    table = explanation.to_frame().dropna(subset="outlook")
    marked = [*(explanation.lost or ()), *([explanation.rescue.step] if explanation.rescue else ())]
    is_near = table["step"].isin([step + offset for step in marked for offset in (0, 1)])
    places = np.linspace(0, len(table) - 1, min(len(table), TOP_ROWS - is_near.sum())).round()
    titles = {
        "action": "Action",
        "better": "Better action",
        "outlook": "Within reach",
        "alone": "Policy alone",
    }
    titles |= {"margin": "Room for error"} if table["margin"].notna().any() else {}
    rows = [
        [str(row.step), *map(_cells(explanation, row).__getitem__, titles)]
        for row in table[is_near | np.isin(np.arange(len(table)), places)].itertuples()
    ]
    return Table(["Step", *titles.values()], rows, 3)


def _band_words(explanation: Explanation) -> str:
    return "the rescue" if explanation.is_gradual else "lost here"


def plot(explanation: Explanation) -> Figure:
    figure = new_figure(PAGE_WIDTH, 4.2)
    table = explanation.to_frame()
    points = table.dropna(subset="outlook")
    margins = table.dropna(subset="margin")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    band = points["step"], points["outlook_low"], points["outlook_high"]
    upper.fill_between(*band, color=BLUE, alpha=0.18, linewidth=0)
    upper.plot(points["step"], points["outlook"], ".-", color=BLUE, label="within reach")
    upper.plot(points["step"], points["policy_outlook"], ":", color=BLUE, label="policy alone")
    upper.axhline(explanation.final_return, color=GREY, linestyle="--", label="this episode")
    if (lost := explanation.lost) is not None:
        upper.axvspan(
            lost[0] - 0.5, lost[1] + 0.5, color=VERMILION, alpha=0.3, label=_band_words(explanation)
        )
    upper.set(ylabel="Return", xlim=(-0.5, len(table) - 0.5))
    lower.vlines(margins["step"], 0, margins["margin"], GREY)
    lower.plot(margins["step"], margins["margin"], ".", color=INK)
    lower.set(xlabel="Step", ylabel="Room")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    tidy(upper)
    tidy(lower)
    return figure


def _captions(explanation: Explanation, films: Films) -> list[str]:
    rescue = explanation.rescue
    which = "A typical rescue"
    if rescue and explanation.episode.get("saves_by_ending") and rescue.saves < 1:
        which = f"Typical of the {percent(rescue.saves)} of rescues that work"
    return [f"As it was played: {films.original.words}", f"{which}: {films.rescued.words}"]


def _player(explanation: Explanation, films: Films) -> dict[str, Any]:
    table = explanation.to_frame()
    rescue = explanation.rescue
    measured = table["step"][table[["outlook", "effect"]].notna().any(axis=1)]
    drawn = table[["step", "outlook", "outlook_low", "outlook_high", "policy_outlook", "margin"]]
    steps = [
        figures
        | {"texts": {name: visible(text) for name, text in _cells(explanation, row).items()}}
        for figures, row in zip(
            json.loads(drawn.to_json(orient="records")), table.itertuples(), strict=True
        )
    ]
    data = {
        "steps": steps,
        "final": explanation.final_return,
        "lost": explanation.lost,
        "band": _band_words(explanation),
        "rescue": rescue and rescue.step,
        "mostMargin": MAX_MARGIN,
        "frames": _pictures(films.original.frames, set(measured[:MAX_FRAMES])),
        "rescuedFrames": _pictures(films.rescued.frames[rescue.step if rescue else 0 :], set()),
    }
    return {"data": data, "captions": _captions(explanation, films)}


def _pictures(frames: Sequence[Array], wanted: set[int]) -> list[str | None]:
    """A long film keeps only some of its frames, and always the last."""
    kept = {*range(0, len(frames), len(frames) // MAX_FRAMES + 1), len(frames) - 1, *wanted}
    return [data_url(frame_file(frame)) if n in kept else None for n, frame in enumerate(frames)]
