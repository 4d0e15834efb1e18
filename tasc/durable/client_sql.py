"""The statements that any process sends: to queue jobs, to read them and to steer them.

They are in PostgreSQL's words, which `in_sqlite` translates, and `:name` is a parameter. A list of
rows comes as one JSON parameter, whose values a subselect names. Both databases flatten that.

Some terms are there only to steer the planner. `status || ''` and `purge_at + 0` keep it from
reading a whole index for rows that are found by id. `= ANY (ARRAY(SELECT …))` and
`(SELECT 1 … LIMIT 1) = 1` keep it from making a join, as it might of `IN` and `EXISTS`.

On PostgreSQL each namespace has one lock for its jobs. A turn that only finishes and claims shares
it. Whatever reads one job to move another takes it alone: settling, limits, rescue and cancelling.
Queueing shares it only to debounce. On a caller's connection it only inserts, and holds up nobody.

A row of `tasc_job` with no handler is a group, whose `grp` is its own id and whose status is `open`
until it undoes or ends. An undo takes its member's row through `waiting` and `doing` again.

Users see no job as `parked`, which is `waiting` for a seat in its partition, or as `wanting`, which
is `queued` until a node grants its key. If another job has that key, it is `folded` into that one.

| column | meaning |
|---|---|
| `claim` | Rises whenever an attempt starts or ends. An outcome counts only under its own claim. |
| `owner` | The session that runs the attempt. After an abort it stays until the call returns. |
| `deadline` | When a job is cancelled, or when a group stops waiting for abandoned attempts. |
| `outcome`, `ended` | How and when the job itself ended. An undo changes neither. |
| `attempts`, `error` | Of the job, and then of its undo, which moves the former to `own_…`. |
| `earlier_attempts` | Those before its last `retry()`. |
| `given_up` | When a person gave up a group's undo, or settled a member's doubt. |
| `args` | Its arguments. Of a group, its name. |
| `lost`, `suspect` | Attempts lost with their node, and whether the job may be what kills nodes. |
| `ahead` | 1 if its claim was made ahead of a free worker, and 2 once such a claim was lost. |
| `undo` | 0 if it has none, 1 if its undo needs a result, and 2 if it has `undo_unknown`. |
| `doubt` | 1 if an attempt that gave no result may have had its effect. |
| `abandoned` | The claims of attempts that were cut off and may still run, each as ` 7;`. |
| `unknown` | 1 if its group ended without knowing whether it had its effect. |
| `reason` | Why a job was cancelled. Of a group, the member that failed first. |
| `to_settle` | Set while its dependants or group have yet to hear of it; 0 if only its partition. |
| `part`, `place` | Its partition, and a rising number that gives the order within that. |
| `same_as` | The job that a `folded` one stands for, and whose outcome it takes. |
| `last_repeat` | The id of the debounced repeat whose arguments it has. |
| `takes` | The arguments that stand for the results of other jobs, or for a job that failed. |
| `progress`, `saves` | What it saved last, and how often it has saved. |
| `errors` | A line of JSON for each failed attempt: its number, time, node and error. |
| `on_failure` | The name of its hook. `NULL` stands for its pool's, and `''` for none. |
| `due_hook` | The hook to queue. It is set only within the commit in which the job fails. |
| `history` | Each status and its time, as in `waiting@1735689600.5 doing@1735689601`. |

To add a column, append a step in `tasc.store.migrations`. To write it, add a last field to `NewJob`
and name it in `_insert_jobs`. To read it, add it to `JobRow` and, in the same place, to `_COLUMNS`.
"""

import functools
from typing import Literal

from tasc.durable.rows import IS_FOLLOWED, MUST_END
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.settings import KEEP_SECONDS
from tasc.store.database import NOW

FAILURE_KEEP_SECONDS = 7 * 86400
MOST_COUNTED = 100_000
"""A longer count would hold up a SQLite store's writers."""

# The conditions of partial indexes. A statement can use an index only if it has the same words.

TIMED = "(status = 'delayed' OR status = 'retrying' OR status = 'reschedule')"
LISTED = "status <> 'waiting' AND status <> 'doing' AND lost >= 0"
"""The last term is always true. It keeps a planner from using this index for a node's work."""
IN_LINE = "part IS NOT NULL AND status IN ('parked', 'queued', 'wanting')"
# An ended job keeps its seat until its dependants have heard of it, since one may be next in line.
SEATED = """part IS NOT NULL AND ((outcome IS NOT NULL AND to_settle > 0)
    OR (outcome IS NULL AND status IN ('waiting', 'doing', 'retrying', 'reschedule')))"""

# Rules that a node's statements have too

PENDING = """'wanting', 'queued', 'delayed', 'blocked', 'parked', 'waiting', 'retrying',
    'reschedule'"""
IS_LINKED = """grp IS NOT NULL
    OR (SELECT 1 FROM tasc_job_edge WHERE parent = tasc_job.id LIMIT 1) = 1"""
