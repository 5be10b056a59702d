"""Seeding a reset that the user left unseeded, so that its episode can be replayed."""

import ast
import inspect
import textwrap
from typing import Any

from causaltraj.simulators.environments import LIBRARIES
from causaltraj.tasks.recognition import layers


def only_seeds_np_random(env: Any) -> bool:
    """Is it certain that a reset's seed does nothing else? No code is run to find out."""
    own = (kind for layer in layers(env) for kind in type(layer).__mro__ if "reset" in vars(kind))
    is_gymnasium = hasattr(env.unwrapped, "_np_random")
    return is_gymnasium and all(
        kind.__module__.startswith(LIBRARIES) or _hands_seed_on(vars(kind)["reset"]) for kind in own
    )


def _hands_seed_on(reset: Any) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(reset)))))
    except (OSError, TypeError, SyntaxError):
        return False
    names = {"seed", inspect.getfullargspec(reset).varkw}
    calls = (node for node in nodes if isinstance(node, ast.Call))
    resets = (call for call in calls if getattr(call.func, "attr", "") == "reset")
    handed = {keyword.value for call in resets for keyword in call.keywords}
    return all(node in handed for node in nodes if isinstance(node, ast.Name) and node.id in names)
