"""Counting environment steps."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from causaltraj.core.progress import progress_bar

HORIZON_GROWTH = 3


@dataclass(eq=False)
class Budget:
    """The steps that may be played, and those that were.

    An episode starts only if `horizon` steps are left for it. One that passes the horizon does not
    count, and is played again under a longer one.
    """

    limit: int = sys.maxsize
    horizon: int = sys.maxsize
    parent: "Budget | None" = None  # of which this is a share
    spent: int = 0
    tally: Counter[int] = field(default_factory=Counter)  # of its episodes, as a simulator counts
    advance: Callable[[int], None] | None = None  # of a progress bar

    @property
    def left(self) -> int:
        return self.limit - self.spent

    @property
    def is_limited(self) -> bool:
        return self.limit < sys.maxsize

    def spend(self, steps: int, tally: Counter[int] | None = None) -> None:
        self.spent += steps
        self.tally.update(tally)
        if self.advance is not None:
            self.advance(steps)
        if self.parent is not None:
            self.parent.spend(steps, tally)

    def lower_to(self, limit: float) -> None:
        if (unused := self.limit - int(limit)) > 0:
            self.limit -= unused
            if self.advance is not None:
                self.advance(unused)

    @contextmanager
    def shown(
        self, label: str, show: bool, is_open_ended: bool = False, most: int = sys.maxsize
    ) -> Iterator[None]:
        """A progress bar over the steps. Work that is open-ended may stop long before the limit.

        `most` is a bound on its steps, where the limit says little.
        """
        if is_open_ended:
            label += " (may end early)"
        with progress_bar(
            label, min(self.limit, self.spent + most), done=self.spent, show=show
        ) as self.advance:
            try:
                yield
                if self.left and not is_open_ended:
                    self.advance(self.left)
            finally:
                self.advance = None
