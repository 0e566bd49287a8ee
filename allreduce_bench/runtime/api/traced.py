"""Register `Allreduce` as a torch operator, so that `torch.compile` keeps it in the graph."""

import itertools
import weakref
from typing import Any

import torch

_numbers = itertools.count()
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_library = torch.library.Library("allreduce_bench", "DEF")
_library.define("call(Tensor? data, Tensor(a!) out, int number, str collective, str op) -> ()")
_library.define("rooted(Tensor(a!) data, int number, str collective, str op, int root) -> ()")
_library.define(
    "alltoall(Tensor data, Tensor(a!) out, int number, SymInt[]? splits, SymInt[]? out_splits)"
    " -> ()"
)


def number_of(allreduce: Any) -> int:
    """Register `allreduce`, and return the number by which a compiled graph refers to it."""
    _known[number := next(_numbers)] = allreduce
    return number


def _call(data: Any, out: Any, number: int, collective: str, op: str) -> None:
    """Run a compiled graph's collective on the `Allreduce` that is registered as `number`.

    If `data` is None, allreduce `out` in place. Otherwise `collective` names the method to call.
    """
    allreduce = _known[number]
    if data is None:
        allreduce(out, op)
    elif op:
        getattr(allreduce, collective)(data, op, out=out)
    else:
        getattr(allreduce, collective)(data, out=out)


def _rooted(data: Any, number: int, collective: str, op: str, root: int) -> None:
    """Run a compiled graph's broadcast or reduce."""
    if collective == "reduce":
        _known[number].reduce(data, op, root=root)
    else:
        _known[number].broadcast(data, root=root)


def _alltoall(data: Any, out: Any, number: int, splits: Any, out_splits: Any) -> None:
    _known[number].alltoall(data, out=out, splits=splits, out_splits=out_splits)


for _name, _function in (("call", _call), ("rooted", _rooted), ("alltoall", _alltoall)):
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"allreduce_bench::{_name}", lambda *_: None, lib=_library)
call = torch.ops.allreduce_bench.call.default
rooted = torch.ops.allreduce_bench.rooted.default
alltoall = torch.ops.allreduce_bench.alltoall.default
