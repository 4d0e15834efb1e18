"""The tasks of one namespace in a store, for any thread of any process.

It holds no session, and reads only the rows that it is asked about. Each call returns after its
commit, or raises `StoreError`.
"""

import contextlib
import heapq
import itertools
import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from supervisors import Clock
from supervisors.lowlevel import safe_repr
from tasc import options
from tasc.cluster import edits, sql
from tasc.cluster.outbox import Intent, Turn
from tasc.cluster.peers import NODE, Peers
from tasc.cluster.records import Declaration, Roster, Row, StoredRequest, in_ms, scheduler_of
from tasc.cluster.tables import PAGE, TaskTables, new_token
from tasc.errors import InvalidSetting, RemoteError, StoreError, UnknownTask
from tasc.options import StoreUrl
from tasc.schedules import CronTimes, Own, Terms, zone_named
from tasc.store import opening
from tasc.store.connections import Connections, announce
from tasc.store.database import Database, Rows, Statement
from tasc.store.mail import topic_of
from tasc.subscriptions import ALL
from tasc.tasks.backend import Steering, TaskCommand
from tasc.tasks.behaviour import SchedulerSpec
from tasc.tasks.stats import Run, RunRecord
from tasc.tasks.task import FROM_CLIENT
from tasc.tasks.views import MAX_UNLOADED, OVERDUE_SECONDS, TaskInfo, trouble_by
from tasc.values.classes import classes_in
from tasc.values.codec import to_text
from tasc.values.showing import ShowingCodec, key_part, shown_part

T = TypeVar("T")

FIRST_PAGE = 101
_UNKNOWN = Terms(None, None, UTC, is_partial=True)
_INDEXED = "active", "dormant", "lingering", "paused", "unreadable", "evicted", "expired"
_TROUBLED_FIRST = "evicted", "unreadable", "failing", "overdue", "dormant", "paused", None


class Seen(NamedTuple):
    """A stored task, for a person to look at."""

    key: str
    task: TaskInfo
    trouble: str | None
    args: Any


