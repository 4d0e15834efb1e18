"""Jobs on their way to the store: one, a group, or all of a `with pool.batch():` block."""

import functools
from typing import Any, Self

from tasc.durable.drafts import Draft, NewJob
from tasc.durable.drivers import Driver
from tasc.durable.job import StoredFuture, StoredJob, future_of
from tasc.durable.store import Holders, JobStore
from tasc.durable.watcher import Watcher
from tasc.execution.blocking import forbid_blocking, off_the_loop
from tasc.jobs.group_run import REPEATED
from tasc.jobs.ordering import enter_block, leave_block, open_blocks
from tasc.jobs.transaction import Parcel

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
