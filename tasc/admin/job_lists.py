"""Counting, listing and finding jobs, be they in a node's memory or in a store."""

import functools
import heapq
import itertools
import json
import math
import re
import shlex
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from supervisors.lowlevel import safe_repr
from tasc import options
from tasc.admin import job_facts, sources, words
from tasc.admin.sources import Source, memory_pools, store_of
from tasc.admin.words import Reply, iso_time, job_table
from tasc.durable import client_sql, node_sql
from tasc.durable.job_store import JobStore, Search
from tasc.durable.rows import HIGHEST_ID, UNREADABLE, JobRow, error_in_words, made_at, read_job_id
from tasc.engine.engine import Stored
from tasc.errors import InvalidSetting, TascError, UnknownPool, suggest
from tasc.jobs.job import JobSummary
from tasc.jobs.lifecycle import ENDS, QUEUED, JobStatus
from tasc.jobs.memory_pool import MemoryPoolRun
from tasc.jobs.request import JobFilter, read_filter
from tasc.tasks.views import OVERDUE_SECONDS
from tasc.values.showing import plain, without_secrets

MAX_JOBS, MAX_FUNCTIONS, MAX_PARTITIONS = 50, 10, 20
MOST_SEARCHED = 100_000
STATUSES = [each for each in JobStatus if each is not JobStatus.PURGED]
FILTER_FLAGS = tuple(f"--{name}" for name in JobFilter._fields)


class Which(NamedTuple):
    """The jobs that a list or an action is about."""

    pool: str | None = None
    status: JobStatus | None = None
    wanted: JobFilter = JobFilter()
    kind: client_sql.Kind = "all"


def jobs(source: Source, text: str) -> Reply:
    name, flags = read_flags(text, (*FILTER_FLAGS, "--status", "--before"))
    before = flags.pop("before", None)
    status = read_status("--status", flags.pop("status")) if "status" in flags else None
    which = Which(name or None, status, read_filter("--", **flags))
    if any(which.wanted) or status or before is not None:
        return _search(source, which, before)
    if isinstance(source, Stored):
        return stored_page(source.jobs, which, MAX_JOBS, None) | {"older": None}
    found, counts, ages, paused = [], Counter[str](), [], []
    for pool in [source.pool(name)] if name else list(source.pools.values()):
        found += [(pool.spec.name, job) for job in pool.summaries(MAX_JOBS)]
        state = pool.counts()
        counts.update({status: n for status, n in state.by_status.items() if status is not QUEUED})
        if state.oldest_waiting is not None:
            ages.append(round(state.oldest_waiting, 3))
        if state.is_paused:
            paused.append(pool.spec.name)
    rows = job_table(sorted(found, key=_by_interest)[:MAX_JOBS])
    rows.sort(key=lambda row: (isinstance(row["id"], str), row["id"]))
    oldest = max(ages, default=None)
    return {"jobs": rows, "counts": dict(+counts), "oldest_waiting": oldest, "paused": paused}


def _by_interest(found: tuple[str, JobSummary]) -> tuple[bool, bool, float]:
    """The unfinished first, then those with an error, then the newest."""
    _, job = found
    return job.status in ENDS, job.error is None, -job.at


def _search(source: Source, which: Which, before: str | None) -> Reply:
    """The first page has jobs of both kinds. `before` goes on with the kind that has such ids."""
    if which.pool is not None:
        check_pool(source, which.pool)
    if isinstance(source, Stored):
        return stored_page(source.jobs, which, MAX_JOBS, before)
    stored = store_of(source)
    if before is None:
        local = memory_page(source, which, MAX_JOBS, math.inf)
        if stored is None:
            return local
        reply = stored_page(stored.jobs, which, MAX_JOBS, None)
        return reply | {"jobs": local.pop("jobs") + reply["jobs"], "in_memory": local}
    is_memory_pool = which.pool is not None and bool(memory_pools(source, which.pool))
    id = words.read_id(before)
    if type(id) is int and id > 0 and (is_memory_pool or which.pool is None):
        return memory_page(source, which, MAX_JOBS, id)
    if stored is None or is_memory_pool:
        raise InvalidSetting("--before", before, "pass the id of a job in that list")
    return stored_page(stored.jobs, which, MAX_JOBS, before)


