"""The statements of a node: it looks for work, reports outcomes, claims, settles and purges.

They are written as those in `client_sql` are, which explains the columns and the lock.
"""

from tasc.durable.client_sql import (
    END_AS_CANCELLED,
    FAILURE_KEEP_SECONDS,
    HOLDER,
    IN_LINE,
    IS_LINKED,
    MARK_IF_LINKED,
    MOST_COUNTED,
    OWNERS_NAME,
    PENDING,
    POOL_KEEP,
    SILENT_QUEUERS,
    TIMED,
    follow_started,
    free_keys,
    put_off,
    take_keys,
)
from tasc.durable.rows import HOOK_SLOT, IS_FOLLOWED, MUST_END, MUST_HAVE_SUCCEEDED, UNREADABLE
from tasc.execution.executor import TOKEN_TOLERANCE
from tasc.jobs.job import REPEATED
from tasc.jobs.lifecycle import KEPT_ERRORS
from tasc.store.database import IS_ALIVE, NOW

BATCH = 500
PURGE_BATCH = 1000
UNDO_PRIORITY = 2_000_000_000
LONG_ERROR = 2000
"""An error with more characters is stored once. Its job's dependants get its `short_error`."""
RECHECK_SECONDS = 3600
"""How much longer a job is kept when it is found to be needed still."""
UNSUCCESSFUL_SECONDS = 365 * 86400
"""How long the id of a purged job that did not succeed is kept, for a handle that is still held."""

# The conditions of partial indexes. A statement can use an index only if it has the same words.

_HAS_DEADLINE = "deadline IS NOT NULL AND outcome IS NULL AND status <> 'doing'"
_LINGERS = "owner IS NOT NULL AND status <> 'doing'"
_BY_FUNCTION = """namespace = :namespace AND pool = :pool AND suspect = :suspect
    AND status || '' = 'waiting'"""
_TIMED_BY_POOL = "pool = :pool AND status || '' IN ('delayed', 'retrying', 'reschedule')"
_OWES_UNDO = """undo > 0 AND status IN ('success', 'error', 'cancelled', 'undoing')
    AND (result IS NOT NULL OR (undo = 2 AND (doubt = 1 OR abandoned <> '')))"""

# Shared rules

_DOING = "namespace = :namespace AND pool = :pool AND status = 'doing'"
_WAITING = "namespace = :namespace AND pool = :pool AND status = 'waiting'"
_IS_OPEN = "s.namespace = :namespace AND s.expires > 0"
"""Of the session `s`. The row of one that has ended stays for a while."""
OPEN_SESSIONS = f"SELECT id FROM tasc_session AS s WHERE {_IS_OPEN}"
_LIMITS = f"""(
    SELECT min(cluster_size) AS cluster_size, min(rate) AS rate, min(burst) AS burst
    FROM tasc_declared WHERE namespace = :namespace AND kind = 'pool' AND name = :pool
    AND (cluster_size IS NOT NULL OR rate IS NOT NULL)
    AND session || '' = ANY (ARRAY({OPEN_SESSIONS}))) AS strictest"""
# A job that waits for another gives up its place. `waits_under` is the claim under which it does.
_PLACES = f"""CASE WHEN cluster_size IS NOT NULL THEN cluster_size
    + (SELECT count(*) FROM tasc_job WHERE {_DOING} AND waits_under = claim) END"""
_CAN_RUN = """(SELECT count(*) FROM tasc_declared WHERE namespace = :namespace
    AND kind = 'function' AND name = :pool || '\t' || job.handler AND session = :session)"""
"""1 if this node has declared the function of `job`, and else 0."""
_TOKENS = f"least(burst, tokens + greatest(0, {NOW} - filled) * rate)"
# A job that is retried after an abort waits for the aborted call too.
_IS_BLOCKED = """(owner IS NOT NULL
    OR (SELECT 1 FROM tasc_job_edge WHERE child = tasc_job.id AND state = 'open' LIMIT 1) = 1)"""
_MARK_FOR_PARTITION = "to_settle = coalesce(to_settle, CASE WHEN part IS NOT NULL THEN 0 END)"
# The next job of each function. It hops through the index, however many jobs each has.
_FIRSTS = f"""RECURSIVE firsts AS (
    SELECT id, handler, priority, due FROM tasc_job WHERE id = (
        SELECT id FROM tasc_job WHERE {_BY_FUNCTION} AND handler > ''
        ORDER BY handler, priority DESC, due, id LIMIT 1)
    UNION ALL
    SELECT j.id, j.handler, j.priority, j.due FROM firsts CROSS JOIN tasc_job AS j WHERE j.id = (
        SELECT id FROM tasc_job WHERE {_BY_FUNCTION} AND handler > firsts.handler
        ORDER BY handler, priority DESC, due, id LIMIT 1))"""


# Looking for work. These only read.

AGENDA = f"""
    SELECT {NOW},
        (SELECT due FROM tasc_job WHERE namespace = :namespace AND {TIMED} ORDER BY 1 LIMIT 1),
        (SELECT deadline FROM tasc_job
            WHERE namespace = :namespace AND {_HAS_DEADLINE} ORDER BY 1 LIMIT 1),
        (SELECT purge_at FROM tasc_job
            WHERE namespace = :namespace AND purge_at IS NOT NULL ORDER BY 1 LIMIT 1),
        (SELECT to_settle FROM tasc_job
            WHERE namespace = :namespace AND to_settle > 0 ORDER BY 1 LIMIT 1),
        (SELECT 1 FROM tasc_job WHERE namespace = :namespace AND to_settle = 0 LIMIT 1),
        (SELECT 1 FROM tasc_job_want WHERE namespace = :namespace LIMIT 1)"""

