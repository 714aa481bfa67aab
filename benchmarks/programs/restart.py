import os
import sys
import time

import torch  # noqa: F401


def stamp() -> None:
    with open(f"stamp-{os.getpid()}", "w") as file:
        file.write(str(time.monotonic()))


if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    stamp()
elif os.environ["RANK"] == "0":
    time.sleep(60)
else:
    time.sleep(0.5 + os.getpid() % 100 / 1000)  # varies, so it cannot fall in step with a poll
    stamp()
    if sys.argv[1] != "raises":
        os.kill(os.getpid(), 9)
    raise RuntimeError("crash")
