"""Each of oarlock's parsers gets damaged input, which it must accept or refuse with a clear error.

The damage is random, but the seeds are fixed. Set FUZZ_ROUNDS to try more inputs.
"""

import contextlib
import os
import random
import socket
from typing import Any

import numpy as np
import pytest
from fake_members import FakeMembers
from harness import ROOT

import oarlock
from oarlock import train
from oarlock.env import devices, hostfile, slurm
from oarlock.env.nvidia import Gpu
from oarlock.env.settings import FLAGS
from oarlock.env.spec import make_spec
from oarlock.fleet import checkpoint
from oarlock.fleet.model import Model
from oarlock.fleet.shard import Shard
from oarlock.kernels.backends.tcp.compiled import CompiledTcp
from oarlock.kernels.backends.tcp.portable import PortableTcp
from oarlock.kernels.backends.tcp.schedule import HEADER
from oarlock.kernels.calls import Call
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub.state import HubState
from oarlock.rendezvous.store import messages as store
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import StoreState
from oarlock.train import static

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 2000))

# These are spliced into the samples: single bytes that mean something to a parser, and texts that
# are too long, too deep, or only look like numbers.
_SPECIAL_BYTES = b'[]():,-=@#.% \t\r\n\0\xff"{}'
_AWKWARD_TEXTS = "9" * 30, "9" * 5000, "-1", "²", "٣", "a" * 3000, "[" * 2000, "1e999"
SNIPPETS = [bytes([byte]) for byte in _SPECIAL_BYTES] + [text.encode() for text in _AWKWARD_TEXTS]

# An error with one of these phrases comes from Python itself, and would tell a user nothing.
PYTHONS_OWN_PHRASES = "invalid literal", "to unpack", "digits) for"

# These replace the fields of messages.
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**63,
    1.5,
    float("nan"),
    "",
    "x",
    b"",
    b"x",
    [],
    [[]],
    [None],
    {},
    {"a": 1},
]


def damaged(*samples, rounds=ROUNDS):
    """Yield copies of the samples, each with one to three random edits."""
    chance = random.Random(0)
    for _ in range(rounds):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            start = chance.randint(0, len(data))
            elsewhere = chance.randint(0, len(data))
            excerpt = data[elsewhere : elsewhere + 9]
            replacement = chance.choice(
                [b"", chance.randbytes(1), chance.choice(SNIPPETS), excerpt]
            )
            length = chance.choice([0, 1, 1, 4])
            data[start : start + length] = replacement
        yield bytes(data)


def damaged_text(*samples, rounds=ROUNDS):
    """Yield damaged texts that a command line or a variable could hold, so without zero bytes."""
    encoded = [sample.encode() for sample in samples]
    for data in damaged(*encoded, rounds=rounds):
        yield os.fsdecode(data.replace(b"\0", b""))


def confused(chance, value):
    """Return a copy of nested lists in which one part, at any depth, is replaced from `ODD`."""
    if not isinstance(value, list) or not value or chance.random() < 0.1:
        return chance.choice(ODD)
    at = chance.randrange(len(value))
    return [*value[:at], confused(chance, value[at]), *value[at + 1 :]]


def refusals(parse, inputs, errors=(ValueError,)):
    """Parse each input, and return how many were refused with one of `errors`.

    Any other exception is passed on, and so is an error without a message of oarlock's own.
    """
    count = 0
    for each in inputs:
        try:
            parse(each)
        except errors as error:
            count += 1
            text = str(error)
            if not text or any(phrase in text for phrase in PYTHONS_OWN_PHRASES):
                raise
    return count


