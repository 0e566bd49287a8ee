"""This module reads the collective calls in a trace from torch's profiler.

A trace shows a call in up to three ways:

- A *description* gives the collective, its size, its type and its group. NCCL writes one in a
  `record_param_comms` event and again in the kernel's event, except in older versions of torch.
- A *backend event*, such as `nccl:all_reduce` or `arb:all_gather`, gives the input tensors. Gloo's
  events show a reduce-scatter as one or more allreduces.
- An *operator*, such as `c10d::_allgather_base_`, comes before the backend event. It may give the
  output as well, and so the size of the group. Newer versions of torch also record its other
  arguments: the root, the peer of a message, and the splits of an all-to-all.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from allreduce_bench.bench.workloads import merging
from allreduce_bench.bench.workloads.calls import (
    AS_EVEN,
    NO_CALL,
    RecordedCall,
    Workload,
    counted,
    dtype_named,
)
from allreduce_bench.bench.workloads.traced import (
    RECEIVE,
    SEND,
    TracedCall,
    action_named,
    with_sendrecvs,
)
from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    REDUCE_SCATTER,
    SENDRECV,
)
from allreduce_bench.collectives.kind import Rooted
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
_WAIT = "wait"
_NOT_CALLS = (_WAIT, "init", "coalesced")
_WITH_OUTPUT = (REDUCE_SCATTER.name, ALLGATHER.name, ALLTOALL.name)  # the others work in place
_MOST_PENDING = 1000  # how many operators back we look for the one that caused a backend event
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class _Operator:
    """This is a `c10d::` event, which records the program's call into torch.distributed.

    `inputs` and `outputs` give each tensor's element count, and are empty if the trace lacks them.
    """

    time: float
    name: str
    action: str  # see `action_named`
    inputs: list[int]
    outputs: list[int]
    peer: int | None = None  # the root, or the other end of a message
    # An all-to-all's two lists of splits, in either order. An empty list means equal blocks.
    splits: list[list[int]] | None = None


@dataclass(frozen=True)
class _TracedJob:
    """This holds the facts in a trace's header: the rank count, the groups and the traced rank."""

    ranks: int | None
    groups: list[list[int]]
    rank: int | None

    @property
    def has_subgroups(self) -> bool:
        return any(len(group) != self.ranks for group in self.groups)

    def rank_within(self, size: int | None, members: list[int]) -> int | None:
        """Return the traced rank's number within a group of `size` ranks, if that is known."""
        if size == self.ranks:
            return self.rank
        if len(members) == size and self.rank in members:  # torch shortens a long list of members
            return members.index(self.rank)
        return None

    def in_group(self, event: TracedCall, size: int | None) -> TracedCall:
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
        job = _TracedJob(int(info.get("world_size") or 0) or None, groups, _rank(info.get("rank")))
        events = sorted(filter(None, document["traceEvents"]), key=lambda event: float(event["ts"]))
        found = with_sendrecvs(sorted(_calls(events, job), key=lambda event: event.time))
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


def _calls(events: list[Json], job: _TracedJob) -> list[TracedCall]:
    """Return each call once, from the most detailed kind of event that the trace has for it."""

    def named(*prefixes: str) -> list[Json]:
        return [event for event in events if event["name"].startswith(prefixes)]

    operators = list(_operators(named(_OPERATOR)))
    found = _described_calls(events, job)
    undescribed = named(*_OTHER_BACKENDS) if found else named(*_OTHER_BACKENDS, *_GPU_BACKENDS)
    for event in undescribed:
        found += _with_operator(_backend_event(event), operators, job)
    found = _with_barriers_whole(found, named(f"{_OPERATOR}barrier"))
    of_gloo = [call for event in named(_GLOO) for call in _backend_event(event)]
    asked_for, others = _gloo_calls(of_gloo, operators, job)
    found += asked_for
    # arb's backend calls Gloo internally, without a `c10d::` event. So in a trace of that backend,
    # the remaining Gloo events are not the job's own calls.
    if not named(_ARB):
        found += others
    lacks_sizes = any(call.kind and call.kind.has_data and not call.dtype for call in found)
    has_shapes = any("Input Dims" in _arguments(event) for event in events)
    if (lacks_sizes and not has_shapes) or (not found and named(_DESCRIPTION)):
        raise InputError(_NO_SHAPES)
    return [event for event in found if event.name not in _NOT_CALLS]


