"""Eager mode, in which an op computes at once and its result remembers how it was computed."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.devices import library_of, to_host, working_on
from oarlock.graph.table import Op
from oarlock.graph.value import Origin, Value, needs_gradient, walk

_clock = itertools.count(1)


class GradientListener(Protocol):
    """A listener learns of its leaves' gradients while `backward` still runs.

    DataParallel uses this to send some gradients while others are being computed.
    """

    order: int  # At the end of `backward`, listeners with lower numbers are called first.

    def on_gradient(self, leaf: Any) -> None:
        """Handle a leaf whose gradient has just become complete."""

    def on_end(self) -> None:
        """Handle the end of a backward pass that has reached at least one of the leaves."""

    def on_failure(self, error: BaseException) -> None:
        """Handle an exception in a backward pass that has reached at least one of the leaves."""


class Tensor(Value):
    """A tensor wraps a NumPy or CuPy array, its `array`, and takes part in `backward`."""

    _listener: GradientListener | None = None
    _grad: Any = None  # a bare array
    _origin_freed = False  # whether an earlier `backward` has freed the origin
    _time = 0  # when the origin was recorded, by `_clock`
    _earlier: "Tensor | None" = None  # what this tensor was before the last assignment to its items
    _is_slice = False  # whether it came from indexing another tensor, and shares its memory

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
        """Return the gradient that `backward` has added up for this leaf, or None."""
        if self._grad is None:
            return None
        return Tensor(self._grad)

    def numpy(self) -> Any:
        """Return a copy of the values, on the host."""
        return np.array(to_host(self.array))

    def item(self) -> Any:
        return to_host(self.array).item()

    def tolist(self) -> Any:
        return to_host(self.array).tolist()

    def detach(self) -> "Tensor":
        """Return a tensor that shares this one's memory, and needs no gradient."""
        return Tensor(self.array)

    def cpu(self) -> "Tensor":
        """Return this tensor if it is on the CPU, and else a copy there that needs no gradient."""
        if self.place == devices.CPU:
            return self
        return Tensor(to_host(self.array))

    def set_value(self, value: Any) -> None:
        """Overwrite the elements with those of a tensor, an array or a list of the same shape."""
        array = as_array(value)
        if not hasattr(array, "shape"):
            array = np.asarray(array)
        array = self.place.hold(array)
        if array.shape != self._shape:
            raise ValueError(f"the value has the shape {list(array.shape)}, not {self.shape}")
        with working_on(self.array):
            self.array[...] = array

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Set the gradient to zeros if there is one, or with `set_to_zero=False` remove it."""
        if set_to_zero and self._grad is not None:
            with working_on(self._grad):
                self._grad = library_of(self._grad).zeros_like(self._grad)
        else:
            self._grad = None

    def backward(self, grad_tensor: "Tensor | None" = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that it depends on.

        A tensor that is not a scalar stands for its sum, weighted by `grad_tensor` if that is
        given. The pass frees the graph behind it, unless `retain_graph` is true.
        """
        if self.stop_gradient:
            raise Error("nothing that this tensor depends on needs a gradient; is it from no_grad?")
        if grad_tensor is not None and grad_tensor.shape != self.shape:
            raise ValueError(f"grad_tensor has the shape {grad_tensor.shape}, not {self.shape}")
        with working_on(self.array):
            if grad_tensor is None:
                seed = library_of(self.array).ones(self._shape, self.dtype)
            else:
                seed = grad_tensor.array
            _backward(self, seed, retain_graph)

    def _become(self, result: "Tensor") -> None:
        """Take the values and the origin of a result whose first input is this tensor.

        Ops that have used this tensor still refer to it. So its old values and origin move to a new
        object, which `_inputs` gives those ops in its place.
        """
        earlier = Tensor.__new__(Tensor)
        vars(earlier).update(vars(self))
        vars(self).update(vars(result), _earlier=earlier, _origin_freed=False)

    def _inputs(self) -> Sequence[Any]:
        assert self._origin
        inputs = self._origin.inputs
        for each in inputs:
            if each._earlier is not None:
                return [each._as_before(self._time) for each in inputs]
        return inputs

    def _as_before(self, time: int) -> "Tensor":
        tensor = self
        while tensor._earlier is not None and tensor._time >= time:
            tensor = tensor._earlier
        return tensor

    def _gradient_buffer(self) -> Any:
        """Return an array that a kernel may write this leaf's new gradient into, or None."""
        return None

    def _accumulate(self, gradient: Any) -> None:
        """Add the result of one backward pass to this leaf's gradient."""
        if self._grad is not None:
            gradient = self._grad + gradient
        self._grad = library_of(self.array).array(gradient, self.dtype)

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

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        if spec:
            return format(self.item(), spec)
        return repr(self)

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
            f"{type(self).__name__}(shape={self.shape}, dtype={self.array.dtype}, "
            f"place={self.place}, stop_gradient={self.stop_gradient},\n{self.numpy()})"
        )


