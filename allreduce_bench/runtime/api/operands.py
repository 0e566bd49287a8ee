"""This module finds the memory of users' arrays and tensors. A numpy array needs no torch."""

import math
import sys
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any, TypeVar

import numpy as np

from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.runtime.buffers import Buffer, CudaBuffer

T = TypeVar("T")
# Length, type, device and address. The address is 0 if the C core cannot use the memory directly.
Description = tuple[int, str, str, int]

_NOT_DENSE = "the tensor has no dense memory; if sparse, use .to_dense()"
_first_byte = c_char.from_buffer  # far cheaper than an array's own `.ctypes`


class _Memo(dict[Any, T]):
    """This dict caches a function's results. `functools.cache` takes three times as long."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function

    def __missing__(self, key: Any) -> T:
        return self.setdefault(key, self._function(key))


def _describer(kind: type) -> Callable[..., Description]:
    """Return the function that finds the length, dtype, device and address of a `kind` object.

    Raise InputError if `kind` is neither a numpy array nor a torch tensor. The returned function
    runs on every call, so it is written for speed.
    """
    torch = sys.modules.get("torch")
    if issubclass(kind, np.ndarray):
        return _array
    if torch and issubclass(kind, torch.Tensor):
        return _tensor
    raise InputError(
        f"cannot reduce a {kind.__name__} in place; pass a torch tensor or a numpy array"
    )


def _array(data: Any, of_any_type: bool = False) -> Description:
    count, dtype = data.size, (_ANY_TYPE_NAMES if of_any_type else _TYPE_NAMES)[data.dtype]
    if count and data.flags.carray:
        # `addressof` is quicker, but numpy offers no buffer for some types, such as dates.
        return (
            count,
            dtype,
            "cpu",
            data.ctypes.data if of_any_type else addressof(_first_byte(data)),
        )
    if not data.flags.writeable:
        raise InputError("the array is read-only, so it cannot hold the result; pass a copy")
    _require_distinct(data.shape, data.strides, data.itemsize)
    return count, dtype, "cpu", 0


def _tensor(data: Any, of_any_type: bool = False) -> Description:
    try:
        address = data.data_ptr()
    except RuntimeError:
        raise Unsupported(_NOT_DENSE) from None
    count, dtype = data.numel(), (_ANY_TYPE_NAMES if of_any_type else _TYPE_NAMES)[data.dtype]
    if address and data.is_cpu and data.is_contiguous() and _is_plain(data):
        return count, dtype, "cpu", address
    if not (data.is_cpu or data.is_cuda):
        raise Unsupported(f"cannot reduce a tensor on {data.device}; move it to the CPU or a GPU")
    if count and not address:
        raise Unsupported(f"a {type(data).__name__} holds no memory itself; pass a plain tensor")
    _require_distinct(data.shape, data.stride())
    return count, dtype, data.device.type, 0


def _is_plain(tensor: Any) -> bool:
    """Return whether a tensor is aligned, and is not a lazily negated view of its memory."""
    return not tensor.is_neg() and not tensor.data_ptr() % tensor.itemsize


def op_name(op: Any) -> str:
    """Return our name for `op`, which is a string or an operator of torch or mpi4py."""
    if isinstance(op, str):
        return op
    if dist := sys.modules.get("torch.distributed"):
        kind = op.op if type(op) is dist.ReduceOp else op
        if isinstance(kind, dist.ReduceOp.RedOpType):
            return kind.name.lower().removesuffix("uct")
    mpi = sys.modules.get("mpi4py.MPI")
    found = (name for name in OPS if mpi and op == getattr(mpi, name.upper(), name))
    return next(found, repr(op))


def dense(data: Any, copy: bool = False) -> Any:
    """Return `data` as a contiguous row-major array or tensor. Copy it if needed, or if `copy`."""
    if DESCRIBERS[type(data)] is _array:
        return data.copy() if copy or not data.flags.carray else data
    if data.layout != sys.modules["torch"].strided:
        raise Unsupported(_NOT_DENSE)
    return data.detach().clone().contiguous() if copy else data.detach().contiguous()


def like(data: Any, count: int) -> Any:
    """Allocate an array or tensor of `count` elements, with the dtype and device of `data`.

    If `count` is a whole number of the rows of `data`, the result differs from `data` only in the
    length of its first axis. Otherwise the result has one dimension.
    """
    rest = tuple(data.shape[1:])
    row = math.prod(rest)
    shape = (count // row, *rest) if row and not count % row else (count,)
    return np.empty(shape, data.dtype) if isinstance(data, np.ndarray) else data.new_empty(shape)


def with_rows(data: Any, rows: int) -> Any:
    """Allocate an array or tensor like `data`, but with `rows` rows along its first axis."""
    shape = (rows, *data.shape[1:])
    return np.empty(shape, data.dtype) if isinstance(data, np.ndarray) else data.new_empty(shape)


class Bytes:
    """This class gives a view of an array or tensor as plain bytes, in its attribute `flat`.

    A collective that only moves data, such as a broadcast, works on `flat`, so it accepts types
    that arb cannot reduce. `address` is the address of `flat`, or 0 if the data is on a GPU.
    """

    def __init__(self, data: Any, is_written: bool, apart_from: Any = None) -> None:
        """Make the view. It is of a copy if `data` is not contiguous or overlaps `apart_from`.

        `is_written` says that the call will write to `flat`. Call `write_back` afterwards.
        """
        self._data = data = data if is_written else dense(data)
        self.count, self.dtype, self.device, _ = DESCRIBERS[type(data)](data, of_any_type=True)
        self.itemsize = data.itemsize
        plain = dense(data, copy=apart_from is not None and overlap(data, apart_from))
        if isinstance(plain, np.ndarray):
            self._is_copy = plain is not data
            self.flat: Any = np.asarray(plain).reshape(-1).view(np.uint8)
        else:
            plain = plain.resolve_conj().resolve_neg()
            self._is_copy = plain.data_ptr() != data.data_ptr()
            self.flat = plain.as_strided((self.count,), (1,)).view(sys.modules["torch"].uint8)
        self._plain = plain
        self.address = DESCRIBERS[type(self.flat)](self.flat)[3]

    def write_back(self) -> None:
        """If `flat` is a view of a copy, copy its values into the caller's array or tensor."""
        if not self._is_copy:
            return
        if isinstance(self._data, np.ndarray):
            self._data[...] = self._plain
        else:
            self._data.detach().copy_(self._plain)


