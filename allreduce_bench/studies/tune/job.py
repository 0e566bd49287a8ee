"""This module runs `arb tune` from start to finish.

It times the library's built-in algorithms, makes tuning rules from the fastest, tests the rules in
fresh launches, and writes the rules that pass.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.results.folder import DEFAULT_PARENT, new_run
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import OUT_OF_PLACE
from allreduce_bench.errors import InputError
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.progress import Progress, no_progress
from allreduce_bench.studies.run.forcing import each_of
from allreduce_bench.studies.run.measurer import Measurer
from allreduce_bench.studies.run.record import RACE, Record, require_resumable
from allreduce_bench.studies.tune import trial
from allreduce_bench.studies.tune.check import Check
from allreduce_bench.studies.tune.evidence import Evidence
from allreduce_bench.studies.tune.files import Files, TuningFolder
from allreduce_bench.studies.tune.findings import Findings
from allreduce_bench.studies.tune.race import AlgorithmRace
from allreduce_bench.studies.tune.rules import Chooser
from allreduce_bench.studies.tune.scope import by_collective
from allreduce_bench.studies.tune.stored import read_evidence
from allreduce_bench.tables import Tell

_MOST_CONTENDED = 0.1  # the share of rows that other programs may disturb without a warning
_ASSUMES_COMMUTATIVE = {"assume_commutative": True}  # in run.json, for --resume


@dataclass(frozen=True)
class Tuning:
    """This is the result of `arb tune`: what it found, and the files that it wrote."""

    findings: Sequence[Findings]  # one for each collective
    folder: TuningFolder
    files: Files
    pending_checks: Sequence[Check]  # the user must start their launches
    runs: Sequence[Path]  # the folders that hold the rows
    launcher: str | None
    notes: Sequence[str]


def tune(
    options: Options,
    allocation: Allocation,
    assume_commutative: bool = False,
    watch: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(no_progress),
) -> Tuning:
    """Time the library's algorithms, make tuning rules from the fastest, and test and write them.

    The measuring is done by the same code as in `arb run`. Testing a rule needs new processes,
    which arb cannot start under an outside launcher such as mpirun. In that case the tests are left
    to the user, and are returned in `pending_checks`.
    """
    require_resumable(options, is_race=True)
    races = each_of(partial(AlgorithmRace, own, allocation) for own in by_collective(options))
    with ExitStack() as stack:
        settings = [setting for race in races for setting in race.settings]
        record = Record(options, settings, stack, repeats=True)
        assume_commutative |= record.folder.info.get(RACE) == _ASSUMES_COMMUTATIVE
        record.folder.describe({RACE: _ASSUMES_COMMUTATIVE if assume_commutative else {}})
        name = races[0].evidence.library.name
        if others := {row.library for row in record.folder.rows} - {name}:
            raise InputError(
                f"--resume: this folder was tuned on {min(others)}, but {name} is loaded"
            )
        choosers = [_chooser(race.backend, race.evidence, assume_commutative) for race in races]
        measurer = Measurer(allocation, record, 1, stack)
        folder = TuningFolder(options.out or record.folder.path)
        with watch() as progress:
            for race, chooser in zip(races, choosers):
                race.run(measurer, chooser, progress)
            proposed = _findings(choosers)
            if not allocation.launcher:
                for race, chooser in zip(races, choosers):
                    for check in Findings(chooser).checks.values():
                        race.check(check, folder.write_for_check(proposed, check.ranks), progress)
        record.finish(0)
    notes = list(dict.fromkeys(note for race in races for note in race.notes))
    cases = len(record.folder.rows)
    if record.contended > _MOST_CONTENDED * cases:
        notes.append(
            f"Other programs took CPU time during {record.contended:,} of {cases:,} cases. That "
            "hides gains, and may fake some; tune again on a quiet machine."
        )
    launcher = allocation.launcher.name if allocation.launcher else None
    return _write(_findings(choosers), folder, [record.folder.path], launcher, notes)


def tune_from_stored(
    runs: Sequence[Path], out: Path | None, assume_commutative: bool, tell: Tell
) -> Tuning:
    """Derive tuning rules from the results of earlier `runs`, and write the tuning files.

    This is `arb tune --from`. It takes no new timings.
    """
    backend, by_kind = read_evidence(runs, tell)
    choosers = [_chooser(backend, evidence, assume_commutative) for evidence in by_kind]
    return _write(_findings(choosers), TuningFolder(out or DEFAULT_PARENT / new_run()), runs)


def _chooser(backend: type[Backend], evidence: Evidence, assume_commutative: bool) -> Chooser:
    def objection(forced: Forced, ranks: int) -> str:
        library = evidence.library
        in_place = any(row.placement != OUT_OF_PLACE for row in evidence.raced[ranks])
        return library.obstacle(in_place) or trial.objection(backend, library, forced, ranks)

    return Chooser(evidence, objection, assume_commutative)


def _findings(choosers: Sequence[Chooser]) -> list[Findings]:
    """Return the findings of each collective for which algorithms could be compared.

    Raise InputError if, for all collectives, no size has a time of both the default and a forced
    algorithm.
    """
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


def _write(
    findings: Sequence[Findings],
    folder: TuningFolder,
    runs: Sequence[Path],
    launcher: str | None = None,
    notes: Sequence[str] = (),
) -> Tuning:
    """Write the tuning files, and return the result of `arb tune`.

    Rules that have passed their test go in the main files. Rules that are still untested go in
    separate files, which the user needs to launch the tests.
    """
    files = folder.write(findings)
    pending = [check for each in findings for check in each.checks.values() if not check.is_done]
    for ranks in {ranks for each in findings for ranks in each.picks}:
        if any(check.ranks == ranks for check in pending):
            folder.write_for_check(findings, ranks)
        else:
            folder.remove_check_files(findings[0].chooser.evidence.library, ranks)
    return Tuning(findings, folder, files, pending, runs, launcher, notes)
