"""NCCL. It reads its choice from the environment whenever a communicator is made."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from allreduce_bench.bench.vendors.library import (
    Advice,
    Forced,
    Library,
    Own,
    Parameter,
    Shape,
    Written,
    comments,
)
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.specs import choose

_ALGO, _PROTO = "NCCL_ALGO", "NCCL_PROTO"
_IN_TUNER = {
    "Ring": "ring",
    "Tree": "tree",
    "CollnetDirect": "collnet_direct",
    "CollnetChain": "collnet_chain",
    "NVLS": "nvls",
    "NVLSTree": "nvls_tree",
    "PAT": "pat",
}
_OF_A_HALF = ("Ring", "CollnetDirect", "NVLS", "PAT")
_EVERYWHERE = ("Ring", "Tree")  # the others need hardware, and know only the protocol Simple
_PROTOCOLS = {name.lower(): name for name in ("LL", "LL128", "Simple")}
_STRICT = (2, 24)  # from here a variable can name its collective, and nothing falls back
_TUNER = "nccl_tuner.csv"
_NEVER_RUN = (
    f"{_TUNER} has never been run: NCCL_TUNER_PLUGIN must name NCCL's example tuner. "
    "As published, that gives one channel to every call that no line matches; change its "
    "`*nChannels = 1` to 0 before you build it."
)


class NcclLibrary(Library):
    by_size = False
    files = (_TUNER,)

    def __init__(self, name: str, environment: Mapping[str, str], version: tuple[int, ...]) -> None:
        super().__init__(name, environment)
        self._strict = not version or version >= _STRICT

    @property
    def steering(self) -> str:
        return "NCCL_(ALGO|PROTO|TUNER_CONFIG_FILE)$"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        """LL128 can corrupt data where NCCL would not choose it, so it runs only when named."""

        def protocol(name: str) -> Parameter:
            tried = ("LL", "Simple") if name in _EVERYWHERE else ()
            return Parameter(_PROTO, lambda t: choose(t.lower(), _PROTOCOLS, "protocol"), "", tried)

        names = [*_IN_TUNER][:-1] if self.collective == ALLREDUCE else _OF_A_HALF
        return {name: Own(name, n, "", {"proto": protocol(name)}) for n, name in enumerate(names)}

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        chosen = {_ALGO: own.name, **super().variables(own, values)}
        prefix = f"{_named(self.collective)}:" * self._strict
        return {name: prefix + str(v) for name, v in chosen.items() if v}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        if forced and not self._strict and forced.name not in _EVERYWHERE:
            raise Unsupported(f"before 2.24, NCCL may run Ring for {forced.name} and not say so")
        return super().plan(forced, shape)

    def applied(self, advice: Advice) -> Sequence[int]:
        return list(advice.by_ranks()) if self._variable(advice) else []

    def _variable(self, advice: Advice) -> dict[str, str]:
        """Without a collective's name it binds the others too, and only Ring serves them all."""
        usable = (f for f in advice.throughout.values() if self._strict or f.name == "Ring")
        value = ";".join(dict.fromkeys(str(dict(forced.variables)[_ALGO]) for forced in usable))
        return {_ALGO: value} if value else {}

    def write(self, advice: Advice, folder: Path) -> Written:
        """A line needs a protocol. -1 channels would mean one, and 0 is NCCL's own choice."""
        lines = []
        for rule in advice.rules:
            name, protocol = rule.forced.name, str(dict(rule.forced.values)["proto"])
            if protocol := protocol or ("" if name in _EVERYWHERE else "Simple"):
                cells = rule.first, rule.last, _IN_TUNER[name], protocol.lower(), 0, rule.hosts
                lines.append(
                    ",".join(map(str, (_named(rule.collective), *cells, rule.ranks))) + "\n"
                )
        variables, remarks = self._variable(advice), []
        remarks += [f"{_ALGO} holds for every rank count and size."] * bool(variables)
        if not lines:
            return Written(variables, remarks=tuple(remarks))
        columns = "collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks"
        text = comments([*advice.about, _NEVER_RUN, columns]) + "".join(lines)
        variables["NCCL_TUNER_CONFIG_FILE"] = str(folder / _TUNER)
        return Written(variables, {_TUNER: text}, (*remarks, _NEVER_RUN))


def _named(collective: Kind) -> str:
    return collective.name.replace("_", "")
