"""`oarlock.recover` with real ranks, which kill themselves at chosen places."""

import re
import signal
import textwrap

import pytest
from harness import OARLOCK, ROOT
from recovery_scripts import FLAGS, PRELUDE, RANKS, run


def train(sandbox, *arguments, faults=(), n=3):
    """Return the digest of recovering.py, and the job."""
    faults = [f"--fault={each}" for each in faults]
    job = sandbox.launch("-n", n, *FLAGS, RANKS / "recovering.py", *arguments, *faults).finish(0)
    (digest,) = set(re.findall(r"digest (\w+)", job.out))
    assert job.out.count("digest") == n
    return digest, job


def processes(job):
    return len(set(re.findall(r"pid (\d+) goes on", job.out)))


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_a_broken_job_ends_with_the_bits_of_an_unbroken_one(sandbox):
    expected, _ = train(sandbox)
    # Step 5 begins an epoch. One loss follows another before any step, and one is after the last.
    faults = "0:5:backward", "1:5:start", "2:19:update", "0:40:end"
    digest, job = train(sandbox, "--checkpoint=saved", faults=faults)
    assert digest == expected
    assert processes(job) == 3 + len(faults)
    assert re.findall(r"going on from step (\d+)", job.err) == ["5", "5", "20", "40"]
    assert "warning" not in job.err

    # An update that comes before the last call of its step is undone.
    digest, job = train(sandbox, "--late-call", faults=["1:7:late", "0:9:late", "2:9:late"])
    assert digest == expected
    assert "alone" in job.err

    # With no survivor, the job goes on from a checkpoint.
    faults = [f"{rank}:25:backward" for rank in range(3)]
    digest, job = train(sandbox, "--checkpoint=other", faults=faults)
    assert digest == expected
    assert "goes on from step 20" in job.out


@pytest.mark.heavy
def test_the_example_ends_as_if_it_were_unbroken(sandbox):
    command = "-n", 3, "--max-restarts=1", ROOT / "examples/recover.py"
    broken = sandbox.launch(*command).finish(0)
    assert broken.out.count("starts at step 77") == 3
    assert broken.lines(0)[-1] == sandbox.launch(*command, "--unbroken").finish(0).lines(0)[-1]


def test_values_that_change_before_a_call_are_put_back(sandbox):
    job = sandbox.launch("-n", 2, *FLAGS, RANKS / "recovering_arrays.py", "numpy").finish(0)
    assert job.out.count("the right values") == 2
    assert processes(job) == 2 + 3


@pytest.mark.peers
@pytest.mark.timeout(200)
def test_arrays_on_gpus_are_put_back(gpus):
    job = gpus.launch("-n", 2, "--max-restarts=3", RANKS / "recovering_arrays.py", "cupy").finish(0)
    assert job.out.count("the right values") == 2
    assert processes(job) == 2 + 3


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_training_on_gpus_keeps_its_bits(gpus):
    expected, _ = train(gpus, "--steps=6", n=2)
    digest, job = train(gpus, "--steps=6", faults=["0:3:backward"], n=2)
    assert digest == expected
    assert processes(job) == 2 + 1


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("oarlock.recover(train, w=np.full(3, 1.0 * rank), step=0)", "state.w differs between"),
        (
            """
            def step(state, group):
                state.w += rank + group.all_reduce(np.ones(1))
            oarlock.recover(train, w=np.zeros(1), step=0)
            """,
            "state.w differs between",
        ),
        (
            """
            oarlock.init().barrier()
            oarlock.recover(train, w=np.zeros(1), step=0)
            """,
            "before oarlock.recover",
        ),
        (
            """
            oarlock.recover(lambda state: None, step=0)
            oarlock.recover(train, w=np.zeros(1), step=0)
            """,
            "earlier call of oarlock.recover",
        ),
        (
            """
            from oarlock.train import nn
            def step(state, group):
                group.barrier()
                state.model = nn.Linear(1, 1)
            oarlock.recover(train, step=0)
            """,
            "state.model was set inside the function",
        ),
        (
            """
            from oarlock.train import enable_static, nn, static
            enable_static()
            layer = nn.Linear(2, 2)
            layer(static.data("x", [1, 2]))
            static.shard_tensor(layer.weight, static.ProcessMesh([0, 1], ["m"]), [None, "m"])
            main, _ = static.parallelize(static.default_main_program(), static.default_startup_program())
            oarlock.recover(train, w=np.zeros(1), program=main, step=0)
            """,
            "state.program is sharded",
        ),
    ],
)
def test_all_ranks_restart_if_the_state_cannot_be_copied(sandbox, source, reason):
    job = run(sandbox, source, "--max-restarts=1", "--preload=numpy")
    assert job.lines(0) == ["from 0", "from 0"]
    assert re.search(f"warning: a lost rank will restart all ranks, because .*{reason}", job.err)
    assert job.err.count(reason) > 1  # The report has it too.


