"""The *prelude* is what a script does with other ranks before it calls `recover`.

A new rank runs the script from its first line, so it waits for the survivors to do their part of
the prelude again. They can for `oarlock.init()`, `Checkpoint.restore()` and `init_process_group`.
"""

import sys

from oarlock.kernels import observation, world
from oarlock.recovery import frameworks

_ADVICE = "before oarlock.recover, which a new rank cannot do alone; move that into the function"


class Prelude:
    def __init__(self) -> None:
        # A world is listed under several names, of which the script has used the first.
        first_names = {id(group): name for name, group in reversed(world._worlds.items())}
        self._backends = list(reversed(first_names.values()))
        checkpoint = sys.modules.get("oarlock.train.checkpoint")
        self._checkpoints = list(getattr(checkpoint, "restored", ()))
        self._default_group = frameworks.describe()
        self.refusal = ""  # This says why the survivors cannot do their part, if that is so.
        if observation.calls_seen or frameworks.has_been_used():
            self.refusal = f"the script has made a collective call, a group or a wrapper {_ADVICE}"
        elif self._default_group and self._backends:  # It is not known which of them came first.
            self.refusal = f"the script has called init_process_group and oarlock.init {_ADVICE}"

    def repeat(self) -> None:
        """Meet the new ranks in each of their calls. This rank's state stays as it is."""
        if self._default_group:
            frameworks.make_default(self._default_group)
        for backend in self._backends:
            world.init(backend)
        for path in self._checkpoints:
            # This one has no parts. It changes only the generator, which is seeded again later.
            sys.modules["oarlock.train.checkpoint"].Checkpoint(path).restore()
