"""A small training layer on NumPy or CuPy, under Paddle's names.

Tensors and their functions come from `oarlock.graph`. This package adds layers, optimizers, data
parallelism, sparse tables and checkpoints.
"""

from oarlock.graph.devices import get_device, set_device
from oarlock.graph.dispatch import to_tensor
from oarlock.graph.ops.arithmetic import (
    add,
    divide,
    equal,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    matmul,
    maximum,
    minimum,
    multiply,
    neg,
    not_equal,
    pow,
    subtract,
)
from oarlock.graph.ops.indexing import slice, split
from oarlock.graph.ops.layout import (
    cast,
    concat,
    flatten,
    reshape,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from oarlock.graph.ops.reductions import argmax, max, mean, min, norm, sum
from oarlock.graph.ops.sources import (
    arange,
    assign,
    full,
    full_like,
    normal,
    ones,
    ones_like,
    rand,
    randn,
    uniform,
    zeros,
    zeros_like,
)
from oarlock.graph.ops.unary import abs, exp, log, sqrt, square, tanh
from oarlock.graph.program import disable_static, enable_static, in_dynamic_mode
from oarlock.graph.randomness import seed
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import no_grad
from oarlock.train import io, metric, nn, optimizer, regularizer, static
from oarlock.train.checkpoint import Checkpoint
from oarlock.train.files import load, save
from oarlock.train.nn.layer import create_parameter
from oarlock.train.parallel import DataParallel
from oarlock.train.parameter import ParamAttr

__all__ = [
    "Checkpoint",
    "DataParallel",
    "ParamAttr",
    "Tensor",
    "abs",
    "add",
    "arange",
    "argmax",
    "assign",
    "cast",
    "concat",
    "create_parameter",
    "disable_static",
    "divide",
    "enable_static",
    "equal",
    "exp",
    "flatten",
    "full",
    "full_like",
    "get_device",
    "greater_equal",
    "greater_than",
    "in_dynamic_mode",
    "io",
    "less_equal",
    "less_than",
    "load",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metric",
    "min",
    "minimum",
    "multiply",
    "neg",
    "nn",
    "no_grad",
    "norm",
    "normal",
    "not_equal",
    "ones",
    "ones_like",
    "optimizer",
    "pow",
    "rand",
    "randn",
    "regularizer",
    "reshape",
    "save",
    "seed",
    "set_device",
    "slice",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "static",
    "subtract",
    "sum",
    "tanh",
    "to_tensor",
    "transpose",
    "uniform",
    "unsqueeze",
    "zeros",
    "zeros_like",
]
