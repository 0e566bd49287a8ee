"""Loads the topology that `--topo` names, from a built-in spec or from a file."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from allreduce_bench import specs
from allreduce_bench.errors import InputError
from allreduce_bench.shipped import located
from allreduce_bench.topology.builders import BUILDERS, Launch, build
from allreduce_bench.topology.graph import Topology, TopologyInputs
from allreduce_bench.topology.graph_files import (
    EDGE_LIST_SUFFIXES,
    is_edge_list,
    is_graphml,
    read_graph,
)
from allreduce_bench.topology.nvidia_smi import is_matrix, read_matrix
from allreduce_bench.topology.rocm_smi import is_showtopo, read_showtopo
from allreduce_bench.topology.servers import repeated
from allreduce_bench.topology.slurm import is_slurm, read_slurm
from allreduce_bench.topology.toml_file import ADJUSTING, OTHER_FORMATS, adjusted, read_toml

MAX_FILE_CHARACTERS = 32_000_000


def load_topology(
    text: str,
    ranks: int | None = None,
    hosts: Sequence[int] | None = None,
    default_ranks: int = 8,
) -> Topology:
    """Return the topology for `text`, which is a spec or the name of a file.

    A file's name may be followed by parameters too, as in `topo.txt:pcie=25`.

    `ranks` sets the size if `text` leaves it open, and must agree with a size that `text` gives.
    `hosts` is the number of ranks on each host of the launch. `default_ranks` is the size of
    `full`, `ring` and `switch` when nothing else sets it.
    """
    name, content = _split(text)[0], None
    built_in = text.partition(":")[0].strip().lower() in BUILDERS
    if not built_in and (os.path.isfile(name) or set(name) & set("./")):
        content = _read(located(name))
    return from_recipe(TopologyInputs(text, ranks, tuple(hosts or ()), default_ranks, content))


def from_recipe(recipe: TopologyInputs) -> Topology:
    """Build a topology from `recipe`, the saved inputs of `load_topology`.

    If `--topo` named a file, its text is taken from `recipe.content`. The file is not read again.
    """
    launch = Launch(recipe.ranks, recipe.hosts, recipe.default_ranks)
    if recipe.content is None:
        return replace(build(specs.parse_spec(recipe.text), launch), recipe=recipe)
    name, parameters = _split(recipe.text)
    path = located(name)
    try:
        spec = _file_spec(parameters)
        topology = _parse(recipe.content, path, spec, launch)
        launch.count(topology.ranks)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if topology.seed is not None:
        # The name shows a random placement even if only the file asks for it. Otherwise, result
        # rows with different placements would be pooled.
        shown = {"placement": "random"}
        if topology.seed:
            shown["seed"] = str(topology.seed)
        if missing := [f"{k}={v}" for k, v in shown.items() if k not in dict(spec.values)]:
            parameters += ("," if parameters else ":") + ",".join(missing)
    # Bytes of the file's name that are not UTF-8 become escapes, so that the name can be written.
    raw_name = (path.name + parameters).encode(errors="surrogateescape")
    name = raw_name.decode(errors="backslashreplace")
    return replace(topology, name=name, file=path, recipe=recipe)


def _split(text: str) -> tuple[str, str]:
    """Split 'topo.txt:pcie=25' into 'topo.txt' and ':pcie=25'. The second part may be empty."""
    name, colon, parameters = text.rpartition(":")
    if not colon or "=" not in parameters or os.path.isfile(text):
        return text, ""
    return name, colon + parameters


def _file_spec(parameters: str) -> specs.Spec:
    """Parse the parameters after a file's name. A value may hold commas, as a host list does."""
    inner_commas = r",(?![^,=]*=)(?=.)"
    spec = specs.parse_spec("file" + re.sub(inner_commas, "\0", parameters))
    return replace(spec, values=tuple((k, v.replace("\0", ",")) for k, v in spec.values))


def _read(path: Path) -> str:
    """Return a file's text, or raise InputError if the file cannot be read.

    Reading stops one character past the size limit, so that `_parse` can refuse a larger file.
    """
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return stream.read(MAX_FILE_CHARACTERS + 1)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        problem = f"{error.strerror}; give a topology file or one of {', '.join(BUILDERS)}"
    raise InputError(f"{path}: {problem}")


def _parse(text: str, path: Path, spec: specs.Spec, launch: Launch) -> Topology:
    """Parse a file's text. `spec` holds the parameters that followed the file's name."""
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"it is above the limit of {MAX_FILE_CHARACTERS:,} characters")
    if not text.strip():
        raise InputError(f"it is empty; it should hold TOML, {OTHER_FORMATS}")
    reader = _reader(text, path.suffix.lower())
    known = [*(specs.parameters(reader, 1) if reader else ()), *specs.parameters(repeated, 2)]
    for key, _ in spec.values:
        specs.choose(key, dict.fromkeys([*known, *ADJUSTING]), "file parameter")

    repeating = _arguments(spec, repeated, 2)
    if reader:
        topology = reader(text, **_arguments(spec, reader, 1))
    else:
        # If the file is one server of many, the launch says nothing about the file's own size.
        topology = read_toml(text, Launch() if repeating else launch)
    if repeating:
        topology = repeated(topology, launch, **repeating)
    return adjusted(topology, {key: value for key, value in spec.values if key in ADJUSTING})


def _reader(text: str, suffix: str) -> Callable[..., Topology] | None:
    """Return the function that parses `text`, chosen by its content and the file's `suffix`.

    Return None if the text should be read as `arb`'s own TOML format.
    """
    if suffix == ".toml":
        return None
    if is_graphml(text) and "graphml" in text:
        return read_graph
    if is_slurm(text):
        return read_slurm
    if is_showtopo(text):
        return read_showtopo
    if is_matrix(text):
        return read_matrix
    if suffix in (".graphml", *EDGE_LIST_SUFFIXES) or is_edge_list(text):
        return read_graph
    return None


def _arguments(spec: specs.Spec, function: Callable[..., Any], skip: int) -> dict[str, Any]:
    """Return the keyword arguments for those parameters of `spec` that `function` takes."""
    own = tuple(pair for pair in spec.values if pair[0] in specs.parameters(function, skip))
    return specs.arguments(replace(spec, values=own), function, skip)
