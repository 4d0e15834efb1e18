"""A pool in a store: queueing and finding its jobs, its groups' blocks, and its run on a node."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tasc import options
from tasc.durable import client_sql
from tasc.durable.consumer import Consumer
from tasc.durable.futures import GroupFuture, StoredFuture, StoredJob, Watcher, future_of, job_from
from tasc.durable.job_store import Driver, Holders, JobStore, Search
from tasc.durable.rows import LOWEST_ID, Draft, NewJob, PoolTerms, read_job_id, stored_key
from tasc.durable.runner import Runner
from tasc.errors import InvalidSetting, NotRunning, TascError, UnknownJob
from tasc.execution.env import ExecutionEnv, forbid_blocking, off_the_loop
from tasc.jobs.job import NOT_OPEN, REPEATED, Job, JobSummary
from tasc.jobs.lifecycle import DOING, ERROR, UNDO_FAILED, WAITING, JobStatus
from tasc.jobs.partitions import callers_seat
from tasc.jobs.pool import (
    Block,
    GroupBackend,
    Pool,
    PoolBackend,
    PoolCounts,
    PoolRun,
    backend_of,
    open_blocks,
    record_behind,
)
from tasc.jobs.request import JobFilter, JobRequest, jobs_among, listed
from tasc.jobs.settings import GroupSettings, Parcel, PoolSpec
from tasc.store.connections import announce
from tasc.store.database import Rows, Statement

NEVER_STORED = "since its block was never stored"

WriteEdits = Callable[[list[Any], Sequence[Statement]], Rows | None]


class StoredPool(PoolBackend):
    """It queues and looks. On a node a `DurablePoolRun` runs the jobs, and a client has none."""

    WHAT_IS_KEPT = "an ended one stays for its pool's keep, or for its retention"
    is_durable = True

    def __init__(
        self, watcher: Callable[[], Watcher], name: str, run: DurablePoolRun | None = None
    ) -> None:
        self.watcher = watcher  # Asked each time, since a test may have put in its own store.
        self.run: DurablePoolRun | None = run
        self.name, self._is_closed = name, False

    def __repr__(self) -> str:
        return f"<Pool {self.name!r} in {self.store.url}>"

    @property
    def store(self) -> JobStore:
        return self.watcher().store

    @property
    def terms(self) -> PoolTerms:
        return self.watcher().store.terms(self.name)

    def close(self) -> None:
        self._is_closed = True

    def check_open(self) -> None:
        if self._is_closed:
            raise NotRunning(f"cannot queue a job after the shutdown of pool {self.name!r}")

    # Queueing

    def submit(self, function: Any, args: Any, kwargs: Any) -> Job[Any]:
        commit, is_own = self._commit_for(None, "submit()")
        job = commit.handle_for(commit.draft.add_call(self.terms, function, args, kwargs))
        if is_own:
            commit.store()
        return job

    async def asubmit(self, function: Any, args: Any, kwargs: Any) -> Job[Any]:
        commit, is_own = self._commit_for(None, None)
        job = commit.handle_for(commit.draft.add_call(self.terms, function, args, kwargs))
        if is_own:
            await commit.astore()
        return job

    def queue(self, request: JobRequest) -> Job[Any]:
        commit, is_own = self._commit_for(request.options.pop("connection", None), "queue()")
        job = self._add(commit, request)
        if is_own:
            commit.store()
        return job

    async def aqueue(self, request: JobRequest) -> Job[Any]:
        commit, is_own = self._commit_for(request.options.pop("connection", None), None)
        job = self._add(commit, request)
        if is_own:
            await commit.astore()
        return job

    def new_batch(self, connection: object) -> Block:
        return StoredBatch(self.watcher(), connection)

    def new_group(self, given: dict[str, Any], connection: object) -> GroupBackend:
        self.check_open()
        return StoredGroup(self, options.read(GroupSettings, given), connection)

    def _add(self, commit: Commit, request: JobRequest) -> Job[Any]:
        if (pool := request.options.pop("pool", None)) is not None:
            raise InvalidSetting("pool", pool, "it is for a group's members; queue on that pool")
        return commit.add_job(self.terms, request)

    def _commit_for(self, connection: object, blocking_call: str | None) -> tuple[Commit, bool]:
        """That of the open batch, or else with `True` one for the caller to store."""
        self.check_open()
        watcher = self.watcher()
        if connection is None:
            if (commit := open_commit(watcher.store)) is not None:
                return commit, False
            if blocking_call is not None:
                forbid_blocking(blocking_call, f"await a{blocking_call}")
        return new_commit(watcher, connection, is_async=blocking_call is None), True

    # Looking and steering

    def find_job(self, id: Any) -> Job[Any] | None:
        row = self.store.find(id)
        if row is None or row.handler is None or row.pool != self.name:
            return None
        return job_from(self.watcher(), row)

    def find_group(self, key: Hashable) -> GroupBackend | None:
        stored = stored_key(self.terms, "group", key)
        rows = self.store.rows(client_sql.BY_KEY, pool=self.name, key=stored)
        if not rows:
            return None
        group = StoredGroup(self, GroupSettings(), None, rows[0].id)
        group.record.load(rows[0])
        return group

    def page_start(self, id: object) -> str | None:
        return read_job_id(id or LOWEST_ID)

    def list_jobs(
        self, status: JobStatus | None, wanted: JobFilter, limit: int, start: str
    ) -> list[Job[Any]]:
        watcher = self.watcher()
        if any(wanted):
            search = Search(wanted, self.name, status, "jobs", newest_first=False)
            rows, _ = watcher.store.search(search, limit, start)
        else:
            statement = client_sql.listing(status)
            rows = watcher.store.rows(statement, pool=self.name, limit=limit, start=start)
        return [job_from(watcher, row) for row in rows]

    def name_of(self, function: object) -> str:
        return self.terms.handlers.name_of(function)

    def set_paused(self, is_paused: bool) -> None:
        self.store.set_paused(self.name, is_paused)
        if self.run is not None:
            self.run.note_paused(is_paused)


class StoredBlock(Block):
    """It gathers jobs in a commit. At its end it stores that, or hands it to an outer batch."""

    def __init__(self, watcher: Watcher, connection: object) -> None:
        self._watcher, self._store, self._connection = watcher, watcher.store, connection
        self.commit: Commit | None = None
        self.depth = self._store.transactions.depth()
        """How many of a framework's transactions are open around it."""

    def close(self, error: BaseException | None) -> None:
        if (commit := self._end(error)) is not None:
            commit.store()

    async def aclose(self, error: BaseException | None) -> None:
        if (commit := self._end(error)) is not None:
            await commit.astore()

    def _end(self, error: BaseException | None) -> Commit | None:
        """Returns the commit if it is to be stored now."""
        commit, self.commit = self.commit, None
        assert commit is not None
        if error is not None:
            commit.drop()
            return None
        outer = open_commit(self._store) if commit.driver is None else None
        if outer is None:
            return commit
        outer.draft.absorb(commit.draft)
        outer.futures += commit.futures
        outer.edits += commit.edits
        outer.write_edits = outer.write_edits or commit.write_edits
        return None


