"""A rank program: DataParallel trains exactly as one process does on all ranks' batches.

Each rank trains two models: a wrapped one on its own batches, and a reference on everyone's.
"""

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn, optimizer

group = oarlock.init()
rank = group.rank
all_ranks = range(group.size)

OPTIMIZERS = [
    lambda parameters: optimizer.SGD(0.1, parameters, weight_decay=0.01),
    lambda parameters: optimizer.Momentum(0.1, 0.9, parameters),
    lambda parameters: optimizer.Momentum(0.1, 0.9, parameters, use_nesterov=True),
    lambda parameters: optimizer.Adam(0.01, parameters=parameters),
    lambda parameters: optimizer.AdamW(0.01, parameters=parameters, weight_decay=0.5),
    lambda parameters: optimizer.Adagrad(
        0.1, 0.01, parameters, train.regularizer.L1Decay(0.01), nn.ClipGradByGlobalNorm(0.1)
    ),
]


class Model(nn.Layer):
    """This model has two dtypes, a layer that only rank 0 uses, and a layer that no rank uses."""

    def __init__(self, seed):
        super().__init__()
        train.seed(seed)
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.sometimes = nn.Linear(3, 3)
        self.never = nn.Linear(3, 3)
        self.scale = self.create_parameter([3], dtype="float64")

    def forward(self, step, of_rank):
        """Return the loss on the batch that a rank has in a step."""
        batch = np.random.default_rng([step, of_rank]).normal(size=(5, 4))
        y = self.trunk(train.to_tensor(batch, "float32"))
        if of_rank == 0 and step > 0:
            y = self.sometimes(y)
        return (y * self.scale - 1).square().mean()


class Comparison:
    """Holds a wrapped model and a reference model, each with its optimizer."""

    def __init__(self, make_optimizer, **options):
        # The ranks start with different weights, and the optimizer is made before the wrapper.
        self.model = Model(seed=rank)
        self.optimizer = make_optimizer(self.model.parameters())
        self.wrapped = train.DataParallel(self.model, **options)
        self.reference = Model(seed=0)
        self.reference_optimizer = make_optimizer(self.reference.parameters())

    def step_wrapped(self, step):
        take_step(self.optimizer, self.wrapped(step, rank))

    def step_reference(self, steps, ranks):
        """Take one step on the batches of some steps, averaged over some ranks."""
        total = sum(self.reference(step, each) for step in steps for each in ranks)
        take_step(self.reference_optimizer, total / len(ranks))

    def assert_alike(self):
        pairs = zip(self.wrapped.state_dict().items(), self.reference.parameters(), strict=True)
        for (name, got), expected in pairs:
            np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=2e-5, err_msg=name)
            assert (group.all_gather(got.numpy()) == got.numpy()).all()
            assert (got.grad is None) == (expected.grad is None)
        untrained = Model(seed=0).never.weight
        np.testing.assert_array_equal(self.model.never.weight.numpy(), untrained.numpy())


def take_step(stepper, loss):
    loss.backward()
    stepper.step()
    stepper.clear_grad()


def check_steps_and_no_sync(make_optimizer, bucket_mib):
    both = Comparison(make_optimizer, comm_buffer_size=bucket_mib, last_comm_buffer_size=bucket_mib)
    for step in range(3):
        both.step_wrapped(step)
        both.step_reference([step], all_ranks)
    with both.wrapped.no_sync():
        both.wrapped(3, rank).backward()
    both.step_wrapped(0)
    both.step_reference([3, 0], all_ranks)
    both.assert_alike()


def check_join():
    both = Comparison(OPTIMIZERS[-1], last_comm_buffer_size=1e-4)
    steps_by_rank = [3, 5, 0][: group.size]
    # The second round shows whether the first has left the ranks' optimizers in the same state.
    for _ in range(2):
        with both.wrapped.join():
            for step in range(steps_by_rank[rank]):
                both.step_wrapped(step)
        for step in range(max(steps_by_rank)):
            active = [each for each in all_ranks if step < steps_by_rank[each]]
            both.step_reference([step], active)
        both.assert_alike()
        steps_by_rank.reverse()


for make_optimizer in OPTIMIZERS:
    check_steps_and_no_sync(make_optimizer, bucket_mib=1)  # This gives one bucket for each dtype.
    check_steps_and_no_sync(make_optimizer, bucket_mib=1e-4)  # This gives many buckets.
check_join()
print("the same as one process, on", train.get_device())
