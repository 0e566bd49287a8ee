"""Finds the tightest cut or partition of a network exactly, by maximum flows.

Bandwidths and rates are integers here, so that no comparison depends on rounding. Each function
tests one rate, and returns a cut or partition that is too narrow for that rate, if there is one.
"""

from collections.abc import Sequence

Edge = tuple[int, int, int]  # two nodes, and the bandwidth between them in each direction


class _Flow:
    """This class holds the state of a maximum-flow search.

    `supply` says how much each node holds, and `room` how much more each link can carry.
    """

    def __init__(self, supply: Sequence[int]) -> None:
        self.supply = list(supply)
        # room[a][b] is how much more node a can draw from node b.
        self.room: list[dict[int, int]] = [{} for _ in supply]

    def gather(self, targets: Sequence[int], demand: int) -> list[int]:
        """Move supply to `targets` until they hold `demand` together, and return an empty list.

        If the links cannot bring that much, return the targets and all nodes that can still send to
        them. Every link into this set of nodes is then full.
        """
        supply, room = self.supply, self.room
        while (missing := demand - sum(supply[target] for target in targets)) > 0:
            towards = dict.fromkeys(targets, -1)  # each node's next hop on the way to a target
            reached, found = list(targets), 0
            for node in reached:
                for other, free in room[node].items():
                    if free and other not in towards:
                        towards[other] = node
                        reached.append(other)
                        found += supply[other]
                if found >= missing:
                    break
            if not found:
                return reached
            for source in reached[len(targets) :]:
                if supply[source] and missing:
                    missing -= self._push(source, towards, missing)
        return []

    def _push(self, source: int, towards: dict[int, int], most: int) -> int:
        """Move up to `most` from `source` along the hops in `towards`, and return the amount."""
        amount, path, node = min(most, self.supply[source]), [], source
        while (ahead := towards[node]) >= 0:
            amount = min(amount, self.room[ahead][node])
            if not amount:
                return 0
            path.append((node, ahead))
            node = ahead
        for behind, ahead in path:
            self.room[ahead][behind] -= amount
            self.room[behind][ahead] += amount
        self.supply[source] -= amount
        self.supply[node] += amount
        return amount


def starved(
    edges: Sequence[Edge], supply: Sequence[int], targets: Sequence[int], demand: int
) -> list[int]:
    """Return a set of nodes that shows why some target cannot receive the amount `demand`.

    Node i can provide `supply[i]`, and each link can carry up to its bandwidth. The set contains at
    least one of `targets`. Its own supply, plus the bandwidth of the links into it, is less than
    `demand`. Return an empty list if each target, taken alone, can receive `demand`.
    """
    flow = _Flow(supply)
    for a, b, bandwidth in edges:
        flow.room[a][b] = flow.room[b][a] = bandwidth
    for target in targets:
        if nodes := flow.gather([target], demand):
            return nodes
        # No starved set holds this target, so it may serve as a source for the later ones. Their
        # searches then stay short (Hao and Orlin).
        flow.supply[target] = demand * len(targets)
    return []


def weakest_partition(nodes: int, edges: Sequence[Edge], rate: int) -> list[int]:
    """Split the nodes into parts, and return the label of each node's part.

    The split minimises the bandwidth between the parts, minus rate·(parts − 1). So all nodes are in
    one part only if spanning trees can carry `rate` in total.

    This is the pebble game of Lee and Streinu, with weights. A set of k nodes can use at most
    rate·(k − 1) of the bandwidth inside it. Each node starts with a supply of `rate`, and pays from
    that supply for the bandwidth that is used. A set that cannot pay for all of a link becomes one
    part.
    """
    flow, part = _Flow([rate] * nodes), list(range(nodes))
    for a, b, bandwidth in edges:
        if part[a] == part[b]:
            continue
        full = flow.gather([a, b], rate + bandwidth)
        used = min(bandwidth, flow.supply[a] + flow.supply[b] - rate)
        from_a = min(used, flow.supply[a])
        # A node that has paid can get its payment back, if the link's other end pays in its place.
        flow.room[a][b], flow.room[b][a] = from_a, used - from_a
        flow.supply[a] -= from_a
        flow.supply[b] -= used - from_a
        if joined := {part[node] for node in full}:
            merged = part[a]
            part = [merged if each in joined else each for each in part]
    return part
