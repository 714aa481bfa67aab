"""Recognises the stack of a worker or a helper thread that only waits for something to do."""

from collections.abc import Sequence

# Each entry has the end of a file's path, a function there, and the function that it calls to wait.
# That is "" where it waits in C. A stack that is missing here is merely shown in full.
_WAITS = (
    ("/multiprocessing/pool.py", "worker", "get"),
    ("/multiprocessing/pool.py", "_wait_for_updates", "wait"),
    ("/multiprocessing/pool.py", "_handle_tasks", ""),
    ("/multiprocessing/pool.py", "_handle_results", "recv"),
    ("/multiprocessing/pool.py", "_handle_results", ""),
    ("/multiprocessing/queues.py", "_feed", "wait"),
    ("/multiprocessing/resource_tracker.py", "main", ""),
    ("/multiprocessing/resource_sharer.py", "_serve", "accept"),
    ("/multiprocessing/forkserver.py", "main", "select"),
    ("/multiprocessing/managers.py", "serve_forever", "wait"),
    ("/multiprocessing/managers.py", "accepter", "accept"),
    ("/multiprocessing/managers.py", "serve_client", "recv"),
    ("/concurrent/futures/process.py", "_process_worker", "get"),
    ("/concurrent/futures/process.py", "wait_result_broken_or_wakeup", "wait"),
    ("/concurrent/futures/thread.py", "_worker", ""),
    ("/torch/utils/data/_utils/worker.py", "_worker_loop", "get"),
    ("/torch/utils/data/_utils/pin_memory.py", "do_one_step", "get"),
    ("/paddle/io/dataloader/worker.py", "_worker_loop", "get"),
    ("/paddle/io/dataloader/dataloader_iter.py", "_get_data", "get"),
    ("/oarlock/train/io/workers.py", "_serve", "readinto"),
    ("/oarlock/train/io/workers.py", "_serve", ""),
    ("/tqdm/_monitor.py", "run", "wait"),
)
# Below such a call, a waiting thread has only these files. Unpickling a task would add others.
_WAITING_FILES = (
    "/multiprocessing/connection.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/synchronize.py",
    "/queue.py",
    "/selectors.py",
    "/socket.py",
    "/threading.py",
)


def is_idle(frames: Sequence[tuple[str, int, str]]) -> bool:
    """Each frame is a file, a line and a function, and the outermost comes first."""
    called = ""
    for file, _, function in reversed(frames):
        for path, caller, wait in _WAITS:
            if (function, called) == (caller, wait) and file.endswith(path):
                return True
        if not file.endswith(_WAITING_FILES):
            return False
        called = function
    return False
