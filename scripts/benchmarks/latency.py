"""Latency on the emulated fabric: what it shows, how exact it is, and how well it is predicted."""

import contextlib
import multiprocessing
import socket
import statistics
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from allreduce_bench.bench.cluster.fabric import namespaces, network
from allreduce_bench.topology.load import load_topology

from .harness import Figure, Unavailable, effort, rows, spread_of, times

RATE = 100  # Mbit/s
EMULATE = ("--emulate", f"{RATE}mbit")
DELAYS = ((2, 0), (2, 2), (10, 2), (50, 10))  # latency and hop, in ms
PROBES = 100
CASES = (  # backend, topology, ranks, algorithms, sizes
    ("mpi", "full:latency=10ms", 8, "doubling,rmult:radix=4,ring", "8,64K"),
    ("gloo", "hypercube:latency=10ms,hop=2ms", 8, "doubling,halving,ring", "8,64K,4M"),
    ("mpi", "torus:shape=2x3,latency=5ms,hop=1ms", 6, "hring,tree", "1K,4M"),
    ("mpi", "fattree:leaf=4,taper=2,latency=5ms,hop=2ms", 8, "halving,hring", "8,256K,4M"),
    ("mpi", "dragonfly:p=1,a=3,h=1,latency=10ms,hop=2ms", 12, "ring,hring", "8,1M"),
    ("gloo", "fattree:leaf=4,taper=2,latency=20ms", 8, "doubling,ring", "1K,1M"),
    ("gloo", "dragonfly:p=1,a=3,h=1,latency=10ms,hop=2ms", 12, "halving,swing", "8,256K"),
)
QUICK_CASES = 5  # the first five have every kind of network once
_TIMESTAMPNS = 35


def measure() -> Iterator[Figure]:
    if network.obstacle():
        raise Unavailable(network.obstacle())
    yield multiplying()
    yield from exactness()
    yield against_model()


def multiplying() -> Figure:
    where = ("--backend", "mpi", "--topo", "full:latency=10ms", "--ranks", 16, *EMULATE)
    each = times("--algo", "doubling,rmult:radix=4", *where, "--sizes", 8, "--iters", 30)[8]
    slow, quick = each["doubling"] / 1e3, each["rmult:radix=4"] / 1e3
    return Figure(
        "`rmult:radix=4` against `doubling`: 8 B, 16 MPI ranks, `full:latency=10ms`",
        "emulated",
        f"{slow / quick:.2f}× faster ({quick:.1f} ms against {slow:.1f})",
        "at least 1.5×",
        slow >= 1.5 * quick,
    )


def exactness() -> Iterator[Figure]:
    for loaded in (False, True):
        errors = {}
        for latency, hop in DELAYS:
            # A process that has built a fabric never returns to its own network.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                found = pool.submit(one_way, latency, hop, loaded).result()
            for links, seconds in found.items():
                asked = latency + hop * (links - 1)
                errors[f"{seconds * 1e3:.2f} ms for {asked}"] = abs(seconds * 1e3 / asked - 1)
        worst = max(errors, key=errors.__getitem__)
        load = "while TCP fills 8 other links both ways" if loaded else "idle"
        yield Figure(
            f"The median delay of a datagram over 1 to 3 links, 2 to 70 ms, {load}",
            "emulated",
            f"at worst {errors[worst]:.1%} off ({worst})",
            "within 10%",
            errors[worst] <= 0.1,
        )


def one_way(latency: float, hop: float, loaded: bool) -> dict[int, float]:
    """Seconds by route length. The load keeps off that route, whose queues would add their own."""
    ring = load_topology(f"ring:latency={latency}ms,hop={hop}ms", 11)
    fabric = network.Fabric(ring, RATE)

    def bound(node: int, kind: int) -> socket.socket:
        namespaces.enter(fabric.namespace(node))
        (handle := socket.socket(type=kind)).bind((network.address(node), 0))
        return handle

    busy_nodes = range(3, 11) if loaded else []
    for node in busy_nodes:
        (server := bound(node, socket.SOCK_STREAM)).listen()
        (client := bound((node + 1) % 11, socket.SOCK_STREAM)).connect(server.getsockname())
        for end in (client, server.accept()[0]):
            for work in (_flood, _drain):
                threading.Thread(target=work, args=[end], daemon=True).start()
    sender = bound(0, socket.SOCK_DGRAM)
    receivers = {links: bound(links, socket.SOCK_DGRAM) for links in (1, 2, 3)}
    for receiver in receivers.values():
        receiver.setsockopt(socket.SOL_SOCKET, _TIMESTAMPNS, 1)
        receiver.settimeout(5)
    time.sleep(0.5)
    for _ in range(PROBES):
        for receiver in receivers.values():
            address = receiver.getsockname()
            sender.sendto(time.time_ns().to_bytes(8), address)
            time.sleep(0.003)
    return {n: statistics.median(_age(r) for _ in range(PROBES)) for n, r in receivers.items()}


def _age(receiver: socket.socket) -> float:
    """Of the next datagram when the kernel got it."""
    sent, ((*_, stamp),), *_ = receiver.recvmsg(8, 64)
    seconds, nanoseconds = struct.unpack("qq", stamp)
    return (seconds * 10**9 + nanoseconds - int.from_bytes(sent)) / 1e9


def _flood(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            end.sendall(bytes(1 << 18))


def _drain(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while end.recv(1 << 18, socket.MSG_WAITALL):
            pass


def against_model() -> Figure:
    errors = {}
    for backend, topo, ranks, algos, sizes in effort(CASES[:QUICK_CASES], CASES):
        where = ("--backend", backend, "--topo", topo, "--ranks", ranks, *EMULATE)
        flags = (*where, "--algo", algos, "--sizes", sizes)
        real = times(*flags, "--iters", 3, "--warmup", 0)  # validation has warmed them up
        for row in rows("sim", *flags):
            algo, size = row["algo"], int(row["bytes"])
            case = f"`{algo}`, {size:,} B, {topo.partition(':')[0]}, {backend}"
            errors[case] = abs(float(row["time_us"]) / real[size][algo] - 1)
    median, value = spread_of(errors)
    return Figure(
        f"`arb sim --emulate` against {len(errors)} cases with latency, 8 B to 4 MiB",
        "emulated",
        value,
        "at least 20 cases; median 10%, worst 25%",
        len(errors) >= 20 and median <= 0.1 and max(errors.values()) <= 0.25,
    )
