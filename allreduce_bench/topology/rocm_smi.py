"""The tables that `rocm-smi --showtopo` prints, as a topology of its GPUs and their host."""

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
    return bool(_TITLE.search(text.upper()))


def read_showtopo(text: str, xgmi: Rate | None = None, pcie: Rate | None = None) -> Topology:
    """`xgmi` and `pcie` are GB/s per link and direction."""
    _, *parts = _TITLE.split(text.upper())
    tables: dict[str, tuple[int, dict[Link, str]]] = {}
    for word, body in zip(parts[::2], parts[1::2]):
        title = word.replace("TYPE", "LINK TYPE")
        if tables.setdefault(title, table := _table(title, body)) != table:
            raise InputError(f"it has two different tables of {title.lower()}; keep one machine's")
    if "LINK TYPE" not in tables:
        raise InputError("it has no table of link types; save all of `rocm-smi --showtopo`")
    gpus, kinds = tables.pop("LINK TYPE")
    pairs = [pair for pair, kind in kinds.items() if kind == "XGMI"]
    for _, cells in tables.values():  # XGMI also stands for a way through other GPUs
        far = {pair: int(cells.get(pair, 0)) for pair in pairs}
        pairs = [pair for pair in pairs if far[pair] == min(far.values())]
    rates = dict.fromkeys(pairs, xgmi or XGMI) | {(gpu, gpus): pcie or PCIE for gpu in range(gpus)}
    assumed = ({"xgmi": XGMI} if pairs and not xgmi else {}) | ({} if pcie else {"pcie": PCIE})
    notes = [f"GPUs: {gpus}; XGMI links: {len(pairs)}. The tables do not show bonded links."]
    return with_assumed(custom_topology(gpus, rates, ["host"], []), notes, assumed)


def _table(title: str, body: str) -> tuple[int, dict[Link, str]]:
    """The number of GPUs, and the cell of each pair a < b."""
    found = filter(None, map(_ROW.search, body.splitlines()))
    rows = {int(match[1]): re.findall(r"\w+", match[2]) for match in found}
    gpus, cell = len(rows), "XGMI|PCIE" if title == "LINK TYPE" else r"\d{1,9}"
    whole = rows and all(len(rows.get(gpu, ())) == gpus for gpu in range(gpus))
    cells = {(a, b): rows[a][b] for a, b in combinations(range(gpus), 2)} if whole else {}
    if not whole or any(
        rows[b][a] != c or not re.fullmatch(cell, c) for (a, b), c in cells.items()
    ):
        raise InputError(f"its table of {title.lower()} is cut short or garbled; save it whole")
    return gpus, cells
