"""Load users' algorithms from plugin files, and report their mistakes in one line."""

import functools
import hashlib
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import allreduce_bench
from allreduce_bench.algorithms.shared.context import Context
from allreduce_bench.errors import ClosedPipe, InputError, Interrupted, Unsupported
from allreduce_bench.schedule.addresses import ends_of, most_scratch
from allreduce_bench.schedule.origins import origin_of, stamped, watching, yielder
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.schedule.steps import Group, Move, Schedule
from allreduce_bench.specs import parameters
from allreduce_bench.units import format_count

MAX_STEPS = 1 << 18


class _Mistake(Exception):
    """A plugin's algorithm has the wrong signature, or gave something that is not a schedule."""


def algorithms_in(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """Return the functions that the module itself defines under `@algorithm`, by name."""
    return {
        name.lower(): value
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and hasattr(value, "is_algorithm")
        and value.__module__ == module.__name__
    }


def as_plan(name: str, start: Callable[[], Plan | Schedule]) -> Plan:
    """Call an algorithm, and return its answer as a plan.

    An algorithm that yields steps is called again each time that its schedule is needed.
    """
    answer = start()
    if isinstance(answer, Plan):
        return answer
    if not isinstance(answer, Iterable):
        raise _Mistake(f"it returned {type(answer).__name__}; yield steps or return a Plan")
    next(iter(answer), None)  # a generator refuses only once it runs
    return Plan(name, (start,))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Plugin:
    """A plugin is a user's Python file. Its source is kept, so that all ranks run the same code."""

    path: str
    source: bytes

    @staticmethod
    def read(path: Path) -> "Plugin":
        if not path.is_file():
            raise InputError(f"--plugin: {path} is not a file; give the path of a Python file")
        return Plugin(str(path), path.read_bytes())


def load_plugin(plugin: Plugin) -> dict[str, Callable[..., Plan]]:
    """Run a plugin's source, and return its algorithms by name, wrapped to check their steps."""
    path, source = Path(plugin.path), plugin.source
    digest = hashlib.sha256(source).hexdigest()[:8]
    module = ModuleType(f"arb_plugin_{digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and typing look names up
    with _running_plugin(path), _seeded():
        exec(compile(source, path, "exec"), vars(module))
    if saved := getattr(module, "__saved__", None):  # see saved.py
        name = saved.function.__name__.lower()
        return {name: _guarded(name, saved.function, Path(saved.file), saved.digest)}
    if not (found := algorithms_in(module)):
        raise InputError(
            f"{path} defines no algorithm; put @algorithm, from allreduce_bench, "
            "above a function of (group, context)"
        )
    return {name: _guarded(name, function, path, digest) for name, function in found.items()}


def _guarded(name: str, function: Any, path: Path, digest: str) -> Callable[..., Plan]:
    """Wrap a user's algorithm so that its steps are validated and its errors cite its lines.

    The wrapper always returns a Plan, whose name includes `digest`, the hash of the plugin's code.
    """
    line = inspect.unwrap(function).__code__.co_firstlineno
    with _running_plugin(path, line):
        if len(parameters(function)) < 2:
            raise _Mistake(f"{name} must take (group, context) before its own parameters")

    @functools.wraps(function)
    def plan(group: Group, context: Context, **values: Any) -> Plan:
        case = f" (in {name}, with {format_count(len(group), 'rank')})"

        def checked(start: Callable[[], Schedule]) -> Schedule:
            def steps() -> Iterator[list[Move]]:
                for index, step in enumerate(source := iter(start())):
                    if index == MAX_STEPS:
                        raise _Mistake(f"it passes the limit of {MAX_STEPS} steps; does it end?")
                    moves = _moves(step, index, group.count, context)
                    here = yielder(source, str(path))
                    yield [
                        m if origin_of(m.op) else m._replace(op=stamped(m.op, here)) for m in moves
                    ]

            running = steps()

            def advance() -> list[Move] | None:
                with _running_plugin(path, line, case):
                    return next(running, None)

            return iter(advance, None)

        pairs = ",".join(f"{key}={value}" for key, value in values.items())
        with _running_plugin(path, line, case):
            own = as_plan(f"{name}:{pairs}".rstrip(":"), lambda: function(group, context, **values))
            own = context.fitted(own, group)
            schedules = tuple(functools.partial(checked, start) for start in own.schedules)
            if not schedules:
                raise _Mistake("its plan holds no schedule")
        name_shown = f"{own.name} (plugin {digest})"
        own = replace(own, choices=own.name)  # a plugin's remarks may hold choices too
        return replace(own, name=name_shown, schedules=schedules, plugin=digest, chosen=None)

    return plan


def _moves(step: Any, index: int, count: int, context: Context) -> list[Move]:
    """Return a step's moves, after checking that they are well formed.

    Later layers rely on these checks. A single move counts as a step.
    """
    moves = list(step) if isinstance(step, Iterable) and not isinstance(step, Move) else [step]
    nodes = context.topology.ranks + len(context.topology.helpers)
    for move in moves:
        if not isinstance(move, Move) or move.op not in ("add", "copy"):
            raise _Mistake(f"step {index} holds {type(move).__name__}, not add(…) or copy(…)")
        if not isinstance(move.lane, int | np.integer) or not 0 <= move.lane < 1 << 20:
            raise _Mistake(f"step {index} uses lane {move.lane}; number lanes from 0")
        if not all(
            isinstance(field, np.ndarray)
            and field.dtype.kind == "i"
            and field.shape == (len(move.src),)
            for field in (*move[1:7], *ends_of(move))
        ):
            raise _Mistake(f"step {index} has nodes or spans that are not arrays of whole numbers")
        ends = np.concatenate((move.src, move.dst))
        if len(outside := ends[(ends < 0) | (ends >= nodes)]):
            raise _Mistake(f"step {index} names node {outside[0]}; use 0 to {nodes - 1}")
        # For a named buffer, this is only a rough limit. The checker later compares each span with
        # its buffer's true length.
        room = most_scratch(count, context.topology.ranks) if move.names_buffers else count
        for lo in (move.lo, move.lo if move.dst_lo is None else move.dst_lo):
            hi = lo + move.hi - move.lo
            if (bad := (lo < 0) | (hi < lo) | (hi > room)).any():
                span = f"[{lo[bad][0]}, {hi[bad][0]})"
                raise _Mistake(f"step {index} moves {span}, which is not a span of {room} elements")
    return moves


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed the random generators while a plugin loads, so that all ranks draw the same numbers."""
    before = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextmanager
def _running_plugin(path: Path, line: int | None = None, case: str = "") -> Iterator[None]:
    """Run a plugin's code, and turn its errors into an InputError that cites its line.

    The line is the last one of the plugin that ran, or else `line`. The message ends with `case`,
    which says what was being planned. What the plugin prints goes to stderr, because stdout may be
    carrying result rows.
    """
    try:
        with redirect_stdout(sys.stderr), watching(str(path)):
            yield
    except (Unsupported, Interrupted, ClosedPipe):
        raise
    except (Exception, SystemExit) as error:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == str(path):
                line = number
        cause = str(error)
        if isinstance(error, SyntaxError) and error.filename == str(path):
            line, cause = error.lineno, error.msg
        if not isinstance(error, _Mistake | InputError | ScheduleError):
            cause = f"{type(error).__name__}: {cause}"
        if isinstance(error, ImportError) and error.name == allreduce_bench.__name__:
            cause += f"; it offers {', '.join(sorted(allreduce_bench.__all__))}"
        raise InputError(f"{path}{f', line {line}' if line else ''}: {cause}{case}") from None
