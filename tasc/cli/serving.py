"""The commands that keep running, `tasc run` and `tasc web`: their targets, log and output."""

import functools
import logging
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from supervisors import Actor, Child
from supervisors.lowlevel import (
    format_traceback,
    log_queue,
    one_line,
    printable,
    render_for_logging,
    safe_repr,
)
from tasc import options
from tasc.admin.commands import AdminRequest, answer
from tasc.admin.sources import Source
from tasc.config.declarations import DeclaredSubscriber
from tasc.config.file import import_reference
from tasc.console.control import listen_at, new_default_path
from tasc.console.render import Screen
from tasc.engine.applying import Ending, Signals, restart_at_changes, tuned_collector
from tasc.engine.engine import Stored
from tasc.errors import ConfigError, InvalidSetting, TascError
from tasc.execution import process
from tasc.launcher import Launcher
from tasc.log import log
from tasc.runtime import Runtime, launcher_of
from tasc.subscriptions import Emitted, Lagged
from tasc.values.showing import to_json

if TYPE_CHECKING:
    from tasc.web.routes import WebServer

MAX_LINE, MAX_FIELD = 10_000, 4000
_REFERENCE = re.compile(r"(?!sqlite:|postgres)([^:]*/)?([\w.-]+?)(?:\.py)?:([\w.]+)")


class How(NamedTuple):
    """The flags of `tasc run`."""

    duration: str | None
    as_json: bool
    with_repl: bool
    control: Path | None
    dashboard: str | None
    logs_as_json: bool
    pools: str | None
    no_schedulers: bool
    drain: bool
    reload: bool


@tuned_collector()
def serve(target: str, how: How) -> int:
    """`tasc run`, until a signal or its time is up. Returns the exit status."""
    seconds = math.inf
    if how.duration is not None:
        seconds = options.read_one("--for", how.duration, options.to_seconds)
    signals = Signals()
    signals.take()
    if how.reload and signals.restarter is None:
        return restart_at_changes(signals, "--reload", Path(target).parent)
    runtime = open_runtime(target)
    launcher = launcher_of(runtime)
    launcher.take_role(how.pools, not how.no_schedulers, "--pools")
    if signals.should_stop:  # Importing the tasks' modules may have taken a while.
        return 0
    signals.take_sighup()
    socket_problem = _ask_for_control_socket(launcher, how.control)
    printer = Child("(stdout)", Printer, (how.as_json, signals.ask_to_stop))
    launcher.declarations.add_subscriber(DeclaredSubscriber(printer, None, {"events": True}))
    server = None
    if how.dashboard is not None:
        server = _open_dashboard("--web", how.dashboard, launcher.source, read_only=False)
    runtime.start()
    if server is not None:
        _start_dashboard(server, how.logs_as_json)
    engine, status = launcher.engine, 0
    assert engine is not None
    ending = Ending(engine, signals, how.drain, seconds)
    if socket_problem is not None:
        log.warning("control_socket_not_opened", error=socket_problem)
    for name, declared in launcher.declarations.base.schedulers.items():
        if not declared.tasks and not how.no_schedulers:
            engine.schedulers[name].warn_if_never_used()
    ask = functools.partial(answer, engine)
    if how.with_repl:
        status = _converse(Screen(ask, how.as_json), ending.has_come)
        signals.take()
    while not (how.with_repl or ending.has_come()):
        runtime.wait(min(ending.deadline - time.monotonic(), 0.1))
    last_look = next(ask(AdminRequest("tree")))
    runtime.stop()
    if server is not None:
        server.close()
    has_room = not how.with_repl and not how.logs_as_json
    # An abandoned actor may be the printer, stuck on a full pipe.
    if last_look is not None and has_room and not engine.env.system.abandoned:
        stream = sys.stderr if how.as_json else sys.stdout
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
            path = new_default_path()
            listen_at(path).close()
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


class Printer(Actor):
    """The subscriber that prints every message of `tasc run`."""

    def __init__(self, as_json: bool, on_closed: Callable[[], object]) -> None:
        super().__init__()
        self._as_json = as_json
        self._on_closed = on_closed

    def on_receive(self, message: object) -> None:
        if isinstance(message, Lagged):
            log.warning("messages_not_printed", count=message.missed, remedy="read stdout faster")
        if not isinstance(message, Emitted):  # The log tells of the rest.
            return
        try:
            sys.stdout.write(f"{_json_line(message) if self._as_json else _line(message)}\n")
        except BrokenPipeError:  # As under `tasc run | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self._on_closed()


def _line(event: Emitted) -> str:
    path = f"{event.scheduler}/{_as_text(event.task_id)}"
    return f"{time.strftime('%H:%M:%S')} {one_line(path):<18} {_as_text(event.message)}"


def _as_text(value: object) -> str:
    return one_line(str(value), MAX_LINE) if isinstance(value, str) else safe_repr(value, MAX_LINE)


def _json_line(event: Emitted) -> str:
    fields = {"scheduler": event.scheduler, "task_id": event.task_id, "seq": event.seq}
    return to_json({**fields, "message": event.message})


# `tasc web`, and what `tasc run --web` shares with it.


def serve_store(store: str, namespace: str, listen: str, read_only: bool) -> None:
    log_to_stderr()
    stored = open_working_store(store, namespace)
    server = _open_dashboard("--listen", listen, lambda: stored, read_only)
    with Signals() as signals:
        _start_dashboard(server, as_json=False)
        signals.wait_for_stop()
        server.close()
    log_queue.flush()