def as_array(value: Any) -> Any:
    """Return a tensor's array, and anything else as it is."""
    if isinstance(value, Tensor):
        return value.array
    return value


def compute(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Tensor:
    """Run an op on tensors, in the place of the first one, and record the result's origin."""
    arrays = [each.array for each in inputs]
    try:
        if arrays and isinstance(arrays[0], np.ndarray):
            result = np.asarray(op.kernel(np, *arrays, **attrs))
        else:
            result = _compute_on_device(op, arrays, attrs)
    except (ValueError, TypeError, IndexError):
        # The inputs are checked only after a failure, so that a correct call pays nothing for it.
        _raise_if_inputs_are_wrong(op, inputs, attrs)
        raise
    tensor = Tensor(result)
    if needs_gradient(op, inputs) and result.dtype.kind == "f":
        tensor.stop_gradient = False
        tensor._origin = Origin(op, inputs, attrs)
        tensor._time = next(_clock)
    return tensor


def _compute_on_device(op: Op, arrays: list[Any], attrs: dict[str, Any]) -> Any:
    """Run a kernel on the device of its first input, or on the current device if it has none."""
    if arrays:
        place = devices.place_of(arrays[0])
    else:
        place = devices.current()
    xp = place.library
    with place.entered():
        return xp.asarray(op.kernel(xp, *arrays, **attrs))


def _raise_if_inputs_are_wrong(op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
    """Raise a clearer error than the kernel's, if the inputs' places or shapes do not fit."""
    places = {str(each.place) for each in inputs}
    if len(places) > 1:
        raise ValueError(f"{op.name} got tensors on {' and '.join(sorted(places))}") from None
    op.shape([each._shape for each in inputs], attrs)


def _backward(loss: Tensor, seed: Any, retain_graph: bool) -> None:
    """Walk back from the loss, give each leaf its gradient, and tell the leaves' listeners."""
    xp = library_of(loss.array)
    # A leaf's buffer can take only one term of its gradient, so each is handed out once.
    buffers_taken: set[int] = set()
    # These are the arrays that kernels add to, by the id of the leaf whose gradient each is.
    totals: dict[int, Any] = {}

    def take_buffer(tensor: Tensor) -> Any:
        if id(tensor) in buffers_taken:
            return None
        buffers_taken.add(id(tensor))
        return tensor._gradient_buffer()

    def differentiate(value: Any, index: int, grad: Any) -> Any:
        op, _, attrs = value._origin
        inputs = value._inputs()
        if index in op.writes_into:
            attrs = {**attrs, "into": take_buffer(inputs[index])}
        arrays = [each.array for each in inputs]
        kernel = op.gradient(index)
        if index in op.adds_to_total and inputs[index]._origin is None:
            key = id(inputs[index])
            if key not in totals:
                totals[key] = take_buffer(inputs[index])
                if totals[key] is not None:
                    totals[key][...] = 0
            totals[key] = kernel(xp, grad, value.array, *arrays, **attrs, total=totals[key])
            return totals[key]
        return kernel(xp, grad, value.array, *arrays, **attrs)

    def add(first: Any, second: Any) -> Any:
        # A total takes in the leaf's other terms, because kernels may go on adding to it.
        for total in totals.values():
            if total is first or total is second:
                for term in first, second:
                    if term is not total:
                        total += term
                return total
        return first + second

    listeners = set()
    try:
        for value, gradient in walk(loss, seed, differentiate, add):
            if value._origin_freed:
                raise Error("backward has been here before; pass it retain_graph=True then")
            if value._origin is None:
                value._accumulate(gradient)
                if value._listener:
                    listeners.add(value._listener)
                    value._listener.on_gradient(value)
            elif not retain_graph:
                value._origin = None
                value._origin_freed = True
        # Listeners make collective calls here, so every rank must call them in the same order.
        for listener in sorted(listeners, key=lambda each: each.order):
            listener.on_end()
    except BaseException as error:
        for listener in listeners:
            listener.on_failure(error)
        raise