# The jobs whose aborted calls may still run, unless those are another live node's.
LINGERING = f"""
    SELECT CAST(id AS TEXT) FROM tasc_job WHERE namespace = :namespace AND {_LINGERS}
    AND (owner || '' = :session OR NOT owner || '' = ANY (ARRAY({OPEN_SESSIONS})))"""

HAS_KNOCK = "SELECT 1 FROM tasc_job_knock WHERE namespace = :namespace AND pool = :pool LIMIT 1"

# There is no row if the store lacks this node's declaration of the pool.
POOL_AGENDA = f"""
    SELECT (SELECT {_CAN_RUN} FROM (SELECT handler FROM tasc_job WHERE {_WAITING} AND suspect = 0
            ORDER BY priority DESC, due, id LIMIT 1) AS job),
        (SELECT {_CAN_RUN} FROM (SELECT handler FROM tasc_job WHERE {_WAITING} AND suspect = 1
            ORDER BY priority DESC, due, id LIMIT 1) AS job),
        paused, {_PLACES}, rate, {_TOKENS},
        ({HAS_KNOCK})
    FROM tasc_job_pool, {_LIMITS} WHERE namespace = :namespace AND pool = :pool
    AND (:session = '' OR (SELECT 1 FROM tasc_declared WHERE namespace = :namespace
        AND kind = 'pool' AND name = :pool AND session = :session) = 1)"""

WAITING_FUNCTIONS = f"""
    WITH {_FIRSTS} SELECT handler, CAST(id AS TEXT), {_CAN_RUN} FROM firsts AS job"""

HAS_SILENT_QUEUER = f"SELECT NOT pg_try_advisory_xact_lock({SILENT_QUEUERS})"
"""For PostgreSQL alone."""

OWNERS = f"""
    SELECT owner, count(*),
        EXISTS (SELECT 1 FROM tasc_session AS s WHERE {_IS_OPEN} AND s.id = owner)
    FROM tasc_job WHERE {_DOING} GROUP BY owner"""

HELD = f"SELECT CAST(id AS TEXT), claim FROM tasc_job WHERE {_DOING} AND owner = :session"


# Judging the cluster. With every node down, nobody has ended their sessions or moved their jobs.

_LIVE_SESSIONS = f"{OPEN_SESSIONS} AND {IS_ALIVE}"

HAS_DEAD_OWNER = f"""
    SELECT 1 FROM tasc_job WHERE id = CAST(:id AS UUID) AND owner IS NOT NULL
    AND NOT (owner || '' = ANY (ARRAY({_LIVE_SESSIONS})))"""

SERVED_FUNCTIONS = f"""
    SELECT DISTINCT name FROM tasc_declared WHERE namespace = :namespace AND kind = 'function'
    AND withdrawn = 0 AND session || '' = ANY (ARRAY({_LIVE_SESSIONS}))"""

# Of the jobs that any node would make `waiting`: they are due, lost, parked or not yet admitted.
NEARLY_WAITING_FUNCTIONS = f"""
    SELECT pool, handler, FALSE AS is_parked FROM (
        SELECT pool, handler FROM tasc_job WHERE namespace = :namespace AND {TIMED} AND due <= {NOW}
        ORDER BY due LIMIT {MOST_COUNTED}) AS due
    UNION SELECT pool, handler, FALSE FROM tasc_job
        WHERE namespace = :namespace AND status = 'doing'
        AND NOT owner || '' = ANY (ARRAY({_LIVE_SESSIONS}))
    UNION SELECT pool, handler, status = 'parked' FROM (
        SELECT id, pool, handler, status, due FROM tasc_job
        WHERE namespace = :namespace AND to_settle = 1
        UNION ALL SELECT id, pool, handler, status, due FROM tasc_job WHERE id = ANY (ARRAY(
            SELECT job FROM tasc_job_want WHERE namespace = :namespace LIMIT {MOST_COUNTED}))
        UNION ALL SELECT id, pool, handler, status, due FROM tasc_job
        WHERE namespace = :namespace AND {IN_LINE} LIMIT {MOST_COUNTED}) AS job
    WHERE status IN ('queued', 'wanting', 'parked') AND handler IS NOT NULL AND due <= {NOW}
    AND (SELECT 1 FROM tasc_job_edge WHERE child = job.id
        AND (SELECT outcome IS NULL FROM tasc_job WHERE id = parent) LIMIT 1) IS NULL"""

# How long the next job has waited, if nothing runs and no rate holds it back.
STALLED_FOR = f"""
    SELECT (SELECT {NOW} - due FROM tasc_job WHERE {_WAITING} AND suspect = 0
        ORDER BY priority DESC, due, id LIMIT 1)
    FROM {_LIMITS} WHERE rate IS NULL AND NOT EXISTS (SELECT 1 FROM tasc_job WHERE {_DOING})"""


# Claiming. It returns ids alone: a node that froze while large rows came in would keep the lock.

_START = f"""status = 'doing', history = history || ' doing@' || {NOW},
    owner = :session, claim = claim + 1, attempts = attempts + 1, to_settle = nullif(to_settle, 0),
    ahead = CASE WHEN ahead = 2 THEN 2
        WHEN :free > :workers AND grp IS NULL AND deadline IS NULL THEN 1 END"""
"""`to_settle` = 0 asks for a seat, which a job that starts has. It is cleared here, since a later
turn might wait for the job's `finish` to do so. `ahead` marks all that such a claim may have left
without a worker, since the store cannot tell which those are.
"""
_IS_IN_TIME = f"(deadline IS NULL OR deadline > {NOW})"
_NO_LIMIT = 2**31 - 1
# How many may start. Under limits that is none, unless the turn has the lock to itself.
_ROOM = f"""coalesce((
    SELECT CASE WHEN cluster_size IS NULL AND rate IS NULL THEN :free WHEN :has_limits = 1
        THEN greatest(0, least(:free, least(
            coalesce({_PLACES}, {_NO_LIMIT}),
            CASE WHEN rate IS NULL THEN {_NO_LIMIT}
                ELSE CAST(floor(tokens + {TOKEN_TOLERANCE}) AS BIGINT) END
        ) - (SELECT count(*) FROM tasc_job WHERE {_DOING}))) END
    FROM tasc_job_pool, {_LIMITS} WHERE namespace = :namespace AND pool = :pool AND paused = 0
    AND EXISTS (SELECT 1 FROM tasc_session AS s WHERE {_IS_OPEN} AND s.id = :session)), 0)"""

