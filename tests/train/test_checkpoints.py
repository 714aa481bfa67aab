"""Checks saved files, damage to them, and that training goes on from a checkpoint unchanged."""

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from oarlock import train
from oarlock.train import nn

STATE = {"model": {"w": np.eye(2, 3)[:, ::-1], 7: (1, None)}, "w": [np.array(True), "é\n", 2**100]}


def test_a_file_is_safetensors_and_keeps_its_structure(tmp_path):
    path = tmp_path / "new" / "state"
    train.save(STATE, path)
    # Comparing the `repr` also compares types, and works for the arrays inside.
    assert repr(train.load(path, return_numpy=True)) == repr(STATE)
    assert safetensors.numpy.load_file(path).keys() == {"model/w", "w/0"}


def test_a_safetensors_file_from_elsewhere_loads(tmp_path):
    path = tmp_path / "state"
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    assert train.load(path)["w"].tolist() == [1, 1]


def test_a_flipped_bit_or_a_wrong_length_is_an_error(tmp_path):
    path = tmp_path / "state"
    train.save(STATE, path)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    truncated = [good[:length] for length in range(len(good))]
    for data in [*flipped, *truncated, good + b"\n"]:
        path.write_bytes(data)
        with pytest.raises(oarlock.Error, match=r"is damaged|a later release"):
            train.load(path)


def test_a_failed_save_leaves_the_old_file(sandbox):
    source = """
        import resource
        from oarlock import train
        train.save({"a": 1}, "out/state")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for bad in object(), train.ones([1000]):
            try:
                train.save({"a": bad}, "out/state")
            except (TypeError, OSError) as error:
                print(error)
        print(train.load("out/state"), os.listdir("out"))
    """
    type_error, size_error, remains = sandbox.run(source, n=1).lines(0)
    assert type_error.startswith("cannot save the object at a;")
    assert "too large" in size_error
    assert remains == "{'a': 1} ['state']"


def test_a_parameter_with_a_zero_gradient_still_takes_steps_after_a_restore(tmp_path):
    """Each step uses one of two layers, and the other moves by its momentum alone."""

    def weights_after(steps):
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

    from_the_start = weights_after(8)
    from_step_4 = weights_after(8)
    assert from_step_4 == from_the_start


@pytest.mark.timeout(120)
@pytest.mark.heavy
def test_a_job_that_is_killed_at_any_moment_ends_with_the_same_weights(sandbox):
    source = """
        import oarlock, random, zlib
        from oarlock import train
        from oarlock.train import nn

        train.seed(rank)
        model = train.DataParallel(nn.Sequential(nn.Linear(4, 300), nn.Dropout(), nn.Linear(300, 1)))
        adam = train.optimizer.Adam(parameters=model.parameters())
        x = train.randn([50, 4])
        sampler = train.io.DistributedBatchSampler(x, 4, shuffle=True)
        checkpoint = train.Checkpoint(os.environ["FILE"], model=model, adam=adam, sampler=sampler)
        steps = checkpoint.restore().get("steps", 0)

        # One rank kills itself at a random call or return, which is often inside a save.
        attempt = oarlock.ParallelEnv().attempt
        events_left = random.Random(attempt).randrange(1, 6000)
        def count_down(*_):
            global events_left
            events_left -= 1
            if events_left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        if attempt < int(os.environ["KILLS"]) and rank == attempt % 2:
            sys.setprofile(count_down)

        while sampler.epoch < 12:
            for batch in sampler:
                model(x[batch]).square().mean().backward()
                adam.step()
                adam.clear_grad()
                steps += 1
                checkpoint.save(steps=steps)
        print(attempt, steps, [zlib.crc32(each.numpy()) for each in model.parameters()])
    """

    def result_after(kills):
        flags = ["--max-restarts", 8, "--preload", "oarlock.train"]
        job = sandbox.run(source, *flags, env={"FILE": f"state{kills}", "KILLS": str(kills)})
        attempt, steps, checksums = job.lines(0)[-1].split(maxsplit=2)
        assert int(attempt) == kills
        assert int(steps) == 84
        return checksums

    assert result_after(kills=8) == result_after(kills=0)
