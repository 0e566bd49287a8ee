"""Read MSCCL's XML into typed records, and refuse a file that does not have that form.

An `algo` element holds a `gpu` for each rank, which holds thread blocks (`tb`), which hold steps.
The other modules of this package check whether the steps compute the right result.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.parsers import expat

from allreduce_bench import collectives
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import InputError
from allreduce_bench.specs import choose

MAX_BYTES = 48 << 20
MAX_RANKS = 1024
MAX_STEPS = 250_000
# This limits both the chunks in all ranks' vectors, and the sum of all steps' `cnt`.
MAX_CHUNKS = 1 << 19
NOBODY = -1  # means that a thread block has no peer, or that a step has no dependency
COPIES = -1  # the number of the thread block in which we keep a rank's <copy> elements

# The collectives that the format has, as the MSCCL runtime spells them.
KINDS = {
    "allreduce": collectives.ALLREDUCE,
    "reducescatter": collectives.REDUCE_SCATTER,
    "allgather": collectives.ALLGATHER,
    "alltoall": collectives.ALLTOALL,
    "broadcast": collectives.BROADCAST,
    "reduce": collectives.REDUCE,
}
_PARENTS = {"algo": None, "gpu": "algo", "tb": "gpu", "copy": "gpu", "step": "tb"}
_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,9}\s*")


class Action(NamedTuple):
    """An action says what one type of step, such as `rrc`, does.

    A step adds up all the values that it receives or reads. It then writes the sum, sends it, or
    both.
    """

    receives: bool = False
    reads_src: bool = False
    reads_dst: bool = False
    writes_dst: bool = False
    sends: bool = False


ACTIONS = {
    "s": Action(reads_src=True, sends=True),
    "r": Action(receives=True, writes_dst=True),
    "rcs": Action(receives=True, writes_dst=True, sends=True),
    "rrc": Action(receives=True, reads_src=True, writes_dst=True),
    "rrs": Action(receives=True, reads_src=True, sends=True),
    "rrcs": Action(receives=True, reads_src=True, writes_dst=True, sends=True),
    "cpy": Action(reads_src=True, writes_dst=True),
    "re": Action(reads_src=True, reads_dst=True, writes_dst=True),
    "nop": Action(),
}


class Chunk(NamedTuple):
    """This names one chunk of a rank's input `i`, output `o` or scratch buffer `s`."""

    buffer: str
    offset: int

    def after(self, chunks: int) -> "Chunk":
        return Chunk(self.buffer, self.offset + chunks)

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}]"


@dataclass(eq=False)
class ThreadBlock:
    """A thread block runs its steps in order, with at most one peer in each direction."""

    rank: int
    number: int
    send: int = NOBODY
    recv: int = NOBODY
    channel: int = 0
    steps: list["Step"] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True)
class Step:
    """A step works on `count` consecutive chunks. `src` or `dst` is None if the step ignores it."""

    block: ThreadBlock
    number: int
    type: str
    src: Chunk | None = None
    dst: Chunk | None = None
    count: int = 0
    depends: tuple[int, int] | None = None  # a thread block of the same rank, and one of its steps
    signals: bool = False  # whether other steps can depend on this one: the attribute `hasdep`
    line: int = 0

    @property
    def action(self) -> Action:
        return ACTIONS[self.type]

    @property
    def rank(self) -> int:
        return self.block.rank

    def __str__(self) -> str:
        if self.block.number == COPIES:
            return f"rank {self.rank}, <copy> (line {self.line})"
        place = f"rank {self.rank}, thread block {self.block.number}, step {self.number}"
        return f"{place} ({self.type}, line {self.line})"


@dataclass(eq=False)
class Document:
    """A document is the content of one file."""

    name: str
    collective: Kind
    ranks: int
    chunks: int  # in the whole vector
    in_place: bool  # whether the file says that it works when `i` and `o` overlap
    out_of_place: bool
    root: int | None = None  # the format has no root, so only our own files state one
    protocol: str = ""  # how the MSCCL runtime would send the messages: Simple, LL or LL128
    max_bytes: int | None = None  # the largest vector for which that runtime would use the file
    scratch: dict[int, int] = field(default_factory=dict)  # each rank's chunks of scratch
    blocks: dict[tuple[int, int], ThreadBlock] = field(default_factory=dict)  # by rank and number

    @property
    def steps(self) -> list[Step]:
        return [step for block in self.blocks.values() for step in block.steps]

    @property
    def chunks_per_block(self) -> int:
        """The chunks in one block of the vector, such as one rank's share of an all-gather."""
        return self.chunks // self.collective.blocks(self.ranks)


