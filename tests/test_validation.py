"""The validator is given wrong results."""

import itertools
import math
import random
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from allreduce_bench.bench.measure.arrays import Tensors
from allreduce_bench.bench.measure.inputs import BLOCK, PRECISION, Data, Inputs, patterns
from allreduce_bench.bench.measure.validation import all_right, digest, inspect, judge
from allreduce_bench.elements import FLOATS, ITEMSIZE, OPS
from allreduce_bench.runtime.buffers import Buffer, CudaBuffer
from allreduce_bench.runtime.executor import divide
from allreduce_bench.runtime.folds import COMBINE

KINDS = [(pattern, dtype) for dtype in ITEMSIZE for pattern in patterns(dtype)]


def on_gpu(buffer):
    """The same memory, as a GPU's buffer."""
    return CudaBuffer(buffer.raw)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(Tensors, "chunk", 2 * BLOCK)


@pytest.fixture(params=["host", "gpu"])
def place(request):
    return on_gpu if request.param == "gpu" else lambda buffer: buffer


def filled(inputs, rank, place=lambda buffer: buffer):
    buffer = Buffer.allocate(inputs.count * ITEMSIZE[inputs.dtype])
    inputs.fill(place(buffer), rank)
    return buffer


def combined(inputs, buffers):
    """In the type's own arithmetic, one after another, into the first."""
    total, *others = (buffer.tensor(inputs.dtype) for buffer in buffers)
    for other in others:
        COMBINE[inputs.op.replace("avg", "sum")](total, other, out=total)
    if inputs.op == "avg":
        divide(total, inputs.ranks)
    return buffers[0]


def reduced(inputs, contributors):
    return combined(inputs, [filled(inputs, rank) for rank in contributors])


def seen(inputs, result, blocks=None):
    """What the host finds, which a GPU must find too."""
    blocks = inputs.blocks if blocks is None else blocks
    host, gpu = (
        inspect(inputs, range(inputs.ranks), r, blocks, 0) for r in (result, on_gpu(result))
    )
    assert host == gpu
    return host


def wrong(inputs, contributors):
    return seen(inputs, reduced(inputs, contributors)).wrong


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


def test_one_lowest_bit_on_one_rank_is_caught_though_within_tolerance(place):
    inputs = Inputs("random", "float32", "sum", 3 * BLOCK, 3, 0)
    results = [reduced(inputs, range(3)) for _ in range(3)]
    tensor = results[1].tensor("float32")
    results[1].data[4 * int(torch.where(tensor.abs() < 0.01)[0][0])] ^= 1
    findings = {
        r: inspect(inputs, range(3), place(results[r]), inputs.blocks[r::3]) for r in range(3)
    }
    assert not all_right(findings)
    verdict = judge(findings)
    assert verdict.culprits == (1,) and "bits on rank 1 differ" in verdict.problem
    assert not judge(findings, identical=False).problem


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_the_note_says_where(value, place):
    inputs = Inputs("exact", "float64", "sum", BLOCK + 9, 2, 0)
    result = reduced(inputs, range(2))
    result.tensor("float64")[BLOCK + 2] = value
    verdict = judge({0: inspect(inputs, range(2), place(result), inputs.blocks)})
    assert f"element {BLOCK + 2} is {value:g}, not" in verdict.problem
    assert verdict.max_error > 0


@pytest.mark.parametrize(("pattern", "dtype"), KINDS)
def test_a_gpu_makes_the_same_inputs(pattern, dtype):
    for op, ranks in itertools.product(("sum", "prod", "max"), (2, 300)):
        inputs = Inputs(pattern, dtype, op, 3 * BLOCK + 5, ranks, 7)
        assert np.array_equal(filled(inputs, 1).data, filled(inputs, 1, on_gpu).data), inputs


