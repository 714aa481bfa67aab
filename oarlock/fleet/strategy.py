"""The settings for how a job trains.

A misspelt or mistyped setting is an error, never a silent default.
"""

import copy
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.text import suggestion

SYNC = "sync"
ASYNC = "async"
GEO = "geo"

# These settings are dictionaries. Here and in _SETTINGS, a default also gives its setting's type.
_CONFIGS: dict[str, dict[str, Any]] = {
    "a_sync_configs": {
        "k_steps": -1,
        "launch_barrier": True,
        # The rest tune Paddle's own threads and queues, and have no effect here.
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
    # Paddle can save to HDFS with these. oarlock cannot, so the uri must stay empty.
    "fs_client_param": {"uri": "", "user": "", "passwd": "", "hadoop_bin": ""},
}
# oarlock lacks these features. They would change a job's result, so turning one on is an error.
_UNSUPPORTED = (
    "amp",
    "recompute",
    "sharding",
    "pipeline",
    "tensor_parallel",
    "gradient_merge",
    "localsgd",
    "dgc",
    "lars",
    "lamb",
    "adaptive_localsgd",
    "fp16_allreduce",
    "sync_batch_norm",
    "auto",
    "semi_auto",
    "is_with_coordinator",
)
_MUST_STAY_OFF = {*_UNSUPPORTED, "use_ps_gpu", "use_gpu_graph"}
# These must stay empty, for the same reason. Each comes with what to do instead.
_MUST_STAY_EMPTY = {
    "uri": "save to a folder that all hosts have mounted",
    "sparse_table_configs": "a sparse table uses the script's optimizer, so leave them empty",
}
_SETTINGS: dict[str, Any] = {
    "a_sync": True,
    "adam_d2sum": False,  # This has no effect, because the servers run the script's optimizer.
    "sparse_table_configs": {},
    "fuse_grad_size_in_MB": 32,
    "last_comm_group_size_MB": 1.0,
    "find_unused_parameters": False,
    "fuse_all_reduce_ops": True,
    "without_graph_optimization": True,
    "sync_nccl_allreduce": True,
    "nccl_comm_num": 1,
    "build_strategy": None,
    "execution_strategy": None,
    **dict.fromkeys(_UNSUPPORTED, False),
}


class _Config(dict[str, Any]):
    """A dictionary of settings that checks each key and value that it is given."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._checked(key, value))

    def update(self, *others: Any, **more: Any) -> None:
        """Change several settings, or none if any is wrong. As in Paddle, a list is added to."""
        given = {key: self._checked(key, value) for key, value in dict(*others, **more).items()}
        for key, value in given.items():
            if isinstance(value, list):
                value = list(dict.fromkeys([*self[key], *value]))
            self[key] = value

    def __reduce__(self) -> Any:
        # The usual way to copy a dictionary sets each item in an empty one, which has no keys.
        return _Config, (dict(self),)

    def _checked(self, key: str, value: Any) -> Any:
        if key not in self:
            hint = suggestion(str(key), self)
            if not hint:
                hint = f"; choose from {', '.join(self)}"
            raise ValueError(f"there is no key {key!r} in these configs{hint}")
        return _checked(key, value, self[key])


class DistributedStrategy:
    """Chooses the mode of training, among other settings.

    `a_sync = False` gives sync mode. True gives async mode, or geo mode if
    `a_sync_configs["k_steps"]` is above 0.
    """

    a_sync: bool
    a_sync_configs: dict[str, Any]
    trainer_desc_configs: dict[str, Any]
    fuse_grad_size_in_MB: int
    last_comm_group_size_MB: float

    def __init__(self) -> None:
        vars(self).update(copy.deepcopy(_SETTINGS))
        for name, defaults in _CONFIGS.items():
            vars(self)[name] = _Config(copy.deepcopy(defaults))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CONFIGS:
            if not isinstance(value, Mapping):
                raise ValueError(f"{name} must be a dict, not {value!r}")
            getattr(self, name).update(value)
        elif name in _SETTINGS:
            vars(self)[name] = _checked(name, value, _SETTINGS[name])
            if name == "a_sync":  # As in Paddle, setting it ends geo mode.
                self.a_sync_configs["k_steps"] = 0
        else:
            raise AttributeError(f"oarlock's strategy has no {name}{suggestion(name, vars(self))}")

    def __repr__(self) -> str:
        defaults = vars(DistributedStrategy())
        changed = [
            f"{name}={value!r}" for name, value in vars(self).items() if value != defaults[name]
        ]
        return f"DistributedStrategy({', '.join(changed)})"

    @property
    def _mode(self) -> str:
        if self.a_sync_configs["k_steps"] > 0:
            if not self.a_sync:
                raise ValueError("k_steps above 0 is geo mode, which needs a_sync = True first")
            return GEO
        if self.a_sync:
            return ASYNC
        return SYNC


def _checked(name: str, value: Any, default: Any) -> Any:
    """Return a setting's value as the type of its default, or raise ValueError."""
    if name in _MUST_STAY_EMPTY and value:
        raise ValueError(f"oarlock does not provide {name}; {_MUST_STAY_EMPTY[name]}")
    if isinstance(default, bool):
        return _checked_switch(name, value)
    if isinstance(default, int):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise _wrong_type(name, "a whole number", value)
        return int(value)
    if isinstance(default, float):
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise _wrong_type(name, "a number", value)
        return float(value)
    if isinstance(default, str):
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str):
            raise _wrong_type(name, "text", value)
        return str(value)
    if isinstance(default, list):
        return _checked_names(name, value)
    return value


def _checked_switch(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral) or int(value) not in (0, 1):
        raise _wrong_type(name, "True or False", value)
    if value and name in _MUST_STAY_OFF:
        raise ValueError(f"oarlock does not provide {name}; leave it off")
    return bool(value)


def _checked_names(name: str, value: Any) -> list[str]:
    """Return a list of names. A variable may stand for its name."""
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        raise _wrong_type(name, "a list of names", value)
    names: list[Any] = [getattr(item, "name", item) for item in value]
    if not all(isinstance(each, str) for each in names):
        raise _wrong_type(name, "a list of names", names)
    return names


def _wrong_type(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {value!r}")
