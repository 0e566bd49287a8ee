"""The callable that training code holds."""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from allreduce_bench.api import operands
from allreduce_bench.api.connections import connect
from allreduce_bench.api.placement import choose_transport, survey
from allreduce_bench.api.planner import Planner, agree
from allreduce_bench.elements import OPS
from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.runtime.backend import Broken, Collective, Reduction
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

T = TypeVar("T")
Key = tuple[int, str, str, str]  # length, type, device, operator
MAX_TIMEOUT = 7 * 24 * 3600


@dataclass(slots=True)
class Bound:
    plan: str
    collective: Collective
    native: Native | None  # the same, where it can run on any address
    last_call: int = 0


class Allreduce:
    """Reduces torch tensors and numpy arrays in place, across the ranks of `group`.

    `group` is a torch process group (default: the world) or an mpi4py communicator. Its ranks
    construct this together, and then make the same calls in the same order.

    `algo`, `topo` and `plugins` are as in `arb run`. `transport` is "p2p" or "shm"; the default
    is shared memory where it works. No wait lasts more than `timeout` seconds. The `cache` plans
    used last are kept, one for each length, type, device and operator.
    """

    def __init__(
        self,
        group: Any = None,
        algo: str = "auto",
        *,
        transport: str | None = None,
        topo: str = "full",
        plugins: Iterable[str | PathLike[str]] = (),
        timeout: float = 600.0,
        cache: int = 64,
    ) -> None:
        if transport not in (None, "p2p", "shm"):
            raise InputError(f'transport={transport!r} is unknown; use "p2p" or "shm"')
        if not isinstance(timeout, int | float) or not 0.001 <= timeout <= MAX_TIMEOUT:
            raise InputError(f"timeout={timeout!r}: give seconds, from 0.001 to {MAX_TIMEOUT}")
        if not isinstance(cache, int) or cache < 1:
            raise InputError(f"cache={cache!r}: give a number of plans, 1 or more")
        files = [plugins] if isinstance(plugins, str | PathLike) else plugins
        spec, registry = parse_spec(algo), Registry.load([Path(file) for file in files])
        if spec.name in (VENDOR, "all"):
            raise InputError(f"'{spec.name}' is not a schedule; name one algorithm from `arb list`")
        self._bound: dict[Key, Bound] = {}
        self._calls = 0
        self._cache, self._lock, self._ended = cache, threading.Lock(), ""
        try:
            self._connection = connect(group, timeout)
            # Gloo's threads can abort a process if they still run while the interpreter ends.
            atexit.register(_close, weakref.ref(self))
            control = self._connection.control
            agree(control, f"algo={spec}, transport={transport}, topo={topo}, cache={cache}")
            placement = survey(control)
            control.members = replace(control.members, oversubscribed=placement.oversubscribed)
            if self._connection.device("cpu") == "cuda":
                if transport == "shm":
                    raise InputError("NCCL has its own transport; for shm, pass a Gloo group")
                transport = "p2p"
            self.transport = choose_transport(control, placement, transport)
        except RuntimeError as error:  # how both libraries report a lost or silent peer
            raise Broken(f"the ranks could not connect: {_first_line(error)}") from error
        self.rank, self.ranks = control.members.node, control.members.ranks
        topology = load_topology(topo, self.ranks, placement.hosts)
        registry.expand([spec], topology)
        self._planner = Planner(registry, spec, topology, placement, self.transport)

    def __call__(self, data: T, op: str = "sum") -> T:
        """Replace `data` with its sum, prod, min, max or avg over all ranks, and return it."""
        count, dtype, device, address = operands.DESCRIBERS[type(data)](data)
        key = (count, dtype, device, op)
        self._lock.acquire()  # half the cost of a `with`
        try:
            bound = self._bound.get(key) or self._bind(key)
            bound.last_call = self._calls = self._calls + 1
            try:
                if address and (native := bound.native):
                    native.target.value = address
                    if status := native.run():
                        raise native.error(status)
                else:
                    operands.load(bound.collective.buffer, data, dtype)
                    bound.collective()
                    operands.store(bound.collective.buffer, data, dtype)
            except BaseException as error:
                raise self._break(error, data, bound) from error.__cause__
        finally:
            self._lock.release()
        return data

    @property
    def plans(self) -> dict[Key, str]:
        """What runs for each (length, type, device, operator) in the cache."""
        return {key: bound.plan for key, bound in self._bound.items()}

    def close(self) -> None:
        """Free the plans and the connections. The group that was passed in stays usable."""
        with self._lock:
            if not self._ended:  # what a broken call left may still have messages pending
                self._ended = "it has been closed"
                self._evict(0)
                self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self, key: Key) -> Bound:
        count, dtype, wanted, op = key
        if self._ended:
            raise Broken(f"this Allreduce cannot be used: {self._ended}; construct a new one")
        if op not in OPS:
            raise InputError(f"op={op!r} is unknown; use one of {', '.join(OPS)}")
        device, reduction = self._connection.device(wanted), Reduction(dtype, op, self.ranks)
        control = self._connection.control
        try:
            # Starting NCCL involves all ranks, so they must first agree on the device.
            agree(control, f"the {op} of {count} {dtype} on {wanted}")
            backend = self._connection.backend(device)
            try:
                draft = self._planner.draft(backend, count, reduction, device)
            except ArbError as refusal:
                agree(control, refusal)
            agree(control, f"the plan {draft.name} with digest {draft.digest:08x}")
            self._evict(self._cache - 1)
            collective = self._planner.bind(backend, draft, count, reduction, device)
        except (Broken, RuntimeError, MemoryError, KeyboardInterrupt) as error:
            raise self._break(error) from error.__cause__
        native = collective if isinstance(collective, Native) else None
        self._bound[key] = Bound(draft.name, collective, native)
        return self._bound[key]

    def _evict(self, keep: int) -> None:
        """All ranks have made the same calls, so all drop the same plans."""
        while len(self._bound) > keep:
            stalest = min(self._bound, key=lambda key: self._bound[key].last_call)
            collective = self._bound.pop(stalest).collective
            if isinstance(collective, Native):
                collective.kept.clear()  # its callbacks form cycles, which would hold the mappings

    def _break(self, error: BaseException, *memory: object) -> BaseException:
        """The ranks are out of step for good. Pending messages may still land in `memory`."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._connection, memory)))  # never freed
        self._bound.clear()
        self._ended = f"an earlier call failed ({_first_line(error)})"
        if not isinstance(error, Broken | RuntimeError):
            return error
        return Broken(
            f"allreduce failed on rank {self.rank}: {_first_line(error)}; a rank has died, "
            "is slower than the timeout, or made a different call"
        )


def _close(reference: weakref.ref[Allreduce]) -> None:
    if allreduce := reference():
        allreduce.close()


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
