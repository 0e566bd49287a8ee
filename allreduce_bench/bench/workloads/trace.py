"""The collectives in a torch profiler trace.

NCCL describes each call in a `record_param_comms` event. Gloo's events have only an input, and show
a reduce-scatter as an allreduce; the `c10d::` operator that asked for it tells the rest.
"""

import json
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from allreduce_bench.bench.workloads.calls import Call, Workload
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, COLLECTIVES, REDUCE_SCATTER, Kind
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE
from allreduce_bench.errors import InputError

_RECORD = (
    "record a step under `with torch.profiler.profile(record_shapes=True) as p:`, and then call "
    "`p.export_chrome_trace(FILE)`"
)
_GLOO, _OPERATOR, _NCCL, _NAME = "gloo:", "c10d::", "record_param_comms", "Collective name"
_OF_A_LIST = "reduce_scatter_"
_NO_CALLS = ("wait", "init", "coalesced")
_TYPES = DTYPE_ALIASES | {"long": "int64", "long int": "int64", "long long": "int64"}
_TYPES |= {"char": "int8", "signed char": "int8"}
_TYPES |= dict.fromkeys(("byte", "unsigned char", "bool"), "uint8")


@dataclass(frozen=True)
class _Event:
    time: float
    name: str  # of the collective, as the trace has it
    elements: int = 0  # of its input
    dtype: str = ""
    group: int | None = None
    strided: bool | None = False  # None if the job has both kinds of such groups

    @property
    def kind(self) -> Kind | None:
        plain = self.name.replace("_", "").lower()
        kinds = (k for k in COLLECTIVES.values() if plain.startswith(k.name.replace("_", "")))
        return next(kinds, None)


def read(text: str) -> Workload:
    try:
        document = json.loads(text, object_hook=_sifted, strict=False)
        info = document.get("distributedInfo") or {} if isinstance(document, dict) else {}
        every = document["traceEvents"] if isinstance(document, dict) else document
        events = sorted(filter(None, every), key=lambda event: float(event["ts"]))
        ranks = int(info.get("world_size") or 0) or None
        groups = [g["ranks"] for g in info.get("pg_config") or () if g.get("ranks")]
        found = [*_of_nccl(events), *_of_gloo(events, ranks, groups)]
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not JSON: {error.msg}; is it cut short?") from None
    except InputError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as e:
        cause = f"{type(e).__name__}: {e}"
        raise InputError(f"not as torch's profiler writes it ({cause}); {_RECORD}") from None
    ranks = ranks or max((event.group or 0 for event in found), default=0) or None
    subgroups = any(len(group) != ranks for group in groups)
    return _workload(sorted(found, key=lambda event: event.time), ranks, subgroups)


def _sifted(item: dict[str, Any]) -> dict[str, Any] | None:
    """Drop other events as they are parsed: a trace may hold millions."""
    if "ph" not in item:
        return item
    name = str(item.get("name"))
    wanted = name.startswith((_GLOO, _OPERATOR, _NCCL)) or _NAME in (item.get("args") or ())
    return item if wanted and item.get("cat") != "gpu_user_annotation" else None


def _workload(events: list[_Event], ranks: int | None, subgroups: bool) -> Workload:
    calls, skipped, guessed = [], Counter[str](), 0
    for event in events:
        name = event.dtype.lower().removeprefix("c10::")
        kind, dtype = event.kind, "uint8" if name.startswith("float8") else _TYPES.get(name, name)
        if not kind or dtype not in ITEMSIZE:
            skipped[f"{kind.title} of {event.dtype}" if kind else event.name.strip("_")] += 1
            continue
        if not (blocks := 1 if kind.reduces else event.group or ranks):
            raise InputError(f"it does not say how many ranks its all-gathers had; {_RECORD}")
        guessed += subgroups and not event.group
        size = event.elements * blocks * ITEMSIZE[dtype]
        calls.append(Call(size, dtype, kind, event.group, bool(event.strided)))
    others = ", ".join(f"{count:,} {name}" for name, count in skipped.items())
    only = f", only {others}" * bool(others)
    if not calls:
        raise InputError(
            f"it holds no allreduce, reduce-scatter or all-gather{only}"
            f"; in a job of several ranks, {_RECORD}"
        )
    notes = [f"skipped {others}"] * bool(others)
    if guessed:
        notes.append(f"for {guessed:,} of its calls the trace has no group; taken as of all ranks")
    if unsure := sum(event.strided is None for event in events):
        notes.append(
            f"for {unsure:,} of its calls the trace has only a group's size; taken as blocks"
        )
    return Workload(tuple(calls), ranks, tuple(notes))


