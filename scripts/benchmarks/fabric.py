"""Each paper against its baselines on the emulated fabric: Gloo, 4 MiB, 100 Mbit/s."""

from collections.abc import Iterator

from .harness import Figure, arb, rows, times

SIZE = 4 << 20
ON_FABRIC = ("--backend", "gloo", "--emulate", "100mbit", "--sizes", SIZE, "-n", 4, "--warmup", 1)
CONTESTS = [  # the algorithm, its rivals, the network in flags and in words, and the target
    ("switch", ("ring", "vendor"), ("switch", "--ranks", 8), "8 ranks", 1.5),
    ("rail", ("rail:group=4",), ("rail:servers=2,gpus=4,intra=50,nic=50",), "2 servers of 4", 1.35),
    ("collab", ("collab:share=0",), ("nvlink:gpus=2,link=150,pcie=50",), "2 ranks", 1.2),
]


def _speedup(
    algo: str, rivals: tuple[str, ...], where: str, each: dict[str, float], target: float
) -> Figure:
    ratio = min(each[rival] for rival in rivals) / each[algo]
    names = " and ".join(f"`{rival}`" for rival in rivals)
    if len(rivals) > 1:
        names = f"the better of {names}"
    case = f"`{algo}` against {names}, {where}"
    value = f"{ratio:.2f}× faster ({each[algo] / 1e3:.0f} ms)"
    return Figure(case, "emulated", value, f"at least {target}×", ratio >= target)


def measure() -> Iterator[Figure]:
    cube = rows("run", "--algo", "ring,hring", "--topo", "hypercube", *ON_FABRIC)
    each = {row["algo"]: float(row["time_us"]) for row in cube}
    yield _speedup("hring", ("ring", "vendor"), "3-cube", each, 2.3)
    ratio = each["hring"] / float(cube[-1]["bound_us"])
    yield Figure(
        "`hring` over the bound", "emulated", f"{ratio:.2f}×", "at most 1.3×", ratio <= 1.3
    )
    on_mpi = rows(
        "run", "--algo", "ring,hring", "--topo", "hypercube", *ON_FABRIC, "--backend", "mpi"
    )
    vendor, ring, hring = (float(row["time_us"]) for row in on_mpi)
    ratio = vendor / ring
    yield Figure(
        "On Open MPI, `vendor` over `ring`",
        "emulated",
        f"{ratio:.2f}×",
        "at most 1.1×",
        ratio <= 1.1,
    )
    ratio = hring / float(on_mpi[-1]["bound_us"])
    case = "On Open MPI, `hring` over the bound"
    yield Figure(case, "emulated", f"{ratio:.2f}×", "at most 1.25×", ratio <= 1.25)
    for algo, rivals, topology, where, target in CONTESTS:
        each = times("--algo", ",".join([algo, *rivals]), "--topo", *topology, *ON_FABRIC)[SIZE]
        yield _speedup(algo, rivals, where, each, target)
    done = arb("run", "--algo", "hring", "--topo", "hypercube")
    met = done.code == 0 and done.seconds <= 36
    yield Figure(
        "`arb run --algo hring --topo hypercube`, start to end",
        "measured",
        f"{done.seconds:.0f} s",
        "at most 36 s",
        met,
    )
