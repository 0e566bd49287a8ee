"""Only the job's own user joins its coordinator."""

from pathlib import Path

import pytest

STRANGER = Path(__file__).with_name("stranger.py")
NO_MUNGE = "mount -t tmpfs tmpfs /run/munge"


@pytest.mark.parametrize(
    ("srun", "first"),
    [
        ("srun -N2", "true"),
        ("srun -N1 -n2", NO_MUNGE),
        ("ARB_SECRET=$RANDOM$RANDOM srun -N2", NO_MUNGE),
        ("srun -N2 --mpi=pmix", NO_MUNGE),
        ("HOME=$PWD srun -N2", NO_MUNGE),
    ],
    ids=["munge", "one host", "secret", "pmix", "shared home"],
)
def test_a_stranger_neither_joins_nor_stalls_the_job(srun, first, cluster):
    """It calls while the coordinator waits for the last task."""
    (cluster.work / "late.py").write_text(
        "import os, subprocess, sys\n"
        "from allreduce_bench import cli\n"
        "from allreduce_bench.bench.launch import outside\n"
        "def dial(*arguments, dial=outside.dial):\n"
        "    if os.environ['SLURM_PROCID'] == '1':\n"
        f"        subprocess.run([sys.executable, {str(STRANGER)!r}], check=True)\n"
        "    return dial(*arguments)\n"
        "outside.dial = dial\n"
        "cli.main()\n"
    )
    task = f"{first}; exec python late.py run --sizes 8 -n 2 --out out"
    output = cluster.run(f"{srun} unshare --mount bash -ec '{task}'")
    assert "the stranger was refused" in output
    assert not list(cluster.work.glob(".arb-job-*"))
    assert [row["status"] for row in cluster.rows()] == ["ok", "ok"]


def test_every_task_gets_the_secret_from_slurms_default_fence_on_busy_hosts(cluster):
    for host in ("n1", "n2"):
        cluster.on(host, "(while :; do :; done) &>/dev/null &")
    ask = "python -c 'from allreduce_bench.bench.cluster import pmix; print(pmix.secret(30))'"
    seen = set()
    for _ in range(8):
        answers = cluster.run(f"env -u SLURM_PMIX_FENCE srun -N4 --mpi=pmix {ask}").split()
        assert answers == answers[:1] * 4 and len(answers[0]) == 32
        seen.add(answers[0])
    assert len(seen) == 8
