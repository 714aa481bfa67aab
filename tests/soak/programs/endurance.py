"""Makes many calls, and checks that neither the memory nor the descriptors of a rank grow.

Its arguments are the backend and the number of steps.
"""

import gc
import sys

import calls
import psutil

import oarlock

group = oarlock.init(sys.argv[1])
count = int(sys.argv[2])
process = psutil.Process()
marks = []
for step in range(count):
    for function in calls.ALL:
        assert function(group, step), f"{function.__name__} is wrong in step {step}"
    if step in (count // 10, count - 1):
        gc.collect()  # This frees the subgroups.
        marks.append((process.memory_info().rss, process.num_fds()))
(memory, files), (memory_after, files_after) = marks
assert memory_after - memory < 8 << 20, marks
assert files_after <= files, marks
