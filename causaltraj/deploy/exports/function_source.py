"""The source of a user's function, where it can stand alone in another file."""

import ast
import inspect
import textwrap
from types import FunctionType, ModuleType
from typing import Any

LITERALS = (bool, int, float, str)


def function_source(function: Any, name: str) -> str | None:
    """Under a new name. None unless all that it refers to are modules and plain constants."""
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
