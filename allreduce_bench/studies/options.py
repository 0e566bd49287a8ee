"""The options of a command, read from its flags, from Python keywords or from a config file.

Each of these sources is first turned into one form: a list of strings for each key.
"""

import itertools
import json
import os
import re
import shlex
import tomllib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from allreduce_bench import __version__, units
from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.results.acceptance import parse_ratio
from allreduce_bench.collectives import ALIASES, ALLREDUCE, COLLECTIVES, Kind
from allreduce_bench.collectives.sendrecv import HALF
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE, OPS
from allreduce_bench.errors import InputError
from allreduce_bench.shipped import located
from allreduce_bench.specs import Spec, choose, parse_specs
from allreduce_bench.studies.fault_ranges import by_amount
from allreduce_bench.studies.matrix import MatrixFile, find_matrix, read_matrix
from allreduce_bench.transport_names import TRANSPORT_NAMES

T = TypeVar("T")
MAX_CASES = 100_000
MAX_ITERATIONS = 1_000_000
MAX_TIMEOUT = 86_400.0
MAX_DURATION = 30 * 86_400.0
DEFAULT_RATE = 100.0

_RANGE = {"minbytes": "8", "maxbytes": "64M", "stepfactor": "2"}
_CONFLICTING = (  # in each pair, a flag from one set overrides a config's keys from the other
    ({"sizes"}, set(_RANGE)),
    ({"emulate"}, {"no_emulate"}),
    ({"duration"}, {"iters"}),
    ({"replay"}, {"sizes", *_RANGE}),
)
_OUTPUTS = ("out", "csv", "trace", "explain")  # a resumed run does not repeat these flags
PARAMETERS = ("root", "distance", "matrix")  # flags that apply to only some collectives
_SHORT = dict(zip("befnwdo", [*_RANGE, "iters", "warmup", "dtype", "op"]))


@dataclass(frozen=True)
class Point:
    """One combination of values of the flags that can take several, such as `--ranks 4,8`.

    Every algorithm runs at every size in each point.
    """

    topo: str = "full"
    ranks: int | None = None
    backend: str | None = None
    device: str | None = None
    transport: str = "p2p"
    emulate: float | None = None  # Mbit/s of the fastest link, if asked for
    mode: str = "isolated"
    dtype: str = "float32"
    op: str = "sum"
    fault: tuple[Spec, ...] = ()  # these act together
    collective: str = ALLREDUCE.name
    groups: Spec | None = None
    root: int = 0
    distance: int = 1
    matrix: MatrixFile | None = None

    @property
    def kind(self) -> Kind:
        """Return the point's collective, with its root, distance or matrix."""
        values: dict[str, Any] = {name: getattr(self, name) for name in self._given}
        if "matrix" in values:
            values["matrix"] = values["matrix"].values
        return replace(COLLECTIVES[self.collective], **values)

    @property
    def parameters(self) -> str:
        """Return the `parameters` column, such as "root=3". It is empty for the defaults."""
        values = {name: getattr(self, name) for name in self._given}
        if values.get("distance") == HALF:
            values["distance"] = "half"
        return " ".join(f"{name}={value}" for name, value in values.items())

    @property
    def _given(self) -> list[str]:
        """Return the names of the collective's parameters that do not have their default values."""
        own = (name for name in COLLECTIVES[self.collective].parameters if name in PARAMETERS)
        return [name for name in own if getattr(self, name) != getattr(Point, name)]

    def without_unused(self) -> "Point":
        """Return this point with the flags that its collective does not use set to fixed values.

        For example, an allreduce has no root, a broadcast no operator, and a barrier no type.
        """
        kind = COLLECTIVES[self.collective]
        unused = [name for name in PARAMETERS if name not in kind.parameters]
        if not kind.has_data:
            unused.append("dtype")
        defaults = {name: getattr(Point, name) for name in unused}
        return replace(self, op=kind.operator(self.op), **defaults)


