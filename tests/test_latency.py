"""Delay and loss on the fabric."""

import importlib.util
import json
import os
import signal
import socket
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from quiet_links import make_up_pair_timings
from real import Forked, begin, by_algo, freeze, need_fabric, processes_in, run, until

from allreduce_bench.bench.cluster.fabric import namespaces, network, relay
from allreduce_bench.bench.faults.losses import find_lossy_links
from allreduce_bench.bench.faults.spec import resolve_faults
from allreduce_bench.bench.measure import caveats
from allreduce_bench.errors import InputError
from allreduce_bench.specs import parse_specs
from allreduce_bench.topology.load import load_topology


def on_fabric(topo, ranks, look):
    """What `look` gives for a fabric of its own, built without root where the system allows it."""
    need_fabric()

    def as_nobody():
        os.setgid(65534), os.setuid(65534)
        namespaces._libc("prctl", 4, 1)  # dumpable again, as a fresh process would be

    def child():
        relay.library(), "".encode("idna")  # while their files can be read
        if not namespaces.rehearse(lambda: (as_nobody(), namespaces.isolate())):
            as_nobody()
        print(json.dumps(look(network.Fabric(load_topology(topo, ranks), 100))))

    done = Forked(child, "/").finish()
    assert done.code == 0, done.err
    return json.loads(done.out)


def ends(fabric, *nodes):
    for node in nodes:
        namespaces.enter(fabric.namespace(node))
        (handle := socket.socket(type=socket.SOCK_DGRAM)).bind((network.address(node), 0))
        handle.settimeout(5)
        yield handle


def lossy(fabric):
    topology = fabric.topology
    coordinator = SimpleNamespace(fabric=fabric, topology=topology, ranks=range(topology.ranks))
    return {f"{a}-{b}": state for (a, b), state in find_lossy_links(coordinator).links.items()}


def test_latency_is_paid_once_and_hop_at_each_node_that_forwards():
    """No packet may be early. A busy machine makes some late, so we wait for one that is not."""

    def look(fabric):
        sender, *receivers = ends(fabric, 0, 1, 2, 3)

        def is_on_time(receiver, asked):
            began = time.monotonic()
            sender.sendto(b"x", receiver.getsockname())
            receiver.recv(1)
            took = time.monotonic() - began
            assert took >= asked
            return took < asked + 0.003

        for receiver, asked in zip(receivers, (0.03, 0.04, 0.05)):
            until(partial(is_on_time, receiver, asked))

    on_fabric("ring:latency=30ms,hop=10ms", 7, look)


def test_without_a_hop_delay_a_packet_is_relayed_once_and_loss_still_meets_it_on_the_way():
    def look(fabric):
        sender, receiver = ends(fabric, 0, 3)

        def arrivals():
            for number in range(100):
                sender.sendto(bytes([number]), receiver.getsockname())
            return [receiver.recv(1)[0] for _ in range(20)]

        fabric.drop((5, 6), 0.5, seed=0)
        whole = arrivals() + [receiver.recv(1)[0] for _ in range(80)]
        frames = until(lambda: fabric.lag().frames >= 100 and fabric.lag().frames)
        fabric.drop((1, 2), 0.5, seed=0)
        return whole, frames, arrivals()

    whole, frames, thinned = on_fabric("ring:latency=2ms", 7, look)
    assert (whole, frames) == (list(range(100)), 100) and thinned[-1] > 25


def test_only_the_link_that_drops_is_called_lossy_and_nothing_is_relayed_before():
    def look(fabric):
        healthy, relayed = lossy(fabric), fabric.lag().frames
        fabric.slow((1, 2), 200), fabric.cut((2, 3)), fabric.drop((0, 1), 0.05, seed=1)
        return healthy, relayed, lossy(fabric)

    healthy, relayed, found = on_fabric("ring", 4, look)
    assert (healthy, relayed, list(found)) == ({}, 0, ["0-1"])
    assert 4 < float(found["0-1"].split()[1].rstrip("%")) < 6


def test_a_link_that_is_slowed_while_it_queues_long_packets_still_carries_data():
    """Each send is queued as one packet, which fits the healthy burst but not the slow one."""

    def look(fabric):
        sender, receiver = ends(fabric, 0, 1)
        sender.setsockopt(socket.SOL_UDP, 103, 6000)  # UDP_SEGMENT
        sender.connect(receiver.getsockname())
        is_slowed = threading.Event()

        def send():
            while True:
                sender.send(bytes([is_slowed.is_set()]) * 12_000)

        threading.Thread(target=send, daemon=True).start()
        receiver.recv(1)
        fabric.slow((0, 1), 2)
        is_slowed.set()
        return next(data[0] for data in iter(lambda: receiver.recv(1), None) if data[0])

    assert on_fabric("ring", 3, look) == 1


