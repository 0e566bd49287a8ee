"""Imports between packages point one way, and light commands stay light."""

import ast
import sys

import pytest
from conftest import ROOT, start

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.faults.spec import FAULTS

LAYERS = [
    *(
        "errors",
        "shipped",
        "units",
        "specs",
        "elements",
        "topology",
        "collectives",
        "schedule",
        "model",
    ),
    *(
        "results",
        "workloads",
        "algorithms",
        "system",
        "vendors",
        "runtime",
        "backends",
        "plan",
        "api",
        "torch_backend",
        "fabric",
        "control",
    ),
    *("faults", "measure", "launch", "render", "commands", "cli", "__main__"),
]
PACKAGE = ROOT / "allreduce_bench"


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write imports in full"
            names = [f"{node.module}.{name}" for name in names]
        for top, *rest in (name.split(".") for name in names):
            if top == "allreduce_bench" and rest and rest[0] in LAYERS:
                yield rest[0]


def test_the_search_finds_every_form_of_import():
    source = "import allreduce_bench.cli\ndef f():\n from allreduce_bench import units, __version__"
    assert set(imported_layers(source)) == {"cli", "units"}


def test_imports_point_only_to_earlier_layers():
    backward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        later = [name for name in imported_layers(path.read_text()) if LAYERS.index(name) > own]
        backward += [(str(path.relative_to(PACKAGE)), name) for name in later]
    assert backward == []


@pytest.mark.parametrize(
    "line", ["--help", "list", "check --algo hring --topo hypercube", "run --help"]
)
def test_light_commands_import_neither_torch_nor_pandas(line, tmp_path):
    before = [sys.executable, "-X", "importtime", "-m", "allreduce_bench"]
    done = start(*line.split(), cwd=tmp_path, before=before)
    modules = {entry.split()[-1] for entry in done.err.splitlines()}
    assert done.code == 0 and "click" in modules
    assert not modules & {"torch", "pandas", "mpi4py"}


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
