"""The shared-memory transport, which runs any schedule on buffers that are private to each rank.

Each node has a segment of shared memory, divided into slots. A slot holds one message and a flag. A
sender copies data into a slot and sets the flag, and the receiver reduces straight out of that
slot. On one host, the schedule runs on one cache-sized part of the vector (a tile) at a time. So
the data stays in cache, and the segments stay small.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import secrets
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.native.headers import constant
from allreduce_bench.runtime.native.instructions import Instruction, Kind
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.tape.slots import (
    Offer,
    Slot,
    counter_offset,
    lay_out_slots,
    offer_name,
    pairs_of_halves,
)
from allreduce_bench.runtime.transports.base import Transport

_LEFT = constant("ARB_LEFT")  # a node that has closed its group posts this as its core number


@dataclass(frozen=True)
class _Segment:
    """A segment tells other processes how to find a node's shared memory."""

    path: str
    name: str  # random, so that another process's file is not mistaken for this one

    def open(self) -> BinaryIO:
        """Open the segment's file, after checking that the path leads to the right file.

        On Linux the path contains a process id. In another PID namespace, that id belongs to a
        different process.
        """
        if self.name not in os.path.realpath(self.path):
            raise OSError(errno.ENOENT, "this process sees another one under its id")
        return open(self.path, "r+b")


@dataclass(frozen=True)
class _Note:
    """This is what a node tells its peers about the segment that holds its slots for one plan."""

    half: int  # the bytes in each half of the segment; tape/slots.py explains halves
    pairs: int  # how many pairs of halves the segment has
    offers: dict[str, Offer]
    unheard: Sequence[Sequence[int]]  # for each tape, the readers that must acknowledge its slots

    @property
    def slots_end(self) -> int:
        return 2 * self.half * self.pairs


@dataclass(frozen=True)
class Neighbours:
    """This class holds the state that the nodes on one host share, until their transport closes."""

    board: Buffer  # shared memory in which the nodes tell each other how they are waiting
    seat: binding.Seat  # this node's place on the board

    def leave(self) -> None:
        self.seat.core = _LEFT


