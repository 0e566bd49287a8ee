from allreduce_bench import add, algorithm, halves, parallel, planned, reordered


def reduce_scatter(group):
    for step in range(1, len(group)):
        yield [add(group.shard(-step), to=group.shift(1))]


@algorithm
def both_ways(group, context):
    """Two rings in opposite directions, for an allreduce and for each of its halves."""
    ring = halves(reduce_scatter)
    backwards = reordered(range(len(group))[::-1], ring)
    return planned("both_ways", parallel([ring, backwards]), group)
