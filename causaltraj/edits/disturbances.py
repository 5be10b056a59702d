"""Disturbances as plain data, and as the text that users write."""

import math
import re
from typing import NamedTuple

from causaltraj.core.checks import check_choice
from causaltraj.core.errors import InputError
from causaltraj.core.text import number_text
from causaltraj.edits.targets import Target, Targets

KINDS = NOISE, BIAS, GAIN, DELAY, DROPOUT = "noise", "bias", "gain", "delay", "dropout"
VARY = "vary"  # It sets a keyword of the environment, and so is no edit.
SD = "sd"
MAX_DELAY = 1000
FORM = re.compile(r"\s*([^:=]*?)\s*:\s*(.+?)\s*=\s*([^=]+?)\s*(sd)?\s*", re.S)


class Written(NamedTuple):
    """KIND:TARGET=SIZE, before its target has been looked up."""

    kind: str
    target: str
    size: float
    is_in_sd: bool = False

    @classmethod
    def parse(cls, text: object) -> "Written":
        if not isinstance(text, str) or not (form := FORM.fullmatch(text)):
            raise InputError(
                f"A disturbance is written KIND:TARGET=SIZE, as in delay:action=2, not {text!r}."
            )
        check_choice("kind of disturbance", form[1], (*KINDS, VARY))
        try:
            size = float(form[3])
        except ValueError:
            size = math.nan
        if not math.isfinite(size):
            raise InputError(f"The size in {text!r} is no number.")
        if form[4] and form[1] not in (NOISE, BIAS):
            raise InputError(f"Only noise and bias have sizes in sd, unlike {text!r}.")
        return cls(form[1], form[2], size, bool(form[4]))

    def __str__(self) -> str:
        return f"{self.kind}:{self.target}={number_text(self.size)}{SD * self.is_in_sd}"


class Disturbance(NamedTuple):
    kind: str
    target: Target
    size: float
    is_in_sd: bool = False

    @classmethod
    def of(cls, written: Written, targets: Targets) -> "Disturbance":
        kind, name, size, is_in_sd = written
        target = suited(kind, targets.named(name))
        wanted = ""
        if is_chance(kind, target) and (is_in_sd or not 0 <= size <= 1):
            wanted = "a chance from 0 to 1"
        elif kind == NOISE and size < 0:
            wanted = "a standard deviation of at least 0"
        elif kind == DELAY and (size % 1 or not 0 <= size <= MAX_DELAY):
            wanted = f"a whole number of steps from 0 to {MAX_DELAY:,}"
        if wanted:
            raise InputError(f"The size in {written} must be {wanted}.")
        return cls(kind, target, size, is_in_sd)

    @property
    def is_random(self) -> bool:
        return self.kind in (NOISE, DROPOUT) and self.size > 0


def is_chance(kind: str, target: Target) -> bool:
    return kind == DROPOUT or (kind == NOISE and not target.is_amount)


def suits(kind: str, target: Target) -> bool:
    has_amounts = any(span.signal.is_amount for span in target.spans)
    return has_amounts or kind in (DELAY, DROPOUT) or (kind == NOISE and target.is_action)


def suited(kind: str, target: Target) -> Target:
    """Without the codes that lie among its amounts, unless the kind takes those too."""
    if not suits(kind, target):
        others = "delay, dropout, and noise as the chance of a random action"
        raise InputError(
            f"{target.name} is a choice or a code, and no amount, so {kind} has no meaning for it. "
            f"It takes {others if target.is_action else 'delay and dropout'}."
        )
    amounts = tuple(span for span in target.spans if span.signal.is_amount)
    return target._replace(spans=amounts) if amounts and kind in (NOISE, BIAS, GAIN) else target
