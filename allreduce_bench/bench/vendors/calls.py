"""A library's own collectives, as a rank calls them: the baselines of a run."""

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
    """The library's own collectives among the ranks of a transport. Helpers take no part."""

    vendor_names: ClassVar[Mapping[Kind, str]] = {}  # as the library's users know the calls
    copies_first: ClassVar[bool] = False  # its own allreduce works only in place
    averages: ClassVar[bool] = False  # its own allreduce has an average

    def __init__(self, transport: T) -> None:
        self.transport = transport

    @abstractmethod
    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        """The library's own call. Raises Unsupported for a type or operator that it lacks."""

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """`vendor` by a chosen algorithm. The ranks make it together, and may call it."""
        raise NotImplementedError

    @abstractmethod
    def barrier(self) -> Callable[[], None]:
        """A barrier among the ranks."""

    def abort(self) -> None:
        """End the calls on any groups beside the transport's. Any thread may call this."""
