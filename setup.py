"""Builds the C core. It is optional: without a compiler, Gloo and NCCL still run."""

from setuptools import Extension, setup

NATIVE = "allreduce_bench/runtime/native"

setup(
    ext_modules=[
        Extension(
            "allreduce_bench.runtime.native._core",
            sources=[f"{NATIVE}/core.c", f"{NATIVE}/reduce.c"],
            depends=[f"{NATIVE}/core.h"],
            extra_compile_args=["-std=c11", "-O3", "-g0", "-fno-trapping-math"],
            optional=True,
        )
    ]
)
