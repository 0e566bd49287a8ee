"""Loads the topology that `--topo` names, from a built-in spec or from a file."""

import os
from collections.abc import Callable, Sequence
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
    return from_recipe(Recipe(text, ranks, tuple(hosts or ()), default_ranks, content))


def from_recipe(recipe: Recipe) -> Topology:
    """Build the topology that `recipe` describes. A file's content comes from the recipe."""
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


def _read(path: Path) -> str:
    """Return a file's text, up to one character past the limit, which `_parse` then refuses."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return stream.read(MAX_FILE_CHARACTERS + 1)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        problem = f"{error.strerror}; give a topology file or one of {', '.join(BUILDERS)}"
    raise InputError(f"{path}: {problem}")


def _parse(text: str, path: Path, spec: specs.Spec, launch: Launch) -> Topology:
    """Parse a file's text as TOML, or as the output of nvidia-smi or rocm-smi.

    `spec` holds the parameters that followed the file's name.
    """
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"it is above the limit of {MAX_FILE_CHARACTERS:,} characters")
    if not text.strip():
        raise InputError("it is empty; save TOML or the output of `nvidia-smi topo -m` in it")
    values = dict(spec.values)
    reader: Callable[..., Topology] | None = None
    if is_showtopo(text):
        reader = read_showtopo
    elif is_matrix(text):
        reader = read_matrix
    if reader and path.suffix.lower() != ".toml":
        # The reader takes its own parameters, and the rest are left for `adjusted`.
        own = tuple((key, values.pop(key)) for key in specs.parameters(reader, 1) if key in values)
        topology = reader(text, **specs.arguments(specs.Spec("file", own), reader, 1))
    else:
        topology = read_toml(text, launch)
    return adjusted(topology, values)
