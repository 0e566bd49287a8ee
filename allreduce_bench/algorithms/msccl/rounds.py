"""Turn the steps of a correct file into transfers of single chunks, each in a numbered round.

A round becomes one step of our schedule. The file's messages and the order of its additions are
kept, and so is the order of the sends on each connection. Otherwise a transfer takes the earliest
round that its data allows. Our schedules differ from MSCCL's in three ways:

- The input is read-only. If the file writes a chunk of its input `i`, we write to other memory, and
  read the chunk from there afterwards.
- A message lands in the round in which it is sent. If its target is not ready, the message is
  postponed, or else it lands in scratch first.
- Chunks may differ in length by an element. A chunk's length depends on its column, which is its
  number within its block. So each piece of memory only ever holds chunks of one column. A write
  goes to new scratch, unless it fits its place in the output, or adds to a value that is already in
  scratch.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.document import Chunk, Step, ThreadBlock
from allreduce_bench.algorithms.msccl.memory import Memory, Place
from allreduce_bench.algorithms.msccl.waits import Waits
from allreduce_bench.schedule.steps import BufferName


@dataclass(eq=False, slots=True)
class Cell:
    """A cell is the memory for one chunk in a buffer of our schedule."""

    rank: int
    buffer: BufferName
    # The cells of a buffer lie in the order of their keys. In the input and the output, the last
    # entry of the key is the number of the chunk.
    key: tuple[str, int, int]
    column: int
    written: int = -1  # the round of the last write
    # The first round in which a write would not destroy data that is still to be read.
    free: int = 0
    operands: int = 0  # how many transfers arrive in the round `written`
    # The messages that send the cell's present value.
    messages: list["Message"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Message:
    """A message is what one step sends. All its chunks travel in one round."""

    step: Step
    cells: list[Cell]
    round: int
    latest: float = math.inf  # the last round to which the message may be postponed

    def postpone(self, wanted: int) -> None:
        """Move the message to the round `wanted`, if that is later and still possible."""
        if self.round < wanted <= self.latest:
            self.round = wanted
            for cell in self.cells:
                cell.free = max(cell.free, wanted)


class _Arriving(NamedTuple):
    """This is one chunk of a message that has not landed yet."""

    message: Message
    offset: int

    @property
    def cell(self) -> Cell:
        return self.message.cells[self.offset]


class Transfer(NamedTuple):
    """A transfer copies or adds one cell to another. It is local if it has no message."""

    round: int
    is_copy: bool
    source: Cell
    target: Cell
    position: int  # among the values that meet in the target, whose own value has position 0
    message: Message | None
    # None for a copy from the input to the output that we add. In place, the file needs no such
    # copy.
    step: Step | None


class _Sum(NamedTuple):
    """This is one chunk's part in a step: `target` gets the sum of `cells` and of `arriving`."""

    target: Cell
    cells: list[Cell]
    arriving: _Arriving | None

    @property
    def earliest(self) -> int:
        """The first round in which the cells are ready and the target may be written.

        An addition to the target may share the round of the target's last write. A copy needs a
        later round.
        """
        target = self.target
        after = [cell.written + 1 for cell in self.cells if cell is not target]
        return max(target.free, target.written + (target not in self.cells), *after)


def transfers_of(
    memory: Memory, waits: Waits, only_added: set[tuple[Step, Place]]
) -> list[Transfer]:
    """Return the transfers that do the work of a correct file.

    `only_added` comes from `Data.only_added`. It lists the chunks that the file receives and
    stores, only to add them to another chunk later. We add these chunks as they arrive, as our own
    algorithms do.
    """
    translator = _Translator(memory, only_added)
    for step in waits.order:
        translator.run(step, waits.sender.get(step))
    for rank, owed in enumerate(memory.owed):
        translator.bring_home([Place(rank, Chunk("o", offset)) for offset in range(len(owed))])
    return translator.transfers


