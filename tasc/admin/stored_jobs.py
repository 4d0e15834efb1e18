"""The commands on stored jobs, which need a store and no node. Each returns plain JSON values."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from supervisors.lowlevel import one_line, safe_repr
from tasc.admin.words import MAX_VALUE, Reply, as_arguments, iso_time, job_row, value_fields
from tasc.durable import client_sql, node_sql
from tasc.durable.job_store import JobStore
from tasc.durable.rows import (
    HIGHEST_ID,
    UNREADABLE,
    JobRow,
    error_in_words,
    read_args,
    read_error,
    read_job_id,
    read_result,
    unstorable_because,
)
from tasc.errors import BadResult, InvalidSetting, TascError, UnknownJob
from tasc.jobs.lifecycle import CANCELLED, ERROR, SUCCESS, UNDO_FAILED, JobStatus
from tasc.jobs.settings import Handlers
from tasc.options import format_duration
from tasc.tasks.views import OVERDUE_SECONDS
from tasc.values.showing import ShowingCodec

MAX_JOBS, MAX_MEMBERS, STEERED_IN_A_COMMIT = 50, 100, 200
_BY_A_COMMAND = "by a command"


def listing(
    store: JobStore, pool: str | None, status: JobStatus | None, limit: int, before: str | None
) -> Reply:
    if (start := read_job_id(before or HIGHEST_ID)) is None:
        raise InvalidSetting("--before", before, "pass the id of a job")
    rows = store.overview(pool, status, limit + 1, start)
    jobs = [job_row(row.pool, row.summary()) for row in reversed(rows[:limit])]
    return {"jobs": jobs, "older": rows[limit - 1].id if rows[limit:] else None}


def problems(store: JobStore) -> Iterator[str]:
    """Of the jobs that have not failed, and will not run as things are."""
    for pool in store.pools():
        put_off = store.overview(pool, JobStatus.RESCHEDULE, MAX_JOBS)
        errors = ((row, error_in_words(row.error)) for row in put_off if row.error)
        if held := next(((r, why) for r, why in errors if why.startswith(UNREADABLE)), None):
            yield f"pool {pool} holds jobs that a node cannot run, as {_name(held[0])}: {held[1]}"
        for (seconds,) in store.read(node_sql.UNSERVED_FOR, pool=pool):
            if seconds is not None and seconds > OVERDUE_SECONDS:
                waited = format_duration(round(seconds))
                yield f"pool {pool} has had a job waiting for {waited}; start a node that has it"


def show(store: JobStore, id: str) -> Reply:
    row = _find(store, id)
    steps = row.steps()
    reply = job_row(row.pool, row.summary())
    reply["history"] = [
        [status, iso_time(at)] for status, at in zip(steps[::2], steps[1::2], strict=True)
    ]
    if row.handler is None:
        members = store.rows(client_sql.MEMBERS, id=row.id)
        reply["members"] = [job_row(each.pool, each.summary()) for each in members[:MAX_MEMBERS]]
        shown = {each.id for each in members[:MAX_MEMBERS]}
        edges = [[*edge] for edge in store.read(client_sql.EDGES, id=row.id) if shown >= {*edge}]
        undos = Counter(each.status for each in members if _needs_undo(each))
        reply |= {"edges": edges, "size": len(members), "undos": dict(undos)}
        return reply | {"unknown": [each.id for each in members if each.is_unknown]}
    is_timed = row.ended_as is None and row.status is not JobStatus.DOING
    reply |= {"group": row.group, "lost": row.lost, "due": iso_time(row.due if is_timed else None)}
    reply |= {"options": row.options, "traceback": _traceback(row.undo_error or row.error)}
    terms = store.terms(row.pool)
    codec = ShowingCodec(terms.codec.types.values(), more=terms.codec.known.all)
    reply |= _arguments(codec, row.args, _function_of(terms.handlers, row.handler))
    if row.ended_as is SUCCESS and row.result is not None:
        reply |= _result(codec, row.result)
    if row.undo_error is not None and row.error is not None:
        reply["own_error"] = error_in_words(row.error)
    return reply


def retry(store: JobStore, id: str) -> Reply:
    row = _find(store, id)
    if row.handler is None:
        if not store.steer(client_sql.RESUME, id=row.id):
            raise TascError(f"{_name(row)} is {row.status}; only one that is undo_failed resumes")
        return _did("resumed the undo of", row)
    if row.group is not None:
        raise TascError(
            f"{_name(row)} is a member; retry its group, {row.group}, to resume its undo"
        )
    if not store.steer(client_sql.RETRY, id=row.id):
        raise TascError(f"{_name(row)} is {row.status}; only {ERROR} and {CANCELLED} are retried")
    return _did("queued again", row)


def cancel(store: JobStore, id: str) -> Reply:
    row = _find(store, id)
    if row.handler is None and row.status is UNDO_FAILED:
        store.steer(client_sql.DISMISS, id=row.id)
        return _did("gave up the undo of", row)
    if row.ended_as is None:
        store.abort(row, _BY_A_COMMAND)
        if (row := _find(store, id)).handler is None:
            return _did("cancelled the unfinished members of", row)
        if row.ended_as is CANCELLED:
            return _did("cancelled", row)
    raise TascError(f"{_name(row)} has already ended: {row.status}")


def retry_all(store: JobStore, pool: str | None, status: JobStatus) -> int:
    """Returns how many there were. A member is only retried with its group."""
    count, statements = 0, client_sql.RESUME if status is UNDO_FAILED else client_sql.RETRY
    for rows in _pages(store, pool, status):
        if chosen := [
            row.id for row in rows if row.group == (row.id if status is UNDO_FAILED else None)
        ]:
            store.steer_each(statements, chosen)
            count += len(chosen)
    return count


def cancel_all(store: JobStore, pool: str | None, status: JobStatus) -> int:
    count = 0
    for rows in _pages(store, pool, status):
        if status is JobStatus.DOING:
            for row in rows:
                store.abort(row, _BY_A_COMMAND)
        else:
            store.steer_each(client_sql.CANCEL, [row.id for row in rows], reason=_BY_A_COMMAND)
        count += len(rows)
    return count


def _pages(store: JobStore, pool: str | None, status: JobStatus) -> Iterator[list[JobRow]]:
    """Back in time, so that a job which gets this status again is not met twice."""
    before = HIGHEST_ID
    while rows := store.overview(pool, status, STEERED_IN_A_COMMIT, before):
        yield rows
        before = rows[-1].id


def _needs_undo(member: JobRow) -> bool:
    has_begun = member.status in (JobStatus.UNDOING, JobStatus.UNDONE, UNDO_FAILED)
    return has_begun or (member.undo > 0 and member.status is SUCCESS)


def _find(store: JobStore, id: str) -> JobRow:
    if (row := store.find(id)) is None:
        raise UnknownJob(f"{store.url} has no job {safe_repr(id)}; `jobs` lists their ids")
    return row


def _name(row: JobRow) -> str:
    return f"group {row.id}" if row.handler is None else f"job {row.id} ({row.handler})"


def _did(verb: str, row: JobRow) -> Reply:
    return {"job": row.id, "done": f"{verb} {_name(row)}"}


def _function_of(handlers: Handlers, name: str) -> Any:
    try:
        return handlers.find(handlers.name_of(name))  # Given a whole name, it imports nothing.
    except ValueError:
        return None


def _arguments(codec: ShowingCodec, stored: str | None, function: Any) -> Reply:
    try:
        args, kwargs = read_args(codec, stored)
    except ValueError as error:
        return _not_shown("args", f"they cannot be read: {error}")
    reply = value_fields("args", as_arguments(args, function)) if args else {}
    return reply | (value_fields("kwargs", kwargs) if kwargs else {})


def _result(codec: ShowingCodec, stored: str) -> Reply:
    try:
        return value_fields("result", read_result(codec, stored))
    except (ValueError, BadResult) as error:
        why = unstorable_because(stored) or f"it cannot be read: {error}"
        return _not_shown("result", why)


def _not_shown(name: str, why: str) -> Reply:
    """The stored text is no substitute, since it holds the secrets."""
    text = one_line(why, MAX_VALUE)
    return {name: text, f"{name}_text": text}


def _traceback(stored: str | None) -> str:
    return "" if stored is None else "".join(getattr(read_error(stored), "__notes__", ()))
