"""Matching a user's columns to ours, and giving each its type."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from causaltraj.core.checks import check_choice
from causaltraj.core.errors import InputError, warn
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import plain_name
from causaltraj.logs.schema import ACTION_PROBABILITY, FORK_COLUMNS, OPTIONAL, REQUIRED
from causaltraj.logs.tables.shapes import with_episodes_from_ends

OUR_NAMES = (*REQUIRED, "mutated", *OPTIONAL, *FORK_COLUMNS, ACTION_PROBABILITY)
OUTCOME = "outcome"  # of the whole episode, in place of rewards
BLANKS = ("", "na", "nan", "none", "null")
NAME_OUTCOME = "name it as the episode's outcome: convert --column outcome={}"
COIN_NAMES = {"followed_policy", "mutated"}

ColumnMap = Mapping[str, str | Sequence[str]]


def their_names(columns: ColumnMap) -> dict[str, list[str]]:
    """By our name, the user's columns that hold it."""
    names = {}
    for ours, theirs in columns.items():
        check_choice("column", ours, (*OUR_NAMES, OUTCOME))
        names[ours] = [theirs] if isinstance(theirs, str) else list(theirs)
        if not names[ours] or (len(names[ours]) > 1 and ours not in ("state", "episode")):
            raise InputError(f"Name one column for {ours!r}. Only state and episode take several.")
    return names


def typed_steps(table: pd.DataFrame, names: Mapping[str, list[str]]) -> pd.DataFrame:
    """Our columns with their types, then the user's others. `propensity` may be absent."""
    table = _with_episodes(with_episodes_from_ends(table, names), names)
    found = _locate(table, names)
    one = {ours: table[theirs[0]] for ours, theirs in found.items()}
    mark = cells.decimal_mark(
        [one[name] for name in ("propensity", ACTION_PROBABILITY, "reward", OUTCOME) if name in one]
    )

    steps = pd.DataFrame(index=table.index)
    steps["episode"] = _episode_ids(table[found["episode"]])
    steps["step"] = cells.whole_numbers(one["step"], mark)
    steps["state"] = _joined_keys(table[found["state"]])
    steps["followed_policy"] = _followed(one)
    chances = "propensity", "fork_probability", "fork_weight"
    for name in chances if one.keys() & COIN_NAMES else (*chances, ACTION_PROBABILITY):
        if name in one:
            steps[name] = cells.finite_numbers(one[name], mark)
    if OUTCOME in one:
        if "fork" in one:
            raise InputError("A table with forks needs rewards: each fork has its own outcome.")
        steps["reward"] = _outcome_as_rewards(one[OUTCOME], mark, steps)
    else:
        steps["reward"] = _checked_rewards(one["reward"], mark, steps["episode"])
    for name in ("terminated", "truncated", "forked"):
        if name in one:
            steps[name] = cells.flags(one[name])
    if "fork" in one:
        steps["fork"] = cells.whole_numbers(one["fork"], mark)

    # The parts of a composite state stay, since they can serve as covariates.
    used = {theirs[0] for theirs in found.values() if len(theirs) == 1}
    others: dict[str, pd.Series] = {
        name: one[name]
        for name in ("action", "policy_action", ACTION_PROBABILITY)
        if name in one and name not in steps
    }
    for name in table.columns.difference(list(used), sort=False):
        others[f"their_{name}" if name in OUR_NAMES else name] = table[name]
    return steps.assign(**{name: cells.numbers_if_all(c, mark) for name, c in others.items()})


def _with_episodes(table: pd.DataFrame, names: Mapping[str, list[str]]) -> pd.DataFrame:
    """A log with one decision an episode needs no step, and no episode either."""
    if "step" in table or "step" in names:
        return table
    episode = [plain_name(name) for name in names.get("episode", ["episode"])]
    if set(episode) <= set(table.columns):
        return table if table.duplicated(episode).any() else table.assign(step=0)
    if "episode" in names or not {"state", "reward"} <= {*table.columns, *names}:
        return table
    warn(
        "The table has no columns 'episode' and 'step', so each row is taken as an episode of one "
        "decision. If that is wrong, name yours: convert --column episode=NAME --column step=NAME"
    )
    return table.assign(episode=range(len(table)), step=0)


