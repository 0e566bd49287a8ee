"""Intel MPI. Its algorithms are numbered presets, and it reads the choice once, as it starts."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from allreduce_bench.bench.vendors.library import Advice, Forced, Own, Rule, Shape, Written, spans
from allreduce_bench.bench.vendors.mpi import CALLS, MpiLibrary


class IntelMpi(MpiLibrary):
    vendor = "Intel MPI"
    read = f"MPIR_CVAR_USE_{CALLS.upper()}"
    apart = True
    exact = False  # a size in no range gets the last preset, and preset 0 is not quite the default

    @property
    def _adjust(self) -> str:
        return f"I_MPI_ADJUST_{self.call.upper()}"

    @property
    def steering(self) -> str:
        return f"{self._adjust}(_COMPOSITION|_NETWORK|_NODE)?$"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        variable = self.controls.get(f"MPIR_CVAR_USE_{self.call.upper()}")
        if not (last := variable and re.search(r"range: 0-(\d+)", variable.description)):
            self.lacks = f"it gives no range for {self._adjust}"
            return {}
        return {str(number): Own(str(number), number) for number in range(int(last[1]) + 1)}

    def at_start(self, forced: Forced) -> dict[str, str]:
        return {self._adjust: forced.name}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        """It reports a fall-back only by ending the job, and most presets have one in some step."""
        return f"preset {forced.name}, or what that falls back to" if forced else ""

    def applied(self, advice: Advice) -> Sequence[int]:
        return list(advice.by_ranks())[-1:]

    def write(self, advice: Advice, folder: Path) -> Written:
        """The documented condition on the rank count, after an @, has no effect in 2021.19."""
        variables, remarks = {}, []
        for kind, own in advice.by_collective().items():
            *others, (ranks, value) = (
                (ranks, _ranges([rule.in_blocks() for rule in rules]))
                for ranks, rules in own.by_ranks().items()
            )
            variables[name := self.of(kind)._adjust] = value
            remarks.append(
                f"Intel MPI applies these ranges to every rank count. They are for {ranks} ranks, "
                "and sizes outside those measured get preset 0, which is not quite the default."
            )
            remarks += [f"For {n} ranks: export {name}={shlex.quote(text)}" for n, text in others]
        return Written(variables, remarks=tuple(dict.fromkeys(remarks)))


def _ranges(rules: Sequence[Rule]) -> str:
    return ";".join(f"{f.number if f else 0}:{lo}-{hi}" for lo, hi, f in spans(rules))
