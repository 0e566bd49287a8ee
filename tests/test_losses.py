"""The survivors of a lost rank agree on who is gone, and go on in a smaller group."""

import itertools
import json
import os
import signal
import socket
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from ranks import launch, require_passed
from real import need_fabric, until

from allreduce_bench import Allreduce, ArbError
from allreduce_bench.runtime import joining
from allreduce_bench.runtime.api import torch_build
from allreduce_bench.runtime.choosing import first_peers
from allreduce_bench.runtime.heartbeats import Heartbeats
from allreduce_bench.runtime.losses import Losses, LossReport, lost_by_evidence
from allreduce_bench.torch_backend import lost_ranks

BACKEND, RANKS = "arb", 5
AN_HOUR = timedelta(hours=1)  # so that nothing here rests on a timeout
needs_shrink_group = pytest.mark.skipif(
    not hasattr(dist, "shrink_group"), reason="this torch has no shrink_group"
)


def reports(**dark):
    return {int(name[1:]): LossReport(int(name[1:]), dark=frozenset(dark[name])) for name in dark}


@pytest.mark.parametrize(
    ("known", "host_of", "lost"),
    [
        ({0: LossReport(0, ended=frozenset({2})), 1: LossReport(1)}, [0, 0, 0], {2}),
        (reports(r0=[2], r1=[]), [0, 0, 2, 2], {2, 3}),  # a silent host goes whole
        (reports(r0=[1], r1=[0, 2], r2=[1]), [0, 1, 2], {1}),  # it reports over another network
        (reports(r0=[1], r1=[0]), [0, 1], {1}),  # the store's host stays
        (reports(r0=[1, 2], r1=[0], r2=[0]), [0, 1, 2], {0}),  # unless it is the one cut off
        (reports(r1=[3], r3=[1]), [0, 1, 1, 3], {3}),  # the smaller end of one bad link
    ],
)
def test_the_evidence_rules_out_as_few_as_it_can(known, host_of, lost):
    assert lost_by_evidence(known, host_of) == lost


@given(st.dictionaries(st.integers(0, 5), st.frozensets(st.integers(0, 5))))
def test_no_dark_link_joins_two_survivors(dark):
    host_of = [0, 0, 2, 3, 4, 4]
    known = {
        rank: LossReport(rank, dark=frozenset(p for p in peers if host_of[p] != host_of[rank]))
        for rank, peers in dark.items()
    }
    lost = lost_by_evidence(known, host_of)
    assert all(rank in lost or report.dark <= lost for rank, report in known.items())
    assert lost == lost_by_evidence(dict(reversed(known.items())), host_of)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4))
@example([1, 5])
def test_every_rank_is_watched_from_another_host(ranks_on_hosts):
    host_of = [host for host, count in enumerate(ranks_on_hosts) for _ in range(count)]
    peers = first_peers(host_of)
    for rank, host in enumerate(host_of):
        assert any(host_of[peer] != host for peer in peers[rank])
        assert all(rank in peers[peer] and peer != rank for peer in peers[rank])


def watch(heartbeats, peer):
    """Return the far end of a new line to `peer`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        heartbeats.add(peer, socket.create_connection(server.getsockname()))
        return server.accept()[0]


def test_a_peer_whose_system_gave_up_on_the_link_has_not_ended():
    heartbeats = Heartbeats({1, 2}, 10)
    watch(heartbeats, 1).close()
    with watch(heartbeats, 2) as reset:
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    until(lambda: heartbeats.look() or heartbeats.ended | heartbeats.dark == {1, 2})
    assert (heartbeats.ended, heartbeats.dark) == ({1}, {2})


def test_the_store_is_not_blamed_for_the_time_that_this_rank_was_stopped():
    store, looks = dist.HashStore(), itertools.count()

    def slow_get(key):
        until(lambda: next(looks) > 2)
        return store.get(key)

    slow = mock.Mock(append=store.append, get=slow_get)
    losses = Losses(slow, "token", 0, [0], {}, Heartbeats((), 10))
    with mock.patch("allreduce_bench.runtime.losses.time", wraps=time) as clock:
        clock.monotonic.side_effect = itertools.count(step=60)
        assert losses.agree(3600) == []


def test_a_rank_that_has_its_new_group_first_is_not_lost():
    heartbeats = Heartbeats({1, 2}, 10)
    watch(heartbeats, 1).close()
    losses = Losses(dist.HashStore(), "token", 0, [0, 1, 2, 3], {}, heartbeats)
    with watch(heartbeats, 2) as far:  # which closes once this rank has noticed
        assert losses.regroup([3], lambda kept, _: (kept, far.recv(1))) == ([0, 1, 2], b"")


def test_the_keys_of_a_new_group_stay_short_however_many_ranks_are_lost():
    """torch's TCP store refuses a key of more than 8 KiB, and each shrink adds to the keys."""
    losses = Losses(dist.HashStore(), "token", 0, [0] * 3000, {}, Heartbeats((), 10))
    with mock.patch.object(dist, "PrefixStore", wraps=dist.PrefixStore) as prefixed:
        assert losses.regroup(range(1, 3000), lambda kept, _: kept) == [0]
    assert len(prefixed.call_args.args[0]) < 40


def die(rank, scenarios):
    """End this rank with no goodbye, as one that has passed all `scenarios`."""
    Path(f"{rank}.json").write_text(json.dumps({each.__name__: None for each in scenarios}))
    os._exit(0)


def on_host(host):
    return mock.patch.object(joining, "host_name", lambda: str(host))


