"""Jobs on a real terminal: Ctrl-C, Ctrl-Z, progress bars, prompts and breakpoints.

Each test types keys, and checks what a person would see on the screen.
"""

import shlex
import time

import psutil
import pytest
from harness import ENDLESS_GRACE, OARLOCK, wait_until

CTRL_C = "\x03"
CTRL_Z = "\x1a"

# Each rank has two children, and all six processes say "ready" once they can handle Ctrl-C.
SLOW_FINALLY = """
    import multiprocessing
    def child():
        try:
            os.write(1, b"ready\\n")
            forever()
        except KeyboardInterrupt:
            pass
    for _ in range(2):
        multiprocessing.get_context("fork").Process(target=child).start()
    try:
        os.write(1, b"ready\\n")
        forever()
    finally:
        print("cleaning")
        await_gate("a")
        print("cleaned")
"""

BREAKPOINT = """
    import oarlock
    group = oarlock.init()
    secret = 6 * 7 + rank
    if rank == 1:
        breakpoint()
    group.barrier()
    print("finished", secret)
"""


def launch(sandbox, source, *flags, **size):
    """Start a script on two ranks, and return its `Terminal`."""
    return sandbox.terminal("launch", "-n", 2, *flags, sandbox.script(source), **size)


def launch_from_a_shell(sandbox, source, *flags, suffix=""):
    """Type the launch command and `suffix` into an interactive Bash, and return its `Terminal`."""
    command = shlex.join([*OARLOCK, "launch", *flags, sandbox.script(source)])
    return sandbox.terminal("--norc", "-i", command=["bash"]).type(f"{command}{suffix}\n")


def suspend(shell):
    """Press Ctrl-Z, and wait until all below the agent has stopped. Return the keeper."""
    (keeper,) = psutil.Process(shell.child.pid).children()
    (agent,) = keeper.children()
    shell.type(CTRL_Z).expect("Stopped")

    def all_have_stopped():
        return all(child.status() == "stopped" for child in agent.children(recursive=True))

    wait_until(all_have_stopped, "the ranks and their children have stopped")
    return keeper


def test_one_ctrl_c_lets_finally_run(sandbox):
    terminal = launch(sandbox, SLOW_FINALLY, ENDLESS_GRACE).expect("ready", 6)
    terminal.type(CTRL_C).expect("cleaning", 2)
    sandbox.open_gate("a")
    text = terminal.finish(130).text
    assert text.count("cleaned") == 2
    assert text.count("oarlock:") == 1
    assert "finally" not in text
    assert sandbox.survivors() == []


@pytest.mark.heavy
def test_a_second_ctrl_c_kills(sandbox):
    terminal = launch(sandbox, SLOW_FINALLY, ENDLESS_GRACE).expect("ready", 6)
    terminal.type(CTRL_C).expect("cleaning", 2).type(CTRL_C).finish(130)
    assert "cleaned" not in terminal.text
    assert sandbox.survivors() == []


def test_ctrl_z_stops_the_whole_job_and_fg_resumes_it(sandbox):
    source = """
        import oarlock, subprocess
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        group = oarlock.init()
        print("ready")
        if rank == 1:
            await_gate("a")
        group.barrier()
        child.kill()
        print("finished")
    """
    shell = launch_from_a_shell(sandbox, source, "-n", "2").expect("ready", 2)
    keeper = suspend(shell)
    assert len(keeper.children(recursive=True)) == 5  # the agent, two ranks and their children
    sandbox.status(keeper, lambda ranks: ranks[1]["state"] == "suspended")
    sandbox.open_gate("a")
    shell.type("fg; exit\n").finish(0)
    assert shell.text.count("finished") == 2


@pytest.mark.heavy
def test_ctrl_z_leaves_a_display_and_gives_the_shell_its_cursor(sandbox):
    source = "print('\\x1b[?25lone\\ntwo\\nthree', end=''); await_gate('a')"
    shell = launch_from_a_shell(sandbox, source).expect("three")
    suspend(shell)
    shell.type("echo $((6 * 7))$?\n").expect("42148")
    while shell.screen.cursor.hidden:
        shell.read()
    assert "[0] one\n[0] two\n[0] three" in shell.text
    assert "Stopped" in shell.text
    sandbox.open_gate("a")
    shell.type("fg; exit\n").finish(0)


