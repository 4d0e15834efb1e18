"""The statements of stored tasks, and of the nodes that share them.

In the table a key starts with `:prefix`, which is the namespace and a tab. It is one column, so
that no plan can walk a part of it. `:keys` and `:rows` are JSON arrays of arrays, sorted by key.

`key = ANY (ARRAY[w.key])` is `key = w.key` in a form that makes the given rows drive the join,
whatever the statistics say. A partial index is used only by a statement that repeats its condition.
Rows come back as one JSON value, since SQLite's driver gives up the GIL at each row.
"""

from tasc.store.database import NOTIFY, NOW

_KEYS = """SELECT :prefix || (value ->> 0) AS key
        FROM jsonb_array_elements(CAST(CAST(:keys AS TEXT) AS JSONB))"""
_WANTED = f"(SELECT DISTINCT key AS id FROM ({_KEYS}) AS given) AS w"
_ROWS = "jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB))"
_SHORT_KEY = "substr(key, length(:prefix) + 1)"


# Sessions. An ended one keeps its row while its events are kept. The clients of a namespace write
# events under one more row, which has ended at 0.

# The store may have been migrated since this node connected.
OPEN_SESSION = """
    INSERT INTO tasc_session (namespace, id, name, lease, started, expires, holds_lock, caught_up)
    SELECT :namespace, :session, :name, :lease, {now}, {now} + :lease, :locks, {now}
    WHERE (SELECT max(version) FROM tasc_format) = :format"""

# It fails if the session has been ended, or the store has gone back. `:turns` is 1 in a turn.
RENEW = """
    UPDATE tasc_session SET expires = {now} + lease, turn = turn + :turns,
        written = written + :size, caught_up = {now}, declared = declared + :declarations,
        returned = returned + :returned, failed = failed + :failed,
        last_slot = coalesce(:slot, last_slot)
    WHERE namespace = :namespace AND id = :session AND ended IS NULL AND turn = :turn"""

TURN_OF_CLIENTS = """
    INSERT INTO tasc_session (namespace, id, expires, holds_lock, ended, turn, written)
    VALUES (:namespace, :session, 0, FALSE, 0, 1, :size)
    ON CONFLICT (namespace, id) DO UPDATE
    SET turn = tasc_session.turn + 1, written = tasc_session.written + :size"""

# It waits for the session's turn in flight, and spares one that has renewed since it was seen.
END_SESSION = """
    UPDATE tasc_session SET ended = {now}, expires = 0, holds_lock = FALSE
    WHERE namespace = :namespace AND id = :peer AND ended IS NULL AND expires <= :seen
    RETURNING id"""

SESSIONS = """
    SELECT id, name, turn, declared, expires, holds_lock,
        ({now} - expires) / lease AS leases_late,
        CASE WHEN holds_lock AND id <> :session THEN {lock_is_free} ELSE FALSE END AS has_lost_lock,
        {now} - ended AS ended_ago,
        CASE WHEN ended > 0 THEN (
            SELECT 1 FROM tasc_task WHERE owner = s.id AND owner <> '' LIMIT 1) END AS has_orphans
    FROM tasc_session AS s WHERE namespace = :namespace ORDER BY started, id"""

OPEN_SESSIONS = "SELECT id FROM tasc_session WHERE namespace = :namespace AND ended IS NULL"


# A turn counts its runs in its session's row, where it waits for no other node. These move them on.
MOVE_COUNTS = (
    """
    INSERT INTO tasc_activity AS a
    SELECT namespace, last_slot, returned, failed, 0, 0, 0, 0 FROM (
        SELECT * FROM tasc_session WHERE namespace = :namespace AND id = :peer FOR UPDATE) AS s
    WHERE TRUE ON CONFLICT (namespace, slot) DO UPDATE
    SET runs = a.runs + excluded.runs, failures = a.failures + excluded.failures""",
    "UPDATE tasc_session SET returned = 0, failed = 0 WHERE namespace = :namespace AND id = :peer",
)

PURGE_SESSION = (
    *MOVE_COUNTS,
    "DELETE FROM tasc_session WHERE namespace = :namespace AND id = :peer",
    "DELETE FROM tasc_event WHERE writer = :peer",
)


# The catalog. The last declaration of a scheduler outlives its node, for clients to read.

