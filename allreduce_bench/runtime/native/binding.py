"""The declarations of core.h, status.h and queue.h, for ctypes."""

import ctypes
import functools
import importlib.util
from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.native.instructions import Arithmetic, Kernel, Tape

OK = 0
ABORTED, TIMED_OUT, PAUSED, UNREAD, PEER_ENDED, PEER_FAILED = range(-1, -7, -1)
UNPLANNED, UNPREPARED, NEEDS_PYTHON, FAILED, REFUSED, FORKED, BUSY, ABANDONED = range(-7, -15, -1)

MPI_FUNCTIONS = ("Isend", "Irecv", "Test", "Iprobe", "Barrier", "Finalized")


def _fields(kind: Any, *names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names)


class Wire(Structure):
    _fields_ = _fields(c_void_p, *MPI_FUNCTIONS, "collective", "comm", "byte", "type", "op")


class Control(Structure):
    _fields_ = (
        ("timeout", c_double),
        *_fields(c_int32, "aborted", "ended_peer", "oversubscribed", "tags"),
        *_fields(c_int32, "hears_of_failures", "any_peer", "seat", "seats"),
        ("board", c_void_p),
    )


class Job(Structure):
    _fields_ = (
        ("tapes", POINTER(Tape)),
        ("length", c_size_t),
        ("wire", Wire),
        ("arithmetic", Arithmetic),
        ("control", POINTER(Control)),
        ("spin_shift", c_uint32),
        ("input", c_void_p),
        ("stamp", c_uint64),
        ("timeout", c_double),
        *_fields(c_size_t, "pitch", "extent"),
        ("awaited", c_int64),
        *_fields(c_size_t, "tape", "pass", "next"),
        ("base", c_size_t * 3),
        ("left", c_int64),
        ("waiting_since", c_double),
        *_fields(c_int32, "pending", "hook"),
        *_fields(c_size_t, "memory", "bytes"),
        ("began", c_double),
    )


class Description(Structure):
    _fields_ = (
        *_fields(c_char * 16, "collective", "type", "op"),
        ("count", c_int64),
        ("detail", c_uint64),
        *_fields(c_int32, "root", "itemsize"),
    )


class PlanKind(Structure):
    _fields_ = _fields(c_int32, "collective", "type", "op")


class Call(Structure):
    _fields_ = (
        ("queue", c_void_p),
        ("description", Description),
        *_fields(c_void_p, "input", "output", "job"),
        ("kind", PlanKind),
        ("plan_number", c_int32),
        ("block", c_size_t),
        ("timeout", c_double),
        *_fields(c_int32, "is_new", "on_caller", "on_server"),
        *_fields(c_void_p, "before", "after", "ended", "next"),
        *_fields(c_uint64, "number", "hash", "stamp"),
        ("began", c_double),
        *_fields(c_int32, "is_started", "is_abandoned", "job_status", "outcome"),
    )


class Stall(Structure):
    _fields_ = (
        ("description", Description),
        ("number", c_uint64),
        *_fields(c_int32, "is_new", "awaited"),
    )


class Tally(Structure):
    _fields_ = (
        ("description", Description),
        ("calls", c_uint64),
        ("seconds", c_double),
        ("plan_number", c_int32),
    )


_JOB, _CALL, _QUEUE = POINTER(Job), POINTER(Call), c_void_p
# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "arb_kernels": (POINTER(Kernel), c_int, c_int),
    "arb_read": (c_int, c_int32, c_void_p, c_size_t, c_size_t),
    "arb_start_job": (c_int, _JOB, c_void_p),
    "arb_resume_job": (c_int, _JOB),
    "arb_time": (c_int, _JOB, _CALL, c_void_p, _JOB, c_void_p, *[c_size_t] * 3, c_void_p),
    "arb_new_queue": (_QUEUE, c_int),
    "arb_release": (None, _QUEUE),
    "arb_run": (c_int, _CALL, c_void_p, c_void_p),
    "arb_wait": (c_int, _CALL),
    "arb_drain": (c_int, _QUEUE),
    "arb_renumber": (None, _QUEUE),
    "arb_serve": (_CALL, _QUEUE),
    "arb_add_plan": (c_int, _QUEUE, POINTER(PlanKind), c_size_t, c_size_t, _JOB, c_int32),
    "arb_start_call": (c_int, _CALL),
    "arb_finish": (None, _CALL, c_int),
    "arb_fail": (None, _QUEUE, POINTER(Control), c_char_p),
    "arb_failure": (c_char_p, _QUEUE),
    "arb_watch": (c_int, _QUEUE, POINTER(Stall)),
    "arb_tallies": (c_size_t, _QUEUE, c_void_p, c_size_t),
}


@functools.cache
def core() -> ctypes.CDLL:
    """Return the library that the install built. Calls into it release the GIL."""
    found = importlib.util.find_spec(f"{__package__}._core")
    if found is None:
        raise Unsupported(
            "MPI and shared memory need arb's C core, which was not built; install a C compiler "
            "and install arb again, or use --backend gloo --transport p2p"
        )
    library = ctypes.CDLL(found.origin, ctypes.RTLD_GLOBAL)  # the torch backend links against it
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def kernels(dtype: str, widest: int = 64) -> Any:
    """Return the kernels of a type, by operator. They use vectors of at most `widest` bytes."""
    return core().arb_kernels(list(ITEMSIZE).index(dtype), widest)


def is_built() -> bool:
    try:
        return bool(core())
    except Unsupported:
        return False