def rewrite(path, data):
    """Replace a file. Overwriting it would be far slower, because ext4 then flushes it to disk."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)


def test_hostfiles(tmp_path):
    path = tmp_path / "hosts"

    def parse(data):
        rewrite(path, data)
        for host in hostfile.read_hostfile(str(path)):
            assert 0 < host.slots <= 1024

    samples = b"a slots=2 max_slots=4\nme@b:3 # c\n[::1]:2\n", "a\n".encode("utf-16")
    assert refusals(parse, damaged(*samples))


def test_node_lists():
    assert refusals(slurm.expand, damaged_text("a,b[001-003,007]x[1-2],c"))
    assert refusals(lambda text: slurm.tasks({"T": text}, "T"), damaged_text("2(x3),1"))


def test_device_lists():
    gpus = [Gpu("GPU-aa", ("MIG-cc",)), Gpu("GPU-ab")]
    for mask in damaged_text("0,1", "GPU-aa,GPU-ab", "MIG-cc"):
        assert len(devices.read_cuda_mask(mask, gpus)[0]) <= 3

    def parse(mask):
        devices.find(None, {"MLU_VISIBLE_DEVICES": mask}, 0)

    assert refusals(parse, damaged_text("0,1,0"))


@pytest.mark.parametrize(
    "sample", ["2", "1:2", "0,1", "0-1", "1.5m", "127.0.0.1:80,[::1]:81", "A=b"]
)
@pytest.mark.heavy_after(2)
def test_every_option(sample, monkeypatch, tmp_path):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    monkeypatch.chdir(tmp_path)
    flags = [(name, text) for text in damaged_text(sample, rounds=ROUNDS // 40) for name in FLAGS]
    assert refusals(lambda flag: make_spec([flag], None, {}, 2), flags, (ValueError, RuntimeError))


def plain(message):
    """Return a message as the nested lists that it travels as."""
    return protocol.decode(protocol.encode(message), Any)


def test_lists_of_ranks_in_their_short_form():
    sample = protocol.encode(store.LookUp(0, list(range(500))), compact=True)
    assert refusals(lambda data: protocol.decode(data, store.LookUp), damaged(sample))


def test_control_messages():
    sample = protocol.encode(store.Request(1, store.Barrier(0, "b", {1: b"x"}, [(0, 2, 1)])))
    assert refusals(lambda data: protocol.decode(data, store.Request), damaged(sample))


@pytest.mark.parametrize("relayed", [False, True])
def test_a_ranks_requests(relayed):
    operations = [
        store.Join("job", 0, 7),
        store.Set("k", b"v"),
        store.Add("n", 1),
        store.Get("k"),
        store.Barrier(None, "b", None, [(0, 1, 1)]),
        store.Barrier(0, "c", 1, [(0, 1, 1)], "host", store.Entry("address", 7)),
        store.LookUp(0, [0]),
        store.WatchExits(0, 0),
        store.GiveUp(0, "scope", "how", 7),
        store.Reached(0, "scope", 1),
        store.FindBehind(0, "scope", 1, [(0, 2, 1)]),
        store.FindMissing("b"),
        store.Ping(),
        store.Cancel(1, "b"),
        store.EndGeneration(1, "how"),
        store.Waiting("slow", "call", [1], 0.0, 1.0),
    ]
    chance = random.Random(0)
    answers = []

    def respond(requesters, answer):
        answers.extend(protocol.encode(answer) for _ in requesters)

    state = entrance = StoreState(2, "job", respond, lambda *_: 0.0)
    if relayed:

        def send(items):
            for operation, askers in items:
                for client, id, rank in askers:
                    state.handle(store.Requester(client, id, b"agent", rank), operation)

        def reply(requesters, answer):
            entrance.deliver([requester[:2] for requester in requesters], answer)

        entrance = Relay([0], respond, send, lambda callback: None)
        state = StoreState(2, "job", reply)
    entrance.handle(store.Requester(b"client", 1), operations[0])
    for id in range(5 * ROUNDS):
        odd = confused(chance, plain(chance.choice(operations)))
        try:
            operation = protocol.convert(odd, store.Operation)
        except protocol.Refusal:
            continue
        entrance.handle(store.Requester(b"client", id), operation)
    state.add_exit(store.RankExit(1, None, "left"))
    entrance.handle(store.Requester(b"client", 2), store.Add("fresh", 3))
    assert answers[-1] == protocol.encode(store.Done(3))


def test_an_agents_messages():
    """The hub may refuse a message. Any other exception would end every job that it serves."""
    host = hub.HostInfo("a", 0, [("127.0.0.1", 1)], [], (1, 2, 3), False, "127.0.0.1")
    join = hub.JoinJob("job", hub.JobSettings(1, 1, {"--nnodes": 1}), host)
    samples = [
        join,
        hub.WhoIsHere(),
        hub.StoreRequests([store.Relayed(store.Join("job", 0, 1), [(b"c", 1, 0)])]),
        hub.StoreRequests([store.Relayed(store.Barrier(0, "b", 1, []), [(b"c", 2, 0)])]),
        hub.StoreRequests([store.RankExit(0, None, "left")]),
        hub.Forward("leader", b"halt"),
        hub.Stopping(15, True),
        hub.Finished(),
        hub.EndRound(b"decision", 0, None),
        hub.Abort(b"failure"),
    ]
    chance = random.Random(0)
    sent = []
    state = HubState(lambda agents, message: sent.append(plain(message)), lambda: 0.0)

    def send(message):
        with contextlib.suppress(protocol.Refusal):
            state.handle(b"agent", protocol.convert(message, hub.ToHub))
        state.consider_next_round()
        state.send_news_if_due()

    for _ in range(2 * ROUNDS):
        if chance.randrange(2):
            send(plain(join))
        for _ in range(3):
            send(confused(chance, plain(chance.choice(samples))))
        send(plain(hub.Leave("left")))
    send(plain(join))
    assert sent[-1][0] == "RoundStarted"


@pytest.mark.parametrize("size", [2, 5])
def test_the_headers_of_tcp_collectives(size):
    """C and Python must make the same of whatever the peers send, and write only to the target."""
    call = Call("all_gather", ("", 0), np.dtype("u1"), (3,))

    def parse(make, streams):
        with contextlib.ExitStack() as stack:
            sockets = {}
            for peer, data in streams.items():
                sockets[peer], theirs = map(stack.enter_context, socket.socketpair())
                sockets[peer].setblocking(False)
                theirs.sendall(data)
            # All that will ever come is there already, so the first wait is hopeless.
            backend = make(FakeMembers(0, [range(size)], sockets, patience=0))
            stack.callback(backend.release)
            memory = np.zeros((size + 2, 3), "u1")
            try:
                agreed = backend.try_run(call, np.ones(3, "u1"), memory[1:-1])
            except oarlock.PeerLost:
                agreed = None
        assert not memory[[0, -1]].any()
        assert agreed is not False or not memory.any()
        return agreed, agreed and memory.tobytes()

    # With 5 ranks, rank 0 hears from these peers in its three rounds, and sends to the others.
    lengths = {2: {1: 3}, 5: {1: 3, 2: 6, 3: 0, 4: 3}}[size]
    whole = {peer: HEADER.pack(call.signature, n) + b"x" * n for peer, n in lengths.items()}
    outcomes = set()
    for peer, sample in whole.items():
        # The padding spares most inputs the wait for bytes that do not come.
        for data in damaged(sample + b"padding" * 2, rounds=ROUNDS // 20 // len(whole)):
            streams = whole | {peer: data}
            outcome = parse(CompiledTcp, streams)
            assert outcome == parse(PortableTcp, streams)
            outcomes.add(outcome[0])
    assert outcomes == {True, False, None}


@pytest.fixture
def model():
    """Return a parameter server's model with one dense parameter and one sparse table."""
    program = static.Program()
    model = Model()
    with static.program_guard(program, static.Program()):
        train.create_parameter([3], name="w")
        static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="t")
        model.add(program, train.optimizer.Adam(), {"w", "t"})
    return model


def test_checkpoint_files(tmp_path):
    sample = ROOT / "tests" / "data" / "format-1" / "plain.safetensors"
    whole = repr(train.load(sample, return_numpy=True))

    def parse(data):
        rewrite(tmp_path / "file", data)
        found = repr(train.load(tmp_path / "file", return_numpy=True))
        # A file that has lost both of these keys looks like another program's, and is not checked.
        if b'"oarlock_format"' in data or b'"tree"' in data:
            assert found == whole

    assert refusals(parse, damaged(sample.read_bytes()), (oarlock.Error,))


def test_the_list_of_a_servers_files(tmp_path, model):
    shard = Shard(model, 0, 1)
    folder = str(tmp_path / "tables")
    shard.step("t", 0.1, np.arange(2), np.ones((2, 2), "float32"))
    checkpoint.save(folder, model, True, lambda place: checkpoint.write_shard(shard, place))

    def parse(data):
        rewrite(tmp_path / "tables" / "tables.json", data)
        assert len(checkpoint.load(folder, shard, None, True).shard.sparse["t"]) == 2

    sample = (tmp_path / "tables" / "tables.json").read_bytes()
    assert refusals(parse, damaged(sample), (oarlock.Error,))
