from dataclasses import replace
from pathlib import Path

import pytest
from made_up import row, run_folder, save

from allreduce_bench.bench.results.csv_file import read_rows
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.bench.results.sources import find_sources
from allreduce_bench.render import plots
from allreduce_bench.render.fault_plot import reliability
from allreduce_bench.render.grouping import Grouping

TIMES = {(algo, size): 5 + size / 100 for size in (0, 8, 1024) for algo in ("vendor", "_$ring$")}


def trials(count, survived, failed):
    fault = f"cut:link=random,count={count}"
    one = row(time=100 * count, fault=fault, status="recovered", healthy_us=100.0)
    return [one] * survived + [replace(one, status="failed", time_us=None)] * failed


@pytest.mark.parametrize("kind", ["time", "busbw", "scaling", "spread"])
def test_a_plot_carries_its_source_and_users_text(arb, kind):
    run_folder(Path("run"), TIMES, source="emulated", rate_mbit=100.0)
    assert arb("report", "run", "--plot", "p.svg", "--kind", kind).code == 0
    assert "emulated at 100 Mbit/s" in (svg := Path("p.svg").read_text()) and "_$ring$" in svg


@pytest.mark.parametrize(("name", "magic"), [("p.png", b"\x89PNG"), ("new/p.pdf", b"%PDF")])
def test_formats(arb, name, magic):
    assert arb("report", save("a.csv", trials(1, 8, 0) + trials(2, 6, 2)), "--plot", name).code == 0
    assert Path(name).read_bytes().startswith(magic)


def test_beside_other_collectives_allreduce_is_named(arb):
    assert "allreduce" not in arb("report", save("a.csv", [row()])).out
    done = arb("report", save("b.csv", [row(), row(collective="allgather")]), "--plot", "p.svg")
    assert "allreduce" in done.out and "allreduce" in Path("p.svg").read_text()


@pytest.mark.parametrize(("bound", "named"), [(60.0, True), (0.01, False)])
def test_the_bound_is_in_the_legend_only_where_it_is_in_view(arb, bound, named):
    assert arb("report", save("a.csv", [row(bound_us=bound)]), "--plot", "p.svg").code == 0
    assert ("lower bound" in Path("p.svg").read_text()) == named


def test_a_wrong_row_is_not_drawn_and_busbw_turns_the_interval_over():
    rows = [row("a", 100, margin=0.2), row("b", 1, status="wrong")]
    (panel,) = plots.busbw(rows, Grouping())
    ((point,),) = [curve.points for curve in panel.curves]
    assert point == pytest.approx((1024, *(1.536 / time for time in (100, 120, 80))))


def test_reliability_gives_survival_and_slowdown_by_count():
    rows = trials(1, 10, 0) + trials(3, 5, 5)
    assert plots.fitting_kind(rows, Grouping()) == "reliability"
    survival, slowdown = (
        next(reliability(rows, Grouping(), metric)).curves[0].points
        for metric in ("survived", "slowdown")
    )
    assert survival[0] == pytest.approx((1, 100, 72.2, 100), abs=0.1)
    assert survival[1] == pytest.approx((3, 50, 23.7, 76.3), abs=0.1)
    assert [point[:2] for point in slowdown] == [(1, 1), (3, 3)]


def test_spread_shows_each_ranks_own_times(tmp_path):
    folder = RunFolder.create(tmp_path)
    samples = [(0, 0, i, rank, "healthy", 10 + 30 * rank) for i in range(6) for rank in (0, 1)]
    folder.add(row(run=folder.run, case=0), samples)
    rows = read_rows(tmp_path / "results.csv")
    (panel,) = plots.spread(rows, Grouping(), find_sources([tmp_path]))
    assert [point[:2] for point in panel.curves[0].points] == [(0, 10), (1, 40)]


@pytest.mark.parametrize(("kind", "needs"), [("spread", "samples.csv"), ("reliability", "faults")])
def test_a_plot_with_nothing_to_show_says_what_it_needs(arb, kind, needs):
    done = arb("report", save("a.csv", [row()]), "--plot", "p.png", "--kind", kind)
    assert done.code == 2 and needs in done.err and not Path("p.png").exists()
