"""A report's first screen: four answers, each with the caveats that weaken it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from causaltraj.core.text import counted, number, rate_words
from causaltraj.effects.off_policy.own_return import (
    is_the_policys_own,
    own_return,
    own_return_sentence,
)
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import log_caveats, mean_return
from causaltraj.states.rules import Rules
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.study import decisions, faults
from causaltraj.study.findings import Findings
from causaltraj.study.pruning import pruning_sentences
from causaltraj.study.trust import effect_caveats, is_unsound
from causaltraj.verbs.compare.view import changes_summary
from causaltraj.verbs.debug.view import NONE_CONFIRMED, mended_sentence, missable_sentence
from causaltraj.verbs.evaluate.view import TITLE as HOW_GOOD
from causaltraj.verbs.prune.view import raised_sentence
from causaltraj.verbs.regularize.view import gate_sentence
from causaltraj.verbs.simplify.view import program_caveats, program_sentence

MAX_CAVEATS, MAX_POINTS = 2, 3


class Answer(NamedTuple):
    section: str  # the anchor of the one with the evidence
    question: str
    lead: str
    detail: str = ""
    caveats: Sequence[str] = ()
    is_alert: bool = False
    points: Sequence[tuple[str, str]] = ()  # each with any small print


def answers_of(findings: Findings) -> list[Answer]:
    answers = [_how_good(findings), _which(findings), _where_wrong(findings), _how_simple(findings)]
    if (changes := findings.results.changes) is None:
        return answers
    lead, detail = changes_summary(changes)
    return [
        Answer("changes", "What changed between the two policies?", f"{lead}.", detail),
        *answers,
    ]


def _how_good(findings: Findings) -> Answer:
    evaluation = findings.results.evaluation
    log = findings.log
    answer = Answer("failures" if evaluation else "settings", HOW_GOOD, "")
    if (own := findings.own) is None:
        logged = mean_return(log.whole or log)
        lead = f"The logged episodes return {number(logged)} on average."
        if log.design not in FORKING and not is_the_policys_own(log):
            lead = own_return_sentence(log, own_return(log))
        caveats = ["Its own failure rate is not known. The command evaluate measures it."]
        return answer._replace(lead=lead, caveats=[*caveats, *log_caveats(log)][:MAX_CAVEATS])
    lead = f"It returns {own.return_text} on average"
    if math.isfinite(findings.default_return):
        lead += (
            f", against about {number(findings.default_return)} with {findings.situations.default}"
        )
    caveats = log_caveats(log)
    if own.episodes < MIN_EPISODES:
        caveats.append(f"This rests on only {counted(own.episodes, 'episode')}.")
    return answer._replace(
        lead=f"{lead}.", detail=_failures(findings), caveats=caveats[:MAX_CAVEATS]
    )


def _failures(findings: Findings) -> str:
    own = findings.own
    evaluation = findings.results.evaluation
    if own is None or math.isnan(own.failed):
        if evaluation is None:
            return "The command evaluate tells how often it fails."
        return "Nothing says which of its endings are failures. Name those with --failure."
    episodes = counted(own.episodes, "episode")
    if not own.failed:
        return (
            f"It failed in none of {episodes}, so its failure rate is likely under "
            f"{rate_words(own.failed_high)}."
        )
    sentence = f"It fails in {own.failed_text} of {episodes}"
    if evaluation is None or not (endings := evaluation.details.failure_endings):
        return f"{sentence}."
    sentence += f", {'most often ' * (len(endings) > 1)}as “{endings[0]}”."
    signs = [sign.rule for sign in evaluation.details.signs if sign.ending == endings[0]]
    return sentence + "".join(f" A warning sign of that is {rule}." for rule in signs[:1])


def _which(findings: Findings) -> Answer:
    states = findings.states
    total = counted(len(states), "situation")
    caveats = effect_caveats(findings)[:MAX_CAVEATS]
    answer = Answer("top", decisions.TITLE, "", "", caveats, is_unsound(findings))
    if (states["status"] == "constant_outcome").any():
        lead = "Every episode had the same return, so no decision can be told from another."
        return answer._replace(lead=lead, caveats=(), is_alert=True)
    if not findings.leading:
        lead = f"No clear gain in any of {total}."
        if states["q_value"].isna().all():
            lead = f"The {total} are ranked, but none was tested."
        first = findings.situations.decision(states["state"].iloc[0])
        return answer._replace(lead=lead, detail=f"The ranking's best guess is its #1. {first}")
    rows = [next(group.itertuples()) for group in findings.leading[:MAX_POINTS]]
    situations = findings.situations
    points = [
        (
            f"#{row.rank} {situations.decision(row.state)} "
            f"{decisions.verdict_of(row, decisions.effect_unit(findings))}, and "
            f"{decisions.meeting_of(findings, row)}.",
            situations.exact(row.state),
        )
        for row in rows
    ]
    return answer._replace(
        lead=f"The policy clearly gains in {len(findings.gains):,} of {total}.",
        detail=_when_it_matters(findings)
        + (
            f"Against {situations.default}, {'these earn' if rows[1:] else 'this earns'} most an "
            "episode:"
        ),
        points=points,
    )


def _when_it_matters(findings: Findings) -> str:
    """Of the clear gains, the rule whose steps need the policy most."""
    rules = findings.situations.abstraction
    if not (isinstance(rules, Rules) and rules.needs) or rules.needs_policy or len(rules.needs) < 2:
        return ""
    key = max(findings.gains["state"], key=lambda own: rules.needs.get(own, 0))
    when = rules.gist(key) or rules.words(key)
    return f"Step for step, it matters most when {when} (#{findings.ranks[key]}). "


def _where_wrong(findings: Findings) -> Answer:
    found = findings.results.faults
    answer = Answer("faults", faults.TITLE, "")
    if found is not None and len(found.confirmed_rows):
        first = next(found.confirmed_rows.itertuples())
        count = found.confirmed_rows["patch"].nunique()
        more = len(found.confirmed_rows) - 1
        lead = f"Yes: {counted(count, 'fault')} confirmed. {mended_sentence(found)}"
        detail = faults.fault_title(findings, found, first)
        detail += f" The mend has {counted(more, 'further edit')}." * bool(more)
        return answer._replace(lead=lead.strip(), detail=detail, is_alert=True)
    lead = faults.unsearched_sentence(findings)
    caveats = []
    if found is not None:
        lead = NONE_CONFIRMED
        caveats = [missable_sentence(found)]
    leads = _leads(findings)
    return answer._replace(lead=lead, detail=leads, caveats=caveats, is_alert=bool(leads))


def _leads(findings: Findings) -> str:
    """The strongest sign of a fault that no test has confirmed."""
    found = findings.results.faults
    if found is not None and found.to_frame()["trade_off"].any():
        return "An edit raises the return, but also the failure rate, so it is a trade-off."
    if findings.curves is not None and (raised := raised_sentence(findings.curves, findings.own)):
        return raised
    if suspects := findings.better_actions:
        return f"{suspects[0]} That is only a lead."
    for row in findings.losses.nsmallest(1, "effect").itertuples():
        others = f" So it was in {len(findings.losses) - 1:,} more." * (len(findings.losses) > 1)
        return (
            f"Episodes did better with {findings.situations.default} than with the policy in this "
            f"situation: {findings.label(row.state)}.{others} That is a lead, and no more."
        )
    return ""


def _how_simple(findings: Findings) -> Answer:
    """A program if there is one, and how seldom the policy itself must act."""
    results = findings.results
    default = findings.situations.default
    found: dict[str, str] = {}  # by the section with the evidence
    caveats = []
    if results.program is not None:
        found["program"] = program_sentence(results.program)
        caveats += program_caveats(results.program)
    if results.gate is not None and (sentence := gate_sentence(results.gate, default)):
        found["gate"] = sentence
        caveats += results.gate.notes
    elif findings.curves is not None:
        found["pruning"] = pruning_sentences(findings, findings.curves)[0]
    unknown = ["That was not measured.", "The commands simplify and regularize find out."]
    lead, *rest = found.values() or unknown
    section = next(iter(found), "settings")
    return Answer(section, "How simple can it be?", lead, " ".join(rest), caveats[:MAX_CAVEATS])
