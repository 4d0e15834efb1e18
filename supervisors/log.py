"""Log events that follow the application's set-up, and text that is safe to show.

A log handler may block for any time, and events arise under locks and on the timer thread. So an
event is queued, and a worker calls the handlers.
"""

import atexit
import contextvars
import functools
import inspect
import logging
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

from supervisors.interrupts import guarded

MAX_QUEUED = 100_000
"""Beyond this many waiting events, new ones are only counted. Warnings get twice the room."""
EXIT_TIMEOUT = 5.0

_RESERVED_BY_LOGGING = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


class Log:
    """Events go to structlog if the application configured it, and else to `logging`.

    With neither set up, `logging` writes warnings and errors to stderr. A field that holds an
    exception is shown as its `summary`, so the exception's `__str__` runs on the writer too.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._logger = logging.getLogger(name)

    def bind(self, **fields: object) -> Any:
        """A structlog logger that carries `fields`, and calls the handlers itself."""
        import structlog

        if _structlog_is_configured():
            return structlog.get_logger(self._name).bind(**fields)
        return structlog.stdlib.BoundLogger(self._logger, [render_for_logging], fields)

    def wants(self, level: int) -> bool:
        """False if an event of this level would surely be thrown away."""
        logger = self._logger
        # Not `isEnabledFor`, which takes a lock that an interrupt could leave held.
        is_enabled = level >= logger.getEffectiveLevel() and level > logger.manager.disable
        return (is_enabled and not logger.disabled) or _structlog_is_configured()

    def emit(self, level: int, event: str, **fields: object) -> None:
        """Queue `event`. It never blocks, and runs no user code."""
        if self.wants(level):
            run = contextvars.copy_context().run
            write = functools.partial(run, self._write, level, event, fields, time.time())
            log_queue.put(write, level)

    def info(self, event: str, **fields: object) -> None:
        self.emit(logging.INFO, event, **fields)

    def warning(self, event: str, **fields: object) -> None:
        self.emit(logging.WARNING, event, **fields)

    def error(self, event: str, **fields: object) -> None:
        self.emit(logging.ERROR, event, **fields)

    def write(self, level: int, event: str, **fields: object) -> None:
        """Call the handlers now. A broken one is reported on stderr."""
        if self.wants(level):
            self._write(level, event, fields, time.time())

    def _write(self, level: int, event: str, fields: dict[str, object], at: float) -> None:
        try:
            for key, value in fields.items():
                if isinstance(value, BaseException):
                    fields[key] = formattable(value) if key == "exc_info" else summary(value)
            if _structlog_is_configured():
                self._write_to_structlog(level, event, fields)
            else:
                self._write_to_logging(level, event, fields, at)
        except BaseException as error:
            report_broken_handler(event, error)

    def _write_to_structlog(self, level: int, event: str, fields: dict[str, object]) -> None:
        method = getattr(self.bind(), logging.getLevelName(level).lower())
        try:
            method(event, **fields)
        except KeyError as error:  # `render_to_log_kwargs` may pass a name that `logging` reserves.
            if "LogRecord" not in str(error):
                raise
            renamed = {key: f"{key}_" for key in _RESERVED_BY_LOGGING - {"exc_info"}}
            method(event, **{renamed.get(key, key): each for key, each in fields.items()})

    def _write_to_logging(self, level: int, event: str, fields: dict[str, Any], at: float) -> None:
        # Not through structlog: a child that is forked during its import would hang on that lock.
        (line,), options = render_for_logging(self._logger, "", {"event": event, **fields})
        error = options.get("exc_info")
        exc_info = None if error is None else (type(error), error, error.__traceback__)
        record = self._logger.makeRecord(self._name, level, __file__, 0, line, (), exc_info)
        record.created, record.msecs = at, at % 1 * 1000
        self._logger.handle(record)


class LogQueue:
    """The events of all loggers, which one worker at a time writes in order."""

    def __init__(self) -> None:
        self.submit: Callable[[Callable[[], object]], object] = lambda write: write()
        """Hands the writing to a worker, once there is an actor system."""
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must not repeat its parent's events."""
        self._writes: deque[Callable[[], object]] = deque()
        self._dropped = 0
        self._writing = guarded(threading.Lock())  # Two writers at once would reorder the events.

    def put(self, write: Callable[[], object], level: int) -> None:
        if len(self._writes) >= MAX_QUEUED * (1 if level < logging.WARNING else 2):
            self._dropped += 1
            return
        self._writes.append(write)
        if not self._writing.locked():
            self.submit(self._write_all)

    def flush(self, timeout: float = 0.5) -> None:
        """Wait until the events so far are written, for at most `timeout` seconds."""
        if self._writes:
            written = threading.Lock()
            written.acquire()
            self.put(written.release, logging.CRITICAL)
            written.acquire(timeout=timeout)

    def flush_latest(self) -> None:
        """Wait briefly for the event just queued. Older ones still waiting show a slow handler."""
        if len(self._writes) == 1:
            self.flush(0.05)

    def flush_at_exit(self) -> None:
        if self._writes and not self._writing.locked():
            time.sleep(0.05)
            if not self._writing.locked():  # No worker came: Python 3.12 starts none at exit.
                self._write_all()
        self.flush(EXIT_TIMEOUT)

    def _write_all(self) -> None:
        # Checked again after the release: `put` submits nothing while the lock is held.
        while self._writes and self._writing.acquire(blocking=False):
            try:
                while self._writes:
                    self._writes[0]()  # It stays queued until written, so that `flush` waits.
                    self._writes.popleft()
                if dropped := self._dropped:
                    self._dropped -= dropped
                    log.warning("log_events_suppressed", name="*", count=dropped)
            finally:
                self._writing.release()


