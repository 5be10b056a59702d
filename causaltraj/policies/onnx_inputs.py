"""The inputs of an ONNX model: observations, memories, masks and placeholders."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.logs.observations import Keys, flatten, located_leaves
from causaltraj.policies.actors import Context
from causaltraj.policies.masks import with_mask

OBSERVATION, MEMORY, MASK, START, ZEROS, ONES = (
    "observation",
    "memory",
    "mask",
    "start",
    "zeros",
    "ones",
)
# By name, as ML-Agents, RLlib, sb3-contrib and others export them.
ROLES = {
    MASK: r".*(action.?masks?|legal.?actions?|avail.*actions?)|mask",
    START: r"episode.?starts?|is.?first|dones?|resets?",
    ONES: r"seq.?lens?|sequence.?length|batch.?size|deterministic",
    ZEROS: r"state.?ins|epsilon|noise|is.?training|explore|is.?exploring|time.?step",
}
MEMORY_NAME = re.compile(r"hidden|memory|recurrent|lstm|gru|rnn|cell|state|^[hc][x0]?(_|$)", re.I)
# What tells a memory's input from its output.
DIRECTION = re.compile(
    r"(^|[_.])(in|out|ins|outs|input|output|new|next|prev|old)(?=$|[_.\d])|(?<=^[hc])[0nx1]$", re.I
)


class Port(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[Any]  # a free size is a name or None

    @property
    def single_shape(self) -> list[int]:
        """For one observation."""
        return [size if isinstance(size, int) else 1 for size in self.shape]


class Roles(NamedTuple):
    of_input: Mapping[str, str]
    memories: Mapping[str, str]  # by input, the output that holds its next value

    @classmethod
    def of(cls, inputs: Sequence[Port], outputs: Sequence[Port], used: Collection[str]) -> "Roles":
        """`used` are the inputs that some output depends on."""
        roles = {}
        memories: dict[str, str] = {}
        for port in inputs:
            named = (
                role for role, pattern in ROLES.items() if re.fullmatch(pattern, port.name, re.I)
            )
            role = next(named, OBSERVATION if port.name in used else ZEROS)
            free = [output for output in outputs if output.name not in memories.values()]
            if port.name in used and role in (OBSERVATION, ZEROS) and (twin := _twin(port, free)):
                role = MEMORY
                memories[port.name] = twin
            roles[port.name] = role
        if inputs and OBSERVATION not in roles.values():  # A name such as "state" has misled.
            roles[inputs[0].name] = OBSERVATION
            memories.pop(inputs[0].name, None)
        return cls(roles, memories)

    @property
    def needs_context(self) -> bool:
        return bool({MEMORY, MASK, START} & set(self.of_input.values()))


def _twin(port: Port, outputs: Sequence[Port]) -> str | None:
    alike = [output.name for output in outputs if _may_equal(port.shape, output.shape)]
    stem = DIRECTION.sub("", port.name).strip("_.")
    by_name = [name for name in alike if DIRECTION.sub("", name).strip("_.") == stem]
    if not MEMORY_NAME.search(port.name):
        return by_name[0] if by_name and DIRECTION.search(port.name) else None
    # Exporters that name no outputs keep the memories' order.
    by_kind = [
        n for n in alike if MEMORY_NAME.search(n) or (len(port.shape) > 2 and port.name != "state")
    ]
    return next(iter(by_name + by_kind), None)


def _may_equal(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    pairs = zip(given, wanted, strict=False)
    is_equal = all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)
    return len(given) == len(wanted) and is_equal


def extra_input(port: Port, role: str, observation: Any, context: Context | None) -> Array:
    """For one observation, in the port's own shape."""
    shape = port.single_shape
    memory = context.memory if context else {}
    if role == MEMORY and port.name in memory:
        return memory[port.name]
    if role == MASK and context:
        mask = with_mask(context.info, context.env, observation).get("action_mask")
        if mask is not None and (flags := np.hstack(mask)).size == math.prod(shape):
            return flags.astype(port.dtype).reshape(shape)
        if mask is not None:
            raise InputError(
                f"The input {port.name!r} has the shape {port.shape}, but the mask has "
                f"{flags.size} flags."
            )
    is_one = role in (MASK, ONES) or (role == START and START not in memory)
    return np.full(shape, is_one, port.dtype)


def observation_batch(
    model: str, port: Port, names: Sequence[str], observations: Sequence[Any]
) -> Array:
    """`names` are all the inputs that take a part of the observation."""
    observations = Observations.of(observations)
    first = observations[0]
    if keys := keys_for(port, names, first):
        observations = reduce(Observations.part, keys, observations)
    elif isinstance(first, tuple) and len(first) == len(names) > 1:
        observations = observations.part(names.index(port.name))
    elif (
        isinstance(first, tuple) and len(names) == 1 and [*port.shape[1:]] == [len(flatten(first))]
    ):
        observations = Observations.of(list(map(flatten, observations)))
    elif isinstance(first, Mapping) or len(names) > 1:
        raise InputError(_unfilled(model, names, first))
    batch = np.array(observations, port.dtype)
    given = list(batch.shape[1:])
    if not given and list(port.shape[1:]) == [1]:
        return batch[:, None]
    if _may_equal([1, 1, *given], port.shape):  # a sequence of one step
        return batch[:, None]
    if not (_may_equal(given, port.shape[1:]) or _may_equal(given, port.shape)):
        remedy = "Check the environment and its wrappers."
        if _may_equal([*given[-1:], *given[:-1]], port.shape[1:]):
            remedy = (
                "The model is channels-first. Move the observation's last axis to the front in "
                "a wrapper (TransformObservation), or export the model with that step inside."
            )
        raise InputError(
            f"{model} expects its input {port.name!r} in the shape {port.shape}, but an "
            f"observation has the shape {given}. {remedy}"
        )
    return batch


def keys_to(name: str, observation: Mapping[str, Any]) -> Keys:
    """That lead to the part of this name. Those of a nested part are joined by dots."""
    if name in observation:
        return (name,)
    nested = (keys for _, keys, _ in located_leaves(observation) if "." in name)
    return next((keys for keys in nested if ".".join(map(str, keys)) == name), ())


def keys_for(port: Port, names: Sequence[str], observation: Any) -> Keys:
    """Of a dict's part of that name. For a model's one input, else of the only part that fits."""
    if not isinstance(observation, Mapping):
        return ()
    if (keys := keys_to(port.name, observation)) or len(names) != 1:
        return keys
    shapes = list(port.shape[1:]), list(port.shape)
    fitting = [
        key for key, part in observation.items() if np.ndim(part) and [*np.shape(part)] in shapes
    ]
    return tuple(fitting) if len(fitting) == 1 else ()


def _unfilled(model: str, names: Sequence[str], observation: Any) -> str:
    if isinstance(observation, Mapping):
        missing = [name for name in names if not keys_to(name, observation)]
        return (
            f"{model} takes the input {missing[0]!r}, but the observation has the keys "
            f"{', '.join(observation)}. Name the inputs after those keys, or flatten the "
            "observation in a wrapper as it was for training."
        )
    return (
        f"{model} takes the inputs {', '.join(names)}, but the observation is one array, and "
        f"{names[1]!r} is no memory, action mask or placeholder that can be filled in. If it is a "
        "memory, name it and its output NAME_in and NAME_out. Otherwise make the observation a "
        "dict with that key in a wrapper, as for the last action or reward."
    )
