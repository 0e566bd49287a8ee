"""This module forces and tunes MPICH's algorithms.

MPICH looks for a forced algorithm at every call. If none is forced, it chooses one with its
selection trees, which are decision trees in JSON that are built into the library.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.vendors.config_files import read_settings
from allreduce_bench.bench.vendors.library import (
    Advice,
    Forced,
    Own,
    Rule,
    Shape,
    Written,
    radix,
    segment,
    spans,
)
from allreduce_bench.bench.vendors.mpi import CALLS, MpiLibrary, forcing
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER, Kind
from allreduce_bench.errors import Unsupported, one_line

Tree = dict[str, Any]

_FALLBACK = "MPIR_CVAR_COLLECTIVE_FALLBACK"
_DEVICE = "MPIR_CVAR_DEVICE_COLLECTIVES"
_RADIX = {
    "recursive_multiplying": "RECURSIVE_MULTIPLYING_KVAL",
    "tree": "TREE_KVAL",
    "pipelined_tree": "TREE_KVAL",
    "k_dissemination": "DISSEM_KVAL",
    "recexch": "RECEXCH_KVAL",
    "k_reduce_scatter_allgather": "RECEXCH_KVAL",
    "k_brucks": "BRUCKS_KVAL",
    "recexch_doubling": "RECEXCH_KVAL",
    "recexch_halving": "RECEXCH_KVAL",
}
_TREE_FILE = "COLL_SELECTION_TUNING_JSON_FILE"
# For each call, the algorithm that has the parameter `segment`.
_PIPELINED = {"allreduce": "tree", "bcast": "pipelined_tree"}
_IN_TREES = {"radix": "k", "segment": "chunk_size"}
_FIXED = {  # parameters that a selection tree must give, with the variables' defaults
    "tree": ("tree_type=knomial_1", "buffer_per_child=0"),
} | {name: ("single_phase_recv=0",) for name, radix in _RADIX.items() if radix == "RECEXCH_KVAL"}
_PAST_THE_DEVICE = {  # how to bypass the ch4 device layer; a reduce-scatter always does
    ALLREDUCE: "composition=MPIDI_Allreduce_intra_composition_beta",
    ALLGATHER: "composition=MPIDI_Allgather_intra_composition_beta",
}
_CONFIG = "/etc/mpich.conf"
# The value `print` of _FALLBACK. With `error`, the ranks that a step leaves out would hang.
_PRINT = 1


class Mpich(MpiLibrary):
    """This forces MPICH's algorithms through MPI_T, and tunes MPICH with JSON selection trees."""

    vendor = "MPICH"
    read = rf"MPIR_CVAR_{CALLS.upper()}_\w+|{_DEVICE}"
    files = ("mpich.json", "mpich-ch4.json")

    @property
    def _prefix(self) -> str:
        return f"MPIR_CVAR_{self.call.upper()}_"

    @property
    def _algorithm(self) -> str:
        return f"{self._prefix}INTRA_ALGORITHM"

    @property
    def forcing_pattern(self) -> str:
        return f"{self._algorithm}|{self._prefix}COMPOSITION|MPIR_CVAR_(CH4_)?{_TREE_FILE}$"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        if self._algorithm not in self.controls:
            self.lacks = f"it has no {self._algorithm}"
            return {}
        found = {}
        for number, (name, summary) in enumerate(self._choices(self._algorithm).items()):
            parameters = {}
            if (variable := self._prefix + _RADIX.get(name, "")) in self.controls:
                parameters["radix"] = radix(variable, self.controls[variable].number)
            if name == _PIPELINED.get(self.call):
                chunk = f"{self._prefix}TREE_PIPELINE_CHUNK_SIZE"
                parameters["segment"] = segment(chunk, self.controls[chunk].number, ("64K",))
            found[name] = Own(name, number, summary.removeprefix("Force "), parameters)
        return {name: own for name, own in found.items() if own.number}

    def settings(self) -> Mapping[str, str]:
        """Return the environment with the settings of mpich.conf added.

        The environment overrides a line NAME=value, but not a line NAME:force=value.
        """
        found = read_settings([_CONFIG])
        forced = {n.removesuffix(":force"): v for n, v in found.items() if n.endswith(":force")}
        usual = {name: value for name, value in found.items() if ":" not in name}
        return {**usual, **super().settings(), **forced}

    def _choices(self, variable: str) -> dict[str, str]:
        """Return the values that an MPI_T variable can take, each with a one-line summary.

        They are parsed from the variable's description. MPICH's number for a value is the position
        of that value in the description.
        """
        return dict(
            re.findall(r"^(\w+) +- (.*)", self.controls[variable].description, re.MULTILINE)
        )

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        """Return the MPI_T variables that force the algorithm `own` with these parameter values.

        They also turn off MPICH's device layer (ch4) for this collective, because that layer would
        otherwise choose its own algorithm first. The layer stays on for the other collectives. So
        all cases use the same MPI_Barrier before a sample, unless the forced algorithm is a
        barrier's.
        """
        by_collective = list(self._choices(_DEVICE)).index("percoll")
        past = {_DEVICE: by_collective, f"{self._prefix}DEVICE_COLLECTIVE": 0}
        return {**past, self._algorithm: own.number, **super().variables(own, values)}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        if forced and forced.name == "ccl":
            raise Unsupported(
                "MPICH would silently run another algorithm, unless NCCL takes the call; "
                "use --backend nccl"
            )
        return super().plan(forced, shape)

    @classmethod
    def started(cls) -> None:
        """Remove MPICH's file in /dev/shm, which all ranks have mapped by now.

        MPICH itself removes the file only if the job ends normally.
        """
        with suppress(OSError):
            maps = Path("/proc/self/maps").read_text(errors="replace")
            for name in set(re.findall(r"/dev/shm/mpich_shm_\w+$", maps, re.MULTILINE)):
                Path(name).unlink(missing_ok=True)

    @classmethod
    def calling(cls, forced: Forced) -> AbstractContextManager[None]:
        return forcing(forced)

    @classmethod
    def rehearse(cls, forced: Forced, call: Callable[[], None]) -> None:
        """Run `call` once, and raise Unsupported if MPICH falls back from `forced`.

        MPICH reports a fall-back on stderr, so stderr is captured during the call.
        """
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            stderr = os.dup(2)
            try:
                os.dup2(log.fileno(), 2)
                with forcing(forced, **{_FALLBACK: _PRINT}):
                    call()
            finally:
                os.dup2(stderr, 2)
                os.close(stderr)
            log.seek(0)
            if said := one_line(log.read()):
                raise Unsupported(f"{mpi.library()} falls back, in whole or in part: {said}")

    def write(self, advice: Advice, folder: Path) -> Written:
        """Return MPICH's JSON selection trees with the tuning rules added, and variables for them.

        MPICH uses such a file in place of a whole built-in tree. So each file starts as a copy of
        the tree in the installed library, which keeps the defaults for all other calls.
        """
        files, variables = {}, {}
        for tree in self._trees():
            text = json.dumps(tree.get("collective=allreduce"))
            if "algorithm=MPIR_Allreduce_" in text:
                name, layer = "mpich.json", ""
            elif _PAST_THE_DEVICE[ALLREDUCE] in text:
                name, layer = "mpich-ch4.json", "CH4_"
            else:
                continue
            for kind, own in advice.by_collective().items():
                branch, call = tree[f"collective={self.of(kind).call}"], self.of(kind).call
                leaf = partial(_past_the_device, kind) if layer else partial(_leaf, call)
                if not layer or kind in _PAST_THE_DEVICE:
                    branch["comm_type=intra"] = _by_ranks(own, branch["comm_type=intra"], leaf)
            _first_leaf(tree).update({f"# {line}": {} for line in advice.about})
            files[name] = json.dumps(tree, indent=1) + "\n"
            variables[f"MPIR_CVAR_{layer}{_TREE_FILE}"] = str(folder / name)
        if "mpich.json" not in files:
            raise Unsupported(f"{self.name} holds no selection tree that arb can read and patch")
        return Written(variables, files)

    def _trees(self) -> list[Tree]:
        """Return MPICH's built-in selection trees, by finding their JSON text in libmpi."""
        content = Path(mpi.installed().file).read_bytes()
        return [json.loads(text) for text in re.findall(rb'\{\s*"collective=[^\0]*', content)]


