"""Who owns a task, and when it is forgotten: the writes that each intent comes to.

These are plain functions of what is stored of a task. Each one that depends on the task's
membership rewrites it, so that the store refuses the later of two that race.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from tasc.cluster.mirror import Mirror, StoredTask
from tasc.cluster.records import PROGRESS, REQUEST, ChangeEvent, Membership, Progress, StoredRequest
from tasc.schedules import MAX_INTERIM, Own, changed, checked
from tasc.store import Write
from tasc.store.task_log import MEMBERSHIP, NO_SESSION
from tasc.values.codec import to_text

DORMANT_SECONDS = 7 * 86400.0


class EditContext(NamedTuple):
    mirror: Mirror
    session: str
    now: float


def enrol(
    id: Any,
    requests: dict[str, StoredRequest],
    declared: bool | None,
    stored: StoredTask,
    context: EditContext,
    own: Own | None = None,
) -> list[Write]:
    """Join the priority list at the back, unless this node is in it, and leave these requests."""
    if stored.damage:
        return []
    membership = replace(stored.membership or Membership(id), forget_at=None, lingers=False)
    if context.session != NO_SESSION:
        sessions = dict.fromkeys([*context.mirror.members(stored), context.session])
        membership = replace(membership, sessions=tuple(sessions))
    if declared is not None:
        membership = replace(membership, declared=declared)
    if own is not None:
        membership = _with_schedule(membership, stored.progress, own, context.now)
    new = [
        _put(stored, REQUEST + t, request)
        for t, request in requests.items()
        if t not in stored.requests
    ]
    return [_put(stored, MEMBERSHIP, membership), *new]


def enrol_for_client(
    id: Any,
    requests: dict[str, StoredRequest],
    own: Own | None,
    stored: StoredTask,
    context: EditContext,
) -> list[Write]:
    """A client joins no priority list, and only leaves its requests."""
    return enrol(id, requests, False, stored, context._replace(session=NO_SESSION), own)


def leave(linger: float | None, stored: StoredTask, context: EditContext) -> list[Write]:
    """With no `linger`, it is the node that leaves, and not its last subscriber."""
    members = context.mirror.members(stored)
    if stored.membership is None or context.session not in members:
        return []
    members.remove(context.session)
    membership = replace(stored.membership, sessions=tuple(members))
    if members or stored.is_detached or stored.damage:
        return [_put(stored, MEMBERSHIP, membership), *_give_back_run(stored, context)]
    if linger == 0 or stored.progress is None:
        return _erase(stored, ChangeEvent("forgotten"))
    forget_at = context.now + (DORMANT_SECONDS if linger is None else linger)
    membership = replace(membership, forget_at=forget_at, lingers=linger is not None)
    return [
        _put(stored, MEMBERSHIP, membership),
        *_give_back_run(stored, context),
        *(_put(stored, REQUEST + t) for t in stored.requests),
    ]


def leave_with_session(stored: StoredTask, context: EditContext) -> list[Write]:
    """The end of the session is about to hand over all that has a future."""
    if stored.is_detached or len(context.mirror.members(stored)) > 1:
        return _give_back_run(stored, context)
    return leave(None, stored, context)


def hand_over(heir: str, stored: StoredTask, context: EditContext) -> list[Write]:
    members = context.mirror.members(stored)
    if stored.membership is None or members[:1] != [context.session] or heir not in members:
        return []
    sessions = tuple(dict.fromkeys([heir, *members]))
    return [_put(stored, MEMBERSHIP, replace(stored.membership, sessions=sessions))]


def reschedule(changes: Own, stored: StoredTask, context: EditContext) -> list[Write]:
    """Raises `InvalidSetting`."""
    if (membership := stored.membership) is None:
        return []
    own = checked(changed(membership.schedule, changes))
    return [_put(stored, MEMBERSHIP, _with_schedule(membership, stored.progress, own, context.now))]


def tidy(stored: StoredTask, context: EditContext) -> list[Write]:
    """Give a task that nobody holds a time to be forgotten, or forget it if that has come."""
    membership = stored.membership
    if membership is None or stored.damage or stored.is_detached or context.mirror.members(stored):
        return []
    if stored.progress is None or (membership.forget_at or context.now + 1) <= context.now:
        return _erase(stored, ChangeEvent("forgotten"))
    if membership.forget_at is not None:
        return []
    return [_put(stored, MEMBERSHIP, replace(membership, forget_at=context.now + DORMANT_SECONDS))]


def pause(paused: bool, stored: StoredTask, _: EditContext) -> list[Write]:
    membership = stored.membership
    return [_put(stored, MEMBERSHIP, replace(membership, paused=paused))] if membership else []


def trigger(ticket: str, due: float, stored: StoredTask, _: EditContext) -> list[Write]:
    if stored.membership is None or ticket in stored.requests:
        return []
    return [
        _put(stored, MEMBERSHIP, stored.membership),
        _put(stored, REQUEST + ticket, StoredRequest(due=due)),
    ]


def stop(stored: StoredTask, _: EditContext) -> list[Write]:
    return _erase(stored, ChangeEvent("stopped")) if stored.versions else []


def advance(
    session: str,
    progress: Progress | None,
    note: ChangeEvent,
    stored: StoredTask,
    context: EditContext,
) -> list[Write]:
    """Commit what the owner did under `session`, if that session owns the task still."""
    if session != context.session or context.mirror.members(stored)[:1] != [session]:
        return []
    if note.change in ("stopped", "evicted"):
        return _erase(stored, replace(note, last=progress))
    # A stop on another node deletes both of these, and so fences this commit.
    writes = [] if progress is None else [_put(stored, PROGRESS, progress)]
    if note.ticket:
        writes.append(_put(stored, REQUEST + note.ticket))
    if writes:
        writes[0].note = to_text(note)
    return writes


def _with_schedule(
    membership: Membership, progress: Progress | None, own: Own | None, now: float
) -> Membership:
    if own == membership.schedule:
        return membership
    is_applied = progress is None or progress.own == membership.schedule
    waiting = (*membership.interim, (membership.schedule, membership.rescheduled_at))
    interim = () if is_applied else waiting[-MAX_INTERIM:]
    return replace(membership, schedule=own, rescheduled_at=now, interim=interim)


def _give_back_run(stored: StoredTask, context: EditContext) -> list[Write]:
    """A run that its owner cuts short is tried again, and was not lost."""
    progress, is_owner = stored.progress, context.mirror.members(stored)[:1] == [context.session]
    if progress is None or progress.started is None or not is_owner:
        return []
    return [_put(stored, PROGRESS, replace(progress, started=None))]


def _put(stored: StoredTask, kind: str, record: object = None) -> Write:
    text = None if record is None else to_text(record)
    return Write(f"{stored.key}\t{kind}", stored.versions.get(kind, 0), text)


def _erase(stored: StoredTask, note: ChangeEvent) -> list[Write]:
    # Only the membership's version counts, or a task that never pauses could not be stopped.
    membership = _put(stored, MEMBERSHIP)
    membership.note = to_text(note)
    others = {PROGRESS, *stored.versions} - {MEMBERSHIP}
    return [membership, *(Write(f"{stored.key}\t{kind}", None, None) for kind in sorted(others))]
