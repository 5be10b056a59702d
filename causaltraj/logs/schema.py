"""The columns of a steps table, and the limits on a log's size."""

from os import PathLike
from typing import Any

from numpy.typing import NDArray

from causaltraj.errors import InputError

Array = NDArray[Any]
AnyPath = str | PathLike[str]

REQUIRED = ("episode", "step", "state", "followed_policy", "propensity", "reward")
OPTIONAL = ("action", "policy_action", "terminated", "truncated")
FORK_COLUMNS = ("fork", "forked", "fork_probability", "fork_weight")

MAX_ROWS = 50_000_000
MAX_STATES = 5_000_000
MAX_EPISODES = 10_000_000
MAX_RESAMPLES = 100_000
MAX_STATE_RESAMPLES = 500_000_000


def check_size(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} exceed the limit of {limit:,}. {remedy}")


def check_rows(count: int) -> None:
    check_size(count, MAX_ROWS, "rows", "Analyse fewer episodes.")
