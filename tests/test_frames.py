"""`run`, `simulate`, `check` and `read_results`, as scripts and notebooks call them."""

import functools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from children import started
from conftest import ROOT, start
from real import processes_in, until

import allreduce_bench
from allreduce_bench import (
    ArbError,
    Unsupported,
    add,
    algorithm,
    check,
    copy,
    read_results,
    simulate,
)
from allreduce_bench.algorithms.ring import ring
from allreduce_bench.bench.cluster.fabric import network
from allreduce_bench.bench.results.row import COLUMNS
from allreduce_bench.plan import saved

LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@algorithm
def star(group, context, hub: int = 0):
    others = np.delete(np.arange(len(group)), hub)
    for rank in others:
        yield [add(group[[rank]], to=group[[hub]])]
    for rank in others:
        yield [copy(group[[hub]], to=group[[rank]])]


@algorithm
def forgetful(group, context):
    yield [add(group[[1]], to=group[[0]])]


@algorithm
def crashing(group, context):
    yield 1 / 0


@algorithm
def locking(group, context):
    with LOCK:
        yield []


def test_simulate_gives_the_rows_of_the_command_and_writes_nothing(arb):
    frame = simulate(algo=["ring", "halving"], ranks=[4, 8], sizes=[1024, "1M"], dtype=np.float16)
    assert os.listdir() == [] and tuple(frame.columns) == tuple(COLUMNS) and len(frame) == 8
    arb(
        *[
            "sim",
            "--algo",
            "ring,halving",
            "--ranks",
            "4,8",
            "--sizes",
            "1K,1M",
            "-d",
            "float16",
            "--out",
            "flags",
        ]
    )
    pd.testing.assert_frame_equal(
        frame.drop(columns="run"), read_results("flags").drop(columns="run"), rtol=1e-5
    )
    assert (frame.bytes.dtype, frame.time_us.dtype) == ("int64", "float64")
    assert (frame.algo + "!").iloc[0] == "ring!"


@pytest.mark.parametrize("study", [simulate, check])
def test_out_writes_a_folder_that_read_results_reads(study):
    frame = study(algo=star, ranks=4, sizes=64, out=Path("kept"))
    pd.testing.assert_frame_equal(frame, read_results(["kept"]), rtol=1e-5)
    assert "def star(" in Path("kept/star.py").read_text()
    again = study(algo="star", plugin="kept/star.py", ranks=4, sizes=64)
    assert again.variant.tolist() == frame.variant.tolist()


def test_natural_values_mean_what_a_config_means():
    Path("job.toml").write_text('algo = "ring"\nranks = 2\nseed = 3\nout_of_place = true\n')
    frame = simulate(
        config=Path("job.toml"),
        ranks=np.int64(4),
        sizes=2.0 ** np.arange(10, 12),
        emulate=100,
        timeout=0.5,
        out_of_place=False,
        label=None,
        fault=[None, ["cut:link=0-1", "cut:link=1-2"]],
    )
    assert frame.bytes.tolist() == [1024, 2048] * 2
    assert frame.fault.tolist() == ["", "", *["cut:link=0-1,cut:link=1-2"] * 2]
    assert set(zip(frame.ranks, frame.rate_mbit, frame.placement)) == {(4, 100, "in-place")}


def test_check_proves_functions_and_gives_a_wrong_one_its_row():
    algo = [star, functools.partial(star, hub=2), ring, forgetful]
    frame = check(algo=algo, ranks=4).set_index("algo")
    assert frame.status.to_dict() == {
        "star": "ok",
        "star:hub=2": "ok",
        "ring": "ok",
        "forgetful": "wrong",
    }
    assert frame.note["forgetful"] and "plugin" not in frame.plan["ring"]
    assert os.listdir() == []


def test_a_wrong_row_is_pointed_out_and_a_proof_is_silent(capsys):
    check(algo=star, ranks=4)
    assert capsys.readouterr().err == ""
    frame = check(algo=[star, forgetful], ranks=4)
    assert capsys.readouterr().err == (
        f"Status 'wrong' in 1 of 2 rows. The first is forgetful with ranks=4: {frame.note[1]}\n"
    )


