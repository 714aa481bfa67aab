"""Writes real Paddle's collective calls to the log in `_oarlock_call_log.py`.

Paddle has no recorder. But its Python code makes every call through a method of `ProcessGroup`,
and those can be wrapped. The exception is `DataParallel`, whose C++ reducer calls the group
directly. Its all-reduces of one backward pass are logged as one call; see `_Gradients`.

All of these names are private. Nothing is wrapped until the script makes a group, and nothing at
all if one of them is missing.
"""

import collections
import contextlib
import functools
import math
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_call_log import CallLog, GroupLog

# A method's name is one of these with an ending such as "_tensor" or "_on_calc_stream". The first
# that fits counts. Each has its operation, and the position of the tensor that describes a call.
_COLLECTIVES = {
    "all_reduce": ("all_reduce", 0),
    "allreduce": ("all_reduce", 0),
    "all_gather": ("all_gather", 1),
    "all_to_all": ("all_to_all", 0),
    "alltoall": ("all_to_all", 0),
    "barrier": ("barrier", 0),
    "broadcast": ("broadcast", 0),
    "gather": ("gather", 0),
    "reduce_scatter": ("reduce_scatter", 0),
    "reduce": ("reduce", 0),
    "scatter": ("scatter", 0),
}
_MESSAGES = ("send", "recv")
_HOOKED_PARAMETERS = 4  # A hook must take the GIL, so few parameters get one.

_PADDLE = os.path.join(os.path.dirname(sys.modules["paddle"].__file__ or ""), "")
_NOT_THE_SCRIPT = (_PADDLE, __file__)
# Paddle's objects take no attributes, and must not be kept alive. So these are by their ids.
_logs: "dict[int, GroupLog]" = {}
_gradients: "dict[int, _Gradients]" = {}


def install(open_log: "Callable[[], CallLog]") -> None:
    """Begin to watch when Paddle makes a group. Only its Python class knows the group's ranks."""
    group_class = sys.modules["paddle.distributed.communication.group"].Group
    initialize = group_class.__init__
    groups = _Groups(open_log)

    @functools.wraps(initialize)
    def initialize_and_watch(group: "Any", *arguments: "Any", **named: "Any") -> None:
        initialize(group, *arguments, **named)
        with contextlib.suppress(Exception):
            groups.add(group)

    group_class.__init__ = initialize_and_watch


class _Groups:
    def __init__(self, open_log: "Callable[[], CallLog]") -> None:
        self._open_log = open_log
        self._has_wrapped = False
        self._world_is_the_job = False
        self._backends: set[str] = set()
        self._attempt: str | None = None
        self._times_made: collections.Counter[str] = collections.Counter()

    def add(self, group: "Any") -> None:
        if group.process_group is None:  # This rank is not a member.
            return
        _logs.pop(id(group.process_group), None)
        if group.id == 0:  # A script may number its ranks in a way of its own.
            place = str(group.rank), str(group.nranks)
            self._world_is_the_job = place == (os.environ["RANK"], os.environ["WORLD_SIZE"])
        if not self._world_is_the_job or group.nranks < 2:
            return
        if not self._has_wrapped:
            _wrap_all(sys.modules["paddle.base.libpaddle"])
            self._has_wrapped = True
        backend = group.backend.lower()
        self._backends.add(backend)
        # Groups that share no rank may have the same id, and an id is free again after a destroy.
        # A rank that has outlived an attempt must count as a new one does.
        name = f"{backend} paddle/{group.id}/{min(group.ranks)}"
        attempt = os.environ.get("OARLOCK_ATTEMPT")
        if attempt != self._attempt:
            self._attempt = attempt
            self._times_made.clear()
        self._times_made[name] += 1
        log = self._open_log()
        name = f"{name}/{self._times_made[name]}"
        _logs[id(group.process_group)] = log.add_group(name, group.ranks)
        log.watcher.delay_aborts(self._backends == {"gloo"})


