"""Checks datasets and their readers in one process: what they read, and how they fail and end."""

import gzip
import io
import os
import re
import shlex
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import wait_until

import oarlock
from oarlock import fleet, train
from oarlock.fleet.data import readers, slots
from oarlock.graph.program import unique_name_guard
from oarlock.train import static


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "_CHUNK_LINES", 4)
    guard = static.program_guard(static.Program(), static.Program())
    with guard, static.scope_guard(static.Scope()), unique_name_guard():
        yield


def inputs():
    return [static.data("id", [-1, 1], "int64"), static.data("x", [-1, 2])]


def write(name, ids):
    Path(name).write_text("".join(f"1 {id} 2 {id}.5 -1e-2\n" for id in ids))
    return name


def make(files, kind=fleet.QueueDataset, **settings):
    dataset = kind()
    dataset.init(use_var=inputs(), **settings)
    dataset.set_filelist(files)
    return dataset


def batches(dataset):
    return [feed["id"][:, 0].tolist() for feed in dataset._feeds(0)]


def test_each_sample_comes_once_and_in_a_fixed_order():
    files = [write("a", range(6)), write("b", range(10, 19)), write("empty", []), write("c", [7])]
    expected = [[0, 1, 2, 3, 10], [11, 12, 13, 4, 5], [14, 15, 16, 17, 18], [7]]
    dataset = make(files, batch_size=5, thread_num=2)
    assert batches(dataset) == batches(dataset) == expected
    assert batches(make([])) == []


def test_a_reader_that_is_far_ahead_waits_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(readers, "_BYTES_AHEAD", 1)
    assert batches(make([write("a", range(50))], batch_size=99)) == [list(range(50))]


@pytest.mark.parametrize("ids", [[2**64 - 1, 5], [-1, 5], [-(2**63), 2**63 + 1, 2**63 - 1]])
def test_an_id_keeps_its_64_bits(ids):
    assert batches(make([write("a", ids)], batch_size=3)) == [
        [(id + 2**63) % 2**64 - 2**63 for id in ids]
    ]


@pytest.mark.parametrize("is_old_numpy", [False, True])
def test_both_parsers_agree(monkeypatch, is_old_numpy):
    monkeypatch.setattr(slots, "_NUMPY_ROUNDS_IDS", is_old_numpy)
    layout = [slots.Slot("ins_id", object, ()), *map(slots.slot_for, inputs())]
    layout.append(slots.slot_for(static.data("grid", [-1, 2, 2], "float64")))
    layout.append(slots.slot_for(static.data("flat", [-1], "int64")))
    lines = [
        "1 é#1 1 7 2 0.1 3 4 1 2 3 4e0 1 9\r\n",
        "\n",
        " 1 b  1\t8 2 inf -0 4 5 6 7 8 1 9\x023",
    ]
    lines = [line.encode() for line in lines]
    quick = slots._parse_at_once(lines, layout, np.uint64)
    assert (quick == slots._parse_one_by_one(lines, layout)).all()
    assert quick["ins_id"].tolist() == ["é#1", "b"]
    assert quick["grid"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 7", "the sample ends before the slot 'x'"),
        ("1 7 2 0.5", "the sample ends within the slot 'x'"),
        ("1 7 2 1 2 3", "the sample goes on after its last slot, 'x'"),
        ("2 7 8 1 0.5", "the slot 'id' has 2 values, but its variable takes 1"),
        ("1 7 1 1 2", "the slot 'x' has 1 value, but its variable takes 2"),
        ("1 7.5 2 1 2", "the slot 'id' takes int64, not '7.5'"),
        ("1 7 2 1 \udcff", "the slot 'x' takes float32, not"),
        (f"1 {2**64} 2 1 2", f"the slot 'id' takes int64, not '{2**64}'"),
        ("click:1", "the slot 'id' must begin with a count, not 'click:1'"),
    ],
)
def test_a_malformed_line_is_named(line, reason):
    text = "1 1 2 0 0\n" * 5 + f"\n{line}\n1 1 2 0 0\n"
    Path("bad").write_text(text, errors="surrogateescape")
    with pytest.raises(oarlock.Error, match=f"^bad, line 7: {reason}"):
        batches(make([write("good", range(9)), "bad"], thread_num=2))


def test_another_commands_lines_are_not_taken_for_the_files():
    with pytest.raises(oarlock.Error, match="a, line 2 of the pipe command's output: "):
        batches(make([write("a", range(3))], pipe_command="tail -1; echo oops"))


@pytest.mark.parametrize("name", ["-a b'$x;*\n:é\udcff", "-a b'$x;*.gz"])
def test_a_file_may_come_from_windows_and_have_any_name(name):
    data = "1 7 2 0 0\r\n\r\n1 8 2 0 0".encode("utf-8-sig")
    if name.endswith(".gz"):
        data = gzip.compress(data)
    Path(name).write_bytes(data)
    assert batches(make([name])) == [[7], [8]]


