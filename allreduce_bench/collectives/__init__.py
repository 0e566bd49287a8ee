"""The collectives. Each is a subclass of `Kind` (see kind.py), in a file of its own here.

A new file is found without being listed anywhere. The checker, the bounds, validation and the
executors all work from the subclass's definition.
"""

import sys

from allreduce_bench.collectives.allgather import Allgather
from allreduce_bench.collectives.allreduce import Allreduce
from allreduce_bench.collectives.alltoall import Alltoall
from allreduce_bench.collectives.barrier import Barrier
from allreduce_bench.collectives.broadcast import Broadcast
from allreduce_bench.collectives.kind import Kind
from allreduce_bench.collectives.reduce import Reduce
from allreduce_bench.collectives.reduce_scatter import ReduceScatter
from allreduce_bench.collectives.sendrecv import Sendrecv
from allreduce_bench.specs import defined_in

ALLREDUCE: Kind = Allreduce()
REDUCE_SCATTER: Kind = ReduceScatter()
ALLGATHER: Kind = Allgather()
ALLTOALL: Kind = Alltoall()
BROADCAST: Kind = Broadcast()
REDUCE: Kind = Reduce()
SENDRECV: Kind = Sendrecv()
BARRIER: Kind = Barrier()
ALLREDUCE_AND_HALVES = (ALLREDUCE, REDUCE_SCATTER, ALLGATHER)

# Tables show the collectives in this order, and the torch backend's C++ code numbers them in the
# same order.
_FIRST = (ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, BROADCAST, REDUCE, SENDRECV, BARRIER)
COLLECTIVES: dict[str, Kind] = {kind.name: kind for kind in _FIRST}
COLLECTIVES |= {name: defined() for name, defined in defined_in(sys.modules[__name__], Kind)}
ALIASES = {alias: kind.name for kind in COLLECTIVES.values() for alias in kind.aliases}
IN_PLACE, OUT_OF_PLACE = "in-place", "out-of-place"
