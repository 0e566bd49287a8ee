"""The process group behind `init_process_group("arb")`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allreduce_bench.api.elastic import Call, Elastic
from allreduce_bench.api.queue import Queue
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.torch_groups import reduce_op

NAME = "arb"
_TYPES = {getattr(torch, name): name for name in ITEMSIZE}
_OPS = {reduce_op(name): name for name in OPS}
_GATHER: Call = ALLGATHER.name, "uint8", "sum"  # it only copies, so one plan serves every type
_Group: Any = dist.ProcessGroup  # whose methods differ between versions
Tensors = list[Tensor]
Backends = dict[str, tuple[Any, Any]]  # by device: torch's name for its type, and the backend


def with_backends(group: dist.ProcessGroup, backends: Backends) -> Any:
    for device, (kind, backend) in backends.items():
        group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(backends["cpu"][0])
    return group


def _first(tensors: Any) -> Tensor | None:
    while isinstance(tensors, list | tuple):
        tensors = tensors[0] if tensors else None
    return tensors if isinstance(tensors, Tensor) else None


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

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Any:
        given = [tensors] if isinstance(tensors, Tensor) else tensors
        call = _call(ALLREDUCE.name, given, opts) if len(given) == 1 else None
        if call and not (more or named) and _fit(given, given[0]):
            return self._submit(opts, given, self._reduce, call, given)
        return self._forward("allreduce", tensors, opts, *more, **named)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        if (call := _call(ALLREDUCE.name, tensors, opts)) and _fit(tensors, tensors[0]):
            return self._submit(opts, tensors, self._reduce, call, tensors)
        return self._forward("allreduce_coalesced", tensors, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> Any:
        if not named and self._are_lists(inputs, outputs) and len(outputs) == 1:  # noqa: SIM102
            if call := _call(REDUCE_SCATTER.name, outputs, opts):
                return self._submit(opts, outputs, self._halves, call, [outputs], inputs)
        return self._forward("reduce_scatter", outputs, inputs, opts, **named)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> Any:
        if not named and self._are_lists(outputs, inputs) and len(inputs) == 1:
            return self._submit(opts, outputs[0], self._halves, _GATHER, outputs, [inputs])
        return self._forward("allgather", outputs, inputs, opts, **named)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Any:
        """Here `outputs` has a list for each rank."""
        lists = [list(each) for each in zip(*outputs)]
        if all(len(each) == len(inputs) for each in outputs) and self._are_lists(lists, inputs):
            result = [tensor for each in outputs for tensor in each]
            return self._submit(opts, result, self._halves, _GATHER, lists, [[t] for t in inputs])
        return self._forward("allgather_coalesced", outputs, inputs, opts)

    def _reduce_scatter_base(self, output: Tensor, given: Tensor, opts: Any = None) -> Any:
        work = self._scatter([output], [given], opts)
        return work or self._forward("_reduce_scatter_base", output, given, opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        work = self._scatter(outputs, inputs, opts)
        return work or self._forward("reduce_scatter_tensor_coalesced", outputs, inputs, opts)

    def _allgather_base(self, output: Tensor, given: Tensor, opts: Any = None) -> Any:
        work = self._gather([output], [given], opts)
        return work or self._forward("_allgather_base", output, given, opts)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        work = self._gather(outputs, inputs, opts)
        return work or self._forward("allgather_into_tensor_coalesced", outputs, inputs, opts)

    # As later versions of torch name them.
    reduce_scatter_single, all_gather_single = _reduce_scatter_base, _allgather_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        if opts and opts.device.type != "cpu":
            return self._direct.barrier(opts)
        run = functools.partial(
            self._run, [], self._reduce, (ALLREDUCE.name, "uint8", "max"), [self._token]
        )
        limit = timeout or (opts and opts.timeout)
        if not limit or limit < timedelta(0):
            return self._queue.submit(run, getattr(opts, "asyncOp", True))
        work = self._queue.submit(run, True)
        work.wait = functools.partial(work.wait, timeout=limit)  # type: ignore[method-assign]
        return work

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

    def _scatter(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        if (call := _call(REDUCE_SCATTER.name, outputs, opts)) and self._are_wholes(
            inputs, outputs
        ):
            lists = [[each] for each in outputs], [[each] for each in inputs]
            return self._submit(opts, outputs, self._halves, call, *lists)
        return None

    def _gather(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        if self._are_wholes(outputs, inputs):
            lists = [[each] for each in outputs], [[each] for each in inputs]
            return self._submit(opts, outputs, self._halves, _GATHER, *lists)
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
        arguments = tuple(each for each in arguments if each is not None)
        tensor = _first(
            [each for each in (*arguments, *named.values()) if _first(each) is not None]
        )
        if tensor is not None and not tensor.is_cpu:  # streams order these
            return getattr(self._direct, name)(*arguments, **named)

        def run() -> Any:
            with torch.inference_mode(inferring):
                work = getattr(self._in_turn, name)(*arguments, **named)
                work.wait()
            try:
                return work.get_future().wait()
            except RuntimeError:  # some of Gloo's have none
                return [_first(arguments)]

        inferring = torch.is_inference_mode_enabled()
        later = getattr(named.get("opts", arguments[-1]), "asyncOp", True)
        return self._queue.submit(run, later)


def _forwarder(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **named: self._forward(name, *arguments, **named)


for _name in ("broadcast", "reduce", "gather", "scatter", "alltoall", "alltoall_base"):
    setattr(ArbGroup, _name, _forwarder(_name))
ArbGroup.all_to_all_single = ArbGroup.alltoall_base


def _call(collective: str, tensors: Tensors, opts: Any) -> Call | None:
    """None unless the C core has the type and the operator."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    name = _OPS.get(getattr(op, "op", op))
    dtype = _TYPES.get(tensors[0].dtype) if tensors else None
    return (collective, dtype, name) if dtype and name else None


def _joined(tensors: Tensors, empty: bool = False) -> Tensor:
    """In one piece of memory, in index order: the tensor itself, if it is one already."""
    first = tensors[0]
    if len(tensors) == 1 and first.is_contiguous() and not first.data_ptr() % first.itemsize:
        return first
    with torch.inference_mode():
        if empty:
            return first.new_empty(sum(each.numel() for each in tensors))
        return torch.cat([each.reshape(-1) for each in tensors])


def _spread(flat: Tensor, tensors: Tensors) -> None:
    if flat is not tensors[0]:
        with torch.inference_mode():
            for each, part in zip(tensors, flat.split([each.numel() for each in tensors])):
                each.copy_(part.view(each.shape))


def _close(queue: Queue, elastic: Elastic) -> None:
    queue.close()
    elastic.close()