FORGET_DECLARATIONS = f"""
    DELETE FROM tasc_declared WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM tasc_declared AS d
        WHERE namespace = :namespace AND kind = 'scheduler' AND session <> :session
        AND name = ANY (ARRAY(SELECT value ->> 0 FROM {_ROWS}))
        AND (withdrawn = 1 OR NOT EXISTS (
            SELECT 1 FROM tasc_session
            WHERE namespace = :namespace AND id = d.session AND ended IS NULL))
        FOR UPDATE SKIP LOCKED))"""

DECLARE = f"""
    INSERT INTO tasc_declared (namespace, kind, name, session, withdrawn, settings)
    SELECT :namespace, 'scheduler', value ->> 0, :session, CAST(value ->> 1 AS INTEGER), value ->> 2
    FROM {_ROWS} WHERE TRUE
    ON CONFLICT (namespace, kind, name, session) DO UPDATE
    SET withdrawn = excluded.withdrawn, settings = excluded.settings"""

DECLARATIONS = """
    SELECT name, session, withdrawn, settings FROM tasc_declared
    WHERE namespace = :namespace AND kind = 'scheduler' AND (:name = '' OR name = :name)"""

ALL_DECLARED = """
    SELECT session, kind, name FROM tasc_declared WHERE namespace = :namespace AND withdrawn = 0
    ORDER BY name"""


# Reading tasks

READ_TASKS = f"""
    SELECT CAST(json_agg(json_build_array(
        {_SHORT_KEY}, edition, owner, claim, wake, plan, planned, roster, progress)) AS TEXT)
    FROM {_WANTED} CROSS JOIN tasc_task WHERE key = ANY (ARRAY[w.id])"""

READ_REQUESTS = f"""
    SELECT CAST(json_agg(json_build_array(place, {_SHORT_KEY}, ticket, body)) AS TEXT)
    FROM {_WANTED} CROSS JOIN tasc_request WHERE key = ANY (ARRAY[w.id])"""

# Each of these finds some keys. The keys of one scheduler lie between `:after` and `:end`.

_AS_KEYS = f"SELECT CAST(json_agg({_SHORT_KEY}) AS TEXT) FROM"

LISTED = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task WHERE key > :prefix || :after AND key < :prefix || :end
    ORDER BY key LIMIT :most) AS found"""

# With a bare `key`, these could walk the primary key in search of a rare task.
WITH_STATUS = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task
    WHERE status = :status AND key || '' > :prefix || :after AND key || '' < :prefix || :end
    ORDER BY key || '' LIMIT :most) AS found"""

FAILING = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task
    WHERE failing = 1 AND key || '' > :prefix || :after AND key || '' < :prefix || :end
    ORDER BY key || '' LIMIT :most) AS found"""

# It walks the scheduler's keys until it has found enough.
MATCHING = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task WHERE key > :prefix || :after AND key < :prefix || :end
    AND lower(key) LIKE :pattern
    ORDER BY key LIMIT :most) AS found"""

# Of these keys. Until a task has started, its arguments are in a request.
RESEMBLING = f"""{_AS_KEYS} tasc_task AS t WHERE key = ANY (ARRAY({_KEYS}))
    AND (lower(key) LIKE :in_id OR lower(progress) LIKE :in_args OR (progress = '' AND (
        SELECT 1 FROM tasc_request AS r WHERE r.key = t.key AND lower(body) LIKE :in_request
        LIMIT 1) = 1))"""

# A `wake` of 0 says only that a node has to look at the task.
_OVERDUE = """tasc_task
    WHERE scheduler = :prefix || :scheduler AND owner = '' AND wake IS NOT NULL
    AND wake > 0 AND wake <= :until AND status || '' = 'active' AND failing = 0"""

OVERDUE = f"{_AS_KEYS} (SELECT key FROM {_OVERDUE} ORDER BY wake LIMIT :most) AS found"

OFFERED = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task WHERE owner = :session AND owner <> '' AND wake = 0
    LIMIT :most) AS found"""

OWNED = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task WHERE owner = :peer AND owner <> '' LIMIT :most) AS found"""

# Nodes that share a scheduler's tasks each take those of their `:share`, out of `:shares`.
DUE = f"""{_AS_KEYS} (
    SELECT key FROM tasc_task
    WHERE scheduler = :prefix || :scheduler AND owner = '' AND wake IS NOT NULL
    AND wake <= :until AND edition % :shares = :share
    ORDER BY wake LIMIT :most) AS found"""

