"""gpu_torch.py FAULT: a stock PyTorch script, in which rank 1 goes wrong in the first attempt.

FAULT names one of the functions below. With `nothing`, the script goes on to train with FSDP.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

fault = sys.argv[1]
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(gpu)
timeout = None
if fault == "outwait_nccl":
    timeout = timedelta(seconds=10)
dist.init_process_group("nccl", device_id=gpu, timeout=timeout)


def nothing():
    pass


def raise_error():
    raise KeyError("label")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def leave():
    sys.exit()


def fill_memory():
    torch.empty(1 << 42, device=gpu)


def use_bad_label():
    nn.functional.cross_entropy(torch.ones(1, 2, device=gpu), torch.tensor([5], device=gpu))


def hang():
    time.sleep(1000)


def outwait_nccl():
    """PyTorch's watchdog then aborts rank 0, which has done nothing wrong."""
    time.sleep(1000)


def make_other_call():
    dist.all_reduce(torch.ones(1 << 20, device=gpu))
    torch.cuda.synchronize()


def new_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).to(gpu)


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    losses = []
    for step in range(40):
        if step == 5 and dist.get_rank() == 1 and is_first_attempt:
            globals()[fault]()
        x = torch.randn(32, 64, device=gpu)
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(x) - x[:, :1] - 3).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4, losses


train(nn.parallel.DistributedDataParallel(new_model()))
if fault == "nothing":
    train(fully_shard(new_model()))
dist.destroy_process_group()
print("trained")
