"""One node's buffers for the calls of one size, with the means to fill and check them."""

from dataclasses import replace

from allreduce_bench.bench.measure import validation
from allreduce_bench.bench.measure.commands import Call, Compile
from allreduce_bench.bench.measure.inputs import Inputs
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.tape.layout import Tapes
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.topology.graph import Topology


class Workspace:
    """One node's buffers, tapes and ready-to-run collectives for the calls of one size."""

    def __init__(
        self, command: Compile, transport: Transport, device: str, topology: Topology
    ) -> None:
        work, members = command.work, transport.members
        self.groups = tuple(filter(None, work.live(members.nodes[: members.ranks])))
        self.group = next((n for n, g in enumerate(work.groups) if members.node in g), 0)
        self.view = topology.among(work.groups[self.group]) if work.groups else topology
        kind = work.collective.on(self.view)
        self._node, self._is_helper, self._kind = members.node, members.is_helper, kind
        self._ranks = next((g for g in self.groups if members.node in g), self.groups[0])
        count, index = kind.length(work.count, len(self._ranks)), 0
        reduction = Reduction(work.dtype, work.op, len(self._ranks), kind, work.in_place)
        if members.is_helper:
            self.operands = Operands.of(Buffer.allocate(count * reduction.itemsize, device))
        else:
            index = self._ranks.index(self._node)
            self.operands = reduction.operands(count, index, device)
        self.binder = Binder.on(
            device, transport, reduction, command.shared, topology.host, index, command.on_sockets
        )
        self.scratch, self.source = Buffer.allocate(0), None
        if command.restores and not members.is_helper:
            self.source = Buffer.allocate(self.operands.input.size, device)
        self.work, self.calls = work, list[Call](command.calls)
        self.tapes: dict[int, list[Tapes]] = {}  # of each call's copies
        self.collectives: dict[int, Collective] = {}
        self.result = self.operands.output  # where the last call left it
        op = work.op if kind.reduces else "max"  # the max of a single rank's input is that input
        self._inputs = Inputs("exact", work.dtype, op, count, work.ranks, work.seed)
        self._filled, self._given = False, 0
        self._findings: dict[tuple[str, bool, int], validation.Finding] = {}

    def fill(self, pattern: str | None) -> None:
        """Write the test data `pattern` to the input, or zeros if `pattern` is None.

        The scratch memory is filled with garbage, so that stale data cannot give a right result.
        With a pattern, output memory that is not also the input gets garbage too.
        """
        operands, kind = self.operands, self._kind
        self.scratch.poison()
        if pattern is None:
            operands.input.zero()
            return
        if self._is_helper or operands.output.size > operands.input.size or not self.work.in_place:
            operands.output.poison()
        if self._is_helper or (self._filled and pattern == self._inputs.pattern):
            return
        self._inputs, self._filled = replace(self._inputs, pattern=pattern), bool(self.source)
        given = self.source or operands.input
        validation.fill_input(self._inputs, kind, self._ranks, self._node, given)
        self._given = 0 if self.work.in_place else validation.digest(given)

    def fill_for_batch(self, index: int, given: Buffer) -> None:
        """Fill `given` with this node's input to call `index` of a batch."""
        if self._is_helper:
            given.poison()
        else:
            inputs = self._inputs.in_batch(index)
            validation.fill_input(inputs, self._kind, self._ranks, self._node, given)

    def inspect_in_batch(self, index: int, result: Buffer, whole: bool) -> validation.Finding:
        return self._inspect(self._inputs.in_batch(index), result, whole, validation.digest(result))

    def _inspect(
        self, inputs: Inputs, result: Buffer, whole: bool, digest: int
    ) -> validation.Finding:
        if not (self._kind.has_data or result.size):  # a library's barrier has no result to check
            return validation.Finding(digest)
        return validation.inspect_result(
            inputs, self._kind, self._ranks, self._node, result, whole, digest
        )

    def inspect(self, whole: bool) -> validation.Finding:
        """Check the last call's result, and that an out-of-place call left its input unchanged."""
        digest = validation.digest(self.result)
        key = self._inputs.pattern, whole, digest
        if key not in self._findings:  # the same bits need no second look
            if len(self._findings) > 64:
                self._findings.clear()
            self._findings[key] = self._inspect(self._inputs, self.result, whole, digest)
        changed = not self.work.in_place and validation.digest(self.operands.input) != self._given
        return replace(self._findings[key], changed=changed)
