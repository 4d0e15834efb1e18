"""The SQL of stored jobs, for both databases. `:name` is a parameter, and `{name}` a dialect's.

On PostgreSQL each namespace has one lock for its jobs. A turn that only finishes and claims shares
it. Whatever reads one job to move another takes it alone: settling, limits, rescue and cancelling.
Queueing takes no lock and updates no row, so a caller's open transaction never holds up a node.

The tables are made in `tasc.store.migrations`.

A row of `tasc_job` with no handler is a group, whose `grp` is its own id and whose status is `open`
until it undoes or ends. An undo takes its member's row through `waiting` and `doing` again.

| column | meaning |
|---|---|
| `claim` | Rises whenever an attempt starts or ends. An outcome counts only under its own claim. |
| `owner` | The session that runs the attempt. |
| `deadline` | When a job is cancelled, or when a group stops waiting for abandoned attempts. |
| `outcome`, `ended` | How and when the job itself ended. An undo changes neither. |
| `attempts`, `error` | Of the job, and then of its undo, which moves the former to `own_…`. |
| `lost`, `suspect` | Attempts lost with their node, and whether the job may be what kills nodes. |
| `undo` | 0 if it has none, 1 if its undo needs a result, and 2 if it has `undo_unknown`. |
| `doubt` | 1 if an attempt that gave no result may have had its effect. |
| `abandoned` | The claims of attempts that were cut off and may still run, each as ` 7;`. |
| `unknown` | 1 if its group ended without knowing whether it had its effect. |
| `reason` | Why a job was cancelled. Of a group, the member that failed first. |
| `to_settle` | Its dependants or its group have yet to hear of it: see `settling`. |
| `takes` | The arguments that stand for the results of other jobs. |
| `history` | Each status and its time, as in `waiting@1735689600.5 doing@1735689601`. |
"""

from tasc.jobs.settings import KEEP_SECONDS
from tasc.store.database import NOW

FAILURE_KEEP_SECONDS = 7 * 86400

NAMESPACE = "namespace = :namespace"
POOL = f"{NAMESPACE} AND pool = :pool"
THE_JOB = f"id = CAST(:id AS {{id}}) AND {NAMESPACE}"

STATUS = "status || ''"
"""For rows that are found by id. A bare `status` tempts a planner to read a whole index."""
TIMED = "(status = 'delayed' OR status = 'retrying' OR status = 'reschedule')"
LISTED = "status <> 'waiting' AND status <> 'doing' AND lost >= 0"
"""The last term is always true. It keeps a planner from using this index for a node's work."""
PENDING = "'queued', 'delayed', 'blocked', 'waiting', 'retrying', 'reschedule'"
CANCELLABLE = f"{STATUS} IN ({PENDING}) AND outcome IS NULL"
HAS_DEADLINE = "deadline IS NOT NULL AND outcome IS NULL AND status <> 'doing'"

OWES_UNDO = """undo > 0 AND status IN ('success', 'error', 'cancelled', 'undoing')
    AND (result IS NOT NULL OR (undo = 2 AND (doubt = 1 OR abandoned <> '')))"""
IS_UNKNOWN = "undo = 1 AND (abandoned <> '' OR (result IS NULL AND doubt = 1))"

HAS_DEPENDANTS = "(SELECT 1 FROM tasc_job_edge WHERE parent = tasc_job.id LIMIT 1) = 1"
MARK_IF_LINKED = f"to_settle = CASE WHEN grp IS NOT NULL OR {HAS_DEPENDANTS} THEN 1 END"


def has_edge(state: str) -> str:
    edges = f"tasc_job_edge WHERE child = tasc_job.id AND state = '{state}'"
    return f"(SELECT 1 FROM {edges} LIMIT 1) = 1"


def of_pool(column: str, job: str = "tasc_job") -> str:
    rows = f"tasc_job_pool AS p WHERE p.namespace = {job}.namespace AND p.pool = {job}.pool"
    return f"(SELECT p.{column} FROM {rows})"


def move_to(status: str, history: str = "history") -> str:
    return f"status = {status}, history = {history} || ' ' || {status} || '@' || {NOW}"


def purge_time(status: str, retention: str = "retention") -> str:
    keep = f"coalesce({of_pool('keep')}, {KEEP_SECONDS})"
    failure = f"CASE WHEN {status} IN ('error', 'undone') THEN {FAILURE_KEEP_SECONDS} ELSE 0 END"
    return f"{NOW} + {{greatest}}({keep}, coalesce({retention}, 0), {failure})"


def cancel(reason: str) -> str:
    return f"""{move_to("'cancelled'")}, outcome = 'cancelled', reason = {reason}, ended = {NOW},
    purge_at = CASE WHEN grp IS NULL THEN {purge_time("'cancelled'")} END"""
