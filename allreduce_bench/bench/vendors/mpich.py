"""MPICH reads the forced algorithm at every call. By default it chooses by built-in JSON trees."""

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
    "recexch": "RECEXCH_KVAL",
    "k_reduce_scatter_allgather": "RECEXCH_KVAL",
    "k_brucks": "BRUCKS_KVAL",
    "recexch_doubling": "RECEXCH_KVAL",
    "recexch_halving": "RECEXCH_KVAL",
}
_TREE_FILE = "COLL_SELECTION_TUNING_JSON_FILE"
_CHUNK = "MPIR_CVAR_ALLREDUCE_TREE_PIPELINE_CHUNK_SIZE"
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
    """This forces MPICH's algorithms through MPI_T, and tunes MPICH by patching its trees."""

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
            if name == "tree":
                parameters["segment"] = segment(_CHUNK, self.controls[_CHUNK].number, ("64K",))
            found[name] = Own(name, number, summary.removeprefix("Force "), parameters)
        return {name: own for name, own in found.items() if own.number}

    def settings(self) -> Mapping[str, str]:
        """Return the environment with the settings of mpich.conf added.

        The environment overrides a line NAME=value, but not a line NAME:force=value.
        """
        found = read_settings([_CONFIG])
        forced = {n.removesuffix(":force"): v for n, v in found.items() if n.endswith(":force")}
        usual = {name: value for name, value in found.items() if ":" not in name}
        return {**usual, **self.environment, **forced}

    def _choices(self, variable: str) -> dict[str, str]:
        """Return a variable's choices, each with its summary, from the variable's description.

        MPICH's number for a choice is its position in that description.
        """
        return dict(
            re.findall(r"^(\w+) +- (.*)", self.controls[variable].description, re.MULTILINE)
        )

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        """Also bypass the device layer for this collective, since that layer would choose first.

        The barrier stays in the device layer, because all cases share it.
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
        """Run `call` once with stderr captured, where MPICH reports any fall-back."""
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
        """Return the installed library's selection trees, patched with the rules.

        A file replaces a whole tree, so it must also hold all the library's defaults.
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
        """Return the selection trees, which the library's binary file holds as JSON strings."""
        content = Path(mpi.installed().file).read_bytes()
        return [json.loads(text) for text in re.findall(rb'\{\s*"collective=[^\0]*', content)]


def _past_the_device(kind: Kind, forced: Forced) -> Tree:
    """Return the leaf of the device layer's tree that passes a call on to the main tree."""
    return {_PAST_THE_DEVICE[kind]: {}}


def _leaf(call: str, forced: Forced) -> Tree:
    """Return the leaf of the main tree that selects the algorithm with its parameters."""
    kind = "allcomm" if forced.name == "nb" else "intra"
    given = (f"{_IN_TREES[key]}={value}" for key, value in forced.values)
    parameters: Tree = {key: {} for key in (*given, *_FIXED.get(forced.name, ()))}
    return {f"algorithm=MPIR_{call.capitalize()}_{kind}_{forced.name}": parameters}


def _by_ranks(advice: Advice, default: Tree, leaf: Callable[[Forced], Tree]) -> Tree:
    """Return a subtree that applies the rules at their rank counts, and `default` elsewhere.

    MPICH takes the first condition that holds and never backtracks, so every branch needs its own
    copy of the default.
    """
    tree = {}
    for ranks, rules in advice.by_ranks().items():
        tree[f"comm_size<{ranks}"] = default
        tree[f"comm_size<={ranks}"] = _by_size(rules, default, leaf)
    return tree | {"comm_size=any": default}


def _by_size(rules: list[Rule], default: Tree, leaf: Callable[[Forced], Tree]) -> Tree:
    """Return a subtree that applies the rules of one rank count by message size.

    MPICH checks whether a forced algorithm suits a call, but skips these checks for a tree's
    choice. So the subtree itself limits each rule to operators that commute, and to calls with
    enough elements.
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
    """Return the parameters of the tree's first leaf, where comments can be put.

    JSON has no comments, but an algorithm ignores the parameters that it does not know.
    """
    key, branch = next(iter(tree.items()))
    return branch if key.startswith(("algorithm=", "composition=")) else _first_leaf(branch)
