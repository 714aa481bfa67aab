"""These tests use compat's `program_guard` without `enable_static`, for eager code and programs."""

import sys
import textwrap

START = """
import weakref, numpy as np, paddle
from paddle import nn, optimizer, static
from paddle.distributed.fleet import auto
main, startup = static.Program(), static.Program()
paddle.seed(3)
"""
MODEL = """
with static.program_guard(main, startup):
    table = nn.Embedding(9, 2, padding_idx=0)
    sparse = nn.Embedding(9, 2, padding_idx=0, sparse=True)
    frozen = nn.Linear(2, 2, weight_attr=paddle.ParamAttr(trainable=False))
    model = nn.Sequential(frozen, nn.BatchNorm1D(2), nn.Linear(2, 2))
    scale = paddle.to_tensor([1.0, 2.0]) * 2 + model[2].bias + paddle.randn([2])
    trainer = optimizer.Adam(0.1, parameters=[table.weight, sparse.weight, *model.parameters()])
with static.program_guard(main, startup):
    with paddle.no_grad():
        ids = static.data("ids", [3], "int64")
    loss = (model(table(ids) + sparse(ids)) * scale).square().mean()
    trainer.minimize(loss)
trainer.state_dict()
feed, fetches = {"ids": np.arange(3)}, [loss, table.weight, frozen.weight]
"""
CONSTANTS = """
with static.program_guard(main, startup):
    buffer = np.ones(2, "float32")
    ones = paddle.to_tensor(buffer)
    buffer[:] = 5
    again = paddle.to_tensor(ones)
    paddle.seed(4)
    noise = paddle.randn([2])
    first, second = (nn.Embedding(9, 2, sparse=True, weight_attr="shared") for _ in range(2))
    ids = static.data("ids", [3], "int64")
    loss = (first(ids) * second(ids + 1) * (ones + again + noise)).sum()
    optimizer.SGD(0.1).minimize(loss)
feed, fetches = {"ids": np.arange(3)}, [loss]
"""
WITHOUT_INPUTS = """
with static.program_guard(main, startup):
    weight = paddle.create_parameter([2], "float32")
    loss = weight.square().sum()
    {}
feed, fetches = None, [loss]
"""
RUN = """
static.Executor().run(startup)
for _ in range(3):
    print(static.Executor().run(main, feed, fetches))
with static.program_guard(static.Program()):
    print(paddle.in_dynamic_mode())
"""
PROGRAMS = [
    MODEL,
    CONSTANTS,
    WITHOUT_INPUTS.format("pass"),
    WITHOUT_INPUTS.format("static.append_backward(loss)"),
    WITHOUT_INPUTS.format(
        "loss = static.nn.sparse_embedding(paddle.to_tensor([7, 8]), [9, 2]).sum()"
    ),
    WITHOUT_INPUTS.format("optimizer.SGD(0.1).minimize(loss)"),
    WITHOUT_INPUTS.format("optimizer.SGD(0.1, parameters=[weight]).minimize(loss)"),
    WITHOUT_INPUTS.format("auto.shard_tensor(weight, auto.ProcessMesh([0]), [None])"),
]


def outputs(sandbox, *sources):
    """Run each source in a fork of one process, because a process changes its mode only once."""
    driver = f"""
        for source in {[textwrap.dedent(each) for each in sources]!r}:
            if os.fork() == 0:
                exec(source)
                print(end="---")
                break
            assert os.wait()[1] == 0
    """
    script = sandbox.script(START + textwrap.dedent(driver))
    job = sandbox.popen([sys.executable, "-m", "oarlock.compat", script]).finish(0)
    return job.out.split("---")[:-1]


def test_a_program_that_begins_eagerly_computes_what_it_does_in_static_mode(sandbox):
    sources = [each + RUN for each in PROGRAMS]
    printed = outputs(sandbox, *sources, *["paddle.enable_static()" + each for each in sources])
    assert printed[: len(sources)] == printed[len(sources) :]
    assert all(each.endswith("]\nFalse\n") for each in printed)


def test_eager_code_stays_eager_and_frees_its_tensors(sandbox):
    training = """
        with static.program_guard(main, startup), static.program_guard(main):
            layer = nn.Linear(1, 1, bias_attr=False, weight_attr=nn.initializer.Constant(1))
            trainer = optimizer.SGD(0.25, parameters=layer.parameters())
            loss = layer(paddle.ones([1])).sum()
            loss.backward()
            trainer.minimize(loss)
            total = paddle.zeros([])
            first = weakref.ref(total)
            for _ in range(2000):
                total = total + 1
            print(paddle.in_dynamic_mode(), layer.weight.item(), total.item(), first())
        print(main.list_vars(), startup.list_vars())
    """
    from_outside = """
        outside = paddle.ones([1])
        with static.program_guard(main, startup):
            doubled = outside * 2
            static.data("x", [1])
        print(doubled.item(), main.global_block().ops)
    """
    changed = """
        with static.program_guard(main, startup):
            mask = paddle.zeros([2])
            mask[:1][0] = 1
            loaded, trained = (paddle.create_parameter([1], "float32") for _ in range(2))
        loaded.set_value([5])
        trained.backward()
        static.data("x", [1])
        print(mask.tolist(), loaded.item(), trained.grad.item(), main.all_parameters())
    """
    assert outputs(sandbox, training, from_outside, changed) == [
        "True 0.75 2000.0 None\n[] []\n",
        "2.0 []\n",
        "[1.0, 0.0] 5.0 1.0 []\n",
    ]
