"""Might a plain function remember something from one call to the next?"""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from causaltraj.core.modules import is_users_module

CONTAINERS = dict, list, set, deque, np.ndarray
CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "clear", "remove"),
    *("add", "update", "setdefault", "fill"),
}
CALLS = {"__call__", "forward"}


def may_remember(policy: Any) -> bool:
    """Does its code, or code of the user's that it names, write to what outlives a call?"""
    reached = {id(policy): policy}
    names = set(CALLS)
    functions: set[FunctionType] = set()
    size = 0
    while size < (size := len(reached) + len(names)):
        for thing in list(reached.values()):
            if isinstance(thing, FunctionType) and (thing is policy or _is_users(thing)):
                functions.add(thing)
                names.update(name for code in _codes(thing.__code__) for name in code.co_names)
            reached |= {id(part): part for part in _named_parts(thing, names)}
    has_container = any(isinstance(thing, CONTAINERS) for thing in reached.values())
    return any(_writes(function, has_container) for function in functions)


def _is_users(thing: Any) -> bool:
    name = getattr(thing, "__module__", None) or getattr(thing, "__name__", "")
    return name not in sys.modules or name == "__main__" or is_users_module(name, sys.modules[name])


def _named_parts(thing: Any, names: set[str]) -> Iterator[Any]:
    """What code with these names can get at from here."""
    if isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, MethodType):
        yield from (thing.__func__, thing.__self__)
    elif _is_users(thing if isinstance(thing, FunctionType | type(sys)) else type(thing)):
        holders = [getattr(thing, "__dict__", {}), *map(vars, type(thing).__mro__)]
        if isinstance(thing, FunctionType):
            holders = [thing.__globals__]
            yield from thing.__defaults__ or ()
            for cell in thing.__closure__ or ():
                with suppress(ValueError):  # It is still empty.
                    yield cell.cell_contents
        yield from (holder[name] for holder in holders for name in names & holder.keys())


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def _writes(function: FunctionType, has_container: bool) -> bool:
    for code in _codes(function.__code__):
        if has_container and CHANGING_METHODS.intersection(code.co_names):
            return True
        for step in dis.get_instructions(code):
            is_outer = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
            is_cell = has_container and step.opname in ("STORE_SUBSCR", "STORE_SLICE")
            if is_outer or is_cell or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                return True
    return False
