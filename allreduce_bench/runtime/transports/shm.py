"""The shared-memory transport: any schedule, on private buffers, through slots in the C core.

A sender copies a span into a slot of its own segment and raises the slot's flag; the receiver
reduces straight out of that slot. On one host the schedule runs tile by tile, so that slots and
spans stay in cache and the segments stay small.

A large all-gather would lose by that second copy. Where the system allows it, the sender then lends
its memory: the slot holds an address, and the receiver reads from there.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.tiles import is_lent
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.native import binding, instructions
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.native.instructions import signal
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.tape.slots import Offer, Slot, lay_out_slots, offer_name
from allreduce_bench.runtime.transports.base import Transport


@contextlib.contextmanager
def _segment(size: int) -> Iterator[str]:
    """The path of zeroed memory that other processes can map until the block ends."""
    if sys.platform == "linux":  # outside /dev/shm and its cap, and gone with its last user
        # Through libc, since conda's Python lacks os.memfd_create. The 1 is MFD_CLOEXEC.
        if (handle := ctypes.CDLL(None, use_errno=True).memfd_create(b"arb", 1)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(handle, "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # an error now, not SIGBUS later
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(prefix="arb-") as file:
            file.truncate(size)
            yield file.name


def _mapped(handle: int) -> Buffer:
    """Through libc, since Python's mmap keeps a file open for as long as the memory lives."""
    libc, size = ctypes.CDLL(None, use_errno=True), os.fstat(handle).st_size
    libc.mmap.restype, length = ctypes.c_ssize_t, ctypes.c_size_t(size)
    how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, handle, ctypes.c_int64(0)
    if (address := libc.mmap(None, length, *how)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = Buffer.at(address, size)
    weakref.finalize(memory.data, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory


def share(
    transport: Transport, size: int, peers: Collection[int], note: object
) -> dict[int, tuple[Buffer, Any]]:
    """Give this node `size` shared bytes; return its own and its peers' memory, with their notes.

    Every node of the transport must call this. If one cannot map what it needs, all raise.
    """
    members, found, problem = transport.members, {}, ""
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(_segment(max(size, 1)))
        except OSError as error:
            path, problem = "", f"node {members.node} cannot reserve {size} bytes: {error.strerror}"
        offers = dict(zip(members.nodes, transport.gather((path, note))))
        for node in {members.node, *peers}:
            try:
                with open(offers[node][0], "r+b") as file:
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


def _may_read(transport: Transport, peers: Collection[int]) -> bool:
    """Whether every node can read its peers' memory. Every node must call this."""
    mine, seen = ctypes.c_int64(os.getpid()), ctypes.c_int64()
    offers = dict(
        zip(transport.members.nodes, transport.gather((mine.value, ctypes.addressof(mine))))
    )

    def reads(pid: int, address: int) -> bool:
        refused = binding.core().arb_read(pid, ctypes.addressof(seen), address, 8)
        return not refused and seen.value == pid

    return all(transport.gather(all(reads(*offers[peer]) for peer in peers)))


def bind_shared(
    transport: Transport,
    tiles: Sequence[Tile],
    operands: Operands,
    scratch: Buffer,
    reduction: Reduction,
) -> Native:
    """A collective whose shared envelopes use slots, and whose others use the transport."""
    me = transport.members.node
    peers = {envelope.peer for tile in tiles for envelope in tile.tape.envelopes if envelope.shared}
    lends = not reduction.collective.reduces and _may_read(transport, peers)
    lends &= is_lent(reduction.collective, operands.input.size)
    half, offers = lay_out_slots([tile.tape for tile in tiles], reduction.itemsize, lends)
    segments = share(transport, 2 * half, peers, [half, offers, os.getpid()])

    def slot(tile: int, sender: int, receiver: int, tag: int) -> Slot:
        memory, (half, offers, pid) = segments[sender]
        other_memory, (_, other_offers, _) = segments[receiver]
        offer = Offer(*offers[offer_name(tile, receiver, tag)])
        reply = Offer(*other_offers.get(offer_name(tile, sender, tag), (0, 0, 0, 0)))
        # Two nodes that exchange equal envelopes trade slots on every pass. Each then writes where
        # it has just read, into cache lines that it already holds: a quarter quicker.
        trades = offer.size == reply.size and offer.readers == reply.readers == 1
        base, odd = (other_memory.address, reply) if trades else (memory.address + half, offer)
        return Slot(
            (memory.address + offer.flag, base + odd.flag),
            (memory.address + offer.data, base + odd.data),
            pid * offer.lent,
        )

    collective = Native(transport, operands, reduction)
    collective.kept.append(segments)
    for number, tile in enumerate(tiles):
        slots = {
            index: slot(number, *((me, p.peer) if p.outgoing else (p.peer, me)), p.tag)
            for index, p in enumerate(tile.tape.envelopes)
            if p.shared
        }
        collective.append_tile(replace(tile, slots=slots), scratch)
    if lends:  # the caller gets its memory back only when all have read
        flags = {node: (memory.address,) * 2 for node, (memory, _) in segments.items()}
        waits = (
            signal(instructions.Kind.AWAIT, flags[n], transport.members.index[n]) for n in peers
        )
        collective.append([signal(instructions.Kind.PUT, flags[me]), *waits])
    return collective
