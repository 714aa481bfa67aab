"""Every debugger that is built on bdb gets the terminal, on any rank."""

import pytest


def launch(sandbox, source, *flags):
    """Run the source on rank 1 of two, which has no stdin of its own."""
    script = sandbox.script(f"secret = 6 * 7\nif rank == 0: sys.exit()\n{source}\nprint('after')")
    return sandbox.terminal("launch", "-n", 2, *flags, script)


OPENS_STDIN = """
import pdb
class Own(pdb.Pdb):
    def interaction(self, *args):
        with open("/dev/stdin") as sys.stdin:
            super().interaction(*args)
Own().set_trace()
"""
POST_MORTEM = "import pdb\ntry: 1 / 0\nexcept Exception: pdb.post_mortem()"
IPYTHON = "from IPython.terminal.debugger import set_trace; set_trace()"


@pytest.mark.parametrize(
    ("source", "flags", "prompt"),
    [
        (OPENS_STDIN, [], "(rank 1 Pdb)"),
        (POST_MORTEM, [], "(rank 1 Pdb)"),
        ("import pdb; pdb.set_trace()", ["--preload=pdb"], "(rank 1 Pdb)"),
        ("breakpoint()", ["--env=PYTHONBREAKPOINT=pdb.set_trace"], "(rank 1 Pdb)"),
        (IPYTHON, ["--env=IPYTHONDIR=ipython"], "ipdb>"),
    ],
    ids=["subclass", "post-mortem", "preloaded", "chosen", "ipython"],
)
@pytest.mark.heavy_after(1)
def test_a_debugger_gets_a_prompt(sandbox, source, flags, prompt):
    terminal = launch(sandbox, source, *flags).expect(prompt)
    terminal.type("p secret + 1000\r").expect("1042").expect(prompt, 2)
    assert "[1] after" in terminal.type("c\r").finish(0).text


@pytest.mark.heavy
def test_quitting_a_post_mortem_leaves_the_error_to_be_reported(sandbox):
    terminal = launch(sandbox, f"{POST_MORTEM}; raise").expect("Pdb)")
    assert "rank 1 raised ZeroDivisionError" in terminal.type("q\n").finish(1).text


@pytest.mark.heavy
def test_a_script_that_is_run_under_pdb_can_succeed(sandbox):
    script = sandbox.script("print('done')")
    job = sandbox.oarlock("launch", "-n", 2, "-m", "pdb", "-c", "continue", script)
    assert job.out.count("done") == 2


def test_a_debugger_with_its_own_input_is_left_alone(sandbox):
    source = """
        import io, pdb
        pdb.Pdb(stdin=io.StringIO("p 6 * 7\\nc\\n"), stdout=sys.stdout).set_trace()
        print("after")
    """
    job = sandbox.run(source, n=1)
    assert "(Pdb) 42" in job.out
    assert job.err == ""


@pytest.mark.peers
def test_pytorchs_breakpoint_gets_a_prompt(sandbox):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        secret = 1041 + rank
        dist.breakpoint(rank=1)
        dist.destroy_process_group()
    """
    terminal = sandbox.terminal("launch", "-n2", "--preload=torch", sandbox.script(source))
    terminal.expect("(rank 1 Pdb)")
    terminal.type("up\np secret\n").expect("1042").type("c\n").finish(0)
