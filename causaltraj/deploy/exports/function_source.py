"""A user's function as source that stands alone."""

import ast
import inspect
import textwrap
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_DEPTH = 4  # of functions that call functions
LARGEST_ARRAY = 1000


def function_source(function: Any, name: str, depth: int = 0) -> str | None:
    """Renamed. None unless it refers only to modules, plain data and other such functions."""
    if not isinstance(function, FunctionType) or depth > MAX_DEPTH:
        return None
    try:  # Of its code, since `functools.wraps` would lead to another function's source.
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
        nonlocals = inspect.getclosurevars(function).nonlocals
    except (OSError, SyntaxError, ValueError):
        return None
    has_defaults = function.__defaults__ or function.__kwdefaults__
    if has_defaults or not isinstance(definition, ast.FunctionDef):
        return None
    definition.name = name
    definition.returns = None
    definition.decorator_list = []  # This is the function that they were applied to.
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    outer = function.__globals__ | dict(nonlocals)
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    mentioned = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    lines = [_defined(n, outer[n], depth) for n in sorted((mentioned - own) & outer.keys())]
    if None in lines:
        return None
    definition.body[:0] = ast.parse("\n".join(filter(None, lines))).body
    return ast.unparse(definition)


def _defined(name: str, value: Any, depth: int) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    if isinstance(value, FunctionType):
        return function_source(value, name, depth + 1)
    try:
        return f"{name} = {_literal(value)}"
    except TypeError:
        return None


def _literal(value: Any) -> str:
    if type(value) is float and not np.isfinite(value):
        return f"float({str(value)!r})"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (list, tuple):
        return f"{type(value).__name__}([{', '.join(map(_literal, value))}])"
    if type(value) is dict:
        return f"dict({_literal(list(value.items()))})"
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_numeric and value.size <= LARGEST_ARRAY:
        return f"__import__('numpy').array({_literal(value.tolist())}, {value.dtype.name!r})[()]"
    raise TypeError
