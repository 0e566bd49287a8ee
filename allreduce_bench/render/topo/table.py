"""Print the tables of `arb topo`: the links, the bound, and each plan's load on the links."""

import math
from collections import Counter
from collections.abc import Iterator

from allreduce_bench.collectives import ALLREDUCE
from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.studies.survey import Survey
from allreduce_bench.topology.best_mix import TOLERANCE
from allreduce_bench.topology.graph import GB, Topology
from allreduce_bench.topology.rates import cost_values, format_value
from allreduce_bench.topology.switched import Dragonfly
from allreduce_bench.topology.upgrades import Upgrade
from allreduce_bench.units import format_count, format_time

MAX_LISTED = 40  # nodes in the table of links
MAX_BOTTLENECK_LINKS = 8  # that are named
MAX_RATES = 6  # in the summary of the links
SAMPLE = 8  # nodes listed where there are more


def print_survey(survey: Survey) -> None:
    sheets = [_links(survey.topology), _bounds(survey)]
    print_sheets([*sheets, _uses(survey)] if survey.uses else sheets)


def summary(topology: Topology) -> str:
    """Return one line with the counts of nodes and links, and the diameter."""
    helpers = len(topology.helpers)
    switches = topology.nodes - topology.ranks - helpers
    noun = "switches" if switches > 1 else "switch"
    parts = [
        format_count(topology.ranks, "rank"),
        format_count(helpers, "helper") if helpers else "",
        f"{switches:,} {noun}" if switches else "",
        format_count(len(topology.links), "link"),
        f"diameter {topology.diameter():,}",
    ]
    return " · ".join(filter(None, parts))


def _links(topology: Topology) -> Sheet:
    """Return a table of each node's neighbours, with a line for each bandwidth."""
    lines = []
    sample = [*range(topology.nodes)]
    if topology.nodes > MAX_LISTED:  # the first and the last switch show how links are named
        sample = sorted(
            {*sample[:SAMPLE], *sample[topology.ranks :][:1], *sample[topology.ranks :][-1:]}
        )
    for node in sample:
        mine = (topology.links == node).any(axis=1) & topology.live_links
        peers, rates = topology.links[mine].sum(axis=1) - node, topology.bandwidth[mine]
        for index, rate in enumerate(sorted(set(rates), reverse=True)):
            lines.append(
                {
                    "node": "" if index else str(node),
                    "name": "" if index or node < topology.ranks else topology.node_name(node),
                    "GB/s": f"{rate / GB:.4g}",
                    "linked to": cells.listed(map(str, sorted(peers[rates == rate])), most=16),
                }
            )
    shown = len(sample)
    notes = []
    if shown < topology.nodes:
        notes.append(f"… and {topology.nodes - shown:,} more nodes; --save FILE lists every link.")
    title = [topology.name, summary(topology)]
    footer = [*notes, *_facts(topology), *topology.notes]
    return sheet(title, lines, ("name", "linked to"), footer)


def _facts(topology: Topology) -> Iterator[str]:
    rates = sorted(Counter(topology.bandwidth[topology.live_links].tolist()).items(), reverse=True)
    if rates:
        counts = ", ".join(f"{count:,} at {rate / GB:.4g}" for rate, count in rates[:MAX_RATES])
        if others := sum(count for _, count in rates[MAX_RATES:]):
            counts += f", and {others:,} more down to {rates[-1][0] / GB:.4g}"
        yield f"Links, in GB/s per direction: {counts}."
    values = cost_values(topology.costs).items()
    yield f"Costs: {','.join(f'{key}={format_value(key, value)}' for key, value in values)}."
    if isinstance(fly := topology.assumed.router, Dragonfly) and fly.groups > 1:
        yield f"{fly.groups:,} groups, with {format_count(fly.parallel, 'link')} between each two."
    if topology.slots:
        ranks = sorted(range(topology.ranks), key=topology.slots.__getitem__)
        yield f"Placement: the slots hold ranks {cells.listed(map(str, ranks), most=32)}."
    if topology.damaged:
        nodes = map(topology.node_name, sorted(topology.dead_nodes))
        links = (f"link {a}-{b}" for a, b in sorted(topology.dead_links))
        yield f"Dead: {cells.listed([*nodes, *links], most=16)}."


