"""What follows from the end of jobs: their dependants and their groups hear of it.

Whoever changes such a job sets `to_settle` to 1. `SETTLE` takes a batch of them, which it marks 2,
and clears each mark in the commit that holds its effects. What it changes itself it marks 3: that
joins the batch for the remaining steps, and is in the next batch too. So no node owns a group, and
after any crash the work that is left is a waiting job, a lost attempt or a mark.
"""

from tasc.durable.drafts import MUST_END, MUST_HAVE_SUCCEEDED
from tasc.durable.sql.phrases import (
    CANCELLABLE,
    HAS_DEPENDANTS,
    IS_UNKNOWN,
    NAMESPACE,
    OWES_UNDO,
    PENDING,
    STATUS,
    cancel,
    has_edge,
    move_to,
    purge_time,
)
from tasc.store.phrases import NOW, among

UNDO_PRIORITY = 2_000_000_000

_BATCH = f"FROM tasc_job WHERE {NAMESPACE} AND to_settle >= 2"
_IN_BATCH = among(f"SELECT id {_BATCH}")
_IN_BATCH_OR_DEPENDANT = among(
    f"SELECT id {_BATCH} UNION ALL SELECT child FROM tasc_job_edge WHERE parent {_IN_BATCH}"
)
_OF_BATCH = among(f"SELECT grp {_BATCH}")


def _member(condition: str, columns: str = "1", order: str = "", group: str = "tasc_job") -> str:
    members = f"tasc_job AS m WHERE grp = {group}.id AND {condition}"
    return f"(SELECT {columns} FROM {members} {order} LIMIT 1)"


def _is_quiet(group: str) -> str:
    return _member(f"status IN ({PENDING}, 'doing')", group=group) + " IS NULL"


_MARKED = f"SELECT id FROM tasc_job WHERE {NAMESPACE} AND to_settle = 1 LIMIT 500"
_TAKE_BATCH = f"UPDATE tasc_job SET to_settle = 2 WHERE id {among(_MARKED)}"

# A missing parent that was surely stored has been purged, which notes those that did not succeed.
_EDGE_STATE = f"""CASE coalesce(
    (SELECT coalesce(outcome, 'none yet') FROM tasc_job WHERE id = parent),
    (SELECT 'error' FROM tasc_job_unsuccessful WHERE id = parent),
    CASE WHEN must_succeed = {MUST_HAVE_SUCCEEDED} THEN 'success' ELSE 'never stored' END)
    WHEN 'none yet' THEN 'open' WHEN 'success' THEN 'met'
    ELSE CASE WHEN must_succeed = {MUST_END} THEN 'met' ELSE 'broken' END END"""
# As with `STATUS`, the `|| ''` keeps a planner on the index that has the id.
_CLOSE_EDGES = [
    f"""UPDATE tasc_job_edge SET state = {_EDGE_STATE}
    WHERE {end} {_IN_BATCH} AND state || '' = 'open' AND {_EDGE_STATE} <> 'open'"""
    for end in ("parent", "child")
]

_OF_FAILED_PARENT = """FROM tasc_job_edge AS e LEFT JOIN tasc_job AS d ON d.id = e.parent
    WHERE e.child = tasc_job.id AND e.state = 'broken' LIMIT 1"""
_WHY_BROKEN = f"""(SELECT 'since job ' || CAST(e.parent AS TEXT) || CASE WHEN d.id IS NULL
    THEN ' is not in the store, and did not succeed'
    ELSE ' (' || coalesce(d.handler, 'a group') || ') did not succeed'
    END {_OF_FAILED_PARENT})"""
_CANCEL_DEPENDANTS = f"""UPDATE tasc_job SET {cancel(_WHY_BROKEN)}, to_settle = 3,
    error = (SELECT CASE WHEN d.own_attempts IS NULL THEN d.error ELSE d.own_error END
        {_OF_FAILED_PARENT})
    WHERE id {_IN_BATCH_OR_DEPENDANT} AND {CANCELLABLE} AND {has_edge("broken")}"""

_FAILED = "status IN ('error', 'cancelled')"
_NOTE_FAILURES = f"""UPDATE tasc_job
    SET reason = {_member(_FAILED, "CAST(id AS TEXT)", "ORDER BY ended, status DESC, id")}
    WHERE id {_OF_BATCH} AND status = 'open' AND reason IS NULL AND {_member(_FAILED)} = 1"""

_STOPPING = f"""SELECT id FROM tasc_job WHERE id {_OF_BATCH}
    AND status = 'open' AND reason IS NOT NULL AND on_error <> 'continue'"""
_WHY_STOPPED = """(SELECT 'since job ' || g.reason || ' of its group did not succeed'
    FROM tasc_job AS g WHERE g.id = tasc_job.grp)"""
