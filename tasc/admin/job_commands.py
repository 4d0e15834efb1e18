"""The commands on jobs and pools, be they in a node's memory or in a store."""

import contextlib
import itertools
import math
import re
import shlex
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, cast

from supervisors.lowlevel import format_traceback, one_line, safe_repr
from tasc import options
from tasc.admin import sources, words
from tasc.admin.sources import JobInStore, MemoryJob, Source, find_job, memory_pools, store_of
from tasc.admin.words import MAX_VALUE, Reply, counted, iso_time, job_row, value_fields
from tasc.durable import client_sql, node_sql
from tasc.durable.job_store import JobStore, Search
from tasc.durable.rows import (
    HIGHEST_ID,
    UNREADABLE,
    JobRow,
    error_in_words,
    made_at,
    read_args,
    read_error,
    read_job_id,
    read_progress,
    read_result,
    unstorable_because,
)
from tasc.engine.engine import Stored
from tasc.errors import (
    BadResult,
    InvalidSetting,
    StoreError,
    TascError,
    UnknownJob,
    UnknownPool,
    shortened,
    suggest,
)
from tasc.jobs.job import JobSummary, record_of
from tasc.jobs.lifecycle import (
    CANCELLABLE,
    CANCELLED,
    DOING,
    ENDS,
    ERROR,
    QUEUED,
    SUCCESS,
    UNDO_FAILED,
    JobStatus,
)
from tasc.jobs.record import JobRecord, summary_of
from tasc.jobs.request import JobFilter, read_filter
from tasc.jobs.settings import Handlers
from tasc.tasks.views import OVERDUE_SECONDS
from tasc.values.showing import ShowingCodec

MAX_JOBS, MAX_MEMBERS, STEERED_IN_A_COMMIT = 50, 100, 200
MAX_FUNCTIONS = 10
MOST_SEARCHED = 100_000
STATUSES = [each for each in JobStatus if each is not JobStatus.PURGED]
TO_RETRY = (ERROR, CANCELLED, UNDO_FAILED)
TO_CANCEL = tuple(each for each in STATUSES if each in CANCELLABLE or each is DOING)
_BY_A_COMMAND = "by a command"
_FLAGS = ("--function", "--error", "--search", "--before")


# Listing


def jobs(source: Source, text: str) -> Reply:
    name, flags = _read_flags(text)
    before = flags.pop("before", None)
    wanted = read_filter(flags.get("function"), flags.get("error"), flags.get("search"), "--")
    if any(wanted) or before is not None:
        return _search(source, name or None, before, wanted)
    if isinstance(source, Stored):
        return stored_page(source.jobs, name or None, None, MAX_JOBS, None) | {"older": None}
    found, counts, ages, paused = [], Counter[str](), [], []
    for pool in [source.pool(name)] if name else list(source.pools.values()):
        found += [(pool.spec.name, job) for job in pool.summaries(MAX_JOBS)]
        state = pool.counts()
        counts.update({status: n for status, n in state.by_status.items() if status is not QUEUED})
        if state.oldest_waiting is not None:
            ages.append(round(state.oldest_waiting, 3))
        if state.is_paused:
            paused.append(pool.spec.name)
    rows = _table_of(sorted(found, key=_by_interest)[:MAX_JOBS])
    rows.sort(key=lambda row: (isinstance(row["id"], str), row["id"]))
    oldest = max(ages, default=None)
    return {"jobs": rows, "counts": dict(+counts), "oldest_waiting": oldest, "paused": paused}


def _read_flags(text: str) -> tuple[str, dict[str, str]]:
    """The pool, which comes first, and the flags by name."""
    first_flag = re.search(r"(^|\s)--\w", text)
    start = first_flag.start() if first_flag else len(text)
    try:
        given = shlex.split(text[start:])
    except ValueError:
        raise TascError("a quotation mark is not closed; put the text in the other kind") from None
    flags = {}
    while given:
        flag, has_value, value = given.pop(0).partition("=")
        if flag not in _FLAGS:
            raise TascError(f"jobs has no flag {safe_repr(flag)}; {suggest(flag, _FLAGS, 'flags')}")
        if not has_value and not given:
            raise TascError(f"write it as: {flag} TEXT")
        flags[flag.removeprefix("--")] = value if has_value else given.pop(0)
    return words.unquoted(text[:start].strip()).removeprefix("pools/"), flags


