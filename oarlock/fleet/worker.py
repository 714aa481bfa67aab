"""A trainer's side of the parameter server, which keeps its scope in step with the servers."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.fleet import messages
from oarlock.fleet.client import Client, Message
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.frames import array_from
from oarlock.fleet.model import owners
from oarlock.graph.devices import place_of, to_host, working_on
from oarlock.graph.scope import Scope

# A received frame of at least this many bytes becomes the parameter itself, to spare a copy.
_ADOPT_FRAMES_FROM = 1 << 20
_INIT_CALL = "fleet.init_worker()"
_BARRIER_CALL = "fleet.barrier_worker()"


class TableUpdate(NamedTuple):
    """The gradients of a whole table, or in geo mode its changes."""

    ids: Any  # sorted and distinct; None for a dense parameter
    values: Any


class RemoteTable:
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
    """A trainer in sync or async mode, where the servers run the optimizer.

    A script may run its startup program before or after `init_worker`. The scope therefore calls
    `attach` before every run, and that takes effect once the scope has all the parameters.
    """

    def __init__(self, config: TrainingConfig, scope: Scope) -> None:
        self.model = config.model
        self.scope = scope
        self.client = Client(config.role_info)
        self.connected = False
        self._config = config
        self._at_barrier = interrupts.OneAtATime()  # A server keeps one place for each trainer.
        self._uninitialized_servers: list[int] = []
        # Once attached, the worker remembers what it put into the scope, to notice replacements.
        self._attached: dict[str, Any] | None = None
        servers = self.client.servers
        self._blocks_by_server = [dict(self.model.blocks(each, len(servers))) for each in servers]
        scope._before_run = self.attach

    @interrupts.defer
    def connect(self) -> None:
        """Introduce this trainer to every server, unless that has been done already."""
        if self.connected:
            return
        trainer = self._config.role_info.number
        lines = self._config.lines()
        hellos = {
            server: Message(messages.Hello(trainer, server, lines))
            for server in self.client.servers
        }
        welcomes = self.client.ask(_INIT_CALL, hellos)
        if len({welcome.body.save_id for welcome in welcomes.values()}) > 1:
            raise Error("the servers have loaded different checkpoints; start them on one")
        self._uninitialized_servers = [
            server for server, welcome in welcomes.items() if welcome.body.needs_first_values
        ]
        self.connected = True

    def attach(self) -> None:
        """Replace the values that the startup program has put into the scope with the servers'."""
        scope = self.scope
        replaced = []
        if self._attached is not None:
            replaced = [
                name
                for name, ours in self._attached.items()
                # The program itself replaces a statistic at each step.
                if scope.get(name) is not ours and not self.model[name].is_statistic
            ]
            if not replaced:
                return
        if self.model.keys() <= scope.keys():
            self._take_servers_values(replaced)

    @interrupts.defer
    def _take_servers_values(self, replaced: list[str]) -> None:
        scope = self.scope
        if replaced:
            print(
                f"oarlock: warning: {replaced[0]} was set after init_worker, and takes the "
                "servers' value again; to change that, use fleet.load_model",
                file=sys.stderr,
            )
        self.connect()
        if self._uninitialized_servers and self._config.role_info.number == 0:
            self._send_first_values()
        self._uninitialized_servers = []
        self.fetch(_INIT_CALL)
        for name in self.model.sparse_names():
            scope[name] = self._make_table(name)
        self._attached = {name: scope[name] for name in self.model}

    def require_attached(self, call: str) -> None:
        self.attach()
        if self._attached is None:
            raise Error(f"{call} needs the parameters; run the startup program first")

    @interrupts.defer
    def fetch(self, call: str) -> None:
        """Bring all dense parameters up to date."""
        self._store_dense(self.client.ask_all(call, messages.Fetch()))

    def barrier(self) -> None:
        """Wait for the other trainers, and then take the servers' dense values."""
        self._at_barrier.run(_BARRIER_CALL, self._pass_barrier)

    def _pass_barrier(self) -> None:
        self.attach()
        self.connect()
        if self._attached is None:  # The scope has no parameters to update yet.
            self.client.ask_all(_BARRIER_CALL, messages.Barrier())
        else:
            self.flush()
            self._store_dense(self.client.ask_all(_BARRIER_CALL, messages.Barrier()))

    def flush(self) -> None:
        """Send whatever the servers lack. Only geo mode holds anything back."""

    @interrupts.defer
    def stop(self) -> None:
        """Leave the servers. Even a trainer that took no step connects, as they wait for it."""
        try:
            self.attach()
            self.connect()
            self.flush()
            self.client.ask_all("fleet.stop_worker()", messages.Leave())
        finally:
            self.scope._before_run = None
            self.client.close()

    def pull(self, name: str, ids: Any) -> Any:
        """Return the rows of a sparse table for sorted, distinct ids."""
        kind = self.model[name].variable.table
        selections = self._split_by_server(name, ids)
        requests = {
            server: Message(messages.Pull(name), [ids[selection]])
            for server, selection in enumerate(selections)
        }
        answers = self.client.ask(f"the pull of {name}", requests)
        parts = [
            array_from(each.frames[0], kind.dtype, -1, kind.width) for each in answers.values()
        ]
        if len(parts) == 1:
            return parts[0]
        # The rows have come grouped by server, and must go back into the order of the ids.
        order = np.empty(len(ids), np.intp)
        order[np.concatenate(selections)] = np.arange(len(ids))
        return np.concatenate(parts).take(order, axis=0)

    @interrupts.defer
    def push(self, samples: int, updates: Mapping[str, TableUpdate]) -> None:
        """Have the servers apply one step's updates, and put their dense values into the scope."""
        servers = self.client.servers
        rates: list[dict[str, float]] = [{} for _ in servers]
        frames: list[list[Any]] = [[] for _ in servers]
        for name, (ids, values) in updates.items():
            optimizer = self.model[name].optimizer
            rate = 0.0
            if optimizer is not None:
                rate = optimizer.get_lr()
            if ids is None:
                frames_by_server = self._dense_frames(name, values)
            else:
                frames_by_server = self._sparse_frames(name, ids, values)
            for server, arrays in frames_by_server.items():
                rates[server][name] = rate
                frames[server] += arrays
        requests = {
            server: Message(messages.Push(samples, rates[server]), frames[server])
            for server in servers
        }
        self._store_dense(self.client.ask("the step", requests))

    def _make_table(self, name: str) -> Any:
        """Return what takes the place of a sparse table in the scope."""
        return RemoteTable(self, name)

    def _send_first_values(self) -> None:
        seeds = [self.scope[name].seed for name in self.model.sparse_names()]
        requests = {}
        for server in self._uninitialized_servers:
            blocks = self._blocks_by_server[server]
            frames = [_flatten(self.scope[name])[block] for name, block in blocks.items()]
            requests[server] = Message(messages.SetFirstValues(seeds), frames)
        self.client.ask(_INIT_CALL, requests)

    def _dense_frames(self, name: str, values: Any) -> dict[int, list[Any]]:
        """Cut a dense update into the frames for each server that holds a block of it."""
        flat = _flatten(values)
        return {
            server: [flat[blocks[name]]]
            for server, blocks in enumerate(self._blocks_by_server)
            if name in blocks
        }

    def _sparse_frames(self, name: str, ids: Any, rows: Any) -> dict[int, list[Any]]:
        """Cut a sparse update into the ids and the rows for each server."""
        ids = to_host(ids)
        rows = np.ascontiguousarray(to_host(rows))
        selections = self._split_by_server(name, ids)
        if len(selections) == 1:
            return {0: [ids, rows]}
        return {
            server: [ids[selection], rows.take(selection, axis=0)]
            for server, selection in enumerate(selections)
        }

    def _split_by_server(self, name: str, ids: Any) -> list[Any]:
        """Return an index for each server, which selects the ids that the server holds."""
        kind = self.model[name].variable.table
        servers = self.client.servers
        if len(servers) == 1:
            messages.check_id_count(name, kind, len(ids))
            return [slice(None)]
        owner = owners(ids, len(servers))
        selections = [np.flatnonzero(owner == server) for server in servers]
        messages.check_id_count(name, kind, max(map(len, selections)))
        return selections

    def _store_dense(self, answers: Mapping[int, Message]) -> None:
        """Put the blocks of the servers' DenseValues into the scope."""
        for server, answer in answers.items():
            for name, frame in zip(answer.body.names, answer.frames, strict=True):
                self._store_block(name, self._blocks_by_server[server][name], frame)

    def _store_block(self, name: str, block: slice, frame: Any) -> None:
        parameter = self.scope[name]
        received = np.frombuffer(frame, parameter.dtype)
        values = place_of(parameter).hold(received)
        is_whole = values.nbytes == parameter.nbytes
        if is_whole and values.nbytes >= _ADOPT_FRAMES_FROM and received.flags.writeable:
            self.scope[name] = values.reshape(parameter.shape)
            if self._attached is not None:
                self._attached[name] = self.scope[name]
        else:
            with working_on(parameter):
                parameter.reshape(-1)[block] = values


def _flatten(array: Any) -> Any:
    """Return an array from any device as one contiguous row in the host's memory."""
    return np.ascontiguousarray(to_host(array)).reshape(-1)
