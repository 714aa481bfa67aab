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


class Memory:
    """Tensors whose arrays share their elements also share one of these."""

    written = 0  # when an assignment to items last wrote into the elements, by `_clock`
    is_changed = False  # whether such an assignment or `set_value` has ever written into them


class Overwritten:
    """Stands in for an array whose values are lost. Many gradients need only its shape."""

    def __init__(self, array: Any) -> None:
        self.shape = array.shape
        self.ndim = array.ndim
        self.size = array.size
        self.dtype = array.dtype

    # Any use of the values must fail, also where Python or NumPy has a default for any object.
    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("the values are lost")

    __array__ = __bool__ = __eq__ = __ne__ = _refuse


class Tensor(Value):
    """A tensor wraps a NumPy or CuPy array, its `array`, and takes part in `backward`."""

    _listener: GradientListener | None = None
    _grad: Any = None  # a bare array
    _origin_freed = False  # whether an earlier `backward` has freed the origin
    _time = 0  # when the origin was recorded, by `_clock`
    _earlier: "Tensor | None" = None  # what this tensor was before the last assignment to its items
    _viewed: Origin | None = None  # how this tensor was made, if it is a view of another
    _memory: Memory | None = None  # None until the tensor is shared or changed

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
        tensor = Tensor(self.array)
        tensor._memory = self._shared_memory()
        return tensor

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
        self._shared_memory().is_changed = True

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
        vars(self).update(vars(result), _earlier=earlier, _origin_freed=False, _memory=None)

    def _shared_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory()
        return self._memory

    def _note_overwriting(self) -> None:
        memory = self._shared_memory()
        memory.written = next(_clock)
        memory.is_changed = True

    def _array_at(self, time: int) -> Any:
        """Return the array, or a stand-in if an assignment has written into it since this time."""
        if self._memory is not None and self._memory.written > time:
            return Overwritten(self.array)
        return self.array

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
    if op.view and _owner_of(result) is _owner_of(arrays[0]):  # A reshape may have had to copy.
        tensor._viewed = Origin(op, inputs, attrs)
        tensor._memory = inputs[0]._shared_memory()
    if needs_gradient(op, inputs) and result.dtype.kind == "f":
        tensor.stop_gradient = False
        tensor._origin = Origin(op, inputs, attrs)
        tensor._time = next(_clock)
    return tensor


def _owner_of(array: Any) -> Any:
    """Return the array that owns a view's memory, or the array itself if it is no view."""
    while devices.is_array(array.base):
        array = array.base
    return array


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
        inputs = value._inputs()
        arrays = [each._array_at(value._time) for each in (value, *inputs)]
        try:
            return run_kernel(value._origin, inputs, index, [grad, *arrays])
        except Exception:
            if any(isinstance(each, Overwritten) for each in arrays):
                raise Error(
                    f"the gradient of {value._origin.op.name} needs values that an assignment to "
                    "items has since overwritten; assign to a clone(), or after backward"
                ) from None
            raise

    def run_kernel(origin: Origin, inputs: Sequence[Any], index: int, arrays: list[Any]) -> Any:
        op, _, attrs = origin
        if index in op.writes_into:
            attrs = {**attrs, "into": take_buffer(inputs[index])}
        kernel = op.gradient(index)
        assert kernel
        if index in op.adds_to_total and inputs[index]._origin is None:
            key = id(inputs[index])
            if key not in totals:
                totals[key] = take_buffer(inputs[index])
                if totals[key] is not None:
                    totals[key][...] = 0
            totals[key] = kernel(xp, *arrays, **attrs, total=totals[key])
            return totals[key]
        return kernel(xp, *arrays, **attrs)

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
