"""A rank program: DataParallel equals one process on the same global batch."""

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn, optimizer

group = oarlock.init()
rank, size = group.rank, group.size
OPTIMIZERS = [
    lambda p: optimizer.SGD(0.1, p, 0.01),
    lambda p: optimizer.Momentum(0.1, 0.9, p),
    lambda p: optimizer.Momentum(0.1, 0.9, p, use_nesterov=True),
    lambda p: optimizer.Adam(0.01, parameters=p),
    lambda p: optimizer.AdamW(0.01, parameters=p, weight_decay=0.5),
]


class Model(nn.Layer):
    def __init__(self, seed):
        super().__init__()
        train.seed(seed)
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.sometimes, self.never = nn.Linear(3, 3), nn.Linear(3, 3)
        self.scale = self.create_parameter([3], dtype="float64")

    def forward(self, step, of_rank):
        x = train.to_tensor(np.random.default_rng([step, of_rank]).normal(size=(5, 4)), "float32")
        y = self.trunk(x)
        y = self.sometimes(y) if of_rank == 0 and step else y
        return (y * self.scale - 1).square().mean()


def step_of(stepper, loss):
    loss.backward()
    stepper.step()
    stepper.clear_grad()


def pair(make, **options):
    """On the ranks, with the optimizer made first; and alone."""
    ours, alone = Model(seed=rank), Model(seed=0)
    stepper = make(ours.parameters())
    return train.DataParallel(ours, **options), stepper, alone, make(alone.parameters())


def assert_alike(ours, alone):
    for (name, got), wanted in zip(ours.state_dict().items(), alone.parameters(), strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=2e-5, err_msg=name)
        assert (group.all_gather(got.numpy()) == got.numpy()).all()
        assert (got.grad is None) == (wanted.grad is None)
    np.testing.assert_array_equal(ours._layers.never.weight.numpy(), Model(0).never.weight.numpy())


for make in OPTIMIZERS:
    for megabytes in 1, 1e-4:  # one bucket, and many
        ours, stepper, alone, reference = pair(
            make, comm_buffer_size=megabytes, last_comm_buffer_size=megabytes
        )
        for step in range(3):
            step_of(stepper, ours(step, rank))
            step_of(reference, sum(alone(step, each) for each in range(size)) / size)
        with ours.no_sync():
            ours(3, rank).backward()
        step_of(stepper, ours(0, rank))
        step_of(reference, sum(alone(s, each) for s in (3, 0) for each in range(size)) / size)
        assert_alike(ours, alone)

batches = [3, 5, 0][:size]
ours, stepper, alone, reference = pair(OPTIMIZERS[-1], last_comm_buffer_size=1e-4)
for _ in range(2):  # the second shows whether the optimizers had been brought into step
    with ours.join():
        for step in range(batches[rank]):
            step_of(stepper, ours(step, rank))
    for step in range(max(batches)):
        active = [each for each in range(size) if step < batches[each]]
        step_of(reference, sum(alone(step, each) for each in active) / len(active))
    assert_alike(ours, alone)
    batches.reverse()
print("the same as one process, on", train.get_device())