@pytest.mark.parametrize("study", [simulate, check])
def test_each_call_prints_the_folder_that_it_wrote(study, capsys):
    study(algo="ring", ranks=2, sizes=8, out="kept")
    second = study(algo="ring", ranks=2, sizes=8, out="kept").run[0]
    assert capsys.readouterr().err == f"Results: kept\nResults: kept/{second}\n"


def test_an_error_in_a_function_names_its_case_and_hides_the_librarys_calls():
    with pytest.raises(ArbError, match=r"by zero \(in crashing, with 3 ranks\)$") as caught:
        check(algo=crashing, ranks=3)
    own = {Path(entry.path).name for entry in caught.traceback}
    assert own == {"test_frames.py", "functions.py", "contextlib.py"}


@pytest.mark.slow
def test_resume_names_a_later_run_that_was_interrupted_and_takes_no_function(capsys):
    allreduce_bench.run(algo=star, ranks=2, sizes=8, iters=2, out="kept")
    program = (
        "import signal, allreduce_bench; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "allreduce_bench.run(ranks=2, sizes=[8, '64M'], iters=2000, warmup=0, out='kept')"
    )
    with started([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        until(lambda: any(",ok," in f.read_text() for f in Path().glob("kept/*/results.csv")), 120)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=120)[1]
    (later,) = Path().glob("kept/*/")
    assert f"Results: {later}\n" in printed

    capsys.readouterr()
    assert allreduce_bench.run(resume="kept").algo.tolist() == ["vendor", "star"]
    assert f"to finish that one, resume {later}\n" in capsys.readouterr().err
    with pytest.raises(ArbError, match=r"call run\(resume='kept'\) without star"):
        allreduce_bench.run(algo=star, resume="kept")


def test_trials_give_a_row_each():
    frame = check(algo="ring", topo="hypercube", fault="cut:link=random", trials=3)
    assert len(frame) == 3 and frame.culprit.all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rank": 4}, "did you mean ranks"),
        ({"sizes": []}, "sizes is empty"),
        ({"sizes": {"a": 1}}, "sizes cannot take a dict"),
        ({"ranks": 2.5}, "2.5"),
        ({"n": 1, "iters": 2}, "iters is given twice"),
        ({"algo": len}, "len is not an algorithm"),
        ({"algo": algorithm(lambda group, context: [])}, "needs a name"),
        ({"algo": locking}, "locking cannot be sent to other processes: .*lock"),
        ({"algo": crashing}, rf"test_frames.py, line {crashing.__code__.co_firstlineno + 2}: Zero"),
        ({"config": "absent.toml"}, "absent.toml: No such file"),
        ({"trials": 0}, "trials must be a whole number"),
        ({"csv": "-"}, "name a file"),
        ({"out": True}, "out must be a path, not bool"),
    ],
)
def test_bad_keywords_raise_an_error_that_names_the_cause(keys, message):
    with pytest.raises(ArbError, match=message):
        simulate(**keys)
    assert os.listdir() == []


def test_read_results_reads_a_released_run_and_a_log():
    data = ROOT / "tests/data"
    frame = read_results(data / "3a3910f/runs/plain", str(data / "pasted/rccl.log"))
    assert set(frame.source) == {"measured", "imported"} and (frame.source == "measured").sum() == 8
    with pytest.raises(ArbError, match="no such file"):
        read_results("absent")


def defined_in_cells(session, helper="def hub(): return 0"):
    """Return an algorithm as a notebook would hold it, where each cell has a made-up file."""
    names = {"__name__": "__main__"}
    cells = [
        "import functools; from typing import Literal; from allreduce_bench import *",
        f"@functools.cache\n{helper}",
        "@algorithm\n"
        "def mine(group, context, kind: 'Literal[1, 2]' = 1):\n"
        "    yield [add(group[[1 - hub()]], to=group[[hub()]])]\n"
        "    yield [copy(group[[hub()]], to=group[[1 - hub()]])]\n",
    ]
    for number, cell in enumerate(cells):
        exec(compile(cell, f"<cell {session}.{number}>", "exec"), names)
    return names["mine"]


