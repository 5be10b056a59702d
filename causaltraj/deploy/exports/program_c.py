"""A program as C99 with no includes."""

from collections.abc import Iterator

import numpy as np

from causaltraj.deploy.exports.program_plan import TITLE, Plan
from causaltraj.deploy.exports.source_text import INDENT, decoding, formula_text
from causaltraj.edits.edits import mask_offsets
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.trees import Split, Tree, sum_text

CLIP = """static float clip(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}"""


def c_source(plan: Plan) -> str:
    space = plan.space
    parameters = ["const float *observation", *["const unsigned char *mask"] * plan.is_masked]
    if not space.is_discrete:
        parameters.append(f"{'float' if space.is_continuous else 'int'} *action")
    body = [f"const float {plan.names[f]} = {_feature(plan, f)};" for f in plan.used_features]
    body += _branches(plan, plan.tree)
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


def _number(value: float) -> str:
    return np.format_float_positional(np.float32(value + 0.0), trim="0") + "f"


def _feature(plan: Plan, feature: int) -> str:
    if not plan.digits:
        return f"observation[{feature}]"
    digit = plan.digits[feature]
    return decoding(f"(int) observation[{digit.index}]", digit, quotient="/")


def _branches(plan: Plan, tree: Tree) -> Iterator[str]:
    if type(tree) is not Split:
        yield from _leaf(plan, tree)
        return
    opening = "if"
    while type(tree) is Split:
        total = sum_text(tree.terms, plan.names, _number)
        yield f"{opening} ({total} > {_number(tree.threshold)}) {{"
        yield from (INDENT + line for line in _branches(plan, tree.above))
        opening = "} else if"
        tree = tree.below
    yield "} else {"
    yield from (INDENT + line for line in _leaf(plan, tree))
    yield "}"


def _leaf(plan: Plan, leaf: Choice | Formulas) -> Iterator[str]:
    space = plan.space
    if isinstance(leaf, Formulas):
        for part, bounds in enumerate(zip(space.low, space.high, strict=True)):
            formula = formula_text(leaf, part, plan.names, _number)
            yield f"action[{part}] = clip({formula}, {', '.join(map(_number, bounds))});"
        return
    for part, (order, offset) in enumerate(zip(leaf.preferences, mask_offsets(space), strict=True)):
        tests = (f"mask[{offset + value}] ? {value} : " for value in order if plan.is_masked)
        value = f"{''.join(tests)}{order[0]}"
        if space.is_discrete:
            yield f"return {value};" + f" /* {plan.comment(leaf)} */" * bool(plan.comment(leaf))
        else:
            yield f"action[{part}] = {value};"
