"""Programs and commands that follow the manual of commit 3a3910f still work."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import test_manual
from conftest import ROOT, THREE, start
from ranks import launch, require_passed
from real import Forked, mpirun, need_mpi, need_open_mpi
from surface import surface

from allreduce_bench import Allreduce, ArbError
from allreduce_bench.bench.cluster.fabric import network
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.cli import invoke
from allreduce_bench.commands import group

RELEASE = ROOT / "tests/data/3a3910f"
MANUAL = RELEASE / "manual"
SNIPPETS = tomllib.loads((MANUAL / "snippets.toml").read_text())
RANKS = 2
# Files that the manual's commands take for granted, and what stands in for each.
INPUTS = {
    "arb-results": RELEASE / "runs/plain",
    "OLD": RELEASE / "runs/again",
    "NEW": RELEASE / "runs/again",
    "all_reduce_perf.log": ROOT / "tests/data/pasted/rccl.log",
    "osu-*.txt": ROOT / "tests/data/pasted/prefix_osu.log",
    "box.txt": ROOT / "tests/data/pasted/gpu_off_switch.txt",
}


def test_every_flag_and_spec_is_still_there():
    assert set(json.loads((RELEASE / "surface.json").read_text())) - surface() == set()


# Plugins


@pytest.mark.parametrize(
    ("plugin", "algo", "status"),
    [
        ("documented.py", "documented:chunks=3", "ok"),
        ("documented.py", "borrowed", "ok"),
        ("manual/examples/two_rings.py", "two_rings", "ok"),
        ("manual/examples/halves.py", f"both_ways {THREE}", "ok"),
        ("manual/examples/butterfly.py", "butterfly", "ok"),
        ("manual/examples/butterfly_bug.py", "butterfly", "wrong"),
    ],
)
def test_plugins_get_the_same_verdict(plugin, algo, status, arb):
    line = f"--algo {algo} --topo ring --ranks 4 --sizes 4K --csv -"
    done = arb("check", "--plugin", RELEASE / plugin, *line.split())
    assert {row["status"] for row in done.rows} == {status}, done.err


# Commands


@dataclass
class Command:
    arguments: list[str]
    comment: str

    @property
    def exit_code(self):
        return int(self.comment.split()[1]) if self.comment.startswith("exits") else 0

    def feeds(self, later):
        """Whether this command writes a file or a folder that the `later` command names."""
        pairs = zip(self.arguments, self.arguments[1:])
        written = [Path(path).parts[0] for flag, path in pairs if flag in ("--out", "--save")]
        return any(name in word for name in written for word in later.arguments)


def read_pages():
    pages = {}
    for line in (MANUAL / "commands.txt").read_text().splitlines():
        if line.startswith("["):
            commands = pages[line.strip("[]")] = []
        elif line.startswith("arb "):
            words, _, comment = line.partition("  # ")
            commands.append(Command(shlex.split(words)[1:], comment))
    return pages


PAGES = read_pages()
# test_manual.py runs today's manual, so the commands that it still shows need not run here.
STILL_SHOWN = [words for page in test_manual.PAGES for words, _, _ in test_manual.commands(page)]


def due(commands):
    return [command for command in commands if command.arguments not in STILL_SHOWN]


def marked(comment):
    commands = [each for page in PAGES.values() for each in page if each.comment == comment]
    return [shlex.join(command.arguments) for command in due(commands)]


def to_run(page):
    """Return the page's commands that are due to run, and those that write their input."""
    whole = [command for command in PAGES[page] if not command.comment.startswith("only")]
    needed = []
    for command in reversed(whole):
        if due([command]) or any(command.feeds(later) for later in needed):
            needed.insert(0, command)
    return needed


@pytest.fixture
def folder(tmp_path):
    """A folder with the release's examples and configs, and the files that commands read."""
    shutil.copytree(MANUAL, tmp_path, dirs_exist_ok=True)
    for name, source in INPUTS.items():
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / name)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)])
def test_commands_run(page, folder):
    for command in to_run(page):
        if "mpi" in command.arguments:
            need_mpi()
        done = Forked(partial(invoke, command.arguments), folder).finish()
        if "cannot emulate" in done.err and network.obstacle():
            pytest.skip(network.obstacle())
        assert done.code == command.exit_code, (command.arguments, done.err)


class AboutToStartRanks(BaseException):
    pass


def assert_planned(arb, arguments):
    with (
        mock.patch.object(Local, "launch", side_effect=AboutToStartRanks),
        contextlib.suppress(AboutToStartRanks),
    ):
        done = arb(*arguments)
        if "cannot emulate" in done.err and network.obstacle():
            pytest.skip(network.obstacle())
        pytest.fail(f"the command ended before it started ranks: {done.err}")


@pytest.mark.slow
@pytest.mark.parametrize("line", marked("only planned"))
def test_commands_that_start_ranks_are_planned(line, arb, folder):
    if re.search("tune|mpi|rmult-fabric", line):
        need_open_mpi()
    assert_planned(arb, shlex.split(line))


