"""Does the same things to the agent's store and to PyTorch's own, and compares what happens."""

import os
import random
import threading
from datetime import timedelta

import psutil
from torch.distributed import TCPStore

BRIEFLY = timedelta(milliseconds=20)
KEYS = ["a", "b", "c", "", "é/ü", "k" * 3000]
COUNTERS = ["m", "n"]
QUEUES = ["p", "q"]


def random_call(chance):
    key, counter, queue = chance.choice(KEYS), chance.choice(COUNTERS), chance.choice(QUEUES)
    keys = chance.sample(KEYS, chance.randrange(1, 4))
    values = [b"", b"1", b"\0\xff", chance.randbytes(chance.choice([10, 2000, 200_000]))]
    value, other = chance.choices(values, k=2)
    return chance.choice(
        [
            ("set", key, value),
            ("append", key, value),
            ("compare_set", key, value, other),
            ("multi_set", keys, chance.choices(values, k=len(keys))),
            ("get", chance.choice([key, counter])),
            ("multi_get", keys),
            ("delete_key", chance.choice([key, key, counter, queue])),
            ("check", chance.choice([keys, [queue], []])),
            ("wait", chance.choice([keys, [queue]])),
            ("set", counter, chance.choice(["5", "-12", " 7", "3 apples"])),
            ("add", counter, chance.randrange(-(2**40), 2**40)),
            ("barrier", "alone", 1),
            ("num_keys",),
            ("list_keys",),
            ("queue_push", queue, value),
            ("queue_pop", queue, False),
            ("queue_len", queue),
        ]
    )


def result_of(store, name, *arguments):
    # A call that would wait is given little time, and one that would not is given plenty.
    store.set_timeout(timedelta(minutes=5))
    if name in ("get", "multi_get", "wait"):
        keys = arguments[0]
        if not store.check([keys] if name == "get" else keys):
            store.set_timeout(BRIEFLY)
    try:
        result = getattr(store, name)(*arguments)
    except RuntimeError as error:
        return type(error)
    if name == "list_keys":
        return sorted(result)
    return result


def result_when_woken(connect, waiting, waking):
    """Make one call in a thread, and then the call of another client that lets it return."""
    results = []
    waiter = connect()
    thread = threading.Thread(target=lambda: results.append(waiting(waiter)))
    thread.start()
    thread.join(0.05)
    assert not results
    waking(connect())
    thread.join()
    return results


ours = TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 1, True)
assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
theirs = TCPStore("127.0.0.1", 0, 1, True)

chance = random.Random(0)
for step in range(1500):
    call = random_call(chance)
    got, expected = result_of(ours, *call), result_of(theirs, *call)
    assert got == expected, f"step {step}: {call!r:.200} gave {got!r:.200}, not {expected!r:.200}"

for store in ours, theirs:
    store.set_timeout(timedelta(minutes=5))
for waiting, waking in [
    (lambda store: store.get("1"), lambda store: store.set("1", "x")),
    (lambda store: store.get("2"), lambda store: store.add("2", 3)),
    (lambda store: store.get("3"), lambda store: store.append("3", "x")),
    (lambda store: store.get("4"), lambda store: store.compare_set("4", "", "x")),
    (
        lambda store: store.multi_get(["5", "6"]),
        lambda store: store.multi_set(["6", "5"], ["x", "y"]),
    ),
    (lambda store: store.queue_pop("7"), lambda store: store.queue_push("7", "x")),
    (lambda store: store.barrier("8", 2), lambda store: store.barrier("8", 2)),
]:
    got = result_when_woken(ours.clone, waiting, waking)
    assert got == result_when_woken(theirs.clone, waiting, waking) != []

late = ("barrier", "late", 2, BRIEFLY)
assert result_of(ours, *late) == result_of(theirs, *late) is not None
assert ours.add("late", 0) == theirs.add("late", 0)
print("the same as PyTorch's server")