# Of the pool's next jobs, those that this node can run. It never searches past the others.
# Beyond its free `:workers`, it stops at a job whose group or deadline may yet forbid its start.
CLAIM = f"""
    UPDATE tasc_job SET {_START} WHERE id = ANY (ARRAY(
        SELECT id FROM (
            SELECT id, handler, count(*) OVER so_far AS number,
                count(grp) OVER so_far + count(deadline) OVER so_far AS conditional
            FROM (
                SELECT id, handler, priority, due, grp, deadline FROM tasc_job
                WHERE {_WAITING} AND suspect = :suspect AND {_IS_IN_TIME}
                ORDER BY priority DESC, due, id LIMIT {_ROOM} FOR UPDATE SKIP LOCKED) AS next
            WINDOW so_far AS (ORDER BY priority DESC, due, id ROWS UNBOUNDED PRECEDING)) AS job
        WHERE {_CAN_RUN} = 1 AND (number <= :workers OR conditional = 0)))
    RETURNING CAST(id AS TEXT), claim"""

# For when such others are in the way: the next jobs of its own functions, and the best of those.
# It is never used to claim ahead.
CLAIM_BY_FUNCTION = f"""
    UPDATE tasc_job SET {_START} WHERE id = ANY (ARRAY(
        WITH {_FIRSTS}
        SELECT m.id FROM (
            SELECT handler FROM firsts AS job WHERE {_CAN_RUN} = 1
            ORDER BY priority DESC, due, id LIMIT :free) AS own
        CROSS JOIN tasc_job AS m WHERE m.id = ANY (ARRAY(
            SELECT id FROM tasc_job WHERE {_BY_FUNCTION} AND handler = own.handler AND {_IS_IN_TIME}
            ORDER BY priority DESC, due, id LIMIT :free FOR UPDATE SKIP LOCKED))
        ORDER BY m.priority DESC, m.due, m.id LIMIT {_ROOM}))
    RETURNING CAST(id AS TEXT), claim"""

# `:rows` are all of this node's jobs that wait. It writes only those whose mark is wrong.
NOTE_WAITS = f"""
    UPDATE tasc_job SET waits_under = CASE WHEN waits_under = claim THEN NULL ELSE claim END
    WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE {_DOING} AND owner = :session
        AND (coalesce(waits_under, 0) = claim) <> (id = ANY (ARRAY(
            SELECT CAST(w.value ->> 0 AS UUID)
            FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w)))
        FOR UPDATE SKIP LOCKED))"""

NOTED_WAITS = f"""
    SELECT CAST(id AS TEXT), claim FROM tasc_job WHERE {_DOING} AND owner = :session
    AND waits_under = claim"""

# `REFILL_TOKENS` adds the running jobs to the tokens and `SPEND_TOKENS` takes them off again,
# which leaves one token less for each job that was claimed in between.
REFILL_TOKENS = f"""
    UPDATE tasc_job_pool SET tokens = {_TOKENS} + (SELECT count(*) FROM tasc_job WHERE {_DOING}),
        filled = greatest(filled, {NOW})
    FROM {_LIMITS} WHERE namespace = :namespace AND pool = :pool AND rate IS NOT NULL"""

SPEND_TOKENS = f"""
    UPDATE tasc_job_pool SET tokens = tokens - (SELECT count(*) FROM tasc_job WHERE {_DOING})
    FROM {_LIMITS} WHERE namespace = :namespace AND pool = :pool AND rate IS NOT NULL"""

# The first fields of `Claim`.
READ_CLAIMED = """
    SELECT CAST(tasc_job.id AS TEXT), claim, pool, handler, attempts, first_due, suspect,
        CASE WHEN grp IS NULL THEN -1 ELSE undo END, retention, options, args, takes,
        outcome, CASE WHEN outcome IS NOT NULL THEN result END, part, progress, on_failure
    FROM (
        SELECT CAST(w.value ->> 0 AS UUID) AS job, CAST(w.value ->> 1 AS INTEGER) AS token
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w) AS given, tasc_job
    WHERE tasc_job.id = given.job AND claim = given.token
    ORDER BY priority DESC, due, tasc_job.id"""

READ_RESULTS = """
    SELECT CAST(tasc_job.id AS TEXT), result FROM (
        SELECT CAST(w.value ->> 0 AS UUID) AS job
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w) AS given, tasc_job
    WHERE tasc_job.id = given.job"""


# Reporting. An outcome is taken only under its own claim, and those that were come back.

REPORT_SUCCESS = f"""
    UPDATE tasc_job SET status = 'success', history = history || ' success@' || {NOW},
        claim = claim + 1, owner = NULL, outcome = 'success',
        to_settle = CASE WHEN {IS_LINKED} THEN 1 END,
        result = given.result, error = NULL, ended = {NOW}, purge_at = {NOW} + given.keep
    FROM (
        SELECT CAST(w.value ->> 0 AS UUID) AS job, CAST(w.value ->> 1 AS INTEGER) AS token,
            w.value ->> 2 AS result, CAST(w.value ->> 3 AS DOUBLE PRECISION) AS keep
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w) AS given
    WHERE tasc_job.id = given.job AND claim = given.token
    RETURNING CAST(tasc_job.id AS TEXT), claim - 1, to_settle"""

