"""This module reads the raw samples that a run stores beside its results."""

import io
from collections.abc import Iterator, Sequence

import pandas as pd

from allreduce_bench.bench.results.csv_file import SAMPLE_COLUMNS, read_rows, read_sample_lines
from allreduce_bench.bench.results.folder import SAMPLES
from allreduce_bench.bench.results.sources import Source
from allreduce_bench.results_format import RESULTS

Key = tuple[str, int | None]  # a row's run and case
_KINDS = {column: "category" if column == "phase" else float for column in SAMPLE_COLUMNS}


def case_samples(sources: Sequence[Source], wanted: set[Key]) -> Iterator[tuple[Key, pd.DataFrame]]:
    """Yield the key and the raw samples of each row whose (run, case) key is in `wanted`.

    A row is skipped if its folder has no samples for it. Only the samples that gave the row's time
    are included: those taken after the fault if there are any, or else those of the healthy phase.
    """
    wanted = set(wanted)
    for source in sources:
        path = source.path.with_name(SAMPLES)
        if not wanted or source.path.name != RESULTS or not path.is_file():
            continue
        runs = {row.case: row.run for row in read_rows(source.path, tell=lambda torn: None)}
        if not any((run, case) in wanted for case, run in runs.items()):
            continue
        lines = io.BytesIO(read_sample_lines(path).encode())
        for case, samples in pd.read_csv(lines, names=SAMPLE_COLUMNS, dtype=_KINDS).groupby("case"):
            if (key := (runs.get(int(case), ""), int(case))) in wanted:
                wanted.remove(key)
                after = samples["phase"] == "after"
                yield key, samples[after if after.any() else samples["phase"] == "healthy"]


def launch_medians(samples: pd.DataFrame) -> dict[int, float]:
    """Return the median time of each launch. An iteration's time is that of its slowest rank."""
    slowest = samples.groupby(["launch", "iteration"])["time_us"].max()
    return {int(launch): time for launch, time in slowest.groupby("launch").median().items()}
