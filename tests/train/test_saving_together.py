"""Checks that the ranks fail a save together, and that they save after any interrupt."""

import signal

import numpy as np
import pytest

from oarlock import train
from oarlock.kernels import fused
from oarlock.train import nn, static

SETUP = """
        import numpy as np, oarlock
        from oarlock import train
        group = oarlock.init(os.environ.get("BACKEND", "auto"))
        model = train.DataParallel(train.nn.Linear(8, 8))
        adam = train.optimizer.Adam(parameters=model.parameters())
        checkpoint = train.Checkpoint("state", model=model, adam=adam)

        def step():
            model(train.randn([4, 8])).square().mean().backward()
            adam.step()
            adam.clear_grad()
"""
PRELOAD = "--preload=oarlock.train"  # One import for all ranks halves the cost of a short job.


def saved(sandbox):
    return train.load(sandbox.folder / "state", return_numpy=True)


def test_a_failed_save_or_restore_raises_on_all_ranks_and_the_job_goes_on(sandbox):
    source = """
        import resource
        class Odd:
            def state_dict(self):
                if rank == 1:
                    raise KeyError("odd")
            def set_state_dict(self, state):
                self.state_dict()

        def attempt(call):
            try:
                call()
            except Exception as error:
                print(type(error).__name__, error)
            step()

        checkpoint.save(step=1)
        attempt(lambda: checkpoint.save(step=object()))
        attempt(train.Checkpoint("state", model=Odd()).save)
        attempt(train.Checkpoint("state", model=Odd()).restore)
        attempt(train.Checkpoint("job.py").restore)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        attempt(checkpoint.save)
        print(checkpoint.restore())
    """
    job = sandbox.run(SETUP + source, PRELOAD)
    assert job.lines(0) == job.lines(1)
    starts = [
        "TypeError cannot save the object",
        "KeyError 'odd'",
        "KeyError 'odd'",
        "Error job.py is damaged, or is no checkpoint",
        "OSError [Errno 27] File too large: 'state'",
        "{'step': 1}",
    ]
    assert all(map(str.startswith, job.lines(1), starts))
    assert len(job.lines(1)) == len(starts)


def test_the_rank_that_failed_is_blamed_although_the_others_raise_first(sandbox):
    source = """
        try:
            checkpoint.save(step=object())
        except TypeError:
            if rank == 0:
                try:
                    group.barrier()  # This lasts until rank 1 has failed.
                except oarlock.PeerLost:
                    pass
            raise
    """
    assert "rank 0 raised TypeError" in sandbox.run(SETUP + source, PRELOAD, code=1).report


@pytest.mark.heavy
def test_a_save_on_one_rank_only_is_still_a_mismatch(sandbox):
    source = """
        if rank == 0:
            checkpoint.save()
        group.all_reduce(np.ones(1))
    """
    assert "the ranks made different calls" in sandbox.run(SETUP + source, PRELOAD, code=1).report


