"""What a command is put to, a live node or a store alone, and what a path or an id means there.

Each command is written once. It finds its target here, and the two kinds of target, `LiveTarget`
and `StoredTarget`, are read and steered by methods of the same names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import uuid
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from supervisors import Node
from supervisors.lowlevel import Reason, children_of, one_line, safe_repr, snapshot_of
from tasc.admin import words
from tasc.admin.words import ROOT, Reply, read_id, spell, spell_scheduler, split_path, unquoted
from tasc.durable.job_store import JobStore
from tasc.durable.rows import JobRow, read_job_id
from tasc.engine.engine import Engine, Stored
from tasc.engine.tree import BRANCHES, evicted_node
from tasc.errors import (
    InvalidSetting,
    StoreError,
    TascError,
    UnknownJob,
    UnknownTask,
    error_summary,
    suggest,
)
from tasc.jobs.job import Job
from tasc.jobs.memory_pool import MemoryPoolRun
from tasc.jobs.pool import PoolRun
from tasc.schedules import Own, Terms
from tasc.subscriptions import ALL
from tasc.tasks.backend import MemoryBackend, Steering, TaskCommand
from tasc.tasks.mail import DeadLetter, MemoryPost
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import Run
from tasc.tasks.task import Task
from tasc.tasks.views import (
    Survey,
    TaskInfo,
    describe_task,
    how_soon,
    loaded_tasks,
    status_of,
    task_node,
    trouble_of,
)
from tasc.values.showing import key_part

if TYPE_CHECKING:
    from tasc.cluster.store import Seen

Source = Engine | Stored
Kind = Literal["task", "scheduler", "pool", "subscriber", "other"]

REPLY_TIMEOUT = 3.0
_MAX_SUGGESTED_FROM, _MAX_READ_TO_SUGGEST, _MAX_COMPLETIONS = 2000, 100, 50


def store_of(source: Source) -> Stored | None:
    if isinstance(source, Stored):
        return source
    return None if source.cluster is None else source.stored()


def store_problem(source: Source) -> str | None:
    """What a node knows to be wrong with its store. It does not ask the store."""
    store = source.store_state() if isinstance(source, Engine) else None
    if store is None or not store["problem"]:
        return None
    return f"the store {store['url']} fails: {store['problem']}"


def working_store(source: Source) -> Stored | None:
    """`None` also if it is known to be down, since each read might wait for seconds."""
    return None if store_problem(source) else store_of(source)


def source_for(source: Source, path: str) -> Source:
    """A node's store stands in for it where the node does not run the scheduler or pool."""
    if isinstance(source, Engine):
        name, _ = split_path(path)
        if name in source.schedulers or path.removeprefix("pools/") in source.pools:
            return source
    if problem := store_problem(source):
        raise StoreError(problem)
    return store_of(source) or source


def is_only_stored(engine: Engine, argument: str) -> bool:
    """Does it start with a scheduler that has stored tasks, and is not started on this node?"""
    stored = [] if engine.cluster is None else engine.cluster.schedulers()
    word = unquoted(words.split_word(argument)[0])
    names = split_path(word)[0], word
    return any(name in stored and name not in engine.schedulers for name in names)


def now_of(source: Source) -> float:
    return source.tasks.now() if isinstance(source, Stored) else source.env.system.clock.time()


# Targets