def _wrap_all(core: "Any") -> None:
    """Raises AttributeError, before it changes anything, if Paddle lacks a name that is needed."""
    reducer = core.EagerReducer
    _ = core.ProcessGroup.all_reduce, core.eager.Tensor._register_backward_hook
    initialize = _wrap_reducer(reducer.__init__, core.eager._add_backward_final_hook)
    reducer.prepare_for_backward = _wrap_prepare(reducer.prepare_for_backward)
    reducer.__init__ = initialize
    classes = [core.ProcessGroup]
    for each in classes:  # The list grows as the loop finds subclasses.
        classes += each.__subclasses__()
        for name in list(vars(each)):
            prefix = next(filter(name.startswith, _COLLECTIVES), None)
            if prefix:
                setattr(each, name, _wrap_collective(getattr(each, name), *_COLLECTIVES[prefix]))
            elif name.startswith(_MESSAGES):
                setattr(each, name, _wrap(getattr(each, name), _note_message))


def _wrap(method: "Any", before: "Callable[..., GroupLog | None]") -> "Any":
    """Call `before` with a method's arguments. If it returns a log, it has begun a call there."""

    @functools.wraps(method)
    def wrapper(*arguments: "Any", **named: "Any") -> "Any":
        try:
            log = before(*arguments, *named.values())
        except Exception:  # The arguments are wrong, and the method will say so.
            log = None
        try:
            return method(*arguments, **named)
        except BaseException as error:  # This frame would only puzzle a user.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if log is not None:
                log.end()

    return wrapper


def _wrap_collective(method: "Any", operation: str, position: int) -> "Any":
    def begin(group: "Any", *arguments: "Any") -> "GroupLog | None":
        log = _logs.get(id(group))
        if log is None:
            return None
        place = _place_of(sys._getframe(2))  # That frame has called the wrapper.
        if operation == "barrier":
            log.begin(operation, None, (), place)
            return log
        tensor = arguments[position]
        if isinstance(tensor, (list, tuple)):
            tensor = tensor[0]
        log.begin(operation, tensor.dtype, tensor.shape, place)
        return log

    return _wrap(method, begin)


def _note_message(group: "Any", *_: object) -> None:
    if id(group) in _logs:
        _logs[id(group)].note_message()


def _wrap_reducer(method: "Any", add_final_hook: "Any") -> "Any":
    def add_hooks(
        reducer: object,
        parameters: "list[Any]",
        buckets: "list[list[int]]",
        is_sparse: object,
        group: object,
        bucket_sizes: object,
        finds_unused: bool,
    ) -> None:
        _gradients.pop(id(reducer), None)
        if id(group) not in _logs:
            return
        gradients = _Gradients(_logs[id(group)], parameters, add_final_hook)
        first_bucket = sorted(buckets[0])
        sample = first_bucket[:: math.ceil(len(first_bucket) / _HOOKED_PARAMETERS)]
        # Hooks run in the order in which they were added, so these come before the reducer's own.
        for index, parameter in enumerate(parameters):
            if index in sample:
                parameter._register_backward_hook(gradients.on_gradient_of_first_bucket)
            elif finds_unused:  # Any parameter may be the only one that this rank has used.
                parameter._register_backward_hook(gradients.on_gradient)
        _gradients[id(reducer)] = gradients

    return _wrap(method, add_hooks)


def _wrap_prepare(method: "Any") -> "Any":
    def expect(reducer: object, *_: object) -> None:
        if id(reducer) in _gradients:
            _gradients[id(reducer)].are_expected = True

    return _wrap(method, expect)


class _Gradients:
    """Logs one all-reduce for each backward pass in which a reducer is at work.

    A forward pass outside `no_sync` prepares the reducer, which then acts in the next backward pass
    that reaches its parameters. There may be none, as after an evaluation. So the call begins only
    when a gradient comes. The rank arrives when it has those of the first *bucket*, which is the
    first batch of gradients to be reduced. The call ends with the backward pass.
    """

    def __init__(self, log: "GroupLog", parameters: "list[Any]", add_final_hook: "Any") -> None:
        self.are_expected = False
        self._log = log
        self._dtype = parameters[0].dtype
        self._shape = (sum(math.prod(parameter.shape) for parameter in parameters),)
        self._add_final_hook = add_final_hook

    def on_gradient(self) -> None:
        if self.are_expected:
            self.are_expected = False
            self._log.begin("all_reduce", self._dtype, self._shape, _place_of(sys._getframe()))
            self._add_final_hook(self._log.end)

    def on_gradient_of_first_bucket(self) -> None:
        self.on_gradient()
        self._log.postpone()


def _place_of(frame: "FrameType") -> "tuple[str, int]":
    """Return the innermost line of a stack that is neither Paddle's nor ours."""
    while frame.f_code.co_filename.startswith(_NOT_THE_SCRIPT) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
