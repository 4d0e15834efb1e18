"""Stored jobs and groups as a caller holds them: copies of rows, which one read keeps fresh."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from _thread import RLock
from collections.abc import Callable, Container
from typing import Any, Self, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import Timer, after_fork, guarded
from tasc.durable import client_sql
from tasc.durable.job_store import JobStore
from tasc.durable.rows import GROUP_NAME, JobRow, read_args, read_error, read_progress, read_result
from tasc.errors import BadResult, StoreError, TascError, UnknownJob
from tasc.execution.env import forbid_blocking, is_on_a_loop
from tasc.jobs.job import NOT_QUEUED, FailedAttempt, Job, JobFuture, group_failed
from tasc.jobs.lifecycle import CANCELLED, ERROR, PURGED, SUCCESS, UNDO_FAILED, JobState, JobStatus
from tasc.jobs.partitions import Seat, forbid_waiting_behind_caller
from tasc.log import log
from tasc.store.connections import BUSY_POLL_SECONDS, listen_for_news, poll_pause
from tasc.values.codec import to_text

T = TypeVar("T")

REST_FACTOR = 3
"""After a read a watcher rests this many times as long, so that handles cannot swamp the store."""
NOT_STORED = "it is not stored until its `with` block ends"
_UNREAD, _MAYBE_UNCOMMITTED = "unread", ""
"""The versions of a job that is surely in the store, and of one that may not be there yet."""

_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class StoredJob(Job[T]):
    """Two handles of one job are equal."""

    _record: StoredFuture
    _hashed_id = ""

    def __init__(self, watcher: Watcher, id: str, name: str, pool: str) -> None:
        self._record = StoredFuture(watcher, id, name, pool, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredJob) and other._identity() == self._identity()

    def __hash__(self) -> int:
        self._hashed_id = self._identity()
        return hash(self._hashed_id)

    def _identity(self) -> str:
        # At the end of a batch a repeat takes another's id, but a set may hold it by then.
        return self._hashed_id or str(self.id)


def future_of(job: StoredJob[Any]) -> StoredFuture:
    return job._record


def job_from(watcher: Watcher, row: JobRow) -> StoredJob[Any]:
    job = StoredJob[Any](watcher, row.id, row.name, row.pool)
    future_of(job).load(row)
    return job


class StoredFuture(JobFuture):
    """A copy of a job's row, which is read when someone looks."""

    is_durable = True

    __slots__ = (
        "_is_seen",
        "follows_seat",
        "handle",
        "is_awaited",
        "is_posted",
        "is_stored",
        "pool",
        "queued_in",
        "row",
        "version",
        "watcher",
    )

    def __init__(
        self, watcher: Watcher, id: str | None, name: str, pool: str, handle: object
    ) -> None:
        JobState.__init__(self)
        self.id, self.name, self.pool, self.lock = id, name, pool, guarded(RLock())
        self.watcher, self.handle = watcher, weakref.ref(handle)
        self.ended_as = self.result = self.error = None
        self.callbacks = self._waiters = self._future_waiters = None
        self.row: JobRow | None = None
        self.version = _UNREAD
        self.is_stored = self.is_awaited = self._is_seen = False
        self.is_posted = False
        """True if it is sure to be stored when its caller's transaction commits."""
        self.queued_in: str | None = None
        """Its partition, until its row has been read."""
        self.follows_seat: Seat | None = None
        """That of the job which queued it, if one of its dependencies needs that."""

    # What its pool tells it

    def on_stored(self, id: str, is_committed: bool) -> None:
        """`id` is another job's if that one had the key."""
        self.id, self.version = id, _UNREAD if is_committed else _MAYBE_UNCOMMITTED
        self.is_stored = True
        if self.is_awaited:
            self.watcher.catch_up(self)

    def on_committed(self) -> None:
        with self.lock:
            if self.version == _MAYBE_UNCOMMITTED:
                self.version = _UNREAD

    def on_never_stored(self, why: str) -> None:
        with self.lock:
            self.status, self.cancel_reason = CANCELLED, why
            self._end(CANCELLED)

    # Reading

    def look(self) -> Self:
        if not self.needs_watching():
            return self
        if is_on_a_loop():
            self.watcher.catch_up(self)
            return self
        # A callback has it watched, which does not mean that it has been read.
        is_unread = self.row is None and not self._is_seen
        self._is_seen = True
        if not self.watcher.watch(self) or is_unread:
            with contextlib.suppress(StoreError):  # The watcher logs it, and tries again.
                self.watcher.refresh([self])
        return self

    @property
    def partition(self) -> str | None:
        return self.queued_in if self.row is None else self.row.partition

    def needs(self, seat: Seat) -> bool:
        if self.pool == seat.owner.name and self.partition == seat.partition:
            return bool(self.watcher.store.topic == getattr(seat.owner, "topic", None))
        return self.follows_seat == seat

    def needs_watching(self) -> bool:
        if not self.is_stored or self.status is PURGED or self.handle() is None:
            return False
        return self.ended_as is None or (self.row is not None and self.row.may_be_undone)

    def load(self, row: JobRow) -> None:
        """Take a row that has just been read, so that the first look need not read it again."""
        self.is_stored = True
        self.update(row)
        if self.needs_watching():
            self.watcher.watch(self)
            self.watcher.wake()  # The news of a change may have come since the row was read.

    def update(self, row: JobRow | None, replaces: str | None = None) -> bool:
        """False if another read has moved this handle on from version `replaces`: read again."""
        if row is None:
            self._on_missing()
            return True
        if row.same_as is not None:
            self.on_stored(row.same_as, is_committed=True)
            return False
        result, error = self._outcome_of(row) if self.ended_as is None else (None, None)
        with self.lock:
            if self.ended_as is not None and row.ended_as is not self.ended_as:
                return True  # An older read, or the job was retried through another handle.
            if replaces is not None and self.version not in (replaces, row.version):
                return False
            self.row, self.version, self.name, self.pool = row, row.version, row.name, row.pool
            self.status, self.attempts, self.steps = row.status, row.attempts, row.steps()
            if self.ended_as is None and row.ended_as is not None:
                self.error, self.cancel_reason = error, row.reason
                self._end(row.ended_as, result)
        return True

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if (row := self.look().row) is None:
            raise StoreError(
                f"{self} has not been read; use `await pool.ajob(id)` on an event loop"
            )
        try:
            args, kwargs = read_args(self.watcher.store.terms(row.pool).codec, row.args)
        except ValueError as error:
            raise StoreError(f"the arguments of {self} cannot be read: {error}") from None
        return tuple(args), kwargs

    def saved_progress(self) -> Any:
        row = self.row
        return row and read_progress(self.watcher.store.terms(row.pool).codec, row.progress)

    def failed_attempts(self) -> tuple[FailedAttempt, ...]:
        return () if self.row is None else tuple(self.row.failed_attempts())

    def _outcome_of(self, row: JobRow) -> tuple[Any, BaseException | None]:
        if row.ended_as is None:
            return None, None
        if row.ended_as is not SUCCESS or row.result is None:
            return None, None if row.error is None else read_error(row.error)
        try:
            return read_result(self.watcher.store.terms(row.pool).codec, row.result), None
        except BadResult as error:
            return None, error
        except ValueError as error:
            return None, StoreError(f"{self} succeeded, but its result cannot be read: {error}")

    def _on_missing(self) -> None:
        with self.lock:
            self.status = PURGED
            if self.ended_as is None:
                remedy = "give it a retention, or give its pool a longer keep"
                self.error = UnknownJob(f"{self} was purged before it was read; {remedy}")
                self._end(ERROR)

    def _end(self, status: JobStatus, result: object = None) -> None:
        self.settle(status, result, self.handle())
        if self.callbacks:
            run = functools.partial(self.run_callbacks, BaseException)
            ActorSystem.default().workers.submit(run)

    # Waiting

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        if not self.is_stored and timeout is None:
            raise TascError(f"{self} cannot end, since {NOT_STORED}; wait after it")
        if timeout != 0:
            if blocking_call is not None:
                forbid_blocking(blocking_call, "await")
            self.is_awaited = True
        self.look()
        if timeout != 0:
            forbid_waiting_behind_caller(self)
            if self.needs_watching():
                self.watcher.expect_news()
        return None

    def future_waiters(self) -> list[Any]:
        self._keep_watched()
        return super().future_waiters()

    def add_callback(self, callback: Callable[[], object]) -> None:
        self._keep_watched()
        super().add_callback(callback)

    def _keep_watched(self) -> None:
        self.is_awaited = True
        if self.needs_watching():
            self.watcher.catch_up(self)

    # Steering

    def cancel(self, aborts: bool) -> None:
        if self.ended_as is None:
            name = "abort()" if aborts else "cancel()"
            self.check_may_steer(name)
            store, reason = self.watcher.store, f"by {name}"
            if not aborts:
                store.steer(client_sql.CANCEL, id=self.id, reason=reason)
            elif (row := store.find(self.id)) is not None:
                store.abort(row, reason)
            self.watcher.refresh([self])

    def retry(self, handle: Job[Any]) -> StoredFuture:
        self.check_may_steer("retry()")
        was_retried = self.watcher.store.steer(client_sql.RETRY, id=self.id)
        row = self.watcher.store.find(self.id)
        if row is None:
            raise UnknownJob(f"{self} has been purged; queue it anew")
        if not was_retried and row.group is not None:
            raise TascError(f"{self} is a member of a group, and cannot run alone; queue it anew")
        if not was_retried:
            raise TascError(f"{self} is {row.status}; only an error or a cancelled job is retried")
        future = self
        if self.ended_as is not None:  # A future ends only once.
            future = StoredFuture(self.watcher, self.id, self.name, self.pool, handle)
        future.load(row)
        return future

    def check_may_steer(self, name: str) -> None:
        forbid_blocking(name, f"await a{name}")
        if not self.is_stored:
            raise TascError(f"{name} cannot reach {self}, since {NOT_STORED}")
        if self.row is None:  # It may have turned out to be another job.
            self.watcher.refresh([self])

    # As the dependency of another job

    def id_as_dependency(self, topic: object, unstored: Container[str]) -> str:
        if topic != self.watcher.store.topic:
            raise ValueError("it is in another store or namespace")
        if not (self.is_stored or self.is_posted or self.id in unstored):
            raise ValueError(f"{NOT_STORED}; queue what waits for it after that")
        id: str = self.id
        return id

    def is_known_success(self) -> bool:
        return self.ended_as is SUCCESS

    def was_committed(self) -> bool:
        """If so, and its row is missing, it has been purged."""
        return self.is_stored and self.version != _MAYBE_UNCOMMITTED