# In a store


def stored_page(store: JobStore, which: Which, limit: int, before: str | None) -> Reply:
    """The newest jobs before this id. `older` is the id that leads to the next page."""
    if (start := read_job_id(HIGHEST_ID if before is None else before)) is None:
        raise InvalidSetting("--before", before, "pass the id of a job in that list")
    gave_up_at = None
    if any(which.wanted):
        search = search_for(store, which)
        rows, gave_up_at = store.search(search, limit + 1, start, MOST_SEARCHED)
        if gave_up_at is not None and before is None and len(rows) < limit:
            rows += _older_by_id(store, search, gave_up_at)
    else:
        rows = store.overview(which.pool, which.status, limit + 1, start, which.kind)
    jobs = job_table((row.pool, row.summary()) for row in reversed(rows[:limit]))
    for job, row in zip(jobs, reversed(rows[:limit]), strict=True):
        job["group"] = row.group
    if gave_up_at is None:
        return {"jobs": jobs, "older": jobs[0]["id"] if len(rows) > limit else None}
    searched = {"jobs": MOST_SEARCHED, "back_to": iso_time(made_at(gave_up_at))}
    return {"jobs": jobs, "older": gave_up_at, "searched": searched}


def search_for(store: JobStore, which: Which) -> Search:
    accepts = functools.partial(_is_found_by_what_is_shown, store, which.wanted.search)
    return Search(which.wanted, which.pool, which.status, which.kind, True, accepts)


def _is_found_by_what_is_shown(store: JobStore, text: str | None, row: JobRow) -> bool:
    """Else a search could tell a secret argument, letter by letter."""
    if (
        text is None
        or row.handler is None
        or text in (row.id, row.id[-client_sql.SHORT_ID :], row.partition)
    ):
        return True
    quoted = json.dumps(text, ensure_ascii=False)[1:-1]
    if quoted not in (row.args or ""):
        return True  # It is the job's key.
    try:
        shown = _shown(*job_facts.work_of(store, row))
    except ValueError:
        return False
    return quoted in json.dumps(plain(shown), ensure_ascii=False)


