"""The runs in a store. They are written with the commit of their task, by `Store.commit`."""

from collections.abc import Sequence

import msgspec

from tasc.store import runs
from tasc.store.database import Database, Lock, Statement, Values
from tasc.values.codec import to_text

KEEP_ENDED_SECONDS = 7 * 86400
PURGE_BATCH = 500


class NewRun(msgspec.Struct, frozen=True, gc=False):
    task: str
    """The start of its records' keys."""
    is_failure: bool
    keep: int
    body: str


def adding(new: Sequence[NewRun], ended: Sequence[str], values: Values) -> list[Statement]:
    """What follows a commit's own statements. `ended` are the tasks that it erases."""
    statements: list[Statement] = []
    if new:
        counts: dict[tuple[str, int, int], int] = {}
        rows = []
        for position, run in enumerate(new):
            task, failed = run.task, +run.is_failure
            counts[line] = count = counts.get(line := (task, failed, run.keep), 0) + 1
            rows.append((task, failed, count, task.partition("\t")[0], position, run.body))
        statements.append((runs.ADD, {**values, "runs": to_text(rows)}))
        statements.append((runs.TRIM, {**values, "kept": to_text([*counts])}))
    if ended:
        statements.append((runs.NOTE_ENDED, {**values, "ended": to_text([[t] for t in ended])}))
    return statements


def purge(database: Database, values: Values, lock: Lock) -> bool:
    """Drop some histories of tasks that ended a week ago. Says whether there were any."""
    values = {**values, "keep": KEEP_ENDED_SECONDS, "most": PURGE_BATCH}
    if has_some := bool(database.read(runs.ANY_EXPIRED, values)):
        database.write([(each, values) for each in runs.PURGE], lock)
    return has_some


def newest(
    database: Database, namespace: str, key: str, limit: int, failed: bool
) -> list[tuple[int, str, str]]:
    """The position, task and body of the last runs of a task, or of a scheduler."""
    statement = runs.OF_TASK if "\t" in key else runs.OF_SCHEDULER
    values = {"namespace": namespace, "key": key, "most": limit}
    reads = [(statement, values | {"failed": kind}) for kind in range(failed, 2)]
    return sorted((row for rows in database.write(reads, None) for row in rows), reverse=True)[
        :limit
    ]


def schedulers(database: Database, namespace: str) -> list[str]:
    found = [""]
    while rows := database.read(runs.NEXT_SCHEDULER, {"namespace": namespace, "after": found[-1]}):
        found.append(rows[0][0])
    return found[1:]
