"""This module starts `arb` under torchrun, with each rank and all its threads kept on one core.

`arb` pins its own ranks only under Open MPI or on shared memory, and only if each has a core.
"""

import os
from typing import Any

from allreduce_bench.runtime import machine

from .turns import RANK_VARIABLES, torchrun


def pinned(ranks: int) -> dict[str, Any]:
    """Return the keywords with which `harness.arb` runs on `ranks` pinned ranks."""
    return {"start": (*torchrun(ranks), "-m", __name__), **RANK_VARIABLES}


if __name__ == "__main__":
    cores = machine.affinity()
    machine.confine([cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])

    from allreduce_bench.cli import main

    main()
