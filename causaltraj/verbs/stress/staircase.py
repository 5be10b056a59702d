"""An adaptive staircase: from the episodes so far, the limit, and the doses to play next."""

import math
from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.stats.dose_response import crossing, shown_above, shown_below

DOSES_PER_TURN = 4
STRIDE = 4  # the factor between doses, until the limit is bracketed
NEAR = 2.5  # the same, between the limit and a bound that is still unknown
BEYOND = 2  # the factor above a dose within which harm is taken to grow
SWEEP_EPISODES = 5
RUNGS_PER_DECADE = 48
PLAIN_EPISODES = 32
LUCKY = 0.05  # the share of episodes that shows how much better one can go by chance


def rungs_between(least: float, most: float, are_whole: bool = False) -> Array:
    """Doses of two digits that lie some 5% apart, and `most` itself."""
    powers = np.arange(math.floor(math.log10(least)), math.log10(most), 1 / RUNGS_PER_DECADE)
    rungs = np.array([float(f"{10**power:.2g}") for power in powers])
    rungs = np.unique(rungs.round() if are_whole else rungs)
    return np.r_[rungs[(rungs >= least) & (rungs < most)], most]


class Limit(NamedTuple):
    """In doses. A bound that no test gave is 0 or infinite."""

    crossing: float = math.inf  # of the fitted curve, between the rungs
    dose: float = math.inf  # the lowest rung from there on
    held: float = 0.0  # the highest dose at which the policy was shown to hold
    broke: float = math.inf  # the lowest at which it was shown to break

    def updated(
        self, rungs: Array, doses: Array, excess: Array, loss: float, level: float
    ) -> "Limit":
        """`excess` is [measures, episodes]: the harm beyond `loss`, where 1 is total harm.

        The policy holds only where it does so by every measure.
        """
        # The staircase returns to doses whose tests are near passing, so a longer one is stricter.
        tail = (1 - level) / 2 * min(1, PLAIN_EPISODES / len(doses))
        lowest = np.minimum(np.quantile(excess, LUCKY, axis=1), -loss)
        broke = min(
            shown_above(doses, own, low, tail).min(initial=math.inf)
            for own, low in zip(excess, lowest, strict=True)
        )
        # Far beyond a break, harm may fall again: a very late input is merely a frozen one.
        doses, excess = doses[doses <= BEYOND * broke], excess[:, doses <= BEYOND * broke]
        # What went better by luck could go worse by as much.
        highest = np.maximum(1, -lowest - loss) - loss
        holding = (shown_below(doses, *own, tail) for own in zip(excess, highest, strict=True))
        held = min(own[own < broke].max(initial=0) for own in holding)
        fitted = min(crossing(doses, own, -loss) for own in excess)
        # What was shown stands, until a test refutes it or the fit moves past it.
        if self.held < broke and held < self.broke:
            held = max(held, self.held) if self.held <= fitted else held
            broke = min(broke, self.broke) if fitted <= self.broke else broke
        found = float(np.clip(fitted, held, broke))
        above = rungs[(rungs >= found * (1 - 1e-9)) & (rungs > held)]
        return Limit(found, float(above.min(initial=math.inf)), float(held), float(broke))

    @property
    def breaks(self) -> bool:
        return math.isfinite(self.broke)

    def is_within(self, factor: float, rungs: Array) -> bool:
        """Are the bounds that near each other, or as near as they can be?"""
        is_open = (rungs > self.held) & (rungs < self.broke)
        return self.broke <= factor * self.held or not is_open.any()


def next_doses(limit: Limit, rungs: Array, doses: Array, start: float) -> Array:
    """Two at the limit, and one toward each bound. Until there is a limit, ever larger ones."""
    if math.isinf(limit.dose):
        first = doses.max() if len(doses) else start / STRIDE
        wanted = first * STRIDE ** np.arange(DOSES_PER_TURN, dtype=float)
    else:
        centre = limit.crossing
        lower = math.sqrt(max(limit.held, centre / NEAR**2) * centre)
        upper = math.sqrt(min(limit.broke, centre * NEAR**2) * centre)
        # A broken episode says much, and one that holds little, so the lower bound needs more.
        is_lopsided = limit.held * limit.broke < centre**2
        wanted = np.array([lower, lower if is_lopsided else centre, centre, upper])
    is_open = (rungs > limit.held) & (rungs < limit.broke)
    choices = rungs[is_open] if is_open.any() else rungs
    return choices[np.abs(np.log(choices / wanted[:, None])).argmin(axis=1)]


def doubted_doses(
    limit: Limit, rungs: Array, sweep: Array, doses: Array, excess: Array, is_delay: bool
) -> Array:
    """Harm need not grow with the dose, so holding at one proves nothing of those far below it.

    These looked harmful there. Or they are yet to be tried, and the policy holds at all others.
    A signal that repeats is in phase again later, so below a delay's limit each of the sweep must
    be harmless by a standard error.
    """
    distinct, place, counts = np.unique(doses, return_inverse=True, return_counts=True)
    has_held = limit.held >= rungs[-1]
    means, squares = (
        np.array([np.bincount(place, own**n) / counts for own in excess]) for n in (1, 2)
    )
    errors = np.sqrt(np.maximum(squares - means**2, 0) / counts)
    is_harmful = (means + errors * (is_delay and limit.breaks) > 0).any(axis=0)
    bumps = distinct[is_harmful & (has_held | (BEYOND * distinct < limit.held))]
    wanted = np.unique(rungs[np.abs(np.log(rungs / sweep[:, None])).argmin(axis=1)])
    is_due = has_held | (is_delay & (wanted < limit.held))
    thin = wanted[~np.isin(wanted, distinct[counts >= SWEEP_EPISODES]) & is_due]
    return np.r_[bumps[:1].repeat(DOSES_PER_TURN), thin]
