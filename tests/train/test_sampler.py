"""Checks how DistributedBatchSampler shares samples among ranks, counts epochs and resumes."""

import itertools

import pytest

from oarlock.train.io import DistributedBatchSampler


def samplers(samples, ranks, batch_size, **options):
    """Return the sampler of each rank."""
    return [
        DistributedBatchSampler(range(samples), batch_size, ranks, rank, **options)
        for rank in range(ranks)
    ]


def batches(samples, ranks, batch_size, **options):
    """Return each rank's list of batches."""
    return [list(sampler) for sampler in samplers(samples, ranks, batch_size, **options)]


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def test_the_ranks_batches_make_up_those_of_one_process():
    (whole,) = batches(24, ranks=1, batch_size=6, shuffle=True)
    steps = zip(*batches(24, ranks=3, batch_size=2, shuffle=True), strict=True)
    assert [joined(step) for step in steps] == whole


def test_the_last_step_is_padded_or_uneven_or_dropped():
    assert batches(10, 3, 3) == [[[0, 1, 2], [9]], [[3, 4, 5], [0]], [[6, 7, 8], [1]]]
    assert batches(10, 3, 3, pad=False) == [[[0, 1, 2], [9]], [[3, 4, 5]], [[6, 7, 8]]]
    assert batches(10, 3, 3, drop_last=True) == [[[0, 1, 2]], [[3, 4, 5]], [[6, 7, 8]]]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_sampler_goes_on_with_another_number_of_ranks(ranks):
    seen = []
    before = samplers(18, ranks=2, batch_size=2, shuffle=True, pad=False)
    for sampler in before:
        seen += joined(itertools.islice(sampler, 2))
    for sampler in samplers(18, ranks, batch_size=2, shuffle=True, pad=False):
        sampler.set_state_dict(before[0].state_dict())
        seen += joined(sampler)
    assert sorted(seen) == list(range(18))


def test_a_pass_that_is_left_early_is_an_epoch_too():
    left_early = DistributedBatchSampler(range(20), 4, shuffle=True)
    completed = DistributedBatchSampler(range(20), 4, shuffle=True)
    for _ in range(3):
        first_batch, *_ = completed
        assert next(iter(left_early)) == first_batch
