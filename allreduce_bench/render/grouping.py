"""This module decides which rows share a table or a plot's panel, and how they are labelled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.bench.results.tuning import differing, variables_of
from allreduce_bench.render import cells
from allreduce_bench.tables import cell

# Rows share a table if these columns agree, and their topologies differ at most in size.
SHARED = tuple(c for c in CONTEST if c not in ("bytes", "ranks", "hosts", "topo", "fault"))
TUNED = ("source", "backend", "tuning")


@dataclass(frozen=True)
class Grouping:
    """A grouping decides which rows are compared in one table, and gives each row its label.

    The rows that are ranked against each other at one size are called a contest, and each of those
    rows is a rival. By default, rivals differ only in the algorithm.
    """

    versus: tuple[str, ...] = ()  # columns whose values are added to the algorithm in a label
    free: tuple[str, ...] = ()  # columns in which rivals may differ
    detail: bool = False  # also show each speedup's range, and where the winner changes
    tunings: Mapping[tuple[str, ...], str] = field(default_factory=dict)  # from `tuning_names`
    mixed: bool = False  # the rows are of several collectives

    def name(self, row: Row) -> str:
        """Return the row's label: its algorithm, then its values in the `versus` columns."""

        def value(column: str) -> str:
            own = getattr(row, column)
            if column == "tuning":
                return self.tunings.get((row.source, row.backend, own)) or own
            return own if isinstance(own, str) else cell(own)

        extra = ", ".join(filter(None, map(value, self.versus)))
        return f"{row.algo} ({extra})" if extra else row.algo

    def heading(self, rows: Sequence[Row]) -> list[str]:
        tuning = cells.listed(self.tunings.get(row.cells(TUNED), "") for row in rows)
        shown = [tuning] if tuning and "tuning" not in self.versus else []
        return cells.heading(rows, self.mixed) + shown

    def setting(self, row: Row) -> tuple[object, ...]:
        """Return a key that is equal for rows that may share a table."""
        topo = "" if "topo" in self.free else cells.family(row.topo)
        lost = 0 if row.fault else row.lost
        return (topo, lost, *row.cells(column for column in SHARED if column not in self.free))

    def shape(self, row: Row) -> tuple[object, ...]:
        """Return the row's rank count, host count and topology, as a key for grouping.

        Rows of one setting are ranked against each other only if this key and their size are equal.
        Columns in `free`, in which compared rows may differ, are left out of the key.
        """
        return row.cells(c for c in ("ranks", "hosts", "topo") if c not in self.free)


def tuning_names(tuned: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Return a short label for each tuning, that is, each set of library variables.

    `tuned` holds tuples of (source, backend, tuning), which are also the keys of the result. A
    label lists only the variables that differ among the tunings of one source and backend.
    """
    names = {}
    for same in grouped(set(tuned), lambda key: key[:-1]):
        varied = differing(key[-1] for key in same)
        for key in same:
            own = variables_of(key[-1])
            names[key] = " ".join(f"{v}={own[v]}" if v in own else f"{v} unset" for v in varied)
    return names
