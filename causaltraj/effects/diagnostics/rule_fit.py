"""Do a log's rules hold what the gate learned?"""

from causaltraj.effects.fit import Diagnostic
from causaltraj.logs.log import Log
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

NAME = "Fit of the rules"
MIN_EXPLAINED = 0.7
ROUGH = (
    "So they are a rough summary: the policy matters more in some parts of a rule than in others."
)


def rule_fit_check(log: Log) -> Diagnostic | None:
    """None unless the states are rules that were drawn from a gate."""
    rules = logged_abstraction(log)
    if not isinstance(rules, Rules) or not rules.has_gate:
        return None
    explained = (rules.fitted or {})["explained"]
    if explained is None:
        return Diagnostic(NAME, False, rules.summary())
    if explained < MIN_EXPLAINED:
        return Diagnostic(NAME, False, f"{rules.summary()} {ROUGH}")
    return Diagnostic(NAME, True, rules.summary())
