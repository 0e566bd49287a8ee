"""The agent is a worker's end of its connection to the coordinator.

The main thread carries out commands one at a time. A second thread receives the messages, and
carries out urgent commands at once, even while the main thread is stuck in a call. The second
thread also ends the process when the coordinator or the parent process is gone.
"""

import contextlib
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from allreduce_bench.bench.cluster.control.channel import Channel
from allreduce_bench.bench.cluster.control.messages import (
    Answer,
    Beat,
    Do,
    Done,
    Failed,
    Get,
    Leave,
    Meet,
    Numbered,
    Put,
    Strike,
)
from allreduce_bench.bench.cluster.watchdog import Watchdog
from allreduce_bench.errors import ArbError, one_line
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.collective import Broken

T = TypeVar("T")
_RELEASE = 0.05  # seconds that an aborted call has to return, before its thread is abandoned
_TICK = 0.5  # seconds
_AWAKE = 0.02  # seconds for which a worker may poll for its next command
_SOONEST, _LATEST = 0.001, 0.1  # seconds between two calls of `progress`


class Agent:
    """This receives the coordinator's commands on a worker, runs them, and sends the replies.

    Its `put` and `get` implement `Store`, a key-value store that the coordinator keeps for the
    workers.
    """

    def __init__(self, channel: Channel, beat: Beat | None = None) -> None:
        """Set up the agent on a `channel` that is connected to the coordinator.

        The coordinator's heartbeats carry the time limits after which a worker gives up. `beat`
        gives these limits for the time before the first heartbeat arrives.
        """
        self.channel, self._first_beat = channel, beat
        self.busy = False
        self.stays_awake = False  # whether this worker has a core to spare between commands
        self.muted: Callable[[], bool] = lambda: False  # True while an imitated fault silences it
        self.progress: Callable[[], bool] = lambda: False  # polls the library during waits
        self._commands: queue.SimpleQueue[Do | Leave] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._serial = self._aborted = 0
        self._runner: threading.Thread | None = None
        self._handover = threading.Lock()

    def put(self, key: str, value: Any) -> None:
        self.channel.send(Put(self._serial, key, value))

    def get(self, keys: list[str]) -> list[Any]:
        return list(self._request(Get(self._serial, tuple(keys))))

    def meet(self, count: int) -> None:
        """Wait until `count` workers have called this."""
        self._request(Meet(self._serial, count))

    def strike(self) -> None:
        """Ask the coordinator to inject the faults that are due, and wait until it has."""
        self._request(Strike(self._serial))

    def _request(self, message: Numbered) -> Any:
        """Send a request and return the answer. Raise Broken if the command is aborted first."""
        self.channel.send(message)
        while self._aborted < message.serial:
            if (answer := self._next(self._answers)).serial == message.serial:
                return answer.value
        raise Broken("aborted")

    def _next_command(self) -> Do | Leave:
        """Wait for the next command. If `stays_awake` is set, poll for a while before sleeping.

        A virtual machine's host may move a core that sleeps, and a message between two cores can
        then take several times as long as before. Polling keeps the cores in place from one case's
        turn to the next, so that the cases are timed under the same conditions.
        """
        until = time.monotonic() + _AWAKE
        while self.stays_awake and self._commands.empty() and time.monotonic() < until:
            if not self.muted():
                self.progress()
            machine.yield_core()
        return self._next(self._commands)

    def _next(self, messages: queue.SimpleQueue[T]) -> T:
        """Wait for the next item in the queue `messages`, and return it.

        While it waits, this method polls the communication library through `self.progress`. Another
        node's call may be unable to finish unless this node keeps calling the library.
        """
        pause = _SOONEST
        while not self.muted() and self.progress():
            with contextlib.suppress(queue.Empty):
                return messages.get(timeout=pause)
            pause = min(1.5 * pause, _LATEST)
        return messages.get()

    def abort(self, stuck: bool) -> None:
        """Abort the current command: its calls of `get`, `meet` and `strike` raise Broken.

        `stuck` says that the command may be blocked inside the communication library. In that case,
        a new thread takes over the later commands, unless the current command returns soon.
        """
        self._aborted = self._serial
        self._answers.put(Answer(0))
        if stuck:
            threading.Thread(target=self._take_over, args=[self._serial], daemon=True).start()

    def serve(self, worker: object, leave: Callable[[int], NoReturn]) -> NoReturn:
        """Apply commands to `worker` until told to stop. Then call `leave` with the exit code."""
        self._worker, self._leave = worker, leave
        threading.Thread(target=self._listen, daemon=True).start()
        self._work()

    def _work(self) -> NoReturn:
        self._runner = threading.current_thread()
        while self._runner is threading.current_thread():
            if isinstance(message := self._next_command(), Leave):
                if message.within:
                    self._leave(message.code)
                else:
                    os._exit(message.code)
            self._serial, self.busy = message.serial, True
            self._carry_out(message)
        while True:  # superseded; returning from the main thread would end the process
            time.sleep(3600)

    def _take_over(self, serial: int) -> None:
        """Make this thread run all later commands, if command number `serial` is still stuck.

        This is needed because some waits cannot be aborted. For example, Gloo cannot abort a
        receive once part of the message has arrived.
        """
        time.sleep(_RELEASE)
        with self._handover:
            if not self.busy or self._serial != serial:
                return
            self._runner = None
        self._work()

    def _carry_out(self, order: Do) -> None:
        reply: Done | Failed
        try:
            reply = Done(order.serial, order.command.apply(self._worker))
        except Exception as error:
            kind = "" if isinstance(error, ArbError) else f"{type(error).__name__}: "
            reply = Failed(order.serial, kind + one_line(str(error)))
        with self._handover:
            if order.serial == self._serial:
                self.busy = False
        if not self.muted():
            with contextlib.suppress(OSError):  # the listener is about to end the process
                self.channel.send(reply)

    def _listen(self) -> None:
        """Receive messages, and end the process if the coordinator or the parent is gone."""
        parent, poller, watchdog = os.getppid(), select.poll(), Watchdog()
        poller.register(self.channel.socket, select.POLLIN)
        beat, heard = self._first_beat, time.monotonic()
        while os.getppid() == parent:
            try:
                messages = self.channel.receive() if poller.poll(_TICK * 1e3) else []
            except EOFError:
                self._give_up(beat, "has ended")
            if messages:
                heard = time.monotonic()
            elif beat and time.monotonic() - heard > beat.patience:
                self._give_up(beat, f"has not answered for {beat.patience:.3g} s")
            beat = next((each for each in messages[::-1] if isinstance(each, Beat)), beat)
            if beat:
                watchdog.allow(beat.frozen)
            for message in messages:
                match message:
                    case Answer():
                        self._answers.put(message)
                    case Do(command=command) if command.urgent:
                        self._carry_out(message)
                    case Do():
                        self._commands.put(message)
                    case Leave(code, within):
                        self._commands.put(message)
                        time.sleep(within)  # teardown can hang too; the results are on disk
                        os._exit(code)
        os._exit(1)

    def _give_up(self, beat: Beat | None, why: str) -> NoReturn:
        """End this worker because the coordinator is lost.

        One worker on each host first prints the reason `why` to stderr.
        """
        if beat and beat.speaks:
            message = (
                f"arb: the coordinator on {beat.host}, rank 0's host, {why}; "
                "--resume goes on from the rows that it wrote\n"
            )
            with contextlib.suppress(OSError):
                os.write(2, message.encode())
        elif beat:
            # A launcher that ends all ranks at the first exit would cut off the message.
            time.sleep(1)
        os._exit(1)
