"""Where a gain or a loss comes from: which endings moved, and which did not."""

import math
from collections import Counter
from collections.abc import Container

import numpy as np
from scipy import special

from causaltraj.core.text import listed, percent, rate_words
from causaltraj.stats.intervals import rise_score
from causaltraj.stats.performance import share_of_episodes
from causaltraj.trials.result import ERROR_RATE, TrialResult

MAX_ENDINGS = 5
CLEAR = special.ndtri(1 - ERROR_RATE / 2)


def remaining_sentences(result: TrialResult) -> list[str]:
    """If there are failures, and the patches did not clearly make them fewer."""
    before, after = result.before.failed == 1, result.after.failed == 1
    if not after.any() or rise_score(1 * before - after, 0) > CLEAR:
        return []
    return [
        "The failures remain, with no clear fall: with the confirmed patches it fails in "
        f"{share_of_episodes(after.mean())}, against {rate_words(before.mean())} without."
    ]


def source_sentences(result: TrialResult, clear: Container[str] | None = None) -> list[str]:
    """The shift is each ending's change of rate, times its mean return (Kitagawa, 1955).

    `clear` has the endings that moved, if another test has settled that.
    """
    if not len(result):
        return []
    before, after = result.before, result.after
    labels = np.r_[before.labels, after.labels]
    returns = np.r_[before.returns, after.returns]
    counts = Counter[str](labels)
    gain = float(result.gains.mean())
    noun, way = ("gain", "higher") if gain >= 0 else ("loss", "lower")
    if len(counts) < 2:
        return [
            f"No ending moved: all episodes end as “{own}”, with a {way} return." for own in counts
        ]
    moved: list[str] = []
    stayed: list[str] = []
    shift = 0.0
    for place, (label, _) in enumerate(counts.most_common()):
        had, has = before.labels == label, after.labels == label
        shift += float(
            (has.mean() - had.mean()) * (returns[labels == label].mean() - returns.mean())
        )
        words = f"“{label}” from {rate_words(had.mean())} to {rate_words(has.mean())}"
        if place < MAX_ENDINGS:
            has_moved = (
                abs(rise_score(1 * has - had, 0)) > CLEAR if clear is None else label in clear
            )
            (moved if has_moved else stayed).append(words)
    if not moved or not math.isfinite(shift):
        return [f"No ending clearly moved. These changes could be luck: {listed(stayed)}."]
    share = shift / gain if gain else 0
    part = (
        f" About {percent(round(share, 1))} of the {noun} in return goes with the endings, and the "
        f"rest with {way} returns within each ending."
    )
    return [
        f"Endings that moved: {listed(moved)}."
        + f" Not clearly moved: {listed(stayed)}." * bool(stayed)
        + part * (0.05 < share < 0.9)
        + f" The endings account for about all of the {noun} in return." * (share >= 0.9)
    ]
