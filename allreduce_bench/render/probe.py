"""Print the tables of `arb topo --probe`, which measures latency and bandwidth between ranks."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet, shown
from allreduce_bench.studies.probe import fit
from allreduce_bench.studies.probe.analysis import CONFIRMATIONS, Culprit, Reading, Score, typical
from allreduce_bench.studies.probe.measurement import Probe
from allreduce_bench.studies.probe.rounds import Pair, PairKind
from allreduce_bench.topology.graph import GB
from allreduce_bench.units import format_count, format_size, format_time

MAX_LISTED = 16


def show_probe(probe: Probe, path: Path | None) -> None:
    """Print the readings, and save the fitted topology in `path` or under a default name."""
    print_probe(probe)
    print_next_steps(probe, fit.save(probe.fit.topology, path))


def print_probe(probe: Probe) -> None:
    print_sheets([_medians(probe), _standings(probe), _verdict(probe)], probe.notes)


def print_next_steps(probe: Probe, path: Path) -> None:
    """Print commands that use the saved file. Lines are not wrapped, so they can be pasted."""
    print(f"\nSaved {shown(str(path))}. To simulate with these figures:")
    print(f"  arb sim --topo {shown(shlex.quote(str(path)))}")
    if probe.fit.spec:
        print(f"  arb sim --ranks 1K --topo {probe.fit.spec}")
    print("There `overhead` is the cost per message, and `latency` the rest of its time.")


def _kind(probe: Probe, kind: PairKind) -> str:
    """Return a label for a kind of rank pair, such as "across hosts, 2 hops".

    The label leaves out any property that is the same for all measured pairs.
    """
    across, rated, hops = (len(set(v)) > 1 for v in zip(*{p.kind for p in probe.findings.scores}))
    words = []
    if across:
        words.append("across hosts" if kind.across else "inside a host")
    if rated:
        words.append(f"rated {kind.rated / GB:.3g}")
    if hops:
        words.append(format_count(kind.hops, "hop"))
    return ", ".join(words)


def _figures(reading: Reading) -> dict[str, str]:
    return {
        "latency": format_time(reading.delay),
        "per message": format_time(reading.overhead),
        "GB/s": cells.number(reading.bandwidth / GB),
    }


def _medians(probe: Probe) -> Sheet:
    """Return a table of the median latency and bandwidth of each kind of pair."""
    setting, scores = probe.setting, probe.findings.scores
    lines = []
    for kind in sorted({pair.kind for pair in scores}):
        readings = {pair: score.reading for pair, score in scores.items() if pair.kind == kind}
        counted = {"kind": _kind(probe, kind), "pairs": f"{len(readings):,}"}
        lines.append(counted | _figures(typical(readings)))
    case = [
        probe.source,
        setting.topology.name,
        format_count(setting.topology.ranks, "rank"),
        format_count(len(probe.hosts), "host"),
        probe.library,
        setting.device,
    ]
    rounds, size = format_count(probe.rounds, "round"), format_size(probe.size)
    how = f"Medians from {rounds}; latency one way, GB/s at {size}"
    return sheet([" · ".join(case), how], lines, ["kind"])


def _standings(probe: Probe) -> Sheet:
    """Return a table of the hosts, worst first, or of the ranks if there is only one host.

    Pairs of ranks come in kinds, such as within a host or across hosts. Each line shows a kind in
    which that host or rank is slow. If there is none, it shows the kind with the slowest links.
    """
    unit = "host" if len(probe.hosts) > 1 else "rank"
    own: dict[int, dict[PairKind, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for pair in probe.findings.scores:
        for number in set(pair.hosts if unit == "host" else pair.ranks):
            own[number][pair.kind].append(pair)
    marks = {
        n: f"slow {word}" for c in probe.findings.culprits[::-1] for n, word in _marks(probe, c)
    }
    standings = []
    for number, kinds in own.items():
        scores = {kind: probe.findings.summary(pairs) for kind, pairs in kinds.items()}
        # Where nothing is amiss, all are shown by the same kind: the network's slowest.
        kind = max(scores, key=lambda k: (scores[k].slow, k.across, -k.rated, -k.hops))
        standings.append((number, kind, scores[kind]))
    standings.sort(key=lambda s: (s[0] not in marks, not s[2].slow, s[2].speed))
    lines = [
        {unit: probe.hosts[number] if unit == "host" else str(number), "kind": _kind(probe, kind)}
        | _figures(score.reading)
        | {"of median": f"{score.speed:.0%}", "verdict": marks.get(number, "")}
        for number, kind, score in standings[:MAX_LISTED]
    ]
    notes = []
    if rest := [score.speed for _, _, score in standings[MAX_LISTED:]]:
        notes = [f"… and {len(rest):,} more, at {min(rest):.0%} to {max(rest):.0%} of the median."]
    return sheet([f"{unit.capitalize()}s, worst first"], lines, ["host", "kind", "verdict"], notes)


def _marks(probe: Probe, culprit: Culprit) -> Iterator[tuple[int, str]]:
    """Yield the table lines to mark for `culprit`, a host, rank or link that was found slow.

    Each item is a host's number (a rank's, if there is one host), and "host", "rank" or "link".
    """
    word = culprit.what if culprit.what in ("host", "rank") else "link"
    for number in culprit.where:
        if culprit.what in ("host", "hosts"):
            yield number, word
        elif number < probe.setting.topology.ranks:
            yield (probe.setting.processes[number].group if len(probe.hosts) > 1 else number), word


def _verdict(probe: Probe) -> Sheet:
    culprits = probe.findings.culprits
    said = [_describe_culprit(probe, culprit) for culprit in culprits[:MAX_LISTED]]
    if len(culprits) > MAX_LISTED:
        said.append(f"… and {len(culprits) - MAX_LISTED:,} more.")
    title = f"{format_count(len(culprits), 'outlier')}, measured {1 + CONFIRMATIONS} times"
    return sheet([title if culprits else "No outlier", *said], [], (), list(_caveats(probe)))


def _describe_culprit(probe: Probe, culprit: Culprit) -> str:
    first, last, topology = culprit.where[0], culprit.where[-1], probe.setting.topology
    match culprit.what:
        case "host":
            name = f"host {probe.hosts[first]}"
        case "rank":
            name = f"rank {first} ({probe.setting.places[first]})"
        case "hosts":
            name = f"link between {probe.hosts[first]} and {probe.hosts[last]}"
        case _:
            name = f"link {first}-{last}"
            if last >= topology.ranks:
                name += f" (to {topology.node_name(last)})"
    count = format_count(len(culprit.pairs), "pair")
    return f"Slow {name}: {_symptom(probe, probe.findings.summary(culprit.pairs))}, in {count}."


def _symptom(probe: Probe, score: Score) -> str:
    """Return text that compares slow pairs with the median, by latency or else by bandwidth."""
    if score.lag * score.speed > 1 and score.lag**2 >= probe.limits.delay:
        return f"{cells.ratio(score.lag)} the median time for a small message"
    return f"{score.speed:.0%} of the median bandwidth"


def _caveats(probe: Probe) -> Iterator[str]:
    if cleared := probe.findings.cleared:
        yield f"{format_count(cleared, 'pair')} looked slow, but not when measured again."
    if alone := list(Counter(pair.kind for pair in probe.findings.scores).values()).count(1):
        yield f"{format_count(alone, 'pair')} could not be compared with another of the same kind."
    if len(probe.hosts) == 2:
        yield (
            "With only two hosts, the probe cannot tell whether one has a slow network. "
            "Add a third."
        )
    if math.isinf(probe.limits.delay):
        yield "Ranks share cores, which shows in the figures; only bandwidth is judged."
    if count := probe.fit.unmeasured:
        yield f"The file keeps the rating of {format_count(count, 'link')} that no pair measures."
