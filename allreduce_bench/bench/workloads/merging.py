"""This module merges calls of similar size, when a job made more sizes than a replay can hold."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from allreduce_bench.bench.workloads.calls import MAX_DISTINCT, RecordedCall
from allreduce_bench.elements import ITEMSIZE

_BINS_PER_DOUBLING = (64, 32, 16, 8, 4, 2, 1)  # from the finest merging of sizes to the coarsest


def stand_ins(counts: Counter[RecordedCall], notes: list[str]) -> dict[RecordedCall, RecordedCall]:
    """Return a mapping from each call in `counts` to the call that is replayed in its place.

    Each call maps to itself, unless there are more than MAX_DISTINCT different calls. Then sizes
    are grouped into wider and wider bins, until at most that many calls remain or a bin spans a
    factor of two. Each call maps to a call with its bin's mean size, and a note about the merging
    is appended to `notes`.
    """
    if len(counts) <= MAX_DISTINCT:
        return {call: call for call in counts}
    for per_doubling in _BINS_PER_DOUBLING:
        bins: dict[tuple[RecordedCall, int], Counter[RecordedCall]] = defaultdict(Counter)
        for call, count in counts.items():
            place = math.floor(math.log2(call.size or 0.5) * per_doubling)
            bins[replace(call, size=0), place][call] = count
        if len(bins) <= MAX_DISTINCT:
            break
    notes.append(
        f"its {len(counts):,} different calls became {len(bins):,}: sizes within "
        f"{2 ** (1 / per_doubling) - 1:.0%} of each other run at their mean"
    )
    found: dict[RecordedCall, RecordedCall] = {}
    for alike in bins.values():
        found |= dict.fromkeys(alike, _at_mean_size(alike))
    return found


def _at_mean_size(alike: Counter[RecordedCall]) -> RecordedCall:
    """Return one call with the mean size of the calls in `alike`, which differ only in size.

    The size is rounded to whole elements. If the collective has a block for each rank, it is
    rounded so that each block has whole elements.
    """
    call = next(iter(alike))
    mean = sum(each.size * count for each, count in alike.items()) / alike.total()
    blocks = call.collective.blocks(call.group or 1) if call.collective else 1
    step = ITEMSIZE[call.dtype or "uint8"] * blocks
    return replace(call, size=round(mean / step) * step)
