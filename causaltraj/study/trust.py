"""Can the figures be trusted, and how were they made?"""

from causaltraj import __version__
from causaltraj.core.text import counted
from causaltraj.effects.catalogue import estimator_named
from causaltraj.effects.diagnostics.markov_check import NAME as MARKOV
from causaltraj.effects.diagnostics.rule_fit import NAME as RULE_FIT
from causaltraj.effects.diagnostics.sample_size import NAME as ENOUGH_DATA
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.pages.blocks import (
    Block,
    Bullets,
    Checks,
    Commands,
    Heading,
    Section,
    Table,
    Text,
    numbers_table,
)
from causaltraj.study.command import log_options
from causaltraj.study.findings import Findings

# What a failed check means for the effects, by the check's name, the gravest first.
WRONG_CHANCES = "The log's stated chances are wrong, so no effect can be trusted."
LIKE_CHANCE = "The effects cannot be told from what chance alone gives."
NOT_MARKOV = "The effects assume that a situation tells all that matters, and here it does not."
FRAGILE = "One of the largest estimates rests on a few episodes."
CAVEATS = {
    "Coins match propensities": WRONG_CHANCES,
    "Placebo": LIKE_CHANCE,
    MARKOV: NOT_MARKOV,
    "Logged return": "So many actions were replaced that the agent mostly failed.",
    ENOUGH_DATA: "The log is too small to show most effects, so more decisions may matter.",
    RULE_FIT: "The rules are only a rough summary of where the policy is needed.",
    "Subset refuter": FRAGILE,
    "Random common cause refuter": FRAGILE,
    "Ranking stability": "The ranking for pruning is unstable: a rerun would have another top.",
}
GRAVE = {WRONG_CHANCES, LIKE_CHANCE, NOT_MARKOV}
ROUGH_RANKING = (
    "The ranking is approximate: it assumes that the agent's situation tells all that matters, and "
    "here some of that is hidden. The effects and the pruning results do not assume it."
)
TERMS = (
    "A coin is the draw that decides whether the policy acts, and its propensity is the chance of "
    "that. An arm is the episodes on one side of it. A discovery is a q-value below 0.05: a "
    "p-value corrected for testing many states, so that about 1 in 20 discoveries or fewer is "
    "chance. A state is Markov if its past tells nothing more about its future."
)


def _failed(findings: Findings) -> set[str]:
    return {check.name for check in findings.diagnostics if check.passed is False}


def _are_effects_markov(findings: Findings) -> bool:
    return estimator_named(findings.states["estimator"].iloc[0]).is_markov


def effect_caveats(findings: Findings) -> list[str]:
    failed = _failed(findings)
    if not _are_effects_markov(findings):
        failed.discard(MARKOV)
    return list(dict.fromkeys(caveat for name, caveat in CAVEATS.items() if name in failed))


def is_unsound(findings: Findings) -> bool:
    return bool(GRAVE & set(effect_caveats(findings)))


def trust_section(findings: Findings) -> Section:
    caveats = effect_caveats(findings)
    if MARKOV in _failed(findings) and not _are_effects_markov(findings):
        caveats.append(ROUGH_RANKING)
    verdict = "No check found a problem."
    if is_unsound(findings):
        verdict = "Not as it stands."
    elif caveats:
        verdict = f"Yes, with {counted(len(caveats), 'caveat')}."
    if not is_unsound(findings):
        verdict += " At most about 1 in 20 clear findings is chance."
    blocks: list[Block] = [
        Text(verdict),
        Bullets(caveats),
        Heading("The checks"),
        Checks(findings.diagnostics),
        Text(TERMS, True),
    ]
    return Section("diagnostics", "Can you trust this?", blocks)


def method_section(findings: Findings) -> Section:
    log = findings.log
    results = findings.results
    first = findings.states.iloc[0]
    verdicts = {check.verdict for check in findings.diagnostics} | findings.sbfl_notes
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
    blocks: list[Block] = [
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