@dataclasses.dataclass(frozen=True, slots=True)
class LiveTarget:
    """A node of a live tree. A task has no `ref`, since it may be between actors."""

    path: str
    kind: Kind
    ref: Any = None
    parent: Any = None
    id: Hashable = ROOT
    scheduler: Scheduler | None = None
    task: Task | None = None
    pool: PoolRun | None = None
    eviction: Reason | None = None
    """Why this subscriber was evicted. It has no `ref` either."""

    def snapshot(self, limit: int) -> Node:
        if self.eviction is not None:
            return evicted_node(self.id, self.eviction)
        if self.scheduler is not None and self.task is not None:
            return task_node(self.task)
        node = snapshot_of(self.ref, limit)
        return dataclasses.replace(node, id=ROOT) if self.parent is None else node

    def paths_like(self, text: str) -> Iterator[str]:
        """Of a scheduler's loaded tasks, and of some others whose ids may begin so."""
        assert self.scheduler is not None
        yield from map(path_of, loaded_tasks(self.scheduler))
        with contextlib.suppress(StoreError):
            yield from map(path_of, self.scheduler.backend.elsewhere_like(text))

    def history(self, limit: int, failed: bool) -> list[tuple[str, Run]]:
        """The newest first, each with the name of its scheduler."""
        assert self.scheduler is not None
        runs = self.scheduler.history(self.id if self.kind == "task" else ALL, limit, failed)
        return [(self.scheduler.name, run) for run in runs]

    def task_facts(self, in_full: bool) -> Reply:
        scheduler, task = self._scheduler_and_task()
        keys = [each.key for each in task.subscribers.all() if each.is_open]
        names = [safe_repr(key) if hasattr(key, "get") else one_line(str(key)) for key in keys[:10]]
        # A function's state is its args.
        state = words.as_arguments(task.state.value, words.function_of(scheduler.spec))
        facts = live_row(task) | words.value_fields("state", state, in_full)
        return facts | {"subscriber_names": names}

    def steering(self) -> Steering:
        scheduler, task = self._scheduler_and_task()
        return scheduler.backend.steering(task)

    def schedules(self) -> tuple[Terms, Own | None]:
        """Its scheduler's schedule, and the task's own."""
        scheduler, task = self._scheduler_and_task()
        return scheduler.rules.default.terms, task.state.own_schedule

    def steer(self, command: TaskCommand, due: float | None = None) -> None:
        if self.scheduler is not None:
            with self.committing():
                self.scheduler.command(self.id, command, due)
        elif self.pool is not None:
            getattr(self.pool.pool, command)()
        else:
            self.parent.terminate_child(self.id)

    def reschedule(self, changes: Own) -> None:
        assert self.scheduler is not None
        with self.committing():
            self.scheduler.reschedule(self.id, changes)

    def below(self, task: Task) -> LiveTarget:
        return LiveTarget(path_of(task), "task", None, self.ref, task.id, self.scheduler, task)

    # A stored target has none of the rest.

    @property
    def task_status(self) -> str:
        _, task = self._scheduler_and_task()
        return status_of(task)

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """A node keeps a command until its store takes it, but a person must not be told "done"."""
        scheduler, task = self._scheduler_and_task()
        scheduler.backend.check_store()
        yield
        scheduler.backend.confirm(task, REPLY_TIMEOUT)

    def contains(self, other: LiveTarget) -> bool:
        is_branch_of = (self.path, other.kind) in (("schedulers", "scheduler"), ("pools", "pool"))
        return self.parent is None or is_branch_of or f"{other.path}/".startswith(f"{self.path}/")

    def _scheduler_and_task(self) -> tuple[Scheduler, Task]:
        assert self.scheduler is not None
        assert self.task is not None
        return self.scheduler, self.task