# A step has at most 30 characters, so this keeps the first two whole, and the last 133. The steps
# that it cuts in half are never read, since a reader takes only those two and the last 99.
_SHORT_HISTORY = """CASE WHEN length(history) > 6000
    THEN substr(history, 1, 70) || ' ' || substr(history, 2000) ELSE history END"""
_NOTE = f'["{UNREADABLE}"'
"""A job keeps its last failure while it is put off, but not a note that a node cannot read it."""

_EARLIER_ERRORS = f"""CASE WHEN errors IS NULL THEN ''
    WHEN length(errors) - length(replace(errors, chr(10), '')) < {KEPT_ERRORS} THEN errors
    ELSE substr(errors, strpos(errors, chr(10)) + 1) END"""


def _errors_with(error: str) -> str:
    """The column `errors`, with a line for the attempt that has just failed."""
    line = f"json_build_array(attempts, {NOW}, coalesce({OWNERS_NAME}, ''), CAST({error} AS TEXT))"
    return f"{_EARLIER_ERRORS} || CAST({line} AS TEXT) || chr(10)"


# Each row is a `Report`.
REPORT_OTHER = f"""
    UPDATE tasc_job SET status = given.status,
        history = {_SHORT_HISTORY} || ' ' || given.status || '@' || {NOW},
        claim = claim + 1, owner = NULL, due_hook = given.hook,
        to_settle = CASE WHEN given.hook IS NOT NULL OR {IS_LINKED} THEN 1
            WHEN part IS NOT NULL THEN 0 END,
        errors = CASE WHEN outcome IS NULL AND given.refunded_attempts = 0
            THEN {_errors_with("coalesce(given.new_short_error, given.new_error)")} ELSE errors END,
        outcome = coalesce(outcome,
            CASE WHEN given.status IN ('error', 'undone', 'undo_failed') THEN given.status END),
        ended = CASE WHEN given.status = 'error' THEN {NOW} ELSE ended END,
        purge_at = CASE WHEN given.status = 'error' AND grp IS NULL
            THEN {NOW} + greatest({POOL_KEEP}, coalesce(retention, 0), {FAILURE_KEEP_SECONDS}) END,
        due = coalesce({NOW} + given.delay, due),
        attempts = attempts - given.refunded_attempts,
        error = coalesce(given.new_error,
            CASE WHEN substr(error, 1, {len(_NOTE)}) <> '{_NOTE}' THEN error END),
        short_error = CASE WHEN outcome IS NULL THEN coalesce(given.new_short_error, short_error)
            ELSE short_error END,
        doubt = greatest(doubt, given.new_doubt),
        abandoned = abandoned
            || CASE WHEN given.late_return_wait IS NULL THEN '' ELSE ' ' || claim || ';' END,
        abandoned_until = coalesce({NOW} + given.late_return_wait, abandoned_until)
    FROM (
        SELECT CAST(w.value ->> 0 AS UUID) AS job, CAST(w.value ->> 1 AS INTEGER) AS token,
            w.value ->> 2 AS status, CAST(w.value ->> 3 AS DOUBLE PRECISION) AS delay,
            CAST(w.value ->> 4 AS INTEGER) AS refunded_attempts,
            w.value ->> 5 AS new_error, CAST(w.value ->> 6 AS INTEGER) AS new_doubt,
            CAST(w.value ->> 7 AS DOUBLE PRECISION) AS late_return_wait,
            w.value ->> 8 AS new_short_error, w.value ->> 9 AS hook
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w) AS given
    WHERE tasc_job.id = given.job AND claim = given.token
    RETURNING CAST(tasc_job.id AS TEXT), claim - 1, to_settle"""

# It follows the statement that has failed the jobs, which has marked them so that they are found.
_WITH_DUE_HOOK = "namespace = :namespace AND to_settle = 1 AND due_hook IS NOT NULL"
QUEUE_HOOKS = (
    f"""INSERT INTO tasc_job (
        id, namespace, pool, handler, status, history, first_due, due, priority, undo, on_failure,
        args, takes)
    SELECT CAST(:prefix || CAST(10000000 + row_number() OVER (ORDER BY id) AS TEXT) AS UUID),
        namespace, pool, due_hook, 'waiting', 'waiting@' || {NOW}, {NOW}, {NOW}, 0, 0, '',
        '[["' || CAST(id AS TEXT) || '"]]', '{HOOK_SLOT}"' || CAST(id AS TEXT) || '"]]'
    FROM tasc_job WHERE {_WITH_DUE_HOOK}""",
    f"UPDATE tasc_job SET due_hook = NULL WHERE {_WITH_DUE_HOOK}",
)

# This needs no claim: an attempt that has lost its own has had its effect all the same.
REPORT_EFFECT = """
    UPDATE tasc_job SET result = coalesce(result, :result), to_settle = 1,
        doubt = greatest(doubt, :doubt), abandoned = replace(abandoned, ' ' || :claim || ';', '')
    WHERE id = CAST(:id AS UUID) AND namespace = :namespace AND own_attempts IS NULL RETURNING 1"""

END_LINGERING = """
    UPDATE tasc_job SET owner = NULL,
        to_settle = CASE WHEN outcome IS NULL THEN 1 ELSE to_settle END
    WHERE id = ANY (ARRAY(
        SELECT CAST(w.value ->> 0 AS UUID)
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w))
    AND status || '' <> 'doing'"""


# Nodes that come and go

REGISTER = f"""
    INSERT INTO tasc_job_pool (namespace, pool, tokens, filled, keep, retention)
    VALUES (:namespace, :pool, :burst, {NOW}, :keep, :retention)
    ON CONFLICT (namespace, pool) DO UPDATE SET tokens = coalesce(tasc_job_pool.tokens, :burst),
        filled = coalesce(tasc_job_pool.filled, {NOW}), keep = :keep, retention = :retention"""

# What this node has declared so far, and what ended sessions have left behind.
UNDECLARE = f"""
    DELETE FROM tasc_declared WHERE namespace = :namespace AND kind IN ('pool', 'function')
    AND (session || '' = :session OR NOT session || '' = ANY (ARRAY({OPEN_SESSIONS})))"""

