"""This module translates a Python tape, with its locations in memory, into the C core's form."""

import ctypes
from collections.abc import Callable, Mapping

from allreduce_bench.elements import OPS
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.instructions import (
    INPUT,
    OUTPUT,
    UNCUT,
    Arithmetic,
    Instruction,
    Kind,
    Place,
    Recipe,
    Term,
    fold,
    place,
    signal,
)
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.tape.placing import APART, last_writes
from allreduce_bench.runtime.tape.slots import Slot
from allreduce_bench.schedule.order import joins
from allreduce_bench.schedule.tape import Area, Combine, Hook, Location, Start, Wait

# Writes may bypass the caches if a call's input and output together have this many bytes or more.
_STREAMED_FROM = 16 << 20

# A messenger returns the instruction that starts (True) or awaits (False) a transport's message.
# It is given the envelope's number, and an instruction with the peer, the tag and the memory.
Messenger = Callable[[int, bool, Instruction], Instruction]


def arithmetic(reduction: Reduction) -> Arithmetic:
    """Return the C core's reduction functions, operator and rank count for `reduction`."""
    kernels = binding.kernels(reduction.dtype)
    return Arithmetic(kernels, OPS.index(reduction.combine), reduction.ranks)


def recipe_for(combine: Combine, scale: float) -> Recipe | None:
    """Return the extra information that the C core needs to run the reduction `combine`.

    A Recipe gives the scale factors of an average, the order of a tree of additions, and which
    operands are wide partial sums. Return None for a plain reduction from left to right.
    """
    count, mean = len(combine.sources), combine.mean
    has_wide = any(location.wide for location in (combine.target, *combine.sources))
    if not (mean or has_wide or (combine.in_tree and count > 3)):
        return None
    factors = mean.factors if mean else (1,) * count
    terms = (
        Term((factor, factor * scale), source.wide, times)
        for factor, source, times in zip(factors, combine.sources, joins(count, combine.in_tree))
    )
    divisor = mean.divisor if mean else 1
    multiplies = divisor.bit_count() == 1
    return Recipe(
        terms=(Term * count)(*terms),
        averages=mean is not None,
        target_is_wide=combine.target.wide,
        has_wide=has_wide,
        multiplies=multiplies,
        divisor=(1 / divisor, 1 / (divisor * scale)) if multiplies else (divisor, divisor * scale),
    )


class Translator:
    """A translator turns the tape of one tile into instructions for the C core.

    `slots` gives each message's slot in shared memory, by the message's number. `index` maps a node
    to its rank in the communication library's group. `footprint` is the bytes of memory that the
    call's input and output take together.
    """

    def __init__(
        self,
        tile: Tile,
        slots: Mapping[int, Slot],
        reduction: Reduction,
        footprint: int,
        scratch_address: int,
        index: Mapping[int, int],
    ) -> None:
        self._tile, self._slots, self._itemsize = tile, slots, reduction.itemsize
        self._scale = reduction.scale
        self._scratch_address, self._index = scratch_address, index
        is_large = footprint >= _STREAMED_FROM and tile.passes > 1
        reads_its_target = tile.divides or (reduction.in_place and reduction.collective.reduces)
        streams = is_large and not reads_its_target
        self._streamed = last_writes(tile.tape) if streams else set()
        self._filled: set[Slot] = set()

    def translate(
        self, messenger: Messenger, hook: Callable[[Callable[[], object]], Instruction]
    ) -> list[Instruction | None]:
        """Return the C instruction for each instruction of the tape, or None where C needs none.

        `messenger` makes the instructions for messages that do not go through shared memory. `hook`
        makes the instructions that call back into Python.
        """
        made: list[Instruction | None] = []
        for each in self._tile.tape.instructions:
            if isinstance(each, Combine):
                made.append(self._combine(each))
            elif isinstance(each, Hook):
                made.append(hook(each.call))
            else:
                assert isinstance(each, Start | Wait)
                made.append(self._move(each.envelope, isinstance(each, Start), messenger))
        return made

    def _locate(self, location: Location) -> Place:
        """Return the C core's form of `location`."""
        skip = location.at * self._itemsize
        if location.area == Area.SLOT:
            return Place(tuple(at + skip for at in self._slots[location.envelope].data))
        if location.area == Area.SCRATCH:
            return place(self._scratch_address + skip)
        block, at = divmod(location.at, APART)
        return place(at * self._itemsize, INPUT if location.area == Area.INPUT else OUTPUT, block)

    def _combine(self, combine: Combine) -> Instruction:
        """Return the C instruction for a reduction or a copy."""
        sources = [*map(self._locate, combine.sources)]
        made = fold(self._locate(combine.target), sources, combine.length * self._itemsize)
        if recipe := recipe_for(combine, self._scale):
            made.recipe = ctypes.pointer(recipe)
        made.kind = Kind.STREAM if combine in self._streamed else Kind.FOLD
        return made

    def _move(self, number: int, starts: bool, messenger: Messenger) -> Instruction | None:
        """Return the instruction that starts or awaits message `number`, or None if none is needed.

        In shared memory, a send needs only a start, and a receive needs only a wait. If several
        peers read the same data, only the first of those sends needs an instruction.
        """
        envelope = self._tile.tape.envelopes[number]
        made = Instruction(
            peer=self._index[envelope.peer],
            tag=envelope.tag,
            bytes=envelope.room * self._itemsize,
            target=self._locate(envelope.location) if envelope.location else Place(),
        )
        # For a shorter vector, the sender and the receiver must shorten a message equally, even if
        # only one of them has the message in the caller's memory.
        made.start = UNCUT if envelope.offset is None else envelope.offset * self._itemsize
        if not envelope.shared:
            return messenger(number, starts, made)
        slot = self._slots[number]
        if starts != envelope.outgoing or slot in self._filled:
            return None
        if not starts:
            return signal(Kind.AWAIT, slot.flags, made.peer)
        self._filled.add(slot)
        if envelope.location and envelope.location.area == Area.SLOT:
            # The data is already in the slot.
            return signal(Kind.PUT, slot.flags)
        made.kind, made.cell = Kind.PUT, slot.flags
        made.count, made.sources = 1, (Place * 1)(made.target)
        made.target = Place(slot.data)
        return made
