"""Record the timeline of a case, in extra calls that run after the case has been measured."""

from functools import partial

from allreduce_bench.bench.measure.commands import ReadClock, Trace
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.trace import clocks
from allreduce_bench.bench.trace.measured_path import critical_path
from allreduce_bench.model.timeline import Span, Timeline

_ON_GPUS = (
    "on GPUs, the spans within a call show when the CPU queued the work, not when it was done; "
    "only the call's length is the GPU's"
)
_GRAPHED = "a CUDA graph is one span for each rank; --no-graphs shows the CPU queueing its work"
_COPIES = "copies run side by side, so they have no single critical path"
_MASKING = "redundant copies are shown as one span for each rank"
_QUICK = 0.01  # seconds of a call, below which it is warmed up for longer


def trace(coordinator: Coordinator, series: Series, slot: int, room: int) -> Timeline:
    """Return the timeline of one call, which must already be prepared.

    A few calls come before the traced one, to wake the ranks and touch their memory.
    """
    setting, nodes = coordinator.setting, coordinator.callers(series.number)
    hosts = {node: setting.processes[node].group for node in nodes}

    def read(node: int) -> float:
        return coordinator.ask(ReadClock(), [node], setting.timeout)[node]

    def offsets() -> dict[int, clocks.Offset]:
        readers = clocks.one_on_each(hosts)
        return {host: clocks.offset(partial(read, node)) for host, node in readers.items()}

    restored = setting.mode == "isolated" and not series.case.order
    coordinator.fill(series.patterns()[-1] if restored else None, slot)
    calls = 5 if series.wall < _QUICK else 2
    seconds = setting.timeout + 3 * calls * max(series.wall, coordinator.first_call(calls, slot))
    before = offsets()
    command = Trace(series.number, calls, room // len(nodes) - 1, slot)
    replies = coordinator.ask(command, nodes, seconds)
    ahead = {host: before[host].spanning(after) for host, after in offsets().items()}

    whole, spans = all(reply.whole for reply in replies.values()), {}
    for node, reply in replies.items():
        shift = ahead[hosts[node]].middle if ahead else 0.0
        own = map(Span._make, reply.spans if whole else reply.spans[:1])
        spans[node] = [s._replace(start=s.start - shift, end=s.end - shift) for s in own]
    names = {node: coordinator.topology.node_name(node) for node in nodes}
    path, note, detailed = None, "", any(len(own) > 1 for own in spans.values())
    if any(reply.queued for reply in replies.values()):
        note = _ON_GPUS
    elif series.copies > 1:
        note = _MASKING if setting.recover else _COPIES
    elif detailed:
        path = critical_path(spans, names, coordinator.ranks)
    elif setting.graphed(series.work(slot).count) and not series.case.is_vendor:
        note = _GRAPHED
    if ahead:
        names = {node: f"{name} on {setting.places[node].host}" for node, name in names.items()}
    return Timeline(spans, names, path, clocks.error(ahead.values()), whole, note)