def _arguments(event: dict[str, Any], key: str) -> dict[str, Any]:
    if key not in (arguments := event.get("args") or {}):
        raise InputError(f"it was recorded without shapes, so its calls have no sizes; {_RECORD}")
    return arguments


def _of_nccl(events: list[dict[str, Any]]) -> Iterator[_Event]:
    """A kernel repeats its call's description, and counts only where the CPU was not traced."""
    described = [event for event in events if _NAME in (event.get("args") or ())]
    calls = [event for event in events if event["name"] == _NCCL]
    for event in [call for call in described if call["name"] == _NCCL] or described or calls:
        given = _arguments(event, _NAME)
        if (found := _Event(float(event["ts"]), str(given[_NAME]))).kind:
            members = [int(n) for n in re.findall(r"\d+", str(given.get("Process Group Ranks")))]
            count, group = int(given["In msg nelems"]), int(given.get("Group size") or 0) or None
            if count < 0 or (group or 0) < 0:
                raise ValueError("a negative count")
            found = _Event(
                found.time, found.name, count, str(given["dtype"]), group, _gaps(members)
            )
        if found.name not in _NO_CALLS:
            yield found


def _of_gloo(
    events: list[dict[str, Any]], ranks: int | None, groups: list[list[int]]
) -> list[_Event]:
    seen = [_of_input(event) for event in events if event["name"].startswith(_GLOO)]
    free: dict[tuple[Kind | None, int], list[_Event]] = defaultdict(list)  # in order of time
    for event in seen:
        free[event.kind, event.elements].append(event)
    found, operators = [], list(_operators(events)) if seen else []
    # A list's reduce-scatter is an allreduce for each rank. Those that others leave are its own.
    lists = [asked for asked in operators if asked.name == _OF_A_LIST]
    for asked in [*(asked for asked in operators if asked.name != _OF_A_LIST), *reversed(lists)]:
        like = free[ALLREDUCE if asked.kind == REDUCE_SCATTER else asked.kind, asked.elements]
        first = bisect_left(like, asked.time, key=lambda event: event.time)
        own = slice(first, first + (1 if asked.name != _OF_A_LIST else ranks or len(like)))
        if taken := like[own]:
            del like[own]
            group = len(taken) if asked.name == _OF_A_LIST else asked.group
            kinds = {_gaps(members) for members in groups if len(members) == group}
            whole = replace(asked, elements=asked.elements * len(taken), dtype=taken[0].dtype)
            strided = None if len(kinds) > 1 else kinds == {True}
            found.append(replace(whole, group=group, strided=strided))
    return [*found, *(event for rest in free.values() for event in rest)]


def _of_input(event: dict[str, Any]) -> _Event:
    if not (own := _Event(float(event["ts"]), event["name"].removeprefix(_GLOO))).kind:
        return own
    given = _arguments(event, "Input Dims")
    elements = sum(map(_elements, given["Input Dims"]))
    return replace(own, elements=elements, dtype=str(given["Input type"][0]))


def _operators(events: list[dict[str, Any]]) -> Iterator[_Event]:
    """Each with the elements of one of Gloo's calls for it."""
    for event in (event for event in events if event["name"].startswith(_OPERATOR)):
        asked = _Event(float(event["ts"]), event["name"].removeprefix(_OPERATOR))
        if not (asked.kind and (shapes := (event.get("args") or {}).get("Input Dims"))):
            continue
        if asked.kind == ALLREDUCE or asked.name == _OF_A_LIST:
            yield replace(asked, elements=sum(map(_elements, _tensors(shapes[0]))))
        elif shapes[0]:
            for owed, given in zip(*(map(_elements, _tensors(each)) for each in shapes[:2])):
                larger, smaller = (owed, given) if asked.kind == ALLGATHER else (given, owed)
                yield replace(asked, elements=given, group=larger // smaller if smaller else None)


def _tensors(shape: list[Any]) -> list[list[int]]:
    """The shapes in an argument, which is a tensor or a list of them."""
    return shape if shape and isinstance(shape[0], list) else [shape]


def _elements(shape: list[int]) -> int:
    if min(lengths := list(map(int, shape)), default=0) < 0:
        raise ValueError("a negative length")
    return math.prod(lengths)


def _gaps(members: list[int]) -> bool:
    return len(members) > 1 and members[1] - members[0] > 1
