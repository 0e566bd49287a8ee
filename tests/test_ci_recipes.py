"""The GitHub job in docs/ci.md, run as it stands, with stand-ins for the installs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ARB, ROOT
from made_up import save

from allreduce_bench.bench.results.csv_file import read_rows

PAGE = (ROOT / "docs" / "ci.md").read_text(encoding="utf-8")
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

pytestmark = pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="no MPI here")


def stand_in(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{body} "$@"\n')
    path.chmod(0o755)


def bash(script, folder, **env):
    env = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{PATH}", "LAUNCHES": "1"} | env
    command = ["bash", "-ec", script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_the_github_job(tmp_path):
    steps = dict(re.findall(r"- name: (.*)\n +run: \|\n((?: {10}.*\n)+)", PAGE))
    for side in ("old", "new"):
        stand_in(tmp_path / side / ".venv/bin/arb", f"exec {shlex.join(ARB)}")
    measured = bash(textwrap.dedent(steps["Measure in turns"]), tmp_path)
    assert measured.returncode == 0, measured.stderr

    def verdict():
        done = bash(textwrap.dedent(steps["Compare"]), tmp_path, GITHUB_STEP_SUMMARY="summary.md")
        summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
        assert "doubling" in summary
        return done.returncode, re.search(r"\*\*(.* in 6 cases)", summary)[1]

    # What a busy machine measures is anyone's guess, so both sides get times of the test's choice.
    def set_times(side, ring):
        path = tmp_path / "results" / side / "results.csv"
        times = {"vendor": 100, "doubling": 100, "ring": ring}
        rows = read_rows(path)
        save(path, [replace(r, time_us=times[r.algo], ci_low_us=None) for r in rows])

    set_times("old", ring=100)
    set_times("new", ring=105)
    assert verdict() == (0, "No regression in 6 cases")
    set_times("new", ring=200)
    assert verdict() == (1, "2 regressions in 6 cases")
