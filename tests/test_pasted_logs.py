"""Logs as people paste them give the right rows, or a message that names the cause."""

import textwrap
from pathlib import Path

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from allreduce_bench.errors import InputError
from allreduce_bench.results.importers.detect import import_log
from allreduce_bench.results.importers.log import Hints, Log

PASTED = ROOT / "tests/data/pasted"
SIZES = [1 << 20, 1 << 24, 1 << 28]
APART, IN_PLACE = ([*zip(SIZES, [4] * 3, t)] for t in ((50, 250, 2500), (48, 240, 2400)))
OSU = [(4, None, 2.5), (1024, None, 6.25), (1 << 20, None, 410)]
IMB = [(4, 2, 1.5), (1 << 20, 2, 300), (4, 4, 3), (1 << 20, 4, 600)]


def text_of(name):
    return (PASTED / name).read_text()


def read(text, **hints):
    said = []
    try:
        rows = import_log(Log(Path("a.log"), text, Hints(**hints), said.append))
    except InputError as error:
        return [], str(error)
    return rows or [], "\n".join(said)


def values(rows):
    return [(row.bytes, row.ranks, row.time_us) for row in rows]


@pytest.mark.parametrize(
    ("name", "in_place", "right", "facts"),
    [
        ("caption_cut.log", True, IN_PLACE, {"placement": "in-place"}),
        ("caption_cut.log", False, APART, {"placement": "out-of-place"}),
        ("one_placement.log", True, APART, {"placement": "out-of-place"}),
        ("hashes_eaten.log", False, APART, {"machine": "NVIDIA A100-SXM4-80GB"}),
        ("ranks_from_busbw.log", False, APART, {}),
        ("wrapped80.log", True, IN_PLACE, {"machine": "NVIDIA A100-SXM4-80GB"}),
        ("rccl.log", False, APART, {"library": "RCCL 2.26.6"}),
        ("prefix_osu.log", False, OSU, {"dtype": "float32"}),
        ("prefix_imb.log", False, IMB, {"groups": ""}),
        ("imb_multi0.txt", False, IMB, {"groups": "2 blocks"}),
        ("imb_nbc.txt", False, [(1024, 4, 6)], {"mode": "nonblocking"}),
        ("oneccl.txt", False, [(1024, 4, 21)], {"library": "oneCCL"}),
        (
            "died_before_table.log",
            False,
            [(None, 4, None)],
            {"status": "failed", "note": "Test CUDA failure common.cu:900 'out of memory'"},
        ),
    ],
)
def test_each_kind(name, in_place, right, facts):
    rows, _ = read(text_of(name), in_place=in_place)
    assert values(rows) == right and {key: getattr(rows[0], key) for key in facts} == facts


def test_a_run_that_died_is_shown_beside_one_that_did_not(arb):
    Path("a.log").write_text(text_of("died_before_table.log") + text_of("rccl.log"))
    done = arb("report", "a.log", "--plot", "a.svg", "--markdown", "a.md")
    assert "out of memory" in done.out and "2.50 ms" in done.out, done.err


@pytest.mark.parametrize(
    ("old", "new"), [("250.0", "25.0"), ("100.66", "10.66"), ("16777216", "777216")]
)
def test_a_row_must_agree_with_its_own_rates(old, new):
    rows, said = read(text_of("rccl.log").replace(old, new))
    assert values(rows) == APART[::2] and "time, algbw and busbw disagree" in said


def test_a_rank_count_comes_from_busbw_only_where_one_alone_fits():
    def ranks(figures):
        return read(f"1048576 262144 float sum -1 {figures} 0 {figures} 0\n")[0][0].ranks

    assert ranks("10.49 100.00 196.88") == 64 and ranks("1048.6 1.00 1.97") is None


WHOLE = [
    (text_of("rccl.log"), APART),
    (text_of("prefix_osu.log").replace("[pod/bench-launcher/main] ", ""), OSU),
    (text_of("prefix_imb.log").replace("(head, rank=0, pid=777) ", ""), IMB),
]
PREFIXES = [
    "{n}: ",
    "[{n}] ",
    "> ",
    "worker-{n} | ",
    "2026-01-02T03:04:{n:02}.5Z ",
    "{n:6}\t",
    "n1:",
]
NOISE = [
    "n1:12:34 [0] NCCL INFO Channel 00/02 : 0 1",
    "3 more processes have sent help",
    "7 8",
    "0",
]


def prefixed(draw, lines):
    prefix = draw(st.sampled_from(PREFIXES))
    return [prefix.format(n=n) + line for n, line in enumerate(lines)]


def without_hashes(draw, lines):
    return [line.removeprefix("#") for line in lines]


def interleaved(draw, lines):
    at = draw(st.integers(0, len(lines)))
    return [*lines[:at], draw(st.sampled_from(NOISE)), *lines[at:]]


def broken_at_a_width(draw, lines):
    width = draw(st.integers(24, 132))
    return [line[at : at + width] for line in lines for at in range(0, len(line) or 1, width)]


def wrapped_at_spaces(draw, lines):
    width = draw(st.integers(24, 100))
    return [part for line in lines for part in textwrap.wrap(line, width)]


def cropped(draw, lines):
    width = draw(st.integers(24, 120))
    return [line[:width] for line in lines]


def cut(draw, lines):
    text = "\n".join(lines)
    at = draw(st.integers(0, len(text)))
    return (text[:at] if draw(st.booleans()) else text[at:]).split("\n")


def short_of_a_line(draw, lines):
    at = draw(st.integers(0, len(lines)))
    return lines[:at] + lines[at + 1 :]


HARMLESS = [prefixed, without_hashes, interleaved]
HARMFUL = [broken_at_a_width, wrapped_at_spaces, cropped, cut, short_of_a_line]


@settings(max_examples=500)
@given(st.sampled_from(WHOLE), st.sampled_from(HARMLESS), st.sampled_from(HARMFUL), st.data())
def test_damage_never_gives_a_wrong_value(log, harmless, harmful, data):
    damages = data.draw(st.permutations([harmless, harmful]))[: data.draw(st.integers(1, 2))]
    text, right = log
    lines = text.splitlines()
    for damage in damages:
        lines = damage(data.draw, lines)
    rows, said = read("\n".join(lines))
    for size, ranks, time in values(rows):
        assert any((size, time) == (s, t) and ranks in (r, None) for s, r, t in right), said
    if damages == [harmless]:
        assert values(rows) == right, said
