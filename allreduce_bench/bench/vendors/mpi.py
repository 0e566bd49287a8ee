"""This module holds what all MPI libraries share for listing and forcing their algorithms."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

from allreduce_bench.bench.cluster import mpi, mpi_t
from allreduce_bench.bench.vendors.config_files import SPACED, read_settings
from allreduce_bench.bench.vendors.library import Forced, Library, call_key
from allreduce_bench.collectives import ALLREDUCE

# A pattern for the MPI calls whose algorithm can be forced.
CALLS = "(allreduce|allgather|reduce_scatter_block|alltoall|alltoallv|bcast|reduce|barrier)"
# MPI's name for each collective that arb names differently.
_RENAMED = {"reduce_scatter": "reduce_scatter_block", "broadcast": "bcast"}
_UCX_FOLDER = "/etc/ucx"


class MpiLibrary(Library):
    """This is the base class for Open MPI, MPICH and Intel MPI.

    Its class methods are hooks that each rank calls, to run a collective with a forced algorithm.
    """

    vendor: ClassVar[str] = ""  # as mpi4py identifies it
    read: ClassVar[str] = "$^"  # a pattern for the MPI_T control variables that arb reads
    has_operators = True

    @cached_property
    def controls(self) -> dict[str, mpi_t.Variable]:
        """Return the MPI_T control variables whose names match `read`."""
        if self.collective != ALLREDUCE:  # share them, since reading them starts a process
            return self.of(ALLREDUCE).controls
        return mpi_t.variables(self.read, self.environment)

    def settings(self) -> Mapping[str, str]:
        """Return the environment with the settings of UCX's files, since any MPI may run on UCX."""
        named = (self.environment.get(name) for name in ("UCX_CONFIG_DIR", "HOME"))
        installed = mpi.installed().ucx_folder
        folders = filter(None, [".", *named, installed and f"{installed}/../etc/ucx", _UCX_FOLDER])
        in_files = read_settings((f"{folder}/ucx.conf" for folder in folders), SPACED)
        of_ucx = {name: value for name, value in in_files.items() if name.startswith("UCX_")}
        return {**of_ucx, **self.environment}

    @property
    def call(self) -> str:
        """Return the collective's name in MPI, in lower case."""
        return _RENAMED.get(self.collective.name, call_key(self.collective))

    @classmethod
    def started(cls) -> None:
        """Clean up after the library's start. Each rank calls this once all ranks have started."""

    @classmethod
    def communicator(cls, parent: Any, forced: Forced, on_gpu: bool) -> Any:
        """Return a communicator with the ranks of `parent`, to use for the forced calls."""
        return parent

    @classmethod
    def calling(cls, forced: Forced) -> AbstractContextManager[None]:
        """Return a context manager inside which the library uses the algorithm `forced`.

        It does nothing by default, because most libraries fix the algorithm before the call.
        """
        return nullcontext()

    @classmethod
    def rehearse(cls, forced: Forced, call: Callable[[], None]) -> None:
        """Try `call` once, and raise Unsupported if the library does not use `forced` for it.

        This does nothing by default, because most libraries do not report their fall-backs.
        """


def forcing(forced: Forced, **more: int) -> AbstractContextManager[None]:
    """Return a context manager that sets the MPI_T variables that select the algorithm `forced`.

    `more` gives further MPI_T variables to set. All are restored when the `with` block ends.
    """
    return mpi_t.overridden({name: int(value) for name, value in forced.variables} | more)
