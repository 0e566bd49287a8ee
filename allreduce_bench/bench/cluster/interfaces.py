"""This host's network interfaces."""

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
    name: str
    address: str
    netmask: str = "255.255.255.255"

    def reaches(self, address: str) -> bool:
        """Whether `address` lies in its subnet."""
        subnet = ip_network(f"{self.address}/{self.netmask}", strict=False)
        return ip_address(address) in subnet

    def is_among(self, listed: str) -> bool:
        """Whether a list of names and subnets, as 'ib0,10.1.0.0/16', has it."""
        for each in listed.split(","):
            with contextlib.suppress(ValueError):
                if each == self.name or ip_address(self.address) in ip_network(each, strict=False):
                    return True
        return False


def is_loopback(host: str) -> bool:
    """By how it is written. A host's own name may lead to loopback there, and to it elsewhere."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def interfaces() -> list[Interface]:
    """Those with an IPv4 address, except loopback. Only Linux lists them."""
    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with contextlib.suppress(OSError):  # it has no address
                request = name.encode().ljust(40, b"\0")
                replies = (fcntl.ioctl(handle, n, request) for n in (_GET_ADDRESS, _GET_NETMASK))
                found.append(Interface(name, *(socket.inet_ntoa(r[20:24]) for r in replies)))
    return [each for each in found if not is_loopback(each.address)]


def hang_up(addresses: Collection[str], but: socket.socket) -> None:
    """End this process's TCP connections to `addresses`, whichever library has made them."""
    for number in {*map(int, os.listdir("/dev/fd"))} - {but.fileno()} if addresses else ():
        with contextlib.suppress(OSError):  # it is closed, or has no peer
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as handle:
                    if handle.family == socket.AF_INET and handle.getpeername()[0] in addresses:
                        handle.shutdown(socket.SHUT_RDWR)


def holding(address: str, among: list[Interface]) -> list[Interface]:
    """The interface that has `address`, as its first or as a further one in its subnet."""
    exact = [each for each in among if each.address == address]
    return (exact or [each for each in among if each.reaches(address)])[:1]
