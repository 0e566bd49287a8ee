"""The collectives in a torch profiler trace.

NCCL describes each call in a `record_param_comms` event. Gloo's events have only an input, and show
a reduce-scatter as an allreduce; the `c10d::` operator that asked for it tells the rest.
"""

import json
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, COLLECTIVES, REDUCE_SCATTER, Kind
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.workloads.calls import Call, Workload

_RECORD = (
    "record a step under `with torch.profiler.profile(record_shapes=True) as p:`, and then call "
    "`p.export_chrome_trace(FILE)`"
)
_GLOO, _OPERATOR, _NCCL, _NAME = "gloo:", "c10d::", "record_param_comms", "Collective name"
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
    strided: bool = False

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
        calls.append(Call(size, dtype, kind, event.group, event.strided))
    others = ", ".join(f"{count:,} {name}" for name, count in skipped.items())
    only = f", only {others}" * bool(others)
    if not calls:
        raise InputError(
            f"it holds no allreduce, reduce-scatter or all-gather{only}"
            f"; in a job of several ranks, {_RECORD}"
        )
    notes = [f"skipped {others}"] * bool(others)
    notes += [f"the trace names no group for {guessed:,} calls, so they run on all"] * bool(guessed)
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
    found: list[_Event | None] = []
    waiting: dict[tuple[Kind | None, int], deque[int]] = defaultdict(deque)
    for event in (event for event in events if event["name"].startswith(_GLOO)):
        if (own := _Event(float(event["ts"]), event["name"].removeprefix(_GLOO))).kind:
            given = _arguments(event, "Input Dims")
            sizes, dtype = map(_elements, given["Input Dims"]), str(given["Input type"][0])
            own = replace(own, elements=sum(sizes), dtype=dtype)
            waiting[own.kind, own.elements].append(len(found))
        found.append(own)
    for asked, blocks in _operators(events, ranks) if waiting else ():
        queue = waiting[ALLREDUCE if asked.kind == REDUCE_SCATTER else asked.kind, asked.elements]
        while queue and (first := found[queue[0]]) and first.time < asked.time:
            queue.popleft()
        for number in range(min(blocks, len(queue))):
            seen = found[place := queue.popleft()]
            alike = [group for group in groups if len(group) == asked.group]
            strided = bool(alike) and all(map(_gaps, alike))
            whole = replace(asked, elements=asked.elements * blocks, strided=strided)
            found[place] = replace(whole, dtype=seen.dtype) if seen and not number else None
    return [event for event in found if event]


def _operators(events: list[dict[str, Any]], ranks: int | None) -> Iterator[tuple[_Event, int]]:
    """Each with the elements of one of Gloo's calls for it, and how many such calls it makes."""
    for event in (event for event in events if event["name"].startswith(_OPERATOR)):
        asked = _Event(float(event["ts"]), event["name"].removeprefix(_OPERATOR))
        if not (asked.kind and (shapes := (event.get("args") or {}).get("Input Dims"))):
            continue
        if asked.kind == ALLREDUCE:
            yield replace(asked, elements=sum(map(_elements, _tensors(shapes[0])))), 1
        elif asked.name == "reduce_scatter_":  # of a list, which the trace does not show
            yield replace(asked, elements=sum(map(_elements, _tensors(shapes[0])))), ranks or 1
        elif shapes[0]:
            for owed, given in zip(*(map(_elements, _tensors(each)) for each in shapes[:2])):
                larger, smaller = (owed, given) if asked.kind == ALLGATHER else (given, owed)
                yield (
                    replace(asked, elements=given, group=larger // smaller if smaller else None),
                    1,
                )


def _tensors(shape: list[Any]) -> list[list[int]]:
    """The shapes in an argument, which is a tensor or a list of them."""
    return shape if shape and isinstance(shape[0], list) else [shape]


def _elements(shape: list[int]) -> int:
    if min(lengths := list(map(int, shape)), default=0) < 0:
        raise ValueError("a negative length")
    return math.prod(lengths)


def _gaps(members: list[int]) -> bool:
    return len(members) > 1 and members[1] - members[0] > 1
