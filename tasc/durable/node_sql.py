"""The statements of a node's turns: report outcomes, rescue, claim, and settle what follows."""

from tasc.durable.rows import MUST_END, MUST_HAVE_SUCCEEDED, UNREADABLE
from tasc.durable.schema import (
    CANCELLABLE,
    HAS_DEADLINE,
    HAS_DEPENDANTS,
    IS_UNKNOWN,
    MARK_IF_LINKED,
    NAMESPACE,
    OWES_UNDO,
    PENDING,
    POOL,
    STATUS,
    THE_JOB,
    TIMED,
    cancel,
    has_edge,
    move_to,
    purge_time,
)
from tasc.execution.executor import TOKEN_TOLERANCE
from tasc.store.database import NOW, among, each, real, text, uuid, whole

# What a node does in its turns: report outcomes, rescue the jobs of dead nodes, and claim.

BATCH = 500

REGISTER = f"""
    INSERT INTO tasc_job_pool (
        namespace, pool, cluster_size, rate, burst, tokens, filled, keep, retention)
    VALUES (:namespace, :pool, :cluster_size, :rate, :burst, :burst, {NOW}, :keep, :retention)
    ON CONFLICT (namespace, pool) DO UPDATE SET cluster_size = :cluster_size, rate = :rate,
        burst = :burst, tokens = coalesce(tasc_job_pool.tokens, :burst),
        filled = coalesce(tasc_job_pool.filled, {NOW}), keep = :keep, retention = :retention"""

# Looking for work. These only read.

_TOKENS = f"{{least}}(burst, tokens + {{greatest}}(0, {NOW} - filled) * rate)"
_DOING = f"FROM tasc_job WHERE {POOL} AND status = 'doing'"


def _earliest(column: str, condition: str) -> str:
    return f"(SELECT {column} FROM tasc_job WHERE {NAMESPACE} AND {condition} ORDER BY 1 LIMIT 1)"


def _waiting(suspect: str, condition: str = "TRUE") -> str:
    return f"""FROM tasc_job WHERE {POOL} AND status = 'waiting' AND suspect = {suspect}
    AND {condition} ORDER BY priority DESC, due, id"""


AGENDA = f"""SELECT {NOW}, {_earliest("due", TIMED)}, {_earliest("deadline", HAS_DEADLINE)},
    {_earliest("purge_at", "purge_at IS NOT NULL")}, {_earliest("to_settle", "to_settle > 0")}"""
POOL_AGENDA = f"""SELECT (SELECT 1 {_waiting("0")} LIMIT 1), (SELECT 1 {_waiting("1")} LIMIT 1),
    paused, cluster_size, rate, {_TOKENS} FROM tasc_job_pool WHERE {POOL}"""
OWNERS = f"""SELECT owner, count(*),
    EXISTS (SELECT 1 FROM tasc_session AS s WHERE s.{NAMESPACE} AND s.id = owner)
    {_DOING} GROUP BY owner"""
UNSERVED_FOR = f"""SELECT (SELECT {NOW} - due {_waiting("0")} LIMIT 1)
    WHERE NOT EXISTS (SELECT 1 {_DOING})
    AND NOT EXISTS (SELECT 1 FROM tasc_job_pool WHERE {POOL} AND (paused = 1 OR rate > 0))"""
"""How long the next job has waited, if nothing runs and nothing holds it back."""
HELD = f"SELECT CAST(id AS TEXT), claim {_DOING} AND owner = :session"

# Reporting. The rows are those of `tasc.durable.consumer`.

_CLAIMED = f"tasc_job.id = {uuid(0)} AND claim = {whole(1)}"
_FENCED = f"""FROM {each("rows")} WHERE {_CLAIMED}
    RETURNING CAST(tasc_job.id AS TEXT), claim - 1, to_settle"""
_RELEASED = f"claim = claim + 1, owner = NULL, {MARK_IF_LINKED}"
# A step has at most 30 characters, so this keeps the first two whole, and the last 133. The steps
# that it cuts in half are never read, since a reader takes only those two and the last 99.
_SHORTENED = """CASE WHEN length(history) > 6000
    THEN substr(history, 1, 70) || ' ' || substr(history, 2000) ELSE history END"""


def _leave_doing(status: str) -> str:
    end = f"CASE WHEN {status} IN ('error', 'undone', 'undo_failed') THEN {status} END"
    return f"""{move_to(status, _SHORTENED)}, {_RELEASED}, outcome = coalesce(outcome, {end}),
    ended = CASE WHEN {status} = 'error' THEN {NOW} ELSE ended END,
    purge_at = CASE WHEN {status} = 'error' AND grp IS NULL THEN {purge_time("'error'")} END"""


REPORT_SUCCESS = f"""UPDATE tasc_job SET {move_to("'success'")}, {_RELEASED}, outcome = 'success',
    result = {text(2)}, error = NULL, ended = {NOW}, purge_at = {NOW} + {real(3)} {_FENCED}"""
_NOTE = f'["{UNREADABLE}"'
# A job keeps its last failure while it is put off, but not the note that a node could not read it.
_LAST_FAILURE = f"CASE WHEN substr(error, 1, {len(_NOTE)}) <> '{_NOTE}' THEN error END"
REPORT_OTHER = f"""UPDATE tasc_job SET {_leave_doing(text(2))}, due = {NOW} + {real(3)},
    attempts = attempts - {whole(4)}, error = coalesce({text(5)}, {_LAST_FAILURE}),
    doubt = {{greatest}}(doubt, {whole(6)}),
    abandoned = abandoned || CASE WHEN {text(7)} IS NULL THEN '' ELSE ' ' || claim || ';' END,
    abandoned_until = coalesce({NOW} + {real(7)}, abandoned_until) {_FENCED}"""
