"""Runs the distributed tests that ship in torch's wheel, and prints each one's outcome as JSON.

    python torch_suite.py BACKEND RANKS [NAME...]

The tests are collected as Gloo's, so every backend gets the same ones, profiler checks included.
Their ranks are forks of this process, which spares each test the import of torch.
"""

import json
import os
import signal
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

from children import die_with

LONGEST_TEST = 120  # seconds
backend, ranks, wanted = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
scratch = tempfile.TemporaryDirectory()
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), TEMP_DIR=scratch.name)
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

# The suite reads those variables as it is imported.
import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.optim  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import allreduce_bench.torch_backend  # noqa: E402, F401
from allreduce_bench.runtime.api import torch_build  # noqa: E402

common_utils.SEED = 1234
suite.PROFILING_SUPPORTED_BACKENDS.append("arb")
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("arb")
SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
initialize, sleep = dist.init_process_group, time.sleep
dist.init_process_group = lambda _=None, *rest, **named: initialize(
    backend, *rest, **{name: value for name, value in named.items() if name != "backend"}
)
time.sleep = lambda seconds: sleep(0.005 if seconds == 0.1 else seconds)  # its barrier polls


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def one_rank(name, rank):
    """Return the exit code of one rank of a test. A failure leaves its traceback in a file."""
    signal.alarm(LONGEST_TEST)
    os.dup2(2, 1)  # what the tests print is no part of the JSON
    test = Tests(name)
    test.rank, test.file_name = rank, f"{scratch.name}/{name}"
    torch.manual_seed(1234)
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 60))
    try:
        dist.init_process_group(
            init_method=test.init_method, world_size=ranks, rank=rank, timeout=timeout
        )
        test._barrier()
        getattr(Tests, name)(test)
        test._barrier()
        dist.destroy_process_group()
    except SystemExit as exit:
        return exit.code or 0
    except unittest.SkipTest:
        return min(SKIP_CODES)
    except BaseException:
        Path(scratch.name, f"{name}.{os.getpid()}").write_text(traceback.format_exc())
        return 1
    return 0


def outcome(name):
    """Return "passed", "skipped", or what went wrong on the first rank that failed."""
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped"
    common_distributed.initialize_temp_directories()
    suite.Barrier.init()
    children, parent = set(), os.getpid()
    for rank in range(ranks):
        if not (child := os.fork()):
            die_with(parent)
            os._exit(one_rank(name, rank))
        children.add(child)
    code = 0
    while children and not code:
        ended, status = os.wait()
        children.discard(ended)
        code = os.waitstatus_to_exitcode(status)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    common_distributed.cleanup_temp_dir()
    if not code or code in SKIP_CODES:
        return "skipped" if code else "passed"
    report = Path(scratch.name, f"{name}.{ended}")
    return report.read_text() if report.exists() else f"a rank ended with {code}"


torch_build.load()
names = wanted or [name for name in dir(Tests) if name.startswith("test_")]
print(json.dumps({name: outcome(name) for name in names}))
