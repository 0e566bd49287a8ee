"""`Allreduce` against DeepSpeed's shared-memory allreduce, both called from Python."""

import os
import platform
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .harness import Figure, Unavailable, require_thorough
from .peers import environment_with
from .turns import SIZES, gain, on_ranks, seconds, take_turns

VERSION = "0.20.4"
NEEDS = ("ninja", "wheel", "py-cpuinfo", "psutil", "pydantic", "hjson", "msgpack", "tqdm", "einops")


def _rank() -> dict[str, dict[int, float]]:
    import torch
    import torch.distributed as dist
    from deepspeed.ops.op_builder import ShareMemCommBuilder

    from allreduce_bench import Allreduce

    ShareMemCommBuilder().load(verbose=False).initialize(dist.get_world_size(), dist.get_rank())
    calls = {"theirs": torch.ops.deepspeed.inference_all_reduce_.default, "ours": Allreduce()}
    found: dict[str, dict[int, float]] = {}
    for dtype in ("float32", "bfloat16", "float16"):
        for size in SIZES:
            data = torch.ones(size, dtype=torch.uint8).view(getattr(torch, dtype))
            for call in calls.values():
                call(data.fill_(1))
                assert data[0] == data[-1] == 2
            repeats = min(max((4 << 20) // size, 1), 200)
            timers = {
                name: partial(seconds, repeats, call, data.zero_()) for name, call in calls.items()
            }
            times = take_turns(timers, 21 if size < 8 << 20 else 9)
            found.setdefault(dtype, {})[size] = times["theirs"] / times["ours"]
    dist.barrier()
    job = "_".join([str(os.getuid()), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]])
    for file in Path("/dev/shm").glob(f"deepspeed_*_{job}_{dist.get_rank()}"):
        file.unlink()
    return found


def measure() -> Iterator[Figure]:
    require_thorough("it installs and compiles DeepSpeed")
    if platform.machine() == "x86_64" and "avx512bw" not in Path("/proc/cpuinfo").read_text():
        raise Unavailable("DeepSpeed's kernels need AVX-512, which this processor lacks")
    prefix = environment_with("deepspeed", *NEEDS)
    env = {
        "DS_ACCELERATOR": "cpu",
        "LOCAL_SIZE": "2",
        "TORCH_EXTENSIONS_DIR": str(prefix / "built"),
    }
    env["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    install = [
        "pip",
        "install",
        "-qq",
        "--no-build-isolation",
        "--no-deps",
        f"deepspeed=={VERSION}",
    ]
    if subprocess.run(install, env=os.environ | env).returncode:
        raise Unavailable("DeepSpeed does not install here")
    for dtype, ratios in on_ranks(_rank, 2, prefix / "bin/python", **env).items():
        yield gain(
            f"Speedup over DeepSpeed {VERSION}, 2 ranks, 8 B to 64 MiB: {dtype}", ratios, 1.3, 2
        )