class _Translator:
    """The translator turns a file's steps, one after another, into `transfers` of single chunks.

    For each chunk of the file's buffers, it tracks which memory of our schedule now holds the data.
    """

    def __init__(self, memory: Memory, only_added: set[tuple[Step, Place]]) -> None:
        self._memory, self._only_added = memory, only_added
        self._width = memory.document.chunks_per_block
        self.transfers: list[Transfer] = []
        self._cells: dict[Place, Cell] = {}
        self._in_flight: dict[Place, _Arriving] = {}
        self._outputs: dict[Place, Cell] = {}
        self._uses: Counter[Place] = Counter()  # how often each place has taken new scratch
        self._messages: dict[Step, Message] = {}
        self._last_send: dict[ThreadBlock, int] = {}
        for rank, given in enumerate(memory.given):
            for offset in range(len(given)):
                cell = Cell(rank, BufferName.INPUT, ("i", 0, offset), offset % self._width)
                self._cells[memory.place(rank, Chunk("i", offset))] = cell

    def run(self, step: Step, sender: Step | None) -> None:
        src, dst = self._memory.accesses[step]
        if not src and not dst:
            return
        if step.type == "s":
            if len({self._cells[place].buffer for place in src}) > 1:
                self.bring_home(src)  # so that the message stays in one piece
            self._send(step, [self._cells[place] for place in src])
            return
        sums = []
        for index in range(step.count):
            arriving = _Arriving(self._messages[sender], index) if sender else None
            if arriving and dst and (step, dst[index]) in self._only_added:
                self._in_flight[dst[index]] = arriving
                continue
            cells = [self._cells[dst[index]]] if step.action.reads_dst else []
            if src and src[index] in self._in_flight:
                arriving = self._in_flight.pop(src[index])
            elif src:
                cells.append(self._cells[src[index]])
            column = (arriving.cell if arriving else cells[0]).column
            if dst:
                target = self._cells[dst[index]] = self._target(dst[index], column, cells)
            else:
                target = self._temporary(step, step.rank, index, column)
            sums.append(_Sum(target, cells, arriving))
        for each in sums:
            if each.arriving:
                each.arriving.message.postpone(each.earliest)
        for each in sums:
            self._compute(each, step)
        if step.action.sends:
            self._send(step, [each.target for each in sums])

    def bring_home(self, places: list[Place]) -> None:
        """Copy data from our input to our output, for those of `places` that need it.

        In place, a chunk of the file's output may start with the rank's input, with no step to
        write it. Our input and output are separate buffers, so such a chunk needs a copy.
        """
        for place in places:
            cell = self._cells[place]
            if place.chunk.buffer == "o" and cell.buffer == BufferName.INPUT:
                target = self._cells[place] = self._target(place, cell.column, [])
                self._compute(_Sum(target, [cell], None), None)

    def _target(self, place: Place, column: int, operands: list[Cell]) -> Cell:
        """Return the memory of our schedule that receives a step's write to the file's `place`.

        `column` is the written chunk's number within its block, and `operands` are the cells that
        the step reads.
        """
        rank, (buffer, offset) = place
        if buffer == "o" and offset % self._width == column:
            cell = Cell(rank, BufferName.OUTPUT, (buffer, 0, offset), column)
            return self._outputs.setdefault(place, cell)
        present = self._cells.get(place)
        if present and present.buffer == BufferName.SCRATCH and present in operands:
            return present
        self._uses[place] += 1
        return Cell(rank, BufferName.SCRATCH, (buffer, self._uses[place], offset), column)

    def _temporary(self, step: Step, rank: int, index: int, column: int) -> Cell:
        """Return new scratch on `rank` for chunk number `index` of what `step` sends."""
        name = f"sent by {step.rank} {step.block.number}"
        return Cell(rank, BufferName.SCRATCH, (name, step.number, index), column)

    def _send(self, step: Step, cells: list[Cell]) -> None:
        last = max(self._last_send.get(step.block, -1), *(cell.written for cell in cells))
        message = self._messages[step] = Message(step, cells, last + 1)
        self._last_send[step.block] = message.round
        for cell in cells:
            cell.free = max(cell.free, message.round)
            cell.messages.append(message)

    def _compute(self, total: _Sum, step: Step | None) -> None:
        """Append the transfers that put the sum `total` into its target, for the file's `step`."""
        target, arriving, when = total.target, total.arriving, total.earliest
        operands: list[tuple[Cell, Message | None]] = [(cell, None) for cell in total.cells]
        if arriving:
            message = arriving.message
            message.latest = message.round  # its other chunks must travel with this one
            if message.round >= when:
                when = message.round
                operands.append((arriving.cell, message))
            else:
                stop = self._temporary(message.step, target.rank, arriving.offset, target.column)
                self._emit(message.round, True, arriving.cell, stop, message, step)
                operands.append((stop, None))
        replaces = target not in total.cells
        for source, carrier in operands:
            if source is not target:
                self._emit(when, replaces, source, target, carrier, step)
                replaces = False

    def _emit(
        self,
        when: int,
        is_copy: bool,
        source: Cell,
        target: Cell,
        message: Message | None,
        step: Step | None,
    ) -> None:
        if not message:  # a local transfer must not read what its round writes
            source.free = max(source.free, when + 1)
        for reading in target.messages:
            reading.latest = min(reading.latest, when)
        target.messages.clear()
        target.operands = target.operands + 1 if when == target.written else 1
        target.written = when
        self.transfers.append(
            Transfer(when, is_copy, source, target, target.operands, message, step)
        )
