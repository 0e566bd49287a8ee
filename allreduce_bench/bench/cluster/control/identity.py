"""These classes let two processes prove that they belong to the same job and the same user."""

import contextlib
import ctypes
import functools
import hashlib
import hmac
import os
import secrets
import socket
import sys
from pathlib import Path
from typing import ClassVar

from allreduce_bench.errors import InputError

_SOCKETS = Path("/proc/net/tcp")


class Unproved(InputError):
    """This error says that a host cannot prove to the other hosts which user runs its ranks."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{socket.gethostname()} cannot prove its user to the job's other hosts: it has no "
            f"MUNGE, and {cause}. Make a secret once with `openssl rand -hex 16`, and export it "
            "as ARB_SECRET on every host"
        )


class Identity:
    """This is the base class for authenticating a process by challenge and response.

    The base class proves that the process knows the job's token, a string that differs from job to
    job. Each subclass also proves that the two processes belong to the same user.
    """

    name: ClassVar[str] = "nothing"

    def __init__(self, token: str) -> None:
        self._token = os.fsencode(token)

    def create(self) -> None:
        """Create what the authentication needs, such as a file with a secret.

        Rank 0 calls this before the coordinator accepts any connection.
        """

    def remove(self) -> None:
        """Undo `create`, once every rank has joined or the job has failed."""

    def prove(self, challenge: bytes) -> bytes:
        """Return this process's answer to `challenge`. The answer contains no white space."""
        return hmac.new(self._token, challenge, "sha256").hexdigest().encode()

    def accepts(self, proof: bytes, challenge: bytes, connection: socket.socket) -> bool:
        """Return whether `proof` is a valid answer to `challenge` from the connection's peer."""
        return hmac.compare_digest(proof, self.prove(challenge))


class Secret(Identity):
    """This authenticates with the token alone, which must be known only to the job's processes."""

    name = "a secret"


class PrivateFile(Identity):
    """This authenticates with a secret in a file that only the user can read.

    The file is in the user's home folder, so all hosts must share that folder.
    """

    name = "a private file"

    def __init__(self, token: str) -> None:
        super().__init__(token)
        job = hashlib.sha256(self._token).hexdigest()[:16]
        self._path = Path(os.path.expanduser(f"~/.arb-job-{job}"))

    def create(self) -> None:
        self.remove()  # that of an earlier try, which was killed
        try:
            with open(self._path, "x", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(secrets.token_hex(16))
        except OSError as error:
            raise Unproved(f"{self._path} cannot be made ({error.strerror})") from None
        try:
            self.prove(b"")  # some file systems keep nothing private
        except Unproved:
            self.remove()
            raise

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def prove(self, challenge: bytes) -> bytes:
        return self._secret.prove(challenge)

    @functools.cached_property
    def _secret(self) -> Secret:
        """Read the secret from the private file. Raise Unproved if it is missing or not private.

        A worker first reads the file after the coordinator has answered its connection, and rank 0
        has created the file by then.
        """
        try:
            status = self._path.lstat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise Unproved(f"{self._path} is not private to this user")
            return Secret(self._path.read_text())
        except OSError as error:
            cause = f"it does not share rank 0's home folder ({self._path}: {error.strerror})"
            raise Unproved(cause) from None


class SameHost(Identity):
    """This authenticates a process on the same host, by the user that owns its socket.

    The kernel lists the owner of each socket in /proc/net/tcp.
    """

    name = "the kernel"

    @staticmethod
    def works() -> bool:
        return _SOCKETS.exists()

    def accepts(self, proof: bytes, challenge: bytes, connection: socket.socket) -> bool:
        ends = [_listed(*connection.getpeername()), _listed(*connection.getsockname())]
        lines = map(str.split, _SOCKETS.read_text().splitlines())
        owners = {cells[7] for cells in lines if cells[1:3] == ends}
        return owners == {str(os.geteuid())} and super().accepts(proof, challenge, connection)


def _listed(address: str, port: int) -> str:
    """Return an address and a port as /proc/net/tcp writes them."""
    return f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}:{port:04X}"


class Munge(Identity):
    """This authenticates the user through MUNGE, the authentication service of Slurm clusters.

    The constructor raises OSError if MUNGE is not available.
    """

    name = "MUNGE"

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._library = ctypes.CDLL("libmunge.so.2")
        if not (own := self._open(self.prove(b""))):
            raise OSError("munged does not answer")
        self._user = own[0]  # in a container it need not be this process's uid

    def prove(self, challenge: bytes) -> bytes:
        payload, credential = super().prove(challenge), ctypes.c_char_p()
        self._library.munge_encode(ctypes.byref(credential), None, payload, len(payload))
        return credential.value or b""

    def accepts(self, proof: bytes, challenge: bytes, connection: socket.socket) -> bool:
        return self._open(proof) == (self._user, super().prove(challenge))

    def _open(self, credential: bytes) -> tuple[int, bytes] | None:
        """Return the user ID and the payload of a credential, or None if it is not valid."""
        payload, length, user = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
        found = map(ctypes.byref, (payload, length, user))
        if self._library.munge_decode(credential, None, *found, None):
            return None
        return user.value, ctypes.string_at(payload, length.value)
