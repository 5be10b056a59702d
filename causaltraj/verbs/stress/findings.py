"""A finished search as a table and its details."""

import math
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.pages.results import table_of
from causaltraj.stats.dose_response import crossing, fitted_curve
from causaltraj.stats.sequential import NO_WORSE, UNDECIDED, WORSE
from causaltraj.verbs.stress.ladders import Ladder
from causaltraj.verbs.stress.limits import BASELINE_COLUMNS, Combined, Curve, Limits, StressDetails
from causaltraj.verbs.stress.search import Row, Search, seems_more_brittle
from causaltraj.verbs.stress.statuses import BREAKS, HELD, NOT_REACHED, STATUSES, UNSETTLED

DIRECTIONS = {-1: "down", 0: "", 1: "up"}


def limits_table(search: Search, has_seeds: bool) -> pd.DataFrame:
    rows = [_row(row, search.distortion(row), has_seeds) for row in search.rows]
    rows.sort(
        key=lambda r: (STATUSES.index(r["status"]), np.nan_to_num(r["distortion"], nan=np.inf))
    )
    has_baseline = len(search.subjects) > 1
    columns = {
        n: k for n, k in Limits._COLUMNS.items() if has_baseline or n not in BASELINE_COLUMNS
    }
    return table_of(rows, columns)


def _row(row: Row, distortion: float, has_seeds: bool) -> dict[str, Any]:
    stressor, ladder = row.stressor, row.own
    check = ladder.check.sample
    shown = stressor.written(ladder.limit.dose if ladder.limit.breaks else ladder.limit.held)
    found = {
        "kind": stressor.kind,
        "target": stressor.name,
        **_sizes(ladder),
        "unit": stressor.unit,
        "episodes": len(ladder.search.sample) + len(check),
        "disturbance": "".join(map(str, shown)),
        "direction": DIRECTIONS[stressor.sign],
        "part_of": stressor.parent.name if stressor.parent else "",
        "distortion": distortion,
        "checked": ladder.is_checked,
        "check_episodes": len(check),
        "more_brittle": row.is_more_brittle,
    }
    if len(check):
        found["check_return"] = check.disturbed.returns.mean()
        failures = ladder.subject.failures(check)
        found["check_failed"] = failures.after.mean()
        found["plain_failed"] = failures.before.mean()
        found["episode_seed"] = worst_seed(ladder).reset if has_seeds else None
    for other in row.ladders[1:]:
        found |= {f"baseline_{name}": value for name, value in _sizes(other).items()}
    return found


def worst_seed(ladder: Ladder) -> Any:
    """Of the check's episode that the disturbance harmed most."""
    check = ladder.check.sample
    return check.seeds[int(ladder.subject.excess(check).sum(axis=0).argmax())]


def _sizes(ladder: Ladder) -> dict[str, Any]:
    stressor, limit, doses = ladder.stressor, ladder.limit, ladder.search.sample.doses
    if not limit.breaks:
        status = HELD if ladder.has_held else UNSETTLED if ladder.search.requests else NOT_REACHED
        held = 0 if len(ladder.doubted) else limit.held
        return {"status": status, "tried_to": stressor.size(held or math.nan)}
    least = ladder.doubted.min(initial=limit.held + stressor.is_whole)
    low, high = sorted(map(stressor.size, (least, limit.broke)))
    return {
        "status": BREAKS,
        "breaks_at": stressor.size(limit.dose),
        "ci_low": low,
        "ci_high": high,
        "tried_to": stressor.size(doses.max()),
    }


def details_of(search: Search) -> StressDetails:
    subject, *others = search.subjects
    own, random = subject.searching.sides()
    return StressDetails(
        subject.loss,
        own.performance(subject.level),
        next((other.searching.sides()[0].performance(subject.level) for other in others), None),
        random.performance(subject.level),
        [_curve(row.own) for row in search.weak_points()],
        _combined(search.together),
        _verdict(search) if others else None,
    )


def _curve(ladder: Ladder) -> Curve:
    stressor, sample, loss = ladder.stressor, ladder.search.sample, ladder.subject.loss
    excess = ladder.subject.excess(sample)
    doses, place, counts = np.unique(sample.doses, return_inverse=True, return_counts=True)
    failures, *lost = (
        (np.bincount(place, own) / counts + loss).round(9).tolist() for own in excess
    )
    first = min(excess, key=lambda own: crossing(sample.doses, own, -loss))
    points, heights = fitted_curve(sample.doses, first, -loss)
    return Curve(
        str(stressor.written(ladder.limit.dose)[0]),
        float(stressor.neutral),
        list(map(stressor.size, doses)),
        counts.tolist(),
        lost[0] if lost else [],
        failures,
        list(map(stressor.size, points[1:])),
        (heights[1:] + loss).tolist(),
    )


def _combined(ladder: Ladder | None) -> Combined:
    if ladder is None:
        return Combined()
    limit = ladder.limit
    if not (limit.breaks and ladder.is_checked):
        return Combined(ci_low=limit.held)
    written = list(map(str, ladder.stressor.written(limit.dose)))
    return Combined(limit.dose, limit.held, limit.broke, written)


def _verdict(search: Search) -> str:
    """A whole target that was not settled, or a gap that no test bore out, bars a pass."""
    if any(row.is_more_brittle for row in search.rows):
        return WORSE
    whole = (ladder for row in search.rows if row.stressor.parent is None for ladder in row.ladders)
    is_settled = all(ladder.limit.breaks or ladder.has_held for ladder in whole)
    suspects = filter(seems_more_brittle, search.rows)
    has_gap = any(row.own.limit.broke <= row.ladders[1].limit.held for row in suspects)
    return NO_WORSE if is_settled and not has_gap else UNDECIDED