class StoredBatch(StoredBlock):
    """It takes what its own thread or asyncio task queues."""

    def __init__(
        self, watcher: Watcher, connection: object, write_edits: WriteEdits | None = None
    ) -> None:
        super().__init__(watcher, connection)
        self._write_edits = write_edits

    def open(self, is_async: bool) -> None:
        if not is_async and self._connection is None:
            forbid_blocking("`with` a batch", "`async with`")
        self.commit = new_commit(self._watcher, self._connection, is_async)
        self.commit.write_edits = self.commit.write_edits or self._write_edits


class StoredGroup(StoredBlock, GroupBackend):
    is_durable = True
    record: GroupFuture

    def __init__(
        self, pool: StoredPool, settings: GroupSettings, connection: object, id: str | None = None
    ) -> None:
        super().__init__(pool.watcher(), connection)
        self._pool, self._settings = pool, settings
        self.record = GroupFuture(self._watcher, id, pool.name, self)

    def open(self, is_async: bool) -> None:
        if not is_async and self._connection is None and open_commit(self._store) is None:
            forbid_blocking("`with pool.group()`", "`async with`")
        commit = new_commit(self._watcher, self._connection, is_async)
        self._row = commit.draft.add_group(self._store.terms(self._pool.name), self._settings)
        self.record.id = self._row.id
        commit.futures.append((self.record, self._row.key_holder))
        self.commit, self.depth = commit, self._store.transactions.depth()

    def is_open(self) -> bool:
        return self.commit is not None

    def add(self, request: JobRequest) -> Job[Any]:
        commit = self.commit
        if commit is None:
            raise TascError(NOT_OPEN)
        if self._store.transactions.depth() > self.depth:
            raise TascError(
                "a group is stored whole, so a transaction that began inside its block cannot "
                "decide about one member; open the group inside the transaction"
            )
        if request.options.pop("connection", None) is not None:
            raise InvalidSetting("connection", ..., "a group is stored whole; pass it to group()")
        terms = self._terms_of(request.options.pop("pool", None) or self._pool.name)
        job = commit.add_job(terms, request, self._row)
        self.record.members.append(job)
        return job

    def resume(self) -> None:
        old = self.record
        old.check_may_steer("resume()")
        was_resumed = self._store.steer(client_sql.RESUME, id=old.id)
        row = self._store.find(old.id)
        if row is None:
            raise UnknownJob(f"{old} has been purged")
        if not was_resumed:
            raise TascError(f"{old} is {row.status}; only one that ended undo_failed is resumed")
        if old.ended_as is not None:  # A future ends only once.
            self.record = GroupFuture(self._watcher, old.id, old.pool, self)
            self.record.members.extend(old.members)
        self._watcher.refresh([future_of(job) for job in old.members])
        self.record.load(row)

    def options_for(self, pool: Pool) -> dict[str, Any]:
        if not backend_of(pool).is_durable:
            remedy = "a durable group has only durable jobs; queue this one outside the block"
            raise InvalidSetting("pool", pool.name, remedy)
        return {"pool": pool}

    def _terms_of(self, pool: object) -> PoolTerms:
        backend = backend_of(pool) if isinstance(pool, Pool) else None
        if isinstance(backend, StoredPool) and backend.store.topic == self._store.topic:
            pool = backend.name
        if not isinstance(pool, str):
            raise InvalidSetting("pool", pool, "pass a durable pool of this store, or its name")
        return self._store.terms(options.read_one("pool", pool, options.plain_name))

    def _end(self, error: BaseException | None) -> Commit | None:
        try:
            if error is None:
                self._pool.check_open()
                assert self.commit is not None
                self.commit.draft.name_group(self._row, self._settings.key)
        except NotRunning as refusal:
            super()._end(refusal)
            raise
        return super()._end(error)


