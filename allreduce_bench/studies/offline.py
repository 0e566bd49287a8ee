"""What `arb sim` and `arb check` share: both plan cases and draw faults, but start no ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

from allreduce_bench.bench.backends.registry import BACKENDS, default_backend
from allreduce_bench.bench.faults.spec import damaged
from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.acceptance import acceptance
from allreduce_bench.bench.results.details import Share
from allreduce_bench.bench.results.folder import CURVE, RunFolder
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import Delays, emulated, not_emulated
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.runtime import machine
from allreduce_bench.specs import Spec
from allreduce_bench.studies import reliability
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.reliability import Trial
from allreduce_bench.studies.run_writer import RunWriter
from allreduce_bench.studies.schedule_files import with_schedule_files
from allreduce_bench.studies.sweeps import ONE_SIZE, Sweep, timed_sizes
from allreduce_bench.topology.load import load_topology
from allreduce_bench.transport_names import TCP

T = TypeVar("T")
MAX_ROWS = 200_000


@dataclass(frozen=True)
class Study:
    """All cases of one `arb sim` or `arb check` command, with the faults drawn for them."""

    options: Options
    sweeps: list[tuple[Sweep, list[Trial]]]
    is_curve: bool  # whether the rows are the trials of a reliability curve
    within: float | None = None  # the ratio of `--within`; a proof has no time to judge

    @staticmethod
    def of(options: Options, trials: int | None, audit: bool = False) -> "Study":
        """Expand `options` into a study, and refuse bad options before any algorithm is planned.

        `audit` is set for `arb check`. The cases are then for proving, and by default have one
        size.
        """
        options = with_schedule_files(options)
        if options.size_classes:
            raise InputError("only `arb run` has size classes; leave out --size-classes")
        is_curve = any(reliability.is_curve(point.fault, trials) for point in options.points)
        if trials and not is_curve:
            raise InputError("--trials repeats random faults; add one, as --fault cut:link=random")
        registry, sweeps = Registry.load(options.plugin), []
        # Points that differ only in how they would be launched are merged.
        # The transport affects a prediction only for --transport tcp on the emulated fabric.
        points = (
            replace(
                p,
                device=None,
                transport=TCP if p.emulate and p.transport == TCP else "",
                mode="isolated",
            )
            for p in options.points
        )
        seen = set()
        for point in dict.fromkeys(points):
            # An emulated run is predicted with the rank count that `arb run` would choose.
            ranks = machine.default_ranks() if point.emulate else 8
            topology = load_topology(point.topo, point.ranks, default_ranks=ranks)
            backend = BACKENDS[point.backend] if point.backend else default_backend()
            # The backend affects a prediction only on the emulated fabric, mainly if it has delays.
            on_sockets = point.transport == TCP
            matters = point.emulate and (point.backend or any(Delays.of(topology)))
            name = backend.name if matters and not on_sockets else ""
            if (point := replace(point, backend=name or None)) in seen:
                continue
            seen.add(point)
            blank = Row(
                source="simulated", rate_mbit=point.emulate, backend=name, transport=point.transport
            )
            if point.emulate:
                blank = replace(blank, note=not_emulated(topology))
                cores = machine.cores()
                topology = emulated(topology, point.emulate, cores, backend.notices, on_sockets)
            algo = options.algo or [Spec("all")]
            sizes = ONE_SIZE if audit else timed_sizes(bool(point.emulate))
            sweep = Sweep(options, registry, point, topology, algo, sizes, blank, audit=audit)
            drawn = reliability.draw_trials(point.fault, topology, trials, options.seed)
            damaged(topology, drawn[-1].faults)  # refuses a topology too large to reroute
            if not audit and (unseen := [f.name for f in drawn[-1].faults if f.on_packets]):
                raise Unsupported(
                    f"the model has no packets, so it cannot predict {unseen[0]}; "
                    "measure it with `arb run`"
                )
            sweeps.append((sweep, drawn))
        study = Study(options, sweeps, is_curve, None if audit else options.within)
        if study.cases > MAX_ROWS:
            raise InputError(
                f"{study.cases} cases are above the limit of {MAX_ROWS}; "
                "name fewer sizes, algorithms or trials"
            )
        return study

    @property
    def cases(self) -> int:
        return sum(len(s.specs) * len(s.counts) * len(trials) for s, trials in self.sweeps)

    def exit_code(self, rows: Sequence[Row]) -> int:
        """Return 1 if a row is wrong, failed, or too slow for `--within`, and otherwise 0.

        Without `--within`, a failed random trial of a reliability curve does not count.
        """
        if self.within:
            return int(not acceptance(list(rows), self.within).passed)
        bad = ("wrong",) if self.is_curve else ("wrong", "failed")
        return int(any(row.status in bad for row in rows))


def if_any_fits(items: Iterable[T], row_of: Callable[[T], Row]) -> Iterator[T]:
    """Yield `items` unchanged, but raise `Unsupported` if the rows of all are `unsupported`.

    Nothing is yielded before the first supported row has been seen.
    """
    rest, held = iter(items), []
    for item in rest:
        held.append(item)
        if row_of(item).status != "unsupported":
            yield from held
            yield from rest
            return
    rows = list(map(row_of, held))
    raise Unsupported(next((row for row in rows if row.algo != VENDOR), rows[0]).note)


def write_run_folder(study: Study, rows: Iterable[tuple[Row, list[Share]]]) -> RunFolder:
    """Write `rows` to a new run folder as they come, and return the folder.

    If all rows are unsupported, raise `Unsupported` and leave no folder behind.
    """
    with ExitStack() as stack:
        writer = RunWriter(study.options, stack)
        folder = writer.folder
        writer.describe(sweep.topology.file for sweep, _ in study.sweeps)
        for row, shares in if_any_fits(rows, lambda each: each[0]):
            case = writer.next_case()
            details = [replace(share, case=case) for share in shares]
            writer.add(replace(row, run=folder.run, case=case), details=details)
        if study.is_curve:
            survival.write_curve(survival.survival(folder.rows), folder.path / CURVE)
        writer.finish(study.exit_code(folder.rows))
    return folder
