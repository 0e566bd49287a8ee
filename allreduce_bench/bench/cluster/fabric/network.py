"""This module builds the fabric, the emulated network of a topology.

Each node gets a network namespace, and each link gets a veth pair with a rate limit.
"""

import functools
import itertools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.cluster.fabric import namespaces
from allreduce_bench.bench.cluster.fabric.relay import MARK, Lag, Relay
from allreduce_bench.errors import ArbError
from allreduce_bench.model.emulation import Delays
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.load import load_topology

MAX_NODES = 64
DEVICE = "arb0"  # holds a node's address; the links themselves have none
HUB = "10.2.0.254"  # the launcher, on a bridge that carries control traffic unshaped
HUB_DEVICE = "control"
MTU = 9000
# Handles for tc's queues. A healthy link's queue has the handle 1, and a cut link's has 2.
_NEW_QUEUES = itertools.count(3)
_WINDOW = 64  # segments that a connection starts with
_LEAST_LONG_WINDOW, _MOST_LONG_WINDOW = 8 << 20, 256 << 20  # bytes, where there is a delay
_UNICAST_IF = 50
_SETTINGS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv4/tcp_slow_start_after_idle": 0,
    "ipv4/tcp_no_metrics_save": 1,
    # Reno is in every kernel and fills a lossless link, whatever the host's own default is.
    "ipv4/tcp_congestion_control": "reno",
    # Retry at a steady pace, so that connections which outlive a cut resume soon after it.
    "ipv4/tcp_thin_linear_timeouts": 1,
    "ipv4/tcp_rto_max_ms": 1000,
    "ipv6/conf/default/disable_ipv6": 1,
}


def address(node: int) -> str:
    return f"10.1.0.{node + 1}"


def _mac(node: int, mark: int = 0) -> str:
    return f"02:00:00:00:{mark:02x}:{node + 1:02x}"


def _gateway(node: int, last: bool) -> str:
    """Return the IP address that a route uses as its gateway when the next hop is `node`.

    `last` says that `node` is also the destination. A node has one gateway address for the frames
    that end there, and another for the frames that it forwards. So each kind of frame can be
    delayed independently of the other.
    """
    return address(node) if last else f"10.3.0.{node + 1}"


def _neighbour(node: int, last: bool, mark: int = 0) -> str:
    """Return the `ip neighbour` command that maps a gateway address of `node` to a MAC address.

    With `mark=MARK`, the MAC address is one that `node` ignores. The frames are then picked up by
    the relay, the thread that delays and drops frames.
    """
    entry = f"{_gateway(node, last)} lladdr {_mac(node, mark)}"
    return f"neighbour replace {entry} dev to{node} nud permanent"


def _long_window(topology: Topology, rate_mbit: float) -> int:
    """Return a TCP window, in bytes, that is large enough for the route with the longest delay.

    The window is several times the bandwidth-delay product, to allow for queues. Connections start
    with this window, so that slow start does not affect the first call. Return 0 if the topology
    has no emulated delay.
    """
    if not (delay := Delays.of(topology).longest(topology)):
        return 0
    return int(np.clip(8 * delay * rate_mbit * 1e6 / 8, _LEAST_LONG_WINDOW, _MOST_LONG_WINDOW))


def _tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def run_batch(tool: str, commands: Iterable[str]) -> None:
    """Run the commands in one call of `ip` or `tc`."""
    script = "".join(f"{command}\n" for command in commands)
    command = [_tool(tool) or tool, "-batch", "-"]
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise ArbError(f"{tool} failed: {done.stderr.strip().partition(chr(10))[0]}")


class Obstacle(str):
    """This says why the emulated network cannot be built (`cause`), and what to do (`fix`).

    Its value as a string is "cause; fix", or "" if there is no obstacle.
    """

    cause: str
    fix: str

    def __new__(cls, cause: str = "", fix: str = "") -> "Obstacle":
        self = super().__new__(cls, cause and f"{cause}; {fix}")
        self.cause, self.fix = cause, fix
        return self


@functools.cache
def obstacle() -> Obstacle:
    """Return why the fabric cannot be built on this machine. The result is empty if it can be."""
    if sys.platform != "linux":
        return Obstacle("the emulated fabric needs Linux", "`arb sim` predicts it anywhere")
    if missing := [name for name in ("ip", "tc") if not _tool(name)]:
        return Obstacle(
            f"{' and '.join(missing)} not found", "install iproute2 (iproute-tc on Fedora)"
        )
    if error := namespaces.rehearse(namespaces.isolate):
        return Obstacle(
            f"no network namespace can be made ({error})",
            "run as root, or allow user namespaces: "
            "in Docker with --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt "
            "systempaths=unconfined, on Ubuntu with sysctl "
            "kernel.apparmor_restrict_unprivileged_userns=0",
        )
    if error := namespaces.rehearse(lambda: Fabric(load_topology("ring", ranks=2), 100)):
        return Obstacle(
            f"no shaped link can be made ({error})",
            "load the modules veth, bridge and sch_tbf, "
            "and in Docker add --cap-add NET_ADMIN --security-opt systempaths=unconfined",
        )
    return Obstacle()


