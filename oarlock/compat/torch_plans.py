"""Each of torch.distributed's collectives, as calls of an oarlock Group.

A function here checks its arguments at once, and returns a Plan that makes the calls later.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from oarlock.compat.torch_work import Tensors
from oarlock.kernels import calls
from oarlock.kernels.arrays import dtypes, reduction
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.group import Group

OP_NAMES = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE_OPS = {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}


class Options(NamedTuple):
    """All that PyTorch says about a collective, apart from its tensors."""

    op: str = "SUM"  # PyTorch's name for the reduction
    root: int = 0
    root_tensor: int = 0  # which tensor of the root's list a broadcast sends
    timeout: timedelta | None = None  # for this call alone
    is_async: bool = True


class Plan(NamedTuple):
    """A collective whose arguments have been checked."""

    results: Tensors
    run: Callable[[], Any]  # It makes the blocking calls that fill the results.


def barrier(group: Group, options: Options) -> Plan:
    return Plan([], group.barrier)


def broadcast(group: Group, options: Options, tensors: Any) -> Plan:
    arrays = views(tensors)
    x = arrays.pop(options.root_tensor)

    def run() -> None:
        group.broadcast(x, options.root)
        for other in arrays:
            other[...] = x

    return Plan(as_list(tensors), run)


def all_reduce(group: Group, options: Options, tensors: Any) -> Plan:
    """As on Gloo, the tensors of a list are reduced with each other too, and all get the result."""
    plan = all_reduce_coalesced(group, options, tensors)
    if len(plan.results) == 1:
        return plan
    arrays = views(tensors)

    def run() -> None:
        plan.run()
        _combine(arrays, options.op, arrays[0])
        for other in arrays[1:]:
            other[...] = arrays[0]

    return Plan(plan.results, run)


def all_reduce_coalesced(group: Group, options: Options, tensors: Any) -> Plan:
    tensors = as_list(tensors)
    steps = []
    for tensor in tensors:
        if tensor.is_sparse:
            steps.append(_prepare_sparse_sum(group, tensor, options.op))
        else:
            steps.append(_prepare_reduction(group, view(tensor), options.op))
    return _in_turn(tensors, steps)


def reduce(group: Group, options: Options, tensors: Any) -> Plan:
    (x,) = views(tensors)
    return Plan(as_list(tensors), _prepare_reduction(group, x, options.op, options.root))


def all_gather(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    """Each list of `outputs` gets every rank's `inputs`, those of rank 0 first."""
    if torch.is_tensor(inputs):
        outputs = [outputs]
    arrays = views(inputs)
    lists = [views(each) for each in outputs]
    for parts in lists:
        _check_blocks(parts, group.size * len(arrays), arrays[0])

    def run() -> None:
        gathered = [group.all_gather(x) for x in arrays]
        for parts in lists:
            for index, blocks in enumerate(gathered):
                _copy_blocks(blocks, parts[index :: len(arrays)])

    return Plan([tensor for each in outputs for tensor in each], run)