def _locate(table: pd.DataFrame, names: Mapping[str, list[str]]) -> dict[str, list[str]]:
    present = f"The table's columns are: {', '.join(table.columns[:40]) or 'none'}."
    found = {ours: [plain_name(name) for name in theirs] for ours, theirs in names.items()}
    taken = [name for theirs in found.values() for name in theirs]
    for name in taken:
        if name not in table:
            raise InputError(f"There is no column {name!r}. {present}")
    found = {n: [n] for n in OUR_NAMES if n in table and n not in taken} | found
    if OUTCOME in found:
        if "reward" in names:
            raise InputError("Name a column for reward or for outcome, not for both.")
        found.pop("reward", None)
    elif "reward" not in found and OUTCOME in table:
        found[OUTCOME] = [OUTCOME]
    for name in ("episode", "step", "state", OUTCOME if OUTCOME in found else "reward"):
        if name not in found:
            raise InputError(
                f"There is no column {name!r}. {present} "
                f"Name yours with: convert --column {name}=NAME"
            )
    if not found.keys() & {"followed_policy", "mutated", ACTION_PROBABILITY}:
        raise InputError(
            f"There is no column 'followed_policy' or 'mutated'. {present} Name yours with: "
            "convert --column followed_policy=NAME, or mutated=NAME for the opposite flag. For a "
            "policy that samples, name action_probability=NAME instead."
        )
    return found


def _joined_keys(parts: pd.DataFrame) -> pd.Series:
    texts = [cells.keys(values) for _, values in parts.items()]
    if len(texts) == 1:
        return texts[0]
    # Quoting keeps ("a, b", "c") and ("a", "b, c") apart.
    quoted = [
        text.mask(needs := text.str.contains('[,"]'), text[needs].map(_quoted)) for text in texts
    ]
    return "(" + quoted[0].str.cat(quoted[1:], sep=", ") + ")"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _episode_ids(parts: pd.DataFrame) -> pd.Series:
    """Integers where that loses nothing, so that episodes sort as people expect."""
    first = parts.iloc[:, 0]
    if (
        parts.shape[1] == 1
        and first.dtype in (np.int32, np.int64)
        and first.between(0, 10**17).all()
    ):
        return first.astype("int64")
    text = _joined_keys(parts)
    digits = text.str.removesuffix(".0") if text.str.endswith(".0").all() else text
    return digits.astype("int64") if digits.str.fullmatch(r"0|[1-9][0-9]{0,17}").all() else text


def _followed(columns: Mapping[str, pd.Series]) -> pd.Series:
    if not columns.keys() & COIN_NAMES:  # The logger drew every action itself.
        return pd.Series(True, columns[ACTION_PROBABILITY].index)
    if "followed_policy" not in columns:
        return ~cells.flags(columns["mutated"])
    followed = cells.flags(columns["followed_policy"])
    if "mutated" in columns:
        clash = cells.flags(columns["mutated"]) == followed
        cells.refuse_first(columns["mutated"], clash, "contradicts followed_policy. Keep one.")
    return followed


def _is_blank(values: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(values):
        return values.isna()
    return values.isna() | values.astype(str).str.strip().str.lower().isin(BLANKS)


def _checked_rewards(values: pd.Series, mark: str | None, episode: pd.Series) -> pd.Series:
    remedy = NAME_OUTCOME.format(values.name)
    cells.refuse_first(
        values,
        _is_blank(values),
        "is blank. Write 0 where a step has no reward. If the column has one value for each "
        f"episode, {remedy}",
    )
    rewards = cells.finite_numbers(values, mark)
    spans = rewards.groupby(episode).agg(["min", "max", "size"]).query("size > 1")
    if len(spans) > 2 and (spans["min"] == spans["max"]).all() and spans["min"].nunique() > 1:
        warn(
            f"The column {values.name!r} repeats one value through each episode, and is summed "
            "over the steps. If it is the whole episode's result, that inflates every effect. "
            f"Then {remedy}"
        )
    return rewards


def _outcome_as_rewards(values: pd.Series, mark: str | None, steps: pd.DataFrame) -> pd.Series:
    """The outcome at each episode's last step, and 0 before. It may be repeated or left blank."""
    episode = steps["episode"]
    is_blank = _is_blank(values)
    given = cells.finite_numbers(values[~is_blank], mark).reindex(values.index)
    is_last = steps["step"] == steps["step"].groupby(episode).transform("max")
    # Zeros before the last step stand for blanks.
    stated = given.where(is_last | (given != 0)).groupby(episode)
    outcome = stated.transform("max").fillna(given.groupby(episode).transform("max"))
    cells.refuse_first(values, outcome.isna(), "is blank, as in all rows of its episode.")
    cells.refuse_first(
        values,
        stated.transform("nunique") > 1,
        "is one of several outcomes of its episode. If they are rewards, name the column reward.",
    )
    return outcome.where(is_last, 0.0)
