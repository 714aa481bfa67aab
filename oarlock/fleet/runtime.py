"""This process's part in its job, from `fleet.init` on."""

import atexit
import os
import sys
from collections.abc import Sequence

from oarlock import linux
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.fleet import checkpoint, local
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.geo import GeoWorker
from oarlock.fleet.model import Model
from oarlock.fleet.roles import PaddleCloudRoleMaker, Role
from oarlock.fleet.server import Server
from oarlock.fleet.shard import Shard
from oarlock.fleet.strategy import GEO, DistributedStrategy
from oarlock.fleet.wire import TrainingConfig
from oarlock.fleet.worker import Worker
from oarlock.graph.program import Program, default_main_program
from oarlock.graph.scope import Scope, global_scope
from oarlock.kernels.group import Group
from oarlock.kernels.world import init
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE

_LAST_TRY = 30.0


class Runtime:
    def __init__(self, role_maker: PaddleCloudRoleMaker, strategy: DistributedStrategy) -> None:
        self.seat = role_maker._seat
        self.strategy = strategy
        self.model = Model()
        self.has_servers = bool(self.seat.server_endpoints)
        self._worker: Worker | None = None
        self._server: Server | None = None
        self._pid = os.getpid()

    @property
    def has_begun(self) -> bool:
        return bool(self._worker or self._server)

    def check_launched(self) -> None:
        place, seat = ParallelEnv(), self.seat
        if (place.rank, place.world_size) != (seat.number, seat.workers):
            raise Error(
                f"this is trainer {seat.number} of {seat.workers}, but rank {place.rank} of "
                f"{place.world_size}; collectives need a job that a launcher has started"
            )

    def group(self) -> Group:
        """The trainers'."""
        self.check_launched()
        return init()

    def worker(self, call: str = "a step") -> Worker:
        self._require(Role.WORKER, call)
        if not self._worker:
            raise Error(f"{call} needs the servers; call fleet.init_worker() first")
        return self._worker

    def init_server(self, folder: str | None, names: Sequence[str] | None) -> None:
        self._require(Role.SERVER, "fleet.init_server()")
        if self._server:
            raise Error("fleet.init_server() has been called already")
        if names is not None and not folder:
            raise ValueError("var_names are loaded from a dirname; give that too")
        terms = self._terms()
        shard = Shard(self.model, self.seat.number, len(self.seat.server_endpoints))
        loaded = (
            checkpoint.load(folder, shard, names, terms.mode != GEO) if folder else Loaded(shard)
        )
        self._server = Server(terms, loaded)

    def run_server(self) -> None:
        self._require(Role.SERVER, "fleet.run_server()")
        server, self._server = self._server, None
        if not server:
            raise Error("call fleet.init_server() before fleet.run_server()")
        server.run()

    def init_worker(self, scope: Scope) -> None:
        self._require(Role.WORKER, "fleet.init_worker()")
        if not self.has_servers:
            return
        configs, terms = self.strategy.a_sync_configs, self._terms()
        if not self._worker:
            geo = terms.mode == GEO
            self._worker = (
                GeoWorker(terms, scope, configs["k_steps"]) if geo else Worker(terms, scope)
            )
            atexit.register(self._at_exit)
        if configs["launch_barrier"] and os.environ.get("FLAGS_LAUNCH_BARRIER") != "0":
            self._worker.connect()
            self._worker.attach()

    def stop_worker(self) -> None:
        if self._worker and not self._worker.client.closed:
            self._worker.stop()

    def barrier(self) -> None:
        if self._worker and not self._worker.client.closed:
            self._worker.barrier()
        elif self.seat.role == Role.WORKER:
            if self.has_servers and ADDRESS_VARIABLE not in os.environ:
                raise Error(
                    "without oarlock launch, trainers meet only between init_worker and stop_worker"
                )
            self.group().barrier()

    def save(self, folder: str, program: Program | None) -> None:
        if not self.has_servers:
            if self.seat.number == 0:  # all ranks have the same
                local.save(folder, self._local_model(program), global_scope())
            return
        worker = self._ready(call := "fleet.save_persistables()")

        def write(subfolder: str) -> list[str]:
            replies = worker.client.ask_all(call, "save", subfolder)
            return [name for reply in replies.values() for name in reply.value]

        checkpoint.save(folder, self.model, self.strategy._mode != GEO, write)

    def load(self, folder: str) -> None:
        if not self.has_servers:
            self.barrier()  # rank 0 may still be saving
            local.load(folder, self._local_model(None), global_scope())
            return
        worker = self._ready(call := "fleet.load_model()")
        try:
            with checkpoint.locked(folder, writing=False):  # so that all read the same save
                worker.client.ask_all(call, "load", folder)
        except Error:
            worker.client.ask_all(call, "settle_load", False)
            raise
        worker.client.ask_all(call, "settle_load", True)
        worker.refresh(call, "fetch")

    def _ready(self, call: str) -> Worker:
        worker = self.worker(call)
        worker.require(call)
        worker.flush()
        return worker

    def _local_model(self, program: Program | None) -> Model:
        """A program that only predicts has had no `minimize`."""
        model = Model(self.model)
        if program or not model:
            model.add(program or default_main_program(), None, set())
        if not model:
            raise Error("there is no program with parameters; in eager mode, use train.Checkpoint")
        return model

    def _terms(self) -> TrainingConfig:
        return TrainingConfig(self.seat, self.model, self.strategy._mode)

    def _require(self, role: Role, call: str) -> None:
        if self.seat.role != role:
            raise Error(f"{call} is for a {role.name.lower()}; ask fleet.is_{role.name.lower()}()")

    def _at_exit(self) -> None:
        """One that has failed just goes, and the servers notice."""
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            if not self.worker().connected:  # its servers may never come
                self.worker().client.timeout = _LAST_TRY
            self.worker().client.copies = True
            try:
                self.stop_worker()
            except Exception:
                linux.override_exit_code(1)
                raise
