"""Reads the matrix that `nvidia-smi topo -m` prints, as a topology of GPUs and their host."""

import re
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np

from allreduce_bench.errors import InputError
from allreduce_bench.topology import builders
from allreduce_bench.topology.bounds import islands
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.rates import Rate

# The matrix does not name the GPU model, so these GB/s are assumed. They are NCCL's figures.
NVLINK = 20.0  # one NVLink of a V100 or A100
PCIE = 12.0  # PCIe 3 x16
MOST_NVLINKS = 18  # no GPU has more NVLinks than this

Matrix = dict[Link, str]  # the cell, such as "NV2" or "PIX", for each pair of GPUs

_STYLE = re.compile(r"\x1b?\[\d?m")  # a terminal's escape code, such as the one for underlining
_ROW = re.compile(r"\bGPU(\d{1,4})\W+((?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\b(?!\s*=).*)")
_HEADER = re.compile(r"GPU0(?:[^\w\n]*GPU\d+)+")
_CELL = re.compile(r"X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS|SOC")
_PEER_ACCESS = re.compile(r"\b(?:OK|[CGT]?NS|DR|U)\b")


def is_matrix(text: str) -> bool:
    """Return whether `text` looks like the output of `nvidia-smi topo -m`."""
    return bool(re.search(r"\bGPU\d+\W+X\b", text, re.IGNORECASE))


def read_matrix(
    text: str, nvlink: Rate | None = None, pcie: Rate | None = None, nvswitch: bool | None = None
) -> Topology:
    """Return the topology that the matrix in `text` shows.

    `nvlink` and `pcie` are GB/s per link and direction. The matrix does not say whether the GPUs
    are linked directly or through an NVSwitch. Unless `nvswitch` says which, a switch is assumed
    when direct links would need more NVLinks than a GPU has.
    """
    gpus, cells = _cells(text)
    bonds = {pair: int(cell[2:]) for pair, cell in cells.items() if cell.startswith("NV")}
    uniform = len(bonds) == len(cells) and len(set(bonds.values())) == 1
    ports = _ports(bonds)
    if nvswitch and not ports:
        raise InputError("nvswitch=true needs the same NV count between all GPUs; leave it out")
    if nvswitch is None:
        nvswitch = max(ports.values(), default=0) * (len(ports) - 1) > MOST_NVLINKS
    per_link, to_host = nvlink or NVLINK, pcie or PCIE
    if uniform and (nvswitch or gpus == 2):
        link = bonds[0, 1] * per_link
        topology = builders.nvlink(builders.Launch(gpus), link=link, pcie=to_host)
    else:
        rates, switches = _pcie_tree(gpus, cells, to_host)
        direct = {pair: count * per_link for pair, count in bonds.items()}
        if nvswitch:
            switches.append("nvswitch")
            direct = {(gpu, gpus + len(switches)): n * per_link for gpu, n in ports.items()}
        topology = custom_topology(gpus, direct | rates, ["host"], switches)
    counts = ", ".join(f"{n} × NV{bond}" for bond, n in sorted(Counter(bonds.values()).items()))
    if nvswitch:
        wiring = f"NV{max(ports.values())} is read as each GPU's total, shared through an NVSwitch"
    else:
        wiring = f"NVLink pairs: {len(bonds)} ({counts})" if bonds else "PCIe only, no NVLink"
    notes = [f"GPUs: {gpus}; {wiring}. The matrix's NICs are left out."]
    if nvswitch:
        notes += _missing_nvlinks(gpus, ports)
    assumed = {}
    if bonds and not nvlink:
        assumed["nvlink"] = NVLINK
    if not pcie:
        assumed["pcie"] = PCIE
    return with_assumed(topology, notes, assumed)


def _missing_nvlinks(gpus: int, ports: dict[int, int]) -> list[str]:
    """Return a note for each GPU that has fewer NVLinks to the switch than another GPU has."""
    notes = []
    most = max(ports.values())
    for gpu in range(gpus):
        own = ports.get(gpu, 0)
        if own < most:
            has = f"only {own} of {most} NVLinks" if own else "no NVLink, and so PCIe only"
            notes.append(f"GPU{gpu} has {has}: on an NVSwitch that is a hardware fault.")
    return notes


def with_assumed(topology: Topology, notes: list[str], assumed: dict[str, float]) -> Topology:
    """Return `topology` with `notes` for the user, and record whether its rates are known.

    `assumed` has the GB/s that were guessed because the user gave none. A further note names them.
    """
    if not assumed:
        return replace(topology, rated=True, notes=tuple(notes))
    values = ",".join(f"{key}={rate:g}" for key, rate in assumed.items())
    caveat = (
        f"The matrix gives no rates, so {values} is assumed, in GB/s per link and direction. "
        f"To set rates, write MATRIX-FILE:{values}."
    )
    return replace(topology, rated=False, notes=(*notes, caveat))