def overlap(one: Any, other: Any) -> bool:
    """Return whether two arrays or tensors may share memory."""
    (start, end), (first, last) = _extent(one), _extent(other)
    return first < end and start < last


def clash(whole: Any, block: Any, own: int) -> bool:
    """Return whether `whole` and `block` may overlap in a way that a call cannot handle.

    `whole` is the full vector of a reduce-scatter or an all-gather, and `block` is this rank's
    share. Only one overlap is allowed: `block` may be exactly the part of `whole` that starts at
    byte `own`.
    """
    (start, end), (first, last) = _extent(whole), _extent(block)
    is_own = first == start + own and (end - start, last - first) == (whole.nbytes, block.nbytes)
    return first < end and start < last and not is_own


def _extent(data: Any) -> tuple[int, int]:
    """Return the address of the lowest byte of `data`, and the address just past the highest."""
    is_array = isinstance(data, np.ndarray)
    start = data.ctypes.data if is_array else data.data_ptr()
    strides = data.strides if is_array else [stride * data.itemsize for stride in data.stride()]
    reaches = [(length - 1) * stride for length, stride in zip(data.shape, strides)]
    lowest = start + sum(min(reach, 0) for reach in reaches)
    highest = start + sum(max(reach, 0) for reach in reaches)
    return lowest, highest + data.itemsize


def without_copy(data: Any, beside: Buffer) -> Buffer | None:
    """Wrap the memory of `data` in a `Buffer`, or return None if the data must be copied.

    To be wrapped, `data` must be a contiguous, aligned tensor on the same GPU as `beside`, and not
    a negated view.
    """
    if isinstance(data, np.ndarray) or data.device != beside.raw.device or not data.is_contiguous():
        return None
    if not _is_plain(data):
        return None
    return CudaBuffer(data.detach().as_strided((data.numel(),), (1,)).view(beside.raw.dtype))


def load(buffer: Buffer, data: Any, dtype: str) -> None:
    """Copy `data` into `buffer` in row-major order, so that ranks may have different strides."""
    if not buffer.size:  # this rank has no input, as in a broadcast whose root is another rank
        return
    if isinstance(data, np.ndarray):
        buffer.write(0, np.asarray(data).ravel().view(np.uint8))
    else:
        buffer.tensor(dtype).view(data.shape).copy_(data.detach())


def store(buffer: Buffer, data: Any, dtype: str) -> None:
    """Copy `buffer`, whose elements are in row-major order, into `data`."""
    if not buffer.size:  # this rank has no output, as in a reduce whose root is another rank
        return
    if isinstance(data, np.ndarray):
        data[...] = buffer.read(0, buffer.size).view(dtype).reshape(data.shape)
    else:
        data.detach().copy_(buffer.tensor(dtype).view(data.shape))


def _type_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ITEMSIZE:
        raise Unsupported(f"cannot reduce {name}; convert it to one of {', '.join(ITEMSIZE)}")
    return name


def _any_type_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if getattr(dtype, "hasobject", False) or name.startswith(("qint", "quint")):
        raise Unsupported(f"cannot send {name}, as its bytes alone do not hold its values")
    return name


def _require_distinct(shape: Any, strides: Any, itemsize: int = 1) -> None:
    """Raise InputError if this shape and these strides may put two elements in the same memory."""
    reach = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape)):
        if length > 1 and stride < reach and all(shape):
            raise InputError(
                "its elements may overlap in memory, as an expanded tensor's do, so it cannot "
                "hold the result; pass a contiguous copy"
            )
        reach += stride * (length - 1)


DESCRIBERS = _Memo(_describer)
_TYPE_NAMES = _Memo(_type_name)
_ANY_TYPE_NAMES = _Memo(_any_type_name)
