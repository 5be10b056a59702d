"""Properties of MuJoCo's models that no keyword sets, each as a factor on the model's own."""

from typing import Any

from causaltraj.core.errors import InputError

PROPERTIES = MASS, FRICTION = "mass", "friction"


def has_physics(env: Any) -> bool:
    return hasattr(getattr(env.unwrapped, "model", None), "geom_friction")


def with_scaled(env: Any, name: str, factor: float) -> Any:
    if not has_physics(env):
        raise InputError(
            f"The environment has no keyword {name}, and is no MuJoCo task that is played in "
            "copies. Give the function that makes it such a keyword."
        )
    if not factor > 0:
        raise InputError(f"{name} is a factor on the model's own, and cannot be {factor:g}.")
    scaled = vars(env.unwrapped).setdefault("scaled_by_causaltraj", {})
    if name in scaled:
        _scale(env.unwrapped.model, name, 1 / scaled.pop(name))
        raise InputError(f"To vary {name}, the function must make a new environment at each call.")
    scaled[name] = factor
    _scale(env.unwrapped.model, name, factor)
    return env


def _scale(model: Any, name: str, factor: float) -> None:
    if name == MASS:  # as with a denser material
        model.body_mass[:] *= factor
        model.body_inertia[:] *= factor
    else:
        model.geom_friction[:, 0] *= factor
        model.pair_friction[:, :2] *= factor
