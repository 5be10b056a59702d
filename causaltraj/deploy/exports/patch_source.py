"""Confirmed patches as a few lines of Python."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.deploy.exports.source_text import (
    INDENT,
    comment_text,
    python_feature,
    python_place,
)
from causaltraj.deploy.exports.table_reading import table_features, table_state
from causaltraj.deploy.exports.wiring_source import flattening, remembering, wired_line
from causaltraj.deploy.from_tables import patched_states
from causaltraj.edits.edits import HOLD_INPUT, SCALE_ACTION, WHOLE_ACTION, Edit, mask_offsets
from causaltraj.edits.patches import Patch, Patches
from causaltraj.edits.wiring import Wiring
from causaltraj.logs.observations import Place
from causaltraj.states.catalogue import built_in
from causaltraj.states.features import SOURCES, Features
from causaltraj.tasks.coded_features import CODES

HEADER = '''"""Edits from causaltraj's debug.

    mended = patch({})
    action = mended(observation, info)  # The info matters only if it has an action mask.

Call mended.reset() between episodes, unless that is None. `see` edits what the policy is shown, and
`mend` edits its `own` action.
"""'''
VIEW_STATE = [
    "# A digest of the view and the direction.",
    'image, direction = observation["image"], observation["direction"]',
    'digest = blake2b(image.astype("<i8").tobytes(), digest_size=8).hexdigest()',
    'text = f"(\\0{image.shape}{digest}, {int(direction)})"',
    "state = blake2b(text.encode(), digest_size=8).hexdigest()",
]
USE_PATCHED_POLICY = (
    "Plain code cannot read {}, so these patches cannot be exported. Use PatchedPolicy."
)


@dataclass(frozen=True)
class PatchScript:
    patches: Patches
    origin: Provenance
    words: Callable[[Patch], str]
    source: str | None  # of the features, if the patches are rules
    variables: Sequence[str]  # for those features
    places: Sequence[Place]  # of the numbers that they are read from
    asking: Sequence[str]  # the source that asks the policies
    named: Mapping[str, str]  # by role, where the file finds what the search was given
    table: Sequence[str] | None = None  # If the patches are from a user's table, its features.

    @property
    def arguments(self) -> list[str]:
        """Of `patch`."""
        is_read = self._of_actions if self.source is None else self._used_features
        code = [self.own_code] * bool(self.own_code and is_read)
        return ["policy", *["reference"] * self.patches.need_reference, *code]

    @property
    def own_code(self) -> str:
        """The role of the user's code that says where patches apply, if any does."""
        if self.table is not None:
            return ""
        if self.source is None:
            return "abstraction" * (built_in(self.origin.abstraction) is None)
        return "features" * (self.source not in SOURCES and not CODES.fullmatch(self.source))

    @property
    def _of_actions(self) -> list[Patch]:
        return [patch for patch in self.patches.patches if not patch.is_everywhere]

    @property
    def _used_features(self) -> list[int]:
        return sorted({c.feature for p in self._of_actions if p.rule for c in p.rule.conditions})

    def text(self) -> str:
        arguments = self.arguments
        predictions = [p.wiring for p in self.patches.patches if p.wiring and p.wiring.depth]
        space = self.patches.space
        start, mending, networks = (
            remembering(predictions[0], space) if predictions else ([], [], [])
        )
        lane, forget = (", lane=0", ", forget=pending.clear") if predictions else ("", "")
        mending.append("action = own")
        imported, readers, signature = ["import numpy as np"], [], ", ".join(arguments)
        if self.table is not None:
            role = "features" if self.table else "abstraction"
            signature += f", {role}=lambda observation: observation"
            imported = ["from typing import Any", "", *imported]
            readers = [inspect.getsource(table_features if self.table else table_state).strip()]
            mending += self._from_table(self.table)
        elif self.source is None and self._of_actions:
            mending += _state(self.origin)
        elif self._used_features:
            mending += self._features(self._used_features, "features" in arguments)
        mending += self._acting(self._of_actions)
        reference = ", reference" * self.patches.need_reference
        body = [
            *start,
            f"def see(observation{lane}):",
            *(INDENT + line for line in self._seeing()),
            "",
            f"def mend(observation, info, own{reference}{lane}):",
            *(INDENT + line for line in mending),
            "",
            f"return between(see, mend, policy{reference}{forget})",
        ]
        text = "\n".join((INDENT + line).rstrip() for line in body)
        imports = {"deepcopy(": "copy", "bisect(": "bisect", "blake2b(": "hashlib"}
        lines = [f"from {own} import {call[:-1]}" for call, own in imports.items() if call in text]
        lines = ["from base64 import b64decode"] * bool(predictions) + lines
        roles = [*arguments, *self.named.keys() & {"vec_normalize"}]
        given = {role: self.named.get(role, "") for role in roles}
        blocks = [
            "\n".join([HEADER.format(", ".join(arguments)), "", *lines, *imported]),
            f"def patch({signature}):\n{text}",
            f"patch.was_given = {given!r}  # for use as a --policy\n"
            f"ACTIONS = {self.patches.space.to_settings()!r}\n"
            f"SAMPLES = {self.origin.stochastic!r}  # Was it debugged with --stochastic?",
            *readers,
            *self.asking,
            *networks,
        ]
        return "\n\n\n".join(blocks) + "\n"

    def _from_table(self, names: Sequence[str]) -> Iterator[str]:
        yield "if isinstance(own, str):"
        yield '    raise ValueError(f"The policy must give an action by its number, not {own!r}.")'
        if not names:
            yield f"state = table_state({patched_states(self.patches)!r}, abstraction(observation))"
            return
        yield f"values = table_features({list(names)!r}, features(observation))"
        yield from (f"{self.variables[n]} = values[{n}]" for n in self._used_features)

    def _seeing(self) -> Iterator[str]:
        edited = [patch for patch in self.patches.patches if patch.edits_input]
        wired = self._wired(of_actions=False)
        if edited or wired:
            yield "seen = deepcopy(observation)"
        if wired:
            yield from flattening([own for own, _ in wired], self._wired_lines(wired, "values"))
        for patch in edited:
            if patch.edit and (place := patch.edit.place):
                if any(isinstance(key, int) for key in place.keys[-1:]) and not place.position:
                    raise InputError(USE_PATCHED_POLICY.format("and change a number in a tuple"))
                yield f"# {comment_text(self.words(patch))}"
                operator = "=" if patch.edit.kind == HOLD_INPUT else "+="
                yield f"{python_place('seen', place)} {operator} {patch.edit.amount!r}"
        yield f"return {'seen' if edited or wired else 'observation'}"

    def _wired(self, of_actions: bool) -> list[tuple[Wiring, Patch]]:
        wired = ((patch.wiring, patch) for patch in self.patches.patches if patch.wiring)
        return [pair for pair in wired if (pair[0].layout is None) == of_actions]

    def _wired_lines(self, wired: Sequence[tuple[Wiring, Patch]], name: str) -> list[str]:
        pairs = (
            (f"# {comment_text(self.words(patch))}", wired_line(own, name)) for own, patch in wired
        )
        return [line for pair in pairs for line in pair]

    def _features(self, used: Sequence[int], is_code: bool) -> Iterator[str]:
        if not self.places:
            raise InputError(
                USE_PATCHED_POLICY.format("rules over pixels, or those of an earlier release")
            )
        digits = Features(self.source or "").digits
        if is_code:
            yield "values = features(observation)"
        for feature in used:
            value = python_feature(
                "values" if is_code else "observation", feature, self.places, digits
            )
            yield f"{self.variables[feature]} = {value}"

    def _acting(self, of_actions: Sequence[Patch]) -> Iterator[str]:
        space = self.patches.space
        clipped = f"action.clip({space.low}, {space.high})"
        bounded = f"action = {clipped}.astype(np.dtype({space.dtype!r}))"
        has_edits = any(patch.edit for patch in of_actions)
        if has_edits:
            yield "action = np.array(own, float).ravel()"
        for patch in of_actions:
            yield f"# {comment_text(self.words(patch))}"
            tests = " and ".join(self._tests(patch))
            action = "reference" if patch.better_action is None else patch.better_action
            line = _edit(patch.edit) if patch.edit else f"action = {action}"
            yield from (f"if {tests}:", f"    {line}") if tests else (line,)
        if has_edits:
            yield bounded
        if has_edits and self.patches.is_masked:
            yield f'legal = np.hstack(info["action_mask"])[action + {mask_offsets(space)}]'
            yield "action = np.where(legal, action, own)"
        if (wired := self._wired(of_actions=True)) and space.is_discrete:
            yield f"action = np.arange({space.low[0]}, {space.high[0] + 1}) == action"
            yield from self._wired_lines(wired, "action")
            yield f"action = {space.low[0]} + int(action.argmax())"
        elif wired:
            yield "action = np.array(action, float).ravel()"
            yield from self._wired_lines(wired, "action")
            yield bounded
        is_flat = has_edits or (wired and not space.is_discrete)
        yield f"return action.reshape({space.shape})" if is_flat else "return action"

    def _tests(self, patch: Patch) -> Iterator[str]:
        if patch.rule is None and self.table is not None:
            yield f"state == {patch.state!r}"
        elif patch.rule is None:
            yield _is_state(patch.state, self.origin.abstraction or "")
        else:
            yield from (c.text(self.variables[c.feature]) for c in patch.rule.conditions)
        if patch.policy_action is not None:
            yield f"own == {patch.policy_action}"
        if self.patches.is_masked and patch.better_action is not None:
            yield f'info["action_mask"][{patch.better_action - self.patches.space.low[0]}]'


