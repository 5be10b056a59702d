"""The verb `convert`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from causaltraj.core.checks import (
    as_list,
    check_choice,
    check_count,
    check_feature_names,
    check_share,
    distinct_names,
    names,
)
from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath
from causaltraj.effects.off_policy.draws import NO_ACTIONS, listed_actions
from causaltraj.effects.off_policy.logged import logged_feature_names
from causaltraj.logs.designs import DESIGNS, MUTATING
from causaltraj.logs.joining import joined_logs
from causaltraj.logs.log import Log
from causaltraj.logs.tables.columns import ColumnMap, their_names
from causaltraj.logs.tables.read import is_log, open_source, stored
from causaltraj.logs.tables.recording import TableOptions
from causaltraj.states.catalogue import built_in
from causaltraj.states.rules import Rules

MAX_ACTIONS = 100_000


def convert(
    table: Any,
    *,
    out: AnyPath | None = None,
    columns: ColumnMap | None = None,
    design: str | None = None,
    mutation_rate: float | None = None,
    features: Sequence[str] = (),
    abstraction: str | None = None,
    actions: int | None = None,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
) -> Log:
    """Check your own recording of episodes, and make a log of it.

    Args:
        table: A CSV, Parquet, JSON Lines or .npz file, a DataFrame, a Minari dataset or its folder,
            or a log. A list of several, of one system, becomes one log.
        out: A new folder to store the log in. Without it, the log stays in memory.
        columns: The table's names for our columns, as in `{"state": ["x", "y"], "mutated": "eps"}`.
            A column with one value for each episode is named as `outcome`, in place of `reward`.
        design: How the coins were thrown. By default it is read off the propensities.
        mutation_rate: With `design`, builds the propensities, replacing any that the table has.
        features: Columns with numbers that were known before each action.
        abstraction: `rules` or `rules:N`, to learn the states from the features. That takes a coin
            at every step, or action probabilities.
        actions: How many actions there are, for a table with `action_probability` and no coin.
        feature_names: What rules call the features, in their order.
        action_names: What results call the actions, in the order of their numbers from 0.
    """
    if design is not None:
        check_choice("design", design, DESIGNS)
    if mutation_rate is not None:
        check_share("mutation_rate", mutation_rate)
        if design not in MUTATING:
            raise InputError("A mutation rate builds propensities only with design state or step.")
    if actions is not None:
        check_count("actions", actions, 2, MAX_ACTIONS)
    rules = built_in(abstraction)
    if abstraction is not None and not (
        isinstance(rules, Rules) and abstraction.startswith("rules")
    ):
        raise InputError(
            f"convert learns only rules or rules:N, not {abstraction!r}. For other states, name "
            "their column with --column state=NAME."
        )
    options = TableOptions(
        their_names(columns or {}),
        design,
        mutation_rate,
        names(features),
        actions and int(actions),
        rules is None,
    )
    sources = as_list(table)
    if any(map(is_log, sources)) and options != TableOptions(needs_states=rules is None):
        raise InputError(
            "A log has its columns, design and features already. Leave those options out."
        )
    logs = [open_source(source, options) for source in sources]
    if feature_names or action_names:
        logs = [_named(log, feature_names, action_names) for log in logs]
    if len(logs) == 1 and out is None and rules is None:
        return logs[0]
    setup, parts = joined_logs(logs, keeps_states=rules is None)
    if isinstance(rules, Rules):
        from causaltraj.verbs.convert.log_rules import with_learned_rules

        setup, parts = with_learned_rules(logs, setup, parts, rules)
    return stored(setup, parts, out)


def _named(log: Log, feature_names: Any, action_names: Any) -> Log:
    setup = log.setup
    given: dict[str, Any] = {}
    if feature_names:
        given["feature_names"] = own = distinct_names(feature_names, "Feature")
        check_feature_names(own, logged_feature_names(setup))
    if action_names:
        given["action_names"] = own = distinct_names(action_names, "Action")
        if "action" not in log.pilot.steps:
            raise InputError(NO_ACTIONS)
        keys = listed_actions(log.sample, "Leave out their names.")
        known = {*own, *map(str, range(len(own)))}
        if len(own) != len(keys) if setup.system else not known.issuperset(keys):
            raise InputError(
                f"The names {', '.join(own)} do not fit the actions {', '.join(keys)}. Give "
                "one for each number from 0 on, or list the table's own words."
            )
    if setup.system:
        return replace(log, setup=replace(setup, system=replace(setup.system, **given)))
    return replace(log, setup=replace(setup, provenance=replace(setup.provenance, **given)))
