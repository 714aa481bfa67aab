"""The types of Group's methods. group.py has their code and their documentation.

Each method has three forms. It returns its result, or with `wait=False` a Task of that result, or
either of the two if `wait` is a variable.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

from numpy.typing import DTypeLike, NDArray
from typing_extensions import TypeVar

from oarlock.kernels.generations import GroupRegistry
from oarlock.kernels.p2p import Context, MessageInfo
from oarlock.kernels.state import GroupState
from oarlock.kernels.tasks import Task

# The default is for a rank that passes None to `scatter` or `recv`, and so gives no type.
_Array = TypeVar("_Array", default=Any)
_Object = TypeVar("_Object")

class Group:
    rank: int
    size: int
    ranks: tuple[int, ...]
    local_rank: int
    backend: str
    _state: GroupState

    def __init__(self, state: GroupState, registry: GroupRegistry, local_rank: int) -> None: ...
    @overload
    def all_reduce(self, x: _Array, op: str = "sum", *, wait: Literal[True] = True) -> _Array: ...
    @overload
    def all_reduce(self, x: _Array, op: str = "sum", *, wait: Literal[False]) -> Task[_Array]: ...
    @overload
    def all_reduce(self, x: _Array, op: str = "sum", *, wait: bool) -> _Array | Task[_Array]: ...
    @overload
    def reduce(
        self, x: _Array, dst: int = 0, op: str = "sum", *, wait: Literal[True] = True
    ) -> _Array: ...
    @overload
    def reduce(
        self, x: _Array, dst: int = 0, op: str = "sum", *, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def reduce(
        self, x: _Array, dst: int = 0, op: str = "sum", *, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def broadcast(self, x: _Array, src: int = 0, *, wait: Literal[True] = True) -> _Array: ...
    @overload
    def broadcast(self, x: _Array, src: int = 0, *, wait: Literal[False]) -> Task[_Array]: ...
    @overload
    def broadcast(self, x: _Array, src: int = 0, *, wait: bool) -> _Array | Task[_Array]: ...
    @overload
    def all_gather(
        self, x: _Array, *, out: _Array | None = None, wait: Literal[True] = True
    ) -> _Array: ...
    @overload
    def all_gather(
        self, x: _Array, *, out: _Array | None = None, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def all_gather(
        self, x: _Array, *, out: _Array | None = None, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def gather(
        self, x: _Array, dst: int = 0, *, out: _Array | None = None, wait: Literal[True] = True
    ) -> _Array | None: ...
    @overload
    def gather(
        self, x: _Array, dst: int = 0, *, out: _Array | None = None, wait: Literal[False]
    ) -> Task[_Array | None]: ...
    @overload
    def gather(
        self, x: _Array, dst: int = 0, *, out: _Array | None = None, wait: bool
    ) -> _Array | Task[_Array | None] | None: ...
    @overload
    def reduce_scatter(
        self, x: _Array, op: str = "sum", *, out: _Array | None = None, wait: Literal[True] = True
    ) -> _Array: ...
    @overload
    def reduce_scatter(
        self, x: _Array, op: str = "sum", *, out: _Array | None = None, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def reduce_scatter(
        self, x: _Array, op: str = "sum", *, out: _Array | None = None, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        src: int = 0,
        *,
        out: _Array | None = None,
        wait: Literal[True] = True,
    ) -> _Array: ...
    @overload
    def scatter(
        self, x: _Array | None, src: int = 0, *, out: _Array | None = None, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def scatter(
        self, x: _Array | None, src: int = 0, *, out: _Array | None = None, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def all_to_all(
        self, x: _Array, *, out: _Array | None = None, wait: Literal[True] = True
    ) -> _Array: ...
    @overload
    def all_to_all(
        self, x: _Array, *, out: _Array | None = None, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def all_to_all(
        self, x: _Array, *, out: _Array | None = None, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def all_gather_v(
        self, x: Any, *, out: Iterable[Any] | None = None, wait: Literal[True] = True
    ) -> list[Any]: ...
    @overload
    def all_gather_v(
        self, x: Any, *, out: Iterable[Any] | None = None, wait: Literal[False]
    ) -> Task[list[Any]]: ...
    @overload
    def all_gather_v(
        self, x: Any, *, out: Iterable[Any] | None = None, wait: bool
    ) -> list[Any] | Task[list[Any]]: ...
    @overload
    def gather_v(
        self, x: Any, dst: int = 0, *, out: Iterable[Any] | None = None, wait: Literal[True] = True
    ) -> list[Any] | None: ...
    @overload
    def gather_v(
        self, x: Any, dst: int = 0, *, out: Iterable[Any] | None = None, wait: Literal[False]
    ) -> Task[list[Any] | None]: ...
    @overload
    def gather_v(
        self, x: Any, dst: int = 0, *, out: Iterable[Any] | None = None, wait: bool
    ) -> list[Any] | Task[list[Any] | None] | None: ...
    @overload
    def scatter_v(
        self,
        blocks: Iterable[Any] | None,
        src: int = 0,
        *,
        out: Any = None,
        wait: Literal[True] = True,
    ) -> Any: ...
    @overload
    def scatter_v(
        self, blocks: Iterable[Any] | None, src: int = 0, *, out: Any = None, wait: Literal[False]
    ) -> Task[Any]: ...
    @overload
    def scatter_v(
        self, blocks: Iterable[Any] | None, src: int = 0, *, out: Any = None, wait: bool
    ) -> Any: ...
    @overload
    def all_to_all_v(
        self, blocks: Iterable[Any], *, out: Iterable[Any] | None = None, wait: Literal[True] = True
    ) -> list[Any]: ...
    @overload
    def all_to_all_v(
        self, blocks: Iterable[Any], *, out: Iterable[Any] | None = None, wait: Literal[False]
    ) -> Task[list[Any]]: ...
    @overload
    def all_to_all_v(
        self, blocks: Iterable[Any], *, out: Iterable[Any] | None = None, wait: bool
    ) -> list[Any] | Task[list[Any]]: ...
    @overload
    def barrier(self, *, wait: Literal[True] = True) -> None: ...
    @overload
    def barrier(self, *, wait: Literal[False]) -> Task[None]: ...
    @overload
    def barrier(self, *, wait: bool) -> Task[None] | None: ...
    @overload
    def send(self, x: object, dst: int, tag: int = 0, *, wait: Literal[True] = True) -> None: ...
    @overload
    def send(self, x: object, dst: int, tag: int = 0, *, wait: Literal[False]) -> Task[None]: ...
    @overload
    def send(self, x: object, dst: int, tag: int = 0, *, wait: bool) -> Task[None] | None: ...
    @overload
    def recv(
        self,
        x: _Array | None = None,
        src: int | None = None,
        tag: int = 0,
        *,
        wait: Literal[True] = True,
    ) -> _Array: ...
    @overload
    def recv(
        self, x: _Array | None = None, src: int | None = None, tag: int = 0, *, wait: Literal[False]
    ) -> Task[_Array]: ...
    @overload
    def recv(
        self, x: _Array | None = None, src: int | None = None, tag: int = 0, *, wait: bool
    ) -> _Array | Task[_Array]: ...
    @overload
    def probe(
        self, src: int | None = None, tag: int | None = 0, *, wait: Literal[True] = True
    ) -> MessageInfo: ...
    @overload
    def probe(
        self, src: int | None = None, tag: int | None = 0, *, wait: Literal[False]
    ) -> Task[MessageInfo]: ...
    @overload
    def probe(
        self, src: int | None = None, tag: int | None = 0, *, wait: bool
    ) -> MessageInfo | Task[MessageInfo]: ...
    @overload
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, wait: Literal[True] = True
    ) -> None: ...
    @overload
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, wait: Literal[False]
    ) -> Task[None]: ...
    @overload
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, wait: bool
    ) -> Task[None] | None: ...
    @overload
    def recv_object(
        self, src: int | None = None, tag: int = 0, *, wait: Literal[True] = True
    ) -> Any: ...
    @overload
    def recv_object(
        self, src: int | None = None, tag: int = 0, *, wait: Literal[False]
    ) -> Task[Any]: ...
    @overload
    def recv_object(self, src: int | None = None, tag: int = 0, *, wait: bool) -> Any: ...
    @overload
    def all_gather_object(self, obj: _Object, *, wait: Literal[True] = True) -> list[_Object]: ...
    @overload
    def all_gather_object(self, obj: _Object, *, wait: Literal[False]) -> Task[list[_Object]]: ...
    @overload
    def all_gather_object(
        self, obj: _Object, *, wait: bool
    ) -> list[_Object] | Task[list[_Object]]: ...
    @overload
    def broadcast_object(
        self, obj: _Object, src: int = 0, *, wait: Literal[True] = True
    ) -> _Object: ...
    @overload
    def broadcast_object(
        self, obj: _Object, src: int = 0, *, wait: Literal[False]
    ) -> Task[_Object]: ...
    @overload
    def broadcast_object(
        self, obj: _Object, src: int = 0, *, wait: bool
    ) -> _Object | Task[_Object]: ...
    @overload
    def gather_object(
        self, obj: _Object, dst: int = 0, *, wait: Literal[True] = True
    ) -> list[_Object] | None: ...
    @overload
    def gather_object(
        self, obj: _Object, dst: int = 0, *, wait: Literal[False]
    ) -> Task[list[_Object] | None]: ...
    @overload
    def gather_object(
        self, obj: _Object, dst: int = 0, *, wait: bool
    ) -> list[_Object] | Task[list[_Object] | None] | None: ...
    @overload
    def scatter_object(
        self, objs: Iterable[_Object] | None, src: int = 0, *, wait: Literal[True] = True
    ) -> _Object: ...
    @overload
    def scatter_object(
        self, objs: Iterable[_Object] | None, src: int = 0, *, wait: Literal[False]
    ) -> Task[_Object]: ...
    @overload
    def scatter_object(
        self, objs: Iterable[_Object] | None, src: int = 0, *, wait: bool
    ) -> _Object | Task[_Object]: ...
    @overload
    def split(
        self, color: int | str | None, key: float = 0, *, wait: Literal[True] = True
    ) -> Group | None: ...
    @overload
    def split(
        self, color: int | str | None, key: float = 0, *, wait: Literal[False]
    ) -> Task[Group | None]: ...
    @overload
    def split(
        self, color: int | str | None, key: float = 0, *, wait: bool
    ) -> Group | Task[Group | None] | None: ...
    @overload
    def subgroup(self, ranks: Iterable[int], *, wait: Literal[True] = True) -> Group: ...
    @overload
    def subgroup(self, ranks: Iterable[int], *, wait: Literal[False]) -> Task[Group]: ...
    @overload
    def subgroup(self, ranks: Iterable[int], *, wait: bool) -> Group | Task[Group]: ...
    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, wait: Literal[True] = True
    ) -> NDArray[Any]: ...
    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, wait: Literal[False]
    ) -> Task[NDArray[Any]]: ...
    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, wait: bool
    ) -> NDArray[Any] | Task[NDArray[Any]]: ...
    def _send(
        self,
        x: Any,
        dst: int,
        tag: int = 0,
        *,
        wait: bool = True,
        context: Context = ...,
        any_shape: bool = False,
    ) -> Any: ...
    def _recv(
        self,
        x: Any,
        src: int | None,
        tag: int = 0,
        *,
        wait: bool = True,
        context: Context = ...,
        any_shape: bool = False,
        with_src: bool = False,
    ) -> Any: ...
    def _attach(self, state: GroupState) -> None: ...
