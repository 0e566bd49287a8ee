"""Logs as people paste them give the right rows, or a message that names the cause."""

import html
import json
import re
import textwrap
from itertools import combinations
from pathlib import Path

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from allreduce_bench.bench.results.importers.detect import import_log
from allreduce_bench.bench.results.importers.log import Hints, Log
from allreduce_bench.errors import InputError
from allreduce_bench.topology.load import load_topology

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
    "#12 {n}.5 ",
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


@pytest.mark.parametrize(("text", "right"), WHOLE, ids=["nccl", "osu", "imb"])
def test_each_part_of_a_log_may_have_its_own_prefix(text, right):
    def behind(prefix, text=text):
        return "".join(prefix + line for line in text.splitlines(keepends=True))

    script = "#!/bin/bash\n" + "# a comment\n" * 40
    rows, said = read(script + behind(" 0: ") + text + behind("[n1] "))
    assert values(rows) == right * 3, said
    assert values(read(behind("> ", re.sub("(?m)^#", "", text)))[0]) == right


@pytest.mark.parametrize(("text", "right"), WHOLE[1:], ids=["osu", "imb"])
def test_other_programs_and_a_logger_that_repeats_add_no_row(text, right):
    twice = "".join(line * 2 for line in text.splitlines(keepends=True))
    assert values(read(f"Test timeout is 60 s\n{twice}Segmentation fault\n")[0]) == right


def as_html(line):
    return html.escape(line).replace("  ", "&nbsp; ")


def as_dockers(line):
    return json.dumps({"log": line + "\n", "stream": "stdout"})


@pytest.mark.parametrize(("encoded", "cause"), [(as_html, "HTML"), (as_dockers, "Docker")])
@pytest.mark.parametrize(("text", "right"), WHOLE, ids=["nccl", "osu", "imb"])
def test_a_log_that_was_encoded_on_its_way(text, right, encoded, cause):
    rows, said = read("\n".join(map(encoded, text.splitlines())))
    assert values(rows) == right and cause in said


@pytest.mark.parametrize(("text", "right"), WHOLE[1:], ids=["osu", "imb"])
def test_a_row_behind_another_prefix_is_not_lost_in_silence(text, right):
    lines = [f"{'WARN' if '1048576' in line else 'INFO'} {line}" for line in text.splitlines()]
    rows, said = read("\n".join(lines))
    kept = [row for row in right if row[0] != 1 << 20]
    assert values(rows) == kept and said.count("its prefix") == len(right) - len(kept)


def unnamed(ranks, listed, factor, op="sum", blocks=1, last="0"):
    devices = (f"# Rank {n} Group 0 Pid 1 on n{n // 8} device 0 [0x11] A100" for n in range(listed))
    figures = f"{1e3:.1f} 100.00 {100 * factor:.2f}"
    row = f"100000000 {25_000_000 // blocks} float {op} -1 {figures} 0 {figures} {last}"
    return read("\n".join([*devices, row]), ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "listed", "given", "taken"),
    [(16, 2, None, 16), (512, 100, None, None), (512, 2, 512, 512)],
)
def test_rank_lines_that_were_trimmed_give_no_count(ranks, listed, given, taken):
    (row,), said = unnamed(given, listed, 2 * (ranks - 1) / ranks)
    assert (row.time_us, row.ranks, row.hosts) == (1000, taken, None) and str(listed) in said


def test_alltoall_and_sendrecv_are_not_taken_for_their_look_alikes():
    assert unnamed(None, 4, 0.75, "none", 4)[0][0].collective == "allgather"
    assert unnamed(None, 2, 1)[0][0].collective == "allreduce"
    assert unnamed(None, 4, 0.75, "none", 4, "N/A")[0][0].collective == "alltoall"
    assert unnamed(None, 2, 1, last="N/A")[0][0].collective == "sendrecv"


@pytest.mark.parametrize(
    "before", ["Linking a.o > hypercube_perf", "all_gather_perf all_reduce_perf"]
)
def test_a_build_or_a_listing_names_no_program(before):
    assert values(read(f"{before}\n{text_of('hashes_eaten.log')}")[0]) == APART


def test_a_run_that_crashed_or_hung_before_its_table():
    start = text_of("died_before_table.log").partition("hostA: Test")[0]
    (row,), _ = read(start + "[hostA:4100] Signal: Segmentation fault (11)\n")
    assert (row.status, row.ranks, row.note) == ("failed", 4, "Signal: Segmentation fault (11)")
    rows, said = read(start)
    assert not rows and "it hung, or its log was cut" in said


def links(topology):
    return dict(zip(map(tuple, topology.links.tolist()), topology.bandwidth / 1e9))


def test_a_gpu_that_is_off_its_switch_is_called_a_fault(tmp_path):
    topology = load_topology(str(PASTED / "gpu_off_switch.txt"))
    assert {
        a: rate for (a, b), rate in links(topology).items() if b != topology.host
    } == dict.fromkeys([0, 1, 2, 3, 4, 6, 7], 360)
    assert links(topology)[5, topology.host] == 12
    assert "GPU5 has no NVLink" in topology.notes[1] and "hardware fault" in topology.notes[1]
    (file := tmp_path / "weak.txt").write_text(
        re.sub("SYS|NODE", "NV16", text_of("gpu_off_switch.txt"))
    )
    assert "GPU5 has only 16 of 18" in (weak := load_topology(str(file))).notes[1]
    assert links(weak)[5, 9] == 320


def test_rocm_smi(tmp_path):
    def direct(text):
        (file := tmp_path / "box.txt").write_text(text)
        topology = load_topology(f"{file}:xgmi=64")
        return topology.ranks, [pair for pair, rate in links(topology).items() if rate == 64]

    text = text_of("rocm_smi.txt")
    assert direct(text) == (4, [*combinations(range(4), 2)])
    far = text.replace("GPU0   0            15", "GPU0   0  30").replace("GPU1   15", "GPU1   30")
    assert direct(far) == (4, [*combinations(range(4), 2)][1:])
    with pytest.raises(InputError, match="link type is cut short"):
        direct(text.rstrip().rpartition("\n")[0])
    assert direct(text.replace(" ", "\xa0")) == direct(text + text) == direct(text)
    with pytest.raises(InputError, match="two different tables of link type"):
        direct(text + text.replace("XGMI", "PCIE"))


def test_a_matrix_without_its_header_and_last_rows_is_no_smaller_machine(tmp_path):
    (file := tmp_path / "cut.txt").write_text(
        "\n".join(text_of("gpu_off_switch.txt").splitlines()[1:5])
    )
    with pytest.raises(InputError, match="row of GPU4 is missing"):
        load_topology(str(file))
