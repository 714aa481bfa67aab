"""Every parser of ours gets damaged input. It must answer, or refuse with one of its own errors."""

import contextlib
import os
import random
import socket
from typing import Any

import numpy as np
import pytest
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
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub.state import HubState
from oarlock.rendezvous.store import messages as store
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import StoreState
from oarlock.train import static

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 2000))
SNIPPETS = [
    *(bytes([byte]) for byte in b'[]():,-=@#.% \t\r\n\0\xff"{}'),
    *(
        text.encode()
        for text in ("9" * 30, "9" * 5000, "-1", "²", "٣", "a" * 3000, "[" * 2000, "1e999")
    ),
]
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
    chance = random.Random(0)
    for _ in range(rounds):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            start, other = (chance.randint(0, len(data)) for _ in range(2))
            pieces = [b"", chance.randbytes(1), chance.choice(SNIPPETS), data[other : other + 9]]
            data[start : start + chance.choice([0, 1, 1, 4])] = chance.choice(pieces)
        yield bytes(data)


def damaged_text(*samples, rounds=ROUNDS):
    """As from a command line or a variable, which cannot hold a zero byte."""
    encoded = (sample.encode() for sample in samples)
    return (os.fsdecode(data.replace(b"\0", b"")) for data in damaged(*encoded, rounds=rounds))


def confused(chance, value):
    """With one part of it, at any depth, of the wrong kind."""
    if not isinstance(value, list) or not value or chance.random() < 0.1:
        return chance.choice(ODD)
    at = chance.randrange(len(value))
    return [*value[:at], confused(chance, value[at]), *value[at + 1 :]]


def refusals(parse, inputs, errors=(ValueError,)):
    """Python's own messages would tell a user nothing."""
    count = 0
    for each in inputs:
        try:
            parse(each)
        except errors as error:
            count += 1
            text = str(error)
            if not text or any(s in text for s in ("invalid literal", "to unpack", "digits) for")):
                raise
    return count


def test_hostfiles(tmp_path):
    def parse(data):
        (tmp_path / "hosts").write_bytes(data)
        assert all(
            0 < host.slots <= 1024 for host in hostfile.read_hostfile(str(tmp_path / "hosts"))
        )

    assert refusals(
        parse, damaged(b"a slots=2 max_slots=4\nme@b:3 # c\n[::1]:2\n", "a\n".encode("utf-16"))
    )


def test_node_lists():
    assert refusals(slurm.expand, damaged_text("a,b[001-003,007]x[1-2],c"))
    assert refusals(lambda text: slurm.tasks({"T": text}, "T"), damaged_text("2(x3),1"))


def test_device_lists():
    gpus = [Gpu("GPU-aa", ("MIG-cc",)), Gpu("GPU-ab")]
    for mask in damaged_text("0,1", "GPU-aa,GPU-ab", "MIG-cc"):
        assert len(devices.read_cuda_mask(mask, gpus)[0]) <= 3
    assert refusals(
        lambda mask: devices.find(None, {"MLU_VISIBLE_DEVICES": mask}, 0), damaged_text("0,1,0")
    )


@pytest.mark.parametrize(
    "sample", ["2", "1:2", "0,1", "0-1", "1.5m", "127.0.0.1:80,[::1]:81", "A=b"]
)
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
        store.WatchExits(0, 0),
        store.GiveUp(0, "scope", "how", 7),
        store.Reached(0, "scope", 1),
        store.FindBehind(0, "scope", 1, [(0, 2, 1)]),
        store.FindMissing("b"),
        store.Cancel(1, "b"),
        store.EndGeneration(1, "how"),
        store.Waiting("slow", "call", [1], 0.0, 1.0),
    ]
    chance, answers = random.Random(0), []

    def respond(requesters, answer):
        answers.extend(protocol.encode(answer) for _ in requesters)

    state = entrance = StoreState(2, "job", respond, lambda *_: 0.0)
    if relayed:
        entrance = Relay(respond, lambda *_: 0.0, lambda *request: state.handle(*request), None)
        state = StoreState(2, "job", entrance.deliver)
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
        hub.StoreRequest(b"c", 1, store.Join("job", 0, 1)),
        store.RankExit(0, None, "left"),
        hub.Forward("leader", b"halt"),
        hub.Stopping(15, True),
        hub.Finished(),
        hub.EndRound(b"decision", 0, None),
        hub.Abort(b"failure"),
    ]
    chance, sent = random.Random(0), []
    state = HubState(lambda agents, message: sent.append(plain(message)), lambda: 0.0)

    def send(message):
        with contextlib.suppress(protocol.Refusal):
            state.handle(b"agent", protocol.convert(message, hub.ToHub))
        state.consider_next_round()

    for _ in range(2 * ROUNDS):
        if chance.randrange(2):
            send(plain(join))
        for _ in range(3):
            send(confused(chance, plain(chance.choice(samples))))
        send(plain(hub.Leave("left")))
    send(plain(join))
    assert sent[-1][0] == "RoundStarted"


@pytest.fixture
def model():
    with static.program_guard(program := static.Program(), static.Program()):
        train.create_parameter([3], name="w")
        static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="t")
        (model := Model()).add(program, train.optimizer.Adam(), {"w", "t"})
    return model


def test_checkpoint_files(tmp_path):
    sample = ROOT / "tests" / "data" / "format-1" / "plain.safetensors"
    whole = repr(train.load(sample, return_numpy=True))

    def parse(data):
        (tmp_path / "file").write_bytes(data)
        found = repr(train.load(tmp_path / "file", return_numpy=True))
        # With neither mark, it is some other program's safetensors file.
        assert found == whole or not (b'"oarlock_format"' in data or b'"tree"' in data)

    assert refusals(parse, damaged(sample.read_bytes()), (oarlock.Error,))


def test_the_list_of_a_servers_files(tmp_path, model):
    shard, folder = Shard(model, 0, 1), str(tmp_path / "tables")
    shard.step("t", 0.1, np.arange(2), np.ones((2, 2), "float32"))
    checkpoint.save(folder, model, True, lambda place: checkpoint.write_shard(shard, place))

    def parse(data):
        (tmp_path / "tables" / "tables.json").write_bytes(data)
        assert len(checkpoint.load(folder, shard, None, True).shard.sparse["t"]) == 2

    sample = (tmp_path / "tables" / "tables.json").read_bytes()
    assert refusals(parse, damaged(sample), (oarlock.Error,))