DECLARE_POOL = """
    INSERT INTO tasc_declared (
        namespace, kind, name, session, withdrawn, cluster_size, rate, burst, partition_size)
    VALUES (
        :namespace, 'pool', :pool, :session, :withdrawn, :cluster_size, :rate, :burst, :seats)"""

DECLARE_FUNCTIONS = """
    INSERT INTO tasc_declared (namespace, kind, name, session, withdrawn)
    SELECT :namespace, 'function', :pool || '\t' || (w.value ->> 0), :session, :withdrawn
    FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w"""

# These pass over a job that is inside the transaction of its `finish`. To wait for that would
# hold up every node.

ADOPT = f"""
    UPDATE tasc_job SET owner = :session WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE {_DOING} AND owner = :former FOR UPDATE SKIP LOCKED))"""

_LOST_BY_OWNER = f"""
    SELECT id FROM tasc_job WHERE {_DOING} AND owner = :owner
    AND NOT EXISTS (SELECT 1 FROM tasc_session AS s WHERE {_IS_OPEN} AND s.id = :owner)
    FOR UPDATE SKIP LOCKED"""

# Such a job may never have started, so it spends nothing. That holds once, or a job that kills its
# node might never be found out.
RESCUE_AHEAD = f"""
    UPDATE tasc_job SET status = 'retrying', history = history || ' retrying@' || {NOW},
        claim = claim + 1, owner = NULL, attempts = attempts - 1, ahead = 2
    WHERE id = ANY (ARRAY({_LOST_BY_OWNER})) AND ahead = 1
    RETURNING CAST(id AS TEXT), handler, status, lost"""

_AFTER_LOSS = """CASE WHEN lost < :max_lost THEN 'retrying'
    WHEN outcome IS NULL THEN 'error' ELSE 'undo_failed' END"""
RESCUE = f"""
    UPDATE tasc_job SET status = {_AFTER_LOSS},
        history = {_SHORT_HISTORY} || ' ' || {_AFTER_LOSS} || '@' || {NOW},
        claim = claim + 1, owner = NULL,
        to_settle = CASE WHEN {_AFTER_LOSS} = 'error' OR {IS_LINKED} THEN 1
            WHEN part IS NOT NULL THEN 0 END,
        due_hook = CASE WHEN {_AFTER_LOSS} = 'error'
            THEN nullif(coalesce(on_failure, :hook), '') END,
        errors = CASE WHEN outcome IS NULL THEN {_errors_with(":error")} ELSE errors END,
        outcome = coalesce(outcome,
            CASE WHEN {_AFTER_LOSS} IN ('error', 'undone', 'undo_failed') THEN {_AFTER_LOSS} END),
        ended = CASE WHEN {_AFTER_LOSS} = 'error' THEN {NOW} ELSE ended END,
        purge_at = CASE WHEN {_AFTER_LOSS} = 'error' AND grp IS NULL
            THEN {NOW} + greatest({POOL_KEEP}, coalesce(retention, 0), {FAILURE_KEEP_SECONDS}) END,
        lost = lost + 1, doubt = 1,
        attempts = attempts - CASE WHEN lost < :max_lost THEN 1 ELSE 0 END, error = :error,
        suspect = CASE WHEN lost + 1 >= least(2, :max_lost) THEN 1 ELSE 0 END
    WHERE id = ANY (ARRAY({_LOST_BY_OWNER}))
    RETURNING CAST(id AS TEXT), handler, status, lost"""


# Times that have come

_OVERDUE = f"""
    SELECT id FROM tasc_job WHERE namespace = :namespace AND {_HAS_DEADLINE} AND deadline <= {NOW}
    ORDER BY deadline LIMIT {BATCH}"""

END_WAITS = f"""
    UPDATE tasc_job SET to_settle = 1 WHERE id = ANY (ARRAY({_OVERDUE})) AND handler IS NULL"""

EXPIRE = f"""
    UPDATE tasc_job SET {END_AS_CANCELLED}, reason = 'at its deadline', {MARK_IF_LINKED}
    WHERE id = ANY (ARRAY({_OVERDUE})) AND handler IS NOT NULL
    RETURNING CAST(id AS TEXT), handler, pool"""


def _promote(timed: str) -> str:
    return f"""
    UPDATE tasc_job SET status = CASE WHEN {_IS_BLOCKED} THEN 'blocked'
            WHEN part IS NOT NULL AND status = 'delayed' THEN 'parked' ELSE 'waiting' END,
        {_MARK_FOR_PARTITION},
        history = history || ' ' || CASE WHEN {_IS_BLOCKED} THEN 'blocked' ELSE 'waiting' END
            || '@' || {NOW}
    WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE namespace = :namespace AND {timed} AND due <= {NOW}
        ORDER BY due LIMIT {BATCH} FOR UPDATE SKIP LOCKED))
    RETURNING 1"""


PROMOTE = _promote(TIMED)
PROMOTE_IN_POOL = _promote(_TIMED_BY_POOL)
"""For when more are due than a turn takes, so that no pool waits for the jobs of another."""


# Granting the keys that were wanted in callers' transactions. The first to want a key gets it, as
# if it were queued now. Each other is folded into the holder, so that its handles lead there.

_WANTS = """
    SELECT k.pool, k.key, k.function, k.module, k.job, k.predecessor, k.debounce, 0 AS has_rival,
        j.args, j.due
    FROM tasc_job_want AS k CROSS JOIN tasc_job AS j
    WHERE k.namespace = :namespace AND k.taken = 1 AND j.id = k.job AND j.status || '' = 'wanting'
    ORDER BY k.number LIMIT 2147483647"""
