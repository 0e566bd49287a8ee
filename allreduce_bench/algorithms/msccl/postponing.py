"""Move each transfer of a file's schedule to the last round in which it delays nothing.

A file does not say in which order a rank starts the messages of different thread blocks, and our
ranks start them round by round. rounds.py gives each message the earliest round, so a message that
is not needed for a long time may occupy a link ahead of a message that all ranks wait for. If each
message takes its latest round instead, the urgent messages go first. Neither order is always the
faster one, so the cost model chooses.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from allreduce_bench.algorithms.msccl.document import ThreadBlock
from allreduce_bench.algorithms.msccl.rounds import Cell, Message, Transfer


def postponed(transfers: list[Transfer]) -> list[Transfer]:
    """Return the same transfers, each as late as possible, in no more rounds than before."""
    earlier: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for first, second, gap in (*_order_in_cells(transfers), *_order_of_messages(transfers)):
        earlier[second].append((first, gap))
    rounds = [max((each.round for each in transfers), default=0)] * len(transfers)
    # By taking the last transfers first, we seldom have to visit one twice.
    queue = [(-each.round, -index) for index, each in enumerate(transfers)]
    heapq.heapify(queue)
    queued = set(range(len(transfers)))
    while queue:
        queued.remove(second := -heapq.heappop(queue)[1])
        for first, gap in earlier[second]:
            if rounds[first] > rounds[second] - gap:
                rounds[first] = rounds[second] - gap
                if first not in queued:
                    queued.add(first)
                    heapq.heappush(queue, (-transfers[first].round, -first))
    return [each._replace(round=when) for each, when in zip(transfers, rounds)]


def _order_in_cells(transfers: list[Transfer]) -> Iterator[tuple[int, int, int]]:
    """Yield the constraints on the order of transfers that use the same chunk of memory.

    Each constraint is (first, second, gap): the transfer with the index `second` must come at least
    `gap` rounds after the one with the index `first`.
    """
    uses: dict[Cell, list[tuple[int, bool, int]]] = defaultdict(list)
    for index, each in enumerate(transfers):
        uses[each.source].append((each.round, False, index))
        uses[each.target].append((each.round, True, index))
    for of_cell in uses.values():
        writer = None
        readers: list[int] = []  # since that write
        for when, writes, index in sorted(of_cell):  # within a round, the reads come first
            if writer is not None:
                yield writer, index, int(transfers[writer].round < when)
            if writes:
                # A message may read what its own round overwrites, but a local transfer may not.
                yield from ((each, index, int(not transfers[each].message)) for each in readers)
                writer, readers = index, []
            else:
                readers.append(index)


def _order_of_messages(transfers: list[Transfer]) -> Iterator[tuple[int, int, int]]:
    """Yield the constraints that keep each message in one round, and each connection in order.

    Each constraint is (first, second, gap), as in `_order_in_cells`.
    """
    first_chunks: dict[Message, int] = {}
    for index, each in enumerate(transfers):
        if each.message and (first := first_chunks.setdefault(each.message, index)) != index:
            yield from ((first, index, 0), (index, first, 0))
    sent: dict[ThreadBlock, list[tuple[int, int]]] = defaultdict(list)
    for message, index in first_chunks.items():
        sent[message.step.block].append((message.round, index))
    for of_block in sent.values():
        for (before, first), (after, second) in pairwise(sorted(of_block)):
            yield first, second, int(before < after)
