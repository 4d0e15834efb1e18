"""`tasc run`: a runtime in the foreground, until a signal or its time is up."""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from pathlib import Path

from supervisors import Child
from tasc.cli.checking import NO_TASK
from tasc.cli.output import Printer
from tasc.execution.call import log
from tasc.execution.loop import EventLoop
from tasc.runtime import Runtime

SHOWN_CHILDREN = 20


class _StopRequest:
    """Only a flag, since a signal handler may interrupt the holder of any lock."""

    def __init__(self) -> None:
        self.is_made = self._had_signal = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def make(self) -> None:
        self.is_made = True

    def _on_signal(self, *_: object) -> None:
        if self._had_signal:
            os.write(2, b"tasc: a second signal; exiting at once\n")
            os._exit(1)
        self.is_made = self._had_signal = True


def serve(path: Path, seconds: float | None, as_json: bool) -> None:
    stop = _StopRequest()
    runtime = Runtime.from_config(path)
    config = runtime._config
    assert config is not None

    def listen_to_all() -> None:
        printer = runtime.start_child(Child("(stdout)", Printer, (as_json, stop.make)))
        for declared in config.schedulers:
            runtime.subscribe(declared.blueprint.name, subscriber=printer, events=True)
            if not declared.tasks:
                log.warning("scheduler_is_empty", scheduler=declared.blueprint.name, remedy=NO_TASK)

    runtime._start(EventLoop(), listen_to_all)
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while not stop.is_made and (left := deadline - time.monotonic()) > 0:
        if runtime.wait(min(left, 0.1)):
            break
    tree = runtime.tree(SHOWN_CHILDREN)
    runtime.stop()
    if not runtime._live.site.system.abandoned:  # Else the printer is stuck on a full pipe.
        print(f"\n{tree}", file=sys.stderr if as_json else sys.stdout, flush=True)
    if runtime._live.has_leftovers():
        os._exit(0)  # A thread that prints while the interpreter exits would abort it.
