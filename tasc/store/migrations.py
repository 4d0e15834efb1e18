"""The tables of tasks and jobs, as numbered steps. A store's format is the number of its last step.

A new store takes every step, and an older one those that it lacks, all in one transaction.

To change a table, or what a record may hold, append a step. Never edit one that has been released.
A client reads the format only as it connects, so a step that changes what a write means must also
make the earlier statement fail, as a renamed column does. That client then connects anew, and
refuses the store.
"""

import textwrap
from typing import NamedTuple

from tasc.errors import StoreError
from tasc.store.database import IS_ALIVE, POSTGRES, READ_FORMAT, Database, lock_number


class Step(NamedTuple):
    title: str
    on_both: tuple[str, ...] = ()
    then_on_postgres: tuple[str, ...] = ()
    then_on_sqlite: tuple[str, ...] = ()


_TASKS = Step(
    "Tasks, their log, and the sessions of nodes",
    on_both=(
        "CREATE TABLE tasc_format (version INTEGER NOT NULL)",
        "INSERT INTO tasc_format VALUES (1)",
        """CREATE TABLE tasc_record (
    namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (namespace, key))""",
        """CREATE TABLE tasc_log (
    namespace TEXT NOT NULL, rev BIGINT NOT NULL, written BIGINT NOT NULL,
    token TEXT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (namespace, rev))""",
        """CREATE TABLE tasc_session (
    namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
    cursor BIGINT NOT NULL, holds_lock BOOLEAN NOT NULL,
    PRIMARY KEY (namespace, id))""",
    ),
)

_OWN_SCHEDULES = Step("A task's records may hold a schedule of its own")

