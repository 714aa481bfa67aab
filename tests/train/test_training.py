"""Layers, optimizers, DataParallel, the sampler and checkpoints."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from harness import ROOT

import oarlock
from oarlock import train
from oarlock.kernels import fused
from oarlock.train import nn
from oarlock.train.io import DistributedBatchSampler

HERE = Path(__file__).parent.parent


@pytest.mark.parametrize("kind", fused.STATES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_c_step_equals_numpys(kind, dtype):
    start = np.random.default_rng(0).uniform(0.1, 1, (2 + fused.STATES[kind], 20_003)).astype(dtype)
    scalars, results = fused.Scalars(0.1, 0.2, 0.9, 0.8, 0.7, 0.01), []
    assert fused._native()
    for step in fused.step, fused.step_in_numpy:
        results.append(arrays := start.copy())
        step(kind, arrays[0], arrays[1], arrays[2:], scalars)
    np.testing.assert_allclose(*results, atol=10 * np.finfo(dtype).eps)


def test_a_step_is_one_pass_and_skips_what_has_no_gradient(monkeypatch):
    model, sizes = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), []
    adam = train.optimizer.Adam(parameters=model.parameters())
    monkeypatch.setattr(fused, "step", lambda kind, weights, *_: sizes.append(weights.size))
    for loss in model(train.ones([2])), model[2](model[0](train.ones([2]))):
        loss.backward()
        adam.step()
        adam.clear_grad(set_to_zero=False)
    assert sizes == [18, 6, 6]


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


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_equal_one_process(sandbox, ranks):
    job = sandbox.oarlock("launch", "-n", ranks, HERE / "ranks" / "data_parallel.py")
    assert job.out.count("the same as one process") == ranks


WRAP = """
        from oarlock import train
        from oarlock.train import nn
