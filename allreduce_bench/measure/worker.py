"""One node's process: it connects, binds, times and inspects, as the coordinator says."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

from allreduce_bench.backends import mpi
from allreduce_bench.control.agent import Agent
from allreduce_bench.control.channel import Channel, Message, unpack
from allreduce_bench.errors import Unsupported
from allreduce_bench.faults.beacons import Beacon
from allreduce_bench.faults.wrapper import Orders, Wrapper
from allreduce_bench.measure import validation
from allreduce_bench.measure.inputs import Inputs
from allreduce_bench.runtime.backend import Backend, Collective, Members, Reduction
from allreduce_bench.runtime.binder import Binder, Layout, Piece
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.redundant import Redundant
from allreduce_bench.system import machine

_COMMANDS = ("connect", "allocate", "prepare", "fill", "time", "inspect")
_URGENT = ("pulse", "examine", "abort")


def serve(channel: Channel, hello: Message, address: str | None = None) -> NoReturn:
    """Work until told to leave. `address` is this node's own on the measured network."""
    agent = Agent(channel)
    worker = Worker(agent, address or channel.socket.getsockname()[0])
    facts = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "beacon": worker.beacon.address,
        "affinity": machine.affinity(),
        "quota": machine.cpu_quota(),
        "memory": machine.memory(),
        "cpu": machine.cpu_model(),
    }
    channel.send(hello=facts | hello)
    commands, urgent = ({n: getattr(worker, n) for n in names} for names in (_COMMANDS, _URGENT))
    agent.serve(commands, urgent, _leave)


def _leave(code: int) -> NoReturn:
    if "mpi4py.MPI" in sys.modules and mpi.load().Is_initialized():
        mpi.load().Finalize()
    sys.stderr.flush()
    os._exit(code)  # libraries' destructors can hang or abort after a broken call


