"""What a command is put to, a live node or a store alone, and what a path stands for there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from supervisors.lowlevel import Reason, children_of, safe_repr
from tasc.admin.words import (
    ROOT,
    read_id,
    spell,
    spell_child,
    spell_scheduler,
    split_path,
    split_word,
    task_path,
    unquoted,
)
from tasc.engine.engine import Engine
from tasc.engine.stored import Stored
from tasc.engine.tree import BRANCHES
from tasc.errors import TascError, suggest
from tasc.jobs.memory_pool import RunningPool
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Task
from tasc.tasks.views import status_of

# What a command is put to: a live node, or a store alone.

Source = Engine | Stored


def store_of(source: Source) -> Stored | None:
    if isinstance(source, Stored):
        return source
    return None if source.cluster is None else source.stored()


def source_for(source: Source, path: str) -> Source:
    """A node's store stands in for it where the node does not run the scheduler or pool."""
    if isinstance(source, Engine):
        name = split_path(path)[0]
        if name in source.schedulers or path.removeprefix("pools/") in source.pools:
            return source
    return store_of(source) or source


def is_only_stored(engine: Engine, argument: str) -> bool:
    """Does it start with a scheduler that has stored tasks, and is not started on this node?"""
    stored = [] if engine.cluster is None else engine.cluster.schedulers()
    word = unquoted(split_word(argument)[0])
    names = split_path(word)[0], word
    return any(name in stored and name not in engine.schedulers for name in names)


def now_of(source: Source) -> float:
    return source.tasks.now() if isinstance(source, Stored) else source.env.system.clock.time()


# Finding what a path stands for: `counter`, `counter/a`, or any path that `tree` shows.

_MAX_SUGGESTED_FROM = 2000


@dataclass(frozen=True, slots=True)
class Target:
    """A node of the tree. A task has no `ref`, since it may be between actors."""

    path: str
    ref: Any = None
    parent: Any = None
    id: Hashable = ROOT
    scheduler: Scheduler | None = None
    task: Task | None = None
    pool: RunningPool | None = None
    eviction: Reason | None = None
    """Why this subscriber was evicted. It has no `ref` either."""

    @property
    def task_status(self) -> str:
        assert self.scheduler is not None
        assert self.task is not None
        return status_of(self.scheduler.env, self.task)

    def contains(self, other: Target) -> bool:
        is_branch_of = self.path == "schedulers" and other.scheduler is not None
        is_branch_of |= self.path == "pools" and other.pool is not None
        return self.parent is None or is_branch_of or f"{other.path}/".startswith(f"{self.path}/")


def resolve(engine: Engine, text: str) -> Target:
    """Raises `TascError`, with the nearest path."""
    targets = list(above_tasks(engine))
    for written in dict.fromkeys((text, unquoted(text))):
        found = _find(targets, written) or _find(targets, written.strip("/"))
        if found is not None:
            return found
    nearby = [target.path for target in targets]
    for target in targets:
        if target.scheduler is not None:
            nearby += itertools.islice(task_paths(target), _MAX_SUGGESTED_FROM)
    raise TascError(f"there is no path {safe_repr(text)}; {suggest(text, nearby, 'paths')}")


def above_tasks(engine: Engine) -> Iterator[Target]:
    """Every node but the tasks, parents first."""
    root = Target(ROOT, engine.tree.root)
    yield root
    yield from _below(engine, root)


def task_paths(target: Target) -> Iterator[str]:
    assert target.scheduler is not None
    return (path_of(task) for task in target.scheduler.table.listed())


def path_of(task: Task) -> str:
    return task_path(task.path[0], task.id)


def path_below_root(name: str, schedulers: Container[str]) -> str:
    """A scheduler may have the name of one of the root's children, such as `store`."""
    is_taken = name in schedulers and spell_scheduler(name) == name
    return f"{ROOT}/{name}" if is_taken else name


def complete(engine: Engine, start: str, limit: int = 50) -> list[str]:
    """Paths that begin with `start`. Tasks are offered once their scheduler is spelt out."""
    paths: list[str] = []
    for target in above_tasks(engine):
        if target.path.startswith(start):
            paths.append(target.path)
        if target.scheduler is not None and f"{start}/".startswith(f"{target.path}/"):
            matching = (path for path in task_paths(target) if path.startswith(start))
            paths += itertools.islice(matching, limit)
    return paths[:limit]


def _below(engine: Engine, parent: Target) -> Iterator[Target]:
    is_branch = parent.parent is engine.tree.root
    if is_branch and parent.id == "subscribers":
        for id, reason in engine.tree.evicted_subscribers.copy().items():
            path = f"{parent.path}/{spell_child(spell(id))}"
            yield Target(path, None, parent.ref, id, eviction=reason)
    for id, ref in children_of(parent.ref).items():
        if is_branch and parent.id == "schedulers":
            if (scheduler := engine.schedulers.get(str(id))) is not None:
                yield Target(spell_scheduler(scheduler.name), ref, parent.ref, id, scheduler)
            continue
        pool = engine.pools.get(str(id)) if is_branch and parent.id == "pools" else None
        if parent.parent is None:
            path = path_below_root(spell(id), engine.schedulers)
        else:
            path = f"{parent.path}/{spell(id) if pool else spell_child(spell(id))}"
        target = Target(path, ref, parent.ref, id, pool=pool)
        yield target
        yield from _below(engine, target)


def _find(targets: list[Target], text: str) -> Target | None:
    for spelling in (text, *_other_spellings(text)):
        exact = [target for target in targets if target.path == spelling]
        if exact:
            return exact[-1]
        for target in targets:
            if target.scheduler is not None and spelling.startswith(f"{target.path}/"):
                task = _find_task(target.scheduler, spelling[len(target.path) + 1 :])
                if task is not None:
                    return Target(path_of(task), None, target.ref, task.id, target.scheduler, task)
    return None


def _other_spellings(text: str) -> Iterator[str]:
    yield (text := text.removeprefix(f"{ROOT}/") or ROOT)
    yield text.removeprefix("schedulers/")
    yield from (f"{branch}/{text}" for branch in BRANCHES[1:])


def _find_task(scheduler: Scheduler, text: str) -> Task | None:
    for id in (read_id(text), text):
        with contextlib.suppress(TascError):
            return scheduler.table.find(id)
    # An id such as a UUID or a date has no literal.
    others = (task for task in scheduler.table.listed() if not isinstance(task.id, str | int))
    return next((task for task in others if _is_written(task.id, text)), None)


def _is_written(id: Hashable, text: str) -> bool:
    with contextlib.suppress(Exception):  # One id whose `str` raises must not hide the others.
        return text == spell(id) or text == str(id)
    return False
