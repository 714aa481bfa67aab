"""A preloaded rank exits quickly, and must still do all that plain Python does at its exit."""

import os
import pstats
import subprocess
import sys
import textwrap
import zipfile

import pytest
from harness import ENDLESS_GRACE, NO_HURRY

BUFFERED = {"PYTHONUNBUFFERED": ""}

# Its class and its function form cycles, so only the garbage collector can free what it holds.
LIBRARY = """
    import sys
    REGISTRY = []
    class Holder:
        kept = []
    def log(text, file=sys.stdout):
        print(text, file=file)
"""

WRITERS = """
    import bz2, csv, ctypes, dbm.dumb, gzip, io, lzma, mmap, os, shelve, sqlite3, sys, tarfile
    import tempfile, threading, wave, weakref, zipfile
    import heavy

    def written(file, data):
        file.write(data)
        return file
    class Summary:
        def __init__(self):
            self.file = open("summary", "w")
        def __del__(self):
            self.file.write("the end")
            self.file.close()
    class Marker:
        def __del__(self, open=open):
            with open("marker", "w") as file:
                file.write(os.sep + heavy.Holder.__name__)
    class Talker:
        def __del__(self):
            heavy.log("from a finaliser")
    class Plain:
        pass
    def generator():
        try:
            yield
        finally:
            os.mkdir("generator")

    def text(): return written(open("text", "w"), "text")
    def binary(): return written(open("binary", "wb"), b"binary")
    def gzipped(): return written(gzip.GzipFile("gzipped", "wb", mtime=0), b"gzipped")
    def bzipped(): return written(bz2.open("bzipped", "wt"), "bzipped")
    def xzipped(): return written(lzma.open("xzipped", "wb"), b"xzipped")
    def zipped():
        archive = zipfile.ZipFile("zipped", "w")
        archive.writestr(zipfile.ZipInfo("member"), "zipped")
        return archive
    def tarred():
        archive = tarfile.open("tarred", "w|")
        archive.addfile(tarfile.TarInfo("member"))
        return archive
    def table():
        writer = csv.writer(open("table", "w"))
        writer.writerow([1, 2])
        return writer
    def sound():
        file = wave.open("sound", "wb")
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframesraw(b"one"), file.writeframesraw(b"two")
        return file
    def shelf():
        shelf = shelve.Shelf(dbm.dumb.open("shelf"), writeback=True)
        shelf["list"] = []
        shelf["list"].append(1)
        return shelf
    def database():  # Closing it moves its log into it.
        connection = sqlite3.connect("database", isolation_level=None)
        connection.executescript("pragma journal_mode=wal; create table t (x)")
        return connection
    def temporary(): return tempfile.NamedTemporaryFile(dir=".")
    def suspended():
        next(started := generator())
        return started
    def watched(kind=weakref.ref):
        item = Plain()
        reference = kind(item, eval("lambda _: mkdir('watched')", {"mkdir": os.mkdir}))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference))
        return item
    def proxied(): return watched(weakref.proxy)
    ALL = [text, binary, gzipped, bzipped, xzipped, zipped, tarred, table, sound, shelf, database]
    ALL += [temporary, suspended, watched, Summary, Marker, Talker]
"""

PLACES = {
    "the script's globals": "kept = items",
    # In a cycle that no collection has seen alive, Python may close a file before its buffer.
    "a cycle": "items.append(items); __import__('gc').collect()",
    "a module of the script's": "writers.kept = items",
    "a preloaded module": "heavy.REGISTRY.extend(items)",
    "a preloaded class": "heavy.Holder.kept.extend(items)",
    "globals that a preloaded class holds": "kept = items; heavy.Holder.kept.append(function)",
    "the module sys": "sys.kept = items",
    "a thread's own storage": "local = threading.local(); local.kept = items",
    "a daemon thread": "threading.Thread(target=wait, args=[items], daemon=True).start()",
}


