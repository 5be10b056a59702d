"""A program as an ONNX graph of elementary operators, with a free batch size."""

from itertools import groupby
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from causaltraj.deploy.exports.program_plan import TITLE, Plan
from causaltraj.edits.edits import mask_offsets
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.trees import Split, Terms, Tree
from causaltraj.policies.onnx_policy import FEATURES_KEY

OPSET, IR_VERSION = 17, 8
MASK_INPUTS = "action_mask", "legal_actions", "program_action_mask"
INNER = "program/"  # opens every name that is no input's, so that none can clash


class _Graph:
    """Every value is [batch, columns]."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        numbers = self._numbers()
        self._features = {
            feature: self._feature(numbers, feature) for feature in plan.used_features
        }
        count = self.add("Shape", numbers, end=1)
        shape = self.add("Concat", count, self.constant([1], np.int64), axis=0)
        self._zero = self.add("Expand", self.constant(0), shape)
        if plan.is_masked:
            size = sum(plan.space.high) - sum(plan.space.low) + len(plan.space.low)
            taken = {given.name for given in self.inputs}  # The observation may hold a mask too.
            names = (name for name in MASK_INPUTS if name not in taken)
            self._mask = self._input(next(names), TensorProto.BOOL, [size])

    def add(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{INNER}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"{INNER}constant {len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def _input(self, name: str, kind: int, shape: list[int]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
        return name

    def _numbers(self) -> str:
        """A dict's parts are inputs under their keys."""
        places = self.plan.places
        if self.plan.has_own_features or any(
            isinstance(k, int) for p in places for k in p.keys[:1]
        ):
            places = [Place((), (index,), True) for index in range(len(places))]
        parts = []
        for keys, own in groupby(places, lambda place: place.keys):
            shape = [index + 1 for index in [*own][-1].position]
            name = ".".join(map(str, keys)) or "observation"
            parts.append(self.add("Flatten", self._input(name, TensorProto.FLOAT, shape), axis=1))
        return self.add("Concat", *parts, axis=1)

    def _column(self, matrix: str, index: int) -> str:
        return self.add("Gather", matrix, self.constant([index], np.int64), axis=1)

    def _feature(self, numbers: str, feature: int) -> str:
        name = INNER + self.plan.names[feature]
        if not self.plan.digits:
            return self.add("Identity", self._column(numbers, feature), name=name)
        digit = self.plan.digits[feature]
        value = self.add("Cast", self._column(numbers, digit.index), to=TensorProto.INT64)
        value = self.add("Div", value, self.constant(digit.divisor, np.int64))
        value = self.add("Mod", value, self.constant(digit.modulus, np.int64))
        if digit.equals is not None:
            value = self.add("Equal", value, self.constant(digit.equals, np.int64))
        return self.add("Cast", value, to=TensorProto.FLOAT, name=name)

    def _sum(self, terms: Terms) -> str:
        total = self._zero
        for feature, weight in terms:
            total = self.add(
                "Add", total, self.add("Mul", self._features[feature], self.constant(weight))
            )
        return total

    def action(self, tree: Tree) -> str:
        if type(tree) is not Split:
            return self.add("Concat", *self._parts(tree), axis=1)
        is_above = self.add("Greater", self._sum(tree.terms), self.constant(tree.threshold))
        return self.add("Where", is_above, self.action(tree.above), self.action(tree.below))

    def _parts(self, leaf: Choice | Formulas) -> list[str]:
        if isinstance(leaf, Formulas):
            formulas = zip(leaf.terms, leaf.constants, strict=True)
            return [self.add("Add", self._sum(terms), self.constant(c)) for terms, c in formulas]
        parts = []
        for order, offset in zip(leaf.preferences, mask_offsets(self.plan.space), strict=True):
            part = self.add("Add", self._zero, self.constant(order[0]))
            for value in reversed(order if self.plan.is_masked else ()):
                is_legal = self._column(self._mask, offset + value)
                part = self.add("Where", is_legal, self.constant(value), part)
            parts.append(part)
        return parts


def onnx_model(plan: Plan) -> bytes:
    space = plan.space
    graph = _Graph(plan)
    action = graph.action(plan.tree)
    action = graph.add("Max", action, graph.constant(space.low))
    action = graph.add("Min", action, graph.constant(space.high))
    action = graph.add("Reshape", action, graph.constant([-1, *space.shape], np.int64))
    kind = TensorProto.FLOAT if space.is_continuous else TensorProto.INT64
    name = "actions" if any(given.name == "action" for given in graph.inputs) else "action"
    graph.add("Cast", action, to=kind, name=name)
    output = helper.make_tensor_value_info(name, kind, ["batch", *space.shape])
    whole = helper.make_graph(
        graph.nodes, "program", graph.inputs, [output], graph.constants, TITLE
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(whole, opset_imports=opsets, ir_version=IR_VERSION)
    if plan.has_own_features:
        helper.set_model_props(model, {FEATURES_KEY: plan.features.source})
    return bytes(model.SerializeToString())
