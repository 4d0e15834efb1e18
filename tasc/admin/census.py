"""Counting, listing and finding tasks, of which a store may have millions."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import msgspec

from tasc.admin import sources, words
from tasc.admin.sources import Source, store_of, working_store
from tasc.admin.words import Reply, spell, task_path
from tasc.engine.engine import Engine, Stored
from tasc.errors import StoreError, error_summary
from tasc.execution.call import fairly
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Task
from tasc.tasks.views import (
    BROKEN,
    LAST_RANK,
    MAX_UNLOADED,
    Survey,
    loaded_tasks,
    rank_of,
    status_of,
    trouble_of,
)

if TYPE_CHECKING:
    from tasc.cluster.claim import TaskCopy

MAX_TASKS, MAX_ERRORS_LOOKED_UP = 1000, 50
MAX_SEARCHED, SEARCHED_AT_ONCE = 50_000, 500
"""Of each scheduler's stored tasks."""


def tasks(source: Source, text: str) -> Reply:
    census = Census(source, sources.scheduler_names(source, text)) if text else take(source)
    return _listing(source, census.entries, census.statuses, census.problem)


def find_tasks(source: Source, text: str) -> Reply:
    found = Search(source, _all_names(source), "", words.unquoted(text))
    statuses = Counter(each.status for each in found.entries)
    reply = _listing(source, found.entries, statuses, sources.store_problem(source))
    return reply | {"looked_at": {name: end.looked_at for name, end in found.unfinished.items()}}


def _listing(
    source: Source, entries: list["Entry"], statuses: Counter[str], problem: str | None
) -> Reply:
    reply = {"tasks": rows_of(source, entries[:MAX_TASKS]), "counts": dict(statuses.most_common())}
    reply |= words.caveat(problem)
    return reply | {"is_stored": True} if isinstance(source, Stored) else reply


class Entry(msgspec.Struct, frozen=True, gc=False):
    """The collector does not track it, or 100,000 new ones would set off a long collection."""

    scheduler: str
    path: str
    status: str
    trouble: str | None
    rank: int
    task: Task | Reply
    """A loaded task, or the row of another, which leaves out its state."""
    key: str = ""
    """In the store, if it is not loaded."""

    @property
    def needs_attention(self) -> bool:
        """One that no node runs does so at once, and not only when it is overdue."""
        return self.trouble is not None or self.status == "dormant"


class Census:
    """Counts of all tasks, and entries for the loaded ones and some of each scheduler's others."""

    def __init__(self, source: Source, schedulers: Iterable[str]) -> None:
        self.schedulers = list(schedulers)
        self.statuses, self.troubles = Counter[str](), Counter[str]()
        self.cut_short: dict[str, int] = {}
        """The schedulers that have more tasks than entries, with how many tasks."""
        self.problem = sources.store_problem(source)
        """Why it has only the loaded tasks."""
        self.entries = _troubled_first(self._take(source, name) for name in self.schedulers)

    def _take(self, source: Source, name: str) -> list[Entry]:
        stored = store_of(source)
        scheduler = source.schedulers.get(name) if isinstance(source, Engine) else None
        if scheduler is not None:
            survey = Survey(scheduler, MAX_UNLOADED)
            loaded = list(_live_entries(scheduler, survey.loaded))
            entries = [*loaded, *map(_without_state, _live_entries(scheduler, survey.unloaded))]
            statuses = Counter(each.status for each in loaded) + survey.count_unloaded()
            is_whole, self.problem = survey.is_whole, self.problem or survey.problem
        else:
            assert stored is not None
            keys = stored.tasks.troubled_first(name, MAX_UNLOADED)
            entries, is_whole = list(_stored_entries(stored, keys)), len(keys) < MAX_UNLOADED
            found = Counter(each.status for each in entries)
            statuses = found if is_whole else Counter(stored.tasks.counts(name))
        troubles = Counter(each.trouble for each in entries if each.trouble)
        if stored is not None and not is_whole and not self.problem:
            self.cut_short[name] = statuses.total()
            troubles |= stored.tasks.count_late_and_failing(name)
            troubles |= Counter({each: statuses[each] for each in BROKEN})
        self.statuses += statuses
        self.troubles += troubles
        return entries

    def most_troubled(self, most: int) -> list[Entry]:
        """The worst of each scheduler, however many those are, and then others up to `most`."""
        ranked = itertools.takewhile(lambda each: each.rank < LAST_RANK, self.entries)
        troubled = [each for each in ranked if each.needs_attention]
        worst = {each.scheduler: each.path for each in reversed(troubled)}
        others = (each.path for each in troubled if each.path != worst[each.scheduler])
        shown = {*worst.values(), *itertools.islice(others, max(most - len(worst), 0))}
        return [each for each in troubled if each.path in shown]


