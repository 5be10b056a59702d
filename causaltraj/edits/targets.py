"""The names by which users point at numbers of the observation and of the action."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.observations import Keys

OBSERVATION, ACTION = "observation", "action"
PART = re.compile(r"(.*)\[\s*(?:(\d{1,9})|(\d{0,9})\s*:\s*(\d{0,9}))\s*\]", re.S)
RANGE = re.compile(r"\s*\d*\s*:?\s*\d*\s*")
MAX_SINGLES, CHUNKS = 12, 4  # A larger target is split into chunks first.
MAX_LISTED = 40
IDLE_NAMES = (
    " The feature names are targets only if there is one for each number of the observation."
)


class Signal(NamedTuple):
    """One array that passes between the simulator and the policy."""

    name: str
    keys: Keys | None  # that lead to it in the observation. None for the action
    size: int
    is_amount: bool  # and no code or choice, so it can be added to and multiplied
    is_image: bool = False


class Span(NamedTuple):
    """Adjacent numbers of a flattened signal."""

    signal: Signal
    start: int
    stop: int

    @classmethod
    def whole(cls, signal: Signal) -> Self:
        return cls(signal, 0, signal.size)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    def holds(self, other: "Span") -> bool:
        return self.signal == other.signal and self.start <= other.start <= other.stop <= self.stop


class Target(NamedTuple):
    name: str
    spans: tuple[Span, ...]
    shares_unit: bool = False  # as the numbers of one sensor do

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def is_action(self) -> bool:
        return self.spans[0].signal.keys is None

    @property
    def is_amount(self) -> bool:
        return all(span.signal.is_amount for span in self.spans)

    def holds(self, other: "Target") -> bool:
        return all(any(own.holds(span) for own in self.spans) for span in other.spans)

    def values(self, arrays: Mapping[Signal, Array]) -> Array:
        """Its numbers, from the last axis of each signal's array."""
        return np.concatenate([arrays[s.signal][..., s.columns] for s in self.spans], axis=-1)


@dataclass(frozen=True)
class Targets:
    signals: Sequence[Signal] = ()
    read: Sequence[Signal] = ()  # those of the observation that the policy may read
    numbers: Mapping[str, Span] = field(default_factory=dict)  # that have a name of their own
    groups: Mapping[str, Target] = field(default_factory=dict)
    has_idle_names: bool = False  # feature names were given, and name none of the numbers

    def with_groups(self, ranges: Mapping[str, str], share_units: bool = True) -> Self:
        """Each is START:STOP in the observation, or any other target. They replace like ones."""
        groups = {}
        for name, text in ranges.items():
            if name in self._names - self.groups.keys():
                raise InputError(f"The name {name!r} is taken. Give the group another.")
            is_range = text.strip() and RANGE.fullmatch(text)
            spans = self.named(f"{OBSERVATION}[{text}]" if is_range else text).spans
            groups[name] = Target(name, spans, share_units)
        given = {group.spans for group in groups.values()}
        kept = {name: own for name, own in self.groups.items() if own.spans not in given}
        return replace(self, groups=kept | groups)

    def named(self, name: str) -> Target:
        name = name.strip()
        if name in self._names:
            return self._whole(name)
        part = PART.fullmatch(name)
        if not part or part[1] not in self._names:
            raise InputError(f"There is no target {name!r}. {self.choices()}")
        whole = self._whole(part[1])
        (signal, start, stop), *others = whole.spans
        if others:
            raise InputError(
                f"{name} could lie in {' or '.join(s.signal.name for s in whole.spans)}. Name the "
                f"one that you mean, as in {name.replace(part[1], others[-1].signal.name, 1)}."
            )
        first = int(part[2] or part[3] or 0)
        end = first + 1 if part[2] else int(part[4] or stop - start)
        if not first < end <= stop - start:
            raise InputError(
                f"{name} is no part of {part[1]}, whose numbers run from 0 to {stop - start - 1}. "
                "A range leaves out its end."
            )
        spans = (Span(signal, start + first, start + end),)
        return Target(name, spans, whole.shares_unit or end - first == 1)

    def choices(self) -> str:
        whole = [OBSERVATION, *(s.name for s in self.signals), *self.groups, *self.numbers]
        names = list(dict.fromkeys(whole))
        listed = ", ".join(names[:MAX_LISTED] + ["and more"] * (len(names) > MAX_LISTED))
        return (
            f"Choose among: {listed}. A part is written as {self.signals[0].name}[0:1]."
            + IDLE_NAMES * self.has_idle_names
        )

    @property
    def _names(self) -> set[str]:
        return {OBSERVATION, *(own.name for own in self.signals), *self.groups, *self.numbers}

    def _whole(self, name: str) -> Target:
        if name in self.groups:
            return self.groups[name]
        if name in self.numbers:
            return Target(name, (self.numbers[name],), True)
        signals = [own for own in self.signals if own.name == name] or self.read
        if not signals:
            raise InputError("The observation holds no numbers, so only the action has targets.")
        spans = tuple(map(Span.whole, signals))
        return Target(name, spans, name == ACTION or sum(own.size for own in signals) == 1)

    def parts(self, target: Target) -> list[Target]:
        """That it splits into: its groups and the rest, or else its arrays, chunks or numbers."""
        inside = [g for g in self.groups.values() if target.holds(g) and not g.holds(target)]
        groups = [g for g in inside if not any(o.holds(g) and not g.holds(o) for o in inside)]
        taken = [span for group in groups for span in group.spans]
        if groups or len(target.spans) > 1:
            spans = [rest for span in target.spans for rest in _without(span, taken)]
        elif target.size > 1 and not target.spans[0].signal.is_image:
            ((signal, start, stop),) = target.spans
            count = target.size if target.size <= MAX_SINGLES else CHUNKS
            ends = np.linspace(start, stop, count + 1).round().astype(int).tolist()
            spans = [Span(signal, *pair) for pair in pairwise(ends)]
        else:
            spans = []
        return [*groups, *(self.of_span(span, target.shares_unit) for span in spans)]

    def of_span(self, span: Span, shares_unit: bool = False) -> Target:
        signal, start, stop = span
        name = f"{signal.name}[{start}:{stop}]" if stop - start > 1 else f"{signal.name}[{start}]"
        name = signal.name if span == Span.whole(signal) else name
        name = next((own for own, place in self.numbers.items() if place == span), name)
        return Target(name, (span,), shares_unit or stop - start == 1)


def runs_of(signal: Signal, flags: Array) -> Iterator[Span]:
    """The stretches of numbers that are flagged."""
    edges = np.flatnonzero(np.diff(np.r_[False, flags, False])).tolist()
    return (Span(signal, *pair) for pair in zip(edges[::2], edges[1::2], strict=True))


def _without(span: Span, taken: Sequence[Span]) -> Iterator[Span]:
    is_left = np.zeros(span.signal.size, bool)
    is_left[span.columns] = True
    for other in (own for own in taken if own.signal == span.signal):
        is_left[other.columns] = False
    return runs_of(span.signal, is_left)
