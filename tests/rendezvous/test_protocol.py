"""Messages come back as they were sent, and nothing else gets past the decoder."""

import random
import signal
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgpack
import numpy as np
import pytest

from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.ranges import from_ranges, to_ranges


class Ping(NamedTuple):
    pass


class Point(NamedTuple):
    name: str
    place: tuple[int, float]


@dataclass
class Drawing:
    points: list[Point]
    labels: dict[int, bytes | None]
    last: Point | Ping | None
    style: Literal["thin", "bold"]


DRAWING = Drawing([Point("caf\udce9", (1, 2.5))], {3: b"x", 4: None}, Ping(), "bold")


def test_a_message_comes_back_with_its_types():
    decoded = protocol.decode(protocol.encode(DRAWING), Drawing | Ping)
    assert decoded == DRAWING
    assert (type(decoded.points[0]), type(decoded.last)) == (Point, Ping)


@pytest.mark.parametrize("text", ["café", "caf\udcc3\udca9", "\udcff", "half \ud83d", "\0"])
def test_any_text_arrives_unchanged(text):
    assert protocol.decode(protocol.encode(text), str) == text


def test_numbers_and_text_of_other_classes_travel_as_plain_ones():
    point = Point(np.str_("a"), (signal.SIGTERM, np.float64(0.5)))
    assert protocol.decode(protocol.encode(point), Point) == ("a", (15, 0.5))


@pytest.mark.parametrize(
    "fields",
    [
        ["Ping"],
        ["Point", "a"],
        ["Point", "a", [1, 2.0], 3],
        ["Point", b"a", [1, 2.0]],
        ["Point", "a", [True, 2.0]],
        ["Point", "a", [1.0, 2.0]],
        ["Drawing", [], {"3": None}, None, "bold"],
        ["Drawing", [], {}, ["Drawing"], "bold"],
        ["Drawing", [], {}, None, "dotted"],
        [["Point"]],
        None,
    ],
)
def test_anything_but_the_expected_types_is_refused(fields):
    with pytest.raises(protocol.Refusal, match="not in oarlock's protocol"):
        protocol.decode(msgpack.packb([protocol.VERSION, fields]), Point | Drawing)


def test_a_stream_may_be_cut_anywhere():
    chance = random.Random(0)
    sent = [DRAWING, Ping(), Point("", (0, 0.0))] * 20
    stream = b"".join(map(protocol.frame, sent))
    reader = protocol.FrameReader(Drawing | Ping | Point)
    received = []
    while stream:
        cut = chance.randint(1, 200)
        received += reader.feed(stream[:cut])
        stream = stream[cut:]
    assert received == sent


def test_any_list_of_ranks_survives_as_ranges():
    chance = random.Random(0)
    for _ in range(500):
        ranks = chance.sample(range(40), chance.randint(0, 40))
        assert from_ranges(to_ranges(ranks)) == sorted(ranks)


def test_a_regular_group_takes_one_range_however_large():
    assert to_ranges(range(3, 80_000, 8)) == [(3, 79_996, 8)]
