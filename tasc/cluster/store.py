"""The tasks of one namespace in a store, for any thread of any process.

It holds no session and no mirror, and reads only the records that it is asked about. Each call
returns after its commit, or raises `StoreError`.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from supervisors import Clock
from supervisors.lowlevel import safe_repr
from tasc import options, store
from tasc.cluster import edits
from tasc.cluster.describing import describe_stored, schedulers_terms, trouble_of_stored
from tasc.cluster.mirror import Mirror, StoredTask, scheduler_of
from tasc.cluster.records import StoredRequest
from tasc.errors import InvalidSetting, StoreError, UnknownTask
from tasc.options import StoreUrl
from tasc.schedules import Own, Terms
from tasc.store import Store, Write
from tasc.store.connections import TIMEOUT, Connections, announce
from tasc.store.task_log import NO_SESSION, new_token
from tasc.subscriptions import ALL
from tasc.tasks.backend import TaskCommand
from tasc.tasks.behaviour import SchedulerSpec
from tasc.tasks.stats import Run, RunRecord
from tasc.tasks.task import FROM_CLIENT
from tasc.tasks.views import TaskInfo
from tasc.values.classes import classes_in
from tasc.values.showing import ShowingCodec, key_part, shown_part

Edit = Callable[[StoredTask, edits.EditContext], list[Write]]

_RECORDS_IN_A_PAGE = 500
_ALL_RECORDS = 10**9


def topic_of(url: StoreUrl, namespace: str) -> object:
    return "tasks", url.file or url.secret, namespace


class TaskStore:
    def __init__(
        self, url: StoreUrl, namespace: str, types: Iterable[type] = (), clock: Clock | None = None
    ) -> None:
        self.url, self._now = url.pinned(), time.time if clock is None else clock.time
        self._topic = topic_of(self.url, namespace)
        self._codec = ShowingCodec(types, "the client's types", takes_any=True)
        self._codecs: dict[str, ShowingCodec] = {}
        self._has_taken_namespace = False
        connect = partial(store.connect, self.url, key_part(namespace), TIMEOUT, clock, False)
        self._connections = Connections(str(url), connect, is_local=url.file is not None)

    def close(self) -> None:
        self._connections.close()

    def learn(self, spec: SchedulerSpec) -> None:
        annotated = partial(classes_in, spec.behaviour)
        self._codecs[spec.name] = ShowingCodec(spec.settings.types or (), more=annotated)

    def key_of(self, scheduler: str, task_id: Hashable) -> str:
        identity = options.read_one("task_id", task_id, self._codec_of(scheduler).identify)
        return f"{key_part(scheduler)}\t{key_part(identity)}"

    # Steering. A task is named by its key.

    def schedule(self, scheduler: str, task_id: Hashable, args: Any, own: Own | None) -> None:
        codec, key = self._codec_of(scheduler), self.key_of(scheduler, task_id)
        try:
            request = {_new_ticket(): StoredRequest(codec.pack_args(args), detached=True)}
        except ValueError as error:
            raise InvalidSetting("args", ..., str(error)) from None

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            if stored.damage:
                raise StoreError(f"{_name(key)} cannot be read: {stored.damage}; stop it first")
            return edits.enrol_for_client(codec.pack(task_id), request, own, stored, context)

        if not self._has_taken_namespace:
            self._connections.use(Store.take_namespace)
            self._has_taken_namespace = True
        self._edit(key, edit, must_exist=False)

    def reschedule(self, key: str, changes: Own) -> None:
        self._edit(key, partial(edits.reschedule, changes))

    def command(self, key: str, command: TaskCommand, due: float | None = None) -> None:
        if command == "trigger":
            self._edit(
                key, partial(edits.trigger, _new_ticket(), self._now() if due is None else due)
            )
        else:
            self._edit(
                key, edits.stop if command == "stop" else partial(edits.pause, command == "pause")
            )

    def _edit(self, key: str, edit: Edit, must_exist: bool = True) -> None:
        token, is_unanswered = new_token(), False

        def commit(db: Store) -> bool:
            nonlocal is_unanswered
            mirror = _mirror_of(db, key)
            # After the reading: if the first try lands later still, the versions refuse this one.
            if is_unanswered and db.has_committed(token):
                return True
            if must_exist and not mirror.find(key).versions:
                raise _unknown(key)
            writes = edit(mirror.find(key), edits.EditContext(mirror, NO_SESSION, self._now()))
            try:
                return not writes or db.commit(NO_SESSION, token, writes)
            except OSError:
                is_unanswered = True
                raise

        while not self._connections.use(commit):  # Another edit of this task came first.
            pass
        announce(self._topic)

    # Reading

    def task(self, key: str) -> TaskInfo:
        return self._describe(*self._existing(key))

    def task_and_trouble(self, key: str) -> tuple[TaskInfo, str | None]:
        task = self._describe(*(found := self._existing(key)))
        return task, trouble_of_stored(found[1], task, self._now())

    def some_tasks(self, keys: Sequence[str]) -> list[TaskInfo | None]:
        """`None` for each that is gone."""

        def read(db: Store) -> Mirror:
            ranges = (db.read_range(f"{key}\t", f"{key}\n", _ALL_RECORDS) for key in keys)
            return _mirror(db, [record for each in ranges for record in each])

        mirror = self._connections.use(read)
        found = map(mirror.find, keys)
        return [self._describe(mirror, each) if each.versions else None for each in found]

    def schedules(self, key: str) -> tuple[Terms, Own | None]:
        """What is known of its scheduler's schedule, and the task's own."""
        stored = self._existing(key)[1]
        own = None if stored.membership is None else stored.membership.schedule
        return schedulers_terms(stored.progress), own

    def last_message(self, key: str) -> tuple[int, Any]:
        """With its number, which is 0 if it has none that can be read."""
        codec = self._codec_of(str(shown_part(scheduler_of(key))))
        with contextlib.suppress(ValueError):
            if (progress := self._existing(key)[1].progress) is not None:
                return progress.seq, codec.unpack(progress.message)
        return 0, None

    def has_task(self, key: str) -> bool:
        return bool(self._connections.use(lambda db: db.read_range(f"{key}\t", f"{key}\n", 1)))

    def tasks(self, scheduler: str, after: str | None = None) -> Iterator[tuple[str, TaskInfo]]:
        """Each with its key, in the order of those, from the one after this key."""
        for mirror, stored in self._each_stored(scheduler, after):
            yield stored.key, self._describe(mirror, stored)

    def troubles(self, scheduler: str) -> Iterator[tuple[str, TaskInfo, str | None]]:
        """Like `tasks`, with what is wrong with each."""
        for mirror, stored in self._each_stored(scheduler, None):
            task = self._describe(mirror, stored)
            yield stored.key, task, trouble_of_stored(stored, task, self._now())

    def _each_stored(
        self, scheduler: str, after: str | None
    ) -> Iterator[tuple[Mirror, StoredTask]]:
        name = key_part(scheduler)
        first, most = f"{name}\t" if after is None else f"{after}\n", _RECORDS_IN_A_PAGE
        while True:
            records, mirror = self._connections.use(
                partial(_read, first=first, end=f"{name}\n", most=most)
            )
            found = sorted(mirror.of(name), key=lambda stored: f"{stored.key}\t")
            whole = found if len(records) < most else found[:-1]  # The last may go on in the next.
            yield from ((mirror, stored) for stored in whole)
            if len(records) < most:
                return
            first, most = (f"{whole[-1].key}\n", most) if whole else (first, most * 2)

    def history(self, scheduler: str, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        key = key_part(scheduler) if task_id is ALL else self.key_of(scheduler, task_id)
        return [run for *_, run in self.runs(key, limit, failed)]

    def runs(self, key: str, limit: int, failed: bool) -> list[tuple[int, str, Run]]:
        """Of a task or a scheduler, the newest first: each one's position and scheduler, and it."""
        scheduler = str(shown_part(scheduler_of(key)))
        rows, found = self._connections.use(lambda db: db.runs(key, limit, failed)), []
        for position, _, body in rows:
            # It may be damaged.
            with contextlib.suppress(ValueError, msgspec.DecodeError, TypeError, OverflowError):
                id, *fields = msgspec.json.decode(body)
                record = RunRecord(*fields[: len(RunRecord._fields)])
                found.append(
                    (position, scheduler, record.as_run(self._codec_of(scheduler).unpack(id)))
                )
        return found

    def schedulers(self) -> list[str]:
        """Those that have tasks, or a history."""

        def read(db: Store) -> list[str]:
            names, first = db.schedulers_with_runs(), '"'
            while records := db.read_range(first, "$", 1):  # A name starts with `"` or `#`.
                names.append(name := scheduler_of(records[0].key))
                first = f"{name}\n"
            return names

        return sorted({str(shown_part(name)) for name in self._connections.use(read)})

    def nodes(self) -> list[str]:
        return sorted(self._connections.use(Store.live_sessions).values())

    def add_activity(self, sample: Sequence[float]) -> None:
        self._connections.use(lambda db: db.add_activity(sample))

    def activity(self) -> list[tuple[Any, ...]]:
        return self._connections.use(Store.activity)

    def now(self) -> float:
        return self._now()

    def _existing(self, key: str) -> tuple[Mirror, StoredTask]:
        mirror = self._connections.use(partial(_mirror_of, key=key))
        if not mirror.find(key).versions:
            raise _unknown(key)
        return mirror, mirror.find(key)

    def _describe(self, mirror: Mirror, stored: StoredTask) -> TaskInfo:
        scheduler = str(shown_part(scheduler_of(stored.key)))
        return describe_stored(scheduler, stored, mirror, self._codec_of(scheduler), self._now())

    def _codec_of(self, scheduler: str) -> ShowingCodec:
        return self._codecs.get(scheduler, self._codec)


def _read(db: Store, first: str, end: str, most: int) -> tuple[list[Write], Mirror]:
    records = db.read_range(first, end, most)
    return records, _mirror(db, records)


def _mirror(db: Store, records: list[Write]) -> Mirror:
    mirror = Mirror(sorted(records, key=lambda record: record.version or 0))
    mirror.nodes.update(db.live_sessions())
    return mirror


def _mirror_of(db: Store, key: str) -> Mirror:
    return _read(db, f"{key}\t", f"{key}\n", _ALL_RECORDS)[1]


def _new_ticket() -> str:
    return f"{FROM_CLIENT}{new_token()}"


def _name(key: str) -> str:
    scheduler, task = (safe_repr(shown_part(part)) for part in key.split("\t"))
    return f"task {task} of scheduler {scheduler}"


def _unknown(key: str) -> UnknownTask:
    return UnknownTask(f"the store has no {_name(key)}; schedule it first")
