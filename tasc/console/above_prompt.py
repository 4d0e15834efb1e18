"""What other threads print while a prompt is on the terminal."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import TextIO, cast

from prompt_toolkit.application import in_terminal

from supervisors.lowlevel import guarded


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
