"""What a person or a program does to stored jobs, and the purge of those that have ended."""

from tasc.durable.sql.phrases import (
    CANCELLABLE,
    MARK_IF_LINKED,
    NAMESPACE,
    STATUS,
    THE_JOB,
    cancel,
    move_to,
    purge_time,
)
from tasc.durable.sql.queueing import KEY_HAS_LAPSED
from tasc.store.phrases import NOW, among, each, uuid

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
