"""The Python executor: replays a tape on tensors, on GPUs or without the C core.

The C core is tested against it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from allreduce_bench.runtime.backend import Backend
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.tape import Hook, Start, Tape

COMBINE: dict[str, Callable[..., object]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def divide(tensor: torch.Tensor, ranks: int) -> None:
    """Finish an average. Integers divide toward zero, as NCCL's do.

    It allocates nothing: a CUDA graph would keep that memory in a pool of its own.
    """
    if tensor.is_floating_point():
        tensor.div_(ranks)
    elif ranks <= torch.iinfo(tensor.dtype).max:
        tensor.div_(ranks, rounding_mode="trunc")
    elif -ranks == torch.iinfo(tensor.dtype).min:
        tensor.div_(-ranks, rounding_mode="trunc").neg_()
    else:
        tensor.zero_()


class _Requests:
    """Apart from the executor, so that no cycle keeps its memory once it has been dropped."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._started: dict[int, Any] = {}
        self.awaited: int | None = None

    def start(self, number: int, how: tuple[bool, Buffer, int, int]) -> None:
        self._started[number] = self._backend.start(*how)

    def wait(self, number: int, peer: int) -> None:
        self.awaited = peer
        self._backend.wait(self._started[number])
        self.awaited = self._started[number] = None


class Executor(Collective):
    def __init__(
        self,
        backend: Backend,
        tape: Tape,
        buffer: Buffer,
        scratch: Buffer,
        reduction: Reduction,
    ) -> None:
        super().__init__(buffer)
        self._envelopes, members = tape.envelopes, backend.members
        self._scratch, self._reduction = scratch, reduction
        self._requests = requests = _Requests(backend)
        self._actions: list[Callable[[], object]] = []
        for each in tape.instructions:
            if isinstance(each, Hook):
                self._actions.append(each.call)
            elif isinstance(each, Fold):
                self._actions += self._fold(each, COMBINE[reduction.combine])
            elif isinstance(each, Start):
                outgoing, peer, tag, lo, hi, *_ = tape.envelopes[each.envelope]
                memory = self._memory(each.envelope, lo, hi)
                how = (outgoing, memory, members.index[peer], tag)
                self._actions.append(partial(requests.start, each.envelope, how))
            else:
                peer = tape.envelopes[each.envelope].peer
                self._actions.append(partial(requests.wait, each.envelope, peer))
        if reduction.op == "avg" and not members.is_helper:
            self._actions.append(partial(divide, buffer.tensor(reduction.dtype), reduction.ranks))

    def __call__(self) -> None:
        for action in self._actions:
            action()

    @property
    def awaited(self) -> int | None:
        return self._requests.awaited

    def _memory(self, number: int, lo: int, hi: int) -> Buffer:
        """Where the elements [lo, hi) of an envelope, or this node's own, lie."""
        whole, shift, itemsize = self.buffer, 0, self._reduction.itemsize
        if number != OWN and (envelope := self._envelopes[number]).scratch is not None:
            whole, shift = self._scratch, envelope.scratch - envelope.lo
        return whole.part((lo + shift) * itemsize, (hi + shift) * itemsize)

    def _fold(self, fold: Fold, combine: Callable[..., object]) -> list[Callable[[], object]]:
        target, first, *others = (
            self._memory(source, fold.lo, fold.hi).tensor(self._reduction.dtype)
            for source in (OWN, *fold.sources)
        )
        if not others:
            return [partial(target.copy_, first)]
        # Partial results overwrite the first source, which nothing reads again.
        outputs = [first] * (len(others) - 1) + [target]
        return [partial(combine, first, other, out=out) for other, out in zip(others, outputs)]
