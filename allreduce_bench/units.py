"""Parses and formats sizes, times and rates as users write them."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TypeVar

from allreduce_bench.errors import InputError

N = TypeVar("N", int, float)
MAX_SIZE = 1 << 40
MAX_SERIES = 1000

_POWERS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_BYTES = {"": 1, "b": 1} | {p + s: n for p, n in _POWERS.items() for s in ("", "b", "ib")}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
_SECONDS |= {"m": 60.0, "h": 3600.0, "d": 86_400.0}
_MBIT = {"kbit": 1e-3, "mbit": 1.0, "gbit": 1e3}
_QUANTITY = re.compile(r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[-+]?\d\d?)?)\s*(\D*?)\s*")


def _quantity(text: str, units: Mapping[str, float], what: str) -> Fraction:
    """Parse a number with one of `units`, and return the exact number times the unit's value.

    `what` names the expected quantity for the error message, as in "'abc' is not a size".
    """
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in units:
        raise InputError(f"'{text}' is not {what}")
    return Fraction(match[1]) * Fraction(str(units[match[2]]))


def parse_size(text: str) -> int:
    """Return the bytes in a size such as '8', '1K' or '1.5MiB'. K, M and G are powers of 1024."""
    size = _quantity(text, _BYTES, "a size; write bytes, as 8, 64K or 4M")
    if size > MAX_SIZE:
        raise InputError(f"'{text}' is above the limit of {format_size(MAX_SIZE)}")
    if size.denominator != 1:
        raise InputError(f"'{text}' is not a whole number of bytes")
    return int(size)


def parse_count(text: str) -> int:
    """Return the whole number in a count such as '8' or '64K'. K is 1024."""
    count = _quantity(text, {"": 1} | _POWERS, "a count; write a whole number, as 8")
    if count.denominator != 1:
        raise InputError(f"'{text}' is not a whole number")
    return int(count)


def parse_time(text: str) -> float:
    """Return the seconds in a time such as '500ms'. The unit is required, except for zero."""
    if text.strip() == "0":
        return 0.0
    return float(_quantity(text, _SECONDS, "a time; give a unit, as 1us, 500ms or 10s"))


def parse_rate(text: str) -> float:
    """Return the megabits per second in a rate such as '100mbit'."""
    return float(_quantity(text, _MBIT, "a rate; write it as 100mbit or 1gbit"))


def within(
    parse: Callable[[str], N], low: float, high: float, unit: str = ""
) -> Callable[[str], N]:
    """Return a parser that works like `parse`, but refuses values outside `low` to `high`."""

    def checked(text: str) -> N:
        if not low <= (value := parse(text)) <= high:
            raise InputError(f"{text} is outside the limits, {low:.10g} to {high:.10g}{unit}")
        return value

    return checked


def geometric(first: int, last: int, factor: int) -> list[int]:
    """Return first, first·factor, first·factor², … up to `last`. The value after 0 is 1."""
    if first > last:
        raise InputError(f"the range starts at {first}, above its end {last}; swap them")
    if factor < 2:
        raise InputError(f"a factor of {factor} never reaches the end of a range; use 2 or more")
    values = []
    while first <= last:
        values.append(first)
        first = max(1, first * factor)
    return values


def parse_series(text: str, parse: Callable[[str], int] = parse_size) -> list[int]:
    """Return the values of a list such as '8,1K', in the order given and without repeats.

    An item may be a range: '8..64M' doubles from 8 to 64M, and '8..64M:4' multiplies by 4.
    """
    values: list[int] = []
    for item in text.split(","):
        first, dots, rest = item.partition("..")
        last, colon, factor = rest.partition(":")
        if padded := [part for part in (first, last, factor) if re.match(r"\s*0\d", part)]:
            raise InputError(
                f"'{padded[0].strip()}' in '{text}' has a leading zero; commas separate values, "
                "so write a thousand as 1000"
            )
        if dots:
            values += geometric(parse(first), parse(last), parse_count(factor) if colon else 2)
        else:
            values.append(parse(item))
    if len(values) > MAX_SERIES:
        raise InputError(f"{len(values)} values are above the limit of {MAX_SERIES}")
    return list(dict.fromkeys(values))


def format_size(size: int) -> str:
    """Return `size` with the largest suffix that divides it exactly, such as '64K'."""
    for suffix, unit in reversed(_POWERS.items()):
        if size and size % unit == 0:
            return f"{size // unit}{suffix.upper()}"
    return str(size)


def format_time(seconds: float) -> str:
    """Return a time with three significant digits and a unit, such as '1.50 ms'."""
    for unit in ("s", "ms"):
        if seconds >= _SECONDS[unit] * 0.9995:
            break
    else:
        unit = "µs"
    value = seconds / _SECONDS[unit]
    if value >= 999.5:
        return f"{value:.0f} {unit}"
    digits = f"{value:#.3g}".rstrip(".")
    return f"{digits} {unit}"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun in singular or plural, such as '1 rank' or '4,096 ranks'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
