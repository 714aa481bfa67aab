"""Time a data-parallel Adam step of an MLP, and measure the rank's memory.

Usage: train_step.py oarlock|torch|paddle BATCH WIDTH...

The result has the microseconds of one step (`step_us`), the peak memory (`peak_mb`), and how much
that peak grew after the framework was imported and initialised (`growth_mb`).
"""

import itertools
import json
import resource
import statistics
import sys
import timeit

library = sys.argv[1]
batch = int(sys.argv[2])
widths = [int(text) for text in sys.argv[3:]]

if library == "torch":
    import torch as framework

    framework.distributed.init_process_group("gloo")
    DataParallel = framework.nn.parallel.DistributedDataParallel
    rank = framework.distributed.get_rank()
elif library == "paddle":
    import paddle as framework

    framework.distributed.init_parallel_env()
    DataParallel = framework.DataParallel
    rank = framework.distributed.get_rank()
else:
    import oarlock
    from oarlock import train as framework

    DataParallel = framework.DataParallel
    rank = oarlock.init().rank


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


megabytes_after_imports = peak_megabytes()
nn = framework.nn
layers = []
for in_width, out_width in itertools.pairwise(widths):
    layers += [nn.Linear(in_width, out_width), nn.ReLU()]
model = DataParallel(nn.Sequential(*layers[:-1]))  # The last layer has no ReLU.
mse_loss = nn.MSELoss()
if library == "torch":
    adam = framework.optim.Adam(model.parameters())
    clear_gradients = adam.zero_grad
else:
    adam = framework.optimizer.Adam(parameters=model.parameters())
    clear_gradients = adam.clear_grad
inputs = framework.randn([batch, widths[0]])
targets = framework.randn([batch, widths[-1]])


def step():
    mse_loss(model(inputs), targets).backward()
    adam.step()
    clear_gradients()


steps_per_sample = 10
if max(widths) < 100:
    steps_per_sample = 200
_warm_up, *samples = timeit.repeat(step, number=steps_per_sample, repeat=8)
if rank == 0:
    result = {
        "step_us": 1e6 * statistics.median(samples) / steps_per_sample,
        "peak_mb": peak_megabytes(),
        "growth_mb": peak_megabytes() - megabytes_after_imports,
    }
    with open("result", "w") as file:
        json.dump(result, file)
if library != "oarlock":
    framework.distributed.barrier()
    framework.distributed.destroy_process_group()