MARK_IF_LINKED = f"to_settle = CASE WHEN {IS_LINKED} THEN 1 WHEN part IS NOT NULL THEN 0 END"
POOL_KEEP = f"""coalesce((SELECT p.keep FROM tasc_job_pool AS p
    WHERE p.namespace = tasc_job.namespace AND p.pool = tasc_job.pool), {KEEP_SECONDS})"""
END_AS_CANCELLED = f"""status = 'cancelled', history = history || ' cancelled@' || {NOW},
    outcome = 'cancelled', ended = {NOW}, purge_at = CASE WHEN grp IS NULL
        THEN {NOW} + greatest({POOL_KEEP}, coalesce(retention, 0)) END"""

SILENT_QUEUERS = "hashtextextended('tasc queueing ' || :namespace, 0)"
"""Open transactions whose commit will not notify share this lock. Nodes poll while it is held."""


# Keys. Each function here makes a statement about the keys that the query `wanted` gives: those
# of a draft, or those that a node is granting.

# Each is a `WantedKey`, then 1 if a namesake of its function wants it first, and its arguments.
_WANTED_KEYS = f"""
    SELECT w.value ->> 0 AS pool, w.value ->> 1 AS key, w.value ->> 2 AS function,
        w.value ->> 3 AS module, CAST(w.value ->> 4 AS UUID) AS job,
        CAST(w.value ->> 5 AS UUID) AS predecessor,
        CAST(w.value ->> 6 AS DOUBLE PRECISION) AS debounce,
        CAST(w.value ->> 7 AS INTEGER) AS has_rival, w.value ->> 8 AS args,
        {NOW} + CAST(w.value ->> 6 AS DOUBLE PRECISION) AS due
    FROM jsonb_array_elements(CAST(CAST(:keys AS TEXT) AS JSONB)) AS w"""
# A job that was queued by a bare name has no module, and may be that of any.
_IS_WANTED = """k.namespace = :namespace AND k.pool = wanted.pool AND k.key = wanted.key
    AND k.function = wanted.function
    AND (k.module = wanted.module OR k.module = '' OR wanted.module = '')"""
# A key lapses when its job has ended and is no longer retained. That of `once=` stays with its job.
_HAS_LAPSED = f"""NOT EXISTS (SELECT 1 FROM tasc_job AS j WHERE j.id = k.job AND (
    j.ended IS NULL OR substr(k.key, 1, 5) = 'once '
    OR j.ended + coalesce(j.retention, (SELECT p.retention FROM tasc_job_pool AS p
        WHERE p.namespace = j.namespace AND p.pool = j.pool), 0) > {NOW}))"""
# The job that has the key, unless that has started and so comes too late for a debounced repeat.
HOLDER = f"""(
    SELECT k.job FROM tasc_job_key AS k WHERE {_IS_WANTED} AND (wanted.debounce IS NULL
        OR (SELECT 1 FROM tasc_job WHERE id = k.job AND claim = 0 AND outcome IS NULL) = 1) LIMIT 1)
"""
# A job that a caller's transaction has queued with the key, which no node has granted yet.
_EARLIER_WANT = f"""(
    SELECT k.job FROM tasc_job_want AS k
    WHERE {_IS_WANTED} AND k.debounce IS NULL AND wanted.debounce IS NULL
    AND (wanted.predecessor IS NULL OR k.predecessor = wanted.predecessor)
    AND (SELECT status FROM tasc_job WHERE id = k.job) = 'wanting' ORDER BY k.number LIMIT 1)"""


def follow_started(wanted: str) -> str:
    """A debounced job waits for the holder of its key, if that has started or has ended.

    It also waits for what that holder followed, which may still run if the holder was cancelled.
    """
    late = f"""
        SELECT k.job AS holder, wanted.job FROM ({wanted}) AS wanted CROSS JOIN tasc_job_key AS k
        WHERE {_IS_WANTED} AND wanted.debounce IS NOT NULL AND k.job <> wanted.job
        AND (SELECT 1 FROM tasc_job WHERE id = k.job AND (claim > 0 OR outcome IS NOT NULL)) = 1"""
    return f"""
        INSERT INTO tasc_job_edge
        SELECT j.id, late.job, {IS_FOLLOWED}, 'open' FROM ({late}) AS late CROSS JOIN tasc_job AS j
        WHERE j.id = ANY (ARRAY(SELECT late.holder UNION ALL SELECT parent FROM tasc_job_edge
            WHERE child = late.holder AND state = 'open' AND must_succeed = {IS_FOLLOWED}))
        ON CONFLICT DO NOTHING"""


def free_keys(wanted: str) -> str:
    return f"""
        DELETE FROM tasc_job_key WHERE ctid = ANY (ARRAY(
            SELECT k.ctid FROM ({wanted}) AS wanted CROSS JOIN tasc_job_key AS k
            WHERE {_IS_WANTED} AND (k.job = wanted.predecessor OR {_HAS_LAPSED}
                OR (wanted.debounce IS NOT NULL AND (
                    SELECT 1 FROM tasc_job_edge WHERE parent = k.job AND child = wanted.job) = 1))))
    """


