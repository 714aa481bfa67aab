"""group.pyi must describe the Group that exists. `make lint` checks the types themselves."""

import ast
from pathlib import Path

from oarlock.kernels import group

SOURCE = Path(group.__file__)


def parameters_by_method(path):
    """Return each method's parameters with their plain defaults, once for each definition."""
    (cls,) = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    found = {}
    for method in cls.body:
        if isinstance(method, ast.FunctionDef):
            positional = [each.arg for each in method.args.args]
            keywords = [each.arg for each in method.args.kwonlyargs]
            defaults = len(method.args.defaults)
            found.setdefault(method.name, []).append((positional, defaults, keywords))
    return found


def test_the_stub_has_every_public_method_with_the_same_parameters():
    real = parameters_by_method(SOURCE)
    stub = parameters_by_method(SOURCE.with_suffix(".pyi"))
    assert {name for name in real if not name.startswith("_")} <= stub.keys()
    for name, overloads in stub.items():
        assert overloads == real[name] * len(overloads), name
