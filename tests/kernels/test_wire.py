"""The wires, in one process: damaged bytes on sockets, and arenas among threads that play ranks."""

import itertools
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from test_fuzz import damaged

from oarlock import linux
from oarlock.kernels import message_notes
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.wire import FIELDS, LONGEST_NOTE, PythonWire
from oarlock.kernels.calls import Call
from oarlock.kernels.p2p_shortcuts import DTYPE_NAMES

MIB = 1 << 20


def head_of(length, note=b"", tag=0):
    return FIELDS.pack(0, tag, length, len(note)) + note


def message_of(x, tag=0):
    note = message_notes.write(Call("send", ("job.py", 1), x.dtype, x.shape))
    return head_of(x.nbytes, note, tag) + x.tobytes()


SAMPLES = (
    message_of(np.arange(3.0)) * 2,
    message_of(np.ones((2, 2), "i2"), tag=-1) + message_of(np.arange(3.0)),
    head_of(0, bytes(300)) + head_of(5, bytes(LONGEST_NOTE)) + b"12345",
)


def fed_with(wire, data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    ours.setblocking(False)
    wire.attach(1, False, ours)
    return ours


def read_all(wire, data):
    """Return the whole messages in these bytes, and the header of any that is cut short."""
    found = []
    left = len(data)
    with fed_with(wire, data):
        while header := wire.peek(1):
            _, _, length, note = header
            left -= FIELDS.size + len(note) + length
            if left < 0:
                return found, header
            head, body = bytearray(FIELDS.size + len(note)), bytearray(length)
            assert wire.move(1, False, head, body, 0) == len(head) + length
            found.append(bytes(head + body))
    return found, None


def test_both_wires_make_the_same_of_damaged_messages():
    counts = set()
    for data in damaged(*SAMPLES):
        messages, cut_short = read_all(_native.Wire(2), data)
        assert (messages, cut_short) == read_all(PythonWire(), data)
        assert data.startswith(b"".join(messages))
        counts.add(len(messages))
    assert counts >= {0, 1, 2}


def test_the_shortcut_takes_a_damaged_message_only_if_it_still_fits():
    outcomes = set()

    def finish(*_):
        raise EOFError

    owner = SimpleNamespace(finish=finish, break_off=lambda *_: None)
    layout = message_notes.layout_of(np.dtype(float), (3,))
    # A message that is cut short costs a tick, so each sample is followed by more bytes.
    for data in damaged(*SAMPLES[:2]):
        wire, x = _native.Wire(2), np.zeros(3)
        general = None, lambda *_: "passed on"
        messenger = _native.Messenger(
            wire, 0, owner, np.ndarray, DTYPE_NAMES, *general, set(), {}, {}, {}, {}
        )
        with fed_with(wire, data + bytes(LONGEST_NOTE + 100)):
            wire.allow_direct(1, False, 1, None)
            was_taken = messenger.recv(x, 1) is x
        context, tag, length, note_length = FIELDS.unpack_from(data)
        rest = data[FIELDS.size :] + bytes(LONGEST_NOTE + 100)
        fits = (context, tag, length) == (0, 0, 24) and rest[:note_length].startswith(layout)
        assert was_taken == (fits and note_length <= LONGEST_NOTE)
        assert x.tobytes() == (rest[note_length:][:24] if was_taken else bytes(24))
        outcomes.add(was_taken)
    assert outcomes == {False, True}


class Host:
    """Some wires that share arenas."""

    def __init__(self, size):
        self.file = linux.anonymous_memory(_native.arenas_size(size), reserve=False)
        self.wires = [_native.Wire(size) for _ in range(size)]
        for rank, wire in enumerate(self.wires):
            wire.share(self.file, 0, tuple(range(size)), rank, True)
        self.pairs = list(itertools.permutations(range(size), 2))

    def memory(self):
        return os.fstat(self.file).st_blocks * 512

    def send(self, src, dst, data, note=b"", may_wait=True):
        head, done = head_of(len(data), note), 0
        while done < len(head) + len(data):
            done = self.wires[src].move(dst, True, head, data, done)
            assert may_wait or done == len(head) + len(data)

    def recv(self, src, dst, offset=0):
        wire = self.wires[dst]
        while not (header := wire.peek(src)):
            wire.wait([src])
        _, _, length, note = header
        head, done = bytearray(FIELDS.size + len(note)), 0
        data = np.empty(offset + length, np.uint8)[offset:].data
        while done < len(head) + length:
            done = wire.move(src, False, head, data, done)
        return note, data.tobytes()


@pytest.fixture
def host():
    hosts = []
    yield lambda size: hosts.append(Host(size)) or hosts[-1]
    for each in hosts:
        os.close(each.file)


@pytest.mark.heavy
def test_random_messages_arrive_whole_and_in_order(host):
    chance, host = random.Random(1), host(4)
    noise = memoryview(chance.randbytes(5 * MIB))
    lengths = 0, 1, 392, 393, 17_000, 17_400, 70_000, 300_000, 4 * MIB + 1
    plans = {}
    for pair in host.pairs:
        starts = [chance.randrange(4096) for _ in range(60)]
        chosen = chance.choices(lengths, [9, 9, 9, 9, 5, 5, 3, 2, 1], k=len(starts))
        notes = chance.choices([0, 24, 1000, LONGEST_NOTE], [3, 3, 3, 1], k=len(starts))
        plans[pair] = [
            (bytes(noise[:note]), noise[start:][:length])
            for start, length, note in zip(starts, chosen, notes, strict=True)
        ]

    def send(pair):
        for note, data in plans[pair]:
            host.send(*pair, data, note)

    def receive(dst):  # It leaves the later senders waiting, so that their arenas run out.
        for src in set(range(4)) - {dst}:
            for number, (note, data) in enumerate(plans[src, dst]):
                assert host.recv(src, dst, offset=number) == (note, bytes(data))

    with ThreadPoolExecutor(16) as threads:
        tasks = [threads.submit(send, pair) for pair in host.pairs]
        for task in [threads.submit(receive, dst) for dst in range(4)] + tasks:
            task.result()


def test_a_message_that_is_long_enough_for_a_single_copy_arrives_whole(host):
    ranks, data = host(2), random.Random(3).randbytes(MIB + 1) * 17
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(ranks.send, 0, 1, data)
        assert ranks.recv(0, 1, offset=100)[1] == data
        sending.result()


def test_memory_grows_only_with_the_number_of_ranks(host):
    by_size = {}
    for size in 4, 32:
        ranks = host(size)
        for src, dst in ranks.pairs:
            ranks.send(src, dst, bytes(20_000))
        for src, dst in ranks.pairs:
            ranks.recv(src, dst)
        by_size[size] = ranks.memory() / size
    assert by_size[32] <= by_size[4] < 2.5 * MIB


def test_a_sender_buffers_what_it_promises_for_every_receiver_and_then_frees_it(host):
    ranks = host(12)
    ranks.send(0, 1, b"")
    ranks.recv(0, 1)
    before = ranks.memory()
    for lengths in [64 << 10], [2 << 10] * 32, [1] * 29 + [21_000] * 3, [1] * 32:
        messages = [bytes([number]) * length for number, length in enumerate(lengths)]
        for dst, data in itertools.product(range(1, 12), messages):
            ranks.send(0, dst, data, bytes(1000), may_wait=False)
        assert ranks.memory() > before  # The arena alone cannot hold them.
        for dst in range(11, 0, -1):
            assert [ranks.recv(0, dst)[1] for _ in messages] == messages
        assert ranks.memory() == before


def test_buffering_again_and_again_does_not_make_the_file_grow(host):
    ranks, sizes = host(12), set()
    for _ in range(5):
        for dst in range(1, 12):
            for _ in range(32):
                ranks.send(0, dst, bytes(2000), may_wait=False)
        for dst in range(1, 12):
            for _ in range(32):
                ranks.recv(0, dst)
        sizes.add(os.fstat(ranks.file).st_size)
    assert len(sizes) == 1
    assert sizes.pop() > _native.arenas_size(12)


def test_receivers_that_read_nothing_hold_up_no_other(host):
    ranks, data = host(60), random.Random(2).randbytes(2 * MIB)
    for dst in range(2, 60):
        assert 0 < ranks.wires[0].move(dst, True, head_of(len(data)), data, 0) < len(data)
    assert ranks.memory() < 3.5 * MIB
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(ranks.send, 0, 1, data)
        assert ranks.recv(0, 1)[1] == data
        sending.result()
