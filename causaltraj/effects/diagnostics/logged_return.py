"""Do the logged episodes still describe the policy, or have the mutations ruined it?"""

import math

from causaltraj.core.text import number
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.off_policy.own_return import (
    is_the_policys_own,
    own_return,
    own_return_sentence,
)
from causaltraj.logs.log import Log, mean_return

MIN_KEPT = 0.3
LOGGED_RETURN = "Logged return"


def logged_return_check(
    log: Log, own: float = math.nan, default: float = math.nan, estimates: bool = True
) -> Diagnostic | None:
    """None if the episodes are the policy's own.

    The returns of the policy and of the default are the pilot's, unless better ones are given.
    With neither, it `estimates` the policy's from the log.
    """
    pilot = log.setup.provenance.pilot
    design = log.setup.experiment.design
    if design.has_forks or (pilot is None and not (estimates and math.isnan(own))):
        return None
    if pilot is None:
        verdict = "" if is_the_policys_own(log) else own_return_sentence(log, own_return(log))
        return Diagnostic(LOGGED_RETURN, True, verdict) if verdict else None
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