class Commit:
    """Jobs on their way to the store together: one, a group, or all of a batch."""

    __slots__ = ("_watcher", "draft", "driver", "edits", "futures", "write_edits")

    def __init__(self, watcher: Watcher, driver: Driver | None) -> None:
        self.draft, self.driver, self._watcher = Draft(watcher.store.topic), driver, watcher
        self.futures: list[tuple[StoredFuture, str | None]] = []
        """Those that have yet to hear if they were stored, each with the id that wants a key."""
        self.edits: list[Any] = []
        """Of tasks. Only a client's batch takes any, and it gives `write_edits`."""
        self.write_edits: WriteEdits | None = None

    def add_job(
        self, terms: PoolTerms, request: JobRequest, group: NewJob | None = None
    ) -> StoredJob[Any]:
        if isinstance(request.function, str):
            name = options.read_one("function", request.function, terms.handlers.name_of)
            request = request.with_options_of(terms.handlers.get(name))
        seat = callers_seat()
        if seat is not None:  # They are read twice, and may be iterators.
            request = request._replace(
                after=request.after and listed(request.after),
                after_done=request.after_done and listed(request.after_done),
            )
        new = self.draft.add_job(terms, request, group)
        job = self.handle_for(new)
        future = future_of(job)
        future.queued_in = new.partition
        if seat is not None and any(each.needs(seat) for each in _unfinished_dependencies(request)):
            future.follows_seat = seat
        return job

    def handle_for(self, new: NewJob) -> StoredJob[Any]:
        job: StoredJob[Any] = StoredJob(self._watcher, new.id, new.handler or "", new.pool)
        self.futures.append((future_of(job), new.key_holder))
        return job

    def store(self) -> None:
        """Inside a framework's transaction, the jobs exist only if that commits."""
        if not self._join_transaction():
            self._store()
        self._store_edits()

    async def astore(self) -> None:
        store = self._watcher.store
        if self.driver is None:
            if not await store.transactions.call_inside(self._join_transaction):
                is_quick = self.draft.is_one_small_job and not self.edits
                await (self._astore_one() if is_quick else off_the_loop(self._store))
            if self.edits:
                await off_the_loop(self._store_edits)
        elif not self.draft.is_empty:
            try:
                self._tell(await store.aadd_through(self.driver, self.draft))
            except BaseException:
                self.drop()
                raise

    async def _astore_one(self) -> None:
        try:
            self._tell(await self._watcher.store.aadd_one(self.draft))
        except Exception:
            self.drop()
            raise
        except BaseException:  # It was cancelled, and may be stored all the same.
            self._leave_to_a_node()
            raise

    def drop(self) -> None:
        for future, _ in self.futures:
            if not future.is_stored:
                future.on_never_stored(NEVER_STORED)

    def _store(self) -> None:
        store, draft, driver = self._watcher.store, self.draft, self.driver
        if draft.is_empty:
            return
        try:
            if driver is not None:
                self._tell(store.add_through(driver, draft))
            else:
                self._tell(store.add(draft, along=self._store_edits if self.edits else None))
        except BaseException:
            self.drop()
            raise

    def _store_edits(self, also: Sequence[Statement] = ()) -> Rows | None:
        """With the jobs if it can be, since they cannot join a caller's transaction."""
        edits, self.edits = self.edits, []
        return self.write_edits(edits, also) if edits and self.write_edits else None

    def _tell(self, holders: Holders) -> None:
        is_committed = self.driver is None
        for future, wanted in self.futures:
            if wanted is None or holders[wanted] == wanted:
                future.on_stored(future.id, is_committed)
            elif wanted == future.id:
                future.on_stored(holders[wanted], is_committed)
            else:
                future.on_never_stored(REPEATED)

    # Inside a framework's transaction

    def _join_transaction(self) -> bool:
        """Says whether there was one."""
        store = self._watcher.store
        if self.driver is not None or self.draft.is_empty or not store.transactions.depth():
            return False
        try:
            connection = store.transactions.connection_to(store.url)
            if connection is None:
                self._post()
            else:
                self.driver = store.driver(connection, is_async=False)
                self._store()
                store.transactions.on_commit(self._note_commit)
        except BaseException:
            self.drop()
            raise
        return True

    def _note_commit(self) -> None:
        for future, _ in self.futures:
            future.on_committed()

    def _post(self) -> None:
        id, body = self.draft.id, self.draft.to_text()
        self._watcher.store.transactions.post(
            Parcel(id, body, self._deliver, self._leave_to_a_node)
        )
        for future, wanted in self.futures:
            future.is_posted = wanted is None  # One with a key may turn out to be another job.

    def _deliver(self) -> None:
        self._tell(self._watcher.store.add(self.draft, may_be_there=True))

    def _leave_to_a_node(self) -> None:
        for future, _ in self.futures:
            future.on_stored(future.id, is_committed=False)


