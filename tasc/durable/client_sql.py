"""The statements that any process sends: to queue jobs, to read them and to steer them."""

import functools

from tasc.durable.schema import (
    CANCELLABLE,
    LISTED,
    MARK_IF_LINKED,
    NAMESPACE,
    PENDING,
    POOL,
    STATUS,
    THE_JOB,
    TIMED,
    cancel,
    move_to,
    of_pool,
    purge_time,
)
from tasc.jobs.lifecycle import JobStatus
from tasc.store.database import NOW, among, each, real, text, uuid, whole

# Storing new jobs. Each statement may be sent twice, and then changes nothing more.
#
# `:keys`, `:jobs` and `:edges` are arrays of the rows in `tasc.durable.rows`. A job or an edge
# that comes with a key is stored only if that key was won.

# A key lapses when its job has ended and is no longer retained. That of `once=` stays with its job.
KEY_HAS_LAPSED = f"""NOT EXISTS (SELECT 1 FROM tasc_job AS j WHERE j.id = job AND (
    j.ended IS NULL OR substr(tasc_job_key.key, 1, 5) = 'once '
    OR j.ended + coalesce(j.retention, {of_pool("retention", "j")}, 0) > {NOW}))"""
# A job that was queued by a bare name has no module, and may be that of any.
_IS_WANTED = f"""{NAMESPACE} AND pool = {text(0)} AND tasc_job_key.key = {text(1)}
    AND function = {text(2)} AND (module = {text(3)} OR module = '' OR {text(3)} = '')"""
_TO_FREE = f"""SELECT tasc_job_key.{{row_id}} FROM {each("keys")} CROSS JOIN tasc_job_key
    WHERE {_IS_WANTED} AND (job = {uuid(5)} OR {KEY_HAS_LAPSED})"""

FREE_KEYS = f"DELETE FROM tasc_job_key WHERE {{row_id}} {among(_TO_FREE)}"
# All who want a key try for the seat '', so that the primary key decides a race between two
# spellings of one function. Only a namesake from another module takes a seat of its own.
_FIRST_SEAT = f"""SELECT 1 FROM tasc_job_key WHERE {NAMESPACE} AND pool = {text(0)}
    AND tasc_job_key.key = {text(1)} AND function = {text(2)} AND seat = '' """
_SEAT = f"CASE WHEN {whole(6)} = 1 OR ({_FIRST_SEAT}) = 1 THEN {text(3)} ELSE '' END"
TAKE_KEYS = f"""INSERT INTO tasc_job_key (namespace, pool, key, function, module, job, seat)
    SELECT :namespace, {text(0)}, {text(1)}, {text(2)}, {text(3)}, {uuid(4)}, {_SEAT}
    FROM {each("keys")}
    WHERE (SELECT 1 FROM tasc_job_key WHERE {_IS_WANTED} LIMIT 1) IS NULL ON CONFLICT DO NOTHING"""
KEY_HOLDERS = f"""SELECT {text(4)}, coalesce(
    (SELECT CAST(job AS TEXT) FROM tasc_job_key WHERE job = {uuid(4)} LIMIT 1),
    (SELECT CAST(job AS TEXT) FROM tasc_job_key WHERE {_IS_WANTED} LIMIT 1))
    FROM {each("keys")}"""
NOTIFY = "SELECT {notify}"

_FIRST_DUE = f"coalesce({real(7)}, t.now + {real(6)}, t.now)"
_STATUS = f"coalesce({text(5)}, CASE WHEN {_FIRST_DUE} > t.now THEN 'delayed' ELSE 'waiting' END)"


def _if_won(keys: str) -> str:
    won = f"(SELECT 1 FROM {keys} WHERE job = {uuid(0)} LIMIT 1) = 1"
    return f"WHERE {text(0)} IS NULL OR {won} ON CONFLICT DO NOTHING"


