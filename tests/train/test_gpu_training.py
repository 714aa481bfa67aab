"""Checks training with the real CuPy on simulated GPUs: results, launches, waits and errors."""

import json
import re
import sys

import pytest
from harness import FIRST_LINE, ROOT

RANKS = ROOT / "tests" / "ranks"

# With an empty cache, a program spends minutes on compiling its hundreds of kernels.
pytestmark = [pytest.mark.timeout(1200), pytest.mark.peers]


@pytest.mark.parametrize(
    ("program", "ranks", "success_message"),
    [
        ("gpu_places.py", 1, "all in their places"),
        ("data_parallel.py", 2, "the same as one process, on gpu:1"),
    ],
)
def test_rank_programs_pass_on_gpus(gpus, program, ranks, success_message):
    job = gpus.oarlock("launch", "-n", ranks, RANKS / program)
    assert success_message in job.out
    assert not job.err


@pytest.mark.parametrize("one_case_in", [6, pytest.param(1, marks=pytest.mark.slow)])
def test_ops_and_steps_give_what_they_do_on_the_cpu(gpus, one_case_in):
    """Each op has kernels of its own to compile, so a sample of the ops is cheaper."""
    source = f"""
        import runpy, op_cases
        op_cases.CASES = dict(list(op_cases.CASES.items())[::{one_case_in}])
        runpy.run_path({str(RANKS / "gpu_training.py")!r})
    """
    job = gpus.run(source, n=1)
    assert "the same as on the CPU" in job.out
    assert not job.err


@pytest.mark.slow  # CI trains the same example in `make simulated-gpu-demo`.
def test_the_digits_example_is_as_accurate_as_on_cpu(gpus):
    def accuracy(device):
        example = ROOT / "examples" / "digits_layers.py"
        out = gpus.oarlock("launch", "-n", 2, "--device", device, example).out
        return float(re.search(rf"accuracy: ([\d.]+)% with 2 ranks on {device}", out)[1])

    on_gpu = accuracy("gpu")
    assert on_gpu > 98
    assert on_gpu == pytest.approx(accuracy("cpu"), abs=0.3)  # That is one image in the 360.


def test_a_data_parallel_step_launches_little_and_never_waits(gpus):
    gpus.oarlock("launch", "-n", 2, ROOT / "benchmarks" / "programs" / "gpu_step.py")
    counts = json.loads((gpus.folder / "result").read_text())
    assert counts == {"launches": 28, "uploads": 3, "waits": 0}


def test_unused_parameters_many_buckets_and_embeddings_need_no_wait(gpus):
    source = """
        import oarlock, simulated_gpu
        from oarlock import train
        from oarlock.train import nn
        class Model(nn.Layer):
            def __init__(self):
                super().__init__()
                self.rows = nn.Embedding(9, 4, padding_idx=0)
                self.frozen = nn.Linear(4, 4)
                self.norm = nn.LayerNorm(4)
                self.unused = nn.Linear(4, 4)
                self.last = nn.Linear(4, 3)
                self.frozen.weight.trainable = False
            def forward(self, ids):
                return self.last(nn.functional.gelu(self.norm(self.frozen(self.rows(ids)))))
        model = train.DataParallel(Model(), comm_buffer_size=1e-4, last_comm_buffer_size=1e-4)
        clip = nn.ClipGradByGlobalNorm(0.1)
        adam = train.optimizer.Adam(parameters=model.parameters(), grad_clip=clip)
        def step():
            ids = train.to_tensor([1, 2, 0])
            (nn.functional.cross_entropy(model(ids), ids, ignore_index=0) / 2).backward()
            adam.step()
            adam.clear_grad()
        for warm_up in range(2):
            step()
        print(simulated_gpu.count(step)["waits"], model._layers.unused.weight.grad)
    """
    assert gpus.run(source).lines(1) == ["0 None"]


def test_a_static_step_waits_only_for_what_is_fetched(gpus):
    source = """
        import numpy, simulated_gpu
        from oarlock import train
        from oarlock.train import static
        train.enable_static()
        loss = static.fc(static.data("x", [-1, 3]), 2).square().mean()
        train.optimizer.Adam(0.1).minimize(loss)
        executor = static.Executor()
        feed = {"x": numpy.ones((4, 3), "float32")}
        executor.run(static.default_startup_program())
        for fetches in [loss], [], [loss]:
            print(simulated_gpu.count(lambda: executor.run(None, feed, fetches))["waits"])
    """
    _warm_up, without_fetch, with_fetch = map(int, gpus.run(source, n=1).lines(0))
    assert without_fetch == 0 < with_fetch


def test_a_bad_id_fails_a_script_that_reads_no_value(gpus):
    source = """
        from oarlock import train
        train.ones([3, 2])[train.to_tensor([3])]
    """
    error = gpus.popen([sys.executable, gpus.script(source)]).finish(1).err
    assert f"the id 3 is not among 0 to 2; the GPU met it at job.py:{FIRST_LINE + 1}" in error


@pytest.mark.parametrize("culprit", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_bad_label_on_any_rank_keeps_a_checkpoint_from_being_written(gpus, culprit):
    source = f"""
        from oarlock import train
        model = train.DataParallel(train.nn.Linear(2, 2))
        checkpoint = train.Checkpoint("saved", model=model)
        labels = train.to_tensor([1])
        if rank == {culprit}:
            labels = train.to_tensor([2])
        train.nn.functional.cross_entropy(model(train.ones([1, 2])), labels).backward()
        checkpoint.save()
    """
    assert f"rank {culprit} raised ValueError: the label 2" in gpus.run(source, code=1).report
    assert not (gpus.folder / "saved").exists()


def test_a_lost_peer_gives_data_parallel_one_error(gpus):
    source = """
        from oarlock import train
        model = train.DataParallel(train.nn.Linear(2, 2))
        model(train.ones([1, 2])).sum().backward()
        if rank == 1:
            sys.exit()
        model(train.ones([1, 2])).sum().backward()
        model.parameters()[0].grad.numpy()
    """
    job = gpus.run(source, code=1)
    assert "waiting in all_reduce(float32[6], op='avg', on the GPU)" in job.report
    assert "nobody waited" not in job.err
