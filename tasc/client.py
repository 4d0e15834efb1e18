"""The way into a store for a process that runs nothing, such as a web server."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, Unpack

from tasc import names, options
from tasc.errors import TascError
from tasc.execution.env import forbid_blocking, off_the_loop, twin
from tasc.jobs.pool import Batch, Pool
from tasc.options import Duration, StandIn, read_url, store_for
from tasc.schedules import ScheduleOptions, read_changes, read_own
from tasc.subscriptions import ALL
from tasc.tasks.joins import check_task_id
from tasc.tasks.mail import (
    DeadLetter,
    Sending,
    check_is_dead_letter,
    read_sending,
)
from tasc.tasks.stats import Run, check_reading
from tasc.tasks.views import TaskInfo

if TYPE_CHECKING:
    from tasc.cluster.post import NewMail, Question
    from tasc.durable.durable_pool import Commit
    from tasc.engine.engine import Stored

SchedulerName = str | Callable[..., Any]
"""A scheduler's name, or the class or function that it is named after."""

_STATUSES = options.choice(
    "remote", "dormant", "lingering", "paused", "unreadable", "evicted", "expired"
)


class Client:
    """It queues jobs and steers tasks in a store. Each call returns after its commit.

    It connects at its first use, may be made before a fork, and is safe from any thread. `types`
    are your classes among its arguments, results and states. A call raises `StoreError` if the
    store fails.

    In a coroutine, put `a` before the name of any call but `pool`, `batch` and `close`, as in
    `await client.apause(...)`.
    """

    def __init__(self, store: str, *, namespace: str = "tasc", types: Sequence[type] = ()) -> None:
        self._namespace = options.read_one("namespace", namespace, options.text)
        self._types = options.read_one("types", types, options.storable_types)
        self._url = read_url(store).pinned()
        self._in_use = self._open(store_for(self._url))

    @property
    def _stored(self) -> Stored:
        wanted = store_for(self._url)  # Asked each time, since a test may have put in its own.
        opened, stored = self._in_use
        if opened != wanted:
            _, stored = self._in_use = self._open(wanted)
        return stored

    def _open(self, store: StandIn) -> tuple[StandIn, Stored]:
        from tasc.engine.engine import Stored  # Here, so that `import tasc` stays quick.

        return store, Stored(store.url, self._namespace, self._types, store.clock)

    def __repr__(self) -> str:
        return f"<Client of {self._stored.jobs.url}>"

    def close(self) -> None:
        """Close its connections. A later call opens one for itself."""
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def pool(self, name: str) -> Pool:
        """A durable pool, to queue on and look into. No node needs to have started it yet."""
        from tasc.durable.durable_pool import StoredPool

        name = options.read_one("name", name, options.plain_name)
        return StoredPool(lambda: self._stored.watcher, name).new_pool()

    def schedule(
        self,
        scheduler: SchedulerName,
        task_id: Hashable,
        args: Any = (),
        **schedule: Unpack[ScheduleOptions],
    ) -> None:
        """Start a detached task, or join it. It is `dormant` until a node has the scheduler."""
        if (write := self._scheduling(scheduler, task_id, args, schedule)) is not None:
            write()

    async def aschedule(
        self,
        scheduler: SchedulerName,
        task_id: Hashable,
        args: Any = (),
        **schedule: Unpack[ScheduleOptions],
    ) -> None:
        """Like `schedule`, while the event loop goes on."""
        if (write := self._scheduling(scheduler, task_id, args, schedule)) is not None:
            await off_the_loop(write)

    def _scheduling(
        self, scheduler: SchedulerName, task_id: Hashable, args: Any, schedule: ScheduleOptions
    ) -> Callable[[], object] | None:
        """What stores it, unless the open batch has taken it."""
        from tasc.durable.durable_pool import open_commit

        check_task_id(task_id)
        stored = self._stored
        edit = stored.tasks.scheduling(self._name_of(scheduler), task_id, args, read_own(schedule))
        commit = open_commit(stored.jobs)
        if commit is None or commit.write_edits is None:
            return functools.partial(stored.tasks.write, [edit])
        commit.edits.append(edit)
        return None

    def tell(
        self,
        scheduler: SchedulerName,
        task_id: Hashable,
        message: Any,
        *,
        delay: Duration | None = None,
        once: Hashable = None,
        connection: object = None,
    ) -> None:
        """Send a task a message, for its `on_receive`.

        One with the same `once` as an earlier one to this task is dropped, until a day after that
        was handled. With `connection`, it is sent if and only if that transaction commits.
        """
        mail = self._new_mail(scheduler, read_sending(task_id, message, delay, once))
        if (commit := self._commit_with(mail, connection, is_async=False)) is not None:
            commit.store()

    async def atell(
        self,
        scheduler: SchedulerName,
        task_id: Hashable,
        message: Any,
        *,
        delay: Duration | None = None,
        once: Hashable = None,
        connection: object = None,
    ) -> None:
        """Like `tell`, while the event loop goes on."""
        mail = self._new_mail(scheduler, read_sending(task_id, message, delay, once))
        if (commit := self._commit_with(mail, connection, is_async=True)) is not None:
            await commit.astore()

    def ask(
        self, scheduler: SchedulerName, task_id: Hashable, message: Any, timeout: float | None
    ) -> Any:
        """Send a message, and return the task's reply, or `None`, once that is committed.

        It raises what made the message a dead letter, or `TimeoutError` after so many seconds.
        """
        forbid_blocking("ask()", "await aask()")
        return self._question(scheduler, task_id, message, timeout).ask()

    async def aask(
        self, scheduler: SchedulerName, task_id: Hashable, message: Any, timeout: float | None
    ) -> Any:
        """Like `ask`, while the event loop goes on."""
        return await self._question(scheduler, task_id, message, timeout).aask()

    def dead_letters(
        self, scheduler: SchedulerName, task_id: Hashable = ALL, *, limit: int = 100
    ) -> list[DeadLetter]:
        """The messages that were not handled. Each task's come in the order of their sending."""
        options.read_one("limit", limit, options.count(1))
        return self._stored.post.dead_letters(self._name_for_mail(scheduler), task_id, limit)

    def redeliver(self, letter: DeadLetter) -> None:
        """Send a dead letter to its task again."""
        check_is_dead_letter(letter)
        self._stored.post.redeliver(letter)

    def discard(self, letter: DeadLetter) -> None:
        """Delete a dead letter."""
        check_is_dead_letter(letter)
        self._stored.post.discard(letter)

    def _new_mail(self, key: SchedulerName, sending: Sending) -> NewMail:
        return self._stored.post.new_mail(self._name_for_mail(key), sending)

    def _name_for_mail(self, scheduler: SchedulerName) -> str:
        name = self._name_of(scheduler)
        if isinstance(scheduler, type):
            self._stored.tasks.learn_annotations(name, scheduler)
        return name

    def _commit_with(self, mail: NewMail, connection: object, is_async: bool) -> Commit | None:
        """One for the caller to store, unless the open batch has taken the message."""
        from tasc.durable.durable_pool import new_commit, open_commit

        stored = self._stored
        if connection is None and (batch := open_commit(stored.jobs)) is not None:
            batch.draft.add_mail(mail)
            return None
        if connection is None and not is_async:
            forbid_blocking("tell()", "await atell()")
        commit = new_commit(stored.watcher, connection, is_async)
        commit.draft.add_mail(mail)
        return commit

    def _question(
        self, scheduler: SchedulerName, task_id: Hashable, message: Any, timeout: float | None
    ) -> Question:
        from tasc.cluster.post import Question
        from tasc.durable.durable_pool import open_commit

        options.check_timeout(timeout)
        stored = self._stored
        if open_commit(stored.jobs) is not None:
            raise TascError("an ask cannot be answered before its batch ends; ask after the block")
        name = self._name_for_mail(scheduler)
        return Question(stored.post, name, Sending(task_id, message), timeout, stored.send_at_once)

    def batch(self) -> Batch:
        """A `with` block whose calls of `schedule`, `tell` and `queue` make one commit, or none.

        It takes those of its own thread or asyncio task. In a coroutine, use `async with`.
        """
        from tasc.durable.durable_pool import StoredBatch

        stored = self._stored
        return Batch(StoredBatch(stored.watcher, None, stored.tasks.write))

    def reschedule(
        self, scheduler: SchedulerName, task_id: Hashable, **schedule: Unpack[ScheduleOptions]
    ) -> None:
        """Change these parts of the task's own schedule. With none, it has none again."""
        self._stored.tasks.reschedule(self._key(scheduler, task_id), read_changes(schedule))

    def pause(self, scheduler: SchedulerName, task_id: Hashable) -> None:
        """Start no due run until `resume`, on any node. A run in progress goes on."""
        self._stored.tasks.command(self._key(scheduler, task_id), "pause")

    def resume(self, scheduler: SchedulerName, task_id: Hashable) -> None:
        """Let a paused task go on, or revive an evicted one."""
        self._stored.tasks.command(self._key(scheduler, task_id), "resume")

    def trigger(
        self, scheduler: SchedulerName, task_id: Hashable, *, due: datetime | None = None
    ) -> None:
        """Run the task once now, even if paused. `due` is what `tasc.current().due` will say."""
        wall_time = None if due is None else options.read_one("due", due, options.moment)
        self._stored.tasks.command(self._key(scheduler, task_id), "trigger", wall_time)

    def stop_task(self, scheduler: SchedulerName, task_id: Hashable) -> None:
        """End the task on every node, and delete its state."""
        self._stored.tasks.command(self._key(scheduler, task_id), "stop")

    def task(self, scheduler: SchedulerName, task_id: Hashable) -> TaskInfo:
        """The task as it is stored. Its counts are each node's own, and so are 0 here."""
        return self._stored.tasks.task(self._key(scheduler, task_id))

    def tasks(
        self,
        scheduler: SchedulerName,
        status: str | None = None,
        limit: int = 100,
        after: Hashable = None,
    ) -> list[TaskInfo]:
        """A page of tasks in a fixed order. `after` is the last of the page before, or its id."""
        options.read_one("limit", limit, options.count(1))
        if status is not None:
            options.read_one("status", status, _STATUSES)
        after = after.task_id if isinstance(after, TaskInfo) else after
        key = None if after is None else self._key(scheduler, after)
        found = self._stored.tasks.tasks(self._name_of(scheduler), key, status)
        return [task for _, task in itertools.islice(found, limit)]

    def history(
        self,
        scheduler: SchedulerName,
        task_id: Hashable = ALL,
        *,
        limit: int = 20,
        failed: bool = False,
    ) -> list[Run]:
        """The last runs of a task or of all a scheduler's, the newest first."""
        check_reading(limit, failed)
        return self._stored.tasks.history(self._name_of(scheduler), task_id, limit, failed)

    def schedulers(self) -> list[str]:
        """The names of the schedulers that have tasks or a history in the store."""
        return self._stored.tasks.schedulers()

    def pools(self) -> list[str]:
        """The names of the durable pools that a node has started, or that have jobs to run."""
        return self._stored.jobs.pools()

    def nodes(self) -> list[str]:
        """The names of the nodes that are up."""
        return self._stored.tasks.nodes()

    areschedule = twin(reschedule)
    apause = twin(pause)
    aresume = twin(resume)
    atrigger = twin(trigger)
    astop_task = twin(stop_task)
    atask = twin(task)
    atasks = twin(tasks)
    ahistory = twin(history)
    aschedulers = twin(schedulers)
    adead_letters = twin(dead_letters)
    aredeliver = twin(redeliver)
    adiscard = twin(discard)
    apools = twin(pools)
    anodes = twin(nodes)

    def _key(self, scheduler: SchedulerName, task_id: Hashable) -> str:
        check_task_id(task_id)
        return self._stored.tasks.key_of(self._name_of(scheduler), task_id)

    def _name_of(self, scheduler: SchedulerName) -> str:
        return options.read_one("scheduler", names.of_scheduler(scheduler), options.text)


def stored_of(client: Client) -> Stored:
    return client._stored


class RuntimeClient(Client):
    """`rt.client`, which follows its runtime to the store of a test."""

    def __init__(
        self, stored: Callable[[], Stored], name_of: Callable[[object], str | None]
    ) -> None:
        """`name_of` knows the runtime's schedulers by their classes and functions."""
        self._present_store, self._known_name_of = stored, name_of

    @property
    def _stored(self) -> Stored:
        return self._present_store()

    def _name_of(self, scheduler: SchedulerName) -> str:
        return self._known_name_of(scheduler) or super()._name_of(scheduler)
