"""A rank program that uses the parts of PyTorch that build on a backend. It needs --replace-gloo.

Each check compares with what one process computes alone.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import oarlock

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
BATCHES = torch.randn(2, 4, 4)  # one for each rank


def train(model, batch, optimizer=None):
    """Take two steps, and return what the model then makes of the first batch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(BATCHES[0])


TRAINED = train(copy.deepcopy(MODEL), BATCHES)


def compiled_ddp(rank):
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(MODEL))
    assert_close(train(torch.compile(model, backend="eager"), BATCHES[rank]), TRAINED)


def compiled_collectives(rank):
    def total(x):
        dist.all_reduce(x := x * 2)
        return functional.all_gather_single(x + rank, 0, dist.group.WORLD) + 1

    def with_graph_break(x):
        dist.all_reduce(x := x * 2, async_op=True).wait()
        return x + 1

    whole = torch.compile(total, backend="aot_eager", fullgraph=True)
    assert whole(torch.ones(1)).tolist() == [5, 6]
    assert torch.compile(with_graph_break, backend="eager")(torch.ones(1)) == 5


def operators(rank):
    """Compilers and tracers call these, and not the group's methods."""
    mine = torch.tensor([rank + 1.0])
    name = dist.group.WORLD.group_name
    out = torch.ops._c10d_functional.all_gather_into_tensor_out(mine, 2, name, out=torch.empty(2))
    assert functional.wait_tensor(out).tolist() == [1, 2]
    with CommDebugMode() as mode:
        dist.all_reduce(mine)
        dist.all_gather_single(out, mine)
    assert (mode.get_total_counts(), out.tolist()) == (2, [3, 3])
    pending = functional.all_reduce(mine, "sum", dist.group.WORLD)  # This is a subclass of Tensor.
    dist.all_reduce(pending)
    assert pending.tolist() == [12]


def distributed_tensors(rank):
    mesh = init_device_mesh("cpu", (2,))
    a = distribute_tensor(BATCHES[0], mesh, [Shard(1)])
    b = distribute_tensor(BATCHES[1], mesh, [Shard(0)])
    product = (a @ b).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert_close(product.full_tensor(), BATCHES[0] @ BATCHES[1])


def checkpoints(rank):
    def blank():
        return fully_shard(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)))

    weights = [MODEL.state_dict(), {}][rank]
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(first := blank(), weights, options=options)
    folder = dist.get_backend()
    checkpoint.async_save(first.state_dict(), checkpoint_id=folder).result()
    checkpoint.load((second := blank()).state_dict(), checkpoint_id=folder)
    assert_close(train(second, BATCHES[rank]), TRAINED)


def resizing(rank):
    for call in dist.all_reduce, oarlock.init().all_reduce:
        for dtype in torch.float32, torch.bfloat16:
            call(x := torch.ones(2, dtype=dtype))
            assert x.resize_(1000)[0] == 2
    model = FullyShardedDataParallel(copy.deepcopy(MODEL), device_id=torch.device("cpu"))
    assert_close(train(model, BATCHES[rank]), TRAINED)


def sharded_optimizer(rank):
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(MODEL))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    assert_close(train(model, BATCHES[rank], optimizer), TRAINED)


def pipeline(rank):
    alone = copy.deepcopy(MODEL)
    nn.functional.mse_loss(alone(BATCHES[0]), BATCHES[1]).backward()
    model = copy.deepcopy(MODEL)
    stage = PipelineStage([model[:2], model[2:]][rank], rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    if rank == 0:
        schedule.step(BATCHES[0])
    else:
        schedule.step(target=BATCHES[1])
    assert_close(model[2 * rank].weight.grad, alone[2 * rank].weight.grad)


def profiler(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.broadcast(torch.ones(2, 3), 0)
        model(BATCHES[0]).sum().backward()
        with pytest.raises(RuntimeError, match="integers"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)
    prefix = f"{dist.get_backend()}:"
    events = [each for each in profile.events() if each.name.startswith(prefix)]
    seen = [(each.name.removeprefix(prefix), each.input_shapes) for each in events]
    assert seen == [("broadcast", [[2, 3]]), ("all_reduce", [[5]]), ("all_reduce", [[1]])]


for backend in "oarlock", "gloo":
    dist.init_process_group(backend)
    for check in (
        compiled_ddp,
        compiled_collectives,
        operators,
        distributed_tensors,
        checkpoints,
        resizing,
        sharded_optimizer,
        pipeline,
        profiler,
    ):
        check(dist.get_rank())
    print("all works on", type(dist.group.WORLD).__name__)
    dist.barrier()
    dist.destroy_process_group()
    torch.compiler.reset()
