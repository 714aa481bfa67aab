"""gpu_pool.py cupy|torch: uses GPUs from a pool, through errors, an interrupt and deaths.

This is no rank program. It starts its own ranks.
"""

import faulthandler
import json
import os
import subprocess
import sys

import oarlock

SETUPS = {
    "cupy": """
        import os, signal, time, cupy, oarlock
        me = int(os.environ["RANK"])
        group = oarlock.init("nccl")
        ones = cupy.ones(3)
        def total():
            return group.all_reduce(cupy.array(me + 1.0)).item()
    """,
    "torch": """
        import os, signal, time, torch, torch.distributed as dist
        me = int(os.environ["RANK"])
        torch.cuda.set_device(me % torch.cuda.device_count())
        dist.init_process_group("nccl")
        ones = torch.ones(1 << 29, device="cuda")
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        def step():
            ddp.zero_grad()
            ddp(ones[:1] * me).backward()
            assert ddp.module.weight.grad.item() == 0.5
        def total():
            dist.all_reduce(x := torch.tensor(me + 1.0, device="cuda"))
            return x.item()
    """,
}
library = sys.argv[1]
faulthandler.dump_traceback_later(80)  # This shows where the script is, should it hang.


def fails(source, kind=oarlock.RankFailed):
    try:
        pool.execute(source)
    except kind as error:
        print(error)
        return str(error)
    raise AssertionError(f"this has not failed: {source}")


def check():
    assert pool.run(lambda: oarlock.namespace()["total"]()) == [3, 3]


def command(*words):
    return json.loads(subprocess.check_output([sys.executable, "-m", "oarlock", *words, "--json"]))


options = {"device": "gpu", "share_devices": True, "preload": [library], "warn_after": 15}
with oarlock.Pool(2, **options) as pool:
    pool.execute(SETUPS[library])
    check()
    (job,) = [each for each in command("ps")["jobs"] if each["job_id"] == pool.job_id]
    print(job["ranks"])

    # GPU arrays come back as GPU arrays.
    pool.execute("piece = ones[:3] + me")
    pieces = pool.pull("piece")
    assert [each.tolist() for each in pieces] == [[1] * 3, [2] * 3]
    assert "cuda" in str(pieces[0].device).lower()

    assert fails("1 / (1 - me); total()").startswith("rank 1 raised ZeroDivisionError")
    check()

    if library == "torch":  # The same DDP wrapper goes on after a step that one rank has left out.
        pool.execute("step(); step()")
        fails("1 / (1 - me); step()")
        pool.execute("step()")

    pool.push(caller=os.getpid())
    fails("me and (os.kill(caller, signal.SIGINT) or time.sleep(999)); total()", KeyboardInterrupt)
    check()

    for lost in 1, 0:
        report = fails(f"me == {lost} and os._exit(5); total()")
        assert report.startswith(f"rank {lost} exited with code 5")
        pool.execute(SETUPS[library])
        check()

if library == "torch":
    peaks = [rank["peak_gpu_memory_bytes"] for rank in command("report", pool.job_id)["usage"]]
    assert min(peaks) > 2 << 30, peaks
print("the pool went on")
