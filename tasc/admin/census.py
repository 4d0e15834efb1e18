"""One pass over all tasks, from which they are counted, searched and listed."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import msgspec

from tasc.admin.sources import Source, store_of
from tasc.admin.words import Reply, spell, spell_scheduler, task_path, task_row
from tasc.engine.engine import Engine
from tasc.engine.stored import Stored
from tasc.errors import TascError
from tasc.execution.call import fairly
from tasc.tasks.scheduler import Scheduler, TaskEnv
from tasc.tasks.task import Task
from tasc.tasks.views import LAST_RANK, describe_task, rank_of, status_of, task_node, trouble_of


class Entry(msgspec.Struct, frozen=True, gc=False):
    """The collector does not track it, or 100,000 new ones would set off a long collection."""

    scheduler: str
    id: Hashable
    path: str
    status: str
    trouble: str | None
    rank: int
    key: str | None = None
    """In the store, if it was read from there."""
    unreadable: Task | None = None
    """It is kept, since it may not be found by its id."""


class Census:
    def __init__(self, source: Source, schedulers: Iterable[str]) -> None:
        self.schedulers = list(schedulers)
        self.entries: list[Entry] = []
        """The troubled ones first."""
        self.statuses, self.troubles = Counter[str](), Counter[str]()
        self.owns, self.stands_by = Counter[tuple[str, str]](), Counter[str]()
        by_rank: list[list[Entry]] = [[] for _ in range(LAST_RANK + 1)]
        for name in self.schedulers:
            for entry, nodes in fairly(_entries(source, name)):
                by_rank[entry.rank].append(entry)
                self.statuses[entry.status] += 1
                if entry.trouble is not None:
                    self.troubles[entry.trouble] += 1
                if nodes:
                    self.owns[nodes[0], name] += 1
                for node in nodes[1:]:
                    self.stands_by[node] += 1
        for entries in by_rank:
            self.entries += entries

    def matching(self, scheduler: str, status_or_trouble: str, text: str) -> list[Entry]:
        """What is empty matches all."""
        if not (scheduler or status_or_trouble or text):
            return self.entries
        text = text.casefold()
        return [
            each
            for each in fairly(self.entries, 3000)
            if text in each.path.casefold()
            and scheduler in ("", each.scheduler)
            and status_or_trouble in ("", each.status, each.trouble)
        ]


def of_all(source: Source) -> Census:
    if isinstance(source, Stored):
        return Census(source, source.tasks.schedulers())
    is_readable = source.cluster is not None and not source.cluster.state()["problem"]
    stored = source.cluster.schedulers() if source.cluster and is_readable else []
    return Census(source, dict.fromkeys([*source.schedulers.copy(), *stored]))


def rows_of(source: Source, entries: Sequence[Entry]) -> list[Reply]:
    """As the tasks are now. Those that have ended since the census are left out."""
    keys, store = [each.key for each in entries if each.key is not None], store_of(source)
    stored = dict(zip(keys, store.tasks.some_tasks(keys), strict=True)) if store and keys else {}
    rows = []
    for entry in entries:
        if entry.key is not None and (task := stored[entry.key]) is not None:
            rows.append(task_row(task) | {"trouble": entry.trouble})
        elif entry.key is None and isinstance(source, Engine):
            with contextlib.suppress(TascError):
                scheduler = source.scheduler(entry.scheduler)
                row = live_row(scheduler.env, entry.unreadable or scheduler.table.find(entry.id))
                rows.append(row)
    return rows


def live_row(env: TaskEnv, task: Task) -> Reply:
    info = describe_task(env, task)
    trouble = trouble_of(env, task, info.status, env.system.clock.time())
    return task_row(info) | {"mailbox": task_node(env, task).mailbox, "trouble": trouble}


def tasks_reply(source: Source, schedulers: Iterable[str], limit: int) -> Reply:
    census = Census(source, schedulers)
    counts = dict(census.statuses.most_common())
    return {"tasks": rows_of(source, census.entries[:limit]), "counts": counts}


def nodes(source: Source, _: str) -> Reply:
    return {"nodes": node_rows(source, of_all(source))}


def node_rows(source: Source, census: Census) -> list[Reply]:
    names = source.nodes() if isinstance(source, Engine) else source.tasks.nodes()
    rows = []
    for name in dict.fromkeys(names):
        owned = {each: count for (node, each), count in census.owns.items() if node == name}
        row = {"name": name, "owns": sum(owned.values()), "stands_by": census.stands_by[name]}
        is_this = isinstance(source, Engine) and name == source.env.node
        rows.append(row | {"is_this": is_this, "schedulers": owned})
    return rows


def _entries(source: Source, name: str) -> Iterator[tuple[Entry, Sequence[str]]]:
    if isinstance(source, Engine) and (scheduler := source.schedulers.get(name)) is not None:
        yield from _live_entries(scheduler)
    elif (store := store_of(source)) is not None:
        for key, task, trouble in store.tasks.troubles(name):
            id, rank = task.task_id, rank_of(trouble or task.status, task.last_error)
            yield (
                Entry(name, id, task_path(name, id), task.status, trouble, rank, key),
                task.nodes,
            )


def _live_entries(scheduler: Scheduler) -> Iterator[tuple[Entry, Sequence[str]]]:
    name, env = scheduler.name, scheduler.env
    stem = spell_scheduler(name)
    now = env.system.clock.time()
    for task in scheduler.table.each_listed():
        status = status_of(env, task)
        trouble = trouble_of(env, task, status, now)
        rank, path = rank_of(trouble or status, task.stats.last_error), f"{stem}/{spell(task.id)}"
        kept = task if status == "unreadable" else None
        entry = Entry(name, task.id, path, status, trouble, rank, None, kept)
        yield entry, () if task.end_reason is not None else env.backend.priority_list(task)
