"""Describe a call, so that ranks can compare their calls and name them in error messages."""

import zlib
from dataclasses import dataclass
from typing import Self

from allreduce_bench.collectives.kind import Kind, Rooted
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.native.binding import Description


def describe(reduction: Reduction, count: int, detail: int = 0) -> Description:
    """Return the description that ranks compare, for a call on `count` elements.

    `detail` is any further number that must be equal on all ranks.
    """
    kind = reduction.collective
    op = reduction.op if kind.has_operator else ""
    root = kind.root if isinstance(kind, Rooted) else -1
    names = (name.encode() for name in (kind.name, reduction.dtype, op))
    return Description(*names, count, detail, root, reduction.itemsize)


def describe_move(
    kind: Kind, dtype: str, itemsize: int, count: int, is_on_host: bool
) -> Description:
    """Return the description that ranks compare, for a call that moves data without reducing it.

    The call moves `count` elements of `dtype`, which may be a type that arb cannot reduce. `count`
    is -1 if it may differ between ranks.
    """
    name = dtype.encode("ascii", "replace")
    # The description holds only the start of a long type name, so `detail` has a hash of it all.
    detail = 2 * zlib.crc32(name) + (not is_on_host)
    root = kind.root if isinstance(kind, Rooted) else -1
    shown = name[: Description.type.size - 1]
    return Description(kind.name.encode(), shown, b"", count, detail, root, itemsize)


def in_words(description: Description) -> str:
    """Describe a call for an error message, as in "allreduce(sum) on 4 float32"."""
    words = description.collective.decode()
    arguments = [description.op.decode()] if description.op else []
    if description.root >= 0:
        arguments.append(f"root {description.root}")
    if arguments:
        words += f"({', '.join(arguments)})"
    if description.type and description.count >= 0:
        return f"{words} on {description.count} {description.type.decode()}"
    if description.type:
        return f"{words} on any number of {description.type.decode()}"
    return words


@dataclass(frozen=True)
class Called:
    """This record tells other ranks which call one rank has made."""

    rank: int
    number: int  # its place among the group's calls, from 1
    description: bytes
    is_new: bool = False  # the call has no plan yet; the ranks compare it while they plan

    @classmethod
    def of(cls, rank: int, number: int, description: Description, is_new: bool = False) -> Self:
        return cls(rank, number, bytes(description), is_new)

    @property
    def has_root(self) -> bool:
        return Description.from_buffer_copy(self.description).root >= 0

    def difference_from(self, other: "Called") -> str | None:
        """Return an error message if the calls have the same number but differ, or else None."""
        if self.number != other.number or self.description == other.description:
            return None
        first, second = sorted((self, other), key=lambda called: called.rank)
        one, another = (
            in_words(Description.from_buffer_copy(called.description)) for called in (first, second)
        )
        if one == another:
            another = "the same on tensors of other lengths, devices or layouts"
        return (
            f"call {self.number} differs: rank {first.rank} called {one}, and rank {second.rank} "
            f"called {another}; every rank must make the same calls in the same order"
        )
