"""The result of `debug`. The rows of its table are the patches."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import pandas as pd

from causaltraj.core.errors import InputError, warn
from causaltraj.core.specs import spec_from
from causaltraj.core.text import number
from causaltraj.core.types import AnyPath
from causaltraj.deploy.exports.checking import write_patch
from causaltraj.deploy.exports.kept_steps import KeptSteps
from causaltraj.deploy.exports.patch_asking import asking_source
from causaltraj.deploy.exports.patch_source import PatchScript
from causaltraj.deploy.exports.source_text import identifiers
from causaltraj.edits.edits import (
    ACTION_EDITS,
    INPUT_EDITS,
    SHIFT_ACTION,
    WHOLE_ACTION,
    Edit,
    action_targets,
)
from causaltraj.edits.patches import Patch, Patches
from causaltraj.edits.wiring import Wiring
from causaltraj.logs.observations import Place
from causaltraj.models.rules import Condition, Rule
from causaltraj.pages.results import KEPT_STEPS, Result, View
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.masks import MASK_KEYS
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.performance import Performance
from causaltraj.tasks.units import meaning_of
from causaltraj.verbs.debug import view

if TYPE_CHECKING:
    from causaltraj.rollout.filming import Film

REFERENCE = "reference"
ACTION_COLUMNS = ("policy_action", "better_action")
EDITED = (
    "The confirmed rows were edited after the search. The gains and returns were measured before "
    "that, and do not describe the patches as they now stand."
)
# Older files lack these. The values are what their rows get.
LATER_COLUMNS = {
    "change": "",
    **dict.fromkeys(("gain_alone", "failed_change"), math.nan),
    "trade_off": False,
    **dict.fromkeys(("edit", "target"), ""),
    "amount": math.nan,
    "worth": math.nan,
}


@dataclass(frozen=True)
class FaultSearch:
    """What a search found besides its table, as plain data."""

    rules: Mapping[str, tuple[Condition, ...]] = field(default_factory=dict)  # by their words
    source: str | None = None  # of the features, if the patches are rules
    action_names: Mapping[str, str] = field(default_factory=dict)
    return_before: float = math.nan
    return_after: float = math.nan
    gain_interval: Sequence[float] = (math.nan, math.nan)
    episodes: int = 0  # behind those returns
    missable: float = math.nan
    before: Performance = field(default_factory=Performance)  # on those episodes
    after: Performance = field(default_factory=Performance)
    shown_seed: int | None = None  # of one of them, which is typical of those that gain
    measured: str | None = None  # the digest of the patches that gave `return_after`
    tried: int = 0  # changes, of which the table may list only the best
    vocabulary: Mapping[str, Any] = field(default_factory=dict)  # of the rules' features
    places: Sequence[Place] = ()  # of the numbers that those features are read from
    inputs: Mapping[str, Place] = field(default_factory=dict)  # that an edit may name
    named: Mapping[str, str] = field(default_factory=dict)  # by role, the files that it was given
    is_batched: bool = False  # the policy takes arrays
    has_act_batch: bool = False
    wirings: Mapping[str, Wiring] = field(default_factory=dict)  # by `wiring_key`
    trained_return: float = math.nan  # in the simulator of `trained_in`
    evidence: str = "simulator"  # or a recorder's or collect's "log", or a user's "table"

    @property
    def is_from_log(self) -> bool:
        return self.evidence != "simulator"

    @property
    def table_features(self) -> Sequence[str] | None:
        """Their names, which may be none, if the evidence is a table."""
        return self.vocabulary.get("names", ()) if self.evidence == "table" else None

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        if "rules" not in data:  # Format 2 has whole patches beside the table.
            patches = (patch for fix in data["fixes"] for patch in fix)
            rules = {state: bounds for state, _, _, bounds in patches if bounds is not None}
            data = {**data, "rules": rules}
        return msgspec.convert(data, cls)


@dataclass(frozen=True, eq=False, repr=False)
class Faults(Result):
    """The edits that were tried, the confirmed ones first. Only those are faults.

    A row's gain is on top of the confirmed patches with a lower `patch` number. Rows that share
    that number were tested as one. `gain_alone` is that of the row's edit with no other, and
    `worth` is what the others lose without it.
    """

    search: FaultSearch = field(default_factory=FaultSearch)
    _kept: KeptSteps = field(default_factory=KeptSteps)
    # For `PatchedPolicy`, in the process that made the search.
    _code: Mapping[str, Any] = field(default_factory=dict)
    _films: Callable[[], list[Film]] = list  # of one episode, without the patches and with them

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "state": str,
        **dict.fromkeys(ACTION_COLUMNS, object),
        **dict.fromkeys(("gain", "ci_low", "ci_high", "q_value"), float),
        "confirmed": bool,
        "episode_seed": object,
        "stage": str,
        **dict.fromkeys(("episodes", "patch"), int),
        **{name: type(blank) for name, blank in LATER_COLUMNS.items()},
    }
    _BLANKS: ClassVar[Mapping[str, Any]] = LATER_COLUMNS
    _ATTACHED: ClassVar[Mapping[str, Any]] = {
        "search": FaultSearch.from_data,
        KEPT_STEPS: KeptSteps.from_data,
    }
    _IS_LIST: ClassVar[bool] = True
    _NEEDS_ACTIONS: ClassVar[bool] = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}, "_films": list}

    @property
    def return_before(self) -> float:
        """The policy's mean return, on episodes that played no part in any choice.

        From a log, it is an estimate for the policy acting alone, or NaN.
        """
        return self.search.return_before

    @property
    def return_after(self) -> float:
        """That of the policy with the confirmed patches, on the same episodes."""
        return self.search.return_after

    @property
    def missable(self) -> float:
        """The most that another action in one state could gain. Infinite unless all were tried."""
        return self.search.missable

    def before_and_after(self) -> tuple[Performance, Performance]:
        search = self.search
        if search.before.episodes:
            return search.before, search.after
        returns = search.return_before, search.return_after  # all that format 2 has
        before, after = (Performance(value, episodes=search.episodes) for value in returns)
        return before, after

    def export(self, out: AnyPath, *, trade_offs: bool = False) -> None:
        """Write the confirmed edits to `out`, a .py file that needs only NumPy.

        Its function `patch(policy)` gives the mended policy. `trade_offs` is as in `PatchedPolicy`.
        Nothing is written unless it acts as that does, on steps from the judging episodes.
        """
        patches = self.patches(trade_offs)
        if path := self._export_path(out, [".py"], has_found=bool(patches.patches)):
            script = self._script(patches, path.parent)
            write_patch(path, script, self._kept, self._code)
            if not patches.patches:
                warn(f"{path} holds no edit, since this search confirmed none.")

    def _script(self, patches: Patches, folder: Path) -> PatchScript:
        search = self.search
        seen = self._kept.steps[0].observation if self._kept.steps else None
        keys = (key for key in MASK_KEYS if isinstance(seen, Mapping) and key in seen)
        return PatchScript(
            patches,
            self.provenance,
            self.change_words,
            search.source,
            identifiers(search.vocabulary.get("names", ())),
            search.places,
            asking_source(
                search.is_batched,
                search.has_act_batch,
                patches.is_masked,
                next(keys, None),
                patches.have_memory,
            ),
            {role: spec_from(name, folder) for role, name in search.named.items()},
            search.table_features,
        )

    def __repr__(self) -> str:
        tried = self.search.tried or len(self._table)
        counts = f"{len(self.confirmed_rows):,} confirmed of {tried:,} tried"
        returns = f"{number(self.return_before)} before, {number(self.return_after)} after"
        return f"Faults({counts}; return {returns})"

    @property
    def confirmed_rows(self) -> pd.DataFrame:
        return self._table[self._table["confirmed"]]

    @property
    def _space(self) -> ActionSpace:
        return ActionSpace(**(self.provenance.action_space or {}))

    def patches(self, trade_offs: bool = False) -> Patches:
        """In the order of applying them."""
        table = self._table
        rows = table[table["confirmed"] | (table["trade_off"] & trade_offs)]
        patches = list(map(self._patch, rows.sort_values("patch", kind="stable").itertuples()))
        return Patches(patches, self._space, self.provenance.action_mask)

    def action_name(self, action: Any) -> str:
        if pd.isna(action) or action == "":
            return "its own action"
        if action == REFERENCE:
            return "the reference policy's action"
        name = self.search.action_names.get(str(action))
        return f"“{name}”" if name else f"action {action}"

    def change_words(self, patch: Patch, where: str = "") -> str:
        """The patch as a sentence. `where` can say more of a state than its key does."""
        vocabulary = Vocabulary.from_data(self.search.vocabulary or {"names": []})
        if patch.edit is not None and patch.wiring is not None:
            finding = patch.wiring.finding
            is_name = not re.match("(input|action)s? |all |the ", finding)
            return (
                f"{finding if is_name else finding[0].upper() + finding[1:]}: {patch.edit.words()}."
            )
        if patch.edit is not None:
            unit = meaning_of(vocabulary.task, patch.edit.target).unit * patch.edits_input
            what = patch.edit.words(unit)
        else:
            better = REFERENCE if patch.better_action is None else patch.better_action
            what = f"take {self.action_name(better)}"
            if patch.policy_action is not None:
                what += f" in place of {self.action_name(patch.policy_action)}"
        if patch.rule is None:
            return f"{where or 'In state ' + patch.state}, {what}."
        if not patch.rule.conditions:
            return f"Always {what}."
        return f"When {vocabulary.words(patch.rule) if vocabulary.names else patch.state}, {what}."

    def with_change_words(self) -> Self:
        """The column `change` follows from the others."""
        words = []
        for row in self._table.itertuples():
            try:
                words.append(self.change_words(self._patch(row)))
            except InputError:
                if row.confirmed or row.trade_off:
                    raise
                words.append(row.change)
        changes = pd.Series(words, self._table.index, str)
        return replace(self, _table=self._table.assign(change=changes))

    def _as_edited(self) -> Self:
        try:
            worded = self.with_change_words()  # This refuses a row that makes no patch.
        except (msgspec.ValidationError, IndexError) as error:
            raise InputError(
                f"The column 'search' is damaged ({error}). Use the file as it was saved."
            ) from error
        if self.search.measured not in (None, patches_digest(self._table)):
            return worded._noting(first=[EDITED])
        given = self.confirmed_rows["change"]
        for text in given[(given != "") & (given != worded.confirmed_rows["change"])].head(1):
            raise InputError(
                f"The column 'change' holds {text!r}, but the row says otherwise. Those words only "
                "describe it: restore them, and edit 'better_action' or 'amount'."
            )
        return worded

    def _patch(self, row: Any) -> Patch:
        rule = None
        if self.search.source is not None:
            if row.state not in self.search.rules:
                raise InputError(
                    f"The column 'state' holds {row.state!r}, which is no rule that the search "
                    "tried. A rule's words cannot be edited. Restore them, or delete the row."
                )
            rule = Rule(self.search.rules[row.state])
        if row.edit:
            return Patch(row.state, None, None, rule, self._edit(row, rule))
        own = None if _cell_text(row.policy_action) == "" else self._action(row, "policy_action")
        is_reference = _cell_text(row.better_action) == REFERENCE
        better = None if is_reference else self._action(row, "better_action")
        return Patch(row.state, own, better, rule)

    def _edit(self, row: Any, rule: Rule | None) -> Edit:
        if wiring := self.search.wirings.get(wiring_key(row.edit, row.target, row.patch)):
            return Edit(row.edit, row.target, row.amount, wiring=_with_amount(wiring, row))
        space = self._space
        inputs = self.search.inputs if rule == Rule() else {}
        kinds = [*INPUT_EDITS * bool(inputs), *ACTION_EDITS * space.is_continuous]
        kinds += [SHIFT_ACTION] * (not space.is_discrete)
        is_input = row.edit in INPUT_EDITS
        is_whole = not (is_input or space.is_continuous)
        fits = {
            "edit": row.edit in kinds,
            "target": row.target
            in (inputs if is_input else [*action_targets(space), WHOLE_ACTION]),
            "amount": math.isfinite(row.amount) and not (is_whole and row.amount % 1),
            **{name: not _cell_text(getattr(row, name)) for name in ACTION_COLUMNS},
        }
        for column in (name for name, is_fit in fits.items() if not is_fit):
            raise InputError(
                f"The column {column!r} holds {getattr(row, column)!r}, which makes no edit of "
                f"this policy in the row for {row.state!r}. Restore it, or delete the row."
            )
        return Edit(row.edit, row.target, row.amount, inputs[row.target] if is_input else None)

    def _action(self, row: Any, column: str) -> int:
        """From its number or its name."""
        space = self._space
        text = _cell_text(getattr(row, column))
        number = {name: n for n, name in self.search.action_names.items()}.get(text, text)
        is_number = re.fullmatch(r"-?\d{1,19}", number)
        if space.is_discrete and is_number and space.low[0] <= int(number) <= space.high[0]:
            return int(number)
        raise InputError(
            f"The column {column!r} holds {text!r} for the state {row.state!r}, which is not an "
            f"action of {space}."
        )


def wiring_key(kind: str, target: str, patch: int) -> str:
    return f"{patch}: {kind}: {target}"


def _with_amount(wiring: Wiring, row: Any) -> Wiring:
    if math.isfinite(row.amount) != math.isfinite(wiring.amount):
        wanted = "a number" if math.isfinite(wiring.amount) else "empty"
        raise InputError(f"The column 'amount' must be {wanted} in the row for {row.target!r}.")
    amounts = (row.amount,) * len(wiring.values)
    return wiring._replace(values=amounts) if math.isfinite(row.amount) else wiring


def patches_digest(table: pd.DataFrame) -> str:
    rows = table[table["confirmed"]][
        ["patch", "state", *ACTION_COLUMNS, "edit", "target", "amount"]
    ]
    cells = sorted([_cell_text(cell) for cell in row] for row in rows.itertuples(index=False))
    return sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _cell_text(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell)
