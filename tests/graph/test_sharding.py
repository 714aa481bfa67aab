"""Checks which collectives sharding adds, and that sharded programs equal the serial ones."""

import sys

import pytest
from harness import ROOT

from oarlock import train
from oarlock.train import static

RANKS = ROOT / "tests" / "ranks"
SQUARE = static.ProcessMesh([[0, 1], [2, 3]])


@pytest.fixture(autouse=True)
def main():
    """Give each test its own default programs, and yield the main one."""
    program = static.Program()
    with static.program_guard(program, static.Program()):
        yield program


def op_types(main):
    """Return the names of the ops in rank 0's part of a program."""
    part, _ = static.parallelize(main, static.default_startup_program(), rank=0)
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
    x = static.data("x", [4, 5, 6])
    static.shard_tensor(x, static.ProcessMesh([0, 1]), ["d0", None, None])
    x.stop_gradient = False
    loss = train.norm(x, 2, axis)
    static.append_backward(loss)
    assert loss.shape == shape
    assert op_types(main) == expected.split()


def test_reshard_gathers_and_cuts_in_both_passes(main):
    x = static.data("x", [4, 6])
    assert x.placements is None
    static.shard_tensor(x, SQUARE, [static.Replicate(), static.Shard(0)])
    x.stop_gradient = False
    assert str(x.annotation) == "split as [d1, -]"
    y = static.reshard(x, SQUARE, [static.Replicate(), static.Shard(-1)])
    assert x.placements == [static.Replicate(), static.Shard(0)]
    assert y.exp().placements == [static.Replicate(), static.Shard(1)]
    assert y.process_mesh == SQUARE
    static.append_backward(y)
    assert op_types(main)[:3] == ["c_allgather", "slice", "assign"]
    assert main.global_block().var("x@GRAD").placements == x.placements


def test_data_parallelism_needs_only_sums(main):
    x = static.shard_tensor(static.data("x", [-1, 3]), static.ProcessMesh([0, 1]), ["d0", None])
    y = static.fc(static.fc(x, 4, activation="tanh"), 1)
    train.optimizer.SGD().minimize((y - 1).square().mean())
    # The mean needs its sum and its count added up, and there are four parameters.
    assert op_types(main).count("c_allreduce") == 2 + 4
    assert "c_allgather" not in op_types(main)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: static.ProcessMesh([0, 0]), "different ranks"),
        (lambda x: static.ProcessMesh([[0, 1]], ["a"]), "2 different dim_names"),
        (
            lambda x: static.shard_tensor(x, static.ProcessMesh([0, 1]), ["d0", "d0"]),
            "at most once",
        ),
        (lambda x: static.reshard(x, SQUARE, [static.Shard(2)]), "no axis"),
        (lambda x: static.reshard(x, SQUARE, [static.Shard(0), static.Shard(-2)]), "only one"),
        (lambda x: static.reshard(x, SQUARE, [static.Replicate()] * 2 + [static.Shard(0)]), "more"),
        (lambda x: op_types(x.block.program), "nothing to shard"),
        (
            lambda x: op_types(static.shard_tensor(x, static.ProcessMesh([1, 2])).block.program),
            "not in",
        ),
    ],
)
def test_a_wrong_sharding_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(static.data("x", [2, 2]))


@pytest.mark.parametrize(
    ("ranks", "shardings_per_case"),
    [
        (2, 2),
        pytest.param(4, 2, marks=pytest.mark.heavy),
        pytest.param(2, 100, marks=pytest.mark.slow),
        pytest.param(3, 12, marks=pytest.mark.slow),
        pytest.param(4, 12, marks=pytest.mark.slow),
    ],
)
@pytest.mark.timeout(300)
def test_every_sharding_equals_the_serial_program(sandbox, ranks, shardings_per_case):
    flags = "-n", ranks, "--preload=oarlock.train"
    job = sandbox.oarlock("launch", *flags, RANKS / "sharding.py", shardings_per_case)
    assert job.out.count("shardings equal the serial program") == ranks


def test_the_tensor_parallel_example_has_one_collective(sandbox):
    example = ROOT / "examples" / "tensor_parallel.py"
    assert sandbox.oarlock("launch", "-n", 2, example).out.count("= c_all") == 1
    assert "oarlock launch -n 2" in sandbox.popen([sys.executable, example]).finish(1).err
