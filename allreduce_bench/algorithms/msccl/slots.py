"""Find whether a correct file would hang on the MSCCL runtime, which buffers only a few messages.

A connection of that runtime has a few buffers, called slots. A send fills one slot. If none is
free, the send waits until the receiver has emptied one. A step whose chunks do not fit in one slot
fills several, one by one. Our transports have no such limit, so the file is still proved and still
runs here.
"""

from collections import Counter
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.document import Document, Step, ThreadBlock
from allreduce_bench.algorithms.msccl.waits import Waits, cycle_in_words


class _Protocol(NamedTuple):
    slots: int
    slot_bytes: int  # with NCCL's default sizes of buffers


PROTOCOLS = {
    "Simple": _Protocol(2, 2 << 20),
    "LL": _Protocol(8, 32 << 10),
    "LL128": _Protocol(8, 576_000),
}


def hang_on_runtime(document: Document, waits: Waits) -> str:
    """Say how the file's sends would deadlock on the MSCCL runtime, or return "" if they do not."""
    if document.protocol not in PROTOCOLS:
        return ""
    slots, slot_bytes = PROTOCOLS[document.protocol]
    fitting = 1  # how many chunks fit in a slot, at the largest size that the file is for
    if document.max_bytes:
        fitting = max(1, slot_bytes * document.chunks // document.max_bytes)
    for sizes, per_slot in (("at any size", document.chunks + 1), ("at large sizes", fitting)):
        if waits_for := _Runtime(document, waits, slots, per_slot).run():
            return (
                f"the MSCCL runtime would hang {sizes}, because with {document.protocol} it "
                f"buffers only {slots} messages on a connection: {cycle_in_words(waits_for)}"
            )
    return ""


class _Runtime:
    """This class imitates the MSCCL runtime, to find the thread blocks that get stuck.

    Each connection has `slots` buffers, and each buffer holds `per_slot` chunks. The order in which
    the thread blocks run does not matter, since running one step never blocks another.
    """

    def __init__(self, document: Document, waits: Waits, slots: int, per_slot: int) -> None:
        self._blocks = list(document.blocks.values())
        self._waits, self._slots, self._per_slot = waits, slots, per_slot
        self._receiver = {send: receive for receive, send in waits.sender.items()}
        self._steps_done: Counter[ThreadBlock] = Counter()
        self._parts_done: Counter[Step] = Counter()  # a part is what fills one slot
        self._full: Counter[ThreadBlock] = Counter()  # full slots, for each sending thread block

    def run(self) -> dict[Step, tuple[str, Step]]:
        """Run all thread blocks as far as possible, and return the steps at which they are stuck.

        The result maps each stuck step to a reason, and to the step at which the awaited thread
        block is stuck. It is empty if all thread blocks finish.
        """
        ready = self._blocks.copy()
        waiting: dict[ThreadBlock, list[ThreadBlock]] = {block: [] for block in self._blocks}
        while ready:
            block = ready.pop()
            while step := self._current(block):
                if obstacle := self._obstacle(step):
                    waiting[obstacle[1].block].append(block)
                    break
                self._advance(step)
                ready += waiting[block]
                waiting[block].clear()
        stuck = {}
        for step in filter(None, map(self._current, self._blocks)):
            reason, other = self._obstacle(step) or ("", step)
            stuck[step] = reason, self._current(other.block) or other
        return stuck

    def _current(self, block: ThreadBlock) -> Step | None:
        done = self._steps_done[block]
        return block.steps[done] if done < len(block.steps) else None

    def _obstacle(self, step: Step) -> tuple[str, Step] | None:
        """Return why `step` cannot go on now, or None if it can.

        The result is a phrase for the warning, and a step of the thread block that `step` waits
        for.
        """
        other = self._waits.dependency.get(step)
        if other and self._steps_done[other.block] <= other.number:
            return "depends on a thread block that stands at", other
        if not step.count:
            return None
        if (sender := self._waits.sender.get(step)) and not self._full[sender.block]:
            return "waits for a message from a thread block that stands at", sender
        if step.action.sends and self._full[step.block] == self._slots:
            return "cannot send while its receiver stands at", self._receiver[step]
        return None

    def _advance(self, step: Step) -> None:
        if step.count and step in self._waits.sender:
            self._full[self._waits.sender[step].block] -= 1
        if step.count and step.action.sends:
            self._full[step.block] += 1
        self._parts_done[step] += 1
        if self._parts_done[step] * self._per_slot >= step.count:
            self._steps_done[step.block] += 1
