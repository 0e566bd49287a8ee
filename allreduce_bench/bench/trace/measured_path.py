"""The critical path of a real call, as far as its timeline tells.

It is followed back from the rank that ended last. Where that waited for a message which its peer
had yet to start, it goes on at the peer. A timeline shows when a message was started and when it
had arrived, but not what held it up between the two.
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
    """Each node's `spans` are its call and then what it did, in order."""
    awaited = _awaited(spans)
    causes = defaultdict(float, {timeline.MESSAGES: 0.0, timeline.REDUCTION: 0.0})
    places: dict[str, float] = defaultdict(float)
    origin = min(spans[rank][0].start for rank in ranks)
    node = max(ranks, key=lambda rank: spans[rank][0].end)
    now = spans[node][0].end
    left = {each: len(own) - 1 for each, own in spans.items()}  # the last that is not yet passed

    def back_to(moment: float, cause: str) -> float:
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
        seconds = back_to(start, cause := _CAUSES.get(span.kind, timeline.OTHER))
        if cause == timeline.MESSAGES and peer is not None:
            src, dst = (here, peer) if span.kind in (SEND, WAIT_SENT) else (peer, here)
            places[f"{names[src]} → {names[dst]}"] += seconds
    back_to(spans[node][0].start, timeline.OTHER)
    back_to(origin, timeline.LATE)
    return CriticalPath(dict(causes), dict(places))


def _awaited(spans: Mapping[int, Sequence[Span]]) -> dict[tuple[int, int], int]:
    """For a node's wait, the peer's span that started the other end of its message."""
    found: dict[tuple[object, ...], int] = {}
    waits = {}
    for node, own in spans.items():
        seen = Counter[tuple[object, ...]]()
        for index, span in enumerate(own):
            stage = span.tile, span.step, span.lane
            seen[key := (span.kind, span.peer, stage)] += 1
            found[node, *key, seen[key]] = index
            if span.kind in _AWAITS:
                waits[node, index] = span.peer, _AWAITS[span.kind], node, stage, seen[key]
    return {wait: found[key] for wait, key in waits.items() if key in found}
