"""The declarations of tape.h, for ctypes, and functions that make single instructions."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum

Kind = IntEnum(
    "Kind",
    "SEND RECEIVE TEST PUT AWAIT LEND READ FOLD STREAM REDUCE GATHER BARRIER HOOK STAMP",
    start=0,
)
FIXED, OUTPUT, INPUT = range(3)
UNCUT = -(1 << 61)  # the `start` of a span that lies outside the caller's memory

SHARE, MEAN = 4, 5  # indexes in the table of kernels, after the four operators
MANY = {"sum": 6, "prod": 7, "avg": 8}  # the kernels for any number of sources
Kernel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t, c_int64, c_void_p)


class Term(Structure):
    _fields_ = (("factor", c_double * 2), ("is_wide", c_int32), ("joins", c_int32))


class Recipe(Structure):
    _fields_ = (
        ("terms", POINTER(Term)),
        *((name, c_int32) for name in ("averages", "target_is_wide", "has_wide", "multiplies")),
        ("divisor", c_double * 2),
    )


class Place(Structure):
    _fields_ = (("at", c_size_t * 2), ("base", c_size_t), ("block", c_size_t))


class Instruction(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("kind", "peer", "tag", "count", "divided")),
        ("bytes", c_size_t),
        ("start", c_int64),
        ("target", Place),
        ("sources", POINTER(Place)),
        ("cell", c_void_p * 2),
        ("recipe", POINTER(Recipe)),
    )


class Tape(Structure):
    _fields_ = (
        ("instructions", POINTER(Instruction)),
        *((name, c_size_t) for name in ("length", "passes", "stride")),
        ("epoch", ctypes.c_uint64),
    )


class Arithmetic(Structure):
    _fields_ = (("kernels", POINTER(Kernel)), ("op", c_int32), ("ranks", c_int32))


def place(at: int, base: int = FIXED, block: int = 0) -> Place:
    """Return the place at byte `at` from `base`, the same on even and odd passes."""
    return Place((at, at), base, block)


def fold(target: Place, sources: Sequence[Place], size: int, divided: int = 0) -> Instruction:
    """Return an instruction that reduces `sources` from left to right into `target`.

    If `divided` is set, the instruction instead divides its only source by the number of ranks.
    """
    places = (Place * len(sources))(*sources)
    start = start_of(target, *sources)
    return Instruction(Kind.FOLD, 0, 0, len(places), divided, size, start, target, places)


def start_of(*places: Place) -> int:
    """Return the offset of the first of `places` that is in the caller's memory, or UNCUT."""
    return next((each.at[0] for each in places if each.base != FIXED), UNCUT)


def signal(kind: Kind, flags: tuple[int, int], peer: int = 0) -> Instruction:
    """Return an instruction that sets or waits for a flag, which is a slot with no data."""
    return Instruction(kind, peer, cell=flags)
