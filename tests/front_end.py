"""Runs cells in a real Jupyter kernel, and keeps their outputs as a browser would.

    cell = kernel.run("print('a')")             # This waits for the end, and expects no error.
    cell = kernel.start("...").expect("ready")  # This returns once the cell shows that text.

The kernel's first cell is the harness's `PRELUDE`, so gates work in the kernel and on ranks.
"""

import os
import sys
import textwrap
import time

import nbclient
from harness import PATIENCE, PRELUDE
from jupyter_client.manager import KernelManager
from traitlets.config import Config

# In a kernel that has run this, output waits for the other ranks however busy the machine is.
PATIENT_MERGING = """\
from oarlock.launcher.notebook import merging
merging.HOLD = merging._HOLD_IF_ALL_DIFFER = 1e6
"""


def kernel_options(sandbox):
    """Return the keywords that start a kernel inside the sandbox."""
    environ = dict(sandbox.environ)
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR":
        environ[name] = str(sandbox.folder)
    environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return {"cwd": str(sandbox.folder), "env": environ}


def without_ports():
    """Return a kernel manager's keywords for Unix sockets. Another test might take its ports."""
    return {"transport": "ipc", "ip": f"@kernel-{os.urandom(8).hex()}"}


def execute(sandbox, notebook, timeout=PATIENCE):
    """Run a notebook as nbconvert would, and return its cells with their outputs."""
    config = Config({"KernelManager": without_ports()})
    client = nbclient.NotebookClient(
        notebook, timeout=timeout, kernel_name="python3", config=config
    )
    client.execute(**kernel_options(sandbox))
    return notebook.cells


class Cell:
    def __init__(self, kernel):
        self.outputs = []  # Each is the content of a stream's or a display's message.
        self.messages = 0
        self.error = None
        self.has_ended = False
        self._kernel = kernel

    @property
    def text(self):
        parts = []
        for output in self.outputs:
            if "text" in output:
                parts.append(output["text"])
            elif text := output["data"].get("text/plain"):
                parts.append(text + "\n")
        return "".join(parts)

    @property
    def lines(self):
        return self.text.splitlines()

    def shown(self, kind):
        """Return the data of one MIME type."""
        return [each["data"][kind] for each in self.outputs if kind in each.get("data", ())]

    def expect(self, text):
        return self._until(lambda: text in self.text)

    def finish(self, error=None):
        """Wait for the end, and check the name of the error, if any."""
        self._until(lambda: self.has_ended)
        assert (self.error or {}).get("ename") == error, (self.text, self.error)
        return self

    def _until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, (self.text[-2000:], self.error)
            self._kernel.read()
        return self


class Kernel:
    def __init__(self, sandbox):
        self.manager = KernelManager(kernel_name="python3", **without_ports())
        self.manager.start_kernel(**kernel_options(sandbox))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self._cells = {}
        self.run(PRELUDE + "import oarlock\ndef me(): return int(os.environ['RANK'])")

    def start(self, source, **options):
        source = textwrap.dedent(source).lstrip("\n")
        request = self.client.execute(source, stop_on_error=False, **options)
        self._cells[request] = Cell(self)
        return self._cells[request]

    def run(self, source, error=None, **options):
        return self.start(source, **options).finish(error)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def prompt(self):
        """Wait for a prompt, and return its request."""
        return self.client.get_stdin_msg(timeout=PATIENCE)["content"]

    def answer(self, line):
        """Answer the next prompt, and return its text."""
        prompt = self.prompt()["prompt"]
        self.client.input(line)
        return prompt

    def complete(self, source):
        request = self.client.complete(source)
        while True:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == request:
                start = source[: reply["content"]["cursor_start"]].split()[-1]
                if source[: reply["content"]["cursor_start"]][-1].isspace():
                    start = ""
                return [start + match for match in reply["content"]["matches"]]

    def read(self):
        """Act on the kernel's next message, if one comes within a second."""
        if not self.client.iopub_channel.socket.poll(1000):
            return
        message = self.client.get_iopub_msg(timeout=PATIENCE)
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id"))
        if cell is None:
            return
        cell.messages += 1
        if kind in ("stream", "display_data", "execute_result"):
            cell.outputs.append(content)
        elif kind == "update_display_data":
            for each in self._cells.values():
                for output in each.outputs:
                    if output.get("transient") == content["transient"]:
                        output.update(content)
        elif kind == "clear_output":
            cell.outputs.clear()
        elif kind == "error":
            cell.error = content
        elif content.get("execution_state") == "idle":
            cell.has_ended = True

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()
