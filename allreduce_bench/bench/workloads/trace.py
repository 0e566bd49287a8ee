"""This module reads the collective calls in a trace from torch's profiler.

A trace shows a call in up to three ways:

- A *description* gives the collective, its size, its type and its group. NCCL writes one in a
  `record_param_comms` event and again in the kernel's event, except in older versions of torch.
- A *backend event*, such as `nccl:all_reduce` or `arb:all_gather`, gives the input tensors. Gloo's
  events show a reduce-scatter as one or more allreduces.
- An *operator*, such as `c10d::_allgather_base_`, comes before the backend event. It may give the
  output as well, and so the size of the group.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from allreduce_bench.bench.workloads.calls import RecordedCall, Workload, counted, dtype_named
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER, Kind
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError

Json = dict[str, Any]

_HOW_TO_RECORD = (
    "record a step under `with torch.profiler.profile(record_shapes=True) as p:`, and then call "
    "`p.export_chrome_trace(FILE)`"
)
_NO_SHAPES = f"it was recorded without shapes, so its calls have no sizes; {_HOW_TO_RECORD}"

_GLOO, _ARB, _OPERATOR = "gloo:", "arb:", "c10d::"
_GPU_BACKENDS = ("nccl:", "xccl:")  # these may also write descriptions
_OTHER_BACKENDS = (_ARB, "mpi:", "ucc:")
_DESCRIPTION, _COLLECTIVE, _ELEMENTS = "record_param_comms", "Collective name", "In msg nelems"
_WANTED = (_GLOO, *_GPU_BACKENDS, *_OTHER_BACKENDS, _OPERATOR, _DESCRIPTION)

_LIST_REDUCE_SCATTER = "reduce_scatter_"  # the operator whose input is a list of blocks
_NOT_CALLS = ("wait", "init", "coalesced")
_MOST_PENDING = 1000  # how many operators back we look for the one that caused a backend event
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class _TracedCall:
    """This is one call as the trace shows it."""

    time: float
    name: str  # the collective's name in the trace
    elements: int = 0  # how many elements the input has
    dtype: str = ""
    group: int | None = None
    strided: bool | None = False  # None if the trace does not show which ranks the group has

    @property
    def kind(self) -> Kind | None:
        return _kind_named(self.name)


@dataclass(frozen=True)
class _Operator:
    """This is a `c10d::` event, which records the program's call into torch.distributed.

    `inputs` and `outputs` give each tensor's element count, and are empty if the trace lacks them.
    """

    time: float
    name: str
    kind: Kind
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True)
class _TracedJob:
    """This is the job's rank count and the ranks of each process group, from the trace's header."""

    ranks: int | None
    groups: list[list[int]]

    def in_group(self, event: _TracedCall, size: int | None) -> _TracedCall:
        """Return `event` with the group size `size`, and with whether that group is strided.

        A group is strided if its ranks are not consecutive. For a group smaller than the job, that
        is taken from the job's process groups of the same size, and is None if they do not settle
        it.
        """
        if size in (None, 1, self.ranks):
            return replace(event, group=size)
        layouts = {_is_strided(members) for members in self.groups if len(members) == size}
        return replace(event, group=size, strided=layouts.pop() if len(layouts) == 1 else None)


def read(text: str) -> Workload:
    """Return the workload in the JSON text of a trace."""
    try:
        document = json.loads(text, object_hook=_keep_if_wanted, strict=False)
        if isinstance(document, list):
            document = {"traceEvents": document}
        info = document.get("distributedInfo") or {}
        groups = [group["ranks"] for group in info.get("pg_config") or () if group.get("ranks")]
        job = _TracedJob(int(info.get("world_size") or 0) or None, groups)
        events = sorted(filter(None, document["traceEvents"]), key=lambda event: float(event["ts"]))
        found = sorted(_calls(events, job), key=lambda event: event.time)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not JSON: {error.msg}; is it cut short?") from None
    except InputError:
        raise
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(
            f"not in the format of torch's profiler ({cause}); {_HOW_TO_RECORD}"
        ) from None
    return _workload(found, job)


def _keep_if_wanted(item: Json) -> Json | None:
    """Return a parsed JSON object unchanged, or None if it is an event unrelated to collectives.

    This runs during parsing to save memory, since a trace may hold millions of events.
    """
    if "ph" not in item:
        return item
    if item.get("cat") == "gpu_user_annotation":  # a copy of an event on the CPU
        return None
    wanted = str(item.get("name")).startswith(_WANTED) or _COLLECTIVE in _arguments(item)
    return item if wanted else None


def _calls(events: list[Json], job: _TracedJob) -> list[_TracedCall]:
    """Return each call once, from the most detailed kind of event that the trace has for it."""

    def named(*prefixes: str) -> list[Json]:
        return [event for event in events if event["name"].startswith(prefixes)]

    operators = list(_operators(named(_OPERATOR)))
    found = _described_calls(events)
    undescribed = named(*_OTHER_BACKENDS) if found else named(*_OTHER_BACKENDS, *_GPU_BACKENDS)
    for event in undescribed:
        found += _with_group(_backend_event(event), operators, job)
    of_gloo = [call for event in named(_GLOO) for call in _backend_event(event)]
    asked_for, others = _gloo_calls(of_gloo, operators, job)
    found += asked_for
    # arb's backend calls Gloo internally, without a `c10d::` event. So in a trace of that backend,
    # the remaining Gloo events are not the job's own calls.
    if not named(_ARB):
        found += others
    if not found and named(_DESCRIPTION):
        raise InputError(_NO_SHAPES)
    return [event for event in found if event.name not in _NOT_CALLS]


def _described_calls(events: list[Json]) -> list[_TracedCall]:
    """Return the calls whose events state their collective and size, as NCCL's events do.

    A GPU kernel's event repeats what the `record_param_comms` event on the CPU states. So kernel
    events are used only if no CPU event states these facts.
    """
    described = [event for event in events if {_COLLECTIVE, _ELEMENTS} <= set(_arguments(event))]
    on_the_cpu = [event for event in described if event["name"] == _DESCRIPTION]
    return [_described_call(event) for event in on_the_cpu or described]


def _described_call(event: Json) -> _TracedCall:
    given = _arguments(event)
    call = _TracedCall(float(event["ts"]), str(given[_COLLECTIVE]))
    if not call.kind:
        return call
    elements, group = int(given[_ELEMENTS]), int(given.get("Group size") or 0)
    if elements < 0 or group < 0:
        raise ValueError("a negative count")
    members = [int(rank) for rank in re.findall(r"\d+", str(given.get("Process Group Ranks")))]
    return _TracedCall(
        call.time, call.name, elements, str(given["dtype"]), group or None, _is_strided(members)
    )


def _backend_event(event: Json) -> list[_TracedCall]:
    """Return the calls in a backend's event, such as `nccl:all_reduce`.

    That is one call, or one call for each data type if the event coalesces tensors of several
    types.
    """
    call = _TracedCall(float(event["ts"]), event["name"].partition(":")[2])
    if not call.kind:
        return [call]
    given = _arguments(event)
    if "Input Dims" not in given:
        raise InputError(_NO_SHAPES)
    elements = Counter[str]()
    for shape, dtype in zip(given["Input Dims"], given["Input type"]):
        elements[str(dtype)] += _elements(shape)
    if not elements:
        return [replace(call, dtype="no recorded input")]
    return [replace(call, elements=count, dtype=dtype) for dtype, count in elements.items()]


def _operators(events: list[Json]) -> Iterator[_Operator]:
    """Yield the `c10d::` events of allreduces, reduce-scatters and all-gathers.

    An event that was recorded without tensor shapes is skipped.
    """
    for event in events:
        name, given = event["name"].removeprefix(_OPERATOR), _arguments(event)
        if not (kind := _kind_named(name)) or not given.get("Input Dims"):
            continue
        # The first argument is the output. An allreduce works in place, so it is the input too.
        arguments = list(map(_argument_elements, given["Input Dims"], given["Input type"]))
        outputs = arguments[0]
        inputs = outputs if kind == ALLREDUCE else next(iter(arguments[1:]), [])
        yield _Operator(float(event["ts"]), name, kind, inputs, outputs)


def _with_group(
    parts: list[_TracedCall], operators: list[_Operator], job: _TracedJob
) -> list[_TracedCall]:
    """Return `parts`, the calls in one backend event, with the size of their process group.

    The size comes from the latest earlier `c10d::` event that has the same collective and input.
    That event is removed from `operators`, so that it matches only once. If no event matches,
    `parts` is returned unchanged.
    """
    kind, elements = parts[0].kind, sum(part.elements for part in parts)
    if not kind:
        return parts
    end = bisect_right(operators, parts[0].time, key=lambda operator: operator.time)
    for index in reversed(range(max(0, end - _MOST_PENDING), end)):
        operator = operators[index]
        if operator.kind == kind and (not operator.inputs or sum(operator.inputs) == elements):
            del operators[index]
            size = _group_size(operator.kind, elements, sum(operator.outputs))
            return [job.in_group(part, size) for part in parts]
    return parts


def _group_size(kind: Kind, input_elements: int, output_elements: int) -> int | None:
    """Return the number of ranks in a call, from the ratio of its input and output sizes.

    Return None for an allreduce, or if either size is unknown.
    """
    if kind == ALLREDUCE or not input_elements or not output_elements:
        return None
    if kind == ALLGATHER:
        return output_elements // input_elements or None
    return input_elements // output_elements or None


def _gloo_calls(
    events: list[_TracedCall], operators: list[_Operator], job: _TracedJob
) -> tuple[list[_TracedCall], list[_TracedCall]]:
    """Match Gloo's `events` with the `c10d::` events in `operators` that caused them.

    Return the calls as the program made them, and the Gloo events that matched no operator.
    """
    free: dict[tuple[Kind | None, int], list[_TracedCall]] = defaultdict(list)  # in order of time
    for event in events:
        free[event.kind, event.elements].append(event)

    def take(operator: _Operator, elements: int, most: int | None = 1) -> list[_TracedCall]:
        """Remove and return up to `most` unmatched Gloo events that `operator` may have caused.

        These are the first events after `operator` whose input has `elements` elements.
        """
        alike = free[ALLGATHER if operator.kind == ALLGATHER else ALLREDUCE, elements]
        first = bisect_left(alike, operator.time, key=lambda event: event.time)
        own = slice(first, first + most if most else None)
        taken = alike[own]
        del alike[own]
        return [replace(event, time=operator.time, name=operator.name) for event in taken]

    found = []
    for operator in operators:
        if operator.kind == ALLREDUCE:
            found += take(operator, sum(operator.inputs))
        elif operator.name != _LIST_REDUCE_SCATTER:  # Gloo makes one call for each tensor
            outputs = operator.outputs or [0] * len(operator.inputs)
            for elements, output in zip(operator.inputs, outputs):
                size = _group_size(operator.kind, elements, output)
                found += [job.in_group(event, size) for event in take(operator, elements)]
    # Gloo runs a reduce-scatter of a list as one allreduce for each rank. Such an operator takes
    # the allreduce events that no other operator has taken.
    for operator in reversed(operators):
        if operator.name == _LIST_REDUCE_SCATTER:
            block = sum(operator.outputs)
            if taken := take(operator, block, job.ranks):
                whole = replace(taken[0], elements=block * len(taken))
                found.append(job.in_group(whole, len(taken)))
    return found, [event for rest in free.values() for event in rest]


def _workload(events: list[_TracedCall], job: _TracedJob) -> Workload:
    """Turn the events into a workload, with notes on what was skipped or assumed."""
    ranks = job.ranks or max((event.group or 0 for event in events), default=0) or None
    calls, skipped = [], Counter[str]()
    for event in events:
        if not (kind := event.kind):
            skipped[event.name.strip("_")] += 1
        elif not (dtype := dtype_named(event.dtype)):
            skipped[f"{kind.title} of {event.dtype}"] += 1
        else:
            # An all-gather's input is one block of the vector. The others' is the whole vector.
            blocks = 1 if kind.reduces else (event.group or ranks)
            if not blocks:
                raise InputError(
                    f"it does not say how many ranks its all-gathers had; {_HOW_TO_RECORD}"
                )
            size = event.elements * blocks * ITEMSIZE[dtype]
            calls.append(RecordedCall(size, dtype, kind, event.group, bool(event.strided)))
    if not calls:
        only = f", only {counted(skipped)}" if skipped else ""
        raise InputError(
            f"it holds no allreduce, reduce-scatter or all-gather{only}; "
            f"in a job of several ranks, {_HOW_TO_RECORD}"
        )
    notes = [f"skipped {counted(skipped)}"] if skipped else []
    has_subgroups = any(len(group) != ranks for group in job.groups)
    has_subgroups |= any(call.group not in (None, ranks) for call in calls)
    if has_subgroups and (guessed := sum(call.group is None for call in calls)):
        notes.append(
            f"the trace gives no group for {guessed:,} of its calls, so they run on all ranks"
        )
    if unsure := sum(event.strided is None and event.group != ranks for event in events):
        notes.append(
            f"the trace gives only the group's size for {unsure:,} of its calls, "
            "so they run on blocks of consecutive ranks"
        )
    return Workload(tuple(calls), ranks, tuple(notes))


def _kind_named(name: str) -> Kind | None:
    """Return the collective in a name such as `_allgather_base`, if a replay can run it."""
    plain = name.replace("_", "").lower()
    if plain.endswith("barrier"):  # NCCL's barrier is named all_reduce_barrier
        return None
    for kind in (ALLREDUCE, REDUCE_SCATTER, ALLGATHER):
        if plain.startswith(kind.name.replace("_", "")):
            return kind
    return None


def _arguments(event: Json) -> Json:
    return event.get("args") or {}


def _argument_elements(shape: list[Any], dtype: str) -> list[int]:
    """Return the element count of each tensor in an argument: a tensor or a list of tensors."""
    if not shape:  # a tensor with no dimensions, or an argument whose shapes were not recorded
        return [1] if dtype_named(dtype) else []
    return [_elements(each) for each in (shape if isinstance(shape[0], list) else [shape])]


def _elements(shape: list[int]) -> int:
    lengths = [int(length) for length in shape]
    if min(lengths, default=0) < 0:
        raise ValueError("a negative length")
    return math.prod(lengths)


def _is_strided(members: list[int]) -> bool:
    return len(members) > 1 and members[1] - members[0] > 1