# Release 0.2 made these tables at their first use, so a store of format 1 or 2 may have some.
_HISTORIES_AND_JOBS = Step(
    "Run histories, rates, activity and durable jobs",
    on_both=(
        """CREATE TABLE IF NOT EXISTS tasc_run (
    namespace TEXT NOT NULL, task TEXT {bytewise} NOT NULL, failed INTEGER NOT NULL,
    number BIGINT NOT NULL, scheduler TEXT {bytewise} NOT NULL, position BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (namespace, task, failed, number))""",
        # Its condition is always true. It keeps the planner from using it to look up one task.
        """CREATE INDEX IF NOT EXISTS tasc_run_newest
    ON tasc_run (namespace, scheduler, failed, position) WHERE position >= 0""",
        """CREATE TABLE IF NOT EXISTS tasc_run_ended (
    namespace TEXT NOT NULL, task TEXT {bytewise} NOT NULL, ended DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (namespace, task))""",
        "CREATE INDEX IF NOT EXISTS tasc_run_oldest ON tasc_run_ended (namespace, ended)",
        """CREATE TABLE IF NOT EXISTS tasc_rate (
    namespace TEXT NOT NULL, scheduler TEXT NOT NULL, booked_until DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (namespace, scheduler))""",
        """CREATE TABLE IF NOT EXISTS tasc_activity (
    namespace TEXT NOT NULL, slot BIGINT NOT NULL, runs BIGINT NOT NULL,
    failures BIGINT NOT NULL, timed BIGINT NOT NULL, lateness DOUBLE PRECISION NOT NULL,
    waiting BIGINT NOT NULL, stored_waiting BIGINT NOT NULL,
    PRIMARY KEY (namespace, slot))""",
        """CREATE TABLE IF NOT EXISTS tasc_job_format (
    version INTEGER NOT NULL, oldest INTEGER NOT NULL)""",
        "INSERT INTO tasc_job_format SELECT 1, 1 WHERE NOT EXISTS (SELECT 1 FROM tasc_job_format)",
        """CREATE TABLE IF NOT EXISTS tasc_job (
    id {id} PRIMARY KEY, namespace TEXT NOT NULL, pool TEXT NOT NULL, handler TEXT,
    status TEXT NOT NULL, priority INTEGER NOT NULL, due DOUBLE PRECISION NOT NULL,
    first_due DOUBLE PRECISION NOT NULL, deadline DOUBLE PRECISION,
    claim INTEGER NOT NULL DEFAULT 0, owner TEXT, outcome TEXT, ended DOUBLE PRECISION,
    attempts INTEGER NOT NULL DEFAULT 0, error TEXT, own_attempts INTEGER, own_error TEXT,
    lost INTEGER NOT NULL DEFAULT 0, suspect INTEGER NOT NULL DEFAULT 0,
    grp {id}, on_error TEXT, undo INTEGER NOT NULL, doubt INTEGER NOT NULL DEFAULT 0,
    abandoned TEXT NOT NULL DEFAULT '', abandoned_until DOUBLE PRECISION, unknown INTEGER,
    reason TEXT, unsettled INTEGER, retention DOUBLE PRECISION, purge_at DOUBLE PRECISION,
    history TEXT NOT NULL, options TEXT, takes TEXT, args TEXT, result TEXT
) {vacuumed_eagerly}""",
        """CREATE TABLE IF NOT EXISTS tasc_job_edge (
    parent {id} NOT NULL, child {id} NOT NULL, must_succeed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (parent, child))""",
        """CREATE TABLE IF NOT EXISTS tasc_job_key (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL, job {id} NOT NULL,
    PRIMARY KEY (namespace, pool, key))""",
        """CREATE TABLE IF NOT EXISTS tasc_job_pool (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, paused INTEGER NOT NULL DEFAULT 0,
    cluster_size INTEGER, rate DOUBLE PRECISION, burst DOUBLE PRECISION,
    tokens DOUBLE PRECISION, filled DOUBLE PRECISION,
    keep DOUBLE PRECISION, retention DOUBLE PRECISION,
    PRIMARY KEY (namespace, pool))""",
        # All but `member`, `listed` and `ended` hold no job that is over, and so stay small.
        # A statement uses one only if it has the same condition, word for word.
        """CREATE INDEX IF NOT EXISTS tasc_job_ready
    ON tasc_job (namespace, pool, suspect, priority DESC, due, id) WHERE status = 'waiting'""",
        """CREATE INDEX IF NOT EXISTS tasc_job_timed ON tasc_job (namespace, due)
    WHERE (status = 'delayed' OR status = 'retrying' OR status = 'reschedule')""",
        """CREATE INDEX IF NOT EXISTS tasc_job_held ON tasc_job (namespace, pool, owner)
    WHERE status = 'doing'""",
        """CREATE INDEX IF NOT EXISTS tasc_job_blocked ON tasc_job (namespace, pool)
    WHERE status = 'blocked'""",
        """CREATE INDEX IF NOT EXISTS tasc_job_deadline ON tasc_job (namespace, deadline)
    WHERE deadline IS NOT NULL AND outcome IS NULL AND status <> 'doing'""",
        """CREATE INDEX IF NOT EXISTS tasc_job_unsettled ON tasc_job (namespace, unsettled)
    WHERE unsettled IS NOT NULL""",
        """CREATE INDEX IF NOT EXISTS tasc_job_member ON tasc_job (grp, status)
    WHERE grp IS NOT NULL""",
        """CREATE INDEX IF NOT EXISTS tasc_job_owed ON tasc_job (grp, id)
    WHERE undo > 0 AND status IN ('success', 'error', 'cancelled', 'undoing')
    AND (result IS NOT NULL OR (undo = 2 AND (doubt = 1 OR abandoned <> '')))""",
        """CREATE INDEX IF NOT EXISTS tasc_job_listed ON tasc_job (namespace, pool, status, id)
    WHERE status <> 'waiting' AND status <> 'doing' AND lost >= 0""",
        """CREATE INDEX IF NOT EXISTS tasc_job_ended ON tasc_job (namespace, purge_at)
    WHERE purge_at IS NOT NULL""",
        "CREATE INDEX IF NOT EXISTS tasc_job_edge_child ON tasc_job_edge (child, state)",
        "CREATE INDEX IF NOT EXISTS tasc_job_key_job ON tasc_job_key (job)",
    ),
    then_on_postgres=(
        # Its usual order of text does not keep a task's records together. The namespace is
        # collated too, so that a statement fits either this or the primary key. Given the choice,
        # and statistics from a nearly empty table, the planner walks the wrong one.
        """CREATE INDEX IF NOT EXISTS tasc_record_order
    ON tasc_record (namespace COLLATE "C", key COLLATE "C")""",
    ),
)

