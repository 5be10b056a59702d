"""A report's sections in their order, under its opening."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from causaltraj.core.text import counted, percent
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import Bullets, Heading, Section, Text
from causaltraj.reporting.story.changes import changes_section
from causaltraj.reporting.story.decisions import decisions_section
from causaltraj.reporting.story.evaluation import failures_section
from causaltraj.reporting.story.faults import faults_section
from causaltraj.reporting.story.gate import gate_section
from causaltraj.reporting.story.methods import methods_section
from causaltraj.reporting.story.opening import Answer, answers_of
from causaltraj.reporting.story.pairs import pairs_section
from causaltraj.reporting.story.program import program_section
from causaltraj.reporting.story.pruning import pruning_section
from causaltraj.reporting.story.trust import method_section, trust_section


@dataclass(frozen=True)
class Story:
    title: str
    experiment: str
    answers: Sequence[Answer]
    sections: Sequence[Section]

    def summary(self) -> Self:
        """The first screen alone, which is plain data."""
        return replace(self, sections=())


def story_of(findings: Findings) -> Story:
    results = findings.results
    system = findings.log.setup.system
    sections = [
        changes_section(results.changes, findings.label, findings.states["estimator"].iloc[0]),
        failures_section(results.evaluation),
        decisions_section(findings),
        faults_section(findings),
        program_section(findings),
        gate_section(findings),
        pruning_section(findings),
        pairs_section(results.interactions, findings.short_label),
        trust_section(findings),
        methods_section(findings),
        method_section(findings),
    ]
    title = system.env if system else "Recorded episodes"
    return Story(title, _experiment(findings), answers_of(findings), list(filter(None, sections)))


def _experiment(findings: Findings) -> str:
    log = findings.log
    default = findings.situations.default
    episodes = counted(log.n_episodes, "episode")
    if log.design in FORKING:
        return (
            f"The policy played {episodes}. At some steps each was played again with {default} in "
            "its place, to see what its own decision was worth."
        )
    if log.design == SAMPLED:
        return (
            f"The log has {episodes} of a policy that samples its actions. Its own draws show "
            "what each decision is worth, against a uniformly random action."
        )
    rate = log.setup.experiment.design.mutation_rate
    share = percent(rate) if rate else "some"
    where = "the situations of each episode" if log.design == "state" else "its steps"
    return (
        f"The policy played {episodes}. In {share} of {where}, picked by chance, it was overruled "
        f"with {default}, to see what its own decision was worth."
    )


def story_blocks(story: Story) -> list[Any]:
    """What a report's first screen says."""
    blocks: list[Any] = [Text(story.experiment)]
    for answer in story.answers:
        blocks += [Heading(answer.question), Text(f"{answer.lead} {answer.detail}".strip())]
        blocks.append(Bullets([f"Caveat: {caveat}" for caveat in answer.caveats]))
    return blocks
