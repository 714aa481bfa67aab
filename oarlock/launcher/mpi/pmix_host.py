"""The process that runs the PMIx library's server for one host and attempt. See `pmix.py`.

The library talks to the ranks by itself. It calls back, on a thread of its own, for whatever
concerns the launcher or other hosts, and each callback becomes a message to the agent.
"""

import contextlib
import ctypes
import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

from oarlock.launcher.mpi import pmix_messages as messages
from oarlock.launcher.mpi import pmix_types as pmix
from oarlock.launcher.mpi.pmix_types import Infos, Procs, Rank, infos, keep
from oarlock.rendezvous import protocol

_TABLE_SIZE = 64  # This is more than any version's number of callbacks. The rest are null.


class Host:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._sending = threading.Lock()
        self._ids = itertools.count()
        self._fences: dict[int, Callable[[messages.Release], None]] = {}

    def run(self) -> None:
        reader = protocol.FrameReader(messages.ToHost)
        while data := self._agent.recv(1 << 20):
            for message in reader.feed(data):
                if isinstance(message, messages.Release):
                    self._fences.pop(message.id)(message)
                    continue
                try:
                    self._send(messages.Serving(self._begin(message)))
                except (OSError, AttributeError) as error:
                    self._send(messages.CannotServe(f"cannot use {message.library} ({error})"))

    def _send(self, message: messages.FromHost) -> int:
        """Return the status with which most callbacks end."""
        with self._sending:
            self._agent.sendall(protocol.frame(message))
        return pmix.OPERATION_SUCCEEDED

    def _begin(self, job: messages.Begin) -> dict[int, dict[str, str]]:
        self._library = ctypes.CDLL(job.library, os.RTLD_GLOBAL | os.RTLD_LAZY)
        settings = infos(
            {
                "pmix.srvr.tmpdir": job.folder,
                "pmix.sys.tmpdir": job.folder,
                "pmix.hname": job.hosts[job.node],
                "pmix.fqdn": c_bool(True),
                "pmix.srv.nspace": f"{job.name}-server",
                "pmix.srv.rank": Rank(job.node),
            }
        )
        self._call("server_init", self._callbacks(), settings, c_size_t(len(settings)))

        ends = list(itertools.accumulate(job.sizes))
        ranks = [range(end - size, end) for end, size in zip(ends, job.sizes, strict=True)]
        own = ranks[job.node]
        places = [_describe_rank(job, rank, local) for local, rank in enumerate(own)]
        description = infos(self._describe_job(job, ranks), *places)
        name = keep(ctypes.create_string_buffer(job.name.encode(), 256))
        count = c_size_t(len(description))
        self._call_and_wait("server_register_nspace", name, len(own), description, count)
        return {rank: self._register(pmix.Proc(name.value, rank)) for rank in own}

    def _describe_job(self, job: messages.Begin, ranks: list[range]) -> dict[str, Any]:
        lists = [",".join(map(str, each)) for each in ranks]
        host_map, rank_map = c_char_p(), c_char_p()
        self._call("generate_regex", ",".join(job.hosts).encode(), byref(host_map))
        self._call("generate_ppn", ";".join(lists).encode(), byref(rank_map))
        size, own = c_uint32(sum(job.sizes)), ranks[job.node]
        return {
            "pmix.jobid": job.name,
            "pmix.job.size": size,
            "pmix.univ.size": size,
            "pmix.max.size": size,
            "pmix.job.napps": c_uint32(1),
            "pmix.num.nodes": c_uint32(len(job.hosts)),
            "pmix.nmap": host_map,
            "pmix.pmap": rank_map,
            "pmix.local.size": c_uint32(len(own)),
            "pmix.lpeers": lists[job.node],
            "pmix.lldr": Rank(own[0]),
            "pmix.tmpdir": job.folder,
            "pmix.nsdir": job.folder,
            "pmix.tdir.rmclean": c_bool(True),  # The ranks leave those folders to the launcher.
        }

    def _register(self, proc: pmix.Proc) -> dict[str, str]:
        """Announce a rank to the library, and return the variables that it must have."""
        self._call_and_wait("server_register_client", byref(proc), os.geteuid(), os.getegid(), None)
        entries: Any = POINTER(c_char_p)()
        self._call("server_setup_fork", byref(proc), byref(entries))
        texts = [os.fsdecode(entry) for entry in itertools.takewhile(lambda entry: entry, entries)]
        return {name: value for name, _, value in (text.partition("=") for text in texts)}

    def _call(self, name: str, *arguments: object) -> int:
        status = getattr(self._library, f"PMIx_{name}")(*arguments)
        if status not in (pmix.SUCCESS, pmix.OPERATION_SUCCEEDED):
            self._library.PMIx_Error_string.restype = c_char_p
            raise OSError(f"PMIx_{name} gave {self._library.PMIx_Error_string(status).decode()}")
        return int(status)

    def _call_and_wait(self, name: str, *arguments: object) -> None:
        finished = threading.Event()
        statuses = []

        def note(status: int, _: object) -> None:
            statuses.append(status)
            finished.set()

        if self._call(name, *arguments, keep(pmix.Done(note)), None) == pmix.SUCCESS:
            finished.wait()
            if statuses[0] not in (pmix.SUCCESS, pmix.OPERATION_SUCCEEDED):
                raise OSError(f"PMIx_{name} gave the error {statuses[0]}")

    def _callbacks(self) -> "ctypes.Array[c_void_p]":
        """Build the library's table. A callback lists only as many arguments as it uses."""
        table = keep((c_void_p * _TABLE_SIZE)())
        participants = Procs, c_size_t, Infos, c_size_t
        for slot, function, *types in (
            (0, lambda proc: self._send(messages.Started(proc[0].rank)), Procs),
            (1, lambda proc: self._send(messages.Finalized(proc[0].rank)), Procs),
            (2, self._on_abort, Procs, c_void_p, c_int),
            (3, self._on_fence, *participants, c_void_p, c_size_t, pmix.FenceDone, c_void_p),
            (5, self._refusal("MPI's name service"), Procs),
            (6, self._refusal("MPI's name service"), Procs),
            (7, self._refusal("MPI's name service"), Procs),
            (8, self._refusal("MPI_Comm_spawn"), Procs),
            (17, self._on_log, Procs, Infos, c_size_t, Infos, c_size_t, pmix.Done, c_void_p),
            (25, self._on_group, c_int, c_char_p, *participants, pmix.GroupDone, c_void_p),
        ):
            table[slot] = ctypes.cast(keep(ctypes.CFUNCTYPE(c_int, *types)(function)), c_void_p)
        return table  # type: ignore[no-any-return]

    def _refusal(self, what: str) -> Callable[[Any], int]:
        def refuse(proc: Any) -> int:
            self._send(messages.Refused(proc[0].rank, what))
            return pmix.ERR_NOT_SUPPORTED

        return refuse

    def _on_abort(self, proc: Any, _: object, code: int) -> int:
        return self._send(messages.Aborted(proc[0].rank, code))

    def _on_log(self, proc: Any, entries: Any, count: int, *arguments: Any) -> int:
        _, _, done, token = arguments
        for text in _values_of(entries[:count], "pmix.log.stderr"):
            self._send(messages.Logged(proc[0].rank, text))
        if done:  # It takes a lock that the library holds until we return.
            threading.Thread(target=done, args=(pmix.SUCCESS, token)).start()
        return pmix.SUCCESS

    def _on_fence(self, procs: Any, count: int, *arguments: Any) -> int:
        _, _, data, size, done, token = arguments

        def release(message: messages.Release) -> None:
            done(pmix.SUCCESS, keep(message.data), len(message.data), token, None, None)

        return self._enter("fence", procs[:count], ctypes.string_at(data, size), release)

    def _on_group(self, operation: int, name: bytes, procs: Any, *arguments: Any) -> int:
        """Refuse by the callback. An error that is returned would reach only one of the ranks."""
        *_, done, token = arguments
        self._send(messages.Refused(None, "MPI_Comm_create_from_group"))
        refusal = pmix.ERR_NOT_SUPPORTED, None, 0, token, None, None
        threading.Thread(target=done, args=refusal).start()
        return pmix.SUCCESS

    def _enter(
        self, name: str, procs: list[Any], data: bytes, release: Callable[[messages.Release], None]
    ) -> int:
        id = next(self._ids)
        self._fences[id] = release
        ranks = [proc.rank for proc in procs]
        if pmix.ALL_RANKS in ranks:
            ranks = []
        self._send(messages.Fence(id, name, ranks, data))
        return pmix.SUCCESS


def _describe_rank(job: messages.Begin, rank: int, local_rank: int) -> dict[str, Any]:
    place = {
        "pmix.rank": Rank(rank),  # This must come first.
        "pmix.lrank": c_uint16(local_rank),
        "pmix.nrank": c_uint16(local_rank),
        "pmix.appnum": c_uint32(0),
        "pmix.nodeid": c_uint32(job.node),
        "pmix.hname": job.hosts[job.node],
    }
    return {"pmix.pdata": place}


def _values_of(entries: list[pmix.Info], key: str) -> Iterator[bytes]:
    return (entry.as_bytes() for entry in entries if entry.key.decode() == key)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The agent has gone.
        Host(socket.socket(fileno=int(sys.argv[1]))).run()
    os._exit(0)  # The library's threads must not meet an interpreter that is shutting down.
