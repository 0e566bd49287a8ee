"""What the promises of `stable` cost in time, and what they gain in accuracy."""

from collections.abc import Iterator
from statistics import geometric_mean

from allreduce_bench.units import format_size

from .harness import Figure, rows
from .turns import on_ranks

SIZES = "8..16M:8"
STABLE_FORMS = ("stable", "stable:form=doubling")  # in the second, partial sums travel
CLUSTERS = {
    "one rank on each": ("--topo", "full", "--ranks", "64,256"),
    "8 ranks on each": ("--topo", "rail:gpus=8", "--ranks", "512,2048"),
}


def _over_auto(found: list[dict], *columns: str) -> dict[tuple[str, ...], float]:
    """Return the time of `stable` over that of `auto`, for each value of `columns`."""
    times: dict[tuple[str, ...], dict[str, float]] = {}
    for row in found:
        if row["algo"] != "vendor":
            case = tuple(row[column] for column in columns)
            times.setdefault(case, {})[row["algo"]] = float(row["time_us"])
    return {case: each["stable"] / each["auto"] for case, each in times.items()}


def _on_one_host(ranks: int) -> Iterator[Figure]:
    job = ("run", "--algo", "auto,stable", "--transport", "shm", "--mode", "stream")
    cases = ("--ranks", ranks, "--dtype", "float32,bfloat16", "--sizes", SIZES, "-n", 8)
    ratios = _over_auto(rows(*job, *cases), "dtype", "bytes")
    for dtype in ("float32", "bfloat16"):
        own = {int(size): ratio for (kind, size), ratio in ratios.items() if kind == dtype}
        mean, size = geometric_mean(own.values()), max(own, key=own.__getitem__)
        value = f"{mean:.2f}× in geometric mean, {own[size]:.2f}× at worst ({format_size(size)})"
        case = f"`stable` over `auto`, {ranks} ranks on one host, {dtype}"
        yield Figure(case, "measured", value, "at most 1.1× in the mean", mean <= 1.1)


def _on_many_hosts(title: str, cluster: tuple[str, ...]) -> Figure:
    found = rows("sim", "--algo", "auto,stable", *cluster, "--sizes", "8,64M")
    ratios = _over_auto(found, "ranks", "bytes")
    worst, (ranks, size) = max((ratio, case) for case, ratio in ratios.items())
    value = f"{worst:.2f}× at worst ({format_size(int(size))} on {ranks} ranks)"
    case = f"`stable` over `auto`, float32, 64 and 256 hosts with {title}"
    return Figure(case, "simulated", value, "at most 1.5×", worst <= 1.5)


def _errors() -> dict[str, float]:
    """Return each algorithm's RMS error over that of the exact sum rounded once."""
    import torch
    import torch.distributed as dist

    from allreduce_bench import Allreduce

    draw = torch.Generator().manual_seed(0)
    values = torch.randn(dist.get_world_size(), 1 << 18, generator=draw).bfloat16()
    exact = values.double().sum(0)

    def error(result: torch.Tensor) -> float:
        return (result.double() - exact).square().mean().sqrt().item()

    found = {}
    for algo in (*STABLE_FORMS, "ring"):
        with Allreduce(algo=algo) as allreduce:
            result = allreduce(values[dist.get_rank()].clone())
        found[algo] = error(result) / error(exact.bfloat16())
    return found


def measure() -> Iterator[Figure]:
    for ranks in (2, 4, 8):
        yield from _on_one_host(ranks)
    for title, cluster in CLUSTERS.items():
        yield _on_many_hosts(title, cluster)
    errors = on_ranks(_errors, ranks=8)
    case = "RMS error of bfloat16 on 8 ranks over that of one rounding"
    worst = max(errors[algo] for algo in STABLE_FORMS)
    value = f"{worst:.3f}× (`ring`: {errors['ring']:.2f}×)"
    yield Figure(case, "measured", value, "at most 1.01×", worst <= 1.01)
