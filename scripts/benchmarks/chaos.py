"""Seeded calls on both APIs, amid mismatches, signals, forks, stops and kills.

An episode is a run of calls on a new group. Any call may fail once its episode has been disturbed,
but one that returns must give the right result, and none may hang.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from .harness import ROOT, Figure, effort

RANKS, CALLS_IN_EPISODE, EPISODES_IN_LAUNCH = 3, 30, 8
TIMEOUT = 600  # seconds: so long that a call which only the timeout ends counts as a hang
HANG = 60  # seconds of one episode
TRANSPORTS = ("shm", "p2p", "tcp", "shm+tcp")
MISMATCHES = ("length", "empty", "type", "operator", "root", "collective", "skip")
ROOTED = ("broadcast", "reduce")
FAILURES = ("wrong results", "hangs", "crashes", "unnoticed mismatches", "unexplained errors")


class Interruption(Exception):
    """What the signal handler raises."""


@dataclass(frozen=True)
class Call:
    number: int
    collective: str
    block: int
    dtype: str
    op: str
    root: int

    def splits(self, rank: int) -> list[int]:
        """Return how many elements `rank` sends to each rank. Each all-to-all has new splits."""
        draw = random.Random(self.number * RANKS + rank)
        return [draw.randint(0, self.block) for _ in range(RANKS)]

    def out_splits(self, rank: int) -> list[int]:
        return [self.splits(sender)[rank] for sender in range(RANKS)]

    def given(self, rank: int) -> Any:
        """The values depend on the call's number, so data from another call shows."""
        import torch

        count = self.block * (1 if self.collective == "allgather" else RANKS)
        if self.collective == "alltoall":
            count = sum(self.splits(rank))
        return (torch.arange(count) % 7 + self.number * 16 + rank).to(getattr(torch, self.dtype))

    def right(self, rank: int) -> Any:
        import torch

        if self.collective == "alltoall":
            return torch.cat([self.given(n).split(self.splits(n))[rank] for n in range(RANKS)])
        inputs = torch.stack([self.given(each) for each in range(RANKS)])
        if self.collective == "broadcast":
            return inputs[self.root]
        if self.collective == "reduce" and rank != self.root:
            return inputs[rank]
        if self.collective == "allgather":
            return inputs.flatten()
        whole = inputs.sum(0).to(inputs.dtype) if self.op == "sum" else inputs.amax(0)
        return whole.view(RANKS, -1)[rank] if self.collective == "reduce_scatter" else whole

    def mistaken(self, how: str) -> "Call":
        if self.collective == "alltoall" and how != "type":
            # An all-to-all refuses wrong lengths without failing the group, so make another
            # mistake.
            how = "collective"
        if how == "root" and self.collective in ROOTED:
            return replace(self, root=(self.root + 1) % RANKS)
        if how == "length":
            return replace(self, block=self.block + 1)
        if how == "empty":
            return replace(self, block=0)
        if how == "type":
            return replace(self, dtype="int32" if self.dtype == "float32" else "float32")
        if how == "operator" and self.collective not in ("allgather", "broadcast"):
            return replace(self, op="max" if self.op == "sum" else "sum")
        if how == "skip":  # it goes on to a later call, which is of another length
            return replace(self, number=self.number + 1, block=2 * self.block)
        other = "allreduce" if self.collective != "allreduce" else "reduce_scatter"
        return replace(self, collective=other)


