"""These tests guard the names, arguments, flags and JSON keys that programs may rely on.

data/public.txt lists the public names, arguments and flags, and no line may ever be removed from
it. After adding something public on purpose, write the list again:

    python tests/test_public.py > tests/data/public.txt

When a function gains arguments, its earlier signature stays in the list too. Add that line to
data/earlier_signatures.txt first. It is listed for as long as every call that fits it still works.
"""

import ast
import importlib
import inspect
import json
import signal
from pathlib import Path

from harness import OARLOCK

import oarlock
from oarlock import fleet, train
from oarlock.cli import root
from oarlock.compat.paddle.modules import _table
from oarlock.env.migration import PADDLE, TORCHRUN
from oarlock.env.settings import FLAGS
from oarlock.fleet.optimizer import DistributedOptimizer
from oarlock.launcher.spawn.job import Process, Queue

MODULES = [
    "oarlock",
    "oarlock.fleet",
    "oarlock.fleet.util",
    "oarlock.train",
    "oarlock.train.io",
    "oarlock.train.metric",
    "oarlock.train.nn",
    "oarlock.train.nn.functional",
    "oarlock.train.nn.initializer",
    "oarlock.train.optimizer",
    "oarlock.train.optimizer.lr",
    "oarlock.train.regularizer",
    "oarlock.train.static",
]

# Only oarlock calls the constructors of these classes, so their arguments are not public.
MADE_BY_OARLOCK = {
    "DistributedOptimizer",
    "Group",
    "Job",
    "MessageInfo",
    "Optimizer",
    "Process",
    "Queue",
    "Task",
    "Tensor",
    "Variable",
}

# The members of these base classes are listed once, and not again for each subclass.
LISTED_BASES = {"Layer", "LayerList", "LRScheduler", "Optimizer"}


def arguments(function):
    """Return a function's signature without its annotations, such as `(x, op='sum')`."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe(name, value):
    """Yield the lines for one public name."""
    if inspect.isclass(value):
        yield from describe_class(name, value)
    elif callable(value):
        yield name + arguments(value)
    else:
        yield name


def describe_class(name, cls):
    """Yield a line for the class, and a line for each public member that oarlock defines."""
    own_classes = [each for each in cls.__mro__ if each.__module__.startswith("oarlock")]
    has_constructor = any("__init__" in vars(each) for each in own_classes)
    if has_constructor and cls.__name__ not in MADE_BY_OARLOCK:
        yield name + arguments(cls)
    else:
        yield name

    listed_bases = [base for base in own_classes[1:] if base.__name__ in LISTED_BASES]
    members = {member for each in own_classes for member in vars(each)}
    for member in sorted(members):
        if member.startswith("_") or any(hasattr(base, member) for base in listed_bases):
            continue
        value = getattr(cls, member)
        if inspect.isroutine(value):
            yield f"{name}.{member}{arguments(value)}"
        else:
            yield f"{name}.{member}"


def exported_names():
    """Yield the lines for what the modules export, and for classes that are only returned."""
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            yield from describe(f"{path}.{name}", getattr(module, name))
    for returned in DistributedOptimizer, Process, Queue:
        yield from describe(f"returned {returned.__name__}", returned)


def instance_attributes():
    """Yield the attributes that exist only on instances, and the keys of those that are dicts."""
    instances = oarlock.ParallelEnv(), oarlock.init(), train.ones([1]), fleet.DistributedStrategy()
    instances += (oarlock.MessageInfo(src=0, tag=0, shape=None, dtype=None),)
    for instance in instances:
        for name, value in sorted(vars(instance).items()):
            if name.startswith("_"):
                continue
            yield f"attribute {type(instance).__name__}.{name}"
            if isinstance(value, dict):
                for key in value:
                    yield f"key {name}[{key}]"


def paddle_names():
    """Yield the names under `paddle`. Only the adapter's own code is described in detail."""
    for path, names in sorted(_table().items()):
        module = f"paddle.{path}".rstrip(".")
        for name, value in sorted(names.items()):
            if getattr(value, "__module__", "").startswith("oarlock.compat"):
                yield from describe(f"{module}.{name}", value)
            else:
                yield f"{module}.{name}"


