"""Real faults under real Slurm: tasks die and freeze, hosts lose their power and their links."""

import re

import pytest
from benchmarks.slurm import CASES, RECOVERING, SIZES, TIMEOUT
from conftest import ROOT
from real import until

LOST = "the coordinator on n1, rank 0's host"
PACE = f"--plugin {ROOT}/tests/cluster/pace.py"


def sweep(cluster, backend, hosts, each, flags="--recover"):
    job = cluster.sweep(backend, hosts, each, f"{flags} {PACE}")
    assert cluster.rows()[0]["status"] == "ok", job.output
    return job


def finished(cluster, job):
    (cluster.work / "hurry").touch()
    assert cluster.await_end(), job.output
    rows = cluster.rows()
    assert len(rows) == CASES and {r["status"] for r in rows} <= {"ok", "recovered"}, job.output
    assert cluster.info()["exit_code"] == 0
    return rows


def await_survivors(cluster, job, count):
    """Until a case has run in a new group of them."""
    while [row["survivors"] for row in cluster.rows()[-2:]] != [str(count)] * 2:
        cluster.await_rows(job, len(cluster.rows()) + 1)


def test_a_sweep_under_srun_loses_a_host_and_a_data_link_and_finishes_on_the_rest(cluster):
    job = sweep(cluster, "gloo", 4, 2)
    assert len(cluster.left()) == 9
    cluster.strike("off", "n4")
    cluster.await_rows(job, len(cluster.rows()) + 1)  # so that this one hits them as they regroup
    cluster.strike("dark", "n2")
    rows = finished(cluster, job)
    assert {row["culprit"] for row in rows} <= {"", "host n4", "host n2"}
    dark, off = rows[-1]["note"].partition("lost earlier: ")[2].split("; ")
    assert dark.startswith("host n2 (ranks 2-3, tasks 2-3)") and "data0" in dark
    assert off.startswith("host n4 (ranks 6-7, tasks 6-7)") and "power" in off
    left = [int(row["survivors"]) for row in rows]
    assert left == sorted(left, reverse=True) and (left[0], left[-1]) == (8, 4)
    # Nothing waits for them again.
    assert 1 <= sum(row["status"] == "recovered" for row in rows) <= 2


@pytest.mark.parametrize("fault", ["off", "dark"])
def test_open_mpi_goes_on_without_a_task_and_then_a_host_and_ends(fault, cluster):
    job = sweep(cluster, "mpi", 3, 2)
    cluster.strike("KILL", "n1", task=1)
    await_survivors(cluster, job, 5)
    cluster.strike(fault, "n3")
    last = finished(cluster, job)[-1]
    assert last["survivors"] == "3" and "OMPI_MCA_coll_han_priority=-1" in last["tuning"]
    assert "lost earlier: host n3 (" in last["note"] and "(n1, task 1, cpu) died" in last["note"]


@pytest.mark.parametrize("backend", RECOVERING)
def test_a_link_goes_dark_in_the_middle_of_a_message_of_the_librarys_own(backend, cluster):
    cluster.on("n3", "tc qdisc add dev data0 root tbf rate 400mbit burst 256k latency 500ms")
    launcher = RECOVERING[backend].format(shape="-N3")
    job = cluster.begin(f"{launcher} arb run --recover --sizes 8,8M -n 20 --timeout 2s --out out")
    cluster.await_rows(job, 2)
    counter = "cat /sys/class/net/data0/statistics/tx_bytes"
    until(lambda: int(cluster.on("n3", counter)) > 64 << 20)  # some calls into the large size
    cluster.strike("dark", "n3")
    assert cluster.await_end(), job.output
    rows = cluster.rows()
    assert len(rows) == 4 and {row["status"] for row in rows} <= {"ok", "recovered"}, job.output
    assert rows[-1]["survivors"] == "2" and "host n3 (rank 2, task 2) is cut" in rows[-1]["note"]


def test_srun_goes_on_without_a_killed_and_a_frozen_task_and_its_rows_pool_apart(cluster):
    job = sweep(cluster, "gloo", 2, 2)
    cluster.strike("KILL", "n1", task=0)
    await_survivors(cluster, job, 3)
    cluster.strike("STOP", "n2", task=3)
    assert finished(cluster, job)[-1]["note"].endswith(
        "lost earlier: rank 0 (n1, task 0, cpu) died; rank 3 (n2, task 3, cpu) is frozen"
    )
    assert job.wait(30) == 137  # which is why the manual reads run.json

    launcher = RECOVERING["gloo"].format(shape="-N2 --ntasks-per-node 2")
    cluster.run(f"{launcher} arb run --recover --sizes 512K -n 3 --out whole")
    (cluster.work / "both").mkdir()
    cluster.run("arb report out whole --where bytes=512K --csv both/results.csv")
    pooled = {(row["algo"], row["survivors"], row["launches"]) for row in cluster.rows("both")}
    assert pooled == {(algo, n, "1") for algo in ("vendor", "ring") for n in ("2", "4")}


