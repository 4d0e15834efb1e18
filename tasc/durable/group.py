"""A stored group as its caller holds it."""

from collections.abc import Callable, Container, Generator
from typing import Any, Self

from supervisors.lowlevel import block, suspend
from tasc.durable.batch import Commit, end_block, new_commit, open_commit
from tasc.durable.drafts import NewJob
from tasc.durable.job import StoredFuture, StoredJob, future_of, job_from
from tasc.durable.rows import GROUP_NAME, JobRow
from tasc.durable.sql import reading, steering
from tasc.durable.values import read_error
from tasc.durable.watcher import Watcher
from tasc.errors import InvalidSetting, TascError, UnknownJob
from tasc.execution.blocking import forbid_blocking, off_the_loop
from tasc.jobs.errors import GroupFailed, group_failed
from tasc.jobs.group import QUEUED_ONCE, Group
from tasc.jobs.group_run import NOT_OPEN, NOT_QUEUED
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import ERROR, PURGED, SUCCESS, UNDO_FAILED, JobStatus
from tasc.jobs.ordering import JobRequest, check_member, enter_block, is_durable, leave_block
from tasc.jobs.settings import GroupSettings
from tasc.jobs.waiting import giving_way
from tasc.settings import options


class GroupFuture(StoredFuture):
    __slots__ = ("members",)

    def __init__(self, watcher: Watcher, id: str, pool: str, handle: object) -> None:
        super().__init__(watcher, id, GROUP_NAME, pool, handle)
        self.members: list[StoredJob[Any]] = []

    def __str__(self) -> str:
        return f"group {self.id}"

    def on_stored(self, id: str, is_committed: bool) -> None:
        if id != self.id:
            self.members = []
        super().on_stored(id, is_committed)

    def update(self, row: JobRow | None, replaces: str | None = None) -> bool:
        # The members first, so that whoever sees the group's end sees theirs too.
        if row is not None and (row.ended_as is not None or not self.members):
            self._read_members()
        return super().update(row, replaces)

    def _read_members(self) -> None:
        known = {job.id: job for job in self.members}
        versions = {id: future_of(job).version for id, job in known.items()}
        rows = self.watcher.store.rows(reading.MEMBERS, id=self.id)
        for row in rows:
            if row.id not in known:
                known[row.id] = job_from(self.watcher, row)
            elif not (member := future_of(known[row.id])).update(row, versions[row.id]):
                self.watcher.refresh([member])
        with self.lock:  # A poll and a look may both have made handles. The first ones stay.
            known |= {job.id: job for job in self.members}
            self.members = [known[row.id] for row in rows]


