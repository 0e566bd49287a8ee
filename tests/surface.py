"""Every flag, and every parameter of a spec. As a script, it prints them as JSON."""

import json

import click

from allreduce_bench.commands.group import arb


def flags():
    """Yield each spelling of each command's flags, with what the flag takes."""
    context = click.Context(arb)
    for name in arb.list_commands(context):
        for flag in arb.get_command(context, name).params:
            if isinstance(flag, click.Option):
                for spelling in flag.opts:
                    yield f"{name} {spelling}" if flag.is_flag else f"{name} {spelling} VALUE"
                    if flag.multiple:
                        yield f"{name} {spelling}, repeated"


def specs():
    """Yield every algorithm, topology and fault in `arb list`, and each default and choice."""
    from conftest import start

    lines = start("list", cwd=".", env={"COLUMNS": "500"}).out.splitlines()
    name = None
    for line, below in zip(lines, [*lines[1:], ""]):
        if line.lstrip().startswith("["):
            for parameter in line.strip(" []").split(", "):
                key, equals, values = parameter.partition("=")
                yield f"{name}:{key}"
                if equals:
                    yield from (f"{name}:{key}={value}" for value in values.split("|"))
        elif line[:1].islower() and not below.startswith(("─", "-")):  # not a table's heading
            name = line.split()[0]
            yield name


def surface():
    return {*flags(), *specs()}


if __name__ == "__main__":
    print(json.dumps(sorted(surface()), indent=0))