_WANTERS = "SELECT job FROM tasc_job_want WHERE namespace = :namespace AND taken = 1"
_FOLDED = f"SELECT id FROM tasc_job WHERE id = ANY (ARRAY({_WANTERS})) AND same_as IS NOT NULL"
_WINNERS = f"SELECT job FROM tasc_job_key WHERE job = ANY (ARRAY({_WANTERS}))"

GRANT = (
    f"""UPDATE tasc_job_want SET taken = 1 WHERE number = ANY (ARRAY(
        SELECT number FROM tasc_job_want WHERE namespace = :namespace AND taken = 0
        ORDER BY number LIMIT {BATCH}))""",
    follow_started(_WANTS),
    free_keys(_WANTS),
    take_keys(_WANTS),
    put_off(_WANTS),
    f"""UPDATE tasc_job SET status = 'folded', same_as = given.holder, to_settle = 1,
        args = NULL, deadline = NULL
    FROM (SELECT job, {HOLDER} AS holder FROM ({_WANTS}) AS wanted) AS given
    WHERE tasc_job.id = given.job AND given.holder <> given.job""",
    f"""INSERT INTO tasc_job_edge SELECT same_as, id, {MUST_END}, 'open' FROM tasc_job
    WHERE id = ANY (ARRAY({_FOLDED})) ON CONFLICT DO NOTHING""",
    f"""UPDATE tasc_job SET {END_AS_CANCELLED}, reason = '{REPEATED}', to_settle = 1
    WHERE grp = ANY (ARRAY({_FOLDED})) AND status || '' = 'wanting'""",
    f"""UPDATE tasc_job SET status = CASE WHEN handler IS NULL THEN 'open' ELSE 'queued' END,
        history = CASE WHEN handler IS NULL THEN 'open@' || {NOW} ELSE history END, to_settle = 1
    WHERE id = ANY (ARRAY(
        {_WINNERS} UNION ALL SELECT id FROM tasc_job WHERE grp = ANY (ARRAY({_WINNERS}))))
    AND status || '' = 'wanting'""",
    # One that has lost the key to a namesake stays, for the next turn.
    """DELETE FROM tasc_job_want WHERE namespace = :namespace AND taken = 1
    AND coalesce((SELECT status FROM tasc_job WHERE id = job), '') <> 'wanting'""",
)


# Settling: the dependants and the group of a job hear what became of it.
#
# Whoever changes such a job sets `to_settle` to 1. `SETTLE` takes a batch of them, which it marks
# 2, and clears each mark in the commit that holds its effects. What it changes itself it marks 3:
# that joins the batch for the remaining steps, and is in the next batch too. So no node owns a
# group, and after any crash the work that is left is a waiting job, a lost attempt or a mark.

_IN_BATCH = "namespace = :namespace AND to_settle >= 2"
_BATCH_AND_DEPENDANTS = """
    SELECT id FROM tasc_job WHERE namespace = :namespace AND to_settle >= 2
    UNION ALL SELECT child FROM tasc_job_edge WHERE parent = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE namespace = :namespace AND to_settle >= 2))"""
_OWN_ERROR = "CASE WHEN d.own_attempts IS NULL THEN d.error ELSE d.own_error END"
_CAUSE = f"""CASE WHEN d.short_error IS NOT NULL AND length({_OWN_ERROR}) > {LONG_ERROR}
    THEN d.short_error ELSE {_OWN_ERROR} END"""
"""What a dependant keeps of the error of the job `d`."""
_IS_UNKNOWN = "undo = 1 AND (abandoned <> '' OR (result IS NULL AND doubt = 1))"

_TAKE_BATCH = f"""
    UPDATE tasc_job SET to_settle = 2 WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE namespace = :namespace AND to_settle = 1 LIMIT {BATCH}
        FOR UPDATE SKIP LOCKED))"""

# A missing parent that was surely stored has been purged, which notes those that did not succeed.
_EDGE_STATE = f"""CASE coalesce(
        (SELECT coalesce(outcome, 'none yet') FROM tasc_job WHERE id = parent),
        (SELECT 'error' FROM tasc_job_unsuccessful WHERE id = parent),
        CASE WHEN must_succeed = {MUST_HAVE_SUCCEEDED} THEN 'success' ELSE 'never stored' END)
    WHEN 'none yet' THEN 'open'
    WHEN 'success' THEN 'met'
    ELSE CASE WHEN must_succeed <= {MUST_END} THEN 'met' ELSE 'broken' END END"""

# The `|| ''` keeps a planner on the index that has the id.
_CLOSE_EDGES = f"""
    UPDATE tasc_job_edge SET state = {_EDGE_STATE} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM tasc_job_edge
        WHERE parent = ANY (ARRAY(SELECT id FROM tasc_job WHERE {_IN_BATCH}))
        UNION ALL SELECT ctid FROM tasc_job_edge
        WHERE child = ANY (ARRAY(SELECT id FROM tasc_job WHERE {_IN_BATCH}))))
    AND state || '' = 'open' AND {_EDGE_STATE} <> 'open'"""

_CANCEL_DEPENDANTS = f"""
    UPDATE tasc_job SET {END_AS_CANCELLED},
        reason = (
            SELECT 'since job ' || CAST(e.parent AS TEXT) || CASE WHEN d.id IS NULL
                THEN ' is not in the store, and did not succeed'
                ELSE ' (' || coalesce(d.handler, 'a group') || ') did not succeed' END
            FROM tasc_job_edge AS e LEFT JOIN tasc_job AS d ON d.id = e.parent
            WHERE e.child = tasc_job.id AND e.state = 'broken' LIMIT 1),
        to_settle = 3,
        error = (
            SELECT {_CAUSE}
            FROM tasc_job_edge AS e LEFT JOIN tasc_job AS d ON d.id = e.parent
            WHERE e.child = tasc_job.id AND e.state = 'broken' LIMIT 1)
    WHERE id = ANY (ARRAY({_BATCH_AND_DEPENDANTS}))
    AND status || '' IN ({PENDING}) AND outcome IS NULL
    AND (SELECT 1 FROM tasc_job_edge WHERE child = tasc_job.id AND state = 'broken' LIMIT 1) = 1"""

