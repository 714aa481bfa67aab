"""Trains with DDP inside `oarlock.recover`, and prints sums of the final weights.

The model has dropout and running statistics, and the loop has a scheduler and a GradScaler. Faults
are given as in `recovering.py`.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import oarlock

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("backend")
parser.add_argument("--early", action="store_true", help="make the group before recover")
parser.add_argument("--late-call", action="store_true", help="all-reduce after the update too")
parser.add_argument("--accumulate", type=int, default=1, help="steps for each update")
parser.add_argument("--fault", action="append", default=[], help="RANK:STEP:PLACE")
options = parser.parse_args()
STEPS = 24

device = "cpu"
if options.backend == "nccl":
    device = "cuda"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
if options.early:
    dist.init_process_group(options.backend)
torch.manual_seed(int(os.environ["RANK"]))
layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1)
model = nn.Sequential(*layers).to(device, torch.float64)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
scaler = torch.amp.GradScaler(device, growth_interval=5)


def may_fail(step, place):
    fault = f"{os.environ['RANK']}:{step}:{place}"
    if fault in options.fault and not os.path.exists(f"fault-{fault}"):
        open(f"fault-{fault}", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


def train(state):
    print(f"pid {os.getpid()} goes on from step {state.step}")
    may_fail(state.step, "start")
    if not options.early:
        dist.init_process_group(options.backend)
    may_fail(state.step, "wrap")
    ddp = DistributedDataParallel(model)
    while state.step < STEPS:
        x = torch.randn(6, 8, dtype=torch.float64, device=device)
        loss = (ddp(x) - x.sum(1, keepdim=True)).square().mean()
        may_fail(state.step, "backward")
        scaler.scale(loss).backward()
        may_fail(state.step, "update")
        if (state.step + 1) % options.accumulate == 0:
            scaler.unscale_(optimizer)
            if options.late_call:
                may_fail(state.step, "unscaled")
                dist.barrier()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        if options.late_call:
            model.eval()
            may_fail(state.step, "late")
            dist.all_reduce(loss.detach())
            model.train()
        state.step += 1
    may_fail(state.step, "end")
    dist.destroy_process_group()


oarlock.recover(train, model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, step=0)
sums = [f"{each.abs().sum():.9f}" for each in model.parameters()]
print("digest", *sums, scaler.get_scale(), int(model[1].num_batches_tracked))
