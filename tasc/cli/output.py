"""The subscriber that prints every message of `tasc run`."""

import os
import sys
import time
from collections.abc import Callable

from supervisors import Actor
from supervisors.lowlevel import one_line, safe_repr
from tasc.log import log
from tasc.subscriptions.events import Emitted, Lagged
from tasc.values.jsonable import to_json

MAX_LINE = 10_000


class Printer(Actor):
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
    is_text = isinstance(value, str)
    return one_line(str(value), MAX_LINE) if is_text else safe_repr(value, MAX_LINE)


def _json_line(event: Emitted) -> str:
    fields = {"scheduler": event.scheduler, "task_id": event.task_id, "seq": event.seq}
    return to_json({**fields, "message": event.message})
