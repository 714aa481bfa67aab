"""SGD, Momentum, Adam and AdamW, with Paddle's defaults and numerics, for eager and static mode.

The formulas are in kernels/fused/. A subclass here only names its formula, as `_kind`, and supplies
the numbers for each step, in `_scalars`.

In eager mode the parameters lie end to end in flat buffers, and so does the optimizer's state, so
one kernel call usually steps them all. In static mode each parameter gets an op, and its state is
a set of variables in the scope.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oarlock import interrupts
from oarlock.graph import program
from oarlock.graph.backward import append_backward
from oarlock.graph.devices import library_of, to_host, working_on
from oarlock.graph.program import OPTIMIZE, Block, Variable, name_of
from oarlock.graph.rules import unchanged
from oarlock.graph.table import Op
from oarlock.graph.tensor import Tensor
from oarlock.kernels import fused
from oarlock.kernels.fused import Scalars
from oarlock.train.initializers import Constant
from oarlock.train.parameter import (
    GRAD_NONE,
    GRAD_ZERO,
    FlatBuffer,
    Parameter,
    by_dtype_and_place,
    make_state,
)
from oarlock.train.sparse.lookup import ids_of

__all__ = ["SGD", "Adam", "AdamW", "Momentum", "Optimizer"]

_MOMENT_NAMES = ("moment1", "moment2")
_alive: "interrupts.WeakList[Optimizer]" = interrupts.WeakList()


def optimizers_of(parameters: Iterable[Parameter]) -> list["Optimizer"]:
    """Return every optimizer that trains any of these parameters, the oldest first."""
    ids = set(map(id, parameters))
    return [each for each in _alive if not ids.isdisjoint(map(id, each._parameters))]


@dataclass(slots=True)
class _Segment:
    """A segment is a part of a flat buffer whose parameters all take the same step."""

    buffer: FlatBuffer
    start: int
    stop: int
    step: int  # the step's number, counted from 1
    decays: bool  # whether weight decay applies


class Optimizer:
    """The base of the optimizers."""

    _kind: str  # a key of fused.STATES

    def __init__(self, learning_rate: float, parameters: Iterable[Any] | None, decay: Any) -> None:
        if parameters is None and program.in_dynamic_mode() and not program.is_being_built():
            raise ValueError("in eager mode an optimizer needs parameters=model.parameters()")
        unique = {id(each): each for each in parameters or ()}
        self._parameters = list(unique.values())
        if not all(isinstance(each, Parameter | Variable) for each in self._parameters):
            raise TypeError("parameters must be a list of parameters, as from model.parameters()")
        self.set_lr(learning_rate)
        self._decay = _checked("weight_decay", decay or 0)

        # The rest is for eager mode. For each buffer there are flat arrays with the moments, laid
        # out as its weights are.
        self._flat_moments: dict[FlatBuffer, list[Any]] = {}
        self._updates = 0  # This counts the calls of `step` in this process, for `oarlock.recover`.
        # These lists have an item for each parameter: the steps that it has taken, the buffer that
        # it was last seen in, and its own views of the flat moments.
        self._steps = [0] * len(self._parameters)
        self._buffers: list[FlatBuffer | None] = [None] * len(self._parameters)
        self._moments: list[list[Any]] = [[] for _ in self._parameters]
        _alive.add(self)

    def get_lr(self) -> float:
        """Return the learning rate."""
        return self._rate

    def set_lr(self, value: float) -> None:
        """Change the learning rate. This also holds for programs that are already built."""
        self._rate = _checked("learning_rate", value)

    def step(self) -> None:
        """Update every trainable parameter that has a gradient."""
        self._step(left_out=())

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Set the gradients to zero, or with `set_to_zero=False` remove them.

        As in Paddle, a parameter with a gradient of zero still takes steps, by momentum and decay.
        A parameter with no gradient does not.
        """
        for each in self._parameters:
            each.clear_grad(set_to_zero)

    def minimize(
        self,
        loss: Any,
        startup_program: program.Program | None = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Append the backward pass and the optimizer's ops to the loss's program.

        Return the optimizer's operators, and the (parameter, gradient) pairs. In eager mode, call
        `backward` first: this method then only takes a step, and returns no operators.
        """
        parameters = parameters or self._parameters
        if isinstance(loss, Tensor):
            return [], self._step_only(parameters, no_grad_set or ())
        pairs = append_backward(loss, parameters or None, no_grad_set)
        with program.program_guard(program.program_of(loss), startup_program):
            return self.apply_gradients(pairs), pairs

    def apply_gradients(self, params_grads: Iterable[tuple[Variable, Variable]]) -> list[Any]:
        """Append an op for each (parameter, gradient) pair to the program, and return those ops."""
        block = program.default_main_program().global_block()
        block.program._check_serial()
        before = len(block.ops)
        for weight, gradient in params_grads:
            if weight.table:
                self._append_sparse_step(block, weight, gradient)
            else:
                self._append_dense_step(block, weight, gradient)
        return block.ops[before:]

    @interrupts.defer
    def state_dict(self) -> dict[str, Any]:
        """Return the state of an eager optimizer. The tensors in it share the optimizer's memory.

        Parameters are known by their positions, because their names depend on what other layers
        the process has made.
        """
        self._lay_out_state()
        state: dict[str, Any] = {
            "learning_rate": self._rate,
            "steps": list(self._steps),
            # This decides whether a parameter takes a step if no backward pass reaches it.
            "has_gradient": [each._grad_state != GRAD_NONE for each in self._parameters],
        }
        for index, moments in enumerate(self._moments):
            for name, moment in zip(_MOMENT_NAMES, moments, strict=False):
                state[f"{index}.{name}"] = Tensor(moment)
        return state

    @interrupts.defer
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. A state that does not fit changes nothing."""
        own = self.state_dict()
        moments = {name: each for name, each in own.items() if isinstance(each, Tensor)}
        if (
            own.keys() != state_dict.keys()
            or len(state_dict["steps"]) != len(self._steps)
            or any(list(state_dict[name].shape) != each.shape for name, each in moments.items())
        ):
            raise ValueError(f"the state is not that of {type(self).__name__} for these parameters")
        for name, each in moments.items():
            each.set_value(state_dict[name])
        for each, has_gradient in zip(self._parameters, state_dict["has_gradient"], strict=True):
            if not has_gradient:
                each._grad_state = GRAD_NONE
            elif each._grad_state == GRAD_NONE:
                each._grad_state = GRAD_ZERO
        self._rate = state_dict["learning_rate"]
        self._steps = list(state_dict["steps"])

    # Subclasses override these methods. Fleet's servers call them too.

    def _scalars(self, step: int, decays: bool) -> Scalars:
        """Return the formula's numbers for a parameter's step number `step`, counted from 1."""
        raise NotImplementedError

    def _decays(self, name: str) -> bool:
        """Say whether weight decay applies to the parameter with this name."""
        return True

    def _settings(self) -> dict[str, object]:
        """Return the hyperparameters, apart from the learning rate."""
        return {"decay": self._decay}

    def _rule(self) -> str:
        """Describe all that decides a step, apart from the learning rate, for comparison."""
        settings = [f"{name}={value}" for name, value in self._settings().items()]
        return f"{type(self).__name__}({self._kind}, {', '.join(settings)})"

    # These methods serve eager mode.

    def _step_only(
        self, chosen: Iterable[Any], excluded: Iterable[Any]
    ) -> list[tuple[Parameter, Any]]:
        """Step the chosen parameters that are not excluded, and return them with their grads."""
        names = set(map(name_of, chosen)) - set(map(name_of, excluded))
        self._step({index for index, each in enumerate(self._parameters) if each.name not in names})
        return [
            (each, each.grad)
            for each in self._parameters
            if each.name in names and each._grad_state != GRAD_NONE
        ]

    @interrupts.defer
    def _step(self, left_out: Collection[int]) -> None:
        """Step all parameters but those at the given positions.

        Neighbours in a buffer that take the same step share a kernel call. Usually that is all.
        Signals are deferred, so that a checkpoint after an interrupt never has half of a step.
        """
        self._lay_out_state()
        self._updates += 1
        segments: list[_Segment] = []
        last = None
        for index, each in enumerate(self._parameters):
            if each._grad_state == GRAD_NONE or each.stop_gradient or index in left_out:
                continue
            each._write_pending_zeros()
            self._steps[index] += 1
            step = self._steps[index]
            decays = self._decays(each.name)
            if (
                last is not None
                and last.buffer is each._buffer
                and last.stop == each._span.start
                and last.step == step
                and last.decays == decays
            ):
                last.stop = each._span.stop
            else:
                last = _Segment(each._buffer, each._span.start, each._span.stop, step, decays)
                segments.append(last)
        for segment in segments:
            self._step_segment(segment)

    def _step_segment(self, segment: _Segment) -> None:
        span = slice(segment.start, segment.stop)
        weights = segment.buffer.weights[span]
        gradients = segment.buffer.gradients[span]
        moments = [flat[span] for flat in self._flat_moments[segment.buffer]]
        scalars = self._scalars(segment.step, segment.decays)
        with working_on(weights):
            fused.step(self._kind, weights, gradients, moments, scalars)

    def _lay_out_state(self) -> None:
        """Put each parameter into a flat buffer, and lay out the moments to match.

        DataParallel may move the parameters into new buffers later. The moments then follow.
        """
        pairs = zip(self._buffers, self._parameters, strict=True)
        if all(buffer is not None and buffer is each._buffer for buffer, each in pairs):
            return
        if any(isinstance(each, Variable) for each in self._parameters):
            raise TypeError("these parameters are a program's; use minimize and an Executor")
        without_buffer = [each for each in self._parameters if each._buffer is None]
        for parameters in by_dtype_and_place(without_buffer):
            FlatBuffer(parameters)
        self._buffers = [each._buffer for each in self._parameters]
        self._flat_moments = {}
        for index, each in enumerate(self._parameters):
            with working_on(each.array):
                self._moments[index] = self._move_moments(each, self._moments[index])

    def _move_moments(self, parameter: Parameter, earlier_moments: list[Any]) -> list[Any]:
        """Return the parameter's views of its buffer's moments, filled with their values so far."""
        buffer = parameter._buffer
        assert buffer
        if buffer not in self._flat_moments:
            xp = library_of(buffer.weights)
            self._flat_moments[buffer] = [
                xp.zeros(buffer.weights.shape, buffer.weights.dtype)
                for _ in range(fused.STATES[self._kind])
            ]
        flat_moments = self._flat_moments[buffer]
        moments = [flat[parameter._span].reshape(parameter._shape) for flat in flat_moments]
        for moment, earlier in zip(moments, earlier_moments, strict=False):
            moment[...] = earlier
        return moments

    # These methods serve static mode.

    def _state_names(self, weight: str) -> list[str]:
        """Return the names of a parameter's state variables: its step count, then its moments."""
        moments = _MOMENT_NAMES[: fused.STATES[self._kind]]
        return [f"{weight}_{suffix}" for suffix in ("steps", *moments)]

    def _append_dense_step(self, block: Block, weight: Variable, gradient: Variable) -> None:
        steps_name, *names = self._state_names(weight.name)
        moments = [make_state(name, weight.shape, weight.dtype, Constant()) for name in names]
        steps = make_state(steps_name, (), "int64", Constant())
        steps.on_host = True
        kernel = functools.partial(self._dense_kernel, self._decays(weight.name))
        op = Op(type(self).__name__.lower(), kernel, in_place=True)
        block.append(op, [weight, gradient, steps, *moments], {}, role=OPTIMIZE)

    def _dense_kernel(
        self, decays: bool, xp: Any, weight: Any, gradient: Any, steps: Any, *moments: Any
    ) -> Any:
        steps += 1
        # ascontiguousarray would give a scalar's gradient an axis.
        gradient = xp.asarray(gradient, order="C")
        fused.step(self._kind, weight, gradient, moments, self._scalars(int(steps), decays))
        return weight

    def _append_sparse_step(self, block: Block, table: Variable, gradient: Variable) -> None:
        """Append the step of a sparse table, which holds its own moments and step count."""
        kernel = functools.partial(self._sparse_kernel, table.name)
        name = type(self).__name__.lower()
        op = Op(name, kernel, rule=unchanged, in_place=True, takes_tables=True)
        block.append(op, [table, gradient, ids_of(table, block)], {}, role=OPTIMIZE)

    def _sparse_kernel(self, name: str, xp: Any, table: Any, gradients: Any, ids: Any) -> Any:
        table.steps += 1
        scalars = self._scalars(table.steps, self._decays(name))
        table.step(to_host(ids), to_host(gradients), self._kind, scalars)
        return table


def _checked(name: str, value: Any, below: float = math.inf) -> float:
    """Return a hyperparameter as a float, after checking that 0 <= value < below."""
    if hasattr(value, "__float__") and 0 <= float(value) < below:
        return float(value)
    limits = "at least 0"
    if below != math.inf:
        limits += f", and below {below:g}"
    raise ValueError(f"{name} must be a number of {limits}, not {value!r}")


class SGD(Optimizer):
    """Plain gradient descent. `weight_decay` is L2 regularization."""

    _kind = "sgd"

    def __init__(
        self,
        learning_rate: float = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)

    def _scalars(self, step: int, decays: bool) -> Scalars:
        return Scalars(self._rate, self._decay)


class Momentum(Optimizer):
    """Gradient descent with momentum, which is Nesterov's on request."""

    _kind = "momentum"

    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        if use_nesterov:
            self._kind = "nesterov"
        self._momentum = _checked("momentum", momentum)

    def _scalars(self, step: int, decays: bool) -> Scalars:
        return Scalars(self._rate, self._decay, first=self._momentum)

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"momentum": self._momentum}


