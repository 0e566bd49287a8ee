"""`Transport`, the interface for sending messages, and `Members`, the nodes that it connects."""

import functools
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime import codec
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.native.binding import Control, Wire
from allreduce_bench.runtime.side_channels import SideChannel
from allreduce_bench.topology.graph import Costs
from allreduce_bench.transport_names import TRANSPORT_NAMES

T = TypeVar("T")
Allgather = Callable[[NDArray[np.uint8]], list[NDArray[np.uint8]]]

# Transports reserve the tags below FIRST_TAG. core.h repeats UNUSED_TAG, FAILURE_TAG and FIRST_TAG.
UNUSED_TAG, FAILURE_TAG, STALL_TAG, GATHER_TAG, SENDRECV_TAG = range(5)
FIRST_TAG = 16
SHORT_NOTE = 512  # bytes that `gather` exchanges in one round
_LENGTH = 8  # bytes at the start of `gather`'s message, which hold its length
_LOOK_EVERY = 0.05  # seconds between two calls of `while_waiting`


@dataclass(frozen=True)
class Members:
    """The nodes that a transport connects: the ranks, then any helpers (nodes with no input)."""

    node: int
    nodes: tuple[int, ...]
    ranks: int
    timeout: float  # seconds that any one wait may last
    oversubscribed: bool = False  # more nodes than cores

    @classmethod
    def of_group(cls, rank: int, size: int, timeout: float) -> Self:
        return cls(rank, tuple(range(size)), size, timeout)

    @functools.cached_property
    def index(self) -> dict[int, int]:
        """Each node's number in the library's own group."""
        return {node: index for index, node in enumerate(self.nodes)}

    @property
    def is_helper(self) -> bool:
        return self.index[self.node] >= self.ranks

    def among(self, groups: Sequence[Sequence[int]]) -> tuple[int, "Members"]:
        """Return the index of the group in `groups` that holds this node, and that group's members.

        Helpers (nodes with no input) are in none of `groups`. They form one extra group at the end.
        """
        number = next((n for n, group in enumerate(groups) if self.node in group), len(groups))
        nodes = tuple([*groups, self.nodes[self.ranks :]][number])
        return number, replace(self, nodes=nodes, ranks=len(nodes))


