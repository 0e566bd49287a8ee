"""The torch backend, on four ranks. Each scenario runs on every rank."""

import itertools
import os
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import call_sequences
import pytest
import torch
import torch.distributed as dist
from ranks import launch, require_passed
from torch import nn

import allreduce_bench.torch_backend  # noqa: F401
from allreduce_bench.runtime.api import elastic, group
from allreduce_bench.runtime.native import binding

BACKEND, RANKS = "arb", 4
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def new_group(ranks=None, seconds=60, host=None, backend=None, **variables):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(group, "_host", lambda: str(host)),
    ):
        return dist.new_group(ranks, timedelta(seconds=seconds), backend)


def require_all_three(among, count, dtype=torch.int32):
    rank, ranks = among.rank(), among.size()
    whole = torch.arange(count * ranks).remainder(251).to(dtype)
    total, guarded = whole * (ranks * (ranks + 1) // 2), torch.full((count + 64,), -1, dtype=dtype)
    block, mine = guarded[32:-32], whole * (rank + 1)
    among._reduce_scatter_base(block, mine).wait()
    assert torch.equal(block, total.view(ranks, count)[rank])
    among._allgather_base(whole, block).wait()
    assert torch.equal(whole, total)
    dist.all_reduce(block.copy_(mine[:count]), group=among)
    assert torch.equal(block, total[:count])
    assert guarded[:32].tolist() == guarded[-32:].tolist() == [-1] * 32


def random_calls_give_what_gloo_gives(rank):
    made, gloo = set(), dist.new_group(backend="gloo")
    for number in range(14):
        made |= call_sequences.require_gloos_answers(number, dist.group.WORLD, gloo)
    assert len(made) >= len(call_sequences.CALLS) - (torch.__version__ < "2.7")  # one is newer
    assert {call[0] for call, _ in dist.group.WORLD.elastic.names} == {*elastic.COLLECTIVES}


def every_algorithm_serves_any_length_on_any_hosts(rank):
    layouts = {"auto": rank // 2, "ring": rank % 2, "halving": 0, "circulant": rank, "twoshot": 0}
    for (algo, host), ranks in zip(layouts.items(), itertools.cycle([None, [0, 1, 3]])):
        among = new_group(ranks, host=host, ARB_ALGO=algo)
        if among != dist.GroupMember.NON_GROUP_MEMBER:
            for count in (0, 1, 7, 2049, 2500, 3071, 70_001):
                require_all_three(among, count)
            dist.destroy_process_group(among)


def long_tensors_go_in_turns(rank):
    with mock.patch.multiple(elastic, _MOST=2 << 20, _MOST_SENT=1 << 20):
        groups = [new_group(host=host) for host in (0, rank // 2)]
    for among in groups:
        require_all_three(among, 1_000_003, torch.float32)


def tiles_that_overlap_are_cut_anywhere(rank):
    """The next tile's slot is filled during the last fold of each."""
    tiles = mock.patch.multiple(
        "allreduce_bench.plan.tiles", TILE=2400, OVERSUBSCRIBED_TILE=2400, _LEAST=1200
    )
    for algo, ranks in [("doubling", [0, 1]), ("ring", [2, 3]), ("halving", None)]:
        among = new_group(ranks, ARB_ALGO=algo)
        if among == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        members = ranks or range(RANKS)
        for count in (1800, 1801, 2047, 2400, 2999):
            data = torch.arange(float(count)) + rank
            with tiles, warnings.catch_warnings(action="ignore"):  # that auto runs the halves
                require_all_three(among, count, torch.float32)
                dist.all_reduce(data, dist.ReduceOp.AVG, among)
            assert torch.equal(data, torch.arange(count) + sum(members) / len(members))
        dist.destroy_process_group(among)


def an_average_is_cut_to_length_too(rank):
    for dtype, count in itertools.product((torch.float16, torch.int32), (3, 33_333)):
        data = torch.full((count + 1,), 40_000 + 128 * rank, dtype=dtype)
        dist.all_reduce(data[:-1], dist.ReduceOp.AVG)
        assert data.tolist() == [40_192] * count + [40_000 + 128 * rank]


def new_shapes_need_no_plan_memory_or_file(rank):
    def held():
        return len(os.listdir("/dev/fd")), len(dist.group.WORLD.elastic.names)

    dist.all_reduce(torch.ones(1024))
    before = held()
    with mock.patch.object(group.Connection, "agree", side_effect=AssertionError):
        for count in range(513, 1024):
            dist.all_reduce(data := torch.ones(count))
            assert data.tolist() == [RANKS] * count
    assert held() <= before
    assert len({elastic.capacity(size) for size in range(1, 8 << 20, 13)}) == 30


def strided_and_overlapping_tensors(rank):
    with torch.inference_mode():
        data = torch.arange(12.0).view(3, 4).T
    dist.all_reduce(data, async_op=True).get_future().wait()
    assert torch.equal(data, torch.arange(12.0).view(3, 4).T * RANKS)
    whole = torch.full((8,), float(rank))
    dist.group.WORLD._allgather_base(whole, whole[1:3]).wait()
    assert whole.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    dist.all_reduce(parameter := nn.Parameter(torch.ones(2, 2).T))
    assert parameter.sum() == 4 * RANKS


def asynchronous_calls_return_at_once_and_keep_their_order(rank):
    data, note = torch.full((3,), rank + 1.0), torch.zeros(1)
    if rank:
        dist.recv(note, 0)  # sent only after rank 0 has made all three calls
    works = [
        dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True),
        dist.broadcast(data[:1], 1, async_op=True),
        dist.all_reduce(data, async_op=True),
    ]
    if not rank:
        assert not any(work.is_completed() for work in works)
        for peer in range(1, RANKS):
            dist.send(note, peer)
    while not works[-1].is_completed():  # nobody waits, and yet they end
        time.sleep(0.001)
    assert data.tolist() == works[-1].get_future().wait()[0].tolist() == [16] * 3


def a_callback_may_wait_for_a_call(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    time.sleep(0.1 * rank)
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 16


def a_callback_may_wait_for_a_later_future(rank):
    time.sleep(0.1 * (rank > 0))
    one, other = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    assert one.then(lambda _: other.wait()[0]).wait() == RANKS


def later_changes_to_lists_and_options_do_not_count(rank):
    time.sleep(0.1 * (rank > 0))
    out, given, data = torch.zeros(1), [torch.ones(1)] * RANKS, torch.tensor([rank])
    options = dist.BroadcastOptions()
    options.rootRank = 2
    works = [
        dist.reduce_scatter(out, given, async_op=True),
        dist.group.WORLD.broadcast([data], options),
    ]
    given.clear()
    options.rootRank = 3
    assert works[0].wait(30.0) and works[1].wait() and (out, data) == (RANKS, 2)


def other_forms_of_a_call(rank):
    world, data = dist.group.WORLD, torch.ones(1)
    world.allreduce(tensor=data).wait()
    world.broadcast(tensor=data, root=1).wait()
    world.allgather(output_tensors=[out := [*torch.zeros(RANKS, 1)]], input_tensors=[data]).wait()
    world.barrier(dist.BarrierOptions()).wait()
    world.barrier(timedelta(seconds=30)).wait()
    assert out == [RANKS] * RANKS


def torchs_modes_and_views_are_honoured(rank):
    from torch.fx.experimental.proxy_tensor import make_fx

    def doubled(data):
        dist.all_reduce(data := data + 1)
        return data * 2

    assert "allreduce" in make_fx(doubled)(doubled(torch.ones(1))).code
    dist.group.WORLD._allgather_base(
        out := torch.zeros(RANKS), torch._neg_view(torch.ones(1))
    ).wait()
    assert out.tolist() == [-1] * RANKS
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.float16).T)
    loss = (weight * weight).sum()
    with torch.autocast("cpu", torch.bfloat16):
        dist.all_reduce(weight)
    loss.backward()
    with torch.no_grad():
        dist.gather(weight, [*map(torch.zeros_like, [weight] * RANKS)] if rank == 0 else None)
        dist.scatter(weight, [weight.data] * RANKS if rank == 0 else None)


def ddp_joins_uneven_inputs(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(1)).sum().backward()
            assert model.module.weight.grad.item() == pytest.approx(1)


def a_signal_handler_cannot_deadlock_a_call(rank):
    def handle(*_):
        with pytest.raises(dist.DistBackendError, match="signal handler"):
            dist.barrier()
        handled.append(rank)

    handled = []
    dist.barrier()
    before = signal.signal(signal.SIGALRM, handle)
    time.sleep(1) if rank else signal.setitimer(signal.ITIMER_REAL, 0.2)
    dist.barrier()
    signal.signal(signal.SIGALRM, before)
    assert handled == [0] * (rank == 0)


def a_blocking_call_stays_on_its_thread(rank):
    threads, among = set(), new_group()
    with mock.patch.object(among.elastic, "run", lambda *_: threads.add(threading.get_ident())):
        dist.all_reduce(torch.ones(1), group=among)
    assert threads == {threading.get_ident()}


def idle_and_waiting_ranks_leave_the_core_free(rank):
    dist.barrier()
    before = time.process_time()
    time.sleep(0.8 * (rank == 0))
    dist.barrier(async_op=True).get_future().wait()
    assert time.process_time() - before < 0.2
    dist.monitored_barrier()


def mismatched_and_absent_ranks_raise(rank):
    cases = [
        (0, 6 + (rank == 1)),
        (rank, 6 + (rank == 1)),
        (0, 600 if rank else 6),
        (0, rank and 6),
    ]
    groups = [new_group(seconds=2, host=host) for host, _ in cases]
    for among, count in itertools.product(groups, (6, 600)):
        dist.all_reduce(torch.ones(count), group=among)
    works = [
        dist.all_reduce(torch.ones(count), group=among, async_op=True).get_future()
        for among, (_, count) in zip(groups, cases)
        if count
    ]
    for work, among in zip(works, groups):
        with pytest.raises(RuntimeError, match=f"arb: a collective failed on rank {rank}"):
            work.wait()
        with pytest.raises(dist.DistBackendError, match="an earlier call failed"):
            dist.all_reduce(torch.ones(6), group=among)
    dist.barrier()


def the_variables_choose_the_algorithm(rank):
    among = new_group(ARB_ALGO="two_rings", ARB_PLUGINS=str(EXAMPLES / "two_rings.py"))
    with pytest.warns(UserWarning, match="auto stands in for two_rings.*only an allreduce"):
        require_all_three(among, 1001)
    assert among.elastic.names[("allreduce", "int32", "sum"), 4096].startswith("two_rings")
    with pytest.raises(dist.DistBackendError, match=r"ARB_ALGO.*rnig"):
        new_group(ARB_ALGO="rnig" if rank == 2 else "ring")


def without_the_c_core_gloo_takes_over(rank):
    with (
        mock.patch.object(binding, "is_built", lambda: rank != 1),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        for among in (new_group(), new_group()):
            assert type(among) is dist.ProcessGroup
            require_all_three(among, 5)
    assert len([each for each in said if "lacks the C core" in str(each.message)]) == 1


def gpu_tensors_go_to_nccl(rank):
    class OnGpu(torch.Tensor):
        is_cpu = False

    made = []

    def stand_in(store, rank, size, options):
        made.append(dist.ProcessGroupGloo(store, rank, size, options._timeout))
        return made[-1]

    nccl = mock.Mock(side_effect=stand_in)
    with mock.patch.multiple(
        dist, ProcessGroupNCCL=nccl, is_nccl_available=lambda: True, create=True
    ):
        among = new_group(backend="cpu:arb,cuda:nccl")
    for each in (among, among._direct):  # where torch's dispatcher looks, by the tensor's device
        assert [each._get_backend(torch.device("cuda"))] == made
    data = torch.ones(RANKS).as_subclass(OnGpu)
    with mock.patch.object(among, "_direct") as direct:
        among.allreduce([data], dist.AllreduceOptions())
        among._allgather_base(data, data[:1])
        among.broadcast([data], dist.BroadcastOptions())
        require_all_three(among, 5)
    assert [call[0] for call in direct.method_calls] == [
        "allreduce",
        "_allgather_base",
        "broadcast",
    ]


def losses(wrap, backend, rank):
    from torch.distributed.device_mesh import DeviceMesh

    lines = [dist.new_group(ranks, backend=backend) for ranks in ([0, 2], [1, 3], [0, 1], [2, 3])]
    own = [lines[rank % 2], lines[2 + rank // 2]]
    names = tuple(
        among.group_name for among in own
    )  # torch's caches would take one mesh for another
    mesh = DeviceMesh.from_group(own, "cpu", torch.arange(4).view(2, 2), mesh_dim_names=names)
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(9, 14), nn.Tanh(), nn.Linear(14, 5)), mesh)
    data = torch.randn(2, 3, 9)[rank // 2]
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(data).square().mean()).backward()
        optimizer.step()
        found.append(loss.item())
    assert backend == "gloo" or any(among.elastic.names for among in own)
    return found


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group(0))


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh[mesh.mesh_dim_names[1]], plan)


def compiled(model, mesh):
    torch._dynamo.reset()
    return torch.compile(tensor_parallel(model, mesh), backend="aot_eager", fullgraph=True)


def models_train_to_gloos_losses(rank):
    shards = hasattr(torch.cpu.Stream, "record_event")  # or FSDP2 fails on any CPU backend
    for wrap in (ddp, *[fsdp2] * shards, tensor_parallel, compiled):
        ours, gloos = (losses(wrap, backend, rank) for backend in (BACKEND, "gloo"))
        assert ours == pytest.approx(gloos, rel=1e-5) and ours[-1] < ours[0], wrap.__name__


def a_device_mesh_makes_groups_of_ours(rank):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))
    for among in mesh.get_all_groups():
        require_all_three(among, 3)
        assert among.elastic.names


