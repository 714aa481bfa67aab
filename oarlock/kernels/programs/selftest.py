"""`oarlock doctor` runs this program on each rank, to check that collectives work on this host."""

import numpy as np

from oarlock.errors import Error
from oarlock.kernels.world import init

# The short array fits in one cache line, and the long array is sent in many chunks.
_LENGTHS = 3, 1_000_003


def main() -> None:
    group = init(timeout=20)
    for length in _LENGTHS:
        ramp = np.arange(length, dtype=np.float64)

        total = group.all_reduce(ramp + group.rank)
        expected_total = sum(ramp + rank for rank in range(group.size))
        if not np.array_equal(total, expected_total):
            raise Error(f"all_reduce of {length} numbers gave a wrong result")

        from_rank_0 = group.broadcast(ramp + group.rank)
        if not np.array_equal(from_rank_0, ramp):
            raise Error(f"broadcast of {length} numbers gave a wrong result")
    group.barrier()


if __name__ == "__main__":
    main()