def _past_the_device(kind: Kind, forced: Forced) -> Tree:
    """Return a leaf for the selection tree of MPICH's device layer (ch4).

    The leaf passes the call on to MPICH's main selection tree, which then chooses the algorithm.
    `forced` is unused.
    """
    return {_PAST_THE_DEVICE[kind]: {}}


def _leaf(call: str, forced: Forced) -> Tree:
    """Return a leaf for MPICH's main selection tree that selects `forced` for the MPI `call`."""
    kind = "allcomm" if forced.name == "nb" else "intra"
    given = (f"{_IN_TREES[key]}={value}" for key, value in forced.values)
    parameters: Tree = {key: {} for key in (*given, *_FIXED.get(forced.name, ()))}
    return {f"algorithm=MPIR_{call.capitalize()}_{kind}_{forced.name}": parameters}


def _by_ranks(advice: Advice, default: Tree, leaf: Callable[[Forced], Tree]) -> Tree:
    """Return a branch of MPICH's selection tree that applies the tuning rules by rank count.

    Calls that no rule covers go to the subtree `default`. MPICH takes the first condition that
    holds and never backtracks, so every branch needs its own copy of `default`.
    """
    tree = {}
    for ranks, rules in advice.by_ranks().items():
        tree[f"comm_size<{ranks}"] = default
        tree[f"comm_size<={ranks}"] = _by_size(rules, default, leaf)
    return tree | {"comm_size=any": default}


def _by_size(rules: list[Rule], default: Tree, leaf: Callable[[Forced], Tree]) -> Tree:
    """Return a branch of MPICH's selection tree that applies the tuning rules by message size.

    The rules must be for one rank count. MPICH checks whether a forced algorithm suits a call, but
    it does not check an algorithm that a tree selects. So this branch sends a call to `default` if
    its operator may not be commutative, or if it has too few elements for the algorithm.
    """
    kind = rules[0].collective
    size = "avg_msg_size" if kind == ALLREDUCE else "total_msg_size"
    safe = "is_commutative" if kind == REDUCE_SCATTER else "is_op_built_in"

    def guarded(forced: Forced) -> Tree:
        chosen = leaf(forced)
        if forced.name == "reduce_scatter_allgather":
            chosen = {"count<pow2": default, "count=any": chosen}
        return {f"{safe}=no": default, f"{safe}=yes": chosen} if kind.reduces else chosen

    sizes = {f"{size}<={last}": guarded(f) if f else default for _, last, f in spans(rules)}
    return sizes | {f"{size}=any": default}


def _first_leaf(tree: Tree) -> Tree:
    """Return the dictionary of parameters in the first leaf of a selection tree.

    arb stores its comments there as extra keys. JSON has no comments, but MPICH ignores the
    parameters that it does not know.
    """
    key, branch = next(iter(tree.items()))
    return branch if key.startswith(("algorithm=", "composition=")) else _first_leaf(branch)
