"""The manual's snippets run, its commands are accepted, and its links lead somewhere."""

import re
import shlex
import sys

import pytest
from harness import ROOT

PAGES = {page.stem: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
TWO = "-n", 2
# For each page: the launcher's flags, or None for plain Python; and the names that it leaves to
# the reader. A page's snippets are joined into one script.
SETTINGS = {
    "README": (None, ""),
    "backends": (TWO, "import torch"),
    "collectives": (
        TWO,
        "import numpy; other, mine, theirs = 1 - rank, numpy.ones(2), numpy.ones(2)",
    ),
    "failures": (
        TWO,
        "import numpy as np, oarlock; group, steps, train = oarlock.init(), 3, print",
    ),
    "fleet": (("--server-num", 2, *TWO), ""),
    "gpu": (TWO, "import numpy as cupy, oarlock"),  # make gpu-check makes the same call on a GPU
    "migrating": (TWO, ""),
    "programs": (TWO, ""),
    "spawn": (None, "import oarlock; func, options = print, {}"),
    "training": (TWO, ""),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)


def commands():
    lines = (
        line for page in PAGES for block in blocks(page, "console") for line in block.split("\n")
    )
    found = (re.search(r"^\$ (?:eval \"\$\()?(oarlock [^|#)]*)", line) for line in lines)
    return sorted({each[1].strip() for each in found if each and "[options]" not in each[1]})


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.peers] * (page == "backends"))
        for page in sorted(PAGES)
        if blocks(page, "python")
    ],
)
def test_snippets(sandbox, page):
    flags, given = SETTINGS[page]
    script = sandbox.script("\n".join([given, *blocks(page, "python")]))
    job = sandbox.launch(*flags, script) if flags else sandbox.popen([sys.executable, script])
    assert not job.finish(0).err


@pytest.mark.timeout(180)  # one command loads PyTorch for eight ranks
@pytest.mark.parametrize(
    "command", [pytest.param(c, marks=[pytest.mark.peers] * ("torch" in c)) for c in commands()]
)
def test_commands(sandbox, command):
    command = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda _: str(sandbox.port()), command)
    _, verb, *words = shlex.split(command)
    sandbox.script("", "train.py")
    if verb == "launch" and "--hosts" in words:
        verb = "env"  # which takes the same options, and contacts nobody
    if verb in ("rendezvous", "bench"):  # they would run for long, and have tests of their own
        words.append("--help")
    assert "error" not in sandbox.oarlock(verb, *words).err


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert set(
        re.findall(r"\(docs/(\w+)\.md\) \|", PAGES["README"].read_text())
    ) == PAGES.keys() - {"README"}
