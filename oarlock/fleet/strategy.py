"""How a job trains. A misspelt or mistyped setting is an error, never a silent default."""

import copy
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.text import suggestion

SYNC, ASYNC, GEO = "sync", "async", "geo"

# Each default also gives its setting's type.
_CONFIGS: dict[str, dict[str, Any]] = {
    "a_sync_configs": {
        "k_steps": -1,
        "launch_barrier": True,
        # The rest tune Paddle's own threads and queues.
        "max_merge_var_num": 1,
        "send_queue_size": 16,
        "independent_recv_thread": False,
        "min_send_grad_num_before_recv": 1,
        "thread_pool_size": 1,
        "send_wait_times": 1,
        "runtime_split_send_recv": False,
        "heter_worker_device_guard": "cpu",
        "lr_decay_steps": 10,
        "use_ps_gpu": False,
        "use_gpu_graph": False,
    },
    "trainer_desc_configs": {
        "dump_fields_path": "",
        "dump_fields": [],
        "dump_param": [],
        "trainer": "",
        "device_worker": "",
        "stat_var_names": [],
        "local_sparse": [],
        "remote_sparse": [],
    },
}
# They would change the result, and oarlock does not have them.
_ABSENT = """amp recompute sharding pipeline tensor_parallel gradient_merge localsgd dgc lars lamb
    adaptive_localsgd fp16_allreduce sync_batch_norm auto semi_auto"""
_ONLY_OFF = {*_ABSENT.split(), "use_ps_gpu", "use_gpu_graph"}
_SETTINGS: dict[str, Any] = {
    "a_sync": True,
    "fuse_grad_size_in_MB": 32,
    "last_comm_group_size_MB": 1.0,
    "find_unused_parameters": False,
    "fuse_all_reduce_ops": True,
    "without_graph_optimization": True,
    "sync_nccl_allreduce": True,
    "nccl_comm_num": 1,
    "build_strategy": None,
    "execution_strategy": None,
    **dict.fromkeys(_ABSENT.split(), False),
}


class _Config(dict[str, Any]):
    """Changing an item is checked too."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._checked(key, value))

    def update(self, *others: Any, **more: Any) -> None:
        """As in Paddle, a list is added to."""
        given = {key: self._checked(key, v) for key, v in dict(*others, **more).items()}
        for key, value in given.items():
            if isinstance(value, list):
                value = list(dict.fromkeys([*self[key], *value]))
            self[key] = value

    def __reduce__(self) -> Any:
        return _Config, (dict(self),)

    def _checked(self, key: str, value: Any) -> Any:
        if key not in self:
            hint = suggestion(str(key), self) or f"; choose from {', '.join(self)}"
            raise ValueError(f"there is no key {key!r} in these configs{hint}")
        return _checked(key, value, self[key])


class DistributedStrategy:
    """`a_sync = False` is sync mode. True is async, or geo if `k_steps` is above 0."""

    a_sync: bool
    a_sync_configs: dict[str, Any]
    trainer_desc_configs: dict[str, Any]
    fuse_grad_size_in_MB: int
    last_comm_group_size_MB: float

    def __init__(self) -> None:
        vars(self).update(_SETTINGS, **{k: _Config(v) for k, v in copy.deepcopy(_CONFIGS).items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CONFIGS:
            if not isinstance(value, Mapping):
                raise ValueError(f"{name} must be a dict, not {value!r}")
            getattr(self, name).update(value)
        elif name in _SETTINGS:
            vars(self)[name] = _checked(name, value, _SETTINGS[name])
            if name == "a_sync":  # as in Paddle
                self.a_sync_configs["k_steps"] = 0
        else:
            raise AttributeError(f"oarlock's strategy has no {name}{suggestion(name, vars(self))}")

    def __repr__(self) -> str:
        usual = vars(DistributedStrategy())
        changed = (f"{name}={v!r}" for name, v in vars(self).items() if v != usual[name])
        return f"DistributedStrategy({', '.join(changed)})"

    @property
    def _mode(self) -> str:
        if self.a_sync_configs["k_steps"] <= 0:
            return ASYNC if self.a_sync else SYNC
        if not self.a_sync:
            raise ValueError("k_steps above 0 is geo mode, which needs a_sync = True first")
        return GEO


def _checked(name: str, value: Any, like: Any) -> Any:
    if isinstance(like, bool):
        expected, fits = "True or False", isinstance(value, numbers.Integral) and value in (0, 1)
        if fits and value and name in _ONLY_OFF:
            raise ValueError(f"oarlock does not provide {name}; leave it off")
    elif isinstance(like, int | float):
        expected = "a whole number" if isinstance(like, int) else "a number"
        kind = numbers.Integral if isinstance(like, int) else numbers.Real
        fits = isinstance(value, kind) and not isinstance(value, bool)
    elif isinstance(like, str):
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        expected, fits = "text", isinstance(value, str)
    elif isinstance(like, list):
        listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        value = [getattr(item, "name", item) for item in value] if listed else value
        expected, fits = "a list of names", listed and all(isinstance(v, str) for v in value)
    else:
        return value
    if not fits:
        raise ValueError(f"{name} must be {expected}, not {value!r}")
    return type(like)(value)
