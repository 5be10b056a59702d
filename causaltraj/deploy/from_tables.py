"""The reader of patches that were found in a user's table."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.core.specs import load_spec
from causaltraj.deploy.exports.table_reading import table_features, table_state
from causaltraj.deploy.mixed_policy import recorded_reader
from causaltraj.edits.patches import Patches
from causaltraj.states.gate_models import FeatureReader, KeyReader


def state_value(key: str) -> list[float] | str:
    """Its numbers, if it has nothing else."""
    try:
        numbers = np.ravel(ast.literal_eval(key))
    except (ValueError, SyntaxError):
        return key
    return numbers.tolist() if numbers.dtype.kind in "biuf" else key


def patched_states(patches: Patches) -> dict[str, list[float] | str]:
    return {patch.state: state_value(patch.state) for patch in patches.patches}


def table_reader(
    patches: Patches, names: Sequence[str], origin: Provenance, features: Any, abstraction: Any
) -> FeatureReader | KeyReader:
    """Of the features with these `names`, or of states if there are none."""
    given = features if names else abstraction
    given = load_spec(given) if isinstance(given, str) else given
    if names:
        read = partial(_read, table_features, list(names), given)
        return recorded_reader(origin, "of a table", read, None)
    read = partial(_read, table_state, patched_states(patches), given)
    return recorded_reader(replace(origin, abstraction=None), None, None, read)


def _read(reading: Callable[..., Any], known: Any, given: Any, observation: Any) -> Any:
    value = observation if given is None else given(observation)
    try:
        return reading(known, value)
    except ValueError as error:
        raise InputError(str(error)) from None
