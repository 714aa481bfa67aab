"""Check the README and docs/: the Python snippets run, oarlock accepts the commands that the pages
show, and every link leads to a file and a heading that exist. test_tutorial.py checks the commands
whose output is shown too.
"""

import re
import shlex
import sys
from typing import NamedTuple

import pytest
from harness import ROOT

PAGES = {page.stem: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


class Setup(NamedTuple):
    """How to run a page's Python snippets, which are joined into one script."""

    flags: str | None  # for `oarlock launch`, or None to run the script with plain Python
    prelude: str = ""  # defines the names that the page leaves to the reader


SETUPS = {
    "README": Setup(None),
    "collectives": Setup(
        "-n 2", "import numpy; other = 1 - rank; mine = numpy.ones(2); theirs = numpy.ones(2)"
    ),
    "datasets": Setup(None),
    "failures": Setup(
        "-n 2", "import numpy as np, oarlock; group = oarlock.init(); steps = 3; train = print"
    ),
    "fleet": Setup("--server-num 2 -n 2"),
    # NumPy stands in for CuPy here. `make gpu-check` makes the same calls on a GPU.
    "gpu": Setup("-n 2", "import numpy as cupy, oarlock"),
    "loop": Setup("-n 2"),
    "migrating": Setup("-n 2"),
    "paddle": Setup(
        None,
        "from oarlock.compat.paddle.modules import install; install()\n"
        "import paddle, paddle.distributed as dist; model = paddle.nn.Linear(2, 1)\n"
        "optimizer = paddle.optimizer.Adam(parameters=model.parameters())",
    ),
    "pools": Setup(None),
    "programs": Setup("-n 2"),
    "pytorch": Setup("-n 2 --preload torch", "import torch"),
    "recovery": Setup("-n 2 --preload torch", "import torch"),
    "spawn": Setup(None, "import oarlock; func = print; options = {}"),
    "training": Setup("-n 2"),
}


def code_blocks(page, language):
    """Return the text of each of the page's fenced blocks in this language."""
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)


def pages_with_snippets():
    cases = []
    for page in sorted(PAGES):
        if page == "tutorial" or not code_blocks(page, "python"):
            continue
        marks = []
        if "torch" in SETUPS[page].prelude:
            marks.append(pytest.mark.peers)
        cases.append(pytest.param(page, marks=marks))
    return cases


def shown_commands():
    """Return each distinct `oarlock` command in a console block, without its comment or pipe."""
    commands = set()
    for page in PAGES:
        for block in code_blocks(page, "console"):
            if page == "tutorial" or "examples/hang.py" in block:
                continue
            found = re.findall(r'^\$ (?:eval "\$\()?(oarlock [^|#)\n]*)', block, re.M)
            commands.update(command.strip() for command in found)
    cases = []
    for command in sorted(commands):
        if "[options]" in command:  # This is a synopsis, not a command.
            continue
        marks = []
        if "torch" in command:  # The tutorial's test gives the same options to a real script.
            marks += [pytest.mark.peers, pytest.mark.slow]
        cases.append(pytest.param(command, marks=marks))
    return cases


def anchors(path):
    """Return the anchor that GitHub gives each heading of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", pages_with_snippets())
@pytest.mark.heavy
def test_snippets(sandbox, page):
    setup = SETUPS[page]
    script = sandbox.script("\n".join([setup.prelude, *code_blocks(page, "python")]))
    if setup.flags:
        job = sandbox.launch(*setup.flags.split(), script)
    else:
        job = sandbox.popen([sys.executable, script])
    assert not job.finish(0).err


@pytest.mark.timeout(180)  # One command loads PyTorch for eight ranks.
@pytest.mark.parametrize("command", shown_commands())
@pytest.mark.heavy_after(2)
def test_commands(sandbox, command):
    # The fixed ports of the manual may be in use, so replace them with free ones.
    command = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda _: str(sandbox.port()), command)
    _, subcommand, *arguments = shlex.split(command)
    sandbox.script("", "train.py")
    if subcommand == "launch" and "--hosts" in arguments:
        # `oarlock env` takes the same options, and does not contact the hosts.
        subcommand = "env"
    if subcommand in ("logs", "report", "stop", "wait"):
        sandbox.launch("--job-id=a1b2c3", "true").finish(0)
    if subcommand in ("rendezvous", "bench"):
        # These two would run for a long time, and they have their own tests.
        arguments.append("--help")
    run = sandbox.oarlock
    if subcommand in ("env", "manifest", "report"):  # These need no process of their own.
        run = sandbox.call
    assert "error" not in run(subcommand, *arguments).err


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page]
        if target:
            path = path.parent / target
        assert path.exists()
        if anchor:
            assert anchor in anchors(path)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+)\.md\) \|", PAGES["README"].read_text())
    assert set(listed) == PAGES.keys() - {"README"}
