"""The backward pass of a program, as more ops."""

from collections.abc import Iterable
from typing import Any

from oarlock.graph.dispatch import FILL
from oarlock.graph.ops.arithmetic import ADD
from oarlock.graph.ops.sources import FILL_LIKE
from oarlock.graph.program import BACKWARD, Variable, default_main_program, program_of
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.table import Op
from oarlock.graph.value import walk

SUFFIX = "@GRAD"


def append_backward(
    loss: Variable,
    parameter_list: Iterable[Variable | str] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
    *,
    distop_context: object = None,  # Paddle's sharding needs one
) -> list[tuple[Variable, Variable]]:
    """Each parameter that the loss depends on, with its gradient. A loss that is no scalar
    stands for its sum. The gradient of any variable can then be fetched as NAME@GRAD.
    """
    if not isinstance(loss, Variable):
        raise TypeError(f"the loss must be a program's variable, not {type(loss).__name__}")
    block = program_of(loss).global_block()
    block.program._check_serial()
    default_main_program()._check_serial()
    if any(operator.role == BACKWARD for operator in block.ops):
        raise ValueError("the program has a backward pass already; add up the losses first")
    if loss.stop_gradient:
        return []

    def emit(op: Op, inputs: list[Variable], attrs: dict[str, Any], primal: Variable) -> Variable:
        name = block.fresh_name(f"{primal.name}{SUFFIX}")
        output = block.create(name, primal._shape, primal.dtype)
        output.primal = primal
        return block.append(op, inputs, attrs, output, BACKWARD)

    def differentiate(value: Any, index: int, dy: Variable) -> Variable:
        if value.spoilt_by:
            raise ValueError(
                f"no gradient passes through {value.spoilt_by}, which a collective overwrites; "
                "give the collective a copy, from assign()"
            )
        op, inputs, attrs = value._origin
        return emit(op.of_gradient(index), [dy, value, *inputs], attrs, inputs[index])

    ones = {"value": 1, "dtype": loss.dtype}
    if UNKNOWN in loss.shape:
        seed = emit(FILL_LIKE, [loss], ones, loss)
    else:
        seed = emit(FILL, [], {"shape": loss._shape, **ones}, loss)
    frozen = [block.var(name) for name in _names(no_grad_set or ())]
    frozen = [each for each in frozen if not each.stop_gradient]
    for each in frozen:
        each.stop_gradient = True
    gradients = {}
    for value, total in walk(
        loss, seed, differentiate, lambda a, b: emit(ADD, [a, b], {}, a.primal)
    ):
        gradients[value.name] = block.vars[value.name + SUFFIX] = block.vars.pop(total.name)
        total.name = value.name + SUFFIX
    for each in frozen:
        each.stop_gradient = False
    wanted = _names(block.all_parameters() if parameter_list is None else parameter_list)
    return [(block.var(name), gradients[name]) for name in wanted if name in gradients]


def _names(variables: Iterable[Variable | str]) -> list[str]:
    return [each if isinstance(each, str) else each.name for each in variables]
