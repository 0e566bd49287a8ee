"""Real, seeded faults under Slurm, on the hosts of scripts/cluster."""

import itertools
import random
import re
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from .harness import Figure
from .slurm import CASES, RECOVERING, TIMEOUT, Cluster

FAULTS, HOSTS, EACH = 30, 3, 2
STATES = {"KILL": "died", "STOP": "is frozen", "off": "does not answer", "dark": "is cut off"}


class Trial(NamedTuple):
    ended: bool  # every task, by itself
    correct: bool  # every case
    blamed: bool


def _trial(backend: str, fault: str, seed: int) -> Trial:
    draw = random.Random(seed)
    task = draw.randrange(EACH * (fault == "off"), HOSTS * EACH)  # the first host's loss is apart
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
    return Figure(case, "emulated", value, f"{limit} s", named and seconds <= limit)


def measure() -> Iterator[Figure]:
    yield from map(_lose_the_first_host, RECOVERING)
    kinds = itertools.cycle(itertools.product(STATES, RECOVERING))
    trials = [_trial(backend, fault, seed) for seed, (fault, backend) in zip(range(FAULTS), kinds)]
    ended, correct, blamed = map(sum, zip(*trials))
    case = "Killed and frozen tasks, lost hosts and dark links, on Gloo and Open MPI: "
    for what, count, target in (
        ("jobs that end with no task left", ended, FAULTS),
        ("sweeps with every row correct", correct, FAULTS),
        ("right culprit, and no other", blamed, FAULTS - 1),
    ):
        yield Figure(case + what, "emulated", f"{count} of {FAULTS}", str(target), count >= target)
