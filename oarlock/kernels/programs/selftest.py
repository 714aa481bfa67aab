"""The rank program behind `oarlock doctor`."""

import numpy as np

from oarlock.errors import Error
from oarlock.kernels.world import init


def main() -> None:
    group = init(timeout=20)
    for length in 3, 1_000_003:  # within one cache line, and over many chunks
        ramp = np.arange(length, dtype=np.float64)
        if not np.array_equal(
            group.all_reduce(ramp + group.rank), sum(ramp + rank for rank in range(group.size))
        ):
            raise Error(f"all_reduce of {length} numbers gave a wrong result")
        if not np.array_equal(group.broadcast(ramp + group.rank), ramp):
            raise Error(f"broadcast of {length} numbers gave a wrong result")
    group.barrier()


if __name__ == "__main__":
    main()
