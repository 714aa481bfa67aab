"""Trains an MLP with DDP on Gloo and Adam, for a given time. The result counts the steps.

Usage: recovery_torch.py SECONDS KILL_EVERY [CHECKPOINT_EVERY]

All are seconds by the wall clock, from the job's first step. Ranks take turns to be killed, unless
KILL_EVERY is 0. Without CHECKPOINT_EVERY the script uses `oarlock.recover`. With it, the script is
an ordinary one that a launcher restarts, and 0 means that it saves nothing.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

SECONDS, KILL_EVERY, *CHECKPOINT_EVERY = map(float, sys.argv[1:])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
START = Path("start")

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
)
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
images, labels = torch.randn(64, 784), torch.randint(10, (64,))


def write(path: Path, text: str) -> None:
    Path(f"new-{RANK}").write_text(text)
    os.rename(f"new-{RANK}", path)


def kill_in_turn(start: float) -> None:
    """Kill this rank at its next turn. A turn that comes while the job is starting is left out."""
    for turn in range(round(SECONDS / KILL_EVERY)):
        pause = start + (turn + 0.5) * KILL_EVERY - time.monotonic()
        if (turn + 1) % SIZE == RANK and pause > 0:
            time.sleep(pause)
            write(Path(f"stamp-kill-{turn}"), str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)


def save(step: int) -> None:
    torch.save((model.state_dict(), optimizer.state_dict(), step), "new.pt")
    os.rename("new.pt", "checkpoint.pt")


def train(state: Any) -> None:
    # torchrun's store keeps the addresses from before a restart, so each one gets a prefix.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, _, _ = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    else:
        dist.init_process_group("gloo")
    if RANK == 0 and not START.exists():
        write(START, str(time.monotonic()))
    ddp = nn.parallel.DistributedDataParallel(model)
    start = float(START.read_text())
    if KILL_EVERY and not any(each.name == "killer" for each in threading.enumerate()):
        threading.Thread(target=kill_in_turn, args=[start], name="killer", daemon=True).start()
    first_step = state.step
    saved_at = time.monotonic()
    in_commits = 0.0
    # Rank 0 names the last step before it takes that step, so all ranks have seen the name by then.
    while not Path(f"last-{state.step}").exists():
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(images), labels).backward()
        optimizer.step()
        before = time.monotonic()
        state.step += 1
        now = time.monotonic()
        in_commits += now - before
        if first_step and state.step == first_step + 1:
            write(Path(f"stamp-{RANK}"), str(now))
        if RANK == 0 and any(CHECKPOINT_EVERY) and now > saved_at + CHECKPOINT_EVERY[0]:
            save(state.step)
            saved_at = now
        if RANK == 0 and now > start + SECONDS and not Path("result").exists():
            write(Path("result"), json.dumps([state.step, in_commits]))
            Path(f"last-{state.step + 1}").touch()


if CHECKPOINT_EVERY:
    step = 0
    if os.path.exists("checkpoint.pt"):
        weights, moments, step = torch.load("checkpoint.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    train(SimpleNamespace(step=step))
else:
    import oarlock

    oarlock.recover(train, model=model, optimizer=optimizer, step=0)