def test_on_a_crossbar_only_that_pair_loses_packets():
    def look(fabric):
        fabric.drop((1, 3), 0.02, seed=0)
        return list(lossy(fabric))

    assert on_fabric("full:latency=1ms", 4, look) == ["1-3"]


def test_the_seed_decides_which_packets_are_lost():
    def survivors(seed):
        def look(fabric):
            sender, receiver = ends(fabric, 0, 1)
            fabric.drop((0, 1), 0.3, seed)
            for number in range(120):
                sender.sendto(bytes([number]), receiver.getsockname())
            return [receiver.recv(1)[0] for _ in range(50)]

        return on_fabric("ring", 2, look)

    assert survivors(1) == survivors(1) != survivors(2)


def test_a_relay_that_is_held_up_is_reported():
    def look(fabric):
        sender, receiver = ends(fabric, 0, 1)
        if not (other := os.fork()):
            freeze(os.getppid())
            sender.sendto(b"x", receiver.getsockname())
            time.sleep(0.1)  # how long the relay is held up, at least
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        os.waitpid(other, 0), receiver.recv(1)
        return list(caveats.behind(until(lambda: fabric.lag().late and fabric.lag())))

    (warning,) = on_fabric("ring:latency=2ms", 2, look)
    assert caveats.BEHIND in warning and "100% of the frames" in warning
    assert not list(caveats.behind(relay.Lag(frames=100, late=5, lateness=0.01)))


def test_a_run_tells_a_lossy_link_from_a_slow_one_despite_latency(tmp_path):
    need_fabric()
    faults = "--fault loss:link=0-1,rate=2% --fault slow:link=1-2,factor=4"
    line = f"--topo ring:latency=3ms --ranks 3 --sizes 1K -n 2 --warmup 0 --no-replan {faults}"
    done = run(line, tmp_path, before=make_up_pair_timings)
    row = by_algo(done)["ring"]
    assert (row["status"], row["injection"], row["culprit"]) == ("ok", "real", "link 0-1, link 1-2")
    first, second, *_ = row["note"].split("; ")
    assert "of its packets" in first and "4.0 times slower" in second
    assert float(row["healthy_us"]) > 4 * 3000 and row["machine"].endswith(", latency=3ms")


def test_nothing_outlives_a_killed_run(tmp_path):
    need_fabric()
    started = begin("--topo full:latency=5ms --ranks 2 --sizes 8 -n 100000", tmp_path)
    until(lambda: len(processes_in(tmp_path)) >= 3)
    os.kill(started.pid, signal.SIGKILL)
    assert started.finish().code == -signal.SIGKILL
    until(lambda: not processes_in(tmp_path), 10)


def test_without_the_relay_latency_and_loss_are_refused(tmp_path):
    def unbuilt():
        find = importlib.util.find_spec
        importlib.util.find_spec = lambda name, *a: None if "_relay" in name else find(name, *a)
        relay.library.cache_clear()

    need_fabric()
    for line in ("--topo ring:hop=1ms", "--topo ring --fault loss:link=0-1"):
        done = run(f"{line} --ranks 3", tmp_path, before=unbuilt)
        assert done.code == 2 and "C relay, which was not built" in done.err


def test_loss_is_refused_where_there_are_no_packets(arb, tmp_path):
    line = "--algo ring --ranks 4 --sizes 1K --fault loss:link=0-1"
    for done in (run(line, tmp_path), arb("sim", *line.split())):
        assert done.code == 2 and "packets" in done.err
    assert arb("check", *line.split()).code == 0


def test_a_rate_is_a_share():
    def read(rate):
        return resolve_faults(parse_specs(f"loss:link=0-1,rate={rate}"), load_topology("ring"), 0)

    assert str(*read("0.015")) == str(*read("1.5%")) == "loss:link=0-1,rate=1.5%"
    for rate in ("0", "1", "100%", "-1%", "nan", "%"):
        with pytest.raises(InputError, match="not a share"):
            read(rate)


@pytest.mark.parametrize(
    ("backend", "size", "trips"), [("mpi", 8, 3), ("gloo", 8, 6), ("gloo", 4096, 4)]
)
def test_gloo_waits_for_a_notice_unless_its_receive_was_posted_ahead(arb, backend, size, trips):
    line = f"--algo doubling --topo hypercube:latency=100ms --sizes {size} --backend {backend}"
    (row,) = arb("sim", *line.split(), "--emulate", "1gbit", "--csv", "-").rows
    assert float(row["time_us"]) == pytest.approx(trips * 100_000, rel=0.01)
    assert row["library"].endswith(f"model of {backend}")  # which heads its table
    assert row["backend"] == backend and "not emulated" not in row["note"]


def test_a_delay_past_the_limit_is_refused(arb):
    done = arb("sim", "--topo", "ring:hop=100ms", "--ranks", "8", "--emulate", "100mbit")
    assert done.code == 2 and "300 ms" in done.err
