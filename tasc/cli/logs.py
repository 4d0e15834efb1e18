"""The log of the `tasc` command. A config's own modules may set structlog up differently."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import MutableMapping
from typing import Any, TextIO

from supervisors.lowlevel import one_line, printable, safe_repr
from tasc.execution import process


def send_to_stderr() -> None:
    import structlog

    process.preparations.add(send_to_stderr)  # Left alone, structlog would print to stdout there.
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.dev.set_exc_info,
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            _keep_text_as_text,
            structlog.dev.ConsoleRenderer(
                20,
                colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
                exception_formatter=_write_traceback,
                sort_keys=False,
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(),
    )


class _Stderr:
    """Looks up `sys.stderr` each time, since a prompt replaces it to keep its line clean."""

    def __getattr__(self, _level: str) -> Any:
        return lambda line: sys.stderr.write(f"{line}\n")


def _keep_text_as_text(_logger: object, _method: str, event: MutableMapping[str, Any]) -> Any:
    for key, value in event.items():
        if isinstance(value, str):
            event[key] = one_line(value, 4000)
        elif key != "exc_info" and not isinstance(value, int | float | None):
            event[key] = safe_repr(value, 4000)
    return event


def _write_traceback(stream: TextIO, exc_info: Any) -> None:
    lines = printable("".join(traceback.format_exception(*exc_info))).splitlines()
    stream.write("".join(f"\n    {line}" for line in lines))
