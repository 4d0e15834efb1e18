"""The commands that change nothing. Each returns plain JSON values."""

import dataclasses
import math
from typing import Any, cast

from supervisors import Node
from supervisors.lowlevel import (
    format_traceback,
    last_crash_of,
    one_line,
    safe_repr,
    snapshot_of,
    summary,
)
from tasc.admin.census import live_row, tasks_reply
from tasc.admin.sources import Source, Target, above_tasks, now_of, path_of, resolve, store_of
from tasc.admin.words import (
    ROOT,
    Reply,
    as_arguments,
    iso_time,
    read_id,
    read_runs,
    read_scheduler,
    runs_reply,
    spell,
    spell_scheduler,
    split_path,
    task_path,
    unquoted,
    value_fields,
)
from tasc.engine.engine import SLOT_SECONDS, SLOTS, Engine, Sample
from tasc.engine.tree import evicted_node
from tasc.errors import TascError, shortened
from tasc.jobs.lifecycle import ERROR, UNDO_FAILED
from tasc.options import format_duration
from tasc.subscriptions import ALL
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.views import BROKEN, measure, task_node

CHILDREN_IN_OVERVIEW, CHILDREN_IN_DETAIL = 20, 100
MAX_TASKS, MAX_FAILED_JOBS, MAX_CRASHES = 1000, 50, 10


def tree(engine: Engine, path: str) -> Reply:
    target = resolve(engine, path)
    return {
        "tree": node_row(_snapshot(target, CHILDREN_IN_DETAIL if path else CHILDREN_IN_OVERVIEW))
    }


def tasks(engine: Engine, name: str) -> Reply:
    return tasks_reply(engine, [each.name for each in _schedulers(engine, name)], MAX_TASKS)


def metrics(engine: Engine, name: str) -> Reply:
    rows = []
    for scheduler in _schedulers(engine, name):
        row = dataclasses.asdict(measured := measure(scheduler))
        for key, timing in {"lateness": measured.lateness, "run_time": measured.run_time}.items():
            row[key] = {"mean": timing.mean, "longest": timing.longest}
        rows.append({"scheduler": scheduler.name, **row})
    return {"metrics": rows}


def inspect(engine: Engine, path: str) -> Reply:
    target = resolve(engine, path)
    if target.scheduler is not None and (task := target.task) is not None:
        keys = [each.key for each in task.subscribers.all() if each.is_open]
        names = [safe_repr(key) if hasattr(key, "get") else one_line(str(key)) for key in keys[:10]]
        function = getattr(target.scheduler.behaviour, "function", None)  # Its state is its args.
        state = value_fields("state", as_arguments(task.state.value, function))
        return live_row(target.scheduler.env, task) | state | {"subscriber_names": names}
    node = node_row(_snapshot(target, 0))
    facts = {key: node[key] for key in node if key not in ("name", "children")}
    if target.scheduler is not None:
        settings = target.scheduler.settings
        values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)}
        facts["settings"] = {key: _setting(v) for key, v in values.items() if v is not None}
    return {"path": target.path, **facts}


def crashes(engine: Engine, path: str) -> Reply:
    target, found = resolve(engine, path), []
    for each in [target] if target.task else filter(target.contains, above_tasks(engine)):
        found += _crashes_of(each)
    # Repeats are folded, or one task that keeps crashing would crowd out the rest.
    latest: dict[tuple[str, str], tuple[float | None, object, int]] = {}
    for at, where, error in sorted(found, key=lambda crash: crash[0] or 0.0):
        times = latest.pop(key := (where, summary(error)), (None, None, 0))[2]
        latest[key] = at, error, times + 1
    rows = [
        {
            "path": where,
            "at": iso_time(at),
            "times": times,
            "error": text,
            "traceback": _trace(error),
        }
        for (where, text), (at, error, times) in list(latest.items())[-MAX_CRASHES:]
    ]
    return {"total": len(latest), "crashes": rows}


