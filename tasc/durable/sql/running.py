"""What a node does in its turns: report outcomes, rescue the jobs of dead nodes, and claim."""

from tasc.durable.outcomes import UNREADABLE
from tasc.durable.sql.phrases import (
    HAS_DEADLINE,
    MARK_IF_LINKED,
    NAMESPACE,
    POOL,
    THE_JOB,
    TIMED,
    cancel,
    has_edge,
    move_to,
    purge_time,
)
from tasc.execution.gate import TOKEN_TOLERANCE
from tasc.store.phrases import NOW, among, each, real, text, uuid, whole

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

# Reporting. The rows are those of `tasc.durable.outcomes`.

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
