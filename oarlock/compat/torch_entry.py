"""Registers the `oarlock` backend with PyTorch.

Every `import torch` runs `register`, so it must be quick and must never fail.
"""

import contextlib
import sys


def register() -> None:
    # If this fails, init_process_group will say that the backend is unknown.
    with contextlib.suppress(Exception):
        sys.modules["torch"].distributed.Backend.register_backend(
            "oarlock", _create, extended_api=True, devices=["cpu"]
        )


def _create(options: object, _: object) -> object:
    from oarlock.compat.torch_world import create

    return create(options)
