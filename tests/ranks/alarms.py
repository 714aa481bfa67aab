"""Raises one interrupt at a random moment, and checks that exactly this exception arrives.

On a busy machine, a timer nearly always rings while the process waits. So most moments are instead
counted in *events*: a Python function begins, or a C function returns. Python runs handlers there.
"""

import faulthandler
import inspect
import os
import random
import signal
import sys
import traceback

# Ctrl-C, a SIGTERM handler, an alarm and a script's own handlers raise these.
ERRORS = KeyboardInterrupt, SystemExit, TimeoutError, RuntimeError, ValueError
_SECONDS_PER_EVENT = 10e-6
_HANG = 60  # No work of a test takes this many seconds.


class Alarm:
    def __init__(self, seed):
        self.random = random.Random(f"{seed} {os.environ.get('RANK')}")
        self.count = 0  # It has rung this often.
        self.has_rung = False  # in the present `run`
        self._action = None
        self._events_left = 0
        self._raised = None
        signal.signal(signal.SIGALRM, self._ring)
        sys.unraisablehook = _fail_on_swallowed

    def set(self, events, action=None):
        """Ring once within so many events. The handler calls `action`, or else raises."""
        self._action = action
        self._events_left = self.random.randrange(events) + 1
        if self.random.random() < 0.25:
            signal.setitimer(signal.ITIMER_REAL, self._events_left * _SECONDS_PER_EVENT)
        else:
            sys.setprofile(self._count_event)

    def clear(self):
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)

    def check(self):
        """Fail if the work has gone on after an interrupt."""
        assert self._raised is None, _describe("was swallowed", self._raised)

    def run(self, work, tolerated=()):
        """Do the work, and say whether an interrupt has ended it."""
        self.has_rung = False
        self._raised = None
        faulthandler.dump_traceback_later(_HANG, exit=True)
        try:
            _ring_only_in_here(work)
        except BaseException as error:
            if error is self._raised:
                return True
            assert self._raised is None, _describe("was replaced", self._raised)
            if not isinstance(error, tolerated):
                raise
        finally:
            self.clear()
            faulthandler.cancel_dump_traceback_later()
        self.check()
        return False

    def repeat(self, step, events, action=None):
        """Call `step` until the alarm has rung."""

        def work():
            self.set(events, action)
            while not self.has_rung:
                step()

        self.run(work)

    def _count_event(self, frame, event, _):
        # Closing a generator also counts as a call, but Python runs no handler there.
        is_call = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_call or event == "c_return":
            self._events_left -= 1
            if not self._events_left:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGALRM)

    def _ring(self, _, frame):
        if not any(each.f_code is _ring_only_in_here.__code__ for each in _callers(frame)):
            return
        self.count += 1
        self.has_rung = True
        if self._action:
            self._action()
            return
        self._raised = self.random.choice(ERRORS)("the alarm")
        raise self._raised


def _ring_only_in_here(work):
    work()


def _callers(frame):
    while frame is not None:
        yield frame
        frame = frame.f_back


def _describe(fate, error):
    return f"this interrupt {fate}:\n" + "".join(traceback.format_exception(error))


def _fail_on_swallowed(note):
    print(_describe(f"was swallowed in {note.object}", note.exc_value), file=sys.stderr, flush=True)
    os._exit(1)
