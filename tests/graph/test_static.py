"""Programs, the Executor, several places, and sharding."""

import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT

import oarlock
from oarlock import train
from oarlock.graph.program import unique_name_guard
from oarlock.train import nn, static

RANKS = Path(__file__).parent.parent / "ranks"
X = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")


@pytest.fixture(autouse=True)
def main():
    program = static.Program()
    scope = static.scope_guard(static.Scope())
    with static.program_guard(program, static.Program()), unique_name_guard(), scope:
        yield program


def regression(stepper):
    x, unused = static.data("x", [-1, 3]), static.data("unused", [None, 3])
    y = static.fc(static.fc(x, 4, activation="tanh"), 1)
    loss = (y - 1).square().mean()
    stepper.minimize(loss)
    return y, loss, unused


def started():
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
    stepper = getattr(train.optimizer, name)(0.05, parameters=model.parameters())
    for expected in losses:
        (loss := (model(train.to_tensor(X)) - 1).square().mean()).backward()
        stepper.step()
        stepper.clear_grad()
        assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("places", [1, 3])
def test_places_share_a_batch_and_equal_one(main, places):
    y, loss, unused = regression(train.optimizer.Adam(0.05))
    compiled = static.CompiledProgram(main).with_data_parallel(
        loss.name, places=static.cpu_places(places)
    )
    fetches, results = [y, unused, *main.all_parameters(), loss], []
    for program in main, compiled:
        executor = started()
        results += [[executor.run(program, {"x": X, "unused": -X}, fetches) for _ in range(3)][-1]]
    assert results[1].pop().shape == (places,)
    for serial, parallel in zip(*results, strict=False):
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
    x, student, teacher = static.data("x", [-1, 3]), nn.Linear(3, 1), nn.Linear(3, 1)
    with train.no_grad():
        target = teacher(x)
    loss = student(x) - target
    with static.program_guard(clone := main.clone()):
        assert len(train.optimizer.SGD().minimize(loss)[1]) == 2
    assert ("sgd" in str(clone), "sgd" in str(main)) == (True, False)


def test_a_gradient_through_a_collective_is_refused():
    hidden = static.all_reduce(static.fc(static.data("x", [-1, 3]), 2, activation="tanh"))
    with pytest.raises(ValueError, match="no gradient passes through tanh_0"):
        static.append_backward(hidden.sum())


def test_a_clone_for_testing_neither_drops_nor_trains(main):
    y = nn.Dropout(0.5)(nn.Linear(3, 50)(static.data("x", [-1, 3])))
    train.optimizer.SGD(1).minimize(y)
    executor, test = started(), main.clone(for_test=True)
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
        x, y = static.data("x", [2], "float16"), static.data("y", [2], "float16")
        static.all_reduce([x, y][rank], "prod")
        rows = static.all_gather(static.broadcast(x * 1, src=1))
        feed = {"x": np.float16([2, 3]), "y": np.float16([4, 5])}
        print(*static.Executor().run(None, feed, [x, y, rows]), feed["x"])
    """
    job = sandbox.run(source)
    assert job.lines(0) == ["[ 8. 15.] [4. 5.] [2. 3. 2. 3.] [2. 3.]"]
    assert job.lines(1) == ["[2. 3.] [ 8. 15.] [2. 3. 2. 3.] [2. 3.]"]


def types(main, rank=0):
    part, _ = static.parallelize(main, static.default_startup_program(), rank)
    return [operator.type for operator in part.global_block().ops]


@pytest.mark.parametrize(
    ("axis", "shape", "expected"),
    [
        (None, [1], "c_allgather p_norm fill_constant p_norm_grad slice"),
        (0, [5, 6], "c_allgather p_norm fill_constant p_norm_grad slice"),
        (1, [4, 6], "p_norm fill_constant slice p_norm_grad"),
    ],
)
def test_only_an_axis_that_an_op_needs_whole_is_gathered(main, axis, shape, expected):
    x = static.shard_tensor(
        static.data("x", [4, 5, 6]), static.ProcessMesh([0, 1]), ["d0", None, None]
    )
    x.stop_gradient = False
    static.append_backward(loss := train.norm(x, 2, axis))
    assert loss.shape == shape
    assert types(main) == expected.split()


def test_data_parallelism_needs_only_sums(main):
    regression(train.optimizer.SGD())
    static.shard_tensor(main.global_block().var("x"), static.ProcessMesh([0, 1]), ["d0", None])
    assert types(main).count("c_allreduce") == 2 + 4  # the loss's sum and count, and the gradients
    assert "c_allgather" not in types(main)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: static.ProcessMesh([0, 0]), "different ranks"),
        (lambda x: static.ProcessMesh([[0, 1]], ["a"]), "2 different dim_names"),
        (
            lambda x: static.shard_tensor(x, static.ProcessMesh([0, 1]), ["d0", "d0"]),
            "at most once",
        ),
        (lambda x: types(x.block.program), "nothing to shard"),
        (
            lambda x: types(static.shard_tensor(x, static.ProcessMesh([1, 2])).block.program),
            "not in",
        ),
    ],
)
def test_a_wrong_sharding_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(static.data("x", [2, 2]))


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("ranks", "each"), [(2, 100), *(pytest.param(n, 12, marks=pytest.mark.heavy) for n in (3, 4))]
)
def test_every_sharding_equals_the_serial_program(sandbox, ranks, each):
    job = sandbox.oarlock("launch", "-n", ranks, RANKS / "sharding.py", each)
    assert job.out.count("shardings equal the serial program") == ranks


def test_the_tensor_parallel_example_has_one_collective(sandbox):
    example = ROOT / "examples" / "tensor_parallel.py"
    assert sandbox.oarlock("launch", "-n", 2, example).out.count("= c_all") == 1
    assert "oarlock launch -n 2" in sandbox.popen([sys.executable, example]).finish(1).err
