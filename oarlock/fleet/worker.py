"""A trainer's side: its scope, kept in step with the servers."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.fleet.client import Client, Message
from oarlock.fleet.model import owners
from oarlock.fleet.wire import TrainingConfig, array_from, check_count
from oarlock.graph.devices import place_of, to_host, working_on
from oarlock.graph.scope import Scope

Updates = Mapping[str, tuple[Any, Any]]  # by table: sorted ids, or None if it is dense; and values

_WORTH_KEEPING = 1 << 20  # bytes from which a frame becomes the parameter, to spare a copy


class Remote:
    """Stands in the scope for a sparse table that the servers hold."""

    def __init__(self, worker: "Worker", name: str) -> None:
        self.shape = worker.model[name].variable._shape
        self._worker = worker
        self._name = name

    def pull(self, ids: Any) -> Any:
        return self._worker.pull(self._name, ids)

    def state_dict(self) -> Any:
        raise Error(f"{self._name} is on the servers; save it with fleet.save_persistables")


class Worker:
    def __init__(self, terms: TrainingConfig, scope: Scope) -> None:
        self.model = terms.model
        self.scope = scope
        self.client = Client(terms.seat)
        self.connected = False
        self._terms = terms
        self._blank: list[int] = []  # the servers that need the first values
        self._held: dict[str, Any] | None = None  # what it has put into the scope
        servers = self.client.servers
        self._blocks = [dict(self.model.blocks(server, len(servers))) for server in servers]
        scope._before_run = self.attach

    def connect(self) -> None:
        if not self.connected:
            number, lines = self._terms.seat.number, self._terms.lines()
            hellos = {server: Message((number, server, lines)) for server in self.client.servers}
            replies = self.client.ask("fleet.init_worker()", "hello", hellos)
            if len({reply.value[1] for reply in replies.values()}) > 1:
                raise Error("the servers have loaded different checkpoints; start them on one")
            self._blank = [server for server, reply in replies.items() if reply.value[0]]
            self.connected = True

    def attach(self) -> None:
        """Once the startup program has run, swaps its values for the servers'."""
        scope, held = self.scope, self._held
        replaced = [name for name, each in (held or {}).items() if scope.get(name) is not each]
        if (held is not None and not replaced) or not self.model.keys() <= scope.keys():
            return
        if replaced:
            print(
                f"oarlock: warning: {replaced[0]} was set after init_worker, and takes the "
                "servers' value again; to change that, use fleet.load_model",
                file=sys.stderr,
            )
        self.connect()
        if self._blank and self._terms.seat.number == 0:
            seeds = [scope[name].seed for name in self.model.sparse()]
            first = {
                server: Message(
                    [seeds], [_flat(scope[n])[at] for n, at in self._blocks[server].items()]
                )
                for server in self._blank
            }
            self.client.ask("fleet.init_worker()", "start", first)
        self._blank = []
        self.refresh("fleet.init_worker()", "fetch")
        scope.update({name: self._stand_in(name) for name in self.model.sparse()})
        self._held = {name: scope[name] for name in self.model}

    def require(self, call: str) -> None:
        self.attach()
        if self._held is None:
            raise Error(f"{call} needs the parameters; run the startup program first")

    def refresh(self, call: str, operation: str) -> None:
        self._take(self.client.ask_all(call, operation))

    def barrier(self) -> None:
        self.attach()
        self.connect()
        if self._held is None:
            self.client.ask_all("fleet.barrier_worker()", "barrier")
        else:
            self.flush()
            self.refresh("fleet.barrier_worker()", "barrier")

    def flush(self) -> None:
        """Sends whatever the servers lack. Only geo mode holds anything back."""

    def stop(self) -> None:
        try:
            self.attach()
            self.connect()
            self.flush()
            self.client.ask_all("fleet.stop_worker()", "bye")
        finally:
            self.scope._before_run = None
            self.client.close()

    def pull(self, name: str, ids: Any) -> Any:
        kind, parts = self.model[name].variable.table, self._split(name, ids)
        requests = {server: Message([name], [ids[at]]) for server, at in enumerate(parts)}
        replies = self.client.ask(f"the pull of {name}", "pull", requests)
        arrays = [array_from(r.frames[0], kind.dtype, -1, kind.width) for r in replies.values()]
        if len(arrays) == 1:
            return arrays[0]
        order = np.empty(len(ids), np.intp)
        order[np.concatenate(parts)] = np.arange(len(ids))
        return np.concatenate(arrays).take(order, axis=0)

    def push(self, samples: int, updates: Updates) -> None:
        """Returns when the servers have applied it, with their dense values in the scope."""
        rates: list[dict[str, float]] = [{} for _ in self._blocks]
        frames: list[list[Any]] = [[] for _ in self._blocks]
        for name, (ids, values) in updates.items():
            optimizer = self.model[name].optimizer
            assert optimizer
            if ids is None:
                flat = _flat(values)
                shares = {n: [flat[own[name]]] for n, own in enumerate(self._blocks) if name in own}
            else:
                ids, values = to_host(ids), np.ascontiguousarray(to_host(values))
                parts = enumerate(self._split(name, ids))
                shares = {server: [ids[at], _rows(values, at)] for server, at in parts}
            for server, arrays in shares.items():
                rates[server][name] = optimizer.get_lr()
                frames[server] += arrays
        requests = {n: Message((samples, rates[n]), frames[n]) for n in self.client.servers}
        self._take(self.client.ask("the step", "push", requests))

    def _stand_in(self, name: str) -> Any:
        return Remote(self, name)

    def _split(self, name: str, ids: Any) -> list[Any]:
        """For each server, an index that chooses its ids."""
        kind, servers = self.model[name].variable.table, self.client.servers
        parts: list[Any] = [slice(None)]
        if len(servers) > 1:
            owner = owners(ids, len(servers))
            parts = [np.flatnonzero(owner == server) for server in servers]
        most = max(map(len, parts)) if len(servers) > 1 else len(ids)
        check_count(name, most, kind.width * kind.dtype.itemsize)
        return parts

    def _take(self, replies: Mapping[int, Message]) -> None:
        for server, (names, frames) in replies.items():
            for name, frame in zip(names, frames, strict=True):
                whole = self.scope[name]
                received = np.frombuffer(frame, whole.dtype)
                values = place_of(whole).hold(received)
                if whole.nbytes == values.nbytes >= _WORTH_KEEPING and received.flags.writeable:
                    self.scope[name] = values.reshape(whole.shape)
                    if self._held:
                        self._held[name] = self.scope[name]
                else:
                    with working_on(whole):
                        whole.reshape(-1)[self._blocks[server][name]] = values


def _flat(array: Any) -> Any:
    return np.ascontiguousarray(to_host(array)).reshape(-1)


def _rows(array: Any, index: Any) -> Any:
    return array if isinstance(index, slice) else array.take(index, axis=0)