def test_rows_pool_across_sessions_until_a_helper_changes():
    functions = defined_in_cells(1), defined_in_cells(2), defined_in_cells(1, "def hub(): return 1")
    rows = [check(algo="mine:kind=2", plugin=each, ranks=2).iloc[0] for each in functions]
    assert [row.status for row in rows] == ["ok"] * 3
    assert rows[0].variant == rows[1].variant != rows[2].variant
    with pytest.raises(ArbError, match="two different functions are named mine"):
        check(algo=functions)


def test_a_class_from_a_cell_sees_a_helper_that_is_edited_between_calls():
    helper = (
        "def first(): return 0\n"
        "import dataclasses, enum\n"
        "class Side(enum.IntEnum): NEAR = 0; FAR = 1\n"
        "@dataclasses.dataclass\n"
        "class Hub:\n"
        "    def rank(self): return Side(first())\n"
        "def hub(): return int(Hub().rank())"
    )
    mine, twin = defined_in_cells(1, helper), defined_in_cells(2, helper)
    before = check(algo=mine, ranks=2).iloc[0]
    assert (before.status, before.variant) == ("ok", check(algo=twin, ranks=2).variant[0])
    exec("def first(): return 5", mine.__globals__)
    with pytest.raises(ArbError, match="5 is not a valid Side"):
        check(algo=mine, ranks=2)


def test_a_saved_function_has_limits(monkeypatch):
    Path("star.py").write_text(saved.plugin_text(star))
    monkeypatch.setattr(saved, "_PYTHON", "2.7")
    with pytest.raises(ArbError, match=r"saved by Python 3.* and this is 2\.7"):
        check(algo="star", plugin="star.py")
    monkeypatch.setattr(saved, "MAX_BYTES", 100)
    with pytest.raises(ArbError, match="above the limit"):
        check(algo=star)


def test_run_raises_the_kind_of_error_that_its_process_met(monkeypatch):
    with pytest.raises(Unsupported, match="switch cannot run") as caught:
        allreduce_bench.run(algo="switch", ranks=3, sizes=8)
    assert caught.value.results.empty and os.listdir() == []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(Unsupported, match="started this program 2 times"):
        allreduce_bench.run()


def test_importing_every_public_name_loads_nothing_heavy(tmp_path):
    program = "import sys; from allreduce_bench import *; run; print(*sys.modules)"
    modules = set(start(program, cwd=tmp_path, before=[sys.executable, "-c"]).out.split())
    assert "allreduce_bench.frames.functions" in modules
    assert not modules & {"pandas", "matplotlib", "click", "allreduce_bench.bench"}


SCRIPT = """
import functools, json, os, sys, threading
import torch
import allreduce_bench as arb
from allreduce_bench import add, algorithm, copy
import beside_the_script

print("started")
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
threading.Thread(target=threading.Event().wait, daemon=True).start()
network = os.readlink("/proc/self/ns/net") if sys.platform == "linux" else None

@functools.cache
def hub(depth=2):
    return hub(depth - 1) if depth else beside_the_script.HUB

@algorithm
def mine(group, context):
    yield [add(group[[1 - hub()]], to=group[[hub()]])]
    yield [copy(group[[hub()]], to=group[[1 - hub()]])]

frame = arb.run(algo=mine, ranks=2, sizes=[64, "4K"], iters=2, dtype=torch.int32,
                **json.loads(sys.argv[1]))
assert network is None or network == os.readlink("/proc/self/ns/net")
print(frame.to_json(orient="records"))
"""