@dataclass(frozen=True)
class Options:
    """The parsed options of one command, such as `arb run`.

    A field that is None was not given. Its default, if it has one, is chosen later for each point.
    """

    points: tuple[Point, ...] = (Point(),)
    algo: tuple[Spec, ...] = ()
    sizes: tuple[int, ...] | None = None
    no_emulate: bool = False
    no_graphs: bool = False
    no_replan: bool = False
    out_of_place: bool = False
    size_classes: bool = False
    duration: float | None = None
    replay: Path | None = None
    iters: int | None = None
    warmup: int | None = None
    runs: int = 1
    recover: bool = False
    timeout: float = 10.0
    within: float | None = None  # the largest ratio of time to lower bound that passes
    plugin: tuple[Path, ...] = ()
    label: str = ""
    seed: int = 0
    variables: tuple[tuple[str, str], ...] = ()  # for the ranks; no flag sets them
    out: Path | None = field(default=None, compare=False)
    csv: str | None = field(default=None, compare=False)
    trace: Path | None = field(default=None, compare=False)
    explain: bool = field(default=False, compare=False)
    config: Path | None = field(default=None, compare=False)
    resume: Path | None = field(default=None, compare=False)
    flags: Mapping[str, list[str]] = field(default_factory=dict, compare=False)  # as text
    command: tuple[str, ...] = field(default=(), compare=False)  # for run.json, if not `arb …`

    @property
    def recovers(self) -> bool:
        return self.recover or any(point.fault for point in self.points)

    @property
    def input_files(self) -> list[Path]:
        """Return the existing files that the run reads, so that no output may overwrite them.

        These are the config, the replay, the plugins, the matrices, and files that `--topo` or
        `--algo` names.
        """
        topologies = {point.topo for point in self.points}
        texts = [*topologies, *(text.rpartition(":")[0] for text in topologies)]
        texts += [value for spec in self.algo for _, value in spec.values]
        texts += [spec.attachment.path for spec in self.algo if spec.attachment]
        named = [self.config, self.replay, *self.plugin, *self.matrix_files, *map(Path, texts)]
        return [path for path in named if path and os.path.isfile(path)]

    @property
    def matrix_files(self) -> list[Path]:
        return list(dict.fromkeys(point.matrix.path for point in self.points if point.matrix))

    def is_given(self, key: str) -> bool:
        """Return whether the user set the option `key`, even if only to its default value."""
        return key in self.flags

    @property
    def fingerprint(self) -> dict[str, str]:
        """Return each option's value as text, by flag, and the version of arb.

        Under a launcher such as mpirun, the ranks compare these to check that all got the same
        options.
        """
        same = {f"--{f.name}": repr(getattr(self, f.name)) for f in fields(self)[1:] if f.compare}
        for f in fields(Point):
            same[f"--{f.name}"] = repr([getattr(point, f.name) for point in self.points])
        same["--plugin"] = repr([zlib.crc32(path.read_bytes()) for path in self.plugin])
        return same | {"the version of arb": __version__}


def spelled(flags: Mapping[str, list[str]]) -> str:
    """Return the flags as they would be typed in a shell."""
    words = []
    for key, texts in flags.items():
        flag = f"--{key.replace('_', '-')}"
        if texts and key not in ("topo", "plugin", "matrix"):  # their values may hold commas
            texts = [",".join(texts)]
        for text in texts:
            if _SINGLE.get(key) is not _flag:
                words += [flag, text]
            elif _flag(text):
                words.append(flag)
    return shlex.join(words)


def _names(*known: str, what: str, aliases: Mapping[str, str] = {}) -> Callable[[str], list[str]]:
    """Return a parser for a comma-separated list of `known` names, or the word "all"."""

    def parse(text: str) -> list[str]:
        names = [name.strip().lower().replace("-", "_") for name in text.split(",")]
        if names == ["all"]:
            return list(known)
        return [choose(aliases.get(name, name), dict(zip(known, known)), what) for name in names]

    return parse


def _flag(text: str) -> bool:
    return choose(text.lower(), {"true": True, "false": False}, "value")


def _distance(text: str) -> int:
    if text.strip().lower() == "half":
        return HALF
    if not text.strip()[:1].isdecimal():
        raise InputError(f"'{text}' is not a distance; write a number of ranks, as 2, or half")
    return units.within(units.parse_count, 1, 1 << 30)(text)


def _roots(text: str) -> list[int]:
    """Parse a list of ranks. A range such as 0..3 means every rank in it."""
    roots: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,9})(?:\.\.([0-9]{1,9}))?\s*", item)):
            raise InputError(f"'{item}' is not a rank; write 3, 0,4 or 0..7")
        ranks = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not 0 < len(ranks) <= units.MAX_SERIES:
            raise InputError(f"'{item}' must be a rising range of at most {units.MAX_SERIES} ranks")
        roots += ranks
    return roots


def _distances(text: str) -> list[int]:
    """Parse a list of distances, such as `1,half`. The range 1..8 means 1, 2, 4 and 8."""
    return [each for item in text.split(",") for each in units.parse_series(item, _distance)]


def stored_kind(collective: str, parameters: str, folders: Iterable[Path]) -> Kind:
    """Return the Kind that a stored row's `collective` and `parameters` columns describe.

    This is the inverse of `Point.parameters`. A matrix's file is looked for in `folders`. Raise
    InputError if the file is not there, or if the collective or its parameter is unknown.
    """
    key, _, value = parameters.partition("=")
    if key and key not in choose(collective, COLLECTIVES, "collective").parameters:
        raise InputError(f"'{parameters}' is not a parameter of {collective}")
    values: dict[str, Any] = {}
    if key == "matrix":
        values[key] = find_matrix(value, folders)
    elif key:
        values[key] = _SWEPT[key](value)[0]
    return Point(collective=parse_collectives(collective)[0], **values).kind