class StoredGroup(Group):
    def __init__(
        self,
        watcher: Watcher,
        pool: str,
        settings: GroupSettings,
        connection: object,
        check_open: Callable[[], None],
    ) -> None:
        self._watcher, self._settings, self._connection = watcher, settings, connection
        self._check_open = check_open
        self._future = GroupFuture(watcher, "", pool, self)
        self._depth = 0
        """How many of a framework's transactions were open as its block began."""
        self._open: tuple[Commit, NewJob] | None = None

    def __repr__(self) -> str:
        return f"<Group {self.id} of {len(self._future.members)} jobs: {self._future.status}>"

    @property
    def id(self) -> Any:
        return self._future.id or None

    @property
    def status(self) -> JobStatus:
        return self._future.look().status

    @property
    def jobs(self) -> tuple[Job[Any], ...]:
        return tuple(self._future.members or self._future.look().members)

    def load(self, row: JobRow) -> Self:
        self._future = GroupFuture(self._watcher, row.id, row.pool, self)
        self._future.load(row)
        return self

    def id_as_dependency(self, topic: object, unstored: Container[str]) -> str:
        return self._future.id_as_dependency(topic, unstored)

    def is_known_success(self) -> bool:
        return self._future.ended_as is SUCCESS

    def was_committed(self) -> bool:
        return self._future.was_committed

    def wait(self, timeout: float | None = None) -> bool:
        future = self._prepared(timeout, "wait()")
        if timeout != 0 and future.ended_as is None:
            with giving_way():
                block(future.waiters(), lambda: future.ended_as, timeout)
        return future.ended_as is not None

    def result(self, timeout: float | None = None) -> list[Any]:
        if not self.wait(timeout):
            raise TimeoutError(f"the group is still {self.status}")
        if self._future.ended_as is not SUCCESS:
            raise self._failure()
        return [job.result(0) for job in self._future.members]

    def resume(self) -> None:
        old, store = self._future, self._watcher.store
        old.check_may_steer("resume()")
        was_resumed = store.steer(steering.RESUME, id=old.id)
        if (row := store.find(old.id)) is None:
            raise UnknownJob(f"{old} has been purged")
        if not was_resumed:
            raise TascError(f"{old} is {row.status}; only one that ended undo_failed is resumed")
        if old.ended_as is not None:  # A future ends only once.
            self._future = GroupFuture(self._watcher, old.id, old.pool, self)
            self._future.members.extend(old.members)
        self._watcher.refresh([future_of(job) for job in old.members])
        self._future.load(row)

    async def aresume(self) -> None:
        await off_the_loop(self.resume)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        if (future := self._prepared(None, None)).ended_as is None:
            with giving_way():
                yield from suspend(future.waiters(), lambda: future.ended_as).__await__()
        return self.result()

    def __enter__(self) -> Self:
        if self._connection is None and open_commit(self._watcher.store) is None:
            forbid_blocking("`with pool.group()`", "`async with`")
        return self._enter(is_async=False)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if (commit := self._exit(error)) is not None:
            commit.store()

    async def __aenter__(self) -> Self:
        return self._enter(is_async=True)

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if (commit := self._exit(error)) is not None:
            await commit.astore()

    def _enter(self, is_async: bool) -> Self:
        if self.id is not None:
            raise TascError(QUEUED_ONCE)
        commit = new_commit(self._watcher, self._connection, is_async)
        new = commit.draft.add_group(self._watcher.store.terms(self._future.pool), self._settings)
        self._future = GroupFuture(self._watcher, new.id, new.pool, self)
        commit.inform(self._future, new.key_holder)
        self._open, self._depth = (commit, new), self._watcher.store.transactions.depth()
        enter_block(self)
        return self

    def _exit(self, error: BaseException | None) -> Commit | None:
        assert self._open is not None
        leave_block(self)
        (commit, _), self._open = self._open, None
        try:
            if error is None:
                self._check_open()
        except TascError:
            commit.drop()
            raise
        return end_block(commit, self._watcher.store, error)

    def _is_open(self) -> bool:
        return self._open is not None

    def _options_for(self, pool: Any) -> dict[str, Any]:
        if not is_durable(pool):
            remedy = "a durable group has only durable jobs; queue this one outside the block"
            raise InvalidSetting("pool", pool.name, remedy)
        return {"pool": pool}

    def _queue(self, request: JobRequest) -> Job[Any]:
        if self._open is None:
            raise TascError(NOT_OPEN)
        commit, group = self._open
        check_member(request)
        if self._watcher.store.transactions.depth() > self._depth:
            raise TascError(
                "a group is stored whole, so a transaction that began inside its block cannot "
                "decide about one member; open the group inside the transaction"
            )
        if request.options.pop("connection", None) is not None:
            raise InvalidSetting("connection", ..., "a group is stored whole; pass it to group()")
        pool, store = request.options.pop("pool", None) or group.pool, self._watcher.store
        if not isinstance(pool, str) and getattr(pool, "topic", None) != store.topic:
            raise InvalidSetting("pool", pool, "pass a durable pool of this store, or its name")
        terms = store.terms(
            options.read_one("pool", getattr(pool, "name", pool), options.plain_name)
        )
        job = commit.handle_for(commit.draft.add_job(terms, request, group))
        self._future.members.append(job)
        return job

    def _prepared(self, timeout: float | None, blocking_call: str | None) -> GroupFuture:
        if (future := self._future).ended_as is None:
            if not future.is_stored:
                raise TascError(NOT_QUEUED)
            future.prepare_wait(timeout, blocking_call)
        return future

    def _failure(self) -> GroupFailed | BaseException:
        future = self._future
        if future.status is PURGED and future.error is not None:
            return future.error
        members = {job: future_of(job) for job in future.members}
        rows = {job: each.row for job, each in members.items() if each.row is not None}
        errors: dict[Any, Any] = {j: f.error for j, f in members.items() if f.ended_as is ERROR}
        undo_errors: dict[Any, Any] = {
            job: read_error(row.undo_error or "")
            for job, row in rows.items()
            if row.status is UNDO_FAILED
        }
        unknown = tuple(job for job, row in rows.items() if row.is_unknown)
        first = next((each for each in members.values() if each.id == future.cancel_reason), None)
        return group_failed(future.status, errors, undo_errors, unknown, first)
