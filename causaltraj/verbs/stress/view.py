"""`Limits` in words, tables and plots. The first sentence is the answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.provenance import FINDINGS, METHOD, PARTS
from causaltraj.core.text import (
    counted,
    listed,
    number,
    number_text,
    percent,
    rate_words,
    rough,
    short,
)
from causaltraj.edits.disturbances import BIAS, DELAY, DROPOUT, GAIN, NOISE, VARY
from causaltraj.edits.targets import ACTION, OBSERVATION
from causaltraj.pages.blocks import (
    Block,
    Bullets,
    Heading,
    Page,
    Pictures,
    Section,
    Table,
    Text,
    bullets_under,
)
from causaltraj.pages.figures import (
    BLUE,
    GREY,
    INK,
    LITERAL,
    MAX_BARS,
    VERMILION,
    chart,
    new_figure,
    tidy,
)
from causaltraj.pages.films import film_blocks
from causaltraj.stats.performance import Performance, failing_words
from causaltraj.stats.sequential import UNDECIDED, WORSE
from causaltraj.verbs.stress.statuses import BREAKS, HELD, NOT_REACHED, UNSETTLED
from causaltraj.verbs.stress.stressors import CHANCE, KIND_ORDER, OWN_UNITS, STEPS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.stress.limits import Curve, Limits, StressDetails
    from causaltraj.verbs.stress.search import Search

PARTS_TITLE = "The weakest part for each kind"
MAX_NAMED = 4
MAX_PRINTED = 40
DISTORTION = (
    "Limits are ordered by distortion: how far the disturbance moves the numbers that it touches, "
    "in their standard deviations (sd) under the undisturbed policy. A policy that breaks under "
    "little distortion is brittle there."
)


def printed(limits: Limits) -> list[Block]:
    table = limits.to_frame()
    tried = table[table["status"] != NOT_REACHED]
    # A keyword or a constant has no distortion, and so comes last however little it bears.
    is_shown = (np.arange(len(tried)) < MAX_PRINTED) | tried["distortion"].isna() & (
        tried["status"] == BREAKS
    )
    more = [Text(f"The file that --out writes has all {len(tried):,} rows.")]
    return [
        Text(limits._answer),
        *_weak_points(limits),
        Bullets(limits._notes_on(FINDINGS)),
        *bullets_under(PARTS_TITLE, limits._notes_on(PARTS)),
        Heading("Limits"),
        _table(tried[is_shown]),
        *more * (not is_shown.all()),
        *bullets_under("How this was measured", limits._notes_on(METHOD)),
    ]


def page(limits: Limits) -> Page:
    table = limits.to_frame()
    shown = _weak_rows(table, limits.details)
    curves = [
        chart(
            f"curve{n}", f"Harm by the size of {_name(row)}", _curve, own, row, limits.details.loss
        )
        for n, (own, row) in enumerate(shown, 1)
    ]
    overview = Pictures([chart("limits", "The limits and their ranges", plot, limits)], OVERVIEW)
    sections = [
        Section(
            "findings",
            "What breaks it",
            [*_weak_points(limits), Bullets(limits._notes_on(FINDINGS))],
        ),
        Section(
            "chart", "The weakest limits", [overview] * bool(table["distortion"].notna().any())
        ),
        Section("curves", "Dose and response", [Pictures(curves, CURVES)] * bool(curves)),
        Section("film", "A break", _film(limits, [row for _, row in shown[:1]])),
        Section("parts", PARTS_TITLE, [Bullets(limits._notes_on(PARTS))]),
        Section("limits", "All limits", [_table(table)]),
        Section("notes", "How this was measured", [Bullets(limits._notes_on(METHOD), True)]),
    ]
    return Page(limits._answer, sections)


OVERVIEW = (
    "Distortion is how far a disturbance moves the numbers that it touches: the further left, the "
    "less of it breaks the policy. On top, in orange, is the weakest point of each kind. For "
    "delay, dropout and gain that is the smallest size, whatever its distortion."
)
CURVES = (
    "Each dot is the mean of the episodes at one size, and is larger where they are more. The line "
    "is the fit. The policy breaks where that passes the dashed line, and the band is its range. "
    "Harm beyond 125% is drawn there."
)


def _broken(table: pd.DataFrame) -> dict[str, Any]:
    """The rows with a limit, by their disturbances."""
    return {str(row.disturbance): row for row in table[table["status"] == BREAKS].itertuples()}


def _weak_rows(table: pd.DataFrame, details: StressDetails) -> list[tuple[Curve, Any]]:
    broken = _broken(table)
    return [(own, broken[own.disturbance]) for own in details.curves if own.disturbance in broken]


def _weak_points(limits: Limits) -> list[Block]:
    """What each did on fresh episodes, beside the undisturbed policy."""
    usual = limits.details.undisturbed
    rows = [
        [
            _phrase(row) + ", in doubt" * (not row.checked),
            number(row.check_return),
            f"{row.check_episodes:,}",
            percent(row.check_failed),
        ]
        for _, row in _weak_rows(limits.to_frame(), limits.details)
        if row.check_episodes
    ]
    plain = ["no disturbance", usual.mean_text, f"{usual.episodes:,}", rate_words(usual.failed)]
    end = -1 if math.isnan(usual.failed) else None
    header = ["Under", "Return", "Episodes", "Failed"]
    return [Table(header[:end], [row[:end] for row in (plain, *rows)])] if rows[1:] else []


def _film(limits: Limits, rows: Sequence[Any]) -> list[Block]:
    captions = (
        f"The fresh episode that {_phrase(row)} harmed most (seed {row.episode_seed})."
        for row in rows
    )
    frames = limits._film().frames
    return [block for caption in captions for block in film_blocks("break", frames, caption)]


def plot(limits: Limits) -> Figure:
    table = limits.to_frame()
    weak = [own.disturbance for own in limits.details.curves]
    table["is_weak"] = table["disturbance"].isin(weak) & (table["status"] == BREAKS)
    shown = table[table["distortion"] > 0]
    shown = shown.sort_values("is_weak", ascending=False, kind="stable").head(MAX_BARS)
    colours = np.where(shown["is_weak"], VERMILION, BLUE).tolist()
    figure = new_figure(4.8, 1.0 + 0.34 * max(len(shown), 3))
    axes = figure.subplots()
    places = np.arange(len(shown))
    neutral = shown["kind"] == GAIN
    ends = np.sort(np.abs(shown[["ci_low", "ci_high"]].to_numpy().T - neutral.to_numpy()), axis=0)
    # Near the limit, distortion grows about as the size does.
    ends *= (shown["distortion"] / (shown["breaks_at"] - neutral).abs()).to_numpy()
    least = shown["distortion"].min() / 10 if len(shown) else 0.1
    axes.hlines(places, np.maximum(ends[0], least), ends[1], colors=colours, linewidth=1.6)
    axes.scatter(shown["distortion"], places, 28, colours, zorder=3)
    labels = [
        f"{short(row.target, 22)}\n{row.kind} {_size(row, row.breaks_at)}"
        for row in shown.itertuples()
    ]
    axes.set_yticks(places, labels, **LITERAL)
    axes.set(
        xscale="log", xlabel="Distortion at the limit (sd)", ylim=(max(len(shown), 1) - 0.4, -0.6)
    )
    _plain_ticks(axes, 0, 1)
    tidy(axes)
    axes.tick_params(axis="y", labelsize=8)
    return figure


def _curve(curve: Curve, row: Any, loss: float) -> Figure:
    from matplotlib.ticker import PercentFormatter

    figure = new_figure(4.2, 3)
    axes = figure.subplots()
    doses, fitted, band = (
        np.abs(np.subtract(sizes, curve.neutral))
        for sizes in (curve.sizes, curve.fitted_sizes, [row.ci_low, row.ci_high])
    )
    areas = 10 + 70 * np.divide(curve.episodes, max(curve.episodes))
    series = (
        ("lead lost", curve.lost, BLUE, "o"),
        ("added failures", curve.added_failures, VERMILION, "^"),
    )
    for label, harm, colour, marker in (own for own in series if np.any(own[1])):
        axes.scatter(
            doses, np.clip(harm, -0.25, 1.25), areas, colour, marker=marker, label=label, alpha=0.7
        )
    axes.plot(fitted, np.minimum(curve.fitted, 1.25), color=INK, linewidth=1.2)
    axes.axhline(loss, color=GREY, linestyle="--", linewidth=1)
    axes.axvspan(max(band.min(), doses.min() / 1.2), band.max(), color=GREY, alpha=0.2, linewidth=0)
    axes.set(xscale="log", ylabel="Harm")
    axes.set_xlabel("Size" + f" ({row.unit})" * (row.unit != OWN_UNITS))
    axes.set_title(short(_name(row), 44), fontsize=10, **LITERAL)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    _plain_ticks(axes, curve.neutral, -1 if row.direction == "down" else 1)
    axes.legend(fontsize=8, frameon=False)
    tidy(axes)
    return figure


def _plain_ticks(axes: Any, neutral: float, sign: int) -> None:
    """On a logarithmic axis of doses, each labelled with its size."""
    from matplotlib.ticker import LogLocator

    decades = np.ptp(np.log10(axes.get_xlim()))
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1,) if decades > 3 else (1, 3) if decades > 1.5 else (1, 2, 5))
    )
    axes.xaxis.set_major_formatter(lambda dose, _: number(neutral + sign * dose, 6))
    axes.minorticks_off()


def _table(table: pd.DataFrame) -> Table:
    has_baseline = "more_brittle" in table
    rows = [
        [
            _name(row),
            row.disturbance,
            _own_limit(row)
            + (
                (", in doubt" if row.check_episodes else ", unchecked")
                if row.status == BREAKS and not row.checked
                else ""
            ),
            *([_baseline_limit(row) + " (bears more)" * row.more_brittle] if has_baseline else []),
            number(row.distortion, 2) if pd.notna(row.distortion) else "",
        ]
        for row in table.itertuples()
    ]
    header = [
        "What",
        "To go on with --disturb",
        "Breaks at",
        *["The baseline"] * has_baseline,
        "Distortion",
    ]
    return Table(header, rows, len(header) - 1)


def _baseline_limit(row: Any) -> str:
    names = "status", "breaks_at", "ci_low", "ci_high", "tried_to"
    return _limit(row, *(getattr(row, f"baseline_{name}") for name in names))


def _limit(row: Any, status: str, size: float, low: float, high: float, tried_to: float) -> str:
    if status == BREAKS:
        return _size(row, size) + f" ({number_text(low)} to {number_text(high)})" * (low < high)
    if math.isnan(tried_to):
        return status
    return f"held to {_size(row, tried_to)}" + ", unsettled beyond" * (status != HELD)


def _size(row: Any, size: float) -> str:
    if row.unit == STEPS:
        return counted(int(size), "step")
    return number_text(size) + f" {row.unit}" * (
        row.kind in (NOISE, BIAS) and row.unit not in (OWN_UNITS, CHANCE)
    )


def _name(row: Any) -> str:
    what = row.target if row.kind == VARY else f"{row.kind} on {row.target}"
    return what + f", {row.direction}" * bool(row.direction)


def _phrase(row: Any) -> str:
    """The disturbance at its limit, as the subject of a sentence."""
    size = _size(row, row.breaks_at)
    target = {ACTION: "the action", OBSERVATION: "the whole observation"}.get(
        row.target, row.target
    )
    if row.kind == VARY:
        return f"{target} at {size}" + " times its own" * (row.unit != OWN_UNITS)
    if row.kind == NOISE and row.unit == CHANCE:
        return f"a chance of {size} that {target} is random"
    return {
        NOISE: f"noise of {size} on {target}",
        BIAS: f"a bias of {size} on {target}",
        GAIN: f"a factor of {size} on {target}",
        DELAY: f"a delay of {size} on {target}",
        DROPOUT: f"a dropout of {size} on {target}",
    }[row.kind]


def finding_sentences(table: pd.DataFrame, details: StressDetails, search: Search) -> list[str]:
    weak = [row for _, row in _weak_rows(table, details)]
    also = listed([_phrase(row) for row in weak[1:] if row.checked])
    return [
        *_verdict(table, details),
        _weak_point(weak[0], details, "The weakest point is") if weak else _nothing_broke(table),
        *[f"It also breaks under {also}."] * bool(also),
        *(_weak_point(row, details, "It may break under") for row in weak[1:] if not row.checked),
        *_together(details),
        _meaning(details, not math.isnan(search.subjects[0].lead)),
    ]


def _weak_point(row: Any, details: StressDetails, opening: str) -> str:
    ends = f"from {number_text(row.ci_low)} to {number_text(row.ci_high)}"
    text = f"{opening} {_phrase(row)}" + f" (the limit lies {ends})" * (row.ci_low < row.ci_high)
    if not row.check_episodes:
        return f"{text}. No steps were left to check that on fresh episodes."
    usual = details.undisturbed
    fails = f", and {percent(row.check_failed)} {_failed_words(row, usual)}"
    seen = (
        f"{row.check_episodes:,} fresh episodes returned {number(row.check_return)} in place of "
        f"{usual.mean_text}{fails * (row.check_failed > row.plain_failed)}."
    )
    if row.checked:
        return f"{text}. There, {seen}"
    return (
        f"The limit of {_name(row)} is in doubt. The search put it {ends}, but at "
        f"{_size(row, row.breaks_at)} the policy did not break: {seen}"
    )


def _failed_words(row: Any, usual: Performance) -> str:
    if math.isnan(usual.failed):
        return f"had an ending that is taken for a failure, in place of {percent(row.plain_failed)}"
    return f"failed in place of {rate_words(usual.failed)}"


def _nothing_broke(table: pd.DataFrame) -> str:
    if (table["status"] == HELD).all():
        return "Nothing that was tried broke the policy. The table says how far each was taken."
    return "No limit was found, but not all that was asked for could be settled."


def part_sentences(table: pd.DataFrame, details: StressDetails, search: Search) -> Iterator[str]:
    """Among the finest targets that were reached, unless that is told as a weak point."""
    broken = _broken(table)
    told = [own.disturbance for own in details.curves]
    for kind in KIND_ORDER:
        for is_action, what in ((False, "inputs"), (True, "parts of the action")):
            rows = [
                row
                for row in search.rows
                if row.stressor.kind == kind
                and row.stressor.target is not None
                and row.stressor.target.is_action == is_action
                and row.own.search.requests
                and not any(part.own.limit.breaks for part in row.parts)
                and row.stressor.name not in (OBSERVATION, ACTION)
            ]
            ranked = sorted((row for row in rows if row.own.limit.breaks), key=search.weakness)
            found = [broken[str(r.stressor.written(r.own.limit.dose)[0])] for r in ranked]
            is_new = found and (kind == DELAY or found[0].disturbance not in told)
            if is_new and len({row.stressor.name for row in rows}) > 1:
                yield f"Of the {what} that were tried, {_worst(kind, found, details)}"


def _worst(kind: str, rows: Sequence[Any], details: StressDetails) -> str:
    worst = rows[0]
    # Delays are whole steps, so of those that break alike the worst is that which loses most.
    alike = [row for row in rows if kind == DELAY and row.breaks_at == worst.breaks_at]
    worst = min(alike or [worst], key=lambda row: np.nan_to_num(row.check_return, nan=np.inf))
    margin = details.loss * abs(details.undisturbed.mean_return - details.random.mean_return)
    tied = [row.target for row in alike if not row.check_return > worst.check_return + margin]
    names = listed(tied) if tied else worst.target
    verb = "bear" if tied[1:] else "bears"
    if kind in (NOISE, BIAS):  # Their limits have units of their own.
        return f"{names} bears {kind} worst for its spread, with a limit of {_own_limit(worst)}."
    text = f"{names} {verb} {kind} worst, with a limit of {_own_limit(worst)}."
    others = [row for row in rows if row.target not in (worst.target, *tied)]
    return text + "".join(f" Next is {row.target}, at {_own_limit(row)}." for row in others[:1])


def _own_limit(row: Any) -> str:
    return _limit(
        row, *(getattr(row, n) for n in ("status", "breaks_at", "ci_low", "ci_high", "tried_to"))
    )


def _together(details: StressDetails) -> list[str]:
    share, low, high, disturbances = vars(details.together).values()
    if math.isnan(low):
        return []
    if math.isnan(share):
        held = f" It held at {percent(low)} of each." * bool(low)
        return [f"With several disturbances together, the budget found no limit.{held}"]
    if high >= 1 or len(disturbances) < 2:
        return ["Several disturbances together were not shown to break it sooner than one alone."]
    return [
        f"Small doses add up. It breaks at {percent(share)} of each limit ({percent(low)} to "
        f"{percent(high)}) when these act together: {', '.join(disturbances)}."
    ]


def _meaning(details: StressDetails, has_lead: bool) -> str:
    own = details.undisturbed
    lost = f"it has lost {percent(details.loss)} of its lead over random play, or " * has_lead
    return (
        f"Undisturbed, the policy returns {own.return_text}{failing_words(own)}. Random play "
        f"returns {details.random.return_text}. It counts as broken where {lost}its failure "
        f"rate has risen by {100 * details.loss:g} points. A limit lies at that border, so fresh "
        "episodes bear it out if they show half as much harm."
    )


def _verdict(table: pd.DataFrame, details: StressDetails) -> list[str]:
    if details.baseline is None:
        return []
    worse = [
        f"{_phrase(row)} (the baseline: {_baseline_limit(row._replace(baseline_ci_low=math.inf))})"
        for row in table[table["more_brittle"]].itertuples()
    ]
    headline = "The policy is nowhere clearly more brittle than the baseline."
    if details.verdict == WORSE:
        headline = (
            f"The policy is clearly more brittle than the baseline: it breaks under {worse[0]}."
            + f" The baseline bears more in {counted(len(worse) - 1, 'further row')} too."
            * bool(worse[1:])
        )
    elif details.verdict == UNDECIDED:
        headline = "Undecided: the budget did not settle whether the policy is more brittle."
    return [
        headline,
        f"Undisturbed, the baseline returns {details.baseline.return_text}. Each policy's limits "
        "are measured from its own return, so use evaluate to learn which is better. A gap "
        "between two limits is marked only if fresh episodes showed it.",
    ]


def limit_sentences(table: pd.DataFrame, search: Search, budget: int) -> Iterator[str]:
    """What the search did not show."""
    if names := [_name(row) for row in table[table["status"] == HELD].itertuples()]:
        yield f"It held up to the largest size that was tried under {_some(names)}."
    for status, what in ((NOT_REACHED, "The budget did not reach"), (UNSETTLED, "Left unsettled:")):
        if names := [_name(row) for row in table[table["status"] == status].itertuples()]:
            yield (
                f"{what} {_some(names)}. Any of these may break it. Name some with --kind and "
                f"--target, or raise --budget above {rough(budget)} steps."
            )
    if names := [_name(row) for row in _broken(table).values() if not row.checked]:
        yield (
            f"Fresh episodes have not borne out the limit of {_some(names)}. The table says "
            "“unchecked” where the budget left none, and “in doubt” where they showed little harm."
        )
    errors = [
        (own.stressor, *min(own.errors.items()))
        for r in search.rows
        for own in r.ladders
        if own.errors
    ]
    for stressor, dose, message in errors[:1]:
        yield (
            f"{counted(len(errors), 'disturbance')} raised an error from some size on, and went no "
            f"further. With {stressor.written(dose)[0]}: {' '.join(message.split())}"
        )


def _some(names: Sequence[str]) -> str:
    examples = "; ".join(names[:MAX_NAMED]) + "; and more" * (len(names) > MAX_NAMED)
    return f"{counted(len(names), 'disturbance')} ({examples})"


def method_sentences(search: Search, level: float) -> Iterator[str]:
    subject = search.subjects[0]
    for row in search.weak_points()[:1]:
        sample = row.own.search.sample
        yield from subject.guard.watch(sample.plain, sample.disturbed).sentences()
    yield f"{DISTORTION} Ranges are {100 * level:g}% confidence intervals, if harm grows with size."
