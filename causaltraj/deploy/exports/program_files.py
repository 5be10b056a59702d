"""A program as a file of Python, C or ONNX. All three compute in single precision."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.errors import warn
from causaltraj.core.text import number_text
from causaltraj.deploy.exports.function_source import function_source
from causaltraj.deploy.exports.program_onnx import onnx_model
from causaltraj.deploy.exports.program_plan import TITLE, Plan
from causaltraj.deploy.exports.source_text import (
    INDENT,
    decoding,
    formula_text,
    listing,
    python_feature,
)
from causaltraj.edits.edits import mask_offsets
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.trees import Split, sum_text

FIRST_LEGAL = """def first_legal(mask, offset, *values):
    return next((value for value in values if mask[offset + value]), values[0])"""
CLIP = """static float clip(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}"""
C_BRANCHES = "if ({}) {{", "}} else if ({}) {{", "} else {", "}"


def program_file(plan: Plan, features: Any, suffix: str) -> bytes:
    """`features` is the user's function, if it is at hand."""
    is_held = plan.has_own_features and suffix == ".py"
    function = function_source(features, "features") if is_held else None
    if plan.has_own_features and function is None:
        warn(
            f"The features {plan.features.source} are code that this file cannot hold, so it "
            "takes their values in place of the observation. As a --policy, it needs --features."
        )
    if suffix == ".onnx":
        return onnx_model(plan)
    return (_c_source(plan) if suffix == ".c" else _python_source(plan, function)).encode()


def _condition(plan: Plan, number: Callable[[float], str], split: Split) -> str:
    return f"{sum_text(split.terms, plan.names, number)} > {number(split.threshold)}"


def _python_source(plan: Plan, features: str | None) -> str:
    """`features` is the source of the user's function."""
    root = "values" if plan.has_own_features else "observation"
    argument = "observation" if features else root
    body = ["values = features(observation)"] * bool(features)
    body += ["mask = np.hstack(action_mask)"] * plan.is_masked
    for feature in plan.used_features:
        value = python_feature(root, feature, plan.places, plan.digits)
        body.append(f"{plan.names[feature]} = {value}")
    body += listing(plan.tree, partial(_condition, plan, number_text), partial(_python_leaf, plan))
    space = plan.space
    if space.is_continuous:
        body.append(f"action = np.clip(action, {space.low}, {space.high})")
    if not space.is_discrete:
        body.append(f"return np.array(action, {space.dtype!r}).reshape({space.shape})")
    head = f"def act({argument}{', action_mask' * plan.is_masked}):"
    flags = {
        "pure": not plan.is_masked,
        "takes_mask": plan.is_masked,
        "takes_features": plan.has_own_features and not features,
    }
    blocks = [
        f'"""{TITLE} It needs NumPy 2 or later."""\n\nimport numpy as np',
        features,
        FIRST_LEGAL * plan.is_masked,
        "\n".join([head, *(INDENT + line for line in body)]),
        "\n".join(f"act.{flag} = True" for flag, is_set in flags.items() if is_set),
    ]
    return "\n\n\n".join(filter(None, blocks)) + "\n"


def _python_leaf(plan: Plan, leaf: Choice | Formulas) -> list[str]:
    if isinstance(leaf, Formulas):
        parts = (formula_text(leaf, part, plan.names) for part in range(len(leaf.terms)))
        return ["action = [", *(f"{INDENT}{part}," for part in parts), "]"]
    values = [
        f"first_legal(mask, {offset}, {', '.join(map(str, order))})"
        if plan.is_masked
        else str(order[0])
        for order, offset in zip(leaf.preferences, mask_offsets(plan.space), strict=True)
    ]
    if not plan.space.is_discrete:
        return [f"action = [{', '.join(values)}]"]
    return [f"return {values[0]}" + f"  # {plan.comment(leaf)}" * bool(plan.comment(leaf))]


def _c_source(plan: Plan) -> str:
    """C99 with no includes."""
    space = plan.space
    parameters = ["const float *observation", *["const unsigned char *mask"] * plan.is_masked]
    if not space.is_discrete:
        parameters.append(f"{'float' if space.is_continuous else 'int'} *action")
    body = [f"const float {plan.names[f]} = {_c_feature(plan, f)};" for f in plan.used_features]
    body += listing(
        plan.tree, partial(_condition, plan, _c_number), partial(_c_leaf, plan), C_BRANCHES
    )
    what = "the features" if plan.has_own_features else "the observation"
    blocks = [
        f"/* {TITLE}\n"
        f" * `observation` holds the {len(plan.places)} numbers of {what}, row by row, with a\n"
        " * dict's parts in the order of their sorted keys. */",
        CLIP * space.is_continuous,
        f"{'int' if space.is_discrete else 'void'} act({', '.join(parameters)}) {{\n"
        + "".join(f"{INDENT}{line}\n" for line in body)
        + "}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _c_number(value: float) -> str:
    return np.format_float_positional(np.float32(value + 0.0), trim="0") + "f"


def _c_feature(plan: Plan, feature: int) -> str:
    if not plan.digits:
        return f"observation[{feature}]"
    digit = plan.digits[feature]
    return decoding(f"(int) observation[{digit.index}]", digit, quotient="/")


def _c_leaf(plan: Plan, leaf: Choice | Formulas) -> Iterator[str]:
    space = plan.space
    if isinstance(leaf, Formulas):
        for part, bounds in enumerate(zip(space.low, space.high, strict=True)):
            formula = formula_text(leaf, part, plan.names, _c_number)
            yield f"action[{part}] = clip({formula}, {', '.join(map(_c_number, bounds))});"
        return
    for part, (order, offset) in enumerate(zip(leaf.preferences, mask_offsets(space), strict=True)):
        tests = (f"mask[{offset + value}] ? {value} : " for value in order if plan.is_masked)
        value = f"{''.join(tests)}{order[0]}"
        if space.is_discrete:
            yield f"return {value};" + f" /* {plan.comment(leaf)} */" * bool(plan.comment(leaf))
        else:
            yield f"action[{part}] = {value};"
