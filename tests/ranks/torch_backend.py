"""A rank program that makes torch.distributed's calls on oarlock and on Gloo, and compares."""

import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock
from oarlock.kernels.generations import drop_groups, form_groups

dist.init_process_group("oarlock")
rank, size = dist.get_rank(), dist.get_world_size()
after, before = (rank + 1) % size, (rank - 1) % size


def numbers(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) + rank).to(dtype)


def collectives(group, asynchronous):
    """Yield the result of each kind of collective."""

    def call(name, result, *args, **options):
        work = getattr(dist, name)(*args, group=group, async_op=asynchronous, **options)
        if work:
            work.wait()
            if isinstance(work, dist.Work):  # The coalesced calls return futures.
                assert work.is_completed() or dist.get_backend(group) == "gloo"
        return result

    def on_root(tensors):
        if rank == 1:
            return tensors
        return None

    def parts():
        return [numbers(2) + 10 * each for each in range(size)]

    for op in dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT:
        for dtype in torch.float32, torch.int32, torch.bfloat16:
            yield call("all_reduce", x := numbers(2, 2, dtype=dtype), x, op)
    for op in dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR:
        yield call("all_reduce", x := numbers(2, 4, dtype=torch.int32), x, op)
        yield on_root(call("reduce", x := numbers(5, dtype=torch.uint8), x, 1, op))
        out = numbers(2, dtype=torch.int64)
        yield call("reduce_scatter_single", out, out, numbers(2 * size, dtype=torch.int64), op)
    for sparse_axes in 1, 2:  # Each rank has another number of values, and rank 0 has none.
        x = (numbers(4, 2) * (torch.arange(4) < rank)[:, None]).to_sparse(sparse_axes)
        yield call("all_reduce", x, x)
    yield call("all_reduce", x := numbers(2, dtype=torch.complex64), x)
    yield call("all_reduce", x := numbers(2), x, dist.ReduceOp.AVG)
    yield call("all_reduce", x := numbers(3) > 2, x)
    yield call("all_reduce_coalesced", both := [numbers(2), numbers(3, 2)], both)
    out = [[numbers(2), numbers(1, 3)] for _ in range(size)]
    yield call("all_gather_coalesced", out, out, [numbers(2), numbers(1, 3)])
    yield call("reduce_scatter", out := numbers(rank), out, [numbers(n) for n in range(size)])
    yield on_root(call("reduce", x := numbers(3), x, 1))  # Gloo changes the other ranks' tensors.
    yield call("broadcast", x := numbers(3), x, 1)
    yield call("all_gather", out := parts(), out, numbers(2))
    yield call("all_gather_single", out := numbers(2 * size), out, numbers(2))
    yield call("gather", out := parts(), numbers(2), on_root(out), 1)
    yield call("scatter", out := numbers(2), out, on_root(parts()), 1)
    yield call("reduce_scatter", out := numbers(2), out, parts())
    yield call("reduce_scatter_single", out := numbers(2, 2), out, numbers(2 * size, 2))
    yield call("all_to_all_single", out := numbers(size, 2), out, numbers(size, 2))
    given = tuple(range(size))
    out = numbers(rank * size)
    yield call("all_to_all_single", out, out, numbers(sum(given)), [rank] * size, given)
    yield call("all_to_all", out := parts(), out, parts())
    call("barrier", None)


def messages(group):
    x = numbers(50_000)
    operations = (
        dist.P2POp(dist.isend, x + 1, after, group),
        dist.P2POp(dist.irecv, x, before, group),
    )
    for work in dist.batch_isend_irecv(list(operations)):
        work.wait()
    dist.all_gather_object(objects := [None] * size, {"rank": rank}, group)
    return x, [each["rank"] for each in objects]


def tagged_messages(group):
    """The messages are received in the opposite order to that in which they were sent."""
    sends = [dist.isend(numbers(3) * tag, after, group, tag) for tag in (1, 2)]
    arrived = [numbers(3), numbers(3)]
    for x, tag in zip(arrived, (2, 1), strict=True):
        dist.recv(x, before, group, tag)
    for work in sends:
        work.wait()
    return arrived


def from_anyone(group):
    if rank:
        dist.send(numbers(2), 0, group, tag=5)
        return None
    first, second = numbers(2), numbers(2)
    sender = dist.recv(first, group=group, tag=5)
    (work := dist.irecv(second, group=group, tag=5)).wait()
    return {sender: first, work._source_rank(): second}


def methods(group):
    """The group's own methods take lists of tensors, and options that are not in an object."""
    group.allreduce(summed := [numbers(2), numbers(2) * 10]).wait()
    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    group.broadcast(sent := [numbers(2), numbers(2) * 10], options).wait()
    gathered = [[numbers(2) for _ in range(2 * size)] for _ in range(2)]
    group.allgather(gathered, [numbers(2), numbers(2) * 10]).wait()
    group.allreduce(largest := numbers(2), op=dist.ReduceOp.MAX).wait()
    group.broadcast(last := numbers(2), size - 1).wait()
    dist.monitored_barrier(group, timedelta(minutes=1))
    dist.all_reduce(torch.ones(1, device="meta"), group=group)
    return summed, sent, gathered, largest, last


