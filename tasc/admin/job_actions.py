"""The commands that steer jobs: one by its id, or all that match."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from supervisors.lowlevel import safe_repr
from tasc.admin import job_facts, job_lists, sources, words
from tasc.admin.job_facts import name_of
from tasc.admin.job_lists import Which
from tasc.admin.sources import JobInStore, MemoryJob, Source, find_job, memory_pools, store_of
from tasc.admin.words import Reply, counted
from tasc.durable import client_sql
from tasc.durable.job_store import JobStore
from tasc.durable.rows import HIGHEST_ID, JobRow, read_job_id
from tasc.errors import TascError, UnknownJob
from tasc.jobs.job import JobSummary
from tasc.jobs.lifecycle import CANCELLABLE, CANCELLED, DOING, ERROR, UNDO_FAILED, WAITING
from tasc.jobs.record import summary_of
from tasc.jobs.request import read_filter
from tasc.log import log

Verb = Literal["retry", "cancel"]

STATUSES_FOR = {
    "retry": (ERROR, CANCELLED, UNDO_FAILED),
    "cancel": tuple(each for each in job_lists.STATUSES if each in CANCELLABLE or each is DOING),
}
READ_AT_ONCE, STEERED_IN_A_COMMIT = 2000, 200
_WITH_DEPENDANTS = "more that wait for these are cancelled too, and so is all that follows them"
_BY_A_COMMAND = "by a command"


def retry(source: Source, text: str) -> Reply:
    store, row = _find_stored(source, text, "retried")
    remarks = job_facts.retrying(store, row, sources.now_of(source))
    is_group = row.handler is None
    if not store.steer(client_sql.RESUME if is_group else client_sql.RETRY, id=row.id):
        raise TascError(f"{name_of(row)} has just been retried by someone else")
    return _did("resumed the undo of" if is_group else "queued again", row, remarks)


def cancel_or_give_up(source: Source, text: str) -> Reply:
    found = find_job(source, text)
    row = found.row if isinstance(found, JobInStore) else None
    if row is not None and row.handler is None and row.status is UNDO_FAILED:
        return give_up(source, text)
    return cancel(source, text)


def give_up(source: Source, text: str) -> Reply:
    store, row = _find_stored(source, text, "given up")
    if not store.steer(client_sql.DISMISS, id=row.id):
        if row.given_up is not None:
            raise TascError(f"the undo of {name_of(row)} has already been given up")
        raise TascError(f"{name_of(row)} is {row.status}, and has no failed undo to give up")
    log.warning("undo_given_up", pool=row.pool, group=row.id)
    return _did("gave up the undo of", row)


def cancel(source: Source, text: str) -> Reply:
    found = find_job(source, text)
    if found is None:
        raise TascError(f"there is no unfinished job {safe_repr(text)}; `jobs` lists their ids")
    remarks = job_facts.cancelling(found)
    if isinstance(found, MemoryJob):
        job = found.handle
        if not job.abort():
            raise TascError(f"{job} has already ended: {job.status}")
        return {"job": job.id, "done": "; ".join([f"cancelled {job}", *remarks])}
    store, row = found
    if row.ended_as is None:
        store.abort(row, _BY_A_COMMAND)
        row = sources.find_row(store, row.id)
        if row.handler is None:
            return _did("cancelled the unfinished members of", row, remarks)
        if row.ended_as is CANCELLED:
            return _did("cancelled", row, remarks)
        if row.ended_as is None:
            raise TascError(f"{name_of(row)} has called finish(), so its own transaction decides")
    raise TascError(f"{name_of(row)} has already ended: {row.status}")


def settle(source: Source, text: str) -> Reply:
    """A person has made sure that a member in doubt has left no effect."""
    store, row = _find_stored(source, text, "settled")
    if row.group is None or not store.steer(client_sql.SETTLE_DOUBT, id=row.id):
        raise TascError(f"{name_of(row)} is not in doubt; `job GROUP` lists those that are")
    log.warning("doubt_settled", pool=row.pool, job=row.id, group=row.group)
    if job_facts.has_failed_undo(store, row.group) or job_facts.members_in_doubt(store, row.group):
        return _did("settled", row, ["its group has more that is not undone"])
    store.steer(client_sql.RESUME, id=row.group)
    return _did("settled", row, ["its group ends as undone"])


def _find_stored(source: Source, text: str, verb: str) -> JobInStore:
    found = find_job(source, text)
    if not isinstance(found, JobInStore):
        raise TascError(f"{safe_repr(text)} is no durable job's id, and only those are {verb}")
    return found


def _did(verb: str, row: JobRow, remarks: Iterable[str] = ()) -> Reply:
    return {"job": row.id, "done": "; ".join([f"{verb} {name_of(row)}", *remarks])}


# Many at once


class Chosen(NamedTuple):
    job: JobSummary
    pool: str
    row: JobRow | None
    """`None` in memory."""


def steer_all(verb: Verb, source: Source, text: str) -> Reply:
    status, rest = words.split_word(text)
    pool, flags = job_lists.read_flags(rest, (*job_lists.FILTER_FLAGS, "--dry-run"))
    if pool:
        job_lists.check_pool(source, pool)
    is_dry_run = flags.pop("dry-run", None) is not None
    status = job_lists.read_status("STATUS", status, STATUSES_FOR[verb])
    chosen = list(choose(verb, source, Which(pool or None, status, read_filter("--", **flags))))
    if is_dry_run:
        return {"count": len(chosen), "done": f"it would {describe(verb, source, chosen)}"}
    return steer_chosen(verb, source, chosen)


def choose(verb: Verb, source: Source, which: Which) -> Iterator[Chosen]:
    """Those that would take it: in memory and then in the store, each the newest first."""
    in_memory = job_lists.all_in_memory(source, which) if verb == "cancel" else ()
    yield from (Chosen(job, pool.spec.name, None) for job, pool in in_memory)
    if (stored := store_of(source)) is not None:
        yield from _taking(verb, stored.jobs, _matching(stored.jobs, which))


def choose_by_id(verb: Verb, source: Source, ids: Collection[str]) -> Iterator[Chosen]:
    for id in ids:
        with contextlib.suppress(UnknownJob):
            found = find_job(source, read_job_id(id) or id)
            if isinstance(found, JobInStore):
                yield from _taking(verb, found.store, [found.row])
            elif found is not None and verb == "cancel" and not found.handle.done():
                yield Chosen(summary_of(job_facts.record_in(found)), found.pool, None)


def _matching(store: JobStore, which: Which) -> Iterator[JobRow]:
    # No index has the waiting jobs by id, so one walk through all is quicker than many sorts.
    is_search = any(which.wanted) or which.status is WAITING
    search, before = job_lists.search_for(store, which), HIGHEST_ID
    while True:
        if is_search:
            rows, _ = store.search(search, READ_AT_ONCE, before)
        else:
            rows = store.overview(which.pool, which.status, READ_AT_ONCE, before, which.kind)
        yield from rows
        if len(rows) < READ_AT_ONCE:
            return
        before = rows[-1].id


def _taking(verb: Verb, store: JobStore, rows: Iterable[JobRow]) -> Iterator[Chosen]:
    for row in rows:
        if verb == "cancel":  # A group is cancelled through its members.
            takes_it = row.handler is not None
        elif row.handler is None:
            is_open = row.status is UNDO_FAILED and row.given_up is None
            takes_it = is_open and not job_facts.is_only_in_doubt(store, row.id)
        else:  # A member runs only with its group.
            takes_it = row.group is None
        if takes_it and row.status in STATUSES_FOR[verb]:
            yield Chosen(row.summary(), row.pool, row)


def describe(verb: Verb, source: Source, chosen: Collection[Chosen]) -> str:
    """What `steer_chosen` would do, as in "retry 3 jobs: 2 of mail.send, 1 of shop.charge"."""
    rows = [each.row for each in chosen if each.row is not None]
    if verb == "cancel":
        counts = {
            f"running: {job_facts.CALL_GOES_ON}": sum(e.job.status is DOING for e in chosen),
            "in a group, which then stops or undoes": sum(bool(row.group) for row in rows),
            _WITH_DEPENDANTS: _count_dependants(source, chosen),
        }
    else:
        again = "cancelled for a dependency, and so again unless that is retried too"
        counts = {
            "whose undo is resumed": sum(row.handler is None for row in rows),
            again: sum((row.reason or "").startswith("since job") for row in rows),
            "with a delay, which is dropped": sum(row.was_cancelled_while_delayed for row in rows),
        }
    remarks = [f"{count:,} {remark}" for remark, count in counts.items() if count]
    return "; ".join([f"{verb} {counted(len(chosen), 'job')}{_by_function(chosen)}", *remarks])


def _count_dependants(source: Source, chosen: Collection[Chosen]) -> int:
    in_memory = (find_job(source, str(each.job.id)) for each in chosen if each.row is None)
    records = [job_facts.record_in(job) for job in in_memory if isinstance(job, MemoryJob)]
    count = job_facts.count_dependants_in_memory(records)
    if (stored := store_of(source)) is not None:
        ids = [each.row.id for each in chosen if each.row is not None]
        count += job_facts.count_stored_dependants(stored.jobs, ids)
    return count


def _by_function(chosen: Iterable[Chosen]) -> str:
    counts = Counter(each.job.name for each in chosen)
    parts = [f"{n:,} of {name}" for name, n in counts.most_common(job_lists.MAX_FUNCTIONS)]
    if len(counts) > len(parts):
        parts.append(f"and those of {counted(len(counts) - len(parts), 'more function')}")
    return f": {', '.join(parts)}" if parts else ""


def steer_chosen(verb: Verb, source: Source, chosen: list[Chosen]) -> Reply:
    count, pools, stored = 0, memory_pools(source), store_of(source)
    for job, pool, _ in (each for each in chosen if each.row is None):
        with contextlib.suppress(UnknownJob, KeyError):  # It has just ended, or its pool has.
            handle = pools[pool].pool.job(job.id)
            count += handle.abort() if job.status is DOING else handle.cancel()
    if stored is not None:
        count += _steer_rows(verb, stored.jobs, [each.row for each in chosen if each.row])
    done = {"retry": "retried", "cancel": "cancelled"}[verb]
    said = _by_function(chosen) if count == len(chosen) else f" of {len(chosen):,}"
    if verb == "retry" and not chosen:
        said = "; a step of a group is not retried by itself, and nor is an undo that was given up"
    return {"count": count, "done": f"{done} {counted(count, 'job')}{said}"}


def _steer_rows(verb: Verb, store: JobStore, rows: list[JobRow]) -> int:
    # A retry goes before those of its dependants, and a cancellation after theirs.
    rows = sorted(rows, key=lambda row: row.id, reverse=verb == "cancel")
    ids: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        if verb == "retry":
            how = client_sql.RETRY if row.handler else client_sql.RESUME
            ids.setdefault(how, []).append(row.id)
        elif row.status is not DOING:
            ids.setdefault(client_sql.CANCEL, []).append(row.id)
    count = 0
    for statements, left in zip(ids, map(iter, ids.values()), strict=True):
        while batch := list(itertools.islice(left, STEERED_IN_A_COMMIT)):
            count += store.steer_each(statements, batch, reason=_BY_A_COMMAND)
    return count + sum(store.abort(row, _BY_A_COMMAND) for row in rows if row.status is DOING)
