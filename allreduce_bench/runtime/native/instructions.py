"""The declarations of tape.h, for ctypes, and functions that make single instructions."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any, cast

from allreduce_bench.runtime.native.headers import constant, enumerations, fields_of

# The members come from tape.h, so a type checker cannot know them.
Kind: Any = cast(Any, IntEnum)("Kind", enumerations()["arb_kind"])
FIXED, OUTPUT, INPUT = map(constant, ("FIXED", "OUTPUT", "INPUT"))
# An instruction has this `start` if its data has no offset in the caller's vector. The C core then
# never shortens the instruction for a shorter vector.
UNCUT = -(1 << 61)

# These are indexes in a data type's table of reduction functions (kernels). The kernels in MANY
# take any number of sources.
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


class BlockUse(Structure):
    _fields_ = fields_of("arb_block_use")


class Arithmetic(Structure):
    _fields_ = fields_of("arb_arithmetic", kernels=POINTER(Kernel))


def place(at: int, base: int = FIXED, block: int = 0) -> Place:
    """Return the C core's form of the address that lies `at` bytes after `base`.

    `base` is INPUT or OUTPUT for the caller's buffers, or FIXED if `at` is an absolute address. The
    C core adds `block` times the distance between the vector's blocks. The address is the same in
    even and odd passes over the tape.
    """
    return Place((at, at), base, block)


def fold(target: Place, sources: Sequence[Place], size: int, divided: int = 0) -> Instruction:
    """Return an instruction that reduces `sources` from left to right into `target`.

    If `divided` is set, the instruction instead divides its only source by the number of ranks.
    """
    places = (Place * len(sources))(*sources)
    start = start_of(target, *sources)
    return Instruction(Kind.FOLD, 0, 0, len(places), divided, size, start, target, places)


def start_of(*places: Place) -> int:
    """Return the byte offset of the first of `places` that is in the caller's input or output.

    Return UNCUT if none of them is.
    """
    return next((each.at[0] for each in places if each.base != FIXED), UNCUT)


def signal(kind: int, flags: tuple[int, int], peer: int = 0) -> Instruction:
    """Return an instruction that sets or waits for a flag in shared memory, and moves no data."""
    return Instruction(kind, peer, cell=flags)
