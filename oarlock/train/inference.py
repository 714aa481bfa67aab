"""Saves the part of a program that computes some results, with its values, and loads it again.

A saved model is a folder with the file `inference.safetensors`, in the format of `train.save`. That
file lists the ops by their names in the op table, so loading it runs no code from the file.
The names, attributes and meanings of released ops are therefore part of the format. To change one,
add an op with a new name. An earlier release then refuses only the models that have it.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.executor import plain_program
from oarlock.graph.ops.arithmetic import AND, SCALE
from oarlock.graph.ops.batch_norm import IS_TRAINING
from oarlock.graph.ops.neural import DROPOUT
from oarlock.graph.ops.selection import WHERE
from oarlock.graph.ops.sources import ASSIGN
from oarlock.graph.program import Operator, Program, Variable, program_of
from oarlock.graph.running import variable_in
from oarlock.graph.scope import Scope, global_scope, value_in
from oarlock.graph.table import OPS
from oarlock.train import files
from oarlock.train.sparse import lookup
from oarlock.train.sparse.table import Kind, Table

VERSION = 1
_FILE = "inference.safetensors"

Variables = Sequence[Variable | str] | Variable | str


class InferenceModel:
    """The ops that compute some variables of a program from some others, and their scope."""

    def __init__(self, program: Any, scope: Scope, feeds: Variables, fetches: Variables) -> None:
        self._scope = scope
        fetches = _as_list(fetches)
        if not fetches:
            raise ValueError("an inference model needs at least one variable to fetch")
        if program is None and isinstance(fetches[0], Variable):
            program = program_of(fetches[0])
        program = plain_program(program)
        if program.layout:
            raise ValueError("a rank's part of a program cannot be saved; save the serial program")
        block = program.clone(for_test=True).global_block()
        self._feeds = [variable_in(block, each, "feed") for each in _as_list(feeds)]
        self._fetches = [variable_in(block, each, "fetch") for each in fetches]
        operators = list(_without_training(block.ops))
        self._operators, self._stored = _pruned(operators, self._feeds, self._fetches)

    def save(self, folder: str, table_files: Sequence[str] | None = None) -> None:
        """Write the model, with the values that the scope has now.

        `table_files` names files of a fleet checkpoint in the same folder. If it is given, the
        sparse tables are left to those files.
        """
        values = {}
        for variable in self._stored:
            value = value_in(self._scope, variable.name)
            if not variable.table:
                values[variable.name] = value
            elif table_files is None:
                state = value.state_dict()
                weights = [[ids, arrays[:1]] for ids, arrays in state["parts"]]
                values[variable.name] = state | {"parts": weights}
        outputs = [operator.output for operator in self._operators]
        variables = {each.name: each for each in [*outputs, *self._stored, *self._feeds]}
        model = {
            "inference_format": VERSION,
            "feeds": [each.name for each in self._feeds],
            "fetches": [each.name for each in self._fetches],
            "variables": {name: _describe(each) for name, each in variables.items()},
            "ops": [_describe_operator(each) for each in self._operators],
            "values": values,
            "table_files": list(table_files or ()),
        }
        os.makedirs(folder, exist_ok=True)
        files.save(model, os.path.join(folder, _FILE))


def save_inference_model(
    path_prefix: files.Path,
    feed_vars: Variables,
    fetch_vars: Variables,
    executor: object = None,
    *,
    program: Program | None = None,
) -> None:
    """Save what computes `fetch_vars` from `feed_vars` into the folder `path_prefix`.

    The values come from the global scope. `program` is by default that of the results, and
    `executor` has no effect.
    """
    InferenceModel(program, global_scope(), feed_vars, fetch_vars).save(os.fsdecode(path_prefix))


def load_inference_model(path_prefix: files.Path, executor: object = None) -> list[Any]:
    """Put a saved model's values into the global scope. `executor` has no effect.

    Return its program, the names to feed and the variables to fetch.
    """
    folder = os.fsdecode(path_prefix)
    path = os.path.join(folder, _FILE)
    if not os.path.isfile(path):
        raise Error(
            f"{folder} has no {_FILE}; give a folder that oarlock's save_inference_model wrote"
        )
    model = files.load(path, return_numpy=True)
    if not isinstance(model, dict) or "inference_format" not in model:
        raise Error(f"{path} is not an inference model; read it with train.load")
    version = model["inference_format"]
    if version != VERSION:
        raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
    program = _build(model, path)
    block = program.global_block()
    global_scope().update(_read_values(model, program, folder))
    return [program, model["feeds"], [block.var(name) for name in model["fetches"]]]


def _as_list(variables: Variables) -> list[Variable | str]:
    if isinstance(variables, Variable | str):
        return [variables]
    return list(variables)


def _without_training(operators: list[Operator]) -> Iterator[Operator]:
    """Yield the operators of a clone for testing, without the inputs that only training reads.

    Pruning then drops dropout's random numbers, and the statistics of a batch norm's batch.
    """
    always_false = set()
    for operator in operators:
        is_first_false = any(each.name in always_false for each in operator.inputs[:1])
        if operator.op is IS_TRAINING or (operator.op is AND and is_first_false):
            always_false.add(operator.output.name)
        elif operator.op is WHERE and is_first_false:
            operator = replace(operator, op=ASSIGN, inputs=operator.inputs[2:])
        elif operator.op is DROPOUT:
            scale = 1.0
            if not operator.attrs["upscale"]:
                scale -= operator.attrs["p"]
            operator = replace(
                operator, op=SCALE, inputs=operator.inputs[:1], attrs={"scale": scale}
            )
        yield operator


def _pruned(
    operators: list[Operator], feeds: list[Variable], fetches: list[Variable]
) -> tuple[list[Operator], list[Variable]]:
    """Return the operators that the fetches need, and the variables that the scope must give."""
    fed = {each.name for each in feeds}
    needed = {each.name: each for each in fetches if each.name not in fed}
    kept: list[Operator] = []
    for operator in reversed(operators):
        if operator.output.name not in needed:
            continue
        if _known_ops().get(operator.type) is not operator.op:
            raise ValueError(f"an inference model cannot hold the op {operator.type}")
        # A table is pulled once for all of its lookups, and some of those may have been left out.
        operator = replace(operator, inputs=lookup.inputs_in_use(operator, kept))
        kept.append(operator)
        del needed[operator.output.name]
        needed |= {each.name: each for each in operator.inputs if each.name not in fed}
    for variable in needed.values():
        if variable.is_data:
            raise ValueError(f"the results depend on {variable.name!r}; add it to the feeds")
        if not variable.persistable:
            raise ValueError(f"{variable.name!r} is not computed by the forward pass")
    return kept[::-1], list(needed.values())


def _known_ops() -> dict[str, Any]:
    return OPS | {op.name: op for op in lookup.OPS}


def _describe(variable: Variable) -> dict[str, Any]:
    description = {
        "shape": variable._shape,
        "dtype": variable.dtype.name,
        "persistable": variable.persistable,
        "is_parameter": variable.is_parameter,
    }
    if variable.table:
        description["table"] = {"limit": variable.table.limit}
    return description


def _describe_operator(operator: Operator) -> dict[str, Any]:
    return {
        "op": operator.type,
        "inputs": [each.name for each in operator.inputs],
        "output": operator.output.name,
        "attrs": {name: _encode(value) for name, value in operator.attrs.items()},
    }


def _encode(attribute: Any) -> Any:
    """Return an op's attribute as a value that `train.save` takes."""
    if isinstance(attribute, np.dtype):
        return {"dtype": attribute.name}
    return attribute