def take(source: Source) -> Census:
    return Census(source, _all_names(source))


def _all_names(source: Source) -> list[str]:
    if isinstance(source, Stored):
        return source.tasks.schedulers()
    stored = source.cluster.schedulers() if source.cluster else []
    return list(dict.fromkeys([*source.schedulers.copy(), *stored]))


def is_troubled(scheduler: Scheduler) -> bool:
    survey = Survey(scheduler, 1)
    entries = _live_entries(scheduler, survey.loaded + survey.unloaded)
    return any(each.needs_attention for each in entries)


def matching(entries: list[Entry], scheduler: str, status_or_trouble: str) -> list[Entry]:
    """What is empty matches all."""
    if not (scheduler or status_or_trouble):
        return entries
    return [
        each
        for each in fairly(entries, 3000)
        if scheduler in ("", each.scheduler) and _has_status(each, status_or_trouble)
    ]


class Unfinished(NamedTuple):
    """Where a search left off among a scheduler's stored tasks."""

    looked_at: int
    key: str


class Search:
    """The tasks that have a status or a trouble, and a text in their path or their arguments.

    The text is matched against what is shown, so that no search gives away a secret.
    With `after`, a key, it has only the stored tasks that follow that one, in their order.
    """

    def __init__(
        self,
        source: Source,
        schedulers: Iterable[str],
        status: str,
        text: str,
        after: str | None = None,
        most: int = MAX_UNLOADED,
    ) -> None:
        self._source, self._status, self._text, self._most = source, status, text, most
        self._folded = text.casefold()
        self.unfinished: dict[str, Unfinished] = {}
        """By scheduler."""
        if after is None:
            self.entries = _troubled_first(map(self._among_all, schedulers))
        else:
            self.entries = [each for name in schedulers for each in self._in_order(name, after)]

    def _among_all(self, name: str) -> Iterable[Entry]:
        source, stored = self._source, working_store(self._source)
        scheduler = source.schedulers.get(name) if isinstance(source, Engine) else None
        if scheduler is not None and scheduler.is_local:
            stored = None
        loaded = []
        if scheduler is not None:
            # Of an evicted task that is stored, the row knows better what has become of it.
            here = loaded_tasks(scheduler) if stored is None else Survey(scheduler, 0).loaded
            loaded = list(_live_entries(scheduler, here))
        found = list(filter(self._matches, fairly(loaded)))
        if stored is None:
            return found
        others = self._in_order(name, None)
        if self._text and name in self.unfinished:  # An index finds these, however far on.
            keys = stored.tasks.keys_beginning(name, _id_part(name, self._text))
            others += filter(self._matches, _stored_entries(stored, keys))
        paths = {each.path for each in loaded}
        return [*found, *{each.key: each for each in others if each.path not in paths}.values()]

    def _in_order(self, name: str, after: str | None) -> list[Entry]:
        stored, found, looked_at = store_of(self._source), list[Entry](), 0
        assert stored is not None
        if self._status == "overdue" and after is None:  # Their index has another order.
            keys = stored.tasks.overdue(name, MAX_SEARCHED)
        else:
            indexed = None if self._status in ("", "overdue") else self._status
            keys = stored.tasks.keys(name, indexed, after)
        while page := list(itertools.islice(keys, SEARCHED_AT_ONCE)):
            for entry in filter(
                self._matches, _stored_entries(stored, self._sift(stored, name, page))
            ):
                if len(found) == self._most:
                    looked_at += page.index(entry.key)
                    self.unfinished[name] = Unfinished(looked_at, found[-1].key)
                    return found
                found.append(entry)
            looked_at += len(page)
            if looked_at >= MAX_SEARCHED:
                self.unfinished[name] = Unfinished(looked_at, page[-1])
                break
        return found

    def _sift(self, stored: Stored, name: str, keys: Sequence[str]) -> Sequence[str]:
        """The store spares the reading of most that do not match."""
        if not self._text:
            return keys
        return stored.tasks.resembling(keys, _id_part(name, self._text), self._text)

    def _matches(self, entry: Entry) -> bool:
        if not _has_status(entry, self._status):
            return False
        if self._folded in entry.path.casefold():
            return True
        row = entry.task
        if isinstance(row, Task):
            row = words.args_fields(row.state.args, row.scheduler.spec)
        return self._folded in row.get("args_text", "").casefold()


