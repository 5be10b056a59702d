"""All that is known of one log, which a report's sections draw on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.estimate import better_actions
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.inference.testing import is_clear
from causaltraj.effects.result import Effects
from causaltraj.effects.view import suspect_sentences
from causaltraj.logs.log import Log, parent_steps
from causaltraj.ranking.baselines import passing
from causaltraj.ranking.result import Ranking
from causaltraj.states.rules import Rules
from causaltraj.stats.performance import Performance
from causaltraj.study.situations import Situations
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.prune.summaries import whole_and_pruned
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.regularize.view import gate_default_return
from causaltraj.verbs.simplify.program import Program

TOP_CARDS = 8
UNPROVEN_CARDS = 4
TOP_RULE_CARDS = 12
SUSPECT_CARDS = 4
MAX_PICTURED = 500


@dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    effects: Effects
    ranking: Ranking
    curves: Sequence[Curves] = ()
    evaluation: Evaluation | None = None
    gate: Gate | None = None
    faults: Faults | None = None
    why_no_faults: str = ""  # if the log could not be searched
    program: Program | None = None
    why_no_program: str = ""  # if a search for one was refused
    interactions: Interactions | None = None
    changes: Comparison | None = None  # of this log with another policy's


@dataclass(frozen=True, eq=False)
class Findings:
    log: Log
    results: Results
    curves: Curves | None  # joined
    comparison: Comparison | None  # of their methods
    diagnostics: Sequence[Diagnostic]
    commands: Sequence[str]
    frames: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def situations(self) -> Situations:
        return Situations(self.log, self.frames)

    @cached_property
    def own(self) -> Performance | None:
        """The one figure for the policy's own return: that from the most episodes."""
        results = self.results
        if results.evaluation is not None:
            return results.evaluation.performance()
        known = [whole_and_pruned(c.to_frame())[0] for c in results.curves]
        known += [results.gate.chosen.before] if results.gate else []
        if results.faults and not results.faults.search.is_from_log:
            known.append(results.faults.before_and_after()[0])
        known += [results.program.details.policy] if results.program else []
        if pilot := self.log.setup.provenance.pilot:
            known.append(Performance(pilot.policy_return, episodes=pilot.episodes))
        measured = (one for one in known if math.isfinite(one.mean_return))
        return max(measured, key=lambda one: one.episodes, default=None)

    @cached_property
    def better_actions(self) -> list[str]:
        """In sentences, the other actions that did clearly better in some state."""
        better = better_actions(self.log, float(self.states["discount"].iloc[0]), 0)
        if len(better) and self.results.faults:  # Those have their verdict.
            judged = self.results.faults.to_frame().query("confirmed or trade_off")
            better = better[~better["state"].isin(judged["state"])]
        opening = "when {}" if self.has_rules else "in the situation “{}”"
        return suspect_sentences(
            better, lambda key: opening.format(key if self.has_rules else self.situations.name(key))
        )

    @cached_property
    def default_return(self) -> float:
        """The one figure for the return with the default action alone. NaN if none is known."""
        if self.curves is not None and "default_return" in (table := self.curves.to_frame()):
            return float(table["default_return"].mean())
        if (gate := self.results.gate) is not None:
            return gate_default_return(gate)
        pilot = self.log.setup.provenance.pilot
        return pilot.default_return if pilot else math.nan

    @cached_property
    def states(self) -> pd.DataFrame:
        """Every state's effect, in the one order that a report has.

        The clear gains come first, by what they `earn`. The others follow the ranking.
        """
        places = self.results.ranking.to_frame().set_index("state")["rank"].rename("place")
        table = self.results.effects.to_frame().join(places, "state")
        means = {name: table.get(name, np.nan) for name in ("mean_policy", "mean_default")}
        table = table.assign(clear=is_clear(table), met=table["state"].map(self._meetings), **means)
        earns = (table["effect"] * table["met"]).where(table["clear"] & (table["effect"] > 0))
        table = table.assign(earns=earns).sort_values(
            ["earns", "place"], ascending=[False, True], kind="stable"
        )
        return table.assign(rank=np.arange(1, len(table) + 1))

    @property
    def _meetings(self) -> pd.Series:
        """By state, how often an episode has its effect: at most once, or else at each visit."""
        steps = parent_steps(self.log)
        steps = steps.drop_duplicates(["episode", "state"]) if self.log.design == "state" else steps
        return steps["state"].value_counts() / self.log.n_episodes

    @cached_property
    def ranks(self) -> dict[str, int]:
        return dict(zip(self.states["state"], self.states["rank"], strict=True))

    @property
    def gains(self) -> pd.DataFrame:
        return self.states[self.states["clear"] & (self.states["effect"] > 0)]

    @property
    def losses(self) -> pd.DataFrame:
        return self.states[self.states["clear"] & (self.states["effect"] < 0)]

    @property
    def has_rules(self) -> bool:
        return isinstance(self.situations.abstraction, Rules)

    @cached_property
    def leading(self) -> list[pd.DataFrame]:
        """The clear gains that earn most. Each table has one description."""
        return self.alike(self.gains)[: TOP_RULE_CARDS if self.has_rules else TOP_CARDS]

    @cached_property
    def on_cards(self) -> list[pd.DataFrame]:
        """Only if nothing is proven do the top guesses get cards."""
        return self.leading or self.alike(self.states[~self.states["clear"]][:UNPROVEN_CARDS])

    @cached_property
    def sbfl_notes(self) -> set[str]:
        """The rankings' own notes on their threshold, which the report puts in a sentence."""
        results = self.results.ranking, *self.results.curves
        asked = {result.provenance.options.get("pass_threshold") for result in results}
        return {passing(self.log, threshold)[2] for threshold in asked}

    def alike(self, states: pd.DataFrame) -> list[pd.DataFrame]:
        """Grouped by their description, since several views can have the same one."""
        words = states["state"].map(str if self.has_rules else self.situations.decision)
        return [group for _, group in states.groupby(words, sort=False)]

    def label(self, key: str) -> str:
        """The state by its rank and in words. One that the log never met has only its key."""
        return f"#{self.ranks[key]} {self.situations.name(key)}" if key in self.ranks else key

    def short_label(self, key: str) -> str:
        """Two rules are too long for one sentence, and the report lists them all by rank."""
        is_listed = self.has_rules and self.ranks.get(key, math.inf) <= TOP_RULE_CARDS
        return f"Situation #{self.ranks[key]}" if is_listed else self.label(key)

    def states_to_render(self) -> list[str]:
        """Those on cards; and where no sketch can stand in, the top of the table too."""
        faults = self.results.faults
        faulty = [] if faults is None else faults.confirmed_rows["state"]
        has_sketches = self.situations.sketch(self.states["state"].iloc[0]) is not None
        table = self.states["state"][: 0 if has_sketches else MAX_PICTURED]
        cards = [group["state"].iloc[0] for group in self.on_cards]
        return [*cards, *self.losses["state"][:SUSPECT_CARDS], *faulty, *table]
