"""The log of the `tasc` command. A config's own modules may set structlog up differently."""

import functools
import logging
import os
import sys
from collections.abc import MutableMapping
from typing import Any, TextIO

from supervisors.lowlevel import (
    format_traceback,
    one_line,
    printable,
    render_for_logging,
    safe_repr,
)
from tasc.execution import process
from tasc.values.jsonable import to_json


def send_to_stderr(is_json: bool = False, level: str = "INFO") -> None:
    import structlog

    if structlog.is_configured():  # By the application, as in Django's settings.
        return
    # Left alone, structlog would print to stdout there.
    process.preparations["logging"] = functools.partial(send_to_stderr, is_json, level)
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
    (line,), options = render_for_logging(target, method, fields)
    target.log(level, line, **options)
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
    return {one_line(str(key)): _as_text(key, value) for key, value in event.items()}


def _as_text(key: str, value: object) -> object:
    if key == "exc_info" or isinstance(value, int | float | None):
        return value
    return one_line(value, 4000) if isinstance(value, str) else safe_repr(value, 4000)


def _write_traceback(stream: TextIO, exc_info: Any) -> None:
    lines = printable(format_traceback(exc_info[1])).splitlines()
    stream.write("".join(f"\n    {line}" for line in lines))
