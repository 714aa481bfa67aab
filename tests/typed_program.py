"""A user's program, as a type checker should see it. `make lint` checks it, and nothing runs it.

Each `type: ignore` marks a mistake that mypy must find, because it reports any that is not needed.
"""

from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import oarlock
from oarlock import Group, Task

Floats = NDArray[np.float32]


class Tensor:
    """This stands for the arrays of any other library."""


def arrays(group: Group, x: Floats, tensor: Tensor) -> None:
    assert_type(group.all_reduce(x), Floats)
    assert_type(group.all_reduce(tensor, "max"), Tensor)
    assert_type(group.reduce(x, dst=1), Floats)
    assert_type(group.broadcast(tensor, 1), Tensor)
    assert_type(group.all_gather(x), Floats)
    assert_type(group.gather(x, 1), Floats | None)
    assert_type(group.reduce_scatter(x, out=x), Floats)
    assert_type(group.scatter(x), Floats)
    assert_type(group.scatter(None, out=tensor), Tensor)
    assert_type(group.scatter(None), Any)
    assert_type(group.all_to_all(tensor), Tensor)
    assert_type(group.recv(x, 0), Floats)
    assert_type(group.empty((2, 3), "float32"), NDArray[Any])


def objects_and_groups(world: Group) -> None:
    assert_type(oarlock.init(), Group)
    assert_type(world.all_gather_object({"loss": 0.5}), list[dict[str, float]])
    assert_type(world.broadcast_object(["a"]), list[str])
    assert_type(world.split(world.rank % 2), Group | None)
    assert_type(world.subgroup([0, 1]), Group)
    assert_type(world.ranks, tuple[int, ...])


def tasks(group: Group, x: Floats, wait: bool) -> None:
    task = group.all_reduce(x, wait=False)
    assert_type(task, Task[Floats])
    assert_type(task.wait(), Floats)
    assert_type(task.result(timeout=1), Floats)
    task.add_done_callback(lambda done: assert_type(done.wait(), Floats))
    assert_type(group.gather(x, wait=False), Task[Floats | None])
    assert_type(group.barrier(wait=False), Task[None])
    assert_type(group.send(x, 1, wait=False), Task[None])
    assert_type(group.split(0, wait=False).wait(), Group | None)
    assert_type(group.all_reduce(x, wait=wait), Floats | Task[Floats])
    of_any_type: list[Task] = [task, group.barrier(wait=False)]
    assert_type(of_any_type[0].wait(), Any)


def pools() -> None:
    def work(steps: int, *, func: str = "") -> float:
        return steps / 2

    async def fetch() -> str:
        return ""

    with oarlock.Pool(2, preload=["torch"]) as pool:
        assert_type(pool.run(work, 1, func="a"), list[float])
        assert_type(pool.on([0]).run(fetch), list[str])
        assert_type(pool.submit(work, 1), Future[list[float]])
        assert_type(pool.pull("loss"), list[Any])
        pool.run(work, "1")  # type: ignore[call-overload]
    assert_type(oarlock.namespace(), dict[str, Any])


def mistakes(group: Group, x: Floats) -> None:
    group.all_reduce(x, wait=False).sum()  # type: ignore[attr-defined]
    group.all_reduce(x).wait()  # type: ignore[attr-defined]
    group.gather(x).sum()  # type: ignore[union-attr]
    group.split(0).barrier()  # type: ignore[union-attr]
    group.broadcast(x, "0")  # type: ignore[call-overload]
    group.all_reduce(x, async_op=True)  # type: ignore[call-overload]
