"""This module forces and tunes NCCL's algorithms.

NCCL reads its choice of algorithm from the environment whenever a communicator is created.
"""

import os
import pwd
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from allreduce_bench.bench.vendors.config_files import read_settings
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
from allreduce_bench.collectives import Kind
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
_OF_A_HALF = ("Ring", "CollnetDirect", "NVLS", "PAT")  # for reduce-scatter and all-gather
_ALGORITHMS = {  # arb forces no algorithm on the other collectives
    "allreduce": tuple(name for name in _IN_TUNER if name != "PAT"),
    "reduce_scatter": _OF_A_HALF,
    "allgather": _OF_A_HALF,
    "broadcast": ("Ring",),
    "reduce": ("Ring",),
}
_EVERYWHERE = ("Ring", "Tree")  # the others need special hardware, and the protocol Simple
_PROTOCOLS = {name.lower(): name for name in ("LL", "LL128", "Simple")}
# From this version on, NCCL_ALGO can name a collective, and a forced algorithm never falls back.
_STRICT = (2, 24)
_TUNER = "nccl_tuner.csv"
_NEVER_RUN = (
    f"{_TUNER} has never been run, so tuning.env does not name it. To try it, name it in "
    "NCCL_TUNER_CONFIG_FILE, and NCCL's example tuner in NCCL_TUNER_PLUGIN. As published, that "
    "gives one channel to every call that no line matches; change its `*nChannels = 1` to 0 "
    "before you build it."
)
_CONFIG = "/etc/nccl.conf"
# arb sets these variables unless the user has set them. By default NCCL registers the buffers of a
# call that is captured in a CUDA graph, and then takes quicker paths than for ordinary calls.
_USUAL = {"NCCL_GRAPH_REGISTER": "0"}


class NcclLibrary(Library):
    """This forces and tunes NCCL's algorithms through NCCL_ALGO and NCCL_PROTO."""

    by_size = scoped = False
    files = (_TUNER,)

    def __init__(self, name: str, environment: Mapping[str, str], version: tuple[int, ...]) -> None:
        super().__init__(name, environment)
        self._strict = not version or version >= _STRICT
        self._has_conf_file = not version or version >= (2, 23)

    @property
    def forcing_pattern(self) -> str:
        return "NCCL_(ALGO|PROTO|TUNER_CONFIG_FILE)$"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        """Return NCCL's algorithms for the collective, each with the parameter `proto`.

        `arb tune` tries the protocols LL and Simple. It forces LL128 only if the user names it,
        because LL128 can corrupt data on hardware where NCCL would not choose it.
        """

        def protocol(name: str) -> Parameter:
            tried = ("LL", "Simple") if name in _EVERYWHERE else ()
            return Parameter(_PROTO, lambda t: choose(t.lower(), _PROTOCOLS, "protocol"), "", tried)

        names = _ALGORITHMS.get(self.collective.name, ())
        return {name: Own(name, n, "", {"proto": protocol(name)}) for n, name in enumerate(names)}

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        chosen = {_ALGO: own.name, **super().variables(own, values)}
        prefix = f"{_named(self.collective)}:" if self._strict else ""
        return {name: prefix + str(v) for name, v in chosen.items() if v}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        if forced and not self._strict and forced.name not in _EVERYWHERE:
            raise Unsupported(f"before 2.24, NCCL may run Ring for {forced.name} and not say so")
        return super().plan(forced, shape)

    def settings(self) -> Mapping[str, str]:
        """Return the environment, with the settings from NCCL's configuration files added.

        The environment overrides the files, and the files override arb's defaults in `_USUAL`. Like
        NCCL, this looks for ~/.nccl.conf in the account's home folder, and ignores $HOME.
        """
        own = self.environment.get("NCCL_CONF_FILE") if self._has_conf_file else None
        if not own:
            own = os.path.expanduser(f"~{_user_name()}/.nccl.conf")
        return {**_USUAL, **read_settings([own, _CONFIG]), **self.environment}

    def fits_a_rule(self, forced: Forced) -> bool:
        return bool(_protocol(forced))

    def suits_every_call(self, forced: Forced) -> bool:
        """Return whether NCCL_ALGO can safely force this algorithm on all calls of a program.

        That holds only for Ring and Tree, and only from NCCL 2.24 on. The other algorithms lack
        some types and operators, so calls with those would fail. Before 2.24, NCCL_ALGO would also
        apply to the collectives that were not measured.
        """
        return self._strict and forced.name in _EVERYWHERE

    def write(self, advice: Advice, folder: Path) -> Written:
        choices = (str(dict(forced.variables)[_ALGO]) for forced in advice.throughout.values())
        remark = f"{_ALGO} holds for communicators of every size, and for messages of every size."
        return Written({_ALGO: ";".join(choices)}, remarks=(remark,))

    def suggest(self, advice: Advice) -> Written:
        """Return the tuning rules as a CSV file for NCCL's example tuner plugin.

        A rule that names no protocol cannot be put in that file, and gets a remark instead.
        """
        lines, remarks = [], []
        for rule in advice.rules:
            if protocol := _protocol(rule.forced):
                channels = 0  # leaves the choice to NCCL, whereas -1 would mean one channel
                lines.append(
                    f"{_named(rule.collective)},{rule.first},{rule.last},"
                    f"{_IN_TUNER[rule.forced.name]},{protocol.lower()},{channels},"
                    f"{rule.hosts},{rule.ranks}\n"
                )
            else:
                remarks.append(
                    f"{_TUNER} has no line for {rule.forced} on {rule.ranks} ranks from "
                    f"{rule.first} to {rule.last} bytes: a line must name a protocol, and "
                    f"{rule.forced} won there only with NCCL's own choice of one."
                )
        if not lines:
            return Written(remarks=tuple(remarks))
        columns = "collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks"
        text = comments([*advice.about, _NEVER_RUN, *remarks, columns]) + "".join(lines)
        return Written(files={_TUNER: text}, remarks=(_NEVER_RUN, *remarks))


def _protocol(forced: Forced) -> str:
    """Return the protocol that the algorithm runs with; empty if NCCL chooses one for each call."""
    return str(dict(forced.values)["proto"]) or ("" if forced.name in _EVERYWHERE else "Simple")


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # in a container, the user may have no name
        return str(os.getuid())


def _named(collective: Kind) -> str:
    """Return NCCL's name for the collective."""
    return collective.name.replace("_", "")
