"""The optimizers themselves. Their formulas are in kernels/fused/formulas.h.

`weight_decay` is a regularizer, or a number that stands for L2Decay. Only AdamW differs.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oarlock.kernels.fused import Scalars
from oarlock.train.clipping import GradientClip
from oarlock.train.optimizer.base import Optimizer, Settings, has_sparse_gradient
from oarlock.train.optimizer.groups import Group
from oarlock.train.optimizer.lr import LRScheduler
from oarlock.train.regularizer import L1Decay, Regularizer


class SGD(Optimizer):
    """Plain gradient descent."""

    _kind = "sgd"

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | Regularizer | None = None,
        grad_clip: GradientClip | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay=weight_decay, grad_clip=grad_clip)


class Momentum(Optimizer):
    """Gradient descent with momentum, which is Nesterov's on request."""

    _kind = "momentum"

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | Regularizer | None = None,
        grad_clip: GradientClip | None = None,
    ) -> None:
        if use_nesterov:
            self._kind = "nesterov"
        super().__init__(
            learning_rate,
            parameters,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            momentum=momentum,
        )

    def _formula(self, scalars: Scalars, options: Mapping[str, Any], step: int) -> Scalars:
        return scalars._replace(first=options["momentum"])


class Adagrad(Optimizer):
    """Divides each element's step by the root of the sum of its squared gradients so far."""

    _kind = "adagrad"

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        epsilon: float = 1e-6,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | Regularizer | None = None,
        grad_clip: GradientClip | None = None,
        *,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            epsilon=epsilon,
            initial_accumulator_value=initial_accumulator_value,
        )

    def _formula(self, scalars: Scalars, options: Mapping[str, Any], step: int) -> Scalars:
        start = options["initial_accumulator_value"]
        return scalars._replace(first=start, epsilon=options["epsilon"])


class Adam(Optimizer):
    """Adam.

    With `lazy_mode`, an eager Embedding with `sparse=True` is updated only in the rows that have a
    gradient. It has no effect in a program, where a sparse table is always updated in that way.
    """

    _kind = "adam"
    # For a sparse gradient, Paddle's CPU kernel corrects the bias as if one more step had been
    # taken. oarlock.compat sets this to 1, so that a Paddle script gets Paddle's losses.
    _sparse_steps_ahead = 0

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | Regularizer | None = None,
        grad_clip: GradientClip | None = None,
        *,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
        )
        self._is_lazy = lazy_mode

    def _settings(self, parameter: Any, group: Group) -> Settings:
        settings = super()._settings(parameter, group)
        if self._sparse_steps_ahead and has_sparse_gradient(parameter, settings):
            return settings._replace(steps_ahead=self._sparse_steps_ahead)
        return settings

    def _formula(self, scalars: Scalars, options: Mapping[str, Any], step: int) -> Scalars:
        # The correction of the moments' bias is folded into the rate and epsilon.
        beta1, beta2 = options["beta1"], options["beta2"]
        correction = math.sqrt(1 - beta2**step)
        rate = scalars.rate * correction / (1 - beta1**step)
        epsilon = options["epsilon"] * correction
        return Scalars(rate, scalars.decay, scalars.keep, beta1, beta2, epsilon, scalars.l1)


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the weights and leaves the moments alone.

    `apply_decay_param_fun` is given a parameter's name, and says whether that parameter decays.
    A ParamAttr's regularizer applies as well.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.01,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: GradientClip | None = None,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, weight_decay, grad_clip)
        self._decay_filter = apply_decay_param_fun
        for group in self._default_group, *self._groups:
            if isinstance(group.options["weight_decay"], L1Decay):
                raise TypeError("AdamW's weight_decay is a number; give L1Decay to a ParamAttr")

    def _decays(self, name: str) -> bool:
        return not self._decay_filter or bool(self._decay_filter(name))

    def _settings(self, parameter: Any, group: Group) -> Settings:
        decay = 0.0
        if self._decays(parameter.name):
            decay = getattr(group.options["weight_decay"], "coeff", 0.0)
        rate_factor = super()._settings(parameter, group).rate_factor
        return Settings(group.options, rate_factor, getattr(parameter, "regularizer", None), decay)
