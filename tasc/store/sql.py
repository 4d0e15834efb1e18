"""The SQL of both stores. `:name` is a parameter, and `{name}` a phrase of the dialect.

A log row's body is a JSON array of writes, each `[key, expected version, value, note]`. The
records are updated from that row, so the two cannot disagree.
"""

READ_FORMAT = "SELECT max(version) FROM tasc_format"

_NEWEST = "FROM tasc_log WHERE namespace = :namespace ORDER BY rev DESC LIMIT 1"
_THE_SESSION = "namespace = :namespace AND id = :session"

# Revisions come from the newest row, under the lock: a sequence would let a reader skip a row.
APPEND_IF_FENCE_HOLDS = f"""
    WITH entry (body) AS (SELECT CAST(:body AS TEXT))
    INSERT INTO tasc_log
    SELECT :namespace, coalesce((SELECT rev {_NEWEST}), 0) + 1,
        coalesce((SELECT bytes_written {_NEWEST}), 0) + :size, :token, body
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

# The store may have been migrated since this node connected.
OPEN = f"""
    INSERT INTO tasc_session SELECT :namespace, :session, {{now}} + :lease, :cursor, :locks
    WHERE ({READ_FORMAT}) = :format RETURNING id"""
CLOSE = f"DELETE FROM tasc_session WHERE {_THE_SESSION}"
RENEW = f"""
    UPDATE tasc_session SET expires = {{now}} + :lease, cursor = :cursor
    WHERE {_THE_SESSION} RETURNING id"""
PEERS = """
    SELECT id, expires <= {now}, holds_lock AND {lock_may_be_free}
    FROM tasc_session WHERE namespace = :namespace AND id <> :session"""

_NODE_NAME = """(SELECT value FROM tasc_record AS r
    WHERE r.namespace = tasc_session.namespace AND key = id || '\tsession')"""
SESSIONS = f"""
    SELECT id, {_NODE_NAME}, holds_lock AND {{lock_may_be_free}}
    FROM tasc_session WHERE expires > {{now}} AND namespace = :namespace"""

# A node that holds its lock may still be at work, however late it is with its lease.
IS_ALIVE = "CASE WHEN holds_lock THEN NOT {lock_is_free} ELSE expires > {now} END"
# It must work on every earlier format. Once the store has been migrated, no node is an older one.
OLDER_SESSIONS = f"""
    SELECT id, coalesce({_NODE_NAME}, id), expires, expires - {{now}}, holds_lock
    FROM tasc_session WHERE {IS_ALIVE} AND ({READ_FORMAT}) < :format ORDER BY 2"""
LIVE_NAMESPACES = f"SELECT DISTINCT namespace FROM tasc_session WHERE {IS_ALIVE}"

READ_CLOCK = "SELECT kind FROM tasc_clock WHERE namespace = :namespace"
SET_CLOCK_IF_FIRST = "INSERT INTO tasc_clock VALUES (:namespace, :kind) ON CONFLICT DO NOTHING"
SET_CLOCK = """INSERT INTO tasc_clock VALUES (:namespace, :kind)
    ON CONFLICT (namespace) DO UPDATE SET kind = :kind"""

READ_RANGE = """
    SELECT key, version, value FROM tasc_record WHERE namespace {bytewise} = :namespace
    AND key {bytewise} >= :first AND key {bytewise} < :end ORDER BY key {bytewise} LIMIT :most"""

TRIM = f"""
    DELETE FROM tasc_log WHERE namespace = :namespace AND rev < (
        SELECT rev FROM tasc_log WHERE namespace = :namespace
        AND bytes_written >= (SELECT bytes_written {_NEWEST}) - :most_kept
        AND (bytes_written >= (SELECT bytes_written {_NEWEST}) - :least_kept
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