class TaskStore:
    def __init__(
        self,
        url: StoreUrl,
        namespace: str,
        connections: Connections[Database],
        types: Iterable[type] = (),
        clock: Clock | None = None,
    ) -> None:
        self.url, self.now = url.pinned(), time.time if clock is None else clock.time
        self._namespace, self._connections, self._clock = key_part(namespace), connections, clock
        self.topic = topic_of(self.url, self._namespace)
        self._codec = ShowingCodec(types, "the client's types", takes_any=True)
        self._codecs: dict[str, ShowingCodec] = {}
        self.specs: dict[str, SchedulerSpec] = {}
        self._types, self._has_taken_namespace = tuple(types), False

    def learn(self, spec: SchedulerSpec) -> None:
        annotated = partial(classes_in, spec.behaviour)
        self._codecs[spec.name] = ShowingCodec(spec.settings.types or (), more=annotated)
        self.specs[spec.name] = spec

    def learn_annotations(self, scheduler: str, behaviour: type) -> None:
        """For a client that names a scheduler by its class, and knows no more of it."""
        if scheduler not in self._codecs:
            annotated = partial(classes_in, behaviour)
            self._codecs[scheduler] = ShowingCodec(self._types, more=annotated, takes_any=True)

    def key_of(self, scheduler: str, task_id: Hashable) -> str:
        identity = options.read_one("task_id", task_id, self.codec_of(scheduler).identify)
        return f"{key_part(scheduler)}\t{key_part(identity)}"

    # Steering. A task is named by its key.

    def scheduling(self, scheduler: str, task_id: Hashable, args: Any, own: Own | None) -> Intent:
        """For `write`."""
        codec, key = self.codec_of(scheduler), self.key_of(scheduler, task_id)
        try:
            request = {_new_ticket(): StoredRequest(codec.pack_args(args), detached=True)}
        except ValueError as error:
            raise InvalidSetting("args", ..., str(error)) from None
        return Intent(key, partial(edits.join, codec.pack(task_id), request, False, own))

    def schedule(self, scheduler: str, task_id: Hashable, args: Any, own: Own | None) -> None:
        self.write([self.scheduling(scheduler, task_id, args, own)])

    def reschedule(self, key: str, changes: Own) -> None:
        self._steer(key, partial(edits.reschedule, changes))

    def command(self, key: str, command: TaskCommand, due: float | None = None) -> None:
        if command == "stop" and self._bury_unaddressed(key):
            return
        self._steer(key, self._edit_for(command, due), command in ("pause", "trigger"))

    def _bury_unaddressed(self, key: str) -> bool:
        """Stop a task that so far is only the messages to it. Says whether it was such a one."""

        def bury(tables: TaskTables) -> list[bool]:
            return [tables.bury_unaddressed(key, box, self.now()) for box in ("ready", "delayed")]

        return not self.has_task(key) and any(self.use(bury)) and not self.has_task(key)

    def command_all(self, keys: Iterable[str], command: TaskCommand) -> Iterator[int]:
        """A commit for each page of them. After each it says how many took the command."""
        for rows, _ in self._pages(keys):
            edit = self._edit_for(command, None)
            intents = [Intent(row.key, edit) for row in rows if _takes(row, command)]
            if intents:
                self._edit(intents, lambda _: None)
            yield len(intents)

    def _edit_for(self, command: TaskCommand, due: float | None) -> edits.Edit:
        if command == "trigger":
            return partial(edits.trigger, _new_ticket(), self.now() if due is None else due)
        return edits.COMMANDS[command]

    def _steer(self, key: str, edit: edits.Edit, must_be_active: bool = False) -> None:
        def check(row: Row) -> None:
            if not row.exists:
                raise _unknown(key)
            if must_be_active and row.status in ("evicted", "expired"):
                raise halted_error(key, row.status)
            if edit is not edits.stop:
                _check_readable(row)

        self._edit([Intent(key, edit)], check)

    def write(self, intents: Sequence[Intent], also: Sequence[Statement] = ()) -> Rows | None:
        """Make these edits and run those statements, in one commit.

        Returns the rows of the last statement, unless the store's answer was lost.
        """
        if not self._has_taken_namespace:
            namespace, clock = self._namespace, self._clock
            self._connections.use(lambda db: opening.take_namespace(db, namespace, clock, False))
            self._has_taken_namespace = True
        return self._edit(intents, _check_readable, also)

    def _edit(
        self,
        intents: Sequence[Intent],
        check: Callable[[Row], None],
        also: Sequence[Statement] = (),
    ) -> Rows | None:
        lines: dict[str, list[Intent]] = {}
        for intent in intents:
            lines.setdefault(intent.key, []).append(intent)
        token, is_unanswered = new_token(), False

        def commit(tables: TaskTables) -> list[Rows] | None:
            nonlocal is_unanswered
            rows, live = tables.rows(list(lines))
            # After the reading: if the first try lands later still, the editions refuse this one.
            if is_unanswered and tables.read(sql.FIND_TURN, token=token):
                return []
            turn = Turn(edits.Context(tables.session, live, self.now()))
            for key, line in lines.items():
                check(rows[key])
                turn.add_edits(line, rows[key])
            try:
                return tables.commit(turn, token, also)
            except OSError:
                is_unanswered = True
                raise

        results = None
        while results is None:  # Another edit of one of them came first.
            results = self.use(commit)
        announce(self.topic)
        return results[-1] if results else None

    # Finding keys. Each reads a page at a time, as far as it is asked.

    def keys(
        self, scheduler: str, status: str | None = None, after: str | None = None, text: str = ""
    ) -> Iterator[str]:
        """In their order: those that may have this status, or else this text in their id."""
        name, most = key_part(scheduler), FIRST_PAGE
        while keys := self.use(partial(_page, name, status, after, most, text=text)):
            yield from keys
            if len(keys) < most:
                return
            after, most = keys[-1], PAGE

    def troubled_first(self, scheduler: str, most: int, spared: Container[str] = ()) -> list[str]:
        """Up to `most` keys but the spared."""
        found: dict[str, None] = {}
        for kind in _TROUBLED_FIRST:
            keys = (
                self.overdue(scheduler, most) if kind == "overdue" else self.keys(scheduler, kind)
            )
            new = (key for key in keys if key not in spared and key not in found)
            found |= dict.fromkeys(itertools.islice(new, most - len(found)))
        return list(found)

    def resembling(self, keys: Sequence[str], id_text: str, text: str) -> list[str]:
        """Those that may have the one text in their id, or the other in their arguments."""
        words = "%".join(["", *re.findall("[a-z0-9]+", text.lower()), ""])
        patterns: dict[str, Any] = {"in_id": _id_pattern(id_text), "in_request": words}
        patterns["in_args"] = f'%"args":{words}"state":%'
        wanted = to_text([[key] for key in keys])
        return sorted(self.use(lambda tables: tables.keys(sql.RESEMBLING, keys=wanted, **patterns)))

    def overdue(self, scheduler: str, most: int) -> Iterator[str]:
        """The latest to be due come last."""
        values = {"scheduler": key_part(scheduler), "until": in_ms(self.now() - OVERDUE_SECONDS)}
        yield from self.use(lambda tables: tables.keys(sql.OVERDUE, most, **values))

    def keys_beginning(self, scheduler: str, text: str) -> Iterator[str]:
        """Some whose ids are texts or numbers that may begin with this text."""
        stem, escaped = f"{key_part(scheduler)}\t", json.dumps(text)[1:-1]
        yield stem + escaped
        for start in (f'{stem}"{escaped}', stem + escaped, f"{stem}#"):
            following = itertools.islice(self.keys(scheduler, after=start), FIRST_PAGE)
            yield from (key for key in following if key.startswith(start))

    def keys_like(self, scheduler: str, text: str) -> Iterator[str]:
        """Some whose ids may be written as this text, or begin with it."""
        yield from self.keys_beginning(scheduler, text)
        # An id such as a date has no literal. Its key sorts after those of texts and numbers,
        # and has the same words, or else the same numbers, or else neither.
        numbers = " ".join(re.findall(r"\d+", text))
        for words in dict.fromkeys((text, numbers, "")):
            found = self.keys(scheduler, after=f"{key_part(scheduler)}\t:", text=words)
            yield from itertools.islice(found, MAX_UNLOADED)

    # Reading rows

    def rows(self, keys: Sequence[str]) -> tuple[list[Row], Peers]:
        """One for each key, stored or not."""
        schedulers = set(map(scheduler_of, keys))
        scheduler = schedulers.pop() if len(schedulers) == 1 else ""
        rows, peers = self.use(lambda tables: (tables.rows(keys)[0], tables.peers(scheduler)))
        return [rows[key] for key in keys], peers

    def each_row(
        self, scheduler: str, status: str | None = None, after: str | None = None
    ) -> Iterator[tuple[Row, Peers]]:
        """In the order of their keys, from the one after this. `failing` counts as a status."""
        for row, peers in self.rows_of(self.keys(scheduler, status, after)):
            if status in (None, "failing", status_of_row(row, peers)):
                yield row, peers

    def rows_of(self, keys: Iterable[str]) -> Iterator[tuple[Row, Peers]]:
        """Those that are stored, read a page at a time."""
        for rows, peers in self._pages(keys):
            yield from ((row, peers) for row in rows)

    def _pages(self, keys: Iterable[str]) -> Iterator[tuple[list[Row], Peers]]:
        remaining, most = iter(keys), FIRST_PAGE
        while page := list(itertools.islice(remaining, most)):
            rows, peers = self.rows(page)
            yield [row for row in rows if row.exists], peers
            most = PAGE

    def has_task(self, key: str) -> bool:
        return self.rows([key])[0][0].exists

    def has_tasks(self, scheduler: str) -> bool:
        return bool(self.use(partial(_page, key_part(scheduler), None, None, 1)))

    def counts(self, scheduler: str) -> dict[str, int]:
        """How many of its tasks have each status, as a client sees them."""
        name = key_part(scheduler)

        def count(tables: TaskTables) -> dict[str, int]:
            counts = {s: tables.count(sql.COUNT_WITH_STATUS, name, status=s) for s in _INDEXED}
            shown = "remote" if tables.peers(name).is_served(name) else "dormant"
            counts[shown] = counts.pop("active") + counts.get(shown, 0)
            return {status: count for status, count in counts.items() if count}

        return self.use(count)

    def count_late_and_failing(self, scheduler: str) -> Counter[str]:
        """As far as the indexes know. They miss an overdue task that a node holds, or has left."""
        name, until = key_part(scheduler), in_ms(self.now() - OVERDUE_SECONDS)

        def count(tables: TaskTables) -> Counter[str]:
            failing = tables.count(sql.COUNT_FAILING, name)
            overdue = tables.count(sql.COUNT_OVERDUE, name, until=until)
            return Counter(failing=failing, overdue=overdue)

        return self.use(count)

    def holdings(self) -> Iterator[tuple[str, tuple[str, ...], int]]:
        """Of what live nodes own: a scheduler, a priority list, and how many tasks have both."""
        peers = self.use(TaskTables.peers)
        read = partial(TaskTables.read, text=sql.HOLDINGS, second_holder=f'%","{NODE}%')
        for session in peers.names:
            for name, roster, count in self.use(partial(read, peer=session)):
                holders: tuple[str, ...] = ()
                with contextlib.suppress(msgspec.DecodeError):
                    holders = msgspec.json.decode(roster, type=Roster).sessions if roster else ()
                yield scheduler_in(name), peers.names_of(holders or [session]), count

    def _existing(self, key: str) -> tuple[Row, Peers]:
        [row], peers = self.rows([key])
        if not row.exists:
            raise _unknown(key)
        return row, peers

    # Describing tasks

    def task(self, key: str) -> TaskInfo:
        return self._describe(*self._existing(key))

    def seen(self, key: str) -> Seen:
        return self._see(*self._existing(key))

    def steering(self, key: str) -> Steering:
        return self._existing(key)[0].steering

    def tasks(
        self, scheduler: str, after: str | None = None, status: str | None = None
    ) -> Iterator[tuple[str, TaskInfo]]:
        """Each with its key."""
        for row, peers in self.each_row(scheduler, status, after):
            yield row.key, self._describe(row, peers)

    def each_seen(self, keys: Iterable[str]) -> Iterator[Seen]:
        """Those that are stored."""
        return itertools.starmap(self._see, self.rows_of(keys))

    def _see(self, row: Row, peers: Peers) -> Seen:
        task, args = self._describe(row, peers), ()
        with contextlib.suppress(ValueError):
            if row.packed_args is not None:
                args = self.codec_of(task.scheduler).unpack(row.packed_args)
        return Seen(row.key, task, _trouble(row, task, self.now()), args)

    def schedules(self, key: str) -> tuple[Terms, Own | None]:
        """What is known of its scheduler's schedule, and the task's own."""
        row, peers = self._existing(key)
        return _schedulers_terms(row, peers), row.roster.schedule if row.roster else None

    def last_message(self, key: str) -> tuple[int, Any]:
        """With its number, which is 0 if it has none that can be read."""
        progress = self._existing(key)[0].progress
        with contextlib.suppress(ValueError):
            if progress is not None:
                return progress.seq, self.codec_of(scheduler_in(key)).unpack(progress.message)
        return 0, None

    def _describe(self, row: Row, peers: Peers) -> TaskInfo:
        """The counts are each node's own, and so are 0."""
        scheduler, roster, progress = scheduler_in(row.key), row.roster, row.progress
        codec, nodes = self.codec_of(scheduler), peers.names_of(row.holders)
        facts: dict[str, Any] = {"task_id": shown_part(row.key.partition("\t")[2])}
        facts |= dict.fromkeys(("state", "interval", "next_due"))
        facts |= {"status": status_of_row(row, peers), "last_error": error_of_row(row)}
        try:
            if roster is not None:
                facts["task_id"] = codec.unpack(roster.id)
                facts |= _of_schedule(row, peers, self.now())
                facts["state"] = progress and codec.unpack(progress.read_state())
        except (ValueError, OverflowError) as error:
            facts |= {"status": "unreadable", "last_error": unreadable(error)}
        facts |= dict.fromkeys(("subscribers", "runs", "crashes", "timeouts", "abandoned"), 0)
        facts |= {"owner": nodes[0] if nodes else None, "nodes": nodes, "detached": row.is_detached}
        return TaskInfo(scheduler=scheduler, **facts)

    # The rest of the namespace

    def history(self, scheduler: str, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        key = key_part(scheduler) if task_id is ALL else self.key_of(scheduler, task_id)
        return [run for *_, run in self.runs(key, limit, failed)]

    def runs(self, key: str, limit: int, failed: bool) -> list[tuple[int, str, Run]]:
        """Of a task or a scheduler, the newest first: each one's position and scheduler, and it."""
        scheduler, found = scheduler_in(key), []
        for position, body in self.use(lambda tables: tables.runs(key, limit, failed)):
            # It may be damaged.
            with contextlib.suppress(ValueError, msgspec.DecodeError, TypeError, OverflowError):
                id, *fields = msgspec.json.decode(body)
                record = RunRecord(*fields[: len(RunRecord._fields)])
                run = record.as_run(self.codec_of(scheduler).unpack(id))
                found.append((position, scheduler, run))
        return found

    def schedulers(self, with_histories: bool = True) -> list[str]:
        """Those that have tasks, and perhaps those that only have a history."""
        names = self.use(lambda tables: tables.schedulers(with_histories))
        return sorted(map(scheduler_in, names))

    def nodes(self) -> list[str]:
        return sorted(each.name for each in self.use(TaskTables.sessions) if each.is_alive)

    def declared(self) -> Iterator[tuple[str, str, str]]:
        """What the live nodes can run: a node, a kind of thing, and its name."""
        nodes = self.use(TaskTables.peers).names
        for session, kind, name in self.use(partial(TaskTables.read, text=sql.ALL_DECLARED)):
            if session in nodes:
                yield nodes[session], kind, scheduler_in(name) if kind == "scheduler" else name

    def problems(self) -> list[str]:
        """What keeps tasks from running, whichever node is asked."""
        problems, peers = [], self.use(TaskTables.peers)
        for scheduler in self.schedulers(with_histories=False):
            name = key_part(scheduler)
            count = partial(TaskTables.count, text=sql.COUNT_WITH_STATUS, scheduler=name)
            idle = 0
            if not peers.is_served(name):
                idle = self.use(partial(count, status="active"))
                idle += self.use(partial(count, text=sql.COUNT_DORMANT_FOR_GOOD, status="dormant"))
            if idle:
                problems.append(
                    f"no live node runs the {stored_tasks(idle)} of the scheduler {scheduler!r}; "
                    "start one that has it, or stop the tasks"
                )
            if unread := self.use(partial(count, status="unreadable")):
                problems.append(
                    f"{stored_tasks(unread)} of the scheduler {scheduler!r} cannot be read"
                )
        return problems

    def wake_nodes(self) -> None:
        """Those in this process."""
        announce(self.topic)

    def add_activity(self, sample: Sequence[float]) -> None:
        self.use(lambda tables: tables.add_activity(sample))

    def activity(self) -> list[tuple[Any, ...]]:
        return self.use(lambda tables: tables.read(sql.READ_ACTIVITY))

    def use(self, work: Callable[[TaskTables], T]) -> T:
        namespace, clock = self._namespace, self._clock
        return self._connections.use(lambda database: work(TaskTables(database, namespace, clock)))

    def codec_of(self, scheduler: str) -> ShowingCodec:
        return self._codecs.get(scheduler, self._codec)


def _page(
    scheduler: str,
    status: str | None,
    after: str | None,
    most: int,
    tables: TaskTables,
    text: str = "",
) -> list[str]:
    """The next keys of tasks that may have this status, or else this text in their id."""
    indexed = [status or ""]
    if status in ("remote", "dormant"):
        is_served = tables.peers(scheduler).is_served(scheduler)
        indexed += ["active"] if is_served == (status == "remote") else []
    statement = {None: sql.LISTED, "failing": sql.FAILING}.get(status, sql.WITH_STATUS)
    read = partial(tables.page, sql.MATCHING if text else statement, scheduler, after, most=most)
    pages = [read(status=each, pattern=_id_pattern(text)) for each in indexed]
    return list(heapq.merge(*pages))[:most]


def _id_pattern(text: str) -> str:
    words = re.findall("[a-z0-9]+", json.dumps(text).lower())
    return "%".join(["", "\t", "\t", *words, ""])


def _takes(row: Row, command: TaskCommand) -> bool:
    if command == "stop":
        return True
    halted = ("expired",) if command == "resume" else ("evicted", "expired")
    return not row.damage and row.status not in halted


# What can be said of a row without its scheduler


def status_of_row(row: Row, peers: Peers) -> str:
    if row.status != "active":
        return row.status
    is_held = any(each in peers.names for each in row.holders)
    is_served = row.is_free and peers.is_served(scheduler_of(row.key))
    return "remote" if is_held or is_served else "dormant"


def error_of_row(row: Row) -> BaseException | None:
    if row.roster is None or row.damage:
        return unreadable(row.damage)
    if row.roster.error is None:
        return None
    name, text, traceback = row.roster.error
    return StoreError(text) if row.status == "unreadable" else RemoteError(name, text, traceback)


def _trouble(row: Row, task: TaskInfo, now: float) -> str | None:
    progress = row.progress
    is_running = progress is not None and progress.started is not None and task.owner is not None
    due = None if is_running or task.next_due is None else task.next_due.timestamp()
    return trouble_by(task.status, progress is not None and progress.is_failing, due, now)


def _schedulers_terms(row: Row, peers: Peers) -> Terms:
    settings = peers.last_settings.get(scheduler_of(row.key))
    if settings is not None:
        declared = msgspec.json.decode(settings, type=Declaration)
        with contextlib.suppress(ValueError):  # This host may lack the zone.
            return Terms(None, None, zone_named(declared.zone)).with_text(declared.schedule)
    # No node has declared it since the store was migrated. It may show through the progress.
    progress = row.progress
    if progress is None or not {"cron", "interval"}.isdisjoint(progress.own or ()):
        return _UNKNOWN
    return _UNKNOWN.with_text(progress.schedule)


def _of_schedule(row: Row, peers: Peers, now: float) -> dict[str, Any]:
    roster, progress = row.roster, row.progress
    assert roster is not None
    terms = _schedulers_terms(row, peers).with_own(roster.schedule)
    if progress is not None and (roster.schedule or None) == (progress.own or None):
        terms = terms.with_text(progress.schedule)._replace(interval=progress.interval)
        due = progress.due
    else:  # No node has planned by this schedule yet.
        line = None if terms.cron is None else CronTimes(terms.cron, terms.zone)
        due = None if line is None else line.after(max(now, terms.start - 0.001))
    if due is not None and (due == math.inf or due > terms.end):
        due = None
    if progress is not None and (progress.retry or progress.owed):
        due = (progress.retry or progress.owed)[0]
    if progress is not None and due is not None:
        due = max(due, progress.backoff_ends or due)

    def moment(time: float | None) -> datetime | None:
        return None if time is None else datetime.fromtimestamp(time, terms.zone)

    return {
        "schedule": terms.in_words(),
        "interval": None if terms.interval is None else round(terms.interval * 1000),
        "next_due": None if roster.paused or roster.halted else moment(due),
        "last_success": moment(progress.succeeded_at if progress else None),
    }


# Errors


def unreadable(cause: object) -> StoreError:
    return StoreError(f"the stored task cannot be read: {cause}. Stopping the task discards it")


def _check_readable(row: Row) -> None:
    if row.damage:
        raise StoreError(f"{task_in_words(row.key)} cannot be read: {row.damage}; stop it first")


def halted_error(key: str, status: str) -> UnknownTask:
    remedy = "resume it" if status == "evicted" else "give it a later end"
    return UnknownTask(f"{task_in_words(key)} is {status}; {remedy}, or schedule it anew")


def _unknown(key: str) -> UnknownTask:
    return UnknownTask(f"the store has no {task_in_words(key)}; schedule it first")


def task_in_words(key: str) -> str:
    scheduler, task = (safe_repr(shown_part(part)) for part in key.split("\t"))
    return f"task {task} of scheduler {scheduler}"


def stored_tasks(count: int) -> str:
    return f"{count:,} stored task{'s' * (count > 1)}"


def scheduler_in(key: str) -> str:
    return str(shown_part(scheduler_of(key)))


def _new_ticket() -> str:
    return f"{FROM_CLIENT}{new_token()}"
