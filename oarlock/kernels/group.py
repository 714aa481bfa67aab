"""The calls that users make. Each is checked at once, and then done in its turn."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock.kernels import arguments as operands
from oarlock.kernels import calls, objects
from oarlock.kernels.arguments import Work, check_rank
from oarlock.kernels.arrays.host import on_gpu
from oarlock.kernels.backends import selection
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call, Site, caller
from oarlock.kernels.p2p import Messages
from oarlock.kernels.peers.members import Members
from oarlock.kernels.work_queue import WorkQueue

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.backend import Nccl


class Group:
    """Ranks that make the same collective calls in the same order. `oarlock.init()` makes one.

    With `wait=False` a call returns a `Task`. Leave its arrays alone until that is done.
    """

    def __init__(
        self, backend: Backend, means: selection.TransportOptions, local_rank: int, call: Call
    ) -> None:
        team = backend.team
        self.rank = team.rank
        self.size = team.size
        self.ranks = team.members  # each member's rank in the job
        self.local_rank = local_rank
        self._backend = backend
        self._team = team
        self._means = means
        self._lane = WorkQueue(backend.divert)
        self._children: Counter[object] = Counter()
        self._messages = Messages(team)
        self._gpu: Nccl | None = None
        if means.gpu is not None:
            self._gpu = selection.on_gpu(backend, self._lane, means.gpu, call)
        main = self._gpu or backend
        self.backend = main.name
        # The general methods below cost several times what a small all-reduce does.
        names = {*calls.IN_PLACE, *calls.DEALING, "all_gather", "gather", "barrier"}
        vars(self).update(main.shortcuts({name: getattr(self, name) for name in names}))

    def all_reduce(self, x: Any, op: str = "sum", *, wait: bool = True) -> Any:
        """Combine `x` over all ranks, in place, and return it. `op`: sum, max, min, prod or avg."""
        return self._on_array("all_reduce", wait, x, op)

    def reduce(self, x: Any, dst: int = 0, op: str = "sum", *, wait: bool = True) -> Any:
        """Like `all_reduce`, but only rank `dst`'s `x` changes."""
        return self._on_array("reduce", wait, x, op, dst)

    def broadcast(self, x: Any, src: int = 0, *, wait: bool = True) -> Any:
        """Overwrite `x` with rank `src`'s, and return it."""
        return self._on_array("broadcast", wait, x, root=src)

    def all_gather(self, x: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Every rank's `x`, in one array of shape `(size, *x.shape)`."""
        return self._on_array("all_gather", wait, x, out=out)

    def gather(self, x: Any, dst: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Like `all_gather` on rank `dst`, and None on the others."""
        return self._on_array("gather", wait, x, root=dst, out=out)

    def reduce_scatter(self, x: Any, op: str = "sum", *, out: Any = None, wait: bool = True) -> Any:
        """This rank's block of axis 0, combined over all ranks."""
        return self._on_array("reduce_scatter", wait, x, op, out=out)

    def scatter(self, x: Any, src: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """This rank's block of axis 0 of rank `src`'s `x`. The others may pass None."""
        if gpu := self._gpu_for(x) or self._gpu:
            return self._scatter_from_anywhere(gpu, wait, x, src, out)
        prepare = partial(operands.prepare_scatter, self._backend, x, src, out)
        return self._collective("scatter", wait, prepare)

    def all_to_all(self, x: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Send block i of axis 0 to rank i. Block i of the result is the one from rank i."""
        return self._on_array("all_to_all", wait, x, out=out)

    def barrier(self, *, wait: bool = True) -> Any:
        """Wait until every rank has called it."""
        return self._collective(
            "barrier", wait, lambda site: partial(self._backend.run, Call("barrier", site))
        )

    def send(self, x: Any, dst: int, *, wait: bool = True) -> Any:
        """Send `x` to rank `dst`'s next `recv` from this one. Past 64 KiB it may wait for that."""
        return self._message("send", wait, x, dst)

    def recv(self, x: Any, src: int, *, wait: bool = True) -> Any:
        """Overwrite `x` with the next array from rank `src`, and return it."""
        return self._message("recv", wait, x, src)

    def all_gather_object(self, obj: Any, *, wait: bool = True) -> Any:
        """A list of every rank's object."""

        def prepare(site: Site) -> Work:
            call = Call("all_gather_object", site)
            return self._unpickling(objects.all_gather, call, objects.dumps(obj))

        return self._collective("all_gather_object", wait, prepare)

    def broadcast_object(self, obj: Any, src: int = 0, *, wait: bool = True) -> Any:
        """Rank `src`'s object."""

        def prepare(site: Site) -> Work:
            call = Call("broadcast_object", site, root=check_rank("src", src, self.size))
            data = objects.dumps(obj) if call.root == self.rank else b""
            return self._unpickling(objects.broadcast, call, obj, data)

        return self._collective("broadcast_object", wait, prepare)

    def split(self, color: int | str | None, key: float = 0, *, wait: bool = True) -> Any:
        """The group of the ranks with this `color`, ordered by `key` and then by rank.

        Every rank calls it. With the color None it joins no group, and gets None.
        """

        def prepare(site: Site) -> Work:
            selection.check_choice(color, key)
            return partial(self._split, Call("split", site), color, objects.dumps((color, key)))

        return self._collective("split", wait, prepare)

    def subgroup(self, ranks: Iterable[int], *, wait: bool = True) -> Any:
        """The group of these ranks, in this order. Only they call it."""
        self._check_process()
        members = selection.check_members(ranks, self._team)
        call = Call("subgroup", caller(), detail=f"ranks of the job {members}")
        name = self._name_child(*sorted(members))

        def work() -> Group:
            selection.meet(self._team.mesh, name, members, call)
            return self._child(name, members, call)

        return work() if wait else WorkQueue().submit(work, self._team.announce_exit)

    def empty(self, shape: int | Sequence[int], dtype: Any = float, *, wait: bool = True) -> Any:
        """An array that `all_reduce` needs no copy of, on one host. Every rank calls it."""
        return self._collective(
            "empty", wait, lambda site: operands.prepare_empty(self._backend, site, shape, dtype)
        )

    def __repr__(self) -> str:
        return f"<oarlock.Group rank {self.rank} of {self.size} on {self.backend}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process; call oarlock.init() in each rank")

    def _on_array(
        self, kind: str, wait: bool, x: Any, op: Any = "sum", root: Any = 0, out: Any = None
    ) -> Any:
        gpu = self._gpu_for(x)
        prepare = partial(operands.prepare, gpu or self._backend, kind, x, op, root, out)
        return self._collective(kind, wait, prepare, gpu, x)

    def _unpickling(self, collective: Callable[..., Any], *arguments: Any) -> Work:
        """Arrays inside the objects go to this rank's GPU, whichever thread does the work."""
        work = partial(collective, self._backend, *arguments)
        if self._gpu:
            return self._gpu.on_callers_stream(work)
        return work

    def _scatter_from_anywhere(self, gpu: "Nccl", wait: bool, x: Any, src: Any, out: Any) -> Any:
        """GPU work is queued by its caller, who must therefore wait to hear where `x` is."""
        memory = gpu.memory if on_gpu(x) else self._backend.memory
        with gpu.memory.working_on(gpu.device, None):
            learn = partial(operands.prepare_layout, self._backend, memory, x, src)
            layout = self._collective("scatter", True, learn)
        backend = gpu if layout.on_gpu else self._backend
        model = x if on_gpu(x) == layout.on_gpu else None
        prepare = partial(operands.prepare_dealing, backend, layout, model, src, out)
        beside = model if out is None or not on_gpu(out) else out
        return self._collective("scatter", wait, prepare, gpu if layout.on_gpu else None, beside)

    def _collective(
        self,
        kind: str,
        wait: bool,
        prepare: Callable[[Site], Work],
        gpu: "Nccl | None" = None,
        x: Any = None,
    ) -> Any:
        self._check_process()
        if gpu:
            return gpu.perform(x, wait, partial(self._checked, kind, prepare))
        work = self._checked(kind, prepare)
        return self._lane.run(work) if wait else self._lane.submit(work, self._team.announce_exit)

    def _checked(self, kind: str, prepare: Callable[[Site], Work]) -> Work:
        site = caller()
        try:
            return prepare(site)
        except operands.INVALID as error:
            self._decline(Call(kind, site), str(error))
            raise

    def _decline(self, call: Call, reason: str) -> None:
        if self.size > 1:
            self._lane.submit(
                partial(self._backend.decline, call, reason), self._team.announce_exit
            )

    def _gpu_for(self, x: Any) -> "Nccl | None":
        if not (self._gpu or self.size == 1) or not on_gpu(x):
            return None
        if not self._gpu:  # alone, any group takes any array
            device = x.__dlpack_device__()[1]
            self._gpu = selection.on_gpu(self._backend, self._lane, device, Call("", caller()))
        return self._gpu

    def _message(self, kind: str, wait: bool, x: Any, peer: Any) -> Any:
        self._check_process()
        return self._messages.call(kind, x, peer, wait, self._gpu_for(x) or self._gpu)

    def _split(self, call: Call, color: Any, choice: bytes) -> "Group | None":
        choices = objects.all_gather(self._backend, call, choice)
        name = self._name_child("split")
        if color is None:
            return None
        members = selection.members_of(color, choices, self._team)
        return self._child(f"{name} {members[0]}", members, call)

    def _name_child(self, *how: object) -> str:
        """Its members arrive at the same name, each by counting for itself."""
        self._children[how] += 1
        return selection.name_for(self._team.name, how, self._children[how])

    def _child(self, name: str, members: Sequence[int], call: Call) -> "Group":
        backend = selection.connect(Members(self._team.mesh, name, members), self._means, call)
        return Group(backend, self._means, self.local_rank, call)

    def _check_process(self) -> None:
        if os.getpid() != self._team.mesh.pid and self.size > 1:
            self._backend.refuse("forked")