def _unfinished_dependencies(request: JobRequest) -> list[StoredFuture]:
    arguments = [*request.args, *(request.kwargs or {}).values()]
    handles = [*listed(request.after), *listed(request.after_done), *jobs_among(arguments)]
    return [each for each in map(record_behind, handles) if each and each.ended_as is None]


def open_commit(store: JobStore) -> Commit | None:
    """That of the batch which the caller is inside, if there is one for this store."""
    for batch in open_blocks(StoredBatch):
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
        commit.write_edits = outer.write_edits
    return commit


class DurablePoolRun(PoolRun):
    """Its end cancels nothing: this node claims no more, and waits for its attempts."""

    LAST_WAIT = 2.0  # For the store to take back the attempts that were cut off.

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
        self._consumer = Consumer(spec, env, watcher, runner.report, runner.wake)
        super().__init__(self._consumer, on_ended)
        self.pool = StoredPool(lambda: watcher, spec.name, self).new_pool()

    def start(self) -> Callable[[], None]:
        return self._runner.add(self._consumer)

    def resize(self, spec: PoolSpec) -> None:
        super().resize(spec)
        announce(self._store.topic)

    def note_paused(self, is_paused: bool) -> None:
        """At once, for the jobs that were claimed ahead. Its next look would find out too."""
        self._consumer.is_paused = is_paused

    # Looking

    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        consumer = self._consumer
        counts = {DOING: len(consumer.held), **consumer.ended.copy()}
        if consumer.is_closed:
            return "closed", counts
        if self._runner.problem:
            return "down", counts
        return "paused" if consumer.is_paused else None, counts

    def counts(self) -> PoolCounts:
        rows = self._store.read(client_sql.COUNTS, pool=self.spec.name)
        counts = dict.fromkeys(JobStatus, 0) | self._consumer.ended.copy()
        ages = []
        for stored, count, age in rows:
            status = JobStatus(client_sql.SHOWN_AS.get(stored) or stored)
            counts[status] += count
            if status is WAITING:
                ages.append(max(age, 0))
        age = max(ages, default=None)
        return PoolCounts(counts, age, self._store.is_paused(self.spec.name))

    def summaries(self, limit: int) -> list[JobSummary]:
        statuses = (None, DOING, ERROR, UNDO_FAILED)
        pages = (self._store.overview(self.spec.name, status, limit) for status in statuses)
        return list({row.id: row.summary() for page in pages for row in page}.values())

    # Stopping

    def check_may_wait(self, call: str, awaitable_form: str) -> None:
        self.forbid_waiting_for_itself(call)
        forbid_blocking(call, awaitable_form)

    def cancel_futures(self) -> None:
        """The backlog stays in the store, for other nodes."""

    def close(self) -> None:
        super().close()
        self._runner.wake()  # To withdraw it.

    def begin_stop(self) -> None:
        self.close()

    def end_stop(self) -> list[Job[Any]]:
        consumer, given_back = self._consumer, list[Job[Any]]()
        consumer.is_cut_off = True
        for claim in list(consumer.held.values()):
            is_running = claim.call in self.executor.running
            consumer.cut_off(claim)
            if is_running:
                consumer.log(logging.WARNING, "job_given_back_at_stop", claim.id, claim.name)
                job = StoredJob[Any](self._watcher, claim.id, claim.name, claim.pool)
                future_of(job).on_stored(claim.id, is_committed=True)
                given_back.append(job)
        return given_back
