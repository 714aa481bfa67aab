import os
import time

import oarlock

group = oarlock.init()
group.barrier()
while True:
    if group.rank < 2:
        print("the agent is", os.getppid())
    time.sleep(0.1)
