"""Appends a backward pass to a program, as more ops."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from oarlock.graph.dispatch import FILL
from oarlock.graph.ops.arithmetic import ADD
from oarlock.graph.ops.sources import FILL_LIKE
from oarlock.graph.program import (
    BACKWARD,
    Block,
    Variable,
    default_main_program,
    name_of,
    note_static_call,
    program_of,
)
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.table import Op
from oarlock.graph.value import walk

SUFFIX = "@GRAD"


def append_backward(
    loss: Variable,
    parameter_list: Iterable[Variable | str] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
    *,
    distop_context: object = None,
) -> list[tuple[Variable, Variable]]:
    """Append the ops that compute the loss's gradients, and return (parameter, gradient) pairs.

    The pairs cover the parameters that the loss depends on. The gradient of any other variable can
    be fetched as NAME@GRAD. A loss that is not a scalar stands for its sum.

    `distop_context` has no effect. Scripts that use Paddle's sharding pass it.
    """
    note_static_call()
    if not isinstance(loss, Variable):
        raise TypeError(f"the loss must be a program's variable, not {type(loss).__name__}")
    block = program_of(loss).global_block()
    block.program._check_serial()
    default_main_program()._check_serial()
    if any(operator.role == BACKWARD for operator in block.ops):
        raise ValueError("the program has a backward pass already; add up the losses first")
    if loss.stop_gradient:
        return []

    writer = _GradientWriter(block)
    seed = writer.ones_like(loss)
    gradients = {}
    with _frozen([block.var(name) for name in _names(no_grad_set or ())]):
        for variable, gradient in walk(loss, seed, writer.differentiate, writer.add):
            block.rename(gradient, variable.name + SUFFIX)
            gradients[variable.name] = gradient

    if parameter_list is None:
        parameter_list = block.all_parameters()
    wanted = _names(parameter_list)
    return [(block.var(name), gradients[name]) for name in wanted if name in gradients]


class _GradientWriter:
    """Gives `walk` its arithmetic. Instead of computing a result, each method appends an op."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def ones_like(self, loss: Variable) -> Variable:
        """Return the gradient of the loss with respect to itself."""
        attrs = {"value": 1, "dtype": loss.dtype}
        if UNKNOWN in loss.shape:
            return self._append(FILL_LIKE, [loss], attrs, primal=loss)
        return self._append(FILL, [], {"shape": loss._shape, **attrs}, primal=loss)

    def differentiate(self, output: Any, index: int, grad: Variable) -> Variable:
        if output.overwritten_operand:
            raise ValueError(
                f"no gradient passes through {output.overwritten_operand}, which a collective "
                "overwrites; give the collective a copy, from assign()"
            )
        op, inputs, attrs = output._origin
        return self._append(op.of_gradient(index), [grad, output, *inputs], attrs, inputs[index])

    def add(self, total: Variable, term: Variable) -> Variable:
        assert total.primal is not None
        return self._append(ADD, [total, term], {}, total.primal)

    def _append(
        self, op: Op, inputs: list[Variable], attrs: dict[str, Any], primal: Variable
    ) -> Variable:
        """Append an op whose result is the gradient of `primal`, or one term of that gradient."""
        name = self._block.fresh_name(f"{primal.name}{SUFFIX}")
        output = self._block.create(name, primal._shape, primal.dtype)
        output.primal = primal
        return self._block.append(op, inputs, attrs, output, BACKWARD)


@contextlib.contextmanager
def _frozen(variables: list[Variable]) -> Iterator[None]:
    """Stop the gradient at these variables for the length of a `with` block."""
    changed = [each for each in variables if not each.stop_gradient]
    for each in changed:
        each.stop_gradient = True
    try:
        yield
    finally:
        for each in changed:
            each.stop_gradient = False


def _names(variables: Iterable[Variable | str]) -> list[str]:
    return [name_of(each) for each in variables]