def parse(content: bytes) -> Document:
    """Return the document in `content`. Raise InputError, with a line, if it is malformed."""
    parser = expat.ParserCreate()
    reader = _Reader(parser)
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.StartDoctypeDeclHandler = _refuse_doctype
    try:
        parser.Parse(content, True)
    except InputError as error:
        raise InputError(f"line {reader.line or parser.CurrentLineNumber}: {error}") from None
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two: an odd encoding
        raise InputError(f"it cannot be read as XML: {error}") from None
    document = reader.document
    if missing := sorted(set(range(document.ranks)) - set(document.scratch)):
        raise InputError(f"ngpus is {document.ranks}, but no <gpu> has the id {missing[0]}")
    return document


def _refuse_doctype(*_: object) -> None:
    """Raise InputError for a DOCTYPE.

    Only a DOCTYPE can declare entities, so refusing it ensures that the parser expands no such
    entity.
    """
    raise InputError("a DOCTYPE is not allowed, and MSCCL's files have none; remove it")


class _Element:
    """This class reads the attributes of one element. `where` names the element in messages."""

    def __init__(self, where: str, attributes: dict[str, str]) -> None:
        self.where, self._attributes = where, attributes

    def __contains__(self, key: str) -> bool:
        if key in self._attributes:
            return True
        for other in self._attributes:  # a name in the wrong case must not silently give a default
            if other.lower() == key.lower():
                raise InputError(f"{self.where} has the attribute {other}; write it as {key}")
        return False

    def text(self, key: str) -> str:
        if key not in self:
            raise InputError(f"{self.where} lacks the attribute {key}")
        return self._attributes[key].strip()

    def number(self, key: str, least: int, most: int, default: int | None = None) -> int:
        if key not in self and default is not None:
            return default
        text = self.text(key)
        if not (_NUMBER.fullmatch(text) and least <= int(text) <= most):
            raise InputError(
                f'{self.where} has {key}="{text[:40]}"; it must be a whole number from {least} to '
                f"{most:,}"
            )
        return int(text)

    def chunk(self, end: str) -> Chunk:
        """Return the first chunk at the step's `end`, which is "src" or "dst"."""
        if (buffer := self.text(f"{end}buf")) not in ("i", "o", "s"):
            raise InputError(f'{self.where} has {end}buf="{buffer[:40]}"; it must be i, o or s')
        return Chunk(buffer, self.number(f"{end}off", -MAX_CHUNKS, MAX_CHUNKS))


