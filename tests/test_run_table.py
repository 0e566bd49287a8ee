from dataclasses import replace

import pytest
from made_up import row

from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.pivot import pivots
from allreduce_bench.render.table import print_rows


@pytest.fixture
def table(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(rows, notes=()):
        print_rows(rows, notes)
        return capsys.readouterr().out

    return show


def line(text, word):
    (found,) = [one for one in text.splitlines() if word in one.split()]
    return found


def test_overlapping_intervals_tie_and_a_wrong_row_is_not_ranked(table):
    text = table([row("a", 100), row("b", 101.5), row("c", 110), row("d", 1, status="wrong")])
    assert [line(text, algo).split()[-1] for algo in "abd"] == ["tie", "tie", "wrong"]
    assert "tie" not in line(text, "c") and "best" not in text
    assert line(table([row("a", 100), row("c", 110)]), "a").endswith("best")


def test_many_long_names_fit_80_columns_with_every_figure_whole(table):
    names = [f"hring:width={width},copies=2,lanes=3,chunks=128,more=yes" for width in range(20)]
    rows = [row(name, 1e6 + i, speedup=12.5, bound_us=3.0) for i, name in enumerate(names)]
    text = table(rows)
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("1.00 s") == text.count("12.5×") == 20 and "…" not in text


def test_the_heading_names_source_and_setting(table):
    text = table([row(source="emulated", rate_mbit=100.0), row(source="simulated")])
    for words in ("emulated at 100 Mbit/s", "simulated", "Test MPI 1.0", "Test CPU", "4 ranks"):
        assert words in text


def test_each_note_is_printed_once(table):
    rows = [row("a", bytes=size, note="slow link") for size in (8, 16)] + [row("b", note="said")]
    refused = [replace(one, algo="rail", status="unsupported", note="needs rails") for one in rows]
    text = table(rows + refused, ["said"])
    assert [text.count(note) for note in ("slow link", "said", "needs rails")] == [1, 1, 1]


def test_users_text_is_not_markup(table):
    text = table([row("[/x]:smile:", label="[bold]b", note="[red]\x1b[2Jn")])
    assert "[/x]:smile:" in text and "[bold]b" in text and "[red]" in text and "\x1b" not in text


def test_rank_counts_share_a_table_but_are_ranked_apart(table):
    rows = [
        row(algo, time * dim, ranks=2**dim, topo=f"hypercube:dim={dim}")
        for dim in (3, 4)
        for algo, time in (("a", 10), ("b", 20))
    ]
    text = table(rows)
    assert "hypercube · 8–16 ranks" in text and text.count("best") == 2


def test_a_fault_shows_its_outcome_and_many_trials_their_survival(table):
    struck = row(fault="kill:rank=3", status="recovered", culprit="rank 3", healthy_us=50.0)
    assert line(table([struck]), "ring").endswith("recovered  50.0 µs  100 µs  rank 3")
    trials = [struck] * 3 + [replace(struck, status="failed", time_us=None)]
    text = table(trials)
    assert "4 trials each" in text
    assert line(text, "ring").split()[2:7] == ["75%", "0%", "100", "µs", "2.00×"]


def test_errors_are_shown_for_16_bit_floats_and_beside_stable(table):
    narrow = [row(algo, dtype="bfloat16", max_error=e) for algo, e in (("a", 0.0312), ("b", 0.0))]
    text = table(narrow)
    assert "max error" in text and "0.031" in line(text, "a") and "0" in line(text, "b").split()
    plain = [row("a", dtype="float32", max_error=4.77e-7)]
    assert "max error" not in table(plain)
    assert "4.8e-07" in line(table([*plain, replace(plain[0], algo="stable")]), "a")


def test_a_pivot_shows_a_tiny_error_with_its_digits():
    (sheet,) = pivots([row("a", max_error=4.77e-7)], Grouping(), "max_error")
    assert sheet.lines[0][-1] == "4.8e-07"
