"""The commands on a runtime's jobs, be they in memory or stored."""

import contextlib
from collections import Counter
from typing import Any, cast

from supervisors.lowlevel import format_traceback, safe_repr
from tasc.admin import stored_jobs
from tasc.admin.pools import in_memory
from tasc.admin.stored_jobs import MAX_JOBS
from tasc.admin.words import Reply, as_arguments, iso_time, job_row, read_id, unquoted, value_fields
from tasc.durable.rows import read_job_id
from tasc.engine.engine import Engine
from tasc.errors import TascError, UnknownJob, shortened
from tasc.jobs.job import Job, record_of
from tasc.jobs.lifecycle import ENDS, QUEUED, SUCCESS
from tasc.jobs.record import JobRecord, summary_of


def jobs(engine: Engine, name: str) -> Reply:
    pools = [engine.pool(unquoted(name).removeprefix("pools/"))] if name else engine.pools.values()
    records, counts, ages, paused = [], Counter[str](), [], []
    for pool in list(pools):
        records += [(record, pool.spec.name) for record in pool.summaries(MAX_JOBS)]
        by_status, age, is_paused = pool.counts()
        counts.update({status: n for status, n in by_status.items() if status is not QUEUED})
        ages += [] if age is None else [round(age, 3)]
        paused += [pool.spec.name] * is_paused
    records.sort(key=lambda pair: (pair[0].status in ENDS, pair[0].error is None, -pair[0].at))
    shown = sorted(records[:MAX_JOBS], key=lambda pair: (isinstance(pair[0].id, str), pair[0].id))
    rows = [job_row(pool, record) for record, pool in shown]
    oldest = max(ages, default=None)
    return {"jobs": rows, "counts": dict(+counts), "oldest_waiting": oldest, "paused": paused}


def job(engine: Engine, text: str) -> Reply:
    if _is_stored(engine, text):
        return stored_jobs.show(engine.stored().jobs, _id_in(text))
    if (found := _in_memory(engine, text)) is not None:
        record = cast(JobRecord, record_of(found[1]))
        return job_row(found[0], summary_of(record)) | _details(found[1])
    if type(id := read_id(_id_in(text))) is int:  # Of one that has ended, only a summary is left.
        for row in in_memory(engine, None, None, 1, id + 1)["jobs"]:
            if row["id"] == id:
                return dict(row)
    raise TascError(f"there is no job {safe_repr(text)}; `jobs` lists their ids")


def retry(engine: Engine, text: str) -> Reply:
    if not _is_stored(engine, text):
        raise TascError(f"{safe_repr(text)} is no durable job's id, and only those are retried")
    return stored_jobs.retry(engine.stored().jobs, _id_in(text))


def cancel(engine: Engine, text: str) -> Reply:
    if _is_stored(engine, text):
        return stored_jobs.cancel(engine.stored().jobs, _id_in(text))
    if (found := _in_memory(engine, text)) is None:
        raise TascError(f"there is no unfinished job {safe_repr(text)}; `jobs` lists their ids")
    if not (job := found[1]).abort():
        raise TascError(f"{job} has already ended: {job.status}")
    return {"job": job.id, "done": f"cancelled {job}"}


def _id_in(text: str) -> str:
    return text.rpartition("/")[2]


def _is_stored(engine: Engine, text: str) -> bool:
    return engine.cluster is not None and read_job_id(_id_in(text)) is not None


def _in_memory(engine: Engine, text: str) -> tuple[str, Job[Any]] | None:
    id = read_id(_id_in(text))
    for pool in list(engine.pools.values()) if type(id) is int else ():
        with contextlib.suppress(UnknownJob):
            if not pool.spec.settings.durable:
                return pool.spec.name, pool.pool.job(id)
    return None


def _details(job: Job[Any]) -> Reply:
    reply: Reply = {
        "history": [[step.status, iso_time(step.at.timestamp())] for step in job.history]
    }
    record = cast(JobRecord, record_of(job))  # Unlike the handle, it counts no error as read.
    work = record.work  # Read once, since the job lets go of it as it ends.
    args, kwargs = (as_arguments(work[1], work[0]), work[2]) if work else (None, None)
    for name, value in (("args", args), ("kwargs", kwargs)):
        reply |= value_fields(name, value) if value else {}
    if record.ended_as is SUCCESS:
        reply |= value_fields("result", record.result)
    elif record.error is not None:
        reply["traceback"] = shortened(format_traceback(record.error))
    return reply