SCENARIOS = [
    random_calls_give_what_gloo_gives,
    every_algorithm_serves_any_length_on_any_hosts,
    long_tensors_go_in_turns,
    tiles_that_overlap_are_cut_anywhere,
    an_average_is_cut_to_length_too,
    new_shapes_need_no_plan_memory_or_file,
    strided_and_overlapping_tensors,
    asynchronous_calls_return_at_once_and_keep_their_order,
    a_callback_may_wait_for_a_call,
    a_callback_may_wait_for_a_later_future,
    later_changes_to_lists_and_options_do_not_count,
    other_forms_of_a_call,
    torchs_modes_and_views_are_honoured,
    ddp_joins_uneven_inputs,
    a_signal_handler_cannot_deadlock_a_call,
    a_blocking_call_stays_on_its_thread,
    idle_and_waiting_ranks_leave_the_core_free,
    without_the_c_core_gloo_takes_over,
    gpu_tensors_go_to_nccl,
    models_train_to_gloos_losses,
    a_device_mesh_makes_groups_of_ours,
    mismatched_and_absent_ranks_raise,
    the_variables_choose_the_algorithm,
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch(__name__, "SCENARIOS", RANKS, tmp_path_factory.mktemp("arb"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_scenario(outcomes, scenario):
    require_passed(outcomes[scenario.__name__])


def a_dead_rank_is_noticed_long_before_the_timeout(rank):
    dist.barrier()
    if rank:
        Path("1.json").write_text(f'{{"{sys._getframe().f_code.co_name}": null}}')
        os._exit(0)
    with pytest.raises(dist.DistBackendError, match="the process of node 1 has ended"):
        dist.barrier()


DEATH = [a_dead_rank_is_noticed_long_before_the_timeout]


def test_a_death(tmp_path):
    require_passed(*launch(__name__, "DEATH", 2, tmp_path).values())
