"""`arb` as a process: closed streams, Ctrl-C, ASCII terminals and arguments that are not UTF-8."""

import io
import os
import shutil
import signal
import subprocess
import sys

import pytest
from children import started
from conftest import ARB, ROOT, start

from allreduce_bench.commands.group import COMMANDS
from allreduce_bench.errors import InputError
from allreduce_bench.render.sheet import print_sheets, sheet
from allreduce_bench.units import parse_series

PLAIN = ROOT / "tests/data/9e26b0e/plain"
SIM = ["sim", "--algo", "ring,doubling", "--sizes", "8,1K"]
UNICODE = {"PYTHONIOENCODING": "utf-8"}
LATIN = os.fsdecode(b"gr\xf6\xdfe")
ASCII = [
    {"PYTHONIOENCODING": "ascii"},
    {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
]


def redirected(redirection, *arguments, cwd):
    return start(*arguments, cwd=cwd, before=["sh", "-c", f'"$@" {redirection}', "sh", *ARB])


def assert_one_line(done, code, text):
    assert (done.code, done.out) == (code, "")
    assert done.err.count("\n") == 1 and text in done.err, done.err


@pytest.mark.parametrize("command", [*COMMANDS, "--help"])
def test_a_closed_stdout_is_one_line(command, tmp_path):
    assert_one_line(redirected(">&-", command, cwd=tmp_path), 2, "stdout is closed")
    assert not list(tmp_path.iterdir())


def test_a_closed_stderr_loses_only_the_messages(tmp_path):
    done = redirected("2>&- <&-", *SIM, "--csv", "-", cwd=tmp_path)
    assert done.code == 0 and [row["status"] for row in done.rows] == ["ok"] * 4
    for redirection in ("2>&-", ">&- 2>&-"):
        done = redirected(redirection, "nosuch", cwd=tmp_path)
        assert (done.code, done.out) == (2, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
@pytest.mark.parametrize("arguments", [["list"], ["report", PLAIN, "--json", "-"]])
def test_a_full_stdout_is_named(arguments, tmp_path):
    assert_one_line(redirected(">/dev/full", *arguments, cwd=tmp_path), 2, "stdout: No space")


@pytest.mark.parametrize(
    ("arguments", "stream"),
    [
        (["list"], "stdout"),
        (["--help"], "stdout"),
        (["doctor", "core"], "stdout"),
        ([*SIM, "--csv", "-"], "stdout"),
        (["report", PLAIN, "--json", "-"], "stdout"),
        (["run", "--ranks", "2", "--sizes", "8", "-n", "1", "--csv", "-"], "stdout"),
        (["nosuch"], "stderr"),
    ],
)
def test_a_closed_pipe_is_141_in_silence(arguments, stream, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
    done = subprocess.run([*ARB, *arguments], cwd=tmp_path, text=True, timeout=200, **streams)
    os.close(writer)
    assert done.returncode == 141, done.stderr
    assert not any(word in (done.stderr or "") for word in ("arb:", "Error", "pipe"))


def hooked(module, action, *arguments, cwd):
    """`arb`, with `action` run as it first imports `module`."""
    code = f"""
import os, signal, sys, weakref
signal.signal(signal.SIGINT, signal.default_int_handler)
def press(*_):
    signal.raise_signal(signal.SIGINT)
def disguise():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("as numpy does") from None
def finalize():
    weakref.finalize(set(), press)
def break_a_socket():
    raise BrokenPipeError(32, "Broken pipe")
sys.addaudithook(lambda event, given: event == "import" and given[0] == {module!r} and {action}())
from allreduce_bench.cli import main
main()
"""
    return start(*arguments, cwd=cwd, before=[sys.executable, "-c", code])


@pytest.mark.parametrize("action", ["press", "disguise", "finalize"])
@pytest.mark.parametrize("module", ["click", "numpy", "pandas"])
def test_ctrl_c_during_imports_is_130(module, action, tmp_path):
    done = hooked(module, action, "report", PLAIN, cwd=tmp_path)
    assert (done.code, done.out, done.err) == (130, "", "arb: interrupted\n")


def test_a_broken_socket_is_no_closed_stdout(tmp_path):
    assert_one_line(hooked("numpy", "break_a_socket", "list", cwd=tmp_path), 2, "Broken pipe")


@pytest.mark.parametrize("line", ["sim --topo ./pipe", "check --topo ./pipe", "topo ./pipe"])
def test_ctrl_c_in_a_command_is_130(line, tmp_path, request):
    os.mkfifo(tmp_path / "pipe")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with started([*ARB, *line.split()], cwd=tmp_path, stderr=subprocess.PIPE) as job:
        with open(tmp_path / "pipe", "w"):  # which returns once the command reads its topology
            job.send_signal(signal.SIGINT)
        assert (job.stderr.read(), job.wait(60)) == (b"arb: interrupted\n", 130)


@pytest.mark.parametrize("variables", ASCII)
def test_an_ascii_terminal_gets_words_and_exports_lose_nothing(variables, tmp_path):
    def arb(*arguments):
        return start(*arguments, cwd=tmp_path, env=os.environ | variables | {"COLUMNS": "120"})

    shown = arb("report", PLAIN).out
    assert shown.isascii() and not {"?", "\\"} & set(shown)
    assert "822 us" in shown and "1.42x" in shown
    usual = start("report", PLAIN, cwd=tmp_path, env=os.environ | UNICODE | {"COLUMNS": "120"}).out
    assert "822 µs" in usual and list(map(len, shown.split("\n"))) == list(
        map(len, usual.split("\n"))
    )
    assert "+-2%" in arb("run", "--help").out
    assert "name[:key=value,...]" in arb("sim", "--algo", ",").err
    done = arb(*SIM, "--label", "größe ±µ", "--out", "größe", "--csv", "-")
    assert done.err.isascii() and {row["label"] for row in done.rows} == {"größe ±µ"}
    assert "größe ±µ" in arb("report", "größe", "--markdown", "-").out


@pytest.mark.parametrize(
    "arguments",
    [["run", "--label"], ["sim", "--label"], ["sim", "--algo"], ["report", PLAIN, "--label"]],
)
def test_text_that_is_not_utf8_is_refused_before_anything_runs(arguments, tmp_path):
    assert_one_line(start(*arguments, LATIN, cwd=tmp_path), 2, r"'gr\xf6\xdfe' is not UTF-8")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_of_files_need_not_be_utf8(tmp_path):
    shutil.copy(PLAIN / "square.toml", tmp_path / f"{LATIN}.toml")
    done = start(*SIM, "--topo", f"{LATIN}.toml", "--out", LATIN, "--csv", "-", cwd=tmp_path)
    assert done.code == 0 and done.rows[0]["topo"] == r"gr\xf6\xdfe.toml"
    (tmp_path / f"{LATIN}.log").write_text(
        "# OSU MPI Allreduce Latency Test v7.0\n# Size Avg Latency(us)\n4 2.50\n"
    )
    done = start("report", f"{LATIN}.log", "--ranks", "2", "--csv", "rows.csv", cwd=tmp_path)
    _, refusal = done.err.splitlines()  # after the note of the import
    assert done.code == 2 and "is not UTF-8 text" in refusal  # the name would be the rows' label


def test_columns_stay_aligned_where_ascii_is_longer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "__stdout__", io.TextIOWrapper(io.BytesIO(), "ascii"))
    print_sheets([sheet([], [{"±": "±1%…", "t": "2 µs"}, {"±": "-", "t": "10 ms"}], [])])
    assert capsys.readouterr().out.splitlines()[1:] == [
        "     +-      t",
        "--------------",
        "+-1%...   2 us",
        "      -  10 ms",
    ]


@pytest.mark.parametrize(
    "text", ["1,000", "1,024K", "08", "8, 016", "1..1,000", "8..064", "1..8:02"]
)
def test_a_leading_zero_is_refused(text, arb):
    with pytest.raises(InputError, match="leading zero; commas separate"):
        parse_series(text)
    for flag in ("--sizes", "--ranks"):
        assert_one_line(arb("sim", flag, text), 2, "leading zero")


def test_zeros_that_lead_nothing_stay():
    found = [parse_series(text) for text in ("8,512", "0", "0,8", "0.5K", "0..2", "0K", "1.0625K")]
    assert found == [[8, 512], [0], [0, 8], [512], [0, 1, 2], [0], [1088]]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("arb rep", "plain,report"),
        ("arb run --bac", "plain,--backend"),
        ("arb run --algo ring,hr", "plain,ring,hring"),
        ("arb topo hyp", "plain,hypercube"),
        ("arb sim --config conf", "file,conf"),
        ("arb report --kind spe", "plain,speedup"),
    ],
)
def test_the_shell_completes(line, offered, tmp_path):
    env = {"_ARB_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert start(cwd=tmp_path, env=env).out.split() == [offered]


def test_fish_keeps_the_commas_of_an_offer(tmp_path):
    assert (
        'string split --max 1 ","' in start(cwd=tmp_path, env={"_ARB_COMPLETE": "fish_source"}).out
    )
