"""A policy's inputs or actions as columns, and some of them in the user's names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causaltraj.core.text import listed
from causaltraj.core.types import Array
from causaltraj.edits.edits import Edit
from causaltraj.edits.targets import Signal, Span, runs_of
from causaltraj.edits.wiring import Wiring
from causaltraj.logs.observations import Keys
from causaltraj.rollout.system import System

MAX_PIECES = 4


def with_verb(name: str) -> str:
    """A group's name is one thing, however it is spelled."""
    return (
        f"{name} {'are' if re.match('(all )?(input|action)s |all actions|.* and ', name) else 'is'}"
    )


@dataclass(frozen=True, eq=False)
class Numbers:
    """The inputs that the policy reads, end to end, or the numbers of its action."""

    system: System
    signals: Sequence[Signal]

    @classmethod
    def of_inputs(cls, system: System) -> "Numbers":
        return cls(
            system, [own for own in system.targets.read if own.is_amount and not own.is_image]
        )

    @classmethod
    def of_actions(cls, system: System) -> "Numbers":
        space = system.default.space
        count = space.high[0] - space.low[0] + 1 if space.is_discrete else len(space.low)
        return cls(system, [system.targets.signals[-1]._replace(size=count)])

    @cached_property
    def layout(self) -> tuple[Keys, ...]:
        return tuple(own.keys or () for own in self.signals)

    @property
    def is_action(self) -> bool:
        return any(own.keys is None for own in self.signals)

    @cached_property
    def arrays(self) -> Array:
        """For each number, the place of its signal."""
        return np.repeat(np.arange(len(self.signals)), [own.size for own in self.signals])

    def __len__(self) -> int:
        return len(self.arrays)

    def read_from(self, flat: Array) -> Array | None:
        """From [steps, numbers] of these, or of the whole observation. None if they are neither."""
        signals = self.system.targets.signals[:-1]
        is_read = np.repeat([own in self.signals for own in signals], [own.size for own in signals])
        if flat.shape[1] == len(is_read):
            return flat[:, is_read]
        return flat if flat.shape[1] == len(self) else None

    def flags(self, spans: Sequence[Span]) -> Array:
        parts = {own: np.zeros(own.size, bool) for own in self.signals}
        for span in (own for own in spans if own.signal in parts):
            parts[span.signal][span.columns] = True
        return np.concatenate(list(parts.values()))

    def pieces(self, flags: Array) -> list[Array]:
        """The flagged columns: those of one group together, and any others as they adjoin."""
        left = flags.copy()
        pieces = []
        for group in self.system.targets.groups.values():
            if (inside := self.flags(group.spans) & left).any():
                pieces.append(np.flatnonzero(inside))
                left &= ~inside
        pieces += (np.flatnonzero(self.flags([span])) for span in self._spans(np.flatnonzero(left)))
        return sorted(pieces, key=min)

    def _spans(self, columns: Sequence[int] | Array) -> Iterator[Span]:
        flags = np.isin(np.arange(len(self)), columns)
        for place, signal in enumerate(self.signals):
            yield from runs_of(signal, flags[self.arrays == place])

    def words(self, columns: Sequence[int] | Array) -> str:
        if self.is_action and len(columns) == len(self) > 1:
            return "all actions"
        names = [name for span in self._spans(columns) for name in self._names(span)]
        more = [f"{len(names) - MAX_PIECES:,} more"] * (len(names) > MAX_PIECES + 1)
        return listed(names[:MAX_PIECES] + more if more else names)

    def _names(self, span: Span) -> list[str]:
        targets = self.system.targets
        signal, start, stop = span
        if self.is_action and self.system.default.space.is_discrete:
            return [
                self.system.action_words(self.system.default.space.low[0] + n)
                for n in range(start, stop)
            ]
        inside = [g for g in targets.groups.values() if all(map(span.holds, g.spans))]
        if sum(group.size for group in inside) == stop - start:
            return [group.name for group in inside]
        named = {place: name for name, place in targets.numbers.items()}
        singles = [named.get(Span(signal, n, n + 1), "") for n in range(start, stop)]
        if all(singles) and len(singles) <= MAX_PIECES:
            return singles
        noun = "action" if self.is_action else "input"
        text = f"{noun} {start}" if stop - start == 1 else f"{noun}s {start} to {stop - 1}"
        around = [g.name for g in targets.groups.values() if g.spans[0].holds(span)][:1]
        around += [signal.name] * (len(self.signals) > 1 and not around)
        return [text + "".join(f" (in {name})" for name in around)]

    def edit(self, verb: str, columns: Array, values: Array, finding: str) -> Edit:
        """In the `finding`, {name} stands for the columns' name with "is" or "are"."""
        name = self.words(columns)
        layout = None if self.is_action else self.layout
        wiring = Wiring(
            verb,
            layout,
            tuple(map(int, columns)),
            tuple(np.broadcast_to(values, len(columns)).astype(float).tolist()),
            finding.replace("{name}", with_verb(name)),
        )
        return Edit(wiring.kind, name, wiring.amount, wiring=wiring)

    def order_words(self, sources: Array) -> str:
        """`sources` has, for each place of the policy's, the one that it belongs to here."""
        is_closed = np.maximum.accumulate(sources) == np.arange(len(sources))
        stretches = np.split(np.arange(len(sources)), np.flatnonzero(is_closed)[:-1] + 1)
        moved = [own for own in stretches if len(own) > 1]
        if len(moved) > MAX_PIECES:
            moved = self.pieces(sources != np.arange(len(sources)))
        return "; ".join(self._stretch_words(own, sources[own]) for own in moved)

    def _stretch_words(self, places: Array, sources: Array) -> str:
        is_moved = places != sources
        blocks = np.split(places[is_moved], np.flatnonzero(np.diff(sources[is_moved]) != 1) + 1)
        if len(blocks) == 2:
            first, second = map(self.words, blocks)
            is_plain = " and " not in first + second
            return (
                f"{first} and {second} are swapped"
                if is_plain
                else f"{with_verb(first)} swapped with {second}"
            )
        order = ", ".join(map(str, sources))
        return f"{with_verb(self.words(places))} in another order (here they lie at {order})"