class GroupFuture(StoredFuture):
    """A copy of a group's row, with the handles of its members."""

    __slots__ = ("members",)

    def __init__(self, watcher: Watcher, id: str | None, pool: str, handle: object) -> None:
        """It has no id until its block begins."""
        super().__init__(watcher, id, GROUP_NAME, pool, handle)
        self.members: list[StoredJob[Any]] = []

    def __str__(self) -> str:
        return f"group {self.id}"

    def __repr__(self) -> str:
        return f"<Group {self.id} of {len(self.members)} jobs: {self.status}>"

    def on_stored(self, id: str, is_committed: bool) -> None:
        if id != self.id:
            self.members = []
        super().on_stored(id, is_committed)

    def update(self, row: JobRow | None, replaces: str | None = None) -> bool:
        # The members first, so that whoever sees the group's end sees theirs too.
        if row is not None and row.same_as is None and (row.ended_as or not self.members):
            self._read_members()
        return super().update(row, replaces)

    def needs(self, seat: Seat) -> bool:
        members = map(future_of, self.members)
        return any(each.ended_as is None and each.needs(seat) for each in members)

    def _read_members(self) -> None:
        known = {job.id: job for job in self.members}
        versions = {id: future_of(job).version for id, job in known.items()}
        rows = self.watcher.store.rows(client_sql.MEMBERS, id=self.id)
        for row in rows:
            if row.id not in known:
                known[row.id] = job_from(self.watcher, row)
                continue
            member = future_of(known[row.id])
            if not member.update(row, versions[row.id]):
                self.watcher.refresh([member])
        with self.lock:  # A poll and a look may both have made handles. The first ones stay.
            known |= {job.id: job for job in self.members}
            self.members = [known[row.id] for row in rows]

    # What its `Group` reads

    def has_ended(self) -> bool:
        return self.ended_as is not None

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        if not self.is_stored:
            raise TascError(NOT_QUEUED)
        return super().prepare_wait(timeout, blocking_call)

    def jobs(self) -> tuple[Job[Any], ...]:
        return tuple(self.members or self.look().members)

    def failure(self) -> BaseException:
        if self.status is PURGED and self.error is not None:
            return self.error
        errors: dict[Any, Any] = {}
        undo_errors: dict[Any, Any] = {}
        unknown, first = [], None
        for job in self.members:
            member = future_of(job)
            row = member.row
            if member.id == self.cancel_reason:  # A group's reason is the id of its first failure.
                first = member
            if member.ended_as is ERROR:
                errors[job] = member.error
            if row is not None and row.status is UNDO_FAILED:
                undo_errors[job] = read_error(row.undo_error or "")
            if row is not None and row.is_unknown:
                unknown.append(job)
        return group_failed(self.status, errors, undo_errors, tuple(unknown), first)


