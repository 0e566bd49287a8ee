"""The callable that training code holds."""

import atexit
import contextlib
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, COLLECTIVES, REDUCE_SCATTER, Kind
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import InputError, Unsupported, one_line
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.api import operands
from allreduce_bench.runtime.api.group import Connection
from allreduce_bench.runtime.api.interrupts import abortable
from allreduce_bench.runtime.api.plans import Plans, one_algorithm
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.tape.layout import Tapes
from allreduce_bench.topology.load import load_topology

T = TypeVar("T")
# The vector's length, type, device and operator; then the collective, unless it is the allreduce.
Key = tuple[int, str, str, str] | tuple[int, str, str, str, str]
MAX_TIMEOUT = 7 * 24 * 3600
_DLPACK = "__dlpack_c_exchange_api__"
_enter: Callable[..., Any] = lambda *_: None  # noqa: E731
with contextlib.suppress(ImportError):
    _enter = importlib.import_module("allreduce_bench.runtime.api._entry").enter


@dataclass(slots=True)
class Bound:
    plan: str
    reduce: Callable[[Any, Any], None]  # any input and output of its key
    native: Native | None  # quicker, for data that C can work on where it lies
    abort: Callable[[], None] | None  # where its waits block in a library
    number: int  # which no other cached plan has
    last_call: int = 0


class Allreduce:
    """Reduces torch tensors and numpy arrays in place, across the ranks of `group`.

    Its methods `reduce_scatter` and `allgather` are the two halves of that.

    `group` is a torch process group (default: the world), a DeviceMesh of one dimension, or an
    mpi4py communicator. Its ranks construct this together, and then make the same calls in the
    same order.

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
        files = [plugins] if isinstance(plugins, str | PathLike) else list(plugins)
        self._arguments: dict[str, Any] = {
            "algo": algo,
            "transport": transport,
            "topo": topo,
            "plugins": files,
        }
        self._arguments |= {"timeout": timeout, "cache": cache}
        spec, registry = one_algorithm(algo), Registry.load([Path(file) for file in files])
        self._bound: dict[Key, Bound] = {}
        self._known: dict[object, object] = {}  # the same, as entry.c finds them
        self._tracing: Callable[[], bool] = bool
        if torch := sys.modules.get("torch"):
            self._traced = importlib.import_module("allreduce_bench.runtime.api.traced")
            self._number = self._traced.number_of(self)
            self._tracing = torch.compiler.is_dynamo_compiling
        self._calls = 0
        self._cache = cache
        self._lock: Any = threading.Lock()
        try:
            self._connection = connection = Connection.over(group, timeout)
            atexit.register(_close, weakref.ref(self))
            connection.agree(f"algo={spec}, transport={transport}, topo={topo}, cache={cache}")
            self.transport = connection.choose_transport(transport)
        except RuntimeError as error:  # how both libraries report a lost or silent peer
            raise Broken(f"the ranks could not connect: {one_line(error)}") from error
        self._lock = connection.control.thread_guard() or self._lock
        self.rank, self.ranks = connection.control.members.node, connection.control.members.ranks
        topology = load_topology(topo, self.ranks, connection.hosts)
        self._plans, self._spec = Plans(connection, registry, topology, self.transport), spec
        registry.expand([spec], topology)

    def __call__(self, data: T, op: Any = "sum") -> T:
        """Replace `data` with its sum, prod, min, max or avg over all ranks, and return it."""
        if type(op) is not str:
            op = operands.op_name(op)
        if self._tracing():
            self._traced.call(None, data, self._number, "", op)
            return data
        self._lock.acquire()  # half the cost of a `with`
        try:
            try:
                if entered := _enter(self._known, data, op):
                    bound, status = entered
                    bound.last_call = self._calls = self._calls + 1
                    if status:
                        _run(partial(bound.native.finish, status), bound.abort)
                    return data
            except BaseException as error:
                raise self._break(error, data) from error.__cause__
            count, dtype, device, address = operands.DESCRIBERS[type(data)](data)
            bound = self._call((count, dtype, device, op), data, data, address, address)
            if address and bound.native:
                # A subclass does not inherit it, since it may answer for its memory itself.
                found = bound, *bound.native.entry, vars(type(data)).get(_DLPACK)
                self._known[type(data), data.dtype, data.nbytes, op] = found  # type: ignore[attr-defined]
        finally:
            self._lock.release()
        return data

    def reduce_scatter(self, data: T, op: Any = "sum", *, out: T | None = None) -> T:
        """This rank's block of the reduction over all ranks. `data` stays as it was.

        Rank i gets the i-th of as many equal blocks as there are ranks. It goes to `out`, if given.
        """
        return self._half(REDUCE_SCATTER, data, operands.op_name(op), out)

    def allgather(self, data: T, *, out: T | None = None) -> T:
        """All ranks' `data`, in their order along the first axis. It goes to `out`, if given."""
        return self._half(ALLGATHER, data, "sum", out)

    def _half(self, kind: Kind, data: Any, op: str, out: Any) -> Any:
        if self._tracing():
            owed = data.numel() // self.ranks if kind.reduces else data.numel() * self.ranks
            out = operands.like(data, owed) if out is None else out
            self._traced.call(data, out, self._number, kind.name, op if kind.reduces else "")
            return out
        data = operands.dense(data)
        given, dtype, device, source = operands.DESCRIBERS[type(data)](data)
        if kind.reduces and given % self.ranks:
            raise InputError(f"{given} elements are not {self.ranks} equal blocks; pad the data")
        owed = given // self.ranks if kind.reduces else given * self.ranks
        out = operands.like(data, owed) if out is None else out
        *found, address = operands.DESCRIBERS[type(out)](out)
        if found != [owed, dtype, device]:
            has = "{} {} on {}".format(*found)
            raise InputError(f"out holds {has}, but the result is {owed} {dtype} on {device}")
        own = self.rank * min(given, owed) * ITEMSIZE[dtype]
        if operands.clash(*((data, out) if kind.reduces else (out, data)), own):
            data = operands.dense(data, copy=True)
            source = operands.DESCRIBERS[type(data)](data)[3]
        with self._lock:
            self._call((max(given, owed), dtype, device, op, kind.name), data, out, source, address)
        return out

    def _call(self, key: Key, data: Any, out: Any, source: int, target: int) -> Bound:
        """The addresses are 0 unless C can work on the data where it lies."""
        bound = self._bound.get(key) or self._bind(key)
        bound.last_call = self._calls = self._calls + 1
        try:
            if source and target and (native := bound.native):
                native.target.value, native.job.input = target, source
                if status := native.run():
                    _run(partial(native.finish, status), bound.abort)
            else:
                bound.reduce(data, out)
        except BaseException as error:
            raise self._break(error, data, out) from error.__cause__
        return bound

    @property
    def plans(self) -> dict[Key, str]:
        """What runs for each (length, type, device, operator) in the cache.

        A reduce-scatter's or an all-gather's key ends with that name.
        """
        return {key: bound.plan for key, bound in self._bound.items()}

    def close(self) -> None:
        """Free the plans and the connections. The group that was passed in stays usable."""
        with self._lock:
            self._evict(0)
            self._connection.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model shares its connections."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if not self._connection.is_world:
            raise Unsupported("an Allreduce can be saved only if it is over torch's default group")
        return _Loaded, (self._arguments,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self, key: Key) -> Bound:
        (count, dtype, wanted, op), kind = (
            key[:4],
            COLLECTIVES[key[4]] if len(key) == 5 else ALLREDUCE,
        )
        if ended := self._connection.ended:
            raise Broken(f"this Allreduce cannot be used: {ended}; construct a new one")
        if op not in OPS:
            raise InputError(f"op={op!r} is unknown; use one of {', '.join(OPS)}")
        reduction = Reduction(dtype, op, self.ranks, kind, in_place=kind == ALLREDUCE)
        try:
            name, binder, pieces, device = self._plans.agree(self._spec, count, reduction, wanted)
            self._evict(self._cache - 1)
            # Ranks that make different calls then use different tags, so no data gets mixed up.
            number = min({*range(len(self._bound) + 1)} - {b.number for b in self._bound.values()})
            tapes = binder.lay_out(pieces, number)
            if device == "cuda":
                bound = Bound(name, partial(_on_gpu, binder, tapes, count), None, None, number)
            else:
                # For data that cannot be reduced where it lies. Unused, it takes no RAM.
                spare = reduction.operands(count, self.rank)
                made = binder.bind(tapes, spare, binder.scratch([tapes], "cpu"))
                native = made if isinstance(made, Native) else None
                if native:
                    native.has_ended = self._connection.has_ended
                abort = binder.transport.abort if not native or native.hooks else None
                bound = Bound(name, partial(_copying, made, dtype, abort), native, abort, number)
        except (Broken, RuntimeError, MemoryError, KeyboardInterrupt) as error:
            raise self._break(error) from error.__cause__
        self._bound[key] = bound
        return bound

    def _evict(self, keep: int) -> None:
        """All ranks have made the same calls, so all drop the same plans."""
        while len(self._bound) > keep:
            self._known.clear()
            del self._bound[min(self._bound, key=lambda key: self._bound[key].last_call)]

    def _break(self, error: BaseException, *memory: object) -> BaseException:
        failure = self._connection.fail(error, *memory, *self._bound.values())
        self._evict(0)
        return failure


