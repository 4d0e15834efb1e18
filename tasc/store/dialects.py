"""The phrases in which the two databases differ. `among` opens two brackets."""

import hashlib

SESSION_LOCK = "hashtextextended('tasc ' || {}, 0)"
_LOCK_IS_FREE = f"pg_try_advisory_xact_lock_shared({SESSION_LOCK.format('id')})"

POSTGRES = {
    "each_write": "jsonb_array_elements(CAST(body AS JSONB))",
    "each": "jsonb_array_elements",
    "json": "JSONB",
    "id": "UUID",
    "bytewise": 'COLLATE "C"',
    "usual_order": 'COLLATE "default"',
    "row_id": "ctid",
    "among": "= ANY (ARRAY(",
    "now": "extract(epoch FROM clock_timestamp())",
    "began": "date_part('epoch', statement_timestamp())",
    "least": "least",
    "greatest": "greatest",
    "floor": "floor",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "has_table": "to_regclass(:table) IS NOT NULL",
    "lock_may_be_free": _LOCK_IS_FREE,
    "lock_is_free": _LOCK_IS_FREE,
    "notify": "pg_notify(:channel, :namespace)",
    "vacuumed_eagerly": (
        "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, "
        "autovacuum_vacuum_cost_delay = 0)"
    ),
}
SQLITE = {
    "each_write": "json_each(body)",
    "each": "json_each",
    "json": "TEXT",
    "id": "TEXT",
    "bytewise": "",
    "usual_order": "",
    "row_id": "rowid",
    "among": "IN (SELECT * FROM (",
    "now": "(julianday('now') - 2440587.5) * 86400",
    "began": "(julianday('now') - 2440587.5) * 86400",
    "least": "min",
    "greatest": "max",
    "floor": "",  # Its cast to an integer rounds down by itself.
    "skip_locked": "",
    "has_table": "EXISTS (SELECT 1 FROM sqlite_schema WHERE name = :table)",
    "lock_may_be_free": "TRUE",
    "lock_is_free": "has_lost_its_lock(id)",  # Each connection defines it.
    "notify": "NULL",
    "vacuumed_eagerly": "",
}


def lock_number(name: str) -> int:
    """PostgreSQL's advisory locks have numbers."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