# It has no fence: an attempt that has lost its claim has had its effect all the same.
REPORT_EFFECT = f"""UPDATE tasc_job SET result = coalesce(result, :result), to_settle = 1,
    doubt = {{greatest}}(doubt, :doubt), abandoned = replace(abandoned, ' ' || :claim || ';', '')
    WHERE {THE_JOB} AND own_attempts IS NULL RETURNING 1"""

# Nodes that come and go

ADOPT = f"""UPDATE tasc_job SET owner = :session
    WHERE {POOL} AND status = 'doing' AND owner = :former"""

_AFTER_LOSS = """CASE WHEN lost < :max_lost THEN 'retrying'
    WHEN outcome IS NULL THEN 'error' ELSE 'undo_failed' END"""
RESCUE = f"""UPDATE tasc_job SET {_leave_doing(_AFTER_LOSS)}, lost = lost + 1, doubt = 1,
    attempts = attempts - CASE WHEN lost < :max_lost THEN 1 ELSE 0 END, error = :error,
    suspect = CASE WHEN lost + 1 >= {{least}}(2, :max_lost) THEN 1 ELSE 0 END
    WHERE {POOL} AND status = 'doing' AND owner = :owner
    AND NOT EXISTS (SELECT 1 FROM tasc_session AS s WHERE s.{NAMESPACE} AND s.id = :owner)
    RETURNING CAST(id AS TEXT), handler, status, lost"""

# Times that have come

_OVERDUE = among(f"""SELECT id FROM tasc_job WHERE {NAMESPACE} AND {HAS_DEADLINE}
    AND deadline <= {NOW} ORDER BY deadline LIMIT {BATCH}""")
END_WAITS = f"UPDATE tasc_job SET to_settle = 1 WHERE id {_OVERDUE} AND handler IS NULL"
EXPIRE = f"""UPDATE tasc_job SET {cancel("'at its deadline'")}, {MARK_IF_LINKED}
    WHERE id {_OVERDUE} AND handler IS NOT NULL RETURNING CAST(id AS TEXT), handler, pool"""

_DUE = f"""SELECT id FROM tasc_job WHERE {NAMESPACE} AND {TIMED} AND due <= {NOW}
    ORDER BY due LIMIT {BATCH} {{skip_locked}}"""
_WHEN_DUE = f"CASE WHEN {has_edge('open')} THEN 'blocked' ELSE 'waiting' END"
PROMOTE = f"UPDATE tasc_job SET {move_to(_WHEN_DUE)} WHERE id {among(_DUE)} RETURNING 1"

# Claiming. It returns ids alone: a node that froze while large rows came in would keep the lock.


def _claim(pool_allows: str, limit: str) -> str:
    may_start = f"""(deadline IS NULL OR deadline > {NOW})
    AND EXISTS (SELECT 1 FROM tasc_session AS s WHERE s.{NAMESPACE} AND s.id = :session)
    AND EXISTS (SELECT 1 FROM tasc_job_pool WHERE {POOL} AND paused = 0 AND {pool_allows})"""
    next_ones = f"SELECT id {_waiting(':suspect', may_start)} LIMIT {limit} {{skip_locked}}"
    return f"""UPDATE tasc_job SET {move_to("'doing'")}, owner = :session, claim = claim + 1,
    attempts = attempts + 1 WHERE id {among(next_ones)} RETURNING CAST(id AS TEXT), claim"""


# `REFILL` adds the running jobs to the tokens and `SPEND` takes them off again, which leaves one
# token less for each job that was claimed in between.
_RUNNING = f"(SELECT count(*) {_DOING})"
_WHOLE_TOKENS = f"CAST({{floor}}(tokens + {TOKEN_TOLERANCE}) AS BIGINT)"
_ROOM = f"""coalesce((SELECT {{greatest}}(0, {{least}}(:free,
    coalesce(cluster_size - {_RUNNING}, :free),
    CASE WHEN rate IS NULL THEN :free ELSE {_WHOLE_TOKENS} - {_RUNNING} END))
    FROM tasc_job_pool WHERE {POOL}), 0)"""

CLAIM = _claim("cluster_size IS NULL AND rate IS NULL", ":free")
REFILL = f"""UPDATE tasc_job_pool SET tokens = {_TOKENS} + {_RUNNING},
    filled = {{greatest}}(filled, {NOW}) WHERE {POOL} AND rate IS NOT NULL"""
CLAIM_WITHIN_LIMITS = _claim("TRUE", _ROOM)
SPEND = f"UPDATE tasc_job_pool SET tokens = tokens - {_RUNNING} WHERE {POOL} AND rate IS NOT NULL"

READ_CLAIMED = f"""SELECT CAST(tasc_job.id AS TEXT), claim, pool, handler, attempts, first_due,
    suspect, CASE WHEN grp IS NULL THEN -1 ELSE undo END, retention, options, args, takes,
    outcome, CASE WHEN outcome IS NOT NULL THEN result END
    FROM {each("rows")}, tasc_job WHERE {_CLAIMED} ORDER BY priority DESC, due, tasc_job.id"""
READ_RESULTS = f"""SELECT CAST(tasc_job.id AS TEXT), result FROM {each("rows")}, tasc_job
    WHERE tasc_job.id = {uuid(0)}"""


# What follows from the end of jobs: their dependants and their groups hear of it.
#
# Whoever changes such a job sets `to_settle` to 1. `SETTLE` takes a batch of them, which it marks
# 2, and clears each mark in the commit that holds its effects. What it changes itself it marks 3:
# that joins the batch for the remaining steps, and is in the next batch too. So no node owns a
# group, and after any crash the work that is left is a waiting job, a lost attempt or a mark.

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
