"""Parses and formats the bandwidths and costs in topology specs and files."""

import math
from typing import Annotated

from allreduce_bench.errors import InputError
from allreduce_bench.specs import Seconds, Spec, arguments
from allreduce_bench.topology.graph import GB, Costs

MIN_RATE, MAX_RATE = 1e-6, 1e9  # GB/s


def parse_bandwidth(text: str) -> float:
    """Parse a bandwidth, which is written as a plain number of GB/s."""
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
    """Return the `Costs` for the four cost parameters that every topology's spec accepts."""
    return Costs(latency, overhead, reduce * GB, hop)


def cost_values(given: Costs) -> dict[str, float]:
    """Return the keyword arguments for which `costs` would return `given`."""
    return {
        "latency": given.latency,
        "overhead": given.overhead,
        "reduce": given.reduce_rate / GB,
        "hop": given.hop_delay,
    }


def with_values(base: Costs, spec: Spec) -> Costs:
    """Return `base`, with the costs that `spec` sets replaced."""
    return costs(**cost_values(base) | arguments(spec, costs))


def format_value(key: str, value: float | str) -> str:
    """Return the value of the parameter `key` as it is written in a spec."""
    if isinstance(value, str):
        return value
    if key in ("latency", "overhead", "hop"):
        return f"{value * 1e6:.12g}us"
    return f"{value:.12g}"
