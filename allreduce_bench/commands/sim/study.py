"""`arb sim`: from options to simulated rows, and into the run folder."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from allreduce_bench import __version__
from allreduce_bench.commands import reliability
from allreduce_bench.commands.options import Options, Point
from allreduce_bench.commands.reliability import Trial
from allreduce_bench.commands.sim.forecast import Forecast
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.faults.spec import damaged
from allreduce_bench.model.emulation import FabricCosts, emulated
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results import survival
from allreduce_bench.results.csv_file import RowWriter, output
from allreduce_bench.results.folder import RunFolder
from allreduce_bench.results.row import Row
from allreduce_bench.results.statistics import compared
from allreduce_bench.specs import Spec
from allreduce_bench.system.machine import cores
from allreduce_bench.topology.graph import GB, Topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.rates import cost_values, format_value

MAX_ROWS = 200_000
# Points that differ only in these are one to the model.
_NO_BACKEND: dict[str, Any] = {"backend": None, "device": None, "transport": "", "mode": "isolated"}


@dataclass(frozen=True)
class Scene:
    """One point of the sweep, checked and ready to simulate."""

    point: Point
    topology: Topology
    algorithms: list[Spec]
    sizes: list[int]
    trials: list[Trial]

    @property
    def cases(self) -> int:
        return len(self.algorithms) * len(self.sizes) * len(self.trials)


@dataclass(frozen=True)
class Study:
    options: Options
    registry: Registry
    scenes: list[Scene]
    is_curve: bool

    @staticmethod
    def of(options: Options, trials: int | None = None) -> "Study":
        """Refuses whatever is wrong with the options before anything is simulated."""
        is_curve = any(reliability.is_curve(point.fault, trials) for point in options.points)
        if trials and not is_curve:
            raise InputError("--trials repeats random faults; add one, as --fault cut:link=random")
        registry, scenes = Registry.load(options.plugin), []
        for point in dict.fromkeys(replace(point, **_NO_BACKEND) for point in options.points):
            # An emulated run is predicted with the rank count that `arb run` would choose.
            default_ranks = min(8, max(2, cores())) if point.emulate else 8
            topology = load_topology(point.topo, point.ranks, default_ranks=default_ranks)
            if point.emulate:
                topology = emulated(topology, point.emulate, cores())
            algorithms = registry.expand(options.algo or [Spec("all")], topology)
            sizes = options.sizes_for(point, emulated=bool(point.emulate))
            drawn = reliability.draw_trials(point.fault, topology, trials, options.seed)
            damaged(topology, drawn[-1].faults)  # refuses a topology too large to reroute
            scenes.append(Scene(point, topology, algorithms, sizes, drawn))
        study = Study(options, registry, scenes, is_curve)
        if study.cases > MAX_ROWS:
            raise InputError(
                f"{study.cases} cases are above the limit of {MAX_ROWS}; "
                "name fewer sizes, algorithms or trials"
            )
        return study

    @property
    def cases(self) -> int:
        return sum(scene.cases for scene in self.scenes)

    @property
    def notes(self) -> list[str]:
        """What to tell the user above the table."""
        if all(point.mode == "isolated" for point in self.options.points):
            return []
        return ["The model times one call by itself, so --mode stream is simulated as isolated."]

    def rows(self) -> Iterator[Row]:
        for scene in self.scenes:
            contests = [
                [self._forecast(scene, a, n) for a in scene.algorithms] for n in scene.sizes
            ]
            first = next((str(a) for a in scene.algorithms if a.name != VENDOR), None)
            for trial in scene.trials:
                left = damaged(scene.topology, trial.faults)
                for contest in contests:
                    rows = [f.after(trial, left) if trial.fault else f.healthy for f in contest]
                    baseline = next((row for row in rows if row.algo == first), None)
                    yield from (compared(row, baseline) for row in rows)

    def record(self, rows: Iterable[Row]) -> RunFolder:
        """Write `rows` as they come. If all are unsupported, raise and leave nothing behind."""
        options, folder = self.options, RunFolder.create(self.options.out)
        with ExitStack() as stack:
            stack.callback(folder.discard_if_empty)
            folder.describe({"command": sys.argv, "versions": {"arb": __version__}})
            files = (options.config, *options.plugin, *(s.topology.file for s in self.scenes))
            for file in filter(None, dict.fromkeys(files)):
                folder.keep(file)
            writer = None
            for case, row in enumerate(_if_any_fits(rows)):
                if options.csv and not writer:
                    writer = RowWriter(stack.enter_context(output(options.csv)))
                folder.add(row := replace(row, run=folder.run, case=case))
                if writer:
                    writer.add(row)
        if self.is_curve:
            points = survival.survival(folder.rows)
            survival.write_curve(points, folder.path / "reliability.csv")
        return folder

    def failed(self, rows: Iterable[Row]) -> bool:
        """Whether a case failed. The trials of a curve are meant to, now and then."""
        return not self.is_curve and any(row.status == "failed" for row in rows)

    def _forecast(self, scene: Scene, spec: Spec, size: int) -> Forecast:
        point, topology, itemsize = scene.point, scene.topology, ITEMSIZE[scene.point.dtype]
        blank = Row(
            label=self.options.label,
            machine=_parameters(topology),
            library=f"arb {__version__} model",
            source="simulated",
            rate_mbit=point.emulate,
            topo=topology.name,
            ranks=topology.ranks,
            algo=str(spec),
            dtype=point.dtype,
            op=point.op,
            bytes=size,
            mode=point.mode,
        )
        planner = functools.partial(
            self.registry.plan, spec, count=size // itemsize, itemsize=itemsize
        )
        return Forecast(blank, topology, planner)


def _parameters(topology: Topology) -> str:
    """The simulated machine is its parameters, written as in a topology's spec."""
    costs, rates = topology.costs, topology.bandwidth / GB
    ends = dict.fromkeys(f"{end(rates):.4g}" for end in (min, max) if len(rates))
    parts = [
        f"link={'..'.join(ends)}" if ends else "",
        *(
            f"{key}={format_value(key, value)}"
            for key, value in cost_values(costs).items()
            if value
        ),
        f"cores={costs.cores:g}" if isinstance(costs, FabricCosts) else "",
    ]
    return ",".join(filter(None, parts))


def _if_any_fits(rows: Iterable[Row]) -> Iterator[Row]:
    """The same rows, with the unsupported ones at the start held back until another follows."""
    rest, held = iter(rows), []
    for row in rest:
        held.append(row)
        if row.status != "unsupported":
            yield from held
            yield from rest
            return
    raise Unsupported(next((row.note for row in held if row.algo != VENDOR), held[0].note))
