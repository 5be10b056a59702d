"""What changed between the logs of two policies, state by state."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.errors import InputError, warn
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.catalogue import study_estimator
from causaltraj.effects.estimate import estimate
from causaltraj.effects.fit import Options
from causaltraj.effects.inference.testing import is_supported
from causaltraj.effects.off_policy.own_return import own_return
from causaltraj.effects.result import Effects
from causaltraj.logs.designs import MUTATING
from causaltraj.logs.log import Log, log_caveats, parent_steps
from causaltraj.logs.policy_actions import action_moments, action_shares, policy_actions
from causaltraj.logs.settings import DEFAULT_POLICY
from causaltraj.pages.results import table_of
from causaltraj.states.catalogue import built_in
from causaltraj.stats.intervals import difference_interval, unpaired_interval
from causaltraj.stats.multiplicity import q_values
from causaltraj.stats.paired import Gain
from causaltraj.verbs.compare.comparison import LOG_COLUMNS, Comparison
from causaltraj.verbs.compare.view import ACTION, LATER_PLAY

# Shifts of the action: from the first on it has changed, and below the second it has not.
MOVED, UNMOVED = 0.25, 0.05
MIN_EPISODES = 10


def compare_logs(
    first: Log, second: Log, estimator: str | None, options: Options, progress: bool
) -> Comparison:
    """Every difference is the second log's figure less the first's."""
    notes = _refuse_other_questions(first, second)
    estimator = estimator or study_estimator(first.design)
    asked = options.asked()
    effects = [
        estimate(log, estimator=estimator, progress=progress, **asked) for log in (first, second)
    ]
    a, b = (_by_state(*both) for both in zip((first, second), effects, strict=True))
    if a["discount"].iloc[0] != b["discount"].iloc[0]:
        raise InputError(f"{estimator} picks another discount for each log. Name one (--discount).")
    if a.index.intersection(b.index).empty:
        raise InputError("The logs share no state. Collect both with the same abstraction.")
    a, b = a.align(b, join="outer", axis=0)
    table = _differences(a, b, options.level).assign(kind="state", state=a.index)
    for name in ("effect", "visits", "action"):
        blank = {"visits": 0.0, "action": ""}.get(name, np.nan)
        table[f"{name}_a"] = a[name].fillna(blank)
        table[f"{name}_b"] = b[name].fillna(blank)
    table["visits_change"] = table["visits_b"] - table["visits_a"]
    table["action_change"], shift = _action_change(first, second)
    table["change"] = _kinds_of_change(table, shift.reindex(table.index))
    table = table.sort_values(["p_value", "visits_b"], ascending=[True, False], kind="stable")
    table = table.sort_values("change", key=lambda change: change != ACTION, kind="stable")
    tested = table["q_value"].dropna()
    if tested.empty:
        raise InputError(
            f"No state has an effect with an interval from {estimator} in both logs. That takes "
            "returns that vary, episodes in both arms, and an estimator that gives intervals."
        )
    # The least q-value is Simes's test that no state's effect differs.
    overall = {"kind": "overall", "n": len(tested), "p_value": tested.min()}
    notes.append("A difference is the figure in the second log (B) less that in the first (A).")
    if first.design in MUTATING:
        alone = (own_return(log, options.level).return_text for log in (first, second))
        texts = [text if text != number(None) else "what its log cannot tell" for text in alone]
        notes.append("Acting alone, A is estimated to return {}, and B {}.".format(*texts))
    notes += [*log_caveats(first), *log_caveats(second)]
    asked |= {"estimators": [estimator], "logs": [log.provenance.log_id for log in (first, second)]}
    rows = [_return_row(first, second, options.level), overall, *table.to_dict("records")]
    return Comparison(table_of(rows, LOG_COLUMNS), first.provenance.of_result(asked, notes))


def _return_row(first: Log, second: Log, level: float) -> dict[str, Any]:
    """Paired where the logs' episodes start from the same resets, and else by Welch's test."""
    a, b = (log.rows.episode_returns() for log in (first, second))
    seeds = [log.episodes.get("seed", pd.Series()).dropna().to_list() for log in (first, second)]
    is_paired = seeds[0] == seeds[1] and len(seeds[0]) == len(a) == len(b)
    gain = Gain.by_student(b - a) if is_paired else Gain.by_welch(a, b)
    low, high = difference_interval(b - a, level) if is_paired else unpaired_interval(a, b, level)
    return {
        "kind": "return",
        "n": min(len(a), len(b)),
        "effect_a": a.mean(),
        "effect_b": b.mean(),
        "difference": gain.mean,
        "std_error": gain.std_error,
        "ci_low": low,
        "ci_high": high,
        "p_value": gain.p_value,
    }


def _kinds_of_change(table: pd.DataFrame, shift: pd.Series) -> Array:
    """A few visits can show other actions by chance, unless each log has just one action there."""
    mixes = table[["action_a", "action_b"]].astype(str)
    is_fixed = ~mixes.apply(lambda mix: mix.str.contains("%|\N{PLUS-MINUS SIGN}")).any(axis=1)
    has_moved = (shift >= MOVED) & (is_fixed | (table["n"] >= MIN_EPISODES))
    is_later = is_supported(table) & (shift < UNMOVED)
    return np.select([has_moved, is_later], [ACTION, LATER_PLAY], "")


def _refuse_other_questions(first: Log, second: Log) -> list[str]:
    """Equal keys must name equal states, and effects mean the same. Gives notes on the rest."""
    a = first.provenance
    b = second.provenance
    is_named = a.abstraction is not None and b.abstraction is not None
    is_built_in = built_in(a.abstraction) or built_in(b.abstraction)
    if a.keys_clash_with(b) or (is_named and is_built_in and a.abstraction != b.abstraction):
        raise InputError(
            f"The logs' abstractions ({a.abstraction} and {b.abstraction}) differ or were fitted "
            "apart, so the same key can name different states. Collect the second log with "
            "--abstraction-from FIRST_LOG (abstraction_from=)."
        )
    settings: dict[str, tuple[Any, ...]] = {"design": (first.design, second.design)}
    if first.design in MUTATING:
        rates = (log.setup.experiment.design.mutation_rate for log in (first, second))
        settings["mutation_rate"] = tuple(rates)
    if is_named:
        defaults = (side.sha256.get(DEFAULT_POLICY, side.default_action) for side in (a, b))
        settings["default_action"] = tuple(defaults)
        settings["action_mask"] = a.action_mask, b.action_mask
    for name, (ours, theirs) in settings.items():
        if ours != theirs and None not in (ours, theirs):
            raise InputError(
                f"The logs differ in their {name.replace('_', ' ')} ({ours} and {theirs}), so "
                "their effects would differ even for one policy. Give both the same "
                f"--{name.replace('_', '-')}."
            )
    notes = []
    systems = (first.setup.system, second.setup.system)
    if is_named and not is_built_in and "abstraction" not in a.sha256.keys() & b.sha256.keys():
        notes.append(
            "The logs name their abstraction but do not hold it, so it is taken to be the same."
        )
    if systems[0] is not None and systems[1] is not None:
        names = ("env", "env_kwargs", "env_seed", "max_steps", "wrappers", "abstraction")
        hashes = {
            role: digest for role, digest in a.sha256.items() if role in ("env", "abstraction")
        }
        if difference := replace(systems[0], sha256=hashes).difference(systems[1], names):
            notes.append(f"More than the policy differs. In the first log, {difference}.")
            warn(notes[-1])
    return notes


def _by_state(log: Log, effects: Effects) -> pd.DataFrame:
    table = effects._table.set_index("state")
    visits = parent_steps(log)["state"].value_counts() / log.rows.n_episodes
    smaller_arm = table[["n_policy", "n_default"]].min(axis=1)
    return table.assign(visits=visits, action=policy_actions(log), n=smaller_arm)


def _differences(a: pd.DataFrame, b: pd.DataFrame, level: float) -> pd.DataFrame:
    """The interval joins the two logs' own, side by side, and so keeps their skew."""
    gap = b["effect"] - a["effect"]
    error = np.hypot(a["std_error"], b["std_error"])
    gap = gap.mask(gap.abs() <= 1e-11 * b["effect"].abs(), 0)
    below = np.hypot(b["effect"] - b["ci_low"], a["ci_high"] - a["effect"])
    above = np.hypot(b["ci_high"] - b["effect"], a["effect"] - a["ci_low"])
    welch = error**4 / sum(side["std_error"] ** 4 / side["n"].clip(lower=1) for side in (a, b))
    # The p-value is the larger of Welch's and the interval's own, so that the two agree.
    reach = below.where(gap > 0, above) / stats.norm.ppf((1 + level) / 2)
    p_value = 2 * np.maximum(
        stats.t.sf((gap.abs() / error).fillna(0), welch.fillna(1)),
        stats.norm.sf((gap.abs() / reach).fillna(0)),
    )
    p_value = np.where(reach.notna(), p_value, np.nan)
    columns = {"difference": gap, "std_error": error, "ci_low": gap - below, "ci_high": gap + above}
    n = np.minimum(a["n"].fillna(0), b["n"].fillna(0))
    return pd.DataFrame(columns | {"n": n, "p_value": p_value, "q_value": q_values(p_value)})


def _action_change(first: Log, second: Log) -> tuple[pd.Series, pd.Series]:
    """By state, the change and its size: both are the share of choices that moved.

    For amounts they are the distance between the means, and that in standard deviations.
    """
    a = action_moments(first)
    b = action_moments(second)
    if a is not None and b is not None:
        distance = np.sqrt(((b[0] - a[0]) ** 2).sum(axis=1, skipna=False))
        spread = np.sqrt(((a[1] ** 2 + b[1] ** 2) / 2).sum(axis=1))
        return distance, distance / spread.clip(lower=1e-6)
    ours, theirs = (
        action_shares(log).set_index(["state", "action"])["share"] for log in (first, second)
    )
    moved = ours.sub(theirs, fill_value=0).abs().groupby("state").sum() / 2
    moved = moved.loc[ours.index.unique(0).intersection(theirs.index.unique(0))]
    return moved, moved
