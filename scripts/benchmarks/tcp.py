"""Our own sockets between hosts, against Gloo and against each MPI library over TCP."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from allreduce_bench.model.emulation import PAYLOAD_SHARE
from allreduce_bench.runtime import machine

from .backend import decoder
from .harness import LIMIT, ROOT, Figure, effort, finish, rows, spread_of, succeeded
from .hosts import BRIDGE, DEVICE, Hosts, become, on_hosts, require_namespaces
from .model import times
from .peers import WHEELS, environment
from .turns import SIZES, gain, seconds, take_turns

LARGE, GIGABIT = 64 << 20, 1000
_NETWORKS = "BENCH_NETWORKS"
# Each library's settings for TCP alone, on the hosts' own interface.
_OVER_TCP = {
    "Open MPI": {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_btl_tcp_if_include": DEVICE,
        "OMPI_MCA_coll": "^sm,xhc",
        "PMIX_MCA_ptl_base_if_include": BRIDGE,
        "PMIX_MCA_ptl_base_remote_connections": "1",
    },
    "MPICH": {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": DEVICE,
    },
    "Intel MPI": {
        "I_MPI_FABRICS": "ofi",
        "I_MPI_COLL_INTRANODE": "pt2pt",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": DEVICE,
    },
}


def groups_to_compare() -> dict[str, Any]:
    """Return our group and two of Gloo's. Batch scheduling of its threads often helps Gloo."""
    import torch.distributed as dist

    import allreduce_bench.torch_backend  # noqa: F401

    def under_batch_scheduling() -> Any:
        machine.forgo_preemption()
        return dist.new_group(backend="gloo")

    groups = {name: dist.new_group(backend=name) for name in ("arb", "gloo")}
    with ThreadPoolExecutor(1) as thread:
        return groups | {"batch": thread.submit(under_batch_scheduling).result()}


def race(timer_for: Callable[[Any], Callable[[], float]], groups: dict[str, Any], rounds: int):
    """Return our seconds, and those of the faster of Gloo's groups."""
    times = take_turns({name: timer_for(group) for name, group in groups.items()}, rounds)
    return times.pop("arb"), min(times.values())


