"""Jobs on their way to the store: one, a group, or all of a `with pool.batch():` block."""

import functools
import sys
import threading
from contextvars import ContextVar
from typing import Any, Self

from tasc.durable.drafts import Draft, NewJob
from tasc.durable.drivers import Driver
from tasc.durable.job import StoredFuture, StoredJob, future_of
from tasc.durable.store import Holders, JobStore
from tasc.durable.watcher import Watcher
from tasc.execution.blocking import forbid_blocking, is_on_a_loop, off_the_loop
from tasc.jobs.group_run import REPEATED

NEVER_STORED = "since its block was never stored"

_open_batch: ContextVar["Batch | None"] = ContextVar("tasc_batch", default=None)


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
        store = self._watcher.store
        transaction = None if self.driver else store.find_transaction(store.url)
        if transaction is None:
            self._store(self.driver)
        elif transaction.connection is None:
            transaction.on_commit(functools.partial(self._store, None))
        else:
            self.driver = store.driver(transaction.connection, is_async=False)
            self._store(self.driver)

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
            await off_the_loop(self.store)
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
        self.outer: Batch | None = None
        self.owner: object = None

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
        self.outer, self.owner = _open_batch.get(), _caller()
        _open_batch.set(self)
        return self

    def _close(self, error: object) -> Commit | None:
        commit, self.commit = self.commit, None
        _open_batch.set(self.outer)
        assert commit is not None
        return end_block(commit, self._watcher.store, error)


def open_commit(store: JobStore) -> Commit | None:
    """That of the batch which the caller is inside, if there is one for this store."""
    batch = _open_batch.get()
    # A task that is started inside the block inherits its context, and may outlast it.
    while batch is not None and batch.owner == _caller():
        if (commit := batch.commit) is not None and commit.draft.topic == store.topic:
            return commit
        batch = batch.outer
    return None


def _caller() -> object:
    return sys.modules["asyncio"].current_task() if is_on_a_loop() else threading.get_ident()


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
