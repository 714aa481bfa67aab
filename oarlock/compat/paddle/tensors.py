"""Makes eager tensors behave as Paddle's do, where those of `oarlock.train` must stay as they are.

`install` changes the classes themselves, and so only a process that has imported compat's `paddle`.
Subclasses would not do, because every op, loader and layer makes a plain Tensor or Parameter.
"""

import functools
import warnings
from typing import Any

import numpy as np

from oarlock import train
from oarlock.graph.devices import library_of, working_on
from oarlock.graph.dispatch import checked
from oarlock.graph.ops.layout import Axes
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import method
from oarlock.train.parameter import Parameter


class DType:
    """A dtype that prints as Paddle's do. NumPy accepts it too."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        # NumPy looks for the second name from release 2.4, and may stop looking for the first.
        self.dtype = self.__numpy_dtype__ = dtype
        self.kind = dtype.kind  # Every op reads this, and `__getattr__` is slow.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype, name)

    def __eq__(self, other: Any) -> bool:
        return self is other or self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> Any:
        return dtype_of, (self.dtype,)

    def __repr__(self) -> str:
        return f"paddle.{self.dtype}"


@functools.cache
def dtype_of(dtype: np.dtype[Any]) -> DType:
    """Return the one DType that stands for NumPy's dtype."""
    return DType(dtype)


def _clear_kept_gradients(cls: Any) -> None:
    """Make `clear_grad` also zero the `grad` that the script has been given, as Paddle does."""
    get_grad = cls.grad.fget
    clear_grad = cls.clear_grad

    def get_and_remember(self: Any) -> Any:
        grad = get_grad(self)
        if grad is None:
            return None
        if self._given_grad is None:
            self._given_grad = grad
        self._given_grad.array = grad.array
        return self._given_grad

    @functools.wraps(clear_grad)
    def clear_given_too(self: Any, set_to_zero: bool = True) -> None:
        clear_grad(self, set_to_zero)
        given = self._given_grad
        if given is not None and set_to_zero:
            # It gets zeros of its own, because the next backward pass reuses the old array.
            with working_on(given.array):
                given.array = library_of(given.array).zeros(given.shape, given.array.dtype)
        self._given_grad = None

    cls._given_grad = None
    cls.grad = property(get_and_remember)
    cls.clear_grad = clear_given_too


def mean(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    """This is `train.mean`, with a warning where its result is not Paddle's.

    Scripts for oarlock rely on the exact mean of integers, as in `hits.astype("int64").mean()`.
    """
    if checked(x).dtype.kind == "i":
        warnings.warn(
            "the mean of integers is an exact float32 here, but Paddle rounds it to an integer; "
            'use astype("float32") first, to get the same result from both',
            stacklevel=2,
        )
    return train.mean(x, axis, keepdim)


def install() -> None:
    tensor_class: Any = Tensor
    tensor_class.dtype = property(lambda self: dtype_of(self.array.dtype))
    for cls in Tensor, Parameter:
        _clear_kept_gradients(cls)
    method()(mean)
