"""This module turns the measurements of `arb topo --probe` into a topology for `arb sim`."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from allreduce_bench.studies.probe.analysis import ProbeFindings, Reading, typical
from allreduce_bench.topology.graph import GB, Costs, Topology
from allreduce_bench.topology.rates import MIN_RATE, cost_values, format_value
from allreduce_bench.topology.toml_file import write_toml
from allreduce_bench.writing import write_file


@dataclass(frozen=True)
class Fit:
    """This is a topology whose bandwidths, latency and overhead were measured by a probe."""

    topology: Topology
    unmeasured: int  # links that limit no pair of ranks, and so keep their ratings
    spec: str  # the same figures for any rank count; only `full` has one


def fit(topology: Topology, findings: ProbeFindings) -> Fit:
    """Return `topology` with the measured bandwidths, latency and per-message overhead.

    A healthy link gets the median bandwidth of similar links, so that noise does not affect the
    planning of schedules. A link that was found slow gets its own measured bandwidth.
    """
    readings = {pair: score.reading for pair, score in findings.scores.items()}
    # A topology has one set of costs, and a crossbar has one port per rank. Both are taken from
    # the pairs across hosts, if there are any, since the network is the slower path.
    outer = {pair: reading for pair, reading in readings.items() if pair.kind.across} or readings
    usual = typical(outer)
    latency, overhead = _rounded(usual.latency), _rounded(usual.overhead)
    costs = replace(topology.costs, latency=latency, overhead=overhead)
    used = outer if topology.crossbar else readings
    medians = {
        kind: typical({pair: reading for pair, reading in used.items() if pair.kind == kind})
        for kind in {pair.kind for pair in used}
    }
    blamed = {pair for culprit in findings.culprits for pair in culprit.pairs}
    rates = np.zeros(len(topology.links))
    for pair, reading in used.items():
        rate = _rate(reading if pair in blamed else medians[pair.kind])
        for link in pair.links:  # a link is as fast as the fastest pair that it could have limited
            if topology.bandwidth[link] == pair.kind.rated:
                rates[link] = max(rates[link], rate)
    others = _rate(usual) if topology.crossbar else topology.bandwidth
    fitted = replace(topology, bandwidth=np.where(rates > 0, rates, others), costs=costs)
    if topology.crossbar:
        return Fit(fitted, 0, _spec(_rate(usual), costs))
    return Fit(fitted, int((rates == 0).sum()), "")


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _rate(reading: Reading) -> float:
    return max(_rounded(reading.bandwidth), MIN_RATE * GB)


def _spec(rate: float, costs: Costs) -> str:
    defaults = cost_values(Costs())
    values = {key: value for key, value in cost_values(costs).items() if value != defaults[key]}
    values = {"link": rate / GB} | values
    return "full:" + ",".join(f"{key}={format_value(key, v)}" for key, v in values.items())


def save(topology: Topology, path: Path | None) -> Path:
    """Write the topology as a TOML file, and return the file's path.

    If `path` is None, use the first name of probed.toml, probed-2.toml, … that is not taken.
    """
    text = write_toml(topology)
    if path:
        write_file(path, text)
        return path
    path = _claim_default_name()
    try:
        write_file(path, text)
    except OSError:
        path.unlink()
        raise
    return path


def _claim_default_name() -> Path:
    """Create an empty file named probed.toml, or probed-N.toml if that exists. Return its path."""
    numbers = itertools.count(2)
    path = Path("probed.toml")
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = Path(f"probed-{next(numbers)}.toml")