class Watcher:
    """Keeps the futures that someone has looked at fresh, with one read for them all.

    It has no thread: it runs on the default system's workers, which a manual clock waits for.
    """

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self._system = ActorSystem.default()
        self._watched: dict[StoredFuture, None] = {}
        self._is_closed = self._has_complained = False
        self._rests_until = self._news_at = -math.inf
        self.start_afresh()
        listen_for_news(store.topic, self)
        _watchers.add(self)

    def start_afresh(self) -> None:
        self._timer: Timer | None = None
        self._is_woken = False
        # Two polls at once would each drop handles from `_watched`, and each set a timer.
        self._polling = guarded(threading.Lock())
        self._watched.clear()

    def close(self) -> None:
        """From now on it watches only for those who wait."""
        self._is_closed = True
        self.store.close()

    def watch(self, future: StoredFuture) -> bool:
        """Says whether it was being watched already."""
        was_watched = future in self._watched and not self._is_closed
        self._watched[future] = None
        if self._timer is None:
            self._news_at = time.monotonic()
            self._poll_after(BUSY_POLL_SECONDS)
        return was_watched

    def expect_news(self) -> None:
        """Someone has begun to wait for a job, which may be a quick one."""
        self._news_at = now = time.monotonic()
        pause, timer = max(poll_pause(0), self._rests_until - now), self._timer
        if timer is not None and timer.when > now + pause:
            timer.cancel()
            self._poll_after(pause)

    def catch_up(self, future: StoredFuture) -> None:
        """Watch it. A manual clock waits for its first read, which else comes with a poll."""
        if not self.watch(future) and self.store.clock:
            self.wake()

    def wake(self) -> None:
        if self._watched and (self.store.clock or time.monotonic() >= self._rests_until):
            self._poll_soon()

    def refresh(self, futures: list[StoredFuture]) -> bool:
        """Says whether any had changed."""
        has_news = False
        while futures:
            versions = {each: each.version for each in futures}
            asked = {(each.id, version) for each, version in versions.items()}
            rows = self.store.read(client_sql.CHANGED, rows=to_text(asked))
            changed = {id: None if row[0] is None else JobRow(*row) for id, *row in rows}
            has_news |= bool(changed)
            # A poll and a user's look may read together, and either may have the older row.
            # So whichever finds that the other has applied its row reads again.
            futures = [
                each
                for each, version in versions.items()
                if each.id in changed and not each.update(changed[each.id], version)
            ]
        return has_news

    def _poll_after(self, seconds: float) -> None:
        self._timer = self._system.timers.after(seconds, Watcher._poll_soon, self)

    def _poll_soon(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._system.workers.submit(self._poll)

    def _poll(self) -> None:
        with self._polling:
            self._is_woken = False
            began = time.monotonic()
            try:
                self._read_changes()
            finally:
                now = time.monotonic()
                self._rests_until = now + min(REST_FACTOR * (now - began), 1)
                pause = poll_pause(now - self._news_at)
                if (timer := self._timer) is not None:
                    timer.cancel()
                self._timer = None  # First: `watch` adds its future, and then looks here.
                if self._watched:
                    self._poll_after(max(pause, self._rests_until - now))

    def _read_changes(self) -> None:
        for future in list(self._watched):
            if not self._wants(future):
                del self._watched[future]
                if self._wants(future):  # Someone began to wait just now, and saw it watched.
                    self._watched[future] = None
        try:
            if self.refresh(list(self._watched)):
                self._news_at = time.monotonic()
            self._has_complained = False
        except StoreError as error:
            if not self._has_complained:
                log.error("store_failed", store=str(self.store.url), error=str(error))
            self._has_complained = True

    def _wants(self, future: StoredFuture) -> bool:
        return future.needs_watching() and (future.is_awaited or not self._is_closed)


def _reset_in_forked_child() -> None:
    for watcher in _watchers:
        watcher.start_afresh()


after_fork(_reset_in_forked_child)