# For the sake of their dependants.
_END_FOLDED = f"""
    UPDATE tasc_job SET to_settle = 3, (outcome, result, error, ended, purge_at) = (
        SELECT outcome, result, {_CAUSE}, ended, coalesce(purge_at, {NOW} + {FAILURE_KEEP_SECONDS})
        FROM tasc_job AS d WHERE d.id = tasc_job.same_as)
    WHERE id = ANY (ARRAY({_BATCH_AND_DEPENDANTS})) AND same_as IS NOT NULL AND outcome IS NULL
    AND (SELECT outcome FROM tasc_job AS j WHERE j.id = tasc_job.same_as) IS NOT NULL"""

_NOTE_FIRST_FAILURES = f"""
    UPDATE tasc_job SET reason = (
        SELECT CAST(id AS TEXT) FROM tasc_job AS m
        WHERE grp = tasc_job.id AND status IN ('error', 'cancelled')
        ORDER BY ended, status DESC, id LIMIT 1)
    WHERE id = ANY (ARRAY(SELECT grp FROM tasc_job WHERE {_IN_BATCH}))
    AND status = 'open' AND reason IS NULL
    AND (SELECT 1 FROM tasc_job AS m
        WHERE grp = tasc_job.id AND status IN ('error', 'cancelled') LIMIT 1) = 1"""

# Their marks bring the group into the next batch, which goes on with the rest.
_STOP_MEMBERS = f"""
    UPDATE tasc_job SET {END_AS_CANCELLED},
        reason = (SELECT 'since job ' || g.reason || ' of its group did not succeed'
            FROM tasc_job AS g WHERE g.id = tasc_job.grp),
        to_settle = 3
    WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job WHERE grp = ANY (ARRAY(
            SELECT id FROM tasc_job
            WHERE id = ANY (ARRAY(SELECT grp FROM tasc_job WHERE {_IN_BATCH}))
            AND status = 'open' AND reason IS NOT NULL AND on_error <> 'continue'))
        AND status IN ({PENDING}) AND outcome IS NULL LIMIT 5000))"""

_ADMITTED = f"""CASE WHEN due > {NOW} AND status = 'queued' THEN 'delayed'
    WHEN {_IS_BLOCKED} THEN 'blocked' ELSE 'waiting' END"""
_ADMIT = f"""
    UPDATE tasc_job SET {_MARK_FOR_PARTITION},
        status = CASE WHEN part IS NOT NULL AND {_ADMITTED} = 'waiting' THEN 'parked'
            ELSE {_ADMITTED} END,
        history = history || ' ' || {_ADMITTED} || '@' || {NOW}, due = greatest(due, {NOW})
    WHERE id = ANY (ARRAY({_BATCH_AND_DEPENDANTS}))
    AND status || '' IN ('queued', 'blocked') AND status <> {_ADMITTED}"""

# A group's deadline has it wait for the abandoned attempts that may yet return.
_BEGIN_UNDOING = f"""
    UPDATE tasc_job SET status = 'undoing', history = history || ' undoing@' || {NOW},
        deadline = (SELECT max(abandoned_until) FROM tasc_job AS m
            WHERE grp = tasc_job.id AND abandoned <> '' AND abandoned_until > {NOW} LIMIT 1)
    WHERE id = ANY (ARRAY(SELECT grp FROM tasc_job WHERE {_IN_BATCH}))
    AND on_error = 'undo' AND reason IS NOT NULL AND (status = 'open' OR deadline IS NOT NULL)
    AND (SELECT 1 FROM tasc_job AS m
        WHERE grp = tasc_job.id AND status IN ({PENDING}, 'doing') LIMIT 1) IS NULL"""

_WAITS_FOR_NOTHING = f"""status IN ('open', 'undoing') AND deadline IS NULL AND (
    SELECT 1 FROM tasc_job AS m WHERE grp = g.id AND status IN ({PENDING}, 'doing') LIMIT 1) IS NULL
"""
# Last added first, which needs no clock and still puts each member after its dependants.
_UNDO_NEXT = f"""
    UPDATE tasc_job SET status = 'waiting', history = history || ' undoing@' || {NOW},
        own_error = CASE WHEN own_attempts IS NULL THEN error ELSE own_error END,
        own_attempts = coalesce(own_attempts, attempts), attempts = 0, error = NULL,
        lost = 0, suspect = 0, deadline = NULL, due = {NOW}, priority = {UNDO_PRIORITY}
    WHERE id = ANY (ARRAY(
        SELECT (SELECT id FROM tasc_job AS m WHERE grp = g.id AND {_OWES_UNDO}
            ORDER BY grp DESC, id DESC LIMIT 1)
        FROM tasc_job AS g WHERE id = ANY (ARRAY(SELECT grp FROM tasc_job WHERE {_IN_BATCH}))
        AND {_WAITS_FOR_NOTHING} AND status = 'undoing'))"""

# A member's `finish` takes no lock, so it may have come since `_BEGIN_UNDOING`. Its mark brings the
# group back.
_END_GROUPS = f"""
    UPDATE tasc_job SET outcome = CASE
            WHEN reason IS NULL THEN 'success'
            WHEN status = 'open' THEN CASE WHEN (
                SELECT 1 FROM tasc_job AS m WHERE grp = tasc_job.id AND status = 'error' LIMIT 1
            ) = 1 THEN 'error' ELSE 'cancelled' END
            WHEN (SELECT 1 FROM tasc_job AS m WHERE grp = tasc_job.id
                AND (status = 'undo_failed' OR {_IS_UNKNOWN}) LIMIT 1) = 1 THEN 'undo_failed'
            ELSE 'undone' END,
        to_settle = 3
    WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job AS g
        WHERE id = ANY (ARRAY(SELECT grp FROM tasc_job WHERE {_IN_BATCH}))
        AND NOT (status = 'open' AND on_error = 'undo' AND reason IS NOT NULL)
        AND {_WAITS_FOR_NOTHING}))"""

