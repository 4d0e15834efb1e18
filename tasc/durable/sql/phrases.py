"""Parts that several statements share."""

from tasc.jobs.settings import KEEP_SECONDS
from tasc.store.phrases import NOW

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
