"""A log's parts as Parquet files, each tied to its log and to its place in it.

Every file names the stamp of the parts before it, and the manifest names the stamp of them all.
A stamp hashes the one before and the part's bytes, so equal logs have equal files.
"""

import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.core.errors import InputError
from causaltraj.core.files import write_atomically
from causaltraj.logs.log import Tables
from causaltraj.logs.schema import REQUIRED
from causaltraj.logs.settings import Setup

PART_NAME = re.compile(r"(\d{9})-(\d{9})\.parquet")
FOLLOWS = b"causaltraj.follows"
LARGE_SEED = "large_seed"  # as text, where a reset seed does not fit 63 bits


class Part(NamedTuple):
    """The tables of consecutive episodes."""

    steps: pa.Table
    episodes: pa.Table
    states: pa.Table


def part_name(start: int, end: int) -> str:
    return f"{start:09d}-{end:09d}.parquet"


def part_span(name: str) -> range | None:
    found = PART_NAME.fullmatch(name)
    return found and range(int(found[1]), int(found[2]))


def write_part(folder: Path, name: str, part: Part, stamp: str) -> str:
    """Gives the next stamp."""
    contents = [_parquet(table, stamp) for table in part]
    # The steps go last: their file's arrival is what finishes a part.
    for table, content in reversed(list(zip(Part._fields, contents, strict=True))):
        write_atomically(folder / table / name, content)
    return _next_stamp(stamp, contents)


def read_part(folder: Path, name: str, stamp: str | None) -> tuple[Part, str | None]:
    """The part that must follow `stamp`, and the next stamp."""
    tables = []
    contents = []
    for table, needed in zip(Part._fields, (REQUIRED, ["episode"], ["state"]), strict=True):
        path = folder / table / name
        try:
            contents.append(path.read_bytes())
            with pq.ParquetFile(
                pa.BufferReader(contents[-1]), page_checksum_verification=True
            ) as f:
                tables.append(f.read(use_threads=False))
                follows = (f.metadata.metadata or {}).get(FOLLOWS)
            tables[-1].select(list(needed))
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise damaged(f"The log part {path}", str(error).strip()) from error
        if follows != (stamp and stamp.encode()):
            cause = "it, or the part before it, comes from another log or another place in this one"
            raise damaged(f"The log part {path}", cause)
    part = Part(*(table.replace_schema_metadata() for table in tables))
    return part, stamp and _next_stamp(stamp, contents)


def part_footer(folder: Path, name: str) -> tuple[int, str | None]:
    """Its number of steps, and the stamp that it says it follows."""
    path = folder / "steps" / name
    try:
        footer = pq.read_metadata(path)
    except (OSError, pa.ArrowException) as error:
        raise damaged(f"The log part {path}", str(error).strip()) from error
    follows = (footer.metadata or {}).get(FOLLOWS)
    return footer.num_rows, follows and follows.decode(errors="replace")


def check_content(part: Part, path: Path, setup: Setup) -> None:
    """Does the part hold the episodes that its name promises? Format 1 has no other guard."""
    span = part_span(path.name) or range(0)
    numbers = part.episodes["episode"].to_pylist()
    fits = len(numbers) == len(span) and part.steps["episode"].unique().to_pylist() == numbers
    if fits and setup.system is not None:
        propensities = set(part.steps["propensity"].unique().to_pylist()) - {0.0, 1.0}
        is_stamped = setup.provenance.format_version > 1
        fits = numbers == list(span) and (
            is_stamped or propensities <= {1 - setup.experiment.design.rate}
        )
        if not (setup.is_recorded or setup.is_joined):
            seed = part.episodes["seed"][0].as_py()
            fixed = setup.system.env_seed
            own = setup.episode_seed(span[0]).reset_seed() if fixed is None else fixed
            fits &= seed == own or (seed is None and not setup.reproducible.env)  # as in a lane
    if not fits:
        raise damaged(f"The log part {path}", "it holds other episodes than this log has there")


def damaged(what: str, cause: str) -> InputError:
    return InputError(
        f"{what} is damaged ({cause}). Restore it from a copy, or collect into a new folder."
    )


def seed_columns(seeds: Sequence[int | None]) -> dict[str, pa.Array]:
    large = [None if seed is None or seed < 2**63 else str(seed) for seed in seeds]
    small = [None if text else seed for seed, text in zip(seeds, large, strict=True)]
    columns = {"seed": pa.array(small, pa.int64())}
    return columns | ({LARGE_SEED: pa.array(large, pa.string())} if any(large) else {})


def joined(parts: Sequence[Part]) -> Tables:
    if not parts:
        return Tables(pd.DataFrame(columns=REQUIRED), pd.DataFrame(), pd.DataFrame())
    steps, episodes, states = zip(*parts, strict=True)
    return Tables(
        pa.concat_tables(steps).to_pandas(),
        _with_exact_seeds(pa.concat_tables(episodes, promote_options="default")),
        pa.concat_tables(states).to_pandas(),
    )


def renumbered(part: Part, first: int) -> Part:
    """With its episodes numbered in their order, from `first` on."""
    numbers = first + pd.factorize(part.steps["episode"].to_pandas())[0]
    steps, episodes = (
        table.set_column(
            table.schema.get_field_index("episode"), "episode", pa.array(own, pa.int64())
        )
        for table, own in ((part.steps, numbers), (part.episodes, np.unique(numbers)))
    )
    return Part(steps, episodes, part.states)


def part_of(tables: Tables) -> Part:
    """The reverse of `joined`."""
    steps, episodes, states = tables
    seeds = {}
    if "seed" in episodes:
        seeds = seed_columns([None if pd.isna(seed) else int(seed) for seed in episodes["seed"]])
    steps, episodes, states = (
        pa.Table.from_pandas(own, preserve_index=False).replace_schema_metadata()
        for own in (steps, episodes.drop(columns="seed", errors="ignore"), states)
    )
    for name, column in seeds.items():
        episodes = episodes.append_column(name, column)
    return Part(steps, episodes, states)


def _with_exact_seeds(episodes: pa.Table) -> pd.DataFrame:
    """Seeds become Python's integers where a column of NumPy's would round them."""
    table = episodes.to_pandas()
    if LARGE_SEED in table or (
        "seed" in table and table["seed"].hasnans and table["seed"].max() >= 2**53
    ):
        large = episodes[LARGE_SEED].to_pylist() if LARGE_SEED in table else [None] * len(table)
        pairs = zip(episodes["seed"].to_pylist(), large, strict=True)
        table["seed"] = pd.Series([int(text) if text else s for s, text in pairs], dtype=object)
    return table.drop(columns=LARGE_SEED, errors="ignore")


def _next_stamp(stamp: str, contents: Sequence[bytes]) -> str:
    return sha256(stamp.encode() + b"".join(sha256(c).digest() for c in contents)).hexdigest()[:32]


def _parquet(table: pa.Table, stamp: str) -> bytes:
    sink = pa.BufferOutputStream()
    stamped = table.replace_schema_metadata({FOLLOWS: stamp})
    repeating = [own.name for own in table.schema if not pa.types.is_list(own.type)]
    pq.write_table(
        stamped, sink, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    )
    return bytes(sink.getvalue())