def _described_calls(events: list[Json], job: _TracedJob) -> list[TracedCall]:
    """Return the calls whose events state their collective and size, as NCCL's events do.

    A GPU kernel's event repeats what the `record_param_comms` event on the CPU states. So kernel
    events are used only if no CPU event states these facts.
    """
    described = [event for event in events if {_COLLECTIVE, _ELEMENTS} <= set(_arguments(event))]
    on_the_cpu = [event for event in described if event["name"] == _DESCRIPTION]
    waits = [float(e["ts"]) for e in on_the_cpu if _arguments(e)[_COLLECTIVE] == _WAIT]
    return [_described_call(event, job, waits) for event in on_the_cpu or described]


def _described_call(event: Json, job: _TracedJob, waits: list[float]) -> TracedCall:
    """Return the call that one event describes. `waits` says when the program began each wait."""
    given = _arguments(event)
    call = TracedCall(*_span(event), str(given[_COLLECTIVE]))
    if not call.action:
        return call
    elements, group = int(given[_ELEMENTS]), int(given.get("Group size") or 0)
    if elements < 0 or group < 0:
        raise ValueError("a negative count")
    members = _numbers(given.get("Process Group Ranks"))
    splits = None
    if "In split size" in given:
        splits = [_numbers(given["In split size"]), _numbers(given.get("Out split size"))]
    # The event covers only the launch, so the call counts as in flight until the next wait.
    next_wait = bisect_right(waits, call.time)
    return replace(
        call,
        end=waits[next_wait] if next_wait < len(waits) else call.end,
        elements=elements,
        dtype=str(given["dtype"]),
        group=group or None,
        strided=_is_strided(members),
        rank=job.rank_within(group, members),
        peer=_rank(given.get("Rank")),  # in a call that has a root or a peer, this is that rank
        is_even=_is_even(elements, int(given.get("Out msg nelems", elements)), splits),
    )


def _backend_event(event: Json) -> list[TracedCall]:
    """Return the calls in a backend's event, such as `nccl:all_reduce` or `nccl:send 0->1`.

    That is one call, or one call for each data type if the event coalesces tensors of several
    types.
    """
    call = TracedCall(*_span(event), event["name"].partition(":")[2].partition(" ")[0])
    if call.action in ("", BARRIER.name):
        return [call]
    given = _arguments(event)
    elements = Counter[str]()
    for shape, dtype in zip(given.get("Input Dims", ()), given.get("Input type", ())):
        elements[str(dtype)] += _elements(shape)
    return [replace(call, elements=n, dtype=dtype) for dtype, n in elements.items()] or [call]


def _with_barriers_whole(calls: list[TracedCall], barriers: list[Json]) -> list[TracedCall]:
    """Return `calls`, in which the calls that make up one barrier have become a single call.

    `barriers` holds the `c10d::barrier` events. NCCL runs a barrier as an allreduce of one element.
    Older versions of torch show that allreduce as well as the barrier, or instead of it.
    """
    spans = [_span(event) for event in barriers]
    found: list[TracedCall] = []
    by_barrier: dict[int, TracedCall] = {}
    for call in calls:
        latest = bisect_right(spans, call.time, key=lambda span: span[0]) - 1
        is_inside = latest >= 0 and call.time < spans[latest][1]
        if is_inside and call.kind in (ALLREDUCE, BARRIER) and call.elements <= 1:
            by_barrier.setdefault(latest, replace(call, name=BARRIER.name))
        else:
            found.append(call)
    return [*found, *by_barrier.values()]


