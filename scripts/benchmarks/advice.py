"""What `arb tune`'s files do to a plain C program."""

import json
import random
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

from allreduce_bench.units import format_size

from .harness import Figure, arb, succeeded
from .peers import environment
from .plain import Plain, Timed

Variables = Mapping[str, str]
Times = dict[int, float]
_STEADY = 1.25
DEFAULT_SIZES = "4..64M:4"  # those of `arb tune`

# Prints the variables that force each algorithm that may be written, with its parameters' values.
_WRITABLE = """
import json, sys
from pathlib import Path
from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.studies.tune.trial import objection
from allreduce_bench.specs import parse_spec
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.vendors.library import LARGEST, Advice, Rule

library, ranks, found = Mpi.own(mpi.environment()), int(sys.argv[1]), {}
for spec in library.expand(parse_spec("vendor:algo=all")):
    for forced in map(library.resolve, library.variants(spec, ranks)):
        if forced.name not in ("ccl", "smp") and not objection(Mpi, library, forced, ranks):
            (folder := Path(sys.argv[2], str(len(found)))).mkdir()
            written = library.write(Advice((Rule(ranks, 1, 0, LARGEST, forced),)), folder)
            for name, text in written.files.items():
                (folder / name).write_text(text)
            found[str(forced)] = written.variables
print(json.dumps(found))
"""


def tune(library: str, out: Path, **flags: str) -> tuple[Variables, float]:
    """Return the variables that the tuning's files export, and the seconds that it took."""
    words = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
    python = environment(library) / "bin/python"
    done = arb("tune", "--backend", "mpi", *words, "--out", out, python=python, limit=3000)
    succeeded(done)
    text = "".join(file.read_text() for file in out.glob("tuning*.env"))
    words = shlex.split(text, comments=True)
    return dict(word.split("=", 1) for word in words[1::2]), done.seconds


def with_middles(sizes: Sequence[int]) -> list[int]:
    """Return the sizes, and in each gap between them a size that no tuning has measured."""
    return sorted({*sizes, *(int((a * b) ** 0.5 * 1.1) // 4 * 4 for a, b in pairwise(sizes))})


def in_turns(
    plain: Plain, sizes: Mapping[str, Sequence[int]], each: Mapping[str, Variables], rounds: int
) -> dict[str, Times]:
    """Return each setting's median time at its sizes, over launches in a shuffled order.

    A virtual machine's cores move, and its pace with them. So only launches in which a plain
    exchange went at about its usual pace count, and those that did not are made again.
    """
    order = random.Random(0)
    launches: dict[str, list[dict[int, Timed]]] = {name: [] for name in sizes}

    def steady(name: str, size: int) -> list[float]:
        usual = median(t[size].pace_us for own in launches.values() for t in own if size in t)
        found = [t[size] for t in launches[name] if size in t]
        return [t.us for t in found if 1 / _STEADY < t.pace_us / usual < _STEADY]

    for turn in range(3 * rounds):
        for name in order.sample(list(sizes), len(sizes)):
            if due := [
                s for s in sizes[name] if turn < rounds or 2 * len(steady(name, s)) < rounds
            ]:
                launches[name].append(plain.times(due, each[name]))

    def typical(name: str, size: int) -> float:
        return median(steady(name, size) or [t[size].us for t in launches[name] if size in t])

    return {name: {size: typical(name, size) for size in sizes[name]} for name in sizes}


def settings(tunings: Sequence[Variables]) -> dict[str, Variables]:
    """Name the settings to compare: the default, twice to show the noise, and each tuning."""
    return {"default": {}, "again": {}, **{f"tuned {n}": each for n, each in enumerate(tunings)}}


def beside_the_best(
    library: str,
    plain: Plain,
    tunings: Sequence[Variables],
    sizes: Sequence[int],
    ranks: int,
    folder: Path,
    rounds: int,
) -> dict[str, Times]:
    """Return the times of the `settings`, and under "best" those of each size's best algorithm.

    The best algorithm is picked in one launch and timed in others, so that luck cannot flatter it.
    """
    command = [str(environment(library) / "bin/python"), "-c", _WRITABLE, str(ranks), str(folder)]
    own = json.loads(subprocess.check_output(command))
    first = in_turns(plain, dict.fromkeys(own, sizes), own, 1)
    best = {size: sorted(own, key=lambda name: first[name][size])[:2] for size in sizes}
    wanted = {name: at for name in own if (at := [s for s in sizes if name in best[s]])}
    whole = settings(tunings)
    found = in_turns(plain, {**wanted, **dict.fromkeys(whole, sizes)}, own | whole, rounds)
    return found | {"best": {s: min(found[name][s] for name in best[s]) for s in sizes}}


def over_default(case: str, source: str, found: dict[str, Times], tuning: Variables) -> Figure:
    """Return the figure for what the first tuning loses at its worst size, and what it gains."""
    default, tuned = found["default"], found["tuned 0"]

    def worst(times: Times) -> tuple[int, float]:
        excess = {s: (times[s] - default[s]) / max(0.1 * default[s], 0.1) for s in default}
        return max(excess.items(), key=lambda each: each[1])

    (size, excess), (other, _) = worst(tuned), worst(found["again"])
    gains = [default[s] / tuned[s] for s in default]
    value = (
        f"{tuned[size] / default[size]:.2f}× at {format_size(size)}; the default against itself, "
        f"{found['again'][other] / default[other]:.2f}×. Gain: {geometric_mean(gains):.2f}× in the "
        f"mean, {max(gains):.2f}× at most"
    )
    if not tuning:
        value += "; no rule was written"
    case += ": the tuned time over the default's, at worst"
    return Figure(case, source, value, "within 10% or 0.1 µs", excess <= 1)
