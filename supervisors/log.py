"""Log events that follow the application's set-up, and a limit on how many."""

from __future__ import annotations

import logging
import re
import sys
import threading
import traceback
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from supervisors.actors.timers import Timer, Timers

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def safe_repr(value: object, limit: int = 200) -> str:
    """A `repr` that is short, is one line and cannot raise."""
    try:
        text = repr(value)
    except Exception as error:
        text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    return one_line(text, limit)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as one printable line of at most about `limit` characters."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return printable(short).replace("\n", "\\n").replace("\t", "\\t")


def summary(reason: object) -> str:
    """An exit reason in one line: `ValueError: bad price`, or `killed`."""
    if not isinstance(reason, BaseException):
        return one_line(str(reason))
    try:
        text = str(reason)
    except Exception:
        text = "<its str() raised>"
    return one_line(f"{type(reason).__name__}: {text}" if text else type(reason).__name__, 400)


def _structlog_is_configured() -> bool:
    # structlog is slow to import, and an application that configured it has imported it.
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return is_configured is not None and bool(is_configured())


def _render_for_logging(
    logger: logging.Logger, _method: str, event: MutableMapping[str, Any]
) -> tuple[tuple[str], dict[str, Any]]:
    exc_info = event.pop("exc_info", None)
    words = [one_line(str(event.pop("event", "")), 2000)]
    words += [f"{key}={safe_repr(value, 2000)}" for key, value in event.items()]
    line = " ".join(words)
    if isinstance(exc_info, BaseException) and not logger.hasHandlers():
        # Python's last-resort handler would pass the exception's text to the terminal raw.
        return (printable(f"{line}\n{''.join(traceback.format_exception(exc_info))}").rstrip(),), {}
    return (line,), {"exc_info": exc_info}


class Log:
    """Events go to structlog if the application configured it, and else to `logging`.

    With neither set up, `logging` writes warnings and errors to stderr.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._logger = logging.getLogger(name)

    def bind(self, **fields: object) -> Any:
        """A structlog logger that carries `fields`."""
        import structlog

        if _structlog_is_configured():
            return structlog.get_logger(self._name).bind(**fields)
        return structlog.stdlib.BoundLogger(self._logger, [_render_for_logging], fields)

    def wants(self, level: int) -> bool:
        """False if an event of this level would surely be thrown away."""
        return self._logger.isEnabledFor(level) or _structlog_is_configured()

    def emit(self, level: int, event: str, **fields: object) -> None:
        """Log `event`. A broken handler is reported on stderr and harms no actor."""
        if self.wants(level):
            try:
                getattr(self.bind(), logging.getLevelName(level).lower())(event, **fields)
            except Exception:
                if logging.lastResort:
                    record = {"msg": f"could not log {event}", "exc_info": sys.exc_info()}
                    logging.lastResort.handle(logging.makeLogRecord(record))

    def debug(self, event: str, **fields: object) -> None:
        self.emit(logging.DEBUG, event, **fields)

    def info(self, event: str, **fields: object) -> None:
        self.emit(logging.INFO, event, **fields)

    def warning(self, event: str, **fields: object) -> None:
        self.emit(logging.WARNING, event, **fields)

    def error(self, event: str, **fields: object) -> None:
        self.emit(logging.ERROR, event, **fields)


class Throttle:
    """Logs the first few events of each name in a window, then how many more there were."""

    BURST = 10
    WINDOW_SECONDS = 10.0

    def __init__(self, log: Log, timers: Timers, **fields: object) -> None:
        self._log = log
        self._timers = timers
        self._fields = fields
        self._counts: dict[str, int] = {}
        self._window: Timer | None = None
        self._lock = threading.Lock()  # A count added during a flush would never be reported.

    def emit(self, level: int, event: str, **fields: object) -> None:
        with self._lock:
            count = self._counts[event] = self._counts.get(event, 0) + 1
            if self._window is None:
                self._window = self._timers.after(self.WINDOW_SECONDS, Throttle.flush, self)
        if count <= self.BURST:
            self._log.emit(level, event, **self._fields, **fields)

    def flush(self) -> None:
        """End the window, and report what it held back."""
        with self._lock:
            counts, self._counts = self._counts, {}
            if self._window is not None:
                self._window.cancel()
                self._window = None
        for event, count in counts.items():
            if count > self.BURST:
                self._log.warning(
                    "log_events_suppressed", **self._fields, name=event, count=count - self.BURST
                )


log = Log("supervisors")
