"""Type the commands of the tutorial and of the README's hang, and check the output that they show.

Each line that a page shows must be printed. The order is free, because ranks print at once, and a
slow machine may add warnings of its own. A line of `...` stands for output that the page leaves
out, and `^C` for pressing Ctrl-C once the lines above it have come.
"""

import re
import shlex
import signal

import nbformat
import pytest
from front_end import PATIENT_MERGING, execute
from harness import NEVER, OARLOCK, ROOT
from test_docs import PAGES, code_blocks

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

# These parts of a line differ from run to run.
VARYING = [
    r'(?<=File ")[^"]*/',  # a folder
    r"\b[\d.]+ (ms|s|min|MB|GB)\b|\d+%",  # a measurement
    r"pid \d+( on \S+)?|(?<=^\d) \d+",  # a pid, which may follow the rank in a table, and its host
    r"\b[0-9a-f]{6,8}\b",  # the id of a job or of a record
    r"(?<=python)[\d.]+",  # the version in the interpreter's name
    r"(?<=step )(49|50)",  # a survivor may not have finished the step before the kill
    r"─+",  # a rule, which is as wide as its table
]


def stable_lines(text):
    """Return the set of the text's lines, without their padding and their varying parts."""
    lines = set()
    for line in text.splitlines():
        line = re.sub("|".join(VARYING), "", " ".join(line.split()))
        lines.add(" ".join(line.split()))
    return lines - {"", "...", "^C"}


def type_commands(sandbox, block):
    """Run each command of a console block, and compare its output with the lines below it."""
    for part in re.split(r"^\$ ", block, flags=re.M)[1:]:
        command, _, shown = part.partition("\n")
        _, *arguments = shlex.split(command, comments=True)
        job = sandbox.popen([*OARLOCK, *arguments])
        if shown.endswith("^C\n"):
            while job.pipes and stable_lines(shown) - stable_lines(f"{job.out}\n{job.err}"):
                job.read()
            job.signal(signal.SIGINT).finish(130)
        else:
            job.finish(0)
        printed = f"{job.out}\n{job.err}"
        assert not stable_lines(shown) - stable_lines(printed), f"$ {command}\n{printed}"


@pytest.fixture(autouse=True)
def import_torch_once_for_each_job(sandbox):
    sandbox.environ["OARLOCK_PRELOAD"] = "torch,torch._dynamo"


def test_the_readme_explains_a_hang(sandbox):
    (block,) = [each for each in code_blocks("README", "console") if "examples/hang.py" in each]
    (sandbox.folder / "examples").symlink_to(ROOT / "examples")
    sandbox.environ["OARLOCK_WARN_AFTER"] = "10"
    type_commands(sandbox, block)


def test_the_tutorial(sandbox):
    sandbox.environ["OARLOCK_GRACE"] = str(NEVER)
    for source in code_blocks("tutorial", "python"):
        name = re.match(r"# (\w+\.py)", source)[1]
        (sandbox.folder / name).write_text(source)
    for block in code_blocks("tutorial", "console"):
        type_commands(sandbox, block)

    # A cell's output is the block of text that follows it, if there is one.
    pattern = r"^```ipython\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?"
    steps = re.findall(pattern, PAGES["tutorial"].read_text(), re.M | re.S)
    assert any(shown for _, shown in steps)
    cells = [nbformat.v4.new_code_cell(source) for source, _ in steps]
    # On a busy machine, ranks may print too far apart for their lines to be merged.
    cells.insert(0, nbformat.v4.new_code_cell(PATIENT_MERGING))
    _, *cells = execute(sandbox, nbformat.v4.new_notebook(cells=cells), int(sandbox.patience))
    for cell, (_, shown) in zip(cells, steps, strict=True):
        printed = "".join(output.get("text", "") for output in cell.outputs)
        assert not stable_lines(shown) - stable_lines(printed), printed