ENDINGS = {
    "except": """
        try:
            stop_at_different_lines()
        except KeyboardInterrupt:
            checkpoint.save(step=1)
    """,
    "exit": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            stop_at_different_lines()
        finally:
            checkpoint.save(step=1)
    """,
    "handler": """
        def save_and_exit(number, frame):
            checkpoint.save(step=1)
            sys.exit()
        signal.signal(signal.SIGTERM, save_and_exit)
        stop_at_different_lines()
    """,
    "later": """
        try:
            stop_at_different_lines()
        except KeyboardInterrupt:
            pass
        checkpoint.save(step=1)
    """,
}


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("ending", "backend"), [(ending, backend) for backend in ("shm", "tcp") for ending in ENDINGS]
)
@pytest.mark.slow_after(5)
def test_ranks_that_are_stopped_at_different_lines_save_together(sandbox, ending, backend):
    source = """
        def stop_at_different_lines():
            step()
            if rank == 0:
                group.all_reduce(np.ones(1))
            if rank == 1:
                step()
            print("idle", flush=True)
            forever()
    """
    job = sandbox.start(SETUP + source + ENDINGS[ending], PRELOAD, n=3, env={"BACKEND": backend})
    job.expect("idle")
    sandbox.status(job, until=lambda ranks: all(each["state"] == "waiting" for each in ranks[:2]))
    job.signal(signal.SIGTERM if ending in ("exit", "handler") else signal.SIGINT).finish()
    assert "Traceback" not in job.err
    assert saved(sandbox)["values"] == {"step": 1}
    assert saved(sandbox)["parts"]["adam"]["steps"] == [1, 1]
    assert len(saved(sandbox)["generators"]) == 3


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_interrupts_at_random_moments_always_save_and_training_can_go_on(sandbox, backend):
    """Each rank has its own timer, so a rank often gets PeerLost, and its interrupt mid-save."""
    source = """
        import random
        moments = random.Random(rank)
        is_armed = False
        def interrupt(number, frame):
            if is_armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for round in range(15):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.001, 0.02))
                while True:
                    step()
                    group.all_reduce(np.ones(1))
            except (KeyboardInterrupt, oarlock.PeerLost):
                is_armed = False
                checkpoint.save(round=round)
            assert checkpoint.restore() == {"round": round}
            assert len(set(adam.state_dict()["steps"])) == 1
    """
    assert "alone" not in sandbox.run(SETUP + source, PRELOAD, env={"BACKEND": backend}).err


@pytest.mark.heavy
def test_a_handler_can_save_and_return_to_a_backward_pass(sandbox):
    source = """
        def save(number, frame):
            checkpoint.save(step=0)
            open_gate("a")
        signal.signal(signal.SIGUSR1, save)
        print("ready", flush=True)
        if rank == 1:
            await_gate("a")
        step()
    """
    job = sandbox.start(SETUP + source, PRELOAD)
    job.expect("ready", times=2)
    sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")
    job.signal(signal.SIGUSR1).finish(0)
    assert saved(sandbox)["values"] == {"step": 0}


@pytest.mark.heavy
@pytest.mark.parametrize(("absence", "saver"), [("sys.exit()", 1), ("await_gate('a')", 0)])
def test_an_interrupted_rank_saves_alone_if_another_is_gone_or_late(sandbox, absence, saver):
    source = f"""
        if "gate" in "{absence}":
            train.lockstep.PATIENCE = 0.1
        step()
        group.barrier()
        if rank != {saver}:
            {absence}
        else:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                checkpoint.save(step=1)
            open_gate("a")
    """
    assert f"rank {saver} has saved state alone" in sandbox.run(SETUP + source, PRELOAD).err
    restored = sandbox.run(SETUP + "        print(checkpoint.restore())", PRELOAD)
    assert restored.lines(1) == ["{'step': 1}"]


def test_a_rank_that_has_failed_leaves_the_last_full_checkpoint(sandbox):
    source = """
        checkpoint.save(step=1)
        if rank == 1:
            raise KeyError("the cause")
        checkpoint.save(step=2)
    """
    assert "rank 1 raised KeyError" in sandbox.run(SETUP + source, PRELOAD, code=1).report
    assert saved(sandbox)["values"] == {"step": 1}


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def ctrl_c_in_each_update(ctrl_c, monkeypatch):
    update = fused.step
    monkeypatch.setattr(fused, "step", lambda *arguments: (ctrl_c(), update(*arguments)))


@pytest.mark.usefixtures("ctrl_c_in_each_update")
def test_an_interrupt_waits_for_the_end_of_an_optimizers_step():
    parameters = [
        train.create_parameter([1], each, is_bias=True) for each in ("float32", "float64")
    ]
    for each in parameters:
        each.sum().backward()
    with pytest.raises(KeyboardInterrupt):
        train.optimizer.SGD(1, parameters).step()
    assert [each.item() for each in parameters] == [-1, -1]


@pytest.mark.usefixtures("ctrl_c_in_each_update")
def test_an_interrupt_waits_for_the_end_of_a_programs_step():
    main, startup, scope = static.Program(), static.Program(), static.Scope()
    with static.program_guard(main, startup):
        layer = nn.Linear(1, 1)
        train.optimizer.Adam().minimize(layer(static.data("x", [1, 1])).sum())
    static.Executor().run(startup, scope=scope)
    with pytest.raises(KeyboardInterrupt):
        static.Executor().run(main, {"x": np.ones((1, 1), "float32")}, scope=scope)
    assert [scope[f"{each.name}_steps"] for each in layer.parameters()] == [1, 1]


def test_an_interrupt_in_a_save_or_a_restore_costs_no_checkpoint(sandbox):
    source = """
        from oarlock import train
        class Interrupting:
            def state_dict(self):
                signal.raise_signal(signal.SIGINT)
            def set_state_dict(self, state):
                self.state_dict()

        checkpoint = train.Checkpoint("state", part=Interrupting())
        try:
            checkpoint.save(step=1)
        except KeyboardInterrupt:
            print(train.load("state")["values"])
        try:
            checkpoint.restore()
        except KeyboardInterrupt:
            checkpoint.save(step=0)
    """
    job = sandbox.run(source, n=1, code=1)
    assert job.lines(0) == ["{'step': 1}"]
    assert "restore() has not finished" in job.report
    assert saved(sandbox)["values"] == {"step": 1}


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.slow_after(1)
def test_a_rank_that_waits_in_a_save_can_be_interrupted_and_saves_again(sandbox, backend):
    source = """
        try:
            if rank == 0:
                checkpoint.save(step=1)
            print("idle", flush=True)
            forever()
        except KeyboardInterrupt:
            checkpoint.save(step=2)
    """
    job = sandbox.start(SETUP + source, PRELOAD, env={"BACKEND": backend})
    job.expect("idle")
    sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")
    job.signal(signal.SIGINT).finish()
    assert "alone" not in job.err
    assert saved(sandbox)["values"] == {"step": 2}


@pytest.mark.heavy
def test_a_sharded_program_is_saved_after_an_interrupt(sandbox):
    source = """
        import numpy as np, oarlock
        from oarlock.train import nn, static
        group = oarlock.init()
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            layer = nn.Linear(2, 4)
            output = layer(static.data("x", [1, 2]))
            static.shard_tensor(layer.weight, static.ProcessMesh([0, 1], ["m"]), [None, "m"])
        main, startup = static.parallelize(main, startup)
        static.Executor().run(startup)
        try:
            if rank == 0:
                static.Executor().run(main, {"x": np.ones((1, 2), "float32")}, [output])
            print("idle", flush=True)
            forever()
        except KeyboardInterrupt:
            static.save(main, "state")
    """
    job = sandbox.start(source, PRELOAD)
    job.expect("idle")
    sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")
    job.signal(signal.SIGINT).finish()
    assert {each.shape for each in saved(sandbox).values()} == {(2, 4), (4,)}


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.slow_after(1)
def test_a_save_goes_on_after_it_meets_a_call_that_an_interrupt_has_left(sandbox, backend):
    source = """
        if rank == 1:
            left = group.all_reduce(np.ones(1), wait=False)
            left.exception()
        checkpoint.save(step=1)
        step()
    """
    sandbox.run(SETUP + source, PRELOAD, n=3, env={"BACKEND": backend})
    assert len(saved(sandbox)["generators"]) == 3


@pytest.mark.heavy
def test_an_exit_hook_saves_after_an_interrupt_even_if_a_rank_has_gone(sandbox):
    source = """
        import atexit
        if rank == 0:
            atexit.register(checkpoint.save, step=1)
        print("idle", flush=True)
        forever()
    """
    sandbox.start(SETUP + source).expect("idle", times=2).signal(signal.SIGINT).finish()
    assert saved(sandbox)["values"] == {"step": 1}


@pytest.mark.heavy
def test_ranks_that_have_met_wait_for_a_slow_save(sandbox):
    source = """
        train.lockstep.PATIENCE = 1234  # The default timeout is longer.
        class Slow:
            def state_dict(self):
                print(group._state.members.timeout.seconds)
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            train.Checkpoint("state", part=Slow()).save()
    """
    assert float(sandbox.run(SETUP + source, PRELOAD).lines(1)[0]) == 1800