def take_keys(wanted: str) -> str:
    """All try with `namesake` empty, so the primary key decides between two names of one function.

    Only a namesake from another module has its module there.
    """
    return f"""
        INSERT INTO tasc_job_key (namespace, pool, key, function, module, job, namesake)
        SELECT :namespace, pool, key, function, module, job,
            CASE WHEN has_rival = 1 OR (SELECT 1 FROM tasc_job_key AS k
                WHERE k.namespace = :namespace AND k.pool = wanted.pool AND k.key = wanted.key
                AND k.function = wanted.function AND k.namesake = '') = 1 THEN module ELSE '' END
        FROM ({wanted}) AS wanted
        WHERE (SELECT 1 FROM tasc_job_key AS k WHERE {_IS_WANTED} LIMIT 1) IS NULL
        ON CONFLICT DO NOTHING"""


def put_off(wanted: str) -> str:
    """A holder that has not started takes the arguments and the time of its last repeat.

    A repeat that `may_be_late` has waited for a commit. Its id tells whether it is still the last.
    """
    return f"""
        UPDATE tasc_job SET args = given.args, takes = NULL, last_repeat = given.job,
            due = given.due, first_due = given.due,
            status = CASE WHEN status IN ('wanting', 'queued') THEN status ELSE 'delayed' END,
            history = CASE WHEN status IN ('wanting', 'queued', 'delayed') THEN history
                ELSE history || ' delayed@' || {NOW} END,
            to_settle = CASE WHEN part IS NOT NULL THEN 1 ELSE to_settle END
        FROM (
            SELECT holder, job, args, due,
                row_number() OVER (PARTITION BY holder ORDER BY job DESC) AS age
            FROM (
                SELECT {HOLDER} AS holder, job, args, due FROM ({wanted}) AS wanted
                WHERE debounce IS NOT NULL) AS repeats) AS given
        WHERE tasc_job.id = given.holder AND given.age = 1 AND given.job <> given.holder
        AND claim = 0 AND outcome IS NULL
        AND (:may_be_late = 0 OR given.job > coalesce(last_repeat, tasc_job.id))"""


FOLLOW_STARTED = follow_started(_WANTED_KEYS)
FREE_KEYS = free_keys(_WANTED_KEYS)
TAKE_KEYS = take_keys(f"SELECT * FROM ({_WANTED_KEYS}) AS wanted WHERE {_EARLIER_WANT} IS NULL")
PUT_OFF = put_off(_WANTED_KEYS)
SHARE_LOCK = "SELECT pg_advisory_xact_lock_shared(:lock)"
"""For `PUT_OFF`, which could else deadlock with a turn that moves the same jobs."""

KEY_HOLDERS = f"""
    SELECT CAST(wanted.job AS TEXT), CAST(coalesce(
        (SELECT k.job FROM tasc_job_key AS k WHERE k.job = wanted.job LIMIT 1),
        {HOLDER}, {_EARLIER_WANT}) AS TEXT)
    FROM ({_WANTED_KEYS}) AS wanted"""


# Queueing. A job or an edge that comes with a key is stored only if that key was won.

_FIRST_DUE = "coalesce(at, now + delay, now)"
_FIRST_STATUS = f"coalesce(status, CASE WHEN {_FIRST_DUE} > now THEN 'delayed' ELSE 'waiting' END)"


def _insert_jobs(knocks: str) -> str:
    """Each is a `NewJob`. Its place is the highest number in `knocks`, which has its own knock.

    The `LIMIT` has the time worked out once, and not for each row.
    """
    return f"""
    INSERT INTO tasc_job (
        id, namespace, pool, handler, status, history, first_due, due, args, priority, deadline,
        retention, options, takes, grp, on_error, undo, to_settle, part, place, on_failure)
    SELECT id, :namespace, pool, handler,
        CASE WHEN part IS NOT NULL AND {_FIRST_STATUS} = 'waiting' THEN 'parked'
            ELSE {_FIRST_STATUS} END,
        {_FIRST_STATUS} || stamp,
        {_FIRST_DUE}, greatest({_FIRST_DUE}, now), args, coalesce(priority, 0), now + deadline,
        retention, options, takes, grp, on_error, coalesce(undo, 0),
        CASE WHEN status <> 'wanting' THEN 1 END,
        part, CASE WHEN part IS NOT NULL THEN (SELECT max(number) FROM {knocks}) END, on_failure
    FROM (SELECT {NOW} AS now, '@' || {NOW} AS stamp LIMIT 1) AS clock, (
        SELECT CAST(w.value ->> 0 AS UUID) AS key_holder, CAST(w.value ->> 1 AS UUID) AS id,
            w.value ->> 2 AS pool, w.value ->> 3 AS handler,
            w.value ->> 4 AS args, w.value ->> 5 AS status,
            CAST(w.value ->> 6 AS DOUBLE PRECISION) AS delay,
            CAST(w.value ->> 7 AS DOUBLE PRECISION) AS at,
            CAST(w.value ->> 8 AS INTEGER) AS priority,
            CAST(w.value ->> 9 AS DOUBLE PRECISION) AS deadline,
            CAST(w.value ->> 10 AS DOUBLE PRECISION) AS retention,
            w.value ->> 11 AS options, w.value ->> 12 AS takes, CAST(w.value ->> 13 AS UUID) AS grp,
            w.value ->> 14 AS on_error, CAST(w.value ->> 15 AS INTEGER) AS undo,
            w.value ->> 16 AS part, w.value ->> 17 AS on_failure
        FROM jsonb_array_elements(CAST(CAST(:jobs AS TEXT) AS JSONB)) AS w) AS given"""


