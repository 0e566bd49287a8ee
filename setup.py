"""Builds the C core and the fabric's relay. Without a compiler, Gloo and NCCL still run.

Only the API's short cut into the core needs Python's headers.
"""

import sys

from setuptools import Extension, setup

NATIVE = "allreduce_bench/runtime/native"
RELAY = Extension(
    "allreduce_bench.fabric._relay",
    ["allreduce_bench/fabric/relay.c"],
    extra_compile_args=["-std=c11", "-O2", "-g0"],
    optional=True,
)

setup(
    ext_modules=[
        Extension(
            "allreduce_bench.runtime.native._core",
            sources=[f"{NATIVE}/core.c", f"{NATIVE}/reduce.c"],
            depends=[f"{NATIVE}/core.h", f"{NATIVE}/kernels.h"],
            extra_compile_args=["-std=c11", "-O3", "-g0", "-fno-trapping-math"],
            optional=True,
        ),
        Extension("allreduce_bench.api._entry", ["allreduce_bench/api/entry.c"], optional=True),
        *[RELAY] * (sys.platform == "linux"),
    ]
)
