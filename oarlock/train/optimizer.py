"""SGD, Momentum, Adam and AdamW, with Paddle's defaults and numerics, for eager and static mode."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from oarlock.graph import program
from oarlock.graph.backward import append_backward
from oarlock.graph.devices import library_of, to_host, working_on
from oarlock.graph.program import OPTIMIZE, Variable
from oarlock.graph.rules import unchanged
from oarlock.graph.table import Op
from oarlock.graph.tensor import Tensor
from oarlock.kernels import fused
from oarlock.kernels.fused import Scalars
from oarlock.train.initializers import Constant
from oarlock.train.parameter import NONE, ZERO, Flat, Parameter, by_kind, make_state
from oarlock.train.sparse.lookup import ids_of

__all__ = ["SGD", "Adam", "AdamW", "Momentum", "Optimizer"]

_STATE_NAMES = "moment1", "moment2"
_numbers = itertools.count()
living: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()  # by age


class Optimizer:
    _kind: str

    def __init__(self, learning_rate: float, parameters: Iterable[Any] | None, decay: Any) -> None:
        if parameters is None and program.in_dynamic_mode() and not program.is_being_built():
            raise ValueError("in eager mode an optimizer needs parameters=model.parameters()")
        unique = {id(each): each for each in parameters or ()}
        self._parameters = list(unique.values())
        if not all(isinstance(each, Parameter | Variable) for each in self._parameters):
            raise TypeError("parameters must be a list of parameters, as from model.parameters()")
        self.set_lr(learning_rate)
        self._decay = _checked("weight_decay", decay or 0)
        self._steps = [0] * len(self._parameters)
        self._homes: list[Flat | None] = [None] * len(self._parameters)
        self._states: dict[Flat | None, list[Any]] = {}  # laid out as the weights are
        self._views: list[list[Any]] = [[] for _ in self._parameters]
        living[next(_numbers)] = self

    def get_lr(self) -> float:
        return self._rate

    def set_lr(self, value: float) -> None:
        """It holds for programs that are already built, too."""
        self._rate = _checked("learning_rate", value)

    def step(self) -> None:
        """One pass for each stretch of neighbours that have gradients: usually, one in all."""
        self._step(())

    def _step(self, left_out: Collection[int]) -> None:
        self._settle()
        stretch: Any = None  # its flat buffer, its scalars' arguments, its start and its end
        for index, each in enumerate(self._parameters):
            if each._has == NONE or each.stop_gradient or index in left_out:
                continue
            each._write_zeros()
            self._steps[index] += 1
            terms, (start, stop) = (self._steps[index], self._decays(each.name)), each._span
            if stretch and stretch[0] is each._flat and stretch[1] == terms and stretch[3] == start:
                stretch[3] = stop
            else:
                if stretch:
                    self._pass_over(*stretch)
                stretch = [each._flat, terms, start, stop]
        if stretch:
            self._pass_over(*stretch)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """As in Paddle, a parameter whose gradient is zero still takes steps; with None, not."""
        for each in self._parameters:
            each.clear_grad(set_to_zero)

    def minimize(
        self,
        loss: Any,
        startup_program: program.Program | None = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Adds the backward pass and the steps to the loss's program. In eager mode, it steps."""
        if isinstance(loss, Tensor):
            wanted, unwanted = (
                {getattr(each, "name", each) for each in listed or ()}
                for listed in (parameters or self._parameters, no_grad_set)
            )
            own, wanted = dict(enumerate(self._parameters)), wanted - unwanted
            left_out = {n for n, each in own.items() if each.name not in wanted}
            self._step(left_out)
            return [], [
                (each, each.grad) for n, each in own.items() if each._has and n not in left_out
            ]
        pairs = append_backward(loss, parameters or self._parameters or None, no_grad_set)
        with program.program_guard(program.program_of(loss), startup_program):
            return self.apply_gradients(pairs), pairs

    def apply_gradients(self, params_grads: Iterable[tuple[Variable, Variable]]) -> list[Any]:
        block = program.default_main_program().global_block()
        block.program._check_serial()
        before = len(block.ops)
        for weight, gradient in params_grads:
            name = type(self).__name__.lower()
            if weight.table:
                kernel = functools.partial(self._step_rows, weight.name)
                op = Op(name, kernel, rule=unchanged, in_place=True, takes_tables=True)
                block.append(op, [weight, gradient, ids_of(weight, block)], {}, role=OPTIMIZE)
                continue
            counter, *moments = self._state_names(weight.name)
            states = [make_state(each, weight.shape, weight.dtype, Constant()) for each in moments]
            steps = make_state(counter, (), "int64", Constant())
            steps.on_host = True
            kernel = functools.partial(self._step_in_program, self._decays(weight.name))
            op = Op(name, kernel, in_place=True)
            block.append(op, [weight, gradient, steps, *states], {}, role=OPTIMIZE)
        return block.ops[before:]

    def state_dict(self) -> dict[str, Any]:
        """By each parameter's position, as its name depends on what else the process has made."""
        self._settle()
        state: dict[str, Any] = {"learning_rate": self._rate, "steps": list(self._steps)}
        state["has_gradient"] = [each._has != NONE for each in self._parameters]  # so takes steps
        for index, views in enumerate(self._views):
            state |= {f"{index}.{n}": Tensor(v) for n, v in zip(_STATE_NAMES, views, strict=False)}
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        own = self.state_dict()
        arrays = {name: each for name, each in own.items() if isinstance(each, Tensor)}
        if (
            own.keys() != state_dict.keys()
            or len(state_dict["steps"]) != len(self._steps)
            or any(list(state_dict[name].shape) != each.shape for name, each in arrays.items())
        ):
            raise ValueError(f"the state is not that of {type(self).__name__} for these parameters")
        for name, each in arrays.items():
            each.set_value(state_dict[name])
        for parameter, has in zip(self._parameters, state_dict["has_gradient"], strict=True):
            parameter._has = (parameter._has or ZERO) if has else NONE
        self._rate, self._steps = state_dict["learning_rate"], list(state_dict["steps"])

    def _scalars(self, step: int, decays: bool) -> Scalars:
        raise NotImplementedError

    def _decays(self, name: str) -> bool:
        return True

    def _rule(self) -> str:
        """All that decides a step, but for the learning rate."""
        names = "decay", "momentum", "betas", "epsilon"
        settings = (f"{n}={vars(self)[f'_{n}']}" for n in names if f"_{n}" in vars(self))
        return f"{type(self).__name__}({self._kind}, {', '.join(settings)})"

    def _pass_over(self, flat: Flat, terms: tuple[int, bool], start: int, stop: int) -> None:
        arrays = flat.weights, flat.gradients, *self._states[flat]
        weights, gradients, *states = [array[start:stop] for array in arrays]
        with working_on(weights):
            fused.step(self._kind, weights, gradients, states, self._scalars(*terms))

    def _step_in_program(
        self, decays: bool, xp: Any, w: Any, g: Any, steps: Any, *states: Any
    ) -> Any:
        steps += 1
        g = xp.asarray(g, order="C")  # ascontiguousarray would give a scalar's gradient an axis.
        fused.step(self._kind, w, g, states, self._scalars(int(steps), decays))
        return w

    def _step_rows(self, name: str, xp: Any, table: Any, gradients: Any, ids: Any) -> Any:
        table.steps += 1
        scalars = self._scalars(table.steps, self._decays(name))
        table.step(to_host(ids), to_host(gradients), self._kind, scalars)
        return table

    def _state_names(self, weight: str) -> list[str]:
        """In a program: that of the count of steps, and then the moments'."""
        return [f"{weight}_{n}" for n in ("steps", *_STATE_NAMES[: fused.STATES[self._kind]])]

    def _settle(self) -> None:
        """Gives each parameter a flat buffer, and follows those that DataParallel has moved."""
        if all(h and h is p._flat for h, p in zip(self._homes, self._parameters, strict=True)):
            return
        if any(isinstance(each, Variable) for each in self._parameters):
            raise TypeError("these parameters are a program's; use minimize and an Executor")
        for kind in by_kind(each for each in self._parameters if not each._flat):
            Flat(kind)
        self._homes, self._states = [each._flat for each in self._parameters], {}
        for index, each in enumerate(self._parameters):
            with working_on(each.array):
                self._views[index] = self._move_state(each, self._views[index])

    def _move_state(self, parameter: Parameter, earlier_views: list[Any]) -> list[Any]:
        """Return the parameter's parts of its flat buffer's states, with their values so far."""
        flat = parameter._flat
        assert flat
        if flat not in self._states:
            xp = library_of(flat.weights)
            self._states[flat] = [
                xp.zeros(flat.weights.shape, flat.weights.dtype)
                for _ in range(fused.STATES[self._kind])
            ]
        span = slice(*parameter._span)
        views = [state[span].reshape(parameter._shape) for state in self._states[flat]]
        for view, earlier in zip(views, earlier_views, strict=False):
            view[...] = earlier
        return views


