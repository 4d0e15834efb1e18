"""A durable pool as its caller holds it. It queues and looks; a `DurablePoolRun` runs the jobs."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from tasc.durable import ids
from tasc.durable.batch import Batch, Commit, new_commit, open_commit
from tasc.durable.drafts import stored_key
from tasc.durable.group import StoredGroup
from tasc.durable.job import job_from
from tasc.durable.sql import reading
from tasc.durable.store import JobStore
from tasc.durable.watcher import Watcher
from tasc.errors import InvalidSetting, NotRunning, UnknownJob
from tasc.execution.blocking import forbid_blocking, off_the_loop
from tasc.jobs.group import Group
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.ordering import JobRequest
from tasc.jobs.pool import Pool, check_listing, deadline_after
from tasc.jobs.settings import GroupSettings, OnError, group_settings
from tasc.settings.durations import Duration

T = TypeVar("T")

_ONLY_KEPT = "an ended one stays for its pool's keep, or for its retention"


class StoredPool(Pool):
    """A client's. Shutting it down only ends the queueing through this object."""

    _is_durable = True

    def __init__(self, watcher: Callable[[], Watcher], name: str) -> None:
        self._present_watcher, self._name, self._is_shut_down = watcher, name, False

    @property
    def _watcher(self) -> Watcher:
        return self._present_watcher()  # Asked each time, since a test may have put in its own.

    @property
    def _store(self) -> JobStore:
        return self._present_watcher().store

    @property
    def topic(self) -> object:
        return self._store.topic

    def __repr__(self) -> str:
        return f"<Pool {self.name!r} in {self._store.url}>"

    @property
    def name(self) -> str:
        return self._name

    # Queueing

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Job[Any]:
        commit, is_own = self._commit_for(None, "submit()")
        new = commit.draft.add_call(self._store.terms(self._name), fn, args, kwargs)
        job = commit.handle_for(new)
        if is_own:
            commit.store()
        return job

    async def asubmit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Job[Any]:
        commit, is_own = self._commit_for(None, None)
        new = commit.draft.add_call(self._store.terms(self._name), fn, args, kwargs)
        job = commit.handle_for(new)
        if is_own:
            await commit.astore()
        return job

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **how: Any) -> Iterator[T]:
        with self.batch():
            return super().map(fn, *iterables, **how)

    def batch(self, connection: object = None) -> Batch:
        return Batch(self._watcher, connection)

    def group(
        self,
        on_error: OnError = "stop",
        *,
        key: Hashable = None,
        retention: Duration | None = None,
        connection: object = None,
    ) -> Group:
        self._check_open()
        settings = group_settings(on_error, key, retention, {})
        return StoredGroup(self._watcher, self._name, settings, connection, self._check_open)

    def _queue(self, request: JobRequest) -> Job[Any]:
        commit, is_own = self._commit_for(request.options.pop("connection", None), "queue()")
        job = self._add(commit, request)
        if is_own:
            commit.store()
        return job

    async def _aqueue(self, request: JobRequest) -> Job[Any]:
        commit, is_own = self._commit_for(request.options.pop("connection", None), None)
        job = self._add(commit, request)
        if is_own:
            await commit.astore()
        return job

    def _add(self, commit: Commit, request: JobRequest) -> Job[Any]:
        if (pool := request.options.pop("pool", None)) is not None:
            raise InvalidSetting("pool", pool, "it is for a group's members; queue on that pool")
        return commit.handle_for(commit.draft.add_job(self._store.terms(self._name), request))

    def _commit_for(self, connection: object, blocking_call: str | None) -> tuple[Commit, bool]:
        """That of the open batch, or else with `True` one for the caller to store."""
        self._check_open()
        if connection is None:
            if (commit := open_commit(self._store)) is not None:
                return commit, False
            if blocking_call is not None:
                forbid_blocking(blocking_call, f"await a{blocking_call}")
        return new_commit(self._watcher, connection, is_async=blocking_call is None), True

    def _check_open(self) -> None:
        if self._is_shut_down:
            raise NotRunning(f"cannot queue a job after the shutdown of pool {self.name!r}")

    # Looking and steering

    def job(self, id: Any) -> Job[Any]:
        forbid_blocking("job()", "await ajob()")
        row = self._store.find(id)
        if row is None or row.handler is None or row.pool != self._name:
            raise UnknownJob(f"pool {self.name!r} has no job {id!r}; {_ONLY_KEPT}")
        return job_from(self._watcher, row)

    def jobs(
        self, status: str | None = None, limit: int = 100, after: object = None
    ) -> list[Job[Any]]:
        forbid_blocking("jobs()", "await ajobs()")
        if (start := ids.read_id(check_listing(status, limit, after) or ids.LOWEST)) is None:
            raise InvalidSetting("after", after, "pass a job of this pool, or its id")
        statement = reading.listing(JobStatus(status) if status else None)
        rows = self._store.rows(statement, pool=self._name, limit=limit, start=start)
        return [job_from(self._watcher, row) for row in rows]

    def group_of(self, key: Hashable) -> Group:
        forbid_blocking("group_of()", "await agroup_of()")
        stored = stored_key(self._store.terms(self._name), "group", key)
        if not (rows := self._store.rows(reading.BY_KEY, pool=self._name, key=stored)):
            raise UnknownJob(f"pool {self.name!r} has no group with the key {key!r}; {_ONLY_KEPT}")
        group = StoredGroup(self._watcher, self._name, GroupSettings(), None, self._check_open)
        return group.load(rows[0])

    def pause(self) -> None:
        forbid_blocking("pause()", "await apause()")
        self._store.set_paused(self._name, True)

    def resume(self) -> None:
        forbid_blocking("resume()", "await aresume()")
        self._store.set_paused(self._name, False)

    async def _without_blocking(self, call: Callable[[], T]) -> T:
        return await off_the_loop(call)

    # Ending

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True

    def stop(self, timeout: float | None = 10) -> list[Job[Any]]:
        deadline_after(timeout)
        self._is_shut_down = True
        return []

    async def __aexit__(self, *_: object) -> None:
        await off_the_loop(self.shutdown)
