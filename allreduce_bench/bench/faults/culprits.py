"""The result of a diagnosis: the nodes, links and hosts to blame, and how to describe them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.units import format_time

_MOST_NAMED = 16  # a note names at most this many hosts, this many nodes and this many links


class ProcessLocation(NamedTuple):
    """The host, launcher task and device on which a node's process runs."""

    host: str
    task: int | None  # the process's rank under an outside launcher, such as mpirun
    device: str

    def __str__(self) -> str:
        task = "" if self.task is None else f", task {self.task}"
        return f"{self.host}{task}, {self.device}"


class NamedHost(NamedTuple):
    """One host of the job: its name, and the nodes that ran on it."""

    nodes: tuple[int, ...]  # the nodes that were alive on this host
    name: str


@dataclass(frozen=True)
class Diagnosis:
    """The culprits that were found, each with a phrase that says what is wrong with it.

    `a | b` holds the culprits of either diagnosis, and `a & b` holds the culprits of both.
    """

    nodes: Mapping[int, str] = field(default_factory=dict)
    links: Mapping[Link, str] = field(default_factory=dict)
    hosts: Mapping[NamedHost, str] = field(default_factory=dict)
    divided: bool = False  # True if no majority of the hosts is still connected
    # What was measured of the culprits that still work:
    slow: Mapping[Link, float] = field(default_factory=dict)  # how many times slower each link is
    late: Mapping[int, float] = field(default_factory=dict)  # how many seconds late each rank is

    @staticmethod
    def of_slow_links(slow: Mapping[Link, float]) -> "Diagnosis":
        links = {link: f"is {factor:.1f} times slower" for link, factor in slow.items()}
        return Diagnosis(links=links, slow=slow)

    @staticmethod
    def of_late_ranks(late: Mapping[int, float]) -> "Diagnosis":
        nodes = {rank: f"arrives {format_time(seconds)} late" for rank, seconds in late.items()}
        return Diagnosis(nodes, late=late)

    def __bool__(self) -> bool:
        return bool(self.nodes or self.links or self.hosts)

    def __or__(self, other: "Diagnosis") -> "Diagnosis":
        return Diagnosis(
            {**self.nodes, **other.nodes},
            {**self.links, **other.links},
            {**self.hosts, **other.hosts},
            self.divided or other.divided,
            {**self.slow, **other.slow},
            {**self.late, **other.late},
        )

    def __and__(self, other: "Diagnosis") -> "Diagnosis":
        return Diagnosis(
            {node: state for node, state in self.nodes.items() if node in other.nodes},
            {link: state for link, state in self.links.items() if link in other.links},
            {host: state for host, state in self.hosts.items() if host in other.hosts},
            self.divided and other.divided,
            {link: factor for link, factor in self.slow.items() if link in other.slow},
            {rank: seconds for rank, seconds in self.late.items() if rank in other.late},
        )

    @property
    def gone(self) -> set[int]:
        """Return the blamed nodes, and all nodes of the blamed hosts."""
        return {*self.nodes, *(node for host in self.hosts for node in host.nodes)}

    def slowing(self, topology: Topology) -> Topology:
        """Return `topology` with the slow links and late ranks that this diagnosis measured.

        Any slowdowns and delays that `topology` had before are removed first.
        """
        topology = topology.nominal.delayed(self.late)
        for link, factor in sorted(self.slow.items()):
            topology = topology.slowed(link, factor)
        return topology

    def culprit(self, topology: Topology) -> str:
        """Return the culprits' names, for the `culprit` column."""
        names = [f"host {host.name}" for host in sorted(self.hosts)]
        names += [topology.node_name(node) for node in sorted(self.nodes)]
        return ", ".join([*names, *(f"link {a}-{b}" for a, b in sorted(self.links))])

    def explain(self, topology: Topology, places: Mapping[int, ProcessLocation]) -> str:
        """Return a note with one clause per culprit, which says where it is and what is wrong."""

        def held(host: NamedHost) -> str:
            tasks = [task for node in host.nodes if (task := places[node].task) is not None]
            return f"{_numbers('rank', host.nodes)}, {_numbers('task', tasks)}"

        def ends(link: Link) -> str:
            names = (str(places.get(end) or topology.node_name(end)) for end in link)
            return " to ".join(dict.fromkeys(names))

        hosts, nodes = sorted(self.hosts.items()), sorted(self.nodes.items())
        links = sorted(self.links.items())
        kinds = (
            [f"host {host.name} ({held(host)}) {state}" for host, state in hosts],
            [f"{topology.node_name(node)} ({places[node]}) {state}" for node, state in nodes],
            [f"link {link[0]}-{link[1]} ({ends(link)}) {state}" for link, state in links],
        )
        clauses = [clause for kind in kinds for clause in kind[:_MOST_NAMED]]
        more = sum(map(len, kinds)) - len(clauses)
        if more:
            clauses.append(f"and {more} more")
        if names := names_of_ends(self.links, topology):
            clauses.append(names)
        if self.divided:
            clauses.append("the remaining hosts are not a majority")
        return "; ".join(clauses)


def names_of_ends(links: Iterable[Link], topology: Topology) -> str:
    """Return a note such as 'node 8 is host' for each end of `links` that has a name.

    The `fault` and `culprit` columns always give a link as two node numbers, so that rows can be
    merged however the user wrote the link. A stored row is shown without its topology, so only this
    note tells the reader the names.
    """
    ends = {end for link in links for end in link}
    if not ends:
        return ""
    named = sorted((node, name) for name, node in topology.named_nodes.items() if node in ends)
    return ", ".join(f"node {node} is {name}" for node, name in named[:_MOST_NAMED])


def _numbers(what: str, numbers: Iterable[int]) -> str:
    """Return `numbers` after the noun `what`, as in 'task 4' or 'tasks 0-3,8'."""
    given = set(numbers)
    firsts, lasts = (sorted(n for n in given if n + step not in given) for step in (-1, 1))
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts))
    noun = f"{what}s" if len(given) > 1 else what
    return f"{noun} {','.join(spans)}"