@pytest.mark.parametrize(
    ("keys", "source"),
    [
        ({}, "measured"),
        pytest.param({"backend": "mpi"}, "measured", marks=pytest.mark.slow),
        pytest.param({"topo": "ring", "emulate": 100}, "emulated", marks=pytest.mark.slow),
    ],
)
def test_a_script_with_threads_and_no_main_guard_runs_its_function(keys, source, tmp_path):
    if source == "emulated" and network.obstacle():
        pytest.skip(network.obstacle())
    for name in ("code", "work", "temporary"):
        Path(name).mkdir()
    Path("code/script.py").write_text(SCRIPT)
    Path("code/beside_the_script.py").write_text("HUB = 1\n")
    env = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    before = [sys.executable, "../code/script.py"]
    done = start(json.dumps(keys), cwd="work", before=before, env=env)
    assert done.code == 0, done.err
    first, rows = done.out.splitlines()
    found = [(r["algo"], r["bytes"], r["status"], r["source"]) for r in json.loads(rows)]
    assert found == [(a, size, "ok", source) for size in (64, 4096) for a in ("vendor", "mine")]
    assert first == "started" and os.listdir("work") == os.listdir("temporary") == []


@pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")
@pytest.mark.parametrize(
    ("number", "keys"),
    [
        (signal.SIGINT, ""),
        pytest.param(signal.SIGKILL, "", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "topo='ring', emulate=100", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "topo='ring', emulate=100", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "backend='mpi'", marks=pytest.mark.slow),
    ],
)
def test_a_program_that_is_stopped_leaves_nothing_behind(number, keys, tmp_path):
    if "emulate" in keys and network.obstacle():
        pytest.skip(network.obstacle())
    work, temporary = tmp_path / "work", tmp_path / "temporary"
    work.mkdir()
    temporary.mkdir()
    program = (
        "import signal, allreduce_bench; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"allreduce_bench.run(ranks=2, sizes=8, duration='1h', {keys})"
    )
    env = os.environ | {"TMPDIR": str(temporary)}
    command = [sys.executable, "-c", program]
    with started(command, cwd=work, env=env, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: any(temporary.glob("*/run/run.json")) and len(processes_in(work)) >= 4, 120)
        process.send_signal(number)
        error = process.communicate(timeout=120)[1]
        if number == signal.SIGINT:
            assert error.endswith("KeyboardInterrupt\n")
        else:  # the others notice by themselves
            until(lambda: not processes_in(work), 120)
        assert processes_in(work) == os.listdir(work) == os.listdir(temporary) == []


@pytest.mark.slow
def test_the_example_notebook_runs_in_a_real_kernel(arb, tmp_path, monkeypatch):
    import jupyter_client
    import nbclient
    import nbformat

    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert arb("examples", "copy").code == 0
    notebook = nbformat.read("copy/examples/notebook.ipynb", as_version=4)
    report = "print(*proofs.status, len(simulated), *set(measured.status), *sorted(times.columns))"
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import torch"))
    notebook.cells.append(nbformat.v4.new_code_cell(report))
    Path("work").mkdir()
    kernel = jupyter_client.AsyncKernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    client = nbclient.NotebookClient(notebook, km=kernel, timeout=200)
    client.execute(cwd="work", cleanup_kc=True)
    plot, printed = (cell.outputs[-1] for cell in notebook.cells[-2:])
    assert printed.text == "ok ok unsupported ok 10 ok butterfly vendor\n"
    assert "image/png" in plot.data and os.listdir("work") == []


@pytest.mark.slow
def test_the_manuals_program_runs_and_a_run_that_lacks_a_row_resumes(tmp_path):
    page = (ROOT / "docs/notebooks.md").read_text()
    program = page.split("```python\n")[1].split("```")[0]
    done = start(program, cwd=tmp_path, before=[sys.executable, "-c"])
    assert done.code == 0 and os.listdir() == [], done.err

    allreduce_bench.run(algo=star, ranks=2, sizes=[8, 64], iters=2, out="kept")
    results = Path("kept/results.csv")
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:-1]))
    frame = allreduce_bench.run(resume="kept")
    assert frame.algo.tolist() == ["vendor", "star"] * 2 and set(frame.status) == {"ok"}
    assert len(read_results("kept")) == 4
