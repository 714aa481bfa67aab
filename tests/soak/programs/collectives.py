"""Makes collectives and sends messages, saves checkpoints, and resumes from them."""

import itertools

import calls
import numpy as np
import steps

import oarlock
from oarlock import train

calls.GROWTH = steps.SETTINGS["growth"]
group = oarlock.init(steps.SETTINGS["backend"], steps.LONG)
layer = train.nn.Linear(99, 99)
checkpoint = train.Checkpoint("checkpoint", layer=layer)
first = checkpoint.restore().get("step", 0)
steps.check(not first or (layer.weight.numpy() == first).all(), "a torn checkpoint")
steps.begin()
for step in itertools.count(first):
    if steps.next_order_in(group).name == "enough":
        break
    for function in calls.ALL:
        steps.check(function(group, step), f"{function.__name__} in step {step}")
    if step % 2:
        layer.weight.set_value(np.full((99, 99), step + 1, "float32"))
        checkpoint.save(step=step + 1)
    steps.finish(step)
