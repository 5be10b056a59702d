"""The units of known tasks' features, and what their signs mean, from Gymnasium's source."""

from typing import NamedTuple


class Meaning(NamedTuple):
    unit: str = ""
    negative: str = ""
    positive: str = ""


SIDEWAYS = "moving left", "moving right"
SPIN = "turning clockwise", "turning anticlockwise"
VERTICAL = Meaning("", "sinking", "rising")
MEANINGS = {
    "CartPoleEnv": {
        "cart_position": Meaning("m", "left of the centre", "right of the centre"),
        "cart_velocity": Meaning("m/s", *SIDEWAYS),
        "pole_angle": Meaning("rad", "leaning left", "leaning right"),
        "pole_velocity": Meaning("rad/s", "tipping left", "tipping right"),
    },
    "PendulumEnv": {
        "cos_angle": Meaning("", "below the pivot", "above the pivot"),
        "sin_angle": Meaning("", "on the right", "on the left"),
        "angular_velocity": Meaning("rad/s", *SPIN),
    },
    **{
        task: {"velocity": Meaning("", *SIDEWAYS)}
        for task in ("MountainCarEnv", "Continuous_MountainCarEnv")
    },
    "AcrobotEnv": dict.fromkeys(("upper_velocity", "lower_velocity"), Meaning("rad/s")),
    # The lander and the walker rescale all but their angles.
    "LunarLander": {
        "x": Meaning("", "left of the pad", "right of the pad"),
        "x_velocity": Meaning("", *SIDEWAYS),
        "y_velocity": VERTICAL,
        "angle": Meaning("rad", "leaning right", "leaning left"),
        "angular_velocity": Meaning("", *SPIN),
    },
    "BipedalWalker": {
        "hull_angle": Meaning("rad", "leaning forward", "leaning back"),
        "y_velocity": VERTICAL,
    },
}
JOINTED = ("HopperEnv", "Walker2dEnv", "HalfCheetahEnv")
LINEAR = {
    "height": Meaning("m"),
    "height_velocity": VERTICAL._replace(unit="m/s"),
    "x_velocity": Meaning("m/s", "moving back", "moving forward"),
}


def meaning_of(task: str, name: str) -> Meaning:
    if task in JOINTED:
        return LINEAR.get(name) or Meaning("rad" if name.endswith("_angle") else "rad/s")
    return MEANINGS.get(task, {}).get(name, Meaning())


def subject_of(task: str, name: str) -> str:
    """What a feature's directions are said of."""
    if task == "CartPoleEnv":
        return f"the {name.partition('_')[0]}"
    return "it"
