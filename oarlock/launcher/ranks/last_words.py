"""Finds, in the last words of a failed rank, a cause that lies in the machine it ran on."""

import os
import re
import sys
from collections.abc import Sequence

from oarlock import limits

# This finds the error of a module that is not the one that its importer expected.
_WRONG_MODULE = r"(?m)^(?:AttributeError|ImportError|ModuleNotFoundError): .*"


def explain(words: str, command: Sequence[str]) -> str:
    """Return the cause and the fix, or '' if the words show none. `command` started the rank."""
    if cause := limits.explain_output(words):
        return str(cause)
    errors = "\n".join(re.findall(_WRONG_MODULE, words))
    for name in re.findall(r"'(\w+)['.]", errors):
        path = os.path.join(_first_on_path(command), f"{name}.py")
        if name in sys.stdlib_module_names and os.path.isfile(path):
            return f"{path} hides Python's own module {name}; rename that file"
    return ""


def _first_on_path(command: Sequence[str]) -> str:
    """Return the folder in which a rank's Python looks for modules before anywhere else."""
    if len(command) > 1 and os.path.isfile(command[1]):
        return os.path.dirname(command[1])
    return ""
