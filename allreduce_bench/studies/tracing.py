"""The timelines that `--trace` and `--explain` ask for, of real and simulated calls alike."""

from dataclasses import replace

from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import InputError
from allreduce_bench.model.timeline import Timeline
from allreduce_bench.studies.options import Options

MAX_CALLS = 200
MAX_SPANS = 400_000  # in a file, and in a real call that is only explained


class Tracer:
    """Collects timelines while a study runs. `render/tracing.py` writes them at the end."""

    def __init__(self, options: Options) -> None:
        self.file = options.trace
        self.is_wanted = bool(options.trace or options.explain)
        self.calls: list[tuple[Row, Timeline]] = []
        self.missed = 0  # calls that came after the first MAX_CALLS
        self.room = MAX_SPANS  # how many more spans the file may hold
        if str(self.file) == "-":
            raise InputError("--trace: name a file, as trace.json")

    def admits(self) -> bool:
        """Return whether the next call should be traced.

        Call this only once for each call, because it counts the calls that exceed `MAX_CALLS`.
        """
        if len(self.calls) >= MAX_CALLS:
            self.missed += 1
            return False
        return self.is_wanted

    def add(self, row: Row, timeline: Timeline) -> None:
        """Store a call's timeline. Drop its spans without `--trace`, or beyond `MAX_SPANS`."""
        if timeline.size > self.room:
            timeline = replace(timeline, spans={}, note=f"left out, as past {MAX_SPANS:,} spans")
        elif timeline.spans and not timeline.whole:
            note = (
                "shown as one span for each rank, "
                f"because the details would exceed {MAX_SPANS:,} spans"
            )
            timeline = replace(timeline, note=note)
        if not self.file:
            timeline = replace(timeline, spans={})
        self.room -= timeline.size
        self.calls.append((row, timeline))