def _state(origin: Provenance) -> list[str]:
    name = origin.abstraction or ""
    if name == "minigrid-view":
        return VIEW_STATE
    if name == "exact" or built_in(name) is None:
        return ["state = observation" if name == "exact" else "state = abstraction(observation)"]
    if name.startswith("round:"):
        scale = 10.0 ** int(name.partition(":")[2])
        return [f"state = np.rint(np.asarray(observation, float) * {scale!r}) / {scale!r}"]
    if edges := origin.fitted_abstraction.get("bin_edges"):
        cuts = [list(map(float, own)) for own in edges]
        return [
            f"edges = {cuts!r}",
            "state = [bisect(*pair) for pair in zip(edges, np.ravel(observation).tolist())]",
        ]
    raise InputError(USE_PATCHED_POLICY.format(f"the states of {name}"))


def _is_state(key: str, abstraction: str) -> str:
    is_digest = re.fullmatch("[0-9a-f]{16}", key)
    if abstraction == "minigrid-view":
        return f"state == {key!r}"
    if re.fullmatch(r"-?\d+", key) and not is_digest:
        return f"str(state) == {key!r}" if built_in(abstraction) is None else f"state == {int(key)}"
    if re.fullmatch(r"[-+\d.e(), ]+", key) and not is_digest:
        with suppress(ValueError, SyntaxError):
            literal = ast.literal_eval(key)
            return f"np.array_equal(np.float32(state).ravel(), np.float32({literal!r}).ravel())"
    if is_digest or key.startswith(("(", "{")):
        raise InputError(USE_PATCHED_POLICY.format(f"a state such as {key!r}"))
    return f"state == {key!r}"


def _edit(edit: Edit) -> str:
    part = "" if edit.target == WHOLE_ACTION else f"[{edit.parts.start}]"
    return f"action{part} {'*=' if edit.kind == SCALE_ACTION else '+='} {edit.amount!r}"
