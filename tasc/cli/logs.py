"""The log of the `tasc` command. A config's own modules may set structlog up differently."""

import functools
import logging
import os
import sys
from collections.abc import MutableMapping
from typing import Any, TextIO

from supervisors.lowlevel import format_traceback, one_line, printable, safe_repr
from tasc.execution import process
from tasc.values.jsonable import to_json


def send_to_stderr(is_json: bool = False, level: str = "INFO") -> None:
    import structlog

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
            *(as_json if is_json else as_text),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level)),
        logger_factory=lambda *_: _Stderr(),
    )


class _Stderr:
    """Looks up `sys.stderr` each time, since a prompt replaces it to keep its line clean."""

    def __getattr__(self, _level: str) -> Any:
        return lambda line: sys.stderr.write(f"{line}\n")


def _keep_text_as_text(_logger: object, _method: str, event: MutableMapping[str, Any]) -> Any:
    return {one_line(str(key)): _as_text(key, value) for key, value in event.items()}


def _as_text(key: str, value: object) -> object:
    if key == "exc_info" or isinstance(value, int | float | None):
        return value
    return one_line(value, 4000) if isinstance(value, str) else safe_repr(value, 4000)


def _write_traceback(stream: TextIO, exc_info: Any) -> None:
    lines = printable(format_traceback(exc_info[1])).splitlines()
    stream.write("".join(f"\n    {line}" for line in lines))