def _decode(attribute: Any) -> Any:
    if isinstance(attribute, dict):
        return np.dtype(attribute["dtype"])
    return attribute


def _build(model: dict[str, Any], path: str) -> Program:
    program = Program()
    block = program.global_block()
    for name, saved in model["variables"].items():
        variable = block.create(name, saved["shape"], saved["dtype"])
        variable.is_data = name in model["feeds"]
        variable.persistable = saved["persistable"]
        variable.is_parameter = saved["is_parameter"]
        if "table" in saved:  # The initializer comes with the table's rows.
            variable.table = Kind(saved["shape"][1], variable.dtype, None, saved["table"]["limit"])
    known_ops = _known_ops()
    for saved in model["ops"]:
        if saved["op"] not in known_ops:
            raise Error(f"{path} has the op {saved['op']}, from a later release; upgrade oarlock")
        inputs = [block.var(name) for name in saved["inputs"]]
        attrs = {name: _decode(value) for name, value in saved["attrs"].items()}
        block.append(known_ops[saved["op"]], inputs, attrs, block.var(saved["output"]))
    return program


def _read_values(model: dict[str, Any], program: Program, folder: str) -> dict[str, Any]:
    """Return what the scope needs for the program, from the model and from a checkpoint's files."""
    values = {}
    in_checkpoint = {}
    for variable in program.list_vars():
        name = variable.name
        saved = model["values"].get(name)
        if variable.table and saved is None:
            in_checkpoint[name] = Table(variable.table)
        elif variable.table:
            values[name] = Table.from_state_dict(variable.table, saved)
        elif saved is not None:
            values[name] = devices.current().hold(saved)
    if in_checkpoint:
        for name in model["table_files"]:
            _read_pieces(os.path.join(folder, name), in_checkpoint)
    return values | in_checkpoint


def _read_pieces(path: str, tables: dict[str, Table]) -> None:
    """Give tables the weights that one file of a fleet checkpoint has for them."""
    if not os.path.exists(path):
        raise Error(
            f"the model's sparse tables were in {path}, which is gone; "
            "copy the whole folder, and save no other checkpoint into it"
        )
    for piece in files.load(path, return_numpy=True):
        if piece["name"] in tables:
            table = tables[piece["name"]]
            table.seed = piece["seed"]
            if piece["start"]:
                table.start = piece["start"]
            table.write(piece["at"], piece["arrays"][:1])
