"""This module defines `Allocation`, the processes on which a job runs.

Either arb starts these processes itself, or an outside launcher such as mpirun has started them.
"""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.setting import Process, Setting
from allreduce_bench.errors import ArbError, Interrupted


class Allocation(ABC):
    """An allocation is the processes and GPUs that a job can use. It starts workers on them."""

    launcher: Launcher | None = None

    @property
    @abstractmethod
    def gpus(self) -> int:
        """Return how many different GPUs the processes would get."""

    @abstractmethod
    def processes(self, count: int, device: str) -> tuple[Process, ...]:
        """Return the host and the GPU, if any, of each of the first `count` nodes."""

    def variables(self, setting: Setting) -> Mapping[str, str]:
        """Return the environment variables that the ranks' library sees."""
        return os.environ

    @abstractmethod
    def launch(self, setting: Setting) -> AbstractContextManager[Coordinator]:
        """Return a context manager that gets the workers ready for `setting`.

        It yields their `Coordinator`. The workers have then formed a group, and no fault has been
        injected yet.
        """


def connected(coordinator: Coordinator) -> Coordinator:
    """Have the workers form their first group in the library, and return `coordinator`.

    With `--recover`, the group leaves out the nodes that were lost since the last launch. Raise
    ArbError if the workers cannot connect.
    """
    setting, detector = coordinator.setting, Detector(coordinator)
    with coordinator.workers.loading():
        # This roll call also shows which beacons get through while all is well.
        found = detector.confirmed() if coordinator.history.heard or setting.hosts > 1 else None
        while True:
            if found and setting.recover:
                coordinator.lose(replace(found, links={}), lasting=True)
            if coordinator.history.lost.divided or len(coordinator.topology.parts()) != 1:
                coordinator.broken = True
                raise ArbError(f"the ranks that are left cannot go on: {coordinator.absent}")
            try:
                coordinator.connect()
                return coordinator
            except Trouble as trouble:
                coordinator.broken = True
                found = replace(detector.diagnose(doubting=True), links={})
                # A library that spins cannot be left waiting while another group is timed.
                if not (found and setting.recover and setting.hosts > 1) or setting.backend.spins:
                    cause = found.explain(setting.topology, setting.places) or trouble
                    message = f"the ranks could not connect over {setting.backend.name}: {cause}"
                    raise ArbError(message) from None
                coordinator.abort()


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise Interrupted in the `with` block at the first SIGINT, SIGTERM or SIGHUP.

    The exception lets clean-up code run. Later signals are ignored, so that they do not cut the
    clean-up short.
    """
    stopping: list[int] = []

    def stop(number: int, _: object) -> None:
        if not stopping:
            stopping.append(number)
            raise Interrupted(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
