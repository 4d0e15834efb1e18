"""The statements that give the seats of partitions to stored jobs.

`tasc.jobs.partitions` explains seats. A ready job with none has the status `parked`, so a claim
never has to pass over it.

A row of `tasc_job_knock` says that a partition needs a look. Queueing adds one for each partition,
and so updates and locks nothing. Whatever else readies a job or frees a seat sets the job's
`to_settle` to 0, which a node turns into a knock. A success needs neither: the turn that reports it
looks at its partition. Each of these turns has the namespace's lock to itself.
"""

from tasc.durable.client_sql import IN_LINE, SEATED
from tasc.durable.node_sql import BATCH, OPEN_SESSIONS
from tasc.store.database import NOW

_IN_POOL = "namespace = :namespace AND pool = :pool"
_SIZE = f"""(
    SELECT coalesce(min(partition_size), 1) FROM tasc_declared
    WHERE namespace = :namespace AND kind = 'pool' AND name = :pool
    AND session || '' = ANY (ARRAY({OPEN_SESSIONS})))"""
# It is later than now only if the clock has not moved since the last job was seated.
_BACK_OF_THE_POOL = f"""coalesce((
    SELECT due FROM tasc_job WHERE {_IN_POOL} AND status = 'waiting' AND suspect = 0
    AND priority = 0 AND due >= {NOW} ORDER BY due DESC LIMIT 1), {NOW})"""

KNOCK_FOR_MARKED = (
    """INSERT INTO tasc_job_knock (namespace, pool, part)
    SELECT DISTINCT namespace, pool, part FROM tasc_job
    WHERE namespace = :namespace AND to_settle = 0""",
    "UPDATE tasc_job SET to_settle = NULL WHERE namespace = :namespace AND to_settle = 0",
)

# From where the last turn stopped, so that one partition's many knocks hold up no other's.
TAKE_KNOCKS = f"""
    UPDATE tasc_job_knock SET taken = 1 WHERE number = ANY (ARRAY(
        SELECT number FROM tasc_job_knock WHERE {_IN_POOL} AND taken = 0 AND part > :after
        ORDER BY part LIMIT {BATCH}))
    RETURNING part"""

# The partitions of the taken knocks and of `:rows`. The `LIMIT` has each counted only once.
_KNOCKED = f"""
    SELECT part, (SELECT count(*) FROM tasc_job
        WHERE {_IN_POOL} AND part = named.part AND {SEATED}) AS seated
    FROM (
        SELECT part FROM tasc_job_knock WHERE {_IN_POOL} AND taken = 1
        UNION SELECT w.value ->> 0
        FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) AS w
    ) AS named LIMIT 2147483647"""

# No job passes one that has yet to be admitted, which may turn out to be ready.
SEAT = f"""
    UPDATE tasc_job SET status = 'waiting', due = {_BACK_OF_THE_POOL} + given.seat * 0.000001
    FROM (
        SELECT m.id AS job, knocked.seated + row_number() OVER in_order AS seat,
            min(CASE WHEN m.status = 'parked' THEN 1 ELSE 0 END) OVER in_order AS is_next
        FROM ({_KNOCKED}) AS knocked CROSS JOIN tasc_job AS m
        WHERE knocked.seated < {_SIZE} AND m.id = ANY (ARRAY(
            SELECT id FROM tasc_job WHERE {_IN_POOL} AND part = knocked.part AND {IN_LINE}
            ORDER BY priority DESC, place, id LIMIT {_SIZE}))
        WINDOW in_order AS (PARTITION BY m.part ORDER BY m.priority DESC, m.place, m.id)) AS given
    WHERE tasc_job.id = given.job AND given.seat <= {_SIZE} AND given.is_next = 1
    AND status || '' = 'parked'"""

DROP_KNOCKS = f"DELETE FROM tasc_job_knock WHERE {_IN_POOL} AND taken = 1"