@pytest.mark.heavy
def test_no_timeout_fires_while_the_job_is_suspended(sandbox):
    """The timeout begins during the pause, so it can fire only after the pause, and then must."""
    source = """
        print("ready")
        await_gate("ab"[rank])
    """
    shell = launch_from_a_shell(sandbox, source, "-n", "2", "--exit-timeout=0.05")
    keeper = suspend(shell.expect("ready", 2))
    # The test wakes rank 0 alone, whose exit starts --exit-timeout.
    sandbox.open_gate("a")
    psutil.Process(sandbox.status(keeper)["ranks"][0]["pid"]).resume()
    sandbox.status(keeper, lambda ranks: ranks[0]["state"] == "exited")
    # Had the timeout fired, this would be time enough for the agent to give up on rank 1's stack.
    shell.type("sleep 1.5; echo slept $((6 * 7))\n").expect("slept 42")
    assert sandbox.status(keeper)["ranks"][1]["state"] == "suspended"
    shell.type("fg; exit\n").finish(124)
    assert "rank 1 still ran" in shell.text
    assert "rank 1:\n  File" in shell.text  # A rank that is still suspended would have no stack.


def test_bars_redraw_in_place_below_the_lines(sandbox):
    source = """
        from tqdm import tqdm
        for step in tqdm(range(100), f"bar{rank}", mininterval=0, miniters=1):
            if step == 40:
                await_gate("a")
                tqdm.write("a message")
            if step == 70:
                await_gate("b")
    """
    terminal = launch(sandbox, source).expect("40/100", 2)
    sandbox.open_gate("a")
    # The bars are erased to print a line, so they are awaited after both lines.
    rows = terminal.expect("a message", 2).expect("70/100", 2).text.splitlines()
    assert sorted(rows[:2]) == ["[0] a message", "[1] a message"]
    assert [row[:14] for row in rows[2:]] == ["[0] bar0:  70%", "[1] bar1:  70%"]
    sandbox.open_gate("b")
    rows = terminal.finish(0).text.splitlines()
    assert sorted(row[:14] for row in rows[2:]) == ["[0] bar0: 100%", "[1] bar1: 100%"]


@pytest.mark.heavy
def test_unfinished_lines_wider_than_the_screen_leave_no_debris(sandbox):
    source = "print('é' * 100, end=''); await_gate('a'); print('\\rshort')"
    terminal = launch(sandbox, source, columns=40).expect("] éé", 2)
    sandbox.open_gate("a")
    assert sorted(terminal.finish(0).text.splitlines()) == ["[0] short", "[1] short"]


def test_a_breakpoint_gets_the_terminal_even_on_a_rank_that_is_not_shown(sandbox):
    terminal = launch(sandbox, BREAKPOINT, "--show-ranks=0")
    terminal.expect("(rank 1 Pdb)").type("print('it is', secret)\n")
    terminal.expect("it is 43").expect("(rank 1 Pdb)", 2).type("continue\n").finish(0)
    assert "[0] finished 42" in terminal.text
    assert "finished 43" not in terminal.text


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("rank_0_then", "state", "code", "summary"),
    [
        ("oarlock.init(timeout=0.05).barrier()", "waiting", 1, "rank 1 kept the others waiting"),
        ("pass", "exited", 124, "rank 1 still ran"),
    ],
    ids=["collective", "exit-timeout"],
)
def test_no_timeout_fires_at_a_breakpoint(sandbox, rank_0_then, state, code, summary):
    """The timeout begins during the pause, so it can fire only after the pause, and then must."""
    source = f"""
        import oarlock
        oarlock.init().barrier()
        if rank == 1:
            breakpoint()
            forever()
        await_gate("a")
        {rank_0_then}
    """
    terminal = launch(sandbox, source, "--exit-timeout=0.05").expect("(rank 1 Pdb)")
    sandbox.open_gate("a")
    sandbox.status(terminal.child, lambda ranks: ranks[0]["state"] == state)
    # Ten times the timeout passes. A longer delay here cannot make the test fail.
    time.sleep(0.5)
    ranks = sandbox.status(terminal.child)["ranks"]
    assert [rank["state"] for rank in ranks] == [state, "debugging"]
    assert summary in terminal.type("continue\n").finish(code).text


@pytest.mark.heavy
def test_quitting_the_debugger_ends_the_job(sandbox):
    terminal = launch(sandbox, BREAKPOINT, "--max-restarts=2").expect("(rank 1 Pdb)")
    assert "rank 1 quit the debugger" in terminal.type("quit\n").finish(1).text
    assert "restart" not in terminal.text


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_a_background_job_leaves_the_keyboard_to_the_shell(sandbox):
    source = """
        print("read", repr(sys.stdin.read()))
        breakpoint()
        print("after")
    """
    shell = launch_from_a_shell(sandbox, source, suffix=" &")
    shell.expect("read ''").expect("at a breakpoint").type("echo $((6 * 7))$?\n").expect("420")
    shell.type("fg; exit\n").expect("Pdb)").type("c\n").finish(0)
    assert "[0] after" in shell.text
