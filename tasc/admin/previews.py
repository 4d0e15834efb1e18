"""When a task would run next, by its schedule or by one that a person is typing."""

import itertools
import math
from collections.abc import Iterator
from datetime import datetime

from tasc.admin import actions, store_commands
from tasc.admin.sources import Source, now_of
from tasc.admin.words import Reply, iso_time
from tasc.engine.engine import Engine
from tasc.options import format_duration
from tasc.schedules import CronTimes, Own, Terms, changed, checked

SHOWN_TIMES = 5


def schedule(source: Source, task: Reply, changes: Own | None = None) -> Reply:
    """`task` is the reply to `inspect`. Raises `InvalidSetting` if the changes do not fit."""
    base, own = _schedules(source, task["path"])
    wanted = own if changes is None else checked(changed(own, changes))
    terms, first = base.with_own(wanted), None
    if wanted == own and task["next_due"] is not None:
        first = datetime.fromisoformat(task["next_due"]).timestamp()
        if task["interval"] is not None:  # The task may have chosen its own.
            terms = terms._replace(interval=task["interval"] / 1000)
    times = itertools.takewhile(terms.end.__ge__, _times(terms, first, now_of(source)))
    shown = [iso_time(each) for each in itertools.islice(times, SHOWN_TIMES)]
    return {"words": terms.in_words(), "times": shown, "own": _as_typed(own or {})}


def _schedules(source: Source, path: str) -> tuple[Terms, Own | None]:
    if isinstance(source, Engine):
        scheduler, target = actions.task_at(source, path)
        return scheduler.rules.default.terms, scheduler.table.find(target.id).state.own_schedule
    return source.tasks.schedules(store_commands.key_of_task(source, path))


def _times(terms: Terms, first: float | None, now: float) -> Iterator[float]:
    if first is None and terms.interval is not None:
        first = terms.start if terms.start >= now else now + terms.interval
    if first is not None:
        yield first
    if terms.cron is not None:
        after = max(now, terms.start - 0.001, -math.inf if first is None else first)
        yield from CronTimes(terms.cron, terms.zone).times_after(after)
    elif first is not None and terms.interval:
        yield from itertools.count(max(first, now) + terms.interval, terms.interval)


def _as_typed(own: Own) -> dict[str, str | None]:
    typed = {name: iso_time(own[name]) if name in ("start", "end") else own[name] for name in own}
    return typed | ({"interval": format_duration(own["interval"])} if "interval" in own else {})
