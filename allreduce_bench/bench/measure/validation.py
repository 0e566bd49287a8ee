"""Check the results of a collective.

Each rank compares one part of its result with the expected values. The ranks' digests, which are
hashes of their whole results, then show that all ranks hold the same result.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import numpy as np

from allreduce_bench.bench.measure.arrays import Array, Arrays
from allreduce_bench.bench.measure.inputs import BLOCK, OVERFLOW, PRECISION, TINY, Data, Inputs
from allreduce_bench.collectives import Kind
from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.elements import FLOATS, IDEMPOTENT, ITEMSIZE
from allreduce_bench.runtime.buffers import Buffer

_COMBINE = {"prod": "multiply", "min": "minimum", "max": "maximum"}
_ROW = 8 * 4093  # bytes in a row of the digest


@dataclass(frozen=True)
class Finding:
    """The outcome of checking one rank's result."""

    digest: int  # of the whole result
    max_error: float = 0.0
    wrong: int = 0  # elements
    first: str = ""  # where the first of them is, and what it holds
    changed: bool = False  # an out-of-place call changed its input
    has_result: bool = True  # false on the ranks of a reduce other than its root, for example


@dataclass(frozen=True)
class Verdict:
    """The judgement on one call, over all ranks. `problem` is empty if the call was right."""

    max_error: float
    problem: str = ""
    culprits: tuple[int, ...] = ()  # ranks that are wrong while most are right


def fill_input(inputs: Inputs, kind: Kind, ranks: Sequence[int], rank: int, given: Buffer) -> None:
    """Fill `given` with the input of `rank` to the collective."""
    index, size = ranks.index(rank), ITEMSIZE[inputs.dtype]
    edges = kind.input_edges(index, len(ranks), inputs.count).tolist()
    for block, (lo, hi) in zip(kind.input_blocks(index, len(ranks)), pairwise(edges)):
        replace(inputs, count=hi - lo, part=block).fill(given.part(lo * size, hi * size), rank)


def inspect_result(
    inputs: Inputs,
    kind: Kind,
    ranks: Sequence[int],
    rank: int,
    result: Buffer,
    whole: bool,
    known: int,
) -> Finding:
    """Check the result of `rank`, and return what was found. `known` is the result's digest.

    If all ranks receive the same result and `whole` is not set, the rank checks only its own part.
    """
    index, size = ranks.index(rank), ITEMSIZE[inputs.dtype]
    edges = kind.output_edges(index, len(ranks), inputs.count).tolist()
    sources, blocks = (column.tolist() for column in kind.sources(index, len(ranks)))
    owed = [each for each in zip(sources, blocks, edges, edges[1:]) if each[2] < each[3]]
    shares = kind.is_replicated and not whole
    if shares and kind.in_blocks and owed:
        owed = [owed[index - 1]]
    findings = [Finding(known)]
    for source, block, lo, hi in owed:
        own = replace(inputs, count=hi - lo, part=block)
        share = own.blocks[index :: len(ranks)] if shares and not kind.in_blocks else own.blocks
        senders = ranks if source == EVERY else [ranks[source]]
        found = inspect(own, senders, result.part(lo * size, hi * size), share, known, lo)
        if found.wrong and source != EVERY:
            found = replace(found, first=f"{found.first} as rank {senders[0]} gave it")
        findings.append(found)
    return Finding(
        known,
        max(finding.max_error for finding in findings),
        sum(finding.wrong for finding in findings),
        next((finding.first for finding in findings if finding.wrong), ""),
        has_result=bool(owed),
    )