def _operators(events: list[Json]) -> Iterator[_Operator]:
    """Yield the `c10d::` events of the calls that a replay can use.

    An event that was recorded without tensor shapes is skipped.
    """
    for event in events:
        name, given = event["name"].removeprefix(_OPERATOR), _arguments(event)
        if not (action := action_named(name)) or not given.get("Input Dims"):
            continue
        # The first argument is the output. In a call that works in place, it is the input too.
        tensors = list(map(_argument_elements, given["Input Dims"], given["Input type"]))
        outputs = [] if action == BARRIER.name else tensors[0]
        inputs = next(iter(tensors[1:]), []) if action in _WITH_OUTPUT else outputs
        values = defaultdict(list)  # the other arguments, by type
        for type_name, value in zip(given["Input type"], given.get("Concrete Inputs", ())):
            if value != "":
                values[type_name].append(value)
        splits = None
        if len(values["ScalarList"]) == 2:
            splits = [_numbers(value) for value in values["ScalarList"]]
        elif name == "alltoall_" and inputs:  # this form has a tensor for each rank
            splits = [inputs, outputs]
        peer = _rank(next(iter(values["Scalar"]), None))
        yield _Operator(float(event["ts"]), name, action, inputs, outputs, peer, splits)


def _with_operator(
    parts: list[TracedCall], operators: list[_Operator], job: _TracedJob
) -> list[TracedCall]:
    """Return `parts`, the calls in one backend event, with their group, peer and splits.

    These facts come from the latest earlier `c10d::` event that has the same collective and input.
    That event is removed from `operators`, so that it matches only once. If no event matches,
    `parts` is returned unchanged.
    """
    action, elements = parts[0].action, sum(part.elements for part in parts)
    if not action:
        return parts
    end = bisect_right(operators, parts[0].time, key=lambda operator: operator.time)
    for index in reversed(range(max(0, end - _MOST_PENDING), end)):
        operator = operators[index]
        if operator.action == action and (not operator.inputs or sum(operator.inputs) == elements):
            del operators[index]
            output = sum(operator.outputs)
            return [_completed(part, operator, elements, output, job) for part in parts]
    return parts


def _completed(
    call: TracedCall, operator: _Operator, inputs: int, outputs: int, job: _TracedJob
) -> TracedCall:
    """Return `call` with the group, the peer and the splits that its `operator` shows.

    `inputs` and `outputs` count the call's elements, and are 0 if they are unknown.
    """
    call, size = replace(call, peer=operator.peer), None
    if operator.action == ALLGATHER.name and inputs:
        size = outputs // inputs
    elif operator.action == REDUCE_SCATTER.name and outputs:
        size = inputs // outputs
    elif operator.action == ALLTOALL.name and operator.outputs:
        size = max(map(len, operator.splits or ()), default=0)
        call = replace(call, is_even=_is_even(inputs, outputs, operator.splits))
    elif operator.action in (SEND, RECEIVE) and not job.has_subgroups:
        size, call = job.ranks, replace(call, rank=job.rank)
    return job.in_group(call, size or None)


def _is_even(sent: int, received: int, splits: list[list[int]] | None) -> bool | None:
    """Return whether an all-to-all's blocks are equally long, or None if that is not recorded."""
    if sent != received:
        return False
    return None if splits is None else all(len(set(side)) <= 1 for side in splits)


def _gloo_calls(
    events: list[TracedCall], operators: list[_Operator], job: _TracedJob
) -> tuple[list[TracedCall], list[TracedCall]]:
    """Match Gloo's `events` with the `c10d::` events in `operators` that caused them.

    Return the calls as the program made them, and the Gloo events that matched no operator.
    """
    free: dict[tuple[str, int], list[TracedCall]] = defaultdict(list)  # in order of time
    for event in events:
        free[event.action, event.elements].append(event)

    def take(operator: _Operator, elements: int, most: int | None = 1) -> list[TracedCall]:
        """Remove and return up to `most` unmatched Gloo events that `operator` may have caused.

        These are the first events after `operator` whose input has `elements` elements.
        """
        shown_as = ALLREDUCE.name if operator.action == REDUCE_SCATTER.name else operator.action
        alike = free[shown_as, elements]
        first = bisect_left(alike, operator.time, key=lambda event: event.time)
        own = slice(first, first + most if most else None)
        taken = alike[own]
        del alike[own]
        return [replace(event, time=operator.time, name=operator.name) for event in taken]

    found = []
    for operator in operators:
        if operator.name == _LIST_REDUCE_SCATTER:
            continue
        sizes = [(sum(operator.inputs), sum(operator.outputs))]
        if operator.action in (REDUCE_SCATTER.name, ALLGATHER.name):  # one call for each tensor
            sizes = list(zip(operator.inputs, operator.outputs or [0] * len(operator.inputs)))
        for inputs, outputs in sizes:
            taken = take(operator, inputs)
            found += [_completed(event, operator, inputs, outputs, job) for event in taken]
    # Gloo runs a reduce-scatter of a list as one allreduce for each rank. Such an operator takes
    # the allreduce events that no other operator has taken.
    for operator in reversed(operators):
        if operator.name == _LIST_REDUCE_SCATTER:
            block = sum(operator.outputs)
            if taken := take(operator, block, job.ranks):
                whole = replace(taken[0], elements=block * len(taken))
                found.append(job.in_group(whole, len(taken)))
    return found, [event for rest in free.values() for event in rest]


