"""`Allreduce`: a thin adapter from arrays and tensors to a communicator."""

import contextlib
import ctypes
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    COLLECTIVES,
    REDUCE,
    REDUCE_SCATTER,
    Kind,
)
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import InputError, Unsupported, one_line
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.api import groups, operands
from allreduce_bench.runtime.api.on_gpu import OnGpu
from allreduce_bench.runtime.api.uneven import UnevenAlltoall, block_lengths, checked_splits
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.choosing import require_known
from allreduce_bench.runtime.collective import Broken, Direct, Reduction
from allreduce_bench.runtime.communicator import BoundPlan
from allreduce_bench.runtime.descriptions import describe, describe_move
from allreduce_bench.runtime.hosts import Placement
from allreduce_bench.runtime.joining import Joined, join
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Call, Description
from allreduce_bench.runtime.planning import STABLE, Planner, one_algorithm
from allreduce_bench.runtime.stats import MEETING
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.specs import Spec
from allreduce_bench.topology.load import load_topology

T = TypeVar("T")
MAX_TIMEOUT = 7 * 24 * 3600
_DLPACK = "__dlpack_c_exchange_api__"
_AUTO = Spec("auto")


def _no_short_cut(known: object, data: object, op: object) -> None:
    """Return None, so that the call takes the slower path through Python.

    This replaces the fast path in entry.c where that was not built, as it needs Python's headers.
    """


_enter: Callable[..., Any] = _no_short_cut
with contextlib.suppress(ImportError):
    _enter = importlib.import_module("allreduce_bench.runtime.api._entry").enter


class Key(NamedTuple):
    """A key identifies the calls that one cached plan serves."""

    length: int  # elements in the whole vector
    dtype: str
    device: str
    op: str
    collective: str
    root: int | None = None


_BARRIER = Key(0, "uint8", "cpu", "sum", BARRIER.name)


@dataclass(slots=True, eq=False)
class _Entry:
    """An entry holds what is cached for one key: the plan, a reusable `Call` and spare memory."""

    key: Key
    reduction: Reduction
    count: int  # the vector's length, in bytes if the plan only moves bytes, or else in elements
    library: type[Transport]  # the transport class that carries the data
    call: Call
    # Host memory for data that must be copied to be reduced. It takes no RAM until it is used.
    spare: Operands | None
    plan: BoundPlan | None = None
    last_use: int = 0
    # Whether the plan's moves name the input and the output separately. Such a plan gives the right
    # result only if those two buffers do not overlap.
    names_buffers: bool = False


