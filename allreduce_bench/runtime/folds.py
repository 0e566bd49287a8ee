"""Turn a tape's folds (its reduce instructions) into torch calls, for the Python executor.

The calls allocate no memory, and they round at the same points as the C core's kernels. They also
use the C core's format for "wide" values: partial sums that take twice the bytes of an element, to
avoid rounding or overflow. native/tape.h describes that format.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from allreduce_bench.elements import IDEMPOTENT, is_16_bits
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.schedule.order import joins, reduced
from allreduce_bench.schedule.tape import Area, Combine, Location

Action = Callable[[], object]
COMBINE: dict[str, Callable[..., object]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
_BATCH = 1 << 22  # elements that are widened at a time, which bounds the temporary memory


class _Operand(NamedTuple):
    tensor: torch.Tensor
    is_spare: bool  # nothing else reads the tensor, so a partial result may overwrite it


class Folder:
    """A folder turns the folds (reduce instructions) of one tape into torch calls.

    All of these calls share the same temporary memory.
    """

    def __init__(
        self, reduction: Reduction, folds: Sequence[Combine], like: torch.Tensor, received: int = 0
    ) -> None:
        """Prepare for `folds`. `like` is any tensor with the data's dtype and device.

        The first `received` elements of scratch memory are reserved for incoming messages. The tape
        reads each of these elements only once, so a fold may overwrite them with a partial result.
        """
        self._received = received
        self._reduction, self._combine = reduction, COMBINE[reduction.combine]
        self._is_16_bits = is_16_bits(reduction.dtype)
        # A wide value is a column. For 16-bit floats it holds one float32. For other types it
        # holds the sum, and below that the sum of the scaled-down values.
        self._rows = 1 if self._is_16_bits else 2
        self._like = like.new_empty(0, dtype=torch.float32 if self._is_16_bits else like.dtype)
        longest = max((fold.length for fold in folds if self._widens(fold)), default=0)
        self._longest = min(longest, _BATCH)
        self._temporaries: list[torch.Tensor] = []
        self._constants: dict[int, torch.Tensor] = {}
        self._is_finite = like.new_empty(self._longest * (self._rows - 1), dtype=torch.bool)

    def actions(
        self, fold: Combine, target: torch.Tensor, sources: Sequence[torch.Tensor]
    ) -> list[Action]:
        """Return the torch calls that reduce `sources` into `target`, as `fold` describes.

        Where `fold` marks a location as wide (two elements' worth of bytes for each value), its
        tensor has `2 * fold.length` elements.
        """
        if len(sources) == 1:
            return [partial(target.copy_, sources[0])]
        if not self._widens(fold):
            return self._in_own_type(fold, target, sources)
        locations = (fold.target, *fold.sources)
        whole = [
            tensor.view(self._like.dtype).view(fold.length, -1).T if location.wide else tensor[None]
            for location, tensor in zip(locations, (target, *sources))
        ]
        actions: list[Action] = []
        for at in range(0, fold.length, _BATCH):
            target, *sources = (tensor[:, at : at + _BATCH] for tensor in whole)
            actions += self._in_wide_type(fold, target, sources)
        return actions

    def _widens(self, fold: Combine) -> bool:
        if fold.mean or any(location.wide for location in (fold.target, *fold.sources)):
            return True
        rounds = self._is_16_bits and self._reduction.op not in IDEMPOTENT
        return rounds and len(fold.sources) > 2

    def _in_own_type(
        self, fold: Combine, target: torch.Tensor, sources: Sequence[torch.Tensor]
    ) -> list[Action]:
        """Return the calls that reduce `sources` two at a time, without a wider type.

        A partial result overwrites one of its two operands, if nothing reads that operand again.
        Otherwise it gets memory of its own, which is allocated now and not during the call.
        """
        actions: list[Action] = []

        def join(left: _Operand, right: _Operand) -> _Operand:
            if len(actions) + 2 == len(sources):
                out = target
            elif left.is_spare or right.is_spare:
                out = left.tensor if left.is_spare else right.tensor
            else:
                out = torch.empty_like(target)
            actions.append(partial(self._combine, left.tensor, right.tensor, out=out))
            return _Operand(out, is_spare=True)

        spare = (self._is_spare(location, fold) for location in fold.sources)
        reduced(map(_Operand, sources, spare), joins(len(sources), fold.in_tree), join)
        return actions

    def _is_spare(self, source: Location, fold: Combine) -> bool:
        """Return whether `fold` may overwrite its `source`, because nothing reads it again."""
        if source == fold.target:
            return fold.sources.count(source) == 1
        return source.area == Area.SCRATCH and source.at < self._received

    def _in_wide_type(
        self, fold: Combine, target: torch.Tensor, sources: Sequence[torch.Tensor]
    ) -> list[Action]:
        actions: list[Action] = []
        length, depth = target.shape[1], 0
        for number, times in enumerate(joins(len(sources), fold.in_tree)):
            top = self._temporary(depth, length)
            if fold.mean and not fold.sources[number].wide:
                factors = self._constant(fold.mean.factors[number])
                actions.append(partial(torch.mul, sources[number], factors, out=top))
            else:
                actions.append(partial(top.copy_, sources[number]))
            depth += 1
            for _ in range(times):
                depth -= 1
                left, right = self._temporary(depth - 1, length), self._temporary(depth, length)
                actions.append(partial(self._combine, left, right, out=left))

        total = self._temporary(0, length)
        if fold.mean and not fold.target.wide:
            # On GPUs only a tensor as the divisor gives a true division.
            actions.append(partial(total.div_, self._constant(fold.mean.divisor)))
            if not self._is_16_bits:
                size, is_finite = self._temporary(1, length)[0], self._is_finite[:length]
                return [
                    *actions,
                    partial(torch.abs, total[0], out=size),
                    partial(torch.lt, size, torch.inf, out=is_finite),
                    partial(torch.where, is_finite, total[0], total[1], out=target[0]),
                ]
        return [*actions, partial(target.copy_, total)]

    def _temporary(self, depth: int, length: int) -> torch.Tensor:
        """Return temporary memory for entry `depth` of the stack of partial results."""
        if depth == len(self._temporaries):
            self._temporaries.append(self._like.new_empty(self._rows, self._longest))
        return self._temporaries[depth][:, :length]

    def _constant(self, value: int) -> torch.Tensor:
        """Return an average's factor or divisor as a column tensor, to apply to partial sums.

        For float32 and float64, the column holds `value` for the plain sum, and below it `value *
        scale` for the scaled-down sum. For 16-bit floats it holds only `value * scale`.
        """
        if value not in self._constants:
            self._constants[value] = column = self._like.new_full((self._rows, 1), value)
            column[-1].fill_(value * self._reduction.scale)
        return self._constants[value]
