"""Checks every op's examples in both modes, the functions around the ops, and eager backward."""

import itertools
import math

import numpy as np
import pytest
from op_cases import CASES, OPS, assert_close, build, differentiable, draw, eager, run, weighted

import oarlock
from oarlock import train
from oarlock.graph.dispatch import apply
from oarlock.train import static
from oarlock.train.nn import functional

every_case = pytest.mark.parametrize(("op", "example"), CASES.values(), ids=CASES)


def test_every_op_has_an_example():
    assert all(op.examples for op in OPS.values())


@every_case
def test_gradients_equal_finite_differences(op, example):
    arrays = draw(example)
    _, *gradients = eager(op, example, arrays)
    # A cast to integers is the one example whose op has a gradient that its result does not need.
    assert (
        len(gradients) == len(differentiable(op, arrays)) or example.attrs.get("dtype") == "int32"
    )

    def loss():
        output = apply(op, *map(train.to_tensor, arrays), **example.attrs)
        return weighted(output).sum().item()

    for index, gradient in zip(differentiable(op, arrays), gradients, strict=False):
        for at in np.ndindex(gradient.shape):
            arrays[index][at] += 1e-6
            above = loss()
            arrays[index][at] -= 2e-6
            below = loss()
            arrays[index][at] += 1e-6
            assert gradient[at] == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7)


@every_case
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_program_equals_eager_mode(op, example, dtype):
    arrays = draw(example)
    for index, array in enumerate(arrays):
        if array.dtype == float:
            arrays[index] = array.astype(dtype)
    program, feed, fetches = build(op, example, arrays)
    results = run(program, feed, fetches)
    assert_close(results, eager(op, example, arrays))
    for fetch, result in zip(fetches, results, strict=True):
        declared = program.global_block().var(getattr(fetch, "name", fetch))
        assert declared.dtype == result.dtype
        for length, found in zip(declared.shape, result.shape, strict=True):
            assert length == found or (op.name, length) == ("nonzero", -1)


X = np.arange(24.0).reshape(2, 3, 4) - 7


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (lambda x: 2 - x / 4 + 3 * -x, None),
        (lambda x: x[1, ::-2, None, -1], None),
        (lambda x: x[..., 1:3], None),
        (lambda x: x[[1, 0, 1]], None),
        (lambda x: x[:, ::-1, [3, -4]], None),
        (lambda x: x[:, [0, 2], None, [3, 1]], None),
        (lambda x: x[x > 2], None),
        (lambda x: x[:, []], None),
        (lambda x: x.T, None),
        (lambda x: x @ np.ones(4), None),
        (lambda x: (x > 3) * x**2, None),
        (lambda x: x.reshape([-1, 4]), None),
        (lambda x: x.reshape([-1, 3, 2, 2]), None),
        (lambda x: x.reshape([0, 12]), lambda x: x.reshape(2, 12)),
        (lambda x: x.flatten(1), lambda x: x.reshape(2, 12)),
        (lambda x: x.unsqueeze([0, -1]).squeeze(0), lambda x: x[..., None]),
        (lambda x: x.split([1, -1], 2)[1], lambda x: x[..., 1:]),
        (lambda x: train.stack([x, x], 1), lambda x: np.stack([x, x], 1)),
        (lambda x: x.mean(), None),
        (lambda x: x.mean([0, 2], keepdim=True), lambda x: x.mean((0, 2), keepdims=True)),
        (lambda x: x.max(1) + x.min(1) + x.argmax(1), None),
        (lambda x: x.norm(1, 2), lambda x: np.abs(x).sum(2)),
        (lambda x: train.matmul(x, x, transpose_y=True), lambda x: x @ x.swapaxes(1, 2)),
        (lambda x: (x * 1000).sigmoid(), lambda x: (np.sign(x) + 1) / 2),
        (
            lambda x: functional.gelu(x / 2),
            lambda x: x / 4 * np.vectorize(math.erfc)(-x / 2 / math.sqrt(2)),
        ),
    ],
)
def test_functions_give_numpys_answers_in_both_modes(ours, numpys):
    """Where `numpys` is None, the same expression works on a NumPy array."""
    expected = [(numpys or ours)(X)]
    assert_close([ours(train.to_tensor(X)).numpy()], expected)
    program = static.Program()
    with static.program_guard(program):
        output = ours(static.data("x", [-1, 3, 4], "float64"))
    assert_close(run(program, {"x": X}, [output]), expected)


