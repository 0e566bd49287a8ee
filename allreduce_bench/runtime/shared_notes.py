"""Exchange the ranks' short planning messages ("notes") through shared memory.

Planning a call takes three rounds of notes. Through Gloo's threads each round takes a millisecond
or so, which would be most of the first call of a new size.
"""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.plan.planner import Part
from allreduce_bench.plan.program import compile_for
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.transports.base import SHORT_NOTE, Transport
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, add


class SharedNotes:
    """This class all-gathers short messages among ranks that are all on one host.

    Each rank fills its own row of a table of zeros. The ranks then take the elementwise maximum of
    their tables, in log₂p steps. A row may arrive twice, which does not change a maximum.
    """

    def __init__(self, transport: Transport) -> None:
        """Set up the shared memory. All ranks must construct their `SharedNotes` together."""
        members = transport.members
        self._rank, count = members.node, members.ranks * SHORT_NOTE
        group = Group.of(members.nodes, count)
        distances = [1 << step for step in range((members.ranks - 1).bit_length())]
        steps = [[add(group, to=group.shift(distance))] for distance in distances]
        (pieces,) = compile_for(self._rank, [Part(Plan("", (lambda: steps,)), count)]).copies
        reduction = Reduction("uint8", "max", members.ranks)
        binder, operands = Binder(transport, reduction, members.nodes), reduction.operands(count, 0)
        tapes = binder.lay_out(pieces)
        self._combine = binder.bind(tapes, operands, binder.scratch([tapes], "cpu"))
        self._table = operands.output.data.reshape(members.ranks, SHORT_NOTE)

    def __call__(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """Send the bytes `mine`, and return every rank's bytes, valid until the next call."""
        self._table[:] = 0
        self._table[self._rank] = mine
        self._combine()
        return list(self._table)
