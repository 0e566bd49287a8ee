"""What every backend must do. Each rank runs `conform`; under mpiexec this file is the program."""

import itertools
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from real import until

from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.backends.gloo import Gloo
from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.bench.backends.nccl import Nccl
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.measure import validation
from allreduce_bench.bench.measure.inputs import Inputs, patterns
from allreduce_bench.collectives import ALLTOALL, Alltoall, Broadcast, Reduce, Sendrecv
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Request, Target, make_plan
from allreduce_bench.plan.program import compile_for
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import codec
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Reduction
from allreduce_bench.runtime.tape.layout import Tapes, Tile
from allreduce_bench.runtime.tape.placing import Frame, placed
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.schedule.lowering import Piece, split
from allreduce_bench.schedule.tape import Envelope, Start, Tape, Wait
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

RANKS = 3
REGISTRY = Registry.load()


class FolderStore:
    def __init__(self, folder):
        self.folder = Path(folder)

    def _path(self, key):
        return self.folder / key.replace("/", "_")

    def put(self, key, value):
        draft = self._path(f"{key}.draft")
        draft.write_bytes(codec.encode(value))
        draft.rename(self._path(key))

    def get(self, keys):
        while not all(self._path(key).exists() for key in keys):
            time.sleep(0.005)
        return [codec.decode(self._path(key).read_bytes()) for key in keys]


def bind(backend, algo, inputs, shared=None):
    reduction = Reduction(inputs.dtype, inputs.op, RANKS)
    buffer = Buffer.allocate(inputs.count * reduction.itemsize)
    inputs.fill(buffer, backend.members.node)
    if algo == "vendor":
        return backend.calls.vendor(Operands.of(buffer), reduction)
    plan = REGISTRY.plan(algo, load_topology("full", RANKS), inputs.count, reduction.itemsize)
    table = split(plan.schedules[0](), RANKS + 1)[backend.members.node]
    binder = Binder(backend.transport, reduction, shared)
    layout = binder.lay_out([Piece(table, inputs.count, schedule=plan.schedules[0])])
    return binder.bind(layout, Operands.of(buffer), binder.scratch([layout], "cpu"))


def digest(backend, algo, inputs, shared=None):
    collective = bind(backend, algo, inputs, shared)
    collective()
    finding = validation.inspect(inputs, range(RANKS), collective.buffer, inputs.blocks)
    assert not finding.wrong, (algo, inputs, finding)
    assert set(backend.transport.gather(finding.digest)) == {finding.digest}
    return finding.digest


def calls_back_to_back_are_each_right(backend, algo, shared):
    """Each further sum triples every element, modulo 2³², so no error can cancel."""
    inputs, calls = Inputs("exact", "int32", "sum", 1031, RANKS, seed=3), 40
    collective = bind(backend, algo, inputs, shared)
    collective.time(1, calls, None, None)
    total, each = np.zeros(inputs.count, np.uint32), Buffer.allocate(4 * inputs.count)
    for rank in range(RANKS):
        inputs.fill(each, rank)
        total += each.data.view(np.uint32)
    right = total * np.uint32(pow(RANKS, calls - 1, 1 << 32))
    assert (collective.buffer.data.view(np.uint32) == right).all(), (algo, shared)


