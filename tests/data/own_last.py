import numpy as np

from allreduce_bench import add, algorithm, copy


@algorithm(collectives=["reduce_scatter"])
def own_last(group, context):
    """Every rank sums the other ranks' blocks in its output, and adds its own block last."""
    ranks = len(group)
    me, block = np.arange(ranks), group.count // ranks
    for distance in (*range(1, ranks), 0):
        peer = (me + distance) % ranks
        source = group.input(peer * block, (peer + 1) * block)
        move = copy if distance == 1 % ranks else add
        yield [move(source, to=group.shift(distance).output(0, block))]