_INSERT_EDGES = """
    INSERT INTO tasc_job_edge SELECT parent, child, must_succeed, 'open' FROM (
        SELECT CAST(w.value ->> 0 AS UUID) AS key_holder, CAST(w.value ->> 1 AS UUID) AS parent,
            CAST(w.value ->> 2 AS UUID) AS child, CAST(w.value ->> 3 AS INTEGER) AS must_succeed
        FROM jsonb_array_elements(CAST(CAST(:edges AS TEXT) AS JSONB)) AS w) AS given"""
_HAS_ITS_KEY = """key_holder IS NULL
    OR (SELECT 1 FROM tasc_job_key WHERE job = key_holder LIMIT 1) = 1"""

KNOCK = """
    INSERT INTO tasc_job_knock (namespace, pool, part)
    SELECT :namespace, w.value ->> 0, w.value ->> 1
    FROM jsonb_array_elements(CAST(CAST(:partitions AS TEXT) AS JSONB)) AS w"""
ADD_EDGES = f"{_INSERT_EDGES} WHERE {_HAS_ITS_KEY} ON CONFLICT DO NOTHING"
ADD_JOBS_FIRST_TIME = f"{_insert_jobs('tasc_job_knock')} WHERE {_HAS_ITS_KEY}"
"""Unlike the others it must not be sent twice. It spares PostgreSQL a second search for each id."""
ADD_JOBS = f"{ADD_JOBS_FIRST_TIME} ON CONFLICT DO NOTHING"

# These two are for a caller's connection to PostgreSQL. One statement is atomic even with no
# transaction.

_NOTIFY_OR_BE_POLLED = f"""CASE WHEN CAST(:notifies AS INTEGER) = 1
    OR NOT pg_try_advisory_xact_lock_shared({SILENT_QUEUERS})
    THEN CAST(pg_notify(:channel, :namespace) AS TEXT) END"""

ADD_AT_ONCE = f"""
    WITH knocks AS ({KNOCK} RETURNING number),
    jobs AS ({_insert_jobs("knocks")} ON CONFLICT DO NOTHING),
    edges AS ({_INSERT_EDGES} ON CONFLICT DO NOTHING)
    SELECT {_NOTIFY_OR_BE_POLLED}"""

# It locks no key. A job leaves a *want*, which a node grants after the commit: a holder that is in
# sight now might end before that. Only the holder of `once=`, or of a group's key, counts at once.
# It returns the holders, and a row for the notice.
ADD_WITH_WANTS = f"""
    WITH found AS (
        SELECT wanted.*, CASE WHEN debounce IS NOT NULL THEN job ELSE coalesce(
            CASE WHEN function = '' OR substr(key, 1, 5) = 'once ' THEN coalesce(
                (SELECT k.job FROM tasc_job_key AS k WHERE {_IS_WANTED} AND NOT {_HAS_LAPSED}
                    LIMIT 1),
                {_EARLIER_WANT}) END,
            first_value(job) OVER (PARTITION BY pool, key, function, module ORDER BY job)
        ) END AS holder FROM ({_WANTED_KEYS}) AS wanted),
    wants AS (
        INSERT INTO tasc_job_want (
            namespace, pool, key, function, module, job, predecessor, debounce)
        SELECT :namespace, pool, key, function, module, job, predecessor, debounce
        FROM found WHERE holder = job ORDER BY job RETURNING job),
    knocks AS ({KNOCK} RETURNING number),
    jobs AS ({_insert_jobs("knocks")}
        WHERE key_holder IS NULL OR key_holder IN (SELECT job FROM wants) ON CONFLICT DO NOTHING),
    edges AS ({_INSERT_EDGES}
        WHERE key_holder IS NULL OR key_holder IN (SELECT job FROM wants) ON CONFLICT DO NOTHING)
    SELECT CAST(job AS TEXT), CAST(holder AS TEXT) FROM found
    UNION ALL SELECT '', {_NOTIFY_OR_BE_POLLED}"""


# Reading

_SHOWN_STATUS = f"""CASE WHEN status = 'open' THEN 'doing'
    WHEN outcome IS NOT NULL AND status IN ({PENDING}, 'doing') THEN 'undoing'
    WHEN status = 'parked' THEN 'waiting' WHEN status = 'wanting' THEN 'queued' ELSE status END"""
OWNERS_NAME = """(SELECT s.name FROM tasc_session AS s
    WHERE s.namespace = :namespace AND s.id = tasc_job.owner)"""
_VERSION = """status || length(history) || coalesce(CAST(last_repeat AS TEXT), '')
    || coalesce(' ' || saves, '')
    || coalesce((SELECT outcome FROM tasc_job AS g WHERE g.id = tasc_job.grp), '')"""