class Fabric:
    """This is the emulated network of one topology. It never touches the host's own network.

    Building a fabric moves this process permanently into a new network namespace. A bridge there,
    called the hub, connects to every node and carries the coordinator's messages.
    """

    def __init__(self, topology: Topology, rate_mbit: float) -> None:
        self._links = [(a, b) for a, b in topology.links.tolist()]
        self._rates = dict(zip(self._links, topology.scaled(rate_mbit * 1e6).bandwidth.tolist()))
        self.topology, self.delays = topology, Delays.of(topology)
        self._relay: Relay | None = None
        window = _long_window(topology, rate_mbit)
        self._window = max(_WINDOW, window // MTU)
        buffers = {
            f"ipv4/tcp_{way}mem": f"4096 {2 * window} {4 * window}" for way in "rw" if window
        }
        self._handles = []
        for _ in range(topology.nodes):
            namespaces.isolate()
            for name, value in (_SETTINGS | buffers).items():
                if (setting := Path("/proc/sys/net", name)).exists():
                    setting.write_text(str(value))
            self._handles.append(namespaces.current())
        namespaces.isolate()
        self._wire()
        for node in range(topology.nodes):
            self._configure(node)
        self.reroute(topology)
        ways = [way for link in self._links for way in (link, link[::-1])]
        if self.delays.latency:  # on a route's last link, as the model has it
            ends = topology.ranks + len(topology.helpers)
            self._divert([way for way in ways if way[1] < ends], last=True)
        if self.delays.hop:
            self._divert(ways, last=False)

    def namespace(self, node: int) -> str:
        return namespaces.path(self._handles[node])

    def _wire(self) -> None:
        """Create all veth pairs: one for each link, and one from each node to the control bridge.

        The control bridge, which carries the coordinator's messages, is also created here.
        """
        commands = [
            f"link add {HUB_DEVICE} up type bridge",
            f"address add {HUB}/24 dev {HUB_DEVICE}",
        ]
        for node in range(len(self._handles)):
            commands.append(
                f"link add node{node} up master {HUB_DEVICE} type veth "
                f"peer name {HUB_DEVICE} netns {self.namespace(node)}"
            )
        for a, b in self._links:
            one, other = (
                f"name to{far} address {_mac(near)} mtu {MTU} netns {self.namespace(near)}"
                for near, far in ((a, b), (b, a))
            )
            commands.append(f"link add {one} type veth peer {other}")
        run_batch("ip", commands)

    def _configure(self, node: int) -> None:
        """Set up a node's addresses, its neighbours and the rate limits of its links."""
        commands = [
            f"link set {HUB_DEVICE} up",
            f"address add 10.2.0.{node + 1}/24 dev {HUB_DEVICE}",
            f"link add {DEVICE} up mtu {MTU} type bridge",
            f"address add {address(node)}/24 dev {DEVICE} noprefixroute",
        ]
        peers = {sum(link) - node: link for link in self._links if node in link}
        for peer in peers:
            commands += [f"link set to{peer} up", _neighbour(peer, True), _neighbour(peer, False)]
        with namespaces.inside(self._handles[node]):
            run_batch("ip", commands)
            run_batch(
                "tc", (shaper(f"to{peer}", self._rates[link]) for peer, link in peers.items())
            )

    def _divert(self, ways: list[Link], last: bool) -> None:
        """Pass the frames on these directed links to the thread that delays and drops frames.

        That thread, the relay, starts on first use. With `last=True`, this applies to the frames
        whose destination is the link's far end. With `last=False`, it applies to the frames that
        the far end forwards.
        """
        commands: dict[int, list[str]] = {}
        for near, far in ways:
            self._relay = self._relay or Relay(self.delays, 2 * len(self._links))
            if not self._relay.carries((near, far)):
                with namespaces.inside(self._handles[far]):
                    self._relay.carry((near, far), f"to{near}")
            commands.setdefault(near, []).append(_neighbour(far, last, MARK))
        for node, own in commands.items():
            with namespaces.inside(self._handles[node]):
                run_batch("ip", own)

    def _ways(self, link: Link) -> list[tuple[int, int, int]]:
        """Return (sender, first hop, receiver) for both directions of a link.

        The first hop is usually the receiver. But where all ranks hang on one switch (a crossbar),
        `link` may name two ranks, and the first hop is then the switch.
        """
        return [
            (near, far if link in self._rates else self.topology.path(near, far)[1], far)
            for near, far in (link, link[::-1])
        ]

    def reroute(self, topology: Topology) -> None:
        """Install the routes of `topology` on every node. They avoid its failed links and nodes."""
        nodes = np.arange(topology.nodes)
        for node, handle in enumerate(self._handles):
            with namespaces.inside(handle):
                run_batch(
                    "ip",
                    (
                        f"route replace {address(to)} via {_gateway(hop, hop == to)} dev to{hop} "
                        f"onlink src {address(node)} "
                        f"initcwnd {self._window} initrwnd {self._window}"
                        for to, hop in enumerate(topology.next_hop(node, nodes).tolist())
                        if hop >= 0 and to != node
                    ),
                )

    def cut(self, link: Link) -> None:
        """Drop all the link's packets silently. Taking the link down would tell the senders."""
        for near, far in (link, link[::-1]):
            with namespaces.inside(self._handles[near]):
                run_batch("tc", [f"qdisc replace dev to{far} root handle 2: blackhole"])

    def slow(self, link: Link, factor: float) -> None:
        """Divide the link's rate by `factor`, in both directions."""
        rate = self._rates[link] / factor
        # A queued packet that is larger than the new burst would block the link for ever. So if the
        # burst shrinks, a new queue replaces the old queue, and TCP resends the packets that are
        # lost.
        queue = next(_NEW_QUEUES) if _burst(rate) < _burst(self._rates[link]) else 1
        for near, far in (link, link[::-1]):
            with namespaces.inside(self._handles[near]):
                run_batch("tc", [shaper(f"to{far}", rate, queue)])

    def drop(self, link: Link, share: float, seed: int) -> None:
        """Drop the fraction `share` of the link's packets, in both directions."""
        for near, hop, far in self._ways(link):
            with namespaces.inside(self._handles[near]):  # one packet to a frame
                run_batch("ip", [f"link set to{hop} gso_max_segs 1"])
            for last in (True, False):
                self._divert([(near, hop)], last)
            assert self._relay
            targets = range(len(self._handles)) if hop == far else [far]
            self._relay.drop((near, hop), targets, share, seed)

    def lag(self) -> Lag:
        return self._relay.lag() if self._relay else Lag()

    def datagram_pair(self, link: Link) -> list[socket.socket]:
        """Return two UDP sockets, one at each end of `link`.

        Their packets always leave by that link, even if the routes now avoid it.
        """
        pair = []
        for near, hop, _ in self._ways(link):
            with namespaces.inside(self._handles[near]):
                pair.append(handle := socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
                leave_by = socket.if_nametoindex(f"to{hop}").to_bytes(4)
            handle.setsockopt(socket.IPPROTO_IP, _UNICAST_IF, leave_by)
            handle.bind((address(near), 0))
        return pair

    def stop_forwarding(self, node: int) -> None:
        with namespaces.inside(self._handles[node]):
            Path("/proc/sys/net/ipv4/ip_forward").write_text("0")

    def counters(self) -> NDArray[np.int64]:
        """Return the bytes sent so far on each directed link, as the kernel counts them."""
        sent = {}
        for node, handle in enumerate(self._handles):
            with namespaces.inside(handle):
                for line in Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]:
                    name, _, numbers = line.strip().partition(":")
                    sent[node, name] = int(numbers.split()[8])
        counts = [sent[a, f"to{b}"] for link in self._links for a, b in (link, link[::-1])]
        return np.array(counts, dtype=np.int64)

    def close(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None
        while self._handles:
            os.close(self._handles.pop())


def shaper(device: str, bits: float, queue: int = 1) -> str:
    """Return the `tc` command that limits what `device` sends to `bits` per second.

    `queue` is the handle of the device's queue. If the present queue has that handle, it keeps its
    packets. Otherwise an empty queue replaces it.
    """
    # The queue is long enough not to drop packets: after a loss, the benchmark would measure TCP's
    # recovery instead of the schedule.
    return (
        f"qdisc replace dev {device} root handle {queue:x}: "
        f"tbf rate {max(bits, 1000):.0f}bit burst {_burst(bits)} limit 256mb"
    )


def _burst(bits: float) -> int:
    """Return the bytes that an idle link may save up: one frame, or one millisecond of traffic."""
    return max(MTU + 1000, int(bits / 8000))