# Their marks bring the group into the next batch, which goes on with the rest.
_TO_STOP = f"""SELECT id FROM tasc_job
    WHERE grp {among(_STOPPING)} AND status IN ({PENDING}) AND outcome IS NULL LIMIT 5000"""
_STOP_MEMBERS = (
    f"UPDATE tasc_job SET {cancel(_WHY_STOPPED)}, to_settle = 3 WHERE id {among(_TO_STOP)}"
)

_ADMITTED = f"""CASE WHEN due > {NOW} AND status = 'queued' THEN 'delayed'
    WHEN {has_edge("open")} THEN 'blocked' ELSE 'waiting' END"""
_ADMIT = f"""UPDATE tasc_job SET {move_to(_ADMITTED)}, due = {{greatest}}(due, {NOW})
    WHERE id {_IN_BATCH_OR_DEPENDANT} AND {STATUS} IN ('queued', 'blocked')
    AND status <> {_ADMITTED}"""

_MAY_YET_RETURN = f"abandoned <> '' AND abandoned_until > {NOW}"
_BEGIN_UNDOING = f"""UPDATE tasc_job SET {move_to("'undoing'")},
    deadline = {_member(_MAY_YET_RETURN, "max(abandoned_until)")}
    WHERE id {_OF_BATCH} AND on_error = 'undo' AND reason IS NOT NULL
    AND (status = 'open' OR deadline IS NOT NULL) AND {_is_quiet("tasc_job")}"""

_READY_GROUPS = f"""FROM tasc_job AS g WHERE id {_OF_BATCH} AND status IN ('open', 'undoing')
    AND deadline IS NULL AND {_is_quiet("g")}"""
# Last added first, which needs no clock and still puts each member after its dependants.
_NEXT_TO_UNDO = _member(OWES_UNDO, "id", "ORDER BY grp DESC, id DESC", "g")
_UNDO_NEXT = f"""UPDATE tasc_job SET status = 'waiting', history = history || ' undoing@' || {NOW},
    own_error = CASE WHEN own_attempts IS NULL THEN error ELSE own_error END,
    own_attempts = coalesce(own_attempts, attempts), attempts = 0, error = NULL,
    lost = 0, suspect = 0, deadline = NULL, due = {NOW}, priority = {UNDO_PRIORITY}
    WHERE id {among(f"SELECT {_NEXT_TO_UNDO} {_READY_GROUPS} AND status = 'undoing'")}"""

_GROUP_END = f"""CASE WHEN reason IS NULL THEN 'success' WHEN status = 'open'
    THEN CASE WHEN {_member("status = 'error'")} = 1 THEN 'error' ELSE 'cancelled' END
    WHEN {_member(f"(status = 'undo_failed' OR {IS_UNKNOWN})")} = 1 THEN 'undo_failed'
    ELSE 'undone' END"""
_END_GROUPS = f"""UPDATE tasc_job SET outcome = {_GROUP_END}, to_settle = 3
    WHERE id {among(f"SELECT id {_READY_GROUPS}")}"""
_JUST_ENDED = f"""{NAMESPACE} AND to_settle = 3 AND status IN ('open', 'undoing')
    AND handler IS NULL AND outcome IS NOT NULL"""
_FIND_UNKNOWN = f"""UPDATE tasc_job SET unknown = 1
    WHERE grp {among(f"SELECT id FROM tasc_job WHERE {_JUST_ENDED} AND outcome = 'undo_failed'")}
    AND {IS_UNKNOWN} RETURNING CAST(id AS TEXT), handler, pool"""
_LONGEST_RETENTION = _member("TRUE", "max(retention)")
_CLOSE_GROUPS = f"""UPDATE tasc_job SET {move_to("outcome")}, ended = {NOW},
    purge_at = CASE WHEN outcome <> 'undo_failed'
        THEN {purge_time("outcome", _LONGEST_RETENTION)} END,
    to_settle = CASE WHEN {HAS_DEPENDANTS} THEN 3 END WHERE {_JUST_ENDED}"""

_CLEAR_MARKS = f"""UPDATE tasc_job SET to_settle = CASE WHEN to_settle = 3 THEN 1 END
    WHERE {NAMESPACE} AND to_settle >= 2"""
_ANY_MARK = f"SELECT 1 FROM tasc_job WHERE {NAMESPACE} AND to_settle = 1 LIMIT 1"

SETTLE = (
    *(_TAKE_BATCH, *_CLOSE_EDGES, _CANCEL_DEPENDANTS, _NOTE_FAILURES, _STOP_MEMBERS, _ADMIT),
    *(_BEGIN_UNDOING, _UNDO_NEXT, _END_GROUPS, _FIND_UNKNOWN, _CLOSE_GROUPS, _CLEAR_MARKS),
    _ANY_MARK,
)
UNKNOWN_MEMBERS, MARKS_LEFT = SETTLE.index(_FIND_UNKNOWN), SETTLE.index(_ANY_MARK)
"""Where these are among the results of `SETTLE`."""
