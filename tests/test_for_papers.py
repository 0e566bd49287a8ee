"""Figures, pivots and the HTML page. tests/cluster compiles and renders them."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from made_up import row, run_folder, save
from matplotlib.image import imread

from allreduce_bench.plan.registry import Registry
from allreduce_bench.render import figure, plots
from allreduce_bench.render.curve_styles import MAX_SERIES, styles
from allreduce_bench.render.findings import findings
from allreduce_bench.render.grouping import Grouping

EVIL = "</table><script>alert(1)</script>"
TIMES = {("vendor", 8): 10, ("ring", 8): 20, ("vendor", 4096): 9000, ("ring", 4096): 3000}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_speedup_has_the_interval_that_both_times_allow():
    rows = [
        row("vendor", 100, margin=0.1),
        row("ring", 50, margin=0.2, baseline="vendor", speedup=2),
    ]
    (panel,) = plots.speedup(rows, Grouping())
    ((point,),) = [curve.points for curve in panel.curves]
    assert point == pytest.approx((1024, 2, 90 / 60, 110 / 40)) and panel.y.mark == 1


def test_an_algorithm_keeps_its_look_and_no_two_are_alike_in_grey():
    built_in = [name for name in Registry.load().algorithms if name != "msccl"]  # has a file
    together = styles(built_in)
    assert all(styles([name, "mine"])[name] == together[name] for name in built_in)
    assert len({(style.marker, style.filled) for style in together.values()}) == len(built_in)
    many = styles(f"mine:chunks={n}" for n in range(MAX_SERIES))
    assert len({style[1:] for style in many.values()}) == MAX_SERIES


def test_no_two_curves_of_a_figure_share_a_colour():
    built_in = [name for name in Registry.load().algorithms if name != "msccl"]  # has a file
    for own in (0, 3, len(built_in)):
        names = [*built_in[:own], *(f"mine:chunks={n}" for n in range(MAX_SERIES - own))]
        assert len({style.colour for style in styles(names).values()}) == MAX_SERIES


def test_panels_and_tables_come_in_the_order_of_their_numbers_under_one_legend(arb):
    latencies = ["5ms", "20ms", "1s", "800us"]
    save("a.csv", [row(topo=f"full:latency={each}") for each in latencies])
    out = arb("report", "a.csv", "--plot", "p.svg", "--figsize", "column").out
    for text in (out, svg := Path("p.svg").read_text()):
        assert re.findall(r"latency=(\w+)", text) == ["800us", "5ms", "20ms", "1s"]
    assert svg.count(">ring<") == 1


def test_a_titled_figure_fits_a_column_and_still_gives_its_source(arb):
    run_folder(Path("run"), TIMES)
    for name in ("p.svg", "p.pdf", "p.png"):
        assert (
            arb("report", "run", "--plot", name, "--title", "$x$", "--figsize", "column").code == 0
        )
    assert "$x$ · measured" in Path("p.svg").read_text() and imread("p.png").shape[1] == 930
    assert b"/FontFile2" in (pdf := Path("p.pdf").read_bytes()) and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plot p.pdf --figsize 0x9", "1.5 to 20 inches"),
        ("--title x", "add --plot"),
        ("--pivot --group-by algo", "keep one"),
        ("--plot p.pdf --kind speedup --where algo=vendor", "a baseline beside"),
    ],
)
def test_flags_that_cannot_work_are_refused(arb, flags, words):
    done = arb("report", save("a.csv", [row("vendor")]), *flags.split())
    assert done.code == 2 and words in done.err


def test_a_pivot_has_one_unit_and_the_best_in_bold(arb):
    save("b.csv", [row(algo, time, bytes=size) for (algo, size), time in TIMES.items()])
    save("a.csv", [row("a", 5), row("b", 1, status="wrong"), row("c", 7)])
    lines = arb("report", "b.csv", "--pivot", "--markdown", "-").out.splitlines()
    assert [line for line in lines if line.startswith("|") and "---" not in line] == [
        "| size | vendor (µs) | ring (µs) |",
        "| 8 | **10.0** | 20.0 |",
        "| 4K | 9000 | **3000** |",
    ]
    assert (
        r"1K & \textbf{5.00} & wrong & 7.00 \\"
        in arb("report", "a.csv", "--pivot", "--latex", "-").out
    )


def test_a_page_opens_with_its_findings_needs_no_network_and_keeps_text_text(arb):
    run_folder(Path("run"), TIMES, label=EVIL)
    save("a.csv", [row(EVIL, status="wrong", note=EVIL), row("b", culprit="rank 3")])
    assert arb("report", "run", "a.csv", "--html", "p.html", "--title", EVIL).code == 0
    page = Page(text := Path("p.html").read_text())
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and "svg" in tags and EVIL in page.text
    links = [v for _, given in page.tags for k, v in given.items() if k.endswith(("href", "src"))]
    assert links and all(link.startswith("#") for link in links)
    findings = " ".join(Page(text.partition('id="plots"')[0]).text)
    assert re.search(
        r"wrong.*rank 3.* 8 vendor.* 4K ring [23].\d\d ms [23].\d\d×", findings, re.DOTALL
    )


def test_the_terminal_keeps_plans_short_sizes_alike_and_the_bound_where_it_limits(arb):
    sizes = [8, 4096, 4504, *range(1 << 20, 40 << 20, 1 << 20)]
    rows = [row("a", 500, bytes=n, plan=f"a:chunks={n}", bound_us=min(n, 250)) for n in sizes]
    out = arb("report", save("a.csv", rows)).out
    assert "40 more in the plan column" in " ".join(out.split()) and "4K" not in out
    bounds = {words[0]: words[-1] for line in out.splitlines() if (words := line.split())}
    assert bounds["4096"] == "2.00" and bounds["8"] != "62.5"
    assert "what, and its parameters" in arb("list").out


def test_panels_say_once_what_they_share_and_fit_a_page(arb):
    def plot(count, name, *flags):
        save("a.csv", [row(case=n, label=f"job{n}") for n in range(count)])
        return arb("report", "a.csv", "--plot", name, "--figsize", "column", *flags).err

    assert plot(3, "p.png") == "" and imread("p.png").shape[0] <= 300 * figure.TALLEST
    assert "taller than a page" in plot(5, "p.svg", "--title", "Mine")
    drawn = Path("p.svg").read_text()
    assert "job4 · measured" in drawn and "Mine" in drawn and "Test CPU" not in drawn


def test_a_pivot_marks_a_shared_note_once_and_owns_up_to_failed_trials(arb):
    noted = [row("vendor", 10, bytes=size, case=size, note="noisy") for size in (8, 16)]
    save("a.csv", [*noted, row(bytes=8, case=1), row(bytes=8, case=2, status="failed")])
    text = arb("report", "a.csv", "--pivot", "--markdown", "-").out.replace("\\", "")
    assert "| vendor [1] (µs) |" in text and "| 8 | **10.0** | (1/2) 100 |" in text


def test_latex_folds_long_names_and_splits_long_tables_and_notes(arb):
    names = ["vendor", "ring", "mine:" + "option=1," * 12]
    rows = [
        row(name, bytes=1024 * size, case=size * 3 + n, note=f"note {size} " * 30)
        for size in range(1, 13)
        for n, name in enumerate(names)
    ]
    save("a.csv", rows)
    text = arb("report", "a.csv", "--latex", "-").out
    lines = [line.split("&") for line in text.splitlines() if line.endswith("\\\\")]
    assert max(len(line[1]) for line in lines) < 50 and text.count("option=1") == 12 * 12
    assert all(re.match(r"\s*\d+K &", part) for part in text.split("\\midrule")[1:])
    assert text.count("\\begin{table*}") > text.count("\\caption") > 1


def test_latex_has_no_character_that_stops_pdflatex(arb):
    save("a.csv", [row(label="α≥é 名")])
    text = arb("report", "a.csv", "--latex", "-").out
    assert r"$\alpha$$\geq$é {\ifdefined\Umathchar{}名\else(U+540D)\fi}" in text


@pytest.mark.parametrize("flags", ["--json run/run.json", "--csv run/samples.csv", "--html p.svg"])
def test_an_export_overwrites_neither_a_run_nor_the_plot(arb, flags):
    run_folder(Path("run"), TIMES)
    done = arb("report", "run", "--plot", "p.svg", *flags.split())
    assert done.code == 2 and "name another file" in done.err


def test_a_failure_names_the_setting_that_it_is_in():
    rows = [row(ranks=4), *(row(ranks=ranks, status="wrong") for ranks in (6, 12))]
    troubles = next(findings(rows, Grouping()))
    assert [line[troubles.columns.index("ranks")] for line in troubles.lines] == ["6", "12"]


@pytest.mark.parametrize("width", [20, 40, 80])
@pytest.mark.parametrize("flags", [[], ["--pivot"]])
def test_a_table_that_is_too_wide_is_split_and_no_number_is_cut(arb, monkeypatch, width, flags):
    topologies = ["hypercube:dim=4", "torus:shape=4x4", "rail:servers=2,gpus=8", "ring", "full"]
    cases = [(algo, topo) for algo in ("hring", "tree") for topo in topologies]
    rows = [row(algo, 14.3 + n, topo=topo) for n, (algo, topo) in enumerate(cases)]
    monkeypatch.setenv("COLUMNS", str(width))
    out = arb("report", save("a.csv", rows), "--versus", "topo", *flags).out
    assert all(f"{one.time_us:.1f}" in out.split() for one in rows), out
    assert "…" not in out and max(map(len, out.splitlines())) <= max(width, 40)
