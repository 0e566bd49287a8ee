"""Our own sockets under the library's two APIs and under `arb run`."""

import contextlib
import json
import os
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ranks import launch, require_passed
from real import need_fabric, need_mpi, run

from allreduce_bench import Allreduce, ArbError
from allreduce_bench.runtime import choosing, joining
from allreduce_bench.runtime.transports import dialing
from allreduce_bench.runtime.transports.base import FIRST_TAG
from allreduce_bench.runtime.transports.gloo import GlooTransport

RANKS = 4


def world():
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi else None


def on_host(host, algo=None, **how):
    with mock.patch.object(joining, "host_name", lambda: str(host)):
        return Allreduce(world(), algo, timeout=60, **how)


def require_all_three(allreduce, rank, block):
    whole = np.arange(block * RANKS, dtype="float32") % 251
    total = whole * sum(range(1, RANKS + 1))
    assert np.array_equal(allreduce(whole * (rank + 1)), total)
    mine = allreduce.reduce_scatter(whole * (rank + 1))
    assert np.array_equal(mine, total.reshape(RANKS, block)[rank])
    assert np.array_equal(allreduce.allgather(mine), total)


@contextlib.contextmanager
def peers_sent_to_through_gloo():
    peers, start = set(), GlooTransport.start

    def start_and_note(self, outgoing, memory, peer, tag):
        if tag >= FIRST_TAG:  # the tags below are for setting up
            peers.add(peer)
        return start(self, outgoing, memory, peer, tag)

    with mock.patch.object(GlooTransport, "start", start_and_note):
        yield peers


