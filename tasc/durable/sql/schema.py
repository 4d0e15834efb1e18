"""The job tables. They stand beside the tasks' tables, which they leave as they are.

A row of `tasc_job` with no handler is a group, whose `grp` is its own id and whose status is `open`
until it undoes or ends. An undo takes its member's row through `waiting` and `doing` again.

| column | meaning |
|---|---|
| `claim` | Rises whenever an attempt starts or ends. An outcome counts only under its own claim. |
| `owner` | The session that runs the attempt. |
| `deadline` | When a job is cancelled, or when a group stops waiting for abandoned attempts. |
| `outcome`, `ended` | How and when the job itself ended. An undo changes neither. |
| `attempts`, `error` | Of the job, and then of its undo, which moves the former to `own_…`. |
| `lost`, `suspect` | Attempts lost with their node, and whether the job may be what kills nodes. |
| `undo` | 0 if it has none, 1 if its undo needs a result, and 2 if it has `undo_unknown`. |
| `doubt` | 1 if an attempt that gave no result may have had its effect. |
| `abandoned` | The claims of attempts that were cut off and may still run, each as ` 7;`. |
| `unknown` | 1 if its group ended without knowing whether it had its effect. |
| `reason` | Why a job was cancelled. Of a group, the member that failed first. |
| `unsettled` | Its dependants or its group have yet to hear of it: see `settling`. |
| `takes` | The arguments that stand for the results of other jobs. |
| `history` | Each status and its time, as in `waiting@1735689600.5 doing@1735689601`. |
"""

from tasc.durable.sql.phrases import HAS_DEADLINE, LISTED, OWES_UNDO, TIMED

FORMAT = 1

_TABLES = (
    "tasc_job_format (version INTEGER NOT NULL, oldest INTEGER NOT NULL)",
    """tasc_job (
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
    """tasc_job_edge (
    parent {id} NOT NULL, child {id} NOT NULL, must_succeed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (parent, child)
)""",
    """tasc_job_key (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL, job {id} NOT NULL,
    PRIMARY KEY (namespace, pool, key)
)""",
    """tasc_job_pool (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, paused INTEGER NOT NULL DEFAULT 0,
    cluster_size INTEGER, rate DOUBLE PRECISION, burst DOUBLE PRECISION,
    tokens DOUBLE PRECISION, filled DOUBLE PRECISION,
    keep DOUBLE PRECISION, retention DOUBLE PRECISION,
    PRIMARY KEY (namespace, pool)
)""",
)
# All but `ended`, `listed` and `member` hold no job that is over, and so stay small.
_INDEXES = {
    "ready": "(namespace, pool, suspect, priority DESC, due, id) WHERE status = 'waiting'",
    "timed": f"(namespace, due) WHERE {TIMED}",
    "held": "(namespace, pool, owner) WHERE status = 'doing'",
    "blocked": "(namespace, pool) WHERE status = 'blocked'",
    "deadline": f"(namespace, deadline) WHERE {HAS_DEADLINE}",
    "unsettled": "(namespace, unsettled) WHERE unsettled IS NOT NULL",
    "member": "(grp, status) WHERE grp IS NOT NULL",
    "owed": f"(grp, id) WHERE {OWES_UNDO}",
    "listed": f"(namespace, pool, status, id) WHERE {LISTED}",
    "ended": "(namespace, purge_at) WHERE purge_at IS NOT NULL",
}

CREATE = (
    *(f"CREATE TABLE IF NOT EXISTS {table}" for table in _TABLES),
    *(
        f"CREATE INDEX IF NOT EXISTS tasc_job_{name} ON tasc_job {columns}"
        for name, columns in _INDEXES.items()
    ),
    "CREATE INDEX IF NOT EXISTS tasc_job_edge_child ON tasc_job_edge (child, state)",
    "CREATE INDEX IF NOT EXISTS tasc_job_key_job ON tasc_job_key (job)",
    f"INSERT INTO tasc_job_format SELECT {FORMAT}, {FORMAT} "
    "WHERE NOT EXISTS (SELECT 1 FROM tasc_job_format)",
)
READ_OLDEST_FORMAT = "SELECT max(oldest) FROM tasc_job_format"
"""The oldest version of the format whose code may still use these tables."""
