"""Whose code an error in an episode came from."""

import re
import sys
import traceback

from causaltraj.core.errors import EpisodeError, StepError
from causaltraj.simulators.environments import LIBRARIES
from causaltraj.simulators.signals import RESET, STEP, wrong_values

# They only work for a caller, who answers for what they were given.
TOOLS = {"numpy", "pandas", "scipy", *sys.stdlib_module_names} - {"__main__"}
UNPACKING = re.compile(r"(too many|not enough) values to unpack \(expected ([25])\b")


def episode_error(error: BaseException, places: str) -> Exception:
    """The traceback goes into the message, which survives any executor."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    named = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    packages = [package for package in named if package not in TOOLS]
    trace = "".join(traceback.format_exception(error)).rstrip()
    if not all(f"{package}.".startswith(LIBRARIES) for package in packages):
        return EpisodeError(f"Your code raised in {places}:\n{trace}")
    # A library's wrapper or vector has met the values before we could.
    if (found := UNPACKING.match(str(error))) and frames[-1].f_code.co_name.startswith(
        method := "step" if found[2] == "5" else "reset"
    ):
        count = f"{'more' if found[1] == 'too many' else 'fewer'} than {found[2]} values"
        fault = wrong_values(method, count, STEP if method == "step" else RESET)
        return StepError(f"{fault} Found in {places}.")
    return EpisodeError(
        f"{packages[-1]} raised in {places}. Check the values that the environment and the policy "
        f"return there:\n{trace}"
    )