class Worker:
    _backend: Backend
    _binder: Binder
    _inputs: Inputs
    _buffer: Buffer

    def __init__(self, agent: Agent, address: str) -> None:
        self.beacon = Beacon(address)
        self._agent, self._address = agent, address
        self._backends: list[Backend] = []  # the first, then one for each copy
        self._retired: list[Backend] = []  # destroying a broken group can hang
        self._world: Any = None
        self._cores = machine.affinity()
        self._source: Buffer | None = None
        self._collectives: dict[int, Collective] = {}
        self._untaped: set[int] = set()
        self._running: Collective | None = None
        self._wrap(Orders())

    # Setting up

    def connect(
        self, backend: str, members: Message, gpu: int | None, launched: int, threads: bool
    ) -> str | None:
        """Form a new group; returns its library. Under MPI, processes outside it take part too."""
        self._collectives.clear()
        self._running = None
        machine.confine(self._cores)  # the new group's threads inherit this
        self._retired += self._backends
        self._backends = []
        formed = replace(Members(**members), nodes=tuple(members["nodes"]))
        if gpu is not None:
            import torch

            torch.cuda.set_device(gpu)
        if backend == "mpi":
            self._world = self._world or mpi.initialize(launched, threads)
            if self._retired and mpi.tolerant():
                self._world = self._world.Shrink()
            comm = self._world.Split(formed.node in formed.nodes, formed.node)
            if formed.node not in formed.nodes:
                return None
            if gpu is not None:
                mpi.require_cuda()
            if mpi.tolerant() and not self._retired:
                mpi.preconnect(comm)
            self._backend = mpi.Mpi(formed, comm)
        elif backend == "nccl":
            from allreduce_bench.backends.nccl import Nccl

            self._backend = Nccl.connect(formed, self._agent, self._address)
        else:
            from allreduce_bench.backends.gloo import Gloo

            machine.forgo_preemption()
            self._backend = Gloo.connect(formed, self._agent)
        self._backends = [self._backend]
        return self._backend.library

    def allocate(self, inputs: Message, device: str, restores: bool, **how: Any) -> None:
        """Make the buffers of one size. `how` holds the fields of a `Binder`."""
        self._collectives.clear()
        self._buffer, self._source = Buffer.allocate(0), None
        if device == "cuda":  # collectives form cycles, which would hold the last size's memory
            gc.collect()
        self._inputs = Inputs(**inputs)
        reduction = Reduction(inputs["dtype"], inputs["op"], self._backend.members.ranks)
        self._binder = Binder(self._backend, reduction, **how)
        members, local = self._backend.members, list(self._binder.shared or ())
        if local and not members.oversubscribed and len(self._cores) >= len(local):
            # Ranks that spin must not wake on one core. MPI launchers bind them for that reason.
            machine.confine([self._cores[local.index(members.node)]])
        else:
            machine.confine(self._cores)
        self._buffer = Buffer.allocate(inputs["count"] * reduction.itemsize, device)
        if restores and not members.is_helper:
            self._source = Buffer.allocate(self._buffer.size, device)

    def prepare(
        self, cases: list[Any], barrier: Any, graphs: bool, orders: Message
    ) -> dict[int, str]:
        """Bind each case: None for `vendor`, else its copies' pieces. Returns the refusals."""
        self._wrap(Orders(**orders))
        self._collectives.clear()
        self._barrier = self._make_barrier(barrier)
        self._untaped = {n for n, case in enumerate(cases) if not case or not case[0]}
        wrap = partial(self._wrapper.wrap, itemsize=self._binder.reduction.itemsize)
        layouts, refusals = {}, {}
        for number, case in enumerate(cases):
            try:
                layouts[number] = [self._binder.lay_out(_pieces(c), wrap) for c in case or ()]
            except Unsupported as error:
                refusals[number] = str(error)
        single = [copies[0] for copies in layouts.values() if len(copies) == 1]
        scratch = self._binder.scratch(single, self._buffer.device)
        for number, copies in layouts.items():
            try:
                if copies or not self._backend.members.is_helper:
                    self._collectives[number] = self._bind(copies, scratch, graphs)
            except Unsupported as error:
                refusals[number] = str(error)
        return refusals

    def _bind(self, copies: list[Layout], scratch: Buffer, graphs: bool) -> Collective:
        buffer = self._buffer
        if len(copies) > 1:
            while len(self._backends) <= len(copies):
                self._backends.append(self._backend.duplicate())
            binders = [replace(self._binder, backend=backend) for backend in self._backends[1:]]
            alternatives = [
                b.bind(c, Buffer.allocate(buffer.size), b.scratch([c], "cpu"))
                for b, c in zip(binders, copies)
            ]
            return Redundant(buffer, alternatives)
        if copies:
            collective = self._binder.bind(copies[0], buffer, scratch)
        else:
            collective = self._backend.vendor(buffer, self._binder.reduction)
        if graphs and not any(layout.hosted for layout in copies):
            from allreduce_bench.runtime.cuda import Graphed

            return Graphed(collective)
        return collective

    def _make_barrier(self, kind: Any) -> Callable[[], None] | None:
        """`kind` is "library", "control", or the pieces of an allreduce of one element."""
        members = self._backend.members
        if not isinstance(kind, str):
            binder = Binder(self._backend, Reduction("int64", "sum", members.ranks), members.nodes)
            token = Buffer.allocate(8)
            barrier: Callable[[], None] = binder.bind(binder.lay_out(_pieces(kind)), token, token)
        elif kind == "library":
            barrier = self._backend.barrier()
        else:
            barrier = partial(self._agent.request, meet=members.ranks)
        return None if members.is_helper else barrier

    def _wrap(self, orders: Orders) -> None:
        def die() -> None:
            self._agent.channel.send(closed=True)
            if not mpi.tolerant():  # a dead process revokes nothing
                self._abort_backends()

        self._wrapper = wrapper = Wrapper(orders, partial(self._agent.request, strike=True), die)
        self._agent.muted = lambda: wrapper.silent

    # Running

    def fill(self, pattern: str | None) -> None:
        """Set the input of the calls to come; None for zeros, which cannot overflow."""
        if pattern is None:
            self._buffer.zero()
            return
        self._inputs = replace(self._inputs, pattern=pattern)
        if not self._backend.members.is_helper:
            self._inputs.fill(self._source or self._buffer, self._backend.members.node)

    def time(self, case: int, samples: int, calls: int) -> Message:
        self._running = collective = self._collectives[case]
        barrier, wrapper = self._barrier, self._wrapper

        def barrier_then_faults() -> None:
            if barrier:
                barrier()
            wrapper.arrive(taped=case not in self._untaped)

        orders = wrapper.orders
        entry = barrier_then_faults if orders.delay or orders.trigger or orders.stop else barrier
        seconds = collective.time(samples, calls, entry, self._source)
        wrapper.leave(self._buffer)
        self._running = None
        stalled = isinstance(collective, Redundant) and collective.stalled
        return {"seconds": seconds, "stalled": stalled}

    def inspect(self, whole: bool) -> Message:
        """Check this rank's share of its result against the reference, or the `whole` of it."""
        members, blocks = self._backend.members, self._inputs.blocks
        share = blocks if whole else blocks[members.index[members.node] :: members.ranks]
        ranks = members.nodes[: members.ranks]
        return asdict(validation.inspect(self._inputs, ranks, self._buffer, share))

    # Answered at once, on the agent's own thread

    def pulse(self) -> None:
        pass

    def examine(self, node: int, peers: list[Any], serial: int) -> Message | None:
        self._wrapper.overdue()
        if self._wrapper.silent:
            return None
        heard = self.beacon.listen(node, {peer: tuple(at) for peer, at in peers}, serial)
        running = self._running
        return {
            "heard": sorted(heard - set(self._wrapper.orders.dark)),
            "busy": self._agent.busy,
            "awaited": running.awaited if running else None,
        }

    def abort(self) -> None:
        self._wrapper.release()
        # MPI's waits do end, and it must be finalised by the thread that started it.
        self._agent.abort(stuck=self._running is not None and self._world is None)
        self._abort_backends()

    def _abort_backends(self) -> None:
        # On threads of their own, since an abort can hang as well.
        for backend in self._backends:
            threading.Thread(target=backend.abort, daemon=True).start()


def _pieces(packed: list[Any]) -> list[Piece]:
    return [Piece(unpack(table), count, passes) for table, count, passes in packed]
