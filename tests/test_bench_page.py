"""`scripts/bench --write` keeps docs/performance.md true. The sections here are made up."""

import os
import re
import sys
from types import SimpleNamespace

import pytest
from benchmarks import page, runner
from benchmarks.harness import THOROUGH, Figure, Unavailable, effort
from click.testing import CliRunner

OLD = f"{page.HEADER}\n| old | measured | 1 | 2 | yes |\n\nThe command: an old one."
PAGE = f"""\
<!-- machine -->
Another machine.
<!-- end -->

Prose before.

<!-- table first on Old chip -->

{OLD}

<!-- end -->

Prose between.

<!-- table second -->
<!-- end -->
"""


def good():
    yield Figure(r"a | b \1", "measured", f"{effort(3, 100)} of them", "all", True)
    yield Figure("no target", "measured", "7", "", False)


def missing_its_target():
    yield Figure("slow", "emulated", "3×", "at most 2×", False)


def unavailable():
    yield from good()
    raise Unavailable("no GPU")


def failing():
    yield from good()
    raise KeyError("ring")


def crashing():
    os._exit(9)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Return a function that runs the script on a made-up page, with the given sections."""
    monkeypatch.setattr(page, "PATH", tmp_path / "performance.md")
    monkeypatch.setattr(page, "this_machine", lambda: "New chip")
    monkeypatch.setattr(runner, "_stolen_seconds", lambda: 0.0)
    monkeypatch.setenv(THOROUGH, "")
    page.PATH.write_text(PAGE, encoding="utf-8")

    def run(*arguments, **sections):
        monkeypatch.setattr(runner, "SECTIONS", list(sections))
        for name, measure in sections.items():
            monkeypatch.setitem(sys.modules, f"benchmarks.{name}", SimpleNamespace(measure=measure))
        return CliRunner().invoke(runner.main, arguments)

    return run


def text():
    return page.PATH.read_text(encoding="utf-8")


def tables():
    return {table["section"]: table["body"].strip() for table in page.TABLE.finditer(text())}


def test_every_section_has_one_place_on_the_page():
    assert {"shm", "faults"} <= set(runner.SECTIONS)
    assert page.without_a_place(runner.SECTIONS) == []
    assert len(tables()) == text().count("<!-- table")
    assert len(page.MACHINE.findall(text())) == 1


def test_every_table_names_its_command_and_its_machine():
    own = page.MACHINE.search(text())["body"]
    for table in page.TABLE.finditer(text()):
        if "|" in table["body"]:
            assert re.search(r"^The command: .*`scripts/bench ", table["body"], re.MULTILINE)
            assert f": {table['machine']}." in own + table["body"]


def test_the_prose_holds_no_ratio_or_percentage():
    assert re.findall(r"\d(?:×(?!\d)|%| times)", page.TABLE.sub("", text())) == []


def test_a_section_with_no_place_is_refused_before_anything_runs(bench):
    done = bench("--write", first=good, third=good)
    assert done.exit_code == 2 and "<!-- table third -->" in done.output
    assert text() == PAGE


def test_only_write_changes_the_page_and_a_missed_target_exits_1(bench):
    assert bench(first=missing_its_target).exit_code == 1
    assert text() == PAGE
    assert bench("--write", first=missing_its_target).exit_code == 1
    assert tables()["first"] == (
        f"{page.HEADER}\n| slow | emulated | 3× | at most 2× | **no** |\n\n"
        "The command: `scripts/bench first`."
    )


def test_a_table_says_how_much_time_a_hypervisor_took(bench, monkeypatch):
    monkeypatch.setattr(runner, "_stolen_seconds", iter([5.0, 7.0]).__next__)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=iter([0, 0, 10, 10]).__next__))
    assert bench("--write", first=good).exit_code == 0
    assert tables()["first"].endswith("host took away 20% of a core's time.")


def test_a_table_names_its_machine_only_while_that_is_not_the_pages(bench, monkeypatch):
    for _ in range(2):
        assert bench("--write", second=good).exit_code == 0
        assert tables() == {
            "first": f"{OLD}\nThe machine for this table: Old chip.",
            "second": f"{page.HEADER}\n| a \\| b \\1 | measured | 3 of them | all | yes |\n"
            "| no target | measured | 7 |  |  |\n\nThe command: `scripts/bench second`.",
        }
    assert "names another: New chip." in text() and "Another machine" not in text()
    assert "\n\nProse before.\n\n" in text() and "\n\nProse between.\n\n" in text()
    monkeypatch.setattr(page, "this_machine", lambda: "Old chip")
    bench("--write", "--thorough", second=good)
    assert tables()["first"] == OLD
    assert "100 of them" in tables()["second"]
    assert tables()["second"].endswith("`scripts/bench --thorough second`.")


@pytest.mark.parametrize(("first", "code"), [(unavailable, 0), (failing, 1), (crashing, 1)])
def test_a_section_that_fails_keeps_its_table_and_stops_no_other(bench, first, code):
    done = bench("--write", first=first, second=good)
    assert done.exit_code == code
    assert tables()["first"].startswith(OLD) and "3 of them" in tables()["second"]
    assert re.search(r"^first: (FAILED|not run \(no GPU\)); \d+ s$", done.output, re.MULTILINE)
