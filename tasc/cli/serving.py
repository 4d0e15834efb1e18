"""`tasc run`: a runtime in the foreground, until a signal or its time is up."""

import functools
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from supervisors import Child
from supervisors.lowlevel import log_queue
from tasc.admin.commands import AdminRequest, answer
from tasc.cli import web
from tasc.cli.output import Printer
from tasc.cli.targets import open_runtime
from tasc.config.declared import DeclaredSubscriber
from tasc.console import sockets
from tasc.console.screen import Screen
from tasc.engine import collector
from tasc.engine.signals import Signals
from tasc.errors import TascError
from tasc.launcher import Launcher
from tasc.log import log
from tasc.runtime import launcher_of
from tasc.settings import options
from tasc.settings.durations import to_seconds


class How(NamedTuple):
    duration: str | None
    as_json: bool
    with_repl: bool
    control: Path | None
    dashboard: str | None
    logs_as_json: bool


@collector.tuned()
def serve(target: str, how: How) -> int:
    """Returns the exit status."""
    seconds = math.inf
    if how.duration is not None:
        seconds = options.read_one("--for", how.duration, to_seconds)
    (signals := Signals()).take()
    launcher = launcher_of(runtime := open_runtime(target))
    if signals.should_stop:  # Importing the tasks' modules may have taken a while.
        return 0
    signals.take_sighup()
    as_json, with_repl = how.as_json, how.with_repl
    socket_problem = _ask_for_control_socket(launcher, how.control)
    printer = Child("(stdout)", Printer, (as_json, signals.ask_to_stop))
    launcher.declarations.add_subscriber(DeclaredSubscriber(printer, None, {"events": True}))
    server = None
    if how.dashboard is not None:
        server = web.open_server("--web", how.dashboard, launcher.source, read_only=False)
    runtime.start()
    if server is not None:
        web.start(server, how.logs_as_json)
    deadline = time.monotonic() + seconds
    engine, status = launcher.engine, 0
    assert engine is not None
    if socket_problem is not None:
        log.warning("control_socket_not_opened", error=socket_problem)
    for name, declared in launcher.declarations.base.schedulers.items():
        if not declared.tasks:
            engine.schedulers[name].warn_if_never_used()
    ask = functools.partial(answer, engine)
    is_over = functools.partial(signals.is_over, engine, deadline)
    if with_repl:
        status = _converse(Screen(ask, as_json), is_over)
        signals.take()
    while not (with_repl or is_over()):
        runtime.wait(min(deadline - time.monotonic(), 0.1))
    last_look = next(ask(AdminRequest("tree")))
    runtime.stop()
    if server is not None:
        server.close()
    has_room = not with_repl and not (as_json and how.logs_as_json)
    # An abandoned actor may be the printer, stuck on a full pipe.
    if last_look is not None and has_room and not engine.env.system.abandoned:
        stream = sys.stderr if as_json else sys.stdout
        print(file=stream)
        Screen(ask, False, stream).show(last_look)
    if engine.has_leftovers():
        log_queue.flush()
        os._exit(status)  # A thread that prints while the interpreter exits would abort it.
    return status


def _ask_for_control_socket(launcher: Launcher, path: Path | None) -> str | None:
    """Returns why there can be no default one. Nobody asked for it, so that is no failure."""
    if path is None and launcher.settings.control is None:
        try:
            path = sockets.new_default_path()
            sockets.listen(path).close()
        except (TascError, OSError) as error:
            return str(error)
        path.unlink()
    if path is not None:
        launcher.open_control_socket(path)
    return None


def _converse(screen: Screen, is_over: Callable[[], bool]) -> int:
    from tasc.console import repl

    if repl.is_interactive():  # There Ctrl-C ends a command, and not the program.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return 0 if repl.converse(screen, is_over) else 1
