"""Healthy runs of PyTorch, and of the libraries on top of it, get no word from oarlock.

Silence proves nothing if the job was not watched, so each test also looks for its calls in a trace.
tests/compat/test_replace_gloo.py does the same for shorter runs of Lightning and Transformers.
"""

import textwrap
from collections import Counter

import pytest
from harness import NEVER
from watching_scripts import bars

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

START = """\
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
torch.set_num_threads(1)
def layers(): return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
def inputs(): return torch.rand(4 + rank, 64)
"""


@pytest.fixture
def run_quietly(sandbox):
    """Return a function that runs a script, and counts the operations that all ranks have made."""
    pytest.importorskip("torch")

    def run(source, preload="torch._dynamo", n=2):
        flags = f"--preload={preload}", f"--warn-after={NEVER}", "--trace=trace.json"
        job = sandbox.run(START + textwrap.dedent(source), *flags, n=n)
        assert "oarlock:" not in job.out + job.err
        counts = [Counter(bar["name"] for bar in bars(sandbox.folder, rank)) for rank in range(n)]
        assert counts == counts[:1] * n
        return counts[0]

    return run


def test_ddp(run_quietly):
    source = """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        dist.init_process_group("gloo")

        in_buckets = DDP(layers(), bucket_cap_mb=0.01)
        for step in range(4):
            with in_buckets.no_sync():
                for _ in range(1 + rank): in_buckets(inputs()).sum().backward()
            in_buckets(inputs()).sum().backward()

        class Branches(nn.ModuleList):
            def forward(self, x, branch): return self[branch](x)
        branches = DDP(Branches(layers()), find_unused_parameters=True)
        for step in range(4): branches(inputs(), (rank + step) % 4).sum().backward()

        compressed = DDP(layers())
        compressed.register_comm_hook(None, default_hooks.fp16_compress_hook)
        for step in range(4): compressed(inputs()).sum().backward()
        dist.destroy_process_group()
    """
    # The first model has at least three buckets from its second step on.
    assert run_quietly(source, n=3)["all_reduce"] >= (1 + 3 * 3) + 2 * 4 + 4


@pytest.mark.slow
def test_compiled_ddp(run_quietly):
    source = """
        dist.init_process_group("gloo")
        model = torch.compile(DDP(layers()), backend="aot_eager")
        for step in range(4): model(inputs()).sum().backward()
        dist.destroy_process_group()
    """
    assert run_quietly(source)["all_reduce"] >= 4


def test_fsdp2_with_uneven_shards_and_a_checkpoint(run_quietly):
    source = """
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", (3,))
        model = layers()
        for module in *model, model: fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(3):
            model(inputs()).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        checkpoint.save(model.state_dict(), checkpoint_id="saved")
        dist.destroy_process_group()
    """
    assert run_quietly(source, "torch._dynamo,torch.distributed.fsdp", n=3)["all_gather"] >= 3 * 4


@pytest.mark.slow
def test_a_pipeline_whose_last_stage_is_always_late(run_quietly):
    source = """
        import time
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        dist.init_process_group("gloo")
        stage = PipelineStage(layers(), rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        for step in range(20):
            if rank == 0: schedule.step(torch.rand(4, 64))
            else: schedule.step(target=torch.rand(4, 64))
            if rank == 1: time.sleep(0.15)  # This stands for work, and orders nothing.
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    assert run_quietly(source, "torch.distributed.pipelining")["all_reduce"] >= 20


@pytest.mark.slow
def test_lightning(run_quietly):
    pytest.importorskip("lightning")
    source = """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = layers()
            def training_step(self, batch): return self.layers(batch).sum()
            def validation_step(self, batch):
                self.log("loss", self.layers(batch).sum(), sync_dist=True)
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.001)

        data = torch.utils.data.DataLoader(torch.rand(14, 64), batch_size=2)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
        trainer.fit(Model(), data, data)
    """
    assert run_quietly(source)["all_reduce"] >= 2 * 4


@pytest.mark.slow
def test_the_transformers_trainer(run_quietly):
    pytest.importorskip("transformers")
    source = """
        from transformers import Trainer, TrainingArguments

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = layers()
            def forward(self, x, labels):
                logits = self.layers(x)
                return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

        data = [{"x": torch.rand(64), "labels": number} for number in range(14)]
        arguments = TrainingArguments(
            "saved", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, logging_steps=1,
            per_device_train_batch_size=2, eval_strategy="epoch", save_strategy="epoch", report_to=[],
        )
        Trainer(Model(), arguments, train_dataset=data, eval_dataset=data).train()
    """
    assert run_quietly(source, "transformers.trainer")["all_reduce"] >= 2 * 4
