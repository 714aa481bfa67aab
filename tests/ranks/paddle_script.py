"""A script for Paddle, which trains with each optimizer and saves the weights to the given file."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn, optimizer


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8, padding_idx=0), nn.LayerNorm(8)
        self.attention = nn.Linear(8, 24, bias_attr=False)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LeakyReLU())
        self.head = nn.Linear(8, 11)

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = (
            each.reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])
            for each in paddle.split(self.attention(self.norm(x + 0.1 * paddle.arange(8.0))), 3, -1)
        )
        mixed = F.softmax(paddle.matmul(q, k, transpose_y=True) / 2) @ v
        x = x + mixed.transpose([0, 2, 1, 3]).flatten(2)
        x = paddle.concat([F.silu(x[..., :4]), F.sigmoid(x[..., 4:]).tanh()], -1)
        return self.head(x + self.mlp(x))


OPTIMIZERS = {
    "sgd": lambda p: optimizer.SGD(parameters=p),
    "sgd with decay": lambda p: optimizer.SGD(0.1, p, 0.05),
    "momentum": lambda p: optimizer.Momentum(0.05, parameters=p, weight_decay=0.05),
    "nesterov": lambda p: optimizer.Momentum(0.05, 0.8, p, True),
    "adam": lambda p: optimizer.Adam(parameters=p),
    "adam with decay": lambda p: optimizer.Adam(0.01, 0.8, 0.9, 1e-3, p, 0.05),
    "adamw": lambda p: optimizer.AdamW(0.01, parameters=p),
    "adamw on weights": lambda p: optimizer.AdamW(
        0.01, parameters=p, weight_decay=0.5, apply_decay_param_fun=lambda name: ".w_" in name
    ),
}

dist.init_parallel_env()
results = {}
for title, make in OPTIMIZERS.items():
    model, random = Block(), np.random.default_rng(0)
    for each in model.parameters():
        each.set_value(random.normal(0, 0.3, each.shape).astype("float32"))
    model = paddle.DataParallel(model)
    stepper = make(model.parameters())
    for _ in range(6):
        ids, labels = map(paddle.to_tensor, random.integers(11, size=(2, 2, 3, 5))[dist.get_rank()])
        logits = model(ids)
        loss = nn.CrossEntropyLoss(ignore_index=3)(logits, labels) + 0.01 * paddle.norm(logits)
        (loss + F.mse_loss(logits.max(-1), logits.mean(-1))).backward()
        stepper.step()
        stepper.clear_grad()
    results |= {f"{title}: {name}": each.numpy() for name, each in model.state_dict().items()}

EDGES = {
    "ties": lambda x: x.max() + paddle.maximum(x, x * 0).sum() + paddle.minimum(x * 0, x).sum(),
    "kink": lambda x: F.leaky_relu(x).sum([]) + x[[-1]].sum(),
    "ignored": lambda x: F.cross_entropy(x, paddle.to_tensor([1, -100])),
}
for title, function in EDGES.items():
    x = paddle.to_tensor([[0.0, 2.0], [2.0, -1.0]], stop_gradient=False)
    (loss := function(x)).backward()
    results |= {title: loss.numpy(), f"{title}: gradient": x.grad.numpy()}
results["padding"] = nn.Embedding(3, 2, padding_idx=1).weight.numpy()[1]
if dist.get_rank() == 0:
    np.savez(sys.argv[1], **results)
dist.barrier()
