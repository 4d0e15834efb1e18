"""The SQL of both stores. `:name` is a parameter, and `{name}` a phrase of the dialect.

A log row's body is a JSON array of writes, each `[key, expected version, value, note]`. The
records are updated from that row, so the two cannot disagree.
"""

FORMAT = 2
"""The latest. A store has format 1 until a task in it gets a schedule of its own."""

CREATE = (
    "CREATE TABLE IF NOT EXISTS tasc_format (version INTEGER NOT NULL)",
    """CREATE TABLE IF NOT EXISTS tasc_record (
        namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (namespace, key))""",
    """CREATE TABLE IF NOT EXISTS tasc_log (
        namespace TEXT NOT NULL, rev BIGINT NOT NULL, written BIGINT NOT NULL,
        token TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (namespace, rev))""",
    """CREATE TABLE IF NOT EXISTS tasc_session (
        namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
        cursor BIGINT NOT NULL, holds_lock BOOLEAN NOT NULL,
        PRIMARY KEY (namespace, id))""",
    "INSERT INTO tasc_format SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM tasc_format)",
)
READ_FORMAT = "SELECT max(version) FROM tasc_format"

_NEWEST = "FROM tasc_log WHERE namespace = :namespace ORDER BY rev DESC LIMIT 1"
# The id of a session starts with the latest format that its node reads, and a dot.
_OF_FORMAT_1 = "id NOT LIKE '_.%'"
_THE_SESSION = "namespace = :namespace AND id = :session"

# Revisions come from the newest row, under the lock: a sequence would let a reader skip a row.
APPEND_IF_FENCE_HOLDS = f"""
    WITH entry (body) AS (SELECT CAST(:body AS TEXT))
    INSERT INTO tasc_log
    SELECT :namespace, coalesce((SELECT rev {_NEWEST}), 0) + 1,
        coalesce((SELECT written {_NEWEST}), 0) + :size, :token, body
    FROM entry WHERE (:session = '' OR EXISTS (SELECT 1 FROM tasc_session WHERE {_THE_SESSION}))
    AND NOT EXISTS (
    SELECT 1 FROM {{each_write}} AS w WHERE CAST(w.value ->> 1 AS BIGINT) <> coalesce(
        (SELECT version FROM tasc_record WHERE namespace = :namespace AND key = w.value ->> 0), 0))
    RETURNING rev"""

_APPENDED = f"""
    FROM (SELECT rev, token, body {_NEWEST}) AS newest, {{each_write}} AS w WHERE token = :token"""
PUT = f"""
    INSERT INTO tasc_record SELECT :namespace, w.value ->> 0, rev, w.value ->> 2
    {_APPENDED} AND w.value ->> 2 IS NOT NULL
    ON CONFLICT (namespace, key) DO UPDATE SET version = excluded.version, value = excluded.value"""
# One lookup for each key. Given a list of keys, PostgreSQL may walk a namespace it thinks small.
DELETE = f"""
    DELETE FROM tasc_record WHERE {{row_id}} {{among}} SELECT (
        SELECT {{row_id}} FROM tasc_record WHERE namespace = :namespace AND key = w.value ->> 0)
    {_APPENDED} AND w.value ->> 2 IS NULL))"""

OPEN = "INSERT INTO tasc_session VALUES (:namespace, :session, {now} + :lease, :cursor, :locks)"
CLOSE = f"DELETE FROM tasc_session WHERE {_THE_SESSION}"
RENEW = f"""
    UPDATE tasc_session SET expires = {{now}} + :lease, cursor = :cursor
    WHERE {_THE_SESSION} RETURNING id"""
# A node of format 1 may have opened its session just as the format was raised.
PEERS = f"""
    SELECT id, expires <= {{now}}, holds_lock AND {{lock_may_be_free}},
        {_OF_FORMAT_1} AND ({READ_FORMAT}) > 1
    FROM tasc_session WHERE namespace = :namespace AND id <> :session"""

_NAME = """(SELECT value FROM tasc_record AS r
    WHERE r.namespace = tasc_session.namespace AND key = id || :suffix)"""
_LEASED = f"SELECT id, {_NAME}, holds_lock AND {{lock_may_be_free}} FROM tasc_session"
_LEASED += " WHERE expires > {now}"
SESSIONS = f"{_LEASED} AND namespace = :namespace"
SESSIONS_OF_FORMAT_1 = f"{_LEASED} AND {_OF_FORMAT_1}"
RAISE_FORMAT = "UPDATE tasc_format SET version = 2 WHERE version < 2"

READ_RANGE = """
    SELECT key, version, value FROM tasc_record WHERE namespace {bytewise} = :namespace
    AND key {bytewise} >= :first AND key {bytewise} < :end ORDER BY key {bytewise} LIMIT :most"""

TRIM = f"""
    DELETE FROM tasc_log WHERE namespace = :namespace AND rev < (
        SELECT rev FROM tasc_log WHERE namespace = :namespace
        AND written >= (SELECT written {_NEWEST}) - :most_kept
        AND (written >= (SELECT written {_NEWEST}) - :least_kept
            OR rev >= (SELECT min(cursor) FROM tasc_session WHERE namespace = :namespace))
        ORDER BY rev LIMIT 1)"""

# One statement, and so one snapshot.
READ = f"""
    SELECT key, version, value FROM tasc_record WHERE namespace = :namespace
    UNION ALL SELECT * FROM (SELECT CAST(NULL AS TEXT), rev, token {_NEWEST}) AS newest
    ORDER BY 2"""
FIND_COMMIT = """SELECT rev FROM tasc_log WHERE namespace = :namespace AND token = :token
    ORDER BY rev DESC LIMIT 1"""
TAIL = """
    SELECT rev, token, CASE WHEN rev > :cursor THEN body END FROM tasc_log
    WHERE namespace = :namespace AND rev >= :cursor ORDER BY rev LIMIT :most + 1"""
