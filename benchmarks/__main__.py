"""Run the benchmarks that the command line names, or all of them."""

import os
import platform
import sys

from benchmarks import (
    clicks,
    collectives,
    failure,
    gpu,
    messages,
    network,
    output,
    pools,
    preloading,
    records,
    recovery,
    scale,
    servers,
    startup,
    training,
    watching,
)

BENCHMARKS = {
    "empty": startup.empty_job,
    "first": startup.first_all_reduce,
    "mpirun": startup.as_mpirun,
    "idle": scale.idle_agent,
    "crash": failure.crash_to_exit,
    "output": output.forwarding,
    "records": records.cost,
    "watching": watching.cost,
    "scale": scale.many_ranks,
    "hosts": scale.many_hosts,
    "preload-torch": preloading.preloaded_torch,
    "preload-numpy": preloading.preloaded_numpy,
    "restart": preloading.restart,
    "recovery": recovery.one_recovery,
    "useful-work": recovery.useful_work,
    "spawn": startup.spawn,
    "pool": pools.calls,
    "pool-growth": pools.growth,
    "all-reduce": collectives.all_reduce,
    "collectives": collectives.other_collectives,
    "messages": messages.ping_pong,
    "crowded": collectives.crowded,
    "tcp": network.loopback,
    "link": network.slow_link,
    "ddp": training.ddp,
    "pipeline": training.pipeline,
    "train": training.step,
    "gpu-call": gpu.overhead,
    "gpu-step": gpu.step,
    "dense": servers.dense,
    "sparse": servers.sparse,
    "clicks": clicks.speed,
    "clicks-auc": clicks.quality,
}


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    unknown = set(names) - set(BENCHMARKS)
    if unknown:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(BENCHMARKS)}")
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in names:
        BENCHMARKS[name]()


main()
