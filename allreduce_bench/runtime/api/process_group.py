"""The process group behind `init_process_group("arb")`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.api.elastic import Call, Elastic
from allreduce_bench.runtime.api.queue import Queue
from allreduce_bench.runtime.torch_groups import reduce_op

NAME = "arb"
_TYPES = {getattr(torch, name): name for name in ITEMSIZE}
_OPS = {reduce_op(name): name for name in OPS}
_GATHER: Call = ALLGATHER.name, "uint8", "sum"  # it only copies, so one plan serves every type
_Group: Any = dist.ProcessGroup  # whose methods differ between versions
_C: Any = torch._C
Tensors = list[Tensor]
Backends = dict[str, tuple[Any, Any]]  # by device: torch's name for its type, and the backend


def with_backends(group: dist.ProcessGroup, backends: Backends) -> Any:
    for device, (kind, backend) in backends.items():
        group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(backends["cpu"][0])
    return group


def _first(tensors: Any) -> Tensor | None:
    if isinstance(tensors, list | tuple):
        return next((each for each in map(_first, tensors) if each is not None), None)
    return tensors if isinstance(tensors, Tensor) else None


def _frozen(value: Any) -> Any:
    """A copy of lists and options, which the caller may change before a call has run."""
    if isinstance(value, list):
        return [*map(_frozen, value)]
    if not hasattr(value, "timeout"):
        return value
    options = type(value)()
    for name in ("reduceOp", "rootRank", "rootTensor", "timeout", "asyncOp"):
        if hasattr(value, name):
            setattr(options, name, getattr(value, name))
    return options


def _is_traced() -> bool:
    """Whether torch must see the call as one of its own operators."""
    return _C._are_functorch_transforms_active() or bool(
        _C._len_torch_dispatch_stack() and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)
    )


def _fit(tensors: Sequence[Any], like: Any, count: int | None = None) -> bool:
    """Whether all are ordinary host tensors of one type, and of any `count` that is given."""
    return all(
        isinstance(each, Tensor)
        and type(each).__torch_dispatch__ is Tensor.__torch_dispatch__
        and each.is_cpu
        and each.layout is torch.strided
        and each.dtype is like.dtype
        and not each.is_quantized
        and (count is None or each.numel() == count)
        for each in tensors
    )


class ArbGroup(_Group):
    """Our schedules run what they can, and every other collective takes its turn among them.

    What is not defined here goes straight to `backends`: sends and receives must not queue.
    """

    def __init__(self, elastic: Elastic, in_turn: Any, direct: Any, backends: Backends) -> None:
        """`in_turn` and `direct` are plain groups; the second has the same `backends`."""
        super().__init__(direct.rank(), direct.size())
        with_backends(self, backends)
        self.elastic, self._queue, self._ranks = elastic, Queue(), direct.size()
        self._in_turn, self._direct = in_turn, direct
        self._token = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self._close = weakref.finalize(self, _close, self._queue, elastic)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._direct.get_group_store()

    def shutdown(self) -> None:
        self._close()
        self._in_turn = None
        self._direct.shutdown()

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        if getattr(getattr(opts, "device", None), "type", "cpu") != "cpu":
            return self._direct.barrier(opts)
        call = ALLREDUCE.name, "uint8", "max"
        run = functools.partial(self._run, [], self._reduce, call, [self._token])
        limit = timeout or getattr(opts, "timeout", opts)
        limit = limit if limit and limit > timedelta(0) else None
        return self._queue.submit(run, getattr(opts, "asyncOp", True), limit)

    # Each of these gives None for a call that our schedules cannot run.

    def _allreduce(self, tensors: Any, opts: Any = None) -> Any:
        given = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._allreduce_many(given, opts) if len(given) == 1 else None

    def _allreduce_many(self, tensors: Tensors, opts: Any = None) -> Any:
        if (call := _call(ALLREDUCE.name, tensors, opts)) and _fit(tensors, tensors[0]):
            return self._submit(opts, [*tensors], self._reduce, call, [*tensors])
        return None

    def _scatter_list(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        fits = self._are_lists(inputs, outputs) and len(outputs) == 1
        if fits and (call := _call(REDUCE_SCATTER.name, outputs, opts)):
            return self._submit(opts, [*outputs], self._halves, call, [[*outputs]], _frozen(inputs))
        return None

    def _gather_list(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if self._are_lists(outputs, inputs) and len(inputs) == 1:
            owed = _frozen(outputs)
            return self._submit(opts, owed[0], self._halves, _GATHER, owed, [[*inputs]])
        return None

    def _gather_lists(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Any:
        """Here `outputs` has a list for each rank."""
        lists = [list(each) for each in zip(*outputs)]
        if all(len(each) == len(inputs) for each in outputs) and self._are_lists(lists, inputs):
            result = [tensor for each in outputs for tensor in each]
            return self._submit(opts, result, self._halves, _GATHER, lists, [[t] for t in inputs])
        return None

    def _scatter_one(self, output: Tensor, given: Tensor, opts: Any = None) -> Any:
        return self._scatter([output], [given], opts)

    def _gather_one(self, output: Tensor, given: Tensor, opts: Any = None) -> Any:
        return self._gather([output], [given], opts)

    def _are_lists(self, lists: Any, blocks: Any) -> bool:
        """Whether each of `blocks` has a list with one like it for each rank."""
        return (
            isinstance(blocks, list)
            and len(lists) == len(blocks) > 0
            and _fit(blocks, blocks[0])
            and all(
                len(each) == self._ranks and _fit(each, block, block.numel())
                for each, block in zip(lists, blocks)
            )
        )

    def _are_wholes(self, wholes: Tensors, blocks: Tensors) -> bool:
        return (
            len(wholes) == len(blocks) > 0
            and _fit(blocks, blocks[0])
            and all(_fit([w], b, b.numel() * self._ranks) for w, b in zip(wholes, blocks))
        )

    def _scatter(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        if (call := _call(REDUCE_SCATTER.name, outputs, opts)) and self._are_wholes(
            inputs, outputs
        ):
            lists = [[each] for each in outputs], [[each] for each in inputs]
            return self._submit(opts, [*outputs], self._halves, call, *lists)
        return None

    def _gather(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        if self._are_wholes(outputs, inputs):
            lists = [[each] for each in outputs], [[each] for each in inputs]
            return self._submit(opts, [*outputs], self._halves, _GATHER, *lists)
        return None

    def _submit(self, opts: Any, result: Tensors, *action: Any) -> Any:
        run = functools.partial(self._run, result, *action)
        return self._queue.submit(run, getattr(opts, "asyncOp", True))

    def _run(self, result: Tensors, action: Callable[..., None], *arguments: Any) -> Tensors:
        try:
            action(*arguments)
        except ArbError as error:
            raise dist.DistBackendError(f"arb: {error}") from None
        return result

    def _reduce(self, call: Call, tensors: Tensors) -> None:
        flat = _joined(tensors)
        self.elastic.run(call, flat.data_ptr(), flat.data_ptr(), flat.nbytes, flat)
        _spread(flat, tensors)

    def _halves(self, call: Call, outputs: list[Tensors], inputs: list[Tensors]) -> None:
        """Each list stands for its tensors, end to end."""
        for owed, given in zip(outputs, inputs):
            source, target = _joined(given), _joined(owed, empty=True)
            block, whole = (source, target) if call is _GATHER else (target, source)
            size, offset = block.nbytes, block.data_ptr() - whole.data_ptr()
            if -size < offset < whole.nbytes and offset != size * self.rank():
                source = source.detach().clone()
            self.elastic.run(call, source.data_ptr(), target.data_ptr(), size, (source, target))
            _spread(target, owed)

    def _forward(self, name: str, *arguments: Any, **named: Any) -> Any:
        tensor = _first([*arguments, *named.values()])
        if tensor is not None and not tensor.is_cpu:  # streams order these
            return getattr(self._direct, name)(*arguments, **named)
        if _is_traced():
            self._queue.drain()
            return getattr(self._direct, name)(*arguments, **named)
        given, keys = _frozen([*arguments]), {key: _frozen(each) for key, each in named.items()}
        inferring, records = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def run() -> Any:
            with torch.inference_mode(inferring), torch.set_grad_enabled(records):
                work = getattr(self._in_turn, name)(*given, **keys)
                work.wait()
            try:
                return work.get_future().wait()
            except RuntimeError:  # some of Gloo's have none
                return [tensor]

        later = all(getattr(each, "asyncOp", True) for each in (*arguments, *named.values()))
        return self._queue.submit(run, later)


def _define(name: str, ours: Callable[..., Any] | None) -> None:
    """Ours take the forms that torch.distributed calls: tensors by position, then options."""
    most = ours.__code__.co_argcount - 1 if ours else 0

    def method(self: ArbGroup, *arguments: Any, **named: Any) -> Any:
        usual = most - 1 <= len(arguments) <= most and (not named or [*named] == ["opts"])
        work = ours(self, *arguments, **named) if ours and usual and not _is_traced() else None
        return work or self._forward(name, *arguments, **named)

    setattr(ArbGroup, name, method)


for _names, _ours in {  # where there are two, later versions of torch call the second
    "allreduce": ArbGroup._allreduce,
    "allreduce_coalesced": ArbGroup._allreduce_many,
    "reduce_scatter": ArbGroup._scatter_list,
    "_reduce_scatter_base reduce_scatter_single": ArbGroup._scatter_one,
    "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": ArbGroup._scatter,
    "allgather": ArbGroup._gather_list,
    "allgather_coalesced": ArbGroup._gather_lists,
    "_allgather_base all_gather_single": ArbGroup._gather_one,
    "allgather_into_tensor_coalesced all_gather_single_coalesced": ArbGroup._gather,
    "broadcast reduce gather scatter alltoall alltoall_base all_to_all_single": None,
}.items():
    for _name in filter(functools.partial(hasattr, _Group), _names.split()):
        _define(_name, _ours)


def _call(collective: str, tensors: Tensors, opts: Any) -> Call | None:
    """None unless the C core has the type and the operator."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    name = _OPS.get(getattr(op, "op", op))
    dtype = _TYPES.get(tensors[0].dtype) if tensors else None
    return (collective, dtype, name) if dtype and name else None


def _joined(tensors: Tensors, empty: bool = False) -> Tensor:
    """In one piece of memory, in index order: the tensor itself, if it is one already."""
    first = tensors[0]
    if len(tensors) == 1 and first.is_contiguous() and not (first.is_neg() or first.is_conj()):  # noqa: SIM102
        if (address := first.data_ptr()) and not address % first.itemsize:
            return first
    with torch.inference_mode():
        flat = first.new_empty(sum(each.numel() for each in tensors))
        for each, part in () if empty else _beside(flat, tensors):
            part.copy_(each)
    return flat


def _spread(flat: Tensor, tensors: Tensors) -> None:
    if flat is not tensors[0]:
        with torch.inference_mode():
            for each, part in _beside(flat, tensors):
                each.data.copy_(part)  # which autograd does not count as a change


def _beside(flat: Tensor, tensors: Tensors) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split([each.numel() for each in tensors])
    return [(each, part.view(each.shape)) for each, part in zip(tensors, parts)]


def _close(queue: Queue, elastic: Elastic) -> None:
    queue.close()
    elastic.close()
