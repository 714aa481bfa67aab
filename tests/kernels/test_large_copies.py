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


@pytest.mark.heavy_after(1)
def test_a_gather_in_place_makes_no_copy(sandbox, backend):
    source = """
        import tracemalloc, ml_dtypes, numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        tracemalloc.start()
        for dtype in np.float32, ml_dtypes.bfloat16:  # Only the first takes the shortcut.
            table = np.full((2, 2**20), rank, dtype)
            tracemalloc.reset_peak()
            group.all_gather(table[rank], out=table)
            now, peak = tracemalloc.get_traced_memory()
            print(peak - now < 2**20, *table[:, -1].astype(int))
    """
    assert sandbox.run(source).lines(1) == ["True 0 1"] * 2
