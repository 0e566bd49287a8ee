"""Reads the tables that `rocm-smi --showtopo` prints, as a topology of GPUs and their host."""

import re
from itertools import combinations

from allreduce_bench.errors import InputError
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.nvidia_smi import PCIE, with_assumed
from allreduce_bench.topology.rates import Rate

XGMI = 50.0  # GB/s of one link of an MI200, in one direction
_TITLE = re.compile(r"(WEIGHT|HOPS|TYPE)\s+BETWEEN\s+TWO\s+GPUS")
_ROW = re.compile(r"\bGPU(\d{1,4})\W+((?:\d|XGMI|PCIE).*)")


def is_showtopo(text: str) -> bool:
    """Return whether `text` looks like the output of `rocm-smi --showtopo`."""
    return bool(_TITLE.search(text.upper()))


def read_showtopo(text: str, xgmi: Rate | None = None, pcie: Rate | None = None) -> Topology:
    """Return the topology that the tables in `text` show.

    `xgmi` and `pcie` are GB/s per link and direction.
    """
    _, *parts = _TITLE.split(text.upper())
    tables: dict[str, tuple[int, dict[Link, str]]] = {}
    for word, body in zip(parts[::2], parts[1::2]):
        title = word.replace("TYPE", "LINK TYPE")
        table = _table(title, body)
        if tables.setdefault(title, table) != table:
            raise InputError(f"it has two different tables of {title.lower()}; keep one machine's")
    if "LINK TYPE" not in tables:
        raise InputError("it has no table of link types; save all of `rocm-smi --showtopo`")
    gpus, kinds = tables.pop("LINK TYPE")
    pairs = [pair for pair, kind in kinds.items() if kind == "XGMI"]
    # The link type is also XGMI for a path through other GPUs. Only the pairs with the least weight
    # and the fewest hops have a link of their own.
    for _, cells in tables.values():
        far = {pair: int(cells.get(pair, 0)) for pair in pairs}
        pairs = [pair for pair in pairs if far[pair] == min(far.values())]
    rates = dict.fromkeys(pairs, xgmi or XGMI) | {(gpu, gpus): pcie or PCIE for gpu in range(gpus)}
    assumed = {}
    if pairs and not xgmi:
        assumed["xgmi"] = XGMI
    if not pcie:
        assumed["pcie"] = PCIE
    notes = [f"GPUs: {gpus}; XGMI links: {len(pairs)}. The tables do not show bonded links."]
    return with_assumed(custom_topology(gpus, rates, ["host"], []), notes, assumed)


def _table(title: str, body: str) -> tuple[int, dict[Link, str]]:
    """Return the number of GPUs in one table, and the cell of each pair (a, b) with a < b."""
    found = filter(None, map(_ROW.search, body.splitlines()))
    rows = {int(match[1]): re.findall(r"\w+", match[2]) for match in found}
    gpus = len(rows)
    garbled = f"its table of {title.lower()} is cut short or garbled; save it whole"
    if not rows or any(len(rows.get(gpu, ())) != gpus for gpu in range(gpus)):
        raise InputError(garbled)
    cells = {(a, b): rows[a][b] for a, b in combinations(range(gpus), 2)}
    valid = "XGMI|PCIE" if title == "LINK TYPE" else r"\d{1,9}"
    for (a, b), cell in cells.items():
        if rows[b][a] != cell or not re.fullmatch(valid, cell):
            raise InputError(garbled)
    return gpus, cells