class ThroughTorch:
    def __init__(self) -> None:
        import torch.distributed as dist

        self.group = dist.new_group(timeout=timedelta(seconds=TIMEOUT), backend="arb")

    def start(self, call: Call, rank: int) -> tuple[Any, Any]:
        """Return the call's output, and a function that waits for it and may be called again."""
        import torch.distributed as dist

        data = call.given(rank)
        op = getattr(dist.ReduceOp, call.op.upper())
        if call.collective == "allreduce":
            return data, dist.all_reduce(data, op, self.group, async_op=True).wait
        if call.collective == "broadcast":
            return data, dist.broadcast(data, call.root, self.group, async_op=True).wait
        if call.collective == "reduce":
            return data, dist.reduce(data, call.root, op, self.group, async_op=True).wait
        if call.collective == "alltoall":
            splits = call.out_splits(rank), call.splits(rank)
            out = data.new_empty(sum(splits[0]))
            return out, dist.all_to_all_single(out, data, *splits, self.group, async_op=True).wait
        if call.collective == "allgather":
            out = data.new_empty(RANKS, call.block)
            return out.view(-1), dist.all_gather([*out], data, self.group, async_op=True).wait
        out, blocks = data.new_empty(call.block), [*data.view(RANKS, call.block)]
        return out, dist.reduce_scatter(out, blocks, op, self.group, async_op=True).wait

    def close(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group(self.group)


class ThroughAllreduce:
    def __init__(self, transport: str) -> None:
        from allreduce_bench import Allreduce

        self.allreduce = Allreduce(transport=transport, timeout=TIMEOUT, cache=8)

    def start(self, call: Call, rank: int) -> tuple[Any, Any]:
        allreduce, data = self.allreduce, call.given(rank)
        if call.collective == "allreduce":
            return data, lambda: allreduce(data, call.op)
        if call.collective == "broadcast":
            return data, lambda: allreduce.broadcast(data, root=call.root)
        if call.collective == "reduce":
            return data, lambda: allreduce.reduce(data, call.op, root=call.root)
        if call.collective == "alltoall":
            sent, received = call.splits(rank), call.out_splits(rank)
            out = data.new_empty(sum(received))
            return out, lambda: allreduce.alltoall(data, out=out, splits=sent, out_splits=received)
        out = data.new_empty(call.block * (RANKS if call.collective == "allgather" else 1))
        if call.collective == "allgather":
            return out, lambda: allreduce.allgather(data, out=out)
        return out, lambda: allreduce.reduce_scatter(data, call.op, out=out)

    def close(self) -> None:
        self.allreduce.close()


class Episode:
    """All ranks draw the same calls, and the same disturbances with the same victims."""

    def __init__(self, seed: int, rank: int, ends_in_a_kill: bool) -> None:
        self.draw, self.rank, self.counts = random.Random(seed), rank, Counter[str]()
        self.ending = "kill" if ends_in_a_kill else self.draw.choice((*MISMATCHES, "signal"))
        self.is_armed = False
        signal.signal(signal.SIGALRM, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        if self.is_armed:
            self.is_armed = False
            raise Interruption

    def play(self) -> Counter[str]:
        from unittest import mock

        from allreduce_bench import ArbError
        from allreduce_bench.runtime import joining

        draw = self.draw
        host = draw.choice([0, 0, self.rank // 2, self.rank])
        with mock.patch.object(joining, "host_name", lambda: str(host)):
            self.is_torch = draw.random() < 0.5
            api = ThroughTorch() if self.is_torch else ThroughAllreduce(draw.choice(TRANSPORTS))
        kinds = [self._draw_call() for _ in range(3)]
        number = 0
        try:
            for number in range(CALLS_IN_EPISODE):
                self._make(api, replace(draw.choice(kinds), number=number))
        except (ArbError, RuntimeError) as error:
            # A peer that is already in the last call may fail the group while this rank is still in
            # an earlier call. In broadcasts and reduces, each other rank can put one more call
            # between the two.
            is_expected = number >= CALLS_IN_EPISODE - RANKS
            if self.ending in MISMATCHES:
                is_expected = is_expected and "differs" in str(error)
            if not is_expected:
                self.counts["unexplained errors"] += 1
                traceback.print_exc()
        api.close()
        return self.counts

    def _draw_call(self) -> Call:
        draw = self.draw
        collective = draw.choice(["allreduce", "reduce_scatter", "allgather", "alltoall", *ROOTED])
        block, dtype = int(2 ** draw.uniform(0, 16)), draw.choice(["float32", "int32"])
        return Call(0, collective, block, dtype, draw.choice(["sum", "max"]), draw.randrange(RANKS))

    def _make(self, api: Any, call: Call) -> None:
        draw = self.draw
        midway = ["fork", "stop", *["signal"] * (6 if self.is_torch else 0)]
        event = draw.choice([*midway, *["none"] * 24])
        if call.number == CALLS_IN_EPISODE - 1:
            event = self.ending
        is_victim, delay = draw.randrange(RANKS) == self.rank, 10 ** draw.uniform(-6, -2.7)
        pause = draw.choice([0.002, 0.02, 0.12])
        self.counts["calls"] += self.rank == 0
        if is_victim and event != "none":
            self.counts["mismatch" if event in MISMATCHES else event] += 1
        if is_victim and event == "fork":
            self._call_in_a_child(api, call)
        if is_victim and event in ("stop", "kill"):
            _strike_soon(event, delay, pause)
        made = call.mistaken(event) if is_victim and event in MISMATCHES else call
        out, wait = api.start(made, self.rank)
        if is_victim and event == "signal":
            if not self._wait_through_a_signal(api, wait, delay):
                return
        else:
            wait()
        if not out.equal(made.right(self.rank)):
            self.counts["wrong results"] += 1
        if event in MISMATCHES:
            # This rank may have finished because its own peers made the same call. It must then
            # fail in its next call.
            if call.collective in ROOTED and not is_victim:
                api.start(replace(call, collective="allreduce"), self.rank)[1]()
            self.counts["unnoticed mismatches"] += 1

    def _wait_through_a_signal(self, api: Any, wait: Any, delay: float) -> bool:
        """Return whether the call has ended. An `Allreduce` that was interrupted has no result."""
        try:
            self.is_armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            wait()
            self.is_armed = False
        except Interruption:
            if not self.is_torch:
                api.allreduce.abort()  # in case the signal came before the call began
                return False
            wait()
        finally:
            self.is_armed = False
        return True

    def _call_in_a_child(self, api: Any, call: Call) -> None:
        from allreduce_bench import ArbError

        if not (child := os.fork()):
            with contextlib.suppress(ArbError, RuntimeError):
                api.start(replace(call, number=1000), self.rank)[1]()
                os._exit(1)
            os._exit(0)
        self.counts["wrong results"] += os.waitpid(child, 0)[1] != 0


def _strike_soon(event: str, delay: float, pause: float) -> None:
    """Have a child stop or kill this process after `delay` seconds, whatever it is doing then."""
    victim = os.getpid()
    if os.fork():
        return
    os.closerange(3, 4096)  # or the victim's connections would outlive it
    time.sleep(delay)
    with contextlib.suppress(ProcessLookupError):
        if os.getppid() == victim:
            os.kill(victim, signal.SIGKILL if event == "kill" else signal.SIGSTOP)
        time.sleep(pause)
        if os.getppid() == victim:
            os.kill(victim, signal.SIGCONT)
    os._exit(0)


def _rank(rank: int, first_seed: int, folder: Path) -> None:
    import faulthandler

    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    counts = Counter[str]()
    for number in range(EPISODES_IN_LAUNCH):
        dist.barrier()
        faulthandler.dump_traceback_later(HANG, exit=True)
        counts += Episode(first_seed + number, rank, number == EPISODES_IN_LAUNCH - 1).play()
        (draft := folder / f"draft{rank}").write_text(json.dumps(counts))
        draft.replace(folder / f"{rank}.json")


def _launch(first_seed: int) -> Counter[str]:
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        children = []
        for rank in range(RANKS):
            if not (child := os.fork()):
                try:
                    _rank(rank, first_seed, Path(name))
                except BaseException:
                    traceback.print_exc()
                    os._exit(2)
                os._exit(0)
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        for file in Path(name).glob("*.json"):
            counts += json.loads(file.read_text())
    counts["kill"] += codes.count(-signal.SIGKILL)  # the victim cannot count that itself
    counts["hangs"] += codes.count(1)  # with which faulthandler ends a rank
    counts["crashes"] += sum(code not in (0, 1, -signal.SIGKILL) for code in codes)
    return counts


def run(calls: int) -> Counter[str]:
    """Make at least that many calls, and count them, the disturbances and the failures."""
    variables = {"PYTHONPATH": str(ROOT / "scripts"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", __name__, str(calls)]
    env = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    return Counter(json.loads(subprocess.check_output(command, env=env)))


def measure() -> Iterator[Figure]:
    counts = run(effort(2000, 10_000))
    events = ", ".join(f"{e} {counts[e]}" for e in ("mismatch", "signal", "fork", "stop", "kill"))
    failures = ", ".join(f"{counts[name]} {name}" for name in FAILURES)
    case = f"{counts['calls']:,} seeded calls on both APIs ({events})"
    yield Figure(case, "measured", failures, "none", not any(counts[name] for name in FAILURES))


if __name__ == "__main__":
    import allreduce_bench.torch_backend  # noqa: F401
    from allreduce_bench.runtime.api import torch_build

    torch_build.load()
    total, seed = Counter[str](), 0
    while total["calls"] < int(sys.argv[1]) and not any(total[name] for name in FAILURES):
        total += _launch(seed)
        seed += EPISODES_IN_LAUNCH
    print(json.dumps(total))
