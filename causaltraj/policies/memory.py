"""Might a plain function remember something from one call to the next?"""

import dis
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

CONTAINERS = dict, list, set, deque, np.ndarray
CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "clear", "remove"),
    *("add", "update", "setdefault", "fill"),
}


def may_remember(policy: Any) -> bool:
    """Does its code, or code of the same module that it names, write to what outlives a call?"""
    waiting = [policy]
    met = set()
    while waiting:
        if id(thing := waiting.pop()) in met:
            continue
        met.add(id(thing))
        if isinstance(thing, partial):
            waiting += [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, MethodType):
            waiting.append(thing.__self__)
        elif isinstance(thing, FunctionType):
            outer = _outer_values(thing)
            if _writes(thing, outer):
                return True
            waiting += (one for one in outer if _is_of(one, thing.__module__))
        else:
            methods = vars(type(thing)).items()
            waiting += (m for n, m in methods if isinstance(m, FunctionType) and n != "__init__")
    return False


def _is_of(thing: Any, module: str) -> bool:
    return isinstance(thing, partial) or getattr(thing, "__module__", None) == module


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def _outer_values(function: FunctionType) -> list[Any]:
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    named = [value for name, value in function.__globals__.items() if name in names]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*named, *cells, *(function.__defaults__ or ())]


def _writes(function: FunctionType, outer: list[Any]) -> bool:
    is_method = function.__code__.co_varnames[:1] == ("self",)
    has_container = is_method or any(isinstance(value, CONTAINERS) for value in outer)
    for code in _codes(function.__code__):
        for step in dis.get_instructions(code):
            is_outer = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
            if is_outer or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                return True
            is_change = step.opname in ("STORE_SUBSCR", "STORE_SLICE")
            if has_container and (is_change or CHANGING_METHODS.intersection(code.co_names)):
                return True
    return False
