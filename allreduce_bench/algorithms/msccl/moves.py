"""Gather the transfers of single chunks into moves, for a vector of any length."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from allreduce_bench.algorithms.msccl.document import Step
from allreduce_bench.algorithms.msccl.rounds import Cell, Transfer
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.addresses import most_scratch
from allreduce_bench.schedule.steps import BufferName, Ints, Move


class _Heading(NamedTuple):
    """A heading is what all transfers of one move have in common."""

    round: int
    lane: int
    is_add: bool
    src_buffer: BufferName
    dst_buffer: BufferName


class _Run(NamedTuple):
    """A run is one transfer of `cells` consecutive cells, where a cell is the memory of one chunk.

    `read` and `written` are the numbers of the first cell on the sender and on the receiver.
    """

    heading: _Heading
    # How many ranks `dst` is ahead of `src`. Sorting on it makes the ranks start with different
    # receivers.
    distance: int
    src: int
    dst: int
    position: int
    read: int
    written: int
    cells: int


class Moves:
    """This holds a file's schedule in units of chunks, and can make its steps for any length.

    Transfer i runs in lanes[i]. One block of the vector has `width` chunks.
    """

    def __init__(self, transfers: list[Transfer], lanes: list[int], ranks: int, width: int) -> None:
        self.transfers, self.lanes, self.ranks, self.width = transfers, lanes, ranks, width
        targets = dict.fromkeys(transfer.target for transfer in transfers)
        scratch = [cell for cell in targets if cell.buffer == BufferName.SCRATCH]
        scratch.sort(key=lambda cell: (cell.rank, cell.key))
        # The cells of scratch are numbered consecutively: first those of rank 0, then those of rank
        # 1, and so on.
        self._columns = np.array([cell.column for cell in scratch], np.int64)
        self._firsts = np.searchsorted([cell.rank for cell in scratch], np.arange(ranks + 1))
        runs, self._steps = _runs(transfers, lanes, scratch, ranks)
        self._table = np.array([run[2:] for run in runs], np.int64).reshape(-1, 6).T
        # For each move of each round, its heading and its slice of the runs in `_table`.
        self._rows: list[list[tuple[_Heading, slice]]] = []
        start = 0
        for heading, same in groupby(run.heading for run in runs):
            self._rows += [[] for _ in range(heading.round + 1 - len(self._rows))]
            rows = slice(start, start := start + len(list(same)))
            self._rows[-1].append((heading, rows))

    def schedule(self, nodes: Ints, count: int, block: int) -> list[list[Move]]:
        """Return the steps for `count` elements in blocks of `block`, with rank i on `nodes[i]`."""
        lengths = np.diff(np.arange(self.width + 1) * block // self.width)
        scratch = np.append(0, np.cumsum(lengths[self._columns]))
        if np.diff(scratch[self._firsts]).max() > most_scratch(count, len(nodes)):
            raise Unsupported(
                f"the file needs more scratch than the limit of {most_scratch(1, len(nodes))} "
                "times the vector"
            )

        def element(buffer: BufferName, rank: Ints, cell: Ints) -> Ints:
            if buffer == BufferName.SCRATCH:
                return scratch[cell] - scratch[self._firsts[rank]]
            return cell * block // self.width

        def move(heading: _Heading, rows: slice) -> Move:
            src, dst, position, read, written, cells = self._table[:, rows]
            return Move(
                "add" if heading.is_add else "copy",
                nodes[src],
                nodes[dst],
                element(heading.src_buffer, src, read),
                element(heading.src_buffer, src, read + cells),
                position,
                np.zeros_like(position),
                heading.lane,
                src_buffer=heading.src_buffer,
                dst_buffer=heading.dst_buffer,
                dst_lo=element(heading.dst_buffer, dst, written),
            )

        return [[move(*each) for each in moves] for moves in self._rows]

    def cite(self, number: int, move: int, transfer: int) -> str:
        """Say which step of the file a transfer comes from, for an error message.

        The arguments are indices into the result of `schedule`: the step's `number`, the `move` in
        that step, and the `transfer` in that move.
        """
        step = self._steps[self._rows[number][move][1].start + transfer]
        return f"at {step}" if step else "in the copy of a rank's own input to its output"


def _runs(
    transfers: list[Transfer], lanes: list[int], scratch: list[Cell], ranks: int
) -> tuple[list[_Run], list[Step | None]]:
    """Join the single-chunk `transfers` of each step of the file wherever their chunks adjoin.

    Return the joined transfers, sorted by round and lane, and the file's step for each of them.
    """
    numbers = {cell: number for number, cell in enumerate(scratch)}
    singles = []
    for (when, is_copy, source, target, position, message, step), lane in zip(transfers, lanes):
        heading = _Heading(when, lane, not is_copy, source.buffer, target.buffer)
        read, written = (numbers.get(cell, cell.key[-1]) for cell in (source, target))
        distance = (target.rank - source.rank) % ranks
        run = _Run(heading, distance, source.rank, target.rank, position, read, written, 1)
        singles.append((run, message.step if message else step))
    runs: list[_Run] = []
    steps: list[Step | None] = []
    for run, step in sorted(singles, key=lambda pair: pair[0]):
        if runs and step is steps[-1] and _continues(runs[-1], run):
            runs[-1] = runs[-1]._replace(cells=runs[-1].cells + 1)
        else:
            runs.append(run)
            steps.append(step)
    return runs, steps


def _continues(run: _Run, single: _Run) -> bool:
    return single == run._replace(
        read=run.read + run.cells, written=run.written + run.cells, cells=1
    )
