"""Made-up results for the tests of reports, with times that the tests choose."""

from dataclasses import replace

import numpy as np

from allreduce_bench.bench.results.csv_file import RowWriter
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import compared, timed

PLAIN = Row(
    machine="Test CPU",
    library="Test MPI 1.0",
    source="measured",
    backend="mpi",
    transport="p2p",
    device="cpu",
    topo="full",
    hosts=1,
    ranks=4,
    dtype="float32",
    op="sum",
    bytes=1024,
    mode="isolated",
    status="ok",
)


def row(algo="ring", time=100.0, margin=0.01, **columns):
    """One launch whose interval is ±margin."""
    samples = [time * (1 - margin), *[time] * 4, time * (1 + margin)]
    return replace(timed(replace(PLAIN, algo=algo, **columns), [samples]), **columns)


def save(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as stream:
        writer = RowWriter(stream)
        for one in rows:
            writer.add(one)
    return path


def run_folder(path, times, launches=4, noise=0.02, seed=0, pace=1, **columns):
    """A run of `times`, by (algo, bytes), vendor first. Each launch is off by its own factor.

    `pace` has one more for each launch, which all its cases share.
    """
    random, folder, vendors = np.random.default_rng(seed), RunFolder.create(path), {}
    for case, ((algo, size), time) in enumerate(times.items()):
        each = time * random.lognormal(0, noise, (launches, 1, 1)) * np.reshape(pace, (-1, 1, 1))
        by_rank = each * random.lognormal(0, 0.002, (launches, 8, 2))
        one = replace(PLAIN, run=folder.run, case=case, algo=algo, bytes=size, **columns)
        one = timed(one, by_rank.max(axis=2))
        if algo == "vendor":
            vendors[size] = one
        samples = [(case, *place, "healthy", value) for place, value in np.ndenumerate(by_rank)]
        folder.add(compared(one, vendors.get(size)), samples)
    folder.close()
    return folder.path
