"""Makes PyTorch calls that oarlock should have something to say about, on Gloo or on NCCL.

Usage: torch_watching.py BACKEND late|mismatch|straggler|capture
"""

import os
import sys
import time

import torch
import torch.distributed as dist

backend, scenario = sys.argv[1:]
device = torch.device("cpu")
if backend == "nccl":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group(backend)
rank = dist.get_rank()


def all_reduce(dtype=torch.float32):
    x = torch.ones(4, dtype=dtype, device=device)
    dist.all_reduce(x)
    return x.tolist()  # This waits for the GPU.


all_reduce()
if scenario == "late":
    time.sleep(8 * rank)
    all_reduce()
elif scenario == "mismatch":
    all_reduce([torch.float32, torch.int32][rank])
elif scenario == "straggler":
    for _ in range(40):
        time.sleep(0.1 * rank)
        all_reduce()
elif scenario == "capture":
    # Reading the recorder must not spoil a graph that is captured while a call is unfinished.
    x = torch.ones(4, device=device)
    for _ in range(20):
        all_reduce()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x += 1
            time.sleep(0.1)
        graph.replay()
    assert x.tolist() == [21] * 4
    print("captured")
dist.destroy_process_group()
