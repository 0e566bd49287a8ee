"""The C core's structures, statuses and functions, for ctypes."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, Structure, c_char_p, c_int, c_int32, c_size_t, c_void_p
from typing import Any

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.native.headers import constant, fields_of
from allreduce_bench.runtime.native.instructions import Arithmetic, Kernel, Tape

# status.h says what each of these means.
OK = constant("ARB_OK")
ABORTED = constant("ARB_ABORTED")
TIMED_OUT = constant("ARB_TIMED_OUT")
PAUSED = constant("ARB_PAUSED")
PEER_ENDED = constant("ARB_PEER_ENDED")
PEER_FAILED = constant("ARB_PEER_FAILED")
DISCONNECTED = constant("ARB_DISCONNECTED")
GARBLED = constant("ARB_GARBLED")
UNPLANNED = constant("ARB_UNPLANNED")
UNPREPARED = constant("ARB_UNPREPARED")
NEEDS_PYTHON = constant("ARB_NEEDS_PYTHON")
FAILED = constant("ARB_FAILED")
REFUSED = constant("ARB_REFUSED")
FORKED = constant("ARB_FORKED")
BUSY = constant("ARB_BUSY")
ABANDONED = constant("ARB_ABANDONED")

# The stages of an all-to-all whose blocks may be uneven. queue.h describes them.
FIRST_STAGE, SECOND_STAGE = constant("ARB_FIRST_STAGE"), constant("ARB_SECOND_STAGE")

MPI_FUNCTIONS = ("Isend", "Irecv", "Test", "Iprobe", "Barrier", "Finalized")


class Wire(Structure):
    _fields_ = fields_of("arb_wire")


class Seat(Structure):
    _fields_ = fields_of("arb_seat")


class Board(Structure):
    _fields_ = fields_of("arb_board", seats=Seat)


class Control(Structure):
    _fields_ = fields_of("arb_control", pids=POINTER(c_int32))


class Header(Structure):
    _fields_ = fields_of("arb_header")


class Message(Structure):
    _fields_ = fields_of("arb_message", header=Header)


class Job(Structure):
    _fields_ = fields_of(
        "arb_job",
        tapes=POINTER(Tape),
        wire=Wire,
        arithmetic=Arithmetic,
        control=POINTER(Control),
        memory=c_size_t,
    )


class Description(Structure):
    _fields_ = fields_of("arb_description")


class PlanKind(Structure):
    _fields_ = fields_of("arb_plan_kind")


class Block(Structure):
    _fields_ = fields_of("arb_block")


class Call(Structure):
    _fields_ = fields_of("arb_call", description=Description, kind=PlanKind, blocks=POINTER(Block))


class Stall(Structure):
    _fields_ = fields_of("arb_stall", description=Description)


class Tally(Structure):
    _fields_ = fields_of("arb_tally", description=Description)


_JOB, _CALL, _QUEUE = POINTER(Job), POINTER(Call), c_void_p
# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "arb_kernels": (POINTER(Kernel), c_int, c_int),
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
    "arb_tcp_new": (c_void_p, c_int),
    "arb_tcp_free": (None, c_void_p),
    "arb_tcp_attach": (c_int, c_void_p, c_int, c_int),
    "arb_tcp_start": (c_int, c_void_p, c_int, c_int, POINTER(Message)),
    "arb_tcp_move": (c_int, c_void_p),
}


@functools.cache
def core() -> ctypes.CDLL:
    """Load and return the C core, the shared library that was compiled when arb was installed.

    Calls into the library release the GIL. Raise Unsupported if it was not built.
    """
    found = importlib.util.find_spec(f"{__package__}._core")
    if found is None:
        raise Unsupported(
            "MPI, shared memory and arb's own sockets need arb's C core, which was not built; "
            "install a C compiler and install arb again, or use --backend gloo --transport p2p"
        )
    library = ctypes.CDLL(found.origin, ctypes.RTLD_GLOBAL)  # the torch backend links against it
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def kernels(dtype: str, widest: int = 64) -> Any:
    """Return the C core's table of reduction functions for `dtype`, indexed by operator.

    The functions use SIMD vectors of at most `widest` bytes.
    """
    return core().arb_kernels(list(ITEMSIZE).index(dtype), widest)


def is_built() -> bool:
    try:
        return bool(core())
    except Unsupported:
        return False
