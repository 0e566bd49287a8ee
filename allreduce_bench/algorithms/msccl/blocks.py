"""Turn one rank's program, in units of chunks, into MSCCL's thread blocks.

On each channel, a rank gets a thread block for each peer that it sends to, one for each peer that
it receives from, and one for local work. Every step depends only on steps that come earlier in our
schedule, and no receive waits for a send of the same stage (a rank's part in one step of one lane).
So the file cannot deadlock, however little the runtime buffers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.document import NOBODY, Chunk, Step, ThreadBlock
from allreduce_bench.schedule.addresses import SPACE
from allreduce_bench.schedule.lowering import OWN, Fold, Message, Program, Stage
from allreduce_bench.schedule.order import joins, reduced
from allreduce_bench.schedule.steps import BufferName

MOST_COUNT = 71  # the MSCCL runtime's limit on the chunks of one step
_BUFFERS = {BufferName.INPUT: "i", BufferName.OUTPUT: "o", BufferName.SCRATCH: "s"}
Channels = dict[tuple[int, int], int]


def turns(messages: Sequence[Message]) -> Iterator[int]:
    """Yield, for each of `messages`, how many earlier messages in the list have the same peer.

    This number is called the message's turn. Its lane and its turn decide a message's channel.
    """
    earlier: Counter[int] = Counter()
    for message in messages:
        yield earlier[message.peer]
        earlier[message.peer] += 1


class _Operand(NamedTuple):
    first: Chunk
    is_spare: bool  # whether a reduction may overwrite it
    is_sum: bool = False  # whether it holds a partial sum of the reduction in progress


class RankWriter:
    """This class turns one rank's program into MSCCL's thread blocks.

    Creating it fills `blocks`, and sets `scratch` to the chunks of scratch that they use. If the
    schedule's moves name no buffers, they all work on the buffer `vector`, which is "i" or "o".
    `channels` gives the channel for each pair of a lane and a turn; see `turns`.
    """

    def __init__(self, rank: int, program: Program, vector: str, channels: Channels) -> None:
        self._rank, self._vector, self._channels = rank, vector, channels
        self.blocks: dict[tuple[int, int, int], ThreadBlock] = {}  # by peers and channel
        self._last_write: dict[Chunk, Step] = {}
        self._reads_since: dict[Chunk, list[Step]] = defaultdict(list)
        # For two thread blocks, the latest step of the second that the first has waited for.
        self._waited: dict[tuple[ThreadBlock, ThreadBlock], int] = {}
        ends = (fold.hi for stage in program for fold in stage.folds)
        self.scratch = max((e % SPACE for e in ends if e // SPACE == BufferName.SCRATCH), default=0)
        for stage in program:
            self._write_stage(stage)

    def _write_stage(self, stage: Stage) -> None:
        for message, turn in zip(stage.sends, turns(stage.sends)):
            self._channel = self._channels[stage.lane, turn]
            first = self._chunk(message.lo)
            self._add("s", first, first, message.hi - message.lo, send=message.peer)
        landings, folds = {}, list(stage.folds)
        for index, (message, turn) in enumerate(zip(stage.receives, turns(stage.receives))):
            self._channel = self._channels[stage.lane, turn]
            count, target = message.hi - message.lo, self._chunk(message.lo)
            if fold := _done_on_arrival(stage, index):
                folds.remove(fold)
                own = [self._own(fold, n) for n, each in enumerate(fold.sources) if each == OWN]
                kind, src = ("rrc", own[0]) if own else ("r", target)
                self._add(kind, src, target, count, recv=message.peer)
            else:
                landings[index] = self._new_scratch(count)
                self._add("r", target, landings[index], count, recv=message.peer)
        self._channel = self._channels[stage.lane, 0]
        for fold in folds:
            operands = []
            for number, source in enumerate(fold.sources):
                if source == OWN:
                    first = self._own(fold, number)
                    operands.append(_Operand(first, first == self._chunk(fold.lo)))
                else:
                    first = landings[source].after(fold.lo - stage.receives[source].lo)
                    operands.append(_Operand(first, True))
            self._write_fold(fold, operands)

    def _write_fold(self, fold: Fold, operands: list[_Operand]) -> None:
        """Append the local steps that reduce `operands` into the chunks that `fold` writes.

        The additions keep the order that `fold` prescribes.
        """
        target, count = self._chunk(fold.lo), fold.hi - fold.lo

        def combine(one: _Operand, other: _Operand) -> _Operand:
            # Keep adding into the operand that already holds a partial sum, so that all additions
            # have the same destination.
            if not one.is_sum and (other.first == target or not one.is_spare) and other.is_spare:
                one, other = other, one  # swapping the two sides changes no bit of a sum
            if not one.is_spare:
                spare = self._new_scratch(count)
                self._add_local("cpy", one.first, spare, count)
                one = _Operand(spare, True)
            self._add_local("re", other.first, one.first, count)
            return one._replace(is_sum=True)

        total = reduced(operands, joins(len(operands), fold.in_tree), combine)
        if total.first != target:
            self._add_local("cpy", total.first, target, count)

    def _chunk(self, address: int) -> Chunk:
        buffer, offset = divmod(address, SPACE)
        return Chunk(_BUFFERS.get(BufferName(buffer), self._vector), offset)

    def _own(self, fold: Fold, number: int) -> Chunk:
        """Return the first chunk of source `number` of `fold`. That source must be OWN."""
        return self._chunk(fold.lo + (fold.shifts[number] if fold.shifts else 0))

    def _new_scratch(self, count: int) -> Chunk:
        self.scratch += count
        return Chunk("s", self.scratch - count)

    def _add_local(self, kind: str, src: Chunk, dst: Chunk, count: int) -> None:
        for done in range(0, count, MOST_COUNT):
            self._add(kind, src.after(done), dst.after(done), min(MOST_COUNT, count - done))

    def _add(
        self, kind: str, src: Chunk, dst: Chunk, count: int, send: int = NOBODY, recv: int = NOBODY
    ) -> None:
        """Append a step to the thread block for these peers, with the dependencies that it needs.

        `kind` is the step's type, such as "rrc". The format allows a step only one dependency, so
        each further dependency gets a `nop` step before it.
        """
        key = send, recv, self._channel
        block = self.blocks.setdefault(key, ThreadBlock(self._rank, len(self.blocks), *key))
        step = Step(block, 0, kind, src, dst, count)
        for other in self._rivals(step):
            if (
                other.block is not block
                and self._waited.get((block, other.block), -1) < other.number
            ):
                self._waited[block, other.block], other.signals = other.number, True
                if step.depends:
                    block.steps.append(Step(block, len(block.steps), "nop", depends=step.depends))
                step.depends = other.block.number, other.number
        step.number = len(block.steps)
        block.steps.append(step)

    def _rivals(self, step: Step) -> list[Step]:
        """Return the steps that `step` must wait for, with the highest step numbers first.

        These steps wrote a chunk that `step` uses, or read a chunk that it writes. The reads and
        writes of `step` are recorded for later calls.
        """
        assert step.src and step.dst
        rivals: list[Step | None] = []
        if step.action.reads_src:
            for chunk in map(step.src.after, range(step.count)):
                rivals.append(self._last_write.get(chunk))
                self._reads_since[chunk].append(step)
        if step.action.writes_dst:
            for chunk in map(step.dst.after, range(step.count)):
                rivals += [self._last_write.get(chunk), *self._reads_since.pop(chunk, [])]
                self._last_write[chunk] = step
        return sorted(dict.fromkeys(filter(None, rivals)), key=lambda rival: -rival.number)


def _done_on_arrival(stage: Stage, index: int) -> Fold | None:
    """Return the copy or addition that the step for receive `index` can do by itself, or None.

    An `r` step can copy a whole message to its place, and an `rrc` step can add it to the rank's
    own data. Neither is used if the stage also sends from that place.
    """
    message = stage.receives[index]
    if any(_overlap(sent, message) for sent in stage.sends):
        return None
    for fold in stage.folds:
        if fold[:2] == message[1:3] and sorted(fold.sources) in ([index], [OWN, index]):
            return fold
    return None


def _overlap(one: Message, other: Message) -> bool:
    return one.lo < other.hi and other.lo < one.hi
