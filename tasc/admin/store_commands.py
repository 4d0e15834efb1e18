"""The commands as they work on a store alone, for the whole cluster and with no node up."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable
from typing import Any

from supervisors import Node
from supervisors.lowlevel import safe_repr, summary
from tasc.admin import stored_jobs, words
from tasc.admin.actions import DONE
from tasc.admin.census import tasks_reply
from tasc.admin.queries import CHILDREN_IN_DETAIL, CHILDREN_IN_OVERVIEW, MAX_TASKS, node_row
from tasc.admin.words import Reply, iso_time, runs_reply, task_row, value_fields
from tasc.engine.stored import Stored
from tasc.errors import TascError, UnknownTask, suggest
from tasc.tasks.backend import TaskCommand
from tasc.tasks.views import TaskInfo
from tasc.values.showing import key_part


def tree(stored: Stored, path: str) -> Reply:
    most = CHILDREN_IN_DETAIL if path else CHILDREN_IN_OVERVIEW
    branches = []
    for name in _schedulers(stored, path):
        found = _first_tasks(stored, name, most + 1)
        more = f"the first {most} of its tasks" if found[most:] else ""
        children = tuple(map(_node_of, found[:most]))
        branches.append(
            Node(id=name, kind="scheduler", status="stored", detail=more, children=children)
        )
    for name in () if path else stored.jobs.pools():
        branches.append(Node(id=f"pools/{name}", kind="pool", status="stored"))
    detail = f"{stored.tasks.url}, {words.counted(len(stored.tasks.nodes()), 'node')} up"
    root = Node(id="store", kind="store", status="running", detail=detail, children=tuple(branches))
    return {"tree": node_row(root)}


def tasks(stored: Stored, name: str) -> Reply:
    bare = words.unquoted(name)
    names = [bare] if bare in stored.tasks.schedulers() else _schedulers(stored, name)
    return tasks_reply(stored, names, MAX_TASKS) | {"is_stored": True}


def inspect(stored: Stored, path: str) -> Reply:
    task, trouble = stored.tasks.task_and_trouble(key_of_task(stored, path))
    return task_row(task) | {"trouble": trouble} | value_fields("state", task.state)


def runs(stored: Stored, text: str) -> Reply:
    path, failed, limit = words.read_runs(text)
    if path:
        name, key = _find(stored, path)
        keys = [key or key_part(name)]
    else:
        keys = [key_part(name) for name in stored.tasks.schedulers()]
    found = [(name, run) for key in keys for _, name, run in stored.tasks.runs(key, limit, failed)]
    return runs_reply(found, failed, limit)


def jobs(stored: Stored, name: str) -> Reply:
    pool = words.unquoted(name).removeprefix("pools/") or None
    newest = stored_jobs.listing(stored.jobs, pool, None, stored_jobs.MAX_JOBS, None)
    return newest | {"older": None}


def on_job(command: Callable[[Any, str], Reply]) -> Callable[[Stored, str], Reply]:
    return lambda stored, id: command(stored.jobs, id)


def steer(command: TaskCommand) -> Callable[[Stored, str], Reply]:
    return functools.partial(_steer, command)


def _steer(command: TaskCommand, stored: Stored, path: str) -> Reply:
    pool = words.unquoted(path).removeprefix("pools/")
    is_task = words.split_path(words.unquoted(path))[0] in stored.tasks.schedulers()
    if command in ("pause", "resume") and not is_task and pool in stored.jobs.pools():
        stored.jobs.set_paused(pool, command == "pause")
        return _did(DONE[command], f"pools/{pool}")
    name, key = _find(stored, path)
    if key is not None:
        stored.tasks.command(key, command)
        return _did(DONE[command], path)
    count = 0
    for key, _ in stored.tasks.tasks(name):
        with contextlib.suppress(UnknownTask):  # It has just ended.
            stored.tasks.command(key, command)
            count += 1
    return _did(f"{DONE[command]} {words.counted(count, 'task')} of", words.spell_scheduler(name))


def schedule(stored: Stored, text: str) -> Reply:
    name, task_id, args = words.read_scheduling(text)
    stored.tasks.schedule(name, task_id, args, None)
    return _did("scheduled", words.task_path(name, task_id))


def reschedule(stored: Stored, text: str) -> Reply:
    path, changes = words.read_rescheduling(text)
    stored.tasks.reschedule(key_of_task(stored, path), changes)
    return _did("rescheduled", path)


def rerun(stored: Stored, text: str) -> Reply:
    path, due = words.read_rerun(text)
    stored.tasks.command(key_of_task(stored, path), "trigger", due)
    return _did("triggered", path, f" for {iso_time(due)}")


def complete(stored: Stored, start: str) -> list[str]:
    names = stored.tasks.schedulers()
    name, _ = words.split_path(start)
    below = _first_tasks(stored, name, MAX_TASKS) if name in names else []
    paths = [*map(words.spell_scheduler, names), *(task_row(task)["path"] for task in below)]
    return [path for path in paths if path.startswith(start)][:50]


def _did(verb: str, path: str, remark: str = "") -> Reply:
    return {"path": (path := words.unquoted(path)), "done": f"{verb} {path}{remark}"}


def _node_of(task: TaskInfo) -> Node:
    due = "" if task.next_due is None else f"next at {task.next_due.isoformat(timespec='seconds')}"
    detail = ", ".join(filter(None, [task.owner and f"on {task.owner}", due]))
    error = None if task.last_error is None else summary(task.last_error)
    return Node(id=task.task_id, kind="task", status=task.status, detail=detail, last_error=error)


def _first_tasks(stored: Stored, name: str, most: int) -> list[TaskInfo]:
    return [task for _, task in itertools.islice(stored.tasks.tasks(name), most)]


def _schedulers(stored: Stored, path: str) -> list[str]:
    return [_find(stored, path)[0]] if path else stored.tasks.schedulers()


def key_of_task(stored: Stored, path: str) -> str:
    if (key := _find(stored, path)[1]) is None:
        raise TascError(f"it is for one task, and {path} is a scheduler")
    return key


def _find(stored: Stored, path: str) -> tuple[str, str | None]:
    """The scheduler, and if the path has one the key of a task that is stored or has a history."""
    tasks, names = stored.tasks, stored.tasks.schedulers()
    for written in dict.fromkeys((path, words.unquoted(path))):
        name, text = words.split_path(written)
        if name in names and not text:
            return name, None
        ids = [words.read_id(text), text]
        with contextlib.suppress(ValueError):
            ids.append(uuid.UUID(text))
        for key in (tasks.key_of(name, id) for id in ids) if name in names else ():
            if tasks.has_task(key) or tasks.runs(key, 1, False):
                return name, key
    if name not in names:
        wanted = name or path
        remedy = suggest(wanted, map(words.spell_scheduler, names), "schedulers")
        raise TascError(f"there is no scheduler {safe_repr(wanted)}; {remedy}")
    spellings = {text, words.split_path(path)[1]}
    for key, task in tasks.tasks(name):  # An id such as a date has no literal.
        if spellings & {words.spell(task.task_id), str(task.task_id)}:
            return name, key
    raise TascError(f"there is no path {safe_repr(path)}; `tasks {name}` lists them")