@pytest.mark.heavy
def test_an_unforeseen_change_is_never_taken_for_a_good_state(sandbox):
    source = """
        def train(state):
            group = oarlock.init()
            print("from", state.step)
            while state.step < 120:
                group.barrier()
                state.w += 1
                if state.step == 110:
                    fail_once(1)
                    group.barrier()
                state.step += 1
            assert (state.w == 120).all()
        oarlock.recover(train, w=np.zeros(100_000), step=0)
    """
    job = run(sandbox, source)
    assert job.lines(0) == ["from 0", "from 0"]
    assert "state.w had changed when a collective call failed" in job.err


@pytest.mark.heavy
def test_a_survivor_that_is_one_step_behind_catches_up(sandbox):
    source = """
        def step(state, group):
            state.w += 1
            if state.step == 2 and rank == 0:
                group.recv(np.zeros(1), 1)
                open_gate("a")
            elif state.step == 2 and rank == 1:
                group.send(np.zeros(1), 0)
                await_gate("a")
                fail_once(1)
            if (state.step, rank) in [(2, 2), (3, 0)] and not os.path.exists("resumed"):
                group.recv(np.zeros(1), 1)
        def train(state):
            print("from", state.step)
            if state.step:
                open("resumed", "w").close()
            while state.step < 5:
                step(state, oarlock.init())
                state.step += 1
            assert state.w == 5
        oarlock.recover(train, w=np.zeros(1), step=0)
    """
    job = run(sandbox, source, n=3)
    assert job.lines(2) == ["from 0", "from 3"]


@pytest.mark.heavy
def test_a_loss_during_the_copy_leaves_no_half_loaded_state(sandbox):
    source = """
        from oarlock.recovery import arrays
        bytes_of = arrays.bytes_of
        def fail_at_second_array(x):
            if x is second and sys._getframe(1).f_code.co_name == "give":
                fail_once(0, "copy")
            return bytes_of(x)
        arrays.bytes_of = fail_at_second_array
        def step(state, group):
            group.barrier()
            state.w += 1
            state.second += 1
        first, second = np.zeros(100_000), np.zeros(100_000)
        oarlock.recover(train, w=first, second=second, step=0)
        assert (first == 6).all() and (second == 6).all()
    """
    job = run(sandbox, source, n=3)
    assert (sandbox.folder / "copy").exists()
    assert job.lines(2) == ["from 0", "from 3"]
    for name in "fault", "copy":
        (sandbox.folder / name).unlink()
    job = run(sandbox, source, n=2)
    assert "no survivor has the state" in job.err


@pytest.mark.heavy
def test_each_rank_keeps_its_own_generators(sandbox):
    source = """
        import random
        np.random.seed(rank)
        def step(state, group):
            drawn = state.own.random() + state.pythons.random() + np.random.random()
            state.w += group.all_gather(np.array(drawn))
            state.last = drawn
        w = np.zeros(2)
        own, pythons = np.random.default_rng(rank), random.Random(rank)
        oarlock.recover(train, w=w, own=own, pythons=pythons, last=0, step=0)
        assert w[0] != w[1]
        print(w.tolist())
    """
    broken = run(sandbox, source)
    assert broken.lines(0)[1] == "from 3"
    assert "state.last differed between the ranks, and rank 1 got the values of" in broken.err
    assert broken.lines(0)[-1] == run(sandbox, source).lines(0)[-1]


@pytest.mark.heavy
def test_a_rank_that_hangs_is_replaced(sandbox):
    source = """
        def fail_once(which):
            oarlock.init(timeout=1000)
            if os.environ["OARLOCK_ATTEMPT"] == "0":
                if rank == which:
                    open_gate("a")
                    forever()
                await_gate("a")
                oarlock.init(timeout=0.2)
        oarlock.recover(train, w=np.zeros(1), step=0)
    """
    assert run(sandbox, source).lines(0) == ["from 0", "from 3"]


@pytest.mark.heavy
def test_the_collective_timeout_spares_a_new_ranks_start_but_not_its_steps(sandbox):
    source = """
        def fail_once(which):
            if rank == which and attempt == 0:
                os._exit(3)
            if rank == which and attempt == 1:
                forever()
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        if attempt == 1:
            await_gate("a")
        oarlock.recover(train, w=np.zeros(1), step=0)
    """
    limits = "--collective-timeout=3", "--warn-after=4"
    job = sandbox.start(PRELUDE + textwrap.dedent(source), *FLAGS, *limits)
    job.expect("for rank 1 in oarlock.init()")
    sandbox.open_gate("a")
    job.finish(0)
    assert job.err.count("rank 1 kept the others waiting for 3 s") == 1
    assert job.lines(0) == ["from 0", "from 3", "from 3"]


