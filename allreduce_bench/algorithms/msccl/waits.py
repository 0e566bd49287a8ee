"""Find which steps of a file wait for which, and an order in which all of them can run.

A step waits for the step before it in its thread block, for the step that it depends on, and for
the step that sends what it receives. The first step of a thread block waits for its rank's <copy>
elements. Here a send never waits for its receiver. On the MSCCL runtime it may have to, and
slots.py checks whether the file would then hang.
"""

from collections import defaultdict, deque
from itertools import zip_longest

from allreduce_bench.algorithms.msccl.document import COPIES, NOBODY, Document, Step
from allreduce_bench.errors import InputError
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.units import format_count

MAX_SEARCHED = 10_000_000  # steps that all calls of `Waits.is_before` may visit together
_MOST_SHOWN = 12  # the most waits of one cycle that an error message lists


class Waits:
    """This holds the order among a document's steps.

    Creating it raises ScheduleError at an unmatched message, a bad dependency or a wait cycle.
    """

    def __init__(self, document: Document) -> None:
        # Maps each step that receives to the step that sends to it.
        self.sender = _senders(document)
        self.dependency = {
            step: _dependency(step, step.depends, document)
            for step in document.steps
            if step.depends
        }
        self._awaited = {step: self._awaited_by(step, document) for step in document.steps}
        self.order = self._in_order()
        self._place = {step: place for place, step in enumerate(self.order)}
        self._searched = 0

    def _awaited_by(self, step: Step, document: Document) -> list[Step]:
        awaited = [self.dependency[step]] if step.depends else []
        if step in self.sender:
            awaited.append(self.sender[step])
        if step.number:
            awaited.append(step.block.steps[step.number - 1])
        elif (copies := document.blocks.get((step.rank, COPIES), step.block)) is not step.block:
            awaited.append(copies.steps[-1])
        return awaited

    def _in_order(self) -> list[Step]:
        """Return the steps, each after all that it waits for."""
        followers = defaultdict(list)
        for step, awaited in self._awaited.items():
            for other in awaited:
                followers[other].append(step)
        unmet = {step: len(awaited) for step, awaited in self._awaited.items()}
        order = [step for step, count in unmet.items() if not count]
        for step in order:  # the list grows as steps become ready
            for follower in followers[step]:
                unmet[follower] -= 1
                if not unmet[follower]:
                    order.append(follower)
        if len(order) < len(unmet):
            raise self._cycle([step for step, count in unmet.items() if count])
        return order

    def _cycle(self, stuck: list[Step]) -> ScheduleError:
        """Return the error that shows one cycle among the steps that can never run."""
        is_stuck, waits_for = set(stuck), {}
        for step in stuck:
            # The previous step of the same thread block comes last in the list. Preferring it leads
            # back to the step at which the thread block is stuck.
            other = [other for other in self._awaited[step] if other in is_stuck][-1]
            if other is self.sender.get(step):
                waits_for[step] = "waits for the message from", other
            elif other is self.dependency.get(step):
                waits_for[step] = "depends on", other
            else:
                waits_for[step] = "", other
        return ScheduleError(f"a wait cycle: {cycle_in_words(waits_for)}")

    def is_before(self, first: Step, second: Step) -> bool:
        """Return whether `second` waits for `first`, directly or through other steps."""
        seen, queue = {second}, deque([second])
        while queue:
            step = queue.popleft()
            if step.block is first.block and step.number >= first.number:
                return True
            self._searched += 1
            if self._searched > MAX_SEARCHED:
                raise InputError(
                    f"the search for races passes its limit of {MAX_SEARCHED:,} steps; give steps "
                    "that use the same chunk a direct dependency"
                )
            for other in self._awaited[step]:
                if other not in seen and self._place[other] >= self._place[first]:
                    seen.add(other)
                    queue.append(other)
        return False


def cycle_in_words(waits_for: dict[Step, tuple[str, Step]]) -> str:
    """Describe one cycle of steps that wait for each other, for an error message or a warning.

    `waits_for` maps each stuck step to a reason, such as "depends on", and to the stuck step that
    it waits for. A wait whose reason is empty is not shown.
    """
    step, path = next(iter(waits_for)), {}
    while step not in path:
        path[step] = waits_for[step]
        step = path[step][1]
    cycle = list(path.items())[list(path).index(step) :]
    waits = [f"{step} {reason} {other}" for step, (reason, other) in cycle if reason]
    if len(waits) > _MOST_SHOWN:
        waits[_MOST_SHOWN:] = [f"and {len(waits) - _MOST_SHOWN:,} more"]
    return "; ".join(waits)


def _dependency(step: Step, depends: tuple[int, int], document: Document) -> Step:
    """Return the step that `step` depends on."""
    number, index = depends
    block = document.blocks.get((step.rank, number))
    if not block or not 0 <= index < len(block.steps):
        raise ScheduleError(
            f"{step} depends on step {index} of thread block {number}, which does not exist"
        )
    if not block.steps[index].signals:
        raise ScheduleError(
            f'{step} depends on {block.steps[index]}, which lacks hasdep="1" and so never says '
            "that it is done"
        )
    return block.steps[index]


def _senders(document: Document) -> dict[Step, Step]:
    """Return, for each step that receives, the step that sends its message.

    A connection is a sender, a receiver and a channel. Its messages arrive in order.
    """
    connections: dict[tuple[int, int, int], tuple[list[Step], list[Step]]] = {}
    for step in document.steps:
        block = step.block
        if step.action.sends:
            ends = connections.setdefault((block.rank, block.send, block.channel), ([], []))
            _append(ends[0], step, "send", block.send)
        if step.action.receives:
            ends = connections.setdefault((block.recv, block.rank, block.channel), ([], []))
            _append(ends[1], step, "recv", block.recv)
    senders = {}
    for (src, dst, channel), (sends, receives) in connections.items():
        for send, receive in zip_longest(sends, receives):
            if send is None or receive is None:
                raise ScheduleError(
                    f"{send or receive} has no matching {'receive' if send else 'send'}: on "
                    f"channel {channel}, rank {src} sends {format_count(len(sends), 'message')} "
                    f"to rank {dst}, which receives {len(receives)}"
                )
            if send.count != receive.count:
                raise ScheduleError(
                    f"{send} sends {format_count(send.count, 'chunk')}, but {receive}, which "
                    f"receives that message, expects {receive.count}"
                )
            senders[receive] = send
    return senders


def _append(steps: list[Step], step: Step, attribute: str, peer: int) -> None:
    """Append `step` to `steps`, which are the sends or the receives of one connection.

    Raise ScheduleError if the step's thread block has no `peer`, or if another thread block already
    uses this end of the connection. `attribute` is "send" or "recv", for the message.
    """
    if peer == NOBODY:
        raise ScheduleError(f'{step} needs a peer, but its thread block has {attribute}="-1"')
    if steps and steps[-1].block is not step.block:
        raise ScheduleError(
            f'{steps[-1]} and {step} both have {attribute}="{peer}" on channel '
            f"{step.block.channel}, so their messages have no order; give one another channel"
        )
    steps.append(step)
