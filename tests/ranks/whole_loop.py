"""An ordinary training loop, with a loader, a schedule, clipping and a metric, under `recover`.

It prints a digest of the weights, which must not depend on the faults. The arguments are the kind
of loader, and then faults, which each happen once: `1:7` kills rank 1 in step 7, and `all:7` both.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import io, nn
from oarlock.train.optimizer import lr

kind, *faults = sys.argv[1:]
rank = oarlock.ParallelEnv().rank
Path(f"pid-{rank}").write_text(str(os.getpid()))
data = np.random.default_rng(0)
dataset = io.TensorDataset([data.normal(size=(40, 4)).astype("float32"), data.integers(3, size=40)])

train.seed(rank)
penalized = train.ParamAttr(learning_rate=0.5, regularizer=train.regularizer.L1Decay(0.01))
model = nn.Sequential(nn.Linear(4, 8, penalized), nn.ReLU(), nn.Linear(8, 3))
schedule = lr.LinearWarmup(lr.ExponentialDecay(0.1, 0.7), 2, 0.01, 0.1)
clip = nn.ClipGradByGlobalNorm(0.1)
optimizer = train.optimizer.Adagrad(schedule, parameters=model.parameters(), grad_clip=clip)
if kind == "distributed":
    sampler = io.DistributedBatchSampler(dataset, 5, shuffle=True)
    loader = io.DataLoader(dataset, batch_sampler=sampler, num_workers=1)
else:
    loader = io.DataLoader(dataset, batch_size=10, shuffle=True)
accuracy = train.metric.Accuracy()
parts = {"model": model, "optimizer": optimizer, "loader": loader, "accuracy": accuracy}
checkpoint = train.Checkpoint("saved", **parts)
saved = checkpoint.restore() or {"step": 0, "epoch": 0}


def is_due(fault):
    marker = Path(f"fault-{fault}")
    if fault not in faults or marker.exists():
        return False
    marker.touch()
    return True


def may_fail(step):
    if is_due(f"{rank}:{step}"):
        os.kill(os.getpid(), signal.SIGKILL)
    # One rank kills both. If each killed itself, a recovery could stop the slower one before that.
    if rank == 0 and is_due(f"all:{step}"):
        try:
            os.kill(int(Path("pid-1").read_text()), signal.SIGKILL)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def run(state):
    parallel = train.DataParallel(model)
    while state.epoch < 4:
        for x, labels in loader:
            logits = parallel(x)
            accuracy.update(accuracy.compute(logits, labels))
            may_fail(state.step)
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.clear_grad()
            state.step += 1
            if state.step % 3 == 0:
                checkpoint.save(step=state.step, epoch=state.epoch)
        schedule.step()
        state.epoch += 1


oarlock.recover(run, **parts, **saved)
weights = b"".join(each.numpy().tobytes() for each in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16], "accuracy", accuracy.accumulate())
