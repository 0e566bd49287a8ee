"""This module defines how a rank calls a library's built-in collectives, such as MPI_Allreduce.

These calls are the `vendor` rows of a run, and its usual baseline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, Generic, TypeVar

from allreduce_bench.bench.vendors.library import Forced, call_key
from allreduce_bench.collectives import Kind
from allreduce_bench.collectives.sendrecv import Sendrecv
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.transports.base import SENDRECV_TAG, Transport

T = TypeVar("T", bound=Transport)


class VendorCalls(ABC, Generic[T]):
    """This is the base class for calling one library's built-in collectives.

    The calls run among the ranks of `transport`. Helpers, the nodes that have no input of their
    own, take no part.
    """

    # The library's own name for each call, keyed by `call_key`. If the whole table is empty, the
    # library is assumed to have every collective.
    vendor_names: ClassVar[Mapping[str, str]] = {}
    # The calls that the library offers only in place, keyed by `call_key`. Each has a phrase for
    # the `plan` column, which describes the copy that is needed to run the call out of place.
    forced_copies: ClassVar[Mapping[str, str]] = {}
    averages: ClassVar[bool] = False  # the library's reductions have the operator `avg`

    def __init__(self, transport: T) -> None:
        self.transport = transport

    @classmethod
    def name_of(cls, kind: Kind) -> str:
        """Return the library's name for the collective, or "" if the library lacks it."""
        if not cls.vendor_names:
            return f"the library's {kind.title}"
        return cls.vendor_names.get(call_key(kind), "")

    @classmethod
    def extra_work(cls, kind: Kind, op: str, in_place: bool) -> list[str]:
        """Return what is timed besides the library's call, as phrases for the `plan` column."""
        phrases = []
        if not in_place and (copy := cls.forced_copies.get(call_key(kind))):
            phrases.append(f"{copy}, because the library's call works only in place")
        if kind.has_operator and op == "avg" and not cls.averages:
            phrases.append("then a division")
        return phrases

    @abstractmethod
    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        """Return a callable that runs the library's built-in collective on `operands`.

        The library chooses the algorithm. Raise Unsupported if it lacks the data type or the
        operator. A barrier returns no data, so its output must be empty: see `without_result`.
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


def without_result(operands: Operands) -> Operands:
    """Return `operands` with an empty output, for a library's barrier.

    arb's own barriers leave one element in the output, which validation checks. A library's barrier
    leaves nothing, and the empty output tells validation so.
    """
    return Operands(operands.input, operands.output.part(0, 0))


def sendrecv_on(transport: Transport, kind: Sendrecv, operands: Operands) -> Callable[[], None]:
    """Return a function that runs a sendrecv as one receive and one send, both in flight at once.

    This is for a library that has nothing like MPI_Sendrecv.
    """
    rank = transport.members.index[transport.members.node]
    ahead, behind = kind.peers(rank, transport.members.ranks)
    if ahead == rank or not operands.input.size:  # there is no message to send
        return partial(operands.output.copy_from, operands.input)

    def call() -> None:
        receive = transport.start(False, operands.output, behind, SENDRECV_TAG)
        send = transport.start(True, operands.input, ahead, SENDRECV_TAG)
        transport.wait(send)
        transport.wait(receive)

    return call
