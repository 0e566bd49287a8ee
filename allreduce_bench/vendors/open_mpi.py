"""Open MPI. Its `tuned` component holds the algorithms, and a communicator keeps the choice that
it was born with."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from allreduce_bench.errors import Unsupported
from allreduce_bench.system import mpi
from allreduce_bench.vendors.library import (
    Advice,
    Forced,
    Own,
    Shape,
    Written,
    comments,
    segment,
    spans,
)
from allreduce_bench.vendors.mpi import MpiLibrary, forcing

_ALGORITHM, _DYNAMIC = "coll_tuned_allreduce_algorithm", "coll_tuned_use_dynamic_rules"
_SEGMENT, _FILE = f"{_ALGORITHM}_segmentsize", "coll_tuned_dynamic_rules_filename"
_HAN_FILE = "coll_han_dynamic_rules_filename"
_ALLREDUCE, _WHOLE_COMMUNICATOR = 2, 2  # their numbers in rules files
_RIVALS = ("han", "hcoll", "ucc", "acoll", "xhc", "sm", "basic")  # components with an allreduce


class OpenMpi(MpiLibrary):
    vendor = "Open MPI"
    read = rf"coll_[a-z]+_(priority|enable)|{_ALGORITHM}|{_SEGMENT}|{_DYNAMIC}|{_FILE}|{_HAN_FILE}"

    steering = f"OMPI_MCA_({_ALGORITHM}|{_FILE}|{_HAN_FILE})$"
    files = ("tuned.rules", "han.rules")

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        if _ALGORITHM not in self.controls:
            self.lacks = "its tuned component is not loaded; see OMPI_MCA_coll"
            return {}
        segments = {"segment": segment(_SEGMENT, self.controls[_SEGMENT].number, ("64K", "1M"))}
        return {
            name: Own(name, number, "", segments if name == "segmented_ring" else {})
            for name, number in self.controls[_ALGORITHM].choices.items()
            if number
        }

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        return {_DYNAMIC: 1, _ALGORITHM: own.number, **super().variables(own, values)}

    def at_start(self, forced: Forced) -> dict[str, str]:
        """Before 5.0 the switch is read-only. By itself it changes nothing."""
        switch = self.controls[_DYNAMIC]
        return {} if switch.settable or switch.number else {f"OMPI_MCA_{_DYNAMIC}": "1"}

    def steered(self) -> list[str]:
        """A site may have set them in a file."""
        names = (name for name in (_ALGORITHM, _FILE, _HAN_FILE) if name in self.controls)
        return [f"OMPI_MCA_{name}" for name in names if self.controls[name].number]

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        if forced is None:
            ahead = self._ahead(shape)
            return f"with {' and '.join(ahead)} ahead of tuned" if ahead else ""
        if self._is_old and self._ahead(shape):
            raise Unsupported(
                f"{self._ahead(shape)[0]} would take over; exclude it in OMPI_MCA_coll"
            )
        if other := self.substitute(forced, shape):
            return f"{other} (fallen back from {forced.name})"
        return super().plan(forced, shape)

    def substitute(self, forced: Forced, shape: Shape) -> str:
        """By the conditions in its coll_base_allreduce.c."""
        ranks, count = shape.ranks, shape.elements
        if forced.name in ("ring", "segmented_ring") and count < ranks:
            return "recursive_doubling"
        if forced.name == "segmented_ring":
            each, rest = divmod(int(dict(forced.values)["segment"]), shape.itemsize)
            each += each > 0 and rest > shape.itemsize // 2
            return "ring" if not each or count < ranks * each else ""
        few = count < 1 << ranks.bit_length() - 1
        return "basic_linear" if forced.name == "rabenseifner" and few else ""

    @property
    def _is_old(self) -> bool:
        """Before 4.1, a communicator cannot name its component."""
        return mpi.installed().version < [4, 1]

    def _ahead(self, shape: Shape) -> list[str]:
        """The components that are asked before `tuned`, and that take such a communicator."""

        def value(component: str, what: str, absent: int) -> int:
            found = self.controls.get(f"coll_{component}_{what}")
            return found.number if found else absent

        fits = {"han": shape.ranks > shape.hosts > 1} | dict.fromkeys(
            ("xhc", "sm"), shape.hosts == 1
        )
        least = max(0, value("tuned", "priority", 0))
        ahead = (c for c in _RIVALS if value(c, "priority", 0) > least and value(c, "enable", 1))
        found = [component for component in ahead if fits.get(component, True) and shape.ranks > 1]
        return sorted(found, key=lambda component: -value(component, "priority", 0))

    @classmethod
    def communicator(cls, parent: Any, forced: Forced) -> Any:
        others = ",".join(component for component in _RIVALS if component != "basic")
        hints = mpi.load().Info.Create({"ompi_comm_coll_preference": f"tuned,^{others}"})
        try:
            with forcing(forced):
                return parent.Dup(hints)
        finally:
            hints.Free()

    def write(self, advice: Advice, folder: Path) -> Written:
        def tuned(forced: Forced | None) -> str:
            number, values = (forced.number, dict(forced.values)) if forced else (0, {})
            return f"{number} 0 {values.get('segment', 0)}  # {forced or 'the default'}"

        def han(forced: Forced | None) -> str:
            return "tuned" if forced else "han"

        head = comments(advice.about) + f"1  # collectives\n{_ALLREDUCE}  # allreduce\n"
        files = {"tuned.rules": head + "\n".join(_blocks(advice, 0, tuned)) + "\n"}
        variables = {_DYNAMIC: "1", _FILE: str(folder / "tuned.rules")}
        if any("han" in self._ahead(Shape(r.ranks, r.hosts, 0, 0)) for r in advice.rules):
            head += f"1  # levels\n{_WHOLE_COMMUNICATOR}  # the whole communicator\n"
            files["han.rules"] = head + "\n".join(_blocks(advice, 1, han)) + "\n"
            variables |= {
                "coll_han_use_dynamic_file_rules": "1",
                _HAN_FILE: str(folder / "han.rules"),
            }
        return Written({f"OMPI_MCA_{name}": value for name, value in variables.items()}, files)


def _blocks(advice: Advice, fewest: int, choice: Callable[[Forced | None], str]) -> Iterator[str]:
    """A block holds from its rank count up, so one with the default follows each that is tuned."""
    tuned = advice.by_ranks()
    counts = sorted({fewest, *tuned, *(ranks + 1 for ranks in tuned)})
    yield f"{len(counts)}  # blocks"
    for ranks in counts:
        rows = list(spans(tuned.get(ranks, ())))
        yield f"\n{ranks}  # ranks or more\n{len(rows)}  # rows, each from a size in bytes"
        yield from (f"{first} {choice(forced)}" for first, _, forced in rows)
