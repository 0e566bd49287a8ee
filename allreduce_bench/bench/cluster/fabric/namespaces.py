"""This module creates and enters Linux network namespaces.

The namespaces have no name and no file. The kernel removes each one when no process or file
descriptor refers to it any more, so nothing is left behind.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _libc(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def isolate() -> None:
    """Move this process permanently into a new network namespace that has only loopback."""
    try:
        _libc("unshare", _NEW_NET)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        _libc("unshare", _NEW_USER | _NEW_NET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def current() -> int:
    """Open this thread's network namespace, and return the file descriptor.

    The namespace exists for as long as the descriptor is open.
    """
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def path(handle: int) -> str:
    """Return the path by which other processes can open the namespace behind `handle`."""
    return f"/proc/{os.getpid()}/fd/{handle}"


def enter(network: str) -> None:
    """Move this thread into the namespace at the path `network`."""
    with open(network, "rb") as file:
        _libc("setns", file.fileno(), _NEW_NET)


@contextlib.contextmanager
def inside(handle: int) -> Iterator[None]:
    """Run the `with` block in another network namespace, given by the file descriptor `handle`.

    The thread returns to its previous namespace afterwards.
    """
    home = current()
    try:
        _libc("setns", handle, _NEW_NET)
        yield
    finally:
        _libc("setns", home, _NEW_NET)
        os.close(home)


def rehearse(action: Callable[[], object]) -> str:
    """Try `action` in a child process, and return its error message, or "" if it worked.

    A child is used because some actions, such as entering a new namespace with `isolate`, cannot be
    undone.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            action()
        except BaseException as error:
            os.write(writer, (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        error_text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return error_text or ("the system forbids it" if status else "")
