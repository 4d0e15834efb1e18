"""A durable pool and its groups and batches, as a caller holds them and as a node runs them."""

import functools
import logging
import math
import time
from collections.abc import Callable, Container, Generator, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from supervisors.lowlevel import Waiters, block, log_queue, run_shielded, suspend, wake_all
from tasc import options
from tasc.durable import client_sql
from tasc.durable.consumer import Consumer
from tasc.durable.futures import StoredFuture, StoredJob, Watcher, future_of, job_from
from tasc.durable.job_store import Driver, Holders, JobStore
from tasc.durable.rows import (
    GROUP_NAME,
    LOWEST_ID,
    Draft,
    JobRow,
    NewJob,
    read_error,
    read_job_id,
    stored_key,
)
from tasc.durable.runner import Runner
from tasc.errors import InvalidSetting, NotRunning, TascError, UnknownJob
from tasc.execution.call import running_call
from tasc.execution.env import ExecutionEnv, forbid_blocking, off_the_loop
from tasc.jobs.group_run import NOT_OPEN, NOT_QUEUED, REPEATED
from tasc.jobs.job import GroupFailed, Job, giving_way, group_failed
from tasc.jobs.lifecycle import DOING, ERROR, PURGED, SUCCESS, UNDO_FAILED, WAITING, JobStatus
from tasc.jobs.pool import (
    QUEUED_ONCE,
    Group,
    JobRequest,
    Pool,
    check_listing,
    check_member,
    deadline_after,
    enter_block,
    is_durable,
    leave_block,
    open_blocks,
)
from tasc.jobs.settings import GroupSettings, OnError, Parcel, PoolSpec, group_settings
from tasc.jobs.views import JobSummary, PoolCounts
from tasc.options import Duration
from tasc.store.connections import announce

# Jobs on their way to the store: one, a group, or all of a `with pool.batch():` block.

NEVER_STORED = "since its block was never stored"


class Commit:
    """A draft, and the handles that have yet to hear whether it was stored."""

    __slots__ = ("_futures", "_watcher", "draft", "driver")

    def __init__(self, watcher: Watcher, driver: Driver | None) -> None:
        self.draft, self.driver, self._watcher = Draft(watcher.store.topic), driver, watcher
        self._futures: list[tuple[StoredFuture, str | None]] = []

    def handle_for(self, new: NewJob) -> StoredJob[Any]:
        job: StoredJob[Any] = StoredJob(self._watcher, new.id, new.handler or "", new.pool)
        self._futures.append((future_of(job), new.key_holder))
        return job

    def inform(self, future: StoredFuture, key_holder: str | None) -> None:
        self._futures.append((future, key_holder))

    def move_into(self, other: "Commit") -> None:
        other.draft.absorb(self.draft)
        for pair in self._futures:
            other.inform(*pair)

    def store(self) -> None:
        """Inside a framework's transaction, the jobs exist only if that commits."""
        if not self._join_transaction():
            self._store(self.driver)

    def _join_transaction(self) -> bool:
        """Says whether there was one."""
        store = self._watcher.store
        if self.driver is not None or not self.draft.jobs or not store.transactions.depth():
            return False
        try:
            connection = store.transactions.connection_to(store.url)
            if connection is None:
                self._post()
            else:
                self.driver = store.driver(connection, is_async=False)
                self._store(self.driver)
                store.transactions.on_commit(self._note_commit)
        except BaseException:
            self.drop()
            raise
        return True

    def _note_commit(self) -> None:
        for future, _ in self._futures:
            future.on_committed()

    def _post(self) -> None:
        id, body = self.draft.jobs[0].id, self.draft.to_text()
        self._watcher.store.transactions.post(
            Parcel(id, body, self._deliver, self._leave_to_a_node)
        )
        for future, wanted in self._futures:
            future.is_posted = wanted is None  # One with a key may turn out to be another job.

    def _deliver(self) -> None:
        self._tell(self._watcher.store.add(self.draft, may_be_there=True))

    def _leave_to_a_node(self) -> None:
        for future, _ in self._futures:
            future.on_stored(future.id, is_committed=False)

    def _store(self, driver: Driver | None) -> None:
        store = self._watcher.store
        try:
            if (draft := self.draft).jobs:
                self._tell(store.add(draft) if driver is None else store.add_through(driver, draft))
        except BaseException:
            self.drop()
            raise

    async def astore(self) -> None:
        if self.driver is None:
            if not await self._watcher.store.transactions.call_inside(self._join_transaction):
                await off_the_loop(functools.partial(self._store, None))
        elif self.draft.jobs:
            try:
                self._tell(await self._watcher.store.aadd_through(self.driver, self.draft))
            except BaseException:
                self.drop()
                raise

    def drop(self) -> None:
        for future, _ in self._futures:
            if not future.is_stored:
                future.on_never_stored(NEVER_STORED)

    def _tell(self, holders: Holders) -> None:
        is_committed = self.driver is None
        for future, wanted in self._futures:
            if wanted is None or holders[wanted] == wanted:
                future.on_stored(future.id, is_committed)
            elif wanted == future.id:
                future.on_stored(holders[wanted], is_committed)
            else:
                future.on_never_stored(REPEATED)


