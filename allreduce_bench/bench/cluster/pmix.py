"""This module asks a launcher's PMIx server about the job, without starting MPI.

A child process does the asking, because the PMIx library starts threads, and may crash if it does
not match the server.
"""

import ctypes
import json
import secrets
import subprocess
import sys
from typing import Any, NamedTuple

from allreduce_bench.bench.cluster import mpi

_BOOL, _STRING = 1, 3  # PMIX_BOOL and PMIX_STRING
_GLOBAL = 3  # PMIX_GLOBAL
_WHOLE_JOB = 2**32 - 2  # PMIX_RANK_WILDCARD


class JobLayout(NamedTuple):
    """This is the job's size, this process's rank on its host, and that host's number of ranks."""

    size: int
    local_rank: int
    local_size: int


class _Process(ctypes.Structure):
    _fields_ = (("job", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Data(ctypes.Union):
    _fields_ = (
        ("text", ctypes.c_char_p),
        ("flag", ctypes.c_bool),
        ("short", ctypes.c_uint16),
        ("count", ctypes.c_uint32),
        ("room", ctypes.c_char * 32),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


def job_layout() -> JobLayout | None:
    """Return the job's size, this process's local rank, and the number of ranks on this host.

    Return None if no PMIx server answers.
    """
    answer = _ask("layout", 60)
    return JobLayout(*answer) if answer else None


def secret(seconds: float) -> str | None:
    """Share a random secret among the job's processes through PMIx, and return it.

    All ranks must call this together. Return None if the exchange fails, or takes longer than
    `seconds`.
    """
    return _ask("secret", seconds)


def _ask(question: str, seconds: float) -> Any:
    command = [sys.executable, "-m", __name__, question]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, check=True)
    except subprocess.SubprocessError:
        return None
    return json.loads(done.stdout.splitlines()[-1])


def _answer(question: str) -> object:
    """Ask the PMIx server for the job's layout or a shared secret, and return the answer.

    `question` is "layout" or "secret". This function runs in the child process.
    """
    try:
        library = ctypes.CDLL("libpmix.so.2")
    except OSError:  # an MPI may bring its own
        library = ctypes.CDLL(mpi.load().__file__)

    def call(name: str, *arguments: object) -> None:
        if getattr(library, f"PMIx_{name}")(*arguments):
            sys.exit(1)

    def get(rank: int, key: bytes) -> _Data:
        value = ctypes.POINTER(_Value)()
        call("Get", ctypes.byref(_Process(me.job, rank)), key, *none, ctypes.byref(value))
        return value.contents.data

    me, none = _Process(), (None, ctypes.c_size_t(0))
    call("Init", ctypes.byref(me), *none)
    answer: object
    if question == "layout":
        size, here = (get(_WHOLE_JOB, key).count for key in (b"pmix.job.size", b"pmix.local.size"))
        answer = size, get(me.rank, b"pmix.lrank").short, here
    else:
        value = _Value(_STRING, _Data(secrets.token_hex(16).encode()))
        call("Put", _GLOBAL, b"arb.secret", ctypes.byref(value))
        call("Commit")
        # One fence that carries the data. Slurm may never answer a second that follows at once.
        collect = _Info(b"pmix.collect", 0, _Value(_BOOL, _Data(flag=True)))
        call("Fence", *none, ctypes.byref(collect), ctypes.c_size_t(1))
        answer = get(0, b"arb.secret").text.decode()
    call("Finalize", *none)
    return answer


if __name__ == "__main__":
    print(json.dumps(_answer(sys.argv[1])))
