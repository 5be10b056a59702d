"""How patches from a user's table meet observations, which the table does not describe.

An export holds these functions as they are, so they use nothing but NumPy.
"""

from typing import Any

import numpy as np


def table_state(states: dict, value: Any) -> str:
    """The key of the patched state that this is, if any. `states` has their numbers or words."""
    if isinstance(value, str):
        return value
    numbers = np.ravel(value)
    known = {key: own for key, own in states.items() if not isinstance(own, str)}
    known = {key: own for key, own in known.items() if len(own) == len(numbers)}
    if states and not (known and numbers.dtype.kind in "biuf"):
        raise ValueError(
            f"The table's states are like {next(iter(states))!r}, unlike {value!r}. "
            "Pass abstraction=, a function that gives an observation's state."
        )
    kind = np.float32 if numbers.dtype == np.float32 else float
    equal = (key for key, own in known.items() if (np.array(own, kind) == numbers).all())
    return next(equal, f"other than {list(known)}")


def table_features(names: list, values: Any) -> Any:
    """In the table's order. A dict gives them by name."""
    if isinstance(values, dict) and values.keys() >= set(names):
        values = [values[name] for name in names]
    if isinstance(values, dict) or np.size(values) != len(names):
        raise ValueError(
            f"These patches read {', '.join(names)}, which the observation does not give in that "
            "order or by name. Pass features=, a function that does."
        )
    return np.ravel(values).astype(np.float32)
