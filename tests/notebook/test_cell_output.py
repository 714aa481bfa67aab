"""What a job shows in a real kernel, and what an interrupt does to it there."""

import base64

import pytest
from front_end import PATIENT_MERGING
from harness import NEVER

HOSTS = "hosts=['a:1', 'b:1'], master='127.0.0.1', ssh='./ssh'"


@pytest.mark.heavy
@pytest.mark.parametrize("where", ["nprocs=2", HOSTS])
def test_lines_displays_bars_and_prompts_reach_the_cell(sandbox, kernel, where):
    sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    kernel.run(PATIENT_MERGING)
    cell = kernel.start(f"""
        def work():
            print("same")
            display([1, 2])
            display({{"text/html": "<i>" + "x" * 2_000_000, "text/plain": "wide"}}, raw=True)
            os.system("echo from a child >&2")
            display(sorted({{"IPython", "matplotlib"}} & set(sys.modules)))
            from tqdm.auto import tqdm
            for step in tqdm(range(2), mininterval=0, position=me(), bar_format="bar {{n}}"):
                await_gate("ab"[step])
            print("no newline", end="")
            return input("name? ")
        results = oarlock.spawn(work, log_dir="logs", {where}).results
    """)
    cell.expect("[0] bar 0").expect("[1] bar 0")
    sandbox.open_gate("a")
    assert "bar 0" not in cell.expect("[0] bar 1").expect("[1] bar 1").text
    sandbox.open_gate("b")
    for _ in range(2):
        kernel.client.input("I am " + kernel.prompt()["prompt"])
    cell.finish()
    # On a busy machine, the launcher says that it is waiting for a host.
    assert [line for line in cell.lines if not line.startswith("oarlock: ")][:6] == [
        "[0,1] same",
        "[0,1] [1, 2]",
        "[0,1]",
        "wide",
        "[0,1] from a child",
        "[0,1] []",
    ]
    assert "bar 1" not in cell.text
    assert all(text in cell.text for text in ("bar 2", "no newline"))
    assert cell.shown("text/html") == ["<i>" + "x" * 2_000_000]
    assert kernel.run("results").text == "['I am [0] name? ', 'I am [1] name? ']\n"
    log = (sandbox.folder / "logs" / "workerlog.1").read_text()
    assert all(text in log for text in ("same\n[1, 2]\nwide\n", "bar 2", "no newline\n"))


@pytest.mark.heavy
def test_figures_updates_and_rich_bars(sandbox, kernel):
    kernel.run(PATIENT_MERGING)
    cell = kernel.start("""
        from IPython.display import HTML, clear_output, display
        def work():
            import matplotlib.pyplot as plt
            from rich.progress import Progress, TextColumn
            print("gone")
            clear_output(wait=True)
            handle = display(HTML("first"), display_id=True)
            plt.plot([1, 2])
            plt.show()
            with Progress(TextColumn("done {task.completed}")) as progress:
                task = progress.add_task("")
                await_gate("a")
                print("above")
                progress.advance(task)
            handle.update(HTML(f"of {me()}"))
            plt.figure().show()
            plt.plot([2, 1])[0].figure.show()
            plt.title("$\\\\nonsense$")
            plt.figure().add_subplot()
        oarlock.spawn(work, nprocs=2);
    """)
    assert cell.expect("[0,1] done 0").shown("text/html") == ["first"]
    sandbox.open_gate("a")
    cell.finish()
    assert cell.shown("text/html") == ["of 0", "of 1"]
    images = [base64.b64decode(image) for image in cell.shown("image/png")]
    assert [image[1:4] for image in images] == [b"PNG"] * 3
    assert len(set(images)) == 3
    assert "[0,1] oarlock: a figure cannot be drawn: ValueError" in cell.text
    assert [line for line in cell.lines if " done" in line or "above" in line] == [
        "[0,1] above",
        "[0,1] done 1",
    ]
    assert "gone" not in cell.text


@pytest.mark.heavy
def test_a_flood_is_cut_and_can_be_interrupted(kernel):
    cell = kernel.start("""
        def flood():
            while True:
                os.write(1, (str(me()) * 99 + "\\n").encode() * 1000)
        oarlock.spawn(flood, nprocs=2)
    """)
    cell.expect("too much output")
    kernel.interrupt()
    assert len(cell.finish("KeyboardInterrupt").text) < 3 << 20


@pytest.mark.heavy
def test_debuggers_use_the_prompt_and_quit_on_an_interrupt(sandbox, kernel):
    cell = kernel.start("""
        def work():
            secret = 6
            breakpoint()
            return secret
        print(oarlock.spawn(work).results)
    """)
    assert kernel.answer("!secret *= 7") == "(rank 0 Pdb) "
    kernel.answer("continue")
    assert cell.finish().lines[-2:] == ["[0] -> return secret", "[42]"]

    cell = kernel.start(f"oarlock.spawn(work, nprocs=2, grace={NEVER})")
    kernel.prompt()
    kernel.interrupt()
    cell.finish("KeyboardInterrupt")

    cell = kernel.start("""
        def fail_behind_a_prompt():
            if me() == 0:
                input()
            await_gate("a")
            raise KeyError
        oarlock.spawn(fail_behind_a_prompt, nprocs=2)
    """)
    kernel.prompt()
    sandbox.open_gate("a")
    cell.expect("rank 0 has left its prompt; press Enter")
    kernel.client.input("")
    assert "rank 1 raised KeyError" in cell.finish("RankFailed").error["evalue"]

    cell = kernel.run("oarlock.spawn(lambda: input())", "RankFailed", allow_stdin=False)
    assert "EOFError" in cell.error["evalue"]


@pytest.mark.heavy
def test_an_interrupt_stops_only_the_job_that_the_cell_waits_for(sandbox, kernel):
    first = kernel.run("""
        def background():
            await_gate("a")
            print("still here")
            display("shown")
            return input()
        job = oarlock.spawn(background, join=False)
    """)
    kernel.run(f"""
        def save():
            try:
                print("ready"); forever()
            except KeyboardInterrupt:
                print("saving"); await_gate("b"); print("saved")
        options = dict(grace={NEVER})
    """)
    cell = kernel.start("oarlock.spawn(save, **options)").expect("ready")
    kernel.interrupt()
    cell.expect("saving").expect("another interrupt kills the ranks")
    sandbox.open_gate("a")
    first.expect("rank 0 is at a prompt")
    kernel.interrupt()
    assert "killing the ranks" in cell.finish("KeyboardInterrupt").text
    assert first.lines[:2] == ["[0] still here", "[0] 'shown'"]

    # The end of a `with` block passes an interrupt on as such, and not as SIGTERM.
    sandbox.open_gate("b")
    cell = kernel.start("with oarlock.spawn(save, join=False, **options): forever()")
    cell.expect("ready")
    kernel.interrupt()
    assert "saved" in cell.finish("KeyboardInterrupt").text

    cell = kernel.start("job.results")
    kernel.answer("alive")
    assert cell.finish().text == "['alive']\n"

    cell = kernel.run("job = oarlock.spawn(lambda: await_gate('c') or 1 / 0, join=False)")
    sandbox.open_gate("c")
    cell.expect("the job has failed").expect("rank 0 raised ZeroDivisionError")