def _add_jobs(keys: str) -> str:
    return f"""INSERT INTO tasc_job (
        id, namespace, pool, handler, status, history, first_due, due, args, priority, deadline,
        retention, options, takes, grp, on_error, undo, to_settle)
    SELECT {uuid(1)}, :namespace, {text(2)}, {text(3)}, {_STATUS}, {_STATUS} || t.stamp,
        {_FIRST_DUE}, {{greatest}}({_FIRST_DUE}, t.now), {text(4)}, coalesce({whole(8)}, 0),
        t.now + {real(9)}, {real(10)}, {text(11)}, {text(12)}, {uuid(13)}, {text(14)},
        coalesce({whole(15)}, 0), CASE WHEN {text(5)} IS NOT NULL THEN 1 END
    FROM (SELECT {NOW} AS now, '@' || {NOW} AS stamp LIMIT 1) AS t, {each("jobs")}
    {_if_won(keys)}"""


def _add_edges(keys: str) -> str:
    return f"""INSERT INTO tasc_job_edge SELECT {uuid(1)}, {uuid(2)}, {whole(3)}, 'open'
    FROM {each("edges")} {_if_won(keys)}"""


ADD_JOBS, ADD_EDGES = _add_jobs("tasc_job_key"), _add_edges("tasc_job_key")

ADD_JOBS_FIRST_TIME = ADD_JOBS.removesuffix("ON CONFLICT DO NOTHING")
"""It must not be sent twice, and spares PostgreSQL a second search for each id."""

ADD_AT_ONCE = f"""WITH won AS ({TAKE_KEYS} RETURNING job),
    jobs AS ({_add_jobs("won")}), edges AS ({_add_edges("won")})
    SELECT CASE WHEN CAST(:notifies AS INTEGER) = 1 THEN CAST({{notify}} AS TEXT) END"""
"""For a caller's connection to PostgreSQL. One statement is atomic even with no transaction."""


# Reading jobs and groups. The columns are those of `tasc.durable.rows.JobRow`.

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


# What a person or a program does to stored jobs, and the purge of those that have ended.

PURGE_BATCH = 1000
RECHECK_SECONDS = 3600
"""How much longer a job is kept when it is found to be needed still."""
UNSUCCESSFUL_SECONDS = 365 * 86400
"""How long the id of a purged job that did not succeed is kept, for a handle that is still held."""
_ID = "CAST(:id AS {id})"

SET_PAUSED = """INSERT INTO tasc_job_pool (namespace, pool, paused)
    VALUES (:namespace, :pool, :paused)
    ON CONFLICT (namespace, pool) DO UPDATE SET paused = :paused"""

_JOB_OR_MEMBERS = among(f"SELECT {_ID} UNION ALL SELECT id FROM tasc_job WHERE grp = {_ID}")
CANCEL = (
    f"""UPDATE tasc_job SET {cancel(":reason")}, {MARK_IF_LINKED}
    WHERE id {_JOB_OR_MEMBERS} AND {CANCELLABLE}""",
)
ABORT = (
    *CANCEL,
    f"""UPDATE tasc_job SET {cancel(":reason")}, {MARK_IF_LINKED}, claim = claim + 1, owner = NULL,
    abandoned = CASE WHEN undo = 0 THEN '' ELSE abandoned || ' ' || claim || ';' END,
    abandoned_until = {NOW} + :wait
    WHERE id {_JOB_OR_MEMBERS} AND {STATUS} = 'doing' AND outcome IS NULL""",
)


def _delete_keys(condition: str) -> str:
    # A key that is locked is being taken over in a caller's transaction, which may be long.
    keys = f"SELECT {{row_id}} FROM tasc_job_key WHERE {condition} {{skip_locked}}"
    return f"DELETE FROM tasc_job_key WHERE {{row_id}} {among(keys)}"


_MAY_RETRY = f"{THE_JOB} AND grp IS NULL AND {STATUS} IN ('error', 'cancelled')"
_AFRESH = "outcome = NULL, ended = NULL, purge_at = NULL, to_settle = 1"
RETRY = (
    _delete_keys(f"job = (SELECT id FROM tasc_job WHERE {_MAY_RETRY}) AND {KEY_HAS_LAPSED}"),
    f"""UPDATE tasc_job_edge SET state = 'open'
    WHERE child = (SELECT id FROM tasc_job WHERE {_MAY_RETRY}) AND state = 'broken'""",
    f"""UPDATE tasc_job SET {move_to("'queued'")}, {_AFRESH}, due = {NOW}, deadline = NULL,
    attempts = 0, lost = 0, error = NULL, reason = NULL WHERE {_MAY_RETRY} RETURNING 1""",
)