@dataclasses.dataclass(frozen=True, slots=True)
class StoredTarget:
    """A task, a scheduler or a pool in a store, or the whole store."""

    path: str
    kind: Kind
    stored: Stored
    name: str = ""
    """Of the scheduler or the pool."""
    key: str = ""
    """Of the task or the scheduler."""
    id: Hashable = ALL

    def snapshot(self, limit: int) -> Node:
        """The store is always its root, and a task is shown among those of its scheduler."""
        tasks, jobs = self.stored.tasks, self.stored.jobs
        if self.kind == "other":
            schedulers, pools = tasks.schedulers(), jobs.pools()
        elif self.kind == "pool":
            schedulers, pools = [], [self.name]
        else:
            schedulers, pools = [self.name], []
        children = (
            *(_stored_scheduler_node(self.stored, name, limit) for name in schedulers),
            *(Node(id=f"pools/{name}", kind="pool", status="stored") for name in pools),
        )
        detail = f"{tasks.url}, {words.counted(len(tasks.nodes()), 'node')} up"
        return Node(id="store", kind="store", status="running", detail=detail, children=children)

    def paths_like(self, text: str) -> Iterator[str]:
        for seen in self.stored.tasks.each_seen(self.stored.tasks.keys_like(self.name, text)):
            yield words.task_path(self.name, seen.task.task_id)

    def history(self, limit: int, failed: bool) -> list[tuple[str, Run]]:
        return [(name, run) for _, name, run in self.stored.tasks.runs(self.key, limit, failed)]

    def task_facts(self, in_full: bool) -> Reply:
        seen = self.stored.tasks.seen(self.key)
        function = words.function_of(self.stored.tasks.specs.get(self.name))
        state = words.as_arguments(seen.task.state, function)
        return stored_row(self.stored, seen) | words.value_fields("state", state, in_full)

    def steering(self) -> Steering:
        return self.stored.tasks.steering(self.key)

    def schedules(self) -> tuple[Terms, Own | None]:
        return self.stored.tasks.schedules(self.key)

    def steer(self, command: TaskCommand, due: float | None = None) -> None:
        if self.kind == "pool":
            self.stored.jobs.set_paused(self.name, command == "pause")
        else:
            self.stored.tasks.command(self.key, command, due)

    def reschedule(self, changes: Own) -> None:
        self.stored.tasks.reschedule(self.key, changes)

    def below(self, id: Hashable, key: str) -> StoredTarget:
        return StoredTarget(words.task_path(self.name, id), "task", self.stored, self.name, key, id)


Target = LiveTarget | StoredTarget


def live_row(task: Task) -> Reply:
    info = describe_task(task)
    trouble = trouble_of(task, info.status, task.scheduler.wall_time())
    row = words.task_row(info) | words.args_fields(task.state.args, task.scheduler.spec)
    return row | {"mailbox": task_node(task).mailbox, "trouble": trouble}


def stored_row(stored: Stored, seen: Seen) -> Reply:
    args = words.args_fields(seen.args, stored.tasks.specs.get(seen.task.scheduler))
    return words.task_row(seen.task) | args | {"trouble": seen.trouble}


def _stored_scheduler_node(stored: Stored, name: str, limit: int) -> Node:
    found = stored.tasks.each_seen(stored.tasks.troubled_first(name, limit))
    children = tuple(_stored_task_node(seen.task, stored.tasks.now()) for seen in found)
    counts = tuple(Counter(stored.tasks.counts(name)).most_common())
    return Node(id=name, kind="scheduler", status="stored", children=children, counts=counts)


def _stored_task_node(task: TaskInfo, now: float) -> Node:
    due = "" if task.next_due is None else how_soon(task.next_due.timestamp() - now)
    detail = ", ".join(filter(None, [task.owner and f"on {task.owner}", due]))
    error = None if task.last_error is None else error_summary(task.last_error)
    return Node(id=task.task_id, kind="task", status=task.status, detail=detail, last_error=error)


# Finding a target in either source


def find(source: Source, path: str) -> Target:
    """An empty path is the root. Raises `TascError`, with the nearest path."""
    return find_live(source, path) if isinstance(source, Engine) else find_stored(source, path)


def find_task(source: Source, path: str) -> Target:
    target = find(source, path)
    if target.kind != "task":
        raise TascError(f"it is for one task, and {target.path} is none")
    return target


def find_with_history(source: Source, path: str) -> Target:
    """Also finds a task that has stopped, and so is no longer in a live tree."""
    try:
        return find(source, path)
    except TascError:
        name, id_text = split_path(unquoted(path))
        scheduler = source.schedulers.get(name) if isinstance(source, Engine) else None
        id = read_id(id_text)
        if scheduler is None or not scheduler.history(id, 1, False):
            raise
        return LiveTarget(words.task_path(name, id), "task", id=id, scheduler=scheduler)


def wrong_target(command: str, target: Target) -> TascError:
    return TascError(f"{command} is for a task or a scheduler, and {target.path} is neither")


