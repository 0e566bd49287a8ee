"""The validator is given wrong results."""

import numpy as np
import pytest
import torch

from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.measure.inputs import BLOCK, Inputs, patterns
from allreduce_bench.measure.validation import all_right, inspect, judge
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.executor import COMBINE, divide


def reduced(inputs, contributors):
    """In the type's own arithmetic, one rank after another."""
    buffers = [Buffer.allocate(inputs.count * ITEMSIZE[inputs.dtype]) for _ in contributors]
    for buffer, rank in zip(buffers, contributors):
        inputs.fill(buffer, rank)
    total, *others = (buffer.tensor(inputs.dtype) for buffer in buffers)
    for other in others:
        COMBINE[inputs.op.replace("avg", "sum")](total, other, out=total)
    if inputs.op == "avg":
        divide(total, inputs.ranks)
    return buffers[0]


def wrong(inputs, contributors):
    result = reduced(inputs, contributors)
    return inspect(inputs, range(inputs.ranks), result, inputs.blocks).wrong


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_any_order_passes_and_a_lost_or_doubled_contribution_fails(dtype, op):
    for pattern in patterns(dtype):
        inputs = Inputs(pattern, dtype, op, 500, 9, seed=0)
        assert not wrong(inputs, range(9))
        assert not wrong(inputs, [4, 8, 0, 2, 6, 1, 7, 5, 3])
        assert wrong(inputs, range(8))
        assert op in ("min", "max") or wrong(inputs, [*range(9), 3])


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("ranks", [64, 600])
def test_narrow_types_on_many_ranks(dtype, ranks):
    assert not any(
        wrong(Inputs(p, dtype, "sum", 8, ranks, 0), range(ranks)) for p in patterns(dtype)
    )
    assert wrong(Inputs("exact", dtype, "sum", 8, ranks, 0), [r for r in range(ranks) if r != 41])


def test_one_lowest_bit_on_one_rank_is_caught_though_within_tolerance():
    inputs = Inputs("random", "float32", "sum", 3 * BLOCK, 3, 0)
    results = [reduced(inputs, range(3)) for _ in range(3)]
    tensor = results[1].tensor("float32")
    results[1].data[4 * int(torch.where(tensor.abs() < 0.01)[0][0])] ^= 1
    findings = {r: inspect(inputs, range(3), results[r], inputs.blocks[r::3]) for r in range(3)}
    assert not all_right(findings)
    verdict = judge(findings)
    assert verdict.culprits == (1,) and "bits on rank 1 differ" in verdict.problem
    assert not judge(findings, identical=False).problem


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_the_note_says_where(value):
    inputs = Inputs("exact", "float64", "sum", BLOCK + 9, 2, 0)
    result = reduced(inputs, range(2))
    result.tensor("float64")[BLOCK + 2] = value
    verdict = judge({0: inspect(inputs, range(2), result, inputs.blocks)})
    assert f"element {BLOCK + 2} is {value:g}, not" in verdict.problem
    assert verdict.max_error > 0
