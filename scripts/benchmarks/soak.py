"""The memory of a long soak against that of a short one."""

from collections.abc import Iterator

from .harness import Figure, Unavailable, arb

JOB = ("run", "--backend", "mpi", "--ranks", 2, "--transport", "shm", "--sizes", "4K")


def measure() -> Iterator[Figure]:
    short, long = (arb(*JOB, "--duration", time, limit=900) for time in ("1m", "10m"))
    if short.code or long.code:
        raise Unavailable((short.err + long.err).strip().splitlines()[-1])
    value = f"{long.peak_bytes / 1e6:.0f} MB against {short.peak_bytes / 1e6:.0f} MB"
    met = abs(long.peak_bytes / short.peak_bytes - 1) <= 0.1
    yield Figure("The largest process, 10 minutes against 1", "measured", value, "10%", met)
