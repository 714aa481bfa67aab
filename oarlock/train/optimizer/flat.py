"""An eager optimizer's state, and its steps.

The parameters lie end to end in flat buffers, and so does their state, so one kernel call usually
steps them all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.graph.devices import library_of, working_on
from oarlock.kernels import fused
from oarlock.train.parameter import FlatBuffer, Parameter, by_dtype_and_place


@dataclass(slots=True)
class _Segment:
    """A segment is a part of a flat buffer whose parameters all take the same step."""

    buffer: Any
    start: int
    stop: int
    scalars: fused.Scalars


class FlatState:
    """Holds the moments of some parameters, which it knows by their positions."""

    def __init__(self, parameters: Sequence[Parameter], kind: str) -> None:
        self.parameters = parameters
        self._kind = kind
        # For each buffer there are flat arrays with the moments, laid out as its weights are.
        self._flat_moments: dict[FlatBuffer, list[Any]] = {}
        # These lists have an item for each parameter: the steps that it has taken, its own views
        # of the flat moments, and, after `lay_out`, the buffer that it was last seen in.
        self.steps = [0] * len(parameters)
        self.moments: list[list[Any]] = [[] for _ in parameters]
        self._buffers: list[FlatBuffer | None] = []

    def lay_out(self) -> None:
        """Put each parameter into a flat buffer, and lay out the moments to match.

        DataParallel may move the parameters into new buffers later. The moments then follow.
        """
        if self._buffers == [each._buffer for each in self.parameters]:
            return
        without_buffer = [each for each in self.parameters if each._buffer is None]
        for parameters in by_dtype_and_place(without_buffer):
            FlatBuffer(parameters)
        self._buffers = [each._buffer for each in self.parameters]
        self._flat_moments = {}
        for index, each in enumerate(self.parameters):
            with working_on(each.array):
                self.moments[index] = self._move_moments(each, self.moments[index])

    def step(self, updates: Iterable[tuple[Parameter, fused.Scalars]]) -> None:
        """Step the parameters. Neighbours in a buffer share a kernel call if they step alike."""
        segments: list[_Segment] = []
        last = None
        for each, scalars in updates:
            if (
                last is not None
                and last.buffer is each._buffer
                and last.stop == each._span.start
                and (last.scalars is scalars or last.scalars == scalars)  # The first is quicker.
            ):
                last.stop = each._span.stop
            else:
                last = _Segment(each._buffer, each._span.start, each._span.stop, scalars)
                segments.append(last)
        for segment in segments:
            self._step_segment(segment)

    def step_used_rows(self, index: int, scalars: fused.Scalars) -> None:
        """Step only those rows of an embedding that have a gradient other than zero."""
        parameter = self.parameters[index]
        arrays = [parameter.array, *self.moments[index]]
        with working_on(parameter.array):
            (rows,) = (parameter._grad != 0).any(axis=1).nonzero()
            weights, *moments = copies = [each[rows] for each in arrays]
            fused.step(self._kind, weights, parameter._grad[rows], moments, scalars)
            for each, stepped in zip(arrays, copies, strict=True):
                each[rows] = stepped

    def _step_segment(self, segment: _Segment) -> None:
        span = slice(segment.start, segment.stop)
        weights = segment.buffer.weights[span]
        gradients = segment.buffer.gradients[span]
        moments = [flat[span] for flat in self._flat_moments[segment.buffer]]
        with working_on(weights):
            fused.step(self._kind, weights, gradients, moments, segment.scalars)

    def _move_moments(self, parameter: Parameter, earlier_moments: list[Any]) -> list[Any]:
        """Return the parameter's views of its buffer's moments, filled with their values so far."""
        buffer = parameter._buffer
        assert buffer
        if buffer not in self._flat_moments:
            xp = library_of(buffer.weights)
            self._flat_moments[buffer] = [
                xp.zeros(buffer.weights.shape, buffer.weights.dtype)
                for _ in range(fused.STATES[self._kind])
            ]
        flat_moments = self._flat_moments[buffer]
        moments = [flat[parameter._span].reshape(parameter._shape) for flat in flat_moments]
        for moment, earlier in zip(moments, earlier_moments, strict=False):
            moment[...] = earlier
        return moments
