"""A report's sections in their order, under its opening lines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from causaltraj.core.text import counted, number, percent
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import Section
from causaltraj.reporting.story.changes import changes_section
from causaltraj.reporting.story.decisions import decisions_section
from causaltraj.reporting.story.evaluation import failures_section
from causaltraj.reporting.story.faults import faults_section
from causaltraj.reporting.story.pairs import pairs_section
from causaltraj.reporting.story.pruning import gate_section, methods_section, pruning_section
from causaltraj.reporting.story.trust import method_section, trust_section


@dataclass(frozen=True)
class Story:
    title: str
    opening: str
    sections: Sequence[Section]

    @property
    def headlines(self) -> list[str]:
        return [section.headline for section in self.sections if section.headline]

    @property
    def answered(self) -> list[Section]:
        return [section for section in self.sections if section.answer]

    def summary(self) -> Self:
        """The first screen alone, which is plain data."""
        return replace(self, sections=[section._replace(blocks=()) for section in self.sections])


def story_of(findings: Findings) -> Story:
    results = findings.results
    system = findings.log.setup.system
    sections = [
        changes_section(results.changes, findings.label),
        decisions_section(findings),
        failures_section(results.evaluation),
        faults_section(findings),
        pruning_section(findings),
        gate_section(results.gate, findings.own),
        methods_section(findings),
        pairs_section(results.interactions, findings.label),
        trust_section(findings),
        method_section(findings),
    ]
    title = system.env if system else "Recorded episodes"
    return Story(title, _opening(findings), list(filter(None, sections)))


def _opening(findings: Findings) -> str:
    log = findings.log
    default = findings.situations.default
    episodes = counted(log.n_episodes, "episode")
    alone = ""
    if own := findings.own:
        alone = f" Left alone, it returns {own.return_text} in {counted(own.episodes, 'episode')}."
    if log.design in FORKING:
        return (
            f"The policy played {episodes}. At some steps each was played again with {default} in "
            f"its place, to see what its own decision was worth.{alone}"
        )
    if log.design == SAMPLED:
        return (
            f"The log has {episodes} of a policy that samples its actions, and their mean return "
            f"is {number(log.rows.episode_returns().mean())}. Its own draws show what each "
            f"decision is worth, against a uniformly random action.{alone}"
        )
    rate = log.setup.experiment.design.mutation_rate
    share = percent(rate) if rate else "some"
    where = "the situations of each episode" if log.design == "state" else "its steps"
    return (
        f"The policy played {episodes}. In {share} of {where}, picked by chance, it was overruled "
        f"with {default}, to see what its own decision was worth. Those episodes return "
        f"{number(log.rows.episode_returns().mean())} on average.{alone}"
    )
