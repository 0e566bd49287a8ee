"""This module defines `Library`, which describes the built-in algorithms of MPI or NCCL.

A subclass says which algorithms its library has, how to force one of them, and how to write tuning
rules in the library's own format. A tuning rule selects an algorithm for a range of message sizes.
"""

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

LARGEST = (1 << 31) - 1  # the largest size in a tuning rule; libraries read sizes as a C int
_KEY = "algo"


def call_key(kind: Kind) -> str:
    """Return the key of `kind` in tables of a library's calls, such as `vendor_names`.

    The key is the collective's name. An all-to-all with uneven blocks is `alltoallv`, as in MPI.
    """
    return kind.name if kind.is_even else f"{kind.name}v"


@dataclass(frozen=True)
class Parameter:
    """This is a parameter of a library's algorithm, and the variable that sets it."""

    variable: str
    parse: Callable[[str], int | str]
    default: int | str  # the library's default
    tried: tuple[str, ...] = ()  # the values that `arb tune` tries besides the default


@dataclass(frozen=True)
class Own:
    """This is one of a library's built-in algorithms. `number` is the library's number for it."""

    name: str
    number: int
    summary: str = ""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)


@dataclass(frozen=True)
class Forced:
    """This is a built-in algorithm with its parameters, and the variables that force it."""

    name: str
    number: int
    values: tuple[tuple[str, int | str], ...]  # the name and the value of every parameter
    variables: tuple[tuple[str, int | str], ...]

    def __str__(self) -> str:
        def shown(key: str, value: int | str) -> str:
            return format_size(value) if key == "segment" and isinstance(value, int) else str(value)

        return ",".join([self.name, *(f"{k}={shown(k, v)}" for k, v in self.values if v)])


class Shape(NamedTuple):
    """This is the shape of one call: its rank count, host count, element count and element size.

    The shape decides which algorithms a library can use for the call.
    """

    ranks: int
    hosts: int
    elements: int
    itemsize: int


