"""Reads made-up records of NCCL, which needs GPUs. They follow what PyTorch's source writes."""

import gc
import json
import pickle
from types import SimpleNamespace

import pytest

from oarlock.launcher.bootstrap import _oarlock_flight_recorder as flight_recorder


def entry(name, number, state="completed", is_p2p=False):
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "op_id": number,
        "is_p2p": is_p2p,
        "state": state,
        "retired": False,
        "time_created_ns": 0,
        "input_dtypes": ["Float"],
        "output_dtypes": ["Float"],
        "input_sizes": [[4]],
        "output_sizes": [[4]],
    }


@pytest.fixture
def recorder_of(monkeypatch):
    """Return a function that makes a recorder from entries and from the group's two counters."""
    monkeypatch.setattr(flight_recorder, "_allow_queries_during_capture", lambda: None)

    def make(entries, enqueued, completed):
        counters = {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
        numbered = [each | {"record_id": index} for index, each in enumerate(entries)]
        c10d = SimpleNamespace(
            _dump_nccl_trace=lambda *_: pickle.dumps({"entries": numbered}),
            _dump_nccl_trace_json=lambda *_: json.dumps({"pg_status": {"0": counters}}),
        )
        groups = SimpleNamespace(find=lambda name, when: ("world", []))
        return flight_recorder._Recorder(c10d, "nccl", groups)

    return make


def test_coalesced_calls_count_once_and_end_with_their_batch(recorder_of):
    entries = [
        entry("_broadcast_oop", 1, "scheduled"),
        entry("_broadcast_oop", 1, "scheduled"),
        entry("coalesced", 1),
        entry("send 0->1", 1, is_p2p=True),
        entry("all_reduce", 2, "started"),
    ]
    recorder = recorder_of(entries, "2", "1")
    assert [call[1] for call in recorder.read()] == [1, 2]
    assert [call[1] for call in recorder.unfinished] == [2]
    assert recorder.has_messages
    assert recorder.read() == []


def test_the_first_call_counts_even_if_its_number_is_zero(recorder_of):
    assert recorder_of([entry("all_reduce", 1, "started")], "0", "-1").count() == (1, 0)


def test_calls_that_nothing_counts_or_ends_are_not_taken_for_a_hang(recorder_of):
    """That is how it is with TORCH_NCCL_BLOCKING_WAIT, where PyTorch runs no watchdog."""
    recorder = recorder_of([entry("all_reduce", 1, "scheduled")], "-1", "-1")
    assert (recorder.read(), recorder.unfinished) == ([], [])


def test_a_record_that_cannot_be_read_leaves_the_garbage_collector_on():
    with pytest.raises(pickle.UnpicklingError):
        flight_recorder._unpickle_without_collector(b"\xff")
    assert gc.isenabled()