@pytest.mark.parametrize("line", marked("only parsed"))
def test_commands_for_other_machines_are_parsed(line):
    name, *arguments = shlex.split(line)
    context = click.Context(group.arb)
    assert group.arb.get_command(context, name).make_context(name, arguments, context).params


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", sorted(str(path.relative_to(MANUAL)) for path in MANUAL.glob("configs/**/*.toml"))
)
def test_configs_and_machine_files_are_understood(config, arb, folder):
    if "machines" in config:
        done = arb("topo", config)
    else:
        done = arb("sim", "--config", config, "--sizes", "64K")
    assert done.code == 0, done.err


# Python. The scenarios run on each of two ranks.


@contextlib.contextmanager
def as_under_torchrun(rank, name):
    """Let a script form the default group itself. The ranks meet in a file, not at a port."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    meeting = {"init_method": Path(name).absolute().as_uri(), "rank": rank, "world_size": RANKS}
    with mock.patch.object(dist, "init_process_group", partial(dist.init_process_group, **meeting)):
        yield


def the_arguments_and_attributes_of_allreduce(rank):
    import torch
    import torch.distributed as dist

    plugins = [MANUAL / "examples/two_rings.py"]
    how = {"algo": "two_rings", "topo": "full", "plugins": plugins, "timeout": 60, "cache": 4}
    for transport in ("p2p", "shm"):
        with Allreduce(group=None, transport=transport, **how) as allreduce:
            assert allreduce(np.full(9, rank, "int32"), op="max").tolist() == [1] * 9
            (plan,) = allreduce.plans.values()
            assert plan.startswith("two_rings") and allreduce.transport == transport
            assert allreduce(torch.tensor([rank + 2]), op=dist.ReduceOp.PRODUCT).item() == 6
            with pytest.raises(ArbError):
                allreduce(torch.ones(3), op="median")
    Allreduce(dist.group.WORLD).close()


def the_blocks_of_the_api_page(rank):
    names = {}
    with as_under_torchrun(rank, "api"):
        exec(SNIPPETS["api_torch"], names)
    assert names["gradients"].tolist() == [2] * 1000
    names["gradients"] *= rank + 1
    exec(SNIPPETS["api_halves"], names)
    assert names["shard"].tolist() == [3] * 500
    assert names["whole"].tolist() == names["gradients"].tolist() == [3] * 1000


def the_two_lines_of_the_torch_backend(rank):
    import torch
    import torch.distributed as dist

    with as_under_torchrun(rank, "backend"):
        exec(SNIPPETS["torch_backend"], {"dist": dist})
    dist.all_reduce(total := torch.tensor([rank + 1.0]))
    assert (dist.get_backend(), total.item()) == ("arb", 3)


def the_ddp_hook(rank):
    import torch

    names = {"torch": torch, "model": torch.nn.Linear(1, 1)}
    exec(SNIPPETS["api_ddp"], names)
    names["model"](torch.tensor([rank + 1.0])).backward()
    assert names["model"].module.weight.grad.item() == 1.5


def run_example(rank, name, *arguments):
    """Run one of the release's scripts, and return what it printed."""
    script = str(MANUAL / "examples" / name)
    with (
        as_under_torchrun(rank, "-".join([name, *arguments, os.environ.get("ARB_ALGO", "")])),
        mock.patch.object(sys, "argv", [script, *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            assert ending.code == 0, printed.getvalue()
    return printed.getvalue()


def ddp_trains_as_with_stock_ddp(rank):
    run_example(rank, "ddp.py")  # which compares the weights


def tensor_parallel_gives_one_sum_on_every_backend(rank):
    printed = [run_example(rank, "tensor_parallel.py", backend) for backend in ("gloo", "arb")]
    chosen = {"ARB_PLUGINS": str(MANUAL / "examples/two_rings.py"), "ARB_ALGO": "two_rings"}
    with mock.patch.dict(os.environ, chosen):
        printed.append(run_example(rank, "tensor_parallel.py", "arb"))
    if rank == 0:
        assert len({float(line.partition("sum")[2]) for line in printed}) == 1


def a_step_is_recorded(rank):
    run_example(rank, "record_step.py", "fsdp", "step.json.gz")


BLOCKS = [
    the_arguments_and_attributes_of_allreduce,
    the_blocks_of_the_api_page,
    the_two_lines_of_the_torch_backend,
]
TRAINING = [
    the_ddp_hook,
    ddp_trains_as_with_stock_ddp,
    tensor_parallel_gives_one_sum_on_every_backend,
    a_step_is_recorded,
]


def test_the_python_blocks_run_on_torch(tmp_path):
    for outcomes in launch(__name__, "BLOCKS", RANKS, tmp_path).values():
        require_passed(outcomes)


def test_the_python_block_runs_on_mpi(tmp_path):
    # The greater of two uniform numbers has a mean of 2/3.
    check = "import sys; assert 0.6 < peak.mean() < 0.75 and 'torch' not in sys.modules"
    python = [*mpirun(RANKS), sys.executable]
    env = os.environ | {"OMPI_MCA_btl": "^tcp"}
    done = start("-c", SNIPPETS["api_mpi"] + check, cwd=tmp_path, before=python, env=env)
    assert done.code == 0, done.err


@pytest.mark.slow
def test_the_training_examples_run(arb, tmp_path):
    for outcomes in launch(__name__, "TRAINING", RANKS, tmp_path).values():
        require_passed(outcomes)
    assert arb("sim", "--replay", "step.json.gz", "--algo", "ring").code == 0
