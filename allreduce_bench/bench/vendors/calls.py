"""This module defines how a rank calls a library's built-in collectives, such as MPI_Allreduce.

These calls are the `vendor` rows of a run, and its usual baseline.
"""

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
    """This is the base class for calling one library's built-in collectives.

    The calls run among the ranks of `transport`. Helpers, the nodes that have no input of their
    own, take no part.
    """

    vendor_names: ClassVar[Mapping[Kind, str]] = {}  # the library's own name for each call
    copies_first: ClassVar[bool] = False  # the library's allreduce works only in place
    averages: ClassVar[bool] = False  # the library's allreduce has the operator `avg`

    def __init__(self, transport: T) -> None:
        self.transport = transport

    @abstractmethod
    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        """Return a callable that runs the library's built-in collective on `operands`.

        The library chooses the algorithm. Raise Unsupported if it lacks the data type or the
        operator.
        """

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """Return a callable that runs the built-in collective with the algorithm `forced`.

        All ranks must call this method together, because it may run the collective once.
        """
        raise NotImplementedError

    @abstractmethod
    def barrier(self) -> Callable[[], None]:
        """Return a function that runs a barrier among the ranks."""

    def abort(self) -> None:
        """Abort the calls in progress on the extra groups that this object has created.

        The transport aborts its own group. Any thread may call this method.
        """
