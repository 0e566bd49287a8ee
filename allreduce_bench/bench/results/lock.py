"""The lock that lets only one process at a time write to a run folder."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from allreduce_bench.errors import InputError

LOCK = ".lock"


class FolderLock:
    """This is an exclusive lock on a run folder, held as a POSIX lock on a file in the folder.

    The constructor raises InputError if another process holds the lock. A POSIX lock works over
    NFS, is not inherited by forked ranks, and is released when its process is killed.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK
        while True:
            self._file = self._path.open("ab")
            if not _try_lock(self._file):
                self._file.close()
                raise InputError(
                    f"another arb is still writing to {folder}; wait until it ends, or stop it"
                )
            # The last holder may have removed the file between our opening and our locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                    return
            self._file.close()

    def release(self) -> None:
        if not self._file.closed:
            self._path.unlink(missing_ok=True)
            self._file.close()


def _try_lock(file: BinaryIO) -> bool:
    """Try to lock the file without waiting. Return False if another process holds the lock."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means a file system without locks, such as Lustre mounted with noflock.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
