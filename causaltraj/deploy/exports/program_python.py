"""A program as Python that needs only NumPy."""

from causaltraj.core.text import number_text
from causaltraj.deploy.exports.program_plan import TITLE, Plan
from causaltraj.deploy.exports.source_text import INDENT, formula_text, listing, python_feature
from causaltraj.edits.edits import mask_offsets
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.trees import sum_text

FIRST_LEGAL = """def first_legal(mask, offset, *values):
    return next((value for value in values if mask[offset + value]), values[0])"""


def python_source(plan: Plan, features: str | None) -> str:
    """`features` is the source of the user's function."""
    root = "values" if plan.has_own_features else "observation"
    argument = "observation" if features else root
    body = ["values = features(observation)"] * bool(features)
    body += ["mask = np.hstack(action_mask)"] * plan.is_masked
    for feature in plan.used_features:
        value = python_feature(root, feature, plan.places, plan.digits)
        body.append(f"{plan.names[feature]} = {value}")
    body += listing(
        plan.tree,
        lambda split: f"{sum_text(split.terms, plan.names)} > {number_text(split.threshold)}",
        lambda leaf: _leaf(plan, leaf),
    )
    space = plan.space
    if space.is_continuous:
        body.append(f"action = np.clip(action, {space.low}, {space.high})")
    if not space.is_discrete:
        body.append(f"return np.array(action, {space.dtype!r}).reshape({space.shape})")
    head = f"def act({argument}{', action_mask' * plan.is_masked}):"
    blocks = [
        f'"""{TITLE} It needs NumPy 2 or later."""\n\nimport numpy as np',
        features,
        FIRST_LEGAL * plan.is_masked,
        "\n".join([head, *(INDENT + line for line in body)]),
        "act.takes_mask = True" * plan.is_masked,
    ]
    return "\n\n\n".join(filter(None, blocks)) + "\n"


def _leaf(plan: Plan, leaf: Choice | Formulas) -> list[str]:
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
