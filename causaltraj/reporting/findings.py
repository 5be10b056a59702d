"""What a report says, whatever its format."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.logged_return import logged_return_check
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import Effects, is_clear
from causaltraj.evaluation.comparing.comparison import Comparison
from causaltraj.evaluation.curves import Curves
from causaltraj.evaluation.gate import GATE, RANDOM, Gate
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.logs.log import Log
from causaltraj.logs.policy_actions import policy_actions
from causaltraj.ranking.result import Ranking
from causaltraj.reporting import tables
from causaltraj.reporting.cards import describe_state
from causaltraj.reporting.command import log_options
from causaltraj.reporting.figures import AXES, curve_figure, effects_figure, gate_figure
from causaltraj.reporting.maps import effect_map, episodes_figure
from causaltraj.reporting.style import png
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

TOP_CARDS, TOP_RULE_CARDS, TOP_ROWS, BUG_CARDS = 8, 12, 20, 4


@dataclass(frozen=True, eq=False)
class Findings:
    log: Log
    effects: Effects
    ranking: Ranking
    curves: Curves | None
    comparison: Comparison | None
    gate: Gate | None
    diagnostics: Sequence[Diagnostic]
    commands: Sequence[str]
    frames: Mapping[str, Array]

    @cached_property
    def states(self) -> pd.DataFrame:
        """Every state's effect, rank and action, in the ranking's order."""
        ranks = self.ranking._table.set_index("state")["rank"]
        table = self.effects._table.join(ranks, "state").sort_values("rank", kind="stable")
        rank = table["rank"].fillna(ranks.max() + 1).astype(int)
        return table.assign(
            clear=is_clear(table),
            rank=rank,
            action=table["state"].map(policy_actions(self.log)).astype(str).fillna(""),
        )

    @cached_property
    def significant(self) -> pd.DataFrame:
        return self.states[self.states["clear"]]

    @cached_property
    def bugs(self) -> pd.DataFrame:
        return self.significant[self.significant["effect"] < 0].sort_values("effect")

    @cached_property
    def leading(self) -> pd.DataFrame:
        """The states with a clear gain, then the rest, each group in the ranking's order."""
        gains = self.states["clear"] & (self.states["effect"] > 0)
        return pd.concat([self.states[gains], self.states[~gains]])

    @cached_property
    def _has_rules(self) -> bool:
        return isinstance(logged_abstraction(self.log), Rules)

    @property
    def _n_cards(self) -> int:
        return TOP_RULE_CARDS if self._has_rules else TOP_CARDS

    def pictured_states(self) -> list[str]:
        return [*self.leading["state"][: self._n_cards], *self.bugs["state"][:BUG_CARDS]]

    def with_frames(self, frames: Mapping[str, Array]) -> "Findings":
        return replace(self, frames=frames)

    @cached_property
    def page(self) -> dict[str, Any]:
        """The templates' variables. `images` holds the PNGs that the others name."""
        images: dict[str, bytes] = {"effects": png(effects_figure(self.leading))}
        if figure := effect_map(self.log, self.states):
            images["map"] = png(figure)
        first, settings = self.leading.iloc[0], log_options(self.log)
        calibration = self.effects.calibration
        return {
            "title": settings.get("env", "Recorded episodes"),
            "log": self.log,
            "n_steps": len(self.log.steps),
            "estimate": first,
            "meaning": ESTIMAND_MEANINGS.get(first["estimand"], first["estimand"]),
            "method": self.ranking.method,
            "n_estimated": int((self.states["status"] == "ok").sum()),
            "n_tested": int(self.states["q_value"].notna().sum()),
            "n_helpful": len(self.significant) - len(self.bugs),
            "n_bugs": len(self.bugs),
            "cards": self._cards(self.leading.head(self._n_cards), images),
            "bug_cards": self._cards(self.bugs.head(BUG_CARDS), images),
            "top_table": tables.states_table(self.states.head(TOP_ROWS)),
            "bug_table": tables.states_table(self.bugs.head(TOP_ROWS)),
            "calibration": None if calibration is None else tables.numbers_table(calibration),
            "notes": self._notes(),
            "diagnostics": self.diagnostics,
            "failed": [check.name for check in self.diagnostics if check.passed is False],
            "settings": settings | {"episodes": self.log.n_episodes},
            "hashes": self.log.provenance.sha256,
            "commands": self.commands,
            "pruning": self._pruning(images),
            "gate": self._gate(images),
            "has_rules": self._has_rules,
            "returns": logged_return_check(self.log),
            "images": images,
        }

    def _notes(self) -> list[str]:
        verdicts = {check.verdict for check in self.diagnostics}
        notes = dict.fromkeys((*self.effects.notes, *self.ranking.notes))
        if self.ranking.provenance.log_id is None:
            notes["The ranking does not name its log, and is taken to be of this one."] = None
        return [note for note in notes if note not in verdicts]

    def _cards(self, states: pd.DataFrame, images: dict[str, bytes]) -> list[dict[str, Any]]:
        cards: list[dict[str, Any]] = []
        abstraction = logged_abstraction(self.log)
        for row in states.to_dict("records"):
            picture, features = describe_state(self.log, row["state"], self.frames)
            name = f"state-{states.index[len(cards)]}"
            if picture:
                images[name] = picture
            words = abstraction.describe(row["state"]) if abstraction else ""
            cards.append(row | {"image": picture and name, "features": features, "words": words})
        return cards

    def _gate(self, images: dict[str, bytes]) -> dict[str, Any] | None:
        if self.gate is None:
            return None
        images["gate"] = png(gate_figure(self.gate._table))
        shares = self.gate.summary().set_index("method")["steps_for_90"]
        return {
            "steps": shares[GATE],
            "random_steps": shares.get(RANDOM, math.nan),
            "table": tables.gate_table(self.gate),
            "notes": self.gate.notes,
        }

    def _pruning(self, images: dict[str, bytes]) -> dict[str, Any] | None:
        if self.curves is None:
            return None
        table, summary = self.curves._table, self.curves.summary()
        images |= {share: png(curve_figure(table, share)) for share in AXES}
        methods = list(summary["method"])
        method = self.ranking.method if self.ranking.method in methods else methods[0]
        own, curve = summary[summary["method"] == method], table[table["method"] == method]
        return {
            "method": method,
            "defined": bool(table["recovered"].notna().any()),
            "states": own["states_for_90"].mean(skipna=False),
            "steps": own["steps_for_90"].mean(skipna=False),
            "most": curve["recovered"].max(),
            "n_runs": table["run"].nunique(),
            "original": table["original_return"].mean() if "original_return" in table else None,
            "default": table["default_return"].mean() if "default_return" in table else None,
            "table": tables.curves_table(self.curves),
            "tests": self.comparison and tables.methods_table(self.comparison),
            "notes": dict.fromkeys([*self.curves.notes, *(self.comparison or self.curves).notes]),
            "example": _example(table, images),
        }


def _example(curves: pd.DataFrame, images: dict[str, bytes]) -> Any:
    if "example" not in curves or not curves["example"].fillna("").any():
        return None
    row = curves[curves["example"].fillna("") != ""].iloc[0]
    try:
        images["episodes"] = png(episodes_figure(json.loads(row["example"])))
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"The curves' column 'example' is damaged ({error}). Clear it.") from error
    return row
