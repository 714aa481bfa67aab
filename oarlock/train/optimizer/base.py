"""What all optimizers share: the learning rate, the options, and the steps in either mode.

A step clips the gradients, adds the regularizers' terms, and applies a formula of kernels/fused/.
In eager mode, flat.py holds the state. In static mode each parameter gets an op, and its state is
a set of variables in the scope.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock import interrupts
from oarlock.graph import program
from oarlock.graph.backward import append_backward
from oarlock.graph.devices import to_host
from oarlock.graph.program import OPTIMIZE, Block, Variable, name_of
from oarlock.graph.rules import unchanged
from oarlock.graph.table import Op
from oarlock.graph.tensor import Tensor
from oarlock.kernels import fused
from oarlock.kernels.fused import Scalars
from oarlock.train.initializers import Constant
from oarlock.train.optimizer.flat import FlatState
from oarlock.train.optimizer.groups import Group, checked_options, read_parameters
from oarlock.train.optimizer.lr import LRScheduler
from oarlock.train.paddle_optimizers import SCHEDULE, Entry, OptimizerState, is_own_state
from oarlock.train.parameter import GRAD_NONE, GRAD_ZERO, Parameter, make_state
from oarlock.train.regularizer import L1Decay, Regularizer, checked
from oarlock.train.sparse.lookup import ids_of

_MOMENT_NAMES = ("moment1", "moment2")
_alive: "interrupts.WeakList[Optimizer]" = interrupts.WeakList()


def optimizers_of(parameters: Iterable[Tensor]) -> list["Optimizer"]:
    """Return every optimizer that trains any of these parameters, the oldest first."""
    ids = set(map(id, parameters))
    return [each for each in _alive if not ids.isdisjoint(map(id, each._parameters))]


class Settings(NamedTuple):
    """These decide a parameter's step, together with the learning rate and the step's number."""

    options: dict[str, Any]  # those of its group
    rate_factor: float
    regularizer: Regularizer | None
    decoupled_decay: float = 0.0
    steps_ahead: int = 0  # See Adam.


def has_sparse_gradient(parameter: Any, settings: Settings) -> bool:
    """Say whether only some rows have a gradient. A regularizer gives one to every row."""
    return (
        isinstance(parameter, Parameter) and parameter._is_sparse and settings.regularizer is None
    )


class Optimizer:
    """The base of the optimizers. A subclass names its formula, and supplies the numbers for it."""

    _kind: str  # a key of fused.STATES
    _is_lazy = False

    def __init__(
        self, learning_rate: float | LRScheduler, parameters: Iterable[Any] | None, **options: Any
    ) -> None:
        if parameters is None:
            program.note_static_call()
            if program.in_dynamic_mode() and not program.is_being_built():
                raise ValueError("in eager mode an optimizer needs parameters=model.parameters()")
            parameters = ()
        self._default_group = Group(checked_options(options))
        self._parameters, self._groups = read_parameters(parameters, self._default_group)
        pairs = zip(self._parameters, self._groups, strict=True)
        self._groups_by_name = {each.name: group for each, group in pairs}  # for static mode
        self._clips = any(group.options["grad_clip"] for group in self._groups)

        self._rate = 0.0
        self._schedule: LRScheduler | None = None
        if isinstance(learning_rate, LRScheduler):
            self._schedule = learning_rate
        else:
            self.set_lr(learning_rate)

        eager = [each for each in self._parameters if isinstance(each, Parameter)]
        self._state = FlatState(eager, self._kind)
        self._before_update: Callable[[], None] | None = None  # `oarlock.recover` sets this.
        _alive.add(self)

    def get_lr(self) -> float:
        """Return the learning rate."""
        if self._schedule is not None:
            return checked("a schedule's learning rate", self._schedule())
        return self._rate

    def set_lr(self, value: float) -> None:
        """Change the learning rate. This also holds for programs that are already built."""
        if self._schedule is not None:
            raise RuntimeError("a schedule sets this optimizer's rate; use set_lr_scheduler")
        self._rate = checked("learning_rate", value)

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        """Take the learning rate from this schedule from now on."""
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(f"expected a schedule of optimizer.lr, not {scheduler!r}; use set_lr")
        self._schedule = scheduler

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
        if all(each._grad_state == GRAD_NONE for each in self._state.parameters):
            program.note_static_call()  # An eager script would have called `backward`.
        if isinstance(loss, Tensor):
            return [], self._step_only(parameters, no_grad_set or ())
        pairs = append_backward(loss, parameters or None, no_grad_set)
        with program.program_guard(program.program_of(loss), startup_program):
            return self.apply_gradients(pairs), pairs

    def apply_gradients(self, params_grads: Iterable[tuple[Variable, Variable]]) -> list[Any]:
        """Append the clipping, and an op for each (parameter, gradient) pair. Return the ops."""
        block = program.default_main_program().global_block()
        block.program._check_serial()
        before = len(block.ops)
        for weight, gradient in self._clipped(list(params_grads)):
            if weight.table:
                self._append_sparse_step(block, weight, gradient)
            else:
                self._append_dense_step(block, weight, gradient)
        return block.ops[before:]

    @interrupts.defer
    def state_dict(self) -> dict[str, Any]:
        """Return the state. The tensors in it share the optimizer's memory.

        Parameters are known by their positions, because their names depend on what other layers
        the process has made. A program's parameters have their state in the program instead.
        """
        return self._own_state()

    def _own_state(self) -> OptimizerState:
        self._state.lay_out()
        state = OptimizerState(self._rate_state(), steps=list(self._state.steps))
        # This decides whether a parameter takes a step if no backward pass reaches it.
        state["has_gradient"] = [each._grad_state != GRAD_NONE for each in self._state.parameters]
        state.kind = self._kind
        state.entries = [
            Entry.of(each, group.options)
            for each, group in zip(self._parameters, self._groups, strict=True)
            if isinstance(each, Parameter)
        ]
        for index, moments in enumerate(self._state.moments):
            for name, moment in zip(_MOMENT_NAMES, moments, strict=False):
                state[f"{index}.{name}"] = Tensor(moment)
        return state

    @interrupts.defer
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned here or in Paddle. A misfit changes nothing."""
        own = self._own_state()
        if not is_own_state(state_dict):
            state_dict = own.from_paddle(state_dict)
        moments = {name: each for name, each in own.items() if isinstance(each, Tensor)}
        if (
            own.keys() - {SCHEDULE} != state_dict.keys() - {SCHEDULE}
            or len(state_dict["steps"]) != len(own["steps"])
            or any(list(state_dict[name].shape) != each.shape for name, each in moments.items())
        ):
            raise ValueError(f"the state is not that of {type(self).__name__} for these parameters")
        self._set_rate_state(state_dict)
        for name, each in moments.items():
            each.set_value(state_dict[name])
        parameters = self._state.parameters
        for each, has_gradient in zip(parameters, state_dict["has_gradient"], strict=True):
            if not has_gradient:
                each._grad_state = GRAD_NONE
            elif each._grad_state == GRAD_NONE:
                each._grad_state = GRAD_ZERO
        self._state.steps = list(state_dict["steps"])

    def _rate_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"learning_rate": self.get_lr()}
        if self._schedule is not None:
            state[SCHEDULE] = self._schedule.state_dict()
        return state

    def _set_rate_state(self, state: Mapping[str, Any]) -> None:
        if self._schedule is None:
            self._rate = state["learning_rate"]
        elif SCHEDULE in state:
            self._schedule.set_state_dict(state[SCHEDULE])

    # These methods work out the numbers for a step. Fleet's servers call them too.

    def _formula(self, scalars: Scalars, options: Mapping[str, Any], step: int) -> Scalars:
        """Add the formula's own numbers, for a parameter's step number `step`, counted from 1."""
        return scalars

    def _decays(self, name: str) -> bool:
        """Say whether AdamW's weight decay applies to the parameter with this name."""
        return False

    def _settings(self, parameter: Any, group: Group) -> Settings:
        """As in Paddle, a ParamAttr wins over the optimizer, and a listed group wins over both."""
        decay = group.options["weight_decay"]
        if group.rate_factor is not None:
            return Settings(group.options, group.rate_factor, decay)
        rate_factor = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
        return Settings(
            group.options, rate_factor, getattr(parameter, "regularizer", None) or decay
        )

    def _scalars(self, settings: Settings, rate: float, step: int) -> Scalars:
        rate *= settings.rate_factor
        l1 = l2 = 0.0
        if isinstance(settings.regularizer, L1Decay):
            l1 = settings.regularizer.coeff
        elif settings.regularizer:
            l2 = settings.regularizer.coeff
        scalars = Scalars(rate, decay=l2, keep=1 - rate * settings.decoupled_decay, l1=l1)
        return self._formula(scalars, settings.options, step + settings.steps_ahead)

    def _scalars_of(self, variable: Variable, rate: float, step: int) -> Scalars:
        return self._scalars(self._settings(variable, self._group_of(variable)), rate, step)

    def _group_of(self, variable: Variable) -> Group:
        return self._groups_by_name.get(variable.name, self._default_group)

    def _rule(self, variable: Variable) -> str:
        """Describe all that decides a server's step, apart from the learning rate."""
        named = self._settings(variable, self._group_of(variable))._asdict()
        named.update(named.pop("options"))
        del named["weight_decay"], named["grad_clip"], named["steps_ahead"]
        listed = ", ".join(f"{name}={value}" for name, value in named.items())
        return f"{type(self).__name__}({self._kind}, {listed})"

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

        Signals are deferred, so that a checkpoint after an interrupt never has half of a step.
        """
        state = self._state
        if len(state.parameters) < len(self._parameters):
            raise TypeError("these parameters are a program's; use minimize and an Executor")
        state.lay_out()
        if self._before_update:
            self._before_update()
        rate = self.get_lr()
        chosen = []
        for index, each in enumerate(state.parameters):
            if each._grad_state != GRAD_NONE and not each.stop_gradient and index not in left_out:
                each._write_pending_zeros()
                chosen.append(index)
        if self._clips:
            self._clip_gradients(chosen)

        updates = []
        last_inputs = None
        for index in chosen:
            each = state.parameters[index]
            group = self._groups[index]
            step = state.steps[index] = state.steps[index] + 1
            # These are all that the numbers depend on, and usually all parameters have the same.
            decays = self._decays(each.name)
            inputs = (group, step, decays, each.optimize_attr, each.regularizer, each._is_sparse)
            if inputs != last_inputs:
                last_inputs = inputs
                settings = self._settings(each, group)
                scalars = self._scalars(settings, rate, step)
            if self._is_lazy and has_sparse_gradient(each, settings):
                state.step_used_rows(index, scalars)
            else:
                updates.append((each, scalars))
        state.step(updates)

    def _drop_eager_state(self) -> None:
        """Forget the moments, because the parameters have become a program's."""
        self._state = FlatState([], self._kind)

    def _clip_gradients(self, positions: Iterable[int]) -> None:
        to_clip: dict[Group, list[Any]] = {}
        for index in positions:
            each = self._parameters[index]
            group = self._groups[index]
            if group.options["grad_clip"] and each.need_clip:
                to_clip.setdefault(group, []).append(each._grad)
        for group, gradients in to_clip.items():
            group.options["grad_clip"]._clip_arrays(gradients)

    # These methods serve static mode.

    def _clipped(self, pairs: Sequence[tuple[Any, Variable]]) -> list[tuple[Variable, Variable]]:
        """Append the ops that clip the gradients, and return the pairs with their results."""
        to_clip: dict[Group, dict[str, Variable]] = {}
        for weight, gradient in pairs:
            group = self._group_of(weight)
            if group.options["grad_clip"] and getattr(weight, "need_clip", True):
                to_clip.setdefault(group, {})[weight.name] = gradient
        clipped: dict[str, Variable] = {}
        for group, gradients in to_clip.items():
            results = group.options["grad_clip"]._clipped_variables(list(gradients.values()))
            clipped.update(zip(gradients, results, strict=True))
        return [(weight, clipped.get(weight.name, gradient)) for weight, gradient in pairs]

    def _state_names(self, weight: str) -> list[str]:
        """Return the names of a parameter's state variables: its step count, then its moments."""
        moments = _MOMENT_NAMES[: fused.STATES[self._kind]]
        return [f"{weight}_{suffix}" for suffix in ("steps", *moments)]

    def _append_dense_step(self, block: Block, weight: Variable, gradient: Variable) -> None:
        steps_name, *names = self._state_names(weight.name)
        moments = [make_state(name, weight.shape, weight.dtype, Constant()) for name in names]
        steps = make_state(steps_name, (), "int64", Constant())
        steps.on_host = True
        kernel = functools.partial(self._dense_kernel, weight)
        op = Op(type(self).__name__.lower(), kernel, in_place=True)
        block.append(op, [weight, gradient, steps, *moments], {}, role=OPTIMIZE)

    def _dense_kernel(
        self, variable: Variable, xp: Any, weight: Any, gradient: Any, steps: Any, *moments: Any
    ) -> Any:
        steps += 1
        # ascontiguousarray would give a scalar's gradient an axis.
        gradient = xp.asarray(gradient, order="C")
        scalars = self._scalars_of(variable, self.get_lr(), int(steps))
        fused.step(self._kind, weight, gradient, moments, scalars)
        return weight

    def _append_sparse_step(self, block: Block, table: Variable, gradient: Variable) -> None:
        """Append the step of a sparse table, which holds its own moments and step count."""
        kernel = functools.partial(self._sparse_kernel, table)
        name = type(self).__name__.lower()
        op = Op(name, kernel, rule=unchanged, in_place=True, takes_tables=True)
        block.append(op, [table, gradient, ids_of(table, block)], {}, role=OPTIMIZE)

    def _sparse_kernel(
        self, variable: Variable, xp: Any, table: Any, gradients: Any, ids: Any
    ) -> Any:
        table.steps += 1
        scalars = self._scalars_of(variable, self.get_lr(), table.steps)
        table.step(to_host(ids), to_host(gradients), self._kind, scalars)
        return table