def write(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def contents(folder):
    files = {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
    for name in files.keys() & {"database-wal", "database-shm"}:  # These hold random numbers.
        files[name] = True
    return files


def compare_with_plain_python(sandbox, source, preload="heavy", code=0, heavy=LIBRARY):
    """Run a script both ways, each in its own folder. Return the files and the lines of output."""
    start = "import os, sys, threading; os.mkdir(sys.argv[1]); os.chdir(sys.argv[1])\n"
    write(sandbox.folder, heavy=heavy, writers=WRITERS, job=start + textwrap.dedent(source))
    plain = subprocess.run(
        [sys.executable, "job.py", "plain"],
        cwd=sandbox.folder,
        env=sandbox.environ | BUFFERED,
        capture_output=True,
        text=True,
    )
    assert plain.returncode == code, plain.stderr
    job = sandbox.launch("-n", 1, "--preload", preload, "job.py", "forked", env=BUFFERED)
    job.finish(code)
    assert "cannot preload" not in job.err
    assert job.err.count("Exception ignored") <= plain.stderr.count("Exception ignored")
    files = contents(sandbox.folder / "forked")
    lines = job.lines(0)
    expected = contents(sandbox.folder / "plain")
    assert {name: data for name, data in files.items() if data != expected.get(name)} == {}
    assert files.keys() == expected.keys()
    assert lines == plain.stdout.splitlines()
    return files, lines


@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(6)
@pytest.mark.parametrize("place", PLACES)
def test_unclosed_writers_end_as_in_plain_python(sandbox, place):
    source = f"""
        import heavy, writers
        def function(): pass
        wait = eval("lambda items: event.wait()", dict(event=threading.Event()))
        items = [make() for make in writers.ALL if make is not writers.temporary]
        {PLACES[place]}
        del items
    """
    files, _ = compare_with_plain_python(sandbox, source)
    # Python finalises what sys holds too late for most writers, and what such a thread holds never.
    if place not in ("the module sys", "a daemon thread"):
        assert files["marker"] == b"/Holder"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "writer",
    ["database", "text", "zipped", "temporary", "suspended", "watched", "proxied", "Marker"],
)
def test_each_kind_of_writer_is_noticed_on_its_own(sandbox, writer):
    source = f"import heavy, writers; heavy.Holder.kept.append(writers.{writer}())"
    compare_with_plain_python(sandbox, source)


@pytest.mark.heavy
def test_an_object_that_the_import_made_is_finalised(sandbox):
    heavy = """
        class Counter:
            count = 0
            def __del__(self, open=open):
                with open("count", "w") as file:
                    file.write(str(self.count))
        COUNTER = Counter()
    """
    source = "import heavy; heavy.COUNTER.count = 7"
    assert compare_with_plain_python(sandbox, source, heavy=heavy)[0] == {"count": b"7"}


@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("sys.exit('text')", 1)]
)
def test_hooks_run_and_the_code_is_kept_on_the_quick_path(sandbox, ending, code):
    source = f"""
        import atexit, ctypes, logging.handlers, multiprocessing.util, tempfile, weakref
        import heavy, writers
        libc = ctypes.CDLL(None)
        libc.fopen.restype = libc.strdup.restype = ctypes.c_void_p
        libc.fputs(b"stdio", ctypes.c_void_p(libc.fopen(b"stdio", b"w")))
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"C hook")), None)
        atexit.register(print, "atexit")
        weakref.finalize(heavy, print, "finalize")
        multiprocessing.util.Finalize(None, os.mkdir, ["multiprocessing"], exitpriority=0)
        handler = logging.handlers.MemoryHandler(9, target=logging.FileHandler("log"))
        logging.getLogger().addHandler(handler)
        logging.warning("logged")
        heavy.Holder.kept.append(tempfile.TemporaryDirectory(dir="."))
        def outlive_the_script():
            threading.main_thread().join()
            print("thread")
        threading.Thread(target=outlive_the_script).start()
        kept = writers.Talker(), writers.gzipped()
        {ending}
    """
    files, lines = compare_with_plain_python(sandbox, source, code=code)
    assert files.keys() == {"stdio", "multiprocessing", "log", "gzipped"}
    assert [files["stdio"], files["log"]] == [b"stdio", b"logged\n"]
    assert lines == ["thread", "finalize", "atexit", "from a finaliser", "C hook"]


@pytest.mark.heavy
@pytest.mark.parametrize("has_early_hook", [False, True])
def test_a_rank_that_will_be_restarted_loses_no_hook_and_no_c_stream(sandbox, has_early_hook):
    """Coverage.py registers its hook this early, before the template begins its work."""
    hook = "import atexit; atexit.register(print, 'early hook')"
    write(sandbox.folder, heavy="", sitecustomize=hook * has_early_hook)
    source = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(os.environb[b"OARLOCK_ATTEMPT"], ctypes.c_void_p(libc.fopen(b"stdio", b"a")))
        sys.exit(3)
    """
    flags = "--preload=heavy", "--max-restarts=1", f"--env=PYTHONPATH={sandbox.folder}"
    job = sandbox.run(source, ENDLESS_GRACE, *flags, n=1, code=3, setup=NO_HURRY)
    assert job.lines(0) == ["early hook"] * 2 * has_early_hook
    assert (sandbox.folder / "stdio").read_text() == "01"


# A handler that is registered during the import stands in for a framework's C++ destructors.
WITH_DESTRUCTORS = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"destructors")), None)
"""


