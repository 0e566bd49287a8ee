"""The worker is the process of one node. It carries out the coordinator's commands."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.cluster.control.agent import Agent
from allreduce_bench.bench.cluster.control.channel import Channel
from allreduce_bench.bench.cluster.control.messages import Beat, Closed, Hello, Launched
from allreduce_bench.bench.cluster.interfaces import Interface, hang_up, holding
from allreduce_bench.bench.faults.beacons import Beacon
from allreduce_bench.bench.faults.pauses import Pauses
from allreduce_bench.bench.faults.spec import FAULTS  # noqa: F401  (commands hold them)
from allreduce_bench.bench.faults.wrapper import Wrapper
from allreduce_bench.bench.measure import patterns
from allreduce_bench.bench.measure.batch import Batch
from allreduce_bench.bench.measure.class_plans import ClassPlans
from allreduce_bench.bench.measure.commands import (
    Bind,
    Call,
    Compile,
    EnterLate,
    Examine,
    Exchange,
    Force,
    Join,
    LoadBatch,
    Meeting,
    Program,
    Spans,
    State,
    Time,
    Times,
    Trace,
    Usage,
    Vendor,
)
from allreduce_bench.bench.measure.redundant import Redundant
from allreduce_bench.bench.measure.sequence import InOrder
from allreduce_bench.bench.measure.workspace import Workspace
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.timeline import CALL, Span
from allreduce_bench.plan.meeting import meeting
from allreduce_bench.plan.planner import Part
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.plan.program import Choice, compile_for
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.addresses import LOOPBACK, address_across_hosts
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction
from allreduce_bench.runtime.communicator import Communicator, Queued
from allreduce_bench.runtime.descriptions import describe
from allreduce_bench.runtime.hosts import HostView
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.recording import Recording
from allreduce_bench.runtime.tape.layout import Tapes
from allreduce_bench.runtime.transports.tcp import Sockets
from allreduce_bench.schedule.tape import Envelope, Hook, Tape


def serve(
    channel: Channel,
    rank: int,
    networks: Sequence[Interface] = (),
    address: str | None = None,
    launched: Launched | None = None,
    plugins: tuple[Plugin, ...] | None = None,
    beat: Beat | None = None,
) -> NoReturn:
    """Run this process as a worker: carry out the coordinator's commands until told to exit.

    `address` is this node's address on the emulated network. The node opens a UDP socket for
    beacons (reachability probes) on each of `networks`, or only on its own address if there are
    none. If `plugins` is given, the worker uses these and ignores plugin code from the coordinator.
    """
    # A forked worker inherits all its parent's objects. If the garbage collector scanned them, it
    # would copy their memory, and keep the worker from answering for as long as that takes.
    gc.freeze()
    _warm_up_malloc()
    agent = Agent(channel, beat)
    address = address or channel.socket.getsockname()[0]
    worker = Worker(agent, [*networks] or [Interface(machine.loopback(), address)], plugins)
    channel.send(
        Hello(rank, os.getpid(), address, worker.beacon.endpoints, HostView.here(), launched)
    )
    agent.serve(worker, _leave)


def _warm_up_malloc() -> None:
    """Allocate and free one large block, so that glibc keeps such blocks for reuse from now on.

    Until a process has freed such a block, glibc returns large blocks to the system. A library
    whose collective allocates temporary buffers would then take page faults in every call or in
    none, depending on which cases ran before.
    """
    np.empty(31 << 20, np.uint8)  # glibc adapts to blocks of up to 32 MiB


def _leave(code: int) -> NoReturn:
    for backend in BACKENDS.values():
        backend.finish()
    sys.stderr.flush()
    os._exit(code)  # libraries' destructors can hang or abort after a broken call


class Worker:
    """One node's state. Its public methods carry out the commands that commands.py describes."""

    _backend: Backend
    _communicator: Communicator  # over that backend, for every call of one of our schedules
    _joined: Join  # the command that formed the group

    def __init__(
        self, agent: Agent, interfaces: list[Interface], plugins: tuple[Plugin, ...] | None
    ) -> None:
        self.beacon = Beacon(interfaces)
        self._agent, self._interfaces, self._plugins = agent, interfaces, plugins
        self._registry: Registry | None = None
        self._backends: list[Backend] = []  # the main backend, then one for each redundant copy
        self._retired: list[Backend] = []  # destroying a broken group can hang
        self._cores = machine.affinity()
        self._splits: dict[object, Backend] = {}  # by their groups
        self.workspaces: list[Workspace] = []
        self._class_plans = ClassPlans()
        self.order: tuple[int, ...] = ()
        self.batch: Batch | None = None
        self._pauses: Pauses | None = None
        self._running: Collective | None = None
        self._joining: Join | None = None
        self._wrapper: Wrapper | None = None
        self._rehearsing = False
        agent.muted = lambda: bool(self._wrapper and self._wrapper.silent)
        agent.progress = lambda: bool(self._backends) and self._backend.transport.progress()

    @property
    def _connections(self) -> list[Backend]:
        return [*self._backends, *self._splits.values()]

    # Preparing

    def join(self, command: Join) -> str:
        self.workspaces.clear()
        self._class_plans = ClassPlans()
        self._running, self._wrapper, self._needs = None, None, command.needs
        self._rehearsing = False
        machine.confine(self._cores)  # the new group's threads inherit this
        for retired in self._connections:
            retired.transport.drop_sockets()
        self._retired += self._connections
        self._backends, self._splits = [], {}
        plugins = command.plugins if self._plugins is None else self._plugins
        self._registry = self._registry or Registry.of(plugins)
        if command.gpu is not None:
            import torch

            torch.cuda.set_device(command.gpu)
        kind = BACKENDS[command.backend]
        kind.prefer(holding(command.address, self._interfaces))
        self._joining = command
        # The fabric's relay needs CPU time too, and `oversubscribed` does not count it.
        self._agent.stays_awake = not (command.members.oversubscribed or command.emulated)
        backend = kind.join(command.members, command.needs, self._agent, command.address)
        if self._joining is command:  # otherwise a newer Join has replaced this one
            self._backend, self._backends, self._joining = backend, [backend], None
            self._communicator, self._joined = _communicator_of(backend), command
        return backend.transport.library

    def compile(self, command: Compile) -> tuple[Program, ...]:
        members, topology = self._backend.members, command.network.unfold()
        shared = command.shared
        if shared and not members.oversubscribed and len(self._cores) >= len(shared):
            # Ranks that spin must not wake on one core. MPI launchers bind them for that reason.
            machine.confine([self._cores[shared.index(members.node)]])
        else:
            machine.confine(self._cores)
        if not command.slot:
            self._free()
        space = Workspace(command, self._backend.transport, self._needs.device, topology)
        self.workspaces.append(space)
        self._wrapper = Wrapper(
            command.injection,
            members.node,
            topology,
            space.binder.reduction.itemsize,
            self._agent.strike,
            self._play_dead,
        )
        programs = []
        for number, call in enumerate(command.calls):
            try:
                compiled = compile_for(members.node, self._parts(call, space))
                lay_out = partial(space.binder.lay_out, wrap=self._wrap)
                if isinstance(call, Choice) and call.cuts:
                    lay_out = partial(self._class_plans.lay_out, space, call, wrap=self._wrap)
                space.tapes[number] = list(map(lay_out, compiled.copies))
                programs.append(Program(compiled.digest))
            except Unsupported as refusal:
                programs.append(Program(refusal=str(refusal)))
        return tuple(programs)

    def _wrap(self, tape: Tape, size_of: Callable[[Envelope], int] | None = None) -> Tape:
        """Return `tape` with the faults' hooks added. The hooks do nothing during `_rehearse`."""

        def hook(call: Callable[[], None]) -> Hook:
            return Hook(lambda: None if self._rehearsing else call())

        assert self._wrapper
        wrapped = self._wrapper.wrap(tape, size_of).instructions
        gated = (hook(each.call) if isinstance(each, Hook) else each for each in wrapped)
        return replace(tape, instructions=tuple(gated))

    def _free(self) -> None:
        """Release the buffers of all workspaces."""
        self.workspaces.clear()
        self.batch, self._class_plans = None, ClassPlans()
        if self._needs.device == "cuda":  # collectives form cycles, which would hold their memory
            import torch

            gc.collect()
            torch.cuda.empty_cache()  # NCCL and graphs cannot draw on torch's cache

    def _parts(self, call: Call, space: Workspace) -> list[Part]:
        if isinstance(call, Choice):
            assert self._registry
            itemsize = ITEMSIZE[space.work.planned_dtype]
            return call.unfold(self._registry, space.view, itemsize, space.group)
        return [patterns.exchange(call, space.work.count)] if isinstance(call, Exchange) else []

    def bind(self, command: Bind) -> tuple[str, ...]:
        space = self.workspaces[command.slot]
        if not command.slot:
            self._barrier, self._patience = self._make_barrier(command), command.patience
        if space.work.groups and space.groups not in self._splits:
            self._splits[space.groups] = self._backend.split(space.groups)
        single = [space.tapes[n][0] for n in command.numbers if len(space.tapes[n]) == 1]
        space.scratch = space.binder.scratch(single, self._needs.device)
        self._provide_sockets(space)
        return tuple(self._keep(space, number, command.graphs) for number in command.numbers)

    def _provide_sockets(self, space: Workspace) -> None:
        """Give each backend a set of arb's own TCP sockets, if the calls of `space` use them."""
        for transport in (backend.transport for backend in self._backends):
            if space.binder.on_sockets and not (transport.sockets or transport.control.aborted):
                address = self._joined.address if self._joined.emulated else LOOPBACK
                if self._joined.spans_hosts:
                    variable = transport.interfaces_variable
                    address = address_across_hosts(variable, self._joined.address)
                transport.sockets = Sockets(len(transport.members.nodes), address)

    def force(self, command: Force) -> str:
        space = self.workspaces[command.slot]
        space.fill(None)
        return self._keep(space, command.number, command.graphs)

    def _keep(self, space: Workspace, number: int, graphs: bool) -> str:
        """Bind call `number` and store it. Return why it is unsupported, or an empty string."""
        try:
            if space.tapes[number] or not self._backend.members.is_helper:
                space.collectives[number] = self._bind(space, number, graphs)
        except Unsupported as refusal:
            return str(refusal)
        return ""

    def _bind(self, space: Workspace, number: int, graphs: bool) -> Collective:
        operands, call, copies = space.operands, space.calls[number], space.tapes[number]
        if isinstance(call, Meeting):
            meet = partial(self._agent.meet, self._backend.members.ranks)
            return Direct(Operands.of(Buffer.allocate(0)), meet)
        if isinstance(call, Choice) and call.cuts:
            return self._class_plans.bind(space, number, call)
        if len(copies) > 1:
            while len(self._backends) <= len(copies):
                self._backends.append(self._backend.duplicate())
            self._provide_sockets(space)
            alternatives = []
            for backend, tapes in zip(self._backends[1:], copies):
                own = operands.like(Buffer.allocate)
                scratch = space.binder.scratch([tapes], "cpu")
                alternatives.append(_queued(_communicator_of(backend), space, tapes, own, scratch))
            return Redundant(operands, alternatives, self._patience)
        library = (self._splits[space.groups] if space.work.groups else self._backend).calls
        if copies:
            collective = _queued(self._communicator, space, copies[0], operands, space.scratch)
        elif isinstance(call, Vendor) and call.forced:
            collective = library.forced(call.forced, operands, space.binder.reduction)
        else:
            collective = library.vendor(operands, space.binder.reduction)
        if self._needs.device == "cuda":
            self._rehearse(collective)
        if graphs and not any(tapes.hosted for tapes in copies):
            from allreduce_bench.runtime.cuda import Graphed

            return Graphed(collective)
        return collective

    def _rehearse(self, collective: Collective) -> None:
        """Run `collective` once on the GPU, untimed and without faults.

        The first call connects to peers and loads kernels, which can take longer than a timed call
        may.
        """
        self._running, self._rehearsing = collective, True
        collective()
        collective.buffer.settle()
        self._running, self._rehearsing = None, False

    def _make_barrier(self, command: Bind) -> Callable[[], None] | None:
        """Return the barrier that comes before each sample, or None on a helper."""
        members = self._backend.members
        barrier: Callable[[], None] = partial(self._agent.meet, members.ranks)
        if command.barrier == "library":
            barrier = self._backend.calls.barrier()
        elif command.barrier == "shared" and binding.is_built():
            reduction = Reduction("int64", "sum", members.ranks)
            binder = Binder(self._backend.transport, reduction, members.nodes)
            part, token = meeting(members.nodes[: members.ranks]), Buffer.allocate(8)
            (pieces,) = compile_for(members.node, [part]).copies
            with suppress(Unsupported):  # raised on all nodes, if they cannot share memory
                barrier = binder.bind(binder.lay_out(pieces), Operands.of(token), token)
        return None if members.is_helper else barrier

    def _play_dead(self) -> None:
        """Imitate this process's death, for a `kill` fault that cannot really kill it."""
        self._agent.channel.send(Closed())
        _in_background([backend.play_dead for backend in self._connections])

    # Running

    def time(self, command: Time) -> Times:
        space, number = self.workspaces[command.slot or 0], command.number
        collective, sequence = self.batch or space.collectives[number], None
        if command.slot is None:
            calls = [each.collectives[number] for each in self.workspaces]
            collective = sequence = InOrder(calls, self.order)
        self._running, space.result = collective, collective.buffer
        self._communicator.queue.renumber()  # a node takes part only in some commands' calls
        self._pauses = self._pauses or (Pauses() if command.watch else None)
        barrier, wrapper, began = self._barrier, self._wrapper, time.process_time()
        assert wrapper
        on_host = collective.buffer.device != space.operands.output.device

        def barrier_then_faults() -> None:
            if barrier:
                barrier()
            if on_host:  # a GPU's barrier may hold up only its stream
                space.operands.output.settle()
            wrapper.arrive(space.operands, taped=any(tapes.tiles for tapes in space.tapes[number]))

        entry = barrier_then_faults if wrapper.in_calls or on_host else barrier
        seconds = collective.time(command.samples, command.calls, entry, space.source)
        wrapper.leave(collective.buffer)
        self._running, repeats = None, command.samples * command.calls
        return Times(
            tuple(seconds),
            time.process_time() - began,
            collective.stalled,
            tuple(spent / repeats for spent in sequence.spent) if sequence else (),
            self._pauses.read() if self._pauses and command.watch else (0.0, 0.0),
        )

    def enter_late(self, command: EnterLate) -> float:
        members, began = self._backend.members, time.monotonic()
        collective = self._running = self.workspaces[command.slot].collectives[command.number]
        self._communicator.queue.renumber()
        if not members.is_helper:
            self._agent.meet(members.ranks)
        if members.node in command.late:
            time.sleep(command.sleep)
        collective()
        collective.buffer.settle()
        self._running = None
        return time.monotonic() - began

    def trace(self, command: Trace) -> Spans:
        collective = self.workspaces[command.slot].collectives[command.number]
        with collective.recording(noted := Recording(max(0, command.room))):
            times = self.time(Time(command.number, command.calls, 1, command.slot))
        ends = (span.end for span in noted.spans if span.copy is None)
        call = Span(CALL, collective.began, max([collective.began + times.seconds[-1], *ends]))
        return Spans((call, *noted.spans), noted.room >= 0, noted.queued)

    def load_batch(self, command: LoadBatch) -> None:
        spaces = [self.workspaces[slot] for slot in command.slots]
        self.batch = Batch(spaces, command.number) if spaces else None

    def usage(self) -> Usage:
        busy = tuple(machine.busy_seconds(self._cores).items())
        return Usage(time.process_time(), machine.queued_seconds(), busy)

    # Answered at once, on the agent's own thread

    def examine(self, command: Examine) -> State | None:
        if wrapper := self._wrapper:
            wrapper.overdue()
            if wrapper.silent:
                return None
        carriers = BACKENDS[command.backend].carriers(self._interfaces, command.address)
        names = tuple(each.name for each in carriers or self._interfaces)
        heard = self.beacon.listen(command.node, dict(command.peers), command.token, names)
        running = self._running
        return State(
            frozenset(each for each in heard if not wrapper or wrapper.hears(each[0])),
            names,
            self._agent.busy,
            running.awaited if running else None,
        )

    def abort(self, lost: frozenset[str]) -> None:
        hang_up(lost, but=self._agent.channel.socket)
        if self._wrapper:
            self._wrapper.release()
        self._wrapper = None
        if joining := self._joining:
            self._agent.abort(stuck=not BACKENDS[joining.backend].spins)
        else:
            self._agent.abort(stuck=self._running is not None and not self._backend.spins)
        _in_background([backend.abort for backend in self._connections])


def _communicator_of(backend: Backend) -> Communicator:
    return Communicator(backend.transport, binding.is_built())


def _queued(
    communicator: Communicator, space: Workspace, tapes: Tapes, operands: Operands, scratch: Buffer
) -> Collective:
    """Return a collective that runs `tapes` through the queue of `communicator`.

    An application's calls take the same path, so the benchmark's times include its overhead.
    """
    binder = replace(space.binder, transport=communicator.transport)
    description = describe(binder.reduction, space.work.count)
    return Queued(communicator, binder.bind(tapes, operands, scratch), description)


def _in_background(aborts: list[Callable[[], None]]) -> None:
    """Run each of `aborts` on a thread of its own, since an abort can hang as well."""
    for abort in aborts:
        threading.Thread(target=abort, daemon=True).start()
