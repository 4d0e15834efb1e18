"""All that is shown of one job or group, and what an action on it would do."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, cast

from supervisors.lowlevel import format_traceback, one_line, safe_repr
from tasc.admin import words
from tasc.admin.sources import JobInStore, MemoryJob, Source, find_job, memory_pools
from tasc.admin.words import MAX_VALUE, Reply, counted, iso_time, job_row, job_table, value_fields
from tasc.durable import client_sql, node_sql
from tasc.durable.job_store import JobStore
from tasc.durable.rows import (
    LOWEST_ID,
    JobRow,
    error_in_words,
    read_args,
    read_error,
    read_job_id,
    read_progress,
    read_result,
    unstorable_because,
)
from tasc.errors import BadResult, InvalidSetting, StoreError, TascError, error_summary, shortened
from tasc.jobs.job import FailedAttempt, record_of
from tasc.jobs.lifecycle import CANCELLED, DOING, ERROR, SUCCESS, UNDO_FAILED, UNDOING, UNDONE
from tasc.jobs.record import JobRecord, summary_of
from tasc.values.codec import to_text
from tasc.values.showing import ShowingCodec

MAX_MEMBERS = 100
CALL_GOES_ON = "a running call is told to end, but one on a thread goes on until it returns"
_STARTS_UNDO = "its group then undoes the steps that have succeeded"


def job(source: Source, text: str) -> Reply:
    text, _, after = text.partition(" --after ")
    found = find_job(source, text.strip())
    if isinstance(found, JobInStore):
        return _show_stored(found.store, found.row, after.strip())
    if found is not None:
        return _show_in_memory(found)
    id = words.read_id(text.rpartition("/")[2])
    for name, pool in memory_pools(source).items() if type(id) is int else ():
        # Of one that has ended, only a summary is left.
        for summary in itertools.islice(pool.newest(None, cast(int, id) + 1), 1):
            if summary.id == id:
                return job_row(name, summary)
    raise TascError(f"there is no job {safe_repr(text)}; `jobs` lists their ids")


def _show_in_memory(job: MemoryJob) -> Reply:
    record = record_in(job)  # Unlike the handle, it counts no error as read.
    reply = job_row(job.pool, summary_of(record))
    reply["history"] = [[step.status, iso_time(step.at.timestamp())] for step in job.handle.history]
    if work := record.work:  # Read once, since the job lets go of it as it ends.
        reply |= _arguments(*work)
    reply |= _progress(record.progress) | _errors(record.errors)
    if record.ended_as is SUCCESS:
        reply |= value_fields("result", record.result, in_full=True)
    elif record.error is not None:
        reply["traceback"] = shortened(format_traceback(record.error))
    return reply


def record_in(job: MemoryJob) -> JobRecord:
    return cast(JobRecord, record_of(job.handle))


def _show_stored(store: JobStore, row: JobRow, after: str) -> Reply:
    reply = job_row(row.pool, row.summary()) | {"given_up": iso_time(row.given_up)}
    steps = row.steps()
    statuses, times = steps[::2], steps[1::2]
    reply["history"] = [[status, iso_time(at)] for status, at in zip(statuses, times, strict=True)]
    if row.handler is None:
        return reply | _members(store, row, after)
    is_timed = row.ended_as is None and row.status is not DOING
    reply |= {"group": row.group, "lost": row.lost, "due": iso_time(row.due if is_timed else None)}
    if row.node is not None and store.read(node_sql.HAS_DEAD_OWNER, id=row.id):
        reply["lost_with"] = row.node  # No node has yet come to take it over.
    else:
        reply["node" if row.status is DOING else "aborted_call_runs_on"] = row.node
    reply |= {"in_doubt": bool(row.is_unknown), "attempts_before_retry": row.earlier_attempts}
    reply |= {"options": row.options, "traceback": _traceback(row.undo_error or row.error)}
    codec = _codec_for(store, row)
    try:
        reply |= _arguments(*work_of(store, row))
    except ValueError as error:
        reply |= _not_shown("args", f"they cannot be read: {error}")
    try:
        reply |= _progress(read_progress(codec, row.progress))
    except StoreError as error:
        reply |= _not_shown("progress", str(error))
    if row.ended_as is SUCCESS and row.result is not None:
        reply |= _result(codec, row.result)
    if row.undo_error is not None and row.error is not None:
        reply["own_error"] = error_in_words(row.error)
    return reply | _errors(row.failed_attempts())


def _members(store: JobStore, group: JobRow, after: str) -> Reply:
    if (start := read_job_id(after or LOWEST_ID)) is None:
        raise InvalidSetting("--after", after, "pass the id of a step")
    page = {"id": group.id, "after": start, "limit": MAX_MEMBERS + 1}
    members = store.rows(client_sql.PAGE_OF_MEMBERS, **page)
    shown = {each.id: each for each in members[:MAX_MEMBERS]}
    edges = store.read(client_sql.EDGES_IN_PAGE, **page)
    size, undos = 0, Counter[str]()
    for status, has_undo, count in store.read(client_sql.TALLY_OF_MEMBERS, id=group.id):
        size += count
        if status in (UNDOING, UNDONE, UNDO_FAILED) or (has_undo and status == SUCCESS):
            undos[status] += count
    return {
        "members": job_table((each.pool, each.summary()) for each in shown.values()),
        "edges": [[first, then] for first, then in edges if first in shown and then in shown],
        "later": members[-2].id if len(members) > MAX_MEMBERS else None,
        "size": size,
        "undos": dict(undos),
        "unknown": [each.id for each in members_in_doubt(store, group.id)],
    }


def members_in_doubt(store: JobStore, group: str) -> list[JobRow]:
    return store.rows(client_sql.MEMBERS_IN_DOUBT, id=group, limit=MAX_MEMBERS)


def has_failed_undo(store: JobStore, group: str) -> bool:
    tally = store.read(client_sql.TALLY_OF_MEMBERS, id=group)
    return any(status == UNDO_FAILED for status, *_ in tally)


def is_only_in_doubt(store: JobStore, group: str) -> bool:
    return not has_failed_undo(store, group) and bool(members_in_doubt(store, group))


def work_of(store: JobStore, row: JobRow) -> tuple[Any, list[Any], dict[str, Any]]:
    """Its function, if this process knows that, and its arguments. Raises `ValueError`."""
    args, kwargs = read_args(_codec_for(store, row), row.args)
    handlers = store.terms(row.pool).handlers
    try:  # Given a whole name, it imports nothing.
        return handlers.find(handlers.name_of(row.handler)), args, kwargs
    except ValueError:
        return None, args, kwargs


def _codec_for(store: JobStore, row: JobRow) -> ShowingCodec:
    codec = store.terms(row.pool).codec
    return ShowingCodec(codec.types.values(), more=codec.known.all)


def _arguments(function: Any, args: Any, kwargs: Any) -> Reply:
    reply = value_fields("args", words.as_arguments(args, function), in_full=True) if args else {}
    return reply | (value_fields("kwargs", kwargs, in_full=True) if kwargs else {})


def _errors(attempts: Iterable[FailedAttempt]) -> Reply:
    rows = [
        {
            "attempt": each.attempt,
            "node": each.node,
            "at": iso_time(each.at.timestamp()),
            "error": error_summary(each.error),
            "traceback": _traceback_of(each.error),
        }
        for each in attempts
    ]
    return {"errors": rows}


def _traceback_of(error: BaseException) -> str:
    """One that comes from a store has its traceback as a note."""
    if error.__traceback__ is None:
        return "".join(getattr(error, "__notes__", ()))
    return shortened(format_traceback(error))


def _progress(value: object) -> Reply:
    return {} if value is None else value_fields("progress", value)


def _result(codec: ShowingCodec, stored: str) -> Reply:
    try:
        return value_fields("result", read_result(codec, stored), in_full=True)
    except (ValueError, BadResult) as error:
        why = unstorable_because(stored) or f"it cannot be read: {error}"
        return _not_shown("result", why)


def _not_shown(name: str, why: str) -> Reply:
    """The stored text is no substitute, since it holds the secrets."""
    text = one_line(why, MAX_VALUE)
    return {name: text, f"{name}_text": text}


def _traceback(stored: str | None) -> str:
    return "" if stored is None else _traceback_of(read_error(stored))


def name_of(row: JobRow) -> str:
    return f"group {row.id}" if row.handler is None else f"job {row.id} ({row.handler})"


# What an action would do, beyond what its name says


def cancelling(found: JobInStore | MemoryJob) -> list[str]:
    if isinstance(found, MemoryJob):
        record = record_in(found)
        is_running = record.status is DOING
        undoes = record.group is not None and record.group.settings.on_error == "undo"
        dependants = count_dependants_in_memory([record])
    else:
        store, row = found
        is_running, undoes = row.status is DOING, is_in_saga(store, row)
        dependants = count_stored_dependants(store, [row.id])
    remarks = [CALL_GOES_ON] * is_running + [_STARTS_UNDO] * undoes
    if dependants:
        waiting = counted(dependants, "job")
        remarks.append(f"this also cancels {waiting} waiting for it, and all that follows")
    return remarks


def count_dependants_in_memory(records: Collection[JobRecord]) -> int:
    """The other jobs that wait for one of these to succeed."""
    waiting = {
        each
        for record in records
        for each in list(record.dependants or ())
        if (each.blockers or {}).get(record)
    }
    return len(waiting.difference(records))


def count_stored_dependants(store: JobStore, ids: list[str]) -> int:
    found = store.read(client_sql.WAITING_DEPENDANTS, ids=to_text([[id] for id in ids]))
    return len({child for (child,) in found}.difference(ids))


def is_in_saga(store: JobStore, row: JobRow) -> bool:
    return row.group is not None and store.read(client_sql.ON_ERROR, id=row.group) == [("undo",)]


def retrying(store: JobStore, row: JobRow, now: float) -> list[str]:
    """Raises `TascError` if the retry would do nothing."""
    if row.handler is None:
        if row.status is not UNDO_FAILED:
            raise TascError(f"{name_of(row)} is {row.status}; only one that is undo_failed resumes")
        if is_only_in_doubt(store, row.id):
            raise TascError(f"{name_of(row)} has no undo to try again; `settle` its steps in doubt")
        return []
    if row.group is not None:
        remedy = f"retry its group, {row.group}, to resume its undo"
        raise TascError(f"{name_of(row)} is a member; {remedy}")
    if row.status not in (ERROR, CANCELLED):
        raise TascError(f"{name_of(row)} is {row.status}; only {ERROR} and {CANCELLED} are retried")
    for (parent,) in store.read(client_sql.FAILED_DEPENDENCY, id=row.id):
        problem = f"would be cancelled again, since job {parent} did not succeed"
        raise TascError(f"{name_of(row)} {problem}; retry that one first")
    remarks = []
    if row.node is not None:
        remarks.append(f"it starts once its aborted call on {row.node} has returned")
    if now < (row.at or -math.inf):
        remarks.append(f"it runs now, and not at {iso_time(row.at)}, which it was queued for")
    [(dependants,)] = store.read(client_sql.COUNT_CANCELLED_DEPENDANTS, id=row.id)
    if dependants:
        remarks.append(f"this does not retry the {counted(dependants, 'job')} cancelled with it")
    return remarks
