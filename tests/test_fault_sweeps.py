"""Ranges in `--fault`, and the tables, figures and findings that they give."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import pytest
from made_up import row, save
from matplotlib.image import imread

from allreduce_bench.bench.results.fault_sweeps import fault_sweeps
from allreduce_bench.errors import InputError
from allreduce_bench.render.fault_plot import reliability
from allreduce_bench.render.findings import findings
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.studies.options import load_options


def expanded(text):
    return [",".join(map(str, point.fault)) for point in load_options({"fault": [text]}).points]


@pytest.mark.parametrize(
    ("start", "values", "expected"),
    [
        ("slow:link=0-1,factor=", "2..17", ["2", "4", "8", "16"]),
        ("slow:link=0-1,factor=", "1..100:10", [None, "10", "100"]),
        ("slow:link=0-1,factor=", "1..2.25:1.5", [None, "1.5", "2.25"]),
        ("delay:rank=1,time=", "500us..2ms", ["0.5ms", "1ms", "2ms"]),
        ("delay:rank=1,time=", "0..0.3s:100ms", [None, "100ms", "200ms", "300ms"]),
        ("loss:link=0-1,rate=", "0.001..0.3%:0.1%", ["0.1%", "0.2%", "0.3%"]),
    ],
)
def test_a_range_is_a_sweep_whose_harmless_value_is_the_healthy_case(start, values, expected):
    assert expanded(start + values) == [start + value if value else "" for value in expected]


def test_other_faults_act_at_every_point_of_a_range():
    assert expanded("kill:rank=2,slow:link=0-1,factor=1..2") == [
        "kill:rank=2",
        "kill:rank=2,slow:link=0-1,factor=2",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slow:link=0-1,factor=8..2", "does not rise"),
        ("slow:link=0-1,factor=2..8:1", "does not rise"),
        ("delay:rank=1,time=0..8ms", "0..80ms:20ms"),
        ("delay:rank=1,time=1..8", "give a unit"),
        ("slow:link=0-1,factor=2..inf", "'inf' is not a number"),
        ("delay:rank=1,time=0..1s:1us", "more than 100 values"),
        ("delay:rank=1,time=1ms..99ms:1ms," * 3 + "kill:rank=0", "10,000 combinations"),
    ],
)
def test_a_bad_range_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        expanded(text)


@pytest.mark.parametrize(
    ("cells", "title", "amounts"),
    [
        ([f"delay:rank=1,time={t}" for t in ("5ms", "1s", "2000us")], "delay", [2, 5, 1000]),
        (["slow:link=0-1,factor=4", "", "slow:link=0-1,factor=2"], "slow factor", [1, 2, 4]),
        (["cut:link=0-1,cut:link=2-3", "cut:link=0-1", "cut:link=0-2", ""], "faults", [0, 1, 2]),
        (["loss:link=0-1,rate=0.02", "loss:link=0-1,rate=1%"], "loss", [1, 2]),
    ],
)
def test_stored_rows_make_a_sweep_however_their_amounts_were_written(cells, title, amounts):
    strangers = [row(fault="kill:rank=1"), row(fault="pulled a cable")]
    (sweep,), others = fault_sweeps([*(row(fault=cell) for cell in cells), *strangers])
    assert (sweep.varied.amount.title, list(sweep.points)) == (title, amounts)
    assert len(sweep.rows) == len(cells) and others == strangers


def study():
    """`slow` never slows down, but `fast` is faster at every count. One trial of `fast` fails."""
    rows = []
    for count, times in ((2, {"slow": 160, "fast": 60}), (1, {"slow": 160, "fast": 50})):
        for algo, time in times.items():
            one = row(algo, time, fault=f"cut:link=random,count={count}", status="recovered")
            one = replace(one, healthy_us=160.0 if algo == "slow" else 25.0, bound_us=20.0 * count)
            rows += [replace(one, culprit=f"link 0-{trial}") for trial in range(1, 5)]
    rows[4] = replace(rows[4], status="failed", time_us=None)
    rows[-1] = replace(rows[-1], status="masked")
    return rows


def curves(panel):
    return {curve.name: [point[:2] for point in curve.points] for curve in panel.curves}


def test_the_plot_has_time_then_time_over_the_bound_then_survival():
    (time,) = reliability(study(), Grouping())
    assert curves(time) == {
        "slow": [(1, 160), (2, 160)],
        "fast": [(1, 50), (2, 60)],
        "lower bound": [(1, 20), (2, 40)],
    }
    over, survived = map(curves, time.below)
    assert over == {"slow": [(1, 8), (2, 4)], "fast": [(1, 2.5), (2, 1.5)]}
    assert survived["fast"] == [(1, 100), (2, 75)]
    (masked,) = reliability(study(), Grouping(), "masked")
    assert curves(masked)["fast"] == [(1, 25), (2, 0)] and not masked.below


@pytest.mark.parametrize(
    ("flags", "label"), [("--metric busbw_gbs", "busbw"), ("--baseline slow", "speedup over slow")]
)
def test_the_plot_follows_metric_and_baseline(arb, flags, label):
    assert arb("report", save("a.csv", study()), "--plot", "p.svg", *flags.split()).code == 0
    assert label in Path("p.svg").read_text()


def test_a_metric_chooses_the_plot_against_size_or_says_that_it_cannot(arb):
    save("a.csv", [row(bound_us=50.0)])
    assert arb("report", "a.csv", "--plot", "p.svg", "--metric", "bound").err == ""
    assert "time / lower bound" in Path("p.svg").read_text()
    assert "changes nothing" in arb("report", "a.csv", "--plot", "p.svg", "--metric", "steps").err
    assert (
        arb("report", "a.csv", "--wide", "-", "--metric", "bound").rows[0]["ring over_bound"] == "2"
    )
    assert "2.00" in arb("report", "a.csv", "--pivot", "--metric", "over_bound").out.split()


def test_the_table_has_time_bound_and_the_masked_share_in_order(arb):
    out = arb("report", save("a.csv", study())).out
    assert "fault cut:link=random · size 1K · 4 trials each" in out
    assert [line.split()[:7] for line in out.splitlines() if " fast " in line] == [
        ["1", "fast", "100%", "25%", "50.0", "µs", "2.50"],
        ["2", "fast", "75%", "0%", "60.0", "µs", "1.50"],
    ]


def test_the_findings_sum_up_trials_but_list_a_wrong_one():
    summary, rest = findings(study(), Grouping())
    assert dict(zip(summary.columns, summary.lines[1])) == {
        "algorithm": "fast",
        "fastest at": "1, 2",
        "time": "50.0 µs–60.0 µs",
        "×bound": "1.50–2.50",
        "survived": "7 of 8",
        "masked": "1 of 8",
        "first fails at": "2",
    }
    assert rest.notes == ["No result was wrong."]
    _, failures = findings([*study(), replace(study()[0], status="wrong")], Grouping())
    assert [line[0] for line in failures.lines] == ["wrong"]


def test_a_simulated_sweep_gives_one_table_and_a_compact_figure(arb):
    line = "--algo ring,halving --topo hypercube --sizes 1M --fault delay:rank=1,time=0..4ms:2ms"
    assert arb("sim", *line.split(), "--out", "late").code == 0
    out = arb("report", "late", "--plot", "p.png", "--figsize", "column").out
    assert re.findall(r"(\d) ms  (\w+) ", out)[:4:2] == [("2", "ring"), ("4", "ring")]
    assert out.count("fault delay:rank=1") == 1 and "×bound" in out
    assert imread("p.png").shape[0] < 3.6 * 300


def test_a_copy_masks_one_cut_and_the_curve_file_counts_that(arb):
    line = "--algo hring:copies=2 --topo hypercube:dim=4 --sizes 1M --trials 3 --out curve"
    done = arb("sim", *line.split(), "--fault", "cut:link=random,count=0..1")
    points = csv.DictReader(Path("curve/reliability.csv").read_text().splitlines())
    assert [point["masked"] for point in points] == ["0", "3"]
    assert re.search(r"1  hring:copies=2 +100% +100% ", done.out)


@pytest.mark.parametrize(
    ("collective", "sent"), [("allreduce", 1), ("reduce_scatter", 7 / 8), ("allgather", 1 / 8)]
)
def test_the_bound_counts_a_late_rank_and_no_algorithm_beats_it(arb, collective, sent):
    algos = "ring,halving,stragglar"
    line = (
        f"--algo {algos} --topo full:link=10 --ranks 8 --sizes 8M --collective {collective} --csv -"
    )
    done = arb("sim", *line.split(), "--fault", "delay:rank=7,time=0..20ms:20ms")
    rows = [each for each in done.rows if each["time_us"]]
    assert all(float(each["time_us"]) > float(each["bound_us"]) for each in rows)
    (bound,) = {float(each["bound_us"]) for each in rows if each["fault"]}
    assert bound == pytest.approx(20e3 + sent * (8 << 20) / 10e3)


def test_a_late_rank_does_not_lighten_the_load_that_check_shows(arb):
    line = "check --algo ring --ranks 4 --sizes 1M --fault delay:rank=1,time=20ms"
    assert "1.00×  proved" in arb(*line.split()).out
