"""Prove a schedule whose moves name their buffers, or say which transfer goes wrong.

Such a move reads and writes a node's input, output or scratch. A key is a node and an address on
it, as one number. A cell is a span of keys that no transfer divides. A fragment is the part of a
transfer that writes one cell. cells.py defines all three.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.schedule.addresses import address, most_scratch, span_in_words
from allreduce_bench.schedule.cells import KEYS_PER_NODE, UNSET, Cells, Transfers, key
from allreduce_bench.schedule.contents import Blame, flaw_of
from allreduce_bench.schedule.flaws import Cause, Flawed
from allreduce_bench.schedule.goal import Goal, ranks_in_words
from allreduce_bench.schedule.origins import lines, origin_of
from allreduce_bench.schedule.plan import Citation
from allreduce_bench.schedule.replay import ScheduleError, TooLarge, first_true, runs
from allreduce_bench.schedule.steps import BufferName, Ints, Move, Schedule
from allreduce_bench.schedule.values import Expressions, Values
from allreduce_bench.topology.graph import Topology

MAX_TRANSFERS = 1 << 23
MIXED_MOVES = (
    "it mixes moves that name their buffers with moves on the vector; use one or the other"
)


@dataclass(frozen=True)
class _Owed:
    """These arrays say what each block of the live ranks' outputs must hold at the end.

    Empty blocks are left out. A block covers the keys [start, end), where a key is a node and an
    address on it, as one number.
    """

    start: Ints  # the block's first key
    end: Ints
    source: Ints  # the index of the live rank whose input it must hold, or EVERY
    element: Ints  # where the block starts in that input

    @staticmethod
    def of(kind: Kind, live: Ints, count: int) -> "_Owed":
        owed = kind.deliveries(len(live), count)
        output = key(live[owed.rank], address(BufferName.OUTPUT))
        columns = output + owed.lo, output + owed.hi, owed.source, owed.element
        return _Owed(*(column[owed.hi > owed.lo] for column in columns))


class _Blamed(ScheduleError):
    """This error also says where the wrong value lies, so that its history can be traced."""

    def __init__(self, message: str, blame: Blame) -> None:
        super().__init__(message)
        self.blame = blame


class AddressedProof:
    """This class proves one schedule whose moves name their buffers.

    Creating it checks the moves' bounds and routes, and counts the `transfers`. `run` then follows
    the data. Both raise ScheduleError at the first transfer that is certainly wrong.
    """

    def __init__(
        self,
        start: Callable[[], Schedule],
        goal: Goal,
        topology: Topology,
        cite: Citation | None = None,
    ) -> None:
        self._start, self._goal, self._topology, self._cite = start, goal, topology, cite
        kind, count, ranks = goal.kind, goal.count, len(goal.live)
        self._lengths = np.zeros((len(BufferName), topology.nodes), np.int64)
        self._lengths[BufferName.SCRATCH] = most_scratch(count, ranks)
        for index, node in enumerate(goal.live.tolist()):
            self._lengths[BufferName.INPUT, node] = kind.input_edges(index, ranks, count)[-1]
            self._lengths[BufferName.OUTPUT, node] = kind.output_edges(index, ranks, count)[-1]
        # For each move so far: the number of its first transfer, its step, its index in that step,
        # and its op.
        self._moves: list[tuple[int, int, int, str]] = []
        self.transfers = 0
        self._cuts = [np.empty(0, np.int64)]
        for number, step in enumerate(start()):
            self._survey(number, list(step))

    def _survey(self, number: int, moves: list[Move]) -> None:
        """Check the bounds and routes of the moves of step `number`, and count their transfers.

        Also record the places at which the transfers' spans start or end. `run` later cuts the
        buffers there.
        """
        first = self.transfers
        for index, move in enumerate(moves):
            self._moves.append((self.transfers, number, index, move.op))
            self._check_bounds(move)
            self.transfers += len(move.src)
        if self.transfers > MAX_TRANSFERS:
            raise TooLarge(
                f"a proof of moves that name their buffers is limited to {MAX_TRANSFERS:,} "
                "transfers; use fewer ranks (1,024 fit)"
            )
        if moves:
            transfers = Transfers.of(moves, first)
            self._check_routes(transfers)
            self._cuts.append(np.unique(transfers.ends))

    def _check_bounds(self, move: Move) -> None:
        """Check that each transfer of `move` stays within its nodes' buffers, and writes no input.

        `self.transfers` must be the number of the move's first transfer, since errors cite it.
        """
        if move.dst_lo is None:
            raise ScheduleError(f"{self._where(self.transfers)}, {MIXED_MOVES}")
        if move.marks:
            raise ScheduleError(
                f"{self._where(self.transfers)}, a move that names its buffers has the marks of "
                "`stable`, which only moves on the vector can have"
            )
        length = move.hi - move.lo
        nodes = self._topology.ranks + len(self._topology.helpers)
        ends = (move.src, move.src_buffer, move.lo), (move.dst, move.dst_buffer, move.dst_lo)
        for node, buffer, lo in ends:
            if (at := first_true((node < 0) | (node >= nodes))) is not None:
                raise ScheduleError(
                    f"{self._where(self.transfers + at)}, there is no node {node[at]}"
                )
            room = self._lengths[buffer, node]
            if (at := first_true((length > 0) & ((lo < 0) | (lo + length > room)))) is not None:
                name = buffer.name.lower()
                raise ScheduleError(
                    f"{self._where(self.transfers + at)}, {name}[{lo[at]}:{lo[at] + length[at]}] "
                    f"lies outside the {name} of {self._name(node[at])}, which has room for "
                    f"{room[at]} elements"
                )
        if move.dst_buffer == BufferName.INPUT and (at := first_true(length > 0)) is not None:
            raise ScheduleError(
                f"{self._where(self.transfers + at)}, it writes the input of "
                f"{self._name(move.dst[at])}; only the output and scratch may be written"
            )

    def _check_routes(self, transfers: Transfers) -> None:
        topology, src, dst = self._topology, transfers.src, transfers.dst
        outside = np.setdiff1d(np.arange(topology.ranks), topology.healthy.live_ranks)
        causes = {
            "leaves its group": np.isin(src, outside) | np.isin(dst, outside),
            "has no live route": ~topology.reachable(src, dst),
        }
        for cause, is_bad in causes.items():
            if (at := first_true(is_bad)) is not None:
                raise ScheduleError(
                    f"{self._where(transfers.number[at])}, the transfer from "
                    f"{self._name(src[at])} to {self._name(dst[at])} {cause}"
                )

    def run(self, values: Values, lanes_apart: bool) -> None:
        """Follow the data through the schedule, and compare each output with the goal.

        If `values` are Expressions, a wrong value raises Flawed, which holds the transfers that led
        to the value. With Fingerprints, the error has only a message.
        """
        try:
            self._follow(values, lanes_apart)
        except _Blamed as error:
            if not isinstance(values, Expressions):
                raise
            steps = [list(step) for step in self._start()]
            flaw = flaw_of(steps, self._goal, self._topology, values.counts_once, error.blame)
            raise Flawed(str(error), flaw) from None

    def _follow(self, values: Values, lanes_apart: bool) -> None:
        goal = self._goal
        owed = _Owed.of(goal.kind, goal.live, goal.count)
        inputs = zip(goal.live.tolist(), self._lengths[BufferName.INPUT, goal.live].tolist())
        cuts = np.concatenate((*self._cuts, owed.start, owed.end))
        cells = Cells(values, self._topology.ranks, inputs, cuts)
        for transfers in self._steps():
            fragments = cells.fragments(transfers)
            self._check_reads(cells, fragments)
            self._check_writes(cells, fragments)
            if lanes_apart:
                self._check_lanes(cells, transfers)
            cells.advance(fragments)
            if isinstance(values, Expressions):
                self._check_doubling(cells, fragments, values)
        self._check_outputs(cells, owed, values)

    def _steps(self) -> Iterator[Transfers]:
        """Yield the transfers of each step that moves anything."""
        first = 0
        for step in self._start():
            if moves := list(step):
                if len((transfers := Transfers.of(moves, first)).number):
                    yield transfers
                first += sum(len(move.src) for move in moves)

    def _check_reads(self, cells: Cells, fragments: Transfers) -> None:
        """Check that one step reads no memory that is still unwritten.

        Also check that no move within one node reads memory that the same step writes. `fragments`
        are the step's transfers, split by `Cells.fragments`.
        """
        if (at := first_true(cells.writer[cells.at(fragments.read)] == UNSET)) is not None:
            what = self._place(fragments.read[at], fragments.length[at])
            words = f"it reads {what}, which nothing has written yet"
            raise self._error(Cause.UNSET, fragments, at, words)
        is_local = (fragments.src == fragments.dst) & (fragments.read != fragments.written)
        if is_local.any():
            row, read = _cells_under(cells, fragments.read, fragments.length)
            is_racing = is_local[row] & np.isin(read, cells.at(fragments.written))
            if (found := first_true(is_racing)) is not None:
                at = int(row[found])
                what = self._place(fragments.read[at], fragments.length[at])
                raise self._error(
                    Cause.REREAD,
                    fragments,
                    at,
                    f"a move within one node reads {what}, which the same step writes; "
                    "use two steps",
                )

    def _check_writes(self, cells: Cells, fragments: Transfers) -> None:
        """Check that the values which one step brings to the same place can be combined.

        It is an error to copy twice to one place, to add to memory that is still unwritten, or to
        add values that come from different elements of the inputs.
        """
        written = cells.at(fragments.written)
        copies = np.flatnonzero(fragments.is_copy)
        copies = copies[np.argsort(written[copies], kind="stable")]
        if (found := first_true(np.diff(written[copies]) == 0)) is not None:
            at, other = int(copies[found + 1]), copies[found]
            what = self._place(fragments.written[at], fragments.length[at])
            words = f"it copies to {what}, and so does the transfer "
            raise self._error(
                Cause.CONFLICT, fragments, at, words + self._where(fragments.number[other])
            )

        keeps_own = ~np.isin(written, written[cells.replaces(fragments)])
        if (at_unset := first_true(keeps_own & (cells.writer[written] == UNSET))) is not None:
            what = self._place(fragments.written[at_unset], fragments.length[at_unset])
            words = f"it adds to {what}, which nothing has written yet; that takes a copy"
            raise self._error(Cause.UNSET, fragments, at_unset, words)

        arriving = cells.elements(fragments.read)
        _, first, same_cell = np.unique(written, return_index=True, return_inverse=True)
        present = np.where(keeps_own, cells.elements(fragments.written), arriving[first[same_cell]])
        if (mixed := first_true(arriving != present)) is not None:
            length = fragments.length[mixed]
            raise self._error(
                Cause.MIXED,
                fragments,
                mixed,
                f"it adds data from {_input(arriving[mixed], length)} to data from "
                f"{_input(present[mixed], length)}, in "
                f"{self._place(fragments.written[mixed], length)}",
            )

    def _check_lanes(self, cells: Cells, transfers: Transfers) -> None:
        """Check that no two lanes use the same part of an output or of scratch.

        Several lanes may read the same input. The lane of `transfers` is recorded in `cells`, so
        that the check also covers later steps.
        """
        for keys in (transfers.read, transfers.written):
            row, used = _cells_under(cells, keys, transfers.length)
            kept = cells.starts[used] % KEYS_PER_NODE >= address(BufferName.OUTPUT)
            row, used = row[kept], used[kept]
            lane, is_new = transfers.lane[row], cells.lane[used] < 0
            cells.lane[used[is_new]] = lane[is_new]
            if (found := first_true(cells.lane[used] != lane)) is not None:
                start, end = cells.starts[used[found] : used[found] + 2]
                raise self._error(
                    Cause.OVERLAP,
                    transfers,
                    int(row[found]),
                    f"lane {lane[found]} uses {self._place(start, end - start)}, as lane "
                    f"{cells.lane[used[found]]} does, but lanes do not wait for each other",
                )

    def _check_doubling(self, cells: Cells, fragments: Transfers, values: Expressions) -> None:
        """Check, after a step, that none of its additions has counted an input twice."""
        adds = fragments.only(~fragments.is_copy)
        sums = cells.value[cells.at(adds.written)].tolist()
        for at, tree in enumerate(sums):
            if twice := values.contents(tree)[1]:
                what = self._place(adds.written[at], adds.length[at])
                words = f"{what} comes to hold the contribution of {ranks_in_words(twice)} twice"
                raise self._error(Cause.DOUBLED, adds, at, words)

    def _check_outputs(self, cells: Cells, owed: _Owed, values: Values) -> None:
        """Check that, after the last step, every output holds the data that `owed` requires."""
        if not len(owed.start):
            return
        goal = self._goal
        block, cell = _cells_under(cells, owed.start, owed.end - owed.start)
        starts, value, source = cells.starts[cell], cells.value[cell], owed.source[block]
        element = owed.element[block] + starts - owed.start[block]
        if goal.kind.reduces:
            is_right = values.are_complete(value)
        else:
            is_right = value == values.inputs[goal.live[source]]
        is_right &= (cells.elements(starts) == element) & (cells.writer[cell] != UNSET)
        if (at := first_true(~is_right)) is not None:
            raise self._wrong_output(cells, int(cell[at]), source[at], element[at], values)
        if goal.kind.reduces and goal.kind.is_replicated and goal.one_order:
            self._check_order(cells, cell)

    def _wrong_output(
        self, cells: Cells, cell: int, source: int, element: int, values: Values
    ) -> ScheduleError:
        """Return the error for the part of an output with the number `cell`, whose data is wrong.

        That part should hold the input of the live rank with the index `source`, from `element` on.
        """
        start, end = cells.starts[cell : cell + 2].tolist()
        whose = "all ranks" if source == EVERY else f"rank {self._goal.live[source]}"
        wanted = (
            f"{self._place(start, end - start)} must end with {_input(element, end - start)} "
            f"of {whose}"
        )
        if cells.writer[cell] == UNSET:
            return _Blamed(f"{wanted}, but nothing writes it", Blame(Cause.RESULT, start))
        found = _input(start + cells.shift[cell], end - start)
        if isinstance(values, Expressions):
            found += f" of {ranks_in_words(values.contents(cells.value[cell])[0])}"
        else:
            found = f"other data, from {found}"
        return _Blamed(
            f"{wanted}, but it gets {found}; it is last written {self._where(cells.writer[cell])}",
            self._blame(Cause.RESULT, start, cells.writer[cell]),
        )

    def _check_order(self, cells: Cells, outputs: Ints) -> None:
        """Check that all ranks have added up each element of their outputs in the same order.

        `outputs` holds the numbers of all cells that are part of an output.
        """
        offsets = np.unique(cells.starts[outputs] % KEYS_PER_NODE)
        live = self._goal.live
        ours = cells.value[cells.at(key(int(live[0]), offsets))]
        for rank in live[1:].tolist():
            theirs = cells.at(key(rank, offsets))
            if (at := first_true(cells.value[theirs] != ours)) is not None:
                cell = theirs[at]
                raise _Blamed(
                    f"ranks {live[0]} and {rank} add element "
                    f"{offsets[at] - address(BufferName.OUTPUT)} in different orders, last "
                    f"{self._where(cells.writer[cell])}, so their floating-point results "
                    "would differ; if that is meant, give same_bits=False to planned() or "
                    "@algorithm",
                    self._blame(Cause.ORDER, key(rank, offsets[at]), cells.writer[cell]),
                )

    def _error(self, cause: Cause, transfers: Transfers, at: int, words: str) -> ScheduleError:
        """Return the error that blames entry `at` of `transfers`. `words` says what is wrong."""
        number = transfers.number[at]
        blame = self._blame(cause, transfers.written[at], number)
        return _Blamed(f"{self._where(number)}, {words}", blame)

    def _blame(self, cause: Cause, place: Ints | int, number: int) -> Blame:
        return Blame(cause, int(place), self._move_of(number)[1], int(number))

    def _move_of(self, number: int) -> tuple[int, int, int, str]:
        """Return the entry in `_moves` of the move that holds transfer `number`."""
        return self._moves[bisect_right(self._moves, number, key=lambda move: move[0]) - 1]

    def _where(self, number: int) -> str:
        """Say where to find transfer `number`, as in 'in step 3 (mine.py, line 7)'."""
        first, step, index, op = self._move_of(number)
        if self._cite:
            return self._cite(step, index, int(number - first))
        origin = origin_of(op)
        return f"in step {step} ({lines([origin])})" if origin else f"in step {step}"

    def _name(self, node: int) -> str:
        return self._topology.node_name(int(node))

    def _place(self, start: int, length: int) -> str:
        """Describe `length` elements from the key `start` on, as in 'scratch[4:8] of rank 2'."""
        node, at = divmod(int(start), KEYS_PER_NODE)
        return f"{span_in_words(at, at + int(length))} of {self._name(node)}"


def _cells_under(cells: Cells, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Return which cells each span covers. Span i has lengths[i] keys, from starts[i] on.

    The result is two arrays, with an entry for each cell of each span: the index of the span, and
    the number of the cell.
    """
    first = cells.at(starts)
    counts = cells.at(starts + lengths - 1) - first + 1
    return np.repeat(np.arange(len(starts)), counts), runs(first, counts)


def _input(element: int, length: int) -> str:
    return f"input[{element}:{element + length}]"
