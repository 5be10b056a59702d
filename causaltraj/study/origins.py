"""Refusing results that belong to another log than the report's."""

from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import Log, column
from causaltraj.study.findings import Results


def refuse_foreign_results(log: Log, results: Results) -> None:
    effects = results.effects
    ranking = results.ranking
    curves = results.curves
    ours = log.provenance
    further: dict[str, Any] = {"gate": results.gate, "search for faults": results.faults}
    further |= {"evaluation": results.evaluation, "program": results.program}
    for name, found in further.items():
        if found is None or log.setup.system is None:
            continue
        theirs = found.provenance
        weights = {side.sha256["policy"] for side in (ours, theirs) if "policy" in side.sha256}
        is_alike = found is not results.gate or ours.default_action == theirs.default_action
        if len(weights) > 1 or not is_alike or ours.action_space != theirs.action_space:
            raise InputError(f"The {name} is of another policy or default action than this log.")
        if found is results.faults and ours.keys_clash_with(theirs):
            raise InputError("The faults were found under other bin edges than this log's.")
    if results.interactions and results.interactions.provenance.log_id not in (None, ours.log_id):
        raise InputError("The interactions came from another log. Give this log's own.")
    if results.changes and ours.log_id not in results.changes.provenance.options.get("logs", ()):
        raise InputError("The comparison must be of this log with another: compare LOG_A LOG_B.")
    log_id = log.provenance.log_id
    for name, result in (("effects", effects), ("ranking", ranking)):
        remedy = f"Give the {name} that came from this log."
        states = result.to_frame()["state"]
        for state in states[~states.isin(log.rows.keys) | states.duplicated()].head(1):
            raise InputError(
                f"The state {state!r} of the {name} is listed twice or is not in the log. {remedy}"
            )
        if result.provenance.log_id not in (None, log_id):
            raise InputError(
                f"The {name} came from another log, or from this one before it grew. {remedy}"
            )
    if effects.provenance.log_id is None and not _counts_match(log, effects.to_frame()):
        raise InputError(
            "The effects count other episodes than this log has, so they came from another log. "
            "Give the effects that came from this log."
        )
    origins = {
        i for part in curves for i in (part.provenance.log_id, *part.to_frame().get("log_id", ()))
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
