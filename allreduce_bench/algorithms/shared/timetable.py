"""Decide in which step each chunk of a `forest` crosses each edge of its tree.

A plain pipeline leaves links idle while it fills and drains. Here each link carries, in every step,
as many chunks as its bandwidth allows, and takes the most urgent of those that are ready. So a link
that would wait for a late chunk works ahead on later ones. This is list scheduling.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace
from typing import NamedTuple

import numpy as np

from allreduce_bench.schedule.steps import Ints
from allreduce_bench.topology.packing import Packer, SpanningTree

# The first transfers of all chunks fall due within this share of the call. Being early with them
# keeps data waiting at the busiest links.
_DUE_WITHIN = 0.5


class Timetable(NamedTuple):
    """A timetable cuts the vector into equal chunks, and lists the transfers that move them."""

    chunks: int  # of all trees together
    idle_share: float  # the part of the steps for which even the busiest link is idle
    # The arrays have one entry per transfer, in the order of the steps.
    step: Ints
    chunk: Ints
    is_copy: Ints
    src: Ints  # an index into the overlay's members, as is `dst`
    dst: Ints


@dataclass(slots=True)
class _Job:
    """A job moves a chunk over one arc of its tree, or over several arcs in the same step."""

    is_copy: bool
    arcs: list[int]
    links: tuple[int, ...]
    following: list[int] = field(default_factory=list)  # the jobs that wait for this one
    waits: int = 0  # how many jobs this one waits for
    chain: int = 1  # how many jobs the longest chain from this one has


def timetable(
    packer: Packer, trees: list[SpanningTree], chunks: int, most_steps: float
) -> Timetable:
    """Return the step in which each chunk crosses each edge of `trees`.

    Each tree carries `chunks` chunks, and those of tree i are numbered from i·`chunks` on. A step
    is made long enough that the busiest link has at most `most_steps` steps of work.
    """
    jobs = [_jobs(packer, tree) for tree in trees]
    # In a reduce, the links into the root must be busy until the last step. To achieve that, plan
    # the jobs in reverse order, and then reverse the steps.
    is_backwards = packer.only_root is not None and packer.up
    if is_backwards:
        jobs = list(map(_backwards, jobs))
    load = packer.load_of(trees) * chunks
    busiest = packer.busiest(load)
    longest = max((job.chain for own in jobs for job in own), default=1)
    # A chunk should cross even the slowest link in one step, unless that leaves too few steps.
    slowest = float(packer.slowness[load > 0].max(initial=1))
    if any(len(job.arcs) > 1 for own in jobs for job in own):
        slowest *= 2  # jobs of several arcs fit together better where a step has room for two
    length = max(min(slowest, busiest / longest), busiest / most_steps, 1.0)
    takes = (packer.slowness / length).tolist()
    step, chunk, number = _in_order(jobs, chunks, takes, busiest / length)
    idle_share = 1 - busiest / length / int(step[-1] + 1) if len(step) else 0.0
    if is_backwards:
        step, chunk, number = step.max(initial=0) - step[::-1], chunk[::-1], number[::-1]

    # Turn each job of each chunk into one transfer for each of the job's arcs.
    every = [job for own in jobs for job in own]
    widths = np.array([len(job.arcs) for job in every], np.int64)
    arcs = np.array([arc for job in every for arc in job.arcs], np.int64)
    is_copy = np.array([job.is_copy for job in every], np.int64)
    index = np.cumsum([0, *map(len, jobs)])[chunk // chunks] + number  # into `every`
    row = np.repeat(np.arange(len(index)), widths[index])
    offset = np.cumsum(widths)[index] - np.cumsum(widths[index])
    arc = arcs[np.arange(len(row)) + offset[row]]
    tails = packer.overlay.pairs.ravel()
    transfers = step[row], chunk[row], is_copy[index[row]], tails[arc], tails[arc ^ 1]
    return Timetable(chunks * len(trees), idle_share, *transfers)


def _jobs(packer: Packer, tree: SpanningTree) -> list[_Job]:
    """Return the sends that take one chunk through `tree`, each after those that it waits for."""
    overlay, tails = packer.overlay, packer.tails
    arcs = packer.centred(tree).arcs if packer.up and packer.down else tree.arcs
    children = defaultdict(list)
    for arc in arcs:
        children[tails[arc]].append(arc)
    jobs: list[_Job] = []
    into: dict[int, list[int]] = defaultdict(list)  # the jobs that bring each member its value

    def new_job(is_copy: bool, together: list[int]) -> int:
        job = _Job(is_copy, together, tuple(n for arc in together for n in overlay.routes[arc]))
        for arc in together:
            for earlier in into[tails[arc]]:
                jobs[earlier].following.append(len(jobs))
                job.waits += 1
        jobs.append(job)
        return len(jobs) - 1

    if packer.up:
        for parent in reversed(children):
            upward = [arc ^ 1 for arc in children[parent]]
            # A helper adds only what arrives in one step.
            groups = [[arc] for arc in upward] if parent < overlay.ranks else [upward]
            into[parent] = [new_job(False, together) for together in groups]
    if packer.down:
        for arc in arcs:
            into[tails[arc ^ 1]] = [new_job(True, [arc])]
    for job in reversed(jobs):
        job.chain += max((jobs[later].chain for later in job.following), default=0)
    return jobs


def _backwards(jobs: list[_Job]) -> list[_Job]:
    """Return copies of `jobs` with every dependency reversed: if B waited for A, A waits for B."""
    turned = [_Job(job.is_copy, job.arcs, job.links, waits=len(job.following)) for job in jobs]
    for number, job in enumerate(jobs):
        for later in job.following:
            turned[later].following.append(number)
            turned[later].chain = max(turned[later].chain, turned[number].chain + 1)
    return turned


def _in_order(jobs: list[list[_Job]], chunks: int, takes: list[float], least_steps: float) -> Ints:
    """Give every job of every chunk a step. Return three rows: step, chunk and job number.

    `jobs` has a list for each tree, and a job's number is its index in that list. `takes` gives the
    steps that a chunk takes on each link. `least_steps` is how many steps of work the busiest link
    has. This loop takes much of the planning time.
    """
    trees, busy_until = len(jobs), [0.0] * len(takes)
    jobs_of = [own for own in jobs for _ in range(chunks)]
    waits = [[job.waits for job in own] for own in jobs_of]
    ready = [
        (chunk, n) for chunk, own in enumerate(waits) for n, left in enumerate(own) if not left
    ]
    # The trees' chunks fall due in turn. A job is more urgent if a longer chain must follow it.
    spacing = _DUE_WITHIN * least_steps / len(waits)
    due = [(turn * trees + tree) * spacing for tree in range(trees) for turn in range(chunks)]
    queues: dict[tuple[int, ...], list[tuple[float, int, int]]] = defaultdict(list)  # by route
    scheduled: list[int] = []
    step = 0
    while ready or queues:
        for chunk, number in ready:
            job = jobs_of[chunk][number]
            heappush(queues[job.links], (due[chunk] - job.chain, chunk, number))
        ready, end = [], step + 1 - 1e-9
        heads = [queue[0] for queue in queues.values()]
        heapify(heads)
        while heads:
            _, chunk, number = heads[0]
            job = jobs_of[chunk][number]
            if not _has_room(job, busy_until, end):
                heappop(heads)
                continue
            for link in job.links:
                busy = busy_until[link]
                busy_until[link] = (busy if busy > step else step) + takes[link]
            scheduled += step, chunk, number
            left = waits[chunk]
            for later in job.following:
                left[later] -= 1
                if not left[later]:
                    ready.append((chunk, later))
            heappop(queue := queues[job.links])
            if queue:
                heapreplace(heads, queue[0])
            else:
                heappop(heads)
                del queues[job.links]
        step += 1
    return np.array(scheduled, np.int64).reshape(-1, 3).T


def _has_room(job: _Job, busy_until: list[float], end: float) -> bool:
    """Return whether the links of `job` become free before the step's `end`."""
    if len(job.arcs) > 1:
        # A job of several arcs would starve if it waited until all its links had room at once.
        return math.fsum([busy_until[link] for link in job.links]) / len(job.links) <= end
    for link in job.links:  # noqa: SIM110 (a generator would take twice as long)
        if busy_until[link] > end:
            return False
    return True
