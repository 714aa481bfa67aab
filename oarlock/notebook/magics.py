"""`%pool` and `%%ranks`, and completion in the cells of the second."""

import concurrent.futures
import contextlib
import contextvars
import functools
import hashlib
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from oarlock.errors import Error, RankFailed, SettingError, UsageError
from oarlock.launcher.spawn import pickling, preparation
from oarlock.notebook import cells, options
from oarlock.pool.api import Pool, Ranks

_COMPLETE_WITHIN = 1.0  # seconds
_RANKS_LINE = re.compile(r"\s*%%ranks\b(.*)\n")


class Magics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pool: Pool | None = None
        self._flags: list[tuple[str, str]] | None = None  # This is None for the user's own Pool.
        self._completion: concurrent.futures.Future[Any] | None = None
        self._last_cell = contextvars.copy_context()

    def load(self) -> None:
        self._shell.register_magic_function(self.pool, "line")
        self._shell.register_magic_function(self.ranks, "cell")
        self._shell.Completer.custom_matchers.append(self._complete)

    def unload(self) -> None:
        """The pool stays, so that %reload_ext costs no variables."""
        self._shell.magics_manager.magics["line"].pop("pool", None)
        self._shell.magics_manager.magics["cell"].pop("ranks", None)
        self._shell.Completer.custom_matchers.remove(self._complete)

    def pool(self, line: str) -> Pool | None:
        """Start, show, restart or close the ranks that %%ranks runs cells on.

        %pool -n 4 --preload torch    starts them, with the options of `oarlock launch`
        %pool                         shows them; `pool = %pool` gives you the oarlock.Pool
        %pool --restart               starts new ones, without any variables
        %pool --close                 ends them
        %pool NAME                    uses the oarlock.Pool in that variable
        %pool --help                  lists all options
        """
        with _short_errors():
            asked = options.parse_pool_line(line)
            if asked is None:
                return None
            if asked.close:
                self._close()
                return None
            if asked.variable:
                self._adopt(asked.variable)
            elif asked.flags:
                self._start(asked.flags, asked.restart)
            elif asked.restart:
                self._restart()
            return self._open_pool()

    def ranks(self, line: str, cell: str) -> None:
        """Run the cell on every rank of the pool, or on some, as in `%%ranks 0,2` or `%%ranks 0-3`.

        The ranks keep their variables from one cell to the next.
        """
        source = "\n" + cell  # Lines keep the numbers that they have in the cell.
        filename = self._name_cell(source)
        with _short_errors():
            chosen = self._choose(line)
            _check_syntax(source, filename)
            self._last_cell = contextvars.copy_context()
            self._end_completion()
            lines = f"%%ranks {line}{source}\n".splitlines(keepends=True)
            call = pickling.Call(cells.run_cell, (source, filename), {})
            try:
                chosen._run(call, {filename: lines})
            except RankFailed as error:
                self._explain_missing_name(error)
                raise

    def _explain_missing_name(self, error: RankFailed) -> None:
        match = re.match(r"rank \d+ raised NameError: name '(\w+)' is not defined", str(error))
        if match and (name := match[1]) in self._shell.user_ns:
            advice = f"Define it in a %%ranks cell, or send it with pool.push({name}={name})."
            error.args = (f"{error}\n\nOnly the notebook has {name}. {advice}",)

    def _open_pool(self) -> Pool:
        if self._pool is None or self._pool.closed:
            raise Error("there is no pool; start one, as with %pool -n 2")
        return self._pool

    def _choose(self, line: str) -> Ranks:
        ranks = options.parse_ranks(line)
        pool = self._open_pool()
        if ranks is None:
            return pool
        try:
            return pool.on(ranks)
        except ValueError as error:
            raise SettingError(str(error)) from None

    def _start(self, flags: list[tuple[str, str]], restart: bool) -> None:
        pool = self._pool
        is_running = pool is not None and not pool.closed and not pool._job.session.ended
        if is_running and not restart and sorted(flags) == sorted(self._flags or []):
            _say("this pool is running already, and is kept; %pool --restart starts new ranks")
            return
        preparation.check_flags(flags)  # A mistake in the options must not cost the old pool.
        if is_running and self._flags is not None:
            _say("closing the earlier pool; its variables are lost")
        self._let_go()
        self._pool, self._flags = Pool._from_flags(flags), flags

    def _restart(self) -> None:
        if self._flags and self._pool and self._pool.closed:
            self._start(self._flags, restart=True)
        else:
            self._open_pool().restart()

    def _adopt(self, variable: str) -> None:
        pool = self._shell.user_ns.get(variable)
        if not isinstance(pool, Pool):
            raise SettingError(
                f"{variable!r} is neither an option nor a variable that holds a Pool",
                "write %pool -n 4 to start one, or see %pool --help",
            )
        if pool is self._pool:
            return
        if self._flags and self._pool and not self._pool.closed:
            raise SettingError("%pool has a pool of its own", "end that with %pool --close first")
        self._pool, self._flags = pool, None

    def _close(self) -> None:
        if self._pool:
            self._pool.close()

    def _let_go(self) -> None:
        """Close the pool, unless it is the user's own."""
        if self._flags is not None:
            self._close()

    def _name_cell(self, source: str) -> str:
        """The digest tells cells apart that have one number, as those of `%run` do."""
        number = len(self._shell.history_manager.input_hist_raw) - 1
        digest = hashlib.blake2b(source.encode(errors="replace"), digest_size=2).hexdigest()
        return f"<In[{number}] {digest}>"

    @context_matcher(identifier="oarlock.ranks")  # type: ignore[untyped-decorator]
    def _complete(self, context: Any) -> dict[str, Any]:
        names: list[str] = []
        match = _RANKS_LINE.match(context.full_text)
        if match and context.cursor_line > match[0].count("\n") - 1:
            # A pool that is missing, busy or slow has no names to offer.
            with contextlib.suppress(Error, UsageError):
                chosen = self._choose(match[1])
                # What the ranks' threads print meanwhile still belongs to the last cell.
                names = self._last_cell.copy().run(self._ask_for_names, chosen, context.token)
        return {"completions": [SimpleCompletion(name, type="on ranks") for name in names]}

    def _ask_for_names(self, chosen: Ranks, text: str) -> list[str]:
        job = self._open_pool()._job
        if job.is_disrupted or job.unseen_failure:  # The next cell must tell of that.
            return []
        self._completion = chosen.submit(cells.complete, text)
        if concurrent.futures.wait([self._completion], _COMPLETE_WITHIN).not_done:
            return []
        return sorted({name for names in self._completion.result() for name in names})

    def _end_completion(self) -> None:
        """A slow completion must not make a cell find the pool busy."""
        completion, self._completion = self._completion, None
        if completion:
            completion.exception()


def _check_syntax(source: str, filename: str) -> None:
    """A slip is found in the kernel, where it does not cost the ranks their groups."""
    try:
        cells.compile_cell(source, filename)
    except SyntaxError as error:
        if (error.text or "").lstrip().startswith(("%", "!")):
            raise SettingError(
                f"line {error.lineno} is for IPython, but the ranks run plain Python",
                "move it to a cell of its own",
            ) from None
        # IPython would show a SyntaxError with all the frames that have led here.
        text = "".join(traceback.format_exception_only(error)).rstrip()
        raise Error(f"the cell was not run\n{text}") from error


def _say(text: str) -> None:
    print(f"oarlock: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    """Have IPython show an error without the frames, none of which is the user's."""
    try:
        yield
    except RankFailed:  # It shows itself in this way.
        raise
    except (Error, UsageError, KeyboardInterrupt) as error:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        vars(error)["_render_traceback_"] = functools.partial(list, [text])
        raise


@functools.cache
def magics_of(shell: Any) -> Magics:
    return Magics(shell)
