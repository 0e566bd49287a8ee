"""`arb exec` under real Slurm, with an unedited Gloo script."""

import json
import re

from conftest import ROOT

SCRIPT = ROOT / "tests/data/unedited/gloo.py"
PLACE = "GLOO_SOCKET_IFNAME=data0 MASTER_ADDR=n1 MASTER_PORT=29500"


def ranks_in(output):
    """Return what each rank of the script has printed, in the order of the ranks."""
    found = [json.loads(line) for line in re.findall(r'\{"rank".*?\}', output)]
    return sorted(found, key=lambda each: each["rank"])


def assert_one_summary(output, ranks):
    assert [each["runners"] for each in ranks_in(output)] == [["arb"]] * ranks, output
    assert output.count(f"arb: replaced Gloo for {ranks} ranks on 2 hosts.") == 1, output
    assert re.search(r"^  allreduce +103 .* arb, over (shm\+)?tcp$", output, re.MULTILINE), output
    assert output.count("The command took") == 1 and "no process used Gloo" not in output, output


def test_before_srun_it_speeds_up_an_unedited_gloo_script_across_hosts(cluster):
    """No rank runs on the host of `arb exec`, so rank 0 prints the summary."""
    job = f"srun -N2 -n2 python {SCRIPT} gloo"
    plain = ranks_in(cluster.run(f"{PLACE} {job}"))
    assert [each["runners"] for each in plain] == [["gloo"]] * 2
    output = cluster.run(f"{PLACE} arb exec -- {job}")
    assert_one_summary(output, 2)
    # Each rank gives the median of its calls. scripts/bench measures how large the gain is.
    on_arb = max(each["seconds"] for each in ranks_in(output))
    assert on_arb < min(each["seconds"] for each in plain), (output, plain)
    assert not list(cluster.work.iterdir())


def test_inside_srun_only_the_task_of_rank_0_prints_a_summary(cluster):
    output = cluster.run(f"{PLACE} srun -N2 -n3 arb exec -- python {SCRIPT}")
    assert_one_summary(output, 3)
