"""A rank's lasting namespace, and the functions that `execute`, `push` and `pull` run there."""

import sys
from typing import Any

from oarlock.errors import Error
from oarlock.text import suggestion

_namespace: dict[str, Any] | None = None


class Unavailable(Exception):
    """A call has no result to send, because of the error that is this one's cause.

    The call has not left the ranks out of step, so their groups are kept.
    """


def namespace() -> dict[str, Any]:
    """On a rank of a pool, return the variables that last from one call to the next."""
    if _namespace is None:
        raise Error(
            "only a rank of a pool has a lasting namespace; call oarlock.namespace() in a function "
            "that you give to Pool.run, or fetch a variable with Pool.pull"
        )
    return _namespace


def begin() -> None:
    """The namespace is that of __main__, where plain pickle looks for the user's classes."""
    global _namespace
    _namespace = vars(sys.modules["__main__"])


def execute(source: str, filename: str) -> None:
    try:
        code = compile(source, filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise Unavailable from error
    exec(code, namespace())


def push(**variables: Any) -> None:
    namespace().update(variables)


def pull(name: str) -> Any:
    variables = namespace()
    if name not in variables:
        hint = suggestion(name, filter(str.isidentifier, variables))
        raise Unavailable from NameError(f"name {name!r} is not defined{hint}")
    return variables[name]
