import numpy as np

from allreduce_bench import Unsupported, add, algorithm, copy


@algorithm
def butterfly(group, context):
    """Partners trade halves, then quarters, and so on; then they hand the sums back."""
    size, rank = len(group), np.arange(len(group))
    if size & (size - 1):
        raise Unsupported("butterfly needs a power of two of ranks")
    widths = [size >> level for level in range(1, size.bit_length())]
    for width in widths:
        partner = rank ^ width
        yield [add(group.part(partner // width, size // width), to=group[partner])]
    for width in reversed(widths):
        partner = rank ^ width
        yield [copy(group.part(rank // width, size // width), to=group[partner])]
