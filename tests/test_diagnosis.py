import itertools
import math
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from allreduce_bench.bench.cluster.control.messages import Done
from allreduce_bench.bench.faults.culprits import Diagnosis, NamedHost, ProcessLocation
from allreduce_bench.bench.faults.diagnosis import (
    Symptoms,
    diagnose,
    late_ranks,
    may_be_late,
    slow_links,
)
from allreduce_bench.bench.faults.routes import route_links
from allreduce_bench.bench.measure import detector
from allreduce_bench.bench.measure.commands import State
from allreduce_bench.bench.measure.recovery import Recovery
from allreduce_bench.topology.load import load_topology

CUBE = load_topology("hypercube:dim=4")
LINKS = [tuple(link) for link in CUBE.links.tolist()]


def beacons(topology, dead=(), cut=()):
    alive = [rank for rank in range(topology.ranks) if rank not in dead]
    pairs = set(itertools.permutations(alive, 2))
    lost = {
        pair
        for pair in pairs
        if route_links(topology, *pair) & set(cut) or set(topology.path(*pair)) & set(dead)
    }
    return Symptoms(closed=dead, unheard=lost, heard=pairs - lost)


@given(st.sets(st.integers(0, 15), max_size=2), st.sets(st.sampled_from(LINKS), max_size=3))
def test_dead_ranks_and_dead_links_are_told_apart(dead, cut):
    assume(not any(set(link) & dead for link in cut))
    found = diagnose(beacons(CUBE, dead, cut), CUBE)
    assert (set(found.nodes), set(found.links)) == (dead, cut)


def test_a_link_that_is_dead_one_way_is_named():
    pairs = set(itertools.permutations(range(16), 2))
    lost = {p for p in pairs if (4, 5) in itertools.pairwise(CUBE.path(*p))}
    assert list(diagnose(Symptoms(unheard=lost, heard=pairs - lost), CUBE).links) == [(4, 5)]


def test_a_link_to_a_switch_is_found_from_the_routes_that_share_it():
    rail = load_topology("rail:servers=3,gpus=2")
    link = tuple(rail.path(0, 2)[:2])
    assert list(diagnose(beacons(rail, cut=[link]), rail).links) == [link]


def on_hosts(count, apart=(), away=(), **symptoms):
    """Hosts of two ranks. Those `apart` hear only each other, and those `away` say nothing."""
    full, hosts = (
        load_topology("full", 2 * count),
        [NamedHost((2 * n, 2 * n + 1), f"n{n}") for n in range(count)],
    )
    gone = {node for n in away for node in hosts[n].nodes}
    silent = gone | set(symptoms.pop("silent", ()))
    alive = set(range(2 * count)) - silent - set(symptoms.get("closed", ()))
    pairs = set(itertools.permutations(alive, 2))
    lost = {(a, b) for a, b in pairs if (a // 2 in apart) != (b // 2 in apart)}
    symptoms |= {"silent": silent, "vanished": gone, "deaf": {b: ["ib0"] for _, b in lost}}
    found = diagnose(Symptoms(unheard=lost, heard=pairs - lost, hosts=hosts, **symptoms), full)
    places = {node: ProcessLocation(f"n{node // 2}", 10 + node, "cpu") for node in range(2 * count)}
    return found, found.explain(full, places)


@given(st.integers(2, 7).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1)))))
def test_the_larger_side_of_a_split_goes_on_and_only_if_it_is_more_than_half(split):
    count, apart = split
    found, _ = on_hosts(count, apart)
    smaller = min(apart, set(range(count)) - apart, key=len)
    assert found.divided == (2 * len(apart) == count) and not found.nodes and not found.links
    assert found.divided or {host.name for host in found.hosts} == {f"n{n}" for n in smaller}


def test_a_host_is_blamed_only_when_all_its_ranks_go_together():
    def assert_says(expected, count, **symptoms):
        """`expected` gives the start of each clause, and a word for what is wrong."""
        clauses = on_hosts(count, **symptoms)[1].split("; ")
        for clause, (who, word) in zip(clauses, expected.items(), strict=True):
            assert clause.startswith(who) and word in clause

    n1, n4 = "host n1 (ranks 2-3, tasks 12-13)", "host n4 (ranks 8-9, tasks 18-19)"
    assert_says({"rank 2 (n1, task 12, cpu)": "died"}, 3, closed=[2])
    assert_says({n1: "lost"}, 3, closed=[2, 3])
    assert_says({n1: "frozen"}, 3, silent=[2, 3])
    assert_says({n1: "ib0", n4: "power", "rank 0": "died"}, 5, apart=[1], away=[4], closed=[0])


def test_a_coordinator_that_reaches_few_hosts_does_not_go_on_with_them():
    assert on_hosts(3, away=[1, 2])[0].divided and not on_hosts(3, away=[2])[0].divided


def test_only_the_pair_that_hangs_is_named_though_all_beacons_arrive():
    full = load_topology("full", 4)
    assert diagnose(Symptoms(waiting={0: 3, 1: 0, 2: 3, 3: 2}), full).culprit(full) == "link 2-3"


def test_a_stuck_rank_is_told_from_its_victims():
    full = load_topology("full", 4)
    assert diagnose(Symptoms(waiting={0: 3, 1: None, 2: 1, 3: 2}), full).culprit(full) == "rank 1"
    assert not diagnose(Symptoms(waiting=dict.fromkeys(range(4))), full)


