"""`scripts/reproduce`, on a machine that refuses to emulate."""

import csv
import shlex
import shutil

import pytest
from conftest import ARB, ROOT, start


@pytest.fixture
def reproduce(tmp_path):
    """The script in a checkout of its own, where `arb run` exits as it does with no namespaces."""
    scripts = tmp_path / "check out" / "scripts"
    scripts.mkdir(parents=True)
    shutil.copy(ROOT / "scripts" / "reproduce", scripts)
    (scripts.parent / "configs").symlink_to(ROOT / "configs")
    (scripts / "arb").write_text(f'#!/bin/sh\n[ "$1" = run ] && exit 2\n{shlex.join(ARB)} "$@"\n')
    (scripts / "arb").chmod(0o755)
    return lambda *arguments: start(*arguments, cwd=tmp_path, before=[scripts / "reproduce"])


@pytest.mark.slow
def test_quick_simulates_every_paper_that_it_cannot_emulate(reproduce, tmp_path):
    done = reproduce("--quick", "my results")
    assert done.code == 0, done.err
    assert "hring cannot be emulated here" in done.err
    folder = tmp_path / "my results"
    rows = list(csv.DictReader((folder / "papers.csv").read_text().splitlines()))
    assert {row["source"] for row in rows} == {"simulated"}
    for paper in ("hring", "rail", "switch", "rmult", "collab"):
        assert any(row["algo"] == row["label"] == paper and row["speedup"] for row in rows)
        assert (folder / f"{paper}.png").read_bytes().startswith(b"\x89PNG")
    assert {row["algo"] for row in rows if row["label"] == "tori"} == {"hring", "swing", "trivance"}
    assert any(row["label"] == "rmult-fabric" and row["time_us"] for row in rows)


@pytest.mark.parametrize(("argument", "message"), [("--fast", "usage"), (".", "in use")])
def test_bad_arguments_are_refused(reproduce, argument, message):
    done = reproduce(argument)
    assert done.code == 2 and message in done.err