_JUST_ENDED = """namespace = :namespace AND to_settle = 3 AND status IN ('open', 'undoing')
    AND handler IS NULL AND outcome IS NOT NULL"""
FIND_UNKNOWN = f"""
    UPDATE tasc_job SET unknown = 1
    WHERE grp = ANY (ARRAY(SELECT id FROM tasc_job WHERE {_JUST_ENDED} AND outcome = 'undo_failed'))
    AND {_IS_UNKNOWN} RETURNING CAST(id AS TEXT), handler, pool"""

_CLOSE_GROUPS = f"""
    UPDATE tasc_job SET status = outcome, history = history || ' ' || outcome || '@' || {NOW},
        ended = {NOW},
        purge_at = CASE WHEN outcome <> 'undo_failed' THEN {NOW} + greatest(
            {POOL_KEEP},
            coalesce((SELECT max(retention) FROM tasc_job AS m WHERE grp = tasc_job.id LIMIT 1), 0),
            CASE WHEN outcome IN ('error', 'undone') THEN {FAILURE_KEEP_SECONDS} ELSE 0 END) END,
        to_settle = CASE
            WHEN (SELECT 1 FROM tasc_job_edge WHERE parent = tasc_job.id LIMIT 1) = 1 THEN 3 END
    WHERE {_JUST_ENDED}"""

_CLEAR_MARKS = f"""
    UPDATE tasc_job SET to_settle = CASE WHEN to_settle = 3 THEN 1 WHEN part IS NOT NULL THEN 0 END
    WHERE {_IN_BATCH}"""

ANY_MARK = "SELECT 1 FROM tasc_job WHERE namespace = :namespace AND to_settle = 1 LIMIT 1"

SETTLE = (
    _TAKE_BATCH,
    _CLOSE_EDGES,
    _CANCEL_DEPENDANTS,
    _END_FOLDED,
    _NOTE_FIRST_FAILURES,
    _STOP_MEMBERS,
    _ADMIT,
    _BEGIN_UNDOING,
    _UNDO_NEXT,
    _END_GROUPS,
    FIND_UNKNOWN,
    _CLOSE_GROUPS,
    _CLEAR_MARKS,
    ANY_MARK,
)


# Purging. A group goes whole.

FIND_EXPIRED = f"""
    SELECT CAST(id AS TEXT) FROM tasc_job WHERE namespace = :namespace AND purge_at <= {NOW}
    ORDER BY purge_at LIMIT :most"""

# Those of them that still are. The `+ 0` keeps a planner on the index that has the id.
_EXPIRED = f"""
    SELECT id FROM tasc_job WHERE id = ANY (ARRAY(
        SELECT CAST(w.value ->> 0 AS UUID)
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w))
    AND purge_at + 0 <= {NOW}"""
_WITH_MEMBERS = f"{_EXPIRED} UNION ALL SELECT id FROM tasc_job WHERE grp = ANY (ARRAY({_EXPIRED}))"

PURGE = (
    # A job outlasts the dependants that may yet run, be it after a retry.
    f"""UPDATE tasc_job SET purge_at = {NOW} + {RECHECK_SECONDS} WHERE id = ANY (ARRAY(
        SELECT (SELECT coalesce(grp, id) FROM tasc_job WHERE id = parent) FROM tasc_job_edge
        WHERE parent = ANY (ARRAY({_WITH_MEMBERS}))
        AND (SELECT 1 FROM tasc_job
            WHERE id = (SELECT coalesce(grp, id) FROM tasc_job WHERE id = child)
            AND (purge_at IS NULL OR (outcome IN ('error', 'cancelled') AND purge_at > {NOW}))
        ) = 1))""",
    # A cancelled follower outlasts the job that it followed, since the next repeat must find that.
    f"""UPDATE tasc_job SET purge_at = {NOW} + {RECHECK_SECONDS} WHERE id = ANY (ARRAY(
        SELECT child FROM tasc_job_edge WHERE child = ANY (ARRAY({_EXPIRED}))
        AND state = 'open' AND must_succeed = {IS_FOLLOWED}))""",
    f"""INSERT INTO tasc_job_unsuccessful (id, namespace, purged)
    SELECT id, namespace, {NOW} FROM tasc_job
    WHERE id = ANY (ARRAY({_WITH_MEMBERS})) AND outcome <> 'success' ON CONFLICT DO NOTHING""",
    f"""DELETE FROM tasc_job_unsuccessful WHERE id = ANY (ARRAY(
        SELECT id FROM tasc_job_unsuccessful
        WHERE namespace = :namespace AND purged < {NOW} - {UNSUCCESSFUL_SECONDS}
        ORDER BY purged LIMIT 10000))""",
    f"DELETE FROM tasc_job_edge WHERE parent = ANY (ARRAY({_WITH_MEMBERS}))",
    f"DELETE FROM tasc_job_edge WHERE child = ANY (ARRAY({_WITH_MEMBERS}))",
    # A key that is locked is being taken over by a `queue`.
    f"""DELETE FROM tasc_job_key WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM tasc_job_key WHERE job = ANY (ARRAY({_EXPIRED})) FOR UPDATE SKIP LOCKED))
    """,
    f"""INSERT INTO tasc_job_knock (namespace, pool, part)
    SELECT namespace, pool, part FROM tasc_job
    WHERE id = ANY (ARRAY({_WITH_MEMBERS})) AND part IS NOT NULL AND to_settle + 0 >= 0""",
    f"DELETE FROM tasc_job WHERE id = ANY (ARRAY({_WITH_MEMBERS}))",
)
