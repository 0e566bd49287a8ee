"""From what `--topo` says, a spec or a file, to a topology."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench import specs
from allreduce_bench.errors import InputError
from allreduce_bench.shipped import located
from allreduce_bench.topology.builders import BUILDERS, Launch, build
from allreduce_bench.topology.graph import Recipe, Topology
from allreduce_bench.topology.nvidia_smi import is_matrix, read_matrix
from allreduce_bench.topology.rocm_smi import is_showtopo, read_showtopo
from allreduce_bench.topology.toml_file import adjusted, read_toml

MAX_FILE_CHARACTERS = 32_000_000


def load_topology(
    text: str,
    ranks: int | None = None,
    hosts: Sequence[int] | None = None,
    default_ranks: int = 8,
) -> Topology:
    """The topology of a spec, or of a file, which may be followed by `:key=value,…` too.

    `ranks` sets a size that is left open and must agree with one that is given. `hosts` is the
    number of ranks on each host of the launch. `default_ranks` serves `full`, `ring` and `switch`.
    """
    name, content = _split(text)[0], None
    built_in = text.partition(":")[0].strip().lower() in BUILDERS
    if not built_in and (os.path.isfile(name) or set(name) & set("./")):
        content = _read(located(name))
    return from_recipe(Recipe(text, ranks, tuple(hosts or ()), default_ranks, content))


def from_recipe(recipe: Recipe) -> Topology:
    launch = Launch(recipe.ranks, recipe.hosts, recipe.default_ranks)
    if recipe.content is None:
        return replace(build(specs.parse_spec(recipe.text), launch), recipe=recipe)
    name, parameters = _split(recipe.text)
    path = located(name)
    try:
        spec = specs.parse_spec(f"file{parameters}")
        topology = _parse(recipe.content, path, spec, launch)
        launch.count(topology.ranks)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if topology.seed is not None:  # also where the file asks for it, so that rows never pool
        shown = {"placement": "random"} | ({"seed": str(topology.seed)} if topology.seed else {})
        if unsaid := [f"{k}={v}" for k, v in shown.items() if k not in dict(spec.values)]:
            parameters += ("," if parameters else ":") + ",".join(unsaid)
    name = (
        (path.name + parameters).encode(errors="surrogateescape").decode(errors="backslashreplace")
    )
    return replace(topology, name=name, file=path, recipe=recipe)


def _split(text: str) -> tuple[str, str]:
    """'topo.txt:pcie=25' as the file's name and ':pcie=25'."""
    name, colon, parameters = text.rpartition(":")
    if not colon or "=" not in parameters or os.path.isfile(text):
        return text, ""
    return name, colon + parameters


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return stream.read(MAX_FILE_CHARACTERS + 1)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        problem = f"{error.strerror}; give a topology file or one of {', '.join(BUILDERS)}"
    raise InputError(f"{path}: {problem}")


def _parse(text: str, path: Path, spec: specs.Spec, launch: Launch) -> Topology:
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"it is above the limit of {MAX_FILE_CHARACTERS:,} characters")
    if not text.strip():
        raise InputError("it is empty; save TOML or the output of `nvidia-smi topo -m` in it")
    values = dict(spec.values)
    printed = read_showtopo if is_showtopo(text) else read_matrix if is_matrix(text) else None
    if printed and path.suffix.lower() != ".toml":
        own = [(key, values.pop(key)) for key in specs.parameters(printed, 1) if key in values]
        topology = printed(text, **specs.arguments(specs.Spec("file", (*own,)), printed, 1))
    else:
        topology = read_toml(text, launch)
    return adjusted(topology, values)