@pytest.mark.parametrize("dtype", ITEMSIZE)
@pytest.mark.parametrize("ranks", [1, 2, 3, 100])
def test_whole_numbers_are_never_zero_and_use_the_room_that_there_is(dtype, ranks):
    limit = 2 ** PRECISION[dtype] if dtype in FLOATS else min(2**53, np.iinfo(dtype).max)
    top = limit // ranks
    values = filled(Inputs("exact", dtype, "sum", BLOCK, ranks, 0), 0).tensor(dtype).double()
    assert values.abs().min() >= 1 and values.equal(values.round())
    assert 0.99 * top < values.max() <= top
    assert dtype == "uint8" or 0.99 * top < -values.min() <= top
    assert values.unique().numel() >= min(top, BLOCK // 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_random_values_round_and_the_tolerance_is_as_documented(dtype, op):
    inputs = Inputs("random", dtype, op, 40, 3, 0)
    terms = [[*map(Fraction, filled(inputs, r).tensor(dtype).tolist())] for r in range(3)]
    rights = [(sum if op == "sum" else math.prod)(each) for each in zip(*terms)]
    scales = [sum(map(abs, each)) for each in zip(*terms)] if op == "sum" else map(abs, rights)
    result, unit = reduced(inputs, range(3)), Fraction(1, 2 ** PRECISION[dtype])
    tensor = result.tensor(dtype)
    assert tensor.tolist() != rights
    if dtype == "float64":  # whose reference rounds as well
        return
    limits = [((1 + unit) ** 2 - 1) * scale for scale in scales]
    for _ in range(8):
        errors = [abs(Fraction(found) - right) for found, right in zip(tensor.tolist(), rights)]
        finding = seen(inputs, result)
        assert finding.wrong == sum(error > limit for error, limit in zip(errors, limits))
        assert finding.max_error == pytest.approx(max(errors))
        result.tensor(f"int{8 * tensor.itemsize}").add_(1)
    assert finding.wrong


def test_inputs_have_no_period_and_nothing_in_common():
    inputs = Inputs("random", "float32", "sum", 8 * BLOCK, 2, 0)
    others = [(inputs, 0), (inputs, 1), (replace(inputs, seed=1), 0), (replace(inputs, seed=1), 1)]
    values = np.concatenate([filled(*each).data.view(np.float32) for each in others])
    # The correlation at every distance, in standard deviations of what chance gives.
    power = np.fft.irfft(np.abs(np.fft.rfft(values.astype(np.float64))) ** 2)
    assert np.abs(power[1:] / power[0]).max() * math.sqrt(len(values)) < 7
    columns = values.reshape(-1, BLOCK)[:2].T.copy().view(np.int64)
    assert len(np.unique(columns)) == BLOCK


def damaged(buffer, kind, start, other, length, stranger):
    data, here, there = buffer.data, slice(start, start + length), slice(other, other + length)
    if kind == "swapped":
        data[here], data[there] = data[there].copy(), data[here].copy()
    else:
        data[here] = {"misplaced": data[there], "zeroed": 0, "foreign": stranger.data[here]}[kind]
    return buffer


@pytest.mark.parametrize(("pattern", "dtype"), KINDS)
def test_a_wrong_piece_of_a_result_or_of_one_contribution_is_caught(pattern, dtype):
    choose, size = random.Random(pattern + dtype), ITEMSIZE[dtype]
    for kind, op in zip(["swapped", "misplaced", "zeroed", "foreign"] * 2, itertools.cycle(OPS)):
        inputs = Inputs(pattern, dtype, op, 4 * BLOCK + 300, 3, choose.randrange(2**32))
        distance = choose.choice([64, 1024, 4093 * 8 // size, BLOCK, 2 * BLOCK, 4 * BLOCK])
        start = choose.randrange(inputs.count - distance - 64)
        piece = kind, start * size, (start + distance) * size, 64 * size
        right, parts = reduced(inputs, range(3)), [filled(inputs, rank) for rank in range(3)]
        damaged(parts[1], *piece, parts[2])  # a foreign one doubles rank 2's
        stale = reduced(replace(inputs, seed=inputs.seed ^ 1), range(3))
        for result in combined(inputs, parts), damaged(reduced(inputs, range(3)), *piece, stale):
            shares = [seen(inputs, result, inputs.blocks[rank::3]) for rank in range(3)]
            changed = result.tensor(dtype) != right.tensor(dtype)
            assert 0 < sum(share.wrong for share in shares) <= changed.sum(), (inputs, piece)
            assert digest(result) != digest(right)
            assert digest(on_gpu(result)) != digest(on_gpu(right))


@pytest.mark.parametrize(("pattern", "dtype"), KINDS)
def test_the_shares_cover_every_element_once(pattern, dtype):
    inputs = Inputs(pattern, dtype, "sum", 5 * BLOCK + 1, 2, 0)
    result = reduced(inputs, range(2))
    assert not any(seen(inputs, result, inputs.blocks[rank::2]).wrong for rank in range(2))
    tensor = result.tensor(dtype)
    tensor.copy_(tensor == 0 if pattern == "exact" else tensor + 3)
    shares = [seen(inputs, result, inputs.blocks[rank::2]) for rank in range(2)]
    assert [share.wrong for share in shares] == [3 * BLOCK, 2 * BLOCK + 1]
    assert shares[1].first.startswith(f"element {BLOCK} is")


def test_the_note_says_where_in_a_share_with_gaps():
    inputs = Inputs("random", "float32", "sum", 8 * BLOCK, 2, 0)
    result = reduced(inputs, range(2))
    result.tensor("float32")[[7 * BLOCK + 9, 7 * BLOCK + 11]] = np.nan
    finding = seen(inputs, result, inputs.blocks[1::2])
    assert (finding.wrong, finding.max_error) == (2, np.inf)
    assert finding.first.startswith(f"element {7 * BLOCK + 9} is nan, not")


def test_a_zero_of_either_sign_is_right():
    inputs = Inputs("exact", "bfloat16", "sum", 5000, 2, 0)
    result = reduced(inputs, range(2))
    zeros = result.tensor("bfloat16") == 0
    result.tensor("bfloat16")[zeros] = -0.0
    assert zeros.any() and not seen(inputs, result).wrong


@pytest.mark.parametrize("size", [1, 13, 8 * 4093, 8 * 4093 + 3, (1 << 21) + (1 << 17) + 5])
def test_the_digest_changes_with_any_bit(size, place):
    inputs, choose = Inputs("exact", "uint8", "max", size, 2, 0), random.Random(size)
    buffer = filled(inputs, 0)
    digests = [digest(place(buffer))]
    assert digests == [digest(place(filled(inputs, 0)))]
    for at in {0, size - 1, *(choose.randrange(size) for _ in range(30))}:
        buffer.data[at] ^= 1 << choose.randrange(8)
        digests.append(digest(place(buffer)))
    assert len(set(digests)) == len(digests)


def test_the_digest_sees_changes_that_plain_sums_would_not(place):
    inputs = Inputs("random", "float64", "sum", (1 << 18) + 100, 2, 0)
    buffer = filled(inputs, 0)
    values, digests = buffer.data.view(np.float64), [digest(place(buffer))]
    for start, distance in itertools.product((5, 1 << 18), [4093, *(1 << n for n in range(18))]):
        pair = np.array([start, start + distance]) % inputs.count
        for at, changed in [
            (pair, values[pair[::-1]]),
            (pair, -values[pair]),  # top bits, whose carries are lost
            (slice(distance), -values[:distance]),
        ]:
            before, values[at] = values[at].copy(), changed
            assert digest(place(buffer)) != digests[0], (start, distance, at)
            values[at] = before
    values[: 2 * 4093] = np.roll(values[: 2 * 4093], 4093)
    assert digest(place(buffer)) != digests[0]


@pytest.mark.parametrize("far", [1 << 31, 1 << 32])
def test_far_positions_are_not_taken_for_near_ones(far, place):
    inputs = Inputs("exact", "int8", "sum", far + BLOCK, 1, 0)
    buffer, last = Buffer.allocate(inputs.count), inputs.blocks[-1:]  # its middle is never touched
    data = Data(inputs, place(buffer))
    for chunk in inputs.blocks[:1], last:
        data.encode(data.values(0, chunk), data.stored(chunk))
    assert not seen(inputs, buffer, last).wrong
    buffer.data[far + 8 :] = buffer.data[8:BLOCK]
    finding = seen(inputs, buffer, last)
    assert finding.wrong > 0.99 * BLOCK and finding.first.startswith(f"element {far + 8} is")


class Watch(TorchDispatchMode):
    """The largest tensor that torch makes. One that mixes devices is an error, as on a GPU."""

    def __init__(self, buffer):
        super().__init__()
        self.largest, self._own = 0, buffer.size

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = [*arguments, *(options or {}).values()]
        assert len({each.device for each in given if torch.is_tensor(each)}) <= 1, function
        result = function(*arguments, **(options or {}))
        if (size := result.untyped_storage().nbytes()) != self._own:
            self.largest = max(self.largest, size)
        return result


@pytest.mark.parametrize(("pattern", "dtype"), KINDS[:2] + KINDS[-5:])
def test_a_gpu_needs_little_memory_and_few_waits(pattern, dtype, monkeypatch):
    """Tensors on the meta device have no contents, so any other read by the host fails."""
    waits = []
    monkeypatch.setattr(Tensors, "get", lambda _, values: waits.append(0) or [0] * len(values))
    inputs = Inputs(pattern, dtype, "prod", 20 * BLOCK + 1, 5, 0)
    size = inputs.count * ITEMSIZE[dtype]
    buffer = CudaBuffer(torch.empty(size, dtype=torch.uint8, device="meta"))
    with Watch(buffer) as watch:
        inputs.fill(buffer, 0)
        inspect(inputs, range(5), buffer, inputs.blocks[::5])
    assert len(waits) <= 4 and 0 < watch.largest <= 8 * Tensors.chunk


def test_the_host_needs_neither_torch_nor_the_c_core():
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["allreduce_bench.runtime.native._core"] = None
        from allreduce_bench.bench.measure.validation import Buffer, Inputs, inspect
        inputs, buffer = Inputs("random", "bfloat16", "avg", 99_999, 1, 0), Buffer.allocate(199_998)
        inputs.fill(buffer, 0)
        assert not inspect(inputs, [0], buffer, inputs.blocks).wrong
    """
    subprocess.run([sys.executable, "-c", script], check=True)
