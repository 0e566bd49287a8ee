"""What a rank called: the description by which ranks match their calls, and its words."""

from dataclasses import dataclass
from typing import Self

from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.native.binding import Description


def describe(reduction: Reduction, count: int, detail: int = 0) -> Description:
    """Describe a call on a vector of `count` elements. Ranks must also agree on `detail`."""
    kind = reduction.collective
    op = reduction.op if kind.reduces else ""
    names = (name.encode() for name in (kind.name, reduction.dtype, op))
    return Description(*names, count, detail, -1, reduction.itemsize)


def in_words(description: Description) -> str:
    """Return words such as "allreduce(sum) on 4 float32"."""
    words = description.collective.decode()
    arguments = [description.op.decode()] if description.op else []
    if description.root >= 0:
        arguments.append(f"root {description.root}")
    if arguments:
        words += f"({', '.join(arguments)})"
    if description.type and description.count >= 0:
        return f"{words} on {description.count} {description.type.decode()}"
    if description.type:
        return f"{words} on uneven parts of {description.type.decode()}"
    return words


@dataclass(frozen=True)
class Called:
    """One rank's call, in the form in which other ranks are told of it."""

    rank: int
    number: int  # its place among the group's calls, from 1
    description: bytes
    is_new: bool = False  # the ranks compare this call while they plan it

    @classmethod
    def of(cls, rank: int, number: int, description: Description, is_new: bool = False) -> Self:
        return cls(rank, number, bytes(description), is_new)

    def difference_from(self, other: "Called") -> str | None:
        """Say what the two ranks called, if these are different calls at the same place."""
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
