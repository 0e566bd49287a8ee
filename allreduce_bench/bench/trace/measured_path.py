"""The critical path of a real call, as far as its timeline shows it.

The path is followed backwards from the rank that ended last. Where a node waited for a message that
its peer had not yet started, the path continues at the peer. A timeline shows when a message was
started and when it had arrived, but not what delayed it in between.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from allreduce_bench.model import timeline
from allreduce_bench.model.timeline import POST, SEND, WAIT, WAIT_SENT, CriticalPath, Span

_AWAITS = {WAIT: SEND, WAIT_SENT: POST}
_CAUSES = dict.fromkeys((SEND, POST, WAIT, WAIT_SENT), timeline.MESSAGES) | {
    timeline.REDUCE: timeline.REDUCTION,
    timeline.COPY: timeline.COPYING,
}


def critical_path(
    spans: Mapping[int, Sequence[Span]], names: Mapping[int, str], ranks: Sequence[int]
) -> CriticalPath:
    """Return the critical path of one measured call.

    `spans` holds each node's timeline. A node's first span covers its whole call, and the other
    spans are its sends, waits and reductions in order.
    """
    awaited = _awaited(spans)
    causes = defaultdict(float, {timeline.MESSAGES: 0.0, timeline.REDUCTION: 0.0})
    places: dict[str, float] = defaultdict(float)
    origin = min(spans[rank][0].start for rank in ranks)
    node = max(ranks, key=lambda rank: spans[rank][0].end)
    now = spans[node][0].end
    left = {each: len(own) - 1 for each, own in spans.items()}  # each node's last unvisited span

    def back_to(moment: float, cause: str) -> float:
        """Move back in time to `moment`, charge the seconds to `cause`, and return them."""
        nonlocal now
        seconds = max(0.0, now - max(moment, origin))
        causes[cause] += seconds
        now -= seconds
        return seconds

    while index := left[node]:
        span, here = spans[node][index], node
        left[node] -= 1
        back_to(span.end, timeline.OTHER)
        start, peer, other = span.start, span.peer, awaited.get((node, index), 0)
        if peer is not None and 0 < other <= left[peer] and start < spans[peer][other].start < now:
            node, start, left[peer] = peer, spans[peer][other].start, other - 1
        cause = _CAUSES.get(span.kind, timeline.OTHER)
        seconds = back_to(start, cause)
        if cause == timeline.MESSAGES and peer is not None:
            src, dst = (here, peer) if span.kind in (SEND, WAIT_SENT) else (peer, here)
            places[f"{names[src]} → {names[dst]}"] += seconds
    back_to(spans[node][0].start, timeline.OTHER)
    back_to(origin, timeline.LATE)
    return CriticalPath(dict(causes), dict(places))


def _awaited(spans: Mapping[int, Sequence[Span]]) -> dict[tuple[int, int], int]:
    """Match each wait with the peer's span that started the other end of its message.

    The result maps (node, index of the wait) to an index into the peer's spans.
    """
    found: dict[tuple[object, ...], int] = {}
    waits = {}
    for node, own in spans.items():
        seen = Counter[tuple[object, ...]]()
        for index, span in enumerate(own):
            stage = span.tile, span.step, span.lane
            key = (span.kind, span.peer, stage)
            seen[key] += 1
            found[node, *key, seen[key]] = index
            if span.kind in _AWAITS:
                waits[node, index] = span.peer, _AWAITS[span.kind], node, stage, seen[key]
    return {wait: found[key] for wait, key in waits.items() if key in found}
