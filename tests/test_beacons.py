"""A beacon counts only if it carries the token of the current exchange."""

import socket

from allreduce_bench.bench.cluster.control.messages import Endpoint
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.bench.faults.beacons import Beacon

LOOPBACK = Interface("lo", "127.0.0.1", "255.0.0.0")


def test_a_beacon_with_a_wrong_token_is_not_heard():
    beacon = Beacon([LOOPBACK])
    sent = [b"wrong 1", b" 2", b"right 3 and more", b"right 9", b"\xff" * 200, b"", b"right 4"]
    with socket.socket(type=socket.SOCK_DGRAM) as others:
        others.bind((LOOPBACK.address, 0))
        for datagram in sent:
            others.sendto(datagram, (LOOPBACK.address, beacon.endpoints[0].port))
        peers = {peer: [Endpoint(LOOPBACK, others.getsockname()[1])] for peer in (1, 2, 3, 4)}
        # The right one was sent last, so hearing it shows that the others were read too.
        assert beacon.listen(0, peers, "right", ["lo"]) == {(4, "lo")}
        assert others.recv(64, socket.MSG_DONTWAIT) == b"right 0"
