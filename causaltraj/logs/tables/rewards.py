"""A user's column of rewards, or of whole episodes' outcomes."""

import pandas as pd

from causaltraj.core.errors import warn
from causaltraj.core.reading import cells

BLANKS = ("", "na", "nan", "none", "null")
NAME_OUTCOME = "name it as the episode's outcome: convert --column outcome={}"


def _is_blank(values: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(values):
        return values.isna()
    return values.isna() | values.astype(str).str.strip().str.lower().isin(BLANKS)


def checked_rewards(values: pd.Series, mark: str | None, episode: pd.Series) -> pd.Series:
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


def outcome_as_rewards(values: pd.Series, mark: str | None, steps: pd.DataFrame) -> pd.Series:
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