@pytest.mark.heavy
def test_the_collective_timeout_finds_a_new_rank_that_hangs_over_the_state(sandbox):
    source = """
        class Loader:
            def state_dict(self):
                return {}
            def load_state_dict(self, saved):
                if attempt == 1:
                    forever()
        def fail_once(which):
            if rank == which and attempt == 0:
                os._exit(3)
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        oarlock.recover(train, w=np.zeros(1), loader=Loader(), step=0)
    """
    job = sandbox.start(PRELUDE + textwrap.dedent(source), *FLAGS, "--collective-timeout=3")
    assert "rank 1 kept the others waiting for 3 s" in job.finish(0).err


@pytest.mark.heavy
def test_an_elastic_job_goes_on_at_each_new_size(sandbox):
    source = """
        from oarlock import train as ot
        sampler = ot.io.DistributedBatchSampler(range(60), 2)
        def train(state):
            group = oarlock.init()
            for batch in sampler:
                state.seen += group.all_gather(np.array(batch)).ravel().tolist()
                state.step += 1
                if state.step == 2 * len(state.sizes) + 2 < 6:
                    state.sizes.append(group.size)
                    state.step += 0
                    group.barrier()
                    print("paused with", group.size)
                    while True:  # With one rank, only a commit can notice a new host.
                        select.select([], [], [], 0.05)
                        state.step += 0
            print(state.sizes, group.size, state.seen == list(range(60)))
        oarlock.recover(train, sampler=sampler, seen=[], sizes=[], step=0)
    """
    sandbox.script(PRELUDE + textwrap.dedent(source))
    master = f"127.0.0.1:{sandbox.port()}"
    hub = sandbox.popen([*OARLOCK, "rendezvous", "--listen", master]).expect("listening")
    flags = "--nnodes=1:2", "--master", master, "--max-restarts=1"
    first, second = [sandbox.launch(*flags, "-n", 1, "job.py") for _ in range(2)]
    for job in first, second:
        job.expect("paused with 2")
    first.agent().kill()
    second.expect("paused with 1")
    newcomer = sandbox.launch(*flags, "-n", 2, "job.py")
    assert second.finish(0).out.count("[2, 1] 3 True") == 1
    assert newcomer.finish(0).out.count("[2, 1] 3 True") == 2
    first.finish(137)
    hub.signal(signal.SIGTERM).finish(143)


@pytest.mark.heavy
def test_a_rank_that_always_raises_uses_up_the_restarts(sandbox):
    source = """
        def fail_once(which):
            assert rank != which, "bad batch"
        oarlock.recover(train, w=np.zeros(1), step=0)
    """
    job = run(sandbox, source, "--max-restarts=2", code=1)
    assert job.lines(0) == ["from 0", "from 3", "from 3"]
    assert "AssertionError: bad batch" in job.report


@pytest.mark.heavy
def test_a_large_state_is_copied_without_a_second_one_in_memory(sandbox):
    source = """
        import resource
        w = np.ones(25_000_000)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        oarlock.recover(train, w=w, step=0)
        assert w.min() == w.max() == 13
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 50_000
    """
    assert run(sandbox, source).lines(0) == ["from 0", "from 3"]


@pytest.mark.heavy
def test_a_static_program_is_recovered(sandbox):
    source = """
        from oarlock import fleet, train as ot
        ot.enable_static()
        ot.seed(0)
        fleet.init(is_collective=True)
        x = ot.static.data("x", [-1, 3])
        loss = ot.mean(ot.square(ot.static.fc(x, 2) - 1))
        fleet.distributed_optimizer(ot.optimizer.Adam(0.1)).minimize(loss)
        executor = ot.static.Executor()
        program = ot.static.default_main_program()
        def step(state, group):
            feed = {"x": np.full((2, 3), rank + state.step, "float32")}
            (last,) = executor.run(feed=feed, fetch_list=[loss])
            if state.step == 5:
                print(last)
        def start_and_train(state):
            if state.step == 0:
                executor.run(ot.static.default_startup_program())
            train(state)
        oarlock.recover(start_and_train, program=program, step=0)
    """
    broken = run(sandbox, source)
    assert broken.lines(0)[:2] == ["from 0", "from 3"], broken.err
    assert broken.lines(1)[-1] == run(sandbox, source).lines(1)[-1]


@pytest.mark.heavy
def test_in_a_pool_the_function_is_simply_called(sandbox):
    source = """
        import oarlock
        def train(state):
            state.step += oarlock.init().size
            if state.step > 2 and oarlock.init().rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return state.step
        with oarlock.Pool(2) as pool:
            print(pool.run(oarlock.recover, train, step=0))
            try:
                pool.run(oarlock.recover, train, step=1)
            except oarlock.Error:
                print("failed")
            print(pool.run(oarlock.recover, train, step=0))
    """
    assert sandbox.python(source).finish(0).out.splitlines() == ["[2, 2]", "failed", "[2, 2]"]
