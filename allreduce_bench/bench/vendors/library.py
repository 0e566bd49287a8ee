"""What arb must know of a library to run its own algorithms, and to write advice for it."""

import copy
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, Kind
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.specs import Spec, choose
from allreduce_bench.units import format_size, parse_count, parse_size, within

LARGEST = (1 << 31) - 1  # bytes that a rule can name: libraries read them as an int
_KEY = "algo"


@dataclass(frozen=True)
class Parameter:
    variable: str
    parse: Callable[[str], int | str]
    default: int | str  # the library's own
    tried: tuple[str, ...] = ()  # by `arb tune`, beside the default


@dataclass(frozen=True)
class Own:
    """One of a library's algorithms."""

    name: str
    number: int
    summary: str = ""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)


@dataclass(frozen=True)
class Forced:
    """An algorithm with its parameters, and all that a worker needs to make the library run it."""

    name: str
    number: int
    values: tuple[tuple[str, int | str], ...]  # of all its parameters
    variables: tuple[tuple[str, int | str], ...]

    def __str__(self) -> str:
        def shown(key: str, value: int | str) -> str:
            return format_size(value) if key == "segment" and isinstance(value, int) else str(value)

        return ",".join([self.name, *(f"{k}={shown(k, v)}" for k, v in self.values if v)])


class Shape(NamedTuple):
    """Of one call."""

    ranks: int
    hosts: int
    elements: int
    itemsize: int


