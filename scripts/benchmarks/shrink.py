"""Going on after a loss: how soon, and whether it always works. Each rank is a host of its own.

A launch strikes one rank after another, each at a seeded moment amid calls. After each strike the
survivors ask which ranks are lost, shrink their group and go on. Rank 0 holds the store, so it is
never struck.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection

from allreduce_bench.runtime import machine

from .harness import ROOT, Figure, effort, finish, succeeded
from .hosts import Hosts, become, require_namespaces

FAILURES = ("hangs", "wrong results", "wrong answers", "crashes")
HANG = 60  # seconds without the expected word from a rank
LINK_TIMEOUT = 2  # seconds
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Word:
    """What a rank tells the launcher after the first call of each group, or after a wrong one."""

    lost: list[int]  # in the loss before this group
    is_right: bool
    at: float


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)  # from each strike to the next right call


def _rank(host: int, networks: list[str], seed: int, launcher: Connection) -> None:
    import torch
    import torch.distributed as dist

    from allreduce_bench.torch_backend import lost_ranks

    machine.signal_at_parents_death(signal.SIGKILL)
    become(host, networks)
    os.environ["ARB_LINK_TIMEOUT"] = str(LINK_TIMEOUT)
    dist.init_process_group("arb", timeout=timedelta(hours=1))
    lost: list[int] = []
    while True:
        ranks, draw = dist.get_world_size(), random.Random(seed)
        lengths = [int(2 ** draw.uniform(0, 18)) for _ in range(3)]
        try:
            for number in itertools.count():
                data = torch.full([lengths[number % 3]], number * 8 + dist.get_rank())
                dist.all_reduce(data)
                is_right = bool((data == number * 8 * ranks + sum(range(ranks))).all())
                if number == 0 or not is_right:
                    launcher.send(Word(lost, is_right, time.monotonic()))
        except RuntimeError:
            try:
                lost = lost_ranks()
            except dist.DistBackendError:  # this rank's own link is the dark one
                return
            dist.shrink_group(lost)


def _launch(seed: int, ranks: int, strikes: list[str]) -> Outcome:
    hosts, draw, outcome = Hosts(ranks), random.Random(seed), Outcome()
    pipes, processes = {}, {}
    for host in range(ranks):
        pipes[host], far = _FORK.Pipe(duplex=False)
        processes[host] = _FORK.Process(target=_rank, args=(host, hosts.networks, seed, far))
        processes[host].start()
        far.close()

    def hear_all(expected: list[int]) -> float:
        """Return when the last rank ended its new group's first call."""
        words = []
        for pipe in pipes.values():
            if not pipe.poll(HANG):
                raise TimeoutError
            words.append(pipe.recv())
        outcome.counts["wrong results"] += not all(word.is_right for word in words)
        outcome.counts["wrong answers"] += any(word.lost != expected for word in words)
        return max(word.at for word in words)

    try:
        hear_all([])
        for strike in strikes:
            time.sleep(draw.uniform(0, 0.08))
            place = draw.randrange(1, len(pipes))
            victim = [*pipes][place]
            del pipes[victim]
            outcome.counts[strike] += 1
            began = time.monotonic()
            if strike == "kill":
                os.kill(processes[victim].pid, signal.SIGKILL)
            else:
                hosts.darken(victim)
            outcome.seconds.append(hear_all([place]) - began)
    except (TimeoutError, EOFError) as error:
        outcome.counts["hangs" if isinstance(error, TimeoutError) else "crashes"] += 1
        print(f"seed {seed}:", traceback.format_exc(), file=sys.stderr)
    for process in processes.values():
        process.kill()
    for process in processes.values():
        process.join()
    return outcome


def _in_a_fork(seed: int, ranks: int, strikes: list[str]) -> Outcome:
    """A launch moves its process to another namespace, so each gets a process of its own."""
    with ProcessPoolExecutor(1, _FORK) as pool:
        return pool.submit(_launch, seed, ranks, strikes).result()


def _ask(*arguments: object) -> object:
    require_namespaces()
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    done = succeeded(finish(command, 3600, PYTHONPATH=str(ROOT / "scripts"), OMP_NUM_THREADS="1"))
    return json.loads(done.out)


def count_outcomes(launches: int) -> Counter[str]:
    """Return how many strikes of each kind those launches made, and how many of each failure."""
    return Counter(_ask("count", launches))


def _count(launches: int) -> Counter[str]:
    """Each launch goes from six ranks to two, by three kills and a dark link in a seeded order."""
    orders = [random.Random(seed).sample(["kill"] * 3 + ["dark"], 4) for seed in range(launches)]
    with ProcessPoolExecutor(3, _FORK) as pool:  # a dark link is mostly waiting
        outcomes = pool.map(_in_a_fork, range(launches), [6] * launches, orders)
        return sum((outcome.counts for outcome in outcomes), Counter())


def _time(strike: str, launches: int) -> list[float]:
    outcomes = [_in_a_fork(seed, 4, [strike]) for seed in range(launches)]
    if failures := [name for name in FAILURES for each in outcomes if each.counts[name]]:
        raise RuntimeError(f"timed launches had {failures}")
    return [each.seconds[0] for each in outcomes]


def measure() -> Iterator[Figure]:
    seconds = _ask("kill", effort(11, 41))
    median = statistics.median(seconds)
    value = f"{median * 1e3:.0f} ms in the median, {max(seconds) * 1e3:.0f} ms at worst"
    case = "From a kill to the first correct call of the shrunken group, 4 ranks"
    yield Figure(case, "measured", value, "100 ms in the median", median <= 0.1)
    (seconds,) = _ask("dark", 1)
    case = f"The same from a dark link, with `ARB_LINK_TIMEOUT={LINK_TIMEOUT}`"
    yield Figure(case, "emulated", f"{seconds:.1f} s", "", True)
    counts = count_outcomes(launches=50)
    case = f"{counts['kill']} seeded kills and {counts['dark']} dark links during calls"
    value = ", ".join(f"{counts[name]} {name}" for name in FAILURES)
    yield Figure(case, "emulated", value, "none", not any(counts[name] for name in FAILURES))


if __name__ == "__main__":
    import allreduce_bench.torch_backend  # noqa: F401
    from allreduce_bench.runtime.api import torch_build

    torch_build.load()  # once, before the forks
    what, launches = sys.argv[1], int(sys.argv[2])
    print(json.dumps(_count(launches) if what == "count" else _time(what, launches)))