def _search(source: Source, pool: str | None, before: str | None, wanted: JobFilter) -> Reply:
    """`before` pages through the store alone, so the jobs in memory are on the first page."""
    if pool is not None:
        check_pool(source, pool)
    in_memory, stored = memory_pools(source, pool), store_of(source)
    reply: Reply = {"jobs": [], "older": None}
    if stored is not None and pool not in in_memory:
        reply = stored_page(stored.jobs, pool, None, MAX_JOBS, before, wanted)
    rows = []
    for name, run in in_memory.items() if before is None else ():
        newest = list(itertools.islice(run.search(wanted), MAX_JOBS))
        rows += [job_row(name, job) for job in reversed(newest)]
    return reply | {"jobs": _with_columns_in_use([*rows, *reply["jobs"]])}


def _table_of(found: Iterable[tuple[str, JobSummary]]) -> list[Reply]:
    return _with_columns_in_use([job_row(pool, job) for pool, job in found])


def _with_columns_in_use(rows: list[Reply]) -> list[Reply]:
    """Each field becomes a column, and 80 characters have no room for one that is empty."""
    partitions = [row.pop("partition", None) for row in rows]
    if not any(partitions):
        return rows
    return [row | {"partition": each} for row, each in zip(rows, partitions, strict=True)]


def _by_interest(found: tuple[str, JobSummary]) -> tuple[bool, bool, float]:
    """The unfinished first, then those with an error, then the newest."""
    _, job = found
    return job.status in ENDS, job.error is None, -job.at


def stored_page(
    store: JobStore,
    pool: str | None,
    status: JobStatus | None,
    limit: int,
    before: str | None,
    wanted: JobFilter | None = None,
) -> Reply:
    """The newest jobs before this id. `older` is the id that leads to the next page."""
    if (start := read_job_id(before or HIGHEST_ID)) is None:
        raise InvalidSetting("--before", before, "pass the id of a job")
    gave_up_at = None
    if wanted is not None and any(wanted):
        search = Search(wanted, pool, status, newest_first=True)
        rows, gave_up_at = store.search(search, limit + 1, start, MOST_SEARCHED)
        if gave_up_at is not None and before is None and len(rows) < limit:
            rows += _older_by_id(store, search, gave_up_at)
    else:
        rows = store.overview(pool, status, limit + 1, start)
    jobs = _table_of((row.pool, row.summary()) for row in reversed(rows[:limit]))
    if gave_up_at is None:
        return {"jobs": jobs, "older": jobs[0]["id"] if len(rows) > limit else None}
    searched = {"jobs": MOST_SEARCHED, "back_to": iso_time(made_at(gave_up_at))}
    return {"jobs": jobs, "older": gave_up_at, "searched": searched}


def _older_by_id(store: JobStore, search: Search, before: str) -> list[JobRow]:
    """A job is found by its id however far back it is, since that takes no scan."""
    id = read_job_id(search.wanted.search)
    if id is None or id >= before:
        return []
    next_id = str(uuid.UUID(int=uuid.UUID(id).int + 1))
    return store.search_between(search, next_id, id, 1)


def memory_page(
    source: Source, pool: str | None, status: JobStatus | None, limit: int, before: float
) -> Reply:
    """As `stored_page`."""
    found = list(
        itertools.islice(sources.newest_in_memory(source, pool, status, before), limit + 1)
    )
    jobs = _table_of((name, job) for job, name in reversed(found[:limit]))
    return {"jobs": jobs, "older": jobs[0]["id"] if len(found) > limit else None}


def pool_rows(source: Source) -> list[Reply]:
    """A count in a store stops at `most`. In memory, an end counts all that ever reached it."""
    rows = []
    for name, pool in memory_pools(source).items():
        status, counts = pool.state()
        counts = {each: counts[each] for each in STATUSES if each is not QUEUED}
        row = {"name": name, "counts": counts, "most": math.inf}
        rows.append(row | {"durable": False, "paused": status == "paused"})
    if (stored := sources.working_store(source)) is not None:
        for name in stored.jobs.pools():
            row = {"name": name, "counts": stored.jobs.tally(name), "most": client_sql.MOST_COUNTED}
            rows.append(row | {"durable": True, "paused": stored.jobs.is_paused(name)})
    return rows


