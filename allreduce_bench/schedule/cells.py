"""Follow symbolic values through a schedule whose moves name their buffers.

replay.py does this for a schedule on one vector, which is cut at the same places on all nodes. Here
each node's buffers are cut separately, into cells: spans that no transfer has divided so far. A key
is a node and an address on that node (see addresses.py), as one number.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.addresses import SPACE, address, ends_of
from allreduce_bench.schedule.replay import MAX_CELLS_PER_STEP, Arrivals, TooLarge, meet, runs
from allreduce_bench.schedule.steps import BufferName, Ints, Move
from allreduce_bench.schedule.values import Addable

KEYS_PER_NODE = len(BufferName) * SPACE
MAX_CELLS = 1 << 25
# Values of `Cells.writer` for a cell that no transfer has written: GIVEN if the cell holds input,
# and UNSET if it holds nothing.
GIVEN, UNSET = -1, -2


def key(node: Ints | int, at: Ints | int) -> Ints:
    """Return one number, the key, that stands for the address `at` on `node`."""
    return np.add(np.multiply(node, KEYS_PER_NODE), at)


class Transfers(NamedTuple):
    """These are transfers, or fragments of transfers, with one array for each field."""

    number: Ints  # the index among all transfers of the schedule, including the empty ones
    read: Ints  # the key at which the data is read
    written: Ints  # the key at which it is written
    length: Ints
    is_copy: NDArray[np.bool_]
    lane: Ints
    src_position: Ints
    dst_position: Ints

    @staticmethod
    def of(moves: list[Move], first: int = 0) -> "Transfers":
        """Return the transfers of `moves` that are not empty, numbered from `first` on."""
        lengths = [len(move.src) for move in moves]
        read, written = zip(*map(ends_of, moves))
        every = Transfers(
            np.arange(first, first + sum(lengths)),
            key(np.concatenate([move.src for move in moves]), np.concatenate(read)),
            key(np.concatenate([move.dst for move in moves]), np.concatenate(written)),
            np.concatenate([move.hi - move.lo for move in moves]),
            np.repeat([move.op == "copy" for move in moves], lengths),
            np.repeat([move.lane for move in moves], lengths),
            np.concatenate([move.src_position for move in moves]),
            np.concatenate([move.dst_position for move in moves]),
        )
        return every.only(every.length > 0)

    def only(self, chosen: NDArray | int) -> "Transfers":
        return Transfers._make(column[chosen] for column in self)

    @property
    def src(self) -> Ints:
        return self.read // KEYS_PER_NODE

    @property
    def dst(self) -> Ints:
        return self.written // KEYS_PER_NODE

    @property
    def ends(self) -> Ints:
        """The keys at which the transfers' spans start or end."""
        starts = np.concatenate((self.read, self.written))
        return np.concatenate((starts, starts + np.tile(self.length, 2)))


class Cells:
    """This holds the symbolic contents of all nodes' buffers, with one array entry for each cell.

    A cell is a span of one node's memory that no transfer has divided. Cell i covers the keys (see
    `key`) from `starts[i]` up to `starts[i + 1]`. `value` says whose inputs the cell holds, and
    `shift` which elements of these inputs: key k holds element k + shift. `writer` is the number of
    the transfer that last wrote the cell, or GIVEN, or UNSET.
    """

    def __init__(
        self, values: Addable, ranks: int, inputs: Iterable[tuple[int, int]], cuts: Ints
    ) -> None:
        """Start with only the `inputs`, which are pairs of a rank and the length of its input.

        The nodes numbered `ranks` and above are helpers. `cuts` must hold the `ends` of all
        transfers that will be run.
        """
        self._values, self._ranks = values, ranks
        owners, lengths = np.array(list(inputs), np.int64).reshape(-1, 2).T
        firsts = key(owners, address(BufferName.INPUT))
        self.starts = np.unique(np.concatenate(([0], firsts, firsts + lengths, cuts)))
        node = self.starts // KEYS_PER_NODE
        self.value = values.inputs[node]
        self.shift = -key(node, address(BufferName.INPUT))
        input_length = np.zeros(len(values.inputs), np.int64)
        input_length[owners] = lengths
        element = self.starts + self.shift
        self.writer = np.where((element >= 0) & (element < input_length[node]), GIVEN, UNSET)
        # The lane that uses each cell; set by addressed.py.
        self.lane = np.full(len(self.starts), -1)

    def at(self, keys: Ints) -> Ints:
        """Return the numbers of the cells that hold `keys`."""
        return np.searchsorted(self.starts, keys, "right") - 1

    def cut(self, keys: Ints) -> None:
        """Divide the cells, so that a cell starts at each of `keys`."""
        new = np.unique(keys[self.starts[self.at(keys)] != keys])
        if not len(new):
            return
        if len(self.starts) + len(new) > MAX_CELLS:
            raise TooLarge(f"a proof is limited to {MAX_CELLS:,} pieces of buffer; use fewer ranks")
        old = self.at(new)
        self.starts = np.insert(self.starts, old + 1, new)
        self.value, self.shift, self.writer, self.lane = (
            np.insert(column, old + 1, column[old])
            for column in (self.value, self.shift, self.writer, self.lane)
        )

    def fragments(self, transfers: Transfers) -> Transfers:
        """Split `transfers` into fragments, each of which writes exactly one cell.

        The data that a fragment reads lay within one cell before this call, so it has one symbolic
        value. The written cells are divided as far as needed. The fragments are sorted by the keys
        that they read.
        """
        by_source = self._split(transfers, transfers.read)
        self.cut(by_source.written)
        found = self._split(by_source, by_source.written)
        return found.only(np.argsort(found.read, kind="stable"))

    def _split(self, transfers: Transfers, keys: Ints) -> Transfers:
        """Split `transfers` wherever they cross from one cell into the next.

        `keys` chooses the end that is examined: it is `transfers.read` or `transfers.written`.
        """
        first = self.at(keys)
        counts = self.at(keys + transfers.length - 1) - first + 1
        if counts.sum() > MAX_CELLS_PER_STEP:
            raise TooLarge("a step moves too much to prove; use fewer ranks or elements")
        row, cell = np.repeat(np.arange(len(keys)), counts), runs(first, counts)
        whole = transfers.only(row)
        skipped = np.maximum(self.starts[cell] - keys[row], 0)
        end = np.minimum(self.starts[cell + 1] - keys[row], whole.length)
        return whole._replace(
            read=whole.read + skipped, written=whole.written + skipped, length=end - skipped
        )

    def elements(self, keys: Ints) -> Ints:
        """Return which element of the ranks' inputs each of `keys` holds."""
        return keys + self.shift[self.at(keys)]

    def replaces(self, fragments: Transfers) -> NDArray[np.bool_]:
        """Return whether each fragment discards the value of the cell that it writes."""
        return fragments.is_copy | (fragments.dst >= self._ranks)

    def advance(self, fragments: Transfers) -> None:
        """Update the cells with one step's transfers, which the method `fragments` has split."""
        written = self.at(fragments.written)
        shift = self.elements(fragments.read) - fragments.written
        arrivals = Arrivals(
            written,
            self.value[self.at(fragments.read)],
            fragments.src,
            fragments.src_position,
            fragments.dst_position,
            self.replaces(fragments),
        )
        meet(self.value, arrivals, self._values)
        self.shift[written], self.writer[written] = shift, fragments.number
