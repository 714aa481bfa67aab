"""The report's page: what it points out, and how it looks in a real browser."""

import html
import json
import re
import shutil
import subprocess

import made_up_job
import pytest

from oarlock.plots.series import Usage
from oarlock.records.jobs import open_jobs
from oarlock.records.samples import Sample
from oarlock.views import report_page
from oarlock.views.report import Report

NASTY = '</title></style><script>document.title="run"</script><img src=x onerror=alert(1)>'

# This page shows the report in a frame of some width and theme, and writes down what it finds.
INSPECTOR = """
<iframe src="report.html" style="width: %dpx; height: 900px; color-scheme: %s"></iframe>
<script>
onload = () => {
  const page = frames[0].document, style = node => frames[0].getComputedStyle(node);
  const labels = [...page.querySelectorAll("svg text")].map(node => {
    const box = node.getBoundingClientRect(), frame = node.closest("svg").getBoundingClientRect();
    return {text: node.textContent, box: [box.left, box.top, box.right, box.bottom],
            is_inside: box.left >= frame.left && box.right <= frame.right
              && box.top >= frame.top - 1 && box.bottom <= frame.bottom + 1};
  });
  const colours = (selector, property) =>
    [...new Set([...page.querySelectorAll(selector)].map(node => style(node)[property]))];
  document.body.textContent = "FOUND" + JSON.stringify({
    labels,
    first_lines: page.body.innerText.split("\\n").filter(Boolean).slice(0, 2),
    active_elements: page.querySelectorAll("script, img, link, iframe, a").length,
    scrolls_sideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    background: style(page.body).backgroundColor,
    text_colours: [...colours("h1, p, dt, dd, th", "color"), ...colours("svg text", "fill")],
    line_colours: colours("svg path[stroke]", "stroke"),
  }) + "FOUND";
};
</script>
"""


def page_of(tmp_path, **job):
    (recorded,) = open_jobs([made_up_job.write(str(tmp_path), **job)])
    return report_page.render(Report(recorded))


def contrast(one, other):
    """Return the ratio of two colours' luminances, as the accessibility guidelines define it."""

    def luminance(colour):
        red, green, blue = (
            ((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)[:3]
        )
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    darker, lighter = sorted([luminance(one), luminance(other)])
    return lighter / darker


def overlap(one, other):
    """Labels may touch by 2 pixels, as their boxes include room above and below the letters."""
    return (
        one[0] < other[2] and other[0] < one[2] and one[1] < other[3] - 2 and other[1] < one[3] - 2
    )


@pytest.mark.parametrize(
    ("ranks", "width", "theme"),
    [(256, 1100, "dark"), (24, 400, "light"), (256, 1100, "light"), (8, 1100, "dark")],
)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_the_page_is_readable_in_a_browser(tmp_path, ranks, width, theme):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    page = page_of(tmp_path, ranks=ranks, job_id=NASTY, command=[NASTY, "x" * 500])
    (tmp_path / "report.html").write_text(page)
    (tmp_path / "inspector.html").write_text(INSPECTOR % (width, theme))
    command = [
        *("chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *("--dump-dom", f"file://{tmp_path}/inspector.html"),
    ]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(html.unescape(dump.split("FOUND")[-2]))

    assert len(page) < 300_000
    assert found["first_lines"] == [
        f"Job {NASTY} failed with exit code 1",
        f"rank {made_up_job.idle_rank(ranks)} raised TimeoutError: no batch has arrived",
    ]
    assert (found["active_elements"], found["scrolls_sideways"]) == (0, False)
    assert (contrast(found["background"], "0 0 0") > 10) == (theme == "light")
    assert min(contrast(each, found["background"]) for each in found["text_colours"]) >= 4.5
    assert min(contrast(each, found["background"]) for each in found["line_colours"]) >= 3
    labels = found["labels"]
    assert f"rank {made_up_job.leaking_rank(ranks)}" in [label["text"] for label in labels]
    for index, label in enumerate(labels):
        assert label["is_inside"], label
        assert [other for other in labels[:index] if overlap(label["box"], other["box"])] == []


def test_the_leak_and_the_idle_rank_are_named_and_a_jobs_text_stays_text(tmp_path):
    page = page_of(tmp_path, ranks=16, job_id=NASTY, command=[NASTY, "\udcff\x1b"])
    assert re.findall(r"Rank (\d+) used \S+( GB)? of (\w+)", page) == [
        ("6", " GB", "memory"),
        ("12", "", "CPU"),
    ]
    assert "<script" not in page
    assert "<img" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert "\\udcff\\x1b" in page


def test_ranks_that_are_alike_have_no_outlier_and_a_pause_is_a_gap():
    times = [*range(1, 40), *range(61, 101)]
    samples = [
        Sample(float(time), rank, 1.0, 100.0 + rank, 10**9 + rank * 10**7, 0)
        for time in times
        for rank in range(4)
    ]
    usage = Usage(samples, 0, 100)
    assert usage.findings() == []
    memory = usage.metrics[0].series[0]
    assert (memory[50], memory[150], memory[250]) == (10**9, None, 10**9)