@contextlib.contextmanager
def _segment(size: int) -> Iterator[_Segment]:
    """Yield a segment of zeroed memory that other processes can map until the `with` ends."""
    name = f"arb-{secrets.token_hex(8)}"
    if sys.platform == "linux":  # outside /dev/shm and its cap, and gone with its last user
        # Through libc, since conda's Python lacks os.memfd_create. The 1 is MFD_CLOEXEC.
        if (handle := _libc().memfd_create(name.encode(), 1)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(handle, "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # an error now, not SIGBUS later
            yield _Segment(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
    else:
        with tempfile.NamedTemporaryFile(prefix=name) as file:
            file.truncate(size)
            yield _Segment(file.name, name)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _mapped(handle: int) -> Buffer:
    """Map the whole file `handle` as shared memory.

    This calls libc, because Python's mmap keeps a file open for as long as the memory lives.
    """
    libc, size = _libc(), os.fstat(handle).st_size
    length = ctypes.c_size_t(size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, length, protection, mmap.MAP_SHARED, handle, ctypes.c_int64(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = Buffer.at(address, size)
    weakref.finalize(memory.data, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory


def share(
    transport: Transport, size: int, peers: Collection[int], note: object
) -> dict[int, tuple[Buffer, Any]]:
    """Create `size` bytes of shared memory for this node, and map the shared memory of its `peers`.

    Return a pair for this node and for each peer: the node's memory, and the `note` that it passed,
    which can be any small value. Every node of the transport must call this. If one node cannot
    create or map its memory, all nodes raise Unsupported.
    """
    members = transport.members
    found = {}
    problem = ""
    with contextlib.ExitStack() as stack:
        try:
            segment = stack.enter_context(_segment(max(size, 1)))
        except OSError as error:
            segment = _Segment("", "none")
            problem = f"node {members.node} cannot reserve {size} bytes: {error.strerror}"
        offers = dict(zip(members.nodes, transport.gather((segment, note))))
        for node in {members.node, *peers}:
            try:
                with offers[node][0].open() as file:
                    found[node] = (_mapped(file.fileno()), offers[node][1])
            except OSError as error:
                problem = (
                    problem or f"node {members.node} cannot map node {node}'s: {error.strerror}"
                )
        problems = [text for text in transport.gather(problem) if text]
    if problems:
        raise Unsupported(
            f"no shared memory: {problems[0]}; ranks on one host must share a user and a PID "
            "namespace, or use --transport p2p"
        )
    return found


def meet_neighbours(transport: Transport, local: Collection[int]) -> Neighbours:
    """Return this host's `Neighbours`, creating them on first use. Every node must call this."""
    if transport.neighbours is None:
        me = transport.members.node
        seats = sorted({me, *local})
        size = ctypes.sizeof(binding.Board) + ctypes.sizeof(binding.Seat) * len(seats)
        board, _ = share(transport, size, seats[:1], None)[seats[0]]
        all_seats = (binding.Seat * len(seats)).from_buffer(board.data, binding.Board.seats.offset)
        seat = all_seats[seats.index(me)]
        seat.peer = transport.members.index[me]
        transport.neighbours = Neighbours(board, seat)
        control = transport.control
        control.seat, control.seats, control.board = seats.index(me), len(seats), board.address
    return transport.neighbours


def bind_shared(
    collective: Native, local: Collection[int], tiles: Sequence[Tile], scratch: Buffer
) -> None:
    """Append the tapes of `tiles` to `collective`, and set up shared memory for their messages.

    Each message between two `local` nodes gets a slot: a place in shared memory for its data and
    its flag. Every node must call this.
    """
    transport, reduction = collective.transport, collective.reduction
    me, neighbours = transport.members.node, meet_neighbours(transport, local)
    peers = {envelope.peer for tile in tiles for envelope in tile.tape.envelopes if envelope.shared}
    tapes, unheard = [tile.tape for tile in tiles], [sorted(tile.unheard) for tile in tiles]
    half, offers = lay_out_slots(tapes, reduction.itemsize)
    own = _Note(half, pairs_of_halves(tapes, unheard, half), offers, unheard)
    segments = share(transport, counter_offset(own.slots_end, len(tiles)), peers, own)

    def slot(tile: int, version: int, sender: int, receiver: int, tag: int) -> Slot:
        (memory, note), (other_memory, other_note) = segments[sender], segments[receiver]
        offer = Offer(*note.offers[offer_name(tile, receiver, tag)])
        reply = Offer(*other_note.offers.get(offer_name(tile, sender, tag), (0, 0, 0, 0)))
        # Two nodes that exchange messages of equal size swap slots on every pass. Each then writes
        # where it has just read, into cache lines that it already holds. That is a quarter quicker.
        trades = offer.size == reply.size and offer.readers == reply.readers == 1
        first = memory.address + 2 * note.half * (version % note.pairs)
        second, odd = (other_memory.address, reply) if trades else (first + note.half, offer)
        return Slot(
            (first + offer.flag, second + odd.flag), (first + offer.data, second + odd.data)
        )

    collective.kept += [segments, neighbours]
    for number, tile in enumerate(tiles):
        ends = {
            index: (me, each.peer, each.tag) if each.outgoing else (each.peer, me, each.tag)
            for index, each in enumerate(tile.tape.envelopes)
            if each.shared
        }
        versions = max((segments[sender][1].pairs for sender, _, _ in ends.values()), default=1)
        slots = [
            {index: slot(number, version, *each) for index, each in ends.items()}
            for version in range(versions)
        ]
        collective.append_tile(
            tile, scratch, slots, _acknowledgements(collective, segments, number)
        )


def _acknowledgements(
    collective: Native, segments: dict[int, tuple[Buffer, _Note]], tile: int
) -> list[Instruction]:
    """Return the instructions that keep a slot from being overwritten before it has been read.

    They end each pass over tape number `tile`. First the node publishes how many passes it has
    finished, if any of its senders needs to know. Then it waits for each of its own readers that
    must acknowledge, until that reader has finished with the slots that the next pass will write.
    """
    members = collective.transport.members
    me, own = members.node, segments[members.node][1]

    def counter(node: int) -> int:
        memory, note = segments[node]
        return memory.address + counter_offset(note.slots_end, tile)

    made = []
    if any(me in note.unheard[tile] for _, note in segments.values()):
        made.append(Instruction(Kind.ACKNOWLEDGE, cell=(counter(me), None)))
    for reader in own.unheard[tile]:
        collective.kept.append(seen := ctypes.c_uint64())
        cells, lead = (counter(reader), ctypes.addressof(seen)), 2 * own.pairs - 1
        made.append(Instruction(Kind.AWAIT_READER, members.index[reader], count=lead, cell=cells))
    return made
