"""Recursive multiplying: recursive doubling with any factor at each stage.

Source: Ruefenacht, Bull and Booth, Generalisation of Recursive Doubling for AllReduce, EuroMPI
2016. Restrictions: the factors multiply to at most p; merging needs two factors or more.
Cost: a stage of factor f takes α_p + (f−1)α_r, where α_r includes the time of one vector.
Collapsing in blocks of K adds 2α_p + Kα_r. Merging R extra ranks into G groups of the last stage
adds no stage, and (1 + ⌈R/G⌉)α_r. A broadcast or a reduce keeps only the transfers of these stages
that it needs, which form a k-nomial tree.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from allreduce_bench.algorithms.oneshot import exchange
from allreduce_bench.algorithms.shared.context import Context, algorithm, planned, within
from allreduce_bench.algorithms.shared.direct import MAX_ALL_TO_ALL, require_all_to_all
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.schedule.combinators import folded
from allreduce_bench.schedule.halves import HALVES
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Pattern, Schedule, add, copy
from allreduce_bench.topology.graph import MAX_RANKS

Variant = Literal["collapse", "merge"]


def _parse_factors(text: str) -> tuple[int, ...]:
    items = text.lower().split("x")
    if not all(item.isdecimal() and len(item) < 10 and int(item) > 1 for item in items):
        raise InputError(f"'{text}' is not a list of factors from 2 up; write it as 4x3")
    return tuple(map(int, items))


@algorithm(without=HALVES)
def rmult(
    group: Group,
    context: Context,
    radix: Annotated[int, within(2, MAX_RANKS)] | None = None,
    factors: Annotated[tuple[int, ...], _parse_factors] | None = None,
    variant: Variant | None = None,
) -> Plan:
    """Recursive multiplying: fewer stages than doubling, with more partners in each."""
    if radix and factors:
        raise InputError("rmult takes radix or factors, not both; keep one")
    ranks, size, costs = len(group), context.size(group), context.costs
    alpha_p = costs.latency
    alpha_r = context.overhead + size / context.bandwidth + size / costs.reduce_rate

    if radix:
        factors = _powers(min(radix, ranks), ranks)
    lists = _factor_lists(ranks, alpha_p, alpha_r) if factors is None else [factors]
    variants: list[Variant] = [variant] if variant else ["collapse", "merge"]
    choices = [(f, v) for f in lists for v in variants if _fits(ranks, f, v)]
    if not choices:
        raise Unsupported(
            f"rmult on {ranks} ranks needs factors that multiply to at most {ranks}, and two or "
            "more of them to merge; leave factors and variant to their defaults"
        )
    factors, variant = min(choices, key=lambda c: cost(ranks, c[0], c[1], alpha_p, alpha_r))
    require_all_to_all(max(factors, default=1))

    name, working = f"rmult:factors={'x'.join(map(str, factors))}", math.prod(factors)
    if working == ranks:
        return planned(name if factors else "rmult", multiplying(factors), group)
    pattern = merging(factors) if variant == "merge" else folded(working, multiplying(factors))
    return planned(f"{name},variant={variant}", pattern, group)


def multiplying(factors: Sequence[int]) -> Pattern:
    """Return a pattern with one stage per factor. The group's size must be their product."""

    def run(group: Group) -> Schedule:
        for stage in range(len(factors)):
            yield from exchange(_partners(group, factors, stage))

    return run


def merging(factors: Sequence[int]) -> Pattern:
    """Return a pattern with one stage per factor, for a group larger than the factors' product.

    The extra members send their input in the first stage, and receive the result in the last.
    """

    def run(group: Group) -> Schedule:
        working, extras = group[: math.prod(factors)], group[math.prod(factors) :]
        for stage, step in enumerate(multiplying(factors)(working)):
            partners = _partners(working, factors, stage)
            served_by = partners[:, np.arange(len(extras)) % partners.node.shape[1]]
            if stage == 0:
                step = [*step, add(extras, to=served_by)]
            if stage == len(factors) - 1:
                step = [*step, copy(served_by[:1], to=extras), add(served_by[1:], to=extras)]
            yield step

    return run


def _partners(group: Group, factors: Sequence[int], stage: int) -> Group:
    """Return the small groups whose members exchange their vectors in `stage`.

    Write each member's number with one digit per factor. The members of a small group differ only
    in the digit of this stage.
    """
    digits = np.arange(len(group)).reshape(-1, factors[stage], math.prod(factors[:stage]))
    return group[digits.swapaxes(0, 1).reshape(factors[stage], -1)]


def cost(
    ranks: int, factors: Sequence[int], variant: Variant, alpha_p: float, alpha_r: float
) -> float:
    """Return the estimated seconds of an allreduce that has one stage for each of `factors`.

    `alpha_p` is a message's latency, and `alpha_r` the time to send and add one vector. The
    module's docstring gives the formula.
    """
    working = math.prod(factors)
    stages = sum(alpha_p + (factor - 1) * alpha_r for factor in factors)
    if working == ranks:
        return stages
    if variant == "collapse":
        return stages + 2 * alpha_p + math.ceil(ranks / working) * alpha_r
    return stages + (1 + math.ceil((ranks - working) * factors[-1] / working)) * alpha_r


def _fits(ranks: int, factors: Sequence[int], variant: Variant) -> bool:
    """Return whether these factors and this variant can run on `ranks` ranks."""
    working = math.prod(factors)
    return working == ranks or (working < ranks and (variant == "collapse" or len(factors) > 1))


def _powers(radix: int, ranks: int) -> tuple[int, ...]:
    """Return `radix` repeated as often as the product stays at most `ranks`."""
    return (radix, *_powers(radix, ranks // radix)) if 1 < radix <= ranks else ()


def _factor_lists(ranks: int, alpha_p: float, alpha_r: float) -> list[tuple[int, ...]]:
    """Return the lists of factors that may be cheapest, each with its largest factor first.

    Dynamic programming finds the cheapest list for each product.
    """
    best = np.full(ranks + 1, np.inf)  # for each product, the cost of its cheapest list
    last = np.ones(ranks + 1, dtype=int)  # and the last factor of that list
    best[1] = 0
    for product in range(1, ranks // 2 + 1):
        factor = np.arange(2, min(ranks // product, MAX_ALL_TO_ALL) + 1)
        through = best[product] + alpha_p + (factor - 1) * alpha_r
        better = through < best[product * factor]
        best[product * factor[better]] = through[better]
        last[product * factor[better]] = factor[better]

    def factors_of(product: int) -> list[int]:
        return [int(last[product]), *factors_of(product // last[product])] if product > 1 else []

    # A small last factor makes a merge cheaper, so lists that cost slightly more can still win.
    cheapest_above = np.minimum.accumulate(best[::-1])[::-1]
    products = np.flatnonzero(np.isfinite(best) & (best <= cheapest_above + 2 * alpha_r))
    products = products[products >= min(2, ranks)][::-1]
    lists = (
        [*factors_of(product // small), small] if small > 1 else factors_of(product)
        for product in products.tolist()
        for small in (1, 2, 3, 4)
        if product % small == 0 and best[product // small] < np.inf
    )
    return list(dict.fromkeys(tuple(sorted(factors, reverse=True)) for factors in lists))