def test_the_exit_is_quick_for_a_script_with_a_group_and_open_files(sandbox):
    write(sandbox.folder, heavy=WITH_DESTRUCTORS)
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        def function(): pass
        unclosed = open(f"unclosed{rank}", "w")
        unclosed.write("flushed")
        if rank == 0: group.send(np.ones(10**6), 1, wait=False)
        if rank == 1: print(group.recv(np.empty(10**6), 0)[-1])
    """
    job = sandbox.run(source, "--preload", "numpy,heavy")
    assert [job.lines(0), job.lines(1)] == [[], ["1.0"]]
    assert (sandbox.folder / "unclosed0").read_text() == "flushed"


@pytest.mark.heavy
def test_a_rank_with_a_group_and_a_descriptor_that_nothing_closes_exits_cleanly(sandbox):
    source = """
        import numpy as np, oarlock
        group, store = oarlock.init(), oarlock.Store()
        store.barrier()
        group.all_gather_v(np.ones(10**5), wait=False)
        os.open("file", os.O_CREAT | os.O_RDWR)
    """
    assert not sandbox.run(source, "--preload", "numpy").err


@pytest.mark.heavy
def test_a_daemon_thread_that_reads_stdin_does_not_hold_up_the_exit(sandbox):
    source = """
        import ctypes
        os.dup2(os.pipe()[0], 0)
        libc = ctypes.CDLL(None)
        # Each thread is waited for until it is in a system call on descriptor 0.
        for read in sys.stdin.readline, libc.getchar:
            thread = threading.Thread(target=read, daemon=True)
            thread.start()
            while open(f"/proc/self/task/{thread.native_id}/syscall").read().split()[1:2] != ["0x0"]:
                os.sched_yield()
    """
    compare_with_plain_python(sandbox, source)


@pytest.mark.heavy
@pytest.mark.parametrize("loader", ["heavy", "job"])
def test_the_destructors_of_other_native_code_run(sandbox, loader):
    """This is how gcov, Fortran and HDF5 write their last data."""
    source = """
        #include <sys/stat.h>
        __attribute__((destructor)) static void end(void) { mkdir("destructor", 0700); }
    """
    library = sandbox.folder / "library.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    sources = {"heavy": "", "job": "", loader: f"import ctypes; ctypes.CDLL('{library}')\n"}
    script = sources["job"] + "import heavy"
    files, _ = compare_with_plain_python(sandbox, script, heavy=sources["heavy"])
    assert "destructor" in files


@pytest.mark.heavy
def test_shared_memory_that_stays_mapped_makes_the_exit_an_ordinary_one(sandbox):
    name = f"/dev/shm/oarlock-test-{os.getpid()}"
    source = f"""
        import ctypes, heavy, mmap
        with open("{name}", "w+b") as file:
            heavy.libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    """
    try:
        _, lines = compare_with_plain_python(sandbox, source, heavy=WITH_DESTRUCTORS)
    finally:
        os.unlink(name)
    assert lines == ["destructors"]


@pytest.mark.heavy
def test_a_profiler_writes_its_file(sandbox):
    source = """
        import atexit, cProfile
        profile = cProfile.Profile()
        atexit.register(profile.dump_stats, "profile")
        def profiled(): pass
        profile.runcall(profiled)
    """
    write(sandbox.folder, heavy=LIBRARY)
    sandbox.run(source, "--preload", "heavy", n=1)
    assert (
        "profiled"
        in pstats.Stats(str(sandbox.folder / "profile")).get_stats_profile().func_profiles
    )


@pytest.mark.heavy
def test_a_spawned_rank_exits_quickly_and_loses_nothing(sandbox):
    write(sandbox.folder, heavy=textwrap.dedent(LIBRARY + WITH_DESTRUCTORS), writers=WRITERS)
    script = """
        import atexit, oarlock
        def work():
            global kept
            import heavy, writers
            atexit.register(print, "atexit")
            kept = writers.Summary()
            heavy.Holder.kept.append(writers.Marker())
        oarlock.spawn(work, nprocs=1, preload=["heavy"])
    """
    write(sandbox.folder, caller=script)
    command = [sys.executable, "caller.py"]
    out = subprocess.check_output(command, cwd=sandbox.folder, env=sandbox.environ, text=True)
    assert "atexit" in out
    assert "destructors" not in out
    assert (sandbox.folder / "summary").read_text() == "the end"
    assert (sandbox.folder / "marker").read_text() == "/Holder"


@pytest.mark.peers
@pytest.mark.timeout(300)  # On a busy machine, importing the framework can take minutes.
def test_pytorch_exits_quickly_and_finishes_what_it_has_begun(sandbox):
    write(sandbox.folder, heavy=LIBRARY + WITH_DESTRUCTORS)
    source = """
        import heavy, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        ones = torch.ones(10**6)
        work = dist.all_reduce(ones, async_op=True)
        if rank == 0:  # It ends without waiting, and without destroying its group.
            writer = torch._C.PyTorchFileWriter("archive")
            writer.write_record("record", "text", 4)
            heavy.Holder.kept.append(writer)
        if rank == 1:
            work.wait()
            print(ones[-1].item())
    """
    job = sandbox.run(source, "--preload", "torch,heavy")
    assert [job.lines(0), job.lines(1)] == [[], ["2.0"]]
    assert zipfile.ZipFile(sandbox.folder / "archive").read("archive/record") == b"text"


@pytest.mark.peers
@pytest.mark.timeout(300)  # On a busy machine, importing the framework can take minutes.
def test_a_data_loader_leaves_the_modules_frozen(sandbox):
    source = """
        import gc, torch
        tell = "lambda *_: count() or write(1, b'unfrozen')"
        gc.callbacks.append(eval(tell, {"count": gc.get_freeze_count, "write": os.write}))
        print(sum(torch.utils.data.DataLoader([1, 2], num_workers=1)).item())
    """
    assert sandbox.run(source, "--preload", "torch", n=1).lines(0) == ["3"]