@pytest.mark.parametrize(("backend", "fault"), [("gloo", "off"), ("mpi", "off"), ("mpi", "STOP")])
def test_the_others_end_soon_after_the_first_host_and_name_it(backend, fault, cluster):
    job = sweep(cluster, backend, 3, 1)
    cluster.strike(fault, "n1")
    assert cluster.await_end(3 * (TIMEOUT + 10)), job.output  # scripts/bench times it
    until(lambda: LOST in job.output or job.process.poll() is not None)
    assert LOST in job.output


def test_a_host_whose_first_task_has_died_still_names_the_lost_coordinator(cluster):
    # The tasks write to a file, not through srun, so all that they say is there once they end.
    task = f"exec arb run --recover {PACE} --sizes {SIZES} -n 15 --timeout {TIMEOUT}s --out out"
    launcher = RECOVERING["gloo"].format(shape="-N2 --ntasks-per-node 2")
    job = cluster.begin(f"{launcher} bash -c '{task} 2>>errors'")
    cluster.await_rows(job, 1)
    cluster.strike("KILL", "n2", task=2)
    await_survivors(cluster, job, 3)
    cluster.strike("off", "n1")
    assert cluster.await_end(3 * (TIMEOUT + 10)), job.output
    assert (cluster.work / "errors").read_text().count(LOST) == 1


@pytest.mark.parametrize("transport", ["shm", "shm+tcp"])
def test_shared_memory_inside_hosts_does_not_wait_long_on_a_dark_link(transport, cluster):
    job = sweep(cluster, "gloo", 3, 2, flags=f"--recover --transport {transport}")
    cluster.await_rows(job, 3)
    cluster.strike("dark", "n3")
    assert finished(cluster, job)[-1]["note"].endswith("is cut off from every other host on data0")


def test_without_recover_a_dark_link_ends_the_job_with_its_name(cluster):
    job = sweep(cluster, "gloo", 3, 1, flags="--algo ring,tree,doubling")
    cluster.strike("dark", "n3")
    assert job.wait(60) == 1 and not cluster.left()
    words = " ".join(job.output.split())
    assert "host n3 (rank 2, task 2) is cut off from every other host on data0" in words


def test_half_of_the_hosts_do_not_go_on(cluster):
    job = sweep(cluster, "mpi", 2, 2)
    cluster.strike("dark", "n2")
    assert job.wait(60) and cluster.await_end(10)
    assert "the remaining hosts are not a majority" in " ".join(job.output.split())
    assert not any(row["status"] == "recovered" for row in cluster.rows())


def test_a_link_that_is_dark_from_the_start_is_named_and_a_mended_one_works(cluster):
    line = "GLOO_SOCKET_IFNAME=data0 srun -N3 arb run --sizes 8 -n 2 --timeout 1s --out out"
    cluster.strike("dark", "n2")
    job = cluster.begin(line)
    assert job.wait(60) == 1 and not cluster.left(), job.output
    assert "host n2 (rank 1, task 1) is cut off" in " ".join(job.output.split())
    cluster.do("light", "n2")
    cluster.do("off", "n3")
    cluster.do("boot", "n3")
    cluster.run(line)


def test_the_example_trains_on_after_a_killed_rank_and_a_host_that_loses_its_power(cluster):
    place = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=n1 MASTER_PORT=29500"
    program = f"python {ROOT}/examples/survivors.py 1000000000"
    task = f"echo $$ >pid$SLURM_PROCID; {place} exec {program} >>said 2>&1"
    launcher = RECOVERING["gloo"].format(shape="-N3 -n4")
    job = cluster.begin(f"ARB_LINK_TIMEOUT=3 {launcher} bash -c '{task}'")
    (said := cluster.work / "said").touch()

    def await_training_on(ranks):
        until(
            lambda: f"on {ranks} ranks" in said.read_text() or job.process.poll() is not None, 120
        )
        assert f"on {ranks} ranks" in said.read_text(), said.read_text() + job.output

    await_training_on(4)
    cluster.on("n1", "kill -KILL $(cat pid1)")
    await_training_on(3)
    cluster.strike("off", "n3")
    await_training_on(2)
    text = said.read_text()
    assert re.findall(r"without ranks (.*)", text) == ["[1]", "[2]"]
    steps, losses = zip(*re.findall(r"step (\d+) on \d ranks: loss (\S+)", text))
    assert [*map(int, steps)] == sorted({*map(int, steps)}) and float(losses[-1]) < 0.1