# Their time to wake came from another schedule, or from a clock that was ahead.
MISPLANNED = f"""
    WITH planned AS NOT MATERIALIZED (
        SELECT key, plan, planned FROM tasc_task
        WHERE scheduler = :prefix || :scheduler AND plan <> '')
    {_AS_KEYS} (
        SELECT key FROM planned WHERE plan < :plan
        UNION ALL SELECT key FROM planned WHERE plan > :plan
        UNION ALL SELECT key FROM planned WHERE plan = :plan AND planned > :latest
        LIMIT :most) AS found"""

NEXT_WAKES = f"""
    SELECT w.scheduler, (
        SELECT wake FROM tasc_task
        WHERE scheduler = :prefix || w.scheduler AND owner = '' AND wake IS NOT NULL
        AND edition % w.shares = w.share ORDER BY wake LIMIT 1)
    FROM (
        SELECT value ->> 0 AS scheduler, CAST(value ->> 1 AS INTEGER) AS share,
            CAST(value ->> 2 AS INTEGER) AS shares
        FROM {_ROWS}) AS w"""

COUNT_OWNED = """
    SELECT count(*) FROM tasc_task
    WHERE owner = :peer AND owner <> '' AND scheduler = :prefix || :scheduler"""

COUNT_WITH_STATUS = """
    SELECT count(*) FROM tasc_task
    WHERE status = :status AND key || '' > :prefix || :after AND key || '' < :prefix || :end"""

# Those that a file or a decorator declares. The others wait to be forgotten.
COUNT_DORMANT_FOR_GOOD = f"{COUNT_WITH_STATUS} AND coalesce(wake, 0) = 0"

# Without the order and its limit, SQLite might walk the index of statuses.
COUNT_FAILING = """
    SELECT count(*) FROM (
        SELECT status FROM tasc_task
        WHERE failing = 1 AND key || '' > :prefix || :after AND key || '' < :prefix || :end
        ORDER BY key || '' LIMIT 1000000000) AS found
    WHERE status IN ('active', 'dormant')"""

COUNT_OVERDUE = f"SELECT count(*) FROM {_OVERDUE}"

# What a node owns. Only a task that other nodes hold too comes with its roster.
HOLDINGS = """
    SELECT substr(scheduler, length(:prefix) + 1),
        CASE WHEN roster LIKE :second_holder THEN roster END, count(*)
    FROM tasc_task WHERE owner = :peer AND owner <> '' GROUP BY 1, 2"""


# A turn, in the order of these statements. It is refused unless each given task is as expected.

# Two turns that took their rows in different orders could each wait for the other.
LOCK_TASKS = f"""
    SELECT count(*) FROM (
        SELECT 1 FROM tasc_task WHERE key = ANY (ARRAY({_KEYS}))
        ORDER BY key FOR UPDATE) AS locked"""

# It changes no indexed column unless the task begins or ceases to fail.
COMMIT = f"""
    UPDATE tasc_task AS t SET progress = coalesce(w.progress, t.progress), failing = w.failing
    FROM (
        SELECT :prefix || (value ->> 0) AS key, CAST(value ->> 1 AS BIGINT) AS claim,
            CAST(value ->> 2 AS INTEGER) AS failing, value ->> 3 AS progress
        FROM {_ROWS}) AS w
    WHERE t.key = ANY (ARRAY[w.key]) AND t.owner || '' = :session AND t.claim = w.claim"""

_EDITED = f"""
        SELECT :prefix || (value ->> 0) AS key, :prefix || (value ->> 1) AS scheduler,
            CAST(value ->> 2 AS BIGINT) AS last_edition, CAST(value ->> 3 AS BIGINT) AS edition,
            value ->> 4 AS status, value ->> 5 AS owner, CAST(value ->> 6 AS BIGINT) AS claim,
            CAST(value ->> 7 AS BIGINT) AS wake, value ->> 8 AS plan,
            CAST(value ->> 9 AS DOUBLE PRECISION) AS planned,
            value ->> 10 AS roster, value ->> 11 AS progress,
            CAST(value ->> 12 AS INTEGER) AS failing
        FROM {_ROWS}"""

