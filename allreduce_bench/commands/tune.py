"""`arb tune`"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.results.folder import DEFAULT_PARENT, ENV, new_run
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import OUT_OF_PLACE
from allreduce_bench.commands.flags import FLAGS, TRACING, LaunchedCommand, flags
from allreduce_bench.render.tune import print_summary
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import is_forced
from allreduce_bench.render import cells
from allreduce_bench.render.progress import progress_bar
from allreduce_bench.studies.launched import start
from allreduce_bench.studies.options import Options, load_options
from allreduce_bench.studies.run.forcing import each_of
from allreduce_bench.studies.run.measurer import Measurer
from allreduce_bench.studies.run.record import RACE, Record, require_resumable
from allreduce_bench.studies.tune import trial
from allreduce_bench.studies.tune.check import Check
from allreduce_bench.studies.tune.evidence import YARDSTICK, Evidence
from allreduce_bench.studies.tune.files import TuningFolder
from allreduce_bench.studies.tune.findings import Findings
from allreduce_bench.studies.tune.race import LAUNCHES, Race
from allreduce_bench.studies.tune.rules import Chooser
from allreduce_bench.studies.tune.scope import by_collective
from allreduce_bench.studies.tune.stored import read_evidence

_FEW = 0.1  # of the rows
_ASSUMES = {"assume_commutative": True}


@click.command("tune", cls=LaunchedCommand)
@flags(*(name for name in FLAGS if name not in (*TRACING, "size-classes")))
@click.option("--resume", metavar="DIR", help="Go on with the race in this folder.")
@click.option(
    "--from", "stored", is_flag=True, help="Take the rows of the RUNs, and measure nothing."
)
@click.option(
    "--assume-commutative",
    is_flag=True,
    help="Also write rules that are wrong for non-commutative operators.",
)
@click.argument("paths", nargs=-1, type=Path, metavar="[RUN...]")
def command(stored: bool, paths: tuple[Path, ...], assume_commutative: bool, **given: Any) -> int:
    """Race the library's own algorithms, and write those that hold as tuning.env.

    Off the fabric, sizes default to 4..64M:4. A rule must hold in both modes. --runs is the
    number of launches behind each rule, by default 3.

    \b
    arb tune --backend mpi --ranks 4 --out tuned && . tuned/tuning.env
    mpirun arb tune --out tuned-64
    arb tune --from tuned-64 tuned-128 --out tuned
    """

    def read() -> Options:
        options = load_options(given)
        if options.trace or options.explain:
            raise InputError("a race has no timelines; leave trace and explain to `arb run`")
        if options.size_classes:
            raise InputError("a race has no size classes; leave size_classes to `arb run`")
        if stored != bool(paths):
            raise InputError("name the runs after --from, as `arb tune --from RUN… --out DIR`")
        if stored and (unused := [*options.flags, *filter(given.get, ("csv", "resume"))]):
            raise InputError(
                f"--from measures nothing, so --{unused[0].replace('_', '-')} has no use"
            )
        return options

    body = partial(_merge, paths) if stored else _race
    return start(read, partial(body, assume_commutative), given["resume"])


def _chooser(backend: type[Backend], evidence: Evidence, assume_commutative: bool) -> Chooser:
    def objection(forced: Forced, ranks: int) -> str:
        library = evidence.library
        in_place = any(row.placement != OUT_OF_PLACE for row in evidence.raced[ranks])
        return library.obstacle(in_place) or trial.objection(backend, library, forced, ranks)

    return Chooser(evidence, objection, assume_commutative)


def _race(assume_commutative: bool, options: Options, allocation: Allocation) -> int:
    require_resumable(options, is_race=True)
    races = each_of(partial(Race, own, allocation) for own in by_collective(options))
    with ExitStack() as stack:
        settings = [setting for race in races for setting in race.settings]
        record = Record(options, settings, stack, repeats=True)
        assume_commutative |= record.folder.info.get(RACE) == _ASSUMES
        record.folder.describe({RACE: _ASSUMES if assume_commutative else {}})
        name = races[0].evidence.library.name
        if others := {row.library for row in record.folder.rows} - {name}:
            raise InputError(f"--resume: the race was on {min(others)}, but {name} is loaded")
        choosers = [_chooser(race.backend, race.evidence, assume_commutative) for race in races]
        measurer, rows = Measurer(allocation, record, 1, stack), record.folder.path
        folder = TuningFolder(options.out or rows)
        with progress_bar(None) as progress:
            for race, chooser in zip(races, choosers):
                race.run(measurer, chooser, progress)
            every = _findings(choosers)
            for race, chooser in () if allocation.launcher else zip(races, choosers):
                for check in Findings(chooser).checks.values():
                    race.check(check, folder.write_for_check(every, check.ranks), progress)
        record.finish(0)
    notes = list(dict.fromkeys(note for race in races for note in race.notes))
    if (busy := record.contended) > _FEW * (cases := len(record.folder.rows)):
        notes.append(
            f"Other programs took CPU time during {busy:,} of {cases:,} cases. That hides "
            "gains, and may fake some; tune again on a quiet machine."
        )
    launcher = allocation.launcher.name if allocation.launcher else None
    _conclude(_findings(choosers), folder, [rows], launcher, notes, options.csv != "-")
    return 0


def _merge(
    paths: Sequence[Path], assume_commutative: bool, options: Options, allocation: Allocation
) -> int:
    backend, every = read_evidence(paths, partial(click.echo, err=True))
    choosers = [_chooser(backend, evidence, assume_commutative) for evidence in every]
    folder = TuningFolder(options.out or DEFAULT_PARENT / new_run())
    _conclude(_findings(choosers), folder, paths)
    return 0


def _findings(choosers: Sequence[Chooser]) -> list[Findings]:
    """For each collective that had a race."""
    if not (every := [findings for findings in map(Findings, choosers) if findings.picks]):
        rows = (row for c in choosers for raced in c.evidence.raced.values() for row in raced)
        cause = next((row.note for row in rows if row.status == "unsupported"), "") or (
            "that takes two ranks, some elements for each, and an algorithm that does not fall "
            "back. Rows with faults, groups or a replay, or under other rules, do not count"
        )
        raise InputError(
            "no size has a correct time of both the default and one of the library's own "
            f"algorithms: {cause}"
        )
    return every


def _conclude(
    every: Sequence[Findings],
    files: TuningFolder,
    runs: Sequence[Path],
    launcher: str | None = None,
    notes: Sequence[str] = (),
    shown: bool = True,
) -> None:
    written, folder = files.write(every), files.path
    if shown:
        print_summary(every, written, folder, notes)
    due = [check for each in every for check in each.checks.values() if not check.is_done]
    for ranks in {ranks for each in every for ranks in each.picks}:
        if any(check.ranks == ranks for check in due):
            files.write_for_check(every, ranks)
        else:
            files.remove_check_files(every[0].chooser.evidence.library, ranks)
    if due:
        lines = _checking(due, files, runs, launcher, every[0].chooser.assume_commutative)
        click.echo(
            "\nTo check them in fresh launches, and write those that hold:",
            err=not shown,
        )
        click.echo("".join(f"  {line}\n" for line in lines), nl=False, err=not shown)
    if files.earlier:
        click.echo(f"The files that these replace are kept in {files.earlier}", err=True)
    click.echo(f"Written: {folder / ENV}", err=True)


def _checking(
    checks: Sequence[Check],
    files: TuningFolder,
    runs: Sequence[Path],
    launcher: str | None,
    assumes: bool,
) -> Iterator[str]:
    folder = files.path
    yield f"for i in {' '.join(map(str, range(1, LAUNCHES + 1)))}; do"
    for check in checks:
        rows = [row for row in check.evidence.raced[check.ranks] if is_forced(row.algo)]
        first, words = rows[0], ["arb", "run", "--algo", YARDSTICK, "--ranks", str(check.ranks)]
        for column in (
            "backend",
            "device",
            "topo",
            "mode",
            "collective",
            "dtype",
            "op",
            "transport",
        ):
            values = ",".join(dict.fromkeys(getattr(row, column) for row in rows))
            words += [f"--{column}", values] * bool(values)
        words += ["--out-of-place"] * (first.placement == OUT_OF_PLACE)
        words += ["--emulate", f"{first.rate_mbit:g}mbit"] if first.rate_mbit else ["--no-emulate"]
        words += ["--sizes", ",".join(map(cells.size, check.sizes)), "--label", check.label]
        before = launcher or ("mpirun" if (first.hosts or 1) > 1 else "")
        run = f"{before} … " * bool(before) + shlex.join([*words, "--out", str(folder / "check")])
        yield f"  {run}"
        yield f"  (. {shlex.quote(str(files.check_env(check.ranks)))}; {run})"
    yield "done"
    again = ["arb", "tune", "--from", *map(str, [*runs, folder / "check"]), "--out", str(folder)]
    yield shlex.join(again + ["--assume-commutative"] * assumes)