def test_the_late_ranks_are_those_that_never_wait():
    healthy = np.random.default_rng(0).uniform(0.00050, 0.00052, (8, 4))
    wait = np.array([0.02, 0.02, 0, 0.02])
    assert list(late_ranks(healthy + wait, [0, 1, 5, 6]).nodes) == [5]
    assert list(late_ranks(healthy + wait * [0, 1, 1, 1], [0, 1, 2, 3]).nodes) == [0, 2]
    assert may_be_late(healthy + wait + 0.05) and not may_be_late(healthy + 0.05)
    assert not late_ranks(healthy, [0, 1, 2, 3])
    assert not late_ranks(healthy + 0.02, [0, 1, 2, 3])


def test_a_rank_that_is_late_only_sometimes_or_for_want_of_a_core_is_not_blamed():
    waits = np.full((8, 4), 0.0005) + np.array([0.004, 0.004, 0, 0.004])
    assert late_ranks(waits, [0, 1, 2, 3]) and not late_ranks(waits, [0, 1, 2, 3], excused=0.004)
    waits[5] = 0.0005
    assert not late_ranks(waits, [0, 1, 2, 3])


def test_a_slow_link_is_named_with_its_factor():
    before = dict.fromkeys(LINKS, 1.0)
    assert not slow_links(before, before | {(0, 1): 1.2}, CUBE)
    assert slow_links(before, before | {(2, 6): 4.0}, CUBE).links == {(2, 6): "is 4.0 times slower"}


@given(st.sets(st.sampled_from([(0, 2), (0, 3), (1, 2), (1, 3)]), min_size=1))
def test_a_pair_that_slowed_less_than_others_does_not_clear_their_link(noisy_at_the_start):
    tree = load_topology("switch:radix=2", 4)
    pairs = [(a, b) for a, b in itertools.combinations(range(tree.nodes), 2) if a < tree.ranks]
    before = {pair: 12.4 if pair in noisy_at_the_start else 5.0 for pair in pairs}
    after = {pair: 25.0 if (4, 6) in route_links(tree, *pair) else 5.0 for pair in pairs}
    assert slow_links(before, after, tree).links == {(4, 6): "is 5.0 times slower"}


def test_a_rank_that_answers_late_is_not_blamed_for_a_stalled_copy():
    found = Diagnosis({2: "is frozen"}, links={(0, 1): "is dead"})
    policy = object.__new__(Recovery)
    policy.detector = SimpleNamespace(confirmed=lambda: found)
    series = SimpleNamespace(found=Diagnosis(), copies=1, status="ok", notes=[])
    policy.copy_stalled(series)
    assert (series.found.nodes, series.found.links) == ({}, found.links)


@pytest.mark.parametrize(("answers_after", "is_blamed"), [(1.0, False), (math.inf, True)])
def test_a_rank_is_called_frozen_after_the_last_call_only_if_it_stays_silent(
    answers_after, is_blamed, monkeypatch
):
    def symptoms(self, doubting, silence):
        return Symptoms(silent={2} if silence < answers_after else ())

    monkeypatch.setattr(detector.Detector, "symptoms", symptoms)
    monkeypatch.setattr(detector, "find_lossy_links", lambda *_: Diagnosis())
    found = detector.Detector(SimpleNamespace(topology=CUBE)).confirmed()
    assert (2 in found.gone) == is_blamed


class LateWorkers:
    """Workers that reply at the given times, on a made-up clock."""

    closed = frozenset()

    def __init__(self, reply_times, pause):
        self.now, self._due, self._pause = 0.0, dict(enumerate(reply_times)), pause

    def send(self, commands):
        return 1

    def receive(self, seconds):
        soonest = min(self._due.values(), default=math.inf)
        self.now = max(self.now, min(soonest, self.now + seconds))
        ready = [node for node, moment in self._due.items() if moment <= self.now]
        for node in ready:
            del self._due[node]
        self.now += self._pause  # the coordinator is slow too
        return [(node, Done(1, State(frozenset(), (), False, None))) for node in ready]


@pytest.mark.parametrize(
    ("reply_times", "pause", "answered", "ended"),
    [
        ([0.25, 0.25, math.inf], 0, {0, 1}, 0.4),
        ([2.0, 2.1, 2.2], 0, {0, 1, 2}, 2.2),
        ([2.0, 2.1, math.inf], 0, {0, 1}, 2.25),
        ([0.1, 0.2, 0.3], 1, {0, 1, 2}, 2.1),
    ],
)
def test_a_roll_call_on_a_slow_machine_goes_on_while_replies_keep_coming(
    reply_times, pause, answered, ended, monkeypatch
):
    workers = LateWorkers(reply_times, pause)
    monkeypatch.setattr(detector, "time", SimpleNamespace(monotonic=lambda: workers.now))
    roll_call = detector.Detector(SimpleNamespace(workers=workers))
    assert roll_call._collect(dict.fromkeys(range(3)), 0.4).keys() == answered
    assert workers.now == pytest.approx(ended)


@pytest.mark.parametrize(("waited", "links"), [(0.01, {(0, 1)}), (2.0, set())])
def test_ranks_that_wait_for_each_other_are_not_blamed_just_after_a_busy_rank_resumes(
    waited, links, monkeypatch
):
    replies = {node: State(frozenset(), (), True, 1 - node) for node in (0, 1)}
    monkeypatch.setattr(detector.Detector, "_await_busy_nodes", lambda self: waited)
    monkeypatch.setattr(detector.Detector, "_collect_delayed", lambda *_: replies)
    monkeypatch.setattr(detector.Detector, "_hosts", lambda self: [])
    coordinator = MagicMock(nodes=[0, 1], topology=load_topology("ring", 2), fabric=None)
    coordinator.workers.closed, coordinator.workers.frozen = set(), set()
    coordinator.workers.acknowledged.return_value = {}
    found = detector.Detector(coordinator).diagnose()
    assert (found.nodes, found.links.keys()) == ({}, links)