_KEYS_OF_FUNCTIONS = Step(
    "A key belongs to its function, a purge remembers failures, and a namespace has one clock",
    on_both=(
        # These shut out the nodes and clients of earlier releases that are still connected.
        "ALTER TABLE tasc_log RENAME COLUMN written TO bytes_written",
        "ALTER TABLE tasc_job RENAME COLUMN unsettled TO to_settle",
        "UPDATE tasc_job_format SET version = 4, oldest = 4",
        """CREATE TABLE tasc_job_unsuccessful (
    id {id} PRIMARY KEY, namespace TEXT NOT NULL, purged DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX tasc_job_unsuccessful_purged ON tasc_job_unsuccessful (namespace, purged)",
        "CREATE TABLE tasc_clock (namespace TEXT NOT NULL PRIMARY KEY, kind TEXT NOT NULL)",
        """INSERT INTO tasc_clock (namespace, kind)
    SELECT namespace, 'real' FROM tasc_log
    UNION SELECT namespace, 'real' FROM tasc_job
    UNION SELECT namespace, 'real' FROM tasc_job_pool""",
    ),
    then_on_postgres=(
        """ALTER TABLE tasc_job_key
    ADD COLUMN function TEXT NOT NULL DEFAULT '', ADD COLUMN module TEXT NOT NULL DEFAULT '',
    ADD COLUMN namesake TEXT NOT NULL DEFAULT ''""",
        """UPDATE tasc_job_key SET function = regexp_replace(handler, '^.*[.]', '')
    FROM tasc_job WHERE tasc_job.id = tasc_job_key.job AND handler IS NOT NULL""",
        """ALTER TABLE tasc_job_key DROP CONSTRAINT tasc_job_key_pkey,
    ADD PRIMARY KEY (namespace, pool, key, function, namesake)""",
    ),
    then_on_sqlite=(
        "ALTER TABLE tasc_job_key RENAME TO tasc_job_key_before",
        """CREATE TABLE tasc_job_key (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL,
    function TEXT NOT NULL DEFAULT '', module TEXT NOT NULL DEFAULT '',
    namesake TEXT NOT NULL DEFAULT '', PRIMARY KEY (namespace, pool, key, function, namesake))""",
        # The `rtrim` takes off every character but a dot, and so leaves all up to the last one.
        """INSERT INTO tasc_job_key (namespace, pool, key, job, function)
    SELECT k.namespace, k.pool, k.key, k.job,
        coalesce(substr(handler, length(rtrim(handler, replace(handler, '.', ''))) + 1), '')
    FROM tasc_job_key_before AS k LEFT JOIN tasc_job ON tasc_job.id = k.job""",
        "DROP TABLE tasc_job_key_before",
        "CREATE INDEX tasc_job_key_job ON tasc_job_key (job)",
    ),
)

_CATALOG = Step(
    "What each node declares",
    on_both=(
        # `kind` is scheduler, pool or function. A row counts while its session has not ended.
        """CREATE TABLE tasc_declared (
    namespace TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, session TEXT NOT NULL,
    withdrawn INTEGER NOT NULL DEFAULT 0, settings TEXT NOT NULL DEFAULT '',
    cluster_size INTEGER, rate DOUBLE PRECISION, burst DOUBLE PRECISION,
    PRIMARY KEY (namespace, kind, name, session))""",
        "ALTER TABLE tasc_job_pool DROP COLUMN cluster_size",
        "ALTER TABLE tasc_job_pool DROP COLUMN rate",
        "ALTER TABLE tasc_job_pool DROP COLUMN burst",
        # With the `|| ''`, a statement fits either this or `tasc_job_ready`, and never both.
        """CREATE INDEX tasc_job_by_function
    ON tasc_job (namespace, pool, suspect, handler, priority DESC, due, id)
    WHERE status || '' = 'waiting'""",
    ),
)

# A record's key was `scheduler TAB task TAB kind`, and a request's kind `request TICKET`.
_RECORDS = """(
        SELECT namespace || chr(9) || scheduler AS scheduler, version, value,
            namespace || chr(9) || scheduler || chr(9)
                || substr(rest, 1, strpos(rest, chr(9)) - 1) AS key,
            substr(rest, strpos(rest, chr(9)) + 1) AS kind
        FROM (
            SELECT namespace, version, value, substr(key, 1, strpos(key, chr(9)) - 1) AS scheduler,
                substr(key, strpos(key, chr(9)) + 1) AS rest
            FROM tasc_record) AS split
        WHERE strpos(rest, chr(9)) > 0) AS records"""

_TASKS_AS_ROWS = Step(
    "A task is a row, and each writer has its own events",
    on_both=(
        """CREATE TABLE tasc_task (
    key TEXT {bytewise} NOT NULL PRIMARY KEY, scheduler TEXT NOT NULL, edition BIGINT NOT NULL,
    status TEXT NOT NULL, owner TEXT NOT NULL DEFAULT '', claim BIGINT NOT NULL DEFAULT 0,
    wake BIGINT, plan TEXT NOT NULL DEFAULT '', planned DOUBLE PRECISION NOT NULL DEFAULT 0,
    failing INTEGER NOT NULL DEFAULT 0, roster TEXT NOT NULL, progress TEXT NOT NULL
) {updated_in_place}""",
        """CREATE TABLE tasc_request (
    key TEXT {bytewise} NOT NULL, ticket TEXT NOT NULL, place BIGINT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (key, ticket)
) {vacuumed_eagerly}""",
        # Each task is due to be looked at, and the first node with its scheduler sets it right.
        f"""INSERT INTO tasc_task (key, scheduler, edition, status, wake, failing, roster, progress)
    SELECT key, scheduler, 1125899906842624,
        CASE WHEN roster LIKE '%,"paused":true%' THEN 'paused'
            WHEN detached = 1 AND roster NOT LIKE '%,"declared":true%' THEN 'active'
            WHEN roster LIKE '%,"lingers":true%' THEN 'lingering' ELSE 'dormant' END,
        0, CASE WHEN progress LIKE '%,"is_failing":true_' THEN 1 ELSE 0 END, roster, progress
    FROM (
        SELECT key, scheduler, max(CASE kind WHEN 'roster' THEN value ELSE '' END) AS roster,
            max(CASE kind WHEN 'progress' THEN value ELSE '' END) AS progress,
            max(CASE WHEN value LIKE '%"detached":true%' THEN 1 ELSE 0 END) AS detached
        FROM {_RECORDS} GROUP BY key, scheduler) AS tasks""",
        f"""INSERT INTO tasc_request (key, ticket, place, body)
    SELECT key, substr(kind, 9), version, value FROM {_RECORDS} WHERE kind LIKE 'request %'""",
        """CREATE INDEX tasc_task_wake ON tasc_task (scheduler, wake)
    WHERE owner = '' AND wake IS NOT NULL""",
        "CREATE INDEX tasc_task_owned ON tasc_task (owner, wake) WHERE owner <> ''",
        "CREATE INDEX tasc_task_plan ON tasc_task (scheduler, plan, planned) WHERE plan <> ''",
        "CREATE INDEX tasc_task_status ON tasc_task (status, (key || ''))",
        "CREATE INDEX tasc_task_failing ON tasc_task ((key || '')) WHERE failing = 1",
        # These shut out the nodes and clients of earlier releases that are still connected.
        "DROP TABLE tasc_record",
        "DROP TABLE tasc_log",
        "DELETE FROM tasc_session",
        "ALTER TABLE tasc_session DROP COLUMN cursor",
        "ALTER TABLE tasc_session ADD COLUMN name TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE tasc_session ADD COLUMN lease DOUBLE PRECISION NOT NULL DEFAULT 1",
        "ALTER TABLE tasc_session ADD COLUMN started DOUBLE PRECISION NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN ended DOUBLE PRECISION",
        "ALTER TABLE tasc_session ADD COLUMN declared INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN caught_up DOUBLE PRECISION NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN turn BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN written BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN returned BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN failed BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE tasc_session ADD COLUMN last_slot BIGINT NOT NULL DEFAULT 0",
    ),
    # An event's number gives its runs their position, so the numbers go on from the history's.
    then_on_postgres=(
        """CREATE TABLE tasc_event (
    number BIGINT GENERATED ALWAYS AS IDENTITY, writer TEXT NOT NULL, turn BIGINT NOT NULL,
    written BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, token TEXT NOT NULL,
    changes TEXT NOT NULL, messages TEXT NOT NULL, PRIMARY KEY (writer, turn)
) {vacuumed_eagerly}""",
        """PERFORM setval(pg_get_serial_sequence('tasc_event', 'number'),
    (SELECT coalesce(max(position), 0) / 16777216 + 1 FROM tasc_run))""",
    ),
    then_on_sqlite=(
        """CREATE TABLE tasc_event (
    number INTEGER PRIMARY KEY AUTOINCREMENT, writer TEXT NOT NULL, turn BIGINT NOT NULL,
    written BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, token TEXT NOT NULL,
    changes TEXT NOT NULL, messages TEXT NOT NULL, UNIQUE (writer, turn))""",
        """INSERT INTO sqlite_sequence (name, seq)
    SELECT 'tasc_event', coalesce(max(position), 0) / 16777216 + 1 FROM tasc_run""",
    ),
)

# `box` is delayed, ready, parked (its task cannot take it now), dead or done. `due` is when a
# delayed one is ready, or when one that is done is purged. `arrives` is by its sender's clock, so
# it does not order messages; it says whether one came before its task's timer.
_MAIL_COLUMNS = """namespace TEXT NOT NULL, key TEXT {bytewise} NOT NULL, box TEXT NOT NULL,
    arrives BIGINT NOT NULL DEFAULT 0, due BIGINT, once TEXT, size INTEGER NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0, lost INTEGER NOT NULL DEFAULT 0, died BIGINT, error TEXT,
    task_id TEXT NOT NULL, body TEXT NOT NULL"""
_MAIL_INDEXES = (
    "CREATE INDEX tasc_mail_line ON tasc_mail (box, key, id) WHERE box <> 'done'",
    "CREATE INDEX tasc_mail_due ON tasc_mail (namespace, due) WHERE due IS NOT NULL",
    "CREATE UNIQUE INDEX tasc_mail_once ON tasc_mail (key, once) WHERE once IS NOT NULL",
)

_MAIL = Step(
    "Messages to tasks",
    then_on_postgres=(
        f"""CREATE TABLE tasc_mail (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, {_MAIL_COLUMNS}
) {{vacuumed_eagerly}}""",
        *_MAIL_INDEXES,
    ),
    then_on_sqlite=(
        f"CREATE TABLE tasc_mail (id INTEGER PRIMARY KEY AUTOINCREMENT, {_MAIL_COLUMNS})",
        *_MAIL_INDEXES,
    ),
)

_KNOCK_COLUMNS = """namespace TEXT NOT NULL, pool TEXT NOT NULL, part TEXT {bytewise} NOT NULL,
    taken INTEGER NOT NULL DEFAULT 0"""
_WANT_COLUMNS = """namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL,
    function TEXT NOT NULL, module TEXT NOT NULL, job {id} NOT NULL, predecessor {id},
    debounce DOUBLE PRECISION, taken INTEGER NOT NULL DEFAULT 0"""
_KNOCK_AND_WANT_INDEXES = (
    "CREATE INDEX tasc_job_knock_next ON tasc_job_knock (namespace, pool, taken, part)",
    "CREATE INDEX tasc_job_want_next ON tasc_job_want (namespace, taken, number)",
    """CREATE INDEX tasc_job_want_key ON tasc_job_want (key, namespace, pool, function, number)
    WHERE debounce IS NULL""",
)

_PARTITIONS = Step(
    "Partitions, debounce, progress, hooks, and keys that are granted after a caller's commit",
    on_both=(
        "ALTER TABLE tasc_job ADD COLUMN part TEXT {bytewise}",
        "ALTER TABLE tasc_job ADD COLUMN place BIGINT",
        "ALTER TABLE tasc_job ADD COLUMN same_as {id}",
        "ALTER TABLE tasc_job ADD COLUMN last_repeat {id}",
        "ALTER TABLE tasc_job ADD COLUMN waits_under INTEGER",
        "ALTER TABLE tasc_job ADD COLUMN short_error TEXT",
        "ALTER TABLE tasc_job ADD COLUMN progress TEXT",
        "ALTER TABLE tasc_job ADD COLUMN saves BIGINT",
        "ALTER TABLE tasc_job ADD COLUMN errors TEXT",
        "ALTER TABLE tasc_job ADD COLUMN on_failure TEXT",
        "ALTER TABLE tasc_job ADD COLUMN due_hook TEXT",
        "ALTER TABLE tasc_job ADD COLUMN earlier_attempts INTEGER",
        "ALTER TABLE tasc_job ADD COLUMN ahead INTEGER",
        "ALTER TABLE tasc_job ADD COLUMN given_up DOUBLE PRECISION",
        """UPDATE tasc_job SET given_up = ended
    WHERE status = 'undo_failed' AND handler IS NULL AND purge_at IS NOT NULL""",
        "ALTER TABLE tasc_declared ADD COLUMN partition_size INTEGER",
        """CREATE INDEX tasc_job_group ON tasc_job (namespace, pool, status, id)
    WHERE handler IS NULL""",
        """CREATE INDEX tasc_job_lingering ON tasc_job (namespace, owner)
    WHERE owner IS NOT NULL AND status <> 'doing'""",
        # With the `|| ''`, a statement fits either this or `tasc_job_timed`, and never both.
        """CREATE INDEX tasc_job_timed_by_pool ON tasc_job (namespace, pool, due)
    WHERE status || '' IN ('delayed', 'retrying', 'reschedule')""",
        """CREATE INDEX tasc_job_line ON tasc_job (namespace, pool, part, priority DESC, place, id)
    WHERE part IS NOT NULL AND status IN ('parked', 'queued', 'wanting')""",
        """CREATE INDEX tasc_job_seated ON tasc_job (namespace, pool, part)
    WHERE part IS NOT NULL AND ((outcome IS NOT NULL AND to_settle > 0)
    OR (outcome IS NULL AND status IN ('waiting', 'doing', 'retrying', 'reschedule')))""",
    ),
    then_on_postgres=(
        f"""CREATE TABLE tasc_job_knock (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, {_KNOCK_COLUMNS}
) {{vacuumed_eagerly}}""",
        f"""CREATE TABLE tasc_job_want (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, {_WANT_COLUMNS}
) {{vacuumed_eagerly}}""",
        *_KNOCK_AND_WANT_INDEXES,
    ),
    then_on_sqlite=(
        f"CREATE TABLE tasc_job_knock (number INTEGER PRIMARY KEY AUTOINCREMENT, {_KNOCK_COLUMNS})",
        f"CREATE TABLE tasc_job_want (number INTEGER PRIMARY KEY AUTOINCREMENT, {_WANT_COLUMNS})",
        *_KNOCK_AND_WANT_INDEXES,
    ),
)

STEPS = [
    _TASKS,
    _OWN_SCHEDULES,
    _HISTORIES_AND_JOBS,
    _KEYS_OF_FUNCTIONS,
    _CATALOG,
    _TASKS_AS_ROWS,
    _MAIL,
    _PARTITIONS,
]
ROWS_FORMAT = STEPS.index(_TASKS_AS_ROWS) + 1
RECORDED_NAME = """coalesce((SELECT value FROM tasc_record AS r
                WHERE r.namespace = tasc_session.namespace
                AND key = id || chr(9) || 'session'), id)"""
"""A node's name, before that format."""


def latest_format() -> int:
    return len(STEPS)


def read_format(database: Database) -> int:
    """It is 0 while there are no tables. Raises `StoreError` for that of a later release."""
    if not database.has_table("tasc_format"):
        return 0
    [(found,)] = database.read(READ_FORMAT, {})
    latest = latest_format()
    if found not in range(1, latest + 1):
        raise StoreError(
            f"{database.url} has format {found}, and this tasc reads up to format {latest}; "
            "upgrade tasc, or name another store"
        )
    return int(found)


def for_sqlite(found_format: int) -> list[str]:
    """The statements that a store of this format lacks. An empty one has format 0."""
    statements: list[str] = []
    for number, step in enumerate(STEPS[found_format:], found_format + 1):
        statements += [*step.on_both, *step.then_on_sqlite, _set_format(number)]
    return statements


_SCRIPT = """\
-- Brings a tasc store to format {latest}, from an empty database or from any earlier format.
-- It is one statement, so it takes effect whole or not at all. It may be applied again.
DO $$
DECLARE
    callers_path TEXT := current_setting('search_path');
    callers_patience TEXT := current_setting('lock_timeout');
    home TEXT;
    found_format INTEGER := 0;
    stray_table TEXT;
    live_node TEXT;
    earlier_tables OID[];
    wanted RECORD;
BEGIN
    -- Another may be migrating it, however long that takes.
    PERFORM set_config('lock_timeout', '0', TRUE);
    PERFORM pg_advisory_xact_lock({lock});
    PERFORM set_config('lock_timeout', callers_patience, TRUE);

    SELECT schemaname INTO home FROM pg_tables
    WHERE tablename = 'tasc_format' AND schemaname = ANY (current_schemas(FALSE))
    ORDER BY array_position(current_schemas(FALSE), schemaname) LIMIT 1;
    IF home IS NOT NULL THEN
        SELECT max(version) INTO found_format FROM tasc_format;
        IF found_format = {latest} THEN
            RETURN;
        ELSIF found_format > {latest} THEN
            RAISE object_in_use USING MESSAGE = format(
                'the store has format %s, which is from a later tasc', found_format);
        END IF;
        SELECT relname INTO stray_table FROM pg_class
        WHERE relname IN ('tasc_run', 'tasc_job') AND pg_table_is_visible(oid)
        AND relnamespace <> CAST(quote_ident(home) AS REGNAMESPACE);
        IF FOUND THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = format(
                '%s is not in the schema %s; move all tasc_ tables there', stray_table, home);
        END IF;
        PERFORM set_config('search_path', quote_ident(home), TRUE);

        -- No node can open a session between this look and the commit.
        LOCK TABLE tasc_session IN EXCLUSIVE MODE;
        IF found_format < {rows_format} THEN
            SELECT {recorded_name} INTO live_node FROM tasc_session WHERE {is_alive};
        ELSE
            SELECT name INTO live_node FROM tasc_session WHERE {is_alive};
        END IF;
        IF FOUND THEN
            RAISE object_in_use USING MESSAGE = format(
                'node %s of an older tasc is running; stop it, and apply this again', live_node);
        END IF;
    END IF;
    earlier_tables := ARRAY(SELECT oid FROM pg_class WHERE relname ~ '^tasc_');

{steps}

    -- Whoever could use the store can use its new tables.
    FOR wanted IN
        SELECT added.relname, rights.privilege_type,
            CASE rights.grantee WHEN 0 THEN 'PUBLIC'
                ELSE quote_ident(pg_get_userbyid(rights.grantee)) END AS grantee
        FROM pg_class AS model, pg_class AS added,
            aclexplode(coalesce(model.relacl, acldefault('r', model.relowner))) AS rights
        WHERE model.oid = to_regclass('tasc_session') AND found_format > 0
        AND added.relnamespace = model.relnamespace AND added.relkind = 'r'
        AND added.relname ~ '^tasc_' AND added.oid <> ALL (earlier_tables)
    LOOP
        EXECUTE format('GRANT %s ON %I TO %s',
            wanted.privilege_type, wanted.relname, wanted.grantee);
    END LOOP;
    PERFORM set_config('search_path', callers_path, TRUE);
END $$;"""


def script_for_postgres() -> str:
    """What a node sends, and what `tasc schema` prints."""
    steps = "\n\n".join(_for_postgres(number, step) for number, step in enumerate(STEPS, 1))
    return _SCRIPT.format(
        is_alive=IS_ALIVE.format_map(POSTGRES),
        latest=latest_format(),
        recorded_name=RECORDED_NAME,
        rows_format=ROWS_FORMAT,
        lock=lock_number("tasc "),  # Earlier releases made their tables under it too.
        steps=textwrap.indent(steps, "    "),
    )


def _for_postgres(number: int, step: Step) -> str:
    statements = [*step.on_both, *step.then_on_postgres, _set_format(number)]
    body = "".join(f"{each};\n" for each in statements).format_map(POSTGRES)
    heading = f"-- Step {number}. {step.title}."
    return f"{heading}\nIF found_format < {number} THEN\n{textwrap.indent(body, '    ')}END IF;"


def _set_format(number: int) -> str:
    return f"UPDATE tasc_format SET version = {number}"
