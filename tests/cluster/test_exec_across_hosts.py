"""`arb exec` under real Slurm, where no rank runs on the host of `arb exec`."""

import re

from conftest import ROOT


def test_an_unedited_gloo_script_runs_on_arb_across_hosts(cluster):
    variables = "GLOO_SOCKET_IFNAME=data0 MASTER_ADDR=n1 MASTER_PORT=29500"
    script = ROOT / "tests/data/unedited/gloo.py"
    output = cluster.run(f"{variables} arb exec -- srun -N2 -n3 python {script} gloo")
    assert output.count('"runners": ["arb"]') == 3, output
    assert output.count("arb: replaced Gloo for 3 ranks on 2 hosts.") == 1
    assert re.search(r"^  allreduce +103 .* arb, over shm\+tcp$", output, re.MULTILINE), output
    assert "no process used Gloo" not in output and "The command took" in output
    assert not list(cluster.work.iterdir())
