"""Reading jobs and groups. The columns are those of `tasc.durable.rows.JobRow`."""

import functools

from tasc.durable.sql.phrases import NAMESPACE, PENDING, POOL, THE_JOB, TIMED
from tasc.jobs.lifecycle import JobStatus
from tasc.store.phrases import NOW, each, text, uuid

_SHOWN = f"""CASE WHEN status = 'open' THEN 'doing'
    WHEN outcome IS NOT NULL AND status IN ({PENDING}, 'doing') THEN 'undoing' ELSE status END"""
_GROUP_OUTCOME = "(SELECT outcome FROM tasc_job AS g WHERE g.id = tasc_job.grp)"
_VERSION = f"status || length(history) || coalesce({_GROUP_OUTCOME}, '')"
_COLUMNS = f"""CAST(tasc_job.id AS TEXT), {_VERSION}, pool, handler, {_SHOWN}, outcome,
    coalesce(own_attempts, attempts), CASE WHEN own_attempts IS NULL THEN error ELSE own_error END,
    CASE WHEN own_attempts IS NOT NULL THEN error END, reason, history, CAST(grp AS TEXT), undo,
    tasc_job.unknown, lost, due, options, {_GROUP_OUTCOME}"""
_IN_FULL = f"{_COLUMNS}, args, takes, result"

JOB = f"SELECT {_IN_FULL} FROM tasc_job WHERE {THE_JOB}"
MEMBERS = f"""SELECT {_IN_FULL} FROM tasc_job
    WHERE grp = CAST(:id AS {{id}}) AND handler IS NOT NULL ORDER BY tasc_job.id"""
BY_KEY = f"""SELECT {_IN_FULL} FROM tasc_job
    WHERE id = (SELECT job FROM tasc_job_key WHERE {POOL} AND key = :key)"""
CHANGED = f"""SELECT {text(0)}, {_IN_FULL}
    FROM {each("rows")} LEFT JOIN tasc_job ON tasc_job.id = {uuid(0)}
    WHERE coalesce({_VERSION}, '') <> {text(1)}"""
"""Of rows `[id, version]`, those that have changed. A job that is missing has the version ''."""

_UNFINISHED = ("status = 'waiting'", "status = 'doing'", "status = 'blocked'", TIMED)
COUNTS = " UNION ALL ".join(
    f"SELECT status, count(*), {NOW} - min(due) FROM tasc_job WHERE {POOL} AND {each} GROUP BY 1"
    for each in _UNFINISHED
)
POOLS = " UNION ".join(
    f"SELECT DISTINCT pool FROM {rows} AND {NAMESPACE}"
    for rows in ("tasc_job_pool WHERE TRUE", *(f"tasc_job WHERE {each}" for each in _UNFINISHED))
)
IS_PAUSED = f"SELECT 1 FROM tasc_job_pool WHERE {POOL} AND paused = 1"


@functools.cache
def listing(has_pool: bool, status: JobStatus | None, is_overview: bool) -> str:
    """A page beyond `:start`. An overview goes back in time, with groups and without values."""
    conditions = [POOL if has_pool else NAMESPACE]
    if status is not None:
        conditions.append(f"{_SHOWN} = '{status}'")
    if status not in (None, "undoing") and not (is_overview and status == "doing"):
        conditions.append(f"status = '{status}'")  # So that an index can serve.
    elif status == "doing":  # That of a group is `open`.
        conditions.append("(status = 'doing' OR (grp IS NOT NULL AND status = 'open'))")
    if is_overview:
        columns, page = _COLUMNS, "id < CAST(:start AS {id}) ORDER BY tasc_job.id DESC"
    else:
        columns = _IN_FULL
        page = "handler IS NOT NULL AND id > CAST(:start AS {id}) ORDER BY tasc_job.id"
    return f"SELECT {columns} FROM tasc_job WHERE {' AND '.join([*conditions, page])} LIMIT :limit"
