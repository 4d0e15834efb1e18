"""What can be said of a stored task without its scheduler."""

import math
from datetime import UTC, datetime
from typing import Any

from tasc.cluster.mirror import Mirror, StoredTask
from tasc.cluster.records import Membership, Progress
from tasc.errors import StoreError
from tasc.schedules import CronTimes, Terms
from tasc.tasks.views import TaskInfo, trouble_by
from tasc.values.codec import Codec
from tasc.values.showing import shown_part

_UNKNOWN = Terms(None, None, UTC)


def unreadable(cause: object) -> StoreError:
    return StoreError(f"the stored task cannot be read: {cause}. Stopping the task discards it")


def describe_stored(
    scheduler: str, stored: StoredTask, mirror: Mirror, codec: Codec, now: float
) -> TaskInfo:
    """The counts are each node's own, and so are 0."""
    membership, progress = stored.membership, stored.progress
    nodes = tuple(mirror.nodes[each] for each in mirror.members(stored))
    facts: dict[str, Any] = {"task_id": shown_part(stored.key.partition("\t")[2])}
    facts |= dict.fromkeys(("state", "interval", "next_due", "last_error"))
    try:
        if membership is None or stored.damage:
            raise ValueError(stored.damage or "its list of nodes is missing")
        facts["task_id"] = codec.unpack(membership.id)
        facts |= _of_schedule(membership, progress, now)
        facts["state"] = progress and codec.unpack(progress.read_state())
        unheld = "lingering" if membership.lingers else "dormant"
        facts["status"] = "paused" if membership.paused else "remote" if nodes else unheld
    except (ValueError, OverflowError) as error:
        facts |= {"status": "unreadable", "last_error": unreadable(error)}
    facts |= dict.fromkeys(("subscribers", "runs", "crashes", "timeouts", "abandoned"), 0)
    facts |= {"owner": nodes[0] if nodes else None, "nodes": nodes, "detached": stored.is_detached}
    return TaskInfo(scheduler=scheduler, **facts)


def trouble_of_stored(stored: StoredTask, task: TaskInfo, now: float) -> str | None:
    progress = stored.progress
    is_running = progress is not None and progress.started is not None and task.owner is not None
    due = None if is_running or task.next_due is None else task.next_due.timestamp()
    return trouble_by(task.status, progress is not None and progress.is_failing, due, now)


def schedulers_terms(progress: Progress | None) -> Terms:
    """As far as they show through the task's own schedule."""
    if progress is None or not {"cron", "interval"}.isdisjoint(progress.own or ()):
        return _UNKNOWN
    return _UNKNOWN.with_text(progress.schedule)


def _of_schedule(membership: Membership, progress: Progress | None, now: float) -> dict[str, Any]:
    own, planned = membership.schedule or {}, (progress and progress.own) or {}
    if progress is not None and own == planned:
        terms = _UNKNOWN.with_text(progress.schedule).with_own(own)
        terms, due = terms._replace(interval=progress.interval), progress.due
    else:  # No node has planned by this schedule yet.
        terms = schedulers_terms(progress).with_own(own)
        line = None if terms.cron is None else CronTimes(terms.cron, terms.zone)
        due = None if line is None else line.after(max(now, terms.start - 0.001))
    if due is not None and (due == math.inf or due > terms.end):
        due = None
    if progress is not None and (progress.retry or progress.owed):
        due = (progress.retry or progress.owed)[0]
    if progress is not None and due is not None:
        due = max(due, progress.backoff_ends or due)

    def moment(time: float | None) -> datetime | None:
        return None if time is None else datetime.fromtimestamp(time, terms.zone)

    return {
        "schedule": terms.in_words(),
        "interval": None if terms.interval is None else round(terms.interval * 1000),
        "next_due": None if membership.paused else moment(due),
        "last_success": moment(progress.succeeded_at if progress else None),
    }
