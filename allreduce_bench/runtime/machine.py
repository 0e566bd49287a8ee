"""Find this machine's cores and memory, within the limits that apply to this process."""

import contextlib
import ctypes
import os
import platform
import re
import socket
import sys
from collections.abc import Collection
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_IS_EXITING = 4  # the kernel's PF_EXITING, which stays set in a zombie
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


def _text(path: Path | str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _cgroup_files(controller: str, name: str, root: Path) -> list[list[str]]:
    """Return the words of the file `name` in this process's cgroup and in each cgroup above.

    An empty `controller` selects the cgroup v2 hierarchy.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            levels = [Path(path.lstrip("/")), *Path(path.lstrip("/")).parents]
            base = root / "sys/fs/cgroup" / controller
            return [_text(base / level / name).split() for level in levels]
    return []


def signal_at_parents_death(number: int) -> None:
    """Have the system send this process the signal `number` when its parent ends. Linux only."""
    if sys.platform == "linux":
        _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, number)


def affinity() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def confine(cpus: list[int]) -> None:
    """Keep the calling thread on `cpus`, where the system allows that."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)


def yield_core() -> None:
    """Let other threads run. Unlike `os.sched_yield` in Python 3.11, this releases the GIL."""
    _LIBC.sched_yield()


def forgo_preemption() -> None:
    """Stop this thread from preempting the thread that wakes it, by using Linux's SCHED_BATCH.

    Threads that this thread starts inherit the policy. The reason is Gloo's I/O thread, which spins
    on a lock that the waking thread still holds. If the I/O thread takes that thread's core, the
    call loses a whole time slice of some milliseconds. This affects Gloo's own collectives as well
    as arb's schedules.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return the cgroup's limit on CPU time, in cores, or None if there is no limit."""
    old = zip(*(_cgroup_files("cpu", f"cpu.cfs_{n}_us", root) for n in ("quota", "period")))
    pairs = [*_cgroup_files("", "cpu.max", root), *(quota + period for quota, period in old)]
    limits = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return min(limits, default=None)


def usable_cores(cpus: Collection[int], quota: float | None) -> int:
    """Return the number of `cpus`, capped by a cgroup's `quota` of cores, and at least 1."""
    return max(1, int(min(len(cpus), quota or len(cpus))))


def cores() -> int:
    return usable_cores(affinity(), cpu_quota())


def default_ranks() -> int:
    return min(8, max(2, cores()))


def busy_seconds(cpus: Collection[int]) -> dict[int, float]:
    """Return the seconds for which each of `cpus` has been busy since boot, or {} if unknown.

    Time that a hypervisor took from the CPU counts as busy.
    """
    found = {}
    for cpu, fields in re.findall(r"^cpu(\d+) (.*)", _text("/proc/stat"), re.MULTILINE):
        if int(cpu) in cpus:
            user, nice, system, _, _, _, _, steal, *_ = map(int, fields.split())
            found[int(cpu)] = (user + nice + system + steal) / os.sysconf("SC_CLK_TCK")
    return found


def queued_seconds() -> float:
    """Return the total seconds that this process's threads have waited for a core; 0 if unknown."""
    waits = (_text(path).split()[1:2] for path in Path("/proc/self/task").glob("*/schedstat"))
    return sum(int(nanoseconds) for wait in waits for nanoseconds in wait) / 1e9


def memory(root: Path = Path("/")) -> int:
    """Return the machine's bytes of memory, or the cgroup's limit if that is lower."""
    files = _cgroup_files("", "memory.max", root)
    files += _cgroup_files("memory", "memory.limit_in_bytes", root)
    limits = [int(words[0]) for words in files if words and words[0].isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def cpu_model() -> str:
    match = re.search(r"^model name\s*:\s*(.+)", _text("/proc/cpuinfo"), re.MULTILINE)
    return " ".join(re.sub(r"\((R|TM)\)", "", match[1]).split()) if match else platform.machine()


def loopback() -> str:
    """Return the name of the loopback interface."""
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def sees_own_processes() -> bool:
    """Return whether /proc belongs to this process's PID namespace, as `has_ended` requires."""
    return sys.platform != "linux" or Path("/proc/self").resolve().name == str(os.getpid())


def has_ended(pid: int) -> bool:
    """Return whether the local process `pid` is exiting, a zombie or gone. False outside Linux."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return sys.platform == "linux"
    return bool(int(fields[6]) & _IS_EXITING)


def is_working(pid: int) -> bool:
    """Return whether a thread of the local process `pid` runs, or waits for a core or a disk.

    This is False for a process that is stopped, asleep or gone, and always outside Linux.
    """
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    stats = (_text(f"/proc/{pid}/task/{thread}/stat") for thread in threads)
    return any(stat.rpartition(") ")[2].startswith(("R", "D")) for stat in stats)