def sparse_gradient(group):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(9, 2, sparse=True)
    model = torch.nn.parallel.DistributedDataParallel(embedding, process_group=group)
    model(torch.tensor([rank, 7, 7])).square().sum().backward()
    return embedding.weight.grad


def gradients(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 2)))
    for _ in range(3):
        model(numbers(2, 4)).square().mean().backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]


def with_hook(group):
    def hook(_, bucket):
        """Wait for a call inside a callback, as PowerSGD does."""

        def reduce():
            return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()

        return reduce().then(lambda _: reduce().wait()[0])

    def wrap(model):
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        model.register_comm_hook(None, hook)
        return model

    return gradients(wrap)


def uneven_inputs(group, counts_everyone):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(4, 2), process_group=group, find_unused_parameters=True
    )
    with model.join(divide_by_initial_world_size=counts_everyone):
        for _ in range(1 + rank):
            model(numbers(2, 4)).sum().backward()
    if rank < size - 1:  # Only the rank with the most inputs has the last gradient.
        return None
    return model.module.weight.grad


def results(group):
    return [
        *collectives(group, False),
        *collectives(group, True),
        messages(group),
        tagged_messages(group),
        from_anyone(group),
        methods(group),
        sparse_gradient(group),
        with_hook(group),
        uneven_inputs(group, True),
        uneven_inputs(group, False),
        gradients(lambda m: torch.nn.parallel.DistributedDataParallel(m, process_group=group)),
        gradients(lambda m: fully_shard(m, mesh=DeviceMesh.from_group(group, "cpu"))),
    ]


gloo = dist.new_group(backend="gloo")
torch.testing.assert_close(results(dist.group.WORLD), results(gloo))


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace == "c10d":
            seen.append(operator)
        return operator(*arguments, **(named or {}))


def observed(group):
    """Under a mode, the calls go through PyTorch's operators."""
    with Operators():
        return [*collectives(group, True), from_anyone(group), with_hook(group)]


seen = []
ours = observed(dist.group.WORLD)
seen_on_ours, seen = set(seen), []
torch.testing.assert_close(ours, observed(gloo))
assert seen_on_ours == set(seen) - {torch.ops.c10d.barrier.default}

pair = dist.new_group([0, size - 1])
if rank in (0, size - 1):
    dist.all_reduce(x := numbers(1), dist.ReduceOp.AVG, pair)
    assert x == (size - 1) / 2
    assert dist.get_backend(pair) == "oarlock"

# A recv that is held back for its waiter starts in time for a sender that needs it first.
store = oarlock.Store()
receiving = [dist.irecv(torch.empty(200_000), before) for _ in range(20)]
for number in range(20):
    dist.send(torch.full((200_000,), float(number)), after)
for number, work in enumerate(receiving):
    work.wait()
    assert (work.result()[0][-1], work._source_rank()) == (number, before)


# Likewise a bucket of DDP's starts although a backward pass goes on. Rank 0's waits for the others.
def await_the_others(_):
    if rank == 0:
        store.get(f"rank {size - 1} has its gradients")


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
copied = numbers(1).requires_grad_().clone()
copied.register_hook(await_the_others)
model(copied * 1).backward()
store.set(f"rank {rank} has its gradients", "")
assert model.module.weight.grad.item() == pytest.approx((size - 1) / 2)

# The backend's messages are kept apart from those of the oarlock group behind it.
behind = dist.group.WORLD.group
sending = behind.send(numbers(1) + 777, after, wait=False)
dist.all_to_all(out := list(numbers(size).split(1)), list(numbers(size).split(1)))
assert torch.cat(out).tolist() == [rank + each for each in range(size)]
assert messages(dist.group.WORLD)[0][0] == before + 1
assert behind.recv(numbers(1), before) == before + 777
sending.wait()

# A call that only rank 0 has made is forgotten when the groups are formed anew.
dist.barrier()
store.set(f"past the barrier {rank}", "")
for each in range(size):
    store.get(f"past the barrier {each}")
if rank == 0:
    unfinished = [dist.all_reduce(numbers(1) - 1000, async_op=True) for _ in range(3)]
    unfinished.append(dist.irecv(numbers(1), before))
    drop_groups("is testing")
    store.set("dropped", "")
    for work in unfinished:
        with pytest.raises(oarlock.Error, match="rank 0 is testing"):
            work.wait()
store.get("dropped")
form_groups()
dist.all_reduce(x := numbers(1))
assert x == sum(range(size))
assert messages(dist.group.WORLD)[0][0] == before + 1

# Rank 0's arguments are invalid, and the other ranks are told.
extra = 0
error = oarlock.CollectiveMismatch
if rank == 0:
    extra = 1
    error = ValueError
for call in (
    lambda: dist.all_gather_single(numbers(size + extra), numbers(1)),
    lambda: dist.all_to_all_single(numbers(size), numbers(size), [1 + extra] * size),
):
    with pytest.raises(error):
        call()
dist.destroy_process_group()
del pair
gc.collect()
print("the same as on Gloo")
