"""Refusing results that belong to another log than the report's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.effects.result import Effects
from causaltraj.evaluation.curves import Curves
from causaltraj.evaluation.gate import Gate
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import Log, column
from causaltraj.ranking.result import Ranking


def refuse_foreign_results(
    log: Log, effects: Effects, ranking: Ranking, curves: Sequence[Curves], gate: Gate | None
) -> None:
    if gate is not None and log.setup.system is not None:
        ours, theirs = log.provenance, gate.provenance
        weights = {side.sha256["policy"] for side in (ours, theirs) if "policy" in side.sha256}
        is_same = (ours.action_space, ours.default_action) == (
            theirs.action_space,
            theirs.default_action,
        )
        if len(weights) > 1 or not is_same:
            raise InputError("The gate is of another policy or default action than this log.")
    log_id = log.provenance.log_id
    for name, result in (("effects", effects), ("ranking", ranking)):
        remedy, states = f"Give the {name} that came from this log.", result._table["state"]
        for state in states[~states.isin(log.rows.keys) | states.duplicated()].head(1):
            raise InputError(
                f"The state {state!r} of the {name} is listed twice or is not in the log. {remedy}"
            )
        if result.provenance.log_id not in (None, log_id):
            raise InputError(
                f"The {name} came from another log, or from this one before it grew. {remedy}"
            )
    if effects.provenance.log_id is None and not _counts_match(log, effects._table):
        raise InputError(
            "The effects count other episodes than this log has, so they came from another log. "
            "Give the effects that came from this log."
        )
    origins = {
        i for part in curves for i in (part.provenance.log_id, *part._table.get("log_id", ()))
    }
    if origins - {None} and log_id not in origins:
        raise InputError(
            "None of the curves was measured on this log. Give the log that prune had."
        )


def _counts_match(log: Log, effects: pd.DataFrame) -> bool:
    """A table that names no log still shows it, in each state's episodes per arm."""
    rows = log.rows
    forked = column(log, "forked") if log.design in FORKING else np.zeros(len(rows.step), bool)
    state = pd.Index(rows.keys).get_indexer(effects["state"])
    arms = {"n_policy": rows.followed, "n_default": ~rows.followed}
    return all(
        np.array_equal(
            effects[name], rows.episodes_per_state(rows.randomized & arm | forked)[state]
        )
        for name, arm in arms.items()
    )
