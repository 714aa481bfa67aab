"""What makes a rank behave like a notebook's kernel: `display`, figures and prompts.

Every rank of spawn() imports this, so it loads nothing until that is used.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.launcher.output.messages import FromRank

_FIGURE_BACKEND = f"module://{__package__}.figures"


class _State:
    rank = 0
    store_address = ""  # This is empty outside a notebook.
    has_backend = False


_state = _State()


def install() -> None:
    if not os.environ.get("RANK"):  # This is a parameter server.
        return
    _state.rank = int(os.environ["RANK"])
    _state.store_address = os.environ["OARLOCK_RENDEZVOUS"]
    vars(builtins).update(display=display, input=_input)
    patch_libraries()


def patch_libraries() -> None:
    """Make libraries use the notebook. The bootstrap calls this when it has imported one."""
    _replace("getpass", getpass=_getpass)
    for name in "IPython.core.display_functions", "IPython.display":
        _replace(name, display=display, clear_output=clear_output)
        _replace(name, publish_display_data=publish_display_data)
    if plain := sys.modules.get("tqdm.std"):  # The other bars are widgets, which need a kernel.
        bar, counter = getattr(plain, "tqdm", None), getattr(plain, "trange", None)
        _replace("tqdm.notebook", tqdm=bar, tqdm_notebook=bar, trange=counter, tnrange=counter)
    matplotlib: Any = sys.modules.get("matplotlib")
    if hasattr(matplotlib, "use") and not _state.has_backend and not os.environ.get("MPLBACKEND"):
        _state.has_backend = True  # A backend that the user chooses from now on stays.
        matplotlib.use(_FIGURE_BACKEND)


def _replace(module: str, **functions: Any) -> None:
    if module in sys.modules:
        vars(sys.modules[module]).update(functions)


@contextlib.contextmanager
def cell() -> Iterator[None]:
    """End the block as a cell ends: its figures are shown."""
    pid = os.getpid()
    try:
        yield
    finally:
        figures = sys.modules.get(f"{__package__}.figures")
        if figures and os.getpid() == pid:  # A child that the block has forked may come here too.
            figures.show_at_end()


def end_call(number: int) -> None:
    """Tell the notebook, if any, that all output of a pool's call has been written."""
    if _state.store_address:
        from oarlock.launcher.output.messages import CallEnded

        _send(CallEnded(_state.rank, number), wait=False)


def display(
    *objects: Any,
    include: Any = None,
    exclude: Any = None,
    metadata: Any = None,
    transient: Any = None,
    display_id: Any = None,
    raw: bool = False,
    clear: bool = False,
    update: bool = False,
    **_: Any,
) -> Any:
    """Do what IPython's `display` does in a kernel. Outside a notebook, print the objects."""
    from oarlock.launcher.notebook.formats import bundle_of

    if display_id is True:
        display_id = os.urandom(16).hex()
    if display_id:
        transient = {"display_id": display_id}
    if display_id and not objects:
        objects, raw = ({},), True
    if clear:
        clear_output(wait=True)
    for each in objects:
        data = each
        own_metadata: dict[str, Any] = {}
        if not raw:
            data, own_metadata = bundle_of(each, include, exclude)
        if raw or data:
            merged = own_metadata | (metadata or {})
            publish_display_data(data, merged, transient=transient, update=update)
    if not display_id:
        return None
    from IPython.display import DisplayHandle

    return DisplayHandle(display_id)


def publish_display_data(
    data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any
) -> None:
    from oarlock.launcher.notebook.formats import as_json, shortened
    from oarlock.launcher.output.messages import Displayed

    if not isinstance(data, dict):
        raise TypeError(f"raw data must be a dict by MIME type, not {type(data).__name__}")
    text = str(data.get("text/plain", ""))
    if not _state.store_address:
        print(text)
        return
    display_id = str((transient or {}).get("display_id", ""))
    bundle = as_json(data, metadata or {})
    _send(Displayed(_state.rank, bundle, shortened(text), display_id, update))


def clear_output(wait: bool = False) -> None:
    from oarlock.launcher.output.messages import Cleared

    if _state.store_address:
        _send(Cleared(_state.rank, bool(wait)))


def _input(prompt: object = "", /) -> str:
    if getattr(sys.stdin, "name", "") not in ("<stdin>", "/dev/stdin"):
        return _python_input(prompt)  # The script supplies its own answers.
    return _ask(str(prompt), is_secret=False)


_python_input = input


def _getpass(prompt: str = "Password: ", stream: object = None) -> str:
    return _ask(prompt, is_secret=True)


def _ask(prompt: str, is_secret: bool) -> str:
    from oarlock.launcher.output.messages import Prompted
    from oarlock.rendezvous import protocol

    answer = _send(Prompted(_state.rank, os.urandom(8).hex(), prompt, is_secret))
    line: str | None = None
    if answer:
        line = protocol.decode(answer, str | None)
    if line is None:
        raise EOFError("the notebook has no answer to this prompt")
    return line


def _send(message: "FromRank", wait: bool = True) -> bytes:
    """Return the agent's answer. Each message has its own socket, so any thread may send one."""
    import socket

    from oarlock import linux
    from oarlock.launcher.output.messages import SOCKET_NAME
    from oarlock.rendezvous import protocol

    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, ValueError):  # It is None, or closed.
            stream.flush()
    folder = os.path.dirname(_state.store_address.removeprefix("ipc://"))
    with socket.socket(socket.AF_UNIX) as agent:
        agent.setblocking(True)  # The script may have set a default timeout.
        agent.connect(linux.fileless_address(os.path.join(folder, SOCKET_NAME)))
        # A pool counts a rank's calls of `write` to learn whether it has made any output.
        with open(agent.fileno(), "wb", closefd=False) as file:
            file.write(protocol.frame(message))
        answer = b""
        while wait and (data := agent.recv(1 << 16)):
            answer += data
        return answer