def report_broken_handler(event: str, error: BaseException) -> None:
    if logging.lastResort:
        text = printable(f"could not log {event}\n{format_traceback(error)}")
        logging.lastResort.handle(logging.makeLogRecord({"msg": text.rstrip()}))


def _structlog_is_configured() -> bool:
    # structlog is slow to import, and an application that configured it has imported it.
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return is_configured is not None and bool(is_configured())


def render_for_logging(
    logger: logging.Logger, _method: str, event: MutableMapping[str, Any]
) -> tuple[tuple[str], dict[str, Any]]:
    exc_info = event.pop("exc_info", None)
    words = [one_line(str(event.pop("event", "")), 2000)]
    words += [f"{one_line(str(key))}={safe_repr(value, 2000)}" for key, value in event.items()]
    line = " ".join(words)
    if isinstance(exc_info, BaseException) and not logger.hasHandlers():
        # Python's last-resort handler would pass the exception's text to the terminal raw.
        return (printable(f"{line}\n{format_traceback(exc_info)}").rstrip(),), {}
    return (line,), {"exc_info": exc_info}


# Users' values and exceptions as text that is safe to show. None of these raises.


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as one printable line of at most about `limit` characters."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return printable(short).replace("\n", "\\n").replace("\t", "\\t")


def safe_repr(value: object, limit: int = 200) -> str:
    """A `repr` that is short and is one line."""
    try:
        text = repr(value)
    except Exception as error:
        text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    return one_line(text, limit)


def summary(reason: object) -> str:
    """An exit reason in one line: `ValueError: bad price`, or `killed`."""
    if not isinstance(reason, BaseException):
        return one_line(str(reason))
    try:
        text = str(reason)
    except Exception:
        text = "<its str() raised>"
    return one_line(f"{type(reason).__name__}: {text}" if text else type(reason).__name__, 400)


def formattable(error: BaseException) -> BaseException:
    """`error`, or a stand-in with its traceback if the `traceback` module would raise on it.

    That happens with a `__getattr__` that raises `KeyError`, as many API clients' errors have.
    """
    try:
        list(traceback.TracebackException.from_exception(error, limit=0).format())
    except Exception:
        return Exception(summary(error)).with_traceback(error.__traceback__)
    return error


def format_traceback(error: BaseException) -> str:
    """The exception with its traceback, as Python prints it."""
    return "".join(traceback.format_exception(formattable(error)))


# What users' functions take


def signature_of(function: Callable[..., Any], follow_wrapped: bool = False) -> inspect.Signature:
    """Its annotations may name what is defined later, or is imported only for a type checker."""
    if sys.version_info >= (3, 14):  # It evaluates them here, and by default they must all exist.
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


log = Log("supervisors")
log_queue = LogQueue()
atexit.register(log_queue.flush_at_exit)