class Adam(Optimizer):
    """Adam, where `weight_decay` is L2 regularization.

    `lazy_mode` has no effect in a program: a sparse table is always updated lazily, which means
    only in the batch's rows, and a dense parameter never is.
    """

    _kind = "adam"

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        if lazy_mode and any(isinstance(each, Parameter) for each in self._parameters):
            raise ValueError("in eager mode all gradients are dense; drop lazy_mode")
        self._betas = (_checked("beta1", beta1, below=1), _checked("beta2", beta2, below=1))
        self._epsilon = _checked("epsilon", epsilon)

    def _scalars(self, step: int, decays: bool) -> Scalars:
        # The correction of the moments' bias is folded into the rate and epsilon.
        beta1, beta2 = self._betas
        correction = math.sqrt(1 - beta2**step)
        rate = self._rate * correction / (1 - beta1**step)
        epsilon = self._epsilon * correction
        return Scalars(rate, self._decay, first=beta1, second=beta2, epsilon=epsilon)

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"betas": self._betas, "epsilon": self._epsilon}


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the weights and leaves the moments alone.

    `apply_decay_param_fun` is given a parameter's name, and says whether that parameter decays.
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.01,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, weight_decay)
        self._decay_filter = apply_decay_param_fun

    def _decays(self, name: str) -> bool:
        return not self._decay_filter or bool(self._decay_filter(name))

    def _scalars(self, step: int, decays: bool) -> Scalars:
        keep = 1.0
        if decays:
            keep = 1 - self._rate * self._decay
        return super()._scalars(step, decays)._replace(decay=0.0, keep=keep)
