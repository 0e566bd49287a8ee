"""The fastest algorithm for each size, by the cost model or by earlier measurements.

The model simulates the built-in algorithms that fit the case and could win, each with the
parameters that its own planner chooses. `forest` takes long to plan, so it comes last, and only
where it could win.

`from=PATH` reads a run folder or results CSV instead, and takes the best correct row at the nearest
size; plugins and hand-picked parameters then compete too.
"""

import math
from dataclasses import replace
from pathlib import Path

from allreduce_bench.algorithms.forest import may_beat
from allreduce_bench.algorithms.msccl import file_of
from allreduce_bench.algorithms.shared.choices import Choices, read_choices
from allreduce_bench.algorithms.shared.context import Context, Situation, algorithm
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.specs import Bytes, Spec, parse_spec
from allreduce_bench.units import format_size

# These send few messages at any scale. They are simulated first, so that the simulation of a
# slower candidate can stop as soon as it passes the best time so far.
_FIRST = ("rmult", "halving", "hring")
_EFFORT_PER_RANK = 20_000  # link crossings that one candidate may take to simulate
_SETTING = ("backend", "transport", "device", "mode")


@algorithm(collectives=list(COLLECTIVES))
def auto(
    group: Group,
    context: Context,
    from_: str | None = None,
    backend: str | None = None,
    transport: str | None = None,
    device: str | None = None,
    mode: str | None = None,
    size: Bytes | None = None,
) -> Plan:
    """The fastest algorithm at each size: by the model, or from=PATH of measured results."""
    setting = dict(zip(_SETTING, (backend, transport, device, mode)))
    if from_ is not None:
        case = context.case or Situation()  # where it runs, and its size before tiling
        wanted = {column: value or getattr(case, column) for column, value in setting.items()}
        wanted |= {"placement": case.placement, "parameters": case.parameters}
        size = size or case.bytes or context.size(group)
        return _by_results(read_choices(Path(from_).expanduser()), size, context, wanted)
    if size or any(setting.values()):
        raise InputError(f"auto: {', '.join(_SETTING)} and size pick among results; add from=PATH")
    return _by_model(group, context)


def _by_model(group: Group, context: Context) -> Plan:
    """Return the plan of the built-in algorithm that the simulator finds fastest."""
    best, least, refusals = None, math.inf, []
    effort = _EFFORT_PER_RANK * max(len(group), 256)
    names = [name for name in context.candidates if _may_win(name, context)]
    for name in sorted(names, key=lambda name: (name == "forest", name not in _FIRST)):
        if name == "forest" and not may_beat(least, group, context):
            continue
        try:
            plan = context.plan(name)
            # A plugin is not proved yet, and a wrong schedule is often the fastest.
            if plan.plugin or not plan.same_bits:
                continue
            seconds = simulate(
                plan, context.topology, context.itemsize, least, effort, plays_back=True
            )
        except InputError as refusal:
            refusals.append(f". For {name}, {refusal}")
            continue
        if seconds < least * (1 - 1e-9):
            best, least = replace(plan, chosen=Spec(name)), seconds
    if best is None:
        raise Unsupported(
            f"auto found no algorithm for {context.topology.name}; name one{''.join(refusals[:1])}"
        )
    return replace(best, name=f"{best.name} (by the model)")


def _may_win(name: str, context: Context) -> bool:
    """Return whether the algorithm `name` is worth planning and simulating in this case."""
    if name == "stable":  # it only repeats the others' patterns, and sends more for some types
        return False
    if name == "stragglar":  # it needs a head start
        return bool(context.late)
    # In a reduce-scatter, an all-gather or an all-to-all, `oneshot` or `hring` does better.
    if name == "tree":
        return not context.collective.in_blocks
    return True


def _by_results(choices: Choices, size: int, context: Context, setting: dict[str, str]) -> Plan:
    """Return the plan of the algorithm that was fastest in stored results, near `size` bytes.

    Algorithms that cannot run in this case are skipped. Timings that match `setting`, such as its
    backend and transport, are preferred.
    """
    file, topology = choices.file, context.topology
    kind, ranks = context.collective, len(topology.healthy.live_ranks)
    source = "emulated" if isinstance(topology.costs, FabricCosts) else "measured"
    setting = {"topo": topology.name, "source": source, **setting}
    candidates = choices.candidates(kind.name, ranks, size, context.itemsize, setting)
    if not candidates:
        counts = ", ".join(map(str, choices.rank_counts(kind.name))) or "none"
        flag = f" --collective {kind.name}" if kind.name != ALLREDUCE.name else ""
        raise Unsupported(
            f"{file} has no correct row of a schedule on {ranks} ranks (rank counts there: "
            f"{counts}); measure them with `arb run --algo all --ranks {ranks}{flag}`"
        )
    for algo, measured, source in candidates:
        if file_of(parse_spec(algo)):  # the file may have changed since, or be on one host only
            continue
        try:
            plan = context.plan(algo)
        except Unsupported:
            continue
        except InputError as error:
            raise InputError(f"{file}: {error}; load a plugin's rows with --plugin") from None
        if not plan.same_bits:
            continue
        name = f"{plan.name} (best {source} at {format_size(measured)})"
        return replace(plan, name=name, chosen=parse_spec(algo))
    raise Unsupported(f"no algorithm in {file} fits {topology.name}; measure on that topology")
