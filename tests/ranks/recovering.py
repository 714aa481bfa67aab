"""Trains a small model with oarlock.train inside `oarlock.recover`, and prints a digest of it.

The digest is the same on all ranks, and depends only on the options and on the number of ranks,
however often the job is broken. Each rank has its own first weights, dropout masks and noise.

A fault such as `1:7:backward` kills rank 1 in step 7 just before its backward pass, once.
"""

import argparse
import hashlib
import os
import signal
import time

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--checkpoint", help="a file that is saved every 10 steps")
parser.add_argument("--late-call", action="store_true", help="all-reduce after the update too")
parser.add_argument("--fault", action="append", default=[], help="RANK:STEP:PLACE")
options = parser.parse_args()

first_rank = oarlock.ParallelEnv().rank
data = np.random.default_rng(0)
features = train.to_tensor(data.normal(size=(100, 8)), "float32")
labels = train.to_tensor(data.integers(4, size=100))

train.seed(first_rank)
width = options.width
model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 4))
optimizer = train.optimizer.Adam(0.01, parameters=model.parameters())
sampler = train.io.DistributedBatchSampler(range(100), 8, shuffle=True)
checkpoint = None
saved = {"step": 0}
if options.checkpoint:
    checkpoint = train.Checkpoint(options.checkpoint, model=model, adam=optimizer, sampler=sampler)
    saved = checkpoint.restore() or saved


def may_fail(step, place):
    fault = f"{os.environ.get('RANK')}:{step}:{place}"
    if fault in options.fault and not os.path.exists(f"fault-{fault}"):
        open(f"fault-{fault}", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


def run(state):
    group = oarlock.init()
    print(f"pid {os.getpid()} goes on from step {state.step} with {group.size} ranks")
    may_fail(state.step, "start")
    parallel = train.DataParallel(model)
    while state.step < options.steps:
        for batch in sampler:
            optimizer.set_lr(optimizer.get_lr() * 0.999)
            noise = 0.1 * train.randn([len(batch), 8])
            loss = nn.functional.cross_entropy(parallel(features[batch] + noise), labels[batch])
            time.sleep(options.pause)
            may_fail(state.step, "backward")
            loss.backward()
            may_fail(state.step, "update")
            optimizer.step()
            optimizer.clear_grad()
            if options.late_call:
                may_fail(state.step, "late")
                group.all_reduce(np.array(loss.item()))
            state.step += 1
            if checkpoint and state.step % 10 == 0:
                checkpoint.save(step=state.step)
            if state.step == options.steps:
                break
    may_fail(state.step, "end")
    digest = hashlib.sha256()
    for each in model.parameters():
        digest.update(each.numpy().tobytes())
    return digest.hexdigest()[:16]


digest = oarlock.recover(run, model=model, optimizer=optimizer, sampler=sampler, step=saved["step"])
print("digest", digest)
