"""A workload is the list of collective calls that an application made, in their order."""

from collections import Counter
from dataclasses import dataclass

from allreduce_bench.collectives import Kind
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE

MAX_CALLS = 100_000
MAX_DISTINCT = 512
NO_CALL = "it holds no allreduce or other collective that a replay can run"
# The note on how an uneven all-to-all is replayed. A file records only one rank's calls, so the
# traffic between the other ranks is unknown.
AS_EVEN = "every rank sends as much as the recorded one, split evenly or by --matrix"

# Torch's own names for types. Booleans and 8-bit floats are replayed as uint8.
_TORCH_TYPES = DTYPE_ALIASES | dict.fromkeys(("long", "long int", "long long"), "int64")
_TORCH_TYPES |= dict.fromkeys(("char", "signed char"), "int8")
_TORCH_TYPES |= dict.fromkeys(("byte", "unsigned char", "bool"), "uint8")


@dataclass(frozen=True)
class RecordedCall:
    """This is one call of a collective. A field that the file does not give is None."""

    size: int  # bytes of the whole vector
    dtype: str | None = None
    collective: Kind | None = None
    group: int | None = None  # how many ranks took part
    strided: bool = False  # whether those ranks were spaced apart, as 0, 2, 4, and not consecutive
    op: str | None = None
    # The root and the distance are fields of their own. `collective` always has the default
    # parameters, so it is one of the values of COLLECTIVES.
    root: int | None = None
    distance: int | None = None  # negative if the data goes backwards round the ring of ranks


@dataclass(frozen=True)
class Workload:
    """These are the calls that one file gives, in the order in which they are replayed."""

    calls: tuple[RecordedCall, ...]
    ranks: int | None = None  # the rank count of the job that made the calls
    notes: tuple[str, ...] = ()  # what was skipped or assumed
    name: str = ""  # the file's name, and the hash of its content


def dtype_named(name: str) -> str | None:
    """Return arb's name for the data type that torch or a user calls `name`, or None if unknown."""
    name = name.lower().removeprefix("c10::").removeprefix("torch.")
    if name.startswith("float8"):
        return "uint8"
    dtype = _TORCH_TYPES.get(name, name)
    return dtype if dtype in ITEMSIZE else None


def counted(calls: Counter[str]) -> str:
    """Return the counts as text, such as "3 barrier, 1 broadcast"."""
    return ", ".join(f"{count:,} {name}" for name, count in calls.items())
