"""The own algorithms of MPICH and Intel MPI, and `arb tune` across hosts."""

import json
import re
import subprocess
import textwrap

import pytest
from benchmarks.peers import environment
from conftest import ROOT, start
from tuning import WITNESS, checksums, witnessed

SIZE = 48 << 10
# Writes the files for one rule for each spec, a size each, and prints how to apply them.
WRITE = """
import os, shlex, sys
from pathlib import Path
from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.specs import parse_spec
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.vendors.library import Advice, Rule

kind = COLLECTIVES[os.environ.get("COLLECTIVE", "allreduce")]
library, pairs = Mpi.own(mpi.environment()).of(kind), (each.split(" ") for each in sys.argv[1:])
forced = {int(size): library.resolve(parse_spec(f"vendor:algo={name}")) for size, name in pairs}
rules = tuple(Rule(6, 1, size, size, each, kind) for size, each in forced.items())
written = library.write(Advice(rules, ("About this file.",)), Path.cwd())
for name, text in written.files.items():
    Path(name).write_text(text)
print("export", *(f"{k}={shlex.quote(v)}" for k, v in written.variables.items()))
"""


def arb(library, line, folder, before=()):
    python = environment(library) / "bin/python"
    return start(*line.split(), cwd=folder, before=[*before, python, "-m", "allreduce_bench"])


def applying(library, rules, folder):
    command = [environment(library) / "bin/python", "-c", WRITE]
    command += [f"{size} {name}" for size, name in rules.items()]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def test_mpich_runs_what_is_forced_or_says_that_it_would_not(tmp_path):
    algo = "vendor:algo=all,vendor:algo=recursive_multiplying,radix=6"
    line = f"run --backend mpi --ranks 6 --sizes 4,{SIZE} -n 1 -w 0 --csv - --plugin {WITNESS}"
    done = arb("MPICH", f"{line} --algo {algo}", tmp_path)
    refused = {(r["algo"], r["bytes"]): r for r in done.rows if r["status"] != "ok"}
    assert done.code == 0 and {row["status"] for row in refused.values()} == {"unsupported"}
    assert "falls back" in refused["vendor:algo=reduce_scatter_allgather", "4"]["note"]
    names = ["recursive_doubling", "ring", "tree,radix=2", "recursive_multiplying,radix=6"]
    assert len({witnessed(tmp_path)[name, SIZE] for name in names}) == len(names)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("ring", ""),
        ("tree,radix=3", "TREE_KVAL=3"),
        ("recursive_multiplying,radix=6", "RECURSIVE_MULTIPLYING_KVAL=6"),
        ("recexch,radix=3", "RECEXCH_KVAL=3"),
        ("k_reduce_scatter_allgather,radix=3", "RECEXCH_KVAL=3"),
    ],
)
def test_mpich_s_patched_trees_choose_as_its_variables_do(name, variables, tmp_path):
    python, sizes = environment("MPICH") / "bin/python", [SIZE, SIZE + 4]
    words = [f"INTRA_ALGORITHM={name.partition(',')[0]}", *variables.split()]
    forcing = " ".join(f"MPIR_CVAR_ALLREDUCE_{word}" for word in words)
    forced = checksums(7, sizes, f"export MPIR_CVAR_DEVICE_COLLECTIVES=none {forcing}", python)
    plain = checksums(7, sizes, python=python)
    tuned = checksums(7, sizes, applying("MPICH", {SIZE: name}, tmp_path), python)
    assert forced[6, SIZE] != plain[6, SIZE]
    assert tuned == plain | {(6, SIZE): forced[6, SIZE]}
    assert json.loads((tmp_path / "mpich.json").read_text())["collective=bcast"]


