"""Eager mode: an op computes at once, and its result remembers how."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.devices import library_of, to_host, working_on
from oarlock.graph.table import Op
from oarlock.graph.value import Origin, Value, needs_gradient, walk


class Listener(Protocol):
    """Hears of a leaf's gradient while `backward` still runs."""

    order: int

    def on_gradient(self, leaf: Any) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self) -> None: ...


class Tensor(Value):
    """A NumPy or CuPy array, which is its `array`, that takes part in `backward`."""

    _listener: Listener | None = None
    _grad: Any = None
    _spent = False  # an earlier backward has freed its origin

    def __init__(self, array: Any, stop_gradient: bool = True) -> None:
        self.array = array
        self.stop_gradient = stop_gradient
        self._origin = None

    @property
    def _shape(self) -> Any:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def size(self) -> int:
        return int(self.array.size)

    @property
    def place(self) -> devices.Place:
        return devices.place_of(self.array)

    @property
    def grad(self) -> "Tensor | None":
        return None if self._grad is None else Tensor(self._grad)

    def numpy(self) -> Any:
        """A copy on the host."""
        return np.array(to_host(self.array))

    def item(self) -> Any:
        return to_host(self.array).item()

    def tolist(self) -> Any:
        return to_host(self.array).tolist()

    def detach(self) -> "Tensor":
        """It shares the memory."""
        return Tensor(self.array)

    def set_value(self, value: Any) -> None:
        value = value.array if isinstance(value, Tensor) else value
        value = self.place.hold(value if hasattr(value, "shape") else np.asarray(value))
        if value.shape != self._shape:
            raise ValueError(f"the value has the shape {list(value.shape)}, not {self.shape}")
        with working_on(self.array):
            self.array[...] = value

    def clear_grad(self, set_to_zero: bool = True) -> None:
        if set_to_zero and self._grad is not None:
            with working_on(self._grad):
                self._grad = library_of(self._grad).zeros_like(self._grad)
        else:
            self._grad = None

    def backward(self, grad_tensor: "Tensor | None" = None, retain_graph: bool = False) -> None:
        """Adds to the `grad` of every leaf. If this is no scalar, it stands for its sum."""
        if self.stop_gradient:
            raise Error("nothing that this tensor depends on needs a gradient; is it from no_grad?")
        if grad_tensor is not None and grad_tensor.shape != self.shape:
            raise ValueError(f"grad_tensor has the shape {grad_tensor.shape}, not {self.shape}")
        with working_on(self.array):
            self._backward(grad_tensor, retain_graph)

    def _backward(self, grad_tensor: "Tensor | None", retain_graph: bool) -> None:
        xp = library_of(self.array)
        seed = xp.ones(self._shape, self.dtype) if grad_tensor is None else grad_tensor.array

        filled: set[int] = set()

        def differentiate(value: Any, index: int, dy: Any) -> Any:
            op, inputs, attrs = value._origin
            if index in op.writes_into and id(inputs[index]) not in filled:
                filled.add(id(inputs[index]))
                attrs = {**attrs, "into": inputs[index]._room()}
            return op.gradient(index)(xp, dy, value.array, *[t.array for t in inputs], **attrs)

        listeners = set()
        try:
            for value, gradient in walk(self, seed, differentiate, operator.add):
                if value._spent:
                    raise Error("backward has been here before; pass it retain_graph=True then")
                if not value._origin:
                    value._accumulate(gradient)
                    if value._listener:
                        listeners.add(value._listener)
                        value._listener.on_gradient(value)
                elif not retain_graph:
                    value._origin, value._spent = None, True
        except BaseException:
            for listener in listeners:
                listener.on_failure()
            raise
        for listener in sorted(listeners, key=lambda each: each.order):
            listener.on_end()

    def _room(self) -> Any:
        """An array that a new gradient may go straight into, if there is one."""
        return None

    def _accumulate(self, gradient: Any) -> None:
        total = gradient if self._grad is None else self._grad + gradient
        self._grad = library_of(self.array).array(total, self.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return (self.__getitem__(row) for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(to_host(self.array))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __reduce__(self) -> Any:
        return Tensor, (self.array, self.stop_gradient)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, place={self.place}, "
            f"stop_gradient={self.stop_gradient},\n{self.numpy()})"
        )


def compute(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Tensor:
    arrays = [each.array for each in inputs]
    try:
        if arrays and isinstance(arrays[0], np.ndarray):
            result = np.asarray(op.kernel(np, *arrays, **attrs))
        else:
            place = devices.place_of(arrays[0]) if arrays else devices.current()
            with place.entered():
                result = place.library.asarray(op.kernel(place.library, *arrays, **attrs))
    except (ValueError, TypeError, IndexError):  # a clearer error, if there is one
        if len(places := {str(each.place) for each in inputs}) > 1:
            raise ValueError(f"{op.name} got tensors on {' and '.join(sorted(places))}") from None
        op.shape([array.shape for array in arrays], attrs)
        raise
    tensor = Tensor(result)
    if needs_gradient(op, inputs) and result.dtype.kind == "f":
        tensor.stop_gradient, tensor._origin = False, Origin(op, inputs, attrs)
    return tensor