class _Reader:
    """The reader builds a document from the XML parser's events.

    It raises InputError as soon as an element is malformed, or the file passes a limit on its size.
    """

    document: Document
    _rank: int
    _block: ThreadBlock

    def __init__(self, parser: expat.XMLParserType) -> None:
        self._parser, self.line = parser, 0
        self._open: list[str] = []
        self._steps = self._chunks = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self.line = self._parser.CurrentLineNumber
        parent = self._open[-1] if self._open else None
        if tag not in _PARENTS or _PARENTS[tag] != parent:
            raise InputError(
                f"<{tag[:40]}> does not belong here; in MSCCL's XML, <algo> holds <gpu>, which "
                "holds <tb>, which holds <step>"
            )
        self._open.append(tag)
        getattr(self, f"_read_{tag}")(_Element(f"<{tag}>", attributes))

    def end(self, tag: str) -> None:
        self._open.pop()

    def _read_algo(self, element: _Element) -> None:
        spelling = element.text("coll").lower().replace("_", "").replace("-", "")
        kind = choose(spelling[:40], KINDS, "collective")
        ranks = element.number("ngpus", 1, MAX_RANKS)
        chunks = element.number("nchunksperloop", 1, MAX_CHUNKS // ranks)
        if chunks % kind.blocks(ranks):
            raise InputError(
                f"nchunksperloop is {chunks}, which does not give each of the {ranks} ranks an "
                f"equal block of the {kind.title}"
            )
        in_place = bool(element.number("inplace", 0, 1, default=0))
        out_of_place = bool(element.number("outofplace", 0, 1, default=0)) or not in_place
        name = element.text("name") if "name" in element else ""
        self.document = Document(name, kind, ranks, chunks, in_place, out_of_place)
        if "proto" in element:
            self.document.protocol = element.text("proto")
        # Any other text means that there is no limit.
        if "maxBytes" in element and element.text("maxBytes").isdecimal():
            self.document.max_bytes = int(element.text("maxBytes"))
        if "root" in element and "root" in kind.parameters:
            self.document.root = element.number("root", 0, ranks - 1)

    def _read_gpu(self, element: _Element) -> None:
        # i_chunks and o_chunks are not read. Tools disagree on them, and the collective fixes both.
        self._rank = element.number("id", 0, self.document.ranks - 1)
        if self._rank in self.document.scratch:
            raise InputError(f"rank {self._rank} has a second <gpu>")
        self.document.scratch[self._rank] = element.number("s_chunks", 0, MAX_CHUNKS, default=0)

    def _read_tb(self, element: _Element) -> None:
        rank, document = self._rank, self.document
        number = element.number("id", 0, MAX_STEPS)
        element.where = f"rank {rank}, thread block {number}"
        if (rank, number) in document.blocks:
            raise InputError(f"{element.where} is there twice")
        if len(document.blocks) == MAX_STEPS:
            raise InputError(f"the file passes the limit of {MAX_STEPS:,} thread blocks")
        send, recv = (element.number(key, NOBODY, document.ranks - 1) for key in ("send", "recv"))
        if rank in (send, recv):
            raise InputError(f"{element.where} has its own rank as a peer")
        channel = element.number("chan", 0, MAX_STEPS)
        self._block = document.blocks[rank, number] = ThreadBlock(rank, number, send, recv, channel)

    def _read_copy(self, element: _Element) -> None:
        """Read a copy from the input to the output, which TACCL writes outside any thread block."""
        key = self._rank, COPIES
        block = self.document.blocks.setdefault(key, ThreadBlock(*key))
        src, dst = (Chunk(b, element.number(f"{b}_off", 0, MAX_CHUNKS)) for b in ("i", "o"))
        self._add(Step(block, len(block.steps), "cpy", src, dst, count=1))

    def _read_step(self, element: _Element) -> None:
        block, number = self._block, len(self._block.steps)
        element.where = f"rank {block.rank}, thread block {block.number}, step {number}"
        if (written := element.number("s", 0, MAX_STEPS)) != number:
            raise InputError(
                f'{element.where} has s="{written}"; a thread block must number its steps 0, 1, 2 '
                "and so on"
            )
        step = Step(block, number, element.text("type"))
        if step.type not in ACTIONS:
            raise InputError(
                f'{element.where} has type="{step.type[:40]}"; arb knows {", ".join(ACTIONS)}'
            )
        if step.action.reads_src:
            step.src = element.chunk("src")
        if step.action.writes_dst:
            step.dst = element.chunk("dst")
        if step.src or step.dst:
            step.count = element.number("cnt", 0, MAX_CHUNKS, default=1)
        if (other := element.number("depid", NOBODY, MAX_STEPS, default=NOBODY)) != NOBODY:
            step.depends = other, element.number("deps", -1, MAX_STEPS)
        step.signals = bool(element.number("hasdep", 0, 1, default=0))
        self._add(step)

    def _add(self, step: Step) -> None:
        step.line = self.line
        step.block.steps.append(step)
        self._steps, self._chunks = self._steps + 1, self._chunks + step.count
        if self._steps > MAX_STEPS:
            raise InputError(f"the file passes the limit of {MAX_STEPS:,} steps")
        if self._chunks > MAX_CHUNKS:
            raise InputError(f"the steps' cnt add up to more than the limit of {MAX_CHUNKS:,}")