def messages_move_while_a_rank_waits_on_shared_memory(backend):
    """Rank 0 waits for rank 1, which waits for rank 2, which waits until rank 0 has received."""
    node, count = backend.members.node, 1 << 20  # too long to be sent eagerly
    bulk, relay, slot = (0, 1, count, 0), (0, 0, 1, 0), (0, 0, 1, 0, True)
    envelopes, instructions = [
        ([Envelope(False, 2, *bulk), Envelope(False, 1, *slot)], [Start(0), Wait(1), Wait(0)]),
        ([Envelope(False, 2, *relay), Envelope(True, 0, *slot)], [Start(0), Wait(0), Start(1)]),
        (
            [Envelope(True, 0, *bulk), Envelope(True, 1, *relay)],
            [Start(0), Wait(0), Start(1), Wait(1)],
        ),
    ][node]
    tape = placed(Tape(tuple(envelopes), tuple(instructions), 0), Frame(count))
    tapes = Tapes((Tile(tape, count),), ())
    buffer = Buffer.allocate(count)
    buffer.data[:] = node
    collective = Binder(backend.transport, Reduction("uint8", "sum", RANKS), [0, 1]).bind(
        tapes, Operands.of(buffer), buffer
    )
    collective.job.timeout = 10
    time.sleep(0.1 * (node == 2))  # so that the receive finds nothing when it starts
    collective()
    assert buffer.data[-1] == (1 if node == 1 else 2)


def calls_of(ranks):
    """Every collective but allreduce and its halves, with parameters that are easy to get wrong.

    In the matrix, the first rank sends nothing, and the last receives nothing.
    """
    matrix = tuple(tuple(i * (ranks - 1 - j) for j in range(ranks)) for i in range(ranks))
    rooted = [kind(root) for kind in (Broadcast, Reduce) for root in (0, ranks - 1)]
    shifts = [Sendrecv(distance) for distance in sorted({1, ranks - 1, ranks})]
    kinds = [ALLTOALL, Alltoall(matrix), *rooted, *shifts]
    return [(kind, in_place) for kind in kinds for in_place in {False, kind.has_in_place}]


def call_is_right(backend, algo, call, count, dtype="int32", op="sum", **how):
    """Make the call twice on different data, and check the results as `arb run` does.

    `algo` is a spec or a list of steps. `how` goes to the Binder.
    """
    (kind, in_place), nodes, node = call, backend.members.nodes, backend.members.node
    ranks, index = len(nodes), nodes.index(node)
    count, op = kind.length(count, ranks), kind.operator(op)
    reduction = Reduction(dtype, op, ranks, kind, in_place)
    operands = reduction.operands(count, index)
    if algo == "vendor":
        collective = backend.calls.vendor(operands, reduction)
    else:
        if isinstance(algo, str):
            target, topology = Target(backend.transport.traits()), load_topology("full", ranks)
            request = Request(parse_spec(algo), topology, count, dtype, op, target, collective=kind)
            planned = make_plan(REGISTRY, replace(request, in_place=in_place))
            (pieces,) = compile_for(node, planned.parts).copies
        else:
            pieces = [Piece(split(algo, ranks)[node], count, schedule=lambda: algo)]
        binder = Binder(backend.transport, reduction, index=index, **how)
        tapes = binder.lay_out(pieces)
        collective = binder.bind(tapes, operands, binder.scratch([tapes], "cpu"))
    problems = []
    for seed in range(2):
        inputs = Inputs("exact", dtype, op if kind.reduces else "max", count, ranks, seed)
        operands.output.poison()
        validation.fill_input(inputs, kind, nodes, node, operands.input)
        given = validation.digest(operands.input)
        collective()
        problems.append(
            validation.inspect_result(inputs, kind, nodes, node, operands.output, True, 0).first
        )
        if not in_place and validation.digest(operands.input) != given:
            problems.append("the input has changed")
    assert not any(problems), (algo, call, count, dtype, op, problems)


def the_librarys_other_collectives_are_right(backend, name):
    calls = calls_of(RANKS)
    if name == "nccl":  # torch has no such calls, and the stand-in has no NCCL to call instead
        calls = [(kind, in_place) for kind, in_place in calls if in_place or not kind.has_in_place]
    for call, count in itertools.product(calls, (0, 1, 4, 5003)):
        call_is_right(backend, "vendor", call, count)
    # NCCL has an average of integers, but Gloo, its stand-in, does not.
    ops = itertools.cycle(OPS[:-1] if name == "nccl" else OPS)
    for call, dtype in itertools.product(calls, ITEMSIZE):
        try:
            call_is_right(backend, "vendor", call, 131, dtype, next(ops))
        except Unsupported:
            assert name == "mpi" and "float16" in dtype and call[0].reduces