def test_dtypes_follow_paddle():
    integers = train.to_tensor([1, 2])
    floats = train.to_tensor([1.0, 2.0])
    for result in integers, integers + 1:
        assert result.dtype == "int64"
    for result in floats, integers * 0.5, integers / integers, floats * integers:
        assert result.dtype == "float32"
    assert (floats * np.float64(2)).dtype == "float32"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x @ x, ValueError, r"matmul cannot take the shapes \[2, 3\] and \[2, 3\]"),
        (lambda x: x + x.T, ValueError, "a length of 2 meets one of 3"),
        (lambda x: x.reshape([4, -1]), ValueError, "cannot become"),
        (lambda x: x.sum(2), ValueError, "no axis 2"),
        (lambda x: x[train.to_tensor([0, -1])], ValueError, "the id -1 is not among 0 to 1"),
        (lambda x: functional.cross_entropy(x, train.to_tensor([0, 3])), ValueError, "label 3"),
        (lambda x: functional.cross_entropy(x, train.to_tensor([0])), ValueError, "the shapes"),
        (lambda x: functional.relu(x.numpy()), TypeError, "to_tensor"),
        (lambda x: x.sum().backward(), oarlock.Error, "needs a gradient"),
        (lambda x: x[:, [0, 3]], ValueError, "the id 3 is not among 0 to 2"),
        (lambda x: x[[0, 1], [0, 1, 2]], ValueError, "gather cannot take the shapes"),
        (lambda x: x[True], IndexError, "True or False alone"),
        (lambda x: x[:, [0.5]], TypeError, "must be integers"),
        (lambda x: x[x.T > 0], IndexError, r"a mask of the shape \[3, 2\] does not fit \[2, 3\]"),
        (lambda x: x.__setitem__(0, [1, 2]), ValueError, r"\[2\] does not fit the items of \[3\]"),
        (lambda x: x.__setitem__([0], [1, 2]), ValueError, r"\[2\] does not fit"),
        (lambda x: x.astype("int64") % 0, ZeroDivisionError, "by zero"),
        (lambda x: x.astype("int64").scale(0.5), TypeError, "cast it to a float"),
        (lambda x: x.expand([4, 3]), ValueError, "cannot be expanded"),
        (lambda x: x.topk(4), ValueError, "length of 3, not 4"),
        (lambda x: x.clip(2, 1), ValueError, "min must be at most max"),
        (lambda x: train.where(x, x, x), TypeError, "holds bools"),
        (lambda x: train.add_n([x, x[:1]]), ValueError, "all of one shape"),
        (lambda x: functional.one_hot(x.astype("int64"), 1), ValueError, "the id 1 is not among"),
        (lambda x: functional.binary_cross_entropy(x * 2, x), ValueError, "with_logits"),
        (lambda x: functional.binary_cross_entropy(x, x[:, :1]), ValueError, "the shapes"),
        (lambda x: functional.dropout(x, mode="up"), ValueError, "mode must be"),
        (lambda x: train.nn.BatchNorm1D(2)(x), ValueError, r"axis 1 of \[2, 3\]"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(train.ones([2, 3]))


def test_backward_adds_up_and_frees_its_graph():
    x = train.to_tensor([1.0, 2.0], stop_gradient=False)
    y = x * x + x.detach() * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.tolist() == [6, 12]
    with pytest.raises(oarlock.Error, match="retain_graph"):
        y.backward()
    with train.no_grad():
        assert (x * x).stop_gradient


def test_an_assignment_without_gradients_writes_into_shared_memory():
    x = train.zeros([2, 3], "int64")
    alias = x.detach()
    x[0][1] = 5
    x[1] += 2
    x[x == 0] = -1
    x[[1], [-1]] = [7]
    assert alias.tolist() == [[-1, 5, -1], [2, 2, 7]]


def test_ops_before_an_assignment_keep_the_old_values_for_their_gradients():
    x = train.to_tensor([2.0, 3.0, 4.0], stop_gradient=False)
    y = x * 1
    squares = y * y
    y[0] = y[1] * y[2]
    y[1] = y[0] * y[0]
    (squares + y).backward()
    assert y.tolist() == [12, 144, 4]
    assert x.grad.tolist() == [4, 6 + 4 + 96, 8 + 3 + 72 + 1]

    filled = train.zeros([2])
    for position in range(2):
        filled[position] = x[position] * x[2]
    x.clear_grad()
    filled.backward()
    assert x.grad.tolist() == [4, 4, 5]


def test_of_values_for_one_position_only_the_last_counts():
    values = train.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    y = train.zeros([2])
    y[[0, 1, 0]] = values
    y.backward()
    assert (y.tolist(), values.grad.tolist()) == ([3, 2], [0, 1, 1])


def test_a_probability_of_zero_gives_a_finite_loss():
    logits = train.to_tensor([[0.0, 500.0]], stop_gradient=False)
    label = train.to_tensor([0])
    loss = functional.cross_entropy(functional.softmax(logits), label, use_softmax=False)
    loss.backward()
    assert loss.item() == pytest.approx(64)
    assert np.isfinite(logits.grad.numpy()).all()


def test_an_assignment_to_a_view_reaches_the_viewed_tensor():
    x = train.to_tensor([2.0, 3.0], stop_gradient=False)
    y = train.zeros([2, 3])
    last_row = y[1]
    y[0][1] = x[0]
    y.T[2] = x * x
    y.flatten()[[0]] = x[1]
    last_row[0] = 7
    assert y.tolist() == [[3, 2, 4], [7, 0, 9]]
    y.backward()
    assert x.grad.tolist() == [1 + 4, 6 + 1]


def test_backward_notices_that_an_assignment_has_overwritten_what_it_needs():
    x = train.to_tensor([2.0, 3.0], stop_gradient=False)
    ids = train.to_tensor([0, 0])
    factors = train.ones([2, 2])
    y = x.exp()
    products, sums, chosen = x * factors[0], x + factors, x[ids]
    factors.T[0] = 5
    ids[0] = x[0] - 1
    y.detach()[0] = 0
    for result in products, chosen, y:
        with pytest.raises(oarlock.Error, match="has since overwritten"):
            result.backward()
    (sums + x * factors).backward()
    assert x.grad.tolist() == [2 + 10, 2 + 2]


@every_case
def test_no_gradient_uses_overwritten_values(op, example):
    arrays = draw(example)
    _, *expected = eager(op, example, arrays)
    if not expected:
        return
    for position in range(len(arrays) + 1):
        train.seed(0)
        inputs = [train.to_tensor(array, stop_gradient=False) for array in arrays]
        output = apply(op, *inputs, **example.attrs)
        loss = weighted(output)
        [*inputs, output][position].detach()[...] = 0
        try:
            loss.backward()
        except oarlock.Error:
            continue
        assert_close([inputs[each].grad.numpy() for each in differentiable(op, inputs)], expected)


def test_an_assignment_that_would_lose_a_gradient_is_refused():
    weight = train.create_parameter([2, 2])
    with pytest.raises(oarlock.Error, match="no_grad"):
        weight[0] = 1
    with pytest.raises(oarlock.Error, match="no_grad"):
        weight.T[0][1] = 1
    with train.no_grad():
        weight[0] = 1
    assert weight[0].tolist() == [1, 1]
    with static.program_guard(static.Program()), pytest.raises(TypeError, match="setitem"):
        static.data("x", [2])[0] = 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_lookups_and_other_uses_of_a_table_add_up_in_any_order(order):
    table = train.create_parameter([3])
    # The second pass finds a gradient's array to write into, and the third a gradient to add to.
    for clears, expected in (True, [4, 2, 1]), (False, [4, 2, 1]), (False, [8, 4, 2]):
        terms = [table[[0, 0]].sum(), table[[0, 1]].sum(), (train.ones([2, 3]) * table).mean(0)]
        train.add_n([terms[each].sum() for each in order]).backward()
        assert table.grad.tolist() == expected
        if clears:
            table.clear_grad()


def test_a_long_chain_needs_no_recursion():
    y = x = train.to_tensor(1.0, stop_gradient=False)
    for _ in range(5000):
        y = y + x
    y.backward()
    assert x.grad.item() == 5001
