"""What reads bytes from a socket: the C core's message parser, and the listener for greetings."""

import contextlib
import ctypes
import socket
import struct
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.runtime import heartbeats
from allreduce_bench.runtime.addresses import LOOPBACK, address_across_hosts
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports import dialing
from allreduce_bench.runtime.transports.dialing import ConnectionName, Invitation, Listener, dial

STAMP, GUARD = 77, b"\xa5" * 32
SIZES = st.sampled_from([0, 1, 15, 16, 17, 8175, 8176, 8177, 8192, 1_100_000]) | st.integers(
    0, 20_000
)


class End:
    """One end of a connection, which the C core drives."""

    def __init__(self, connection):
        self._core, self._kept = binding.core(), []
        self._sockets = self._core.arb_tcp_new(1)
        assert self._core.arb_tcp_attach(self._sockets, 0, connection.fileno()) == 0

    def start(self, is_send, tag, data, stamp=STAMP):
        """Return the status, the message, and its memory between two guards."""
        memory = ctypes.create_string_buffer(GUARD + data + GUARD, len(data) + 2 * len(GUARD))
        header = binding.Header(stamp, tag, len(data))
        message = binding.Message(header, ctypes.addressof(memory) + len(GUARD))
        self._kept.append((message, memory))
        return self._core.arb_tcp_start(self._sockets, 0, is_send, message), message, memory

    def move(self):
        return self._core.arb_tcp_move(self._sockets)

    def move_until_idle(self):
        while (result := self.move()) > 0:
            pass
        return result

    def close(self):
        self._core.arb_tcp_free(self._sockets)


@contextlib.contextmanager
def an_end_and_its_far_socket():
    near, far = socket.socketpair()
    with near, far, contextlib.closing(End(near)) as end:
        yield end, far


def framed(tag, data, stamp=STAMP):
    return struct.pack("=QII", stamp, tag, len(data)) + data


@given(st.lists(SIZES, max_size=8), st.randoms(use_true_random=True))
def test_messages_cross_both_ways_whenever_their_receives_are_posted(sizes, random):
    contents = [random.randbytes(size) for size in sizes]
    with an_end_and_its_far_socket() as (one, far), contextlib.closing(End(far)) as other:
        queues = [
            (end, is_send, [*range(len(sizes))]) for end in (one, other) for is_send in (0, 1)
        ]
        started = []
        while waiting := [queue for queue in queues if queue[2]]:
            end, is_send, tags = random.choice(waiting)
            tag = tags.pop(0 if is_send else random.randrange(len(tags)))
            status, message, memory = end.start(
                is_send, tag, contents[tag] if is_send else bytes(sizes[tag])
            )
            assert status == 0 and random.choice([one, other]).move() >= 0
            started.append((tag, message, memory))
        while one.move() + other.move() > 0:
            pass
        for tag, message, memory in started:
            assert message.is_complete and memory.raw == GUARD + contents[tag] + GUARD


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=5), st.integers(1, 30))
def test_a_stream_may_be_cut_anywhere(contents, step):
    stream = b"".join(framed(tag, data) for tag, data in enumerate(contents))
    with an_end_and_its_far_socket() as (end, far):
        receives = [end.start(0, tag, bytes(len(data))) for tag, data in enumerate(contents)]
        for start in range(0, len(stream), step):
            far.sendall(stream[start : start + step])
            assert end.move_until_idle() == 0
        assert all(message.is_complete for _, message, _ in receives)
        assert [memory.raw for *_, memory in receives] == [GUARD + c + GUARD for c in contents]


HEADERS = st.builds(
    struct.Struct("=QII").pack,
    st.sampled_from([STAMP, STAMP + 1]),
    st.integers(0, 3),
    st.sampled_from([0, 8, 24, 9000, 2**32 - 1]),
)


@given(st.lists(HEADERS | st.binary(max_size=30) | st.just(bytes(9000)), max_size=8))
def test_no_bytes_make_a_receive_write_outside_its_memory(parts):
    stream = b"".join(parts)
    with an_end_and_its_far_socket() as (end, far):
        receives = [end.start(0, tag, b"?" * size) for tag, size in enumerate([8, 24, 9000])]
        far.sendall(stream)
        far.shutdown(socket.SHUT_WR)
        assert end.move_until_idle() in (0, binding.GARBLED, binding.DISCONNECTED)
        for tag, (_, message, memory) in enumerate(receives):
            assert memory.raw.startswith(GUARD) and memory.raw.endswith(GUARD)
            if message.is_complete:
                assert framed(tag, memory.raw[len(GUARD) : -len(GUARD)]) in stream