def _ports(bonds: dict[Link, int]) -> dict[int, int]:
    """Return how many NVLinks each GPU has to an NVSwitch, or {} if no switch fits the matrix.

    `bonds` is the NVLink count of each pair of GPUs. Behind a switch, a pair's count is the smaller
    of the two GPUs' own counts.
    """
    ports: dict[int, int] = {}
    for pair, count in bonds.items():
        ports |= {gpu: max(count, ports.get(gpu, 0)) for gpu in pair}
    switched = {(a, b): min(ports[a], ports[b]) for a, b in combinations(sorted(ports), 2)}
    return ports if switched == bonds else {}


def _rows(text: str) -> dict[int, tuple[int, list[str]]]:
    """Return the line number and the words of each GPU's row.

    The header is not used to find the columns, because pasting often destroys its spacing.
    """
    rows: dict[int, tuple[int, list[str]]] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (match := _ROW.search(line)) or _PEER_ACCESS.search(match[2]):
            continue
        gpu, words = int(match[1]), re.findall(r"\w+", match[2])
        first, known = rows.setdefault(gpu, (number, words))
        if known != words:
            raise InputError(
                f"lines {first} and {number} give different rows for GPU{gpu}; keep one matrix"
            )
    if not rows:
        raise InputError(
            "it shows peer access, as `nvidia-smi topo -p2p` does; save `nvidia-smi topo -m`"
        )
    return rows


def _cells(text: str) -> tuple[int, Matrix]:
    """Return the number of GPUs, and the matrix cell of each pair of GPUs (a, b) with a < b."""
    text = _STYLE.sub("", text).upper()
    rows = _rows(text)
    headed = (header.count("GPU") for header in _HEADER.findall(text))
    linked = (n for _, words in rows.values() for n, w in enumerate(words, 1) if w.startswith("NV"))
    gpus = max([1 + max(rows), *headed, *linked])  # only a GPU's column shows NVLinks
    if missing := set(range(gpus)) - rows.keys():
        raise InputError(
            f"the row of GPU{min(missing)} is missing or garbled; save the whole matrix"
        )
    cells: Matrix = {}
    for gpu, (number, words) in rows.items():
        if len(words) < gpus:
            raise InputError(
                f"line {number} has {len(words)} of {gpus} cells; save it whole, unwrapped"
            )
        for other, cell in enumerate(words[:gpus]):
            place = f"line {number}: GPU{gpu} to GPU{other} is {cell}"
            if not _CELL.fullmatch(cell) or (cell == "X") != (gpu == other):
                expected = "X" if gpu == other else "NV#, PIX, PXB, PHB, NODE or SYS"
                raise InputError(f"{place}, not {expected}; save the output unchanged")
            pair = (min(gpu, other), max(gpu, other))
            if gpu != other and cells.setdefault(pair, cell) != cell:
                raise InputError(f"{place}, but {cells[pair]} the other way; correct one of them")
    return gpus, dict(sorted(cells.items()))


def _pcie_tree(gpus: int, cells: Matrix, rate: float) -> tuple[dict[Link, float], list[str]]:
    """Return the PCIe links from the GPUs up to the host, and the names of the switches between.

    The host is node `gpus`. GPUs behind one bridge share the bridge's uplink. If there are several
    sockets, the GPUs of one socket share an uplink too. A cell that shows NVLink hides the pair's
    PCIe path. So where NVLinks connect all GPUs, each GPU gets its own link to the host.
    """

    def groups(*kinds: str) -> list[list[int]]:
        """Return the sets of GPUs that are connected by cells of these kinds."""
        pairs = [pair for pair, cell in cells.items() if cell.startswith(kinds)]
        label = islands(gpus, np.array(pairs, np.int64).reshape(-1, 2))
        return [np.flatnonzero(label == first).tolist() for first in np.unique(label)]

    top = list(range(gpus))  # for each GPU, the highest node so far on its way to the host
    rates: dict[Link, float] = {}
    switches: list[str] = []
    sockets = groups("NV", "PIX", "PXB", "PHB", "NODE")
    levels = {}
    if len(groups("NV")) > 1:
        levels["bridge"] = groups("PIX", "PXB")
        if len(sockets) > 1:
            levels["socket"] = sockets
    for name, level in levels.items():
        shared = (group for group in level if len({top[gpu] for gpu in group}) > 1)
        for index, group in enumerate(shared):
            switches.append(f"{name} {index}")
            for gpu in group:
                rates[top[gpu], gpus + len(switches)] = rate
                top[gpu] = gpus + len(switches)
    return rates | {(min(node, gpus), max(node, gpus)): rate for node in top}, switches
