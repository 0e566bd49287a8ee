"""Healthy jobs under real Slurm, across hosts."""

import re

import pytest
from conftest import ROOT

from allreduce_bench.bench.results.csv_file import read_rows

QUICK = "run --sizes 8,64K -n 3 --out out"
TORCHRUN = "torchrun --nnodes 2 --master-addr n1 --node-rank $SLURM_PROCID --nproc-per-node"
UNEVEN = "-N3 -n5"  # 2, 2 and 1


@pytest.mark.parametrize(
    ("line", "backend", "hosts", "ranks"),
    [
        (f"srun {UNEVEN} arb {QUICK} --transport shm", "gloo", 3, 5),
        (f"srun {UNEVEN} --mpi=pmix arb {QUICK} --backend mpi --transport shm+tcp", "mpi", 3, 5),
        (f"srun {UNEVEN} --mpi=pmix arb {QUICK} --backend mpi --algo ring,halving", "mpi", 3, 5),
        (f"srun -N2 -n4 --mpi=pmix arb {QUICK} --backend mpi --transport shm", "mpi", 2, 4),
        (f"salloc {UNEVEN} mpirun arb {QUICK} --transport shm", "mpi", 3, 5),
        (
            f"srun -N2 bash -c '{TORCHRUN} $((1 + SLURM_PROCID)) -m allreduce_bench {QUICK}'",
            "gloo",
            2,
            3,
        ),
    ],
    ids=["srun", "sockets", "pmix", "pmix shm", "mpirun", "torchrun"],
)
def test_sweeps(line, backend, hosts, ranks, cluster):
    output = cluster.run(line)
    rows = read_rows(cluster.work / "out/results.csv")
    assert len(rows) >= 4 and "Another user" not in output
    assert {(r.status, r.source, r.backend, r.hosts, r.ranks, r.culprit) for r in rows} == {
        ("ok", "measured", backend, hosts, ranks, "")
    }
    assert not cluster.left()
    assert [cluster.on(host, "ls /dev/shm") for host in ("n1", "n2")] == ["", ""]


def test_bare_rail_takes_its_shape_from_the_hosts_however_tasks_are_dealt(cluster):
    srun = "srun -N3 --ntasks-per-node 2 -m cyclic --mpi=pmix"
    cluster.run(f"{srun} arb {QUICK} --backend mpi --algo rail --topo rail")
    assert {(row["status"], row["topo"]) for row in cluster.rows()} == {
        ("ok", "rail:servers=3,gpus=2")
    }
    assert [(each["host"], each["task"]) for each in cluster.info()["ranks"][:3]] == [
        ("n1", 0),
        ("n1", 3),
        ("n2", 1),
    ]


def test_the_probe_names_a_slow_host(cluster):
    cluster.on("n3", "tc qdisc add dev mgmt0 root tbf rate 200mbit burst 64k latency 50ms")
    job = cluster.begin("srun -N4 --mpi=pmix arb topo --probe --backend mpi --save here.toml")
    assert job.wait() == 1 and "Slow host n3" in job.output, job.output
    cluster.run("arb sim --topo here.toml --sizes 1K")


def test_scancel_then_resume_with_the_folder_on_the_first_host_only(cluster):
    srun = "srun -N3 --mpi=pmix --chdir /tmp arb run"
    flags = f"--backend mpi --sizes 1K..1M -n 10 --plugin {ROOT}/tests/cluster/pace.py"
    job = cluster.begin(f"{srun} {flags} --out $PWD/out")
    cluster.await_rows(job, 2)
    assert len(cluster.left()) == 4
    cluster.on("head", "scancel 1")
    assert job.wait() and cluster.await_end(10)
    first = cluster.rows()[:2]
    assert sum(row["status"] == "ok" for row in cluster.rows()) < 22
    cluster.on("n1", "mv out /tmp/out; touch hurry")
    cluster.run(f"{srun} --resume out")
    cluster.on("n1", "mv /tmp/out out")
    assert [row["status"] for row in cluster.rows()] == ["ok"] * 22
    assert cluster.rows()[:2] == first


