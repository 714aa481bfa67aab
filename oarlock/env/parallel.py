"""Read a rank's variables back."""

import os

from oarlock.env.kinds import ACCELERATORS, CPU


class ParallelEnv:
    """This process's place in its job. Outside a job it is rank 0 of 1.

    `local_rank` is the rank on this host, and `device_id` a position among the visible devices.
    """

    def __init__(self) -> None:
        srun = _from_srun()
        self.rank = _number(
            srun.get("rank", 0), "RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
        )
        self.world_size = _number(
            srun.get("size", 1),
            "WORLD_SIZE",
            "PADDLE_TRAINERS_NUM",
            "OMPI_COMM_WORLD_SIZE",
            "PMI_SIZE",
        )
        if (self.rank, self.world_size) != (srun.get("rank"), srun.get("size")):
            srun = {}  # it has only started another launcher
        self.local_rank = _number(
            srun.get("local", self.rank),
            "PADDLE_RANK_IN_NODE",
            "LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "MPI_LOCALRANKID",
        )
        self.local_size = _number(
            srun.get("here", self.world_size),
            "LOCAL_WORLD_SIZE",
            "PADDLE_LOCAL_SIZE",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
            "MPI_LOCALNRANKS",
        )
        self.node_rank = _number(srun.get("node", 0), "GROUP_RANK")
        self.server_index = _number(0, "OARLOCK_SERVER") if "OARLOCK_SERVER" in os.environ else None
        self.attempt = _number(0, "OARLOCK_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
        if self.rank >= self.world_size:
            raise ValueError(
                f"the environment makes this rank {self.rank} of {self.world_size}; "
                "start it with oarlock launch, or unset RANK and PADDLE_TRAINER_ID"
            )
        kind = next((kind for kind in ACCELERATORS if os.environ.get(kind.selector)), CPU)
        self.device_type = kind.name
        self.device_id = 0 if kind == CPU else _number(0, kind.selector)
        self.job_id = os.environ.get("OARLOCK_JOB_ID", "")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")
        endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS")
        self.trainer_endpoints = endpoints.split(",") if endpoints else []

    @property
    def nranks(self) -> int:
        """Paddle's other name for `world_size`."""
        return self.world_size

    @property
    def dev_id(self) -> int:
        """Paddle's other name for `device_id`."""
        return self.device_id

    def __repr__(self) -> str:
        return (
            f"ParallelEnv(rank={self.rank}, world_size={self.world_size}, "
            f"local_rank={self.local_rank}, device='{self.device_type}:{self.device_id}')"
        )


def _from_srun() -> dict[str, int]:
    if "SLURM_STEP_ID" not in os.environ:
        return {}
    from oarlock.env import slurm

    tasks, node = slurm.tasks(os.environ, "SLURM_STEP_TASKS_PER_NODE"), _number(0, "SLURM_NODEID")
    if not slurm.in_step(os.environ) or node >= len(tasks):
        return {}
    rank, local = _number(0, "SLURM_PROCID"), _number(0, "SLURM_LOCALID")
    return {"rank": rank, "size": sum(tasks), "local": local, "here": tasks[node], "node": node}


def _number(default: int, *names: str) -> int:
    for name in names:
        if text := os.environ.get(name):
            first = text.split(",")[0].strip()  # Paddle may select several devices
            if not first.isdecimal():
                raise ValueError(f"{name}={text!r} is not a whole number; correct or unset it")
            return int(first)
    return default
