"""Find algorithms by name, among this package's files and users' plugins."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from allreduce_bench import algorithms
from allreduce_bench.algorithms.msccl import msccl
from allreduce_bench.algorithms.shared.context import Context, Situation, collectives_of
from allreduce_bench.algorithms.shared.survivors import around_cuts, require_connected
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.plan.plugins import Plugin, algorithms_in, as_plan, load_plugin
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.shipped import located
from allreduce_bench.specs import Spec, arguments, choose, modules_of, parse_spec
from allreduce_bench.topology.graph import Topology

VENDOR, _AUTO = "vendor", "auto"
_RESERVED = (VENDOR, "all", _AUTO)  # these choose algorithms, so no plugin may replace them
_NO_HOST_PATH = Spec("collab", (("share", "0"),))
# These map a textbook's name to our algorithm that implements it, for an error message.
TEXTBOOK_NAMES = {
    "direct": "oneshot",
    "pairwise": "ring",
    "chain": "ring",
    "bruck": "circulant",
    "dissemination": "circulant",
    "binomial": "doubling",
    "knomial": "rmult",
    "scatter_allgather": "halving",
}
_STEPS_SEARCHED = 32  # steps searched for an empty transfer; halving needs log₂p


def vendor(group: Group, context: Context) -> Plan:
    """The backend's own call, beside every other; algo=NAME or all picks among its own."""
    raise Unsupported(
        "vendor is the library's own call and has no schedule to prove or simulate; "
        "measure it with `arb run`, or name another algorithm"
    )


def is_forced(algo: str) -> bool:
    """Return whether a row's `algo` names one of the library's own algorithms."""
    return algo.startswith(f"{VENDOR}:")


def every(group: Group, context: Context) -> Plan:
    """Raise InputError. This is a placeholder for the name `all`, which `expand` replaces."""
    raise InputError("'all' is not one algorithm; name one from `arb list`")