def all_gather_coalesced(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    """`outputs` has a list for each rank, which gets that rank's `inputs`."""
    if any(len(each) != len(inputs) for each in outputs):
        raise ValueError(f"each list of outputs needs {len(inputs)} tensors, one for each input")
    steps = []
    for index, tensor in enumerate(inputs):
        steps.append(all_gather(group, options, [each[index] for each in outputs], tensor).run)
    return _in_turn([tensor for each in outputs for tensor in each], steps)


def all_gather_single(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    steps = []
    for out, x in zip(views(outputs), views(inputs), strict=True):
        if out.size != group.size * x.size:
            raise ValueError(f"the output must have {group.size * x.size} elements, not {out.size}")
        steps.append(partial(_fill, out, (group.size, *x.shape), group.all_gather, x))
    return _in_turn(as_list(outputs), steps)


def gather(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    results = _roots_list(outputs)
    (x,) = views(inputs)
    parts = views(results)
    if options.root == group.rank:
        _check_blocks(parts, group.size, x)
    return Plan(results, lambda: _copy_blocks(group.gather(x, options.root), parts))


def scatter(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    (out,) = views(outputs)
    parts = views(_roots_list(inputs))
    if options.root == group.rank:
        _check_blocks(parts, group.size, out)

    def run() -> None:
        source = None
        if options.root == group.rank:
            source = np.concatenate(parts, None)
        _fill(out, (-1,), group.scatter, source, options.root)

    return Plan(as_list(outputs), run)


def reduce_scatter(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    """The blocks may differ in size. Every rank has all of them, and so knows whether they do."""
    (out,) = views(outputs)
    parts = views(_roots_list(inputs))
    if len(parts) != group.size or any(part.dtype != out.dtype for part in parts):
        raise ValueError(f"the list needs {group.size} tensors of {out.dtype}, one for each rank")
    if parts[group.rank].size != out.size:
        raise ValueError(f"the output must have {parts[group.rank].size} elements, not {out.size}")
    _check_op(options.op, out)

    def run() -> None:
        if all(part.size == out.size for part in parts):
            _reduce_scatter(group, np.concatenate(parts, None), options.op, out)
            return
        _agree(group, f"sizes {[part.size for part in parts]}, op={options.op}")
        everyones = group.all_to_all_v([part.reshape(-1) for part in parts])
        _combine([each.reshape(out.shape) for each in everyones], options.op, out)

    return Plan(as_list(outputs), run)


def reduce_scatter_single(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    steps = []
    for out, x in zip(views(outputs), views(inputs), strict=True):
        if x.size != group.size * out.size:
            raise ValueError(f"the input must have {group.size * out.size} elements, not {x.size}")
        _check_op(options.op, x)
        steps.append(partial(_reduce_scatter, group, x, options.op, out))
    return _in_turn(as_list(outputs), steps)


def all_to_all(group: Group, options: Options, outputs: Any, inputs: Any) -> Plan:
    out = views(outputs)
    blocks = views(inputs)
    if not len(out) == len(blocks) == group.size:
        raise ValueError(f"all_to_all needs {group.size} tensors, one for each rank")
    return Plan(outputs, partial(_exchange_blocks, group, blocks, out))


def all_to_all_single(
    group: Group,
    options: Options,
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
) -> Plan:
    out = view(output)
    x = view(input)
    out_blocks = _split_rows(out, output_split_sizes, group.size)
    blocks = _split_rows(x, input_split_sizes, group.size)
    is_uneven = bool(len(output_split_sizes) or len(input_split_sizes) or out.size != x.size)

    def run() -> None:
        # A rank whose own blocks are even cannot know that the other ranks' blocks are too.
        if group.all_reduce(np.array(is_uneven), "max"):
            _exchange_blocks(group, blocks, out_blocks)
        else:
            _fill(out, x.shape, group.all_to_all, x)

    return Plan([output], run)


def _exchange_blocks(group: Group, blocks: Sequence[Array], out: Sequence[Array]) -> None:
    """Do an all-to-all in which the two ends of a block need only agree on its size."""
    flat = [target.reshape(-1) for target in out]
    group.all_to_all_v([block.reshape(-1) for block in blocks], out=flat)
    for target, filled in zip(out, flat, strict=True):
        _copy_back(filled, target)


def _check_op(op: str, x: Array) -> None:
    if op in _OPS:
        dtypes.check_reducible(x.dtype, _OPS[op])
    elif op not in _BITWISE_OPS:
        known = ", ".join([*_OPS, *_BITWISE_OPS])
        raise ValueError(f"the oarlock backend reduces with {known}, not {op}")
    elif x.dtype.kind not in "biu":
        raise TypeError(f"cannot use ReduceOp.{op} with {x.dtype}; it needs integers")


def _prepare_reduction(
    group: Group, x: Array, op: str, root: int | None = None
) -> Callable[[], Any]:
    """Return a function that reduces `x` in place, on the root or else on every rank."""
    _check_op(op, x)
    if op in _BITWISE_OPS:
        return partial(_reduce_bits, group, x, op, root)
    if root is None:
        return partial(group.all_reduce, x, _OPS[op])
    return partial(group.reduce, x, root, _OPS[op])


def _reduce_bits(group: Group, x: Array, op: str, root: int | None) -> None:
    """A Group has no bitwise operators, so the ranks' values are gathered and combined here."""
    _agree(group, f"{x.dtype}{list(x.shape)}, op={op}")
    everyones: Array | None
    if root is None:
        everyones = group.all_gather(x)
    else:
        everyones = group.gather(x, root)
    if everyones is not None:
        _combine(list(everyones), op, x)


def _reduce_scatter(group: Group, x: Array, op: str, out: Array) -> None:
    flat = x.reshape(-1)
    if op in _BITWISE_OPS:
        _agree(group, f"{x.dtype}{list(x.shape)}, op={op}")
        _combine(list(group.all_to_all(flat).reshape(group.size, *out.shape)), op, out)
    else:
        _fill(out, (-1,), group.reduce_scatter, flat, _OPS[op])


def _combine(arrays: Sequence[Array], op: str, out: Array) -> None:
    if op in _BITWISE_OPS:
        out[...] = _BITWISE_OPS[op].reduce(arrays)
    else:
        reduction.combine(arrays, _OPS[op], out)


def _prepare_sparse_sum(group: Group, tensor: Any, op: str) -> Callable[[], None]:
    if op != "SUM":
        raise ValueError(f"sparse tensors can only be reduced with ReduceOp.SUM, not {op}")

    def run() -> None:
        _agree(group, f"sparse {tensor.dtype}{list(tensor.shape)}")
        # The queue's thread is not in the caller's mode, in which the tensor may have been made.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            mine = tensor.coalesce()
            indices = torch.cat(group.all_gather_v(mine.indices().T)).T
            values = torch.cat(group.all_gather_v(mine.values()))
            total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return run


def _agree(group: Group, arguments: str) -> None:
    """Check that all ranks are in the same reduction, if its steps would not show a difference."""
    state = group._state
    state.collective(
        "reduction",
        True,
        lambda site: partial(
            state.backend.run, calls.Call("reduction", site, detail=arguments).part("barrier")
        ),
    )


def as_list(tensors: Any) -> Tensors:
    """PyTorch passes either a list of tensors or a single one."""
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    return list(tensors)


def views(tensors: Any) -> list[Array]:
    return [view(tensor) for tensor in as_list(tensors)]


def view(tensor: Any) -> Array:
    if tensor.layout != torch.strided:
        raise TypeError("only all_reduce takes sparse tensors, and only in the COO layout")
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:
        # NumPy has no 8-bit floats. As plain bytes they can be moved, but not reduced by mistake.
        array = as_array(tensor.view(torch.uint8)).view("V1")
    else:
        array = as_array(tensor)
    if not array.ndim:  # Scripts often receive a scalar in a tensor of shape [1].
        return array.reshape(1)
    return array


def _in_turn(results: Tensors, steps: Sequence[Callable[[], Any]]) -> Plan:
    def run() -> None:
        for step in steps:
            step()

    return Plan(results, run)


def _roots_list(lists: Sequence[Any]) -> Tensors:
    """PyTorch may pass the root's tensors as a list in a list. Other ranks have an empty list."""
    if lists and not torch.is_tensor(lists[0]):
        return list(lists[0])
    return lists


def _check_blocks(parts: Sequence[Array], count: int, model: Array) -> None:
    fits = all(part.size == model.size and part.dtype == model.dtype for part in parts)
    if len(parts) != count or not fits:
        raise ValueError(
            f"the list needs {count} tensors, one for each rank, "
            f"each of {model.size} {model.dtype} values"
        )


def _split_rows(x: Array, lengths: Sequence[int], size: int) -> list[Array]:
    """Cut axis 0 into a block for each rank. Without `lengths` the blocks are equal."""
    rows = len(x)
    lengths = list(map(int, lengths)) or [rows // size] * size
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
        raise ValueError(f"{rows} rows cannot be split as {lengths} among {size} ranks")
    return np.split(x, np.cumsum(lengths)[:-1])


def _copy_blocks(blocks: Array | None, parts: Sequence[Array]) -> None:
    if blocks is not None:
        for block, part in zip(blocks, parts, strict=True):
            np.copyto(part, block.reshape(part.shape), casting="no")


def _fill(out: Array, shape: tuple[int, ...], call: Callable[..., Any], *arguments: Any) -> None:
    """Have a call fill `out` as if it had this shape. PyTorch asks only that the sizes agree."""
    reshaped = out.reshape(shape)
    call(*arguments, out=reshaped)
    _copy_back(reshaped, out)


def _copy_back(reshaped: Array, original: Array) -> None:
    if not np.may_share_memory(reshaped, original):  # Reshaping had to make a copy.
        original[...] = reshaped.reshape(original.shape)