@dataclass(frozen=True)
class Rule:
    """A tuning rule selects the algorithm `forced` for a range of sizes, at one rank count."""

    ranks: int
    hosts: int
    first: int  # the smallest size, in bytes of the whole vector
    last: int  # the largest size
    forced: Forced
    collective: Kind = ALLREDUCE

    def in_blocks(self) -> "Rule":
        """Return this rule with its sizes divided by the rank count, unless it is for allreduce.

        Some libraries choose their reduce-scatter and all-gather algorithms by the size of one
        rank's block, and not by the size of the whole vector.
        """
        if not self.collective.in_blocks:
            return self
        return replace(self, first=-(-self.first // self.ranks), last=self.last // self.ranks)


@dataclass(frozen=True)
class Advice:
    """These are the tuning rules that `arb tune` found, in a form that suits any library."""

    rules: tuple[Rule, ...]  # sorted by collective, then by rank count, then by size
    about: tuple[str, ...] = ()  # paragraphs for the top of each file, on what the rules are for
    throughout: Mapping[Kind, Forced] = field(default_factory=dict)  # one choice for all sizes

    def by_collective(self) -> dict[Kind, "Advice"]:
        runs = itertools.groupby(self.rules, lambda rule: rule.collective)
        return {kind: replace(self, rules=tuple(own)) for kind, own in runs}

    def by_ranks(self) -> dict[int, list[Rule]]:
        return {n: list(own) for n, own in itertools.groupby(self.rules, lambda rule: rule.ranks)}


@dataclass(frozen=True)
class Written:
    """These are the environment variables and files that make a library use some tuning rules."""

    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # each file's text, by its name
    remarks: tuple[str, ...] = ()  # for tuning.env and the summary


class Library:
    """This describes a library's built-in algorithms for one collective.

    An instance of the base class stands for a library that offers no choice of algorithm, such as
    Gloo.
    """

    apart: ClassVar[bool] = False  # each algorithm needs a launch of its own
    by_size: ClassVar[bool] = True  # arb can make the library choose its algorithm by size
    exact: ClassVar[bool] = True  # sizes that have no rule keep exactly the library's default
    scoped: ClassVar[bool] = True  # rules leave other rank counts and sizes unaffected
    has_operators: ClassVar[bool] = False  # programs can define their own reduction operators
    files: ClassVar[tuple[str, ...]] = ()  # the names of all rules files that arb may write

    def __init__(self, name: str, environment: Mapping[str, str], lacks: str = "") -> None:
        """Describe the library `name`, as ranks with the variables `environment` would load it.

        If the library offers no choice of algorithm, `lacks` gives the reason, for error messages.
        """
        self.name, self.environment, self.lacks = name, environment, lacks
        self.collective = ALLREDUCE
        self._siblings: dict[Kind, Any] = {ALLREDUCE: self}

    def of(self, collective: Kind) -> Self:
        """Return an object for the same library that describes its algorithms for `collective`."""
        if collective not in self._siblings:
            sibling = self._siblings[collective] = copy.copy(self)
            sibling.collective = collective
            vars(sibling).pop("algorithms", None)
        return self._siblings[collective]

    @property
    def forcing_pattern(self) -> str:
        """Return a pattern for the names of the variables that choose algorithms."""
        return "$^"

    @cached_property
    def algorithms(self) -> Mapping[str, Own]:
        """Return the built-in algorithms that can be forced, by name."""
        return {}

    def plan(self, forced: Forced | None, shape: Shape) -> str:
        """Return the text for a result row's `plan` column, which names the algorithm that runs.

        `forced` is None when the library chooses the algorithm. The text is then empty, unless
        something unexpected will run. A subclass raises Unsupported if `forced` cannot be used.
        """
        return f"vendor:{_KEY}={forced}" if forced else ""

    def components(self, shape: Shape) -> list[str]:
        """Return the library's optional components that may run a call in place of its usual one.

        An example is Open MPI's `han`, which may run a call in place of `tuned`. This concerns the
        calls whose algorithm is not forced.
        """
        return []

    def substitute(self, forced: Forced, shape: Shape) -> str:
        """Return the algorithm that the library is known to run instead of `forced`, or ""."""
        return ""

    def variables(self, own: Own, values: Mapping[str, int | str]) -> dict[str, int | str]:
        """Return the variables that force the algorithm `own` with these parameter values."""
        return {own.parameters[key].variable: value for key, value in values.items()}

    def at_start(self, forced: Forced) -> dict[str, str]:
        """Return the environment variables that must be set before the library starts.

        They are needed to force the algorithm `forced`, and cannot be changed later.
        """
        return {}

    def obstacle(self, in_place: bool) -> str:
        """Return the reason why the library would ignore tuning rules, or "" if it obeys them.

        `in_place` says whether any of the measured calls were made in place.
        """
        return ""

    def fits_a_rule(self, forced: Forced) -> bool:
        """Return whether the library's format for tuning rules can express the choice `forced`.

        For example, a line in NCCL's tuner file must name a protocol as well as an algorithm.
        """
        return True

    def suits_every_call(self, forced: Forced) -> bool:
        """Return whether it is safe to force the algorithm on calls of any type and operator."""
        return False

    def suggest(self, advice: Advice) -> Written:
        """Return optional files with tuning rules that arb cannot test, for the user to try.

        An example is the CSV file for NCCL's tuner plugin. tuning.env does not turn these files on.
        """
        return Written()

    def write(self, advice: Advice, folder: Path) -> Written:
        """Translate the tuning rules in `advice` into the library's own files and variables.

        This method writes nothing. The caller must store the returned files in `folder`, where the
        returned variables point. Unless the library is `scoped`, the rules must all be for one rank
        count.
        """
        raise NotImplementedError

    def settings(self) -> Mapping[str, str]:
        """Return the library's settings, from the environment and from its configuration files.

        A setting from a file appears under the name of the equivalent environment variable.
        """
        return self.environment

    def forcing_variables(self) -> list[str]:
        """Return the names of the settings that override the library's default algorithm."""
        return self.forcing_variables_in(self.settings())

    def forcing_variables_in(self, variables: Mapping[str, str]) -> list[str]:
        """Return the names of the non-empty `variables` that override the default algorithm."""
        return [
            name
            for name, value in variables.items()
            if value and re.match(self.forcing_pattern, name)
        ]

    # Specs

    def expand(self, spec: Spec) -> list[Spec]:
        """Expand `vendor:algo=all` into one spec for each of the library's algorithms.

        Any other `spec` is returned unchanged, in a list. A further parameter, such as `radix=4`,
        is passed on only to the algorithms that have that parameter. If the library offers a choice
        of algorithms, but not for this collective, `spec` is also returned unchanged. Its row will
        then say that it is unsupported.
        """
        given = dict(spec.values)
        if given.pop(_KEY, "").lower() != "all":
            return [spec]
        self.of(ALLREDUCE)._require()
        if not (every := self.algorithms.values()):
            return [spec]
        for key in given:
            choose(key, {k: k for own in every for k in own.parameters}, f"{self.name} parameter")
        return [
            Spec(
                spec.name, ((_KEY, own.name), *(p for p in given.items() if p[0] in own.parameters))
            )
            for own in every
        ]

    def variants(self, spec: Spec, ranks: int) -> Iterator[Spec]:
        """Yield `spec`, and then the variants of it that `arb tune` should also measure.

        Each variant sets one parameter that `spec` leaves unset, such as `radix=4`. A radix greater
        than `ranks` is skipped.
        """
        yield spec
        given = dict(spec.values)
        for key, parameter in self._own(spec).parameters.items():
            if key in given:
                continue
            for text in parameter.tried:
                if key != "radix" or int(text) <= ranks:
                    yield Spec(spec.name, (*spec.values, (key, text)))

    def resolve(self, spec: Spec) -> Forced | None:
        """Return the algorithm that `spec` forces, or None if it asks for the library's default."""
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
        """Return the algorithm that `spec` forces, or None if this collective does not have it.

        This differs from `resolve` when the algorithm exists only for another collective: `resolve`
        then raises Unsupported. A spec that forces no algorithm also gives None.
        """
        with suppress(Unsupported):
            return self.resolve(spec)
        self.of(ALLREDUCE)._require()
        return None

    def _own(self, spec: Spec) -> Own:
        """Return the algorithm that `spec` names. Upper and lower case count as the same."""
        known = self._require()
        if (name := dict(spec.values).get(_KEY)) is None:
            raise InputError(f"'{spec}' names no algorithm; write {spec.name}:{_KEY}=NAME,…")
        spelled = {each.lower(): each for each in known}.get(name.lower(), name)
        if spelled not in known and self._is_in_any_collective(name):
            title = self.collective.title
            raise Unsupported(f"{self.name} has no {title} {name}; choose from {', '.join(known)}")
        return choose(spelled, known, f"{self.name} algorithm")

    def _is_in_any_collective(self, name: str) -> bool:
        """Return whether some collective has the algorithm `name`, in any letter case."""
        names = (each for kind in COLLECTIVES.values() for each in self.of(kind).algorithms)
        return name.lower() in map(str.lower, names)

    def _require(self) -> Mapping[str, Own]:
        """Return the algorithms. Raise Unsupported if the library has none to choose from."""
        if not self.algorithms:
            raise Unsupported(f"{self.name} has no algorithms to choose from: {self.why_none}")
        return self.algorithms

    @property
    def why_none(self) -> str:
        """Return why `algorithms` is empty, for messages."""
        allreduce = self.of(ALLREDUCE)
        if allreduce.algorithms:
            return f"it offers no choice for {self.collective.title}"
        return allreduce.lacks


def segment(variable: str, default: int, tried: tuple[str, ...]) -> Parameter:
    return Parameter(variable, within(parse_size, 0, LARGEST), default, tried)


def radix(variable: str, default: int) -> Parameter:
    return Parameter(variable, within(parse_count, 2, 1024), default, ("3", "4", "8"))


def spans(rules: Sequence[Rule]) -> Iterator[tuple[int, int, Forced | None]]:
    """Yield (first size, last size, algorithm) for ranges that cover 0 to `LARGEST` bytes.

    The tuning rules must be for one rank count, and sorted by size. In a range that no rule covers,
    the algorithm is None.
    """
    start = 0
    for rule in rules:
        if start < rule.first:
            yield start, rule.first - 1, None
        yield rule.first, rule.last, rule.forced
        start = rule.last + 1
    if start <= LARGEST:
        yield start, LARGEST, None


def comments(paragraphs: Iterable[str]) -> str:
    """Return the paragraphs as `#` comments, wrapped into lines of at most 100 characters.

    NCCL's example tuner would read the end of a longer comment as a tuning rule.
    """
    return "".join(f"# {line}\n" for each in paragraphs for line in textwrap.wrap(each, 98))
