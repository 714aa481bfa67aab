"""spawn() in a real Jupyter kernel."""

import os
import signal
import textwrap

import nbformat
import pytest
from front_end import Kernel, execute
from harness import NEVER, PATIENCE, PRELUDE, ROOT


def run_cells(sandbox, *sources):
    """Run each source as a cell, going on after errors, and return the cells."""
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source)) for source in sources]
    for cell in cells:
        cell.metadata.tags = ["raises-exception"]
    return execute(sandbox, nbformat.v4.new_notebook(cells=cells))


def printed(cell):
    """Check that a cell raised no error, and return what it printed."""
    assert [output.evalue for output in cell.outputs if output.output_type == "error"] == []
    return "".join(output.text for output in cell.outputs if output.output_type == "stream")


@pytest.mark.heavy
def test_cells_can_be_spawned_edited_and_spawned_again_and_errors_show_their_source(sandbox):
    define = PRELUDE + textwrap.dedent("""
        import inspect, os, oarlock
        import oarlock.launcher.notebook.merging as merging; merging.HOLD = 1e6
        K = 1
        class Model:
            def scale(self): return K * {factor}
        def train(gate=None):
            if gate:
                await_gate(gate)
            print("training", Model().scale())
            return Model()
    """)
    define = define.replace("{name}", "{{name}}")  # `format` must leave the prelude as it is.
    cells = run_cells(
        sandbox,
        define.format(factor=10),
        "job = oarlock.spawn(train, nprocs=2)\njob",
        "K = 2\nprint(type(job.results[0]) is Model, job.results[0].scale(), Model().scale())",
        define.format(factor=100),
        "background = oarlock.spawn(train, ['a'], join=False)",
        "open_gate('a'); print('another cell')\nwhile background.processes[0].is_alive(): pass",
        "print(background.results[0].scale())",
        """
        def look():
            name = inspect.getsource(look).split()[1]
            return name, os.environ.get("MPLBACKEND"), os.environ.get("FORCE_COLOR")
        print(oarlock.spawn(look).results)
        """,
        """
        import ctypes, resource, threading
        class Diverged(Exception): pass
        def train():
            raise Diverged("loss is nan")  # in this very cell
        def crash():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)  # also here
        """,
        "oarlock.spawn(train, nprocs=2)",
        "print(type(sys.last_value.__cause__) is Diverged)",
        "oarlock.spawn(crash)",
        "guard = threading.Lock()\ndef locked(): guard.acquire()\noarlock.spawn(locked)",
    )
    assert printed(cells[1]) == "[0,1] training 10\n"
    assert "mathjax_ignore'><table>" in cells[1].outputs[-1].data["text/html"]
    assert printed(cells[2]) == "True 20 20\n"
    assert printed(cells[5]) == "another cell\n"
    assert printed(cells[6]) == "[0] training 100\n100\n"
    assert printed(cells[7]) == "[('look():', None, None)]\n"
    assert cells[9].outputs[-1].ename == "RankFailed"
    assert "# in this very cell" in cells[9].outputs[-1].evalue
    assert printed(cells[10]) == "True\n"
    assert "# also here" in cells[11].outputs[-1].evalue
    assert "locked's variable guard, a lock" in cells[12].outputs[-1].evalue


@pytest.mark.heavy
def test_the_example_notebook_runs(sandbox):
    cells = execute(sandbox, nbformat.read(ROOT / "examples" / "spawn.ipynb", as_version=4))
    assert "3.14" in "".join(printed(cell) for cell in cells if cell.cell_type == "code")


@pytest.mark.heavy
@pytest.mark.parametrize("action", ["interrupt", "kill", "shut down"])
def test_the_ranks_end_with_an_interrupt_or_with_the_kernel(sandbox, action):
    source = f"""
        def work():
            try:
                print("ready", me()); forever()
            finally:
                print("cleaned", me())
        oarlock.spawn(work, nprocs=2, grace={NEVER}, join={action != "shut down"})
    """
    kernel = Kernel(sandbox)
    try:
        kernel.run("pool = oarlock.Pool(1); future = pool.submit(forever)")
        before = sandbox.survivors()
        cell = kernel.start(source).expect("ready 0").expect("ready 1")
        if action == "interrupt":
            kernel.interrupt()
            assert cell.finish("KeyboardInterrupt").text.count("cleaned") == 2
            assert sandbox.survivors() == before
            assert kernel.run("pool.busy").text == "True\n"
            return
        if action == "kill":
            os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
        else:
            kernel.client.shutdown()  # Unlike the manager, this follows up with no signal.
        assert sandbox.survivors(within=PATIENCE) == []
    finally:
        kernel.close()