parse_collectives = _names(*COLLECTIVES, what="collective", aliases=ALIASES)
_SWEPT: dict[str, Callable[[str], Sequence[Any]]] = {
    "topo": lambda text: [text],
    "ranks": lambda text: units.parse_series(text, units.within(units.parse_count, 1, 1 << 30)),
    "backend": _names(*BACKENDS, what="backend"),
    "device": _names("cpu", "cuda", what="device"),
    "transport": _names(*TRANSPORT_NAMES, what="transport"),
    "emulate": lambda text: [units.within(units.parse_rate, 1, 100_000, " Mbit/s")(text)],
    "collective": parse_collectives,
    "root": _roots,
    "distance": _distances,
    "matrix": lambda text: [read_matrix(text)],
    "groups": parse_specs,
    "mode": _names("isolated", "stream", what="mode"),
    "dtype": _names(*ITEMSIZE, what="type", aliases=DTYPE_ALIASES),
    "op": _names(*OPS, what="operator"),
    "fault": lambda text: by_amount(parse_specs(text)) if text else [()],
}
_LISTS: dict[str, Callable[[str], Sequence[Any]]] = {
    "algo": parse_specs,
    "sizes": units.parse_series,
    "plugin": lambda text: [located(text)],
}
_SINGLE: dict[str, Callable[[str], Any]] = {
    "no_emulate": _flag,
    "no_graphs": _flag,
    "no_replan": _flag,
    "out_of_place": _flag,
    "size_classes": _flag,
    "duration": units.within(units.parse_time, 1, MAX_DURATION, " s"),
    "replay": located,
    "iters": units.within(units.parse_count, 1, MAX_ITERATIONS),
    "warmup": units.within(units.parse_count, 0, MAX_ITERATIONS),
    "runs": units.within(units.parse_count, 1, 1000),
    "recover": _flag,
    "timeout": units.within(units.parse_time, 0.01, MAX_TIMEOUT, " s"),
    "within": parse_ratio,
    "label": str,
    "seed": units.within(units.parse_count, 0, 2**32 - 1),
    "out": Path,
    "csv": str,
    "trace": Path,
    "explain": _flag,
}


def read_config(path: Path) -> dict[str, list[str]]:
    """Read a TOML config, and return each key's values as strings, as a command line has them."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    return _as_flags(table, path)


def _read_run(folder: Path) -> dict[str, list[str]]:
    """Return the flags of the run that wrote `folder`."""
    path = folder / "run.json"
    try:
        return _as_flags(json.loads(path.read_bytes())["flags"], path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"--resume: {folder} is not a folder that `arb run` wrote") from None


def key_named(written: str) -> str:
    """Return the standard name of an option, such as `iters` for `n` or `--iters`.

    Raise InputError if there is no such option.
    """
    key = written.lower().lstrip("-").replace("-", "_")
    known = {name: name for name in (*_SWEPT, *_LISTS, *_SINGLE, *_RANGE)}
    return choose(_SHORT.get(key, key), known, "key")


def _as_flags(table: Mapping[str, Any], path: Path) -> dict[str, list[str]]:
    """Turn the values of a config or of a run.json into lists of text, by key."""
    config = {}
    for written, value in table.items():
        try:
            key = key_named(written)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        items = value if isinstance(value, list) else [value]
        if key in config:
            raise InputError(f"{path}: {key} is given twice; keep one")
        if any(isinstance(item, dict) for item in items):
            raise InputError(f"{path}: {written} must be a value or a list, not a table")
        config[key] = [",".join(map(str, i)) if isinstance(i, list) else str(i) for i in items]
    # Look for the files that a config names beside the config. That is also how the copy of a
    # config in a run folder finds the copies of its files.
    for key in ("plugin", "topo", "replay", "matrix"):
        for index, text in enumerate(config.get(key, [])):
            name, colon, parameters = text.partition(":")
            for beside in (path.parent / name, path.parent / Path(name).name):
                if beside.is_file():
                    config[key][index] = f"{beside}{colon}{parameters}"
                    break
    return {key: items for key, items in config.items() if items}


def _merge(
    given: dict[str, list[str]], config_file: Path | None, resume: Path | None
) -> dict[str, list[str]]:
    """Return the options of the command line, the config file and the resumed run together.

    `given` overrides the config, and the config overrides the resumed run's flags. The flags -b, -e
    and -f are turned into `sizes`.
    """
    config = _read_run(resume) if resume else {}
    if config_file:
        config |= read_config(config_file)
    for one, other in _CONFLICTING:
        for winner, loser in ((one, other), (other, one)):
            if winner & given.keys():
                config = {key: value for key, value in config.items() if key not in loser}
    if "collective" in given:  # the config's root, for example, may be for another collective
        named = _parsed("collective", given["collective"], parse_collectives)
        unused = unused_parameters(itertools.chain.from_iterable(named))
        config = {key: value for key, value in config.items() if key not in unused}
    merged = config | given
    if _RANGE.keys() & merged.keys():
        if "sizes" in merged:
            raise InputError("--sizes and -b, -e, -f both set the sizes; keep one")
        bounds = (merged.pop(key, [default])[-1] for key, default in _RANGE.items())
        merged["sizes"] = ["{}..{}:{}".format(*bounds)]
    return merged


def unused_parameters(collectives: Iterable[str]) -> list[str]:
    """Return the parameters, such as `root`, that none of these collectives has."""
    used = {key for name in collectives for key in COLLECTIVES[name].parameters}
    return [key for key in PARAMETERS if key not in used]


def _parsed(key: str, texts: list[str], parse: Callable[[str], T]) -> Iterator[T]:
    try:
        yield from map(parse, texts)
    except InputError as error:
        raise InputError(f"--{key.replace('_', '-')}: {error}") from None


def load_options(flags: Mapping[str, Any]) -> Options:
    """Return the options for a command line's flags, which are text and keyed by long name."""
    given = {
        key: [str(item) for item in value] if isinstance(value, tuple | list) else [str(value)]
        for key, value in flags.items()
        if key not in ("config", "resume") and value not in (None, False, (), [])
    }
    if "fault" in given:  # repeated flags act together, whereas a config's list is a sweep
        given["fault"] = [",".join(given["fault"])]
    config, resume = (located(flags[k]) if flags.get(k) else None for k in ("config", "resume"))
    return parse_options(given, config, resume)


