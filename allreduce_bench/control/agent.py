"""A worker's connection to the coordinator.

The main thread carries out commands one at a time. A second thread answers at once, even while
the main thread is stuck in a call, and ends the process when the coordinator or the parent is gone.
"""

import contextlib
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from allreduce_bench.control.channel import Channel, Message
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.backend import Broken

Handlers = Mapping[str, Callable[..., Any]]
_RELEASE = 0.05  # seconds that an aborted call has to return, before its thread is abandoned


def dial(address: tuple[str, int], seconds: float) -> Channel:
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(address, timeout=seconds)
            connection.settimeout(None)
            return Channel(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ArbError(
                    f"rank 0 did not answer at {address[0]}:{address[1]} within {seconds:g} s "
                    f"({error.strerror or error}); set MASTER_ADDR to an address of its host"
                ) from None
            time.sleep(0.1)


class Agent:
    """It is also the worker's `Store`."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.busy = False
        self.muted: Callable[[], bool] = lambda: False  # the fault wrapper's way to play dead
        self._commands: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._serial = self._aborted = 0
        self._runner: threading.Thread | None = None
        self._handover = threading.Lock()

    def tell(self, **message: Any) -> None:
        if not self.muted():
            with contextlib.suppress(OSError):  # the listener is about to end the process
                self.channel.send(**message)

    def request(self, **message: Any) -> Any:
        """Ask the coordinator for something, in the course of a command."""
        self.channel.send(during=self._serial, **message)
        while self._aborted < self._serial:
            answer = self._answers.get()
            if answer.get("during") == self._serial:
                return answer["answer"]
        raise Broken("aborted")

    def put(self, key: str, value: Any) -> None:
        self.channel.send(during=self._serial, put=key, value=value)

    def get(self, keys: list[str]) -> list[Any]:
        return self.request(get=keys)

    def abort(self, stuck: bool) -> None:
        """Make the present command's requests raise. If it may be `stuck`, do not wait for it."""
        self._aborted = self._serial
        self._answers.put({})
        if stuck:
            threading.Thread(target=self._take_over, args=[self._serial], daemon=True).start()

    def serve(self, commands: Handlers, urgent: Handlers, leave: Callable[[int], None]) -> NoReturn:
        """Carry out commands. `leave` gets the exit code, and must end the process."""
        self._handlers, self._leave = commands, leave
        threading.Thread(target=self._listen, args=[urgent], daemon=True).start()
        self._work()

    def _work(self) -> NoReturn:
        self._runner = threading.current_thread()
        while self._runner is threading.current_thread():
            if "leave" in (message := self._commands.get()):
                self._leave(message["leave"])
            self._serial, self.busy = message["serial"], True
            self._carry_out(message, self._handlers)
        while True:  # superseded; returning from the main thread would end the process
            time.sleep(3600)

    def _take_over(self, serial: int) -> None:
        """Not every wait can be aborted: Gloo's cannot once part of its message has arrived."""
        time.sleep(_RELEASE)
        with self._handover:
            if not self.busy or self._serial != serial:
                return
            self._runner = None
        self._work()

    def _carry_out(self, message: Message, handlers: Handlers) -> None:
        try:
            reply = {"value": handlers[message["do"]](**message["with"])}
        except Exception as error:
            text = str(error).strip().partition("\n")[0]
            kind = type(error).__name__
            reply = {"error": text if isinstance(error, ArbError) else f"{kind}: {text}"}
        with self._handover:
            self.busy &= message["serial"] != self._serial
        self.tell(serial=message["serial"], **reply)

    def _listen(self, urgent: Handlers) -> None:
        parent, code, poller = os.getppid(), None, select.poll()
        poller.register(self.channel.socket, select.POLLIN)
        with contextlib.suppress(EOFError):
            while os.getppid() == parent and code is None:
                for message in self.channel.receive() if poller.poll(1000) else ():
                    if "answer" in message:
                        self._answers.put(message)
                    elif message.get("do") in urgent:
                        self._carry_out(message, urgent)
                    else:
                        code = message.get("leave")
                        self._commands.put(message)
                        if code is not None:
                            # Teardown can hang too. The results are on disk by now.
                            time.sleep(message["within"])
        os._exit(1 if code is None else code)
