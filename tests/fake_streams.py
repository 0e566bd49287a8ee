"""CUDA's streams for the stand-in: they track which has waited for which, and report races.

Every operation on device memory runs at once, but is noted under the current stream. Two operations
race if they overlap, one of them writes, and no chain of waits puts one before the other. A copy to
the host that does not block lands only once the host has waited for it.
"""

import contextlib
from collections import Counter
from typing import NamedTuple
from unittest import mock

import fake_cuda
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from allreduce_bench.runtime import cuda
from allreduce_bench.runtime.buffers import Buffer


class Stream:
    def __init__(self):
        self.after = Counter()  # how many operations of each stream its next one must follow

    def wait_stream(self, other):
        self.after |= other.after


class Event:
    def __init__(self, device):
        self._device, self._after = device, Counter()

    def record(self, stream):
        self._after = stream.after.copy()

    def synchronize(self):
        self._device.host_has_waited_for(self._after)


class Access(NamedTuple):
    stream: Stream
    number: int  # of the operation, on that stream
    start: int
    end: int
    writes: bool
    name: str


class Device(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.main = self.current = Stream()
        self.races = []
        self._done = Counter()  # how many operations of each stream the host has waited for
        self._buffers, self._accesses, self._downloads = [], [], []

    def allocate(self, size, device="cuda"):
        """The memory is never freed, so that no address has two meanings."""
        self._buffers.append(fake_cuda.allocate(size, "cuda"))
        return self._buffers[-1]

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def host_has_waited_for(self, operations):
        self._done |= operations
        downloads, self._downloads = self._downloads, []
        for download in downloads:
            stream, number, target, data = download
            if number <= self._done[stream]:
                target.copy_(data)
            else:
                self._downloads.append(download)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, stream = kwargs or {}, self.current
        if not function.is_view:
            stream.after |= self._done
            stream.after[stream] += 1
            parameters = function._schema.arguments
            given = dict(zip((each.name for each in parameters), args)) | kwargs
            for parameter in parameters:
                if self._holds(value := given.get(parameter.name)):
                    writes = bool(parameter.alias_info and parameter.alias_info.is_write)
                    self._note(value, writes, str(function))
            is_copy = function is torch.ops.aten.copy_.default
            if is_copy and given.get("non_blocking") and not self._holds(args[0]):
                self._downloads.append((stream, stream.after[stream], args[0], args[1].clone()))
                return args[0]
        return function(*args, **kwargs)

    def _holds(self, value):
        if not (torch.is_tensor(value) and value.numel()):
            return False
        return any(0 <= value.data_ptr() - each.address < each.size for each in self._buffers)

    def _note(self, tensor, writes, name):
        stream, start = self.current, tensor.data_ptr()
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
        end = start + (last + 1) * tensor.itemsize
        for other in self._accesses:
            clashes = other.start < end and start < other.end and (writes or other.writes)
            if clashes and stream.after[other.stream] < other.number:
                self.races.append(f"{name} has not waited for {other.name} on another stream")
        self._accesses.append(Access(stream, stream.after[stream], start, end, writes, name))


@contextlib.contextmanager
def device():
    """Within this, every new Buffer is device memory. It fails at the end if there was a race."""
    fake = Device()
    streams = {"stream": fake.using, "current_stream": lambda: fake.current}
    with (
        mock.patch.multiple(torch.cuda, Event=lambda: Event(fake), **streams),
        mock.patch.multiple(cuda, own_stream=Stream, pin=lambda memory: None),
        mock.patch.object(Buffer, "allocate", fake.allocate),
        fake,
    ):
        yield fake
    assert not fake.races, f"a race: {fake.races[0]}"