@pytest.mark.parametrize("launcher", ["srun -N2 arb", f"srun -N2 bash -c '{TORCHRUN} 1 $0 $@' -m"])
def test_host_names_that_lead_to_loopback(launcher, cluster):
    for host in ("n1", "n2"):
        cluster.on(
            host,
            f"own=$(sed 's/.* {host}$/127.0.1.1 {host}/' /etc/hosts); echo \"$own\" >/etc/hosts",
        )
        assert cluster.on(host, f"getent hosts {host}").startswith("127.0.1.1")
    cluster.run(f"{launcher} {'allreduce_bench' * launcher.endswith('-m')} {QUICK}")
    assert [(row["status"], row["hosts"]) for row in cluster.rows()] == [("ok", "2")] * 4


def test_the_shell_of_srun_pty_is_no_rank(cluster):
    (cluster.work / "typed").write_text(f"arb {QUICK} --backend mpi --ranks 3\nexit\n")
    cluster.run("script -qec 'srun -n8 --pty bash --norc' /dev/null <typed")
    assert [(row["status"], row["ranks"]) for row in cluster.rows()] == [("ok", "3")] * 4


def test_a_launcher_that_sets_only_pmix_rank(cluster):
    hide = "unset SLURM_PROCID SLURM_LOCALID SLURM_STEP_NUM_TASKS"
    cluster.run(f"srun -N2 -n3 --mpi=pmix bash -c '{hide}; exec arb {QUICK}'")
    assert {(r["status"], r["backend"], r["hosts"], r["ranks"]) for r in cluster.rows()} == {
        ("ok", "mpi", "2", "3")
    }


# What the test cluster runs in place of the manual's long jobs and the reader's own programs.
SMALLER = {
    "--sizes 64M --duration 1h": "--sizes 64K --duration 3s",
    "-N4 --ntasks-per-node 16": "-N2 --ntasks-per-node 2",
    "arb tune": "arb tune --algo vendor:algo=recursive_doubling --sizes 1K --runs 1 -n 6",
    "./your_program": "python -c 'from mpi4py import MPI; MPI.COMM_WORLD.allreduce(1)'",
    "4 train.py": "2 train.py",
    " train.py": " --standalone examples/tensor_parallel.py arb",
}


def manual():
    """Each block of the manual that starts a launcher, and each such command in its text."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        blocks = re.findall(r"^```\w*\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        inline = re.findall(r"`(\w+ [^`\n…]*\barb [^`\n…]*)`", text)
        for number, script in enumerate([*blocks, *inline]):
            if re.search(r"^ *(\w+=\S+ )*(srun|mpirun|mpiexec|torchrun) ", script, re.MULTILINE):
                yield pytest.param(script, id=f"{page.name} {number}")


@pytest.mark.parametrize("script", list(manual()))
def test_the_manual(script, cluster):
    for theirs, ours in SMALLER.items():
        script = script.replace(theirs, ours)
    (cluster.work / "job.sh").write_text(script)
    (cluster.work / "examples").symlink_to(ROOT / "examples")
    if "#SBATCH" in script:
        line = "LAUNCHES=1 sbatch --wait --output log job.sh; code=$?; cat log; exit $code"
    elif "--nodes" in script:
        line = "bash -e job.sh"
    else:
        line = "salloc --nodes 2 --ntasks-per-node 2 bash -e job.sh"
    job = cluster.begin(f"export PYTHONPATH={ROOT}/tests/cluster/even_hosts; {line}")
    assert job.wait(200) == 0, job.output
    made = [*cluster.work.rglob("results.csv"), *cluster.work.glob("*.toml")]
    assert (made or not re.search(r"(arb|_bench) (run|tune|topo)", script)) and not cluster.left()
    hosts = 1 if script.startswith("arb ") else 2
    for path in cluster.work.rglob("results.csv"):
        assert {(row.status, row.hosts) for row in read_rows(path)} == {("ok", hosts)}


@pytest.mark.parametrize("layout", ["-N2 -n4", UNEVEN])
def test_the_torch_backend_shares_memory_within_a_host_and_sends_between(layout, cluster):
    place = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=n1 MASTER_PORT=29500"
    script = f"GLOO_SOCKET_IFNAME=data0 {place} python {ROOT}/tests/cluster/across_hosts.py"
    assert "right on every rank" in cluster.run(f"srun {layout} bash -c '{script}'")
    assert not cluster.left()
