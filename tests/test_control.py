"""Typed messages, and what the coordinator makes of bytes that are none."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.control.channel import Channel
from allreduce_bench.control.messages import Do, Done, Put
from allreduce_bench.faults.kinds.slow import Slow
from allreduce_bench.faults.wrapper import Injection
from allreduce_bench.measure.commands import Exchange, State, Time
from allreduce_bench.runtime import codec

PLAIN = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(st.recursive(PLAIN | st.frozensets(st.integers()), lambda v: st.lists(v).map(tuple)))
def test_values_come_back_as_they_were(value):
    assert codec.decode(codec.encode(Put(1, "key", value))) == Put(1, "key", value)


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
        b'{"$type": ["allreduce_bench.control.messages", "Leave"], "colour": 1}',
        b'{"$type": ["allreduce_bench.faults.kinds.slow", "Slow"], "link": null, "factor": 0}',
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