def _shown(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return without_secrets(words.as_arguments(args, function)), without_secrets(kwargs)


def _older_by_id(store: JobStore, search: Search, before: str) -> Iterable[JobRow]:
    """A job is found by its id however far back it is, since that takes no scan."""
    id = read_job_id(search.wanted.search)
    if id is None or id >= before:
        return []
    next_id = str(uuid.UUID(int=uuid.UUID(id).int + 1))
    return store.search_between(search, next_id, id, 1)


# In memory


def memory_page(source: Source, which: Which, limit: int, before: float) -> Reply:
    """As `stored_page`."""
    found, gave_up_at = [], None
    for count, each in enumerate(_newest_in_memory(source, which, before), 1):
        if each.matches(which.wanted):
            found.append(each)
        if len(found) > limit:
            break
        if count == MOST_SEARCHED:
            gave_up_at = each.job
            break
    if gave_up_at is not None and before == math.inf and len(found) < limit:
        found += _older_in_memory_by_id(source, which, gave_up_at.id)
    jobs = job_table((each.pool.spec.name, each.job) for each in reversed(found[:limit]))
    if gave_up_at is None:
        return {"jobs": jobs, "older": jobs[0]["id"] if len(found) > limit else None}
    searched = {"jobs": MOST_SEARCHED, "back_to": iso_time(gave_up_at.at)}
    return {"jobs": jobs, "older": gave_up_at.id, "searched": searched}


class Remembered(NamedTuple):
    job: JobSummary
    pool: MemoryPoolRun

    def matches(self, wanted: JobFilter) -> bool:
        return not any(wanted) or self.pool.dispatcher.table.matches(self.job, wanted, _shown)


def all_in_memory(source: Source, which: Which) -> Iterator[Remembered]:
    """The newest first. A group in memory is in no list."""
    return (each for each in _newest_in_memory(source, which) if each.matches(which.wanted))


def _newest_in_memory(
    source: Source, which: Which, before: float = math.inf
) -> Iterator[Remembered]:
    """Those of the pool and the status, whatever else is wanted."""
    pools = memory_pools(source, which.pool).values() if which.kind in ("all", "jobs") else ()
    of_each = (
        map(Remembered, pool.newest(which.status, before), itertools.repeat(pool)) for pool in pools
    )
    return heapq.merge(*of_each, reverse=True)


def _older_in_memory_by_id(source: Source, which: Which, before: int) -> list[Remembered]:
    id = words.read_id(which.wanted.search or "")
    if type(id) is not int or id >= before:
        return []
    nearest = itertools.islice(_newest_in_memory(source, which, id + 1), 1)
    return [each for each in nearest if each.job.id == id and each.matches(which.wanted)]


# Counting


def pool_rows(source: Source) -> list[Reply]:
    """A count in a store stops at `most`. In memory, an end counts all that ever reached it."""
    rows: list[Reply] = []
    for name, pool in memory_pools(source).items():
        status, counts = pool.state()
        counts = {each: counts[each] for each in STATUSES if each is not QUEUED}
        row = {"name": name, "jobs": counts, "groups": {}, "given_up": {}, "most": math.inf}
        rows.append(row | {"durable": False, "paused": status == "paused"})
    if (stored := sources.working_store(source)) is not None:
        for name in stored.jobs.pools():
            row = {"name": name, **stored.jobs.tally(name)._asdict()}
            row |= {"most": client_sql.MOST_COUNTED, "durable": True}
            rows.append(row | {"paused": stored.jobs.is_paused(name)})
    return rows


def partitions(source: Source, text: str) -> Reply:
    """Those with the most waiting jobs."""
    if (only := words.unquoted(text)) and not sources.store_problem(source):
        check_pool(source, only)
    backlogs = Counter[tuple[str, str]]()
    for pool, run in memory_pools(source, only or None).items():
        found = run.dispatcher.table.partition_backlogs().most_common(MAX_PARTITIONS)
        backlogs.update({(pool, name): count for name, count in found})
    if (stored := sources.working_store(source)) is not None:
        for pool in [only] if only else stored.jobs.pools():
            found = stored.jobs.read(client_sql.PARTITION_BACKLOGS, pool=pool, limit=MAX_PARTITIONS)
            backlogs.update({(pool, name): count for name, count in found})
    rows = [
        {"pool": pool, "partition": name, "waiting": count}
        for (pool, name), count in backlogs.most_common(MAX_PARTITIONS)
    ]
    return {"partitions": rows} | words.caveat(sources.store_problem(source))


def problems(store: JobStore) -> Iterator[str]:
    """Of the jobs that have not failed, and will not run as things are."""
    for pool, functions in store.unserved().items():
        for row in store.overview(pool, JobStatus.RESCHEDULE, MAX_JOBS):
            why = error_in_words(row.error) if row.error else ""
            if why.startswith(UNREADABLE):
                example = job_facts.name_of(row)
                yield f"pool {pool} holds jobs that a node cannot run, as {example}: {why}"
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


# What is typed


def read_flags(text: str, known: Collection[str]) -> tuple[str, dict[str, str]]:
    """The pool, which comes first, and the flags by name. Only `--dry-run` takes no value."""
    first_flag = re.search(r"(^|\s)--\w", text)
    start = first_flag.start() if first_flag else len(text)
    try:
        given = shlex.split(text[start:])
    except ValueError:
        raise TascError("a quotation mark is not closed; put the text in the other kind") from None
    flags = {}
    while given:
        flag, has_value, value = given.pop(0).partition("=")
        if flag not in known:
            raise TascError(f"there is no flag {safe_repr(flag)}; {suggest(flag, known, 'flags')}")
        if not has_value and flag != "--dry-run":
            if not given:
                raise TascError(f"write it as: {flag} TEXT")
            value = given.pop(0)
        flags[flag.removeprefix("--")] = value
    return words.unquoted(text[:start].strip()).removeprefix("pools/"), flags


def read_status(name: str, text: str, among: Collection[JobStatus] = STATUSES) -> JobStatus:
    return JobStatus(options.read_one(name, text, options.choice(*map(str, among))))


def check_pool(source: Source, name: str) -> None:
    names = list(memory_pools(source))
    if name not in names and (stored := store_of(source)) is not None:
        names += stored.jobs.pools()
    if name not in names:
        raise UnknownPool(f"there is no pool {safe_repr(name)}; {suggest(name, names, 'pools')}")
