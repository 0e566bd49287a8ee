"""A plain list: on each line a size, and perhaps a type, a collective and a count."""

import re

from allreduce_bench.bench.workloads.calls import MAX_CALLS, Call, Workload
from allreduce_bench.collectives import ALIASES, COLLECTIVES
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.units import parse_count, parse_size, within

_SIZE, _COUNT = {"size", "sizes", "bytes"}, {"count", "calls", "repeat", "repeats"}
_LINE = "write a size, then perhaps a type, a collective and a count, as `4M bfloat16 allgather 12`"


def read(text: str) -> Workload:
    lines = [line.partition("#")[0].strip().lower() for line in text.splitlines()]
    header = next((n for n, line in enumerate(lines[:20]) if _is_header(_words(line))), -1)
    if any(_is_call(line) for line in lines[: max(header, 0)]):
        raise InputError(f"line {header + 1}: a header comes after the first call; move it up")
    names = [w for w in _words(lines[header]) if w in _SIZE | _COUNT] if header >= 0 else []
    calls: list[Call] = []
    for number, line in enumerate(lines[header + 1 :], header + 2):
        try:
            if not names[1:] and (grouped := re.search(r"(?<![\w,])\d{1,3}(,\d{3})+\b", line)):
                raise InputError(
                    f"is {grouped[0]} one number or two? Drop the comma, or put a blank after it"
                )
            if (words := _words(line)) and not _is_header(words):
                call, count = _call(words, count_first=bool(names) and names[0] in _COUNT)
                calls += [call] * count
            if len(calls) > MAX_CALLS:
                raise InputError(f"the calls pass the limit of {MAX_CALLS:,}; keep one step")
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    if not calls:
        raise InputError(f"it lists no call; on each line, {_LINE}")
    return Workload(tuple(calls))


def _words(line: str) -> list[str]:
    joined = re.sub(r"(?<=\d)\s+(?=([kmgt]i?b?|b)\b)", "", line)  # a size and its unit
    return re.findall(r"""[^\s,;|"']+""", joined)


def _is_header(words: list[str]) -> bool:
    return bool(_SIZE & {*words}) and not any(word[0].isdigit() for word in words)


def _is_call(line: str) -> bool:
    try:
        return bool(_call(_words(line), count_first=False))
    except InputError:
        return False


def _call(words: list[str], count_first: bool) -> tuple[Call, int]:
    types, kinds, numbers = [], [], []
    for word in words:
        name = word.replace("-", "_").removeprefix("torch.")
        if (dtype := DTYPE_ALIASES.get(name, name)) in ITEMSIZE:
            types.append(dtype)
        elif kind := COLLECTIVES.get(ALIASES.get(name, name)):
            kinds.append(kind)
        elif re.match(r"[x×]?[-+.]?\d", word):
            numbers.append(word.lstrip("x×"))
        else:
            raise InputError(f"'{word[:40]}' is no size, type or collective; {_LINE}")
    if not 1 <= len(numbers) <= 2 or len(types) > 1 or len(kinds) > 1:
        raise InputError(f"it is not one call; {_LINE}")
    size, *count = reversed(numbers) if count_first else numbers
    if count and not count[0].isdecimal():
        raise InputError(f"'{count[0]}' is no count; give each size a line of its own")
    call = Call(parse_size(size), next(iter(types), None), next(iter(kinds), None))
    return call, within(parse_count, 0, MAX_CALLS)(count[0]) if count else 1
