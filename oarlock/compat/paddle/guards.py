"""Paddle's `program_guard`, which leaves eager code eager, and still builds programs.

Without `enable_static`, Paddle runs the block of a `program_guard` eagerly. But some scripts are
written for oarlock's own guard, which turns static mode on. The two kinds begin alike:

    with program_guard(main, startup):
        layer = Linear(2, 3)
        y = layer(static.data("x", [-1, 2]))  # Paddle refuses this in eager mode.

So a block starts eagerly, and a tape records the call that has made each tensor. At the first call
that makes sense only for programs, the tape is replayed in static mode, and each tensor becomes
the variable that its call now gives. From then on every guard turns static mode on.

`program.Tracer` is all that the rest of oarlock knows of this.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from oarlock.graph import program, randomness
from oarlock.graph.program import Program, Variable
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import grad_enabled
from oarlock.train.optimizer.base import optimizers_of
from oarlock.train.parameter import Parameter

# A call keeps its inputs alive. So past this many tensors, only parameters stay on the tape.
_MAX_TENSORS = 1000


class _Source(NamedTuple):
    """The call that has made a tensor, and the default programs of that moment."""

    call: Callable[[], Any]
    main: Program
    startup: Program


class _Tape:
    """Lists the living tensors that guards have made eagerly. Each holds its own `_source`."""

    def __init__(self) -> None:
        self.tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._numbers = itertools.count()
        self._has_only_parameters = False
        # This is the process's generator, and its state before the first call that has used it.
        self._bits: Any = None
        self._first_state: Any = None

    def record(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        bits = randomness.generator().bit_generator
        if bits is not self._bits:  # This is the first call, or the script has set a seed.
            self._bits = bits
            self._first_state = bits.state
        with program.traced_by(None):
            result = function(*arguments, **options)
        if self._takes(result):
            self.replay_as(result, partial(function, *map(_snapshot, arguments), **options))
        return result

    def replay_as(self, tensor: Any, call: Callable[[], Any]) -> None:
        if not hasattr(tensor, "_source"):
            self.tensors[next(self._numbers)] = tensor
        main, startup = program.default_main_program(), program.default_startup_program()
        tensor._source = _Source(call, main, startup)
        if len(self.tensors) > _MAX_TENSORS and not self._has_only_parameters:
            self.keep_only_parameters()

    def keep_only_parameters(self) -> None:
        """Let all other tensors stay eager, so that a program refuses them."""
        self._has_only_parameters = True
        for number, tensor in list(self.tensors.items()):
            if not self._takes(tensor):
                del self.tensors[number], tensor._source

    def replay(self) -> None:
        # The programs draw the random numbers again, and a seed must give the same ones.
        if self._bits is not None:
            self._bits.state = self._first_state
        tensors = [each for each in self.tensors.values() if not _may_have_changed(each)]
        for optimizer in optimizers_of(tensors):
            optimizer._drop_eager_state()
        for tensor in tensors:
            source = vars(tensor).pop("_source")
            # A tensor stays eager if it was computed from one that is not on the tape.
            with program.program_guard(source.main, source.startup), contextlib.suppress(TypeError):
                result = source.call()
                if isinstance(result, Variable):
                    _become(tensor, result, source)

    def _takes(self, value: Any) -> bool:
        if self._has_only_parameters:
            return isinstance(value, Parameter)
        return isinstance(value, Tensor)


def _may_have_changed(tensor: Tensor) -> bool:
    """Say whether the script has set or trained a tensor, whose values a replay would then lose."""
    if tensor._memory is not None and tensor._memory.is_changed:
        return True
    return tensor.grad is not None


def _snapshot(argument: Any) -> Any:
    """Copy data that the script could change before the replay."""
    if isinstance(argument, np.ndarray | list):
        return copy.copy(argument)
    return argument


def _become(tensor: Any, variable: Variable, source: _Source) -> None:
    """Make the object that the script holds be the variable, also in the programs.

    The script's own references cannot be redirected, so the object changes its class, as the
    parameters of PyTorch's lazy modules do. It keeps its other attributes, such as a regularizer.
    """
    for block in source.main.global_block(), source.startup.global_block():
        if block.vars.get(variable.name) is variable:
            block.vars[variable.name] = tensor
        # A new variable is the output of one op at most, which is the last of its program.
        if block.ops and block.ops[-1].output is variable:
            block.ops[-1].output = tensor
    del tensor.array
    tensor.__class__ = Variable
    vars(tensor).update(vars(variable), stop_gradient=tensor.stop_gradient)


_tape: _Tape | None = _Tape()  # This is None once the script has shown that it builds programs.
_recording: contextlib.ExitStack | None = None  # This belongs to the outermost eager guard.


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs in a `with` block. As in Paddle, eager code stays eager."""
    global _recording
    with program.default_programs(main_program, startup_program), contextlib.ExitStack() as stack:
        if _tape is None:
            stack.enter_context(program.static_guard())
        elif _recording is None and program.in_dynamic_mode():
            stack.enter_context(program.traced_by(_tape))
            _recording = stack
        try:
            yield
        finally:
            if _recording is stack:
                _recording = None


def note_eager_collective() -> None:
    """Give up on all but the parameters, because the tape lacks what a collective has written."""
    if _tape is not None and _recording is not None:
        _tape.keep_only_parameters()


def _begin_static_mode() -> None:
    """Make it as if every guard so far had turned static mode on."""
    global _tape
    tape = _tape
    if tape is None or not (_recording or tape.tensors):
        return
    _tape = None
    if _recording is not None:
        _recording.close()
        _recording.enter_context(program.static_guard())
    # The script may be in `no_grad` now. A tensor that it made there keeps its `stop_gradient`.
    with grad_enabled(True):
        tape.replay()


def install() -> None:
    program.on_static_call(_begin_static_mode)
