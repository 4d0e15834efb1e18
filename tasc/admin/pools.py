"""Pools, and the jobs that match a filter, be they in a node's memory or in its store."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Collection, Iterator

from supervisors.lowlevel import safe_repr
from tasc import options
from tasc.admin import stored_jobs, words
from tasc.admin.sources import Source, store_of
from tasc.admin.words import Reply, job_row
from tasc.durable.client_sql import MOST_COUNTED
from tasc.engine.engine import Engine
from tasc.errors import UnknownJob, UnknownPool, suggest
from tasc.jobs.lifecycle import CANCELLABLE, CANCELLED, DOING, ERROR, UNDO_FAILED, JobStatus
from tasc.jobs.memory_pool import MemoryPoolRun
from tasc.jobs.views import JobSummary

STATUSES = [each for each in JobStatus if each is not JobStatus.PURGED]
TO_RETRY = (ERROR, CANCELLED, UNDO_FAILED)
TO_CANCEL = tuple(each for each in STATUSES if each in CANCELLABLE or each is DOING)


def read_status(name: str, text: str, among: Collection[JobStatus] = STATUSES) -> JobStatus:
    return JobStatus(options.read_one(name, text, options.choice(*map(str, among))))


def pool_rows(source: Source) -> list[Reply]:
    """A count in a store stops at `most`. In memory, an end counts all that ever reached it."""
    rows = []
    for name, pool in _in_memory(source, None).items():
        status, counts = pool.state()
        counts = {each: counts[each] for each in STATUSES if each is not JobStatus.QUEUED}
        row = {"name": name, "counts": counts, "most": math.inf}
        rows.append(row | {"durable": False, "paused": status == "paused"})
    if (stored := store_of(source)) is not None:
        for name in stored.jobs.pools():
            row = {"name": name, "counts": stored.jobs.tally(name), "most": MOST_COUNTED}
            rows.append(row | {"durable": True, "paused": stored.jobs.is_paused(name)})
    return rows


def in_memory(
    source: Source, pool: str | None, status: JobStatus | None, limit: int, before: float
) -> Reply:
    """As `stored_jobs.listing`."""
    found = list(itertools.islice(_newest(source, pool, status, before), limit + 1))
    jobs = [job_row(name, job) for job, name in reversed(found[:limit])]
    return {"jobs": jobs, "older": found[limit - 1][0].id if found[limit:] else None}


def retry_all(source: Source, text: str) -> Reply:
    status, pool = _read_filter(source, text, TO_RETRY)
    stored = store_of(source)
    count = 0 if stored is None else stored_jobs.retry_all(stored.jobs, pool, status)
    if status is UNDO_FAILED:
        return {"count": count, "done": f"resumed the undo of {words.counted(count, 'group')}"}
    remark = "" if count else "; a step of a group is not retried by itself"
    return {"count": count, "done": f"queued {words.counted(count, 'durable job')} again{remark}"}


def cancel_all(source: Source, text: str) -> Reply:
    status, pool = _read_filter(source, text, TO_CANCEL)
    count, pools = 0, _in_memory(source, pool)
    for job, name in _newest(source, pool, status, math.inf):
        with contextlib.suppress(UnknownJob):  # It has just ended.
            handle = pools[name].pool.job(job.id)
            count += handle.abort() if status is DOING else handle.cancel()
    if (stored := store_of(source)) is not None and pool not in pools:
        count += stored_jobs.cancel_all(stored.jobs, pool, status)
    return {"count": count, "done": f"cancelled {words.counted(count, 'job')}"}


def check_pool(source: Source, name: str) -> None:
    if name not in (names := list(_in_memory(source, None))):
        stored = store_of(source)
        if name not in (names := names + ([] if stored is None else stored.jobs.pools())):
            raise UnknownPool(
                f"there is no pool {safe_repr(name)}; {suggest(name, names, 'pools')}"
            )


def _read_filter(
    source: Source, text: str, among: Collection[JobStatus]
) -> tuple[JobStatus, str | None]:
    status, rest = words.split_word(text)
    if pool := words.unquoted(rest):
        check_pool(source, pool)
    return read_status("STATUS", status, among), pool or None


def _in_memory(source: Source, name: str | None) -> dict[str, MemoryPoolRun]:
    pools = source.pools.copy() if isinstance(source, Engine) else {}
    return {n: p for n, p in pools.items() if isinstance(p, MemoryPoolRun) and name in (None, n)}


def _newest(
    source: Source, pool: str | None, status: JobStatus | None, before: float
) -> Iterator[tuple[JobSummary, str]]:
    pools = _in_memory(source, pool).items()
    of_each = (zip(each.newest(status, before), itertools.repeat(name)) for name, each in pools)
    return heapq.merge(*of_each, reverse=True)
