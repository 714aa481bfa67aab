"""train_step.py FAMILY BATCH WIDTH...: a data-parallel Adam step's microseconds, and peak MB."""

import itertools
import json
import resource
import statistics
import sys
import timeit

family, batch, *widths = sys.argv[1], *map(int, sys.argv[2:])
if family == "torch":
    import torch as framework

    framework.distributed.init_process_group("gloo")
    wrap, rank = framework.nn.parallel.DistributedDataParallel, framework.distributed.get_rank()
elif family == "paddle":
    import paddle as framework

    framework.distributed.init_parallel_env()
    wrap, rank = framework.DataParallel, framework.distributed.get_rank()
else:
    import oarlock
    from oarlock import train as framework

    wrap, rank = framework.DataParallel, oarlock.init().rank


def megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


loaded, nn = megabytes(), framework.nn
layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
model, loss_of = wrap(nn.Sequential(*layers[:-1])), nn.MSELoss()
if family == "torch":
    adam = framework.optim.Adam(model.parameters())
    clear = adam.zero_grad
else:
    adam = framework.optimizer.Adam(parameters=model.parameters())
    clear = adam.clear_grad
inputs, targets = framework.randn([batch, widths[0]]), framework.randn([batch, widths[-1]])


def step():
    loss_of(model(inputs), targets).backward()
    adam.step()
    clear()


number = 200 if max(widths) < 100 else 10
took = statistics.median(timeit.repeat(step, number=number, repeat=8)[1:]) / number
if rank == 0:
    with open("result", "w") as file:
        json.dump([1e6 * took, megabytes(), megabytes() - loaded], file)
if family != "oarlock":
    framework.distributed.barrier()
    framework.distributed.destroy_process_group()
