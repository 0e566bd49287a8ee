"""Bandwidths and costs as specs and files write them."""

import math
from typing import Annotated

from allreduce_bench.errors import InputError
from allreduce_bench.specs import Seconds, Spec, arguments
from allreduce_bench.topology.graph import GB, Costs

MIN_RATE, MAX_RATE = 1e-6, 1e9  # GB/s


def parse_bandwidth(text: str) -> float:
    """A plain number of GB/s."""
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(
            f"'{text}' is not a rate; write GB/s as a plain number from {MIN_RATE:g} to "
            f"{MAX_RATE:g}, as 12.5"
        )
    return rate


Rate = Annotated[float, parse_bandwidth]


def costs(
    latency: Seconds = Costs.latency,
    overhead: Seconds = Costs.overhead,
    reduce: Rate = Costs.reduce_rate / GB,
    hop: Seconds = Costs.hop_delay,
) -> Costs:
    """The cost parameters, by the names that every topology takes."""
    return Costs(latency, overhead, reduce * GB, hop)


def cost_values(given: Costs) -> dict[str, float]:
    """The arguments for which `costs` returns `given`."""
    return {
        "latency": given.latency,
        "overhead": given.overhead,
        "reduce": given.reduce_rate / GB,
        "hop": given.hop_delay,
    }


def with_values(base: Costs, spec: Spec) -> Costs:
    """`base` with the costs that `spec` gives."""
    return costs(**cost_values(base) | arguments(spec, costs))


def format_value(key: str, value: float | str) -> str:
    """A rate, time or word as a spec writes it."""
    if isinstance(value, str):
        return value
    if key in ("latency", "overhead", "hop"):
        return f"{value * 1e6:.12g}us"
    return f"{value:.12g}"
