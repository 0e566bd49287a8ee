"""What validation adds to a real case, in plain copies of its buffer."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .harness import LIMIT, ROOT, Figure, Unavailable, effort

SIZE = 1 << 30
TARGETS = {"float32": 15, "float16": None, "bfloat16": None, "int32": None}  # copies per pattern


def measure() -> Iterator[Figure]:
    from allreduce_bench.bench.measure.inputs import patterns

    for dtype in effort(["float32"], list(TARGETS)):
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.validation", dtype, folder]
            done = subprocess.run(
                command, cwd=ROOT / "scripts", capture_output=True, text=True, timeout=LIMIT
            )
        if done.returncode == 2:  # refused, as for want of memory
            raise Unavailable(done.stderr.strip().splitlines()[-1])
        if done.returncode:
            raise RuntimeError(f"exit code {done.returncode}:\n{done.stderr}")
        case, target = f"Validating 1 GiB of {dtype} on 2 ranks", TARGETS[dtype]
        goal = f"at most {target}×" if target else ""
        copy, setup, fills, checks = json.loads(done.stdout.splitlines()[-1])
        # `vendor` and `ring` take turns. The first to ask pays for the inputs and the reference,
        # as a case alone would, and for poisoning the other's scratch too.
        kinds = len(patterns(dtype))
        assert len(fills) == len(checks) == 2 * (kinds + 1)
        seconds = sum(fills[::2] + checks[::2])
        ratio = seconds / kinds / copy
        value = (
            f"{ratio:.1f}× a copy for each pattern ({seconds:.2f} s in all, a copy {copy:.3f} s; "
            f"allocating and touching the buffers first took {setup:.1f} s)"
        )
        yield Figure(case, "measured", value, goal, not target or ratio <= target)


def _timed(function: Callable, seconds: list[float]) -> Callable:
    def timed(*arguments: object, **options: object) -> object:
        began = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return result

    return timed


def _copy() -> float:
    """Between warm buffers, with the memory bus to itself."""
    from allreduce_bench.runtime.buffers import Buffer

    source, target, seconds = Buffer.allocate(SIZE), Buffer.allocate(SIZE), []
    source.poison()
    for _ in range(10):
        _timed(target.copy_from, seconds)(source)
    return statistics.median(seconds[1:])


def _run(dtype: str, folder: str) -> None:
    """`arb run`, with a clock on the coordinator's two steps that serve validation.

    A page's first touch is the kernel's work, which a case would pay for without validation too.
    So the workers, which are forked from here, touch what they allocate, on a clock of its own.
    """
    from allreduce_bench.bench.measure.coordinator import Coordinator
    from allreduce_bench.cli import main
    from allreduce_bench.runtime.buffers import Buffer

    def touched(*arguments: Any) -> Buffer:
        (buffer := allocate(*arguments)).zero()
        return buffer

    copy, allocate, setups, fills, checks = _copy(), Buffer.allocate, [], [], []
    Buffer.allocate = staticmethod(touched)
    Coordinator.prepare = _timed(Coordinator.prepare, setups)
    Coordinator.fill = _timed(Coordinator.fill, fills)
    Coordinator.verify = _timed(Coordinator.verify, checks)
    job = f"run --backend gloo --ranks 2 --algo ring --sizes {SIZE} --dtype {dtype} -n 1 --warmup 0"
    sys.argv[1:] = [*job.split(), "--out", str(Path(folder, "run"))]
    try:
        main()
    finally:
        print(json.dumps([copy, sum(setups[:1]), fills, checks]), flush=True)


if __name__ == "__main__":
    _run(*sys.argv[1:])
