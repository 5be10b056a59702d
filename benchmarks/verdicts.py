"""How often `evaluate`'s sequential test is wrong, and how many pairs it takes."""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.rollout.outcomes import Outcomes, end_numbers
from causaltraj.simulators.endings import Ending
from causaltraj.stats import sequential
from causaltraj.trials.result import TrialResult
from causaltraj.trials.verdicts import SequentialTest, Tolerances

FAILURE_TOLERANCE = 0.02


def skewed(rng, n, shift):
    return 100 - 20 * rng.lognormal(0, 1, n) + shift, None


def zero_or_one(rng, n, shift):
    returns = 1.0 * (rng.random(n) < 0.9 + shift)
    return returns, returns == 0


def rare_disaster(rng, n, shift):
    """The baseline has none. A policy that loses 2 has one in fifty."""
    is_disaster = rng.random(n) < -shift / 100
    return rng.normal(100, 2, n) - 100 * is_disaster, is_disaster


# By name: how returns are drawn, and the tolerance. Where episodes fail, a policy at that tolerance
# is at the failure rate's too, which is the hardest case.
WORLDS = {
    "skewed": (skewed, 5.0),
    "0 or 1": (zero_or_one, 0.02),
    "one in fifty": (rare_disaster, 2.0),
}


def drawn(returns, failed, n):
    """The first n, as episodes of one step."""
    ends = np.array([end_numbers(Ending("", kind), False, False) for kind in (False, True)])
    kinds = np.zeros(n, int) if failed is None else failed[:n].astype(int)
    steps = returns[None, :n], np.ones((1, n), bool), np.ones(n, int)
    return Outcomes.of_steps(*steps, ends[kinds], np.full(n, "", object))


def sequential_verdict(policy, baseline, tolerance):
    """The verdict and its number of pairs. Each side is its returns and its failures."""
    for n in sequential.looks(len(policy[0])):
        result = TrialResult(drawn(*baseline, n), drawn(*policy, n))
        test = SequentialTest(result, Tolerances(tolerance, FAILURE_TOLERANCE))
        if test.measured_verdict != "undecided":
            break
    return test.measured_verdict, n


def plain_verdict(policy, baseline, tolerance):
    """A t-test of the return at 8, 16, ... pairs, with Bonferroni's correction."""
    sizes = 8 * 2 ** np.arange(int(np.log2(len(policy[0]) / 4)))
    for n in sizes:
        gaps = policy[0][:n] - baseline[0][:n] + tolerance
        margin = stats.t.isf(0.05 / len(sizes), n - 1) * gaps.std(ddof=1) / np.sqrt(n)
        if abs(gaps.mean()) > margin:
            return "no worse" if gaps.mean() > 0 else "worse", n
    return "undecided", n


def simulate(world, loss, runs, test=sequential_verdict, pairs=sequential.MAX_PAIRS):
    """A row for each run, with a policy that loses `loss` tolerances."""
    draw, tolerance = WORLDS[world]
    rng = np.random.default_rng(0)
    found = [
        test(draw(rng, pairs, -loss * tolerance), draw(rng, pairs, 0), tolerance)
        for _ in range(runs)
    ]
    return pd.DataFrame(found, columns=["verdict", "pairs"]).replace("better", "no worse")


def fixed_size(world, loss, power):
    """The pairs at which a one-sided z-test of the return at 5% has that power."""
    draw, tolerance = WORLDS[world]
    rng = np.random.default_rng(1)
    spread = (draw(rng, 10**6, -loss * tolerance)[0] - draw(rng, 10**6, 0)[0]).std()
    quantiles = stats.norm.ppf([0.95, power]).sum()
    return (quantiles * spread / (abs(loss - 1) * tolerance)) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    for world in WORLDS:
        for test in (sequential_verdict, plain_verdict):
            shares = simulate(world, 1, runs, test)["verdict"].value_counts(normalize=True)
            print(f"{world}, at the tolerance, {test.__name__}: {shares.round(3).to_dict()}")
        for loss, right in ((0, "no worse"), (2, "worse"), (10, "worse")):
            table = simulate(world, loss, runs // 4)
            power = min((table["verdict"] == right).mean(), 1 - 4 / runs)
            print(
                f"{world}, losing {loss} tolerances: power {power:.3f}, "
                f"{table['pairs'].mean():,.0f} pairs against {fixed_size(world, loss, power):,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
