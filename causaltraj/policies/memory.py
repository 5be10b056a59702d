"""Does a policy remember something from one call to the next, and what clears that?"""

import dis
import gc
import inspect
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from causaltraj.core.batches import is_torch_module
from causaltraj.core.errors import InputError, warn
from causaltraj.core.modules import is_users_module
from causaltraj.core.specs import name_of
from causaltraj.core.types import Array

CONTAINERS = dict, list, set, deque, GeneratorType
HOLDERS = dict, list, tuple, deque
CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "clear", "remove"),
    *("update", "setdefault", "fill", "copyto", "send", "copy_", "add_", "mul_", "fill_"),
}
ERRORS_TO_SHOW = 3  # of a sign test, for a function that is random too
RESETS = ("reset", "reset_state", "reset_states", "reset_hidden", "reset_memory")
SAY_RESET = "the policy a `reset` attribute: what your loop calls, or None if that calls nothing."
CHANCE = re.compile("rand|rng|choice|normal|sample|integers|uniform|multinomial|noise|predict")
TRAINING_LAYER = re.compile("Dropout|BatchNorm")
MAX_ITEMS = 64  # of a container, to look into
CALLS = {"__call__", "forward"}


def own_reset(policy: Any) -> Callable[[], Any] | None:
    """Its `reset`, or that of the object whose method it is."""
    if not hasattr(policy, "reset") and isinstance(policy, partial):
        return own_reset(policy.func)
    is_method = inspect.isroutine(policy) and not hasattr(policy, "reset")
    owner = getattr(policy, "__self__", None) if is_method else policy
    if (reset := _reset_of(owner)) is None:
        return None
    try:
        inspect.signature(reset).bind()
    except TypeError as error:
        raise InputError(
            f"The {reset.__name__}() of {name_of(owner)} takes arguments ({error}), so its memory "
            "cannot be cleared. Pass a function that asks it, with a `reset` attribute that takes "
            "none."
        ) from None
    except ValueError:  # Compiled code shows no signature.
        pass
    return reset


def _reset_of(thing: Any) -> Callable[[], Any] | None:
    """An environment's reset is not a policy's."""
    if isinstance(thing, type | ModuleType) or hasattr(thing, "unwrapped"):
        return None
    found = next((getattr(thing, name) for name in RESETS if hasattr(thing, name)), None)
    return found if callable(found) else None


def check_what_it_uses(function: Any) -> None:
    """Of a policy that asks other objects, which nothing would reset or put in evaluation mode."""
    reached, names, _ = _reach(function)
    if (layers := _training_layers(reached)) and "eval" not in names:
        warn(
            f"{name_of(function)} uses a network whose {layers[0]} is in training mode. Unless you "
            "play it that way too, call its eval() first."
        )
    if _is_answered(function, names):
        return
    for thing in filter(_reset_of, reached):
        if _is_users(type(thing)):
            remembers = may_remember(function)
        else:
            is_policy = callable(thing) and not inspect.isroutine(thing)
            remembers = getattr(thing, "has_memory", is_policy)
        if remembers:
            raise InputError(
                f"{name_of(function)} uses a {type(thing).__name__}, whose reset() nothing would "
                f"call between episodes. Pass that object or its method. Or give {SAY_RESET}"
            )


def refuse_lasting_memory(policy: Any) -> None:
    """Of one that acted otherwise in the same episode, if nothing in its code draws by chance."""
    if hasattr(policy, "_actor") or hasattr(policy, "act_batch"):
        return
    reached, names, _ = _reach(policy)
    is_random = any(map(CHANCE.search, names)) or bool(_training_layers(reached))
    if not (is_random or _is_answered(policy, set())) and may_remember(policy):
        raise InputError(
            f"{name_of(policy)} carries a memory from one episode into the next, and has no "
            f"reset() to clear it. Give {SAY_RESET}"
        )


def _training_layers(reached: list[Any]) -> list[str]:
    parts = (part for thing in reached if is_torch_module(thing) for part in thing.modules())
    kinds = (type(part).__name__ for part in parts if part.training)
    return list(filter(TRAINING_LAYER.search, kinds))


def _is_answered(policy: Any, names: set[str]) -> bool:
    """Does it say how its memory is cleared, or clear that itself?"""
    says = hasattr(policy, "reset") or own_reset(policy) or getattr(policy, "pure", False)
    return bool(says or names.intersection(RESETS))


def may_remember(policy: Any) -> bool:
    """Does its code, or code of the user's that it names, write to what outlives a call?"""
    reached, _, functions = _reach(policy)
    has_container = any(isinstance(t, CONTAINERS) or hasattr(type(t), "shape") for t in reached)
    return any(_writes(function, has_container) for function in functions)


def _reach(policy: Any) -> tuple[list[Any], set[str], set[FunctionType]]:
    """All that the user's code can get at from here, the names that it uses, and its functions."""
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
    return list(reached.values()), names, functions


def shows_memory(act: Callable[[Any], Array], observations: Array) -> bool:
    """Do its actions change more when these come in another order than when they come again?"""
    order = np.random.default_rng(0).permutation(len(observations))
    shuffled = np.array(list(map(act, observations[order])), float)[np.argsort(order)]
    first, again = (np.array(list(map(act, observations)), float) for _ in range(2))
    moved, noise = (
        np.abs(other - first).reshape(len(first), -1).sum(axis=1) for other in (shuffled, again)
    )
    more, less = int((moved > noise).sum()), int((moved < noise).sum())
    # An episode's first action may still depend on the one before it.
    return more - less > ERRORS_TO_SHOW * math.sqrt(more + less) * bool(noise[1:].any())


def _is_users(thing: Any) -> bool:
    name = getattr(thing, "__module__", None) or getattr(thing, "__name__", "")
    return name not in sys.modules or name == "__main__" or is_users_module(name, sys.modules[name])


def _named_parts(thing: Any, names: set[str]) -> Iterator[Any]:
    """What code with these names can get at from here."""
    if isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, MethodType):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, HOLDERS):
        items = islice(thing.values() if isinstance(thing, dict) else thing, MAX_ITEMS)
        yield from (
            item for item in items if isinstance(item, HOLDERS) or hasattr(item, "__dict__")
        )
    elif hasattr(type(thing), "cache_info"):
        yield from gc.get_referents(thing)[:MAX_ITEMS]
    elif isinstance(thing, SimpleNamespace) or _is_users(
        thing if isinstance(thing, FunctionType | ModuleType) else type(thing)
    ):
        holders = [getattr(thing, "__dict__", {}), *map(vars, type(thing).__mro__)]
        holders += [thing._modules] if is_torch_module(thing) else []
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