def all_schedulers(source: Source) -> list[Target]:
    if isinstance(source, Stored):
        return [_stored_scheduler(source, name) for name in source.tasks.schedulers()]
    return [
        LiveTarget(spell_scheduler(name), "scheduler", scheduler=scheduler)
        for name, scheduler in source.schedulers.copy().items()
    ]


def schedulers_elsewhere(source: Source) -> list[Target]:
    """Those that a node's store has, and the node has not started."""
    if isinstance(source, Stored) or (stored := working_store(source)) is None:
        return []
    names = [name for name in stored.tasks.schedulers() if name not in source.schedulers]
    return [_stored_scheduler(stored, name) for name in names]


def scheduler_names(source: Source, text: str) -> list[str]:
    """The one that the text names, or all if it is empty."""
    names = list(source.schedulers) if isinstance(source, Engine) else source.tasks.schedulers()
    if not text:
        return names
    if text in names:
        return [text]
    name = words.read_scheduler(unquoted(text))
    if name in names:
        return [name]
    if isinstance(source, Engine):
        return [source.scheduler(name).name]
    target = find_stored(source, text)
    if target.kind == "pool":
        raise _no_stored_scheduler(text, names)
    return [target.name]


def start_task(source: Source, name: str, id: Hashable, args: Any, patience: float) -> bool:
    """Returns false if a live node's `init` is still at work after `patience` seconds."""
    if isinstance(source, Stored):
        source.tasks.schedule(name, id, args, None)
        return True
    source.open_scheduler(name).backend.check_store()
    with source.schedule(name, id, args) as subscription:
        try:
            subscription.ready(patience)
        except TimeoutError:
            return False
    return True


def complete(source: Source, start: str) -> list[str]:
    """Paths that begin with `start`. Tasks are offered once their scheduler is spelt out."""
    found: dict[str, None] = {}
    for path in _paths_near(source, start):
        if path.startswith(start):
            found[path] = None
        if len(found) == _MAX_COMPLETIONS:
            break
    return list(found)


def _paths_near(source: Source, start: str) -> Iterator[str]:
    for target in above_tasks(source) if isinstance(source, Engine) else all_schedulers(source):
        yield target.path
        if target.kind == "scheduler" and f"{start}/".startswith(f"{target.path}/"):
            yield from target.paths_like(start[len(target.path) + 1 :].lstrip("'"))


# In a live tree: `counter`, `counter/a`, or any path that `tree` shows


def find_live(engine: Engine, path: str) -> LiveTarget:
    targets = list(above_tasks(engine))
    for written in dict.fromkeys((path, unquoted(path))):
        found = _find_among(targets, written) or _find_among(targets, written.strip("/"))
        if found is not None:
            return found
    nearby = [target.path for target in targets]
    for target in targets:
        if target.scheduler is not None:
            survey = Survey(target.scheduler, _MAX_READ_TO_SUGGEST)
            nearby += map(path_of, survey.loaded[:_MAX_SUGGESTED_FROM] + survey.unloaded)
    raise TascError(f"there is no path {safe_repr(path)}; {suggest(path, nearby, 'paths')}")


def above_tasks(engine: Engine) -> Iterator[LiveTarget]:
    """Every node but the tasks, parents first."""
    root = LiveTarget(ROOT, "other", engine.tree.root)
    yield root
    yield from _descendants(engine, root)


def path_of(task: Task) -> str:
    return words.task_path(task.path[0], task.id)


def path_below_root(name: str, schedulers: Container[str]) -> str:
    """A scheduler may have the name of one of the root's children, such as `store`."""
    is_taken = name in schedulers and spell_scheduler(name) == name
    return f"{ROOT}/{name}" if is_taken else name


