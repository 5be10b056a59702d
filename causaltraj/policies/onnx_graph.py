"""What an ONNX file's graph says about its outputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.outputs import (
    LINEAR,
    SCALED_TANH,
    TANH,
    amount_kind,
    has_bounds,
    n_scores,
    score_kind,
)

SPREAD = re.compile(r"std|sigma|log_?var", re.I)
NO_SPREAD = re.compile(r"value|critic|^vf?$|log_?prob|action|hidden|state", re.I)
SCALING = {"Mul", "Div", "Add", "Sub", "Clip", "Min", "Max"}
TWIN = re.compile("determin|mean|mode|(^|_)mu($|_)", re.I)  # of a sampled action
PREFERRED_NAMES = ("probs", "logits", "action", "actions")
NOT_AN_ACTION = re.compile(
    r"(?<!q)(?<!q_)(?<!action_)value|critic|^vf?$|log_?std|hidden|state", re.I
)
RANDOM_OPERATIONS = ("Random", "Multinomial", "Bernoulli")
PASSING_ON = {"Clip", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"}


class Output(NamedTuple):
    name: str
    is_float: bool
    width: int | None  # numbers per observation, if the graph tells
    last_operation: str
    is_random: bool
    inputs: frozenset[str]  # that it depends on
    rank: int


class Graph(NamedTuple):
    content: bytes  # with all its weights
    facts: dict[str, tuple[str, bool, frozenset[str]]]  # by output, the middle fields of `Output`
    metadata: dict[str, str]
    batch_sizes: list[int]  # that a Reshape may have kept from tracing
    statistics: dict[str, Array]  # by input, the means and deviations that it is first scaled by


def read_onnx(path: Path) -> Graph:
    import onnx

    content = path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
        size = model.ByteSize()
        onnx.load_external_data_for_model(model, str(path.parent))
        content = content if model.ByteSize() == size else model.SerializeToString()
    except Exception as error:
        raise InputError(
            f"{path} is not a usable ONNX model ({error}). If its weights are in other files, "
            "keep those beside it."
        ) from error
    makers = {name: node for node in model.graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {
        n.output[0]: onnx.helper.get_attribute_value(n.attribute[0])
        for n in model.graph.node
        if n.op_type == "Constant"
    }
    inputs = frozenset(given.name for given in model.graph.input)
    functions = {function.name: function.node for function in model.functions}
    facts = {
        output.name: (
            _last_operation(output.name, makers, constants),
            any(_is_random(node, functions) for node in _ancestors(output.name, makers)),
            inputs & {output.name, *_sources(output.name, makers)},
        )
        for output in model.graph.output
    }
    shapes = (constants.get(n.input[-1]) for n in model.graph.node if n.op_type == "Reshape")
    arrays = (
        onnx.numpy_helper.to_array(own) for own in shapes if isinstance(own, onnx.TensorProto)
    )
    sizes = sorted({int(size) for shape in arrays for size in shape[:1] if size > 1})
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return Graph(content, facts, metadata, sizes, dict(_statistics(model.graph, makers, constants)))


def _statistics(
    graph: Any, makers: Mapping[str, Any], constants: Mapping[str, Any]
) -> Iterator[tuple[str, Array]]:
    """Where a vector is subtracted from an input, and the result is scaled by another."""
    import onnx

    inputs = {given.name for given in graph.input}
    for node in (own for own in graph.node if own.op_type in ("Div", "Mul")):
        before = makers.get(node.input[0])
        if before is not None and before.op_type == "Sub" and before.input[0] in inputs:
            tensors: list[Any] = [constants.get(own.input[1]) for own in (before, node)]
            if all(isinstance(own, onnx.TensorProto) for own in tensors):
                mean, scale = (onnx.numpy_helper.to_array(own).ravel() for own in tensors)
                if len(mean) == len(scale) > 1 and (scale > 0).all():
                    yield (
                        before.input[0],
                        np.array([mean, scale ** (1.0 if node.op_type == "Div" else -1.0)], float),
                    )


def _last_operation(name: str, makers: Mapping[str, Any], constants: Mapping[str, Any]) -> str:
    while name in makers and makers[name].op_type in PASSING_ON:
        node = makers[name]
        if node.op_type == "Clip" and not _is_unit_clip(node, constants):
            break  # The graph knows the actions' bounds, so it has scaled them too.
        name = node.input[0]
    if name not in makers or makers[name].op_type not in SCALING:
        return makers[name].op_type.replace("MatMul", LINEAR) if name in makers else ""
    before = {_last_operation(source, makers, constants) for source in makers[name].input}
    before -= {"", "Constant"}
    return SCALED_TANH if before & {TANH, SCALED_TANH} else LINEAR * (before == {LINEAR})


def _is_unit_clip(node: Any, constants: Mapping[str, Any]) -> bool:
    from onnx import TensorProto, numpy_helper

    limits = [attribute.f for attribute in node.attribute]
    limits += [constants[name] for name in node.input[1:] if name in constants]
    limits = [numpy_helper.to_array(n) if isinstance(n, TensorProto) else n for n in limits]
    return bool(limits) and all(np.allclose(np.abs(limit), 1, atol=0.01) for limit in limits)


def _sources(name: str, makers: Mapping[str, Any]) -> set[str]:
    parts = (part for node in _ancestors(name, makers) for part in (node, *_inner(node)))
    return {source for part in parts for source in part.input}


def _ancestors(name: str, makers: Mapping[str, Any]) -> Iterator[Any]:
    waiting = [name]
    seen = {name}
    while waiting:
        if (node := makers.get(waiting.pop())) is not None:
            yield node
            inputs = {name for part in (node, *_inner(node)) for name in part.input}
            waiting += inputs - seen
            seen |= inputs


def _inner(node: Any) -> list[Any]:
    """The nodes inside a branch or a loop."""
    return [
        n
        for attribute in node.attribute
        for part in attribute.g.node
        for n in (part, *_inner(part))
    ]


def _is_random(node: Any, functions: Mapping[str, Any]) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    inner = (*_inner(node), *functions.get(node.op_type, ()))
    is_own = may_train or node.op_type.startswith(RANDOM_OPERATIONS)
    return is_own or any(_is_random(part, functions) for part in inner)


def action_output(
    file: str, outputs: Sequence[Output], space: ActionSpace | None, stochastic: bool
) -> Output:
    """The one that a name, or else its type and width, shows to be the action or its scores."""
    if _is_actor_critic(outputs):
        return outputs[0]
    outputs = [o for o in outputs if o.inputs] or outputs  # A constant is no action.
    twins = [o for o in outputs if TWIN.search(o.name) and not o.is_random and _fits(o, space)]
    has_sample = any(o.is_random for o in outputs)
    if has_sample and len(twins) == 1 and not stochastic:
        return twins[0]
    named = {output.name: output for output in outputs}
    for name in PREFERRED_NAMES:
        if name in named:
            return named[name]
    able = [o for o in outputs if _fits(o, space)] if len(outputs) > 1 else list(outputs)
    able = [o for o in able if not NOT_AN_ACTION.search(o.name)] or able
    if space is None or space.kind == "Box":
        able = [o for o in able if not re.search("log_?prob", o.name, re.I)] or able
    # Of an action and its scores, the scores serve for sampling and for a seeded choice.
    chosen = [o for o in able if not o.is_float]
    scores = [o for o in able if o.is_float and o.width != 1]
    is_redrawn = stochastic or any(o.is_random for o in chosen)
    able = (scores or chosen or able) if is_redrawn else (chosen or able)
    if space is None:
        able = [o for o in able if o in scores] or able
    if not stochastic:
        able = [o for o in able if not o.is_random] or able
    if len(able) != 1:
        raise InputError(
            f"Cannot tell which output of {file} is the action: it has {', '.join(named)}. Name "
            f"one, as in {file}:{(able or outputs)[0].name}."
            + " Add =tanh_mean if it is a mean that a tanh must squash, as SAC's is."
            * (space is not None and space.is_continuous)
        )
    return able[0]


def _is_actor_critic(outputs: Sequence[Output]) -> bool:
    """Stable-Baselines3's documented export gives Box actions, values and log probabilities."""
    if len(outputs) != 3 or any(o.name in PREFERRED_NAMES for o in outputs):
        return False
    actions, values, log_probabilities = outputs
    shapes = actions.rank, values.rank, values.width, log_probabilities.rank
    return actions.is_float and shapes == (2, 2, 1, 1)