@np.errstate(invalid="ignore")  # a wrong result may hold signalling NaNs
def inspect(
    inputs: Inputs,
    ranks: Sequence[int],
    result: Buffer,
    blocks: range,
    known: int | None = None,
    start: int = 0,
) -> Finding:
    """Compare `blocks` of `result` with the expected reduction of the inputs of `ranks`.

    `known` is the digest of `result`, if the caller has already computed it. `result` begins at
    element `start` of the rank's whole output. Messages use `start` to give the index of a wrong
    element in that output.
    """
    data = Data(inputs, result)
    arrays, chunks = data.arrays, list(data.chunks(blocks))
    if not _roundings(inputs, ranks):  # chunks with exactly the right bits are skipped below
        differences = arrays.get([_differences(data, ranks, chunk) for chunk in chunks])
        chunks = list(compress(chunks, differences))
    errors, counts = [], []
    for chunk in chunks:
        error, within = _compare(data, ranks, chunk)
        errors.append(error.max())
        counts.append(len(chunk) * within.shape[1] - arrays.xp.count_nonzero(within))
    largest = [math.inf if math.isnan(error) else error for error in arrays.get(errors)]
    wrong = arrays.get(counts)
    first = _describe(data, ranks, next(compress(chunks, wrong)), start) if any(wrong) else ""
    known = digest(result) if known is None else known
    return Finding(known, max(largest, default=0.0), sum(wrong), first)


