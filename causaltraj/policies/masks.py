"""Finding the mask of legal actions: in a step's info, or by the method `action_masks()`."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def env_mask(env: Any) -> Any:
    """The method's answer, as sb3-contrib would get it. None if no layer has that method."""
    try:
        method = env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return np.array(method())


def with_mask(info: Mapping[str, Any], env: Any) -> Any:
    """The info, with an `action_mask` if there is one to be had."""
    if "action_mask" in info or (mask := env_mask(env)) is None:
        return info
    return {**info, "action_mask": mask}
