"""A plugin may take the name of a built-in algorithm."""

from dataclasses import replace

import pytest
from real import by_algo, run

from allreduce_bench.errors import InputError
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.load import load_topology

BUILT_IN = Registry.load()
TOPOLOGY = load_topology("full", 4)
STAR = "return [[add(g[1:], to=g[0])], [copy(g[0], to=g[1:])]]"  # two steps, where a ring has six


def source(name, body=STAR):
    return f"from allreduce_bench import *\n@algorithm\ndef {name}(g, context):\n    {body}\n"


def loaded(*sources):
    return Registry.of(tuple(Plugin("mine.py", text.encode()) for text in sources))


def plan(registry, spec):
    return registry.plan(spec, TOPOLOGY, 1024, 4)


@pytest.mark.parametrize("name", BUILT_IN.candidates())
def test_a_plugin_replaces_any_built_in_algorithm_and_the_plan_says_so(name):
    found = plan(loaded(source(name)), name)
    assert found.plugin and f"not the built-in {name}" in found.name


@pytest.mark.parametrize("name", ["vendor", "all", "auto"])
def test_the_names_that_choose_algorithms_are_reserved(name):
    with pytest.raises(InputError, match=f"'{name}' is reserved"):
        loaded(source(name))


@pytest.mark.parametrize("name", ["ring", "mine"])
def test_two_plugins_cannot_share_a_name(name):
    with pytest.raises(InputError, match="another plugin"):
        loaded(source(name), source(name))


def test_a_plugin_can_build_on_the_algorithm_that_it_replaces():
    found = plan(loaded(source("ring", "return context.plan('ring')")), "ring")
    assert found.plugin and traffic(found, TOPOLOGY, 4).steps == 6


def test_other_plugins_get_the_replacement_and_built_in_algorithms_do_not():
    registry = loaded(source("ring"), source("mine", "return context.plan('ring')"))
    assert traffic(plan(registry, "mine"), TOPOLOGY, 4).steps == 2
    wrapper = {"wrapper": lambda group, context: context.plan("ring")}
    registry = replace(registry, built_in={**registry.built_in, **wrapper})
    assert plan(registry, "wrapper").name == "ring"


def test_auto_does_not_take_a_plugin_for_the_algorithm_that_it_replaces():
    favourite = plan(BUILT_IN, "auto").chosen.name
    found = plan(loaded(source(favourite)), "auto")
    assert not found.plugin and found.chosen.name != favourite


def test_a_plugin_named_collab_is_not_given_the_built_in_ones_parameter():
    specs = loaded(source("collab")).expand([Spec("collab")], load_topology("nvlink:gpus=2"))
    assert specs == [Spec("collab")]


def test_the_ranks_run_the_replacement(tmp_path):
    (tmp_path / "mine.py").write_text(source("ring"))
    row = by_algo(run("--plugin mine.py --algo ring --ranks 3 --sizes 1K -n 2", tmp_path))["ring"]
    assert (row["status"], row["steps"]) == ("ok", "2") and "not the built-in" in row["plan"]
