"""An interrupt may come at any moment in the caller of spawn()."""

import sys

import pytest

# Each round interrupts a whole use of a job once. Half of the rounds count the calls and returns of
# functions, and raise at a chosen one, as a signal handler could. Those find the narrow gaps. The
# others use a timer, which mostly finds the waits.
CALLER = """
    import inspect, multiprocessing, random, time, cloudpickle, psutil, oarlock
    pipe, _ = multiprocessing.Pipe()
    swallowed = []
    sys.unraisablehook = swallowed.append
    jobs = []

    def work(pipe, fails):
        print("some output")
        if fails:
            raise KeyError
        return 7

    def use(fails):
        if fails:
            try:
                oarlock.spawn(work, [pipe, True])
            except oarlock.RankFailed as error:
                assert isinstance(error.__cause__, KeyError)
            return
        jobs.append(oarlock.spawn(work, [pipe, False], join=False))
        with jobs[-1] as job:
            job.join(0)
            assert job.processes[0].pid and repr(job)
            assert job.return_queues[0].get() == job.results[0] == 7

    def interrupt(*_):
        global was_raised
        was_raised = True
        raise KeyboardInterrupt

    def count_calls(frame, event, argument):
        global calls
        # A generator is also called when it is closed, and no handler runs there.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        is_a_moment = event == "c_return" or (event == "call" and not is_generator)
        if is_a_moment and frame.f_code.co_filename != __file__:
            calls += 1
            if calls == target:
                signal.raise_signal(signal.SIGALRM)

    def held():
        me = psutil.Process()
        registered = cloudpickle.list_registry_pickle_by_value()
        spawning = multiprocessing.context.get_spawning_popen()
        return me.num_fds(), me.children(), registered, spawning, signal.getsignal(signal.SIGINT)

    signal.signal(signal.SIGALRM, interrupt)
    use(False)
    calls, target, began = 0, -1, time.monotonic()
    sys.setprofile(count_calls)
    use(False)
    sys.setprofile(None)
    most_calls, duration, before = calls, time.monotonic() - began, held()

    moments = random.Random(int(sys.argv[1]))
    arrived = 0
    for number in range(int(sys.argv[2])):
        calls, target, was_raised = 0, moments.randint(1, most_calls), False
        try:
            if number % 2:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, duration))
            else:
                sys.setprofile(count_calls)
            use(fails=number % 3 == 0)
            sys.setprofile(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not was_raised, (number, swallowed)
        except KeyboardInterrupt:
            sys.setprofile(None)
            arrived += 1
        # An interrupt that comes before a method has begun leaves the job to whoever holds it.
        while jobs:
            jobs.pop().terminate()
        assert held() == before, (number, held(), before)
    use(False)
    print("arrived", arrived)
"""


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 16), pytest.param(1, 100, marks=pytest.mark.slow)]
)
@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_an_interrupt_arrives_and_leaves_nothing_behind(sandbox, seed, rounds):
    job = sandbox.popen([sys.executable, sandbox.script(CALLER), seed, rounds]).finish(0)
    assert int(job.out.split()[-1]) > 0


def test_ctrl_c_while_the_keeper_starts_prints_no_traceback(sandbox):
    # The keeper's Python imports this module while it starts.
    (sandbox.folder / "startup").mkdir()
    sandbox.script("os.killpg(0, signal.SIGINT)", "startup/sitecustomize.py")
    source = """
        import oarlock
        os.environ["PYTHONPATH"] = "startup"
        try:
            oarlock.spawn(forever, env={"PYTHONPATH": ""})
        except KeyboardInterrupt:
            print("interrupted")
    """
    job = sandbox.python(source, start_new_session=True).finish(0)
    assert job.out == "interrupted\n"
    launchers_lines = [line for line in job.err.splitlines() if not line.startswith("[0]")]
    assert all(line.startswith("oarlock: ") for line in launchers_lines), job.err