UPDATE_TASKS = f"""
    UPDATE tasc_task AS t SET edition = w.edition, status = w.status, owner = w.owner,
        claim = w.claim, wake = w.wake, plan = w.plan, planned = w.planned,
        roster = coalesce(w.roster, t.roster), progress = coalesce(w.progress, t.progress),
        failing = coalesce(w.failing, t.failing)
    FROM ({_EDITED}) AS w
    WHERE t.key = ANY (ARRAY[w.key]) AND t.edition = w.last_edition"""

INSERT_TASKS = f"""
    INSERT INTO tasc_task
        (key, scheduler, edition, status, owner, claim, wake, plan, planned, roster, progress)
    SELECT key, scheduler, edition, status, owner, claim, wake, plan, planned, roster, progress
    FROM ({_EDITED}) AS w WHERE TRUE ON CONFLICT DO NOTHING"""

DELETE_TASKS = f"""
    DELETE FROM tasc_task WHERE ctid = ANY (ARRAY(
        SELECT (
            SELECT ctid FROM tasc_task
            WHERE key = :prefix || (w.value ->> 0) AND edition = CAST(w.value ->> 1 AS BIGINT))
        FROM {_ROWS} AS w))"""

DELETE_REQUESTS = f"""
    DELETE FROM tasc_request WHERE ctid = ANY (ARRAY(
        SELECT (
            SELECT ctid FROM tasc_request
            WHERE key = :prefix || (w.value ->> 0) AND ticket = w.value ->> 1)
        FROM {_ROWS} AS w))"""

INSERT_REQUESTS = f"""
    INSERT INTO tasc_request (key, ticket, place, body)
    SELECT :prefix || (value ->> 0), value ->> 1, CAST(value ->> 2 AS BIGINT), value ->> 3
    FROM {_ROWS}"""

# Its number is drawn while the turn's tasks are locked, so it orders the events of each task.
ADD_EVENTS = """
    INSERT INTO tasc_event (writer, turn, written, at, token, changes, messages)
    SELECT id, turn, written, {now}, :token, :changes, :messages
    FROM tasc_session WHERE namespace = :namespace AND id = :session"""

# Each writer keeps `:least_kept` bytes, and up to `:most_kept` for a live node that is behind.
TRIM_EVENTS = """
    DELETE FROM tasc_event WHERE writer = :session AND turn <= (
        SELECT max(oldest.turn)
        FROM (SELECT turn, written, at FROM tasc_event WHERE writer = :session
            ORDER BY turn LIMIT :most) AS oldest, tasc_session AS s
        WHERE s.namespace = :namespace AND s.id = :session
        AND oldest.written < s.written - :least_kept
        AND (oldest.written < s.written - :most_kept OR NOT EXISTS (
            SELECT 1 FROM tasc_session
            WHERE namespace = :namespace AND ended IS NULL AND caught_up < oldest.at + 1)))"""


# Reading events

# One statement, and so one snapshot. If a task went from one writer to another, the earlier event
# has the lower number and is visible whenever the later is. So each page is in order.
# A reader whose session has ended gets all messages, since it only thinks that it owns its tasks.
READ_EVENTS = """
    SELECT e.writer, e.turn, CASE WHEN e.writer <> :session THEN changes END,
        CASE WHEN e.writer <> :session AND (:wants_messages = 1 OR NOT EXISTS (
            SELECT 1 FROM tasc_session
            WHERE namespace = :namespace AND id = :session AND ended IS NULL)) THEN messages END
    FROM (
        SELECT id, turn,
            coalesce(CAST(CAST(CAST(:cursors AS TEXT) AS JSONB) ->> id AS BIGINT), 0) AS seen
        FROM tasc_session WHERE namespace = :namespace) AS s
    CROSS JOIN tasc_event AS e
    WHERE s.turn > s.seen AND e.writer = ANY (ARRAY[s.id])
    AND e.turn > s.seen AND e.turn <= s.seen + :most
    ORDER BY e.number LIMIT :most"""

HAS_TURN = "SELECT 1 FROM tasc_event WHERE writer = :peer AND turn = :turn"

FIND_TURN = """
    SELECT 1 FROM tasc_event WHERE writer = :session AND token = :token
    ORDER BY turn DESC LIMIT 1"""


# Mail. `box <> 'done'` is the condition of the index of each task's line.

_READY = "m.box = 'ready' AND m.box <> 'done'"

