"""spawn() in a real Jupyter kernel."""

import os
import signal
import textwrap

import nbclient
import nbformat
import pytest
from front_end import kernel_options
from harness import NEVER, PATIENCE, PRELUDE, ROOT
from jupyter_client.manager import start_new_kernel


@pytest.fixture
def options(sandbox):
    return kernel_options(sandbox)


def execute(options, notebook):
    """Run a notebook, and return its cells with their outputs."""
    nbclient.NotebookClient(notebook, timeout=PATIENCE, kernel_name="python3").execute(**options)
    return notebook.cells


def run_cells(options, *sources):
    """Run each source as a cell, going on after errors, and return the cells."""
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source)) for source in sources]
    for cell in cells:
        cell.metadata.tags = ["raises-exception"]
    return execute(options, nbformat.v4.new_notebook(cells=cells))


def printed(cell):
    """Check that a cell raised no error, and return what it printed."""
    assert [output.evalue for output in cell.outputs if output.output_type == "error"] == []
    return "".join(output.text for output in cell.outputs if output.output_type == "stream")


def test_cells_can_be_spawned_edited_and_spawned_again(options):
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
    define = define.replace("{name}", "{{name}}")
    cells = run_cells(
        options,
        define.format(factor=10),
        "job = oarlock.spawn(train, nprocs=2)\njob",
        "K = 2\nprint(type(job.results[0]) is Model, job.results[0].scale(), Model().scale())",
        define.format(factor=100),
        "background = oarlock.spawn(train, ['a'], join=False)",
        "print('another cell')",
        "open_gate('a'); print(background.results[0].scale())",
        """
        def look():
            name = inspect.getsource(look).split()[1]
            return name, os.environ.get("MPLBACKEND"), os.environ.get("FORCE_COLOR")
        print(oarlock.spawn(look).results)
        """,
    )
    assert printed(cells[1]) == "[0,1] training 10\n"
    assert "<table>" in cells[1].outputs[-1].data["text/html"]
    assert printed(cells[2]) == "True 20 20\n"
    assert printed(cells[5]) == "another cell\n"
    assert printed(cells[6]) == "[0] training 100\n100\n"
    assert printed(cells[7]) == "[('look():', None, None)]\n"


@pytest.mark.heavy
def test_errors_show_the_cells_source(options):
    cells = run_cells(
        options,
        """
        import ctypes, oarlock, resource, threading
        class Diverged(Exception): pass
        def train():
            raise Diverged("loss is nan")  # in this very cell
        def crash():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)  # also here
        """,
        "oarlock.spawn(train, nprocs=2)",
        "import sys; print(type(sys.last_value.__cause__) is Diverged)",
        "oarlock.spawn(crash)",
        "guard = threading.Lock()\ndef locked(): guard.acquire()\noarlock.spawn(locked)",
    )
    assert cells[1].outputs[-1].ename == "RankFailed"
    assert "# in this very cell" in cells[1].outputs[-1].evalue
    assert printed(cells[2]) == "True\n"
    assert "# also here" in cells[3].outputs[-1].evalue
    assert "locked's variable guard, a lock" in cells[4].outputs[-1].evalue


@pytest.mark.heavy
def test_the_example_notebook_runs(options):
    cells = execute(options, nbformat.read(ROOT / "examples" / "spawn.ipynb", as_version=4))
    assert "3.14" in "".join(printed(cell) for cell in cells if cell.cell_type == "code")


@pytest.mark.parametrize("action", ["interrupt", "kill"])
def test_the_ranks_end_with_an_interrupt_or_with_the_kernel(sandbox, options, action):
    source = f"""
        import oarlock
        def work():
            try:
                print("ready", os.getpid()); forever()
            finally:
                print("cleaned", os.getpid())
        oarlock.spawn(work, nprocs=2, grace={NEVER})
    """
    manager, client = start_new_kernel(kernel_name="python3", **options)
    try:
        kernel = sandbox.survivors()
        client.execute(PRELUDE + textwrap.dedent(source))
        # The ranks' output must arrive while the cell is still running.
        text = ""
        while text.count("ready") < 2:
            text += client.get_iopub_msg(timeout=PATIENCE)["content"].get("text", "")
        if action == "kill":
            os.kill(manager.provisioner.pid, signal.SIGKILL)
            assert sandbox.survivors(within=PATIENCE) == []
        else:
            manager.interrupt_kernel()
            message = {}
            while "ename" not in message:
                message = client.get_iopub_msg(timeout=PATIENCE)["content"]
                text += message.get("text", "")
            assert (message["ename"], text.count("cleaned")) == ("KeyboardInterrupt", 2)
            assert sandbox.survivors() == kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