# The fields of `JobRow`. An overview does without the `_DETAILS`.
_COLUMNS = f"""CAST(tasc_job.id AS TEXT), {_VERSION}, pool, handler, {_SHOWN_STATUS}, outcome,
    coalesce(own_attempts, attempts) AS attempts,
    CASE WHEN own_attempts IS NULL THEN error ELSE own_error END AS error,
    CASE WHEN own_attempts IS NOT NULL THEN error END AS undo_error,
    reason, history, CAST(grp AS TEXT), undo, tasc_job.unknown, lost, due, options,
    (SELECT outcome FROM tasc_job AS g WHERE g.id = tasc_job.grp) AS group_outcome,
    part, CAST(same_as AS TEXT), CASE WHEN handler IS NULL THEN args END AS title,
    coalesce(earlier_attempts, 0), given_up,
    CASE WHEN length(progress) < 100 THEN progress END AS short_progress"""
_DETAILS = f"args, takes, result, priority, first_due, progress, errors, {OWNERS_NAME}"

JOB = f"""
    SELECT {_COLUMNS}, {_DETAILS} FROM tasc_job
    WHERE id = CAST(:id AS UUID) AND namespace = :namespace"""

MEMBERS = f"""
    SELECT {_COLUMNS}, {_DETAILS} FROM tasc_job
    WHERE grp = CAST(:id AS UUID) AND handler IS NOT NULL ORDER BY tasc_job.id"""

BY_KEY = f"""
    SELECT {_COLUMNS}, {_DETAILS} FROM tasc_job WHERE id = (
        SELECT job FROM tasc_job_key WHERE namespace = :namespace AND pool = :pool AND key = :key)
"""

# Those that no longer have the version that the caller knows. A missing job has the version ''.
CHANGED = f"""
    SELECT known.job, {_COLUMNS}, {_DETAILS} FROM (
        SELECT w.value ->> 0 AS job, w.value ->> 1 AS version
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w) AS known
    LEFT JOIN tasc_job ON tasc_job.id = CAST(known.job AS UUID)
    WHERE coalesce({_VERSION}, '') <> known.version"""

# The `LIMIT` inside keeps a planner from walking all jobs by id.
_MEMBERS_IN_PAGE = """
    SELECT id FROM (
        SELECT id FROM tasc_job WHERE grp = CAST(:id AS UUID) LIMIT 2147483647) AS unsorted
    WHERE id > CAST(:after AS UUID) AND id <> CAST(:id AS UUID) ORDER BY id LIMIT :limit"""

PAGE_OF_MEMBERS = f"""
    SELECT {_COLUMNS} FROM tasc_job WHERE id = ANY (ARRAY({_MEMBERS_IN_PAGE}))
    ORDER BY tasc_job.id"""

EDGES_IN_PAGE = f"""
    SELECT CAST(parent AS TEXT), CAST(child AS TEXT) FROM tasc_job_edge
    WHERE child = ANY (ARRAY({_MEMBERS_IN_PAGE}))"""

TALLY_OF_MEMBERS = f"""
    SELECT {_SHOWN_STATUS}, CASE WHEN undo > 0 THEN 1 ELSE 0 END, count(*) FROM tasc_job
    WHERE grp = CAST(:id AS UUID) AND handler IS NOT NULL GROUP BY 1, 2"""

MEMBERS_IN_DOUBT = f"""
    SELECT {_COLUMNS} FROM tasc_job WHERE grp = CAST(:id AS UUID) AND unknown = 1 LIMIT :limit"""

ON_ERROR = "SELECT on_error FROM tasc_job WHERE id = CAST(:id AS UUID)"

# One that a retry of the job would be cancelled for.
FAILED_DEPENDENCY = """
    SELECT CAST(parent AS TEXT) FROM tasc_job_edge WHERE child = CAST(:id AS UUID)
    AND state = 'broken' AND coalesce((SELECT coalesce(outcome, 'success') FROM tasc_job
        WHERE id = parent), 'purged') <> 'success' LIMIT 1"""

COUNT_CANCELLED_DEPENDANTS = """
    SELECT count(*) FROM tasc_job_edge WHERE parent = CAST(:id AS UUID) AND state || '' = 'broken'
    AND (SELECT outcome FROM tasc_job WHERE id = child) = 'cancelled'"""

WAITING_DEPENDANTS = f"""
    SELECT CAST(child AS TEXT) FROM tasc_job_edge WHERE parent = ANY (ARRAY(
        SELECT CAST(w.value ->> 0 AS UUID)
        FROM jsonb_array_elements(CAST(CAST(:ids AS TEXT) AS JSONB)) AS w))
    AND state || '' = 'open' AND must_succeed > {MUST_END}
    AND (SELECT outcome FROM tasc_job WHERE id = child) IS NULL"""

IS_PAUSED = """
    SELECT 1 FROM tasc_job_pool WHERE namespace = :namespace AND pool = :pool AND paused = 1"""

_PARKED = f"{IN_LINE} AND status || '' = 'parked'"

