"""Run a job's coordinator in the right place, whoever launched this process."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from allreduce_bench.errors import ArbError, describe
from allreduce_bench.launch import outside
from allreduce_bench.launch.allocation import Allocation, interruptible
from allreduce_bench.launch.local import Local
from allreduce_bench.system import launchers


class Job(Protocol):
    @property
    def fingerprint(self) -> outside.Job:
        """What all ranks of an outside launcher must agree on."""

    @property
    def threads(self) -> bool:
        """Whether several threads will call the library."""

    @property
    def timeout(self) -> float: ...


J = TypeVar("J", bound=Job)


def start(read: Callable[[], J], body: Callable[[J, Allocation], int]) -> int:
    """Run `body` once, on the job that `read` gives. Under a launcher this never returns."""
    launcher = launchers.detect()
    if launcher is None:
        with interruptible():
            return body(read(), Local())
    try:
        job = read()
        fingerprint = job.fingerprint
    except (ArbError, OSError) as error:  # still join, so that one rank alone reports it
        message = describe(error) if isinstance(error, OSError) else str(error)
        outside.serve(launcher, message, False, 0.0, lambda allocation: 2)
    outside.serve(
        launcher, fingerprint, job.threads, job.timeout, lambda allocation: body(job, allocation)
    )
