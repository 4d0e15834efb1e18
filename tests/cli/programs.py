"""Real processes, each in a session of its own, as if started from a terminal."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.waiting import PATIENCE, eventually

TASC = (sys.executable, "-m", "tasc")
EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command, patience=PATIENCE, **options):
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=patience, check=False, **options
    )


class Program:
    """Its output goes to files, so that it never waits for a reader."""

    def __init__(self, *command, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err, _hearing_ctrl_c():
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            self.process = subprocess.Popen(command, start_new_session=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, self._folder:
            self.process.kill()

    @property
    def stdout(self):
        return self._out.read_text("utf-8")

    @property
    def lines(self):
        """Those of `stdout` that are whole: an unbuffered `print` writes one in pieces."""
        return self.stdout.split("\n")[:-1]

    @property
    def stderr(self):
        return self._err.read_text("utf-8")

    def says(self, text):
        """Wait until `text` is in either stream."""
        eventually(lambda: self.process.poll() is not None or text in self.stdout + self.stderr)
        assert text in self.stdout + self.stderr, self.stdout + self.stderr

    def signal(self, number):
        """To the whole group, as a terminal does."""
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(PATIENCE)


def is_running(pid):
    """False for a zombie too, since an orphan may have nobody to reap it."""
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")
        return sys.platform != "linux" or stat.read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextlib.contextmanager
def _hearing_ctrl_c():
    # Tests that run as a background job have it ignored, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
