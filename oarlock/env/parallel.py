"""Reads a rank's place in its job from the variables that its launcher has set."""

import os
from typing import NamedTuple

from oarlock.env.kinds import ACCELERATORS, CPU

# Each tuple holds the names that different launchers give one number. The first that is set wins.
_RANK = ("RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_WORLD_SIZE = ("WORLD_SIZE", "PADDLE_TRAINERS_NUM", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_RANK = ("PADDLE_RANK_IN_NODE", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZE = (
    "LOCAL_WORLD_SIZE",
    "PADDLE_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


class _Place(NamedTuple):
    """The numbers that apply to a process where no launcher's variable says otherwise."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0


class ParallelEnv:
    """This process's place in its job. Outside a job it is rank 0 of 1.

    `local_rank` is the rank on this host, and `device_id` a position among the visible devices.
    `server_index` is None unless this process is a parameter server.
    """

    def __init__(self) -> None:
        default = _place_from_srun()
        self.rank = _number(*_RANK, default=default.rank)
        self.world_size = _number(*_WORLD_SIZE, default=default.world_size)
        if (self.rank, self.world_size) != (default.rank, default.world_size):
            # Another launcher has numbered this process. If srun started that launcher, srun's
            # numbers are not about this process, so assume a job on one host.
            default = _Place(local_rank=self.rank, local_size=self.world_size)
        self.local_rank = _number(*_LOCAL_RANK, default=default.local_rank)
        self.local_size = _number(*_LOCAL_SIZE, default=default.local_size)
        self.node_rank = _number("GROUP_RANK", default=default.node_rank)
        self.server_index: int | None = None
        if "OARLOCK_SERVER" in os.environ:
            self.server_index = _number("OARLOCK_SERVER")
        self.attempt = _number("OARLOCK_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
        if self.rank >= self.world_size:
            raise ValueError(
                f"the environment makes this rank {self.rank} of {self.world_size}; "
                "start it with oarlock launch, or unset RANK and PADDLE_TRAINER_ID"
            )

        self.device_type = CPU.name
        self.device_id = 0
        for kind in ACCELERATORS:
            if os.environ.get(kind.selector):
                self.device_type = kind.name
                self.device_id = _number(kind.selector)
                break

        self.job_id = os.environ.get("OARLOCK_JOB_ID", "")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")
        self.trainer_endpoints: list[str] = []
        if os.environ.get("PADDLE_TRAINER_ENDPOINTS"):
            self.trainer_endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")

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


def _place_from_srun() -> _Place:
    """Return this process's place among the tasks of srun, or rank 0 of 1 without srun."""
    if "SLURM_STEP_ID" not in os.environ:
        return _Place()
    from oarlock.env import slurm

    tasks_by_node = slurm.tasks(os.environ, "SLURM_STEP_TASKS_PER_NODE")
    node = _number("SLURM_NODEID")
    if not slurm.in_step(os.environ) or node >= len(tasks_by_node):
        return _Place()
    return _Place(
        rank=_number("SLURM_PROCID"),
        world_size=sum(tasks_by_node),
        local_rank=_number("SLURM_LOCALID"),
        local_size=tasks_by_node[node],
        node_rank=node,
    )


def _number(*variables: str, default: int = 0) -> int:
    """Return the number in the first of these variables that is set."""
    for variable in variables:
        text = os.environ.get(variable)
        if not text:
            continue
        first = text.split(",")[0].strip()  # Paddle may select several devices.
        if not first.isdecimal():
            raise ValueError(f"{variable}={text!r} is not a whole number; correct or unset it")
        return int(first)
    return default