class _Loaded(Allreduce):
    """One that was saved. A rank may load it by itself, so it connects only when it is used."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[object, ...]:
        return _Loaded, (self._arguments,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__class__ = Allreduce  # type: ignore[assignment]
        Allreduce.__init__(self, None, **self._arguments)
        return getattr(self, name)


def _run(call: Callable[[], None], abort: Callable[[], None] | None) -> None:
    return abortable(call, abort) if abort else call()


def _copying(
    collective: Collective, dtype: str, abort: Callable[[], None] | None, data: Any, out: Any
) -> None:
    operands.load(collective.operands.input, data, dtype)
    _run(collective, abort)
    operands.store(collective.buffer, out, dtype)


def _on_gpu(binder: Binder, tapes: Tapes, count: int, data: Any, out: Any) -> None:
    """Bound anew for each call, so that a plan keeps no GPU memory.

    DDP's first bucket holds all of the gradients, and its plan stays in the cache.
    """
    scratch = binder.scratch([tapes], "cuda")
    if (given := operands.lend(data, scratch)) and (owed := operands.lend(out, scratch)):
        return binder.bind(tapes, Operands(given, owed, 0 if out is data else None), scratch)()
    collective = binder.bind(tapes, binder.reduction.operands(count, binder.index, "cuda"), scratch)
    _copying(collective, binder.reduction.dtype, None, data, out)


def _close(reference: weakref.ref[Allreduce]) -> None:
    if allreduce := reference():
        allreduce.close()
