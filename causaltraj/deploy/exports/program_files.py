"""A program as a file of Python, C or ONNX. All three compute in single precision."""

import ast
import inspect
import textwrap
from types import FunctionType, ModuleType
from typing import Any

from causaltraj.core.errors import warn
from causaltraj.deploy.exports.program_c import c_source
from causaltraj.deploy.exports.program_onnx import onnx_model
from causaltraj.deploy.exports.program_plan import Plan
from causaltraj.deploy.exports.program_python import python_source

LITERALS = (bool, int, float, str)


def program_file(plan: Plan, features: Any, suffix: str) -> bytes:
    """`features` is the user's function, if it is at hand."""
    is_held = plan.has_own_features and suffix == ".py"
    function = _function_source(features, "features") if is_held else None
    if plan.has_own_features and function is None:
        warn(
            f"The features {plan.features.source} are code that this file cannot hold, so it "
            "takes their values in place of the observation."
        )
    if suffix == ".onnx":
        return onnx_model(plan)
    return (c_source(plan) if suffix == ".c" else python_source(plan, function)).encode()


def _function_source(function: Any, name: str) -> str | None:
    """A user's, under a new name. None unless it refers only to modules and plain constants."""
    if not isinstance(function, FunctionType) or function.__defaults__ or function.__kwdefaults__:
        return None
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return None
    definition.name = name
    definition.returns = None
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    mentioned = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    lines = []
    for variable in sorted((mentioned - own) & outer.keys()):
        value = outer[variable]
        if isinstance(value, ModuleType):
            lines.append(f"import {value.__name__} as {variable}")
        elif type(value) in LITERALS:
            lines.append(f"{variable} = {value!r}")
        else:
            return None
    definition.body[:0] = ast.parse("\n".join(lines)).body
    return ast.unparse(definition)
