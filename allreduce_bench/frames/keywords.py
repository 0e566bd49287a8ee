"""This module turns the keyword arguments of `run`, `simulate` and `check` into `Options`."""

import functools
import inspect
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from allreduce_bench import algorithms
from allreduce_bench.errors import InputError
from allreduce_bench.plan.saved import plugin_text
from allreduce_bench.shipped import located
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import Options, key_named, parse_options

_UNITS = {"timeout": "s", "duration": "s", "emulate": "mbit"}  # for bare numbers
_OUTPUT_PATHS = ("out", "csv", "trace")


def options_from(caller: str, keywords: Mapping[str, Any], scratch: Path) -> Options:
    """Return the `Options` for the keyword arguments that the function named `caller` received.

    Each user-defined `@algorithm` function among the arguments is saved as a plugin file in the
    folder `scratch`. The results also go to that folder, unless `out` or `resume` is given.
    """
    keywords = {key: value for key, value in keywords.items() if value is not None}
    config, resume = (_path(key, keywords.pop(key, None)) for key in ("config", "resume"))
    functions: dict[str, Callable[..., Any]] = {}
    given: dict[str, list[str]] = {}
    for written, value in keywords.items():
        key = key_named(written)
        if key in given:
            raise InputError(f"{key} is given twice; keep one")
        if key == "matrix" and _is_table(value):
            value = _save_matrix(value, scratch)
        given[key] = _texts(key, value, functions)
    options = parse_options({key: texts for key, texts in given.items() if texts}, config, resume)
    if "within" in given:
        raise InputError("within sets only an exit code; compare time_us with bound_us instead")
    if options.csv == "-":
        raise InputError("csv: name a file; the rows are returned anyway")
    if resume and functions:
        raise InputError(
            f"resume uses the copies of the functions that are stored in {resume}; "
            f"call run(resume={str(resume)!r}) without {', '.join(functions)}"
        )

    plugins = [_save(name, function, scratch) for name, function in functions.items()]
    flags = dict(options.flags)
    if plugins:
        flags["plugin"] = [*flags.get("plugin", []), *map(str, plugins)]
    out = options.out
    if not out and not resume:
        out = scratch / "run"
    call = ", ".join(
        f"{key}={json.dumps(texts)}" for key, texts in flags.items() if key != "plugin"
    )
    return replace(
        options,
        plugin=(*options.plugin, *plugins),
        flags=flags,
        out=out,
        command=(f"allreduce_bench.{caller}({call})",),
    )


def items_of(value: Any) -> list[Any]:
    """Return the items of a list, a range or an array. Return any other value as `[value]`."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [value]


def _path(key: str, value: Any) -> Path | None:
    return None if value is None else located(_path_text(key, value))


def _path_text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{key} must be a path, not {type(value).__name__}")
    return str(os.fspath(value))


def _texts(key: str, value: Any, functions: dict[str, Callable[..., Any]]) -> list[str]:
    """Return a keyword's values as strings, as they would be written on the command line.

    User-defined algorithm functions among the values are added to `functions`, by name.
    """
    items = items_of(value)
    if not items and key not in ("fault", "plugin"):
        raise InputError(f"{key} is empty; give it a value, or leave it out for the default")
    texts = []
    for item in items:
        if key in ("algo", "plugin") and callable(item):
            spec = _spec_of(item, functions)
            if key == "algo":
                texts.append(str(spec))
        else:  # as in a config, the faults of an inner list act together
            texts.append(",".join(_text(key, part) for part in items_of(item)))
    return texts


def _text(key: str, value: Any) -> str:
    if key in _OUTPUT_PATHS:
        return os.path.expanduser(_path_text(key, value))
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, numbers.Integral):
        return f"{value}{_UNITS.get(key, '')}"
    if isinstance(value, numbers.Real):
        return np.format_float_positional(float(value), trim="-") + _UNITS.get(key, "")
    if key == "dtype":  # as numpy.float32, numpy.dtype("float32") or torch.float32
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    if key == "fault" and value is None:  # the healthy case of a sweep
        return ""
    raise InputError(f"{key} cannot take a {type(value).__name__}; give text, a number or a list")


def _spec_of(function: Any, functions: dict[str, Callable[..., Any]]) -> Spec:
    """Return the spec, such as `mine:radix=4`, that names an `@algorithm` function.

    The keywords of a `functools.partial` become the spec's parameters. A function that is not built
    in is added to `functions`, by name.
    """
    parameters = {}
    if isinstance(function, functools.partial):
        if function.args:
            raise InputError("name the parameters of an algorithm, as partial(mine, radix=4)")
        function, parameters = function.func, function.keywords
    name = getattr(function, "__name__", type(function).__name__).lower()
    if not inspect.isfunction(function) or not hasattr(function, "is_algorithm"):
        raise InputError(f"{name} is not an algorithm; put @algorithm above its definition")
    if not name.isidentifier():
        raise InputError("an algorithm needs a name; define it with def")
    is_built_in = function.__module__.startswith(f"{algorithms.__name__}.")
    if not is_built_in and functions.setdefault(name, function) is not function:
        raise InputError(f"two different functions are named {name}; rename one")
    values = ((key.rstrip("_").lower(), _text(key, value)) for key, value in parameters.items())
    return Spec(name, tuple(values))


def _is_table(value: Any) -> bool:
    """Return whether `value` is a list of lists, a 2-D array or a DataFrame."""
    if isinstance(value, list | tuple):
        return any(isinstance(row, list | tuple | np.ndarray) for row in value)
    return getattr(value, "ndim", 0) == 2


def _save_matrix(table: Any, scratch: Path) -> Path:
    """Write `table` to a CSV file for `--matrix`, in the folder `scratch`, and return its path.

    The rows and columns get labels, so that the file's reader cannot mistake numbers for labels.
    """
    try:
        amounts = np.nan_to_num(np.asarray(table, dtype=float), posinf=np.inf, neginf=-np.inf)
        _, columns = amounts.shape
    except (TypeError, ValueError):
        raise InputError("matrix must be a file's path, or a square table of numbers") from None
    path = scratch / "matrix.csv"
    lines = [["from", *(f"to {rank}" for rank in range(columns))]]
    lines += [[f"rank {rank}", *map(repr, row)] for rank, row in enumerate(amounts.tolist())]
    path.write_text("".join(",".join(cells) + "\n" for cells in lines), encoding="utf-8")
    return path


def _save(name: str, function: Callable[..., Any], scratch: Path) -> Path:
    path = scratch / "plugins" / f"{name}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text(plugin_text(function), encoding="utf-8")
    return path
