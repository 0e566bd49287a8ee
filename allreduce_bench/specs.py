"""Parses specs, the one syntax for algorithms, topologies and faults: `name[:key=value,…]`.

A spec names a function, and its keys are that function's keyword parameters. A parameter's
annotation says how to read the value: `int`, `float`, `str`, `bool`, a `Literal`, or `Annotated[T,
parser]`, each with or without `| None`. A parameter with no annotation is read by the type of its
default. A trailing underscore is dropped, so the parameter `from_` has the key `from`.
"""

import difflib
import functools
import importlib
import inspect
import math
import pkgutil
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

from allreduce_bench.errors import InputError
from allreduce_bench.units import parse_size, parse_time

T = TypeVar("T")
Seconds = Annotated[float, parse_time]
Bytes = Annotated[int, parse_size]

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Attachment:
    """An attachment is a file that a spec names. It travels with the spec to other processes."""

    path: str
    packed: bytes = field(repr=False)  # the file's content, compressed with zlib


@dataclass(frozen=True)
class Spec:
    """A spec holds a name and its parameters, still as text. `str(spec)` writes it back."""

    name: str
    values: tuple[tuple[str, str], ...] = ()
    attachment: Attachment | None = field(default=None, repr=False)

    def __str__(self) -> str:
        pairs = ",".join(f"{key}={value}" for key, value in self.values)
        return f"{self.name}:{pairs}" if pairs else self.name


def parse_specs(text: str) -> list[Spec]:
    """Parse a comma-separated list of specs.

    Commas also separate a spec's parameters. So an item of the form `key=value` belongs to the spec
    before it: `a:x=1,y=2,b` is the two specs `a:x=1,y=2` and `b`.
    """
    found: list[tuple[str, dict[str, str]]] = []
    for item in (part.strip() for part in text.split(",")):
        head, equals, value = item.partition("=")
        name, colon, key = head.partition(":")
        if equals and not colon:
            key = head
            if not found:
                raise InputError(f"'{item}' has no name before it; write name:key=value")
        elif not name.strip():
            raise InputError(f"'{text}' has an empty name; write name[:key=value,…]")
        else:
            found.append((name.strip().lower(), {}))
        if colon or equals:
            key, value = key.strip().lower(), value.strip()
            if not key or not value:
                raise InputError(f"'{item}' needs the form key=value")
            if key in found[-1][1]:
                raise InputError(f"'{text}' gives {key} twice; keep one")
            found[-1][1][key] = value
    return [Spec(name, tuple(values.items())) for name, values in found]


def parse_spec(text: str) -> Spec:
    """Read exactly one spec."""
    first, *others = parse_specs(text)
    if others:
        raise InputError(f"'{text}' holds {len(others) + 1} specs; give one")
    return first


def choose(name: str, known: Mapping[str, T], what: str) -> T:
    """Return `known[name]`, or raise an InputError that lists the choices.

    `what` is the noun for the error message, such as "topology".
    """
    if name in known:
        return known[name]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    choices = f"choose from {', '.join(known)}" if known else "there are none"
    raise InputError(f"unknown {what} '{name}'{hint}; {choices}")


def modules_of(package: ModuleType) -> Iterator[ModuleType]:
    """Import and yield every module that is directly in `package`."""
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        yield importlib.import_module(found.name)


def defined_in(package: ModuleType, base: type) -> Iterator[tuple[str, Any]]:
    """Yield (name, class) for every subclass of `base` that a module of `package` defines.

    The name is the class's own `name` attribute, not its name in Python. A class without that
    attribute is only a base for others, and is left out.
    """
    for module in modules_of(package):
        for kind in list(vars(module).values()):
            if (
                inspect.isclass(kind)
                and kind.__module__ == module.__name__
                and base in kind.__mro__[1:]
                and "name" in vars(kind)
            ):
                yield vars(kind)["name"], kind


@functools.lru_cache(maxsize=256)  # a signature is slow to read, and every plan needs one
def parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function` that a spec may set, by their keys in a spec.

    The first `skip` parameters are left out, because arb passes those and the user does not.
    """
    own = list(inspect.signature(function, eval_str=True).parameters.values())[skip:]
    named = (p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {p.name.rstrip("_").lower(): p for p in named}


def arguments(spec: Spec, function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
    """Convert the spec's values to keyword arguments for `function`.

    An unknown key, a bad value or a missing required key raises InputError. `skip` has the same
    meaning as in `parameters`.
    """
    known = parameters(function, skip)
    result = {}
    for key, text in spec.values:
        parameter = choose(key, known, f"{spec.name} parameter")
        kind = parameter.annotation
        if kind is parameter.empty:
            kind = type(parameter.default)
        try:
            result[parameter.name] = _convert(text, kind)
        except InputError as error:
            raise InputError(f"{spec.name}:{key}: {error}") from None
    for key, parameter in known.items():
        if parameter.default is parameter.empty and parameter.name not in result:
            raise InputError(f"{spec.name} needs {key}; write {spec.name}:{key}=…")
    return result


def _convert(text: str, kind: Any) -> Any:
    """Parse `text` as a value of the type annotation `kind`.

    If the annotation is not one that specs support, return a number if `text` is a number, and
    otherwise `text` itself.
    """
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return _convert(text, next(option for option in options if option is not NoneType))
    if origin is Annotated:
        return options[1](text)
    if origin is Literal:
        return choose(text.lower(), {str(option): option for option in options}, "value")
    if kind is bool:
        return choose(text.lower(), _BOOLEANS, "value")
    if kind is str:
        return text
    number = _number(text, [kind] if kind in (int, float) else [int, float])
    if number is None and kind in (int, float):
        raise InputError(f"'{text}' is not a {'whole ' if kind is int else ''}number")
    return text if number is None else number


def _number(text: str, kinds: Iterable[type]) -> float | None:
    """Convert `text` with the first type in `kinds` that gives a finite number, or return None."""
    for kind in kinds:
        try:
            if math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return None
