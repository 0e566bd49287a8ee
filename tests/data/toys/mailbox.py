"""A toy backend: messages are files in the working folder."""

import itertools
import os
from pathlib import Path

import numpy as np

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.vendors.calls import VendorCalls
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.transports.base import Transport


class MailTransport(Transport):
    name = "mailbox"
    devices = ("cpu",)
    library = "Mailbox 1.0"
    _groups = itertools.count()

    def __init__(self, members):
        super().__init__(members)
        self.group, self.counts = next(self._groups), {}

    def start(self, outgoing, memory, peer, tag):
        me = self.members.index[self.members.node]
        route = (me, peer, tag) if outgoing else (peer, me, tag)
        number = next(self.counts.setdefault((outgoing, route), itertools.count()))
        path = Path("mail", "-".join(map(str, (self.group, *route, number))))
        if outgoing:
            (draft := path.with_suffix(".draft")).write_bytes(memory.data.tobytes())
            os.rename(draft, path)
        return None if outgoing else (path, memory)

    def wait(self, request):
        if request:
            self.poll(request[0].exists, request)
            request[1].data[:] = np.frombuffer(request[0].read_bytes(), np.uint8)

    def allgather(self, mine):
        from allreduce_bench.runtime.buffers import Buffer

        found = [np.empty_like(mine) for _ in self.members.nodes]
        for peer in range(len(found)):
            self.start(True, Buffer(mine), peer, -1)
        for peer, each in enumerate(found):
            self.wait(self.start(False, Buffer(each), peer, -1))
        return found


class MailCalls(VendorCalls):
    def barrier(self):
        return lambda: self.transport.allgather(np.zeros(1, np.uint8))

    def vendor(self, operands, reduction):
        raise Unsupported("Mailbox has no allreduce of its own")


class Mailbox(Backend):
    name = "mailbox"
    transport_type, calls_type = MailTransport, MailCalls
    variables = "MAILBOX_"

    @classmethod
    def join(cls, members, needs, store, address):
        return cls(MailTransport(members))