# The tasks that have mail, with one probe for each however long its line is. No owner means no row.
ADDRESSEES = f"""
    WITH RECURSIVE found (key, n) AS (
        SELECT CAST(:prefix || :after AS TEXT) {{bytewise}}, 0
        UNION ALL SELECT (
            SELECT m.key FROM tasc_mail AS m
            WHERE {_READY} AND m.key > found.key AND m.key < :prefix || '~'
            ORDER BY m.key LIMIT 1), n + 1
        FROM found WHERE found.key IS NOT NULL AND n < :most)
    SELECT CAST(json_agg(json_build_array(
        {_SHORT_KEY},
        (SELECT owner FROM tasc_task AS t WHERE t.key = found.key),
        (SELECT task_id FROM tasc_mail AS m WHERE {_READY} AND m.key = found.key
            ORDER BY m.key, m.id LIMIT 1))) AS TEXT)
    FROM found WHERE n > 0 AND found.key IS NOT NULL"""

# A window ends with the message that passes `:most_bytes`. Parked ones are ahead of all the ready.
READ_MAIL = f"""
    SELECT w.value ->> 0, (
        SELECT CAST(json_agg(json_build_array(id, arrives, tries, lost, kept_for, body)) AS TEXT)
        FROM (
            SELECT *, sum(size) OVER (ORDER BY id) - size AS bytes_before FROM (
                SELECT id, arrives, tries, lost, size, body,
                    substr(once, 1, strpos(once, ' ') - 1) AS kept_for
                FROM tasc_mail AS m WHERE {_READY} AND m.key = :prefix || (w.value ->> 0)
                ORDER BY m.key, m.id LIMIT :most) AS head) AS summed
        WHERE bytes_before < :most_bytes AND (
            SELECT 1 FROM tasc_mail AS p
            WHERE p.box = 'parked' AND p.box <> 'done' AND p.key = :prefix || (w.value ->> 0)
            ORDER BY p.key, p.id LIMIT 1) IS NULL)
    FROM jsonb_array_elements(CAST(CAST(:keys AS TEXT) AS JSONB)) AS w"""

DELETE_MAIL = f"""
    DELETE FROM tasc_mail WHERE id = ANY (ARRAY(SELECT CAST(value ->> 0 AS BIGINT) FROM {_ROWS}))"""

# The body of one that is done is its reply.
UPDATE_MAIL = f"""
    UPDATE tasc_mail AS t SET box = coalesce(w.box, t.box), tries = w.tries, lost = w.lost,
        due = w.due, died = w.died, error = w.error, body = coalesce(w.body, t.body)
    FROM (
        SELECT CAST(value ->> 0 AS BIGINT) AS id, value ->> 1 AS box,
            CAST(value ->> 2 AS INTEGER) AS tries, CAST(value ->> 3 AS INTEGER) AS lost,
            CAST(value ->> 4 AS BIGINT) AS due, CAST(value ->> 5 AS BIGINT) AS died,
            value ->> 6 AS error, value ->> 7 AS body
        FROM {_ROWS}) AS w
    WHERE t.id = ANY (ARRAY[w.id])"""

# In the turn that edits the task, so that parking cannot follow the edit that should end it.
# Each task's ids are gathered apart, since a join might read the whole box.
MOVE_MAIL = f"""
    UPDATE tasc_mail SET box = :new_box, error = :error, died = :died, due = NULL
    WHERE id = ANY (ARRAY(
        SELECT CAST(found.value ->> 0 AS BIGINT) FROM ({_KEYS}) AS w
        CROSS JOIN jsonb_array_elements(CAST((
            SELECT json_agg(json_build_array(id)) FROM tasc_mail AS m
            WHERE m.box = :box AND m.box <> 'done' AND m.key = w.key) AS JSONB)) AS found))
    AND box || '' = :box"""

BURY_FOR_NO_TASK = """
    UPDATE tasc_mail SET box = 'dead', error = :error, died = :at, due = NULL
    WHERE box = :box AND box <> 'done' AND key = :prefix || :key
    AND (SELECT 1 FROM tasc_task WHERE key = :prefix || :key) IS NULL RETURNING 1"""

NEXT_MAIL_DUE = """
    SELECT due FROM tasc_mail WHERE namespace = :namespace AND due IS NOT NULL
    ORDER BY due LIMIT 1"""

