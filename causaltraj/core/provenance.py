"""Where a result came from."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Self

import msgspec

from causaltraj.core.calls import Call

# What a note is about. One with no topic is a finding.
FINDINGS, WHY, PARTS, METHOD = "", "why", "parts", "method"


@dataclass
class _ActionSpace:
    """The form in which files hold one."""

    kind: str
    low: Annotated[list[float], msgspec.Meta(min_length=1)]
    high: Annotated[list[float], msgspec.Meta(min_length=1)]
    shape: list[int]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """All plain data. A field is None where it is unknown, as in a table that was made by hand."""

    log_id: str | None = None
    abstraction: str | None = None
    fitted_abstraction: Mapping[str, Any] = field(default_factory=dict)  # bin edges and the like
    default_action: Any = None
    action_mask: bool = False
    action_space: Mapping[str, Any] | None = None
    stochastic: bool = False
    sha256: Mapping[str, str] = field(default_factory=dict)  # of the system's files, by role
    call: Call | None = None  # of a verb that takes a system
    options: Mapping[str, Any] = field(default_factory=dict)  # of the verb
    notes: tuple[str, ...] = ()
    topics: Mapping[str, str] = field(default_factory=dict)  # by note

    def of_result(
        self, options: Mapping[str, Any], notes: Iterable[str], **by_topic: Iterable[str]
    ) -> Self:
        """Those `by_topic` follow the other notes."""
        plain = json.loads(json.dumps(dict(options), default=lambda number: number.item()))
        added = {note: topic for topic, own in by_topic.items() for note in own}
        every = tuple(dict.fromkeys([*notes, *added]))
        kept = {note: topic for note, topic in self.topics.items() if note in every}
        return replace(self, options=plain, notes=every, topics=kept | added)

    def origin(self) -> dict[str, Any]:
        """The fields that describe the log or the system."""
        return {k: v for k, v in asdict(self).items() if k not in ("options", "notes")}

    @classmethod
    def from_origin(cls, stored: Mapping[str, Any]) -> Self:
        known = {name: stored[name] for name in cls().origin() if stored.get(name) is not None}
        origin = msgspec.convert(known, cls)
        if origin.action_space is not None:
            msgspec.convert(origin.action_space, _ActionSpace)
        return origin

    def keys_clash_with(self, other: "Provenance") -> bool:
        """Do equal keys name different states, because the abstractions were fitted apart?"""
        known = self.abstraction is not None and other.abstraction is not None
        return known and self.fitted_abstraction != other.fitted_abstraction
