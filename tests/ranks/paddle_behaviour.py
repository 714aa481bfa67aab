"""A rank program for Paddle and for compat, which must print the same lines on both.

Paddle splits eager tensors, and compat only a program's variables. So `own_parts` has two versions,
which both give each rank's own part of a value.
"""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

IS_COMPAT = paddle.Tensor.__module__.startswith("oarlock")


def show(*values):
    print("=", *values)


def own_parts(array, mesh, before, after):
    """Shard an array, reshard it, and return the placements and this rank's part of each."""
    if not IS_COMPAT:
        x = dist.shard_tensor(array, mesh, before)
        results = [x, dist.reshard(x, mesh, after)]
        return [(each.placements, each._local_value().numpy().tolist()) for each in results]
    from oarlock.train import static

    main = static.Program()
    with static.program_guard(main):
        x = dist.shard_tensor(array, mesh, before)
        results = [x, dist.reshard(x, mesh, after)]
    for each in results:
        each.persistable = True  # The scope then keeps this rank's part.
    scope = static.Scope()
    own_main, _ = static.parallelize(main, static.Program())
    for whole in static.Executor().run(own_main, fetch_list=results, scope=scope):
        np.testing.assert_array_equal(whole, array)
    return [(each.placements, scope[each.name].tolist()) for each in results]


def show_sharding():
    mesh = dist.ProcessMesh(np.arange(dist.get_world_size()).reshape(-1, 2).squeeze())
    choices = itertools.product([dist.Replicate(), dist.Shard(0), dist.Shard(1)], repeat=mesh.ndim)
    valid = [list(each) for each in choices if all(each.count(dist.Shard(n)) < 2 for n in (0, 1))]
    random = np.random.default_rng(0)
    for before, after in itertools.product(valid, valid):
        array = random.integers(100, size=2 * random.integers(1, 4, size=2)).astype("float32")
        # Paddle's CPU wheel lacks the all-to-all that moves a split from one axis to another.
        if mesh.ndim == 1 and before != after and dist.Replicate() not in before + after:
            continue
        show(own_parts(array, mesh, before, after))


def show_eager_sharding():
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["x"])
    inputs, first_values = np.random.default_rng(0).integers(4, size=(2, 4, 4)).astype("float32")
    layer = paddle.nn.Linear(4, 4, paddle.nn.initializer.Assign(first_values), bias_attr=False)
    layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
    trainer = paddle.optimizer.SGD(0.5, parameters=layer.parameters())
    x = dist.shard_tensor(paddle.to_tensor(inputs), mesh, [dist.Replicate()])
    y = dist.reshard(layer(x), mesh, [dist.Replicate()])
    (y * y).sum().backward()
    trainer.step()
    for each in x, y, layer.weight:
        show(each.placements, each.process_mesh == mesh, list(each.shape), each.stop_gradient)
        show(dist.reshard(each, mesh, [dist.Replicate()]).numpy().tolist())


def show_eager_details():
    show(paddle.__version__.split(".")[0], paddle.version.full_version == paddle.__version__)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    ]:
        x = paddle.to_tensor(np.ones(2, name))
        dtype = getattr(paddle, name)
        show(x.dtype, dtype, x.dtype == dtype, x.dtype != paddle.int32, {dtype: 1}[x.dtype])
        show(paddle.zeros([1], x.dtype).astype(x.dtype).numpy().dtype)
    layer = paddle.nn.Linear(1, 1)
    trainer = paddle.optimizer.SGD(parameters=layer.parameters())
    x = paddle.to_tensor([3.0], stop_gradient=False)
    for clear in layer.clear_gradients, trainer.clear_grad:
        (layer(x.detach()) + x).backward()
        kept = [layer.weight.grad, layer.weight.grad, x.grad]
        show([each.item() for each in kept])
        trainer.step()
        clear()
        x.clear_grad()
        show([each.item() for each in kept])


def show_program_guard():
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x = paddle.to_tensor([dist.get_rank()])
        dist.scatter(x, [x + 5 * n for n in range(dist.get_world_size())], src=0)
        show(paddle.in_dynamic_mode(), x.numpy())


dist.init_parallel_env()
if dist.get_world_size() == 1:
    show_eager_details()
else:
    show_program_guard()
    show_sharding()
    show_eager_sharding()
    dist.barrier()
