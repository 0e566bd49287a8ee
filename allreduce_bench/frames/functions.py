"""This module defines `run`, `simulate`, `check` and `read_results` for `allreduce_bench`.

Each function imports the code that does its work only when it is called. So a program that merely
says `from allreduce_bench import *` loads neither pandas nor the benchmark.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from allreduce_bench.errors import ArbError, InputError, as_public

if TYPE_CHECKING:
    from pandas import DataFrame

    from allreduce_bench.bench.results.row import Row

PathName = str | os.PathLike[str]


def run(**keys: Any) -> "DataFrame":
    """Time algorithms and the library's own collective on this machine, as `arb run` does.

    The keywords are the keys of a config file, such as `algo`, `ranks` and `sizes`. Give a list to
    measure several values. `algo` also takes functions that are marked `@algorithm`. No folder is
    written unless `out` names one.

    Return a DataFrame with a row for each case, and the columns of results.csv. Raise ArbError if
    the run cannot start or go on; the error's `results` then has the rows that were finished.
    """
    from allreduce_bench.frames.keywords import options_from
    from allreduce_bench.frames.process import run_in_new_process

    with _scratch_folder() as scratch:
        outcome = run_in_new_process(options_from("run", keys, scratch), scratch)
    if outcome.error:
        outcome.error.results = _frame(outcome.rows)
        raise outcome.error
    return _frame(outcome.rows)


def simulate(*, trials: int | None = None, **keys: Any) -> "DataFrame":
    """Predict the times of algorithms from the cost model, as `arb sim` does.

    The keywords and the returned DataFrame are those of `run`. `trials` is how many times random
    faults are drawn.
    """
    from allreduce_bench.frames.keywords import options_from
    from allreduce_bench.frames.notes import tell_folder
    from allreduce_bench.render.tracing import print_critical_paths, save_trace
    from allreduce_bench.studies.sim import job
    from allreduce_bench.studies.tracing import Tracer

    _refuse("simulate", resume=keys.get("resume"))
    with _scratch_folder() as scratch:
        options = options_from("simulate", keys, scratch)
        tracer = Tracer(options)
        try:
            folder = job.simulate(options, _trial_count(trials), tracer).folder
        finally:
            save_trace(tracer)
        print_critical_paths(tracer, to_stderr=True)
        tell_folder(folder.path, scratch)
    return _frame(folder.rows)


def check(*, trials: int | None = None, **keys: Any) -> "DataFrame":
    """Prove that algorithms' schedules are correct, as `arb check` does, and return a DataFrame.

    The keywords are those of `simulate`, apart from `replay`, `trace` and `explain`. A proved case
    has the `status` "ok", or "recovered" after a fault. A wrong schedule raises no error: its
    `status` is "wrong", and its `note` says why.
    """
    from allreduce_bench.frames.keywords import options_from
    from allreduce_bench.frames.notes import tell_folder
    from allreduce_bench.studies.check import job
    from allreduce_bench.studies.offline import write_run_folder

    _refuse("check", resume=keys.get("resume"))
    with _scratch_folder() as scratch:
        options = options_from("check", keys, scratch)
        _refuse("check", replay=options.replay, trace=options.trace, explain=options.explain)
        proofs = job.check(options, _trial_count(trials))
        folder = write_run_folder(proofs.study, ((case.row, []) for case in proofs.cases))
        tell_folder(folder.path, scratch)
    return _frame(folder.rows)


def read_results(
    *paths: PathName | Iterable[PathName],
    ranks: int | None = None,
    in_place: bool = False,
    label: str | None = None,
    collective: str | Iterable[str] = (),
) -> "DataFrame":
    """Read run folders, results files, and logs of nccl-tests, OSU and IMB, as `arb report` does.

    Return a DataFrame of the rows as they were stored: repeated launches of a case are not merged.
    The keywords supply facts that a log may lack, such as its rank count. They mean the same as the
    flags of `arb report`.
    """
    from allreduce_bench.bench.results.importers.log import Hints
    from allreduce_bench.bench.results.sources import find_sources
    from allreduce_bench.collectives import COLLECTIVES
    from allreduce_bench.frames.keywords import items_of
    from allreduce_bench.frames.table import with_plain_types
    from allreduce_bench.render.terminal import tell
    from allreduce_bench.studies.options import parse_collectives
    from allreduce_bench.studies.report import read_launches

    named = [item for path in paths for item in items_of(path)]
    if not named or not all(isinstance(item, str | os.PathLike) for item in named):
        raise InputError("read_results takes the paths of run folders, results files or logs")
    if ranks is not None:
        ranks = _whole_number("ranks", ranks, most=1 << 30)
    texts = map(str, items_of(collective))
    names = list(dict.fromkeys(name for text in texts for name in parse_collectives(text)))
    hints = Hints(ranks, in_place, label, tuple(COLLECTIVES[name] for name in names))
    files = [Path(item).expanduser() for item in named]
    with _raising_arb_errors():
        frame = read_launches(find_sources(files), hints, tell, files[0])
    if names:
        frame = frame[frame["collective"].isin(names)].reset_index(drop=True)
    return with_plain_types(frame)


def _frame(rows: Sequence["Row"]) -> "DataFrame":
    """Return the DataFrame of new rows, and point out on stderr any that are wrong or failed."""
    from allreduce_bench.bench.results.frame import from_rows
    from allreduce_bench.frames.notes import tell_bad_rows
    from allreduce_bench.frames.table import with_plain_types

    tell_bad_rows(rows)
    return with_plain_types(from_rows(rows))


def _refuse(caller: str, **keys: Any) -> None:
    for key, value in keys.items():
        if value:
            raise InputError(f"{caller} has no use for {key}; leave it out")


def _trial_count(trials: int | None) -> int | None:
    from allreduce_bench.studies.reliability import MAX_TRIALS

    return None if trials is None else _whole_number("trials", trials, MAX_TRIALS)


def _whole_number(key: str, value: Any, most: int) -> int:
    if not str(value).isdecimal() or not 1 <= int(value) <= most:
        raise InputError(f"{key} must be a whole number from 1 to {most:,}, not {value!r}")
    return int(value)


@contextmanager
def _raising_arb_errors() -> Iterator[None]:
    try:
        yield
    except (ArbError, OSError) as error:
        raise as_public(error) from None


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a private folder, and remove it afterwards."""
    with _raising_arb_errors(), tempfile.TemporaryDirectory(prefix="arb-") as folder:
        yield Path(folder)
