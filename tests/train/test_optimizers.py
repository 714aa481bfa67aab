"""Checks the optimizers' kernels, and which parameters an eager step changes."""

import numpy as np
import pytest

from oarlock import train
from oarlock.kernels import fused
from oarlock.train import nn


@pytest.mark.parametrize("kind", fused.STATES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_c_step_equals_numpys(kind, dtype):
    start = np.random.default_rng(0).uniform(0.1, 1, (2 + fused.STATES[kind], 20_003)).astype(dtype)
    start[0, ::3] *= -1  # L1 regularization depends on the signs of the weights.
    start[0, ::7] = 0

    def arrays_after(step):
        arrays = start.copy()
        weights, gradients, *moments = arrays
        step(kind, weights, gradients, moments, fused.Scalars(0.1, 0.2, 0.9, 0.8, 0.7, 0.01, 0.3))
        return arrays

    assert fused._native()
    np.testing.assert_allclose(
        arrays_after(fused.step), arrays_after(fused.step_in_numpy), atol=10 * np.finfo(dtype).eps
    )


def test_a_step_is_one_pass_and_skips_what_has_no_gradient(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    adam = train.optimizer.Adam(parameters=model.parameters())
    sizes = []
    monkeypatch.setattr(fused, "step", lambda kind, weights, *_: sizes.append(weights.size))
    through_all_layers = model(train.ones([2]))
    without_the_middle_layer = model[2](model[0](train.ones([2])))
    for loss in through_all_layers, without_the_middle_layer:
        loss.backward()
        adam.step()
        adam.clear_grad(set_to_zero=False)
    assert sizes == [18, 6, 6]


@pytest.mark.parametrize(("option", "named"), [("parameters", "bias"), ("no_grad_set", "weight")])
def test_minimize_steps_only_the_parameters_that_it_is_given(option, named):
    layer = nn.Linear(1, 1, nn.initializer.Constant(2))
    loss = layer(train.ones([1]))
    loss.backward()
    sgd = train.optimizer.SGD(1, layer.parameters())
    sgd.minimize(loss, **{option: [getattr(layer, named)]})
    assert layer.weight.item() == 2
    assert layer.bias.item() == -1
