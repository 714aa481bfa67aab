"""A batch norm's statistics change early in a step, and differ between the ranks."""

import pytest
from recovery_scripts import run

LAYER = """
    from oarlock import train as ot
    norm = ot.nn.BatchNorm1D(2)
    sgd = ot.optimizer.SGD(0.1, norm.parameters())
    def wrap_and_train(state):
        global model
        model = ot.DataParallel(norm)
        train(state)
    def step(state, group):
        model(ot.to_tensor(batch(state.step))).exp().backward()
        sgd.step()
        sgd.clear_grad()
    oarlock.recover(wrap_and_train, norm=norm, sgd=sgd, step=0)
    print([each.tolist() for each in norm.parameters()])
"""
PROGRAM = """
    from oarlock import fleet, train as ot
    ot.enable_static()
    fleet.init(is_collective=True)
    norm = ot.nn.BatchNorm1D(2)
    loss = norm(ot.static.data("x", [-1, 2])).exp().mean()
    fleet.distributed_optimizer(ot.optimizer.SGD(0.1)).minimize(loss)
    def start_and_train(state):
        if state.step == 0:
            ot.static.Executor().run(ot.static.default_startup_program())
        train(state)
    def step(state, group):
        ot.static.Executor().run(feed={"x": batch(state.step)})
    oarlock.recover(start_and_train, program=ot.static.default_main_program(), step=0)
    print([ot.static.global_scope()[each.name].tolist() for each in norm.parameters()])
"""
BATCH = """
    def batch(step):
        return np.random.default_rng([rank, step]).normal(size=(4, 2)).astype("float32")
"""


@pytest.mark.heavy
@pytest.mark.parametrize("source", [LAYER, PROGRAM], ids=["layer", "program"])
def test_a_survivor_ends_with_the_statistics_of_an_unbroken_job(sandbox, source):
    broken = run(sandbox, BATCH + source)
    assert broken.lines(0)[:2] == ["from 0", "from 3"], broken.err
    assert "warning" not in broken.err
    assert broken.lines(0)[-1] == run(sandbox, BATCH + source).lines(0)[-1]