@dataclass(frozen=True)
class Registry:
    """The registry maps names to algorithms, and makes their plans.

    A plugin's algorithm replaces a built-in one of the same name.
    """

    built_in: Mapping[str, Callable[..., Any]]
    from_plugins: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    plugins: tuple[Plugin, ...] = ()

    @staticmethod
    def load(paths: Sequence[Path] = ()) -> "Registry":
        """Return the registry of the built-in algorithms and the plugin files at `paths`."""
        distinct = {path.resolve(): path for path in map(located, paths)}
        return Registry.of(tuple(map(Plugin.read, distinct.values())))

    @staticmethod
    def of(plugins: tuple[Plugin, ...]) -> "Registry":
        """Return the registry of the built-in algorithms and plugins that were already read."""
        built_in: dict[str, Callable[..., Any]] = {}
        for module in modules_of(algorithms):
            built_in |= algorithms_in(module)
        # A list's first algorithm is its baseline, so `all` starts with ring.
        built_in = {VENDOR: vendor, "ring": built_in["ring"]} | built_in
        from_plugins: dict[str, Callable[..., Any]] = {}
        for plugin in plugins:
            for name, function in load_plugin(plugin).items():
                if name in _RESERVED or name in from_plugins:
                    problem = "reserved" if name in _RESERVED else "taken by another plugin"
                    raise InputError(
                        f"{plugin.path}: the name '{name}' is {problem}; rename the function"
                    )
                from_plugins[name] = function
        return Registry(built_in, from_plugins, plugins)

    @property
    def algorithms(self) -> Mapping[str, Callable[..., Any]]:
        """The function that each name in a user's spec stands for."""
        return {**self.built_in, **self.from_plugins}

    def candidates(self, kind: Kind = ALLREDUCE) -> tuple[str, ...]:
        """Return the names that `--algo all` stands for: the algorithms that can plan `kind`.

        `vendor` and `auto` are left out, and so is `msccl`, which needs a file.
        """
        named = ((name, each) for name, each in self.algorithms.items() if each is not msccl)
        return tuple(n for n, each in named if n not in (VENDOR, _AUTO) and _serves(each, kind))

    def expand(
        self, specs: Iterable[Spec], topology: Topology, kind: Kind = ALLREDUCE
    ) -> list[Spec]:
        """Check the names and parameters of `specs`, and return the distinct specs to run.

        `all` is replaced by every candidate. Where there is a host node, `collab` also brings
        `collab:share=0`, which shows its time without the host path.
        """
        expanded: list[Spec] = []
        for asked in specs:
            self._resolve(asked)
            for spec in map(Spec, self.candidates(kind)) if asked.name == "all" else [asked]:
                expanded.append(spec)
                is_built_in = spec.name not in self.from_plugins
                if spec.name == "collab" and is_built_in and topology.host is not None:
                    expanded.append(_NO_HOST_PATH)
        return list(dict.fromkeys(expanded))

    def plan(
        self,
        spec: Spec | str,
        topology: Topology,
        count: int,
        itemsize: int,
        case: Situation | None = None,
        collective: Kind = ALLREDUCE,
        same_bits: bool = False,
    ) -> Plan:
        """Return the plan for `count` elements on the live ranks, or raise Unsupported."""
        spec = parse_spec(spec) if isinstance(spec, str) else spec
        function, parameters = self._resolve(spec)
        require_connected(topology)
        if function is not vendor and not _serves(function, collective):
            raise Unsupported(
                f"{spec.name} has no {collective.title}; use auto, or one of "
                + ", ".join(self.candidates(collective))
            )
        same_bits |= spec.name == _AUTO
        where = case and Situation(transport=case.transport, hosts=case.hosts)

        def plan_another(wanted: Spec | str) -> Plan:
            other = parse_spec(wanted) if isinstance(wanted, str) else wanted
            registry = self._seen_by(spec.name, other.name)
            return registry.plan(other, topology, count, itemsize, where, collective, same_bits)

        context = Context(
            topology,
            itemsize,
            plan_another,
            self.candidates(collective),
            case,
            collective.on(topology),
            same_bits,
            is_declared=collective.name in getattr(function, "collectives", ()),
            attachment=spec.attachment,
        )
        group = Group.of(topology.live_ranks, count)

        def on(order: Group) -> Plan:
            whole = as_plan(str(spec), lambda: function(order, context, **parameters))
            return context.fitted(whole, order)

        plan = around_cuts(on, group, topology)
        if topology.helpers:
            plan = replace(plan, helpers=topology.helpers)
        if not getattr(function, "same_bits", True):
            plan = replace(plan, same_bits=False)
        if spec.name in self.from_plugins and spec.name in self.built_in:
            plan = replace(plan, name=f"{plan.name}, not the built-in {spec.name}")
        if (
            collective.has_data
            and 0 < count < len(group)
            and not plan.sparse
            and _has_empty_shards(plan)
        ):
            return replace(plan.remarked("some shards empty"), sparse=True)
        return plan

    def _seen_by(self, caller: str, wanted: str) -> "Registry":
        """Return the registry in which the algorithm `caller` looks up the name `wanted`.

        A built-in algorithm builds on other built-in ones, whatever names plugins have taken. The
        exception is `auto`, since stored results may name plugins. A plugin sees other plugins, but
        if it asks for its own name, it gets the built-in algorithm that it replaces.
        """
        if caller in self.from_plugins:
            sees_plugins = wanted != caller or wanted not in self.built_in
        else:
            sees_plugins = caller == _AUTO
        return self if sees_plugins else Registry(self.built_in)

    def _resolve(self, spec: Spec) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Return the function that a spec names, and its parsed parameters."""
        if spec.name in TEXTBOOK_NAMES and spec.name not in self.from_plugins:
            ours = TEXTBOOK_NAMES[spec.name]
            raise InputError(f"unknown algorithm '{spec.name}'; arb calls that algorithm {ours}")
        function = choose(spec.name, {**self.algorithms, "all": every}, "algorithm")
        # The parameters of `vendor` are checked later, against what the library offers.
        return function, {} if function is vendor else arguments(spec, function, skip=2)


def _serves(function: Callable[..., Any], kind: Kind) -> bool:
    return kind.name in collectives_of(function)


def _has_empty_shards(plan: Plan) -> bool:
    """Return whether any of the plan's first steps has a transfer with no elements."""
    steps = islice(plan.schedules[0](), _STEPS_SEARCHED)
    return any((move.hi == move.lo).any() for step in steps for move in step)
