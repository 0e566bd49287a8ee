"""The bits of sums and averages: of single folds, and of whole calls on real ranks."""

import ctypes
import operator
import random
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np
import pytest
import torch
from conformance import FolderStore
from conftest import HALVES_AND_WHOLE
from real import Forked
from test_stable import over_hosts, tree

from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.backends.gloo import Gloo
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.elements import FLOATS, ITEMSIZE, widens_partial_sums
from allreduce_bench.plan.planner import Request, Target, make_plan
from allreduce_bench.plan.program import compile_for
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.executor import Executor
from allreduce_bench.runtime.folds import Folder
from allreduce_bench.runtime.native import binding, instructions
from allreduce_bench.runtime.native.translate import recipe_for
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.schedule.tape import Area, Combine, Location, Mean
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
RANKS = 6
ONE_HOST = (0,) * RANKS
HOSTS = [ONE_HOST, tuple(range(RANKS)), (0, 1, 2, 0, 1, 2), (0, 1, 1, 2, 1, 0), (0, 0, 0, 1, 1, 1)]
OPERATORS = {"sum": operator.add, "avg": operator.add, "prod": operator.mul, "max": torch.maximum}


def values_of(dtype, ranks, count, seed=0):
    """A row for each rank. The columns are ordinary, subnormal or near the largest, at random."""
    kind, draw = getattr(torch, dtype), np.random.default_rng(seed)
    if dtype not in FLOATS:
        return torch.from_numpy(draw.integers(-100, 100, (ranks, count))).to(kind)
    limits = torch.finfo(kind)
    scales = draw.choice([3, 3, 8 * limits.smallest_normal * limits.eps, limits.max], count)
    return torch.from_numpy(draw.uniform(-0.7, 1, (ranks, count)) * scales).to(kind)


def promised(values, op, in_order):
    """What `in_order(rows, combine)` gives, with no rounding to 16 bits before the end."""
    if not values.is_floating_point():
        total = in_order(list(values), OPERATORS[op])
        return total.div(len(values), rounding_mode="trunc") if op == "avg" else total
    wide = values.float() if values.itemsize == 2 else values
    total = in_order(list(wide), OPERATORS[op])
    if op == "avg":
        scale = 2.0 ** -int(np.ceil(np.log2(len(values))))
        scaled = in_order(list(wide * scale), operator.add) / (len(values) * scale)
        total = torch.where(total.isfinite(), total / len(values), scaled)
        assert total.to(values.dtype).isfinite().all()
    return total.to(values.dtype)


def require_same(found, right, case=""):
    torch.testing.assert_close(
        found, right, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{case}: {text}"
    )


# Single folds


def in_the_core(widest, reduction, fold, target, sources):
    """Call the kernel that takes many sources, or else the one for two sources of an average."""
    kernels, size = binding.kernels(reduction.dtype, widest), fold.length * reduction.itemsize
    recipe = recipe_for(fold, reduction.scale)
    addresses = [source.data_ptr() for source in sources]
    if fold.mean and len(sources) == 2 and not recipe.has_wide:
        kernels[instructions.MEAN](target.data_ptr(), *addresses, size, 0, ctypes.byref(recipe))
        return
    kernel = kernels[instructions.MANY[reduction.op]]
    array = (ctypes.c_void_p * len(sources))(*addresses)
    kernel(target.data_ptr(), array, None, size, len(sources), ctypes.byref(recipe))


def in_python(reduction, fold, target, sources):
    for action in Folder(reduction, [fold], target).actions(fold, target, sources):
        action()


EXECUTORS = {f"{n}-byte vectors": partial(in_the_core, n) for n in (16, 32, 64)} | {
    "python": in_python
}
WIDENED = [(d, op) for d in FLOATS for op in OPERATORS if widens_partial_sums(d, op)]


def folded(execute, reduction, sources, length, wide):
    """One fold of `stable`. A source of twice the length is wide."""
    locations = tuple(Location(Area.SCRATCH, 0, len(source) > length) for source in sources)
    mean = Mean((1,) * len(sources), reduction.ranks) if reduction.op == "avg" else None
    fold = Combine(length, Location(Area.SCRATCH, 0, wide), locations, in_tree=True, mean=mean)
    target = sources[0].new_ones((2 * length if wide else length) + 2)
    execute(reduction, fold, target[:-2], sources)
    assert target[-2:].tolist() == [1, 1], "it wrote past the end"
    return target[:-2]


