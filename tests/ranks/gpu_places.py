"""A program for a host with two GPUs: a tensor's work stays on its GPU, on whichever thread."""

import copy
import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn, static

ROWS = np.arange(6, dtype="float32").reshape(2, 3)


def has_context(device):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    get_state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert get_state(device, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)


def assert_on(place, *tensors):
    assert [str(each.place) for each in tensors] == [place] * len(tensors)


def in_a_new_thread(work, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def make_tensors():
    x = train.to_tensor(ROWS)
    made = x, train.ones([2]), train.randn([2]), train.arange(3), x + x, x * 2, x[[1]], x.T @ x
    assert_on("gpu:1", *made)
    assert (x + x).tolist() == (2 * ROWS).tolist()


def take_steps(place, model, stepper):
    x = train.to_tensor(ROWS, place=place, stop_gradient=False)
    labels = train.to_tensor([0, 1], place=place)
    for _ in range(2):
        nn.functional.cross_entropy(model(x), labels).backward()
        stepper.step()
        stepper.clear_grad()
        x.clear_grad()
    model.weight.set_value(model.weight.numpy() + 1)
    state = [each for each in stepper.state_dict().values() if isinstance(each, train.Tensor)]
    assert_on(place, x.grad, model.weight, model.weight.grad, copy.deepcopy(x), *state)


def run_a_program(places):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        loss = static.fc(static.data("x", [-1, 3]), 2).square().mean()
        train.optimizer.Adam(0.1).minimize(loss)
        train.seed(0)
        executor = static.Executor(places[0])
        executor.run(startup)
        program = static.CompiledProgram(main).with_data_parallel(places=places)
        for _ in range(3):
            weights = executor.run(program, {"x": ROWS}, main.all_parameters(), return_numpy=False)
        with tempfile.TemporaryDirectory() as folder:
            static.save(main, f"{folder}/saved")
            static.load(main, f"{folder}/saved")
    assert_on(places[0], *weights)
    return np.concatenate([each.numpy().ravel() for each in weights])


def move_between_gpus():
    """The copy must wait for the kernel that writes its source, on the other GPU."""
    for _ in range(2):  # The first time, loading the kernels would wait anyway.
        here = train.to_tensor(ROWS, place="gpu:1") * 3
        there = train.to_tensor(here.T, "float64", place="gpu:0")
        assert_on("gpu:0", there, there + here.array.T)
        assert there.tolist() == (3 * ROWS.T).tolist()


train.set_device("gpu:1")
in_a_new_thread(make_tensors)
model = in_a_new_thread(nn.Linear, 3, 2)
adam = train.optimizer.Adam(parameters=model.parameters())
in_a_new_thread(take_steps, "gpu:1", model, adam)
expected = in_a_new_thread(run_a_program, ["gpu:1"])
assert not has_context(0), "a context on GPU 0 takes hundreds of megabytes there"

train.set_device("gpu:0")
assert_on("gpu:1", train.to_tensor(ROWS, place="gpu:1"), train.to_tensor([1], "int8", "gpu:1"))
take_steps("gpu:1", model, adam)
move_between_gpus()
np.testing.assert_allclose(run_a_program(["gpu:1", "gpu:0"]), expected, atol=1e-5)
assert_on("gpu:1", train.Tensor(oarlock.init().all_gather(model.weight.array)))
assert cupy.cuda.runtime.getDevice() == 0
print("all in their places")