@pytest.mark.parametrize(
    ("stream", "status"),
    [
        (framed(0, b"12345678", STAMP + 1), 0),  # of another call, so it stays where it is
        (framed(0, b"123456789"), binding.GARBLED),
        (b"", binding.DISCONNECTED),
    ],
)
def test_a_receive_takes_only_its_own_message(stream, status):
    with an_end_and_its_far_socket() as (end, far):
        _, message, memory = end.start(0, 0, b"????????")
        far.sendall(stream)
        far.close()
        assert end.move_until_idle() == status
        assert not message.is_complete and memory.raw == GUARD + b"????????" + GUARD


def stranger_to(invitation):
    return socket.create_connection((invitation.address, invitation.port), 30)


def require_dropped(stranger):
    with stranger, contextlib.suppress(ConnectionResetError):
        assert stranger.recv(1) == b""


def require_admitted(invitation, accepted):
    with dial(invitation, ConnectionName(0), time.monotonic() + 30) as caller:
        caller.sendall(b"!")
        while (
            ConnectionName(0) not in accepted
        ):  # the listener notes a caller just after it has answered
            time.sleep(0.001)
        with accepted[ConnectionName(0)] as callee:
            callee.settimeout(30)
            assert callee.recv(1) == b"!"
    assert [*accepted] == [ConnectionName(0)]


@given(st.lists(st.binary(max_size=60), max_size=4))
def test_a_stranger_is_dropped_whatever_it_says(speeches):
    with Listener(LOOPBACK, [ConnectionName(0)], accepted := {}) as listener:
        for speech in speeches:
            stranger = stranger_to(listener.invitation)
            stranger.sendall(speech)
            with contextlib.suppress(OSError):  # it has been dropped already
                stranger.shutdown(socket.SHUT_WR)
            require_dropped(stranger)
        require_admitted(listener.invitation, accepted)


def test_silent_strangers_hold_nobody_up_and_the_port_then_closes():
    with Listener(LOOPBACK, [ConnectionName(0)], accepted := {}) as listener:
        strangers = [stranger_to(listener.invitation) for _ in range(100)]
        require_admitted(listener.invitation, accepted)
    for stranger in strangers:
        require_dropped(stranger)
    with pytest.raises(ConnectionRefusedError):
        stranger_to(listener.invitation)


def test_both_ends_must_know_their_secret_and_the_caller_must_be_expected():
    with Listener(LOOPBACK, [ConnectionName(0), ConnectionName(1)], accepted := {}) as listener:
        right = listener.invitation
        place = right.address, right.port
        for invitation, line in [
            (Invitation(*place, bytes(16), right.answer), ConnectionName(0)),
            (right, ConnectionName(5)),
            (Invitation(*place, right.password, bytes(16)), ConnectionName(1)),
        ]:
            with pytest.raises(OSError, match="another program answered"):
                dial(invitation, line, time.monotonic() + 30)
    assert [*accepted] == [ConnectionName(1)]
    accepted[ConnectionName(1)].close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these options")
@pytest.mark.parametrize(("chosen", "used"), [(b"bbr", b"reno"), (b"cubic", b"cubic")])
def test_a_nearby_peer_is_not_paced(chosen, used):
    option = (socket.IPPROTO_TCP, socket.TCP_CONGESTION)
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        socket.create_connection(server.getsockname()) as connection,
    ):
        try:
            connection.setsockopt(*option, chosen)
        except OSError:
            pytest.skip(f"this user cannot choose {chosen}")
        dialing._avoid_pacing(connection)
        assert connection.getsockopt(*option, 16).rstrip(b"\0") == used


def test_the_address_follows_our_variable_and_then_the_librarys(monkeypatch):
    monkeypatch.delenv("ARB_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("THEIRS", "nosuch0, 127.0.0.0/8")
    assert address_across_hosts("THEIRS") == LOOPBACK
    monkeypatch.setenv("ARB_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(Unsupported, match="ARB_SOCKET_IFNAME=nosuch0 names no interface"):
        address_across_hosts("THEIRS")


@pytest.mark.parametrize("text", ["1", "121", "2.5", "ten", "-3"])
def test_a_bad_link_timeout_is_refused(text, monkeypatch):
    monkeypatch.setenv("ARB_LINK_TIMEOUT", text)
    with pytest.raises(InputError, match="give whole seconds, from 2 to 120"):
        heartbeats.link_timeout()
