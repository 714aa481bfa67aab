"""This process's part in its job, from `fleet.init` on. The functions of api.py delegate to it."""

import atexit
import os
from collections.abc import Callable, Sequence
from functools import partial

from oarlock import interrupts, linux
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.fleet import checkpoint, local, messages
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.geo import GeoWorker
from oarlock.fleet.model import Model
from oarlock.fleet.roles import PaddleCloudRoleMaker, Role
from oarlock.fleet.server import Server
from oarlock.fleet.shard import Shard
from oarlock.fleet.strategy import GEO, DistributedStrategy
from oarlock.fleet.worker import Worker
from oarlock.graph.executor import plain_program
from oarlock.graph.program import Program
from oarlock.graph.scope import Scope, global_scope
from oarlock.kernels.group import Group
from oarlock.kernels.work_queue import script_has_failed
from oarlock.kernels.world import init
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE
from oarlock.train.inference import InferenceModel

# A trainer that exits before it has connected waits only this many seconds for its servers.
_CONNECT_TIMEOUT_AT_EXIT = 30.0
_SAVE = "fleet.save_persistables()"
_LOAD = "fleet.load_model()"


class Runtime:
    """Holds the process's role, the strategy and the model, and later its Worker or Server."""

    def __init__(self, role_maker: PaddleCloudRoleMaker, strategy: DistributedStrategy) -> None:
        self.role_info = role_maker._role_info
        self.is_collective = role_maker._is_collective
        self.strategy = strategy
        self.model = Model()
        self.has_servers = bool(self.role_info.server_endpoints)
        self._worker: Worker | None = None
        self._server: Server | None = None
        self._pid = os.getpid()
        self._using_folder = interrupts.OneAtATime()  # A save or a load holds its folder's lock.

    @property
    def has_begun(self) -> bool:
        """Whether `init_worker` or `init_server` has fixed the model."""
        return self._worker is not None or self._server is not None

    @property
    def scope(self) -> Scope:
        """The scope that holds this trainer's parameters."""
        if self._worker is not None:
            return self._worker.scope
        return global_scope()

    def check_launched(self) -> None:
        """Raise Error unless the trainers are also the ranks of a job, as collectives need."""
        env = ParallelEnv()
        trainer = self.role_info.number
        trainers = self.role_info.workers
        if env.rank != trainer or env.world_size != trainers:
            raise Error(
                f"this is trainer {trainer} of {trainers}, but rank {env.rank} of "
                f"{env.world_size}; collectives need a job that a launcher has started"
            )

    def group(self) -> Group:
        """Return the group of all trainers."""
        self.check_launched()
        return init()

    def worker(self, call: str = "a step") -> Worker:
        """Return this trainer's Worker. If it has none, the error says that `call` needed it."""
        self._require_role(Role.WORKER, call)
        if self._worker is None:
            raise Error(f"{call} needs the servers; call fleet.init_worker() first")
        return self._worker

    def init_server(self, folder: str | None, names: Sequence[str] | None) -> None:
        self._require_role(Role.SERVER, "fleet.init_server()")
        if self._server is not None:
            raise Error("fleet.init_server() has been called already")
        if names is not None and not folder:
            raise ValueError("var_names are loaded from a dirname; give that too")
        config = self._config()
        shard = Shard(self.model, self.role_info.number, len(self.role_info.server_endpoints))
        if folder:
            loaded = checkpoint.load(folder, shard, names, has_state=config.mode != GEO)
        else:
            loaded = Loaded(shard)
        self._server = Server(config, loaded)

    def run_server(self) -> None:
        self._require_role(Role.SERVER, "fleet.run_server()")
        server = self._server
        if server is None:
            raise Error("call fleet.init_server() before fleet.run_server()")
        self._server = None  # A server runs only once.
        server.run()

    @interrupts.defer
    def init_worker(self, scope: Scope) -> None:
        self._require_role(Role.WORKER, "fleet.init_worker()")
        if not self.has_servers:
            return
        options = self.strategy.a_sync_configs
        config = self._config()
        if self._worker is None:
            if config.mode == GEO:
                self._worker = GeoWorker(config, scope, options["k_steps"])
            else:
                self._worker = Worker(config, scope)
            atexit.register(self._stop_at_exit)
        if options["launch_barrier"] and os.environ.get("FLAGS_LAUNCH_BARRIER") != "0":
            self._worker.connect()
            self._worker.attach()

    def stop_worker(self) -> None:
        if self._worker is not None and not self._worker.client.closed:
            self._worker.stop()

    def barrier(self) -> None:
        """Meet the other trainers at the servers, or outside of training in a collective."""
        if self._worker is not None and not self._worker.client.closed:
            self._worker.barrier()
        elif self.role_info.role == Role.WORKER:
            if self.has_servers and ADDRESS_VARIABLE not in os.environ:
                raise Error(
                    "without oarlock launch, trainers meet only between init_worker and stop_worker"
                )
            self.group().barrier()

    def on_first_trainer(self, action: Callable[[], None]) -> None:
        """Have trainer 0 do something between two barriers. Every trainer must call this."""
        self.barrier()
        try:
            if self.role_info.number == 0:
                action()
        except (OSError, Error):
            self.barrier()  # The script may catch the error, and must stay in step with the others.
            raise
        self.barrier()

    def save(
        self, folder: str, program: Program | None, inference: InferenceModel | None = None
    ) -> None:
        self._using_folder.run(_SAVE, partial(self._save, folder, program, inference))

    def load(self, folder: str) -> None:
        """Replace all tables with a checkpoint's. If any server cannot read it, none uses it."""
        if not self.has_servers:
            self.barrier()  # Rank 0 may still be saving.
        self._using_folder.run(_LOAD, partial(self._load, folder))

    def _save(self, folder: str, program: Program | None, inference: InferenceModel | None) -> None:
        if not self.has_servers:
            if self.role_info.number == 0:  # All ranks have the same values.
                local.save(folder, self._local_model(program), global_scope(), inference)
            return
        client = self._flushed_worker(_SAVE).client

        def write(subfolder: str) -> list[str]:
            names = []
            interrupts.postpone()
            for answer in client.ask_all(_SAVE, messages.Save(subfolder)).values():
                names += answer.body.files
            return names

        has_state = self.strategy._mode != GEO
        checkpoint.save(folder, self.model, has_state, write, inference)

    def _load(self, folder: str) -> None:
        if not self.has_servers:
            local.load(folder, self._local_model(None), global_scope())
            return
        worker = self._flushed_worker(_LOAD)
        interrupts.postpone()
        try:
            # The trainer holds the lock for all servers, so that they all read the same save.
            with checkpoint.locked(folder, writing=False):
                worker.client.ask_all(_LOAD, messages.PrepareLoad(folder))
        except Error:
            worker.client.ask_all(_LOAD, messages.FinishLoad(commit=False))
            raise
        worker.client.ask_all(_LOAD, messages.FinishLoad(commit=True))
        worker.fetch(_LOAD)

    def _flushed_worker(self, call: str) -> Worker:
        """Return the Worker, once the servers have all of its steps."""
        worker = self.worker(call)
        worker.require_attached(call)
        worker.flush()
        return worker

    def _local_model(self, program: Program | None) -> Model:
        """Return the tables to save or load in a job that has no servers."""
        model = Model(self.model)
        # A program that only predicts has had no `minimize`, so the model lacks its parameters.
        if program is not None or not model:
            model.add(plain_program(program), None, set())
        if not model:
            raise Error("there is no program with parameters; in eager mode, use train.Checkpoint")
        return model

    def _config(self) -> TrainingConfig:
        return TrainingConfig(self.role_info, self.model, self.strategy._mode)

    def _require_role(self, role: Role, call: str) -> None:
        if self.role_info.role != role:
            name = role.name.lower()
            raise Error(f"{call} is for a {name}; ask fleet.is_{name}()")

    def _stop_at_exit(self) -> None:
        """Call `stop_worker` for a script that has not.

        A trainer that has failed just exits, and the servers notice that by themselves.
        """
        is_forked_child = os.getpid() != self._pid
        if is_forked_child or script_has_failed():
            return
        worker = self.worker()
        if not worker.connected:  # Its servers may never come.
            worker.client.timeout = _CONNECT_TIMEOUT_AT_EXIT
        worker.client.copies_arrays = True
        try:
            self.stop_worker()
        except Exception:
            linux.override_exit_code(1)  # Python would ignore an exception at this point.
            raise
