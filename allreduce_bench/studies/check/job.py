"""The work of `arb check`: expand the options into cases, and prove each case's schedule."""

from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.errors import InputError
from allreduce_bench.studies.check.proofs import Checked, checked
from allreduce_bench.studies.offline import Study, if_any_fits
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.progress import Counting, no_counting

MAX_PRINTED, MAX_DRAWN = 32, 6  # cases


@dataclass(frozen=True)
class Proofs:
    study: Study
    cases: list[Checked]

    @property
    def exit_code(self) -> int:
        return self.study.exit_code([case.row for case in self.cases])


def check(
    options: Options,
    trials: int | None,
    steps: bool = False,
    plot: Path | None = None,
    counting: Counting = no_counting,
    export: Path | None = None,
) -> Proofs:
    """Prove the cases that `options` names. This writes nothing.

    `steps` and `plot` say that the schedules will be printed or drawn. The cases then get a size
    that is small enough to read, unless the options name sizes. `export` is the file to which
    the caller will write the schedule.
    """
    study = Study.of(options, trials, audit=True)
    if steps:
        _require_few_schedules(study, "--steps", MAX_PRINTED)
    if plot:
        _require_few_schedules(study, "--plot", MAX_DRAWN)
    if export:
        _require_one_schedule(study, export)
    outputs = {"--csv": options.csv, "--plot": plot, "--export": export}
    require_safe_outputs(outputs, study.options.input_files)
    cases = list(counting(checked(study, shown=steps or bool(plot)), "Proving", study.cases))
    return Proofs(study, list(if_any_fits(cases, lambda case: case.row)))


def _require_one_schedule(study: Study, export: Path) -> None:
    if export.suffix.lower() != ".xml":
        raise InputError(f"--export writes MSCCL's XML, so {export} must end in .xml")
    if study.is_curve or study.cases > 1:
        raise InputError(
            f"--export writes one schedule, and here are {study.cases} cases; name one --algo, and "
            "one size and setting"
        )


def _require_few_schedules(study: Study, flag: str, most: int) -> None:
    if study.is_curve:
        raise InputError(
            f"{flag} shows single schedules, not a survival curve; leave out --trials, and "
            "give the fault one count"
        )
    if study.cases > most:
        raise InputError(
            f"{flag} shows up to {most} cases, and here are {study.cases}; "
            "name one --algo, or fewer sizes and settings"
        )