def _descendants(engine: Engine, parent: LiveTarget) -> Iterator[LiveTarget]:
    branch = parent.id if parent.parent is engine.tree.root else None
    if branch == "subscribers":
        for id, reason in engine.tree.evicted_subscribers.copy().items():
            path = f"{parent.path}/{words.spell_child(spell(id))}"
            yield LiveTarget(path, "subscriber", None, parent.ref, id, eviction=reason)
    for id, ref in children_of(parent.ref).items():
        if branch == "schedulers":
            if (scheduler := engine.schedulers.get(str(id))) is not None:
                path = spell_scheduler(scheduler.name)
                yield LiveTarget(path, "scheduler", ref, parent.ref, id, scheduler)
            continue
        pool = engine.pools.get(str(id)) if branch == "pools" else None
        kind: Kind
        if parent.parent is None:
            kind, path = "other", path_below_root(spell(id), engine.schedulers)
        elif pool is not None:
            kind, path = "pool", f"{parent.path}/{spell(id)}"
        else:
            path = f"{parent.path}/{words.spell_child(spell(id))}"
            kind = "subscriber" if path.startswith("subscribers/") else "other"
        target = LiveTarget(path, kind, ref, parent.ref, id, pool=pool)
        yield target
        yield from _descendants(engine, target)


def _find_among(targets: list[LiveTarget], text: str) -> LiveTarget | None:
    short = text.removeprefix(f"{ROOT}/") or ROOT
    in_branches = [f"{branch}/{short}" for branch in BRANCHES[1:]]
    for spelling in (text, short, short.removeprefix("schedulers/"), *in_branches):
        exact = [target for target in targets if target.path == spelling]
        if exact:
            return exact[-1]
        for target in targets:
            if target.scheduler is not None and spelling.startswith(f"{target.path}/"):
                task = _task_written(target.scheduler, spelling[len(target.path) + 1 :])
                if task is not None:
                    return target.below(task)
    return None


def _task_written(scheduler: Scheduler, text: str) -> Task | None:
    """Raises `StoreError` if only the store could tell."""
    try:
        scheduler.backend.check_store()
    except StoreError:
        loaded = loaded_tasks(scheduler)
        if task := next((task for task in loaded if text == spell(task.id)), None):
            return task
        raise
    for id in (read_id(text), text):
        with contextlib.suppress(UnknownTask, InvalidSetting):
            return scheduler.table.find(id)
    # An id such as a UUID or a date has no literal.
    tasks = itertools.chain(loaded_tasks(scheduler), scheduler.backend.elsewhere_like(text))
    others = (task for task in tasks if not isinstance(task.id, str | int))
    return next((task for task in others if _is_written(task.id, text)), None)


def _is_written(id: Hashable, text: str) -> bool:
    with contextlib.suppress(Exception):  # One id whose `str` raises must not hide the others.
        return text == spell(id) or text == str(id)
    return False


# In a store


def find_stored(stored: Stored, path: str) -> StoredTarget:
    """A task is found while it is stored or has a history."""
    if not path:
        return StoredTarget("store", "other", stored)
    tasks, names = stored.tasks, stored.tasks.schedulers()
    for written in dict.fromkeys((path, unquoted(path))):
        name, id_text = split_path(written)
        if name not in names:
            continue
        scheduler = _stored_scheduler(stored, name)
        if not id_text:
            return scheduler
        ids = [read_id(id_text), id_text]
        with contextlib.suppress(ValueError):
            ids.append(uuid.UUID(id_text))
        for id in ids:
            key = tasks.key_of(name, id)
            if tasks.has_task(key) or tasks.runs(key, 1, False):
                return scheduler.below(id, key)
    if name not in names:
        pool = unquoted(path).removeprefix("pools/")
        if pool not in stored.jobs.pools():
            raise _no_stored_scheduler(name or path, names)
        return StoredTarget(f"pools/{pool}", "pool", stored, pool)
    _, as_typed = split_path(path)
    # An id such as a date has no literal.
    for key, task, *_ in tasks.each_seen(tasks.keys_like(name, id_text)):
        if _is_written(task.task_id, id_text) or _is_written(task.task_id, as_typed):
            return scheduler.below(task.task_id, key)
    raise TascError(f"there is no path {safe_repr(path)}; `tasks {name}` lists them")


