"""This module reads and sets MPI's control variables through MPI_T, which mpi4py lacks."""

import contextlib
import ctypes
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from ctypes import byref, c_int, c_void_p, create_string_buffer
from typing import Any, NamedTuple

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.errors import Unsupported

_TEXT = 4096  # bytes


class Variable(NamedTuple):
    """This is one control variable, with its value at the time when it was read."""

    number: int  # its value, if that is an integer or a switch
    text: str  # its value, if that is a string
    description: str
    choices: dict[str, int]
    settable: bool  # whether it can be changed after MPI has started


def variables(pattern: str, environment: Mapping[str, str]) -> dict[str, Variable]:
    """Return the MPI_T control variables whose names match `pattern`, by name.

    A child process with the given `environment` reads them, so they have the values that a rank
    would see.
    """
    return _asked(pattern, frozenset(environment.items()))


@functools.cache
def _asked(pattern: str, environment: frozenset[tuple[str, str]]) -> dict[str, Variable]:
    found = mpi.ask_child(__name__, pattern, dict(environment))
    return {name: Variable(*fields) for name, fields in found.items()}


def number(name: str) -> int:
    """Return the value of an integer variable in this process."""
    return c_int.from_buffer(_read(name)).value


@contextlib.contextmanager
def overridden(values: Mapping[str, int]) -> Iterator[None]:
    """Set these variables in this process, and restore them when the `with` block ends."""
    before = []
    try:
        for name, value in values.items():
            handle, old = _handle(name)[0], _read(name)
            if old.raw[:4] != bytes(new := c_int(value)):
                if _library().MPI_T_cvar_write(handle, byref(new)):
                    raise Unsupported(f"{mpi.library()} does not let {name} be changed")
                before.append((handle, old))
        yield
    finally:
        for handle, old in before:
            _library().MPI_T_cvar_write(handle, old)


@functools.cache
def _library() -> ctypes.CDLL:
    """Initialize MPI_T, and return the MPI library as a ctypes object.

    MPI_T_init_thread is given MPI's current thread level, because Open MPI would apply any other
    level to the whole library.
    """
    module = mpi.load()
    library = ctypes.CDLL(module.__file__)
    level = module.Query_thread() if module.Is_initialized() else module.THREAD_SINGLE
    if library.MPI_T_init_thread(level, byref(c_int())):
        raise Unsupported(f"{mpi.library()} does not show its control variables")
    return library


@functools.cache
def _handle(name: str) -> tuple[c_void_p, int]:
    """Return a variable's handle, and the number of elements that the variable holds."""
    library, index, handle, count = _library(), c_int(), c_void_p(), c_int()
    if library.MPI_T_cvar_get_index(name.encode(), byref(index)) or library.MPI_T_cvar_handle_alloc(
        index, None, byref(handle), byref(count)
    ):
        raise Unsupported(f"{mpi.library()} has no variable {name}")
    return handle, count.value


def _read(name: str) -> Any:
    handle, count = _handle(name)
    value = create_string_buffer(8 * count + _TEXT)
    _library().MPI_T_cvar_read(handle, value)
    return value


def _text_buffer() -> tuple[Any, Any]:
    """Return a new text buffer and a pointer to its length.

    An MPI_T function takes these two arguments for each string that it returns.
    """
    return create_string_buffer(_TEXT), byref(c_int(_TEXT))


def _choices(enumeration: c_void_p) -> Iterator[tuple[str, int]]:
    library, count, value = _library(), c_int(), c_int()
    library.MPI_T_enum_get_info(enumeration, byref(count), *_text_buffer())
    for index in range(count.value):
        name = _text_buffer()
        library.MPI_T_enum_get_item(enumeration, index, byref(value), *name)
        yield name[0].value.decode(), value.value


def _describe(pattern: str) -> Iterator[tuple[str, Variable]]:
    """Yield the name and the details of each variable whose name matches `pattern`."""
    library, count, unused = _library(), c_int(), byref(c_void_p())
    library.MPI_T_cvar_get_num(byref(count))
    for index in range(count.value):
        name, description, enumeration = _text_buffer(), _text_buffer(), c_void_p()
        kinds = unused, unused, byref(enumeration)
        if library.MPI_T_cvar_get_info(index, *name, *kinds, *description, unused, unused):
            continue
        if re.fullmatch(pattern, key := name[0].value.decode()):
            value = _read(key)
            yield (
                key,
                Variable(
                    c_int.from_buffer(value).value,
                    value.value.decode(errors="replace"),
                    description[0].value.decode(errors="replace"),
                    dict(_choices(enumeration)) if enumeration else {},
                    not library.MPI_T_cvar_write(_handle(key)[0], value),
                ),
            )


if __name__ == "__main__":
    print(json.dumps(dict(_describe(sys.argv[1]))))
