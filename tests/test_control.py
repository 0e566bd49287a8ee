"""Typed messages, and what the coordinator makes of bytes that are none."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.bench.cluster.control import agent
from allreduce_bench.bench.cluster.control.admission import dial
from allreduce_bench.bench.cluster.control.channel import Channel
from allreduce_bench.bench.cluster.control.identity import Identity, PrivateFile, Secret, Unproved
from allreduce_bench.bench.cluster.control.messages import Do, Done, Hello, Pulse, Put
from allreduce_bench.bench.cluster.control.workers import Trouble, Workers
from allreduce_bench.bench.faults.kinds.slow import Slow
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure.commands import Exchange, State, Time
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime import codec
from allreduce_bench.runtime.hosts import HostView

PLAIN = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(st.recursive(PLAIN | st.frozensets(st.integers()), lambda v: st.lists(v).map(tuple)))
def test_values_come_back_as_they_were(value):
    assert codec.decode(codec.encode(Put(1, "key", value))) == Put(1, "key", value)


@pytest.mark.parametrize(
    ("caller", "message"),
    [
        (Secret("right"), None),
        (Secret("wrong"), "belongs to another job or user"),
        (Identity("right"), "proves its user by 'a secret'"),
    ],
)
def test_only_a_caller_with_the_secret_is_admitted_and_idle_ones_stall_nothing(caller, message):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        address, workers = listener.getsockname(), Workers(listener, Secret("right"), 1)
        for junk in (b"", b"half a li", b"\xff" * 9000, b"one two three\n"):
            stack.enter_context(socket.create_connection(address)).sendall(junk)
        admitted = stack.enter_context(ThreadPoolExecutor()).submit(workers.admit, 1, 30)
        if message:
            with pytest.raises(ArbError, match=message):
                dial(address, caller, 5)
        channel = dial(address, Secret("right"), 5)
        stack.enter_context(channel.socket)
        channel.send(Hello(0, 1234, "127.0.0.1", (), HostView.here(), None))
        admitted.result()
        assert workers.hellos[0].pid == 1234
        workers.dismiss(0, orderly=False)


def test_a_private_file_proves_the_user_only_while_it_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    coordinator = PrivateFile("token")
    coordinator.create()
    (file,) = tmp_path.iterdir()
    assert coordinator.accepts(PrivateFile("token").prove(b"x"), b"x", None)
    assert not coordinator.accepts(Identity("token").prove(b"x"), b"x", None)
    file.chmod(0o644)
    with pytest.raises(Unproved, match="not private"):
        PrivateFile("token").prove(b"x")
    coordinator.remove()
    assert not file.exists()
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    with pytest.raises(Unproved, match=r"cannot be made.*ARB_SECRET"):
        PrivateFile("token").create()


@contextmanager
def one_admitted_worker():
    """Yield the coordinator's `Workers`, with a timeout of 2 s, and the one worker's channel."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        workers = Workers(listener, Identity("token"), 2)
        admitted = pool.submit(workers.admit, 1, 30)
        channel = dial(listener.getsockname(), Identity("token"), 5)
        with channel.socket:
            channel.send(Hello(0, 1234, "127.0.0.1", (), HostView.here(), None))
            admitted.result()
            yield workers, channel
            workers.dismiss(0, orderly=False)


def test_the_others_give_up_on_a_frozen_host_before_its_ranks_are_killed():
    with one_admitted_worker() as (workers, channel):
        workers._beating, beats = True, []  # keep_alive would also watch this process
        workers._beat()
        for _ in range(2):
            with workers.loading():
                pass
        while len(beats) < 5:
            beats += channel.receive()
    limits = [(beat.patience, beat.frozen) for beat in beats]
    assert limits == [(36, 38), (36, 38), (6, 8), (6, 38), (6, 8)]


def test_messages_keep_their_types():
    sent = (
        Do(3, Time(0, 1, 2)),
        Done(3, State(frozenset({(1, "lo")}), ("lo",), True, None)),
        Injection((Slow((0, 1), 2.5, at=1),), trigger=0),
        Exchange(((0, 1), (2, 3))),
    )
    assert codec.decode(codec.encode(sent)) == sent


