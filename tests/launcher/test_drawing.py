"""Real ranks that draw on a real terminal, and what logs and pipes get of it."""

import re
import sys

import pytest
from harness import OARLOCK

DISPLAY = """
    from rich.live import Live
    from rich.panel import Panel
    if rank == 0:
        with Live(auto_refresh=False) as live:
            for step in range(20):
                live.update(Panel(f"[green]step {step}\\nsecond row"), refresh=True)
                if step == 10:
                    print("halfway")
                    await_gate("b")
    else:
        await_gate("a")
        print("from the other rank")
"""


def launch(sandbox, source, *flags, n=2, **size):
    return sandbox.terminal("launch", "-n", n, *flags, sandbox.script(source), **size)


def panel(step, width):
    inside = [f"│ {text:{width - 4}} │" for text in (f"step {step}", "second row")]
    return [f"╭{'─' * (width - 2)}╮", *inside, f"╰{'─' * (width - 2)}╯"]


def test_a_display_moves_while_another_rank_prints_above_it(sandbox):
    terminal = launch(sandbox, DISPLAY, "--log-dir=logs", "--env=COLUMNS=36", columns=40)
    terminal.expect("halfway").expect("step 10")
    assert terminal.screen.cursor.hidden
    sandbox.open_gate("a")
    terminal.expect("from the other rank")
    sandbox.open_gate("b")
    shown = terminal.finish(0).text.splitlines()
    assert sorted(shown[:2]) == ["[0] halfway", "[1] from the other rank"]
    assert shown[2:] == [f"[0] {row}" for row in panel(19, 36)]
    assert terminal.screen.buffer[3][6].fg == "green"
    assert not terminal.screen.cursor.hidden
    log = (sandbox.folder / "logs" / "workerlog.0").read_text()
    assert "step 19" in log
    assert log.count("step") <= 3  # A busy machine may add a snapshot or two.
    assert log.replace("\n", "").isprintable()


def test_a_pipe_and_its_log_keep_text_that_a_terminal_would_erase(sandbox):
    data = b"$\beta$\n\x1b[?25lloss 1\n\x1b[Floss 2\n\x1b[1m\x1b[31m\x00\x07\x0cend\n"
    job = sandbox.run(f"os.write(1, {data!r})", "--log-dir=logs", n=1)
    assert job.out.encode() == b"".join(b"[0] " + line for line in data.splitlines(keepends=True))
    assert (sandbox.folder / "logs" / "workerlog.0").read_bytes() == data


def test_stdout_and_stderr_keep_their_order_and_no_pager_waits_for_keys(sandbox):
    sandbox.environ["PAGER"] = "sleep 600"
    source = """
        for n in range(30): print(n, file=[sys.stdout, sys.stderr][n % 2])
        import pydoc; pydoc.pager("the help")
    """
    *numbers, last = launch(sandbox, source, n=1).finish(0).text.splitlines()
    assert numbers == [f"[0] {n}" for n in range(30)]
    assert "the help" in last


@pytest.mark.heavy
def test_only_a_stream_that_leads_to_a_terminal_is_one(sandbox):
    script = sandbox.script("print(os.isatty(1), os.isatty(2), file=sys.stderr)")
    command = ["sh", "-c", '"$@" > out', "sh", *OARLOCK, "launch", script]
    assert sandbox.terminal(command=command).finish(0).text == "[0] False True"


@pytest.mark.heavy
def test_ranks_get_pipes_if_there_is_no_pseudo_terminal(sandbox):
    setup = "import os; os.openpty = lambda: os.open('/no/such/folder', 0)"
    command = [sys.executable, "-c", f"{setup}\nfrom oarlock.__main__ import main; main()"]
    script = sandbox.script("print('first', end='\\r'); print('terminal:', os.isatty(1))")
    shown = sandbox.terminal("launch", script, command=command).finish(0).text
    assert shown == "[0] terminal: False"


@pytest.mark.heavy
def test_the_cursor_comes_back_when_a_rank_is_killed_while_it_draws(sandbox):
    source = (
        "print('\\x1b[?25l\\x1b[31mone\\ntwo', end=''); await_gate('a'); os.kill(os.getpid(), 9)"
    )
    terminal = launch(sandbox, source, n=1).expect("two")
    sandbox.open_gate("a")
    assert terminal.finish(137).text.startswith("[0] one\n[0] two\n")
    assert not terminal.screen.cursor.hidden
    assert terminal.screen.cursor.attrs.fg == "default"


def test_an_answer_stays_behind_its_prompt(sandbox):
    terminal = launch(sandbox, "if rank == 0: print('hello', input('name? '))").expect("name?")
    assert terminal.type("Ada\n").finish(0).text == "[0] name? Ada\nhello Ada"


@pytest.mark.heavy
def test_a_rank_that_is_stopped_at_a_prompt_leaves_the_echo_on(sandbox):
    source = "import readline\nif rank == 0: input('name? ')\nawait_gate('a'); sys.exit(3)"
    terminal = launch(sandbox, source).expect("name?")
    assert not terminal.child.getecho()
    sandbox.open_gate("a")
    assert terminal.expect("exit code 3").child.getecho()
    terminal.finish(3)


@pytest.mark.slow
@pytest.mark.peers
def test_lightnings_bar_moves(sandbox):
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch, index):
                if index == 3: await_gate("a")
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(7, 2)))
    """
    # Lightning loses an update that comes while it draws, so the bar may rest at an earlier count.
    terminal = launch(sandbox, source, n=1).expect("/7 ")
    sandbox.open_gate("a")
    shown = terminal.finish(0).text
    assert "7/7 " in shown.splitlines()[-1]
    assert not re.search("[0-3]/7 ", shown)
