"""Roles, strategies, dumps and sparse tables, which need no second process."""

import copy
import os

import numpy as np
import pytest

import oarlock
from oarlock import fleet, train
from oarlock.train import nn, static
from oarlock.train.sparse.index import Index, distinct

SERVERS = {
    "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:1,[::1]:1",
    "PADDLE_TRAINERS_NUM": "3",
    "PADDLE_TRAINER_ID": "2",
    "TRAINING_ROLE": "TRAINER",
    "POD_IP": "::1",
    "PADDLE_PORT": "1",
}


pytestmark = pytest.mark.usefixtures("fresh_programs")


def run_startup():
    """Run the default startup program, and return the executor."""
    executor = static.Executor()
    executor.run(static.default_startup_program())
    return executor


def test_roles_come_from_the_variables():
    fleet.init()
    assert (fleet.is_first_worker(), fleet.worker_num(), fleet.server_num()) == (True, 1, 0)
    os.environ.update(SERVERS)
    fleet.init(fleet.PaddleCloudRoleMaker())
    assert (fleet.is_worker(), fleet.worker_index(), fleet.worker_num()) == (True, 2, 3)
    assert fleet.server_endpoints(to_string=True) == "127.0.0.1:1,[::1]:1"
    os.environ["TRAINING_ROLE"] = "PSERVER"
    fleet.init()
    assert (fleet.is_server(), fleet.is_first_worker(), fleet.server_index()) == (True, False, 1)
    with pytest.raises(oarlock.Error, match="is for a worker"):
        fleet.init_worker()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"PADDLE_TRAINERS_NUM": ""}, "PADDLE_TRAINERS_NUM is not"),
        ({"PADDLE_TRAINER_ID": "3"}, "PADDLE_TRAINER_ID is 3, and the job has 3"),
        ({"TRAINING_ROLE": "HETER_TRAINER"}, "expected TRAINER or PSERVER"),
        ({"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": "2"}, r"\[::1\]:2, which .* lacks"),
        ({"PADDLE_PSERVERS_IP_PORT_LIST": "a,b"}, "expected HOST:PORT"),
        ({"PADDLE_PSERVERS_IP_PORT_LIST": ""}, "--server-num, or pass is_collective=True"),
    ],
)
def test_bad_variables_are_named(changes, message):
    os.environ.update(SERVERS | changes)
    with pytest.raises(ValueError, match=message):
        fleet.init()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a_sync", 2, "True or False"),
        ("a_sync", "true", "True or False"),
        ("a_sync_configs", {"k_step": 1}, "did you mean k_steps"),
        ("a_sync_configs", {"launch_barrier": 0, "k_steps": 1.5}, "whole number"),
        ("a_sync_configs", {"k_steps": True}, "whole number"),
        ("a_sync_configs", [], "must be a dict"),
        ("trainer_desc_configs", {"dump_fields": "x"}, "list of names"),
        ("trainer_desc_configs", {"dump_fields_path": 3}, "text"),
        ("amp", True, "does not provide amp"),
        ("async_", True, "did you mean a_sync"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(name, value, message):
    strategy = fleet.DistributedStrategy()
    with pytest.raises((ValueError, AttributeError), match=message):
        setattr(strategy, name, value)
    assert repr(strategy) == "DistributedStrategy()"


def test_configs_merge_as_in_paddle():
    strategy = fleet.DistributedStrategy()
    strategy.a_sync_configs = {"k_steps": 5, "launch_barrier": 0}
    strategy.a_sync = 1
    assert strategy.a_sync is True
    assert strategy.a_sync_configs["launch_barrier"] is False
    assert strategy.a_sync_configs["k_steps"] == 0
    for name in "aba":
        strategy.trainer_desc_configs = {"dump_param": [name]}
    assert copy.deepcopy(strategy).trainer_desc_configs["dump_param"] == ["a", "b"]
    with pytest.raises(ValueError, match="no key"):
        strategy.a_sync_configs["steps"] = 1


def test_minimize_connects_to_nothing():
    os.environ.update(SERVERS)
    fleet.init()
    loss = static.fc(static.data("x", [-1, 2]), 1).mean()
    before = len(os.listdir("/proc/self/fd"))
    fleet.distributed_optimizer(train.optimizer.Adam()).minimize([loss])
    assert len(os.listdir("/proc/self/fd")) <= before
    options = loss.block.program._fleet_opt
    assert (options["mpi_size"], options["mpi_rank"], options["dump_fields"]) == (3, 2, [])
    with pytest.raises(oarlock.Error, match=r"call fleet.init_worker\(\) first"):
        run_startup().run(feed={"x": [[1, 2]]})


def test_dumps(tmp_path, capsys):
    fleet.init()
    w = train.create_parameter([2], name="w", attr=nn.initializer.Constant(1))
    loss = (static.data("x", [-1, 2]) * w).sum()
    strategy = fleet.DistributedStrategy()
    fields = {"dump_fields": ["x", "absent", loss.name, "w"], "dump_param": ["w", "w@GRAD"]}
    strategy.trainer_desc_configs = {"dump_fields_path": tmp_path / "out", **fields}
    fleet.distributed_optimizer(train.optimizer.SGD(0.5), strategy).minimize(loss)
    executor = run_startup()
    x = [[1, 2], [0.1, 4]]
    executor.run(feed={"x": x, "ins_id": ["a\tb\n\\", b"\xff"], "ins_content": ["\r", "é\u2028"]})
    executor.run(loss.block.program.clone(for_test=True), {"x": x, "ins_id": [1, 2]})
    with pytest.raises(ValueError, match="one item for each sample"):
        executor.run(feed={"x": x, "ins_id": ["a"]})
    executor.run(feed={"x": [[0, 2]]})
    assert (tmp_path / "out" / "part-000-00000").read_text("utf-8").splitlines() == [
        "a\\tb\\n\\\\\t\\r\tx:2,1.0,2.0",
        "\\udcff\té\\u2028\tx:2,0.1,4.0",
        "(0,w),0.45,-2.0",
        "(0,w@GRAD),1.1,6.0",
        "2\t\tx:2,0.0,2.0",
        "(1,w),0.45,-3.0",
        "(1,w@GRAD),0.0,2.0",
    ]
    first, second, third = capsys.readouterr().err.splitlines()
    assert "'absent' is not dumped" in first
    assert "'w' is not dumped: it belongs to no sample" in second
    assert "no row for each sample" in third


def test_the_index_agrees_with_a_dict():
    random = np.random.default_rng(0)
    index = Index()
    known = {}
    for size in [0, 1, 3, 50, 5000, 20, 40_000]:
        ids = distinct(random.integers(-40_000, 40_000, size) << random.choice([0, 32, 47], size))
        numbers = index.find(ids)
        assert numbers.tolist() == [known.get(id, -1) for id in ids.tolist()]
        new = ids[numbers < 0]
        known.update(zip(new.tolist(), index.add(new).tolist(), strict=True))
    assert index.find(np.array(list(known))).tolist() == list(range(len(known)))


def test_with_sgd_a_sparse_embedding_equals_a_dense_one():
    start = nn.initializer.Assign(np.random.default_rng(0).random((7, 3)))
    x = static.data("x", [-1, 2], "int64")
    outputs = []
    for sparse in False, True:
        layer = nn.Embedding(7, 3, padding_idx=-1, sparse=sparse, weight_attr=start)
        outputs.append(layer(x) * layer(x[:, ::-1]))  # The second ids follow the first pull.
    train.optimizer.SGD(0.1).minimize(outputs[0].sum() + outputs[1].sum())
    executor = run_startup()
    for step in range(4):
        feed = {"x": np.random.default_rng(step).integers(0, 7, (5, 2))}
        np.testing.assert_allclose(*executor.run(feed=feed, fetch_list=outputs), rtol=1e-5)
    assert str(x.block.program).count("pull_sparse(") == 1
    with pytest.raises(ValueError, match="the id 7 is not among 0 to 6"):
        executor.run(feed={"x": [[7, 0]]})


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [(nn.initializer.Normal(1, 2), 1, 2), (nn.initializer.Uniform(0, 6), 3, 3**0.5)],
)
def test_new_rows_follow_their_initializer(initializer, mean, deviation):
    x = static.data("x", [-1], "int64")
    found = static.sparse_embedding(x, [1, 4], param_attr=initializer)
    train.seed(0)
    (rows,) = run_startup().run(feed={"x": np.arange(20_000)}, fetch_list=[found])
    assert (rows.mean(), rows.std()) == pytest.approx((mean, deviation), abs=0.03)
    neighbours = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T)
    np.testing.assert_allclose(neighbours, np.eye(8), atol=0.03)


def test_a_program_with_a_table_is_saved_whole():
    rows = static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="table")
    train.optimizer.Adam(0.1).minimize(rows.square().sum())
    executor = run_startup()
    main = rows.block.program

    def run():
        return [executor.run(main, {"x": [n, 3]}, [rows])[0] for n in range(5)]

    run()
    static.save(main, "file")
    expected = run()
    run_startup()
    static.load(main, "file")
    np.testing.assert_array_equal(run(), expected)
    with pytest.raises(TypeError, match="cannot take the sparse table"):
        main.global_block().var("table").sum()
    with pytest.raises(ValueError, match="cannot come from its own rows"):
        static.sparse_embedding(rows.argmax(1), [9, 2], param_attr="table")