class Batch:
    """It gathers what its own thread or asyncio task queues. Inside another, it joins that one."""

    def __init__(self, watcher: Watcher, connection: object) -> None:
        self._watcher, self._connection = watcher, connection
        self.commit: Commit | None = None
        self.depth = watcher.store.transactions.depth()

    def __enter__(self) -> Self:
        if self._connection is None:
            forbid_blocking("`with pool.batch()`", "`async with`")
        return self._open(is_async=False)

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if (commit := self._close(error)) is not None:
            commit.store()

    async def __aenter__(self) -> Self:
        return self._open(is_async=True)

    async def __aexit__(self, _kind: object, error: object, _traceback: object) -> None:
        if (commit := self._close(error)) is not None:
            await commit.astore()

    def _open(self, is_async: bool) -> Self:
        self.commit = new_commit(self._watcher, self._connection, is_async)
        enter_block(self)
        return self

    def _close(self, error: object) -> Commit | None:
        commit, self.commit = self.commit, None
        leave_block(self)
        assert commit is not None
        return end_block(commit, self._watcher.store, error)


def open_commit(store: JobStore) -> Commit | None:
    """That of the batch which the caller is inside, if there is one for this store."""
    for batch in open_blocks(Batch):
        if batch.commit is not None and batch.commit.draft.topic == store.topic:
            # A transaction that began inside the batch must decide the fate of its own jobs.
            return batch.commit if batch.depth == store.transactions.depth() else None
    return None


def new_commit(watcher: Watcher, connection: object, is_async: bool) -> Commit:
    if connection is not None:
        return Commit(watcher, watcher.store.driver(connection, is_async))
    commit = Commit(watcher, None)
    if (outer := open_commit(watcher.store)) is not None:
        commit.draft.inside(outer.draft)
    return commit


def end_block(commit: Commit, store: JobStore, error: object) -> Commit | None:
    """Returns the commit if it is for the caller to store it."""
    if error is not None:
        commit.drop()
    elif commit.driver is None and (outer := open_commit(store)) is not None:
        commit.move_into(outer)
    else:
        return commit
    return None


# A stored group as its caller holds it.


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
        rows = self.watcher.store.rows(client_sql.MEMBERS, id=self.id)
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
        was_resumed = store.steer(client_sql.RESUME, id=old.id)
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


# A durable pool as its caller holds it. It queues and looks; a `DurablePoolRun` runs the jobs.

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
        if (start := read_job_id(check_listing(status, limit, after) or LOWEST_ID)) is None:
            raise InvalidSetting("after", after, "pass a job of this pool, or its id")
        statement = client_sql.listing(JobStatus(status) if status else None)
        rows = self._store.rows(statement, pool=self._name, limit=limit, start=start)
        return [job_from(self._watcher, row) for row in rows]

    def group_of(self, key: Hashable) -> Group:
        forbid_blocking("group_of()", "await agroup_of()")
        stored = stored_key(self._store.terms(self._name), "group", key)
        if not (rows := self._store.rows(client_sql.BY_KEY, pool=self._name, key=stored)):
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


# A durable pool as its runtime sees it: its start, its stop, and what it shows.

REPORT_TIMEOUT = 2.0
"""How long a pool's `stop` waits for the store to take back the attempts that it has cut off."""


