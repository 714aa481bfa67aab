"""Runs ranks/large_copies.py, which tries the edges of the copies through shared memory."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "ranks" / "large_copies.py"
heavy = pytest.mark.heavy


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("ranks", "mebibytes"),
    [(2, 1), pytest.param(2, 32, marks=heavy), pytest.param(3, 17, marks=heavy)],
)
def test_no_byte_is_misplaced_at_any_length_or_alignment(sandbox, ranks, mebibytes):
    job = sandbox.oarlock("launch", "-n", ranks, PROGRAM, mebibytes)
    assert job.lines(ranks - 1) == ["all correct"]
