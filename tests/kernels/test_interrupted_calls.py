"""An interrupt at any line arrives, and the next call works or fails at once."""

import itertools
import socket
import sys

import pytest
from harness import ROOT

from oarlock.kernels.peers import listener

RANKS = ROOT / "tests" / "ranks"

pytestmark = pytest.mark.timeout(400)

# Each is a backend to ask for, and further flags.
SETUPS = {"shm": ("shm", []), "tcp": ("tcp", []), "hosts": ("auto", ["--env", "HOSTS=0,0,1"])}


@pytest.fixture(autouse=True)
def _find_alarms(sandbox):
    sandbox.environ["PYTHONPATH"] = str(RANKS)


@pytest.mark.parametrize("generations", [40, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.heavy
def test_every_call_of_a_group(sandbox, setup, generations):
    backend, flags = SETUPS[setup]
    program = RANKS / "random_interrupts.py", backend, generations, generations
    job = sandbox.oarlock("launch", "-n", 3, *flags, *program)
    assert job.out.count("no wrong value") == 3


@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_every_call_of_a_group_on_mpi(mpiexec):
    job = mpiexec(3, RANKS / "random_interrupts.py", "mpi", 10, 1)
    assert job.out.count("no wrong value") == 3


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.heavy_after(1)
def test_init_can_be_tried_until_it_succeeds(sandbox, backend, seed):
    source = f"""
        import numpy as np, oarlock
        from alarms import Alarm
        init, alarm = oarlock.init, Alarm({seed})
        def work():
            alarm.set(1000)
            init(os.environ["BACKEND"])
        if rank == 0:  # It is interrupted while it waits, and then while both ranks connect.
            for _ in range(4):
                assert alarm.run(work)
            open_gate("a")
        await_gate("a")
        alarm.run(work)
        print(init(os.environ["BACKEND"]).all_reduce(np.array(rank + 1)))
    """
    job = sandbox.run(source)
    assert job.lines(0) == job.lines(1) == ["3"]


@pytest.mark.parametrize("error", [ValueError, TimeoutError])
def test_dialling_another_host_swallows_no_interrupt(error):
    def interrupt(_frame, event, _argument):
        if event == "call":
            calls.append(event)
            if len(calls) == nth:
                raise error

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        for nth in itertools.count(1):
            calls = []
            try:
                sys.setprofile(interrupt)
                connection = listener.connect(address)
                sys.setprofile(None)
            except error:
                continue
            connection.close()
            assert 0 < len(calls) < nth
            break


@pytest.mark.heavy
def test_the_store_survives_handlers_that_raise_or_use_it(sandbox):
    source = """
        import contextlib, oarlock
        from alarms import Alarm
        store, alarm = oarlock.Store(), Alarm(1)
        def step():
            store.set("key", "value")
            assert store.get("key") == b"value"
            store.add("steps")
            store.barrier()
            with contextlib.suppress(oarlock.CollectiveTimeout):
                store.get("absent", timeout=0.001)
            assert oarlock.Store().get("key") == b"value"
        def beat():
            store.set("beats", str(store.add("counter")))
            assert int(store.get("beats")) == alarm.count // 2
        if rank == 1:
            with contextlib.suppress(oarlock.PeerLost):
                while True:
                    store.barrier()
            sys.exit()
        for _ in range(30):
            alarm.repeat(step, 2000)
            alarm.repeat(step, 2000, beat)
        print(store.get("beats"))
    """
    assert sandbox.run(source).lines(0) == ["b'30'"]


@pytest.mark.heavy
def test_a_handler_is_refused_a_call_that_would_wait_for_its_own_thread(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        x = np.zeros(1)
        def interrupt(call, gate):
            def handler(_, frame):
                while frame and frame.f_code.co_name != "tick":  # The call is not waiting yet.
                    frame = frame.f_back
                if frame is None:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    return
                try:
                    call()
                except oarlock.Error as error:
                    print(error)
                open_gate(gate)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            call()
        if rank == 0:
            interrupt(lambda: group.recv(x, 1), "a")
            interrupt(lambda: group.all_reduce(x), "b")
            print(x)
        else:
            await_gate("a")
            group.send(x + 1, 0)
            await_gate("b")
            group.all_reduce(x + 2)
    """
    in_recv, in_collective, result = sandbox.run(source).lines(0)
    assert in_recv.startswith("recv cannot run in a signal handler")
    assert in_collective.startswith("another call on this group is in progress")
    assert result == "[3.]"


HANDLED_ERRORS = (
    """
    import code
    code.InteractiveInterpreter().runsource("1 / 0")
""",
    """
    try:
        1 / 0
    except ZeroDivisionError:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
""",
)


@pytest.mark.parametrize("handled_error", HANDLED_ERRORS, ids=["at a prompt", "by the script"])
@pytest.mark.heavy
def test_a_handled_error_drops_no_send_at_exit(sandbox, handled_error):
    source = f"""
    import atexit, numpy as np, oarlock
    group = oarlock.init()
    {handled_error}
    if rank == 1:
        group.send(np.ones(1 << 22), 0, wait=False)
        atexit.register(open_gate, "a")
    else:
        await_gate("a")
        print(group.recv(np.empty(1 << 22), 1).all())
    """
    assert sandbox.run(source).lines(0) == ["True"]


@pytest.mark.parametrize(
    ("ending", "has_failed"),
    [
        ("1 / 0", True),
        ("try: 1 / 0\nfinally: print()", True),
        ("with open(__file__): 1 / 0", True),
        ("try: 1 / 0\nexcept KeyError: pass", True),
        ("try: 1 / 0\nexcept Exception: raise", True),
        ("try: 1 / 0\nexcept Exception as error: raise error", True),
        ("try: 1 / 0\nexcept Exception: sys.last_traceback = sys.exc_info()[2]\nsys.exit()", False),
    ],
)
@pytest.mark.heavy
def test_only_an_error_that_ends_the_script_is_its_failure(sandbox, ending, has_failed):
    start = """
import atexit
from oarlock.kernels.work_queue import script_has_failed
atexit.register(lambda: print(script_has_failed()))
"""
    job = sandbox.run(start + ending, n=1, code=int(has_failed))
    assert job.out.split()[-1] == str(has_failed)


@pytest.mark.peers
def test_a_backward_pass_on_gpus_that_is_cut_short_pairs_with_no_later_one(gpus):
    source = """
        import oarlock
        from oarlock import train
        from oarlock.train.reducer import Reducer
        train.set_device("gpu")
        layers = train.nn.Sequential(*[train.nn.Linear(4, 4) for _ in range(3)])
        model = train.DataParallel(layers, comm_buffer_size=1e-6, last_comm_buffer_size=1e-6)
        checkpoint = train.Checkpoint("run.safetensors", model=model)
        def step():
            model(train.ones([1, 4])).sum().backward()
        def interrupt(_):
            raise KeyboardInterrupt
        step()
        Reducer.on_end = interrupt
        try:
            step()
        except (KeyboardInterrupt, oarlock.PeerLost):
            try:
                step()
            except oarlock.Error:
                print("refused")
            checkpoint.save(step=1)
    """
    assert gpus.run(source).out.count("refused") == 2
    assert (gpus.folder / "run.safetensors").exists()