# This and the next have a part for each index.
COUNTS = f"""
    SELECT status, count(*), {NOW} - min(due) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND status = 'waiting' GROUP BY 1
    UNION ALL SELECT status, count(*), {NOW} - min(due) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND {_PARKED} GROUP BY 1
    UNION ALL SELECT status, count(*), {NOW} - min(due) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND status = 'doing' GROUP BY 1
    UNION ALL SELECT status, count(*), {NOW} - min(due) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND status = 'blocked' GROUP BY 1
    UNION ALL SELECT status, count(*), {NOW} - min(due) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND {TIMED} GROUP BY 1"""

NEXT_POOL = f"""
    SELECT min(pool) FROM (
        SELECT * FROM (SELECT pool FROM tasc_job_pool
            WHERE namespace = :namespace AND pool > :after ORDER BY pool LIMIT 1) AS first
        UNION ALL SELECT * FROM (SELECT pool FROM tasc_job WHERE status = 'waiting'
            AND namespace = :namespace AND pool > :after ORDER BY pool LIMIT 1) AS first
        UNION ALL SELECT * FROM (SELECT pool FROM tasc_job WHERE status = 'doing'
            AND namespace = :namespace AND pool > :after ORDER BY pool LIMIT 1) AS first
        UNION ALL SELECT * FROM (SELECT pool FROM tasc_job WHERE {LISTED}
            AND namespace = :namespace AND pool > :after ORDER BY pool LIMIT 1) AS first
    ) AS pools"""

COUNT_WAITING = f"""
    SELECT count(*) FROM (
        SELECT 1 FROM tasc_job WHERE namespace = :namespace AND status = 'waiting'
        UNION ALL SELECT 1 FROM tasc_job WHERE namespace = :namespace AND {_PARKED}
        LIMIT {MOST_COUNTED}) AS counted"""


# The longest first.
PARTITION_BACKLOGS = f"""
    SELECT part, CAST(sum(jobs) AS BIGINT) FROM (
        SELECT part, count(*) AS jobs FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND {_PARKED} GROUP BY 1
        UNION ALL SELECT part, count(*) FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND {SEATED} AND status || '' = 'waiting'
        GROUP BY 1) AS counted
    GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT :limit"""


# Reading by status. It is in the text, since no partial index could serve a parameter.

SHOWN_AS = {"open": "doing", "parked": "waiting", "wanting": "queued"}
_STORED_STATUSES = [*(each.value for each in JobStatus if each is not JobStatus.PURGED), *SHOWN_AS]
_UNLISTED = ("waiting", "doing")

Kind = Literal["all", "jobs", "groups", "given_up"]
"""What a list has. A group whose undo was given up is not among the `groups`."""
_OF_KIND = {
    "all": "TRUE",
    "jobs": "handler IS NOT NULL",
    "groups": "handler IS NULL AND given_up IS NULL",
    "given_up": "handler IS NULL AND given_up IS NOT NULL",
}


def _stored_as(status: str) -> str:
    return f"status = '{status}'" if status in _UNLISTED else f"status = '{status}' AND {LISTED}"


def _shown_as(status: JobStatus | None) -> str:
    return "same_as IS NULL" if status is None else f"{_SHOWN_STATUS} = '{status}'"


def _stored_for(status: JobStatus | None) -> list[str]:
    return [each for each in _STORED_STATUSES if status in (None, SHOWN_AS.get(each, each))]


TALLY = " UNION ALL ".join(
    f"""SELECT '{status}', count(*) FROM (
        SELECT 1 FROM tasc_job WHERE namespace = :namespace AND pool = :pool
        AND {_stored_as(status)} LIMIT {MOST_COUNTED}) AS counted"""
    for status in _STORED_STATUSES
)

# During an attempt at its undo, a member is stored as any job is.
TALLY_OF_UNDOS = f"""
    SELECT status, count(*) FROM tasc_job WHERE grp = ANY (ARRAY(SELECT id FROM tasc_job
        WHERE namespace = :namespace AND pool = :pool AND status = 'undoing' AND {LISTED}))
    AND outcome IS NOT NULL AND status || '' IN ({PENDING}, 'doing') GROUP BY 1"""

TALLY_OF_GROUPS = " UNION ALL ".join(
    f"""SELECT '{status}', count(*), count(given_up) FROM (
        SELECT given_up FROM tasc_job WHERE namespace = :namespace AND pool = :pool
        AND status = '{status}' AND handler IS NULL LIMIT {MOST_COUNTED}) AS counted"""
    for status in _STORED_STATUSES
)


@functools.cache
def listing(status: JobStatus | None) -> str:
    """A page of a pool's jobs after `:start`."""
    indexes = ["TRUE"] if status in (None, "undoing") else map(_stored_as, _stored_for(status))
    ids = " UNION ALL ".join(
        f"""SELECT id FROM (
            SELECT id FROM tasc_job
            WHERE namespace = :namespace AND pool = :pool AND handler IS NOT NULL
            AND id > CAST(:start AS UUID) AND {_shown_as(status)} AND {indexed}
            ORDER BY id LIMIT :limit) AS oldest"""
        for indexed in indexes
    )
    return f"""
        SELECT {_COLUMNS}, {_DETAILS} FROM tasc_job WHERE id = ANY (ARRAY({ids}))
        AND {_shown_as(status)} ORDER BY tasc_job.id LIMIT :limit"""