class Allreduce:
    """Reduces torch tensors and numpy arrays in place, across the ranks of `group`.

    The methods `reduce_scatter` and `allgather` run the two halves of an allreduce separately.
    `broadcast`, `reduce`, `alltoall` and `barrier` run the collectives of those names.

    `group` is a torch process group (default: the world), a DeviceMesh of one dimension, or an
    mpi4py communicator. All ranks of the group must construct their `Allreduce` together, and then
    make the same calls in the same order.

    `algo`, `topo`, `plugins` and `transport` mean the same as the flags of `arb run`. The default
    algorithm is `stable`. It is `auto` for data on a GPU, or if `topo` is given. The default
    transport is the fastest that works. No single wait lasts more than `timeout` seconds. Each
    combination of length, type, device, operator, collective and root needs its own plan, and
    `cache` says how many recently used plans are kept.
    """

    def __init__(
        self,
        group: Any = None,
        algo: str | None = None,
        *,
        transport: str | None = None,
        topo: str | PathLike[str] | None = None,
        plugins: Iterable[str | PathLike[str]] = (),
        timeout: float = 600.0,
        cache: int = 64,
    ) -> None:
        require_known(transport, "transport")
        _check_timeout(timeout)
        if not isinstance(cache, int) or cache < 1:
            raise InputError(f"cache={cache!r}: give a number of plans, 1 or more")
        files = [plugins] if isinstance(plugins, str | PathLike) else list(plugins)
        self._arguments: dict[str, Any] = {
            "algo": algo,
            "transport": transport,
            "topo": None if topo is None else fspath(topo),
            "plugins": files,
            "timeout": timeout,
            "cache": cache,
        }
        self._spec = None if algo is None else one_algorithm(algo)
        self._registry = Registry.load([Path(file) for file in files])
        self._entries: dict[Key, _Entry] = {}
        self._known: dict[object, object] = {}  # the entries again, under entry.c's keys
        self._uses = 0
        self._tracing: Callable[[], bool] = bool
        if torch := sys.modules.get("torch"):
            self._traced = importlib.import_module("allreduce_bench.runtime.api.traced")
            self._number = self._traced.number_of(self)
            self._tracing = torch.compiler.is_dynamo_compiling
        self._connect(groups.resolve(group), timeout)

    def _connect(self, group: groups.UsersGroup, timeout: float) -> None:
        self._group, asked = group, self._arguments["transport"]
        try:
            control = group.connect(timeout)
            self.rank, self.ranks = control.members.node, control.members.ranks
            joined = join(control, self._settle, asked, group.is_first_rank)
        except RuntimeError as error:  # how both libraries report a lost or silent peer
            raise Broken(f"the ranks could not connect: {one_line(error)}") from error
        self._joined = joined
        self._communicator, self.transport = joined.communicator, joined.transport
        self._planner = Planner(joined, self._registry, self._topology)
        self._uneven: UnevenAlltoall | None = None  # made on first use
        self._lock: Any = control.thread_guard() or threading.RLock()
        self._communicator.at_release(self._known.clear)
        self._communicator.at_release(self._entries.clear)
        weakref.finalize(self, _dropped, joined, self._entries, self._known)

    def _settle(self, placement: Placement) -> str:
        """Load the topology, and return as text the arguments that must be equal on all ranks."""
        given = self._arguments
        self._topology = load_topology(given["topo"] or "full", self.ranks, placement.runs)
        self._registry.expand([self._spec or STABLE], self._topology)
        shared = {"algo": self._spec} | {n: given[n] for n in ("transport", "topo", "cache")}
        return ", ".join(f"{name}={value}" for name, value in shared.items())

    # Calls

    def __call__(self, data: T, op: Any = "sum") -> T:
        """Replace `data` with its sum, prod, min, max or avg over all ranks, and return it."""
        if type(op) is not str:
            op = operands.op_name(op)
        if self._tracing():
            self._traced.call(None, data, self._number, "", op)
            return data
        with self._lock:
            try:
                if entered := _enter(self._known, data, op):
                    entry, status = entered
                    entry.last_use = self._uses = self._uses + 1
                    if status:
                        self._communicator.complete(entry.call, status)
                    return data
                count, dtype, device, address = operands.DESCRIBERS[type(data)](data)
                key = Key(count, dtype, device, op, ALLREDUCE.name)
                entry = self._call(key, data, data, address, address)
                if address and entry.call.job:
                    self._remember(entry, data, op)
            except BaseException as error:
                self._give_up_unless_refused(error, data)
                raise
        return data

    def reduce_scatter(self, data: T, op: Any = "sum", *, out: T | None = None) -> T:
        """Reduce `data` over all ranks, and return this rank's block of the result.

        The result is cut into one equal block for each rank, and rank i gets block i. The block is
        written to `out`, if that is given. `data` is not changed, unless `out` overlaps it.
        """
        return self._half(REDUCE_SCATTER, data, operands.op_name(op), out)

    def allgather(self, data: T, *, out: T | None = None) -> T:
        """Return the `data` of all ranks, concatenated in rank order along the first axis.

        The result is written to `out`, if that is given.
        """
        return self._half(ALLGATHER, data, "sum", out)

    def broadcast(self, data: T, *, root: int = 0) -> T:
        """Overwrite `data` with the `data` of the rank `root`, and return `data`.

        The elements may have any type that is plain bytes, such as bool or complex.
        """
        return self._rooted(BROADCAST, data, "sum", root)

    def reduce(self, data: T, op: Any = "sum", *, root: int = 0) -> T:
        """On the rank `root`, replace `data` with its reduction over all ranks. Return `data`.

        The other ranks' `data` is not changed.
        """
        return self._rooted(REDUCE, data, operands.op_name(op), root)

    def alltoall(
        self,
        data: T,
        *,
        out: T | None = None,
        splits: Sequence[int] | None = None,
        out_splits: Sequence[int] | None = None,
    ) -> T:
        """Send block i of `data` to rank i, and return the blocks that arrive, in rank order.

        The elements may have any type that is plain bytes, such as bool or complex. By default all
        blocks are equally long. For uneven blocks, every rank gives two lists: `splits[i]` is the
        number of rows that it sends to rank i, and `out_splits[i]` is the number of rows that it
        receives from rank i. The result is written to `out`, if that is given.
        """
        if (splits is None) != (out_splits is None):
            raise InputError("give both splits and out_splits, or neither")
        if self._tracing():
            out = self._result_of_alltoall(data, out_splits) if out is None else out
            self._traced.alltoall(data, out, self._number, splits, out_splits)
            return out
        with self._lock:
            try:
                return self._run_alltoall(data, out, splits, out_splits)
            except BaseException as error:
                self._give_up_unless_refused(error, data, out)
                raise

    def barrier(self) -> None:
        """Wait until every rank of the group has called `barrier`."""
        with self._lock:
            try:
                self._call(_BARRIER, None, None, 0, 0)
            except BaseException as error:
                self._give_up_unless_refused(error)
                raise

    def _half(self, kind: Kind, data: Any, op: str, out: Any) -> Any:
        if self._tracing():
            owed = data.numel() // self.ranks if kind.reduces else data.numel() * self.ranks
            out = operands.like(data, owed) if out is None else out
            self._traced.call(data, out, self._number, kind.name, op if kind.reduces else "")
            return out
        with self._lock:
            try:
                return self._run_half(kind, data, op, out)
            except BaseException as error:
                self._give_up_unless_refused(error, data, out)
                raise

    def _run_half(self, kind: Kind, data: Any, op: str, out: Any) -> Any:
        data = operands.dense(data)
        given, dtype, device, source = operands.DESCRIBERS[type(data)](data)
        if kind.reduces and given % self.ranks:
            raise InputError(f"{given} elements are not {self.ranks} equal blocks; pad the data")
        owed = given // self.ranks if kind.reduces else given * self.ranks
        out = operands.like(data, owed) if out is None else out
        *found, target = operands.DESCRIBERS[type(out)](out)
        if found != [owed, dtype, device]:
            has = "{} {} on {}".format(*found)
            raise InputError(f"out holds {has}, but the result is {owed} {dtype} on {device}")
        own = self.rank * min(given, owed) * ITEMSIZE[dtype]
        whole, block = (data, out) if kind.reduces else (out, data)
        key = Key(max(given, owed), dtype, device, op, kind.name)
        entry = self._entries.get(key)
        # A plan that has not been made yet might need an input and an output that do not overlap.
        runs_in_place = entry is not None and not entry.names_buffers
        if operands.clash(whole, block, own) if runs_in_place else operands.overlap(whole, block):
            data = operands.dense(data, copy=True)
            source = operands.DESCRIBERS[type(data)](data)[3]
        self._call(key, data, out, source, target)
        return out

    def _rooted(self, kind: Kind, data: T, op: str, root: int) -> T:
        if not (isinstance(root, Integral) and 0 <= root < self.ranks):
            raise InputError(f"root={root!r}: give a rank of the group, from 0 to {self.ranks - 1}")
        if self._tracing():
            self._traced.rooted(data, self._number, kind.name, op, root)
            return data
        with self._lock:
            try:
                if entered := _enter(self._known, data, (kind.name, op, root)):
                    self._complete(*entered)
                elif kind.reduces:
                    self._run_reduce(data, op, int(root))
                else:
                    self._run_broadcast(data, int(root))
            except BaseException as error:
                self._give_up_unless_refused(error, data)
                raise
        return data

    def _complete(self, entry: _Entry, status: int) -> None:
        """Finish a call that the fast path in entry.c has begun."""
        entry.last_use = self._uses = self._uses + 1
        if status:
            self._communicator.complete(entry.call, status)

    def _run_reduce(self, data: Any, op: str, root: int) -> None:
        own = data if self.rank == root else operands.dense(data)
        count, dtype, device, address = operands.DESCRIBERS[type(own)](own)
        key = Key(count, dtype, device, op, REDUCE.name, root)
        entry = self._call(key, own, own, address, address)
        if address and entry.call.job:
            self._remember(entry, data, (REDUCE.name, op, root))

    def _run_broadcast(self, data: Any, root: int) -> None:
        own = operands.Bytes(data, is_written=self.rank != root)
        key = Key(own.count, own.dtype, own.device, "sum", BROADCAST.name, root)
        entry = self._call(key, own.flat, own.flat, own.address, own.address, own.itemsize)
        if self.rank != root:
            own.write_back()
        if own.address and entry.call.job and own.dtype in ITEMSIZE:  # entry.c knows no other types
            self._remember(entry, data, (BROADCAST.name, "sum", root))

    def _run_alltoall(self, data: Any, out: Any, splits: Any, out_splits: Any) -> Any:
        data = operands.dense(data)
        if out is None:
            out = self._result_of_alltoall(data, out_splits)
        owed = operands.Bytes(out, is_written=True)
        given = operands.Bytes(data, is_written=False, apart_from=owed.flat)
        if (owed.dtype, owed.device) != (given.dtype, given.device):
            raise InputError(
                f"out holds {owed.dtype} on {owed.device}, "
                f"but the result is {given.dtype} on {given.device}"
            )
        if splits is None:
            self._exchange_even_blocks(given, owed)
        else:
            lengths = block_lengths(data, splits, self.ranks, "splits")
            lengths += block_lengths(out, out_splits, self.ranks, "out_splits")
            self._exchange_uneven_blocks(given, owed, lengths)
        owed.write_back()
        return out

    def _result_of_alltoall(self, data: Any, out_splits: Any) -> Any:
        if out_splits is None:
            return operands.with_rows(data, data.shape[0] if data.shape else 1)
        return operands.with_rows(data, sum(checked_splits(out_splits, self.ranks, "out_splits")))

    def _exchange_even_blocks(self, given: operands.Bytes, owed: operands.Bytes) -> None:
        if given.count % self.ranks:
            raise InputError(
                f"{given.count} elements are not {self.ranks} equal blocks; "
                "pad the data, or give splits"
            )
        if owed.count != given.count:
            raise InputError(f"out holds {owed.count} elements, but the result has {given.count}")
        key = Key(given.count, given.dtype, given.device, "sum", ALLTOALL.name)
        self._call(key, given.flat, owed.flat, given.address, owed.address, given.itemsize)

    def _exchange_uneven_blocks(
        self, given: operands.Bytes, owed: operands.Bytes, lengths: list[int]
    ) -> None:
        self._uneven = self._uneven or UnevenAlltoall(self._planner)
        library = self._group.libraries[given.device]
        self._uneven(given, owed, lengths, library, partial(self._transport_of, library))

    def _call(
        self, key: Key, data: Any, out: Any, source: int, target: int, itemsize: int = 0
    ) -> _Entry:
        """Run one collective from `data` into `out`, and return the cache entry that it used.

        `source` and `target` are the addresses of `data` and `out`. An address is 0 if the C core
        cannot use that memory directly, as with a strided array or a GPU tensor. If `itemsize` is
        not 0, `data` and `out` are byte views of elements that have `itemsize` bytes each.
        """
        communicator = self._communicator
        entry = self._entries.get(key) or self._new_entry(key, itemsize)
        entry.last_use = self._uses = self._uses + 1
        spare = entry.spare
        is_copied = spare is not None and not (source and target and communicator.is_native)
        if spare and is_copied:
            operands.load(spare.input, data, entry.reduction.dtype)
            source, target = spare.input.address, spare.output.address
        if not key.length:
            source = target = 0
        try:
            communicator.run(entry.call, source, target, partial(self._in_turn, entry, data, out))
        except BaseException:  # the buffers may be temporary copies, which nothing else keeps alive
            communicator.transport.keep_for_late_messages((data, out))
            raise
        if spare and is_copied:
            operands.store(spare.output, out, entry.reduction.dtype)
        return entry

    def _remember(self, entry: _Entry, data: Any, op: Hashable) -> None:
        """Register `entry` with the fast path in entry.c, for later calls like this one.

        A later call matches if its data has the same class, dtype and size, and it has the same
        `op`. For a broadcast or a reduce, `op` is the tuple (collective, operator, root).
        """
        run = ctypes.cast(binding.core().arb_run, ctypes.c_void_p).value
        # A subclass does not inherit the DLPack interface, since it may manage its own memory.
        found = entry, run, ctypes.addressof(entry.call), vars(type(data)).get(_DLPACK)
        self._known[type(data), data.dtype, data.nbytes, op] = found

    def _give_up_unless_refused(self, error: BaseException, *memory: object) -> None:
        """Fail and close the group after `error`, unless the error only refused bad input.

        After any other error, this rank cannot tell whether it is still at the same call as the
        other ranks. `memory` is kept alive if messages may still arrive in it.
        """
        communicator = self._communicator
        if isinstance(error, InputError) and communicator.queue.failure is None:
            return
        communicator.transport.keep_for_late_messages(memory)
        communicator.abort(f"left a call with {type(error).__name__}")
        communicator.close()

    # Plans

    def _new_entry(self, key: Key, itemsize: int) -> _Entry:
        """Return a cache entry for the calls that `key` describes. The entry has no plan yet.

        If `itemsize` is not 0, the call only moves elements of that size, so it is planned as a
        call on bytes.
        """
        if key.op not in OPS:
            raise InputError(f"op={key.op!r} is unknown; use one of {', '.join(OPS)}")
        kind, library = COLLECTIVES[key.collective], self._group.libraries[key.device]
        if isinstance(kind, Rooted) and key.root is not None:
            kind = replace(kind, root=key.root)
        dtype, count = ("uint8", key.length * itemsize) if itemsize else (key.dtype, key.length)
        reduction = Reduction(dtype, key.op, self.ranks, kind, in_place=not kind.in_blocks)
        if itemsize:
            description = describe_move(kind, key.dtype, itemsize, key.length, key.device == "cpu")
        elif kind.has_data:
            description = describe(reduction, key.length, detail=key.device != "cpu")
        else:
            description = Description(kind.name.encode(), root=-1)
        is_on_gpu = library.devices[0] == "cuda"  # then it needs the caller's device and stream
        call = self._communicator.new_call(description, on_caller=is_on_gpu)
        call.is_new = True
        spare = None if is_on_gpu else reduction.operands(count, self.rank)
        return _Entry(key, reduction, count, library, call, spare)

    def _in_turn(self, entry: _Entry, data: Any, out: Any, call: Call) -> None:
        """Plan `call` if it has no plan yet, and then run it.

        The communicator calls this when the call is at the head of the queue, and the C core cannot
        run it alone.
        """
        if entry.plan is None:
            plan = self._plan(entry, call)
            self._evict(self._arguments["cache"] - 1)
            entry.plan, entry.call.is_new = plan, False
            self._entries[entry.key], self._communicator.plans[entry.key] = entry, plan
            self._communicator.assign(entry.call, plan)
        collective = entry.plan.collective
        if isinstance(collective, OnGpu):
            collective.reduce(data, out)
        else:
            self._communicator.execute(call, collective)

    def _plan(self, entry: _Entry, call: Call) -> BoundPlan:
        planner, length = self._planner, entry.count
        if entry.spare and not length:
            return planner.bind_meeting(call)
        if entry.key == _BARRIER:
            # The barrier is a `gather`, which blocks the CPU. A schedule's messages would not do on
            # NCCL, where they block only the GPU's stream.
            planner.require_same_call(call)
            gather = partial(self._communicator.transport.gather, None)
            meeting = Direct(entry.reduction.operands(0, self.rank), gather)
            return self._communicator.register(MEETING, meeting)
        is_free_to_choose = entry.key.device != "cpu" or self._arguments["topo"] is not None
        spec = self._spec or (_AUTO if is_free_to_choose else STABLE)
        agreed = planner.agree(call, spec, length, entry.reduction, entry.library)
        entry.names_buffers = any(piece.names_buffers for piece in agreed.pieces)
        if entry.spare:
            return planner.bind_on_host(agreed, entry.spare)
        binder = planner.binder(agreed, self._transport_of(entry.library))
        on_gpu = OnGpu(binder, binder.lay_out(agreed.pieces), length)
        return self._communicator.register(agreed.name, on_gpu)

    def _transport_of(self, library: type[Transport]) -> Transport:
        """Return this group's transport of the class `library`, and connect it on first use."""
        transports = self._communicator.transports
        for transport in transports:
            if isinstance(transport, library):
                return transport
        transports.append(library.adopt(self._group.handle, self.timeout))
        return transports[-1]

    def _evict(self, keep: int) -> None:
        """Drop the least recently used plans until at most `keep` are left.

        All ranks have made the same calls, so all drop the same plans.
        """
        while len(self._entries) > keep:
            oldest = min(self._entries, key=lambda key: self._entries[key].last_use)
            self._known.clear()
            del self._entries[oldest], self._communicator.plans[oldest]

    @property
    def plans(self) -> dict[tuple[Any, ...], str]:
        """The name of each cached plan, by (length, type, device, operator, collective).

        The key of a broadcast or a reduce ends with the root, as a sixth item.
        """
        return {
            key[:-1] if key.root is None else key[:]: entry.plan.name
            for key, entry in self._entries.items()
            if entry.plan
        }

    # The life of the group

    @property
    def timeout(self) -> float:
        """Seconds that any one wait may last. A rank may set this without the other ranks."""
        return self._communicator.transport.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        _check_timeout(seconds)
        self._arguments["timeout"] = seconds
        self._communicator.set_timeout(seconds)

    def abort(self) -> None:
        """End the call in progress with an error, on all ranks. Any thread may call this."""
        self._communicator.abort()
        with contextlib.suppress(Unsupported):  # MPI's thread level forbids this thread
            if self._lock.acquire(blocking=False):  # if a call is running, its thread closes
                try:
                    self._communicator.close()
                finally:
                    self._lock.release()

    def close(self) -> None:
        """Free the plans and the connections. The group that was passed in stays usable."""
        with self._lock:
            self._joined.close()

    def lost_ranks(self) -> list[int]:
        """After an error, return the ranks that are gone. All survivors get the same answer.

        Every survivor must call either this method or `shrink`. The call makes the group fail, if
        it has not failed yet.
        """
        if not self._group.can_shrink:
            raise Unsupported("only an Allreduce over a torch group can outlive a lost rank")
        return self._joined.lost_ranks()

    def shrink(self, *, topo: str | PathLike[str] | None = None) -> "Allreduce":
        """After an error, close this `Allreduce` and return a new one among the surviving ranks.

        The survivors keep their order, and are numbered from 0 again. The new object has the same
        arguments as this one, except for the topology. If you need a topology, pass a `topo` that
        describes the survivors.
        """
        lost = self.lost_ranks()
        if self.rank in lost:
            raise Broken(f"rank {self.rank} is among the lost ranks {lost}, so it cannot go on")

        def connect(kept: list[int], store: Any) -> Allreduce:
            group = self._group.among(kept.index(self.rank), len(kept), store)
            arguments: dict[str, Any] = self._arguments | {"topo": topo}
            return Allreduce(group, **arguments)

        shrunken = self._joined.losses.regroup(lost, connect)
        self.close()
        return shrunken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Return this same object, so that a deep copy of a model shares the connections."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if not self._group.is_world:
            raise Unsupported("an Allreduce can be saved only if it is over torch's default group")
        return _Loaded, (self._arguments,)


class _Loaded(Allreduce):
    """This is an unpickled `Allreduce`, which connects when it is first used.

    It cannot connect while it is loaded, because one rank may load it without the others.
    """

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


def _dropped(joined: Joined, *caches: dict[Any, Any]) -> None:
    """Free the resources of an `Allreduce` that has been garbage collected.

    This may run on any thread, so it must not call MPI.
    """
    communicator = joined.communicator
    if communicator.has_threads or communicator.is_forked:
        joined.close()
        return
    joined.losses.close()
    communicator.forget_plans()  # MPI may forbid this thread, so MPI's resources stay until exit
    for cache in caches:
        cache.clear()


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0.001 <= timeout <= MAX_TIMEOUT:
        raise InputError(f"timeout={timeout!r}: give seconds, from 0.001 to {MAX_TIMEOUT}")