_DUE_MAIL = """id = ANY (ARRAY(
        SELECT id FROM tasc_mail WHERE namespace = :namespace AND due IS NOT NULL AND due <= :until
        ORDER BY due LIMIT 5000))"""

# A delayed message joins the back of its line, so it is copied under a new id. No two rows may have
# one `once`, which is why that waits in `error` meanwhile.
MOVE_DUE_MAIL = (
    f"""UPDATE tasc_mail SET box = 'moving', error = once, once = NULL
    WHERE {_DUE_MAIL} AND box || '' = 'delayed'""",
    """INSERT INTO tasc_mail (namespace, key, box, task_id, body, size, arrives, once)
    SELECT namespace, key, 'ready', task_id, body, size, arrives, error FROM tasc_mail
    WHERE box = 'moving' AND box <> 'done' ORDER BY due, id ON CONFLICT DO NOTHING""",
    "DELETE FROM tasc_mail WHERE box = 'moving' AND box <> 'done'",
    f"DELETE FROM tasc_mail WHERE {_DUE_MAIL} AND box = 'done'",
    NOTIFY,
)

READ_REPLY = """
    SELECT box, CASE WHEN box = 'done' THEN body END, error FROM tasc_mail
    WHERE key = :prefix || :key AND once = :once"""

_IN_BOX = """tasc_mail
    WHERE box = :box AND box <> 'done' AND key >= :prefix || :first AND key <= :prefix || :last"""

LIST_MAIL = f"SELECT id, task_id, body, error, died FROM {_IN_BOX} ORDER BY key, id LIMIT :most"

COUNT_MAIL = """
    SELECT count(*) FROM tasc_mail
    WHERE box = :box AND box <> 'done' AND key > :prefix || :after AND key < :prefix || :end"""

NEXT_WITH_MAIL = f"""
    SELECT {_SHORT_KEY} FROM tasc_mail
    WHERE box = :box AND box <> 'done' AND key > :prefix || :after AND key < :prefix || '~'
    ORDER BY key LIMIT 1"""

_THE_DEAD_LETTER = "id = :id AND namespace = :namespace AND box || '' = 'dead'"
_DEAD_LETTERS = f"""id = ANY (ARRAY(
        SELECT id FROM {_IN_BOX} AND CAST(:id AS BIGINT) IN (0, id + 0)
        ORDER BY key, id LIMIT :most)) AND box || '' = 'dead'"""
_REVIVE = "UPDATE tasc_mail SET box = 'ready', tries = 0, lost = 0, error = NULL, died = NULL"

REDELIVER = f"{_REVIVE} WHERE {_THE_DEAD_LETTER} RETURNING 1"
DISCARD = f"DELETE FROM tasc_mail WHERE {_THE_DEAD_LETTER} RETURNING 1"

# Those of a task or a scheduler: the one with this `:id`, or any if it is 0.
REDELIVER_AMONG = f"{_REVIVE} WHERE {_DEAD_LETTERS} RETURNING 1"
DISCARD_AMONG = f"DELETE FROM tasc_mail WHERE {_DEAD_LETTERS} RETURNING 1"


# Histories. A run's `number` counts the failures of its task, or its other runs, and its
# `position` orders all runs. Each `LIMIT` makes SQLite work a value out once, and not at each use.

RUNS_IN_A_TURN = 2**24

# If the statistics lack a namespace, the planner takes it for empty and walks all of it.
_NAMESPACE = "(SELECT CAST(:namespace AS TEXT))"

_LAST_NUMBER = """(
        SELECT number FROM tasc_run
        WHERE namespace = :namespace AND task = w.task AND failed = w.failed
        ORDER BY number DESC LIMIT 1)"""

ADD_RUNS = f"""
    INSERT INTO tasc_run (namespace, task, failed, number, scheduler, position, body)
    SELECT :namespace, task, failed, coalesce({_LAST_NUMBER}, 0) + place_in_task, scheduler,
        place_in_turn + {RUNS_IN_A_TURN} * (
            SELECT number FROM tasc_event WHERE writer = :session ORDER BY turn DESC LIMIT 1),
        body
    FROM (
        SELECT value ->> 0 AS task, CAST(value ->> 1 AS INTEGER) AS failed,
            CAST(value ->> 2 AS INTEGER) AS place_in_task, value ->> 3 AS scheduler,
            CAST(value ->> 4 AS INTEGER) AS place_in_turn, value ->> 5 AS body
        FROM {_ROWS} LIMIT {RUNS_IN_A_TURN}) AS w"""

