"""The memory of a long soak against that of a short one."""

from collections.abc import Iterator

from .harness import Figure, arb, effort, succeeded

JOB = ("run", "--backend", "mpi", "--ranks", 2, "--transport", "shm", "--sizes", "4K")


def measure() -> Iterator[Figure]:
    durations = effort((3, 30), (60, 600))
    short, long = (succeeded(arb(*JOB, "--duration", f"{s}s", limit=900)) for s in durations)
    case = f"The largest process of a soak of {durations[1]} s, against one of {durations[0]} s"
    value = f"{long.peak_bytes / 1e6:.0f} MB against {short.peak_bytes / 1e6:.0f} MB"
    met = abs(long.peak_bytes / short.peak_bytes - 1) <= 0.1
    yield Figure(case, "measured", value, "within 10%", met)
