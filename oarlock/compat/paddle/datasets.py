"""Fleet's datasets, with pipe commands in which `import paddle` gives oarlock's adapter too."""

import os
from typing import Any

from oarlock.compat import SHADOW_FOLDER
from oarlock.fleet.data import datasets

__all__ = ["InMemoryDataset", "QueueDataset"]


class _WithAdapter(datasets._Dataset):
    def _reader_environ(self) -> dict[str, str]:
        environ = super()._reader_environ()
        folders = [SHADOW_FOLDER]
        if environ.get("PYTHONPATH"):
            folders.append(environ["PYTHONPATH"])
        return environ | {"PYTHONPATH": os.pathsep.join(folders)}

    def _set_use_ps_gpu(self, use_ps_gpu: bool) -> None:
        if use_ps_gpu:
            raise ValueError("oarlock does not provide use_ps_gpu; leave it off")


class QueueDataset(_WithAdapter, datasets.QueueDataset):
    pass


class InMemoryDataset(_WithAdapter, datasets.InMemoryDataset):
    def _init_distributed_settings(self, **settings: Any) -> None:
        self.update_settings(**settings)
