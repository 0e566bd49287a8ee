"""A library's built-in collectives are the baselines of a run. A rank calls them through here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, TypeVar

from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import Kind
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.transports.base import Transport

T = TypeVar("T", bound=Transport)


class VendorCalls(ABC, Generic[T]):
    """This makes a library's built-in calls among the ranks of a transport, without helpers."""

    vendor_names: ClassVar[Mapping[Kind, str]] = {}  # the library's own name for each call
    copies_first: ClassVar[bool] = False  # the library's allreduce works only in place
    averages: ClassVar[bool] = False  # the library's allreduce has the operator `avg`

    def __init__(self, transport: T) -> None:
        self.transport = transport

    @abstractmethod
    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        """Return the library's own call. Raise Unsupported if it lacks the type or operator."""

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """Return the library's own call, forced to use one algorithm.

        All ranks must call this together, because it may run the collective once.
        """
        raise NotImplementedError

    @abstractmethod
    def barrier(self) -> Callable[[], None]:
        """Return a function that runs a barrier among the ranks."""

    def abort(self) -> None:
        """Abort the calls on any groups other than the transport's. Any thread may call this."""
