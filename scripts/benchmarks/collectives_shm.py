"""All-to-all, broadcast and reduce on shared memory, against the fastest MPI at each size.

`auto` and a library's own call take turns on the same buffers in the same launches, where `arb`
keeps each rank on one core. A sample's time is that of its slowest rank.

Run this module by itself to print only the times, for the cases that its flags choose.
"""

import sys
from collections.abc import Iterator, Sequence

import click

from allreduce_bench.units import format_size

from .harness import Figure, times_by_collective
from .peers import WHEELS, environment
from .shm import TWO_RANKS, Times
from .sizes import sweeps
from .turns import gain

COLLECTIVES = "alltoall,broadcast,reduce"
SLOWEST, MEAN = 1 / 1.1, 1.5  # the targets: the least speedup at any size, and the geometric mean


def _against(
    library: str, collectives: str, algo: str, runs: Sequence[Sequence[object]]
) -> dict[str, Times]:
    """Time `algo` beside one library, print the times, and return them by collective.

    `runs` holds the further flags of each `arb run`.
    """
    job = ("--backend", "mpi", *TWO_RANKS, "--collective", collectives, "--algo", algo)
    python = environment(library) / "bin/python"
    found: dict[str, Times] = {}
    for flags in runs:
        for collective, times in times_by_collective(*job, *flags, python=python).items():
            found.setdefault(collective, {}).update(times)
    for collective, times in found.items():
        _print_times(f"{collective} beside {library}, in µs", times)
    return found


def _print_times(title: str, times: Times) -> None:
    """Print a line for each size to stderr, which keeps it out of the section's table."""
    print(f"\n{title}", file=sys.stderr)
    for size, each in sorted(times.items()):
        vendor = each["vendor"]
        ours = (f"{a} {us:9.3f} ({vendor / us:5.2f}×)" for a, us in each.items() if a != "vendor")
        print(f"{format_size(size):>8}  vendor {vendor:9.3f}", *ours, sep="  ", file=sys.stderr)


def measure() -> Iterator[Figure]:
    """Yield a figure for each collective.

    A machine's speed changes between launches. So `auto` is compared with a library only within the
    launches that timed both. At each size, the smallest speedup over any library counts.
    """
    by_library = [_against(library, COLLECTIVES, "auto", sweeps()) for library in WHEELS]
    for collective in COLLECTIVES.split(","):
        every = [found[collective] for found in by_library]
        ratios = {
            size: min(times[size]["vendor"] / times[size]["auto"] for times in every)
            for size in every[0]
        }
        case = f"`{collective}`: speedup of `auto` over the fastest MPI, 2 ranks"
        yield gain(case, ratios, SLOWEST, MEAN)


@click.command(context_settings={"show_default": True})
@click.option("--library", type=click.Choice(list(WHEELS)), multiple=True, default=list(WHEELS))
@click.option("--collective", default=COLLECTIVES)
@click.option("--algo", default="auto")
@click.option("--sizes", help="Measure these in one launch, instead of the section's sizes.")
def main(library: tuple[str, ...], collective: str, algo: str, sizes: str | None) -> None:
    """Print the times of our algorithms and of each MPI library at every size."""
    runs = [("--mode", "stream", "--sizes", sizes, "-n", 12)] if sizes else sweeps()
    for name in library:
        _against(name, collective, algo, runs)


if __name__ == "__main__":
    main()