@pytest.mark.parametrize(
    "line",
    [
        b"GET / HTTP/1.1",
        b'{"$type": ["socket", "socket"]}',
        b'{"$type": ["no.such.module", "Hello"]}',
        b'{"$type": ["allreduce_bench.bench.cluster.control.messages", "Leave"], "colour": 1}',
        b'{"$type": ["allreduce_bench.bench.faults.kinds.slow", "Slow"],'
        b' "link": null, "factor": 0}',
    ],
)
def test_anything_else_ends_the_connection(line):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as end,
    ):
        sender.sendall(line + b"\n")
        with pytest.raises(EOFError):
            Channel(end).receive()


def yields_before_a_command(monkeypatch, stays_awake):
    """Return how often an idle agent gives up its core, on a clock that ticks 1 ms each time."""
    clock = SimpleNamespace(now=0.0, yields=0)

    def yield_core():
        clock.now += 0.001
        clock.yields += 1

    monkeypatch.setattr(agent, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(agent.machine, "yield_core", yield_core)
    monkeypatch.setattr(agent.Agent, "_next", Mock(return_value="the command"))
    idle = agent.Agent(channel=None)
    idle.stays_awake, idle.progress = stays_awake, (progress := Mock())
    assert idle._next_command() == "the command"
    assert progress.call_count == clock.yields  # another rank's call may depend on this one's
    return clock.yields


def test_a_rank_with_its_own_core_polls_for_20_ms_and_then_sleeps(monkeypatch):
    assert yields_before_a_command(monkeypatch, stays_awake=True) == 20


def test_a_rank_that_shares_its_core_sleeps_at_once(monkeypatch):
    assert yields_before_a_command(monkeypatch, stays_awake=False) == 0


@pytest.mark.parametrize(
    ("seconds", "answers", "has_watchdog", "frozen"),
    [
        (6, False, True, {0}),
        (0.5, False, True, set()),
        (6, True, True, set()),
        (6, False, False, set()),
    ],
)
def test_a_worker_that_ends_long_after_its_last_answer_was_frozen(
    monkeypatch, seconds, answers, has_watchdog, frozen
):
    """Its own watchdog ends a frozen worker, which must not then be said to have died."""
    with one_admitted_worker() as (workers, channel):
        workers._beating = has_watchdog
        clock = Mock(monotonic=Mock(return_value=0.0))
        monkeypatch.setattr(f"{Workers.__module__}.time", clock)
        serial = workers.send({0: Pulse()})
        if answers:
            channel.send(Done(serial, None))
            assert list(workers.receive(30)) == [(0, Done(serial, None))]
        clock.monotonic.return_value = seconds
        channel.socket.close()
        workers.receive(30)
        assert (workers.closed, workers.frozen) == ({0}, frozen)


@pytest.mark.parametrize("timeout", [0.5, 2, 10, 60])
@pytest.mark.parametrize("loading", [False, True])
def test_a_frozen_worker_is_noticed_before_its_watchdog_ends_it(monkeypatch, timeout, loading):
    """Otherwise torchrun would see a rank die, and end the job before arb can name that rank."""
    clock = Mock(monotonic=Mock(return_value=0.0))

    def hear_nothing(seconds):
        clock.monotonic.return_value += seconds + 0.001
        return []

    monkeypatch.setattr(f"{Workers.__module__}.time", clock)
    workers, channel = Workers(Mock(), Identity("token"), timeout), Mock()
    workers._channels, workers.hellos = {0: channel}, {0: Mock(launched=None)}
    workers._beating, workers._own_grace, workers.receive = True, 0.0, hear_nothing
    with workers.loading() if loading else nullcontext():
        workers._beat()
        (beat,) = channel.offer.call_args.args
        with pytest.raises(Trouble, match="nothing finished"):
            workers.ask({0: Time(0, 1, 1)}, None)
    assert timeout < clock.monotonic() < beat.frozen - 2
