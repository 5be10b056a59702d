"""The coverage of each kind of interval that verbs print for episodes, at its smallest sample."""

import argparse

import numpy as np

from causaltraj.stats import intervals, recovery, sequential
from causaltraj.verbs.explain.outlook import MEASURING_REPLICATES

LEVEL = 0.95
# By name: how n returns are drawn, and their mean.
RETURNS = {
    "0 or 1, even": (lambda rng, n: 1.0 * (rng.random(n) < 0.5), 0.5),
    "0 or 1, lopsided": (lambda rng, n: 1.0 * (rng.random(n) < 0.9), 0.9),
    "0 or nearly 1": (lambda rng, n: (rng.random(n) < 0.9) * rng.uniform(0.9, 1, n), 0.855),
    "lognormal": (lambda rng, n: rng.lognormal(0, 1, n), np.exp(0.5)),
}
N = intervals.MIN_EPISODES


def of_mean(rng, draw, mean):
    return intervals.mean_interval(draw(rng, N), LEVEL), mean


def of_gain(rng, draw, mean):
    return intervals.difference_interval(draw(rng, N) - 0.5 * draw(rng, N), LEVEL), mean / 2


def of_unpaired_gain(rng, draw, mean):
    return intervals.unpaired_interval(0.5 * draw(rng, N), draw(rng, N), LEVEL), mean / 2


def of_verdict(rng, draw, mean):
    sides = draw(rng, N), 0.5 * draw(rng, N)
    return sequential.return_bounds(sides[0] - sides[1], np.ptp(sides)), mean / 2


def of_share(rng, draw, mean):
    """The simpler policy plays as the whole one does, but for a fifth of the episodes."""
    n = recovery.MIN_EPISODES
    own = draw(rng, n)
    shares = recovery.Recovery(own, np.zeros(n), LEVEL, int(rng.integers(2**31)))
    return shares.interval(own * (rng.random(n) < 0.8)), 0.8


def of_outlook(rng, draw, mean):
    """Other forks and episodes have shown the range, here forty of them."""
    values = draw(rng, MEASURING_REPLICATES)
    known = np.r_[values, draw(rng, 40)]
    bounds = intervals.bounded_interval(values, known.min(), known.max(), LEVEL)
    return bounds if np.ptp(known) else intervals.NO_INTERVAL, mean


KINDS = {
    "mean return": of_mean,
    "paired gain": of_gain,
    "unpaired gain": of_unpaired_gain,
    "verdict": of_verdict,
    "share of the lead": of_share,
    "outlook": of_outlook,
}


def coverage(kind, returns, runs):
    """Among the samples that get an interval."""
    rng = np.random.default_rng(0)
    found = [KINDS[kind](rng, *RETURNS[returns]) for _ in range(runs)]
    return np.mean([low <= truth <= high for (low, high), truth in found if not np.isnan(low)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4000)
    runs = parser.parse_args().runs
    print("", *RETURNS, sep=" | ")
    for kind in KINDS:
        print(kind, *(f"{coverage(kind, name, runs):.1%}" for name in RETURNS), sep=" | ")


if __name__ == "__main__":
    main()
