"""How two processes show each other that they are of one job and one user."""

import ctypes
import hmac
import os
import socket
import sys
from pathlib import Path
from typing import ClassVar

_SOCKETS = Path("/proc/net/tcp")


class Identity:
    """Knowing the job's token. By itself it keeps jobs apart, but not users."""

    name: ClassVar[str] = "nothing"
    proves_user: ClassVar[bool] = False

    def __init__(self, token: str) -> None:
        self._token = os.fsencode(token)

    def prove(self, challenge: bytes) -> bytes:
        """It holds no white space."""
        return hmac.new(self._token, challenge, "sha256").hexdigest().encode()

    def accepts(self, proof: bytes, challenge: bytes, connection: socket.socket) -> bool:
        return hmac.compare_digest(proof, self.prove(challenge))


class Secret(Identity):
    """A token that only the job's processes know."""

    name, proves_user = "a secret", True


class SameHost(Identity):
    """The kernel says whose the other end of a connection is."""

    name, proves_user = "the kernel", True

    @staticmethod
    def works() -> bool:
        return _SOCKETS.exists()

    def accepts(self, proof: bytes, challenge: bytes, connection: socket.socket) -> bool:
        ends = [_listed(*connection.getpeername()), _listed(*connection.getsockname())]
        lines = map(str.split, _SOCKETS.read_text().splitlines())
        owners = {cells[7] for cells in lines if cells[1:3] == ends}
        return owners == {str(os.geteuid())} and super().accepts(proof, challenge, connection)


def _listed(address: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}:{port:04X}"


class Munge(Identity):
    """The cluster's MUNGE daemons vouch for the user. Raises OSError where there is none."""

    name, proves_user = "MUNGE", True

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
        payload, length, user = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
        found = map(ctypes.byref, (payload, length, user))
        if self._library.munge_decode(credential, None, *found, None):
            return None
        return user.value, ctypes.string_at(payload, length.value)
