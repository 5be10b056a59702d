"""Sizes beyond which a verb refuses at once."""

from causaltraj.core.errors import InputError

MAX_ROWS = 50_000_000  # in one table in memory
# A longer log is analysed part by part, or on a sample of this many rows.
LARGE_ROWS = 2_000_000
ROWS_PER_CHUNK = 400_000
MAX_STATES = 5_000_000
MAX_EPISODES = 10_000_000
MAX_EVAL_EPISODES = 10_000_000
MAX_BUDGET = 10_000_000_000
MAX_RESAMPLES = 100_000
MAX_STATE_RESAMPLES = 500_000_000
# For our own processes. Imports and episodes make many small objects that
# live on, and searching them for cycles at Python's usual pace takes a tenth of the time.
ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def check_size(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} exceed the limit of {limit:,}. {remedy}")


def check_rows(count: int, is_all: bool = True) -> None:
    """Unless `is_all`, the count is of the rows so far."""
    remedy = "A log folder, or a Parquet file in episode order, may be of any size."
    check_size(count, MAX_ROWS, "rows in memory" if is_all else "or more rows in memory", remedy)