def require_members(group, members, me):
    """`members` are the ranks of the launch that `group` must have, in order."""
    everyone = torch.zeros(len(members), dtype=torch.int64)
    everyone[dist.get_rank(group)] = me
    dist.all_reduce(everyone, group=group)
    assert everyone.tolist() == members
    for source, member in zip(dist.get_process_group_ranks(group), members, strict=True):
        dist.broadcast(value := torch.tensor([me]), source, group)
        assert value.item() == member


def fail_and_ask(group=None):
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(4), group=group)
    return lost_ranks(group)


def a_busy_or_stopped_rank_is_not_lost(rank):
    """Rank 3 stands still for longer than a link may be silent, in a call and before its report."""
    with on_host(rank), mock.patch.dict(os.environ, ARB_LINK_TIMEOUT="2"):
        group = dist.new_group(timeout=AN_HOUR)
    dist.all_reduce(data := torch.ones(2_000_000), group=group)  # more than the sockets hold
    if rank == 3:
        subprocess.Popen(["sh", "-c", f"sleep 3; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(data, group=group)
    assert data[-1] == RANKS**2
    dist.barrier()
    time.sleep(0.3 * (rank == 3))
    assert lost_ranks(group) == []


def a_subgroup_and_then_the_world_shrink_again_and_again(rank):
    with on_host(rank // 2):
        part = dist.new_group([1, 2, 4], AN_HOUR)
    dist.barrier()
    if rank == 2:
        die(rank, TORCH)
    if rank in (1, 4):
        lost = fail_and_ask(part)
        assert lost == [1]
        with on_host(rank // 2):
            part = dist.shrink_group(lost, part)
        assert dist.get_process_group_ranks(part) == [1, 4]
        require_members(part, [1, 4], rank)
        for other in (0, 3):  # which would otherwise fail the default group too early
            Path(f"go{other}").touch()
    else:
        until(Path(f"go{rank}").exists)
    members = [0, 1, 2, 3, 4]
    for victim in (2, 0, 3):
        if rank == victim:
            die(rank, TORCH)
        lost = fail_and_ask()
        assert lost == [members.index(victim)]
        members.remove(victim)
        with on_host(rank // 2):
            dist.shrink_group(lost)
        assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
        require_members(dist.group.WORLD, members, rank)
        with on_host(rank // 2):
            require_members(dist.new_group(), members, rank)
        assert {each.type for each in dist.group.WORLD._device_types} == {"cpu", "cuda"}
        store = dist.distributed_c10d._get_default_store()  # where a new Gloo group would meet
        assert store.add(f"uses by {rank}", 1) == 1
        require_members(dist.new_group(backend="gloo"), members, rank)
        meet(members, rank, victim)
    dist.destroy_process_group()


def meet(members, rank, name):
    """A rank that leaves after a collective may fail a slower one's same collective."""
    Path(f"{name}-{rank}").touch()
    until(lambda: all(Path(f"{name}-{each}").exists() for each in members))


def an_allreduce_shrinks_twice(rank):
    with on_host(rank // 2):
        allreduce = Allreduce(algo="ring", timeout=3600)
    members = [0, 1, 2, 3, 4]
    for victims in ([1], [0, 4]):
        assert allreduce(torch.tensor([rank])) == sum(members)
        meet(members, rank, len(members))
        if rank in victims:
            die(rank, API)
        with pytest.raises(ArbError):
            allreduce(torch.tensor([rank]))
        assert allreduce.lost_ranks() == [members.index(each) for each in victims]
        members = [each for each in members if each not in victims]
        with on_host(rank // 2):
            allreduce = allreduce.shrink()
        assert (allreduce.rank, allreduce.ranks) == (members.index(rank), len(members))
    assert allreduce.allgather(torch.tensor([rank])).tolist() == members
    assert set(allreduce.plans.values()) == {"ring"}


def a_loss_during_the_shrink_raises_long_before_the_timeout(rank):
    with on_host(rank), mock.patch.dict(os.environ, ARB_LINK_TIMEOUT="2"):
        group, allreduce = dist.new_group(timeout=AN_HOUR), Allreduce(timeout=3600)
    meet(range(RANKS), rank, "made")
    if rank == 4:
        die(rank, TWICE)
    assert lost_ranks(group) == allreduce.lost_ranks() == [4]
    if rank == 3:
        die(rank, TWICE)
    with ThreadPoolExecutor() as pool:
        of_allreduce = pool.submit(allreduce.shrink)
        with pytest.raises(dist.DistBackendError, match="while the group was being shrunk"):
            dist.shrink_group([4], group)
        with pytest.raises(ArbError, match="while the group was being shrunk"):
            of_allreduce.result()
    meet(range(3), rank, "raised")
    die(rank, TWICE)


TWICE = [a_loss_during_the_shrink_raises_long_before_the_timeout]
TORCH = [a_busy_or_stopped_rank_is_not_lost, a_subgroup_and_then_the_world_shrink_again_and_again]
API = [an_allreduce_shrinks_twice]


@pytest.mark.parametrize(
    "scenarios",
    ["API", *(pytest.param(name, marks=needs_shrink_group) for name in ("TORCH", "TWICE"))],
)
def test_going_on(scenarios, tmp_path):
    torch_build.load()
    for outcomes in launch(__name__, scenarios, RANKS, tmp_path).values():
        require_passed(outcomes)


@needs_shrink_group
@pytest.mark.slow
def test_seeded_kills_and_dark_links_during_calls():
    from benchmarks import shrink  # which only pytest has on its path

    need_fabric()
    counts = shrink.count_outcomes(launches=2)
    assert counts["kill"] and counts["dark"]
    assert [name for name in shrink.FAILURES if counts[name]] == []