def _fits(output: Output, space: ActionSpace | None) -> bool:
    if space is None:
        return True
    if not output.is_float:
        return not space.is_continuous and output.width in (None, len(space.low))
    return output.width in (None, n_scores(space))


def output_kind(
    file: str, output: Output, outputs: Sequence[Output], space: ActionSpace | None, samples: bool
) -> str:
    """One of `KINDS`, or "scores". `outputs` are all that the graph has."""
    spec = f"{file}:{output.name}"
    last = output.last_operation
    if space is not None and space.kind == "Box":
        if last == TANH and output.width != 2 * len(space.low):
            return "action" if has_bounds(space, -1, 1) else "squashed"
        others = [own for own in outputs if own is not output and own.width == output.width]
        others = [own for own in others if own.is_float and _may_change_a_mean(own)]
        is_named = "action" in output.name and "mean" not in output.name
        is_settled = last == SCALED_TANH or _is_actor_critic(outputs)
        is_mean = not is_settled and any(SPREAD.search(o.name) or not is_named for o in others)
        is_mean |= output.width == 2 * len(space.low)
        return amount_kind(spec, last, is_mean, space, kind_remedy(spec))
    # Called by hand, the policy knows no action space, and only the graph can tell.
    is_amount = output.name in ("action", "actions") or output.width == 1
    is_amount |= last in (TANH, SCALED_TANH)
    if output.is_float and output.name in ("logits", "probs"):
        return output.name
    if not output.is_float or (space is None and is_amount):
        return "action"
    return score_kind(spec, last, space, samples, kind_remedy(spec))


def _may_change_a_mean(other: Output) -> bool:
    """Is it squashed, or might it be a spread?"""
    is_squashed = other.last_operation in (TANH, SCALED_TANH)
    is_other = other.is_random or NO_SPREAD.search(other.name) or not other.inputs
    # With one number to an action, a value has the shape of a spread.
    has_shape = other.width != 1 or other.last_operation in ("Exp", "Softplus")
    return is_squashed or bool(SPREAD.search(other.name)) or (has_shape and not is_other)


def kind_remedy(spec: str) -> str:
    return f"Say which it is, as in {spec}=KIND."
