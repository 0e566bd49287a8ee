"""Write one of our schedules in MSCCL's XML, and prove the file by reading it back."""

from collections import Counter
from functools import partial
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from allreduce_bench.algorithms.msccl import files
from allreduce_bench.algorithms.msccl.blocks import MOST_COUNT, Channels, RankWriter, turns
from allreduce_bench.algorithms.msccl.chunking import MAX_CHUNKS, in_chunks
from allreduce_bench.algorithms.msccl.document import (
    KINDS,
    MAX_BYTES,
    MAX_RANKS,
    MAX_STEPS,
    NOBODY,
    Chunk,
    Document,
    parse,
)
from allreduce_bench.algorithms.msccl.document import MAX_CHUNKS as MAX_CHUNKS_READ
from allreduce_bench.algorithms.msccl.moves import Moves
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.schedule.addresses import names_buffers
from allreduce_bench.schedule.lowering import Program, lower, split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.schedule.steps import Mark, Move
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.graph import Topology

# The limits of the MSCCL runtime. A rank's thread blocks must all be on the GPU at once, and an
# A100 has 108 multiprocessors.
_MOST_CHANNELS, _MOST_BLOCKS, _MOST_PEERS, _MOST_STEPS = 32, 108, 32, 256
_SPELLINGS = {kind.name: spelling for spelling, kind in KINDS.items()}


class Exported(NamedTuple):
    """This is a file in MSCCL's XML, with what a user should know about it."""

    content: bytes
    chunks: int
    in_place: bool
    excess: str  # which limits of the MSCCL runtime the file exceeds, or "" if none
    read_back: Moves

    def difference(self, plan: Plan, topology: Topology, count: int, itemsize: int) -> int:
        """Return the largest difference in bytes, on any link, between the file and `plan`."""
        block = count // plan.collective.blocks(topology.ranks)
        steps = self.read_back.schedule(topology.live_ranks, count, block)
        file = Plan("file", (partial(iter, steps),), collective=plan.collective)
        ours, theirs = (traffic(each, topology, itemsize).link_bytes for each in (plan, file))
        return int(np.abs(ours - theirs).max(initial=0))


