"""This module parses the cells of a list of calls, as people and spreadsheets write them."""

import re
from fractions import Fraction

from allreduce_bench.collectives import ALIASES, COLLECTIVES, Kind
from allreduce_bench.errors import InputError
from allreduce_bench.units import parse_size

UNIT = r"(?:[kmgt]i?b?|b)"
# What a spreadsheet leaves in a cell whose formula failed: #DIV/0!, #N/A, #NAME? and so on.
SPREADSHEET_ERROR = re.compile(r"#(?:[a-z/0]+[!?]|n/a|nv)(?![\w ]*\w)|#{3,}(?=[,;])", re.IGNORECASE)

_NUMBER_AND_UNIT = re.compile(
    rf"(\d[\d.,'’_ ]{{0,30}}?(?:e[-+]?\d\d?)?|\.\d{{1,20}}) ?({UNIT}|bytes?)?"
)
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'’_ ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")


def collective_named(word: str) -> Kind | None:
    name = re.sub(r"[- ]", "_", word.lower())
    return COLLECTIVES.get(ALIASES.get(name, name))


def size(cell: str, unit: str = "", separator: str = "") -> int:
    """Return the size in bytes that a cell gives.

    `unit` is the column's unit, which applies unless the cell has its own. `separator` is the
    character between the file's cells.
    """
    if not (match := _NUMBER_AND_UNIT.fullmatch(cell.lower())):
        raise InputError(f"'{cell[:40]}' is not a size; write bytes, as 8, 64K or 4M")
    scale = parse_size("1" + (match[2] or unit)[:1])
    number = _number(match[1], separator, is_whole=scale == 1)
    if scale == 1 and number.denominator != 1:
        raise InputError(f"'{cell}' is not a whole number of bytes; give its unit")
    return parse_size(str(round(number * scale)))


def count(cell: str, separator: str = "") -> int:
    """Return the whole number in a cell such as `8`, `8.0` or `x8`."""
    match = _NUMBER_AND_UNIT.fullmatch(cell.lower().strip("x× "))
    if not match or match[2]:
        raise InputError(f"'{cell[:40]}' is not a count; give each size a line of its own")
    number = _number(match[1], separator, is_whole=True)
    if number.denominator != 1:
        raise InputError(f"'{cell}' is not a count; write a whole number")
    return int(number)


def parameter(name: str, cell: str) -> int:
    """Return the root or the distance in a cell. `name` says which of the two it is."""
    match = re.fullmatch(r"(-?\d{1,9})(?:[.,]0+)?", cell.replace("−", "-"))
    if name == "root" and not (match and int(match[1]) >= 0):
        raise InputError(f"'{cell[:40]}' is not a root; write a rank, as 0")
    if not match or (name == "distance" and int(match[1]) == 0):
        raise InputError(f"'{cell[:40]}' is not a distance; write a number of ranks, as 1 or -1")
    return int(match[1])


def _number(text: str, separator: str, is_whole: bool) -> Fraction:
    """Read a number that may have a decimal point, a decimal comma or thousands separators.

    `separator` is the character between the file's cells, and `is_whole` says that the number must
    be whole. A single point or comma before three digits, as in `1.024`, is ambiguous. The first of
    these rules that applies decides:

    - If commas separate the cells, a comma marks thousands.
    - If the number must be whole and ends in 000, as `4.000` does, it is refused.
    - Unless semicolons separate the cells, a point is the decimal mark.
    - If the number must be whole, the point or comma marks thousands.
    - Otherwise the number is refused.
    """
    if match := _IN_THOUSANDS.fullmatch(text):
        mark = match[1]
        in_thousands = Fraction(re.sub(rf"\{mark}|[.,]0+$", "", text))
        if mark not in ".," or len(re.findall("[.,]", text)) > 1 or mark == separator:
            return in_thousands
        if mark == "." and separator != ";" and not (is_whole and text.endswith("000")):
            return Fraction(text)
        if is_whole and not text.endswith("000"):
            return in_thousands
        raise InputError(
            f"is the '{mark}' in '{text}' a decimal mark, or does it mark thousands? "
            "Write the number without it"
        )
    try:
        return Fraction(text.replace(",", "."))
    except ValueError:
        raise InputError(f"'{text}' is not a number") from None
