"""The messages between a trainer and a parameter server, and the limits on them.

A trainer sends a Request, and gets one Reply with the same id. Arrays follow either message as raw
ZeroMQ frames. Both sides have the model, so a frame needs no description of its dtype or shape.
"""

from typing import NamedTuple

from oarlock.train.sparse.table import Kind

MAX_IDS = 1 << 24  # of one table, in one request
MAX_ARRAY = 1 << 30  # bytes of one array, in one request or reply
MAX_FRAME = MAX_ARRAY + 1024  # CURVE makes a frame a little longer than its array.


class Hello(NamedTuple):
    """The first request on every connection. It is answered with Welcome."""

    trainer: int
    server: int  # This is the index of the server that the trainer believes it has reached.
    config: list[str]  # These are the lines of the trainer's TrainingConfig.


class Welcome(NamedTuple):
    needs_first_values: bool  # This is true if no checkpoint has filled some of the tables.
    save_id: str  # This names the save that the server has loaded. It is empty if there is none.


class SetFirstValues(NamedTuple):
    """Give trainer 0's initial values to the tables that no checkpoint has filled.

    One frame follows for each of the server's dense blocks.
    """

    seeds: list[int]  # There is one seed for each sparse table.


class Fetch(NamedTuple):
    """Ask for all dense blocks. The answer is DenseValues, once the server has first values."""


class Pull(NamedTuple):
    """Ask for rows of a sparse table. A frame of sorted, distinct ids follows."""

    table: str


class Rows(NamedTuple):
    """The answer to a Pull. A frame with the rows follows."""


class Push(NamedTuple):
    """Give one step's gradients, or in geo mode the changes since the last push.

    Frames follow in the order of `rates`: the values for a dense block, and the ids and then the
    values for a sparse table. The answer is DenseValues, once the server has applied the push.
    """

    samples: int  # This is the batch's size, by which sync mode weights the gradients.
    rates: dict[str, float]  # Each table in the push has its learning rate here.


class Barrier(NamedTuple):
    """Wait for all trainers that have not left. The answer is DenseValues."""


class DenseValues(NamedTuple):
    """The current values of some dense blocks. One frame follows for each name."""

    names: list[str]


class FindMissing(NamedTuple):
    """Ask which trainers the sender's open request is waiting for. The answer is Missing."""


class Missing(NamedTuple):
    trainers: list[int]


class Save(NamedTuple):
    """Have the server write its shard into a folder that exists. The answer is Saved."""

    subfolder: str


class Saved(NamedTuple):
    files: list[str]


class PrepareLoad(NamedTuple):
    """Have the server read a checkpoint, and keep it aside until FinishLoad."""

    folder: str


class FinishLoad(NamedTuple):
    """Use the prepared checkpoint or drop it. A trainer commits only if all servers read it."""

    commit: bool


class Leave(NamedTuple):
    """Say that the trainer has finished, so that nobody waits for it."""


class Done(NamedTuple):
    """The answer to a request that has no result."""


class Refused(NamedTuple):
    reason: str


Operation = (
    Hello
    | SetFirstValues
    | Fetch
    | Pull
    | Push
    | Barrier
    | FindMissing
    | Save
    | PrepareLoad
    | FinishLoad
    | Leave
)
Answer = Welcome | Rows | DenseValues | Missing | Saved | Done | Refused


class Request(NamedTuple):
    id: int
    operation: Operation


class Reply(NamedTuple):
    id: int  # This is 0 if the server could not even read the request.
    answer: Answer


def check_id_count(table: str, kind: Kind, count: int) -> None:
    """Raise ValueError if so many ids of a table, or their rows, do not fit into one message."""
    limit = min(MAX_IDS, MAX_ARRAY // (kind.width * kind.dtype.itemsize))
    if count > limit:
        raise ValueError(
            f"{count:,} ids of {table} are more than the {limit:,} that a server takes at once; "
            "use a smaller batch, or more servers"
        )