def every_layout_of_hosts_runs_all_collectives_with_no_message_through_python(rank):
    hosts = [rank, rank // 2, min(rank, 1), rank % 2]
    for host, algo in zip(hosts, ["ring", "auto", "stable", "halving"]):
        with on_host(host, algo, transport="shm+tcp") as allreduce:
            with peers_sent_to_through_gloo() as peers:
                for block in (0, 1, 1001, 330_001):  # the last is more than one tile
                    require_all_three(allreduce, rank, block)
            assert not peers


def the_default_uses_sockets_only_between_hosts_and_only_over_gloo(rank):
    expected = ["shm", "shm", "p2p"] if world() else ["shm", "shm+tcp", "shm+tcp"]
    for host, transport in zip([0, rank // 2, rank], expected):
        with on_host(host) as allreduce:
            assert allreduce.transport == transport


def stable_gives_the_same_bits_on_sockets_as_through_the_library(rank):
    data, host = np.random.default_rng(rank).normal(size=70_000).astype("float32"), min(rank, 1)
    with on_host(host, transport="shm+tcp") as ours, on_host(host, transport="p2p") as theirs:
        whole = ours(data.copy())
        assert np.array_equal(whole, theirs(data.copy()))
        assert np.array_equal(whole[:5], ours(data[:5].copy()))


def sockets_connect_over_ipv6(rank):
    with (
        mock.patch.dict(os.environ, ARB_SOCKET_IFNAME="::1/128"),
        mock.patch.object(dialing, "dial", wraps=dialing.dial) as dial,
        on_host(rank, transport="tcp") as allreduce,
    ):
        require_all_three(allreduce, rank, 1001)
    assert {call.args[0].address for call in dial.call_args_list} == (
        {"::1"} if rank < 3 else set()
    )


def on_one_host_only_loopback_is_used(rank):
    with (
        mock.patch.dict(os.environ, ARB_SOCKET_IFNAME="nosuch0"),
        mock.patch.object(dialing, "listen_on", wraps=dialing.listen_on) as listen_on,
        on_host(0, transport="tcp") as allreduce,
    ):
        require_all_three(allreduce, rank, 3)
    assert {call.args[0] for call in listen_on.call_args_list} == ({"127.0.0.1"} if rank else set())


def memory_does_not_grow_with_the_tensor(rank):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    data = np.ones(16 << 20, "float32")
    with on_host(rank, transport="tcp") as allreduce:
        before = resident()
        assert allreduce(data).min() == RANKS
        assert resident() - before < data.nbytes / 4


def where_sockets_cannot_connect_all_use_the_library_with_one_warning(rank):
    def refuse(*_):
        raise ConnectionRefusedError(111, "")

    firewall = mock.patch.object(dialing, "dial", refuse) if rank == 1 else contextlib.nullcontext()
    choosing._has_warned = False
    with firewall, warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with on_host(rank // 2) as allreduce, peers_sent_to_through_gloo() as peers:
                require_all_three(allreduce, rank, 5)
                assert peers and allreduce.transport == "shm"
        with pytest.raises(ArbError, match=r"rank 1 cannot reach rank 2 at .*: Connection refused"):
            on_host(rank, transport="tcp")
    said = [str(each.message) for each in caught if str(each.message).startswith("arb:")]
    assert len(said) == (rank == 0) and all("rank 1 cannot reach rank 2" in each for each in said)


def ranks_must_ask_for_the_same_transport(rank):
    with pytest.raises(ArbError, match="every rank must ask for the same"):
        on_host(rank, transport="tcp" if rank else "p2p")


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


COMMON = [
    every_layout_of_hosts_runs_all_collectives_with_no_message_through_python,
    the_default_uses_sockets_only_between_hosts_and_only_over_gloo,
    on_one_host_only_loopback_is_used,
    *([sockets_connect_over_ipv6] if has_ipv6() else []),
]
GLOO = [
    *COMMON,
    stable_gives_the_same_bits_on_sockets_as_through_the_library,
    memory_does_not_grow_with_the_tensor,
    where_sockets_cannot_connect_all_use_the_library_with_one_warning,
    ranks_must_ask_for_the_same_transport,
]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return launch(__name__, "GLOO", RANKS, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_mpi(tmp_path_factory):
    with mock.patch.dict(os.environ, ARB_SOCKET_IFNAME="127.0.0.1/32"):
        return launch(__name__, "COMMON", RANKS, tmp_path_factory.mktemp("mpi"), mpi=True)


@pytest.mark.parametrize("scenario", GLOO)
def test_on_gloo(on_gloo, scenario):
    require_passed(on_gloo[scenario.__name__])


@pytest.mark.parametrize("scenario", COMMON)
def test_on_mpi(on_mpi, scenario):
    require_passed(on_mpi[scenario.__name__])


@pytest.mark.parametrize(
    "where",
    ["--backend gloo --ranks 5", pytest.param("--backend mpi --ranks 4", marks=pytest.mark.slow)],
)
def test_every_schedule_runs_on_sockets(where, tmp_path):
    need_mpi()
    sweep = "--collective allreduce,reduce_scatter,allgather --sizes 40,600K -n 1 --warmup 0"
    done = run(f"{where} --transport tcp --algo all {sweep}", tmp_path)
    ran = [row for row in done.rows if row["status"] != "unsupported" and row["algo"] != "vendor"]
    assert done.code == 0 and len({row["algo"] for row in ran}) >= 8, done.err
    assert {(row["status"], row["transport"]) for row in ran} == {("ok", "tcp")}


@pytest.mark.parametrize(
    ("fault", "culprit"), [("cut:link=0-1", "link 0-1"), ("kill:rank=2", "rank 2")]
)
def test_a_fault_on_the_fabric_is_named_and_survived(fault, culprit, tmp_path):
    need_fabric()
    job = "--algo hring --topo hypercube:dim=2 --transport tcp --sizes 16K -n 4 --timeout 1s"
    done = run(f"{job} --fault {fault}", tmp_path)
    (row,) = (row for row in done.rows if row["fault"] and row["algo"] == "hring")
    assert (row["status"], row["culprit"], row["source"]) == ("recovered", culprit, "emulated")


def test_a_trace_shows_the_messages_on_sockets(tmp_path):
    done = run("--algo ring --ranks 3 --transport tcp --sizes 12K -n 2 --trace t.json", tmp_path)
    assert done.code == 0, done.err
    names = [
        event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    ]
    for verb in ("send", "wait"):
        assert sum(name.startswith(verb) for name in names) >= 3 * 4, set(names)
