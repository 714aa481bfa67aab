"""The initializers, under Paddle's module path.

They are defined outside `nn`, because the sparse tables that `nn` builds on need them too.
"""

from oarlock.train.initializers import (
    Assign,
    Constant,
    KaimingNormal,
    KaimingUniform,
    Normal,
    TruncatedNormal,
    Uniform,
    XavierNormal,
    XavierUniform,
)

__all__ = [
    "Assign",
    "Constant",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]
