"""The manual's `arb` commands run, and its links lead somewhere.

A command exits 0 unless its comment says `exits N`. In a console block it follows `$ `, and what it
prints follows it, with `…` for lines that are left out.
"""

import csv
import json
import re
import shlex
import shutil
from collections import Counter
from functools import partial

import pytest
from conftest import ROOT
from real import Forked

from allreduce_bench.bench.cluster.fabric import network
from allreduce_bench.cli import invoke

PAGES = sorted((ROOT / "docs").glob("*.md"))


def commands(page):
    """Each one's arguments, its exit code, and a pattern for its output."""
    blocks = re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for kind, block in blocks:
        block = block.replace("\\\n", " ")
        runs = block.splitlines() if kind == "sh" else re.split(r"^\$ ", block, flags=re.MULTILINE)
        for line, _, shown in (run.partition("\n") for run in runs if run.startswith("arb ")):
            code = re.search(r"# exits (\d+)", line)
            output = "(.*\n)*".join(map(re.escape, (shown or "…\n").split("…\n")))
            yield shlex.split(line, comments=True)[1:], int(code[1]) if code else 0, output


def tutorial_leaves_timelines_and_figures(folder):
    for name, ranks in (("simulated.json", 16), ("measured.json", 4)):
        events = json.loads((folder / name).read_text())["traceEvents"]
        tracks = {(e["pid"], e["tid"]) for e in events if e["ph"] == "X"}
        assert set(Counter(call for call, _ in tracks).values()) == {ranks}
    for name in ("steps.png", "torus.png"):
        assert (folder / name).read_bytes().startswith(b"\x89PNG")
    with open(folder / "torus/results.csv") as file:
        times = {(r["algo"], int(r["bytes"])): float(r["time_us"]) for r in csv.DictReader(file)}
    gains = [
        times["butterfly", size] / times["swing", size] for size in sorted({s for _, s in times})
    ]
    assert min(gains) > 1 and 1.8 < gains[0] < 2.2 and gains[-1] > 6


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_run(page, tmp_path):
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for arguments, code, output in commands(page):
        done = Forked(partial(invoke, arguments), tmp_path).finish()
        if network.obstacle() and "cannot emulate" in done.err:
            pytest.skip(network.obstacle())
        assert done.code == code, (arguments, done.err)
        assert re.fullmatch(output, done.out), (arguments, done.out)
    if page.name == "tutorial.md":
        tutorial_leaves_timelines_and_figures(tmp_path)


def test_the_tutorial_shows_its_examples():
    page = (ROOT / "docs/tutorial.md").read_text()
    wrong, fix = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert wrong == (ROOT / "examples/butterfly_bug.py").read_text()
    assert (ROOT / "examples/butterfly.py").read_text().endswith(fix)


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
