"""Pass a barrier, and then wait until the job is stopped.

Meanwhile, ranks 0 and 1 each print the agent's pid ten times a second.
"""

import os
import time

import oarlock

group = oarlock.init()
group.barrier()
while True:
    if group.rank < 2:
        print("the agent is", os.getppid())
    time.sleep(0.1)
