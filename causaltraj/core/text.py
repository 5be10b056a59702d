"""Numbers and users' text, made fit to show."""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

RARE = 0.005  # A lower rate is easier to read as one in so many.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]|~$#!{}]|(?<![^\W_])_|_(?![^\W_])")
AUTOLINK_STARTS = re.compile(r":(?=//)|(?<=www)\.|@")


def visible(text: Any) -> str:
    """Control characters spelled out, so that none can steer a terminal or break a line."""
    if str(text).isprintable():
        return str(text)
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in str(text))


def short(text: Any, width: int = 28) -> str:
    shown = visible(text)
    return shown if len(shown) <= width else shown[: width - 1] + "\N{HORIZONTAL ELLIPSIS}"


def markdown(text: Any) -> str:
    escaped = MARKDOWN_SPECIALS.sub(r"\\\g<0>", visible(text))
    escaped = AUTOLINK_STARTS.sub(r"\\\g<0>", escaped)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def number(value: Any, digits: int = 3) -> str:
    """To about that many digits, and with an exponent only for sizes that nobody writes out."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    rounded = f"{value + 0.0:.{digits}g}"
    if not 1e-7 <= abs(value) < 1e15:
        return rounded
    return f"{value:,.0f}" if abs(float(rounded)) >= 1000 else number_text(float(rounded))


def chance(value: float) -> str:
    """A p- or q-value."""
    return "under 0.001" if value < 0.001 else number(value, 2)


def number_text(value: float) -> str:
    """With all its digits, and no exponent."""
    return f"{Decimal(repr(float(value) + 0.0)).normalize():f}"


def percent(value: Any) -> str:
    if not math.isfinite(value):
        return "\N{EN DASH}"
    if 0.99 < value < 1 - 1e-9:  # 100% would say that there is no exception.
        return f"{min(value, 0.999):.1%}"
    if 0 < abs(value) < 0.0005:  # 0.0% would say that it never happens.
        return f"{number(100 * value, 1)}%" if abs(value) >= 1e-9 else "0%"
    return f"{value:.1%}" if 0 < abs(value) < 0.0995 else f"{value + 0.0:.0%}"


def one_in(rate: float) -> str:
    return f"1 in {number(float(f'{1 / rate:.2g}'))}" if rate > 0 else "0"


def rate_words(rate: float) -> str:
    return one_in(rate) if 0 < rate < RARE else percent(rate)


def interval(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}" if math.isfinite(low) else number(None)


def signed(value: float) -> str:
    return "+" * bool(value > 0) + number(value)


def told_apart(*values: float) -> list[str]:
    """Numbers with two digits or, up to six, as many as show that the extremes differ."""
    size = max(map(abs, values))
    gap = max(values) - min(values)
    if not math.isfinite(gap) or gap < 1e-6 * size or not 1e-3 < size < 1e9:
        return list(map(number, values))
    decimals = max(0, 1 - math.floor(math.log10(min(size, 2 * gap))))
    return [f"{round(value, decimals) + 0.0:,.{decimals}f}" for value in values]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def rough(count: float) -> str:
    """Rounded up to two digits."""
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return f"{math.ceil(count / unit) * unit:,}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def likely(low: float, high: float) -> str:
    if math.isnan(low):
        return "from too few episodes for a range"
    return "in every episode" if low == high else f"likely {interval(low, high)}"