def test_intel_s_presets_get_a_launch_each_and_its_ranges_choose_them(tmp_path):
    line = f"run --backend mpi --ranks 6 --sizes {SIZE} -n 1 -w 0 --csv - --plugin {WITNESS}"
    done = arb("Intel MPI", f"{line} --algo vendor:algo=1,vendor:algo=8", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 3, done.err
    assert len({row["tuning"] for row in done.rows}) == 1
    assert witnessed(tmp_path)["1", SIZE] != witnessed(tmp_path)["8", SIZE]

    python, sizes = environment("Intel MPI") / "bin/python", {SIZE: 1, SIZE + 4: 8}
    tuned = checksums(6, sizes, applying("Intel MPI", sizes, tmp_path), python)
    for size, preset in sizes.items():
        forced = checksums(6, sizes, f"export I_MPI_ADJUST_ALLREDUCE={preset}", python)
        assert [each for each in sizes if tuned[6, each] == forced[6, each]] == [size]


def test_intel_s_mpiexec_conf_is_recorded_and_undoes_no_forced_preset(tmp_path):
    (tmp_path / "mpiexec.conf").write_text("-genv I_MPI_ADJUST_ALLREDUCE 2\n")
    line = f"run --backend mpi --ranks 6 --sizes {SIZE} -n 1 -w 0 --csv - --plugin {WITNESS}"
    done = arb("Intel MPI", f"{line} --algo vendor:algo=1,vendor:algo=8", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 3, done.err
    assert "I_MPI_ADJUST_ALLREDUCE=2" in done.rows[0]["tuning"]
    assert witnessed(tmp_path)["1", SIZE] != witnessed(tmp_path)["8", SIZE]


def printed(output, dots):
    """The commands that arb asks for, with the launcher's options filled in."""
    lines = re.findall(r"^  +(?:for .*|done|.*\barb (?:run|tune) .*)$", output, re.MULTILINE)
    return textwrap.dedent("\n".join(lines)).replace("…", dots).replace("...", dots)


def test_under_intel_s_launcher_the_printed_loop_runs(cluster):
    prefix = environment("Intel MPI")
    path = f"export PATH={prefix}/bin:$PATH I_MPI_FABRICS=shm"
    line = "tune --algo vendor:algo=1,vendor:algo=3 --sizes 1K -n 6 --runs 1 --out out"
    line += " --collective allreduce,allgather"
    job = cluster.begin(f"{path}; mpiexec -n 2 python -m allreduce_bench {line}", "n1")
    assert job.wait() == 2, job.output
    loop = printed(job.output, "-n 2").replace(" arb ", " python -m allreduce_bench ")
    merge = "python -m allreduce_bench tune --from out --out out"
    job = cluster.begin(f"set -e; {path}; {loop}; {merge}", "n1")
    assert job.wait() == 0, job.output
    assert "for Intel MPI" in (cluster.work / "out/tuning.env").read_text()


def test_across_hosts_the_rules_get_past_han_and_the_printed_check_runs(cluster):
    # In a thousand segments han loses to ring many times over, so no noise takes the rule back.
    site = "set -e; export OMPI_MCA_coll_han_allreduce_segsize=256\n"
    srun, size = "-N3 -n6 --mpi=pmix", 256 << 10
    line = f"tune --algo vendor:algo=ring --sizes {size} --mode isolated -n 6 --out out"
    output = cluster.run(f"{site}srun {srun} arb {line} --assume-commutative")
    assert "with han ahead of tuned" in cluster.rows()[0]["plan"]
    output = cluster.run(site + printed(output, srun).replace("1 2 3", "1"))
    assert "The rules for 6 ranks held in fresh launches" in output, output

    def sums(before):
        program = f"python {ROOT}/tests/checksums.py 1024 {size} {2 * size}"
        return json.loads(cluster.run(f"{before}; srun {srun} {program}"))

    forcing = "OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allreduce_algorithm=ring"
    plain, ring = sums(":"), sums(f"export OMPI_MCA_coll=^han {forcing}")
    assert plain[f"6 {size}"] != ring[f"6 {size}"]
    assert sums(". out/tuning.env") == plain | {f"6 {size}": ring[f"6 {size}"]}


@pytest.mark.parametrize(
    ("library", "collective", "name"),
    [
        ("Open MPI", "reduce_scatter", "basic_linear"),
        ("Open MPI", "allgather", "two_proc"),  # which is an error on 6 ranks
        ("MPICH", "reduce_scatter", "pairwise"),
        ("Intel MPI", "reduce_scatter", "3"),
    ],
)
def test_a_rule_for_a_half_holds_at_its_vectors_size(
    library, collective, name, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLLECTIVE", collective)
    python, sizes = environment(library) / "bin/python", [SIZE // 6, SIZE, SIZE + 24, 6 * SIZE]
    plain = checksums(6, sizes, applying(library, {4: name}, tmp_path), python)
    tuned = checksums(6, sizes, applying(library, {SIZE: name}, tmp_path), python)
    assert [size for size in sizes if tuned[6, size] != plain[6, size]] == [SIZE]


@pytest.mark.parametrize(
    ("ranks", "radix", "forced", "same"), [(9, 3, 3, True), (4, 4, 4, True), (4, 4, 2, False)]
)
def test_mpichs_recursive_multiplying_gives_rmults_bits(ranks, radix, forced, same):
    programs, prefix = environment("MPICH") / "bin", "MPIR_CVAR_ALLREDUCE"
    forcing = [
        "MPIR_CVAR_DEVICE_COLLECTIVES=none",
        f"{prefix}_INTRA_ALGORITHM=recursive_multiplying",
    ]
    forcing += [f"{prefix}_RECURSIVE_MULTIPLYING_KVAL={forced}"]
    launcher = [programs / "mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", ranks]
    before = ["env", *forcing, *launcher, programs / "python", ROOT / "tests/cluster/same_bits.py"]
    done = start(radix, cwd=ROOT, before=before)
    assert (done.code, "same" in done.out) == (0, same), done.err
