"""The C core by itself: the declarations that Python reads, and its threads under sanitizers."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT

from allreduce_bench.runtime.native import binding, headers, instructions

NATIVE = ROOT / "allreduce_bench/runtime/native"
COMPILER = [os.environ.get("CC", "cc"), "-std=c11", f"-I{NATIVE}"]


def test_python_reads_each_structure_and_constant_as_the_compiler_does():
    claims = []
    for module in (binding, instructions):
        for name, kind in vars(module).items():
            if not (isinstance(kind, type) and issubclass(kind, ctypes.Structure)):
                continue
            if kind is ctypes.Structure:
                continue
            struct = "struct arb" + "".join(f"_{c.lower()}" if c.isupper() else c for c in name)
            claims.append(f"sizeof({struct}) == {ctypes.sizeof(kind)}")
            for field, *_ in kind._fields_:
                offset = getattr(kind, field).offset
                claims.append(f"offsetof({struct}, {field}) == {offset}")
    for constants in headers.enumerations().values():
        claims += [f"{name} == {value}" for name, value in constants.items()]
    assert len(claims) > 100
    source = '#include "core.h"\n#include "queue.h"\n'
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [*COMPILER, "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.slow
def test_slots_and_the_queue_under_a_sanitizer(sanitizer, tmp_path):
    build = [*COMPILER, "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]

    def run(*arguments):
        # Older sanitizers cannot cope with newer kernels' address randomisation.
        before = ["setarch", "-R"] if shutil.which("setarch") else []
        return subprocess.run(
            [*before, tmp_path / "a.out", *arguments], capture_output=True, text=True
        )

    trial = [*build, "-x", "c", "-"]
    built = subprocess.run(trial, input=b"int main(){}", capture_output=True, cwd=tmp_path)
    if built.returncode or run().returncode:
        pytest.skip(f"-fsanitize={sanitizer} does not work here")
    subprocess.run([*build, "-c", *NATIVE.glob("*.c")], check=True, cwd=tmp_path)
    for source, said in [
        ("queue_stress.c", "3000 calls ran, 3000 were tallied, in order, then none\n"),
        ("stress.c", "all sums right\n"),
    ]:
        parts = [Path(__file__).with_name(source), *tmp_path.glob("*.o")]
        subprocess.run([*build, *parts], check=True, cwd=tmp_path)
        done = run()
        assert (done.returncode, done.stdout) == (0, said), done.stderr
    if sanitizer == "thread":  # with one slot in place of a pair, it must object
        assert "data race" in run("single").stderr
