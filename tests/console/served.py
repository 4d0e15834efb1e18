"""A `tasc run` in a second process, and a pseudo-terminal for the commands that attach to it."""

import fcntl
import os
import pty
import re
import struct
import sys
import termios
import tty

from tests.cli.programs import TASC, Program
from tests.waiting import eventually

CONFIG = """
[schedulers.counter]
behaviour = "app:Counter"
interval = "20ms"
timeout = "1m"
tasks = [{ id = "a" }]

[schedulers.feed]
function = "app:read_prices"
interval = "20ms"
timeout = "1m"
evict_after = 2

[pools.mail]
size = 1
"""
APP = """
import pathlib, tasc

class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", state or 0, (state or 0) + 1)

def read_prices():
    return pathlib.Path(__file__).with_name("prices.csv").read_text()
"""
# As a shell does, so that Ctrl-C becomes a signal.
_TAKE_THE_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY)
os.execv(sys.argv[1], sys.argv[1:])
"""
_ESCAPE = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]|\^C")  # The echo may land inside a line.


def write_config(folder):
    (folder / "app.py").write_text(APP)
    (path := folder / "tasc.toml").write_text(CONFIG)
    return path


class Terminal(Program):
    """A `tasc` command on a terminal of 80 columns. `options` may send a stream elsewhere."""

    def __init__(self, *arguments, rows=40, env=None, **options):
        self._keyboard, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", rows, 80, 0, 0))
        modes = termios.tcgetattr(device)
        modes[tty.LFLAG] |= termios.NOFLSH  # Else a Ctrl-C drops the output that is on its way.
        termios.tcsetattr(device, termios.TCSANOW, modes)
        os.set_blocking(self._keyboard, False)
        self._bytes, self._seen = b"", 0
        env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | (env or {})
        streams = {"stdin": device, "stdout": device, "stderr": device} | options
        launcher = (sys.executable, "-S", "-c", _TAKE_THE_TERMINAL)
        super().__init__(*launcher, *TASC, *arguments, env=env, **streams)
        os.close(device)

    def __exit__(self, *_):
        super().__exit__()
        os.close(self._keyboard)

    @property
    def raw(self):
        try:
            while chunk := os.read(self._keyboard, 65536):
                self._bytes += chunk
        except OSError:  # There is no more for now, or for good.
            pass
        return self._bytes.decode(errors="ignore")

    @property
    def text(self):
        return _ESCAPE.sub("", self.raw).replace("\r", "")

    def shows(self, text):
        """Wait for `text`, after the last that was waited for."""
        try:
            eventually(lambda: text in self.text[self._seen :])
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n{self.text[self._seen :]}") from None
        self._seen = self.text.index(text, self._seen) + len(text)

    def press(self, keys):
        os.write(self._keyboard, keys.encode())

    def wait(self):
        eventually(lambda: self.raw is not None and self.process.poll() is not None)
        return self.process.returncode
