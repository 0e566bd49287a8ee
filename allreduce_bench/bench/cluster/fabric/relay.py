"""This module runs the relay, a thread that delays and drops frames on the emulated network.

The relay takes the place of netem. Because it is a thread, it cannot outlive the run.

To pass a link's frames to the relay, the sender addresses them to a MAC that the far end does not
have. The frames still cross the rate-limited link and are counted, but the far end ignores them.
relay.c reads each frame there, holds it until its delay has passed, and then delivers it through
that node's loopback interface.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import random
import select
import signal
import socket
import struct
import threading
from collections.abc import Iterable
from ctypes import c_int32, c_int64, c_uint32, c_uint64
from dataclasses import astuple, dataclass

from allreduce_bench.errors import ArbError, Unsupported
from allreduce_bench.model.emulation import Delays
from allreduce_bench.topology.graph import Link

MARK = 1  # the fifth byte of a diverted frame's destination
_SOL_PACKET, _STATISTICS, _VNET_HDR, _IP = 263, 6, 15, 0x0800
_RCVBUFFORCE, _TIMESTAMPNS = 33, 35
_BUFFER = 16 << 20
_TOLERANCE = 0.1  # of the delay
_LEAST_TOLERANCE, _UNDELAYED_TOLERANCE = 100e-6, 1e-3  # seconds


class _Port(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("source", "out", "receiver")),
        ("delay", c_int64 * 2),
        ("last", c_int64 * 2),
        ("random", c_uint64),
        ("loss", c_uint32 * 256),
    )


class _State(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("poller", "stop", "mark")),
        *((name, c_int64) for name in ("tolerance", "frames", "late", "lateness", "spilled")),
    )


@dataclass(frozen=True)
class Lag:
    """These counters show whether the relay, the thread that delays frames, has been on time.

    Frames that were dropped on purpose, to emulate packet loss, are not counted.
    """

    frames: int = 0
    late: int = 0  # how many of those frames were delivered late
    lateness: float = 0.0  # the total seconds by which the late frames were late
    spilled: int = 0  # frames that were lost because the relay had no room

    def __add__(self, other: "Lag") -> "Lag":
        return Lag(*(a + b for a, b in zip(astuple(self), astuple(other))))

    def __sub__(self, other: "Lag") -> "Lag":
        return Lag(*(a - b for a, b in zip(astuple(self), astuple(other))))


@functools.cache
def library() -> ctypes.CDLL:
    if (found := importlib.util.find_spec(f"{__package__}._relay")) is None:
        raise Unsupported(
            "emulated latency and loss need arb's C relay, which was not built; install a C "
            "compiler and install arb again, or leave out latency=, hop= and the loss"
        )
    return ctypes.CDLL(found.origin)


class Relay:
    """This runs relay.c in a thread, which delays and drops the frames on chosen links."""

    def __init__(self, delays: Delays, most_ports: int) -> None:
        self._library, self._delays = library(), delays
        self._ports, self._numbers = (_Port * most_ports)(), dict[Link, int]()
        self._readers: list[socket.socket] = []
        self._writers: dict[int, socket.socket] = {}
        self._poller, self._stop = select.epoll(), os.eventfd(0)
        if any(delays):
            tolerance = max(_TOLERANCE * max(delays), _LEAST_TOLERANCE)
        else:
            tolerance = _UNDELAYED_TOLERANCE
        self._state = _State(self._poller.fileno(), self._stop, MARK, round(tolerance * 1e9))
        self._overflowed = self._error = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._error = self._library.arb_relay_run(ctypes.byref(self._state), self._ports)

    def carries(self, way: Link) -> bool:
        return way in self._numbers

    def carry(self, way: Link, device: str) -> None:
        """Start to read and deliver the frames that are diverted on the directed link `way`.

        `device` is the interface at the link's receiving end. The calling thread must be in the
        network namespace of the receiving node.
        """
        _, far = way
        self._readers.append(reader := _packets(device, _IP))
        reader.setsockopt(socket.SOL_SOCKET, _TIMESTAMPNS, 1)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        with contextlib.suppress(PermissionError):  # past the host's limit
            reader.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, _BUFFER)
        if far not in self._writers:
            self._writers[far] = _packets("lo", 0)
        number = self._numbers[way] = len(self._numbers)
        delay = round(self._delays.hop * 1e9), round(self._delays.latency * 1e9)
        self._ports[number] = _Port(reader.fileno(), self._writers[far].fileno(), far + 1, delay)
        _check(self._library.arb_relay_watch(ctypes.byref(self._state), reader.fileno(), number))

    def drop(self, way: Link, targets: Iterable[int], share: float, seed: int) -> None:
        """From now on, drop a random fraction `share` of the frames on the directed link `way`.

        Only frames whose destination is one of the nodes `targets` are dropped.
        """
        port = self._ports[self._numbers[way]]
        port.random = random.Random(f"{seed} {way}").getrandbits(64)
        for node in targets:
            port.loss[node + 1] = int(share * 2**32)

    def lag(self) -> Lag:
        _check(self._error)
        for reader in self._readers:  # reading resets the kernel's count
            counts = reader.getsockopt(_SOL_PACKET, _STATISTICS, 8)
            self._overflowed += struct.unpack("II", counts)[1]
        state = self._state
        return Lag(state.frames, state.late, state.lateness / 1e9, state.spilled + self._overflowed)

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        self._poller.close()
        # Closing a packet socket waits milliseconds in the kernel. Threads let the waits overlap.
        sockets = (*self._readers, *self._writers.values())
        closing = [threading.Thread(target=each.close) for each in sockets]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()


def _packets(device: str, protocol: int) -> socket.socket:
    """Open and return a raw packet socket on the interface `device`.

    The socket passes each frame with its offload header (PACKET_VNET_HDR). So arb does not have to
    compute checksums, or to split large frames.
    """
    try:
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        handle.setsockopt(_SOL_PACKET, _VNET_HDR, 1)
        handle.bind((device, protocol))
    except OSError as error:
        raise Unsupported(
            f"emulated latency and loss need packet sockets ({error.strerror}); load the module "
            "af_packet, and in Docker add --cap-add NET_RAW"
        ) from None
    return handle


def _check(error: int) -> None:
    if error:
        raise ArbError(f"the fabric's relay failed: {os.strerror(error)}")
