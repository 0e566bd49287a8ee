"""Real, seeded faults under Slurm, on the hosts of scripts/cluster."""

import random
import re
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from .harness import Figure, effort
from .slurm import CASES, RECOVERING, TIMEOUT, Cluster

HOSTS, EACH = 3, 2
STATES = {"KILL": "died", "STOP": "is frozen", "off": "does not answer", "dark": "is cut off"}


class Trial(NamedTuple):
    ended: bool  # every task, by itself
    correct: bool  # every case
    blamed: bool


def _trial(backend: str, fault: str, seed: int) -> Trial:
    draw = random.Random(seed)
    first = EACH if fault == "off" else 0  # the loss of the coordinator's host is tried separately
    task = draw.randrange(first, HOSTS * EACH)
    host = f"n{task // EACH + 1}"
    with Cluster(HOSTS) as cluster:
        job = cluster.sweep(backend, HOSTS, EACH)
        cluster.await_rows(job, draw.randint(1, CASES - 6))
        time.sleep(draw.uniform(0, 0.3))
        cluster.strike(fault, host, task)
        ended, rows, output = cluster.await_end(), cluster.rows(), job.output
    correct = len(rows) == CASES and all(row["status"] in ("ok", "recovered") for row in rows)
    who = (
        rf"host {host} \([^;]*\)" if fault.islower() else rf"rank \d+ \({host}, task {task}, cpu\)"
    )
    last = rows[-1]["note"].partition("lost earlier: ")[2]
    named = re.fullmatch(rf"({who}) {STATES[fault]}[^;]*", last)
    culprits = {row["culprit"] for row in rows} - {""}
    blamed = bool(named) and culprits <= {last.partition(" (")[0]}
    if not (ended and correct and blamed):
        print(seed, backend, fault, host, task, culprits, last, output, file=sys.stderr)
    return Trial(ended, correct, blamed)


def _lose_the_first_host(backend: str) -> Figure:
    with Cluster(HOSTS) as cluster:
        job = cluster.sweep(backend, HOSTS, EACH)
        began = time.monotonic()
        cluster.strike("off", "n1")
        cluster.await_end()
        seconds, named = time.monotonic() - began, "coordinator on n1" in job.output
    case = f"From the loss of rank 0's host to the last exit, {backend}, `--timeout {TIMEOUT}s`"
    value, limit = f"{seconds:.1f} s, {'naming' if named else 'not naming'} it", TIMEOUT + 10
    return Figure(case, "emulated", value, f"at most {limit} s", named and seconds <= limit)


def measure() -> Iterator[Figure]:
    backends, kinds, faults = list(RECOVERING), list(STATES), effort(4, 30)
    yield from map(_lose_the_first_host, effort(backends[:1], backends))
    # Any four trials in a row have every kind of fault, and any eight have it on both backends.
    trials = [
        _trial(backends[(seed + seed // 4) % 2], kinds[seed % 4], seed) for seed in range(faults)
    ]
    ended, correct, blamed = (sum(column) for column in zip(*trials))
    case = "Killed and frozen tasks, lost hosts and dark links, on Gloo and Open MPI: "
    for what, count, least in (
        ("jobs that end with no task left", ended, faults),
        ("sweeps with every row correct", correct, faults),
        ("the right culprit, and no other", blamed, faults - faults // 30),
    ):
        target = f"{least} of {faults}"
        yield Figure(case + what, "emulated", f"{count} of {faults}", target, count >= least)
