"""The raw samples beside a run's results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from allreduce_bench.errors import InputError
from allreduce_bench.results.csv_file import read_rows
from allreduce_bench.results.folder import RESULTS, SAMPLE_COLUMNS, SAMPLES
from allreduce_bench.results.sources import Source

Key = tuple[str, int | None]  # a row's run and case


def case_samples(sources: Sequence[Source], wanted: set[Key]) -> Iterator[tuple[Key, pd.DataFrame]]:
    """The samples that each wanted row's time came from: after the fault, if there was one."""
    wanted = set(wanted)
    for source in sources:
        path = source.path.with_name(SAMPLES)
        if source.path.name != RESULTS or not path.is_file():
            continue
        runs = {row.case: row.run for row in read_rows(source.path, tell=lambda torn: None)}
        if not any((run, case) in wanted for case, run in runs.items()):
            continue
        for case, samples in _read(path).groupby("case"):
            if (key := (runs.get(int(case), ""), int(case))) in wanted:
                wanted.remove(key)
                after = samples["phase"] == "after"
                yield key, samples[after if after.any() else samples["phase"] == "healthy"]


def launch_medians(samples: pd.DataFrame) -> dict[int, float]:
    """Each launch's median. A sample is the time of the slowest rank."""
    slowest = samples.groupby(["launch", "iteration"])["time_us"].max()
    return {int(launch): time for launch, time in slowest.groupby("launch").median().items()}


def _read(path: Path) -> pd.DataFrame:
    kinds = {column: "category" if column == "phase" else float for column in SAMPLE_COLUMNS}
    try:
        samples = pd.read_csv(path, usecols=list(kinds), dtype=kinds, encoding="utf-8-sig")
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not as arb wrote it ({cause}); restore or delete it") from None
    return samples.dropna()