TRIM_RUNS = f"""
    DELETE FROM tasc_run WHERE ctid = ANY (ARRAY(
        SELECT r.ctid FROM (
            SELECT value ->> 0 AS task, CAST(value ->> 1 AS INTEGER) AS failed,
                CAST(value ->> 2 AS INTEGER) AS keep
            FROM {_ROWS} LIMIT {RUNS_IN_A_TURN}) AS w
        CROSS JOIN tasc_run AS r
        WHERE r.namespace = {_NAMESPACE} AND r.task = w.task AND r.failed = w.failed
        AND r.number <= {_LAST_NUMBER} - keep))"""

NOTE_ENDED = f"""
    INSERT INTO tasc_run_ended (namespace, task, ended)
    SELECT :namespace, w.value ->> 0, {NOW} FROM {_ROWS} AS w
    WHERE (SELECT 1 FROM tasc_run WHERE namespace = :namespace AND task = w.value ->> 0 LIMIT 1) = 1
    ON CONFLICT (namespace, task) DO UPDATE SET ended = excluded.ended"""

LONG_ENDED = f"""
    SELECT task FROM tasc_run_ended WHERE namespace = :namespace AND ended <= {NOW} - :keep
    ORDER BY ended LIMIT :most"""

PURGE_RUNS = (
    f"""
    DELETE FROM tasc_run WHERE namespace = {_NAMESPACE} AND task = ANY (ARRAY({LONG_ENDED}))
    AND (SELECT 1 FROM tasc_task WHERE key = :prefix || task) IS NULL""",
    f"""
    DELETE FROM tasc_run_ended
    WHERE namespace = {_NAMESPACE} AND task = ANY (ARRAY({LONG_ENDED}))""",
)

RUNS_OF_TASK = """
    SELECT position, body FROM tasc_run
    WHERE namespace = :namespace AND failed = :failed AND task = :key
    ORDER BY number DESC LIMIT :most"""

RUNS_OF_SCHEDULER = """
    SELECT position, body FROM tasc_run
    WHERE namespace = :namespace AND failed = :failed AND scheduler = :key AND position >= 0
    ORDER BY position DESC LIMIT :most"""

NEXT_SCHEDULER_WITH_RUNS = """
    SELECT scheduler FROM tasc_run
    WHERE namespace = :namespace AND scheduler > :after AND position >= 0
    ORDER BY scheduler LIMIT 1"""


# Rates, and what all nodes have done lately

# It books `:seconds` of the rate, and says in how many seconds that stretch begins. Only a clock
# that was set back can have booked further ahead than `:horizon`.
BOOK_RATE = f"""
    INSERT INTO tasc_rate VALUES (:namespace, :scheduler, {NOW} + :seconds)
    ON CONFLICT (namespace, scheduler) DO UPDATE SET booked_until = :seconds + CASE
        WHEN tasc_rate.booked_until BETWEEN {NOW} AND {NOW} + :horizon THEN tasc_rate.booked_until
        ELSE {NOW} END
    RETURNING booked_until - :seconds - {NOW}"""

# Every node counts the same stored jobs, so those are not added up.
ADD_ACTIVITY = """
    INSERT INTO tasc_activity AS a
    VALUES (:namespace, :slot, :runs, :failures, :timed, :lateness, :waiting, :stored_waiting)
    ON CONFLICT (namespace, slot) DO UPDATE SET runs = a.runs + excluded.runs,
        failures = a.failures + excluded.failures, timed = a.timed + excluded.timed,
        lateness = a.lateness + excluded.lateness, waiting = a.waiting + excluded.waiting,
        stored_waiting = greatest(a.stored_waiting, excluded.stored_waiting)"""

TRIM_ACTIVITY = """
    DELETE FROM tasc_activity WHERE namespace = :namespace AND slot <= :slot - :kept"""

READ_ACTIVITY = """
    SELECT slot, runs, failures, timed, lateness, waiting, stored_waiting FROM tasc_activity
    WHERE namespace = :namespace
    UNION ALL SELECT last_slot, returned, failed, 0, 0, 0, 0 FROM tasc_session
    WHERE namespace = :namespace AND returned + failed > 0
    ORDER BY 1"""
