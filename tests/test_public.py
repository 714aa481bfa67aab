"""The names, arguments and flags that programs may rely on. A line of the list may never go.

After adding one on purpose: python tests/test_public.py > tests/data/public.txt
"""

import importlib
import inspect
from pathlib import Path

import typer

from oarlock.cli import app
from oarlock.env.settings import FLAGS

MODULES = (
    "oarlock oarlock.fleet oarlock.fleet.util oarlock.train oarlock.train.io oarlock.train.nn "
    "oarlock.train.nn.functional oarlock.train.nn.initializer oarlock.train.optimizer "
    "oarlock.train.static"
)
MADE_BY_OARLOCK = "Group Job Task Variable"  # so their constructors are not promised


def arguments(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def described(name, value):
    if not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) else "")
        return
    own = [cls for cls in value.__mro__ if cls.__module__.startswith("oarlock")]
    promised = value.__name__ not in MADE_BY_OARLOCK.split()
    yield name + (arguments(value) if promised and any("__init__" in vars(c) for c in own) else "")
    # What a listed base has, stands there.
    listed = [c for c in own[1:] if c.__name__ in ("Layer", "LayerList", "Optimizer")]
    for member in sorted({n for cls in own for n in vars(cls) if not n.startswith("_")}):
        if not any(hasattr(cls, member) for cls in listed):
            found = getattr(value, member)
            yield f"{name}.{member}{arguments(found) if inspect.isroutine(found) else ''}"


def surface():
    for path in MODULES.split():
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            yield from described(f"{path}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"oarlock {name}"
        for each in command.params:
            if each.opts[0].startswith("-") and not each.name.startswith("job_"):
                yield f"oarlock {name} {' '.join(each.opts)}"
    for name, option in sorted(FLAGS.items()):
        yield " ".join(filter(None, ["job option", f"--{name}", option.short, *option.variables]))


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == (Path(__file__).parent / "data/public.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