def _allreduce_timer(size: int, group: Any) -> Callable[[], float]:
    import torch
    import torch.distributed as dist

    call = partial(dist.all_reduce, torch.zeros(size // 4), group=group)
    return partial(seconds, 20 if size < 1 << 20 else 1, call)


def _through_torch() -> object:
    groups = groups_to_compare()
    calls = {
        size: race(partial(_allreduce_timer, size), groups, 15 if size < 16 << 20 else 5)
        for size in SIZES
    }
    return calls, race(lambda group: partial(seconds, 5, decoder(group)), groups, 15)


def _on_shaped_links() -> object:
    import torch
    import torch.distributed as dist

    def timer(group: Any) -> Callable[[], float]:
        def one_call() -> float:
            dist.barrier(group)
            return seconds(1, partial(dist.all_reduce, data, group=group))

        return one_call

    data = torch.zeros(LARGE // 4)
    groups = groups_to_compare()
    os.environ["ARB_ALGO"] = "ring"
    groups["ring"] = dist.new_group(backend="arb")
    return take_turns({name: timer(group) for name, group in groups.items()}, effort(3, 5))


def _against_gloo() -> Iterator[Figure]:
    calls, (ours, gloos) = on_hosts(_through_torch)
    ratios = {int(size): theirs / own for size, (own, theirs) in calls.items()}
    small = {size: ratio for size, ratio in ratios.items() if size <= 16 << 10}
    case = "Speedup over Gloo through `torch.distributed`, 2 hosts"
    yield gain(f"{case}, up to 16 KiB", small, 10)
    yield gain("The same at all sizes", ratios, 0.95, 4)
    value = f"{gloos / ours:.2f}× ({ours * 1e3:.2f} ms against {gloos * 1e3:.2f})"
    case = "A tensor-parallel decoding step, 2 hosts"
    yield Figure(case, "measured", value, "3× Gloo", gloos / ours >= 3)

    took = on_hosts(_on_shaped_links, 4, GIGABIT)
    bound = 2 * 3 / 4 * LARGE / (GIGABIT * 1e6 / 8 * PAYLOAD_SHARE)
    ours, gloos = took["arb"], min(took["gloo"], took["batch"])
    value = f"{ours / bound:.3f}× the bound; Gloo takes {gloos / bound:.3f}×"
    case, target = "4 hosts on links of 1 Gbit/s, 64 MiB", "at most 1.05×, and no slower than Gloo"
    yield Figure(case, "emulated", value, target, ours <= min(1.05 * bound, gloos))
    value = f"{took['ring'] / bound:.3f}× the bound"
    yield Figure("The same with `ARB_ALGO=ring`", "emulated", value, "", True)


def _require_the_network(collective: Any, size: int) -> None:
    """A library may see that the hosts are one machine, and use shared memory after all."""
    import psutil

    calls = 20 if size < 1 << 20 else 1
    before = psutil.net_io_counters(pernic=True)[DEVICE]
    collective.time(1, calls, None, None)
    after = psutil.net_io_counters(pernic=True)[DEVICE]
    packets, received = (
        after.packets_recv - before.packets_recv,
        after.bytes_recv - before.bytes_recv,
    )
    if packets < calls / 2 or received < calls * size / 4:
        raise RuntimeError(f"{calls} calls of {size} bytes brought only {received} over {DEVICE}")


def _in_a_c_loop() -> dict[int, dict[str, float]]:
    """Time the library's allreduce and ours in the C core's loop, in turns, on the same buffer."""
    import numpy as np
    from mpi4py import MPI

    from allreduce_bench import Allreduce
    from allreduce_bench.bench.vendors.mpi_calls import MpiCalls
    from allreduce_bench.runtime.collective import Reduction

    found = {}
    for size in SIZES:
        with Allreduce(MPI.COMM_WORLD, transport="tcp") as allreduce:
            allreduce(np.zeros(size // 4, "float32"))
            (ours,) = (plan.collective for plan in allreduce._communicator.plans.values())
            ours.buffer.zero()
            library = MpiCalls(allreduce._communicator.transport)
            theirs = library.vendor(ours.operands, Reduction("float32", "sum", 2))
            for each in (ours, theirs):
                _require_the_network(each, size)
            calls = max(1, min(50, (2 << 20) // size))
            timers = {
                name: lambda each=each, calls=calls: each.time(2, calls, None, None)[1]
                for name, each in (("arb", ours), ("vendor", theirs))
            }
            found[size] = take_turns(timers, 15 if size < 16 << 20 else 3)
    return found


def _against_mpi() -> Iterator[Figure]:
    ratios = {}
    for library in WHEELS:
        prefix = environment(library)
        env = _OVER_TCP[library] | {"PYTHONPATH": str(ROOT / "scripts"), "OMP_NUM_THREADS": "1"}
        if library == "Intel MPI":
            env["FI_PROVIDER_PATH"] = str(prefix / "lib/libfabric")
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "times.json")
            command = [str(prefix / "bin/python"), "-m", __name__, library, str(out)]
            succeeded(finish(command, LIMIT, **env))
            found = json.loads(out.read_text())
        ratios[library] = {int(size): each["vendor"] / each["arb"] for size, each in found.items()}
        figure = gain(f"Speedup over {library} on TCP, in a C loop, 2 hosts", ratios[library], 0)
        yield Figure(figure.case, figure.source, figure.value, "", True)
    least = {size: min(each[size] for each in ratios.values()) for size in SIZES}
    yield gain("The same over the fastest of them at each size", least, 1 / 1.1, 1.3)


def _main_run() -> Iterator[Figure]:
    job = ("run", "--algo", "hring", "--topo", "hypercube", "--sizes", "1K,4M", "-n", 10)
    found = {
        (transport, int(row["bytes"])): row
        for transport in ("p2p", "tcp")
        for row in rows(*job, "--transport", transport)
        if row["algo"] == "hring"
    }
    gloos, ours = (float(found[each, 1 << 10]["time_us"]) for each in ("p2p", "tcp"))
    value = f"{gloos / ours:.2f}× ({ours:.0f} µs against {gloos:.0f})"
    case = "The README's main run: `hring` on `tcp` over `hring` on Gloo's sends, 1 KiB"
    yield Figure(case, "emulated", value, "5×", gloos / ours >= 5)
    large = found["tcp", 4 << 20]
    over = float(large["time_us"]) / float(large["bound_us"])
    case = "The same run: `hring` on `tcp` over its bound, 4 MiB"
    yield Figure(case, "emulated", f"{over:.3f}×", "at most 1.05×", over <= 1.05)


def _against_the_model() -> Figure:
    algos = "hring,ring,halving,doubling,tree"
    flags = ("--algo", algos, "--topo", "hypercube", "--sizes", "1M", "--transport", "tcp")
    flags += ("--emulate", "100mbit")
    real, model = times("run", *flags, "-n", 3, "--warmup", 1), times("sim", *flags)
    median, value = spread_of({algo: abs(model[algo] / real[algo] - 1) for algo in real})
    case = "`arb sim` against 5 algorithms on `tcp`, the 3-cube at 100 Mbit/s, 1 MiB"
    return Figure(case, "emulated", value, "median at most 15%", median <= 0.15)


def measure() -> Iterator[Figure]:
    require_namespaces()
    yield from _against_gloo()
    yield from _against_mpi()
    yield from _main_run()
    yield _against_the_model()


def _start_mpi_ranks(library: str) -> int:
    """Run this module again on two hosts, under the library's own launcher."""
    hosts = Hosts(2)
    options = ["-launcher", "fork", "-hosts", "127.0.0.1"]
    if library == "Open MPI":
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    launcher = [str(Path(sys.executable).with_name("mpiexec")), *options, "-n", "2"]
    env = os.environ | {_NETWORKS: json.dumps(hosts.networks), "I_MPI_PIN": "0"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    return subprocess.call([*launcher, sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=env)


if __name__ == "__main__":
    if _NETWORKS not in os.environ:
        sys.exit(_start_mpi_ranks(sys.argv[1]))
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    become(rank, json.loads(os.environ[_NETWORKS]))
    times = _in_a_c_loop()
    if rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(times))
