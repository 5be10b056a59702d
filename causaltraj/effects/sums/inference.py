"""Intervals and tests from sums per state.

The episode bootstrap is drawn from its own distribution: an arm's mean is normal with its
clustered variance, and its weight beside the pseudo-observations is a gamma variate.
"""

from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.effects.fit import Fit, Options, arm_status
from causaltraj.effects.inference.bootstrap import (
    HEAVY_TAILS,
    ends_of,
    intervals,
    pseudo_share,
    widened_for_tails,
)
from causaltraj.effects.sums.state_sums import StateSums
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log
from causaltraj.stats.randomization import normal_p_values

POOR_OVERLAP = "poor_overlap"
MIN_TRIES = 2  # of each action
MIN_EFFECTIVE_EPISODES = 5
# The default's weights must average this much, unless chance explains the shortfall.
MIN_MEAN_WEIGHT = 0.9
OVERLAP_NOTE = (
    "In {:,} states the logger almost never tried some action, so they have the status "
    "poor_overlap and no estimate."
)


def fit_from_sums(
    log: Log, found: StateSums, options: Options, shift: float, tails: tuple[float, Array]
) -> Fit:
    """The outcomes were summed less `shift`. `tails` is their weight and the extreme residuals."""
    sums = found.sums
    means = found.means()
    effect = means[:, 0] - means[:, 1]
    n_policy, n_default = sums["episodes"].T
    possible = np.array([found.ranges[:, 0].min(), found.ranges[:, 1].max()])
    status = arm_status(n_policy, n_default, possible)
    notes = [HEAVY_TAILS] * (tails[0] == 1)
    if log.design == SAMPLED:
        n_actions = log.setup.experiment.actions or 1
        is_poor = (n_default > 0) & ~_has_overlap(found, n_actions)
        status[is_poor] = POOR_OVERLAP
        notes += _overlap_notes(found, int(is_poor.sum()), n_actions)
    uncertainty = {}
    if options.resamples:
        uncertainty = _uncertainty(
            found, status == "ok", possible, tails, options, log.design == SAMPLED
        )
    return Fit(
        effect=effect,
        status=status,
        n_policy=n_policy,
        n_default=n_default,
        estimand=log.setup.experiment.design.estimand,
        discount=options.return_discount,
        reweighted=_cannot_reweight,
        visits=sums["moments"][:, 0] / sums["held_out_starts"].sum(),
        means=(means[:, 0] + shift, means[:, 1] + shift),
        uncertainty=uncertainty,
        notes=tuple(notes),
    )


def _cannot_reweight(counts: Array) -> Array:
    raise RuntimeError("Sums per state cannot be reweighted by episode.")


def _has_overlap(found: StateSums, n_actions: int) -> Array:
    tried = (
        (found.tries >= MIN_TRIES).groupby(level="state").sum().reindex(found.keys, fill_value=0)
    )
    n_rows = np.maximum(found.sums["moments"][:, 0], 1)
    mean = found.sums["totals"][:, 1] / n_rows
    error = np.sqrt(np.maximum(found.sums["squared_weights"][:, 1] / n_rows - mean**2, 0) / n_rows)
    is_enough = found.effective_episodes().min(axis=1) >= MIN_EFFECTIVE_EPISODES
    return (tried.to_numpy() == n_actions) & is_enough & (mean + 2 * error >= MIN_MEAN_WEIGHT)


def _overlap_notes(found: StateSums, n_poor: int, n_actions: int) -> list[str]:
    n_seen = found.tries.index.get_level_values("action").nunique()
    if n_seen < n_actions:
        return [
            f"Only {n_seen:,} of the {n_actions:,} actions occur in the log, so no state has an "
            "estimate. Check the number that was given to convert --actions."
        ]
    return [OVERLAP_NOTE.format(n_poor)] * bool(n_poor)


def _uncertainty(
    found: StateSums,
    usable: Array,
    possible: Array,
    tails: tuple[float, Array],
    options: Options,
    is_sampled: bool,
) -> dict[str, Array]:
    sums = found.sums
    count, total, squares = sums["moments"].T
    centre = total / np.maximum(count, 1)
    variance = np.maximum(squares / np.maximum(count, 1) - centre**2, 0)
    own_ranges = np.where(count[:, None] > 0, found.ranges, possible)
    episodes = np.maximum(sums["episodes"], 1)
    effective = np.maximum(found.effective_episodes(), 1)
    ends = ends_of(own_ranges, possible, (effective if is_sampled else episodes).sum(axis=1))
    ends = widened_for_tails(ends, centre, *tails, possible)
    arms = zip(np.maximum(sums["rows"], 1).T, episodes.T, strict=True)
    shares = np.column_stack(
        [pseudo_share(rows / n, n, np.sqrt(variance), ends) for rows, n in arms]
    )
    # With importance weights, an outcome that has not come up would have a large one.
    sizes = (
        sums["totals"][:, :2] ** 2 / np.maximum(sums["squared_weights"], 1e-300)
        if is_sampled
        else episodes / shares
    )
    means = found.means()
    errors = np.sqrt(np.maximum([found.covariance(0, 0), found.covariance(1, 1)], 0)).T
    correlation = np.clip(found.covariance(0, 1) / np.maximum(errors.prod(axis=1), 1e-300), -1, 1)
    errors *= np.sqrt(effective / (effective + 1))

    def draw(counts: Array, rng: np.random.Generator) -> Array:
        shape = usable.sum(), counts.shape[1]
        first, other = rng.standard_normal((2, *shape))
        rho = correlation[usable, None]
        drawn = []
        for arm, noise in enumerate([first, rho * first + np.sqrt(1 - rho**2) * other]):
            n = effective[usable, arm, None]
            weight = rng.gamma(n, size=shape) * sizes[usable, arm, None] / n
            mean = means[usable, arm, None] + errors[usable, arm, None] * noise
            pseudo = rng.gamma(0.5, size=(2, shape[1]))
            drawn.append((weight * mean + ends[usable] @ pseudo) / (weight + pseudo.sum(axis=0)))
        return drawn[0] - drawn[1]

    effect = means[:, 0] - means[:, 1]
    columns: dict[str, Any] = intervals(draw, effect, usable, 1, options)
    # Student's t stands in for the randomization test where an arm is thin.
    degrees = np.maximum(effective.min(axis=1) - 1, 0.5)
    with np.errstate(invalid="ignore", divide="ignore"):
        student = 2 * special.stdtr(degrees, -np.abs(effect) / columns["std_error"])
        shares = sums["squared_weights"] / sums["totals"][:, :2] ** 2
    pooled = 0 if is_sampled else normal_p_values(effect, np.sqrt(variance * shares.sum(axis=1)))
    return columns | {"p_value": np.fmax(columns["p_value"], np.fmax(student, pooled))}
