"""A trigger that notes each move of a job as it is committed, and a checker of those moves."""

from collections import Counter

from tasc.durable.client_sql import SHOWN_AS
from tasc.jobs.lifecycle import MOVES

_TABLE = """CREATE TABLE moves (number {}, job TEXT, before TEXT, after TEXT, was_over BOOLEAN,
    running INTEGER, at DOUBLE PRECISION)"""
_NOTE = """INSERT INTO moves (job, before, after, was_over, running, at) VALUES (
    new.id, old.status, new.status, old.outcome IS NOT NULL,
    (SELECT count(*) FROM tasc_job WHERE status = 'doing'), (SELECT filled FROM tasc_job_pool));"""
_WHEN = "CREATE TRIGGER note AFTER UPDATE OF status ON tasc_job FOR EACH ROW"
_WHEN += " WHEN (new.handler IS NOT NULL)"
OWN_ENDS = ("success", "error", "cancelled")


def install(sql, is_postgres):
    if is_postgres:
        sql(_TABLE.format("BIGSERIAL"))
        body = f"BEGIN {_NOTE} RETURN NULL; END"
        sql(f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        sql(f"{_WHEN} EXECUTE FUNCTION note()")
    else:
        sql(_TABLE.format("INTEGER PRIMARY KEY"))
        sql(f"{_WHEN} BEGIN {_NOTE} END")


def turns(sql, jobs):
    """The ids of these jobs, once for each unbroken stretch of moves from their first start on."""
    moves = sql("SELECT job, after FROM moves ORDER BY number")
    started, stretches = set(), []
    for job, after in moves:
        if after == "doing" and job in jobs:
            started.add(job)
        if job in started and stretches[-1:] != [job]:
            stretches.append(job)
    return stretches


def violations(sql, cluster_size=None, rate=None, burst=None):
    moves = sql("SELECT job, before, after, was_over, running, at FROM moves ORDER BY number")
    outcomes = Counter(job for job, _, after, *_ in moves if after in OWN_ENDS)
    found = [f"{job} has {count} outcomes" for job, count in outcomes.items() if count > 1]
    tokens, filled = burst, None
    for job, before, after, was_over, running, at in moves:
        # The row of an undo goes from its job's end to `waiting`, and from `doing` to its own.
        is_undo = was_over and (after == "waiting" or (before == "doing" and "undo" in after))
        before, after = (SHOWN_AS.get(each, each) for each in (before, after))
        is_seen = before != after or before not in ("waiting", "delayed")  # A seat, or a repeat.
        if is_seen and not is_undo and after not in MOVES[before]:
            found.append(f"{job} went from {before} to {after}")
        if after == "doing" and cluster_size is not None and running > cluster_size:
            found.append(f"{running} jobs ran at once")
        if after == "doing" and rate is not None:
            tokens, filled = min(burst, tokens + (at - (filled or at)) * rate) - 1, at
            found += [f"{job} started too soon"] * (tokens < -0.01)
    return found