def parse_options(
    given: dict[str, list[str]], config: Path | None = None, resume: Path | None = None
) -> Options:
    """Parse `given`, which has a list of strings for each key, and return the options.

    `config` and `resume` supply the keys that `given` lacks. Raise InputError for a bad value, or
    for options that contradict each other.
    """
    swept: dict[str, Any] = {}
    plain: dict[str, Any] = {"config": config, "resume": resume}
    merged = _merge(given, config, resume)
    plain["flags"] = {key: texts for key, texts in merged.items() if key not in _OUTPUTS}
    for key, texts in merged.items():
        if key in _SINGLE:
            if len(texts) > 1:
                raise InputError(f"{key} takes one value, not a list")
            (plain[key],) = _parsed(key, texts, _SINGLE[key])
        else:
            values = itertools.chain.from_iterable(_parsed(key, texts, (_SWEPT | _LISTS)[key]))
            (swept if key in _SWEPT else plain)[key] = tuple(dict.fromkeys(values))
    for key in unused_parameters(swept.get("collective", [ALLREDUCE.name])):
        if key in swept:
            users = [name for name, kind in COLLECTIVES.items() if key in kind.parameters]
            raise InputError(
                f"--{key} is only for {' and '.join(users)}; "
                f"add --collective {users[0]}, or leave out --{key}"
            )
    if plain.get("no_emulate") and "emulate" in swept:
        raise InputError("--emulate and --no-emulate contradict each other; keep one")
    if "duration" in plain and "iters" in plain:
        raise InputError("--duration and --iters both say how long to sample; keep one")
    if "replay" in plain and "sizes" in plain:
        raise InputError("--replay takes its sizes from the file; leave out --sizes, -b and -e")
    if "replay" in plain and any(len(swept.get(key, ())) > 1 for key in ("collective", "dtype")):
        raise InputError("with --replay, --collective and --dtype are only defaults; name one each")
    if "replay" in plain and (plain.get("recover") or any(swept.get("fault", ()))):
        raise InputError(
            "--fault and --recover check every call, but a replay's calls run back to back; to "
            "test one of them under a fault, give --sizes and --collective instead of --replay"
        )
    if any(".." in text for text in merged.get("fault", ())):
        plain["recover"] = True  # so that a range's healthy point runs as its other points do
    swept = {key: swept[key] for key in _SWEPT if key in swept}
    cases = len(plain.get("sizes", [0])) * len(plain.get("algo", [0]))
    for values in swept.values():
        cases *= len(values)
    if cases > MAX_CASES:
        raise InputError(f"the sweep has {cases} cases, above the limit of {MAX_CASES}; split it")
    points = (Point(**dict(zip(swept, values))) for values in itertools.product(*swept.values()))
    # Points are merged if they differ only in what their collective lacks, such as an operator.
    return Options(tuple(dict.fromkeys(point.without_unused() for point in points)), **plain)