def runs(engine: Engine, text: str) -> Reply:
    path, failed, limit = read_runs(text)
    schedulers, task_id = list(engine.schedulers.values()), ALL
    if path:
        schedulers, task_id = _history_of(engine, path)
    found = [
        (each.name, run) for each in schedulers for run in each.history(task_id, limit, failed)
    ]
    return runs_reply(found, failed, limit)


def _history_of(engine: Engine, path: str) -> tuple[list[Scheduler], Any]:
    try:
        target = resolve(engine, path)
    except TascError:  # A task that has stopped is no longer in the tree.
        name, id_text = split_path(unquoted(path))
        scheduler = engine.schedulers.get(name)
        if scheduler is None or not scheduler.history(read_id(id_text), 1, False):
            raise
        return [scheduler], read_id(id_text)
    if target.scheduler is None:
        raise TascError(f"runs is for a task or a scheduler, and {target.path} is neither")
    return [target.scheduler], ALL if target.task is None else target.id


def activity(source: Source) -> list[Sample]:
    """Of the last hour, the oldest first. With a store, of all its nodes."""
    if (stored := store_of(source)) is not None:
        samples = [Sample(*row) for row in stored.tasks.activity()]
    else:
        samples = list(cast(Engine, source).sampler.samples)
    last = now_of(source) / SLOT_SECONDS + 1
    return [each for each in samples if last - SLOTS < each.slot <= last]


def _setting(value: object) -> object:
    """As it would be written in a config file."""
    if isinstance(value, float):
        return "never" if value == math.inf else format_duration(value)
    if type(value) is tuple:
        return [each.__name__ for each in value]
    return value if isinstance(value, int) else str(value)


def _schedulers(engine: Engine, name: str) -> list[Scheduler]:
    if not name:
        return list(engine.schedulers.values())
    name = name if name in engine.schedulers else read_scheduler(unquoted(name))
    return [engine.scheduler(name)]


def _snapshot(target: Target, limit: int) -> Node:
    if target.eviction is not None:
        return evicted_node(target.id, target.eviction)
    if target.scheduler is not None and target.task is not None:
        return task_node(target.scheduler.env, target.task)
    node = snapshot_of(target.ref, limit)
    return dataclasses.replace(node, id=ROOT) if target.parent is None else node


def node_row(node: Node) -> Reply:
    children = [node_row(child) for child in node.children]
    if node.kind == "scheduler":  # Elsewhere the order is that of starting, which matters.
        children.sort(key=_calm)
    return {
        "name": spell_scheduler(str(node.id)) if node.kind == "scheduler" else spell(node.id),
        "kind": node.kind,
        "status": node.status,
        "strategy": node.strategy,
        "detail": node.detail,
        "restarts": node.restarts,
        "mailbox": node.mailbox,
        "last_error": node.last_error,
        "counts": dict(node.counts),
        "children": children,
    }


def _calm(task: Reply) -> tuple[bool, bool]:
    return task["status"] not in BROKEN, task["last_error"] is None


def _crashes_of(target: Target) -> list[tuple[float | None, str, object]]:
    found: list[tuple[float | None, str, object]] = []
    if (scheduler := target.scheduler) is not None:
        for failure in list(scheduler.stats.failures):
            if target.task is None or failure.task_id == target.task.id:
                path = task_path(scheduler.name, failure.task_id)
                found.append((failure.at, path, failure.error))
        # A failure that is too old for that list, or happened on another node.
        seen = {path for _, path, _ in found}
        for task in [target.task] if target.task else list(scheduler.table.evicted.values()):
            if task.stats.last_error is not None and path_of(task) not in seen:
                found.append((None, path_of(task), task.stats.last_error))
    if target.pool is not None:
        for record in target.pool.summaries(MAX_FAILED_JOBS):
            if record.status in (ERROR, UNDO_FAILED):
                found.append((record.at, f"{target.path} job {record.id}", record.error))
    if (reason := target.eviction if target.ref is None else last_crash_of(target.ref)) is not None:
        found.append((None, target.path, reason))
    return found


def _trace(error: object) -> str:
    if not isinstance(error, BaseException):
        return ""
    return shortened(format_traceback(error))
