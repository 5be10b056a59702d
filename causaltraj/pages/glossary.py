"""Our terms of art. A page explains each one that it uses."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from causaltraj.pages.blocks import Bullets, Code, Commands, Section

# By the pattern that finds a term.
MEANINGS = {
    r"\b[Ff]ork": (
        "A fork plays an episode again up to a step, and goes on from there in another way."
    ),
    r"default action|the default\b": (
        "The default action is what stands in for the policy when it is overruled: a random "
        "action, unless another was chosen."
    ),
    r"\d leaves|\bLeaves\b|\bleaf\b": (
        "A program's leaves are its lines that give an action, or its ways to act. Its weights "
        "count its terms and thresholds."
    ),
    r"\bgate\b": (
        "A gate is a small model, learned from earlier episodes, that decides at each step "
        "whether the policy acts."
    ),
    r"\ba?ipw\b": (
        "ipw and aipw are ways to estimate an effect: both compare the episodes that chance gave "
        "to each side. aipw also uses a model of the return, to cancel some of the luck."
    ),
    r"refuter": (
        "A refuter is a check that changes the data in a way that should leave an estimate as it "
        "is, and sees whether it does."
    ),
    r"\blead over\b|\b(?:its|the policy's) lead\b|Lead kept": (
        "A policy's lead is its mean return, less that of random play or of whatever else stands "
        "in for it."
    ),
    r"\btolerance\b": "A tolerance is the loss that is small enough to count as none.",
    r"pairs of episodes": (
        "The two episodes of a pair start from the same seed, one with each policy. A policy "
        "passes if it is shown to be no worse."
    ),
    r"[Rr]oom for error": (
        "Room for error, or margin, is how many steps in a row could go to the default action "
        "without a loss that counts."
    ),
    r"\bdropout\b": "Dropout is the chance, at each step, that a signal keeps its last value.",
    r"\bgain on\b": "As a disturbance, a gain is a factor by which a signal is multiplied.",
    r"\bmutat": (
        "A step is mutated if chance took it from the policy and gave it to the default action."
    ),
}


def glossary(*parts: Any) -> list[Section]:
    """Of the terms in these texts, blocks and sections. None if there are none."""
    text = " ".join(_texts(parts))
    text += " ".join(_meanings_in(text))  # One meaning may lean on another.
    lines = _meanings_in(text)
    return [Section("words", "Words on this page", [Bullets(lines, True)])] * bool(lines)


def _meanings_in(text: str) -> list[str]:
    return [meaning for pattern, meaning in MEANINGS.items() if re.search(pattern, text)]


def _texts(part: Any) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, Sequence) and not isinstance(part, Code | Commands):
        for own in part:
            yield from _texts(own)
