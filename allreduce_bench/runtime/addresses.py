"""Choose the address on which arb's own sockets listen. By default it is the library's address."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

from allreduce_bench.errors import Unsupported

LOOPBACK = "127.0.0.1"
OWN_VARIABLE = "ARB_SOCKET_IFNAME"


def address_across_hosts(librarys_variable: str, default: str | None = None) -> str:
    """Return the address at which other hosts can reach this one, or raise Unsupported.

    The address comes from the interfaces or subnets that ARB_SOCKET_IFNAME lists. If that is unset,
    it comes from the environment variable `librarys_variable`, such as GLOO_SOCKET_IFNAME. If both
    are unset, the result is `default`. Without a default, it is the address that the host's name
    resolves to, as in Gloo.
    """
    for variable in (OWN_VARIABLE, librarys_variable):
        if listed := os.environ.get(variable):
            for name in listed.split(","):
                for address in _addresses_in(name.strip()):
                    return address
            raise Unsupported(f"{variable}={listed} names no interface that has an address here")
    return default or _address_of_own_name()


def listen_on(address: str) -> socket.socket:
    """Return a socket that listens on a free port of `address`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def _addresses_in(name: str) -> Iterator[str]:
    """Yield this host's addresses on the interface or in the subnet `name`, IPv4 first.

    A link-local IPv6 address means nothing to another host, so it is left out.
    """
    import psutil

    try:
        subnet = ipaddress.ip_network(name, strict=False)
    except ValueError:
        subnet = None
    for family in (socket.AF_INET, socket.AF_INET6):
        for interface, entries in psutil.net_if_addrs().items():
            for address in (each.address for each in entries if each.family == family):
                is_named = ipaddress.ip_address(address) in subnet if subnet else interface == name
                if is_named and not address.startswith("fe80:"):
                    yield address


def _address_of_own_name() -> str:
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), listen_on(str(address)):
                if not ipaddress.ip_address(address).is_loopback:
                    return str(address)
    raise Unsupported(
        f"the name {name} leads to no address that other hosts can reach; "
        f"name an interface in {OWN_VARIABLE}"
    )
