"""Do the logged episodes still describe the policy, or have the mutations ruined it?"""

from causaltraj.effects.fit import Diagnostic
from causaltraj.logs.log import Log, mean_return

MIN_KEPT = 0.3


def logged_return_check(log: Log) -> Diagnostic | None:
    """None if the policy's own return is not known, or the episodes are the policy's own."""
    pilot = log.setup.provenance.pilot
    design = log.setup.experiment.design
    if pilot is None or design.has_forks:
        return None
    logged = mean_return(log)
    gain = pilot.policy_return - pilot.default_return
    verdict = (
        f"The logged episodes return {logged:.4g} at the mutation rate {design.rate:g}, against "
        f"{pilot.policy_return:.4g} for the policy alone and {pilot.default_return:.4g} for the "
        f"default action alone (means of {pilot.episodes} pilot episodes)."
    )
    if gain > 0 and logged - pilot.default_return < MIN_KEPT * gain:
        advice = "So the effects are those of a policy that mostly fails. Lower the mutation rate."
        return Diagnostic("Logged return", False, f"{verdict} {advice}")
    return Diagnostic("Logged return", True, verdict)
