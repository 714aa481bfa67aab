"""The names, arguments and flags that programs may rely on. A line of the list may never go.

After adding one on purpose: python tests/test_public.py > tests/data/public.txt
"""

import importlib
import inspect
import json
from pathlib import Path

import typer

import oarlock
from oarlock import fleet, train
from oarlock.cli import app
from oarlock.compat.paddle.modules import _table
from oarlock.env.settings import FLAGS
from oarlock.fleet.optimizer import DistributedOptimizer
from oarlock.launcher.spawn.job import Process, Queue

MODULES = (
    "oarlock oarlock.fleet oarlock.fleet.util oarlock.train oarlock.train.io oarlock.train.nn "
    "oarlock.train.nn.functional oarlock.train.nn.initializer oarlock.train.optimizer "
    "oarlock.train.static"
)
MADE_BY_OARLOCK = "Group Job Task Tensor Variable Optimizer Process Queue DistributedOptimizer"  # so their constructors are not promised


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
    for returned in DistributedOptimizer, Process, Queue:
        yield from described(f"returned {returned.__name__}", returned)
    for instance in (
        oarlock.ParallelEnv(),
        oarlock.init(),
        train.ones([1]),
        fleet.DistributedStrategy(),
    ):
        for name, value in sorted(vars(instance).items()):
            if not name.startswith("_"):
                yield f"attribute {type(instance).__name__}.{name}"
                yield from (
                    f"key {name}[{key}]" for key in (value if isinstance(value, dict) else ())
                )
    for path, names in sorted(_table().items()):
        for name, value in sorted(names.items()):
            full = ".".join(filter(None, ["paddle", path, name]))
            is_adapter = getattr(value, "__module__", "").startswith("oarlock.compat")
            yield from described(full, value) if is_adapter else [full]
    root = typer.main.get_command(app)
    yield from (f"oarlock {' '.join(each.opts)}" for each in root.params)
    for name, command in root.commands.items():
        yield f"oarlock {name}"
        for each in command.params:
            if each.opts[0].startswith("-") and not each.name.startswith("job_"):
                yield f"oarlock {name} {' '.join(each.opts)}"
    for _, option in sorted(FLAGS.items()):
        yield " ".join(filter(None, ["job option", option.flag, option.short, *option.variables]))


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == (Path(__file__).parent / "data/public.txt").read_text().splitlines()


def test_the_keys_of_what_programs_read(sandbox):
    job = sandbox.start("await_gate('a'); 1 / 0", "--log-dir", "logs", n=1)
    status = sandbox.status(job, until=len)
    sandbox.open_gate("a")
    job.finish(1)
    (planned,) = json.loads(sandbox.oarlock("env", "--json", "--explain").out)["ranks"]
    promised = [
        (status, "job_id pid pids host command started attempt ranks"),
        (status["ranks"][0], "rank host pid state returncode last_line collective waiting_for"),
        (status["ranks"][0], "cpu_percent memory_bytes gpu_memory_bytes"),
        (sandbox.outcome(), "format job_id status exit_code attempts returncodes earlier_failures"),
        (sandbox.outcome()["failure"], "kind summary exit_code attempt rank host pid log detail"),
        (sandbox.outcome()["failure"], "call victims also_failed stopped"),
        (planned, "rank host env why"),
    ]
    assert [key for found, keys in promised for key in keys.split() if key not in found] == []


def test_help_lists_no_option_that_its_command_refuses(sandbox):
    assert "--hosts" in sandbox.oarlock("launch", "--help").out
    assert "--hosts" not in sandbox.oarlock("manifest", "--help").out
    assert "--module" not in sandbox.oarlock("bench", "--help").out
    assert "..." not in sandbox.oarlock("--help").out.partition("Commands:")[2]


if __name__ == "__main__":
    print(*surface(), sep="\n")
