"""The declarations of core.h, for ctypes."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.native.instructions import Arithmetic, Kernel, Tape

ABORTED, TIMED_OUT, PAUSED, UNREAD, OTHER_LENGTH = -1, -2, -3, -4, -5

MPI_FUNCTIONS = ("Isend", "Irecv", "Test", "Iprobe", "Barrier", "Finalized")


class Wire(Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in (*MPI_FUNCTIONS, "collective", "comm", "byte", "type", "op")
    )


class Job(Structure):
    _fields_ = (
        ("tapes", POINTER(Tape)),
        ("length", c_size_t),
        ("wire", Wire),
        ("arithmetic", Arithmetic),
        ("oversubscribed", c_int32),
        ("timeout", c_double),
        ("abort", POINTER(c_int32)),
        ("awaited", c_int64),
        ("input", c_void_p),
        *((name, c_size_t) for name in ("pitch", "extent", "tape", "pass", "next")),
        ("base", c_size_t * 3),
        ("left", c_int64),
        ("deadline", c_double),
        *((name, c_int32) for name in ("pending", "hook")),
        *((name, c_size_t) for name in ("memory", "bytes")),
        ("began", c_double),
    )


@functools.cache
def core() -> ctypes.CDLL:
    """The library that the install built. Calls into it release the GIL."""
    found = importlib.util.find_spec(f"{__package__}._core")
    if found is None:
        raise Unsupported(
            "MPI and shared memory need arb's C core, which was not built; install a C compiler "
            "and install arb again, or use --backend gloo --transport p2p"
        )
    library = ctypes.CDLL(found.origin)
    library.arb_kernels.restype = POINTER(Kernel)
    # arb_call takes two c_void_p. Declaring that would double the cost of calling it.
    library.arb_time.argtypes = [c_void_p] * 4 + [c_size_t] * 3 + [c_void_p]
    library.arb_read.argtypes = [c_int32, c_void_p, c_size_t, c_size_t]
    return library


def kernels(dtype: str, widest: int = 64) -> Any:
    """By operator. They use vectors of at most `widest` bytes."""
    return core().arb_kernels(list(ITEMSIZE).index(dtype), widest)


def is_built() -> bool:
    try:
        return bool(core())
    except Unsupported:
        return False
