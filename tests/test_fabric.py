import json
import os
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT
from real import Forked, by_algo, need_fabric, need_open_mpi, run

from allreduce_bench.bench.cluster.fabric import namespaces, network
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.measure import caveats
from allreduce_bench.bench.measure.caveats import CPU_BOUND, NOT_LINK_BOUND
from allreduce_bench.bench.measure.redundant import Redundant
from allreduce_bench.plan.program import Choice
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.communicator import Queued
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.run.launch_plan import plan_launches

SIZE = 1 << 20


def count_one_call(flags):
    options, allocation = load_options(flags | {"sizes": str(SIZE), "emulate": "1gbit"}), Local()
    (launch_plan,) = plan_launches(options, Registry.load(), allocation)
    planned = launch_plan.cases[1].planned
    with allocation.launch(launch_plan.setting) as coordinator:
        coordinator.prepare([Choice.of(planned)], SIZE)
        coordinator.fill("exact")
        before = coordinator.fabric.counters()
        coordinator.time(0, 5)
        counted = coordinator.fabric.counters() - before
        assert not coordinator.verify().problem
    print(json.dumps([counted.tolist(), planned.traffic.link_bytes.tolist()]))


@pytest.mark.parametrize(
    ("backend", "algo", "topo"),
    [
        ("gloo", "hring", "hypercube"),
        ("mpi", "ring", "hypercube"),
        ("gloo", "doubling", "ring:latency=2ms,hop=1ms"),
        ("gloo", "rail:group=2", "rail:servers=2,gpus=4,intra=50,nic=50"),
        ("gloo", "switch", "switch:radix=2"),
    ],
)
def test_traffic_crosses_exactly_the_links_that_the_schedule_names(backend, algo, topo, tmp_path):
    need_fabric()
    if backend == "mpi":
        need_open_mpi()
    flags = {
        "backend": backend,
        "algo": algo,
        "topo": topo,
        "ranks": "4" if "switch" in topo else "8",
    }
    done = Forked(lambda: count_one_call(flags), tmp_path).finish()
    assert done.code == 0, done.err
    counted, named = map(np.array, json.loads(done.out))
    assert named.any() and (counted >= named).all()
    # Beyond the payload there are only headers, and acknowledgements of the other direction's.
    both_ways = named + named.reshape(-1, 2)[:, ::-1].ravel()
    assert (counted - named <= 0.05 * both_ways + 8192).all()


def test_the_main_job_is_emulated_and_no_faster_than_its_links(tmp_path):
    need_fabric()
    # An idle link lets 12.5 kB through at once. At 4M the packets' headers outweigh that, so no
    # sample can reach the bound, which counts only the payload.
    done = run("--algo hring --topo hypercube --sizes 1K,4M -n 1 -w 0", tmp_path)
    assert done.code == 0 and "Emulating" in done.err
    small, large = done.rows[1::2]
    assert (large["source"], float(large["rate_mbit"])) == ("emulated", 100)
    assert float(large["min_us"]) > float(large["bound_us"])
    # Which of the two depends on how much of the cores other programs take.
    assert CPU_BOUND in small["note"] or NOT_LINK_BOUND in small["note"]


def test_the_cpu_is_blamed_while_the_ranks_keep_it_busy(tmp_path):
    """The CPU time is measured. The wall time is made up, as if the ranks had the core alone."""
    ranks, seconds = 4, 0.02  # of CPU time in each call of each rank

    def toil():
        def call(self, call=Queued.__call__):
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass
            return call(self)

        def undisturbed(series, *rest, of=caveats.of):
            series.turns = [replace(t, wall=len(t.seconds) * ranks * seconds) for t in series.turns]
            return of(series, *rest)

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        Queued.__call__, caveats.of = call, undisturbed

    need_fabric()
    done = run(f"--algo ring --topo ring --ranks {ranks} --sizes 1K -n 4", tmp_path, before=toil)
    assert CPU_BOUND in by_algo(done)["ring"]["note"]
    assert NOT_LINK_BOUND in by_algo(done)["vendor"]["note"]  # which does not toil


