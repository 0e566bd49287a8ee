"""What `arb report` writes, in LaTeX and in a browser. `.ci/run` installs both."""

import json
import os
import re
import subprocess
from html import unescape
from pathlib import Path

import pytest
from conftest import ROOT

ARTICLE = r"""\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}Text.
\begin{figure}\includegraphics{figure.pdf}\end{figure}\input{narrow}\input{wide}\input{plain}
\end{document}"""
# Added to a copy of the page: it sorts and filters as a reader would, and notes what it sees.
READER = """<script>
const table = document.querySelector("#tables table"), seen = {};
const column = (name) => [...table.tHead.rows[0].cells].find((th) => th.textContent == name);
const shown = (name) => [...table.tBodies[0].rows].filter((row) => !row.hidden)
  .map((row) => row.cells[column(name).cellIndex].textContent);
column("time").click(), seen.up = shown("time");
column("time").click(), seen.down = shown("time");
const box = document.querySelector("input");
box.value = "HRING 64m", box.dispatchEvent(new Event("input")), seen.left = shown("algorithm");
seen.overflow = document.documentElement.scrollWidth - innerWidth;
seen.title = document.querySelector("h1").textContent;
document.title = JSON.stringify(seen);
</script>"""


@pytest.fixture
def study(arb):
    line = "sim --algo all,rmult:radix=4,hring:width=1 --topo torus:shape=4x4 --sizes 8..64M:2"
    assert arb(*line.split(), "--label", "a_b & 100% {x} #1", "--out", "study").code == 0
    return ["report", "study", ROOT / "tests/data/pasted/rccl.log"]


def test_tables_and_a_figure_fit_a_two_column_article(arb, study):
    few = ["--where", "algo=ring,hring,swing,vendor"]
    for flags in (
        [*few, "--pivot", "--latex", "narrow.tex"],
        [*few, "--plot", "figure.pdf", "--figsize", "column"],
        ["--pivot", "--latex", "wide.tex"],
        [*few, "--latex", "plain.tex"],
    ):
        assert arb(*study, *flags).code == 0
    assert (
        "table*" not in Path("narrow.tex").read_text() and "table*" in Path("wide.tex").read_text()
    )
    Path("article.tex").write_text(ARTICLE)
    command = ["pdflatex", "-interaction=nonstopmode", "article"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout


@pytest.mark.parametrize("width", [1300, 500])
def test_the_page_sorts_filters_and_fits_in_a_browser(arb, study, width):
    title = "<img src=x onerror=document.write(1)>"
    assert arb(*study, "--html", "page.html", "--title", title).code == 0
    Path("read.html").write_text(
        Path("page.html").read_text().replace("</body>", READER + "</body>")
    )
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={Path.cwd()}/profile", f"--window-size={width},900"]
    dom = subprocess.check_output([*command, "--dump-dom", "read.html"], text=True, timeout=120)
    seen = json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))
    times = [float(t.split()[0]) * {"µs": 1, "ms": 1e3}[t.split()[1]] for t in seen["up"]]
    assert times == sorted(times) and seen["down"][0] == seen["up"][-1] != seen["up"][0]
    assert sorted(seen["left"]) == ["hring", "hring:width=1"]
    assert seen["overflow"] <= 0 and seen["title"] == title