def _open_dashboard(
    flag: str, text: str, source: Callable[[], Source], read_only: bool
) -> "WebServer":
    def read(value: object) -> options.Address:
        options.need_extra("web", "starlette", "jinja2", "uvicorn")
        return options.address(f"127.0.0.1:{value}" if text.isdecimal() else value)

    address = options.read_one(flag, text, read)
    from tasc.web.routes import WebServer

    return WebServer(address, source, read_only)


def _start_dashboard(server: "WebServer", as_json: bool) -> None:
    """The URL is no log line, since it must be seen at any log level."""
    server.start()
    event = {"event": "dashboard_served", "url": server.url}
    line = to_json(event) if as_json else f"The dashboard is at {server.url}"
    sys.stderr.write(f"{line}\n")


# What a command is pointed at: a config file, `module:runtime`, or a store.


def open_runtime(target: str) -> Runtime:
    """Raises `ConfigError`."""
    if (parts := _REFERENCE.fullmatch(target)) is None or Path(target).exists():
        if target.endswith(".py"):
            raise ConfigError(printable(f"{target}: name the runtime in it, as in {target}:rt"))
        return Runtime.from_config(target)
    folder, module, name = parts.groups("")
    try:
        found = import_reference(f"{module}:{name}", Path(folder).absolute())
    except ValueError as error:
        raise ConfigError(printable(f"{target}: {error}")) from error.__cause__
    if not isinstance(found, Runtime):
        raise ConfigError(printable(f"{target} is {safe_repr(found)}; name a tasc.Runtime"))
    if launcher_of(found).engine is not None:
        remedy = 'start it only under `if __name__ == "__main__":`'
        raise ConfigError(printable(f"{target} was started by its import; {remedy}"))
    launcher_of(found).follow_environment()
    return found


def open_store(store: str, namespace: str) -> Stored:
    is_config = store.endswith(".toml") and "://" not in store
    if is_config or (_REFERENCE.fullmatch(store) and "@" not in store):
        return launcher_of(open_runtime(store)).ensure_stored()
    url = options.read_url(store)
    if url.file is not None and not url.file.is_file():
        raise InvalidSetting("--store", str(url), f"there is no file {url.file}; check the path")
    return Stored(url, options.read_one("--namespace", namespace, options.text))


def open_working_store(store: str, namespace: str) -> Stored:
    """For a command that stays up. A store that fails is refused at once."""
    stored = open_store(store, namespace)
    stored.tasks.nodes()
    return stored


# The log of the `tasc` command. A config's own modules may set structlog up differently.


def log_to_stderr(is_json: bool = False, level: str = "INFO") -> None:
    import structlog

    if structlog.is_configured():  # By the application, as in Django's settings.
        return
    # Left alone, structlog would print to stdout there.
    process.preparations["logging"] = functools.partial(log_to_stderr, is_json, level)
    as_text: list[Any] = [
        structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S", utc=False),
        _keep_text_as_text,
        structlog.dev.ConsoleRenderer(
            20,
            colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
            exception_formatter=_write_traceback,
            sort_keys=False,
        ),
    ]
    as_json: list[Any] = [
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.ExceptionRenderer(lambda exc_info: format_traceback(exc_info[1])),
        lambda _logger, _method, event: to_json(event),
    ]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.dev.set_exc_info,
            functools.partial(_pass_to_logging, not is_json),
            *(as_json if is_json else as_text),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level)),
        logger_factory=_Stderr,
    )


class _Stderr:
    """Looks up `sys.stderr` each time, since a prompt replaces it to keep its line clean."""

    def __init__(self, name: str | None = None, *_: object) -> None:
        self.name = name

    def __getattr__(self, _level: str) -> Any:
        return lambda line: sys.stderr.write(f"{line}\n")


def _pass_to_logging(
    may_leave_it_there: bool, logger: _Stderr, method: str, event: MutableMapping[str, Any]
) -> Any:
    """Error mail and Sentry listen to `logging`. What it prints to stderr is not printed twice."""
    import structlog

    if logger.name not in ("tasc", "supervisors"):
        return event
    target, level = logging.getLogger(logger.name), getattr(logging, event["level"].upper())
    if not target.isEnabledFor(level):
        return event
    if not target.hasHandlers():
        target.addHandler(logging.NullHandler())  # Or Python's last resort would print it.
    fields = {key: value for key, value in event.items() if key != "level"}
    (line,), keywords = render_for_logging(target, method, fields)
    target.log(level, line, **keywords)
    if may_leave_it_there and _reaches_stderr(target, level):
        raise structlog.DropEvent
    return event


def _reaches_stderr(logger: logging.Logger | None, level: int) -> bool:
    while logger is not None:
        for handler in logger.handlers:
            is_stderr = getattr(handler, "stream", None) is sys.stderr
            if is_stderr and handler.level <= level and not handler.filters:
                return True
        logger = logger.parent if logger.propagate else None
    return False


def _keep_text_as_text(_logger: object, _method: str, event: MutableMapping[str, Any]) -> Any:
    return {one_line(str(key)): _field_as_text(key, value) for key, value in event.items()}


def _field_as_text(key: str, value: object) -> object:
    if key == "exc_info" or isinstance(value, int | float | None):
        return value
    return one_line(value, MAX_FIELD) if isinstance(value, str) else safe_repr(value, MAX_FIELD)


def _write_traceback(stream: TextIO, exc_info: Any) -> None:
    lines = printable(format_traceback(exc_info[1])).splitlines()
    stream.write("".join(f"\n    {line}" for line in lines))
