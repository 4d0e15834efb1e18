"""Storing new jobs. Each statement may be sent twice, and then changes nothing more.

`:keys`, `:jobs` and `:edges` are arrays of the rows in `tasc.durable.drafts`. A job or an edge
that comes with a key is stored only if that key was won.
"""

from tasc.durable.sql.phrases import NAMESPACE, of_pool
from tasc.store.phrases import NOW, among, each, real, text, uuid, whole

# A key lapses when its job has ended and is no longer retained. That of `once=` stays with its job.
KEY_HAS_LAPSED = f"""NOT EXISTS (SELECT 1 FROM tasc_job AS j WHERE j.id = job AND (
    j.ended IS NULL OR substr(tasc_job_key.key, 1, 5) = 'once '
    OR j.ended + coalesce(j.retention, {of_pool("retention", "j")}, 0) > {NOW}))"""
# A job that was queued by a bare name has no module, and may be that of any.
_IS_WANTED = f"""{NAMESPACE} AND pool = {text(0)} AND tasc_job_key.key = {text(1)}
    AND function = {text(2)} AND (module = {text(3)} OR module = '' OR {text(3)} = '')"""
_TO_FREE = f"""SELECT tasc_job_key.{{row_id}} FROM {each("keys")} CROSS JOIN tasc_job_key
    WHERE {_IS_WANTED} AND (job = {uuid(5)} OR {KEY_HAS_LAPSED})"""

FREE_KEYS = f"DELETE FROM tasc_job_key WHERE {{row_id}} {among(_TO_FREE)}"
# All who want a key try for the seat '', so that the primary key decides a race between two
# spellings of one function. Only a namesake from another module takes a seat of its own.
_FIRST_SEAT = f"""SELECT 1 FROM tasc_job_key WHERE {NAMESPACE} AND pool = {text(0)}
    AND tasc_job_key.key = {text(1)} AND function = {text(2)} AND seat = '' """
_SEAT = f"CASE WHEN {whole(6)} = 1 OR ({_FIRST_SEAT}) = 1 THEN {text(3)} ELSE '' END"
TAKE_KEYS = f"""INSERT INTO tasc_job_key (namespace, pool, key, function, module, job, seat)
    SELECT :namespace, {text(0)}, {text(1)}, {text(2)}, {text(3)}, {uuid(4)}, {_SEAT}
    FROM {each("keys")}
    WHERE (SELECT 1 FROM tasc_job_key WHERE {_IS_WANTED} LIMIT 1) IS NULL ON CONFLICT DO NOTHING"""
KEY_HOLDERS = f"""SELECT {text(4)}, coalesce(
    (SELECT CAST(job AS TEXT) FROM tasc_job_key WHERE job = {uuid(4)} LIMIT 1),
    (SELECT CAST(job AS TEXT) FROM tasc_job_key WHERE {_IS_WANTED} LIMIT 1))
    FROM {each("keys")}"""
NOTIFY = "SELECT {notify}"

_FIRST_DUE = f"coalesce({real(7)}, t.now + {real(6)}, t.now)"
_STATUS = f"coalesce({text(5)}, CASE WHEN {_FIRST_DUE} > t.now THEN 'delayed' ELSE 'waiting' END)"


def _if_won(keys: str) -> str:
    won = f"(SELECT 1 FROM {keys} WHERE job = {uuid(0)} LIMIT 1) = 1"
    return f"WHERE {text(0)} IS NULL OR {won} ON CONFLICT DO NOTHING"


def _add_jobs(keys: str) -> str:
    return f"""INSERT INTO tasc_job (
        id, namespace, pool, handler, status, history, first_due, due, args, priority, deadline,
        retention, options, takes, grp, on_error, undo, to_settle)
    SELECT {uuid(1)}, :namespace, {text(2)}, {text(3)}, {_STATUS}, {_STATUS} || t.stamp,
        {_FIRST_DUE}, {{greatest}}({_FIRST_DUE}, t.now), {text(4)}, coalesce({whole(8)}, 0),
        t.now + {real(9)}, {real(10)}, {text(11)}, {text(12)}, {uuid(13)}, {text(14)},
        coalesce({whole(15)}, 0), CASE WHEN {text(5)} IS NOT NULL THEN 1 END
    FROM (SELECT {NOW} AS now, '@' || {NOW} AS stamp LIMIT 1) AS t, {each("jobs")}
    {_if_won(keys)}"""


def _add_edges(keys: str) -> str:
    return f"""INSERT INTO tasc_job_edge SELECT {uuid(1)}, {uuid(2)}, {whole(3)}, 'open'
    FROM {each("edges")} {_if_won(keys)}"""


ADD_JOBS, ADD_EDGES = _add_jobs("tasc_job_key"), _add_edges("tasc_job_key")

ADD_JOBS_FIRST_TIME = ADD_JOBS.removesuffix("ON CONFLICT DO NOTHING")
"""It must not be sent twice, and spares PostgreSQL a second search for each id."""

ADD_AT_ONCE = f"""WITH won AS ({TAKE_KEYS} RETURNING job),
    jobs AS ({_add_jobs("won")}), edges AS ({_add_edges("won")})
    SELECT CASE WHEN CAST(:notifies AS INTEGER) = 1 THEN CAST({{notify}} AS TEXT) END"""
"""For a caller's connection to PostgreSQL. One statement is atomic even with no transaction."""