@pytest.mark.parametrize("command", ["cat", "cat -"])
def test_the_bytes_of_a_binary_file_are_not_taken_for_a_line_number(command):
    Path("a").write_bytes(b"x\x02junk")
    with pytest.raises(oarlock.Error, match=r"^a, line 1\b"):
        batches(make(["a"], pipe_command=command))


def test_a_command_may_stop_early_in_a_compressed_file():
    Path("a.gz").write_bytes(gzip.compress(b"1 7 2 0 0\n" * 100_000))
    assert batches(make(["a.gz"], pipe_command="head -2")) == [[7], [7]]
    with pytest.raises(oarlock.Error, match="The file is unpacked for the command"):
        batches(make(["a.gz"], pipe_command="gzip -dc"))


def test_a_compressed_file_is_unpacked_and_a_cut_one_fails():
    data = gzip.compress(Path(write("a", range(9))).read_bytes())
    Path("a.gz").write_bytes(data)
    assert batches(make(["a.gz"], batch_size=9)) == [list(range(9))]
    Path("a.gz").write_bytes(data[:-9])
    with pytest.raises(oarlock.Error, match=r"exited with code 1 on a\.gz: gzip"):
        batches(make(["a.gz"]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cat; printf '1 '; echo no luck >&2; exit 3", "exited with code 3 on a: no luck"),
        ("cat; kill -9 $$", "was killed by signal 9 on a"),
        ("false | cat", "exited with code 1 on a"),
        ("no-such-program", "exited with code 127 on a: .*not found"),
    ],
)
def test_a_reader_that_fails_gives_its_error(command, message):
    with pytest.raises(oarlock.Error, match=f"the pipe command {message}"):
        batches(make([write("a", range(7))], pipe_command=command))