def _checked(name: str, value: Any, below: float = math.inf) -> float:
    if not hasattr(value, "__float__") or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f", and below {below:g}"
        raise ValueError(f"{name} must be a number of at least 0{limit}, not {value!r}")
    return float(value)


class SGD(Optimizer):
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
    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        self._kind = "nesterov" if use_nesterov else "momentum"
        self._momentum = _checked("momentum", momentum)

    def _scalars(self, step: int, decays: bool) -> Scalars:
        return Scalars(self._rate, self._decay, first=self._momentum)


class Adam(Optimizer):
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
        lazy_mode: bool = False,  # in a program sparse tables always are, and others never
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        if lazy_mode and any(isinstance(each, Parameter) for each in self._parameters):
            raise ValueError("in eager mode all gradients are dense; drop lazy_mode")
        self._betas = _checked("beta1", beta1, 1), _checked("beta2", beta2, 1)
        self._epsilon = _checked("epsilon", epsilon)

    def _scalars(self, step: int, decays: bool) -> Scalars:
        first, second = self._betas
        root = math.sqrt(1 - second**step)
        rate = self._rate * root / (1 - first**step)
        return Scalars(rate, self._decay, 1.0, first, second, self._epsilon * root)


class AdamW(Adam):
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
        self._chooses = apply_decay_param_fun

    def _decays(self, name: str) -> bool:
        return not self._chooses or bool(self._chooses(name))

    def _scalars(self, step: int, decays: bool) -> Scalars:
        keep = 1 - self._rate * self._decay * decays
        return super()._scalars(step, decays)._replace(decay=0.0, keep=keep)
