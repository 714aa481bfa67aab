"""Checks layers, their parameters, initializers, and the defaults that follow Paddle."""

import numpy as np
import pytest

from oarlock import train
from oarlock.train import nn
from oarlock.train.sparse.table import make_kind


def test_a_weight_that_is_used_twice_gets_both_gradients_at_every_step():
    layer = nn.Linear(1, 1, nn.initializer.Constant(3))
    for _ in range(3):
        layer(layer(train.ones([1, 1]))).backward()
        assert layer.weight.grad.item() == 6
        layer.clear_gradients()


def test_layers_find_their_parameters_and_refuse_another_models_state():
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, nn.ReLU(), shared, ("head", nn.Linear(2, 1, bias_attr=False)))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "head.weight"]
    assert "(head): Linear(weight=[2, 1])" in repr(model)
    with pytest.raises(ValueError, match=r"lacks 0.bias; it has head.weight as \[2, 2\]"):
        model.set_state_dict({"0.weight": np.zeros((2, 2)), "head.weight": np.zeros((2, 2))})
    assert shared.weight.numpy().any()


def test_an_array_is_refused_as_a_weight_attr():
    with pytest.raises(TypeError, match=r"use nn\.initializer\.Assign"):
        nn.Linear(2, 2, np.ones((2, 2)))


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("Normal", 1),
        ("Uniform", 1 / 3),
        ("XavierNormal", 2 / 300),
        ("XavierUniform", 2 / 300),
        ("KaimingNormal", 2 / 100),
        ("KaimingUniform", 2 / 100),
    ],
)
def test_an_initializer_has_its_variance(name, variance):
    train.seed(0)
    weight = train.create_parameter([100, 200], "float64", attr=getattr(nn.initializer, name)())
    assert weight.dtype == "float64"
    assert weight.numpy().var() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_truncated_normal_is_a_normal_without_its_tails(sparse):
    initializer = nn.initializer.TruncatedNormal(mean=1, std=3, a=-2, b=2)
    train.seed(0)
    drawn = initializer((2000, 10), "float32").numpy()
    if sparse:
        kind = make_kind([2000, 10], "float32", initializer, bounded=True)
        drawn = kind.initial_rows(np.arange(2000), seed=0)
    normal = np.random.default_rng(0).normal(1, 3, 100_000)
    shares = np.linspace(0, 1, 11)
    expected = np.quantile(normal[np.abs(normal) <= 2], shares)
    assert np.quantile(drawn, shares) == pytest.approx(expected, abs=0.05)
    assert np.abs(drawn).max() <= 2


def test_defaults_follow_paddle(monkeypatch):
    train.seed(0)
    x = train.uniform([1000])
    assert 0 <= x.min().item() < 0.01
    assert nn.functional.gelu(x, "none").tolist() == nn.functional.gelu(x).tolist()
    # A weight with four axes gets a convolution's fan-in and fan-out.
    assert train.create_parameter([64, 32, 3, 3]).numpy().std() == pytest.approx(0.048, abs=0.002)
    monkeypatch.setenv("CPU_NUM", "3")
    assert len(train.static.cpu_places()) == 3
