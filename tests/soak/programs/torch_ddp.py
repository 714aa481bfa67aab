"""Trains with PyTorch's DDP on Gloo. Each step adds 1 to every weight."""

import types

import steps
import torch
import torch.distributed as dist

import oarlock

torch.set_num_threads(1)
model = torch.nn.Linear(4, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)


def broadcast(value):
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def train(state):
    dist.init_process_group("gloo")
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    steps.begin()
    while (order := steps.next_order(broadcast)).name != "enough":
        if order.name in ("late", "sleep", "suspend", "mismatch"):
            x = torch.ones(4)
            if order.name == "mismatch" and steps.rank() == order.culprit:
                x = x.int()
            steps.run_at_own_place(order, "dist.all_reduce(x)", dist=dist, x=x)
        model.zero_grad()
        # The mean of these inputs over the ranks is 1.
        mine = (2 * steps.rank() + 1) / dist.get_world_size()
        parallel(torch.full((4,), mine, dtype=torch.float64)).backward()
        with torch.no_grad():
            model.weight += model.weight.grad
        steps.check((model.weight - state.step - 1).abs().max() < 1e-6, f"step {state.step}")
        steps.finish(state.step)
        state.step += 1


if steps.SETTINGS["recover"]:
    oarlock.recover(train, model=model, step=0)
else:
    train(types.SimpleNamespace(step=0))
dist.destroy_process_group()
