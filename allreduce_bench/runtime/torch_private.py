"""This module holds the library's uses of torch's private names.

Importing this module does not import torch.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

_view_kernels: list[Any] = []  # holds the torch Library of `pass_views_to`, to keep it registered


def store_of(group: Any) -> Any:
    import torch.distributed as dist

    return dist.distributed_c10d._get_process_group_store(group)


def host_backend_of(group: Any) -> Any:
    """Return the backend for a group's CPU tensors, without any wrapper for debugging."""
    import torch

    backend = group._get_backend(torch.device("cpu"))
    return getattr(backend, "wrapped_pg", backend)


def uses_cxx11_abi() -> bool:
    import torch

    return torch.compiled_with_cxx11_abi()


def pybind_abi() -> dict[str, str]:
    """Return the macros under which older versions of torch register types with pybind11."""
    import torch

    names = (f"PYBIND11_{name}" for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"))
    values = {name: getattr(torch._C, f"_{name}", None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def set_timeout(backend: Any, timeout: timedelta) -> None:
    setter = getattr(backend, "_set_default_timeout", None) or backend.set_timeout
    setter(timeout)


def shut_down(backend: Any) -> None:
    action = getattr(backend, "shutdown", None) or backend._shutdown  # its name in torch 2.6
    action()


def nccl_options(timeout: timedelta, name: str, global_ranks: list[int]) -> Any:
    import torch.distributed as dist

    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = timeout, name
    options.global_ranks_in_group = global_ranks
    return options


def start_batch(backend: Any) -> None:
    """Have NCCL collect sends and receives, to start them together at `end_batch`."""
    backend._start_coalescing()


def end_batch(backend: Any) -> Any:
    return backend._end_coalescing()


def name_gloo_group(gloo: Any, name: str, global_ranks: list[int]) -> None:
    """Set the group name and ranks under which torch's flight recorder lists the calls of `gloo`.

    This does nothing in versions of torch whose Gloo options have no group name.
    """
    if hasattr(gloo.options, "group_name"):
        gloo.options.group_name, gloo.options.global_ranks_in_group = name, global_ranks


def group_to_record(backend_options: Any) -> Any:
    """Return the process group being made, if torch's flight recorder should record its calls.

    Return None if this torch lacks the recorder's hook, or if the user has not set the recorder's
    buffer size. torch's default size does not count, because recording takes a stack trace, which
    costs more than a small call.
    """
    import torch

    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if size in (None, "0") or not hasattr(torch._C._distributed_c10d, "FlightRecorderHook"):
        return None
    return backend_options.process_group


def attach_flight_recorder(group: Any) -> Callable[[], None]:
    """Have torch's flight recorder record the calls of `group`. Return a function to stop it."""
    import torch

    c10d: Any = torch._C._distributed_c10d
    return c10d.FlightRecorderHook.attach(group).remove


def allow_monitored_barrier(name: str) -> None:
    """Patch `dist.monitored_barrier` so that it also accepts groups of the backend called `name`.

    torch's own function refuses every backend that is not called gloo.
    """
    import torch.distributed as dist
    from torch.distributed import distributed_c10d

    torchs = dist.monitored_barrier

    @functools.wraps(torchs)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        if group is dist.GroupMember.NON_GROUP_MEMBER or name not in dist.get_backend(group):
            return torchs(group, timeout, wait_all_ranks)
        if timeout is None:
            timeout = distributed_c10d.default_pg_timeout
        elif isinstance(timeout, int | float):
            timeout = timedelta(seconds=timeout)
        group = group or distributed_c10d._get_default_group()
        return group.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def repair_shrunken_groups(token_of: Callable[[Any], str | None]) -> None:
    """Patch `dist.shrink_group` so that it makes correct groups from arb's groups.

    `token_of` returns a random string that identifies the group of an arb backend, and None for any
    other backend, whose groups are left alone. The patch corrects three faults:

    - torch confuses a group's ranks with global ones, so a broadcast would come from the wrong
      rank. The ranks of a shrunken default group become the new global ranks.
    - torch registers the backend for one device only.
    - After shrinking the default group, torch names new groups from 0 again. So a new Gloo group
      would find an old one's addresses, unless it gets another part of the store.
    """
    from torch.distributed import distributed_c10d as c10d

    torchs = c10d._finalize_shrunk_group
    if hasattr(torchs, "is_repaired"):
        return

    @functools.wraps(torchs)
    def finalize(group_info: dict[str, Any], excluded: set[int], backend: Any) -> Any:
        old = group_info["process_group"]
        members, devices = c10d.get_process_group_ranks(old), old._device_types
        shrunken = torchs(group_info, excluded, backend)
        if not (token := token_of(backend)):
            return shrunken
        kept = [member for rank, member in enumerate(members) if rank not in excluded]
        if group_info["is_default_group"]:
            kept = list(range(len(kept)))
            name, store = c10d._world.pg_map[shrunken]
            c10d._world.pg_map[shrunken] = name, c10d.PrefixStore(token, store)
        c10d._world.pg_group_ranks[shrunken] = {each: n for n, each in enumerate(kept)}
        for device in set(devices) - set(shrunken._device_types):
            shrunken._register_backend(device, c10d.ProcessGroup.BackendType.GLOO, backend)
        return shrunken

    finalize.is_repaired = True  # type: ignore[attr-defined]
    c10d._finalize_shrunk_group = finalize  # type: ignore[assignment]


def pass_views_to(name: str) -> None:
    """Make torch pass negated and conjugated views to the backend `name` without copying them.

    Normally torch's dispatcher hands a collective a copy of such a view, so a result written there
    is lost with no error. Other backends still get the copies, since they would misread the views.
    """
    import torch

    if _view_kernels:
        return
    library = torch.library.Library("c10d", "IMPL")
    _view_kernels.append(library)
    for operator in torch._C._dispatch_get_all_op_names():
        namespace, _, short = operator.partition("::")
        if namespace == "c10d" and "." not in short:
            kernel = functools.partial(_redispatch, name, getattr(torch.ops.c10d, short).default)
            for key in ("Negative", "Conjugate"):
                library.impl(short, kernel, key, with_keyset=True)


def _redispatch(name: str, operator: Any, keys: Any, *arguments: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    if not any(_backend_name(group) == name for group in _groups_among(arguments)):
        arguments = tree_map_only(torch.Tensor, lambda t: t.resolve_conj().resolve_neg(), arguments)
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Conjugate)
    return operator.redispatch(keys & later_keys, *arguments)


def _groups_among(arguments: tuple[Any, ...]) -> Iterator[Any]:
    import torch
    import torch.distributed as dist

    for each in arguments:
        if isinstance(each, torch.ScriptObject) and each._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
            yield dist.ProcessGroup.unbox(each)


def _backend_name(group: Any) -> str:
    has_host = any(device.type == "cpu" for device in group._device_types)
    return host_backend_of(group).name() if has_host else ""


class NewGroup(NamedTuple):
    """This tuple describes a process group that torch is making.

    Its fields have the names of the options that torch passes to a registered backend.
    """

    store: Any
    group_rank: int
    group_size: int
    timeout: timedelta
    group_id: str
    global_ranks_in_group: list[int]  # empty for the default group
    process_group: None = None

    def global_rank(self, rank: int) -> int:
        return self.global_ranks_in_group[rank] if self.global_ranks_in_group else rank


def gloo_key_of(rank: int) -> str:
    """Return the key that a rank sets in its group's store as it begins to connect by Gloo."""
    return f"0/{rank}"


def replace_gloo(
    c10d: Any, create: Callable[[NewGroup], Any], python_half_of: Callable[[Any], Any]
) -> None:
    """Have torch call `create` where it would make Gloo's backend for a process group.

    `c10d` is the module `distributed_c10d`. torch ignores a backend that is registered as "gloo",
    so this function replaces the class `ProcessGroupGloo` in that module. The new class still makes
    Gloo's own backend if `create` returns None, or if other code calls the class, such as a backend
    that is built on Gloo. `python_half_of` returns the Python object behind an arb backend, and
    None for any other backend.
    """
    gloo: Any = getattr(c10d, "ProcessGroupGloo", None)
    if gloo is None or hasattr(gloo, "is_replaced"):
        return
    base = gloo.__base__
    make_group = c10d._new_process_group_helper
    # While torch makes a process group, this holds the arguments that torch was given for it.
    asked = ContextVar[dict[str, Any] | None]("asked", default=None)

    @functools.wraps(make_group)
    def make_group_and_note_arguments(*args: Any, **kwargs: Any) -> Any:
        token = asked.set(inspect.signature(make_group).bind(*args, **kwargs).arguments)
        try:
            return make_group(*args, **kwargs)
        finally:
            asked.reset(token)

    def is_for_the_name_gloo(caller: FrameType, keywords: dict[str, Any]) -> bool:
        """Return whether `caller` is torch, making the backend of a group that asked for "gloo"."""
        return (
            caller.f_globals is vars(c10d)
            # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch checks calls through a second Gloo group.
            and caller.f_code.co_name != "_create_process_group_wrapper"
            # If the class is registered under another name, torch passes no keywords.
            and "timeout" in keywords
            # Only Gloo can serve torch 2.14's groups whose members change.
            and not keywords.get("enable_reconfigure")
        )

    class Switch(type(gloo)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not ProcessGroupGloo:  # a user's subclass
                return super().__call__(*args, **kwargs)
            if (group := asked.get()) and is_for_the_name_gloo(sys._getframe(1), kwargs):
                store, rank, size = args
                members = list(group["global_ranks_in_group"])
                new = NewGroup(store, rank, size, kwargs["timeout"], group["group_name"], members)
                if (backend := create(new)) is not None:
                    return backend
            return gloo(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not ProcessGroupGloo:
                return super().__instancecheck__(instance)
            is_ours = isinstance(instance, base) and python_half_of(instance) is not None
            return is_ours or isinstance(instance, gloo)

    class ProcessGroupGloo(gloo, metaclass=Switch):
        __module__ = gloo.__module__
        is_replaced = True

    _add_to_ours(base, "options", "communicator.transport.group.options", python_half_of)
    _add_to_ours(base, "_set_default_timeout", "set_timeout", python_half_of)
    c10d.ProcessGroupGloo = ProcessGroupGloo
    c10d._new_process_group_helper = make_group_and_note_arguments
    _keep_ddp_from_reading_ours_as_gloo(c10d, python_half_of)


def _keep_ddp_from_reading_ours_as_gloo(c10d: Any, python_half_of: Callable[[Any], Any]) -> None:
    """Patch DDP's logger so that it does not mistake arb's backend for Gloo's C++ class.

    If a group calls itself "gloo", the logger casts its backend to that class with no check, to
    read the number of threads. With arb's backend it would follow a stray pointer. So arb's groups
    call themselves "undefined" while the logger describes a new model.
    """
    import torch

    logger: Any = torch._C._distributed_c10d.Logger
    describe = logger.set_construction_data_and_log
    types = c10d.ProcessGroup.BackendType

    def drop_the_name_gloo(group: Any) -> bool:
        """Rename an arb group from "gloo" to "undefined". Return whether `group` was renamed."""
        if group.name() != c10d.Backend.GLOO:
            return False
        for device in group._device_types:
            backend = group._get_backend(device)
            if python_half_of(getattr(backend, "wrapped_pg", backend)):
                # From torch 2.14 the logger looks the default type up, so the group must have it.
                group._register_backend(device, types.UNDEFINED, backend)
                group._register_backend(device, types.GLOO, backend)  # the device keeps its type
                group._set_default_backend(types.UNDEFINED)
                return True
        return False

    def describe_safely(*args: Any, **kwargs: Any) -> None:
        renamed = [group for group in list(c10d._world.pg_map) if drop_the_name_gloo(group)]
        try:
            describe(*args, **kwargs)
        finally:
            for group in renamed:
                group._set_default_backend(types.GLOO)

    logger.set_construction_data_and_log = describe_safely


def _add_to_ours(base: type, name: str, path: str, python_half_of: Callable[[Any], Any]) -> None:
    """Give arb's backends the attribute `name`, which torch expects of Gloo's backend.

    arb's backends are direct instances of torch's class `base`, so `base` gets a property, unless
    it has the attribute already. The property reads the dotted `path` from the object that
    `python_half_of` returns. On other backends it raises AttributeError.
    """

    def get(backend: Any) -> Any:
        if (half := python_half_of(backend)) is None:
            raise AttributeError(name)
        return attrgetter(path)(half)

    if not hasattr(base, name):
        setattr(base, name, property(get))
