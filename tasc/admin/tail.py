"""The `tail` command: messages and events as they come."""

import math
import re
from collections.abc import Iterator

from supervisors.lowlevel import summary
from tasc.admin.sources import resolve
from tasc.admin.words import Reply, task_path, value_fields
from tasc.engine.engine import Engine
from tasc.errors import TascError, TaskEnded, TaskEvicted
from tasc.subscriptions import ALL, Emitted, Event, Lagged, Subscription, TaskFailed

BUFFER = 1000


def tail(engine: Engine, text: str) -> Iterator[Reply | None]:
    left, path = split_count(text)
    path, events = listen(engine, path)
    with events:
        yield None
        yield from _replies(events, path, left)


def _replies(events: Subscription[Event], path: str, left: float) -> Iterator[Reply | None]:
    """A function of its own: on 3.13, a Ctrl-C at the condition would skip a `with`."""
    while left > 0:
        try:
            yield describe(events.get(0.25), path)
            left -= 1
        except TimeoutError:
            yield None
        except (TaskEnded, TaskEvicted):
            return


def listen(engine: Engine, path: str, replay: bool = False) -> tuple[str, Subscription[Event]]:
    """The path as it is shown, and the subscription, which the caller must close."""
    target = resolve(engine, path)
    if target.scheduler is None:
        raise TascError(f"tail is for a task or a scheduler, and {target.path} is neither")
    name, task_id = target.scheduler.name, ALL if target.task is None else target.id
    delivery = {"events": True, "buffer": BUFFER, "replay": replay}
    return target.path, engine.subscribe(name, task_id, None, delivery)


def split_count(text: str) -> tuple[float, str]:
    """The count of `-n COUNT PATH`, which is endless if it is left out, and the path."""
    option = re.match(r"-n\s*(\d{1,9})\s+", text)
    return (int(option[1]), text[option.end() :]) if option else (math.inf, text)


def describe(event: Event, tailed: str) -> Reply:
    if isinstance(event, Lagged):
        return {"event": "lagged", "path": tailed, "missed": event.missed}
    path = task_path(event.scheduler, event.task_id)
    match event:
        case Emitted(seq=seq, message=message):
            return {"event": "emitted", "path": path, "seq": seq} | value_fields("message", message)
        case TaskFailed(phase=phase, reason=reason, evicted=evicted):
            kind = "evicted" if evicted else "init_failed" if phase == "init" else "crashed"
            return {"event": kind, "path": path, "error": summary(reason)}
    return {"event": "stopped", "path": path}
