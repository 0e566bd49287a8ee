"""Random sequences of torch.distributed calls, which any backend must answer as Gloo does."""

import random
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

R = dist.ReduceOp
NUMBERS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NUMBERS += [torch.int8, torch.uint8, torch.int32, torch.int64]


class Draw:
    """The same choices on every rank, and other values on each."""

    def __init__(self, seed, group):
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.choose = random.Random(seed)
        self._values = torch.Generator().manual_seed(seed * 100 + self.rank)
        self.dtype = self.choose.choice([*NUMBERS, torch.bool, torch.complex64])
        self.count = int(2 ** self.choose.uniform(0, 17.5)) - 1
        ops = [R.SUM] if self.dtype.is_complex else [R.SUM, R.PRODUCT, R.MIN, R.MAX]
        ops += [R.BXOR, R.BAND] * (self.dtype in NUMBERS[4:])
        self.op = self.choose.choice(ops)
        self.root = dist.get_global_rank(group, self.choose.randrange(self.ranks))
        self.how = {"group": group, "async_op": self.choose.random() < 0.5}

    def one(self, blocks=1):
        """Small enough that no order of operations rounds."""
        values = torch.randint(0, 4, (self.count * blocks,), generator=self._values)
        return values.to(self.dtype)

    def each(self):
        return [self.one() for _ in range(self.ranks)]

    def at_root(self, tensors):
        return tensors if dist.get_rank() == self.root else None


def all_reduce(d):
    return dist.all_reduce(data := d.one(), d.op, **d.how), [data]


def all_reduce_coalesced(d):
    return dist.all_reduce_coalesced(data := [d.one(), d.one(2)], d.op, **d.how), data


def reduce_scatter(d):
    return dist.reduce_scatter(out := d.one(), given := d.each(), d.op, **d.how), [out, *given]


def reduce_scatter_tensor(d):
    out, given = d.one(), d.one(d.ranks)
    d.op = R.SUM if torch.__version__ < "2.7" else d.op  # whose Gloo sums, whatever it is asked
    return dist.reduce_scatter_tensor(out, given, d.op, **d.how), [out, given]


def all_gather(d):
    return dist.all_gather(out := d.each(), d.one(), **d.how), out


def all_gather_in_place(d):
    out = d.one(d.ranks)
    return dist.all_gather_into_tensor(out, out[d.rank * d.count :][: d.count], **d.how), [out]


def all_gather_coalesced(d):
    out = [[d.one(), d.one(2)] for _ in range(d.ranks)]
    return dist.all_gather_coalesced(out, [d.one(), d.one(2)], **d.how), sum(out, [])  # noqa: RUF017


def functional_forms(d):
    d.dtype = d.dtype if d.dtype in NUMBERS else torch.float32
    d.count += 1
    out = [functional.all_reduce(d.one(), "max", d.group)]
    out += functional.all_gather_into_tensor_coalesced([d.one(), d.one(2)], d.group)
    wholes = [d.one(d.ranks), d.one(2 * d.ranks)]
    out += functional.reduce_scatter_tensor_coalesced(wholes, "sum", [0, 0], d.group)
    out += [functional.all_to_all_single(d.one(d.ranks), None, None, d.group)]
    return None, [each + 0 for each in [*out, functional.broadcast(d.one(), 0, d.group)]]


def broadcast(d):
    return dist.broadcast(data := d.one(), d.root, **d.how), [data]


def reduce(d):
    return dist.reduce(data := d.one(), d.root, d.op, **d.how), d.at_root([data]) or []


def gather(d):
    return dist.gather(d.one(), out := d.at_root(d.each()), d.root, **d.how), out or []


def scatter(d):
    return dist.scatter(out := d.one(), d.at_root(d.each()), d.root, **d.how), [out]


def all_to_all_single(d):
    return dist.all_to_all_single(out := d.one(d.ranks), d.one(d.ranks), **d.how), [out]


def all_to_all_uneven(d):
    """Every rank draws the whole table of splits, and uses its own row and column."""
    table = [[d.choose.randint(0, d.count) for _ in range(d.ranks)] for _ in range(d.ranks)]
    sent, received = table[d.rank], [row[d.rank] for row in table]
    out, given = d.one(d.ranks)[: sum(received)], d.one(d.ranks)[: sum(sent)]
    return dist.all_to_all_single(out, given, received, sent, **d.how), [out, given]


def sparse(d):
    data = torch.eye(d.ranks)[d.rank].to_sparse()
    return dist.all_reduce(data, **d.how), [data]


def objects(d):
    dist.all_gather_object(out := [None] * d.ranks, d.one(), d.group)
    return None, out


def send_and_receive(d):
    d.dtype, d.count = torch.int32, d.count + 1
    after, before = (dist.get_global_rank(d.group, (d.rank + n) % d.ranks) for n in (1, -1))
    sending = dist.isend(d.one(), after, d.group)
    dist.recv(out := d.one(), before, d.group)
    return sending, [out]


def barrier(d):
    return dist.barrier(**d.how), []


CALLS = [all_reduce, all_reduce_coalesced, reduce_scatter, reduce_scatter_tensor, all_gather]
CALLS += [all_gather_in_place, all_gather_coalesced, functional_forms, broadcast, reduce, gather]
CALLS += [scatter, all_to_all_single, all_to_all_uneven, sparse, objects, send_and_receive, barrier]


def play(seeds, group):
    """Each call's tensors, or None where it was refused. All are started before any is awaited."""
    started = {}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for seed in seeds:
            try:
                started[seed] = CALLS[seed % len(CALLS)](Draw(seed, group))
            except (RuntimeError, ValueError):
                started[seed] = None
    for seed, each in reversed(started.items()):
        try:
            if each and each[0]:
                each[0].wait()
        except RuntimeError:
            started[seed] = None
    return {seed: each and each[1] for seed, each in started.items()}


def require_gloos_answers(number, ours, gloo):
    seeds = random.Random(number).sample(range(10**6), 8)
    expected = {seed: each for seed, each in play(seeds, gloo).items() if each is not None}
    for seed, found in play(list(expected), ours).items():
        what = f"{CALLS[seed % len(CALLS)].__name__}, seed {seed}"
        assert found is not None, what
        for mine, theirs in zip(found, expected[seed], strict=True):
            assert torch.equal(mine.to_dense(), theirs.to_dense()), what
    return {CALLS[seed % len(CALLS)] for seed in expected}
