"""This module forces and tunes Intel MPI's algorithms, which are numbered presets.

Intel MPI reads the choice of preset only once, when it starts.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.vendors.library import Advice, Forced, Own, Rule, Shape, Written, spans
from allreduce_bench.bench.vendors.mpi import CALLS, MpiLibrary
from allreduce_bench.bench.vendors.mpiexec_conf import launcher_settings

_REACH = (
    "Intel MPI applies its ranges to communicators of every size, and gives the sizes that were "
    "not measured preset 0, which is not quite the default."
)


class IntelMpi(MpiLibrary):
    """This forces and tunes Intel MPI's presets through the I_MPI_ADJUST variables."""

    vendor = "Intel MPI"
    read = f"MPIR_CVAR_USE_{CALLS.upper()}"
    apart = True
    scoped = False  # the documented condition on the rank count, after an @, is ignored in 2021.19
    exact = False  # a size in no range gets the last preset, and preset 0 is not quite the default

    @property
    def _adjust(self) -> str:
        return f"I_MPI_ADJUST_{self.call.upper()}"

    @property
    def forcing_pattern(self) -> str:
        return f"{self._adjust}(_COMPOSITION|_NETWORK|_NODE)?$"

    def settings(self) -> Mapping[str, str]:
        """Return the settings. Those in `mpiexec.conf` files replace those of the environment.

        The files count only if arb starts the ranks. An outside launcher has already put what it
        read into the environment, and srun reads no such file.
        """
        if "PMIX_RANK" in self.environment or launchers.detect(self.environment):
            return super().settings()
        return {**super().settings(), **launcher_settings(self.environment)}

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
        """Return the text for the `plan` column: the forced preset, and a warning of fall-backs.

        Intel MPI may run another algorithm in place of the preset, and arb cannot tell whether it
        did. Intel MPI's only way to report such a fall-back is to abort the job. arb does not ask
        for that, because most presets would then abort. The text is empty if no preset is forced.
        """
        return f"preset {forced.name}, or what that falls back to" if forced else ""

    def write(self, advice: Advice, folder: Path) -> Written:
        variables = {
            self.of(kind)._adjust: _ranges([rule.in_blocks() for rule in own.rules])
            for kind, own in advice.by_collective().items()
        }
        return Written(variables, remarks=(_REACH,))


def _ranges(rules: Sequence[Rule]) -> str:
    """Return the tuning rules as the value of an I_MPI_ADJUST variable.

    The format is `preset:first-last;...`, in bytes. Sizes that no rule covers get preset 0.
    """
    return ";".join(
        f"{forced.number if forced else 0}:{first}-{last}" for first, last, forced in spans(rules)
    )