class Transport(ABC):
    """A transport sends, receives, waits and aborts among its members, through one library.

    A subclass must not import its library until the transport is used.
    """

    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")  # the first is the default
    sends_from: ClassVar[tuple[str, ...]] = ("cpu",)  # other devices' buffers go through the host
    transports: ClassVar[tuple[str, ...]] = TRANSPORT_NAMES  # the allowed values of `transport=`
    interfaces_variable: ClassVar[str] = ""  # the variable that picks the library's interface
    prefers_sockets: ClassVar[bool] = False  # between hosts, arb's sockets beat the library
    costs: ClassVar[Costs] = Costs()  # what planners assume for p2p, where the user gave none
    tags: ClassVar[bool] = True  # without tags, each step's messages start as one batch
    allows_threads: ClassVar[bool] = True  # threads other than the user's may call the library

    library: str  # the library's name and version, for people
    longest = 1 << 30  # bytes in one message: safely within the int that MPI counts in

    def __init__(self, members: Members, largest_tag: int = (1 << 31) - 1) -> None:
        self.members = members
        self.control = Control(  # the settings that the C core's waits obey
            timeout=members.timeout,
            oversubscribed=members.oversubscribed,
            tags=largest_tag - FIRST_TAG + 1,
        )
        self.neighbours: Any = None  # a shm.Neighbours, once the host's ranks share memory
        self.sockets: Any = None  # a tcp.Sockets, if the rank uses sockets of its own
        self.short_allgather: Allgather | None = None  # quicker, for notes of SHORT_NOTE bytes
        self.jobs = weakref.WeakSet[Any]()  # the C core's jobs, which may have messages under way
        self.abandoned: list[object] = []  # memory that unfinished messages may still land in
        # A wait that Python can see calls this every 50 ms, with the awaited peer or -1.
        self.while_waiting: Callable[[int], None] = lambda awaited: None

    @property
    def timeout(self) -> float:
        """Seconds that any one wait may last."""
        return self.control.timeout

    def set_timeout(self, seconds: float) -> None:
        self.control.timeout = seconds

    @classmethod
    def traits(cls) -> Traits:
        """Return what the planner needs to know about this transport."""
        return Traits(cls.name, cls.costs, cls.costs, cls.tags)

    # In a user's program

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        """Return the devices whose data this transport can reduce over a user's `group`."""
        return ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Transport":
        """Return a new transport among the members of a user's `group`.

        Call this only for a group for which `serves` has returned a device.
        """
        raise NotImplementedError

    def thread_guard(self) -> Any:
        """Return a lock to hold during each call, or None if the library allows all threads."""
        return None

    def side_channel(self, token: str) -> SideChannel:
        """Return the channel on which ranks compare stalled calls and announce failures.

        `token` is a string that is unique to the group, and the same on all its ranks.
        """
        raise NotImplementedError

    def lasting_store(self) -> Any:
        """Return the torch store in which survivors can meet after a failure, or None if none."""
        return None

    def keep_for_late_messages(self, memory: object) -> None:  # noqa: B027
        """Keep a failed call's `memory` alive, if `close` cannot stop that call's messages."""

    def close(self) -> None:
        """Free the transport's connections and shared memory."""
        self.leave_shared_memory()
        self.drop_sockets()

    def drop_sockets(self) -> None:
        """End the connections of our own sockets, if any. Any thread may call this."""
        sockets, self.sockets = self.sockets, None
        if sockets:
            sockets.hang_up()

    def leave_shared_memory(self) -> None:
        """Tell the other ranks on this host that this rank has left, and drop the shared memory."""
        if neighbours := self.neighbours:
            neighbours.leave()
        self.control.board = self.neighbours = self.short_allgather = None

    # Moving data

    def tag(self, stamp: int, number: int) -> int:
        """Return the tag of message `number` in the call with this stamp, as core.c does."""
        return FIRST_TAG + ((stamp >> 33) + number) % self.control.tags

    @abstractmethod
    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        """Begin a send or a receive; `peer` is numbered as in the library's group."""

    @abstractmethod
    def wait(self, request: Any) -> None:
        """Wait until a send or a receive is complete, at most for the timeout."""

    def wait_within(self, request: Any, seconds: float) -> None:
        """Wait for `request` for at most `seconds`, if the library has a timeout per request.

        Otherwise the transport's own timeout applies.
        """
        self.wait(request)

    def progress(self) -> bool:
        """Let the library send what it has queued. Return False if it needs no such calls."""
        return False

    def wire(self) -> Wire | None:
        """Return the MPI functions and handles that let the C core send and receive, or None."""
        return None

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """Return every node's bytes, in log₂p rounds. All nodes must pass the same length."""
        me, size = self.members.index[self.members.node], len(self.members.nodes)
        rows = np.empty((size, len(mine)), np.uint8)  # row i is from the node i places ahead
        rows[0], known = mine, 1
        while known < size:
            count = min(known, size - known)
            arriving, leaving = (
                Buffer(part.ravel()) for part in (rows[known:][:count], rows[:count])
            )
            requests = [
                self.start(False, arriving, (me + known) % size, GATHER_TAG),
                self.start(True, leaving, (me - known) % size, GATHER_TAG),
            ]
            for request in requests:
                self.wait(request)
            known += count
        return [rows[(node - me) % size] for node in range(size)]

    def gather(self, value: T) -> list[T]:
        """Return every node's `value`, which must be something that `codec.encode` accepts."""
        text = codec.encode(value)
        room = SHORT_NOTE - _LENGTH
        first = np.asarray(bytearray(len(text).to_bytes(_LENGTH) + text[:room].ljust(room)))
        rows = [row.tobytes() for row in (self.short_allgather or self.allgather)(first)]
        texts = [row[_LENGTH:] for row in rows]
        if (longest := max(int.from_bytes(row[:_LENGTH]) for row in rows)) > room:
            padded = np.asarray(bytearray(text.ljust(longest)))
            texts = [row.tobytes() for row in self.allgather(padded)]
        return [codec.decode(each) for each in texts]

    def poll(self, done: Callable[[], bool], memory: object, pause: float = 50e-6) -> None:
        """Wait until `done` returns True. A timeout, an abort or a signal ends the wait early.

        If the wait ends early, `memory` stays in `abandoned`, since the operation may still use it.
        """
        began = looked = time.monotonic()
        self.abandoned.append(memory)
        while not done():
            now = time.monotonic()
            if now - looked > _LOOK_EVERY:
                looked = now
                self.while_waiting(-1)
            if self.control.aborted:
                raise Broken("aborted")
            if now - began > self.timeout:
                raise Broken(f"not all ranks answered within the timeout of {self.timeout:g} s")
            time.sleep(pause)
        self.abandoned.pop()

    def explain(self, code: int) -> str:
        """Return a message for the library's error `code`."""
        return f"{self.library} returned error {code}"

    def abort(self) -> None:
        """Make calls in progress raise. Any thread may call this."""
        self.control.aborted = 1
        self.drop_sockets()