_ERROR_AS_JSON = "CAST(CASE WHEN own_attempts IS NULL THEN error ELSE own_error END AS JSONB)"
SHORT_ID = 8
"""A list shows this many of an id's last characters."""
# A function may be asked for by its bare name, and a client may have queued it by that.
_MATCHES = f"""(CAST(:function AS TEXT) IS NULL
        OR strpos('.' || handler || chr(9), '.' || :function || chr(9)) > 0
        OR strpos('.' || :function || chr(9), '.' || handler || chr(9)) > 0)
    AND (CAST(:error AS TEXT) IS NULL
        OR strpos(({_ERROR_AS_JSON} ->> 0) || ': ' || ({_ERROR_AS_JSON} ->> 1), :error) > 0)
    AND (CAST(:partition AS TEXT) IS NULL OR part = :partition)
    AND (CAST(:search AS TEXT) IS NULL OR part = :search
        OR :search IN (CAST(id AS TEXT), substr(CAST(id AS TEXT), {37 - SHORT_ID}))
        OR strpos(args, :quoted) > 0
        OR (SELECT 1 FROM tasc_job_key AS k WHERE k.job = tasc_job.id
            AND k.key IN (:key, :search, 'once ' || :key, 'once ' || :search) LIMIT 1) = 1)"""


def _going(newest_first: bool) -> tuple[str, str, str]:
    """How an id compares to where a search starts and to where it ends, and the order of ids."""
    return ("<", ">=", "DESC") if newest_first else (">", "<=", "ASC")


@functools.cache
def stretch_end(newest_first: bool) -> str:
    """The id of the row that is `:rows` beyond `:start`, in any namespace."""
    beyond, _, order = _going(newest_first)
    return f"""
        SELECT CAST(id AS TEXT) FROM tasc_job WHERE id {beyond} CAST(:start AS UUID)
        ORDER BY tasc_job.id {order} LIMIT 1 OFFSET :rows - 1"""


@functools.cache
def searching(status: JobStatus | None, kind: Kind, newest_first: bool) -> str:
    """The jobs that match a `JobFilter`, beyond `:start` and as far as `:end`."""
    beyond, within, order = _going(newest_first)
    return f"""
        SELECT {_COLUMNS}, {_DETAILS} FROM tasc_job
        WHERE id {beyond} CAST(:start AS UUID) AND id {within} CAST(:end AS UUID)
        AND namespace || '' = :namespace AND pool = coalesce(:pool, pool) AND {_OF_KIND[kind]}
        AND {_shown_as(status)} AND {_MATCHES}
        ORDER BY tasc_job.id {order} LIMIT :limit"""


@functools.cache
def glance(has_pool: bool, status: JobStatus | None, kind: Kind) -> str:
    """An overview that reads only the 2,000 rows before `:start`. Most often they fill the page."""
    in_pool = "AND pool = :pool" if has_pool else ""
    return f"""
        SELECT {_COLUMNS} FROM tasc_job WHERE id = ANY (ARRAY(
            SELECT id FROM tasc_job WHERE id < CAST(:start AS UUID) ORDER BY id DESC LIMIT 2000))
        AND namespace = :namespace {in_pool} AND {_shown_as(status)} AND {_OF_KIND[kind]}
        ORDER BY tasc_job.id DESC LIMIT :limit"""


@functools.cache
def overview(status: JobStatus | None, kind: Kind) -> str:
    """A pool's newest jobs and groups before `:start`, however many other jobs there are."""
    if status == "undoing":  # During an attempt at its undo, a member is stored as any job is.
        ids = _newest_unsorted(f"""
            SELECT id FROM tasc_job WHERE grp = ANY (ARRAY(SELECT id FROM tasc_job
                WHERE namespace = :namespace AND status = 'undoing' AND {LISTED}))
            AND pool = :pool AND {_shown_as(status)} AND {_OF_KIND[kind]}""")
    else:
        of_each = (_newest_stored_as(each, status, kind) for each in _stored_for(status))
        ids = " UNION ALL ".join(of_each)
    return f"""
        SELECT {_COLUMNS} FROM tasc_job WHERE id = ANY (ARRAY({ids})) AND {_shown_as(status)}
        ORDER BY tasc_job.id DESC LIMIT :limit"""


def _newest_stored_as(stored: str, status: JobStatus | None, kind: Kind) -> str:
    # Without the words of `LISTED`, only the index of groups fits.
    has_status = _stored_as(stored) if kind in ("all", "jobs") else f"status = '{stored}'"
    ids = f"""
        SELECT id FROM tasc_job WHERE namespace = :namespace AND pool = :pool
        AND {has_status} AND {_shown_as(status)} AND {_OF_KIND[kind]}"""
    if stored in _UNLISTED:
        return _newest_unsorted(ids)
    return f"""SELECT id FROM (
        {ids} AND id < CAST(:start AS UUID) ORDER BY id DESC LIMIT :limit) AS newest"""


