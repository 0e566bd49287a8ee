"""Everything that a program can be written against. As a script, it prints that as JSON."""

import dataclasses
import importlib
import inspect
import json

import click

from allreduce_bench.cli import arb
from allreduce_bench.topology.load import load_topology

MODULES = ("allreduce_bench", "allreduce_bench.schedule.checker", "allreduce_bench.topology.load")


def parameters(function):
    """Each one's name, how it is passed, and its default where that is a plain value."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return " ".join(f"{p.name}:{p.kind.name}={default(p.default)};" for p in found)


def members(name, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {f"{name}.{field.name}": "" for field in fields}
    for member, value in inspect.getmembers(kind):
        own = inspect.isfunction(value) and value.__module__.startswith("allreduce_bench")
        if member[0] != "_" or (own and member in ("__call__", "__enter__", "__getitem__")):
            found[f"{name}.{member}"] = parameters(value) if own else ""
    return found


def python():
    topology = load_topology("full")
    found = members("Topology", type(topology)) | members("Costs", type(topology.costs))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            error = inspect.isclass(value) and issubclass(value, Exception)
            found[full] = parameters(value) if callable(value) and not error else ""
            found |= members(full, value) if inspect.isclass(value) else {}
    return found


def flags():
    found, context = {}, click.Context(arb)
    for name in arb.list_commands(context):
        for flag in arb.get_command(context, name).params:
            takes = "switch" if getattr(flag, "is_flag", False) else f"{flag.nargs} values"
            for spelling in flag.opts:
                found[f"{name} {spelling}"] = takes + ", repeated" * flag.multiple
    return found


def specs():
    """The parameters of every algorithm, topology and fault, as `arb list` shows them."""
    from conftest import start

    lines = start("list", cwd=".", env={"COLUMNS": "500"}).out.splitlines()
    found, section = {}, ""
    for before, line in zip(["", *lines], lines):
        if "(--" in line and not before:
            section = line.split()[0]
        elif line.lstrip().startswith("["):
            owner = f"{section} {before.split()[0]}"
            found |= {f"{owner} {each}": "" for each in line.strip(" []").split(", ")}
        elif section and line[:1].isalpha():
            found[f"{section} {line.split()[0]}"] = ""
    return found


def surface():
    return python() | flags() | specs()


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0, sort_keys=True))