class DurablePoolRun:
    def __init__(
        self,
        spec: PoolSpec,
        env: ExecutionEnv,
        watcher: Watcher,
        runner: Runner,
        on_ended: Callable[[], object],
    ) -> None:
        self._watcher, self._store, self._runner = watcher, watcher.store, runner
        self._store.learn(spec)
        self._consumer = Consumer(spec, env, self._store, runner.report)
        self._on_ended = on_ended
        self.spec, self.executor = spec, self._consumer.executor
        self.is_released = False
        self.waiters: Waiters = []
        self.pool: Pool = NodePool(watcher, self)

    def start(self) -> Callable[[], None]:
        return self._runner.add(self._consumer)

    def resize(self, spec: PoolSpec) -> None:
        self.spec = spec
        self._consumer.resize(spec)
        announce(self._store.topic)

    @property
    def has_ended(self) -> bool:
        return self._consumer.is_closed and self._consumer.is_idle()

    # Looking

    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        consumer = self._consumer
        status = "down" if self._runner.problem else "paused" if consumer.is_paused else None
        counts = {DOING: len(consumer.held), **consumer.ended.copy()}
        return "closed" if consumer.is_closed else status, counts

    def counts(self) -> PoolCounts:
        rows = self._store.read(client_sql.COUNTS, pool=self.spec.name)
        counts = dict.fromkeys(JobStatus, 0) | self._consumer.ended.copy()
        counts |= {JobStatus(status): count for status, count, _ in rows}
        age = next((max(age, 0) for status, _, age in rows if status == WAITING), None)
        return PoolCounts(counts, age, self._store.is_paused(self.spec.name))

    def summaries(self, limit: int) -> list[JobSummary]:
        statuses = (None, DOING, ERROR, UNDO_FAILED)
        pages = (self._store.overview(self.spec.name, status, limit) for status in statuses)
        return list({row.id: row.summary() for page in pages for row in page}.values())

    # Stopping

    def begin_stop(self) -> None:
        self._consumer.close()

    def wait_until_idle(self, deadline: float) -> bool:
        while not self._consumer.wait_until_idle(min(deadline - time.monotonic(), 1)):
            if time.monotonic() >= deadline:
                return False
        return True

    def end_stop(self) -> list[Job[Any]]:
        """Give back the attempts that still run, and return their jobs."""
        consumer, jobs = self._consumer, list[Job[Any]]()
        consumer.start_no_more()
        for claim in list(consumer.held.values()):
            is_running = claim.call in self.executor.running
            consumer.cut_off(claim)
            if is_running:
                consumer.log(logging.WARNING, "job_given_back_at_stop", claim.id, claim.name)
                jobs.append(job := StoredJob[Any](self._watcher, claim.id, claim.name, claim.pool))
                future_of(job).on_stored(claim.id, is_committed=True)
        return jobs

    def release_when_idle(self) -> None:
        def release_on_a_worker() -> None:
            self.executor.env.system.workers.submit(self.release)

        self.begin_stop()
        self._consumer.idlers.append(release_on_a_worker)
        if self._consumer.is_idle():
            wake_all(self._consumer.idlers)

    def release(self) -> None:
        self.executor.close()
        if self._consumer.processes is not None:
            self._consumer.processes.close()
        self._consumer.throttle.flush()
        self._on_ended()
        self.is_released = True
        wake_all(self.waiters)


class NodePool(StoredPool):
    """Its end cancels nothing: this node claims no more, and waits for its attempts."""

    def __init__(self, watcher: Watcher, run: DurablePoolRun) -> None:
        super().__init__(lambda: watcher, run.spec.name)
        self._run = run

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if wait:
            self._check_may_wait("shutdown()", "async with pool, or shutdown(wait=False)")
        super().shutdown()
        if not self._run.executor.env.is_inherited:
            run_shielded(self._run.release_when_idle)
            if wait:
                self._run.wait_until_idle(math.inf)
                run_shielded(self._run.release)

    def stop(self, timeout: float | None = 10) -> list[Job[Any]]:
        deadline, run = deadline_after(timeout), self._run
        self._check_may_wait("stop()", "await asyncio.to_thread(pool.stop)")
        self.shutdown(wait=False)
        if run.executor.env.is_inherited:
            return []
        run.wait_until_idle(deadline)
        given_back = run_shielded(run.end_stop)
        run.wait_until_idle(time.monotonic() + REPORT_TIMEOUT)
        run_shielded(run.release)
        log_queue.flush()
        return given_back

    async def __aexit__(self, *_: object) -> None:
        self._forbid_waiting_for_itself("shutdown()")
        self.shutdown(wait=False)
        if not self._run.executor.env.is_inherited:
            await suspend(self._run.waiters, lambda: self._run.is_released)

    def _check_may_wait(self, name: str, awaitable_form: str) -> None:
        self._forbid_waiting_for_itself(name)
        forbid_blocking(name, awaitable_form)

    def _forbid_waiting_for_itself(self, name: str) -> None:
        if (call := running_call.get(None)) is not None and call.executor is self._run.executor:
            raise TascError(f"{name} in a job would wait for itself; use shutdown(wait=False)")
