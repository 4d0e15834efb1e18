"""Reading jobs and groups. The columns are those of `tasc.durable.rows.JobRow`."""

import functools

from tasc.durable.sql.phrases import LISTED, NAMESPACE, PENDING, POOL, THE_JOB, TIMED
from tasc.jobs.lifecycle import JobStatus
from tasc.store.phrases import NOW, among, each, text, uuid

_SHOWN = f"""CASE WHEN status = 'open' THEN 'doing'
    WHEN outcome IS NOT NULL AND status IN ({PENDING}, 'doing') THEN 'undoing' ELSE status END"""
_GROUP_OUTCOME = "(SELECT outcome FROM tasc_job AS g WHERE g.id = tasc_job.grp)"
_VERSION = f"status || length(history) || coalesce({_GROUP_OUTCOME}, '')"
_COLUMNS = f"""CAST(tasc_job.id AS TEXT), {_VERSION}, pool, handler, {_SHOWN}, outcome,
    coalesce(own_attempts, attempts), CASE WHEN own_attempts IS NULL THEN error ELSE own_error END,
    CASE WHEN own_attempts IS NOT NULL THEN error END, reason, history, CAST(grp AS TEXT), undo,
    tasc_job.unknown, lost, due, options, {_GROUP_OUTCOME}"""
_IN_FULL = f"{_COLUMNS}, args, takes, result, priority, first_due"

JOB = f"SELECT {_IN_FULL} FROM tasc_job WHERE {THE_JOB}"
MEMBERS = f"""SELECT {_IN_FULL} FROM tasc_job
    WHERE grp = CAST(:id AS {{id}}) AND handler IS NOT NULL ORDER BY tasc_job.id"""
BY_KEY = f"""SELECT {_IN_FULL} FROM tasc_job
    WHERE id = (SELECT job FROM tasc_job_key WHERE {POOL} AND key = :key)"""
CHANGED = f"""SELECT {text(0)}, {_IN_FULL}
    FROM {each("rows")} LEFT JOIN tasc_job ON tasc_job.id = {uuid(0)}
    WHERE coalesce({_VERSION}, '') <> {text(1)}"""
"""Of rows `[id, version]`, those that have changed. A job that is missing has the version ''."""

_UNFINISHED = ("status = 'waiting'", "status = 'doing'", "status = 'blocked'", TIMED)
COUNTS = " UNION ALL ".join(
    f"SELECT status, count(*), {NOW} - min(due) FROM tasc_job WHERE {POOL} AND {each} GROUP BY 1"
    for each in _UNFINISHED
)
IS_PAUSED = f"SELECT 1 FROM tasc_job_pool WHERE {POOL} AND paused = 1"
EDGES = """SELECT CAST(parent AS TEXT), CAST(child AS TEXT) FROM tasc_job JOIN tasc_job_edge
    ON child = id WHERE grp = CAST(:id AS {id})"""

MOST_COUNTED = 100_000
"""A longer count would hold up a SQLite store's writers."""
_STORED = [*(each.value for each in JobStatus if each is not JobStatus.PURGED), "open"]
_BEFORE = "id < CAST(:start AS {id})"
_NEWEST = "ORDER BY id DESC LIMIT :limit"


def _with_status(status: str) -> str:
    """In the words that let an index serve."""
    return f"status = '{status}'" + ("" if status in ("waiting", "doing") else f" AND {LISTED}")


def _count(condition: str) -> str:
    rows = f"SELECT 1 FROM tasc_job WHERE {condition} LIMIT {MOST_COUNTED}"
    return f"count(*) FROM ({rows}) AS counted"


TALLY = " UNION ALL ".join(
    f"SELECT '{each}', {_count(f'{POOL} AND {_with_status(each)}')}" for each in _STORED
)
COUNT_WAITING = "SELECT " + _count(f"{NAMESPACE} AND status = 'waiting'")

_WITH_POOLS = [f"tasc_job WHERE {each}" for each in (*_UNFINISHED[:2], LISTED)]
_NEXT_POOLS = " UNION ALL ".join(
    f"SELECT * FROM (SELECT pool FROM {rows} AND {NAMESPACE} AND pool > :after "
    "ORDER BY pool LIMIT 1) AS first"
    for rows in ("tasc_job_pool WHERE TRUE", *_WITH_POOLS)
)
NEXT_POOL = f"SELECT min(pool) FROM ({_NEXT_POOLS}) AS pools"


@functools.cache
def listing(status: JobStatus | None) -> str:
    """A page of a pool's jobs after `:start`."""
    conditions = [POOL, "handler IS NOT NULL AND id > CAST(:start AS {id})", _shown_as(status)]
    if status not in (None, "undoing"):
        conditions.append(_with_status(status))
    return f"""SELECT {_IN_FULL} FROM tasc_job WHERE {" AND ".join(conditions)}
        ORDER BY tasc_job.id LIMIT :limit"""


# An overview has groups too, and no values. It goes back in time from `:start`.


@functools.cache
def glance(has_pool: bool, status: JobStatus | None) -> str:
    """An overview of the next 2,000 rows only. Most often they fill the page."""
    ids = f"SELECT id FROM tasc_job WHERE {_BEFORE} ORDER BY id DESC LIMIT 2000"
    return _overview(ids, POOL if has_pool else NAMESPACE, status)


@functools.cache
def overview(status: JobStatus | None) -> str:
    """Of one pool, from the indexes, however many other jobs there are."""
    if status is None:
        conditions = [f"{POOL} AND {_with_status(each)}" for each in _STORED]
    elif status == "undoing":  # During an attempt at its undo, a member is stored as any job is.
        groups = f"SELECT id FROM tasc_job WHERE {NAMESPACE} AND {_with_status(status)}"
        conditions = [f"grp {among(groups)} AND pool = :pool"]
    else:
        stored = ["doing", "open"] if status == "doing" else [status]
        conditions = [f"{POOL} AND {_with_status(each)}" for each in stored]
    parts = []
    for condition in conditions:
        ids = f"SELECT id FROM tasc_job WHERE {condition} AND {_shown_as(status)}"
        if not condition.endswith(LISTED):  # Else a planner would walk all jobs by id.
            ids = f"SELECT id FROM ({ids} LIMIT {2**31 - 1}) AS unsorted WHERE TRUE"
        parts.append(f"SELECT id FROM ({ids} AND {_BEFORE} {_NEWEST}) AS newest")
    return _overview(" UNION ALL ".join(parts), "TRUE", status)


def _overview(ids: str, condition: str, status: JobStatus | None) -> str:
    return f"""SELECT {_COLUMNS} FROM tasc_job WHERE id {among(ids)} AND {condition}
        AND {_shown_as(status)} ORDER BY tasc_job.id DESC LIMIT :limit"""


def _shown_as(status: JobStatus | None) -> str:
    return "TRUE" if status is None else f"{_SHOWN} = '{status}'"