def assert_ended(pid_file):
    def has_ended():
        try:
            return psutil.Process(int(Path(pid_file).read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the reader's end")


def test_a_failure_is_raised_while_another_reader_hangs_and_ends_that_one():
    os.mkfifo("started")
    Path("hang").write_text("sleep 600 & echo $! > pid; echo > started; wait")
    Path("fail").write_text("read line < started; exit 4")
    with pytest.raises(oarlock.Error, match="code 4 on fail"):
        batches(make(["hang", "fail"], pipe_command="sh", thread_num=2))
    assert_ended("pid")


def test_a_failed_step_ends_the_readers_and_leaves_no_descriptor():
    train.nn.Embedding(3, 2, sparse=True)(inputs()[0])
    executor = static.Executor()
    executor.run(static.default_startup_program())
    dataset = make([write("a", range(9))], pipe_command="sleep 600 & echo $! > pid; cat; wait")
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(ValueError, match="the id 3"):
        executor.train_from_dataset(dataset=dataset)
    assert_ended("pid")
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.heavy_after(1)
def test_no_reader_outlives_a_trainer_that_has_no_launcher(sandbox, number):
    job = sandbox.python("""
        from oarlock import fleet
        from oarlock.train import static
        dataset = fleet.QueueDataset()
        # The line on stderr is passed on only once the trainer has set the reader up.
        command = "sleep 600 | { echo started >&2; cat; }"
        dataset.init(use_var=[static.data("x", [-1])], pipe_command=command)
        dataset.set_filelist([__file__])
        static.Executor().train_from_dataset(dataset=dataset)
    """)
    job.expect("started")
    job.signal(number)
    job.finish()
    assert not sandbox.survivors(within=60)


def test_training_equals_a_loop_of_runs_and_prints_as_paddle_does(capsys):
    ids, x = inputs()
    loss = (static.fc(x, 1) - ids).square().mean()
    train.optimizer.SGD(0.001).minimize(loss)
    executor = static.Executor()
    executor.run(static.default_startup_program())
    scope = static.Scope({name: array.copy() for name, array in static.global_scope().items()})
    dataset = make([write("a", range(9))], batch_size=2)
    losses = [executor.run(None, feed, loss, scope=scope)[0] for feed in dataset._feeds(0)]

    executor.train_from_dataset(None, dataset, None, 3, True, [loss, ids], ["cost", "ids"], 2)
    executor.infer_from_dataset(dataset=dataset)  # This must change nothing.
    for name, array in scope.items():
        np.testing.assert_array_equal(static.global_scope()[name], array)
    *printed, summary = capsys.readouterr().out.splitlines()
    assert [re.sub(r"^time: \[[\d :-]{19}\], ", "", line) for line in printed] == [
        f"batch: [2], cost[1]:[{losses[1]:g}], ids[2]:[2 3]",
        f"batch: [4], cost[1]:[{losses[3]:g}], ids[2]:[6 7]",
    ]
    assert re.fullmatch(r"9 samples in [\d.]+ s, [\d.]+ s waiting for data", summary)


def test_samples_in_memory_need_no_files_and_can_be_shuffled():
    dataset = make([write("a", range(20))], fleet.InMemoryDataset, batch_size=99)
    with pytest.raises(oarlock.Error, match="load_into_memory"):
        batches(dataset)
    dataset.load_into_memory()
    dataset.set_filelist([write("a", range(20, 30))])
    dataset.preload_into_memory()
    dataset.wait_preload_done()
    os.remove("a")
    assert batches(dataset) == [list(range(30))]
    dataset.local_shuffle()
    (feed,) = dataset._feeds(0)
    assert feed["id"][:, 0].tolist() != sorted(feed["id"][:, 0]) == list(range(30))
    np.testing.assert_array_equal(feed["x"][:, 0], feed["id"][:, 0] + 0.5)
    assert dataset.get_memory_data_size() == 30
    dataset.release_memory()
    assert dataset.get_memory_data_size() == 0


def test_the_labels_of_samples_reach_a_dump():
    fleet.init()
    strategy = fleet.DistributedStrategy()
    strategy.trainer_desc_configs = {"dump_fields_path": "dumps", "dump_fields": ["x"]}
    loss = static.fc(inputs()[1], 1).mean()
    fleet.distributed_optimizer(train.optimizer.SGD(), strategy).minimize(loss)
    Path("a").write_text("1 first 1 note 1 7 2 1 2\n")
    executor = static.Executor()
    executor.run(static.default_startup_program())
    executor.infer_from_dataset(dataset=make(["a"], parse_ins_id=True, parse_content=True))
    assert Path("dumps/part-000-00000").read_text() == "first\tnote\tx:2,1.0,2.0\n"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make([], batchsize=2), TypeError, "batch_size"),
        (lambda: make([], thread_num=0), ValueError, "at least 1"),
        (lambda: make([], fs_name="hdfs://a"), ValueError, "does not provide fs_name"),
        (lambda: make("file"), TypeError, "a list of files"),
        (lambda: batches(make(["missing"])), FileNotFoundError, "'missing'"),
        (lambda: batches(fleet.QueueDataset()), oarlock.Error, "use_var"),
        (lambda: make([]).init(use_var=[static.data("y", [-1, -1])]), ValueError, "fixed lengths"),
        (lambda: static.Executor().train_from_dataset(), TypeError, "QueueDataset"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Pairs(fleet.MultiSlotDataGenerator):
    def generate_sample(self, line):
        return lambda: [None, zip(["id", "x"], [[int(line)], [0.1, np.float32(2)]], strict=True)]


def test_a_generator_alone_prints_the_plain_format(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("7\n8\n"))
    Pairs().run_from_stdin()
    assert capsys.readouterr().out == "1 7 2 0.1 2.0\n1 8 2 0.1 2.0\n"


def test_a_generator_gets_every_line_without_the_marks_of_windows(monkeypatch):
    lines = []

    class Keeping(fleet.MultiSlotDataGenerator):
        def generate_sample(self, line):
            lines.append(line)
            return list

    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa\r\n\r\nb\rc"))
    Keeping().run_from_stdin()
    assert lines == ["a\n", "\n", "b\rc"]


def test_a_generator_gets_its_batches(monkeypatch, capsys):
    class Reversing(Pairs):
        def generate_batch(self, samples):
            return lambda: reversed(samples)

    generator = Reversing()
    generator.set_batch(2)
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n2\n3\n4\n5\n"))
    generator.run_from_stdin()
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == list("21435")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[('a', [1])]\n[('b', [1])]\n", r"line 2: ValueError: the sample has the slots \('b',\)"),
        (b"None\n[('a', [])]\n", "line 2: ValueError: the slot 'a' is empty"),
        (b"[('a', 1)]\n", "line 1: TypeError: a sample is like"),
        (b"None\n" * 3000 + b"\xff\n", "line 3001: UnicodeDecodeError"),
    ],
    ids=["names", "empty", "number", "encoding"],
)
def test_a_generator_names_the_line_of_a_bad_sample(monkeypatch, data, message):
    class Literal(fleet.MultiSlotDataGenerator):
        def generate_sample(self, line):
            return lambda: [eval(line)]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
    with pytest.raises(oarlock.Error, match=f"the input, {message}"):
        Literal().run_from_stdin()


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("last_line", "after", "message"),
    [
        ("3", "", "^raw, line 4: the slot 'x' has 3 values"),
        ("two", "", "on raw: .*raw, line 4: ValueError: invalid literal"),
        ("3", "| grep -v ' 3 '; echo end", "line 3 of the pipe command's output"),
    ],
)
def test_a_generators_samples_are_traced_to_the_files_lines(last_line, after, message):
    source = """
        from oarlock import fleet
        class Reader(fleet.MultiSlotDataGenerator):
            def generate_sample(self, line):
                count = int(line)
                return lambda: [[("id", [1]), ("x", [0.5] * count)]] * count
        Reader().run_from_stdin()
    """
    Path("raw").write_text(f"0\n0\n2\n{last_line}\n")
    command = f"python -c {shlex.quote(textwrap.dedent(source))} {after}"
    with pytest.raises(oarlock.Error, match=message):
        batches(make(["raw"], pipe_command=command))
