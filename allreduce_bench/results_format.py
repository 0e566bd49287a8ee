"""The fixed words of results format 1, which the benchmark writes and `auto:from=` reads."""

from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, IN_PLACE, OUT_OF_PLACE
from allreduce_bench.tables import Form

FORMAT = 1
RESULTS = "results.csv"  # the file's name in a run folder
STATUSES = ("ok", "masked", "recovered", "unsupported", "failed", "wrong")  # best first
CORRECT = STATUSES[:3]
MIXED = "mixed"  # in a replay's row, for a column in which its calls differ


def results_form(columns: dict[str, type], expected: tuple[str, ...] = ()) -> Form:
    """Return the form of a results file, for a reader that needs these `columns` of it."""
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
