"""The declarations of tape.h, for ctypes, and functions that make single instructions."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

from allreduce_bench.runtime.native.headers import constant, enumerations, fields_of

Kind: Any = IntEnum("Kind", enumerations()["arb_kind"])  # type: ignore[misc]
FIXED, OUTPUT, INPUT = map(constant, ("FIXED", "OUTPUT", "INPUT"))
UNCUT = -(1 << 61)  # the `start` of a span that lies outside the caller's memory

# Indexes in a type's table of kernels. Those in MANY take any number of sources.
SHARE, MEAN = constant("SHARE"), constant("MEAN")
MANY = {"sum": constant("MANY_SUM"), "prod": constant("MANY_PROD"), "avg": constant("MANY_MEAN")}
Kernel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t, c_int64, c_void_p)


class Term(Structure):
    _fields_ = fields_of("arb_term")


class Recipe(Structure):
    _fields_ = fields_of("arb_recipe", terms=POINTER(Term))


class Place(Structure):
    _fields_ = fields_of("arb_place")


class Instruction(Structure):
    _fields_ = fields_of(
        "arb_instruction", target=Place, sources=POINTER(Place), recipe=POINTER(Recipe)
    )


class Tape(Structure):
    _fields_ = fields_of("arb_tape", instructions=POINTER(Instruction))


class Arithmetic(Structure):
    _fields_ = fields_of("arb_arithmetic", kernels=POINTER(Kernel))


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


def signal(kind: int, flags: tuple[int, int], peer: int = 0) -> Instruction:
    """Return an instruction that sets or waits for a flag, which is a slot with no data."""
    return Instruction(kind, peer, cell=flags)
