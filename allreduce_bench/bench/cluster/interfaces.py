"""This module lists this host's network interfaces."""

import contextlib
import fcntl
import os
import socket
import stat
import sys
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

_GET_ADDRESS, _GET_NETMASK = 0x8915, 0x891B


@dataclass(frozen=True)
class Interface:
    """This is a network interface with its IPv4 address."""

    name: str
    address: str
    netmask: str = "255.255.255.255"

    def reaches(self, address: str) -> bool:
        """Return whether `address` is in this interface's subnet."""
        subnet = ip_network(f"{self.address}/{self.netmask}", strict=False)
        return ip_address(address) in subnet

    def is_among(self, listed: str) -> bool:
        """Return whether `listed` includes this interface, by its name or by its subnet.

        `listed` is a comma-separated list such as 'ib0,10.1.0.0/16'.
        """
        for each in listed.split(","):
            with contextlib.suppress(ValueError):
                if each == self.name or ip_address(self.address) in ip_network(each, strict=False):
                    return True
        return False


def is_loopback(host: str) -> bool:
    """Return whether `host` is written as a loopback address or as "localhost".

    Names are not resolved, because a host's own name may resolve to loopback on that host only.
    """
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def interfaces() -> list[Interface]:
    """Return the interfaces with an IPv4 address, except loopback. This works only on Linux."""
    if sys.platform != "linux":
        return []
    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                request = name.encode().ljust(40, b"\0")
                replies = (fcntl.ioctl(handle, n, request) for n in (_GET_ADDRESS, _GET_NETMASK))
                found.append(Interface(name, *(socket.inet_ntoa(r[20:24]) for r in replies)))
    return [each for each in found if not is_loopback(each.address)]


def hang_up(addresses: Collection[str], but: socket.socket) -> None:
    """Shut down this process's IPv4 connections to `addresses`, whichever library opened them.

    The socket `but` is left connected.
    """
    if not addresses:
        return
    for number in {*map(int, os.listdir("/dev/fd"))} - {but.fileno()}:
        with contextlib.suppress(OSError):  # it is closed, or has no peer
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as handle:
                    if handle.family == socket.AF_INET and handle.getpeername()[0] in addresses:
                        handle.shutdown(socket.SHUT_RDWR)


def holding(address: str, among: list[Interface]) -> list[Interface]:
    """Find the interface in `among` that owns `address`, and return it in a list of one item.

    An `Interface` records only one of its addresses. So if none has exactly `address`, the first
    interface whose subnet contains `address` is taken. The list is empty if no interface fits.
    """
    exact = [each for each in among if each.address == address]
    return (exact or [each for each in among if each.reaches(address)])[:1]
