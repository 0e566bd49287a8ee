"""Imports point one way, the library stands alone, and light commands stay light."""

import ast
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, start

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.faults.spec import FAULTS
from allreduce_bench.runtime.machine import loopback

LIBRARY = [
    *("errors", "writing", "shipped", "units", "specs", "elements", "tables", "topology"),
    *("collectives", "results_format", "transport_names", "schedule", "model", "algorithms"),
    *("plan", "runtime", "runtime.api", "torch_backend"),
]
BENCHMARK = [
    *("bench", "bench.results", "bench.workloads", "bench.cluster", "bench.vendors"),
    *("bench.backends", "bench.faults", "bench.trace", "bench.measure", "bench.launch"),
    *("studies", "render", "frames", "commands", "cli", "__main__"),
]
LAYERS = LIBRARY + BENCHMARK
PACKAGE = ROOT / "allreduce_bench"


def layer_of(parts):
    """The innermost layer that holds a module, or None for a name of the package itself."""
    return next((name for n in (2, 1) if (name := ".".join(parts[:n])) in LAYERS), None)


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write imports in full"
            names = [f"{node.module}.{name}" for name in names]
        for top, *rest in (name.split(".") for name in names):
            if top == "allreduce_bench" and (layer := layer_of(rest)):
                yield layer


def test_the_search_finds_every_form_of_import():
    source = """
import allreduce_bench.cli
from allreduce_bench.bench import faults
from allreduce_bench.runtime.tape.layout import Tile
def f():
    from allreduce_bench import units, __version__
"""
    assert set(imported_layers(source)) == {"cli", "bench.faults", "runtime", "units"}


def test_imports_point_only_to_earlier_layers():
    backward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        module = path.relative_to(PACKAGE)
        own = layer_of(module.with_suffix("").parts)
        assert own, f"{module} is in no layer; add it to the list"
        allowed = LAYERS[: LAYERS.index(own) + 1]
        imported = imported_layers(path.read_text())
        backward += [(str(module), name) for name in imported if name not in allowed]
    assert backward == []


USERS_PROGRAM = """
import json, os, sys
import torch, torch.distributed as dist
import allreduce_bench.torch_backend
from allreduce_bench import Allreduce

os.environ["ARB_ALGO"] = "auto:from=."
dist.init_process_group("arb", init_method="file://" + os.path.abspath("store"),
                        rank=int(sys.argv[1]), world_size=2)
data = torch.ones(4)
dist.all_reduce(data)
for algo in ("auto", "auto:from=."):
    with Allreduce(algo=algo) as allreduce:
        data = allreduce(data)
dist.destroy_process_group()
print(json.dumps({"sums": data.tolist(), "modules": list(sys.modules)}))
"""


def test_a_users_program_loads_nothing_of_the_benchmark(tmp_path):
    (tmp_path / "results.csv").write_text("ranks,algo,bytes,status,time_us\n2,ring,16,ok,5\n")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback()}

    def rank(number):
        command = [sys.executable, "-c", USERS_PROGRAM, str(number)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
        )

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(rank, range(2)))
    for done in ranks:
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert found["sums"] == [8] * 4
        modules = [name.split(".") for name in found["modules"]]
        layers = {layer_of(rest) for top, *rest in modules if top == "allreduce_bench"}
        assert {"algorithms", "runtime.api"} <= layers and not layers & {*BENCHMARK}
        assert not {top for top, *_ in modules} & {"pandas", "matplotlib", "click"}


@pytest.mark.parametrize(
    "line", ["--help", "list", "check --algo hring --topo hypercube", "run --help"]
)
def test_light_commands_import_neither_torch_nor_pandas(line, tmp_path):
    before = [sys.executable, "-X", "importtime", "-m", "allreduce_bench"]
    done = start(*line.split(), cwd=tmp_path, before=before)
    modules = {entry.split()[-1] for entry in done.err.splitlines()}
    assert done.code == 0 and "click" in modules
    assert not modules & {"torch", "pandas", "mpi4py"}


def test_only_the_commands_import_click_and_no_study_draws():
    def importers(library):
        pattern = re.compile(rf"^ *(import|from) {library}\b", re.MULTILINE)
        files = (path for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text()))
        return {path.relative_to(PACKAGE).parts[0] for path in files}

    assert importers("click") == {"commands"}
    assert importers("rich") == importers("matplotlib") == {"render"}


def test_the_commands_neither_write_files_nor_check_them():
    handling = re.compile(r"allreduce_bench\.(writing|bench\.results\.outputs)\b")
    commands = (PACKAGE / "commands").glob("*.py")
    assert [path.name for path in commands if handling.search(path.read_text())] == []


def test_no_logic_knows_a_backend_or_a_fault_by_name():
    names = {*BACKENDS, *FAULTS}
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if "importers" not in path.parts  # which read other tools' words
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(
            getattr(part, "value", None) in names
            for part in ast.walk(node)
            if isinstance(part, ast.Constant)
        )
    ]
    assert found == []