"""


def test_buckets_leave_while_backward_still_runs(sandbox):
    source = """
        from oarlock.graph.dispatch import apply
        from oarlock.graph.table import Op
        first, last = nn.Linear(2, 2), nn.Linear(2, 1)
        model = train.DataParallel(nn.Sequential(first, last), last_comm_buffer_size=24 / 2**20)
        def gradient(xp, g, *_):
            model._reducer._tasks[0].wait()
            print(last.bias.grad.item())
            return g
        (last(apply(Op("spy", lambda xp, x: x, [gradient]), first(train.ones([2])))) * rank).backward()
    """
    assert sandbox.run(WRAP + source).lines(0) == ["0.5"]


def test_strict_names_the_unused_and_unlike_models_are_named(sandbox):
    source = """
        layers = nn.LayerList([nn.Linear(2, 2), nn.Linear(2, 2)])
        train.DataParallel(layers, strict=True)
        layers[0](train.ones([2])).backward()
    """
    assert "needs a gradient: 1.weight, 1.bias" in sandbox.run(WRAP + source, code=1).report
    report = sandbox.run(WRAP + "        train.DataParallel(nn.Linear(2, 2 + rank))", code=1).report
    assert "rank 0 has weight: float32[2, 2], where rank 1 has weight: float32[2, 3]" in report


def batches(count, ranks, size, **options):
    samplers = (
        DistributedBatchSampler(range(count), size, ranks, r, **options) for r in range(ranks)
    )
    return [list(sampler) for sampler in samplers]


def test_the_sampler_deals_out_one_processs_batches():
    (whole,) = batches(24, 1, 6, shuffle=True)
    steps = zip(*batches(24, 3, 2, shuffle=True), strict=True)
    assert [[index for part in step for index in part] for step in steps] == whole
    assert batches(10, 3, 3) == [[[0, 1, 2], [9]], [[3, 4, 5], [0]], [[6, 7, 8], [1]]]
    assert batches(10, 3, 3, pad=False) == [[[0, 1, 2], [9]], [[3, 4, 5]], [[6, 7, 8]]]
    assert batches(10, 3, 3, drop_last=True) == [[[0, 1, 2]], [[3, 4, 5]], [[6, 7, 8]]]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_sampler_goes_on_with_another_number_of_ranks(ranks):
    def samplers(count):
        return [
            DistributedBatchSampler(range(18), 2, count, r, True, pad=False) for r in range(count)
        ]

    before, after = samplers(2), samplers(ranks)
    seen = [index for each in before for batch in itertools.islice(each, 2) for index in batch]
    for each in after:
        each.set_state_dict(before[0].state_dict())
    assert sorted(seen + [i for each in after for batch in each for i in batch]) == list(range(18))


def test_minimize_steps_only_the_parameters_that_it_is_given():
    for chosen in "parameters", "no_grad_set":
        layer = nn.Linear(1, 1, nn.initializer.Constant(2))
        (loss := layer(train.ones([1]))).backward()
        sgd = train.optimizer.SGD(1, layer.parameters())
        sgd.minimize(loss, **{chosen: [layer.bias if chosen == "parameters" else layer.weight]})
        assert (layer.weight.item(), layer.bias.item()) == (2, -1)


def test_arguments_that_would_be_ignored_are_refused():
    with pytest.raises(TypeError, match=r"use nn\.initializer\.Assign"):
        nn.Linear(2, 2, np.ones((2, 2)))
    with pytest.raises(ValueError, match="drop lazy_mode"):
        train.optimizer.Adam(parameters=nn.Linear(1, 1).parameters(), lazy_mode=True)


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
def test_an_initializers_variance(name, variance):
    train.seed(0)
    weight = train.create_parameter([100, 200], "float64", attr=getattr(nn.initializer, name)())
    assert weight.dtype == "float64"
    assert weight.numpy().var() == pytest.approx(variance, rel=0.05)


def test_paddles_defaults(monkeypatch):
    train.seed(0)
    x = train.uniform([1000])
    assert 0 <= x.min().item() < 0.01
    assert nn.functional.gelu(x, "none").tolist() == nn.functional.gelu(x).tolist()
    assert train.create_parameter([64, 32, 3, 3]).numpy().std() == pytest.approx(0.048, abs=0.002)
    monkeypatch.setenv("CPU_NUM", "3")
    assert len(train.static.cpu_places()) == 3


def test_a_pass_that_is_left_early_is_an_epoch_too():
    sampler, whole = (DistributedBatchSampler(range(20), 4, shuffle=True) for _ in range(2))
    assert [next(iter(sampler)) for _ in range(3)] == [first for first, *_ in [whole] * 3]


def test_a_parameter_that_coasts_on_momentum_still_does_after_a_restore(tmp_path):
    def weights(steps):
        train.seed(0)
        heads = nn.LayerList([nn.Linear(1, 1), nn.Linear(1, 1)])
        adam = train.optimizer.Adam(0.1, parameters=heads.parameters())
        checkpoint = train.Checkpoint(tmp_path / "state", heads=heads, adam=adam)
        for step in range(checkpoint.restore().get("step", 0), steps):
            heads[step % 2](train.ones([1])).backward()
            adam.step()
            adam.clear_grad()
            if step == 3:
                checkpoint.save(step=4)
        return [each.item() for each in heads.parameters()]

    assert weights(8) == weights(8)  # the second goes on from step 4


STATE = {"model": {"w": np.eye(2, 3)[:, ::-1], 7: (1, None)}, "w": [np.array(True), "é\n", 2**100]}


def assert_is_state(loaded):
    assert repr(loaded) == repr(STATE)


def test_a_file_is_safetensors_and_keeps_its_structure(tmp_path):
    train.save(STATE, path := tmp_path / "new" / "state")
    assert_is_state(train.load(path, return_numpy=True))
    assert safetensors.numpy.load_file(path).keys() == {"model/w", "w/0"}
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    assert train.load(path)["w"].tolist() == [1, 1]


def test_any_damage_is_an_error_or_harmless(tmp_path):
    train.save(STATE, path := tmp_path / "state")
    good = path.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good)))
    for data in [*flipped, *(good[:length] for length in range(len(good))), good + b"\n"]:
        path.write_bytes(data)
        with pytest.raises(oarlock.Error, match=r"is damaged|a later release"):
            train.load(path)


def test_a_failed_save_leaves_the_old_file(sandbox):
    source = """
        import resource
        train.save({"a": 1}, "out/state")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for bad in object(), train.ones([1000]):
            try:
                train.save({"a": bad}, "out/state")
            except (TypeError, OSError) as error:
                print(error)
        print(train.load("out/state"), os.listdir("out"))
    """
    unfit, full, left = sandbox.run(WRAP + source, n=1).lines(0)
    assert unfit.startswith("cannot save the object at a;")
    assert "too large" in full
    assert left == "{'a': 1} ['state']"


@pytest.mark.timeout(120)
def test_a_job_that_is_killed_at_any_moment_ends_with_the_same_weights(sandbox):
    source = """
        import oarlock, random, zlib
        train.seed(rank)
        model = train.DataParallel(nn.Sequential(nn.Linear(4, 300), nn.Dropout(), nn.Linear(300, 1)))
        adam, x = train.optimizer.Adam(parameters=model.parameters()), train.randn([50, 4])
        sampler = train.io.DistributedBatchSampler(x, 4, shuffle=True)
        checkpoint = train.Checkpoint(os.environ["FILE"], model=model, adam=adam, sampler=sampler)
        steps, attempt = checkpoint.restore().get("steps", 0), oarlock.ParallelEnv().attempt
        # At a random call or return, which is often inside a save.
        left = random.Random(attempt).randrange(1, 6000)
        def countdown(*_):
            global left
            if not (left := left - 1): os.kill(os.getpid(), signal.SIGKILL)
        if attempt < int(os.environ["KILLS"]) and rank == attempt % 2: sys.setprofile(countdown)
        while sampler.epoch < 12:
            for batch in sampler:
                model(x[batch]).square().mean().backward()
                adam.step(); adam.clear_grad()
                checkpoint.save(steps=(steps := steps + 1))
        print(attempt, steps, [zlib.crc32(p.numpy()) for p in model.parameters()])
    """
    flags = "--max-restarts", 8, "--preload", "oarlock.train"
    calm, rough = (
        sandbox.run(WRAP + source, *flags, env={"FILE": f"state{n}", "KILLS": n}).lines(0)[-1]
        for n in "08"
    )
    assert calm.startswith("0 84 ")
    assert rough == f"8{calm[1:]}"


def test_the_digits_example_learns_and_draws_its_curve(sandbox):
    out = sandbox.oarlock("launch", "-n", 2, ROOT / "examples" / "digits_layers.py").out
    assert float(re.search(r"accuracy: (.*)%", out)[1]) >= 95
    assert out.count("*") == 60
