"""A rank program that knows nothing of oarlock. It trains with one framework, and prints a result.

The first argument names the framework.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
DATA = [{"x": torch.randn(4), "labels": torch.randn(2)} for _ in range(16)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, labels):
        output = self.layers(x)
        return {"loss": nn.functional.mse_loss(output, labels), "logits": output}


def ddp(model):
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(DATA, 2, sampler=DistributedSampler(DATA)):
        optimizer.zero_grad()
        loss = wrapped(**batch)["loss"]
        loss.backward()
        optimizer.step()
    dist.all_reduce(loss.detach_())
    return loss.item()


def lightning(model):
    import lightning
    from lightning.fabric.utilities.distributed import _InfiniteBarrier

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True, batch_size=2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False
    )
    trainer.fit(Module(), DataLoader(DATA, 2), DataLoader(DATA, 2))
    with _InfiniteBarrier():  # Lightning waits in this while one rank prepares the data.
        return trainer.callback_metrics["loss"].item()


def accelerate(model):
    from accelerate import Accelerator
    from accelerate.utils import gather_object

    accelerator = Accelerator()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(DATA, 2, shuffle=True)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        optimizer.zero_grad()
        loss = wrapped(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    return accelerator.gather(loss).tolist(), gather_object([accelerator.process_index])


def transformers(model):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        learning_rate=0.1,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


model = Model()
untrained = nn.utils.parameters_to_vector(model.parameters()).tolist()
metric = globals()[sys.argv[1]](model)
trained = nn.utils.parameters_to_vector(model.parameters()).tolist()
assert trained != untrained
print("result", dist.get_world_size(), dist.get_backend(), metric, trained)
print("made by", type(dist.group.WORLD).__module__.partition(".")[0])
dist.barrier()