@dataclass(frozen=True)
class Rule:
    ranks: int
    hosts: int
    first: int  # bytes
    last: int
    forced: Forced
    collective: Kind = ALLREDUCE

    def in_blocks(self) -> "Rule":
        """For a library that goes by the size of one rank's block, where there are blocks."""
        if self.collective.halves == 2:
            return self
        return replace(self, first=-(-self.first // self.ranks), last=self.last // self.ranks)


@dataclass(frozen=True)
class Advice:
    rules: tuple[Rule, ...]  # by collective, then by rank count, then by size
    about: tuple[str, ...] = ()  # what they are for, to head each file
    throughout: Mapping[Kind, Forced] = field(default_factory=dict)  # the best at every size

    def by_collective(self) -> dict[Kind, "Advice"]:
        runs = itertools.groupby(self.rules, lambda rule: rule.collective)
        return {kind: replace(self, rules=tuple(own)) for kind, own in runs}

    def by_ranks(self) -> dict[int, list[Rule]]:
        return {n: list(own) for n, own in itertools.groupby(self.rules, lambda rule: rule.ranks)}


@dataclass(frozen=True)
class Written:
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # their text, by name
    remarks: tuple[str, ...] = ()  # for tuning.env and the summary


class Library:
    """As it stands, one that has no algorithms to choose from."""

    apart: ClassVar[bool] = False  # each algorithm needs a launch of its own
    by_size: ClassVar[bool] = True  # variables alone can choose by size
    exact: ClassVar[bool] = True  # and leave the default as it was wherever there is no rule
    scoped: ClassVar[bool] = True  # the variables reach only the rules' own rank counts and sizes
    has_operators: ClassVar[bool] = False  # programs can define their own
    files: ClassVar[tuple[str, ...]] = ()  # all that `write` may make

    def __init__(self, name: str, environment: Mapping[str, str], lacks: str = "") -> None:
        """`environment` is that of the ranks. `lacks` says why it has no algorithms."""
        self.name, self.environment, self.lacks = name, environment, lacks
        self.collective = ALLREDUCE
        self._siblings: dict[Kind, Any] = {ALLREDUCE: self}

    def of(self, collective: Kind) -> Self:
        """The same library, with its algorithms for `collective`."""
        if collective not in self._siblings:
            sibling = self._siblings[collective] = copy.copy(self)
            sibling.collective = collective
            vars(sibling).pop("algorithms", None)
        return self._siblings[collective]

    @property
    def steering(self) -> str:
        """A pattern for the variables that already choose algorithms."""
        return "$^"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        return {}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        """What will really run. For the default, only what one would not expect."""
        return f"vendor:{_KEY}={forced}" if forced else ""

    def components(self, shape: Shape) -> list[str]:
        """Return the optional parts of the library that may take a call of its default."""
        return []

    def substitute(self, forced: Forced, shape: Shape) -> str:
        """The algorithm that is known to run instead, if any."""
        return ""

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        """Those that force it."""
        return {own.parameters[key].variable: value for key, value in values.items()}

    def at_start(self, forced: Forced) -> dict[str, str]:
        """What the environment must hold when the library starts."""
        return {}

    def obstacle(self, in_place: bool) -> str:
        """Return why no rule would reach calls like the measured ones; empty if one would."""
        return ""

    def fits_a_rule(self, forced: Forced) -> bool:
        """Return whether a rule for some sizes can name this algorithm with these parameters."""
        return True

    def suits_every_call(self, forced: Forced) -> bool:
        """Return whether a variable may force it on all calls, whatever their type and operator."""
        return False

    def suggest(self, advice: Advice) -> Written:
        """Return files whose rules arb cannot check, and which no variable therefore names."""
        return Written()

    def write(self, advice: Advice, folder: Path) -> Written:
        """Return the files that will lie in `folder`, and the variables that apply them.

        Unless the library is `scoped`, the advice is for one rank count.
        """
        raise NotImplementedError

    def settings(self) -> Mapping[str, str]:
        """Return the environment, with what the library's files set, as if by its variables."""
        return self.environment

    def steered(self) -> list[str]:
        """The settings that keep `vendor` from being the library's default choice."""
        return self.steering_among(self.settings())

    def steering_among(self, variables: Mapping[str, str]) -> list[str]:
        return [
            name for name, value in variables.items() if value and re.match(self.steering, name)
        ]

    # Specs

    def expand(self, spec: Spec) -> list[Spec]:
        """What `algo=all` stands for. Its parameters go to the algorithms that take them."""
        given = dict(spec.values)
        if given.pop(_KEY, "").lower() != "all":
            return [spec]
        every = self._require().values()
        for key in given:
            choose(key, {k: k for own in every for k in own.parameters}, f"{self.name} parameter")
        return [
            Spec(
                spec.name, ((_KEY, own.name), *(p for p in given.items() if p[0] in own.parameters))
            )
            for own in every
        ]

    def variants(self, spec: Spec, ranks: int) -> Iterator[Spec]:
        """`spec`, and the same with each other value that is worth a try."""
        yield spec
        given = dict(spec.values)
        for key, parameter in self._own(spec).parameters.items():
            for text in () if key in given else parameter.tried:
                if key != "radix" or int(text) <= ranks:
                    yield Spec(spec.name, (*spec.values, (key, text)))

    def resolve(self, spec: Spec) -> Forced | None:
        """None for the default."""
        if not spec.values:
            return None
        own = self._own(spec)
        values = {key: parameter.default for key, parameter in own.parameters.items()}
        for key, text in spec.values:
            if key != _KEY:
                parameter = choose(key, own.parameters, f"{own.name} parameter")
                try:
                    values[key] = parameter.parse(text)
                except InputError as error:
                    raise InputError(f"{spec.name}:{key}: {error}") from None
        variables = self.variables(own, values)
        return Forced(own.name, own.number, tuple(values.items()), tuple(variables.items()))

    def offered(self, spec: Spec) -> Forced | None:
        """As `resolve`, but None too for an algorithm that only another collective has."""
        with suppress(Unsupported):
            return self.resolve(spec)
        self._require()
        return None

    def _own(self, spec: Spec) -> Own:
        known = self._require()
        if (name := dict(spec.values).get(_KEY)) is None:
            raise InputError(f"'{spec}' names no algorithm; write {spec.name}:{_KEY}=NAME,…")
        spelled = {each.lower(): each for each in known}.get(name.lower(), name)
        if spelled not in known and any(
            name in self.of(k).algorithms for k in COLLECTIVES.values()
        ):
            title = self.collective.title
            raise Unsupported(f"{self.name} has no {title} {name}; choose from {', '.join(known)}")
        return choose(spelled, known, f"{self.name} algorithm")

    def _require(self) -> Mapping[str, Own]:
        if not self.algorithms:
            raise Unsupported(f"{self.name} has no algorithms to choose from: {self.lacks}")
        return self.algorithms


def segment(variable: str, default: int, tried: tuple[str, ...]) -> Parameter:
    return Parameter(variable, within(parse_size, 0, LARGEST), default, tried)


def radix(variable: str, default: int) -> Parameter:
    return Parameter(variable, within(parse_count, 2, 1024), default, ("3", "4", "8"))


def spans(rules: Sequence[Rule]) -> Iterator[tuple[int, int, Forced | None]]:
    """The rules of one rank count, with the default between them, from 0 bytes to the largest."""
    start = 0
    for rule in rules:
        if start < rule.first:
            yield start, rule.first - 1, None
        yield rule.first, rule.last, rule.forced
        start = rule.last + 1
    if start <= LARGEST:
        yield start, LARGEST, None


def comments(paragraphs: Iterable[str]) -> str:
    """In short lines, whatever the text: NCCL's tuner reads the end of a long one as a rule."""
    return "".join(f"# {line}\n" for each in paragraphs for line in textwrap.wrap(each, 98))