def problems(store: JobStore) -> Iterator[str]:
    """Of the jobs that have not failed, and will not run as things are."""
    for pool, functions in store.unserved().items():
        for row in store.overview(pool, JobStatus.RESCHEDULE, MAX_JOBS):
            why = error_in_words(row.error) if row.error else ""
            if why.startswith(UNREADABLE):
                yield f"pool {pool} holds jobs that a node cannot run, as {_name(row)}: {why}"
                break
        if functions:
            named = ", ".join(functions[:MAX_FUNCTIONS])
            if len(functions) > MAX_FUNCTIONS:
                named += f" and {len(functions) - MAX_FUNCTIONS:,} more"
            remedy = "start a node that has the pool and the function, or cancel them"
            yield f"pool {pool} has ready jobs of {named}, which no live node can run; {remedy}"
            continue
        for (seconds,) in store.read(node_sql.STALLED_FOR, pool=pool):
            if seconds is not None and seconds > OVERDUE_SECONDS:
                waited = options.format_duration(round(seconds))
                remedy = "run `tasc health` on its nodes"
                yield f"pool {pool} runs nothing, though a job has waited for {waited}; {remedy}"


# Showing one


def job(source: Source, text: str) -> Reply:
    found = find_job(source, text)
    if isinstance(found, JobInStore):
        return _show_stored(found.store, found.row)
    if found is not None:
        return _show_in_memory(found)
    id = words.read_id(text.rpartition("/")[2])
    if type(id) is int:  # Of one that has ended, only a summary is left.
        for summary, pool in itertools.islice(
            sources.newest_in_memory(source, None, None, id + 1), 1
        ):
            if summary.id == id:
                return job_row(pool, summary)
    raise TascError(f"there is no job {safe_repr(text)}; `jobs` lists their ids")


def _show_in_memory(job: MemoryJob) -> Reply:
    record = cast(
        JobRecord, record_of(job.handle)
    )  # Unlike the handle, it counts no error as read.
    reply = job_row(job.pool, summary_of(record))
    reply["history"] = [[step.status, iso_time(step.at.timestamp())] for step in job.handle.history]
    if work := record.work:  # Read once, since the job lets go of it as it ends.
        function, args, kwargs = work
        reply |= _arguments(function, args, kwargs)
    reply |= _progress(record.progress)
    if record.ended_as is SUCCESS:
        reply |= value_fields("result", record.result)
    elif record.error is not None:
        reply["traceback"] = shortened(format_traceback(record.error))
    return reply


def _show_stored(store: JobStore, row: JobRow) -> Reply:
    reply = job_row(row.pool, row.summary())
    steps = row.steps()
    statuses, times = steps[::2], steps[1::2]
    reply["history"] = [[status, iso_time(at)] for status, at in zip(statuses, times, strict=True)]
    if row.handler is None:
        return reply | _members(store, row)
    is_timed = row.ended_as is None and row.status is not DOING
    reply |= {"group": row.group, "lost": row.lost, "due": iso_time(row.due if is_timed else None)}
    reply |= {"options": row.options, "traceback": _traceback(row.undo_error or row.error)}
    terms = store.terms(row.pool)
    codec = ShowingCodec(terms.codec.types.values(), more=terms.codec.known.all)
    try:
        args, kwargs = read_args(codec, row.args)
    except ValueError as error:
        reply |= _not_shown("args", f"they cannot be read: {error}")
    else:
        reply |= _arguments(_function_of(terms.handlers, row.handler), args, kwargs)
    try:
        reply |= _progress(read_progress(codec, row.progress))
    except StoreError as error:
        reply |= _not_shown("progress", str(error))
    if row.ended_as is SUCCESS and row.result is not None:
        reply |= _result(codec, row.result)
    if row.undo_error is not None and row.error is not None:
        reply["own_error"] = error_in_words(row.error)
    return reply


def _members(store: JobStore, group: JobRow) -> Reply:
    members = store.rows(client_sql.MEMBERS, id=group.id)
    shown = {each.id: each for each in members[:MAX_MEMBERS]}
    edges = store.read(client_sql.EDGES, id=group.id)
    return {
        "members": _table_of((each.pool, each.summary()) for each in shown.values()),
        "edges": [[first, then] for first, then in edges if first in shown and then in shown],
        "size": len(members),
        "undos": dict(Counter(each.status for each in members if _needs_undo(each))),
        "unknown": [each.id for each in members if each.is_unknown],
    }


def _needs_undo(member: JobRow) -> bool:
    has_begun = member.status in (JobStatus.UNDOING, JobStatus.UNDONE, UNDO_FAILED)
    return has_begun or (member.undo > 0 and member.status is SUCCESS)


def _function_of(handlers: Handlers, name: str) -> Any:
    try:
        return handlers.find(handlers.name_of(name))  # Given a whole name, it imports nothing.
    except ValueError:
        return None


def _arguments(function: Any, args: Any, kwargs: Any) -> Reply:
    reply = value_fields("args", words.as_arguments(args, function)) if args else {}
    return reply | (value_fields("kwargs", kwargs) if kwargs else {})


