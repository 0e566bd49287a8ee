"""`arb tune` on each MPI library and on the fabric, against the best rules that it could write.

Every algorithm of every library is launched many times, so this section needs `--thorough`.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from allreduce_bench.units import format_size, parse_series

from .advice import DEFAULT_SIZES, Times, beside_the_best, over_default, tune, with_middles
from .harness import Figure, require_thorough
from .plain import Plain

FEWER_SIZES, FABRIC_SIZES = "64..4M:16", "1K..4M:4"


def _over_best(case: str, source: str, found: dict[str, Times]) -> Figure:
    behind = geometric_mean(found["tuned 0"][size] / best for size, best in found["best"].items())
    case += ": tuned over the best that may be written, in the mean"
    return Figure(case, source, f"{behind:.2f}×", "at most 1.1×", behind <= 1.1)


def _open_mpi(folder: Path) -> Iterator[Figure]:
    tunings = [tune("Open MPI", folder / name, ranks="2")[0] for name in "ab"]
    plain, sizes = (
        Plain("Open MPI", folder, 7, ranks="2"),
        with_middles(parse_series(DEFAULT_SIZES)),
    )
    found = beside_the_best("Open MPI", plain, tunings, sizes, 2, folder, 7)
    yield _over_best("Open MPI, 2 ranks", "measured", found)
    first, second = found["tuned 0"], found["tuned 1"]
    apart = {size: max(first[size] / second[size], second[size] / first[size]) for size in sizes}
    size, mean = max(apart, key=apart.__getitem__), geometric_mean(apart.values())
    value = f"{apart[size]:.2f}× at {format_size(size)}, {mean:.2f}× in the mean"
    case = "Open MPI, 2 ranks: how far two tunings are apart, at worst"
    yield Figure(case, "measured", value, "at most 1.1×", apart[size] <= 1.1)


def _other(library: str, series: str, folder: Path) -> Iterator[Figure]:
    tuned, _ = tune(library, folder / "a", ranks="2", sizes=series)
    plain, sizes = Plain(library, folder, 7, ranks="2"), with_middles(parse_series(series))
    found = beside_the_best(library, plain, [tuned], sizes, 2, folder, 7)
    yield over_default(f"{library}, 2 ranks", "measured", found, tuned)
    yield _over_best(f"{library}, 2 ranks", "measured", found)


def _fabric(folder: Path) -> Iterator[Figure]:
    tuned, _ = tune("Open MPI", folder / "a", sizes=FABRIC_SIZES, topo="hypercube", ranks="8")
    plain = Plain("Open MPI", folder, 1, topo="hypercube", ranks="8")
    sizes = with_middles(parse_series(FABRIC_SIZES))
    found = beside_the_best("Open MPI", plain, [tuned], sizes, 8, folder, 3)
    case = "Open MPI on the 3-cube, 1 KiB to 4 MiB"
    yield over_default(case, "emulated", found, tuned)
    yield _over_best(case, "emulated", found)


def measure() -> Iterator[Figure]:
    require_thorough("it launches every algorithm many times")
    parts: list[Callable[[Path], Iterator[Figure]]] = [
        _open_mpi,
        partial(_other, "MPICH", DEFAULT_SIZES),
        partial(_other, "Intel MPI", FEWER_SIZES),
        _fabric,
    ]
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