def conform(name, node, folder):
    """Returns the digests of schedules' results, which must agree between all executors."""
    torch.set_num_threads(1)
    members, store = (
        Members(node, tuple(range(RANKS)), RANKS, 60, oversubscribed=True),
        FolderStore(folder),
    )
    if name == "mpi":
        backend = Mpi.join(members, Needs(processes=RANKS), store, "")
    elif name == "nccl":
        backend = Nccl.join(members, Needs(), store, "127.0.0.1", library="gloo")
    else:
        backend = Gloo.join(members, Needs(), store, "")

    assert backend.transport.gather({"n": "x" * node}) == [{"n": "x" * n} for n in range(RANKS)]
    time.sleep(0.05 * node)
    store.put(f"arrived {node}", True)
    backend.calls.barrier()()
    assert len(list(Path(folder).glob("arrived ?"))) == RANKS

    digests = []
    for dtype in ITEMSIZE:
        for op in OPS:
            inputs = Inputs(patterns(dtype)[-1], dtype, op, 131, RANKS, seed=1)
            digests.append(digest(backend, "oneshot", inputs))
            if name != "nccl":
                assert digest(backend, "oneshot", inputs, shared=members.nodes) == digests[-1]
                try:
                    digest(backend, "vendor", inputs)
                except Unsupported:
                    assert name == "mpi" and "float16" in dtype

    inputs = Inputs("random", "float32", "sum", 0, RANKS, seed=2)
    backend.transport.longest = 4096  # as if a count could not hold more
    for count in (0, 1, 2, 4, 5003):
        digest(backend, "vendor", replace(inputs, count=count))
        for algo in ("ring", "halving", "tree:chunks=3"):
            digests.append(digest(backend, algo, replace(inputs, count=count)))
    for algo in ("vendor", "ring", "oneshot", "halving", "tree:chunks=3"):
        for shared in [None] if name == "nccl" or algo == "vendor" else [None, members.nodes]:
            calls_back_to_back_are_each_right(backend, algo, shared)
    the_librarys_other_collectives_are_right(backend, name)
    for call in calls_of(RANKS):
        for shared in [None] if name == "nccl" else [None, members.nodes]:
            call_is_right(backend, "oneshot", call, 1031, shared=shared)
    if name == "nccl":
        return digests
    # Ranks 0 and 1 share memory; rank 2 is on another host.
    local = [[0, 1], [0, 1], [2]][node]
    assert digest(backend, "tree:chunks=3", replace(inputs, count=5003), local) == digests[-1]

    if name == "mpi":
        messages_move_while_a_rank_waits_on_shared_memory(backend)

    gate, call = (bind(backend, "ring", replace(inputs, count=2), members.nodes) for _ in range(2))
    if node == 0:
        gate.job.timeout = 0.05
        with pytest.raises(Broken, match="no answer from node 2 in the barrier"):
            call.time(1, 1, gate, None)

    # Rank 2 stays away. A deadline frees rank 0, and an abort frees rank 1.
    others = [backend.duplicate() for _ in range(2)]
    calls = [bind(other, "ring", replace(inputs, count=99)) for other in others]
    others[0].transport.set_timeout(0.1)

    def abort_the_wait():
        until(lambda: calls[1].awaited is not None)
        others[1].abort()

    if node == 1:
        threading.Thread(target=abort_the_wait).start()
    if node < 2:
        with pytest.raises((Broken, RuntimeError)):
            calls[node]()
        assert calls[node].awaited is not None
    backend.calls.barrier()()
    backend.transport.abandoned += [others, calls]
    return digests


if __name__ == "__main__":
    import os

    rank = mpi.initialize(RANKS, threads=True).rank
    FolderStore(sys.argv[1]).put(f"digests {rank}", conform("mpi", rank, sys.argv[1]))
    mpi.load().Finalize()
    os._exit(0)
