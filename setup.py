"""Builds the C core and the fabric's relay. Without a compiler, Gloo and NCCL still run.

Only the API's short cut into the core needs Python's headers.
"""

import sys
from glob import glob
from shutil import copytree, ignore_patterns

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

NATIVE = "allreduce_bench/runtime/native"
# The core's functions call each other directly, and not through the dynamic linker.
OWN_CALLS = ["-fno-semantic-interposition"] if sys.platform == "linux" else []
RELAY = Extension(
    "allreduce_bench.bench.cluster.fabric._relay",
    ["allreduce_bench/bench/cluster/fabric/relay.c"],
    extra_compile_args=["-std=c11", "-O2", "-g0"],
    optional=True,
)


class WithFiles(build_py):
    """The manual's files go into the wheel, where shipped.py finds them."""

    def run(self) -> None:
        super().run()
        for name in () if self.editable_mode else ("configs", "examples"):
            inside = f"{self.build_lib}/allreduce_bench/files/{name}"
            copytree(name, inside, ignore=ignore_patterns("__pycache__"), dirs_exist_ok=True)


setup(
    cmdclass={"build_py": WithFiles},
    ext_modules=[
        Extension(
            "allreduce_bench.runtime.native._core",
            sources=sorted(glob(f"{NATIVE}/*.c")),
            depends=sorted(glob(f"{NATIVE}/*.h")),
            extra_compile_args=[
                "-std=c11",
                "-O3",
                "-g0",
                "-fno-trapping-math",
                "-pthread",
                *OWN_CALLS,
            ],
            extra_link_args=["-pthread"],
            optional=True,
        ),
        Extension(
            "allreduce_bench.runtime.api._entry",
            ["allreduce_bench/runtime/api/entry.c"],
            optional=True,
        ),
        *[RELAY] * (sys.platform == "linux"),
    ],
)
