"""The constants that define version 1 of the results file, results.csv.

The benchmark writes that file, and the algorithm `auto:from=FILE` reads it.
"""

from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, IN_PLACE, OUT_OF_PLACE
from allreduce_bench.tables import Form

FORMAT = 1
RESULTS = "results.csv"  # the file's name in a run folder
STATUSES = ("ok", "masked", "recovered", "unsupported", "failed", "wrong")  # best first
CORRECT = STATUSES[:3]  # the statuses of a row whose result was right
# The row of a replay covers many calls. A column has this value if the calls differ in it.
MIXED = "mixed"


def results_form(columns: dict[str, type], expected: tuple[str, ...] = ()) -> Form:
    """Return the description of a results file, for a reader that needs only `columns`.

    The reader warns if a column named in `expected` is absent.
    """
    return Form(
        RESULTS,
        {"format": int, **columns},
        required=("algo", "bytes", "status", "time_us"),
        filled=("algo", "status"),
        expected=expected,
        choices={
            "status": STATUSES,
            "source": ("measured", "emulated", "simulated", "imported"),
            "collective": (*COLLECTIVES, MIXED),
            "placement": (IN_PLACE, OUT_OF_PLACE),
        },
        defaults={"collective": ALLREDUCE.name},
        unbounded=("max_error",),
        version=FORMAT,
    )
