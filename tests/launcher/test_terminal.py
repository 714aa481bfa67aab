"""Jobs on a real terminal: Ctrl-C, Ctrl-Z, progress bars, prompts and breakpoints.

Each test types keys, and checks what a person would see on the screen.
"""

import shlex

import psutil
from harness import OARLOCK

SLOW_FINALLY = """
    import multiprocessing
    def child():
        try: forever()
        except KeyboardInterrupt: pass
    for _ in range(2):
        multiprocessing.get_context("fork").Process(target=child).start()
    try:
        print("ready"); forever()
    finally:
        print("cleaning"); await_gate("a"); print("cleaned")
"""

# A script with a short --stall-timeout begins with this. On a busy machine, its imports alone
# would otherwise look like a stall. pdb is imported here for the same reason.
TALKS_WHILE_STARTING = """
    import threading
    def talk():
        while not started.wait(0.2): print("starting")
    started = threading.Event()
    threading.Thread(target=talk).start()
    import oarlock, pdb, subprocess
    oarlock.init().barrier(); started.set()
"""
WAITS_FOR_RANK_1 = """
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    group = oarlock.init()
    group.barrier()
    oarlock.init(timeout=3)
    print("ready")
    if rank == 1: await_gate("a")
    group.barrier()
    print("finished")
"""
BREAKPOINT = """
    import oarlock
    group = oarlock.init()
    group.barrier()
    oarlock.init(timeout=2)
    secret = 6 * 7 + rank
    if rank == 1:
        breakpoint()
    else:
        print("rank 0 waits")
    group.barrier()
    print("finished", secret)
"""


def launch(sandbox, source, *flags, **size):
    return sandbox.terminal("launch", "-n", "2", *flags, sandbox.script(source), **size)


def test_one_ctrl_c_lets_finally_run(sandbox):
    terminal = launch(sandbox, SLOW_FINALLY).expect("ready", 2).type("\x03").expect("cleaning", 2)
    sandbox.open_gate("a")
    text = terminal.finish(130).text
    assert text.count("cleaned") == 2
    assert text.count("oarlock:") == 1
    assert "finally" not in text
    assert sandbox.survivors() == []


def test_a_second_ctrl_c_kills(sandbox):
    terminal = launch(sandbox, SLOW_FINALLY, "--grace", "600").expect("ready", 2)
    terminal.type("\x03").expect("cleaning", 2).type("\x03").finish(130)
    assert "cleaned" not in terminal.text
    assert sandbox.survivors() == []


def test_ctrl_z_stops_the_whole_job_and_its_clock(sandbox):
    script = sandbox.script(TALKS_WHILE_STARTING + WAITS_FOR_RANK_1)
    command = shlex.join([*OARLOCK, "launch", "-n", "2", "--stall-timeout", "3", script])
    shell = sandbox.terminal("--norc", "-i", command=["bash"])
    shell.type(command + "\n").expect("ready", 2)
    (keeper,) = psutil.Process(shell.child.pid).children()
    shell.type("\x1a").expect("Stopped")
    sandbox.status(keeper, lambda ranks: ranks[1]["state"] == "suspended")
    below_agent = keeper.children()[0].children(recursive=True)
    assert [process.status() for process in below_agent] == ["stopped"] * 4
    sandbox.open_gate("a")
    # The job stays suspended for longer than either timeout.
    shell.type("sleep 3.5; fg; exit\n").finish(0)
    assert shell.text.count("finished") == 2


def test_bars_redraw_in_place_below_the_lines(sandbox):
    source = """
        from tqdm import tqdm
        for step in tqdm(range(100), f"bar{rank}", mininterval=0, miniters=1):
            if step == 40: await_gate("a"); print("a message")
            if step == 70: await_gate("b")
    """
    terminal = launch(sandbox, source).expect("40/100", 2)
    sandbox.open_gate("a")
    rows = terminal.expect("70/100", 2).expect("a message", 2).expect("70/100", 2).text.splitlines()
    assert sorted(rows[:2]) == ["[0] a message", "[1] a message"]
    assert [row[:14] for row in rows[2:]] == ["[0] bar0:  70%", "[1] bar1:  70%"]
    sandbox.open_gate("b")
    assert sorted(row[:14] for row in terminal.finish(0).text.splitlines()[2:]) == [
        "[0] bar0: 100%",
        "[1] bar1: 100%",
    ]


def test_unfinished_lines_wider_than_the_screen_leave_no_debris(sandbox):
    source = "print('é' * 100, end=''); await_gate('a'); print('\\rshort')"
    terminal = launch(sandbox, source, columns=40).expect("] éé", 2)
    sandbox.open_gate("a")
    assert sorted(terminal.finish(0).text.splitlines()) == ["[0] short", "[1] short"]


def test_rank_0_can_prompt(sandbox):
    terminal = launch(sandbox, "if rank == 0: print('hello', input('name? '))").expect("name?")
    assert "hello Ada" in terminal.type("Ada\n").finish(0).text


def test_a_breakpoint_gets_the_terminal_and_pauses_timeouts(sandbox):
    source = TALKS_WHILE_STARTING + BREAKPOINT
    terminal = launch(sandbox, source, "--show-ranks", "0", "--stall-timeout", "2.5")
    terminal.expect("(rank 1 Pdb)").type("import time; time.sleep(3); print('it is', secret)\n")
    terminal.expect("it is 43").expect("(rank 1 Pdb)", 2).type("continue\n").finish(0)
    assert "[0] finished 42" in terminal.text
    assert "finished 43" not in terminal.text
    assert "warning" not in terminal.text


def test_quitting_the_debugger_ends_the_job(sandbox):
    source = BREAKPOINT.replace("timeout=2", "timeout=600")
    terminal = launch(sandbox, source, "--max-restarts", "2").expect("(rank 1 Pdb)")
    assert "rank 1 quit the debugger" in terminal.type("quit\n").finish(1).text
    assert "restart" not in terminal.text


def test_ranks_take_turns_at_the_prompt(sandbox):
    terminal = launch(sandbox, "breakpoint()\nprint('after')")
    for turn in 1, 2:
        terminal.expect("Pdb)", 2 * turn - 1).type("p f'I am {rank}'\n")
        terminal.expect("Pdb)", 2 * turn).type("c\n")
    assert "'I am 0'" in terminal.finish(0).text
    assert "'I am 1'" in terminal.text


def test_closing_the_terminal_ends_the_job(sandbox):
    terminal = launch(sandbox, "print('ready'); forever()").expect("ready", 2)
    terminal.child.ptyproc.fileobj.close()
    assert terminal.child.wait() == 129


def test_a_background_job_leaves_the_keyboard_to_the_shell(sandbox):
    source = "print('read', repr(sys.stdin.read()))\nbreakpoint()\nprint('after')"
    command = shlex.join([*OARLOCK, "launch", sandbox.script(source)])
    shell = sandbox.terminal("--norc", "-i", command=["bash"]).type(command + " &\n")
    shell.expect("read ''").expect("at a breakpoint").type("echo $((6 * 7))$?\n").expect("420")
    shell.type("fg; exit\n").expect("Pdb)").type("c\n").finish(0)
    assert "[0] after" in shell.text