@pytest.mark.parametrize("execute", EXECUTORS.values(), ids=EXECUTORS)
@pytest.mark.parametrize(("dtype", "op"), WIDENED)
def test_a_fold_rounds_once_and_may_be_split_at_wide_partial_sums(dtype, op, execute):
    for ranks, length in product((4, 6, 13), (1, 3, 1027)):
        values, reduction = values_of(dtype, ranks, length), Reduction(dtype, op, ranks)
        right = promised(values, op, tree)
        require_same(folded(execute, reduction, list(values), length, wide=False), right)
        # The other executor makes half of the partial sums, so both must lay them out alike.
        extra = ranks - 2 ** (ranks.bit_length() - 1) or 2
        partials = [
            folded((execute, in_python)[n % 2], reduction, list(pair), length, wide=True)
            for n, pair in enumerate(values[: 2 * extra].split(2))
        ]
        rest = [*partials, *values[2 * extra :]]
        require_same(folded(execute, reduction, rest, length, wide=False), right)


@pytest.mark.parametrize("execute", EXECUTORS.values(), ids=EXECUTORS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_average_of_the_largest_and_of_the_least_values_is_exact(dtype, execute):
    limits = torch.finfo(kind := getattr(torch, dtype))
    least = limits.smallest_normal * limits.eps
    equal = torch.tensor([limits.max, limits.min, least, -3 * least, 7, torch.inf], dtype=kind)
    for ranks in (2, 3, 4, 8, 32):
        reduction = Reduction(dtype, "avg", ranks)
        require_same(folded(execute, reduction, [equal] * ranks, len(equal), wide=False), equal)
    for ranks in range(2, 70):
        reduction = Reduction(dtype, "avg", ranks)
        assert folded(execute, reduction, [equal[:2]] * ranks, 2, wide=False).isfinite().all()


@pytest.mark.parametrize("execute", EXECUTORS.values(), ids=EXECUTORS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_two_scaled_partial_sums_give_the_mean_before_and_after_an_overflow(dtype, execute):
    """The first source stands for two inputs, and was halved."""
    for ranks in (3, 4):
        values = values_of(dtype, 2, 1027)
        values[:, :500] = values[:, :500].clamp(-3, 3)
        terms = torch.stack([values[0], values[0], values[1], torch.zeros_like(values[0])])
        location, found = Location(Area.SCRATCH, 0), values[0].clone()
        fold = Combine(1027, location, (location, location), mean=Mean((2, 1), ranks))
        execute(Reduction(dtype, "avg", ranks), fold, found, [found, values[1]])
        require_same(found, promised(terms[:ranks], "avg", tree))


# Whole calls


def call(transport, algo, hosts, how, values, op="sum", kind=ALLREDUCE, in_place=True):
    """Run one collective on each rank's row of `values`, and return this rank's result.

    `how` is p2p or shm; or mixed, where odd ranks use the Python executor; or elastic, where the
    tapes are made for longer blocks and the C core cuts them.
    """
    rank, dtype = transport.members.node, str(values.dtype).removeprefix("torch.")
    blocks = 1 if kind == ALLREDUCE else RANKS
    block = values.shape[1] // blocks
    count = blocks * (block * 3 // 2 + 5 if how == "elastic" else block)
    shares = how in ("shm", "elastic")
    target = Target(transport="shm" if shares else "p2p", hosts=hosts)
    request = Request(parse_spec(algo), load_topology("full", RANKS), count, dtype, op, target)
    (pieces,) = compile_for(
        rank, make_plan(REGISTRY, replace(request, collective=kind)).parts
    ).copies

    reduction = Reduction(dtype, op, RANKS, kind, in_place)
    local = [node for node in range(RANKS) if hosts[node] == hosts[rank]] if shares else None
    binder = Binder(transport, reduction, local, index=rank, elastic=how == "elastic")
    tapes = binder.lay_out(pieces)
    operands, scratch = reduction.operands(values.shape[1], rank), binder.scratch([tapes], "cpu")
    if how == "mixed" and rank % 2:
        collective = Executor(transport, tapes.tiles[0], operands, scratch, reduction)
    else:
        collective = binder.bind(tapes, operands, scratch)
    if how == "elastic":
        collective.job.pitch = collective.job.extent = block * ITEMSIZE[dtype]
    given = values[rank] if kind.reduces else values[rank].view(RANKS, -1)[rank]
    scratch.poison()
    operands.output.poison()
    operands.input.tensor(dtype).copy_(given)
    collective()
    if not in_place:
        require_same(operands.input.tensor(dtype), given, "the input")
    return operands.output.tensor(dtype)


def stable_gives_the_promised_bits(transport):
    draw, rank = random.Random(0), transport.members.node
    arithmetic = [*WIDENED, *WIDENED, ("float32", "sum"), ("float16", "max"), ("int32", "avg")]
    for hosts, how, kind in product(HOSTS, ("mixed", "shm", "elastic"), HALVES_AND_WHOLE):
        forms = ["", ":form=twoshot", ":form=halving", ":form=halving,chunks=2"]
        if kind == ALLREDUCE:
            forms += [":form=oneshot", ":form=doubling"]
        for form in draw.sample(forms, len(forms) // 2 if kind.reduces else 1):
            dtype, op = draw.choice(arithmetic) if kind.reduces else ("bfloat16", "sum")
            values = values_of(dtype, RANKS, RANKS * draw.choice((1, 11, 205)), draw.randrange(99))
            in_place = kind == ALLREDUCE if how == "elastic" else draw.random() < 0.5
            found = call(transport, f"stable{form}", hosts, how, values, op, kind, in_place)
            right = promised(values, op, lambda rows, add, at=hosts: over_hosts(rows, at, add))
            if kind == REDUCE_SCATTER:
                right = right.view(RANKS, -1)[rank]
            elif kind == ALLGATHER:
                right = values.view(RANKS, RANKS, -1).diagonal().T.flatten()
            require_same(found, right, (hosts, how, kind.name, form, dtype, op, in_place))


def stable_gives_the_same_bits_in_tiles(transport):
    """The last case is large enough for its result to bypass the caches."""
    for form, dtype, op, how, size in [
        ("halving", "bfloat16", "sum", "shm", 400_000),
        ("doubling", "float32", "avg", "elastic", 400_000),
        ("twoshot", "float64", "sum", "elastic", 400_000),
        ("doubling", "float16", "avg", "shm", 8_500_000),
    ]:
        values = values_of(dtype, RANKS, 1000)
        times = size // values[0].nbytes
        given = values.repeat(1, times)
        found = call(transport, f"stable:form={form}", ONE_HOST, how, given, op, in_place=False)
        require_same(found, promised(values, op, tree).repeat(times), (form, dtype, op, how))


def a_named_algorithm_keeps_its_order_and_rounds_a_fold_once(transport):
    for dtype, op, how in product(("bfloat16", "float32"), ("sum", "avg"), ("mixed", "shm")):
        values = values_of(dtype, RANKS, 999)
        right = promised(values, op, lambda rows, add: reduce(add, rows))
        require_same(call(transport, "twoshot", ONE_HOST, how, values, op), right, (dtype, op, how))


def any_algorithm_divides_an_average_after_adding(transport):
    """Whole numbers have an exact sum, and so the mean that one true division gives."""
    algos = ("auto", "ring", "halving", "tree", "rmult:factors=2x2,variant=merge", "circulant")
    for number, (algo, dtype) in enumerate(product(algos, FLOATS)):
        limits = torch.finfo(kind := getattr(torch, dtype))
        whole = torch.from_numpy(np.random.default_rng(0).integers(-40, 40, (RANKS, 60))).to(kind)
        least = limits.smallest_normal * limits.eps
        equal = torch.tensor([7, least, limits.max], dtype=kind)
        values = torch.cat((whole, equal.repeat(RANKS, 1)), dim=1)
        found = call(transport, algo, ONE_HOST, ("mixed", "shm", "p2p")[number % 3], values, "avg")
        require_same(found[:-2], torch.cat((whole.sum(0) / RANKS, equal[:1])), (algo, dtype))
        # A partial sum that travels in its own type rounds: five least values are kept as eight.
        assert found[-2].item() in (least, 2 * least), (algo, dtype)
        assert limits.max * (1 - 2 * limits.eps) <= found[-1].item() <= limits.max, (algo, dtype)


def test_on_real_ranks(tmp_path):
    def play(rank):
        torch.set_num_threads(1)
        members = Members(rank, tuple(range(RANKS)), RANKS, 60, oversubscribed=True)
        transport = Gloo.join(members, Needs(), FolderStore(tmp_path), "").transport
        stable_gives_the_promised_bits(transport)
        stable_gives_the_same_bits_in_tiles(transport)
        a_named_algorithm_keeps_its_order_and_rounds_a_fold_once(transport)
        any_algorithm_divides_an_average_after_adding(transport)
        transport.gather("done")

    env = {"GLOO_SOCKET_IFNAME": machine.loopback()}
    ranks = [Forked(partial(play, rank), tmp_path, env) for rank in range(RANKS)]
    outcomes = [rank.finish() for rank in ranks]
    assert not any(each.code for each in outcomes), "\n".join(each.err for each in outcomes)
