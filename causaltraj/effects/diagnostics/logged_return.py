"""Do the logged episodes still describe the policy, or have the mutations ruined it?"""

import math

from causaltraj.core.text import number
from causaltraj.effects.fit import Diagnostic
from causaltraj.logs.log import Log, mean_return

MIN_KEPT = 0.3
LOGGED_RETURN = "Logged return"


def logged_return_check(
    log: Log, own: float = math.nan, default: float = math.nan
) -> Diagnostic | None:
    """None if the policy's own return is not known, or the episodes are the policy's own.

    The returns of the policy and of the default are the pilot's, unless better ones are given.
    """
    pilot = log.setup.provenance.pilot
    design = log.setup.experiment.design
    if pilot is None or design.has_forks:
        return None
    source = f" (means of {pilot.episodes} pilot episodes)" if math.isnan(own) else ""
    own = pilot.policy_return if math.isnan(own) else own
    default = pilot.default_return if math.isnan(default) else default
    logged = mean_return(log)
    verdict = (
        f"The logged episodes return {number(logged)} at the mutation rate {design.rate:g}, "
        f"against {number(own)} for the policy alone and {number(default)} for the default action "
        f"alone{source}."
    )
    if own > default and logged - default < MIN_KEPT * (own - default):
        advice = "So the effects are those of a policy that mostly fails. Lower the mutation rate."
        return Diagnostic(LOGGED_RETURN, False, f"{verdict} {advice}")
    return Diagnostic(LOGGED_RETURN, True, verdict)