def _workload(events: list[TracedCall], job: _TracedJob) -> Workload:
    """Turn the events into a workload, with notes on what was skipped or assumed."""
    ranks = job.ranks or max((event.group or 0 for event in events), default=0) or None
    kept, skipped = [], Counter[str]()
    for event in events:
        if not (kind := event.kind):
            skipped[event.name.strip("_")] += 1
        elif kind.has_data and not dtype_named(event.dtype or ""):
            skipped[f"{kind.title} of {event.dtype or 'no recorded input'}"] += 1
        else:
            kept.append(event)
    if not kept:
        only = f", only {counted(skipped)}" if skipped else ""
        raise InputError(f"{NO_CALL}{only}; in a job of several ranks, {_HOW_TO_RECORD}")
    notes = [f"skipped {counted(skipped)}"] if skipped else []
    notes += _assumptions(kept, replace(job, ranks=ranks))
    calls = [_recorded(event, ranks) for event in kept]
    stand_ins = merging.stand_ins(Counter(calls), notes)
    return Workload(tuple(stand_ins[call] for call in calls), ranks, tuple(notes))


def _recorded(event: TracedCall, ranks: int | None) -> RecordedCall:
    """Return the call to replay for the traced call `event`. The job had `ranks` ranks."""
    kind = event.kind
    call = RecordedCall(0, None, kind, event.group, bool(event.strided), distance=event.distance)
    if kind == BARRIER or not (dtype := dtype_named(event.dtype or "")):
        return call
    # An all-gather's input is one block of the vector. Any other input is the whole vector.
    blocks = (event.group or ranks) if kind == ALLGATHER else 1
    if not blocks:
        raise InputError(f"it does not say how many ranks its all-gathers had; {_HOW_TO_RECORD}")
    root = event.peer if isinstance(kind, Rooted) else None
    return replace(call, size=event.elements * blocks * ITEMSIZE[dtype], dtype=dtype, root=root)


def _assumptions(events: list[TracedCall], job: _TracedJob) -> Iterator[str]:
    """Yield a note for each thing that the replay needs, but that the trace does not show."""
    has_subgroups = job.has_subgroups or any(e.group not in (None, job.ranks) for e in events)
    if has_subgroups and (count := sum(event.group is None for event in events)):
        yield f"the trace gives no group for {count:,} of its calls, so they run on all ranks"
    if count := sum(event.strided is None and event.group != job.ranks for event in events):
        yield (
            f"the trace gives only the group's size for {count:,} of its calls, "
            "so they run on blocks of consecutive ranks"
        )
    if count := sum(isinstance(event.kind, Rooted) and event.peer is None for event in events):
        yield f"the trace gives no root for {count:,} of its calls, so they use the default"
    evenness = Counter(event.is_even for event in events if event.kind == ALLTOALL)
    wordings = {False: "had", None: "may have had"}
    if counts := [f"{evenness[key]:,} {had}" for key, had in wordings.items() if evenness[key]]:
        yield f"of the all-to-alls, {' and '.join(counts)} uneven splits: {AS_EVEN}"
    if count := sum(event.kind == SENDRECV for event in events):
        yield f"sends and receives make up {count:,} sendrecv, if all ranks did as the traced one"


def _span(event: Json) -> tuple[float, float]:
    """Return when an event began, and when it ended."""
    return float(event["ts"]), float(event["ts"]) + float(event.get("dur") or 0)


def _rank(value: object) -> int | None:
    """Return the rank that a recorded value names, or None if the value is not a rank."""
    match = re.fullmatch(r"(\d{1,9})(?:\.0)?", str(value))
    return int(match[1]) if match else None


def _numbers(recorded_list: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(recorded_list))]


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
