"""The Python executor: replays a tape on tensors. The C core is tested against it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from allreduce_bench.runtime.backend import Collective, Members, Reduction
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.tape import Hook, Start, Tape

COMBINE: dict[str, Callable[..., object]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Wire(Protocol):
    def start(self, outgoing: bool, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        """Begin a send or a receive; `peer` is numbered as in the library's group."""

    def wait(self, request: Any) -> None: ...


def divide(tensor: torch.Tensor, ranks: int) -> None:
    """Finish an average. Integers divide toward zero, as NCCL's do."""
    if tensor.is_floating_point():
        tensor.div_(ranks)
    elif ranks > torch.iinfo(tensor.dtype).max:
        tensor.copy_(tensor.long().div_(ranks, rounding_mode="trunc"))
    else:
        tensor.div_(ranks, rounding_mode="trunc")


class Executor(Collective):
    def __init__(
        self,
        wire: Wire,
        members: Members,
        tape: Tape,
        buffer: Buffer,
        scratch: Buffer,
        reduction: Reduction,
    ) -> None:
        super().__init__(buffer)
        self._wire, self._envelopes = wire, tape.envelopes
        self._data, self._scratch = buffer.tensor(reduction.dtype), scratch.tensor(reduction.dtype)
        self._requests: list[Any] = [None] * len(tape.envelopes)
        self._awaited: int | None = None
        self._actions: list[Callable[[], object]] = []
        for each in tape.instructions:
            if isinstance(each, Hook):
                self._actions.append(each.call)
            elif isinstance(each, Fold):
                self._actions += self._fold(each, COMBINE[reduction.combine])
            elif isinstance(each, Start):
                outgoing, peer, tag, lo, hi, *_ = tape.envelopes[each.envelope]
                how = (outgoing, self._view(each.envelope, lo, hi), members.index[peer], tag)
                self._actions.append(partial(self._start, each.envelope, how))
            else:
                self._actions.append(partial(self._wait, each.envelope))
        if reduction.op == "avg" and not members.is_helper:
            self._actions.append(partial(divide, self._data, reduction.ranks))

    def __call__(self) -> None:
        for action in self._actions:
            action()

    @property
    def awaited(self) -> int | None:
        return self._awaited

    def _view(self, number: int, lo: int, hi: int) -> torch.Tensor:
        if number == OWN or (envelope := self._envelopes[number]).scratch is None:
            return self._data[lo:hi]
        shift = envelope.scratch - envelope.lo
        return self._scratch[lo + shift : hi + shift]

    def _fold(self, fold: Fold, combine: Callable[..., object]) -> list[Callable[[], object]]:
        target = self._data[fold.lo : fold.hi]
        first, *others = (self._view(source, fold.lo, fold.hi) for source in fold.sources)
        if not others:
            return [partial(target.copy_, first)]
        # Partial results overwrite the first source, which nothing reads again.
        outputs = [first] * (len(others) - 1) + [target]
        return [partial(combine, first, other, out=out) for other, out in zip(others, outputs)]

    def _start(self, number: int, how: tuple[bool, torch.Tensor, int, int]) -> None:
        self._requests[number] = self._wire.start(*how)

    def _wait(self, number: int) -> None:
        self._awaited = self._envelopes[number].peer
        self._wire.wait(self._requests[number])
        self._awaited = self._requests[number] = None
