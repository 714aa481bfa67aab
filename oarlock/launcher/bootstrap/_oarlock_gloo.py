"""Stops a rank that is about to use Gloo in spite of `--replace-gloo`.

Gloo is replaced by `compat/torch_entry.py`, which PyTorch runs as a plug-in. This file is for the
ranks in which that has not happened, so it must work without oarlock and with any PyTorch.
"""

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(c10d: "Any") -> None:
    """Replace the constructor of Gloo's group in `c10d`, which is PyTorch's extension module."""
    construct = c10d.ProcessGroupGloo.__init__

    @functools.wraps(construct)
    def refuse_or_construct(*args: "Any", **keywords: "Any") -> None:
        # PyTorch also makes Gloo groups for its own use, as for RPC. Those are left alone.
        if sys._getframe(1).f_code.co_name == "_new_process_group_helper":
            raise RuntimeError(f"--replace-gloo {_explain()}, or drop --replace-gloo")
        construct(*args, **keywords)

    c10d.ProcessGroupGloo.__init__ = refuse_or_construct


def _explain() -> str:
    """Say why Gloo has not been replaced, and what would help."""
    torch = sys.modules["torch"]
    if not hasattr(torch, "_import_device_backends"):  # This function runs the plug-ins.
        return f"needs a later PyTorch than {torch.__version__}; upgrade it"
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "needs PyTorch's plug-ins; unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    if hasattr(torch.distributed.distributed_c10d._new_process_group_helper, "__wrapped__"):
        return "serves only groups for CPU tensors; ask for another backend"
    return (
        f"needs oarlock in the rank's Python, {sys.executable}; "
        "install the launcher's release of oarlock there"
    )
