from allreduce_bench import add, algorithm, copy, parallel, reordered


def one_ring(group):
    for step in range(1, len(group)):
        yield [add(group.shard(-step), to=group.shift(1))]
    for step in range(len(group) - 1):
        yield [copy(group.shard(-step), to=group.shift(1))]


@algorithm
def two_rings(group, context):
    """Half of the buffer goes round the ring in each direction."""
    backwards = reordered(range(len(group))[::-1], one_ring)
    return parallel([one_ring, backwards])(group)
