"""Check that programs cannot deadlock under NCCL's rules, the strictest of any backend.

Nothing is buffered: a message moves only while both its send and its receive are posted. Nothing is
tagged: the k-th send from one node to another meets the k-th receive. A node posts a whole step as
one batch, and posts its next batch only when all messages of the current batch have moved.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import NamedTuple

from allreduce_bench.schedule.addresses import span_in_words
from allreduce_bench.schedule.lowering import Program
from allreduce_bench.schedule.replay import ScheduleError


class _End(NamedTuple):
    """An end is the send or the receive of one message."""

    node: int
    batch: int
    step: int
    verb: str
    peer: int
    lo: int
    hi: int
    shift: int  # the message's address on the receiver, minus its address on the sender

    def __str__(self) -> str:
        span = span_in_words(self.lo, self.hi)
        what = f"send {span} to" if self.verb == "send" else f"receive {span} from"
        return f"node {self.node} waits in step {self.step} to {what} node {self.peer}"


def check_waits(programs: Mapping[int, Program]) -> None:
    """Raise ScheduleError on a message with no match, or on nodes that wait for each other."""
    pending = _matched(programs)
    current_batch = dict.fromkeys(programs, 0)
    movable = list(programs)
    while movable:
        node = movable.pop()
        if (node, current_batch[node]) not in pending:
            continue
        batch = pending[node, current_batch[node]]
        # A message has moved once the peer has reached, or passed, the batch that holds the
        # matching send or receive.
        while batch and current_batch[batch[-1][1].node] >= batch[-1][1].batch:
            movable.append(batch.pop()[1].node)
        if not batch:
            del pending[node, current_batch[node]]
            current_batch[node] += 1
            movable += [
                node,
                *(other.node for _, other in pending.get((node, current_batch[node]), ())),
            ]
    if not pending:
        return

    # Some nodes are stuck. Follow who waits for whom until a node comes up again.
    node = min(pending)[0]
    chain: dict[int, _End] = {}
    while node not in chain:
        chain[node] = pending[node, current_batch[node]][-1][0]
        node = chain[node].peer
    cycle = list(chain.values())[list(chain).index(node) :]
    shown = "; ".join(map(str, cycle[:8])) + ("; …" if len(cycle) > 8 else "")
    raise ScheduleError(f"a wait cycle of {len(cycle)} nodes when nothing is buffered: {shown}")


def _matched(programs: Mapping[int, Program]) -> dict[tuple[int, int], list[tuple[_End, _End]]]:
    """Match each send with its receive, and raise ScheduleError if they do not fit.

    The result maps (node, batch number) to that batch's messages. Each message is a pair: the
    node's own send or receive, and the peer's matching receive or send.
    """
    channels: dict[tuple[int, int], tuple[list[_End], list[_End]]] = defaultdict(lambda: ([], []))
    batches: dict[tuple[int, int], list[tuple[_End, _End]]] = {}
    for node, program in programs.items():
        for batch, (step, stages) in enumerate(groupby(program, key=attrgetter("step"))):
            batches[node, batch] = []
            for stage in stages:
                for out in stage.sends:
                    channels[node, out.peer][0].append(
                        _End(node, batch, step, "send", *out[:3], out.shift)
                    )
                for due in stage.receives:
                    channels[due.peer, node][1].append(
                        _End(node, batch, step, "receive", *due[:3], due.shift)
                    )
    for sends, receives in channels.values():
        for send, receive in zip_longest(sends, receives):
            if send is None or receive is None:
                raise ScheduleError(f"a message has one end only: {send or receive} for ever")
            if (send.lo + send.shift, send.hi + send.shift) != (receive.lo, receive.hi):
                raise ScheduleError(f"without tags, the wrong ends meet: {send}, but {receive}")
            batches[send.node, send.batch].append((send, receive))
            batches[receive.node, receive.batch].append((receive, send))
    return batches
