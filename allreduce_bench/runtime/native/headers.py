"""Reads structures and constants from the C core's headers, so that Python need not repeat them.

The parser understands only the simple declarations that those headers use. A test compares every
size, offset and value with the C compiler's.
"""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

HEADERS = ("status.h", "tape.h", "core.h", "queue.h", "tcp.h")
_SCALARS: dict[str, Any] = {
    "char": ctypes.c_char,
    "double": ctypes.c_double,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    "uintptr_t": ctypes.c_size_t,
    "arb_handle": ctypes.c_void_p,
    "arb_start": ctypes.c_void_p,
}
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_QUALIFIER = re.compile(r"\b(const|_Atomic|struct)\b")
_FUNCTION_POINTER = re.compile(r"\(\*(\w+)\)\(.*?\)", re.DOTALL)
_DECLARATOR = re.compile(r"\s*(?P<star>\*?)\s*(?P<name>\w+)(\[(?P<length>\w*)\])?\s*")


@functools.cache
def _text() -> str:
    folder = Path(__file__).parent
    return _COMMENT.sub("", "".join((folder / name).read_text("utf-8") for name in HEADERS))


@functools.cache
def enumerations() -> dict[str, dict[str, int]]:
    """Return the constants of each C `enum`, by the enum's name. Unnamed enums share the key ""."""
    found: dict[str, dict[str, int]] = {}
    for enum, body in re.findall(r"\benum (\w*) ?\{(.*?)\}", _text(), re.DOTALL):
        value = -1
        for name, given in re.findall(r"(\w+)(?: = (-?\d+))?", body):
            value = int(given) if given else value + 1
            found.setdefault(enum, {})[name] = value
    return found


@functools.cache
def constant(name: str) -> int:
    return next(values[name] for values in enumerations().values() if name in values)


def fields_of(struct: str, **types: Any) -> list[tuple[str, Any]]:
    """Return the `_fields_` of a C structure.

    A pointer becomes a plain address. `types` gives the ctypes type of each field that is itself a
    structure, and of each pointer that should keep its target alive.
    """
    body = _text().partition(f"struct {struct} {{")[2].partition("};")[0]
    body = _FUNCTION_POINTER.sub(r"*\1", _QUALIFIER.sub("", body))
    fields = []
    for declaration in body.split(";")[:-1]:
        c_type, declarators = declaration.split(maxsplit=1)
        for declarator in declarators.split(","):
            parts = _DECLARATOR.fullmatch(declarator)
            assert parts, f"cannot read '{declarator}' in struct {struct}"
            name, length = parts["name"], parts["length"]
            kind = types.get(name) or (ctypes.c_void_p if parts["star"] else _SCALARS[c_type])
            if length is not None:
                kind *= constant(length) if length.isidentifier() else int(length or 0)
            fields.append((name, kind))
    return fields
