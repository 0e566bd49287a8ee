"""Intel MPI. Its algorithms are numbered presets, and it reads the choice once, as it starts."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from allreduce_bench.vendors.library import Advice, Forced, Own, Shape, Written, spans
from allreduce_bench.vendors.mpi import MpiLibrary

_ADJUST = "I_MPI_ADJUST_ALLREDUCE"


class IntelMpi(MpiLibrary):
    vendor = "Intel MPI"
    read = "MPIR_CVAR_USE_ALLREDUCE"
    steering = f"{_ADJUST}(_COMPOSITION|_NETWORK|_NODE)?$"
    apart = True
    exact = False  # a size in no range gets the last preset, and preset 0 is not quite the default

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        description = "".join(variable.description for variable in self.controls.values())
        if not (last := re.search(r"range: 0-(\d+)", description)):
            self.lacks = f"it gives no range for {_ADJUST}"
            return {}
        return {str(number): Own(str(number), number) for number in range(int(last[1]) + 1)}

    def at_start(self, forced: Forced) -> dict[str, str]:
        return {_ADJUST: forced.name}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        """It reports a fall-back only by ending the job, and most presets have one in some step."""
        return f"preset {forced.name}, or what that falls back to" if forced else ""

    def applied(self, advice: Advice) -> Sequence[int]:
        return list(advice.by_ranks())[-1:]

    def write(self, advice: Advice, folder: Path) -> Written:
        """The documented condition on the rank count, after an @, has no effect in 2021.19."""
        *others, (ranks, value) = (
            (ranks, ";".join(f"{f.number if f else 0}:{lo}-{hi}" for lo, hi, f in spans(rules)))
            for ranks, rules in advice.by_ranks().items()
        )
        remarks = [
            f"Intel MPI applies these ranges to every rank count. They are for {ranks} ranks, and "
            "sizes outside those measured get preset 0, which is not quite the default."
        ]
        remarks += [f"For {n} ranks: export {_ADJUST}={shlex.quote(text)}" for n, text in others]
        return Written({_ADJUST: value}, remarks=tuple(remarks))
