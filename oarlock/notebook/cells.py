"""The functions that the magics run on a pool's ranks."""

import ast
import builtins
import inspect
import sys
from types import CodeType
from typing import Any

from oarlock.launcher.notebook import rank
from oarlock.pool.variables import namespace

_MOST_NAMES = 2000


def compile_cell(source: str, filename: str) -> list[CodeType]:
    """Return the code of the statements, and then that of a last expression whose value shows."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    module = compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    parts = [(module, "exec")]
    if module.body and isinstance(last := module.body[-1], ast.Expr):
        assert last.end_lineno
        rest = source.encode().splitlines()[last.end_lineno - 1][last.end_col_offset :]
        if not rest.lstrip().startswith(b";"):
            module.body.pop()
            parts.append((ast.Expression(last.value), "eval"))
    return [compile(tree, filename, mode, flags, dont_inherit=True) for tree, mode in parts]


def run_cell(source: str, filename: str) -> Any:
    """If the cell awaits anything, return a coroutine, which the pool then runs."""
    variables = namespace()
    vars(builtins).setdefault("display", rank.display)  # In a terminal, this prints.
    parts = compile_cell(source, filename)
    if any(map(_awaits, parts)):
        return _run_awaiting(parts)
    for code in parts:
        value = eval(code, variables)
    return _show(value)


async def _run_awaiting(parts: list[CodeType]) -> None:
    for code in parts:
        value = eval(code, namespace())
        if _awaits(code):
            value = await value
    _show(value)


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _show(value: Any) -> None:
    if value is None:
        return
    rank.display(value)
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot and isinstance(value, pyplot.Figure):
        pyplot.close(value)  # The cell's end would show it again.


def complete(text: str) -> list[str]:
    """Return the names, or the dotted names, that begin with this text."""
    *path, start = text.split(".")
    try:
        names = list(namespace())
        if path:
            found = namespace()[path[0]]
            for name in path[1:]:
                # A property may take long, or wait for the other ranks.
                if isinstance(inspect.getattr_static(found, name, None), property):
                    return []
                found = getattr(found, name)
            names = dir(found)
        matches = [name for name in names if name.startswith(start)]
    except Exception:  # An error here would cost the ranks their groups.
        return []
    if not start.startswith("_"):
        matches = [name for name in matches if not name.startswith("_")]
    return [".".join([*path, name]) for name in matches[:_MOST_NAMES]]
