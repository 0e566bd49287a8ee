"""Turn one node's transfers into tapes whose instructions have locations in memory.

A location is an offset in the input, the output or scratch. No memory is allocated yet.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from allreduce_bench.elements import FLOATS, widens_partial_sums
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.tape.placing import APART, Frame, placed
from allreduce_bench.runtime.tape.receipts import with_receipts
from allreduce_bench.runtime.tape.slots import unheard_readers
from allreduce_bench.schedule.lowering import Piece, Program, lower
from allreduce_bench.schedule.tape import Tape, assemble, batched
from allreduce_bench.schedule.terms import with_terms


@dataclass(frozen=True)
class Role:
    """A role says what a node does in a collective, and how it reaches its peers."""

    node: int
    index: int  # the node's index among the ranks that take part
    is_helper: bool
    shared: Collection[int]  # the peers that it reaches through shared memory
    has_tags: bool  # whether messages have tags; if not, a step's messages start as one batch
    longest: int  # the most bytes in one message
    folds_early: bool  # reduce each message as it arrives, without waiting for the whole step
    # On GPUs, this is the node that stands for the host CPU. That node has no process of its own:
    # its reductions are done in pinned host memory.
    host: int | None
    elastic: bool  # whether the C core may also run the tapes on shorter vectors
    has_receipts: bool = False  # whether receivers answer their senders; see receipts.py


@dataclass(frozen=True)
class Tile:
    """This holds the tape for one tile, or part, of the vector.

    The tape runs `passes` times, and each pass works `count` elements further on in the vector.
    """

    tape: Tape
    count: int
    passes: int = 1
    divides: bool = False  # the result is divided by the number of ranks at the end
    # The peers that must say when they have read this node's slots in shared memory, because the
    # node would not otherwise know. See `unheard_readers`.
    unheard: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Tapes:
    """This holds all that one node runs for one schedule: a tape for each length of tile.

    The tapes have no memory allocated yet.
    """

    tiles: tuple[Tile, ...]
    hosted: tuple[tuple[int, int], ...]  # the spans that the host CPU reduces

    @property
    def scratch(self) -> int:
        return max((tile.tape.scratch for tile in self.tiles), default=0)


def lay_out(pieces: Sequence[Piece], reduction: Reduction, role: Role) -> Tapes:
    """Return the tapes of the node that `role` describes, with one tape for each of `pieces`.

    A Piece holds the node's transfers for one length of tile. Each instruction of the tapes has its
    location in the input, the output, scratch or shared memory.
    """
    tiles = []
    hosted: list[tuple[int, int]] = []
    kind = reduction.collective
    blocks = kind.blocks(reduction.ranks)
    has_output = not role.is_helper and bool(kind.output_blocks(role.index, reduction.ranks))
    if role.elastic:
        pitch = APART
    else:
        pitch = sum(piece.length * piece.passes for piece in pieces) // blocks
    widens = widens_partial_sums(reduction.dtype, reduction.op)
    averages = reduction.op == "avg" and reduction.ranks > 1
    scales = averages and reduction.dtype in FLOATS
    for piece in pieces:
        table, count, passes, layout, schedule, helpers = piece
        if scales:
            assert schedule, "an average of floats needs the piece's whole schedule"
            table = with_terms(table, role.node, schedule, helpers)
        longest = role.longest // reduction.itemsize
        program = lower(table, role.node, role.is_helper, longest, widens)
        if role.host is not None:
            program, hosted = separate(program, role.host)
        if role.has_tags:
            tape = assemble(program, 2 * count, role.shared, role.folds_early)
        else:
            tape = assemble(batched(program), 0, role.shared)
        block = count // blocks
        averaged = reduction.ranks if scales else 0
        if role.is_helper:
            frame = Frame(count, averaged=averaged, names_buffers=piece.names_buffers)
        else:
            frame = Frame(
                count,
                collective=kind,
                in_place=reduction.in_place,
                layout=layout,
                index=role.index,
                block=block,
                pitch=pitch,
                averaged=averaged,
                ranks=reduction.ranks,
                names_buffers=piece.names_buffers,
            )
        divides = averages and has_output and not (scales or hosted)
        tape = placed(tape, frame, hosted)
        if role.has_receipts:
            tape = with_receipts(tape)
        index = None if role.is_helper else role.index
        unheard = unheard_readers(tape, kind, index, reduction.ranks, helpers)
        tiles.append(Tile(tape, block, passes, divides, unheard))
    return Tapes(tuple(tiles), tuple(hosted))


def separate(program: Program, host: int) -> tuple[Program, list[tuple[int, int]]]:
    """Split off the part of a GPU's program that the host CPU, node `host`, reduces.

    Return the stages that run among GPUs, and the spans that go to the host and come back reduced.
    Raise Unsupported if the program uses the host in any other way.
    """
    lanes = {s.lane for s in program if any(m.peer == host for m in (*s.sends, *s.receives))}
    hosted = [stage for stage in program if stage.lane in lanes]
    up = [message for stage in hosted for message in stage.sends]
    down = [message for stage in hosted for message in stage.receives]
    if sorted(up) != sorted(down) or any(message.peer != host for message in up):
        raise Unsupported(
            "on GPUs the host can only reduce chunks in lanes of their own: every rank adds a "
            "chunk to it, and it copies the chunk back; use --device cpu for other patterns"
        )
    return tuple(s for s in program if s.lane not in lanes), [(m.lo, m.hi) for m in up]
