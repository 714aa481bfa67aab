"""Roles, strategies and parameter servers, under the names of Paddle's fleet.

A script's calls enter at api.py and go to runtime.py. `minimize`, in optimizer.py, adds ops to a
program that push its gradients. They travel as the messages of messages.py along this path:

    worker.py -> client.py -> server.py -> service.py -> shard.py
"""

from oarlock.fleet import util
from oarlock.fleet.api import (
    barrier_worker,
    distributed_model,
    distributed_optimizer,
    init,
    init_server,
    init_worker,
    is_first_worker,
    is_server,
    is_worker,
    load_inference_model,
    load_model,
    node_num,
    run_server,
    save,
    save_inference_model,
    save_persistables,
    server_endpoints,
    server_index,
    server_num,
    stop_worker,
    worker_endpoints,
    worker_index,
    worker_num,
)
from oarlock.fleet.data.datasets import InMemoryDataset, QueueDataset
from oarlock.fleet.data.generators import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from oarlock.fleet.roles import PaddleCloudRoleMaker, Role, UserDefinedRoleMaker
from oarlock.fleet.strategy import DistributedStrategy

__all__ = [
    "DistributedStrategy",
    "InMemoryDataset",
    "MultiSlotDataGenerator",
    "MultiSlotStringDataGenerator",
    "PaddleCloudRoleMaker",
    "QueueDataset",
    "Role",
    "UserDefinedRoleMaker",
    "barrier_worker",
    "distributed_model",
    "distributed_optimizer",
    "init",
    "init_server",
    "init_worker",
    "is_first_worker",
    "is_server",
    "is_worker",
    "load_inference_model",
    "load_model",
    "node_num",
    "run_server",
    "save",
    "save_inference_model",
    "save_persistables",
    "server_endpoints",
    "server_index",
    "server_num",
    "stop_worker",
    "util",
    "worker_endpoints",
    "worker_index",
    "worker_num",
]
