"""Is a result right? Each rank checks a share against a float64 reference; digests do the rest."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.measure.inputs import BLOCK, PRECISION, TINY, Inputs, decode
from allreduce_bench.runtime.buffers import Buffer

_COMBINE = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Finding:
    """What one rank saw in its result."""

    digest: int  # of all of it
    max_error: float = 0.0
    wrong: int = 0  # elements
    first: str = ""  # where the first of them is, and what it holds


@dataclass(frozen=True)
class Verdict:
    max_error: float
    problem: str = ""
    culprits: tuple[int, ...] = ()  # ranks that are wrong while most are right


def reference(
    inputs: Inputs, ranks: Sequence[int], block: int
) -> tuple[NDArray[np.float64], NDArray[np.float64] | float]:
    """The right values of a block, and how far from them rounding can take a result."""
    rounds = inputs.pattern == "random" and inputs.op not in ("min", "max")
    total = decode(inputs.block(ranks[0], block), inputs.dtype)
    scale = np.abs(total)
    for rank in ranks[1:]:
        values = decode(inputs.block(rank, block), inputs.dtype)
        _COMBINE.get(inputs.op, np.add)(total, values, out=total)
        if rounds:
            scale += np.abs(values)
    if inputs.dtype not in PRECISION:
        if inputs.op == "avg":  # toward zero, and exactly
            total = (total - np.fmod(total, len(ranks))) / len(ranks)
        return total, 0.0
    if inputs.op == "avg":
        total, scale = total / len(ranks), scale / len(ranks)
    if inputs.op == "prod" or not rounds:
        scale = np.abs(total)
    # n roundings, in any order, are off by at most ((1 + u)^n - 1) · scale. An average may round
    # its reciprocal and its quotient, and a float64 reference rounds as often as the result.
    roundings = (len(ranks) - 1) * rounds + 2 * (inputs.op == "avg")
    unit = 2.0 ** -PRECISION[inputs.dtype] + 2.0**-53
    tolerance = np.expm1(roundings * np.log1p(unit)) * scale
    return total, tolerance + roundings * unit * TINY[inputs.dtype]


def digest(inputs: Inputs, result: Buffer) -> int:
    value = 0
    for block in inputs.blocks:
        value = zlib.crc32(result.read(*inputs.span(block)).data, value)
    return value


def inspect(inputs: Inputs, ranks: Sequence[int], result: Buffer, blocks: Iterable[int]) -> Finding:
    max_error, wrong, first = 0.0, 0, ""
    for block in blocks:
        right, tolerance = reference(inputs, ranks, block)
        found = decode(result.read(*inputs.span(block)), inputs.dtype)
        error = np.nan_to_num(np.abs(found - right), nan=np.inf, posinf=np.inf)
        max_error = max(max_error, float(error.max()))
        if len(bad := np.flatnonzero(error > tolerance)):
            wrong, at = wrong + len(bad), bad[0]
            first = (
                first or f"element {block * BLOCK + at} is {found[at]:.10g}, not {right[at]:.10g}"
            )
    return Finding(digest(inputs, result), max_error, wrong, first)


def all_right(findings: Mapping[int, Finding]) -> bool:
    """Whether findings on shares suffice: every share is right, and all results are the same."""
    digests = {finding.digest for finding in findings.values()}
    return len(digests) == 1 and not any(finding.wrong for finding in findings.values())


def judge(findings: Mapping[int, Finding], identical: bool = True) -> Verdict:
    """The verdict on all ranks' findings. Unless `identical`, ranks may round differently."""
    max_error = max(finding.max_error for finding in findings.values())
    if odd := [rank for rank, finding in findings.items() if finding.wrong]:
        finding = findings[odd[0]]
        problem = (
            f"wrong on {len(odd)} of {len(findings)} ranks; on rank {odd[0]}, {finding.first} "
            f"({finding.wrong} wrong in all)"
        )
    else:
        ((usual, _),) = Counter(finding.digest for finding in findings.values()).most_common(1)
        odd = [rank for rank, finding in findings.items() if finding.digest != usual]
        if not odd or not identical:
            return Verdict(max_error)
        problem = f"within tolerance, but the bits on rank {odd[0]} differ from other ranks'"
    alone = 2 * len(odd) < len(findings) or (len(odd) == 1 and findings[odd[0]].wrong > 0)
    return Verdict(max_error, problem, tuple(odd) if alone else ())