def _bounds(survey: Survey) -> Sheet:
    """Return a table of the least time in which the collective can finish, for each size."""
    topology, ranks = survey.topology, len(survey.topology.live_ranks)
    kind = survey.kind
    if len(parts := topology.parts()) > 1:
        listed = cells.listed(f"({cells.listed(map(str, part), most=8)})" for part in parts)
        return sheet([f"No {kind.title} can finish: the ranks are split into {listed}"], [], ())
    if not kind.has_data:
        return sheet([f"A {kind.title} moves no data, so bandwidth does not limit it"], [], ())
    lines = []
    for size in survey.sizes:
        bound = survey.bound(size)
        algbw = size / bound / GB if bound else math.inf
        lines.append(
            {
                "size": cells.size(size),
                "bound": format_time(bound),
                "algbw GB/s": cells.number(algbw),
                "busbw GB/s": cells.number(algbw * kind.busbw_factor(ranks)),
            }
        )
    notes = []
    if len(survey.limiting):
        notes = [_bottleneck(survey), *(_gain(survey, each) for each in survey.upgrades)]
        notes.append(_reach(survey))
    title = f"The best that any {kind.title} can do, from bandwidth alone"
    return sheet([title], lines, (), notes)


def _link_name(topology: Topology, row: int) -> str:
    return "-".join(map(str, topology.links[row]))


def _bottleneck(survey: Survey) -> str:
    topology, rows = survey.topology, survey.limiting
    if 1 < len(rows) == topology.live_links.sum():
        return f"Bottleneck: all {len(rows):,} links together."
    named = [
        f"{_link_name(topology, row)} ({topology.bandwidth[row] / GB:.4g} GB/s)"
        for row in rows[:MAX_BOTTLENECK_LINKS]
    ]
    more = f" and {len(rows) - len(named):,} more" if len(rows) > len(named) else ""
    return f"Bottleneck: {'link' if len(rows) == 1 else 'links'} {', '.join(named)}{more}."


def _gain(survey: Survey, upgrade: Upgrade) -> str:
    topology, links = survey.topology, f"all {len(upgrade.rows):,} of these links"
    if len(upgrade.rows) == 1:
        links = f"link {_link_name(topology, upgrade.rows[0])}"
    elif len(upgrade.rows) == 2:
        links = "both of these links"
    if upgrade.gain < 1.0005:
        return f"Doubling {links} would gain nothing, since other links are as tight."
    algbw = cells.number(upgrade.gain / survey.bottleneck.seconds(GB))
    return f"Doubling {links} would allow {algbw} GB/s of algbw (+{upgrade.gain - 1:.1%})."


def _reach(survey: Survey) -> str:
    """Return a sentence on whether a schedule can reach the bound."""
    if survey.kind != ALLREDUCE:
        if survey.bottleneck.is_tightest:
            return "A schedule could reach this rate if it were free to choose its routes."
        return "The bound may be loose: the network is too large for a full search."
    if survey.best_mix is None:
        return "The bound may be loose: the network is too large to search for the best trees."
    if survey.best_mix <= survey.topology.bound(1) * TOLERANCE:
        return "A mix of trees reaches this rate, so it is the optimum."
    algbw = cells.number(1 / survey.best_mix / GB)
    return f"The best mix of trees reaches {algbw} GB/s; the optimum is between that and the bound."


def _uses(survey: Survey) -> Sheet:
    """Return a table of the load that each plan puts on the links."""
    topology, lines = survey.topology, []
    for use in survey.uses:
        busy, bound = use.seconds.max(initial=0), use.bound
        link = int(use.seconds.argmax()) if busy else 0
        ends = topology.links.ravel()
        lines.append(
            {
                "size": cells.size(use.size),
                "plan": use.plan.name,
                "steps": f"{use.traffic.steps:,}",
                "links used": f"{(use.seconds > 0).sum():,}/{len(use.seconds):,}",
                "busiest": f"{ends[link]}→{ends[link ^ 1]}" if busy else "",
                "busy for": format_time(busy),
                "×bound": cells.ratio(busy / bound, "") if bound else "",
            }
        )
    title = ["Load on the links, counted from each schedule; a direction is one link"]
    return sheet(title, lines, ("plan",), survey.refusals)
