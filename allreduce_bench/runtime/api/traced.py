"""Register `Allreduce` as a torch operator, so that `torch.compile` keeps it in the graph."""

import itertools
import weakref
from typing import Any

import torch

_numbers = itertools.count()
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_library = torch.library.Library("allreduce_bench", "DEF")
_library.define("call(Tensor? data, Tensor(a!) out, int number, str collective, str op) -> ()")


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


_library.impl("call", _call, "CompositeExplicitAutograd")
torch.library.register_fake("allreduce_bench::call", lambda *_: None, lib=_library)
call = torch.ops.allreduce_bench.call.default
