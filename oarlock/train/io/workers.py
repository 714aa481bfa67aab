"""The processes that make a DataLoader's batches while the script trains.

They are forked for each pass, so they see the dataset as it is then, and it need not be picklable.
Each has one request at a time. Their answers are read in turn, which keeps the batches in order.
"""

import collections
import contextlib
import os
import pickle
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oarlock.errors import Error
from oarlock.graph import devices, randomness


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any
    seed: int


# A worker calls this for each request. It returns a batch, or END if the worker has no more.
MakeBatch = Callable[[Any], Any]
InitWorker = Callable[[int], None] | None

END = object()
_BATCH, _END, _FAILURE = range(3)  # the kinds of answer
# These reach the whole process group, and a script that handles one may want more batches.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Return a worker's `id`, `num_workers`, `dataset` and `seed`, or None outside a worker."""
    return _info


def in_workers(
    infos: Iterable[WorkerInfo],
    init: InitWorker,
    make_batch: MakeBatch,
    requests: Iterable[Any],
    timeout: float,
) -> Iterator[Any]:
    """Yield a batch for each request, until the requests or all workers have come to an end."""
    unsent = iter(requests)
    workers: list[_Worker] = []
    busy: collections.deque[_Worker] = collections.deque()

    def give_work(worker: _Worker) -> None:
        with contextlib.suppress(StopIteration):
            worker.ask(next(unsent))
            busy.append(worker)

    try:
        for info in infos:
            workers.append(_Worker(info, init, make_batch, timeout))
            give_work(workers[-1])
        while busy:
            worker = busy.popleft()
            kind, batch = worker.answer()
            if kind == _BATCH:
                give_work(worker)
                yield batch
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """This is the loader's handle on one process."""

    def __init__(
        self, info: WorkerInfo, init: InitWorker, make_batch: MakeBatch, timeout: float
    ) -> None:
        self._name = f"the DataLoader's worker {info.id}"
        self._parent = os.getpid()
        self._has_ended = False
        self._socket, theirs = socket.socketpair()
        _flush_output()  # Otherwise the worker would print what is buffered once more.
        # Until the worker has its own handlers, a signal would run the script's in it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
        try:
            self._pid = os.fork()
            if self._pid == 0:
                self._socket.close()
                _serve(theirs, info, init, make_batch)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._socket.settimeout(timeout or None)
        self._answers = self._socket.makefile("rb")

    def ask(self, request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` then reports how the worker ended.
            self._socket.sendall(pickle.dumps(request))

    def answer(self) -> tuple[int, Any]:
        """Wait for the answer to the last request. Raise the worker's error, if it has one."""
        try:
            kind, value = pickle.load(self._answers)
        except TimeoutError:
            seconds = self._socket.gettimeout()
            if seconds is None:  # It comes from a signal handler of the script.
                raise
            raise TimeoutError(f"{self._name} made no batch in {seconds:g} s") from None
        except (EOFError, pickle.UnpicklingError, ConnectionError):
            raise Error(f"{self._name} {self._wait_for_end()} while it made a batch") from None
        if kind == _FAILURE:
            error, text = value
            raise error from Error(f"in {self._name}:\n{text}")
        return kind, value

    def stop(self) -> None:
        # A worker of another loader has a copy of this handle, and must leave the process alone.
        if os.getpid() == self._parent and not self._has_ended:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                self._wait_for_end()
        self._answers.close()
        self._socket.close()

    def _wait_for_end(self) -> str:
        _, status = os.waitpid(self._pid, 0)
        self._has_ended = True
        if os.WIFSIGNALED(status):
            return f"was killed by {signal.Signals(os.WTERMSIG(status)).name}"
        return f"exited with code {os.WEXITSTATUS(status)}"


def _serve(
    connection: socket.socket, info: WorkerInfo, init: InitWorker, make_batch: MakeBatch
) -> NoReturn:
    """Be a worker, until the loader's process stops it or is gone."""
    try:
        _become_worker(info)
        connection.settimeout(None)  # The script may have set a default timeout for all sockets.
        requests = connection.makefile("rb")
        while True:
            request = pickle.load(requests)
            try:
                if init:  # It runs here so that its error reaches the script, as the first answer.
                    init(info.id)
                    init = None
                batch = make_batch(request)
                if batch is END:
                    answer = pickle.dumps((_END, None))
                else:
                    answer = pickle.dumps((_BATCH, batch), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = pickle.dumps((_FAILURE, (_picklable(error), traceback.format_exc())))
            _flush_output()
            connection.sendall(answer)
    finally:
        os._exit(1)  # The script's `finally` blocks and exit hooks belong to the parent.


def _become_worker(info: WorkerInfo) -> None:
    global _info
    _info = info
    signal.set_wakeup_fd(-1)
    for number in _IGNORED_SIGNALS:
        # Unlike SIG_IGN, a handler does not pass on to the programs that a dataset starts.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    devices.set_device("cpu")  # CUDA does not work after a fork.
    # Forked generators would all draw the same numbers, in every pass.
    random.seed(info.seed)
    np.random.seed(info.seed)
    randomness.seed(info.seed)


def _picklable(error: Exception) -> Exception:
    """Return the error, or one with its text if it would not survive the way to the loader."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"{type(error).__name__}: {error}")
    return error


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None or closed.
            stream.flush()
