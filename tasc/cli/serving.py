"""`tasc run`: a runtime in the foreground, until a signal or its time is up."""

import dataclasses
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from supervisors import Child
from supervisors.lowlevel import log_queue
from tasc.admin.commands import AdminRequest, answer
from tasc.cli.checking import NO_TASK
from tasc.cli.output import Printer
from tasc.config.file import Config, DeclaredSubscriber, load
from tasc.console import sockets
from tasc.console.screen import Screen
from tasc.errors import TascError
from tasc.log import log
from tasc.runtime import configured, engine_of
from tasc.subscriptions.subscription import ALL


class _StopRequest:
    """Only a flag, since a signal handler may interrupt the holder of any lock."""

    def __init__(self) -> None:
        self.is_made = self._had_signal = False
        self.take_signals()

    def take_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def make(self) -> None:
        self.is_made = True

    def _on_signal(self, *_: object) -> None:
        if self._had_signal:
            os.write(2, b"tasc: a second signal; exiting at once\n")
            os._exit(1)
        self.is_made = self._had_signal = True


def serve(
    path: Path, seconds: float | None, as_json: bool, with_repl: bool, control: Path | None
) -> int:
    """Returns the exit status."""
    stop = _StopRequest()
    config = load(path)
    if stop.is_made:  # Importing the tasks' modules may have taken a while.
        return 0
    config = _with_printer(_with_control_socket(config, control), as_json, stop.make)
    runtime = configured(config).start()
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    engine, status = engine_of(runtime), 0
    assert engine is not None
    ask = functools.partial(answer, engine)

    def is_over() -> bool:
        return stop.is_made or engine.is_stopping or time.monotonic() >= deadline

    if with_repl:
        status = _converse(Screen(ask, as_json), is_over)
        stop.take_signals()
    while not (with_repl or is_over()):
        runtime.wait(min(deadline - time.monotonic(), 0.1))
    last_look = next(ask(AdminRequest("tree")))
    runtime.stop()
    # An abandoned actor may be the printer, stuck on a full pipe.
    if last_look is not None and not with_repl and not engine.env.system.abandoned:
        stream = sys.stderr if as_json else sys.stdout
        print(file=stream)
        Screen(ask, False, stream).show(last_look)
    if engine.has_leftovers():
        log_queue.flush()
        os._exit(status)  # A thread that prints while the interpreter exits would abort it.
    return status


def _with_control_socket(config: Config, path: Path | None) -> Config:
    if path is None and config.runtime.control is None:
        try:
            path = sockets.new_default_path()
            sockets.listen(path).close()
        except (TascError, OSError) as error:  # Nobody asked for it, so it is not worth a failure.
            log.warning("control_socket_not_opened", error=str(error))
            return config
        path.unlink()
    settings = dataclasses.replace(config.runtime, control=path or config.runtime.control)
    return dataclasses.replace(config, runtime=settings)


def _with_printer(config: Config, as_json: bool, on_closed: Callable[[], None]) -> Config:
    for declared in config.schedulers:
        if not declared.tasks:
            log.warning("scheduler_is_empty", scheduler=declared.spec.name, remedy=NO_TASK)
    child = Child("(stdout)", Printer, (as_json, on_closed))
    sources = tuple((each.spec.name, ALL) for each in config.schedulers)
    printer = DeclaredSubscriber(child, sources, {"events": True})
    return dataclasses.replace(config, subscribers=(*config.subscribers, printer))


def _converse(screen: Screen, is_over: Callable[[], bool]) -> int:
    from tasc.console import repl

    if repl.is_interactive():  # There Ctrl-C ends a command, and not the program.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return 0 if repl.converse(screen, is_over) else 1
