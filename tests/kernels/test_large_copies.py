"""Runs ranks/large_copies.py, which tries the edges of the copies through shared memory."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "ranks" / "large_copies.py"


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("ranks", "mebibytes"),
    [pytest.param(2, 32, marks=pytest.mark.heavy), pytest.param(3, 17, marks=pytest.mark.slow)],
)
def test_no_byte_is_misplaced_at_any_length_or_alignment(sandbox, ranks, mebibytes):
    job = sandbox.oarlock("launch", "-n", ranks, PROGRAM, mebibytes)
    assert job.lines(ranks - 1) == ["all correct"]


@pytest.mark.heavy
def test_a_gather_in_place_makes_no_copy(on_both):
    source = """
        import tracemalloc, ml_dtypes
        tracemalloc.start()
        for dtype in np.float32, ml_dtypes.bfloat16:  # Only the first takes the shortcut.
            table = np.full((2, 2**20), rank, dtype)
            tracemalloc.reset_peak()
            group.all_gather(table[rank], out=table)
            now, peak = tracemalloc.get_traced_memory()
            print(peak - now < 2**20, *table[:, -1].astype(int))
        tracemalloc.stop()  # It would slow the imports of the next backend.
    """
    assert on_both(source)[1] == ["True 0 1"] * 2
