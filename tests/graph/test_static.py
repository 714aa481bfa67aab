"""Checks static programs: building them, running them, several places, and collective ops."""

import numpy as np
import pytest

import oarlock
from oarlock import train
from oarlock.graph.program import unique_name_guard
from oarlock.train import nn, static

X = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")


@pytest.fixture(autouse=True)
def main():
    """Give each test its own default programs, scope and names, and yield the main program."""
    program = static.Program()
    scope = static.scope_guard(static.Scope())
    with static.program_guard(program, static.Program()), unique_name_guard(), scope:
        yield program


def regression(optimizer):
    """Build a small model with an optimizer. Return its output, its loss and an unused input."""
    x = static.data("x", [-1, 3])
    unused = static.data("unused", [None, 3])
    y = static.fc(static.fc(x, 4, activation="tanh"), 1)
    loss = (y - 1).square().mean()
    optimizer.minimize(loss)
    return y, loss, unused


def started():
    """Run the startup program with a fixed seed, and return an executor."""
    train.seed(0)
    static.Executor().run(static.default_startup_program())
    return static.Executor()


def test_a_program_prints_readably(main):
    train.optimizer.SGD().minimize(nn.Linear(3, 2, bias_attr=False)(static.data("x", [-1, 3])))
    assert str(main).splitlines() == [
        "linear_0.w_0: float32[3, 2] = parameter",
        "x: float32[-1, 3] = data",
        "linear_0.w_0_steps: int64[] = state",
        "matmul_0: float32[-1, 2] = matmul(x, linear_0.w_0)",
        "# backward",
        "matmul_0@GRAD: float32[-1, 2] = fill_any_like(matmul_0, value=1, dtype=float32)",
        "linear_0.w_0@GRAD: float32[3, 2] = matmul_grad(matmul_0@GRAD, matmul_0, x, linear_0.w_0)",
        "# optimize",
        "linear_0.w_0: float32[3, 2] = sgd(linear_0.w_0, linear_0.w_0@GRAD, linear_0.w_0_steps)",
    ]


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW"])
def test_a_program_trains_as_eager_mode_does(main, name):
    _, loss, _ = regression(getattr(train.optimizer, name)(0.05))
    executor = started()
    losses = [executor.run(main, {"x": X}, loss)[0] for _ in range(4)]

    train.disable_static()
    train.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = getattr(train.optimizer, name)(0.05, parameters=model.parameters())
    for expected in losses:
        loss = (model(train.to_tensor(X)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("places", [1, 3])
def test_several_places_give_the_results_of_one_place(main, places):
    y, loss, unused = regression(train.optimizer.Adam(0.05))
    compiled = static.CompiledProgram(main).with_data_parallel(
        loss.name, places=static.cpu_places(places)
    )
    fetches = [loss, y, unused, *main.all_parameters()]

    def third_step(program):
        executor = started()
        for _ in range(3):
            results = executor.run(program, {"x": X, "unused": -X}, fetches)
        return results

    _, *serial_results = third_step(main)
    losses, *parallel_results = third_step(compiled)
    assert losses.shape == (places,)
    for serial, parallel in zip(serial_results, parallel_results, strict=True):
        np.testing.assert_allclose(parallel, serial, atol=1e-5, strict=True)


def test_ops_on_gradients_come_after_the_average_and_not_in_a_test_clone(main):
    y = nn.Linear(3, 1, bias_attr=False)(static.data("x", [-1, 3]))
    ((weight, gradient),) = static.append_backward(y.mean())
    before = weight.T
    train.optimizer.SGD(1).apply_gradients([(weight, gradient * 0.5)])
    compiled = static.CompiledProgram(main).with_data_parallel(places=static.cpu_places(2))
    old, new = started().run(compiled, {"x": X}, [before, weight])
    np.testing.assert_allclose(old[0] - new[:, 0], X.mean(0) / 2, atol=1e-6)
    assert "scale(linear" not in str(main.clone(for_test=True))


def test_no_grad_holds_and_a_clone_can_be_trained_alone(main):
    x = static.data("x", [-1, 3])
    student = nn.Linear(3, 1)
    teacher = nn.Linear(3, 1)
    with train.no_grad():
        target = teacher(x)
    loss = student(x) - target
    clone = main.clone()
    with static.program_guard(clone):
        _, pairs = train.optimizer.SGD().minimize(loss)
    assert len(pairs) == 2  # These are the student's weight and bias.
    assert "sgd" in str(clone)
    assert "sgd" not in str(main)


def test_a_gradient_through_a_collective_is_refused():
    hidden = static.all_reduce(static.fc(static.data("x", [-1, 3]), 2, activation="tanh"))
    with pytest.raises(ValueError, match="no gradient passes through tanh_0"):
        static.append_backward(hidden.sum())


def test_a_refused_backward_pass_leaves_its_no_grad_set_trainable():
    layer = nn.Linear(3, 2)
    hidden = static.all_reduce(layer(static.data("x", [-1, 3])))
    with pytest.raises(ValueError, match="no gradient passes"):
        static.append_backward(hidden.sum(), no_grad_set=[layer.bias])
    assert not layer.bias.stop_gradient


def test_a_clone_for_testing_neither_drops_nor_trains(main):
    y = nn.Dropout(0.5)(nn.Linear(3, 50)(static.data("x", [-1, 3])))
    train.optimizer.SGD(1).minimize(y)
    executor = started()
    test = main.clone(for_test=True)
    first, second = (executor.run(test, {"x": X}, y)[0] for _ in range(2))
    assert first.all()
    assert (first == second).all()
    assert not executor.run(main, {"x": X}, y)[0].all()


@pytest.mark.parametrize(
    ("feed", "fetch", "error", "message"),
    [
        ({"x": X.T}, "x", ValueError, r"'x' must have the shape \[-1, 3\], not \[3, 7\]"),
        ({"x": X.astype(float)}, "x", TypeError, "must be float32, not float64"),
        ({}, "x", ValueError, r"lacks x: float32\[-1, 3\]"),
        ({"x": X, "unusd": X}, "x", ValueError, "did you mean unused"),
        ({"x": X}, "unused", ValueError, "lacks unused"),
        ({"x": X}, "y", ValueError, "no 'y' to fetch"),
    ],
)
def test_a_wrong_run_is_named_and_changes_nothing(main, feed, fetch, error, message):
    regression(train.optimizer.SGD())
    executor = started()
    with pytest.raises(error, match=message):
        executor.run(main, feed, fetch)
    assert static.global_scope()["linear_0.w_0_steps"] == 0


def test_the_startup_program_is_asked_for(main):
    regression(train.optimizer.SGD())
    with pytest.raises(oarlock.Error, match="run the startup program first"):
        static.Executor().run(main, {"x": X})


def test_collectives_are_ops_and_ranks_may_reduce_different_variables(sandbox):
    source = """
        import numpy as np
        from oarlock.train import static
        x = static.data("x", [2], "float16")
        y = static.data("y", [2], "float16")
        static.all_reduce([x, y][rank], "prod")
        rows = static.all_gather(static.broadcast(x * 1, src=1))
        feed = {"x": np.float16([2, 3]), "y": np.float16([4, 5])}
        print(*static.Executor().run(None, feed, [x, y, rows]), feed["x"])
    """
    job = sandbox.run(source)
    assert job.lines(0) == ["[ 8. 15.] [4. 5.] [2. 3. 2. 3.] [2. 3.]"]
    assert job.lines(1) == ["[2. 3.] [ 8. 15.] [2. 3. 2. 3.] [2. 3.]"]
