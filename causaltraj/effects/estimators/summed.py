"""`ipw` and `aipw` from sums per state, for large logs and for logs of a policy that samples.

The episode bootstrap is drawn from its own distribution: an arm's mean is normal with its
clustered variance, and its weight beside the pseudo-observations is a gamma variate.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement, islice
from typing import Any, Self

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.control_variates import Adjustment
from causaltraj.effects.diagnostics.coin_check import coin_sums, coin_verdict
from causaltraj.effects.fit import Fit, Options, arm_status
from causaltraj.effects.inference.bootstrap import intervals, tail_weight
from causaltraj.effects.inference.contrast import (
    Contrast,
    arm_means,
    arm_sums,
    group_means,
    residuals,
)
from causaltraj.effects.state_sums import sum_log
from causaltraj.effects.weights import action_keys, arm_weights, is_held_out
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.large import LargeLog, chunk_log
from causaltraj.logs.log import Log, cut_note
from causaltraj.logs.rows import Rows
from causaltraj.stats.paired import t_test
from causaltraj.stats.randomization import normal_p_values

PAIRS = list(combinations_with_replacement(range(4), 2))
POOR_OVERLAP = "poor_overlap"
MIN_TRIES = 2  # of each action
MIN_EFFECTIVE_EPISODES = 5
# The default's weights must average this much, unless chance explains the shortfall.
MIN_MEAN_WEIGHT = 0.9
OVERLAP_NOTE = (
    "In {:,} states the logger almost never tried some action, so they have the status "
    "poor_overlap and no estimate."
)


def summed_fit(log: Log, options: Options, is_adjusted: bool) -> Fit:
    discount = options.return_discount
    pilot = log.pilot
    # It keeps sums of squares from cancelling.
    shift = float(pilot.rows.returns_onward(discount).mean())
    first = later = partial(_outcome, discount, shift, None)
    if is_adjusted and isinstance(log, LargeLog):  # No chunk is adjusted by a model that saw it.
        later = partial(_outcome, discount, shift, Adjustment.fit(pilot, discount))
        for second in islice((chunk for span in log.spans for chunk in span(False)), 1, 2):
            adjustment = Adjustment.fit(chunk_log(log.setup, second), discount)
            first = partial(_outcome, discount, shift, adjustment)
    found = sum_log(log, partial(_sums, discount, later), options, partial(_sums, discount, first))
    sums = found.sums
    contrast = SummedContrast.of(sums)

    n_policy, n_default = sums["episodes"].T
    status = arm_status(n_policy, n_default, contrast.possible)
    notes = (*contrast.notes, *map(cut_note, sums["cuts"].index[-1:]))
    if is_sampled := log.design == SAMPLED:
        n_actions = log.setup.experiment.actions or 1
        is_poor = (n_default > 0) & ~_has_overlap(contrast, found.keys, n_actions)
        status[is_poor] = POOR_OVERLAP
        notes += _overlap_notes(sums["tries"], int(is_poor.sum()), n_actions)
    usable = status == "ok"
    return Fit(
        keys=found.keys.to_numpy(),
        effect=contrast.effects(),
        status=status,
        n_policy=n_policy,
        n_default=n_default,
        estimand=log.setup.experiment.design.estimand,
        discount=discount,
        reweighted=_cannot_reweight,
        visits=sums["moments"][:, 0] / sums["held_out_starts"].sum(),
        means=contrast.means() + shift,
        uncertainty=contrast.intervals(usable, options, is_sampled) if options.resamples else {},
        notes=notes,
        details={"coin_check": coin_verdict(sums), "return_ranges": sums["return_ranges"]},
    )


def _outcome(discount: float, shift: float, adjustment: Adjustment | None, log: Log) -> Array:
    luck = 0 if adjustment is None else adjustment.luck(log, discount)
    return log.rows.returns_onward(discount) - shift - luck


def contrast_sums(rows: Rows, weights: Array, outcome: Array) -> dict[str, Any]:
    """All that a `SummedContrast` needs, from [arms, rows] weights."""
    arms, sums = arm_sums(rows.episode, rows.state, weights, outcome, rows.n_states)
    # A chunk's tails count by its share of the variance.
    residual = residuals(np.nan_to_num(arm_means(sums)), rows.state, weights, outcome)
    sums["tails"] = (
        pd.Series([tail_weight(residual) if len(residual) else 0, 1.0]) * (residual**2).sum()
    )
    # The products of an episode's weights and weighted outcomes give the clustered variances.
    parts = [arm.weights for arm in arms] + [arm.totals for arm in arms]
    sums["products"] = np.column_stack([(parts[a] * parts[b]).sum(axis=1) for a, b in PAIRS])
    return sums


def _sums(discount: float, outcome_of: Callable[[Log], Array], log: Log) -> dict[str, Any]:
    rows = log.rows
    weights = arm_weights(log)
    sums = contrast_sums(rows, weights, outcome_of(log))
    sums["held_out_starts"] = np.bincount(rows.state, rows.first & is_held_out(log), rows.n_states)
    if log.design == SAMPLED:
        taken = pd.DataFrame({"state": rows.keys[rows.state], "action": action_keys(log)})
        sums["tries"] = taken[weights.any(axis=0)].value_counts(sort=False)
    returns = rows.returns_onward(discount)
    sums["return_ranges"] = np.tile([returns.min(), returns.max()], (rows.n_states, 1))
    is_cut = "cut_short" in log.episodes and log.episodes["cut_short"].any()
    sums["cuts"] = pd.Series(1, [int(rows.step.max()) + 1] * int(is_cut))  # by the step limit
    return sums | coin_sums(log)


def _cannot_reweight(counts: Array) -> Array:
    raise RuntimeError("Sums per state cannot be reweighted by episode.")


class SummedContrast(Contrast):
    @classmethod
    def of(cls, sums: dict[str, Any]) -> Self:
        weighted_tails, all_squares = sums["tails"]
        tails = weighted_tails / all_squares if all_squares else 0.0
        count, _, squares = sums["moments"].T
        centre = group_means(sums)
        variance = np.maximum(squares / np.maximum(count, 1) - centre**2, 0)
        least, most = sums["ranges"].T - centre
        return cls(sums, variance, tails, np.array([least.min(), most.max()]))

    def _product(self, a: int, b: int) -> Array:
        return self.sums["products"][:, PAIRS.index((min(a, b), max(a, b)))]

    def covariance(self, first: int, second: int) -> Array:
        """[states] Of two arms' means, clustered by episode."""
        weights = self.sums["weights"]
        means = np.nan_to_num(self.means())
        centred = (
            self._product(2 + first, 2 + second)
            - means[first] * self._product(first, 2 + second)
            - means[second] * self._product(second, 2 + first)
            + means[first] * means[second] * self._product(first, second)
        )
        return centred / np.maximum(weights[:, first] * weights[:, second], 1e-300)

    def effective_episodes(self) -> Array:
        """[states, arms] Kish's number of equally weighted episodes."""
        squares = np.column_stack([self._product(0, 0), self._product(1, 1)])
        return self.sums["weights"] ** 2 / np.maximum(squares, 1e-300)

    def intervals(self, usable: Array, options: Options, is_sampled: bool) -> dict[str, Array]:
        sums = self.sums
        effective = np.maximum(self.effective_episodes(), 1)
        n_draws = effective if is_sampled else sums["episodes"]
        ends, shares = self.pseudo_observations(n_draws.sum(axis=1))
        sizes = sums["episodes"] / shares
        if is_sampled:  # An outcome that has not come up would have a large importance weight.
            sizes = sums["weights"] ** 2 / np.maximum(sums["squared_weights"], 1e-300)
        means = self.means()
        errors = np.sqrt(np.maximum([self.covariance(0, 0), self.covariance(1, 1)], 0)).T
        correlation = self.covariance(0, 1) / np.maximum(errors.prod(axis=1), 1e-300)
        rho = correlation[usable, None].clip(-1, 1)
        errors *= np.sqrt(effective / (effective + 1))

        def draw(counts: Array, rng: np.random.Generator) -> Array:
            shape = usable.sum(), counts.shape[1]
            first, other = rng.standard_normal((2, *shape))
            drawn = []
            for arm, noise in enumerate([first, rho * first + np.sqrt(1 - rho**2) * other]):
                n = effective[usable, arm, None]
                weight = rng.gamma(n, size=shape) * sizes[usable, arm, None] / n
                mean = means[arm, usable, None] + errors[usable, arm, None] * noise
                pseudo = rng.gamma(0.5, size=(2, shape[1]))
                total = weight * mean + ends[usable] @ pseudo
                drawn.append(total / (weight + pseudo.sum(axis=0)))
            return drawn[0] - drawn[1]

        effect = self.effects()
        columns = intervals(draw, effect, usable, 1, options)
        # Student's t stands in for the randomization test where an arm is thin.
        degrees = np.maximum(effective.min(axis=1) - 1, 0.5)
        student = t_test(effect, columns["std_error"], degrees, options.level)["p_value"]
        pooled = 0 if is_sampled else normal_p_values(effect, self.null_error(self.variance))
        return columns | {"p_value": np.fmax(columns["p_value"], np.fmax(student, pooled))}


def _has_overlap(contrast: SummedContrast, keys: pd.Index, n_actions: int) -> Array:
    sums = contrast.sums
    tried = (sums["tries"] >= MIN_TRIES).groupby(level="state").sum().reindex(keys, fill_value=0)
    n_rows = np.maximum(sums["moments"][:, 0], 1)
    mean = sums["weights"][:, 1] / n_rows
    error = np.sqrt(np.maximum(sums["squared_weights"][:, 1] / n_rows - mean**2, 0) / n_rows)
    is_enough = contrast.effective_episodes().min(axis=1) >= MIN_EFFECTIVE_EPISODES
    return (tried.to_numpy() == n_actions) & is_enough & (mean + 2 * error >= MIN_MEAN_WEIGHT)


def _overlap_notes(tries: pd.Series, n_poor: int, n_actions: int) -> tuple[str, ...]:
    n_seen = tries.index.get_level_values("action").nunique()
    if n_seen < n_actions:
        return (
            f"Only {n_seen:,} of the {n_actions:,} actions occur in the log, so no state has an "
            "estimate. Check the number that was given to convert --actions.",
        )
    return (OVERLAP_NOTE.format(n_poor),) * bool(n_poor)