def commands_and_flags():
    """Yield each command with its own flags, and then the job options that commands share."""
    for parameter in root.params:
        yield f"oarlock {' '.join(parameter.opts)}"
    for name, command in root.commands.items():
        yield f"oarlock {name}"
        for parameter in command.params:
            if parameter.opts[0].startswith("-"):
                yield f"oarlock {name} {' '.join(sorted(parameter.opts))}"
    # Where oarlock has a flag of the same name, the other launcher's variable is still read.
    options = dict.fromkeys([*FLAGS.values(), *PADDLE, *TORCHRUN])
    for option in sorted(options, key=lambda option: option.name):
        spellings = filter(None, [option.flag, option.short, *option.variables])
        yield f"job option {' '.join(spellings)}"


def surface():
    """Return the lines that data/public.txt must hold."""
    earlier = (Path(__file__).parent / "data/earlier_signatures.txt").read_text().splitlines()
    lines = []
    for line in *exported_names(), *instance_attributes(), *paddle_names(), *commands_and_flags():
        lines += [old for old in earlier if extends(line, old)]
        lines.append(line)
    return lines


def parameters_in(line):
    """Return a line's positional and keyword-only parameters, as texts such as `op='sum'`."""
    node = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    positional = []
    keywords = []
    bare = [None] * (len(node.posonlyargs) + len(node.args) - len(node.defaults))
    for texts, names, defaults in (
        (positional, node.posonlyargs + node.args, bare + node.defaults),
        (keywords, node.kwonlyargs, node.kw_defaults),
    ):
        for name, default in zip(names, defaults, strict=True):
            texts.append(name.arg if default is None else f"{name.arg}={ast.unparse(default)}")
    if node.vararg:
        positional.append("*")
    if node.kwarg:
        keywords.append("**")
    return positional, keywords


def extends(line, old):
    """Say whether a line is an older one with more parameters, all of which may be left out."""
    if "(" not in old:  # A name under `paddle` gains a signature when it becomes the adapter's own.
        return line.startswith(f"{old}(")
    if line == old or not line.startswith(old.partition("(")[0] + "("):
        return False
    positional, keywords = parameters_in(line)
    old_positional, old_keywords = parameters_in(old)
    added = {*positional, *keywords} - {*old_positional, *old_keywords, "*", "**"}
    return (
        positional[: len(old_positional)] == old_positional
        and set(old_keywords) <= {*positional, *keywords}
        and all("=" in each for each in added)
    )


def test_only_optional_arguments_extend_a_signature():
    old = "f(x, y=1, *, z=2)"
    assert extends("f(x, y=1, w=0, z=2, *, v=3)", old)
    for line in "f(x, w=0, y=1, *, z=2)", "f(x, y=1, *, z=3)", "f(x, y=1, *, z=2, w)", "f(x, y=1)":
        assert not extends(line, old)


def test_the_public_surface_is_the_listed_one():
    assert surface() == (Path(__file__).parent / "data/public.txt").read_text().splitlines()


def test_the_json_output_has_its_promised_keys(sandbox):
    job = sandbox.start("await_gate('a'); 1 / 0", "--log-dir", "logs", n=1)
    sandbox.status(job, until=lambda ranks: len(ranks) == 1)
    watcher = sandbox.popen([*OARLOCK, "ps", "--watch", "--json"]).expect("\n")
    first_line = watcher.signal(signal.SIGINT).finish().out.splitlines()[0]
    (status,) = [entry for entry in json.loads(first_line)["jobs"] if job.pid in entry["pids"]]
    sandbox.open_gate("a")
    job.finish(1)
    outcome = sandbox.outcome()
    (planned,) = json.loads(sandbox.oarlock("env", "--json", "--explain").out)["ranks"]
    promised = [
        (status, "job_id pid pids host command started attempt ranks"),
        (status["ranks"][0], "rank host pid state returncode last_line collective waiting_for"),
        (status["ranks"][0], "cpu_percent memory_bytes gpu_memory_bytes"),
        (outcome, "format job_id status exit_code attempts returncodes earlier_failures"),
        (outcome["failure"], "kind summary exit_code attempt rank host pid log detail"),
        (outcome["failure"], "call victims also_failed stopped"),
        (planned, "rank host env why"),
    ]
    for found, keys in promised:
        assert set(keys.split()) <= found.keys()


if __name__ == "__main__":
    print(*surface(), sep="\n")