def _newest_unsorted(ids: str) -> str:
    """No index has these by id. Without the inner `LIMIT`, a planner would walk all jobs by id."""
    return f"""SELECT id FROM (
        SELECT id FROM ({ids} LIMIT 2147483647) AS unsorted
        WHERE id < CAST(:start AS UUID) ORDER BY id DESC LIMIT :limit) AS newest"""


# Steering. The statements of a tuple go in one commit, and the last says whether it applied.

SET_PAUSED = """
    INSERT INTO tasc_job_pool (namespace, pool, paused) VALUES (:namespace, :pool, :paused)
    ON CONFLICT (namespace, pool) DO UPDATE SET paused = :paused"""

_MEANT = "(SELECT coalesce(same_as, id) FROM tasc_job WHERE id = CAST(:id AS UUID))"
_JOB_AND_MEMBERS = f"SELECT {_MEANT} UNION ALL SELECT id FROM tasc_job WHERE grp = {_MEANT}"
CANCEL = (
    f"""UPDATE tasc_job SET {END_AS_CANCELLED}, reason = :reason, {MARK_IF_LINKED}
    WHERE id = ANY (ARRAY({_JOB_AND_MEMBERS})) AND status || '' IN ({PENDING}) AND outcome IS NULL
    AND handler IS NOT NULL RETURNING 1""",
)
# A running job that is locked is inside the transaction of its `finish`, which decides its fate.
ABORT = (
    *CANCEL,
    f"""UPDATE tasc_job SET {END_AS_CANCELLED}, reason = :reason, {MARK_IF_LINKED},
        claim = claim + 1,
        abandoned = CASE WHEN undo = 0 THEN '' ELSE abandoned || ' ' || claim || ';' END,
        abandoned_until = {NOW} + :wait
    WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE id = ANY (ARRAY({_JOB_AND_MEMBERS}))
        AND status || '' = 'doing' AND outcome IS NULL FOR UPDATE SKIP LOCKED))
    RETURNING 1""",
)

_MAY_RETRY = """id = CAST(:id AS UUID) AND namespace = :namespace
    AND grp IS NULL AND status || '' IN ('error', 'cancelled')"""
RETRY = (
    # A key that is locked is being taken over by a `queue`.
    f"""DELETE FROM tasc_job_key WHERE ctid = ANY (ARRAY(
        SELECT k.ctid FROM tasc_job_key AS k
        WHERE k.job = (SELECT id FROM tasc_job WHERE {_MAY_RETRY}) AND {_HAS_LAPSED}
        FOR UPDATE SKIP LOCKED))""",
    f"""UPDATE tasc_job_edge SET state = 'open'
    WHERE child = (SELECT id FROM tasc_job WHERE {_MAY_RETRY}) AND state = 'broken'""",
    f"""UPDATE tasc_job SET status = 'queued', history = history || ' queued@' || {NOW},
        outcome = NULL, ended = NULL, purge_at = NULL, to_settle = 1, due = {NOW}, deadline = NULL,
        earlier_attempts = coalesce(earlier_attempts, 0) + attempts,
        attempts = 0, lost = 0, ahead = NULL, error = NULL, reason = NULL
    WHERE {_MAY_RETRY} RETURNING 1""",
)

_MAY_RESUME = """id = CAST(:id AS UUID) AND namespace = :namespace
    AND handler IS NULL AND status || '' = 'undo_failed'"""
RESUME = (
    f"""UPDATE tasc_job SET unknown = NULL
    WHERE grp = (SELECT id FROM tasc_job WHERE {_MAY_RESUME}) AND unknown = 1""",
    f"""UPDATE tasc_job SET status = 'undoing', history = history || ' undoing@' || {NOW}
    WHERE grp = (SELECT id FROM tasc_job WHERE {_MAY_RESUME})
    AND status || '' = 'undo_failed' AND handler IS NOT NULL""",
    f"""UPDATE tasc_job SET status = 'undoing', history = history || ' undoing@' || {NOW},
        outcome = NULL, ended = NULL, purge_at = NULL, given_up = NULL, to_settle = 1
    WHERE {_MAY_RESUME} RETURNING 1""",
)
DISMISS = (
    f"""UPDATE tasc_job SET given_up = {NOW},
        purge_at = {NOW} + greatest({POOL_KEEP}, coalesce(retention, 0), {FAILURE_KEEP_SECONDS})
    WHERE {_MAY_RESUME} AND given_up IS NULL RETURNING 1""",
)
SETTLE_DOUBT = (
    f"""UPDATE tasc_job SET given_up = {NOW}, unknown = NULL, doubt = 0, abandoned = ''
    WHERE id = CAST(:id AS UUID) AND namespace = :namespace AND unknown = 1 RETURNING 1""",
)

HISTORY = "SELECT history FROM tasc_job WHERE id = CAST(:id AS UUID) AND namespace = :namespace"
REVIVABLE: dict[tuple[str, ...], str] = {
    RETRY: f"SELECT history FROM tasc_job WHERE {_MAY_RETRY}",
    RESUME: f"SELECT history FROM tasc_job WHERE {_MAY_RESUME}",
}
"""For each of these, a job's history if it would apply. Nothing else adds to such a history."""
