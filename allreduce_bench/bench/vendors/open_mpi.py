"""This module forces and tunes the algorithms of Open MPI's `tuned` component.

A communicator keeps the algorithm that was chosen when the communicator was created.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from allreduce_bench.bench.cluster import mpi, mpi_t
from allreduce_bench.bench.vendors.config_files import SPACED, read_settings
from allreduce_bench.bench.vendors.library import (
    Advice,
    Forced,
    Own,
    Parameter,
    Rule,
    Shape,
    Written,
    comments,
    segment,
    spans,
)
from allreduce_bench.bench.vendors.mpi import CALLS, MpiLibrary, forcing
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import Unsupported

_DYNAMIC, _FILE = "coll_tuned_use_dynamic_rules", "coll_tuned_dynamic_rules_filename"
_HAN_FILE = "coll_han_dynamic_rules_filename"
_CONFIGS, _OVERRIDES = "mca_base_param_files", "mca_base_override_param_file"
_NUMBERS = {ALLGATHER: 0, ALLREDUCE: 2, REDUCE_SCATTER: 13}  # their IDs in rules files
_WHOLE_COMMUNICATOR = 2
_OF_MOST = ("han", "hcoll", "ucc", "acoll", "xhc", "sm", "basic")
_RIVALS = {  # other components that have the call
    "allreduce": _OF_MOST,
    "allgather": ("han", "hcoll", "ucc", "acoll", "basic"),
    "reduce_scatter_block": ("hcoll", "ucc", "basic"),
    "alltoall": ("hcoll", "ucc", "basic"),
    "alltoallv": ("hcoll", "ucc", "basic"),
    "bcast": (*_OF_MOST, "adapt"),
    "reduce": (*_OF_MOST, "adapt"),
    "barrier": _OF_MOST,
}
_SEGMENTED = {  # the algorithms that can cut the vector into segments
    "allreduce": ("segmented_ring",),
    "bcast": ("chain", "pipeline", "split_binary_tree", "binary_tree", "binomial", "knomial"),
    "reduce": ("chain", "pipeline", "binary", "binomial", "in-order_binary"),
}

_BY_SEND_COUNT = (
    "Open MPI matches an all-gather to a rule by its send count, which programs in C leave at 0 "
    "when they call in place"
)


class OpenMpi(MpiLibrary):
    """This forces Open MPI's algorithms through MPI_T, and tunes it with rules files."""

    vendor = "Open MPI"
    read = "|".join(
        (
            "coll_[a-z]+_(priority|enable)",
            f"coll_tuned_{CALLS}_algorithm(_segmentsize)?",
            _DYNAMIC,
            _FILE,
            _HAN_FILE,
            _CONFIGS,
            _OVERRIDES,
        )
    )
    files = ("tuned.rules", "tuned.json", "han.rules")

    @property
    def _algorithm(self) -> str:
        return f"coll_tuned_{self.call}_algorithm"

    @property
    def forcing_pattern(self) -> str:
        return f"OMPI_MCA_({self._algorithm}|{_FILE}|{_HAN_FILE})$"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        if self._algorithm not in self.controls:
            self.lacks = "its tuned component is not loaded; see OMPI_MCA_coll"
            return {}

        def parameters(name: str) -> dict[str, Parameter]:
            if name not in _SEGMENTED.get(self.call, ()):
                return {}
            variable = f"{self._algorithm}_segmentsize"
            return {"segment": segment(variable, self.controls[variable].number, ("64K", "1M"))}

        return {
            name: Own(name, number, "", parameters(name))
            for name, number in self.controls[self._algorithm].choices.items()
            if number
        }

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        return {_DYNAMIC: 1, self._algorithm: own.number, **super().variables(own, values)}

    def at_start(self, forced: Forced) -> dict[str, str]:
        """Return the environment variables that must be set before Open MPI starts.

        Forcing an algorithm needs coll_tuned_use_dynamic_rules=1. Before Open MPI 5.0 that setting
        cannot be changed after the start, so it is returned here. By itself, it changes no choice
        of algorithm.
        """
        switch = self.controls[_DYNAMIC]
        return {} if switch.settable or switch.number else {f"OMPI_MCA_{_DYNAMIC}": "1"}

    def settings(self) -> Mapping[str, str]:
        """Return the environment, with the settings from Open MPI's parameter files added.

        Open MPI reports which files it has read. The environment overrides these files, except for
        the file that mca_base_override_param_file names.
        """

        def in_files(control: str) -> dict[str, str]:
            listed = self.controls[control].text if control in self.controls else ""
            found = read_settings(filter(None, re.split("[,:]", listed)), SPACED)
            return {f"OMPI_MCA_{name}": value.strip("\"'") for name, value in found.items()}

        return {**in_files(_CONFIGS), **super().settings(), **in_files(_OVERRIDES)}

    def obstacle(self, in_place: bool) -> str:
        if self.collective == ALLGATHER and in_place:
            return f"{_BY_SEND_COUNT}; tune with --out-of-place"
        return ""

    def forcing_variables(self) -> list[str]:
        """Return the names of the settings that override Open MPI's default algorithm.

        This asks the library through MPI_T, since a site may have put the settings in a file.
        """
        names = (name for name in (self._algorithm, _FILE, _HAN_FILE) if name in self.controls)
        return [f"OMPI_MCA_{name}" for name in names if self.controls[name].number]

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        if forced is None:
            ahead = self.components(shape)
            return f"with {' and '.join(ahead)} ahead of tuned" if ahead else ""
        if forced.name == "two_proc" and shape.ranks != 2:
            raise Unsupported("it is for two ranks, and is an error on any other number")
        if self._is_old and self.components(shape):
            raise Unsupported(
                f"{self.components(shape)[0]} would take over; exclude it in OMPI_MCA_coll"
            )
        if other := self.substitute(forced, shape):
            return f"{other} (fallen back from {forced.name})"
        return super().plan(forced, shape)

    def substitute(self, forced: Forced, shape: Shape) -> str:
        """Return the algorithm that Open MPI falls back to for this call, or "" if it does not.

        The conditions are those in Open MPI's coll_base_*.c files.
        """
        ranks, count = shape.ranks, shape.elements
        few = count < (1 << (ranks.bit_length() - 1))  # the largest power of two up to `ranks`
        if self.call == "bcast":
            if forced.name == "split_binary_tree":
                half, least = count // 2 * shape.itemsize, int(dict(forced.values)["segment"])
                return "pipeline" if half < max(1, least) else ""
            return "basic_linear" if forced.name.startswith("scatter_") and count < ranks else ""
        if self.call == "reduce":
            return "linear" if forced.name == "rabenseifner" and few else ""
        if self.collective == ALLGATHER and forced.name == "recursive_doubling":
            return "bruck" if ranks.bit_count() > 1 else ""
        if self.collective != ALLREDUCE:
            return "ring" if forced.name == "neighbor" and ranks % 2 else ""
        if forced.name in ("ring", "segmented_ring") and count < ranks:
            return "recursive_doubling"
        if forced.name == "segmented_ring":
            each, rest = divmod(int(dict(forced.values)["segment"]), shape.itemsize)
            if each > 0 and rest > shape.itemsize // 2:
                each += 1  # Open MPI rounds the segment to the nearest number of elements
            return "ring" if not each or count < ranks * each else ""
        return "basic_linear" if forced.name == "rabenseifner" and few else ""

    @property
    def _is_old(self) -> bool:
        """Return whether Open MPI is older than 4.1.

        Such versions do not let a communicator choose the component that runs its collectives.
        """
        return mpi.installed().version < [4, 1]

    def components(self, shape: Shape) -> list[str]:
        """Return the Open MPI components, such as `han`, that would get a call before `tuned`.

        These have a higher priority than `tuned`, and work with the rank and host counts in
        `shape`. The highest priority comes first.
        """

        def value(component: str, what: str, absent: int) -> int:
            found = self.controls.get(f"coll_{component}_{what}")
            return found.number if found else absent

        one_host = shape.hosts == 1
        fits = {"han": shape.ranks > shape.hosts > 1, "xhc": one_host, "sm": one_host}
        least = max(0, value("tuned", "priority", 0))
        rivals = _RIVALS.get(self.call, ())
        if self.call.startswith("alltoall") and mpi.installed().version >= [6]:
            rivals = ("han", *rivals)
        ahead = (c for c in rivals if value(c, "priority", 0) > least and value(c, "enable", 1))
        found = [component for component in ahead if fits.get(component, True) and shape.ranks > 1]
        return sorted(found, key=lambda component: -value(component, "priority", 0))

    @classmethod
    def communicator(cls, parent: Any, forced: Forced, on_gpu: bool) -> Any:
        """Return a duplicate of `parent` on which Open MPI's `tuned` component runs `forced`.

        For GPU buffers, `tuned` is not given the first place, because the component that copies the
        data to the host must get the call first.
        """
        others = ",".join(component for component in _RIVALS["bcast"] if component != "basic")
        if on_gpu and mpi_t.number("coll_basic_priority") > mpi_t.number("coll_tuned_priority"):
            raise Unsupported("basic would take over; give tuned the higher priority")
        preference = f"^{others}" if on_gpu else f"tuned,^{others}"
        hints = mpi.load().Info.Create({"ompi_comm_coll_preference": preference})
        try:
            with forcing(forced):
                return parent.Dup(hints)
        finally:
            hints.Free()

    def write(self, advice: Advice, folder: Path) -> Written:
        """Return the tuning rules as Open MPI's rules files, with the variables that load them.

        There is always a file for the `tuned` component. If the `han` component would get the calls
        first, a second file tells `han` to pass the tuned sizes on to `tuned`.
        """

        def tuned(forced: Forced | None) -> str:
            number, values = (forced.number, dict(forced.values)) if forced else (0, {})
            return f"{number} 0 {values.get('segment', 0)}  # {forced or 'the default'}"

        def han(forced: Forced | None) -> str:
            return "tuned" if forced else "han"

        by_tuned, by_han = [], []
        for kind, own in sorted(advice.by_collective().items(), key=lambda each: _NUMBERS[each[0]]):
            head, library = f"\n{_NUMBERS[kind]}  # {kind.title}", self.of(kind)
            by_tuned.append([head, *_blocks(own, 0, tuned)])
            if any("han" in library.components(Shape(r.ranks, r.hosts, 0, 0)) for r in own.rules):
                rules = tuple(rule.in_blocks() for rule in own.rules)
                levels = "1  # levels", f"{_WHOLE_COMMUNICATOR}  # the whole communicator"
                by_han.append([head, *levels, *_blocks(replace(own, rules=rules), 1, han)])

        def text(parts: list[list[str]]) -> str:
            lines = [f"{len(parts)}  # collectives", *(line for part in parts for line in part)]
            return comments(advice.about) + "\n".join(lines) + "\n"

        if mpi.installed().version >= [6]:  # it would apply each block to the rank counts below it
            files = {"tuned.json": self._as_json(advice)}
        else:
            files = {"tuned.rules": text(by_tuned)}
        variables = {_DYNAMIC: "1", _FILE: str(folder / next(iter(files)))}
        if by_han:
            files["han.rules"] = text(by_han)
            variables |= {
                "coll_han_use_dynamic_file_rules": "1",
                _HAN_FILE: str(folder / "han.rules"),
            }
        remarks = []
        if ALLGATHER in advice.by_collective():
            remarks.append(f"{_BY_SEND_COUNT}. Such calls keep the default.")
        exported = {f"OMPI_MCA_{name}": value for name, value in variables.items()}
        return Written(exported, files, tuple(remarks))

    def _as_json(self, advice: Advice) -> str:
        """Return the tuning rules in Open MPI 6's JSON format.

        In this format, each range of sizes or of rank counts has both a minimum and a maximum.
        """
        collectives = {
            self.of(kind).call: [
                {"comm_size_min": ranks, "comm_size_max": ranks, "rules": [*map(_in_json, rules)]}
                for ranks, rules in own.by_ranks().items()
            ]
            for kind, own in advice.by_collective().items()
        }
        content = {"about": advice.about, "rule_file_version": 3, "module": "tuned"}
        return json.dumps({**content, "collectives": collectives}, indent=1) + "\n"


def _in_json(rule: Rule) -> dict[str, int | str]:
    return {
        "msg_size_min": rule.first,
        "msg_size_max": rule.last,
        "alg": rule.forced.name,
        "seg_size": dict(rule.forced.values).get("segment", 0),
    }


def _blocks(advice: Advice, fewest: int, choice: Callable[[Forced | None], str]) -> Iterator[str]:
    """Yield the lines of an Open MPI rules file for one collective, in blocks by rank count.

    Open MPI applies a block to its rank count and to all larger counts. So each tuned rank count is
    followed by a block that restores the default, unless the next count is tuned too. The first
    block is for `fewest` ranks. `choice` formats an algorithm for the file.
    """
    tuned = advice.by_ranks()
    counts = sorted({fewest, *tuned, *(ranks + 1 for ranks in tuned)})
    yield f"{len(counts)}  # blocks"
    for ranks in counts:
        rows = list(spans(tuned.get(ranks, ())))
        yield f"\n{ranks}  # ranks or more\n{len(rows)}  # rows, each from a size in bytes"
        yield from (f"{first} {choice(forced)}" for first, _, forced in rows)
