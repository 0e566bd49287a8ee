"""Read the files that `--algo msccl:file=PATH` names, and take default options from them."""

from dataclasses import replace
from pathlib import Path

from allreduce_bench.algorithms.msccl import file_of, files
from allreduce_bench.algorithms.msccl.document import Document
from allreduce_bench.bench.results.folder import read_info
from allreduce_bench.errors import InputError
from allreduce_bench.shipped import located
from allreduce_bench.studies.options import Options, parse_options
from allreduce_bench.topology.load import load_topology
from allreduce_bench.units import format_count

SCHEDULES = "schedules"  # the key in run.json that maps each PATH to the name of its copy


def with_schedule_files(options: Options) -> Options:
    """Return `options` with each file's content attached to its spec.

    The files give the defaults for the collective, the number of ranks and the root. Under a
    launcher only the coordinator calls this function, so other hosts need not have the files.
    """
    specs, documents = [], {}
    for spec in options.algo:
        if name := file_of(spec):
            file = spec.attachment or files.read(_path(name, options))
            documents[name] = files.load(file).document
            spec = replace(spec, attachment=file)
        specs.append(spec)
    if not documents:
        return options
    defaults = {"collective": [each.collective.name for each in documents.values()]}
    if not options.is_given("groups"):  # with groups, a file is for the ranks of one group
        defaults["ranks"] = [str(each.ranks) for each in documents.values()]
    asked = {point.collective for point in options.points}
    roots = [
        str(each.root)
        for each in documents.values()
        if each.root and (each.collective.name in asked or not options.is_given("collective"))
    ]
    if roots:
        defaults["root"] = roots
    parsed = parse_options(defaults | dict(options.flags))
    for name, document in documents.items():
        _require_fit(name, document, parsed)
    return replace(options, algo=tuple(specs), points=parsed.points)


def _path(name: str, options: Options) -> Path:
    """Return the path of the schedule file `name`.

    A resumed run uses the copy in its run folder. Otherwise a file beside the config is preferred.
    """
    if options.resume and (copy := read_info(options.resume).get(SCHEDULES, {}).get(name)):
        return options.resume / copy
    if options.config:
        for beside in (options.config.parent / name, options.config.parent / Path(name).name):
            if beside.is_file():
                return beside
    return located(name)


def _require_fit(name: str, document: Document, options: Options) -> None:
    """Raise InputError if the flags leave no case that the file could run."""
    collective, points = document.collective.name, options.points
    if all(point.collective != collective for point in points):
        raise InputError(f"{name} holds {collective}; leave out --collective, or name that one")
    if options.is_given("groups"):
        return
    claim = f"{name} is a schedule for {format_count(document.ranks, 'rank')}"
    if all(point.ranks != document.ranks for point in points):
        raise InputError(f"{claim}; leave out --ranks, or give that number")
    for topo in dict.fromkeys(point.topo for point in points):
        if _loads(topo, None) and not _loads(topo, document.ranks):
            raise InputError(f"{claim}, but --topo {topo} cannot have that many")


def _loads(topo: str, ranks: int | None) -> bool:
    try:
        load_topology(topo, ranks)
    except InputError:
        return False
    return True