def _has_status(entry: Entry, status_or_trouble: str) -> bool:
    return status_or_trouble in ("", entry.status, entry.trouble)


def _id_part(scheduler: str, text: str) -> str:
    """What the id of a scheduler's task must hold, for its path to hold this text."""
    stem = f"{words.spell_scheduler(scheduler)}/".casefold()
    if text.casefold() in stem:
        return ""
    ends = (index + 1 for index, letter in enumerate(text) if letter == "/")
    return text[max((end for end in ends if stem.endswith(text[:end].casefold())), default=0) :]


def rows_of(source: Source, entries: Iterable[Entry]) -> list[Reply]:
    """Loaded tasks are shown as they are now, unless they have ended since the census."""
    rows, looks_left = [], MAX_ERRORS_LOOKED_UP
    for entry in entries:
        row = sources.live_row(entry.task) if isinstance(entry.task, Task) else entry.task
        if looks_left and entry.trouble == "failing" and row["last_error"] is None:
            row = row | {"last_error": _stored_error(source, entry)}
            looks_left -= 1
        if row["status"] != "stopped":
            rows.append(row)
    return rows


def _stored_error(source: Source, entry: Entry) -> str | None:
    """That of a run which failed on another node is only in the task's history."""
    if (stored := working_store(source)) is None:
        return None
    try:
        if isinstance(entry.task, Task):
            runs = entry.task.scheduler.history(entry.task.id, 1, True)
        else:
            runs = [run for *_, run in stored.tasks.runs(entry.key, 1, True)]
    except StoreError:
        return None
    return error_summary(runs[0].error) if runs else None


def _troubled_first(of_each: Iterable[Iterable[Entry]]) -> list[Entry]:
    by_rank: list[list[Entry]] = [[] for _ in range(LAST_RANK + 1)]
    for entry in fairly(itertools.chain.from_iterable(of_each), 3000):
        by_rank[entry.rank].append(entry)
    return list(itertools.chain.from_iterable(by_rank))


def _stored_entries(stored: Stored, keys: Iterable[str]) -> Iterator[Entry]:
    for seen in fairly(stored.tasks.each_seen(keys)):
        task, row = seen.task, sources.stored_row(stored, seen)
        rank = rank_of(seen.trouble or task.status, task.last_error)
        path = task_path(task.scheduler, task.task_id)
        yield Entry(task.scheduler, path, task.status, seen.trouble, rank, row, seen.key)


def _live_entries(scheduler: Scheduler, tasks: list[Task]) -> Iterator[Entry]:
    name = scheduler.name
    stem = words.spell_scheduler(name)
    now = scheduler.wall_time()
    for task in fairly(tasks):
        status = status_of(task)
        trouble = trouble_of(task, status, now)
        rank = rank_of(trouble or status, task.stats.last_error)
        yield Entry(name, f"{stem}/{spell(task.id)}", status, trouble, rank, task)


def _without_state(entry: Entry) -> Entry:
    """For a copy of a stored task."""
    copy = cast("TaskCopy", entry.task)
    return msgspec.structs.replace(entry, task=sources.live_row(copy), key=copy.key)