def _stored_scheduler(stored: Stored, name: str) -> StoredTarget:
    return StoredTarget(spell_scheduler(name), "scheduler", stored, name, key_part(name))


def _no_stored_scheduler(wanted: str, names: list[str]) -> TascError:
    remedy = suggest(wanted, map(spell_scheduler, names), "schedulers")
    return TascError(f"there is no scheduler {safe_repr(wanted)}; {remedy}")


# Mail


class Mailbox(NamedTuple):
    """Of a scheduler's tasks, or of one, which need not exist."""

    home: MemoryPost | Stored
    scheduler: str
    path: str
    task_id: Hashable = ALL

    def dead_letters(self, limit: int) -> list[DeadLetter]:
        if isinstance(self.home, Stored):
            return self.home.post.dead_letters(self.scheduler, self.task_id, limit)
        return self.home.list_dead(self.task_id, limit)

    def waiting(self, limit: int) -> list[tuple[Any, bool]]:
        if isinstance(self.home, Stored):
            return self.home.post.waiting(self.scheduler, self.task_id, limit)
        return self.home.waiting(self.task_id, limit)


def all_mailboxes(source: Source) -> dict[str, Mailbox]:
    """By scheduler. It leaves out those of a store that is down."""
    homes: dict[str, MemoryPost | Stored] = {}
    if (stored := working_store(source)) is not None:
        homes |= dict.fromkeys(stored.post.schedulers(), stored)
    for name, scheduler in source.schedulers.copy().items() if isinstance(source, Engine) else ():
        if isinstance(scheduler.backend, MemoryBackend):
            homes[name] = scheduler.backend.post
        elif stored is not None:
            homes[name] = stored
    return {name: Mailbox(home, name, spell_scheduler(name)) for name, home in homes.items()}


def find_mailbox(source: Source, path: str) -> Mailbox:
    name, id_text = split_path(unquoted(path) if path.startswith(("'", '"')) else path)
    mailboxes = all_mailboxes(source)
    if name not in mailboxes:
        if problem := store_problem(source):
            raise StoreError(problem)
        raise _no_stored_scheduler(name or path, list(mailboxes))
    if not id_text:
        return mailboxes[name]
    try:  # An id such as a UUID has no literal, so only its task can tell what is meant.
        target = find_task(source_for(source, mailboxes[name].path), path)
    except StoreError:
        raise
    except TascError:
        task_id = read_id(id_text)
        return mailboxes[name]._replace(path=words.task_path(name, task_id), task_id=task_id)
    stored_id = target.stored.post.id_of(target.key) if isinstance(target, StoredTarget) else None
    return mailboxes[name]._replace(path=target.path, task_id=stored_id or target.id)


# Jobs


class JobInStore(NamedTuple):
    store: JobStore
    row: JobRow


class MemoryJob(NamedTuple):
    pool: str
    handle: Job[Any]


def find_job(source: Source, text: str) -> JobInStore | MemoryJob | None:
    """`text` is an id, which may follow a path. Raises `UnknownJob` if a store should have it."""
    id_text, stored = text.rpartition("/")[2], store_of(source)
    if stored is not None and (stored is source or read_job_id(id_text) is not None):
        return JobInStore(stored.jobs, find_row(stored.jobs, id_text))
    if type(id := read_id(id_text)) is int:
        for name, pool in memory_pools(source).items():
            with contextlib.suppress(UnknownJob):
                return MemoryJob(name, pool.pool.job(id))
    return None


def find_row(store: JobStore, id: str) -> JobRow:
    if (row := store.find(id)) is None:
        raise UnknownJob(f"{store.url} has no job {safe_repr(id)}; `jobs` lists their ids")
    return row


def memory_pools(source: Source, only: str | None = None) -> dict[str, MemoryPoolRun]:
    pools = source.pools.copy() if isinstance(source, Engine) else {}
    return {
        name: pool
        for name, pool in pools.items()
        if isinstance(pool, MemoryPoolRun) and only in (None, name)
    }
