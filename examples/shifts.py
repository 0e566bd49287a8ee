import numpy as np

from allreduce_bench import algorithm, copy


@algorithm(collectives=["alltoall"])
def shifts(group, context):
    """In step d, every rank sends one block to the rank d places further on."""
    ranks = len(group)
    me, block = np.arange(ranks), group.count // ranks
    for distance in range(ranks):
        peer = (me + distance) % ranks
        source = group.input(peer * block, (peer + 1) * block)
        target = group.shift(distance).output(me * block, (me + 1) * block)
        yield [copy(source, to=target)]
