"""The patches of modules that a script may import. `_oarlock_patches.py` has the rules.

A module is patched when it is imported, or at once if it has been preloaded. The code for that is
loaded only then, so a script pays nothing for the libraries that it does not use.
"""

import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

_FOLDER = os.path.dirname(__file__)
_TORCH = "torch._C._distributed_c10d"
_NOTEBOOK = "oarlock.launcher.notebook.rank"


class _State:
    children: "Any" = None  # the module _oarlock_children
    endings: "Any" = None  # the module _oarlock_endings
    has_patched_torch = False
    calls_to_log = ""  # the value of OARLOCK_LOG_CALLS: "all", "none", or empty for the usual
    watcher: "Any" = None  # see _watcher()
    call_log: "Any" = None  # see _call_log()


_state = _State()


def install_all(agent: "AgentConnection", children: "Any", endings: "Any") -> None:
    _state.endings = endings
    _state.children = children
    _state.calls_to_log = os.environ.pop("OARLOCK_LOG_CALLS", "")
    agent.try_patch(_patch_meta_path)
    for name, patch in _AFTER_IMPORT.items():
        if name in sys.modules:
            agent.try_patch(patch)
    _patch_torch(agent)


def _load(name: str) -> "Any":
    """Load a module of this folder, which is no longer on the path."""
    import importlib.util

    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(_FOLDER, name + ".py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _patch_meta_path(agent: "AgentConnection") -> None:
    sys.meta_path.insert(0, _ImportWatcher(agent))


def _patch_multiprocessing(agent: "AgentConnection") -> None:
    """Let the agent take the stacks of the children that multiprocessing spawns."""
    _state.children.patch_multiprocessing()


def _patch_debuggers(agent: "AgentConnection") -> None:
    """Make debuggers borrow the launcher's terminal."""
    _load("_oarlock_debugger").install(agent, sys.modules["bdb"].Bdb)


def _patch_jax(agent: "AgentConnection") -> None:
    """Let the script choose the port of JAX's coordinator."""
    _load("_oarlock_jax").install(sys.modules["jax._src.distributed"].State)


def _patch_paddle_groups(agent: "AgentConnection") -> None:
    """Let the agent see Paddle's collective calls."""
    if _state.calls_to_log != "none":
        _load("_oarlock_paddle").install(lambda: _call_log(agent))


def _patch_own_groups(agent: "AgentConnection") -> None:
    """Give oarlock's groups a log for their calls. They may not import the launcher for it."""
    if _state.calls_to_log != "none":
        module = sys.modules["oarlock.kernels.call_log"]
        module.connect(lambda: _call_log(agent), is_tracing=_state.calls_to_log == "all")


def _patch_survivor(agent: "AgentConnection") -> None:
    """Let the rank offer to survive its attempt."""
    sys.modules["oarlock.recovery.survivor"].connect(agent)


def _patch_for_notebook(agent: "AgentConnection") -> None:
    """Send displays, figures and prompts to the notebook that has started the job."""
    sys.modules[_NOTEBOOK].patch_libraries()


_AFTER_IMPORT = {
    "multiprocessing.util": _patch_multiprocessing,
    "bdb": _patch_debuggers,
    "jax._src.distributed": _patch_jax,
    "paddle.distributed.communication.group": _patch_paddle_groups,
    "oarlock.kernels.call_log": _patch_own_groups,
    "oarlock.recovery.survivor": _patch_survivor,
}
_PATCHED_IN_NOTEBOOKS = "getpass", "matplotlib", "tqdm.notebook", "IPython.core.display_functions"


def _patch_torch(agent: "AgentConnection") -> None:
    """Patch PyTorch's extension module, if it has been loaded by now."""
    if _TORCH in sys.modules and not _state.has_patched_torch:
        _state.has_patched_torch = True
        for patch in _patch_gloo, _patch_torch_store, _patch_torch_groups:
            agent.try_patch(patch)


def _patch_gloo(agent: "AgentConnection") -> None:
    """With --replace-gloo, refuse to use Gloo if PyTorch has not loaded its replacement."""
    c10d = sys.modules[_TORCH]
    if hasattr(c10d, "ProcessGroupGloo") and os.environ.get("OARLOCK_REPLACE_GLOO") == "1":
        _load("_oarlock_gloo").install(c10d)


def _patch_torch_store(agent: "AgentConnection") -> None:
    """Let the agent serve PyTorch's TCPStore."""
    _load("_oarlock_torch").install(agent, sys.modules[_TORCH])


def _patch_torch_groups(agent: "AgentConnection") -> None:
    """Let the agent see PyTorch's collective calls."""
    if _state.calls_to_log != "none":
        _load("_oarlock_flight_recorder").install(_watcher(agent), sys.modules[_TORCH])


def _watcher(agent: "AgentConnection") -> "Any":
    """Return the one Watcher that all frameworks share. It is loaded with the first of them."""
    if _state.watcher is None:
        _state.watcher = _load("_oarlock_watch").Watcher(agent)
    return _state.watcher


def _call_log(agent: "AgentConnection") -> "Any":
    """Return the one CallLog, which serves all whose calls have no recorder of their own."""
    if _state.call_log is None:
        is_tracing = _state.calls_to_log == "all"
        _state.call_log = _load("_oarlock_call_log").CallLog(_watcher(agent), is_tracing)
    return _state.call_log


class _ImportWatcher:
    """An import finder that learns what is about to be imported. It finds only what it patches."""

    def __init__(self, agent: "AgentConnection") -> None:
        self.agent = agent

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        agent = self.agent
        try:
            # Paddle replaces faulthandler's signal handlers as it loads. So remove ours first and
            # install them again afterwards: a crash then gets both the Python line and Paddle's
            # own trace.
            if name == "paddle.base.libpaddle" and agent.reports_crashes:
                faulthandler.disable()
            elif name == "paddle.distributed" and agent.reports_crashes and agent.is_open():
                faulthandler.enable(agent.descriptor)
            elif name == "torch.distributed.distributed_c10d":
                _patch_torch(agent)
            elif name == "mpi4py.MPI" and not agent.is_inherited():
                return _load("_oarlock_mpi").find_spec(name, path, agent, _state.endings.exit_code)
            elif name in _AFTER_IMPORT:
                return _find_and_patch(name, path, agent, _AFTER_IMPORT[name])
            elif name in _PATCHED_IN_NOTEBOOKS and input.__module__ == _NOTEBOOK:
                return _find_and_patch(name, path, agent, _patch_for_notebook)
        except Exception as error:
            agent.log_failure(_patch_meta_path, error)
        return None


def _find_and_patch(name: str, path: "Any", agent: "AgentConnection", patch: "Any") -> "Any":
    """Return the usual spec of a module, with a loader that installs its patch afterwards."""
    from importlib.machinery import PathFinder

    spec: Any = PathFinder.find_spec(name, path)

    def exec_module(module: "Any") -> None:
        del spec.loader.exec_module
        spec.loader.exec_module(module)
        agent.try_patch(patch)

    spec.loader.exec_module = exec_module
    return spec
