"""Makes eager tensors behave as Paddle's do, where those of `oarlock.train` must stay as they are.

`install` changes the classes themselves, and so only a process that has imported compat's `paddle`.
"""

import functools
from typing import Any

import numpy as np

from oarlock.graph.devices import working_on
from oarlock.graph.tensor import Tensor
from oarlock.train.parameter import Parameter


class DType:
    """A dtype that prints as Paddle's does. NumPy takes it for its own, by the attribute `dtype`."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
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


def _clear_gradients_in_place(cls: Any) -> None:
    """Make `clear_grad` also zero the last `grad` that the script has been given, as Paddle does."""
    get_grad = cls.grad.fget
    clear_grad = cls.clear_grad

    def get_and_remember(self: Any) -> Any:
        grad = self._last_grad = get_grad(self)
        return grad

    @functools.wraps(clear_grad)
    def clear_in_place(self: Any, set_to_zero: bool = True) -> None:
        clear_grad(self, set_to_zero)
        if self._last_grad is not None:
            if set_to_zero:
                with working_on(self._last_grad.array):
                    self._last_grad.array[...] = 0
            self._last_grad = None

    cls._last_grad = None
    cls.grad = property(get_and_remember, cls.grad.fset)
    cls.clear_grad = clear_in_place


def install() -> None:
    tensor_class: Any = Tensor
    tensor_class.dtype = property(lambda self: dtype_of(self.array.dtype))
    for cls in Tensor, Parameter:
        _clear_gradients_in_place(cls)