def export_plan(plan: Plan, topology: Topology, count: int) -> Exported:
    """Return `plan`, which is for `count` elements and has been proved, as a file in MSCCL's XML.

    Raise Unsupported if the format cannot express the plan, or if the file cannot be proved when it
    is read back.
    """
    kind, ranks = plan.collective, topology.ranks
    _require_holdable(plan, topology, count)
    blocks = kind.blocks(ranks)
    steps, width = in_chunks(_steps(plan, ranks), plan.layout(0), count // blocks, blocks)
    chunks = sum(int((move.hi - move.lo).sum()) for step in steps for move in step)
    if chunks > MAX_CHUNKS_READ:
        raise Unsupported(
            f"it would move {chunks:,} chunks, and arb proves a file with up to "
            f"{MAX_CHUNKS_READ:,}; use fewer ranks or chunks"
        )
    programs = [
        lower(own, rank, longest=MOST_COUNT) for rank, own in enumerate(split(steps, ranks))
    ]
    in_place = kind.has_in_place and not names_buffers(steps)
    heading = plan.choices, kind, ranks, width * blocks, in_place, not in_place
    # Messages that we send at the same time should have different channels. But each channel needs
    # its own thread blocks, so use fewer channels until the thread blocks fit.
    stages = [stage for program in programs for stage in program]
    wanted = sorted({(stage.lane, turn) for stage in stages for turn in (0, *turns(stage.sends))})
    channels = min(len(wanted), _MOST_CHANNELS)
    while True:
        document = Document(*heading, root=getattr(kind, "root", None))
        _fill(document, programs, {each: index % channels for index, each in enumerate(wanted)})
        most = max(Counter(rank for rank, _ in document.blocks).values(), default=0)
        if most <= _MOST_BLOCKS or channels == 1:
            break
        channels = max(1, channels * _MOST_BLOCKS // most)
    content = _written(document)
    read_back = _read_back(content, document)
    return Exported(content, document.chunks, in_place, _excess(document), read_back)


def _require_holdable(plan: Plan, topology: Topology, count: int) -> None:
    kind = plan.collective
    if kind.name not in _SPELLINGS:
        raise Unsupported(f"the format has no {kind.title}, only {', '.join(_SPELLINGS)}")
    if not kind.is_even:
        raise Unsupported("the format's chunks are equally long; leave out --matrix")
    if len(plan.schedules) > 1:
        raise Unsupported("the format has no redundant schedules; leave out copies=")
    if len(topology.live_ranks) < topology.ranks:
        raise Unsupported("every rank of a file takes part, and here a rank is dead")
    if topology.ranks > MAX_RANKS:
        raise Unsupported(f"arb proves a file with up to {MAX_RANKS:,} ranks; use fewer")
    if not count:
        raise Unsupported("the vector is empty; give a larger size")


def _steps(plan: Plan, ranks: int) -> list[list[Move]]:
    """Return the plan's steps, without the empty transfers."""
    steps, transfers = [], 0
    for step in plan.schedules[0]():
        moves = [move.only(move.hi > move.lo) for move in step if (move.hi > move.lo).any()]
        for move in moves:
            if max(move.src.max(), move.dst.max()) >= ranks:
                raise Unsupported("it needs a switch or a host that reduces; a file has only ranks")
            if plan.widens and Mark.PARTIAL in move.marks:
                raise Unsupported("its partial sums are wider than its elements; use float32")
            transfers += len(move.src)
        if transfers > MAX_STEPS:
            raise Unsupported(f"arb proves a file with up to {MAX_STEPS:,} steps; use fewer ranks")
        steps.append(moves)
    return steps


def _fill(document: Document, programs: list[Program], channels: Channels) -> None:
    """Give `document` the thread blocks and the scratch of every rank."""
    # In place, the buffer that holds the whole vector is the input if the collective reduces, and
    # otherwise the output.
    vector = "i" if document.collective.reduces else "o"
    for rank, program in enumerate(programs):
        writer = RankWriter(rank, program, vector, channels)
        document.scratch[rank] = writer.scratch
        document.blocks |= {(rank, block.number): block for block in writer.blocks.values()}


def _excess(document: Document) -> str:
    """Say which of the MSCCL runtime's limits `document` exceeds, or return "" if none."""
    blocks = document.blocks.values()
    peers = Counter((b.rank, b.channel, b.send == NOBODY) for b in blocks if b.send != b.recv)
    sizes = (
        ("thread blocks on a rank", Counter(b.rank for b in blocks).values(), _MOST_BLOCKS),
        ("peers on a channel", peers.values(), _MOST_PEERS),
        ("steps in a thread block", [len(block.steps) for block in blocks], _MOST_STEPS),
        ("chunks of scratch", document.scratch.values(), MAX_CHUNKS),
    )
    return " and ".join(
        f"{max(counts):,} {what} (the limit is {most:,})"
        for what, counts, most in sizes
        if max(counts, default=0) > most
    )


def _read_back(content: bytes, document: Document) -> Moves:
    """Parse and prove the exported `content`, and return the schedule that it gives.

    Raise Unsupported if the file is too large, or if the proof fails.
    """
    if len(content) > MAX_BYTES:
        raise Unsupported(f"arb proves a file of up to {MAX_BYTES >> 20} MiB; use fewer ranks")
    try:
        return files.prove(parse(content), document.collective).forms[0]
    except (InputError, ScheduleError) as error:
        raise Unsupported(f"its file would not be proved: {error}") from None


def _written(document: Document) -> bytes:
    """Return the XML of `document`. It has no XML declaration, and every attribute is given."""
    kind, ranks, width = document.collective, document.ranks, document.chunks_per_block
    algo = _element(
        None,
        "algo",
        name="".join(c if c.isascii() and c.isalnum() else "_" for c in document.name)[:63],
        proto="Simple",
        nchannels=1 + max((block.channel for block in document.blocks.values()), default=0),
        nchunksperloop=document.chunks,
        ngpus=ranks,
        coll=_SPELLINGS[kind.name],
        inplace=int(document.in_place),
        outofplace=int(document.out_of_place),
        minBytes=0,
        maxBytes=1 << 40,
    )
    if document.root is not None:
        algo.set("root", str(document.root))
    gpus = []
    for rank in range(ranks):
        held = kind.input_blocks(rank, ranks), kind.output_blocks(rank, ranks)
        given, owed = (len(blocks) * width for blocks in held)
        scratch = document.scratch[rank]
        gpus.append(_element(algo, "gpu", id=rank, i_chunks=given, o_chunks=owed, s_chunks=scratch))
    for block in document.blocks.values():
        peers = {"send": block.send, "recv": block.recv}
        parent = _element(gpus[block.rank], "tb", id=block.number, **peers, chan=block.channel)
        for step in block.steps:
            src, dst = step.src or Chunk("i", -1), step.dst or Chunk("o", -1)
            depid, deps = step.depends or (NOBODY, -1)
            _element(
                parent,
                "step",
                s=step.number,
                type=step.type,
                srcbuf=src.buffer,
                srcoff=src.offset,
                dstbuf=dst.buffer,
                dstoff=dst.offset,
                cnt=step.count,
                depid=depid,
                deps=deps,
                hasdep=int(step.signals),
            )
    ElementTree.indent(algo)
    # Write an empty element as the other tools do, with no space before its slash.
    return ElementTree.tostring(algo).replace(b" />", b"/>") + b"\n"


def _element(
    parent: ElementTree.Element | None, tag: str, /, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {key: str(value) for key, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
