"""The processes that the tests' own helpers start do not outlive a test."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
from children import end_unfinished
from ranks import launch
from real import Forked, need_mpi, processes_in, until

from allreduce_bench.bench.cluster.mpi import SEGMENT_FOLDER


def hang(rank):
    Path(f"hanging-{rank}").touch()
    signal.pause()


def leave_a_child_behind(rank):
    if not os.fork():
        signal.pause()


HANGING, FORKING = [hang], [leave_a_child_behind]


@pytest.mark.slow
@pytest.mark.parametrize("mpi", [False, True])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["raises", "is killed"])
def test_ranks_end_with_the_test_that_launched_them(ending, mpi, tmp_path):
    def test():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        launch(__name__, "HANGING", 2, tmp_path, mpi)

    if mpi:
        need_mpi()
    # A killed mpiexec does not remove its files, so keep them out of the shared folders.
    running = Forked(test, tmp_path, {"TMPDIR": str(tmp_path), SEGMENT_FOLDER: str(tmp_path)})
    until(lambda: len(list(tmp_path.glob("hanging-*"))) == 2)
    os.kill(running.pid, ending)
    running.finish()
    until(lambda: not processes_in(tmp_path))


@pytest.mark.slow
def test_a_launch_ends_what_its_ranks_forked(tmp_path):
    assert launch(__name__, "FORKING", 2, tmp_path) == {"leave_a_child_behind": [None, None]}
    until(lambda: not processes_in(tmp_path))


def test_a_fork_that_nobody_waits_for_is_ended(tmp_path):
    Forked(partial(hang, 0), tmp_path)
    until((tmp_path / "hanging-0").exists)
    end_unfinished()
    assert not processes_in(tmp_path)
