"""The read-and-answer loop, at a prompt or on a pipe."""

import asyncio
import contextlib
import io
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from supervisors.lowlevel import guarded
from tasc.admin.commands import COMMANDS, COMPLETE, AdminRequest
from tasc.console.control import Transport
from tasc.console.render import Screen
from tasc.errors import TascError

ShouldLeave = Callable[[], bool]
_POLL_SECONDS = 0.1


def is_interactive() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def converse(screen: Screen, should_leave: ShouldLeave = lambda: False) -> bool:
    """Perform commands until `quit` or the end of input. False if a piped one failed."""
    interactive, went_well = is_interactive(), True
    lines = _typed_lines(screen.ask, should_leave) if interactive else _piped_lines(should_leave)
    for line in lines:
        request = AdminRequest.typed(line)
        if request.command in ("quit", "exit"):
            break
        if request.command and not request.command.startswith("#"):
            try:
                went_well &= screen.perform(request, should_leave)
            except KeyboardInterrupt:
                if not interactive:
                    break
                print()
    return went_well or interactive


def _piped_lines(should_leave: ShouldLeave) -> Iterator[str]:
    lines: queue.Queue[str | None] = queue.Queue(100)

    def read() -> None:
        # Not `sys.stdin`: the interpreter aborts at exit if a thread still holds its lock.
        with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stream:
            for line in stream:
                lines.put(line)
        lines.put(None)

    threading.Thread(target=read, name="tasc-stdin", daemon=True).start()
    while not should_leave():
        with contextlib.suppress(queue.Empty):
            if (line := lines.get(timeout=_POLL_SECONDS)) is None:
                return
            yield line


def _typed_lines(ask: Transport, should_leave: ShouldLeave) -> Iterator[str]:
    session = PromptSession[str](
        "tasc> ",
        history=_history(),
        completer=_Completer(ask),
        complete_in_thread=True,
        complete_while_typing=False,
    )

    async def attend(above: AbovePrompt) -> None:
        while not should_leave():
            await above.show()
            await asyncio.sleep(_POLL_SECONDS)
        if not session.app.is_done:  # Else Enter has just been pressed.
            session.app.exit(exception=EOFError)

    def begin() -> None:
        session.app.create_background_task(attend(above))

    print("Type help for the commands. Tab completes, and Ctrl-D leaves.")
    while not should_leave():
        try:
            with holding_output() as above:
                line = session.prompt(pre_run=begin)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield line


def _history() -> History:
    """The file is unbounded. A container often has no home to keep it in."""
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tasc")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "history").touch(0o600)
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return FileHistory(folder / "history")


class _Completer(Completer):
    def __init__(self, ask: Transport) -> None:
        self._ask = ask

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        name, space, start = document.text_before_cursor.lstrip().partition(" ")
        if not space or name == "help":
            start = start if space else name
            for word, command in COMMANDS.items():
                if word.startswith(start):
                    yield Completion(word, -len(start), display_meta=command.summary)
            return
        request = AdminRequest(COMPLETE, document.text_before_cursor)
        with contextlib.suppress(TascError):
            for reply in filter(None, self._ask(request)):
                for path in reply.get("paths", ()):
                    yield Completion(path, -len(reply["start"]))


# What other threads print while a prompt is on the terminal


class AbovePrompt(io.TextIOBase):
    """Holds text until the prompt shows it. Once released, it writes straight to the terminal.

    prompt_toolkit's `StdoutProxy` hands text to the prompt's event loop, and loses it if the
    prompt ends first.
    """

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._held = io.StringIO()
        self._is_released = False
        # A new message must not overtake those that the prompt's thread is writing. While the
        # terminal takes nothing, it also keeps writers from piling text up.
        self._lock = guarded(threading.RLock())

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._terminal.encoding

    def fileno(self) -> int:
        return self._terminal.fileno()

    def isatty(self) -> bool:
        return self._terminal.isatty()

    def write(self, text: str) -> int:
        with self._lock:
            return (self._terminal if self._is_released else self._held).write(text)

    async def show(self) -> None:
        """On the prompt's loop: print the whole lines, since the prompt would cover half of one."""
        if "\n" in self._held.getvalue():
            async with in_terminal():
                with self._lock:
                    lines, end, rest = self._held.getvalue().rpartition("\n")
                    self._pass_on(lines + end, rest)

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            self._pass_on(self._held.getvalue(), "")

    def _pass_on(self, text: str, rest: str) -> None:
        self._held = io.StringIO()
        self._held.write(rest)
        self._terminal.write(text)
        self._terminal.flush()


@contextlib.contextmanager
def holding_output() -> Iterator[AbovePrompt]:
    """It leaves alone a log that goes to a file."""
    above = AbovePrompt(sys.stdout)
    stream = cast(TextIO, above)
    log = stream if sys.stderr.isatty() else sys.stderr
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(log):
        try:
            yield above
        finally:
            above.release()
