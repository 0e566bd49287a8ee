"""What MPI libraries share: a rank's half of forcing an algorithm."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

from allreduce_bench.bench.cluster import mpi_t
from allreduce_bench.bench.vendors.library import Forced, Library
from allreduce_bench.collectives import ALLREDUCE

CALLS = "(allreduce|allgather|reduce_scatter_block)"


class MpiLibrary(Library):
    vendor: ClassVar[str] = ""  # as mpi4py identifies it
    read: ClassVar[str] = "$^"  # a pattern for the control variables that it looks at
    has_operators = True

    @cached_property
    def controls(self) -> dict[str, mpi_t.Variable]:
        if self.collective != ALLREDUCE:  # reading them takes a process
            return self.of(ALLREDUCE).controls
        return mpi_t.variables(self.read, self.environment)

    @property
    def call(self) -> str:
        """The collective, as MPI names it."""
        return self.collective.name + "_block" * (not self.collective.gathers)

    @classmethod
    def started(cls) -> None:
        """On a rank, once all have started the library."""

    @classmethod
    def communicator(cls, parent: Any, forced: Forced, on_gpu: bool) -> Any:
        """One like `parent`, for the forced calls."""
        return parent

    @classmethod
    def calling(cls, forced: Forced) -> AbstractContextManager[None]:
        """To hold around them."""
        return nullcontext()

    @classmethod
    def rehearse(cls, forced: Forced, call: Callable[[], None]) -> None:
        """Raise Unsupported if the library says that `call` ran something else."""


def forcing(forced: Forced, **more: int) -> AbstractContextManager[None]:
    return mpi_t.overridden({name: int(value) for name, value in forced.variables} | more)