def digest(result: Buffer) -> int:
    """Return a fast hash of `result`, by which the ranks' results are compared.

    The bytes are viewed as a matrix of 64-bit words, and its row sums and column sums are hashed. A
    change goes unnoticed only if it cancels in every row and column that it touches, which takes at
    least four words at the corners of a rectangle. The width is prime, so a regular stride is
    unlikely to do that. Bytes that do not fill a row are hashed directly.
    """
    arrays, size = Arrays.of(result), result.size
    head = min(size, -result.address % 8)  # a block may start in the middle of a word
    whole, step = size - (size - head) % _ROW, 16 * arrays.chunk // _ROW * _ROW
    columns, rows = 0, []
    for start in range(head, whole, step):
        words = arrays.view(arrays.bytes[start : min(whole, start + step)], "int64")
        words = words.reshape(-1, _ROW // 8)
        columns += words.sum(0)
        rows.append(words.sum(1))
    sums = [arrays.view(each, "uint8") for each in (columns, *rows)] if rows else []
    return arrays.hash([arrays.bytes[:head], *sums, arrays.bytes[whole:size]])


def _roundings(inputs: Inputs, ranks: Sequence[int]) -> int:
    """Return how many roundings an element of the result may have gone through.

    An average of floats gets two more than a sum: one for computing 1/ranks, and one for
    multiplying by it.
    """
    roundings = len(ranks) - 1 if _rounds(inputs, ranks) else 0
    if inputs.op == "avg" and inputs.dtype in FLOATS:
        roundings += 2
    return roundings


def _rounds(inputs: Inputs, ranks: Sequence[int]) -> bool:
    """Return whether the reduction's intermediate results may be rounded.

    They may for random floats, unless the operator is min or max. They also may for an average of
    floats that are whole numbers, unless the number of ranks is a power of two.
    """
    shares = inputs.op == "avg" and inputs.dtype in FLOATS and len(ranks).bit_count() > 1
    return shares or (inputs.pattern == "random" and inputs.op not in IDEMPOTENT)


def _reference(data: Data, ranks: Sequence[int], chunk: range) -> tuple[Array, Array | float]:
    """Return the right values of a chunk, and the largest error that rounding can cause."""
    inputs, arrays, xp = data.inputs, data.arrays, data.arrays.xp
    combine, rounds = getattr(xp, _COMBINE.get(inputs.op, "add")), _rounds(inputs, ranks)
    adds = rounds and inputs.op != "prod"
    total = arrays.converted(
        data.values(ranks[0], chunk), "float64" if rounds else data.kind, "total"
    )
    if adds:
        scale = xp.abs(total, out=arrays.temporary("scale", "float64", total.shape))
    for rank in ranks[1:]:
        values = data.values(rank, chunk)
        if rounds:
            values = arrays.converted(values, "float64", "other")
        combine(total, values, out=total)
        if adds:
            scale += xp.abs(values, out=values)
    if inputs.pattern == OVERFLOW:  # wrap around, as the type itself does
        least = -128 if inputs.dtype == "int8" else 0
        total = (total - least) % 256 + least
    if inputs.op == "avg" and inputs.dtype not in FLOATS:  # toward zero
        total = xp.sign(total) * (xp.abs(total) // len(ranks))
    if not (roundings := _roundings(inputs, ranks)):
        return total, 0.0
    if not rounds:
        total = arrays.converted(total, "float64", "total")
    if not adds:
        scale = xp.abs(total, out=arrays.temporary("scale", "float64", total.shape))
    if inputs.op == "avg":
        total /= len(ranks)
        scale /= len(ranks)
    # n roundings, in any order, are off by at most ((1 + u)^n - 1) · scale. A float64 reference
    # rounds as often as the result.
    unit = 2.0 ** -PRECISION[inputs.dtype] + 2.0**-53
    scale *= math.expm1(roundings * math.log1p(unit))
    scale += roundings * unit * TINY[inputs.dtype]
    return total, scale


def _differences(data: Data, ranks: Sequence[int], chunk: range) -> Array:
    """Return how many elements of `chunk` differ in their bits from the expected values.

    The element type must be able to hold the expected values exactly.
    """
    arrays, stored = data.arrays, data.stored(chunk)
    right = arrays.temporary("right", data.storage, stored.shape)
    data.encode(_reference(data, ranks, chunk)[0], right)
    bits = f"int{8 * stored.itemsize}"
    return arrays.xp.count_nonzero(arrays.view(right, bits) != arrays.view(stored, bits))


def _compare(data: Data, ranks: Sequence[int], chunk: range) -> tuple[Array, Array]:
    """Return each element's error, and a mask of the errors within tolerance. A NaN is outside."""
    right, tolerance = _reference(data, ranks, chunk)
    error = data.decode(data.stored(chunk), "other")
    error -= right
    return data.arrays.xp.abs(error, out=error), error <= tolerance


def _describe(data: Data, ranks: Sequence[int], chunk: range, start: int) -> str:
    """Describe the first wrong element of `chunk`, which must have one."""
    arrays, (_, within) = data.arrays, _compare(data, ranks, chunk)
    (at,) = arrays.get([arrays.view(within, "uint8").argmin()])
    row, column = divmod(at, within.shape[1])
    (right,) = arrays.get([_reference(data, ranks, chunk)[0][row, column]])
    (found,) = arrays.get([data.decode(data.stored(chunk), "other")[row, column]])
    element = start + chunk[row] * BLOCK + column
    return f"element {element} is {found:.10g}, not {right:.10g}"


def all_right(findings: Mapping[int, Finding]) -> bool:
    """Return whether no rank found a wrong element, and all ranks' results have the same hash."""
    digests = {finding.digest for finding in findings.values()}
    return len(digests) == 1 and not any(finding.wrong for finding in findings.values())


def judge(findings: Mapping[int, Finding], identical: bool = True) -> Verdict:
    """Combine the ranks' findings into one verdict on the call.

    If `identical` is set, results that are within tolerance but differ between ranks are wrong too.
    """
    max_error = max(finding.max_error for finding in findings.values())
    if changed := [rank for rank, finding in findings.items() if finding.changed]:
        where = f"{len(changed)} of {len(findings)} ranks, first on rank {changed[0]}"
        return Verdict(max_error, f"the call changed its input on {where}")
    if odd := [rank for rank, finding in findings.items() if finding.wrong]:
        finding = findings[odd[0]]
        details = f"on rank {odd[0]}, {finding.first} ({finding.wrong} wrong in all)"
        if len(findings) > 1 and sum(each.has_result for each in findings.values()) == 1:
            # No rank is blamed, because any of them may have spoiled the only result.
            return Verdict(max_error, f"the only result is wrong; {details}")
        problem = f"wrong on {len(odd)} of {len(findings)} ranks; {details}"
    else:
        ((usual, _),) = Counter(finding.digest for finding in findings.values()).most_common(1)
        odd = [rank for rank, finding in findings.items() if finding.digest != usual]
        if not odd or not identical:
            return Verdict(max_error)
        problem = f"within tolerance, but the bits on rank {odd[0]} differ from other ranks'"
    alone = 2 * len(odd) < len(findings) or (len(odd) == 1 and findings[odd[0]].wrong > 0)
    return Verdict(max_error, problem, tuple(odd) if alone else ())
