"""Can the figures be trusted, and how were they made?"""

from typing import Any

from causaltraj import __version__
from causaltraj.core.text import counted
from causaltraj.effects.catalogue import estimator_named
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.reporting.command import log_options
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import (
    Answer,
    Bullets,
    Checks,
    Commands,
    Heading,
    Section,
    Text,
)
from causaltraj.reporting.story.pruning import sbfl_notes
from causaltraj.reporting.tables import Table, numbers_table

# What a failed check means for the reader, by the check's name.
CAVEATS = {
    "Coins match propensities": "The log's stated chances are wrong, so no effect can be trusted.",
    "Enough data": "Most steps are in situations that were met too seldom to measure.",
    "Placebo": "The effects cannot be told from what chance alone gives.",
    "Subset refuter": "One of the largest estimates rests on a few episodes.",
    "Random common cause refuter": "One of the largest estimates rests on a few episodes.",
    "Ranking stability": "Other episodes would put other situations at the top.",
    "Logged return": "So many actions were replaced that the agent mostly failed.",
}
ROUGH_RANKING = (
    "The ranking's model is only rough, since a situation does not settle what comes next. The "
    "effects and the pruning figures do not rest on that model."
)
ROUGH_EFFECTS = "The effects assume that a situation settles what comes next, and here it does not."
GRAVE = {CAVEATS["Coins match propensities"], CAVEATS["Placebo"], ROUGH_EFFECTS}
TERMS = (
    "A coin is the draw that decides whether the policy acts, and its propensity is the chance of "
    "that. An arm is the episodes on one side of it. A discovery is a q-value below 0.05: a "
    "p-value corrected for testing many states, so that about 1 in 20 discoveries or fewer is "
    "chance. A state is Markov if its past tells nothing more about its future."
)


def trust_section(findings: Findings) -> Section:
    is_markov = estimator_named(findings.states["estimator"].iloc[0]).is_markov
    failed = [check.name for check in findings.diagnostics if check.passed is False]
    rough = ROUGH_EFFECTS if is_markov else ROUGH_RANKING
    caveats = list(dict.fromkeys(CAVEATS.get(name, rough) for name in failed))
    if GRAVE & set(caveats):
        answer = Answer("Not as it stands", "", caveats, is_alert=True)
    else:
        short = (
            f"Yes, with {counted(len(caveats), 'caveat')}"
            if caveats
            else "Yes: no check found a problem"
        )
        short = "Only in part" if {"Enough data", "Logged return"} & set(failed) else short
        answer = Answer(short, "At most about 1 in 20 clear findings is chance.", caveats)
    blocks = [
        Text("These checks look for the ways in which the figures could mislead."),
        Text(TERMS, True),
        Checks(findings.diagnostics),
    ]
    return Section("diagnostics", "Can you trust this?", blocks, answer)


def method_section(findings: Findings) -> Section:
    log = findings.log
    results = findings.results
    first = findings.states.iloc[0]
    verdicts = {check.verdict for check in findings.diagnostics} | sbfl_notes(findings)
    notes = [
        f"On the {name}: {note}"
        for name, result in (("effects", results.effects), ("ranking", results.ranking))
        for note in result.notes
        if note not in verdicts and (result is results.effects or note not in results.effects.notes)
    ]
    if results.ranking.provenance.log_id is None:
        notes.append("The ranking does not name its log, and is taken to be of this one.")
    settings = log_options(log) | {"episodes": log.n_episodes, "steps": len(log.steps)}
    settings |= {f"SHA-256 of {role}": digest for role, digest in log.provenance.sha256.items()}
    shown = [[name, str(value)] for name, value in settings.items() if value not in ([], {})]
    meaning = ESTIMAND_MEANINGS.get(first["estimand"], first["estimand"])
    blocks: list[Any] = [
        Text(
            f"Strictly, an effect here is {meaning}. Mutated means that the default action stands "
            f"in for the policy's. The estimator is {first['estimator']}, the discount "
            f"{first['discount']:.6g} and the ranking method {results.ranking.method}. Intervals "
            "treat each episode as one unit."
        ),
        Bullets(notes, True),
    ]
    if (calibration := results.effects.calibration) is not None:
        title = "Calibration on held-out episodes, grouped by predicted effect"
        blocks += [Heading(title), numbers_table(calibration)]
    blocks += [
        Table(["Setting", "Value"], shown, 2),
        Text(f"To make this again with causaltraj {__version__}:"),
        Commands(findings.commands),
    ]
    return Section("settings", "How this was made", blocks)