def _progress(value: object) -> Reply:
    return {} if value is None else value_fields("progress", value)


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


# Steering one


def retry(source: Source, text: str) -> Reply:
    found = find_job(source, text)
    if not isinstance(found, JobInStore):
        raise TascError(f"{safe_repr(text)} is no durable job's id, and only those are retried")
    store, row = found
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


def cancel(source: Source, text: str) -> Reply:
    found = find_job(source, text)
    if found is None:
        raise TascError(f"there is no unfinished job {safe_repr(text)}; `jobs` lists their ids")
    if isinstance(found, MemoryJob):
        job = found.handle
        if not job.abort():
            raise TascError(f"{job} has already ended: {job.status}")
        return {"job": job.id, "done": f"cancelled {job}"}
    store, row = found
    if row.handler is None and row.status is UNDO_FAILED:
        store.steer(client_sql.DISMISS, id=row.id)
        return _did("gave up the undo of", row)
    if row.ended_as is None:
        store.abort(row, _BY_A_COMMAND)
        row = sources.find_row(store, row.id)
        if row.handler is None:
            return _did("cancelled the unfinished members of", row)
        if row.ended_as is CANCELLED:
            return _did("cancelled", row)
        if row.ended_as is None:
            raise TascError(f"{_name(row)} has called finish(), so its own transaction decides")
    raise TascError(f"{_name(row)} has already ended: {row.status}")


def _name(row: JobRow) -> str:
    return f"group {row.id}" if row.handler is None else f"job {row.id} ({row.handler})"


def _did(verb: str, row: JobRow) -> Reply:
    return {"job": row.id, "done": f"{verb} {_name(row)}"}


# Steering all in a status


def retry_all(source: Source, text: str) -> Reply:
    """A member is only retried with its group."""
    status, pool = _read_filter(source, text, TO_RETRY)
    is_undo = status is UNDO_FAILED
    count = 0
    for store, rows in _stored_batches(source, pool, status):
        chosen = [row.id for row in rows if row.group == (row.id if is_undo else None)]
        if chosen:
            store.steer_each(client_sql.RESUME if is_undo else client_sql.RETRY, chosen)
            count += len(chosen)
    if is_undo:
        return {"count": count, "done": f"resumed the undo of {counted(count, 'group')}"}
    remark = "" if count else "; a step of a group is not retried by itself"
    return {"count": count, "done": f"queued {counted(count, 'durable job')} again{remark}"}


def cancel_all(source: Source, text: str) -> Reply:
    status, pool = _read_filter(source, text, TO_CANCEL)
    count, in_memory = 0, memory_pools(source, pool)
    for job, name in sources.newest_in_memory(source, pool, status, math.inf):
        with contextlib.suppress(UnknownJob):  # It has just ended.
            handle = in_memory[name].pool.job(job.id)
            count += handle.abort() if status is DOING else handle.cancel()
    for store, rows in () if pool in in_memory else _stored_batches(source, pool, status):
        if status is DOING:
            for row in rows:
                store.abort(row, _BY_A_COMMAND)
        else:
            store.steer_each(client_sql.CANCEL, [row.id for row in rows], reason=_BY_A_COMMAND)
        count += len(rows)
    return {"count": count, "done": f"cancelled {counted(count, 'job')}"}


def _stored_batches(
    source: Source, pool: str | None, status: JobStatus
) -> Iterator[tuple[JobStore, list[JobRow]]]:
    """Back in time, so that a job which gets this status again is not met twice."""
    stored, before = store_of(source), HIGHEST_ID
    while stored and (rows := stored.jobs.overview(pool, status, STEERED_IN_A_COMMIT, before)):
        yield stored.jobs, rows
        before = rows[-1].id


def _read_filter(
    source: Source, text: str, among: Collection[JobStatus]
) -> tuple[JobStatus, str | None]:
    status, rest = words.split_word(text)
    if pool := words.unquoted(rest):
        check_pool(source, pool)
    return read_status("STATUS", status, among), pool or None


def read_status(name: str, text: str, among: Collection[JobStatus] = STATUSES) -> JobStatus:
    return JobStatus(options.read_one(name, text, options.choice(*map(str, among))))


def check_pool(source: Source, name: str) -> None:
    names = list(memory_pools(source))
    if name not in names and (stored := store_of(source)) is not None:
        names += stored.jobs.pools()
    if name not in names:
        raise UnknownPool(f"there is no pool {safe_repr(name)}; {suggest(name, names, 'pools')}")