def test_the_cpu_is_not_blamed_where_the_links_limit(tmp_path):
    need_fabric()
    # At the default rate, slow or busy cores can limit 8 ranks at any size.
    line = "--algo hring --topo hypercube --emulate 10mbit --sizes 256K -n 3"
    row = by_algo(run(line, tmp_path))["hring"]
    assert row["status"] == "ok"
    assert CPU_BOUND not in row["note"] and NOT_LINK_BOUND not in row["note"]


def test_the_fabric_needs_no_root(tmp_path):
    need_fabric()

    def as_nobody():
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
            namespaces._libc("prctl", 4, 1)  # dumpable again, as a fresh process would be
        network.obstacle.cache_clear()
        print(network.obstacle(), end="")

    done = Forked(as_nobody, "/").finish()
    if "no network namespace" in done.out:
        pytest.skip(done.out)
    assert (done.code, done.out) == (0, "")


def test_where_it_cannot_be_built_the_run_says_so_and_goes_on(tmp_path):
    def forbid():
        def refuse():
            raise PermissionError(1, "Operation not permitted")

        namespaces.isolate = refuse
        network.obstacle.cache_clear()

    done = run("--algo hring --topo hypercube --sizes 4M -n 1", tmp_path, before=forbid)
    row = by_algo(done)["hring"]
    assert (row["status"], row["source"], row["rate_mbit"]) == ("ok", "measured", "")
    assert "not enforced" in row["note"] and re.search(r"hring \d.\d\d, ring 1.75", done.err)
    done = run("--topo hypercube --emulate 100mbit", tmp_path, before=forbid)
    assert done.code == 2 and "cannot emulate" in done.err


def test_open_mpi_sends_eagerly_unless_the_user_says_otherwise_and_the_row_records_it(tmp_path):
    need_fabric(), need_open_mpi()
    env = {"OMPI_MCA_btl_tcp_max_send_size": "1048576", "OMPI_MCA_coll": "basic,sm,libnbc,self"}
    line = "--backend mpi --topo ring --ranks 3 --sizes 8 -n 2"
    vendor, ring = run(line, tmp_path, env=env).rows
    for row in (vendor, ring):
        tuning = row["tuning"].split()
        assert "OMPI_MCA_btl_tcp_eager_limit=16777216" in tuning
        assert "OMPI_MCA_btl_tcp_max_send_size=1048576" in tuning
        assert "OMPI_MCA_coll=basic,libnbc,self" in tuning
        # MPI polls, so busy cores say nothing about what limits it.
        assert NOT_LINK_BOUND in row["note"] and CPU_BOUND not in row["note"]


def test_the_cpu_is_not_blamed_while_it_is_idle(tmp_path):
    def dawdle():
        call = Queued.__call__
        Queued.__call__ = lambda self: (time.sleep(0.05), call(self))

    need_fabric()
    row = by_algo(run("--topo ring --ranks 3 --sizes 1K -n 4", tmp_path, before=dawdle))["ring"]
    assert NOT_LINK_BOUND in row["note"] and CPU_BOUND not in row["note"]


def test_a_latency_below_the_floor_is_said_not_to_be_emulated(arb, tmp_path):
    need_fabric()
    line = "--algo ring --topo ring:latency=20us --ranks 2 --sizes 8 -n 1 --emulate 100mbit"
    rows = [*run(line, tmp_path).rows, *arb("sim", *line.split(), "--csv", "-").rows]
    assert ["not emulated: latency=20us" in row["note"] for row in rows] == [True] * 3


def test_a_slower_copy_runs_every_call_of_a_stream(tmp_path):
    def count_calls():
        time_ = Redundant.time

        def timed(self, *arguments):
            seconds = time_(self, *arguments)
            assert [copy.finished for copy in self._copies] == [self._call] * 2
            return seconds

        Redundant.time = timed

    need_fabric()
    line = f"--algo hring:copies=2 --topo {ROOT}/tests/data/uneven_k5.toml --mode stream"
    done = run(f"{line} --sizes 1K,128K -n 6", tmp_path, before=count_calls)
    assert [row["status"] for row in done.rows] == ["ok"] * 4, done.err
