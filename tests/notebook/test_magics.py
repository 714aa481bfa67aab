"""%pool and %%ranks, in a real kernel and in IPython on a terminal."""

import re
import sys

import nbformat
import pytest
from front_end import PATIENT_MERGING, execute
from harness import PRELUDE, ROOT

from oarlock.errors import SettingError
from oarlock.notebook.options import parse_pool_line, parse_ranks


def test_the_magics_lines_are_parsed():
    line = parse_pool_line("-n 4 --env 'A=b c' --preload=torch  # four")
    assert sorted(line.flags) == [("env", "A=b c"), ("nprocs", "4"), ("preload", "torch")]
    assert [parse_ranks(text) for text in ("", "2, 0", "[1-3] # some")] == [None, [0, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("parse", "line", "message"),
    [
        (parse_pool_line, "--preloa torch", "--preload"),
        (parse_pool_line, "-n", "requires an argument"),
        (parse_pool_line, "--env 'A", "no closing quotation"),
        (parse_pool_line, "-m", "runs cells"),
        (parse_pool_line, "-n 2 --close", "only one of those"),
        (parse_ranks, "print(1)", "on the next line"),
        (parse_ranks, "-1", "not a list of ranks"),
        (parse_ranks, "2-1", "not a list of ranks"),
    ],
)
def test_bad_lines_are_explained(parse, line, message):
    with pytest.raises(SettingError, match=message):
        parse(line)


def refusal(kernel, source, error):
    """Return the message of an error, after checking that it is shown as one line."""
    (line,) = kernel.run(source, error).error["traceback"]
    return line


def test_cells_run_on_ranks_that_outlive_errors_and_interrupts(sandbox, kernel):
    kernel.run(PATIENT_MERGING + "\n%load_ext oarlock")
    assert "there is no pool" in refusal(kernel, "%%ranks\n1", "Error")
    assert "<table>" in kernel.run("%pool -n 3").shown("text/html")[0]
    kernel.run("%%ranks\n" + PRELUDE + "import types; box = types.SimpleNamespace(weight=rank)")
    cell = kernel.run("%%ranks\nprint('all', end='')\nrank % 2")
    assert sorted(cell.lines) == ["[0,2] 0", "[0-2] all", "[1] 1"]
    assert kernel.run("%%ranks 0,2\n'<b>'").outputs[0]["data"] == {"text/plain": "[0,2] '<b>'"}
    assert kernel.run("%%ranks\nrank;").text == ""
    assert kernel.run("%%ranks 1\nimport asyncio\nawait asyncio.sleep(0, 5)").text == "[1] 5\n"

    cell = kernel.run("%%ranks\nkept = 7\nif rank == 1: {}['key']  # here", "RankFailed")
    shown = "\n".join(cell.error["traceback"])
    assert shown.startswith("RankFailed: rank 1 raised KeyError")
    assert "line 3, in <module>\n    if rank == 1: {}['key']  # here" in shown
    assert shown.count('File "') == 1
    assert "pool.push(me=me)" in kernel.run("%%ranks\nme", "RankFailed").error["evalue"]
    assert "there is no rank 3" in refusal(kernel, "%%ranks 3\n1", "SettingError")
    assert "plain Python" in refusal(kernel, "%%ranks\n!ls", "SettingError")
    assert "-n" in refusal(kernel, "%pool -n many", "SettingError")
    assert "^\nSyntaxError" in refusal(kernel, "%%ranks\n1 +", "Error")

    cell = kernel.start("%%ranks\nprint('ready'); forever()").expect("ready")
    kernel.interrupt()
    assert cell.finish("KeyboardInterrupt").error["traceback"] == ["KeyboardInterrupt"]
    assert "is kept" in kernel.run("%pool -n 3").text
    assert kernel.run("%%ranks\nkept").text == "[0-2] 7\n"

    kernel.run("import oarlock.notebook.magics as magics; magics._COMPLETE_WITHIN = 1e6")
    assert "box.weight" in kernel.complete("%%ranks\nx = box.we")
    assert "kept" in kernel.complete("%%ranks 1\nx = kep")
    assert "kept" not in kernel.complete("x = kep")

    # Work in the background prints in its own cell, and is not disturbed by other cells.
    first = kernel.run("pool = %pool\nfuture = pool.submit(lambda: print(await_gate('a')))")
    assert "kept" not in kernel.complete("%%ranks\nx = kep")
    assert "busy" in refusal(kernel, "%%ranks\n1", "Error")
    cell = kernel.start("print('ready', flush=True); forever()").expect("ready")
    sandbox.open_gate("a")
    first.expect("[0-2] None")
    kernel.interrupt()
    assert cell.finish("KeyboardInterrupt").text == "ready\n"
    assert kernel.run("future.result()").text == "[None, None, None]\n"


@pytest.mark.heavy
def test_pools_are_replaced_restarted_closed_and_adopted(kernel):
    kernel.run("%load_ext oarlock\n%pool -n 1")
    kernel.run("%%ranks\nx = 1")
    kernel.run("%reload_ext oarlock")
    cell = kernel.start("%%ranks\nbreakpoint()\nx")
    kernel.answer("!x += 1")
    kernel.answer("continue")
    assert cell.finish().lines[-1] == "[0] 2"
    cell = kernel.start("%%ranks\nbreakpoint()\nx = 0")
    kernel.prompt()
    kernel.interrupt()
    cell.finish("KeyboardInterrupt")
    assert kernel.run("%%ranks\nx").text == "[0] 2\n"
    kernel.run("%%ranks\nimport os; os.write(2, b'old news')")
    cell = kernel.run("%%ranks\nos.write(2, b'last words'); os._exit(3)", "RankFailed")
    assert "last words" in cell.text
    assert cell.error["evalue"].endswith("on stderr:\n  last words")
    kernel.run("%%ranks\nx = 1")
    kernel.run("%pool --restart")
    assert "NameError" in kernel.run("%%ranks\nx", "RankFailed").error["evalue"]
    assert "variables are lost" in kernel.run("%pool -n 2").text
    kernel.run("from oarlock.launcher.notebook import output; output._STEP = 1e6")
    cell = kernel.start("%%ranks\nbreakpoint()\npass")
    assert kernel.answer("quit") == "(rank 0 Pdb) "
    if sys.version_info >= (3, 14):
        kernel.answer("y")
    cell.finish("RankFailed")
    kernel.run("%pool --close")
    assert "there is no pool" in refusal(kernel, "%pool", "Error")
    kernel.run("mine = oarlock.Pool(1)\nmine.push(x=5)\n%pool mine")
    assert kernel.run("%%ranks\nx").text == "[0] 5\n"


@pytest.mark.heavy
def test_the_magics_work_on_a_terminal(sandbox):
    sandbox.environ["IPYTHONDIR"] = str(sandbox.folder)
    ipython = [
        sys.executable,
        "-m",
        "IPython",
        "--simple-prompt",
        "--no-banner",
        "--colors=nocolor",
    ]
    terminal = sandbox.terminal(command=ipython)
    lines = [
        ("%load_ext oarlock", "In [2]"),
        ("%pool -n 2", "In [3]"),
        ("%%ranks 1\nimport time; x = 6; display(x * 6); x * 7\n\n", "[1] 36\n[1] 42"),
        ("%%ranks 1\nprint('ready', x); time.sleep(1000)\n\n", "ready 6"),
    ]
    terminal.expect("In [1]")
    for line, expected in lines:
        terminal.type(line + "\n")
        terminal.expect(expected)
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.type("%%ranks 1\nx / 0\n\n\n")
    terminal.expect("RankFailed: rank 1 raised ZeroDivisionError")
    terminal.type("exit\n")
    terminal.finish(0)


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.timeout(600)  # On a busy machine, PyTorch's imports alone can take minutes.
def test_the_example_trains_over_several_cells(sandbox):
    notebook = nbformat.read(ROOT / "examples" / "pool.ipynb", as_version=4)
    execute(sandbox, notebook, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (error,) = [output for output in outputs if output.output_type == "error"]
    assert "rank 1 raised RuntimeError" in error.evalue
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    # On a busy machine, the kernel may send one line in several pieces, and late output with it.
    printed = "".join(output.get("text", "") for output in notebook.cells[-2].outputs)
    steps, first, last = re.search(r"(\d+) steps: (\S+) to (\S+)", printed).groups()
    assert steps == "400"
    assert float(last) < float(first) / 10
