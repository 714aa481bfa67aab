"""Checks the optimizers: their kernels, their options, and which parameters a step changes."""

import copy

import numpy as np
import pytest

from oarlock import train
from oarlock.kernels import fused
from oarlock.train import nn, static
from oarlock.train.regularizer import L1Decay, L2Decay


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


def ones(count):
    return [train.create_parameter([2], attr=nn.initializer.Constant(1)) for _ in range(count)]


def test_clipping_comes_before_the_regularizer_and_spares_a_parameter_on_request():
    clipped, spared = ones(2)
    spared.need_clip = False
    spared.optimize_attr["learning_rate"] = 0.5
    sgd = train.optimizer.SGD(1, [clipped, spared], L1Decay(0.1), nn.ClipGradByGlobalNorm(1))
    ((clipped + spared) * train.to_tensor([3.0, 4.0])).sum().backward()
    sgd.step()
    assert clipped.tolist() == pytest.approx([0.3, 0.1], abs=1e-6)
    assert spared.tolist() == pytest.approx([-0.55, -1.05])


@pytest.mark.parametrize(
    "clip", [nn.ClipGradByValue(0.1), nn.ClipGradByNorm(0.2), nn.ClipGradByGlobalNorm(0.3)]
)
def test_a_program_with_a_sparse_table_steps_as_eager_mode_does(clip):
    def build():
        first_rows = nn.initializer.Assign(np.arange(6, dtype="float32").reshape(3, 2))
        attr = train.ParamAttr(None, first_rows, 0.5, L2Decay(0.1))
        rows = nn.Embedding(3, 2, sparse=True, weight_attr=attr)
        (scale,) = ones(1)
        schedule = train.optimizer.lr.ExponentialDecay(0.5, 0.5)
        options = {"grad_clip": clip, "initial_accumulator_value": 0.1}
        adagrad = train.optimizer.Adagrad(schedule, parameters=[rows.weight, scale], **options)
        return lambda ids: (rows(ids) * scale).square().mean(), adagrad, schedule

    ids = np.array([0, 1, 2, 1])
    model, adagrad, schedule = build()
    expected = []
    for _ in range(4):
        loss = model(train.to_tensor(ids))
        loss.backward()
        adagrad.step()
        adagrad.clear_grad()
        schedule.step()
        expected.append(loss.item())

    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        model, adagrad, schedule = build()
        loss = model(static.data("ids", [-1], "int64"))
        adagrad.minimize(loss)
        static.Executor().run(startup)
        for value in expected:
            assert static.Executor().run(main, {"ids": ids}, [loss])[0] == pytest.approx(value)
            schedule.step()
    assert adagrad.state_dict()["LR_Scheduler"]["last_epoch"] == 4


@pytest.mark.parametrize("no_decay", [None, 0.0])
def test_lazy_adam_leaves_the_rows_that_a_batch_does_not_use(no_decay):
    rows = nn.Embedding(3, 1, sparse=True, weight_attr=nn.initializer.Constant(0))
    options = {"weight_decay": no_decay, "lazy_mode": True}
    adam = train.optimizer.Adam(0.1, parameters=rows.parameters(), **options)
    for row in 0, 1:
        rows(train.to_tensor([row])).sum().backward()
        adam.step()
        adam.clear_grad()
    assert rows.weight.numpy().ravel() == pytest.approx([-0.1, -0.0744, 0], abs=1e-4)


def test_a_groups_weight_decay_replaces_the_optimizers_unless_it_is_none():
    parameters = ones(3)
    decays = 0, None, 0.5
    groups = [{"params": p, "weight_decay": d} for p, d in zip(parameters, decays, strict=True)]
    momentum = train.optimizer.Momentum(1, parameters=groups, weight_decay=L1Decay(0.25))
    (sum(parameters) * 0).sum().backward()
    momentum.step()
    assert [each.tolist()[0] for each in parameters] == [1, 0.75, 0.5]


def test_the_state_holds_the_schedule_but_need_not():
    parameters = ones(1)
    ahead = train.optimizer.SGD(train.optimizer.lr.StepDecay(1, 1, 0.5, last_epoch=1), parameters)
    fresh = train.optimizer.SGD(train.optimizer.lr.StepDecay(1, 1, 0.5), parameters)
    constant = train.optimizer.SGD(7, parameters)
    fresh.set_state_dict(constant.state_dict())
    assert fresh.get_lr() == 1
    for optimizer in fresh, constant:
        optimizer.set_state_dict(ahead.state_dict())
        assert optimizer.get_lr() == 0.25
    with pytest.raises(RuntimeError, match="a schedule sets this optimizer's rate"):
        fresh.set_lr(1)


def test_a_copied_parameter_keeps_its_options():
    attr = train.ParamAttr(learning_rate=2, regularizer=L2Decay(3), need_clip=False)
    copied = copy.deepcopy(nn.Linear(1, 1, attr)).weight
    assert copied.optimize_attr == {"learning_rate": 2}
    assert (copied.regularizer, copied.need_clip) == (L2Decay(3), False)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: train.optimizer.SGD(1, x[0]), "must be a list"),
        (lambda x: train.optimizer.SGD(1, [{"params": x, "lr": 1}]), "cannot set 'lr', only"),
        (lambda x: train.optimizer.SGD(1, [{"params": x}, {"params": x}]), "more than one"),
        (lambda x: train.optimizer.SGD(1, [{"weights": x}]), "under 'params'"),
        (lambda x: train.optimizer.SGD(1, x, grad_clip=1.0), "grad_clip is like"),
        (lambda x: train.optimizer.Adam(parameters=[{"params": x, "beta1": 1}]), "below 1"),
        (lambda x: train.optimizer.AdamW(parameters=x, weight_decay=L1Decay(1)), "is a number"),
        (lambda x: train.ParamAttr(regularizer=0.1), "an L1Decay or an L2Decay"),
        (lambda x: L2Decay(-1), "at least 0"),
        (lambda x: nn.ClipGradByNorm(0), "above 0"),
        (lambda x: train.optimizer.lr.PiecewiseDecay([1, 2], [1, 2]), "need 3 values"),
        (lambda x: train.optimizer.lr.MultiStepDecay(1, [2, 1]), "ascending"),
    ],
)
def test_bad_options_are_explained(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call(ones(1))