_UNDO_FAILED = f"{THE_JOB} AND handler IS NULL AND {STATUS} = 'undo_failed'"
RESUME = (
    f"""UPDATE tasc_job SET unknown = NULL
    WHERE grp = (SELECT id FROM tasc_job WHERE {_UNDO_FAILED}) AND unknown = 1""",
    f"""UPDATE tasc_job SET {move_to("'undoing'")}
    WHERE grp = (SELECT id FROM tasc_job WHERE {_UNDO_FAILED})
    AND {STATUS} = 'undo_failed' AND handler IS NOT NULL""",
    f"""UPDATE tasc_job SET {move_to("'undoing'")}, {_AFRESH} WHERE {_UNDO_FAILED} RETURNING 1""",
)
REVIVABLE: dict[tuple[str, ...], str] = {
    RETRY: f"SELECT history FROM tasc_job WHERE {_MAY_RETRY}",
    RESUME: f"SELECT history FROM tasc_job WHERE {_UNDO_FAILED}",
}
"""For each of these, a job's history if it would apply. Nothing else adds to such a history."""
HISTORY = f"SELECT history FROM tasc_job WHERE {THE_JOB}"

DISMISS = (
    f"""UPDATE tasc_job SET purge_at = {purge_time("'error'")} WHERE {_UNDO_FAILED} RETURNING 1""",
)

# A group goes whole. A job outlasts the dependants that may yet run, be it after a retry.

FIND_EXPIRED = f"""SELECT CAST(id AS TEXT) FROM tasc_job WHERE {NAMESPACE} AND purge_at <= {NOW}
    ORDER BY purge_at LIMIT {PURGE_BATCH}"""
_FOUND = among(f"SELECT {uuid(0)} FROM {each('rows')}")
# As with `STATUS`, the `+ 0` keeps a planner on the index that has the id.
_EXPIRED = f"SELECT id FROM tasc_job WHERE id {_FOUND} AND purge_at + 0 <= {NOW}"
_WITH_MEMBERS = among(f"{_EXPIRED} UNION ALL SELECT id FROM tasc_job WHERE grp {among(_EXPIRED)}")


def _whole_of(job: str) -> str:
    return f"(SELECT coalesce(grp, id) FROM tasc_job WHERE id = {job})"


_NEEDED = f"""SELECT {_whole_of("parent")} FROM tasc_job_edge WHERE parent {_WITH_MEMBERS}
    AND (SELECT 1 FROM tasc_job WHERE id = {_whole_of("child")}
        AND (purge_at IS NULL OR (outcome IN ('error', 'cancelled') AND purge_at > {NOW}))) = 1"""
_LONG_PURGED = f"""SELECT id FROM tasc_job_unsuccessful
    WHERE {NAMESPACE} AND purged < {NOW} - {UNSUCCESSFUL_SECONDS} ORDER BY purged LIMIT 10000"""
PURGE = (
    f"UPDATE tasc_job SET purge_at = {NOW} + {RECHECK_SECONDS} WHERE id {among(_NEEDED)}",
    f"""INSERT INTO tasc_job_unsuccessful (id, namespace, purged)
    SELECT id, namespace, {NOW} FROM tasc_job WHERE id {_WITH_MEMBERS} AND outcome <> 'success'
    ON CONFLICT DO NOTHING""",
    f"DELETE FROM tasc_job_unsuccessful WHERE id {among(_LONG_PURGED)}",
    *(f"DELETE FROM tasc_job_edge WHERE {end} {_WITH_MEMBERS}" for end in ("parent", "child")),
    _delete_keys(f"job {among(_EXPIRED)}"),
    f"DELETE FROM tasc_job WHERE id {_WITH_MEMBERS}",
)
